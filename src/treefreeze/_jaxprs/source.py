"""Find the line of the user's code that an equation came from."""

import dataclasses
import functools
import itertools
import sysconfig
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
from jax.extend.core import JaxprEqn

_JAX = Path(jax.__file__).parent
_NEVER_THE_USER = (_JAX, Path(__file__).parents[1])
_JAX_FUNCTIONS = tuple(_JAX / "_src" / package for package in ("numpy", "nn", "ops", "scipy"))
_JAX_PLUMBING = ("array_methods.py", "indexing.py", "scatter.py", "ufunc_api.py", "ufuncs.py")


@dataclasses.dataclass(frozen=True)
class Location:
    """A line of the user's code, and the JAX function there (such as `norm`) that was running."""

    file: str | None = None
    line: int | None = None
    inside: str | None = None


def locate(path: Sequence[JaxprEqn]) -> Location:
    """Locate the last equation of `path`, given the equations that enclose it, outermost first."""
    frames = [frame for eqn in reversed(path[1:]) for frame in _own_frames(eqn)]
    frames += _frames(path[0])
    if not frames:
        return Location()
    # A model that is itself an installed package has no better frame than a library's.
    depth = min(range(len(frames)), key=lambda i: _remoteness(frames[i].file_name))
    functions = [f.function_name for f in frames[:depth] if _is_jax_function(f.file_name)]
    inside = functions[-1].split(".")[0].strip("_") if functions else None
    return Location(frames[depth].file_name, frames[depth].line_num, inside)


def _frames(eqn: JaxprEqn) -> list[Any]:
    traceback = eqn.source_info.traceback
    return list(traceback.frames) if traceback else []


def _own_frames(eqn: JaxprEqn) -> list[Any]:
    # JAX caches a traced body, so the frames outside it are those of whoever called it first.
    return list(
        itertools.takewhile(lambda f: not f.function_name.startswith("trace_to_"), _frames(eqn))
    )


@functools.cache
def _remoteness(file: str) -> int:
    """0 for the user's own files, 1 for installed packages, 2 for Python, JAX and this library."""
    path = Path(file)
    if any(map(path.is_relative_to, _NEVER_THE_USER)) or file.startswith(("<frozen", "<@")):
        return 2
    if {"site-packages", "dist-packages"} & set(path.parts):
        return 1
    return 2 if path.is_relative_to(sysconfig.get_path("stdlib")) else 0


@functools.cache
def _is_jax_function(file: str) -> bool:
    return any(map(Path(file).is_relative_to, _JAX_FUNCTIONS)) and not file.endswith(_JAX_PLUMBING)
