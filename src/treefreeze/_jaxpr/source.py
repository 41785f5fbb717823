"""Find the line of the user's code that an equation came from."""

import dataclasses
import functools
import itertools
import sysconfig
from collections.abc import Hashable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
from jax.extend import linear_util, source_info_util
from jax.extend.core import JaxprEqn

from treefreeze._compat import is_numerical_source, primitive_name, public_name, starts_a_trace
from treefreeze._jaxpr.primitives import PLAIN_CALLS
from treefreeze._jaxpr.walk import map_sub_jaxprs, with_equations
from treefreeze._types import Operand

_NEVER_THE_USER = (Path(jax.__file__).parent, Path(__file__).parents[1])
_is_jax_function = functools.cache(is_numerical_source)


@dataclasses.dataclass(frozen=True)
class Location:
    """A line of the user's code, and the JAX function there (such as `norm`) that was running.

    If that line called an installed package, `library` is the innermost file and line in one.
    """

    file: str | None = None
    line: int | None = None
    inside: str | None = None
    library: tuple[str, int] | None = dataclasses.field(default=None, compare=False)


class _Frame(NamedTuple):
    file: str
    function_name: str
    line: int
    span: tuple[int, ...]


def locate(path: Sequence[JaxprEqn]) -> Location:
    """Locate the last equation of `path`, given the equations that enclose it, outermost first."""
    frames = _up_to_the_user(path)
    if not frames:
        return Location()
    functions = [frame.function_name for frame in frames[:-1] if _is_jax_function(frame.file)]
    inside = public_name(functions[-1]) if functions else None
    installed = ((frame.file, frame.line) for frame in frames[:-1] if _remoteness(frame.file) == 1)
    return Location(frames[-1].file, frames[-1].line, inside, next(installed, None))


def blame(path: Sequence[JaxprEqn], why: str) -> str:
    """The reason for a fallback at the last of these nested equations."""
    place = locate(path)
    caller = f"{place.inside} at " if place.inside else ""
    line = f"{place.file}:{place.line}" if place.file else "an unknown line"
    return f"`{primitive_name(path[-1])}`, in {caller}{line}, {why}"


def attributed(eqn: JaxprEqn, call: JaxprEqn) -> JaxprEqn:
    """An equation, and all in it, on the line of `call`. Once inlined they would have no line."""
    if eqn.primitive.name in PLAIN_CALLS:
        eqn = map_sub_jaxprs(
            eqn, lambda x: with_equations(x, [attributed(e, call) for e in x.eqns])
        )
    return eqn.replace(source_info=call.source_info)


def has_user_frame(eqn: JaxprEqn) -> bool:
    """Whether an equation of a traced body comes from any code but JAX's and Python's."""
    return any(_remoteness(frame.file) < 2 for frame in _own_frames(eqn))


def calls(path: Sequence[JaxprEqn]) -> list[tuple[str, Hashable]]:
    """The expressions that lead to the last equation of `path`, starting with the user's own."""
    return [(frame.file, frame.span) for frame in reversed(_up_to_the_user(path))]


def with_located_rules(eqn: JaxprEqn) -> JaxprEqn:
    """A custom call whose derivative rules report their own source lines, not the call's."""

    def located(rule: linear_util.WrappedFun) -> linear_util.WrappedFun:
        def run(*args: Operand) -> Any:
            with source_info_util.user_context(_NoTraceback()):  # pyright: ignore[reportArgumentType]
                return rule.call_wrapped(*args)

        return linear_util.wrap_init(run, debug_info=rule.debug_info)

    rules = {name: x for name, x in eqn.params.items() if isinstance(x, linear_util.WrappedFun)}
    return eqn.replace(params={**eqn.params, **{name: located(x) for name, x in rules.items()}})


class _NoTraceback:
    """Makes JAX take a fresh traceback. Passing `None` would keep the enclosing one instead."""

    def __bool__(self) -> bool:
        return False

    def as_python_traceback(self) -> None:
        return None


def _up_to_the_user(path: Sequence[JaxprEqn]) -> list[_Frame]:
    frames = [frame for eqn in reversed(path[1:]) for frame in _own_frames(eqn)]
    frames += _frames(path[0])
    # A model that is itself an installed package has no better frame than a library's.
    depth = min(range(len(frames)), key=lambda i: _remoteness(frames[i].file), default=0)
    return frames[: depth + 1]


def _frames(eqn: JaxprEqn) -> Iterator[_Frame]:
    traceback: Any = eqn.source_info.traceback
    for code, instruction in zip(*traceback.raw_frames(), strict=True) if traceback else ():
        span = traceback.code_addr2location(code, instruction)
        line = traceback.code_addr2line(code, instruction)
        yield _Frame(code.co_filename, code.co_qualname, line, span)


def _own_frames(eqn: JaxprEqn) -> Iterator[_Frame]:
    # JAX caches a traced body, so the frames outside it are those of whoever called it first.
    return itertools.takewhile(lambda frame: not starts_a_trace(frame), _frames(eqn))


@functools.cache
def _remoteness(file: str) -> int:
    """0 for the user's own files, 1 for installed packages, 2 for Python, JAX and this library."""
    path = Path(file)
    if any(map(path.is_relative_to, _NEVER_THE_USER)) or file.startswith(("<frozen", "<@")):
        return 2
    if {"site-packages", "dist-packages"} & set(path.parts):
        return 1
    return 2 if path.is_relative_to(sysconfig.get_path("stdlib")) else 0
