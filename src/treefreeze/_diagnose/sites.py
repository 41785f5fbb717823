"""Label a program's operations, so that each can be recognised in its derivative."""

import dataclasses
import functools
import itertools
import re
from collections.abc import Hashable
from pathlib import Path
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax.extend.core import JaxprEqn

from treefreeze._compat import ClosedJaxpr, primitive_name, public_name
from treefreeze._jaxpr import primitives
from treefreeze._jaxpr.atoms import aval_of, is_inexact
from treefreeze._jaxpr.primitives import CUSTOM_CALLS, PLAIN_CALLS
from treefreeze._jaxpr.source import Location, calls, locate, with_located_rules
from treefreeze._jaxpr.walk import (
    Nesting,
    all_jaxprs,
    any_nested,
    evaluate,
    function_name,
    map_sub_jaxprs,
    nested,
    sub_jaxprs,
    with_equations,
)
from treefreeze._nan_safe.nan_safe import run_repaired
from treefreeze._nan_safe.probe import is_repair, repaired_outputs, takes_subgradients
from treefreeze._types import Operands

# JAX derives these from their bodies, so the labels inside them are kept.
_TRANSPARENT = PLAIN_CALLS | {"cond", "remat2", "scan", "shard_map", "while"}
_SINGULAR = primitives.NONLINEAR | primitives.FACTORISATIONS
# Equinox gives every function with a custom derivative one of these names.
_ANONYMOUS = ("fn_wrapped", "fn_wrapper")
_LABEL = "treefreeze_site_"
_JAX = str(Path(jax.__file__).parent)

_ROUNDINGS = ("ceil", "floor", "round")
# Functions of JAX's that round, with whichever primitives they do it.
_BINNING = ("digitize", "histogram", "histogram2d", "histogramdd", "searchsorted")
_ROUNDERS = (*_BINNING, "around", "fix", "round", "trunc")
# The parts of JAX whose functions round only on the way to something else.
_ALGORITHMS = re.compile("experimental|random|scipy")

# How a derivative is stopped. `soften` gets past the first two.
Barrier = Literal["rounding", "comparison", "trip count", "other"]


def holds_a_loop(eqn: JaxprEqn, loops: tuple[str, ...] = ("while",)) -> bool:
    """Whether an equation is or holds one of these `loops`. A `while` may run for any time."""
    return any_nested([eqn], lambda inner: primitive_name(inner) in loops, all_jaxprs)


@dataclasses.dataclass(frozen=True)
class Site:
    """One operation of the user's program."""

    path: Nesting

    @property
    def is_custom(self) -> bool:
        return primitive_name(self.path[-1]) in CUSTOM_CALLS

    @property
    def is_in_a_solver(self) -> bool:
        """Whether it is in a function that a solver calls."""
        for eqn in itertools.filterfalse(is_repair, self.path[:-1]):
            name = primitive_name(eqn)
            if holds_a_loop(eqn) if name in {"while", *CUSTOM_CALLS} else name not in _TRANSPARENT:
                return True
        return False

    @property
    def operation(self) -> str:
        """The primitive's name, or that of a function with a derivative of its own."""
        if not self.is_custom:
            return primitive_name(self.path[-1])
        callers = [eqn.params["name"] for eqn in self.path[::-1] if primitive_name(eqn) == "jit"]
        name = public_name(function_name(self.path[-1]))
        return callers[0] if name in _ANONYMOUS and callers else name

    @functools.cached_property
    def barrier(self) -> Barrier:
        """What sort of barrier it is, given that it passes no derivative."""
        eqn, name = self.path[-1], primitive_name(self.path[-1])
        if name == "stop_gradient":
            return "other"
        if name in _ROUNDINGS or self.locate().inside in _ROUNDERS:
            return "rounding"
        if name == "convert_element_type":
            return "other" if aval_of(eqn.outvars[0]).dtype == jnp.bool_ else "rounding"
        if name in ("eq", "ge", "gt", "le", "lt", "ne"):
            return "comparison"
        return "trip count" if name == "while" else "other"

    @functools.cached_property
    def is_users_rounding(self) -> bool:
        """Whether the user asked for a rounding, not for something like `expm` that has one."""
        if self.barrier != "rounding" or self.operation in primitives.COMPARISONS:
            return False
        files = (file for file, _ in calls(self.path)[1:])
        return all(x.startswith(_JAX) and not _ALGORITHMS.search(x, len(_JAX)) for x in files)

    def locate(self, derived: Nesting = ()) -> Location:
        """Where it is. An equation `derived` from a custom rule can point into that rule."""
        return locate([*self.path, *derived[-1:]] if self.is_custom else self.path)


def rounds(closed: ClosedJaxpr) -> bool:
    """Whether the user may have rounded a float anywhere in a program."""

    def may_round(eqn: JaxprEqn) -> bool:  # This is quick, and finding an equation's source is not.
        name = primitive_name(eqn)
        leaves_floats = any(map(is_inexact, eqn.invars)) and not all(map(is_inexact, eqn.outvars))
        return name in _ROUNDINGS or (leaves_floats and name not in primitives.COMPARISONS)

    return any(may_round(path[-1]) and Site(path).is_users_rounding for path in nested(closed.eqns))


class Labelled:
    """A program in which each operation has a name scope of its own. Derivatives inherit those.

    Args:
        closed: The program.
        repairs: Whether each call of `nan_safe` in it still repairs.
    """

    def __init__(self, closed: ClosedJaxpr, *, repairs: bool = True) -> None:
        self._sites: list[Site] = []
        self._repairs = repairs
        self._inside = functools.cache(_sites_by_call)
        self.has_repairs = False
        self.program: ClosedJaxpr = self._label(closed, ())

    def site_of(self, path: Nesting) -> Site | None:
        """The operation that an equation of a derivative of the program belongs to."""
        scopes = " ".join(str(eqn.source_info.name_stack) for eqn in path)
        numbers = re.findall(rf"{_LABEL}(\d+)", scopes)
        if not numbers:
            return None
        # An operation is numbered before those inside it, so the highest is the innermost.
        site = self._sites[max(map(int, numbers))]
        if primitive_name(site.path[-1]) in _TRANSPARENT:
            return site
        # A solver's rule traces the user's function anew. That loses the labels, but not the calls.
        inside = self._inside(site)
        chain = calls(path) if inside else []
        candidates = inside.get(chain[0], []) if chain else []

        def likeness(candidate: Site) -> tuple[int, ...]:
            pairs = zip(calls(candidate.path), chain, strict=False)
            shared = len(list(itertools.takewhile(lambda pair: pair[0] == pair[1], pairs)))
            name = primitive_name(candidate.path[-1])
            return candidate.is_custom, shared, name in _SINGULAR, name == primitive_name(path[-1])

        return max(candidates, key=likeness, default=site)

    def _label(self, jaxpr: Any, enclosing: Nesting) -> Any:
        eqns = []
        for eqn in jaxpr.eqns:
            scope = eqn.source_info.name_stack.extend(f"{_LABEL}{len(self._sites)}")
            path = (*enclosing, eqn)
            self._sites.append(Site(path))
            if is_repair(eqn):
                self.has_repairs = True
                eqn = self._calling(eqn, self._label(sub_jaxprs(eqn)[0], path))
            elif primitive_name(eqn) in _TRANSPARENT:
                eqn = map_sub_jaxprs(eqn, functools.partial(self._label, enclosing=path))
            elif primitive_name(eqn) in CUSTOM_CALLS and holds_a_loop(eqn, ("scan", "while")):
                eqn = with_located_rules(eqn)
            eqns.append(eqn.replace(source_info=eqn.source_info.replace(name_stack=scope)))
        return with_equations(jaxpr, eqns)

    def _calling(self, eqn: JaxprEqn, body: ClosedJaxpr) -> JaxprEqn:
        """The call `eqn` of `nan_safe` with another body, from which its rule is traced anew."""

        def repaired(args: Operands) -> Operands:
            return run_repaired(body, args, repaired_outputs(eqn), takes_subgradients(eqn))

        run = repaired if self._repairs else jax.jit(functools.partial(evaluate, body))
        (call,) = jax.make_jaxpr(run)(body.in_avals).jaxpr.eqns
        return eqn.replace(primitive=call.primitive, params=call.params)


def _sites_by_call(site: Site) -> dict[Hashable, list[Site]]:
    """The operations inside one, by the expression of the user's that they came from."""
    found: dict[Any, list[Site]] = {}
    for inner in nested(site.path[-1:], all_jaxprs):
        path = (*site.path[:-1], *inner)
        for call in calls(path)[:1]:
            found.setdefault(call, []).append(Site(path))
    for call in calls(site.path)[:1]:
        found.pop(call, None)
    return found
