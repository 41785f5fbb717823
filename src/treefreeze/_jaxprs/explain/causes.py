"""Account for the non-finite results of one equation.

No primitive needs a rule. To see where one cause's elements go, the equation is run again with the
other non-finite elements replaced by an ordinary number.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.core
import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn

from treefreeze._jaxprs import operations
from treefreeze._jaxprs.explain.sites import Nesting, Site
from treefreeze._jaxprs.walk import bind

_MOVES = operations.ROUTING | {"convert_element_type", "stop_gradient"}
# An infinity is at home in these: that is how attention is masked.
_TAKES_INFINITY = operations.LINEAR | operations.EXTREMA | {"reduce_max", "reduce_min"}
_FINITE, _INFINITE, _NAN = range(3)


@dataclasses.dataclass(frozen=True)
class Cause:
    """The origin of some non-finite elements.

    Attributes:
        site: The operation that made them or, if they were given, the first to compute with them.
        given: Whether they came in with an argument or a constant.
        settled: False while given elements have only been moved about.
        derived: The equation of the derivative in which it happened.
    """

    site: Site | None
    given: bool = False
    settled: bool = True
    derived: Nesting = dataclasses.field(default=(), compare=False)


class Tracked(NamedTuple):
    """A value, and for each cause a mask of the non-finite elements that it accounts for."""

    value: Any
    causes: dict[Cause, Any]


def kinds(value: Any) -> Any:
    """0 for each finite element, 1 for an infinite one and 2 for a NaN."""
    aval = jax.typeof(value)
    if not (isinstance(aval, jax.core.ShapedArray) and jnp.issubdtype(aval.dtype, jnp.inexact)):
        return np.zeros(getattr(aval, "shape", ()), np.int8)
    array = np.asarray(value)
    return np.asarray((~np.isfinite(array)).astype(np.int8) + np.isnan(array))


def track(value: Any) -> Tracked:
    """A value whose non-finite elements, unless their causes are known, were given."""
    if isinstance(value, Tracked):
        return value
    return _tracked(value, {Cause(None, given=True, settled=False): kinds(value) != _FINITE})


def attribute(
    path: Nesting, operands: Sequence[Tracked], results: Sequence[Any], site: Site | None
) -> list[Tracked]:
    """Account for each element of the results, by running the equation again."""
    eqn = path[-1]

    def rerun(kept: Cause | None, stand_in: float) -> list[Any]:
        return list(map(kinds, bind(eqn, [_only(kept, x, stand_in) for x in operands])))

    causes = dict.fromkeys(cause for operand in operands for cause in operand.causes)
    actual = baseline = list(map(kinds, results))
    if causes:  # No one stand-in is in the domain of both `atanh` and `acosh`.
        baseline = list(map(np.minimum, rerun(None, 0.5), rerun(None, 2.0)))
    alone = {cause: rerun(cause, 0.5) if len(causes) > 1 else actual for cause in causes}

    tracked = []
    for i, result in enumerate(results):
        bad = actual[i] != _FINITE
        own = bad & (baseline[i] != _FINITE)
        masks = {cause: bad & (each[i] > baseline[i]) for cause, each in alone.items()}
        # Some elements take two causes together, as does the maximum of -inf and -inf.
        joint = bad & ~functools.reduce(np.logical_or, masks.values(), own)
        found: dict[Cause, Any] = {Cause(site, derived=path): own}
        for cause, mask in masks.items():
            if not cause.settled:
                cause = Cause(site, True, _computes_with(eqn, actual[i][mask | joint]), path)
            found[cause] = found.get(cause, False) | mask | joint
        tracked.append(_tracked(result, found))
    return tracked


def attribute_whole(
    path: Nesting, operands: Sequence[Tracked], results: Sequence[Any], site: Site | None
) -> list[Tracked]:
    """For an equation that cannot be run again: blame its operands' causes, or else itself."""
    causes = [cause for operand in operands for cause in operand.causes]
    causes = [cause for cause in causes if cause.settled]
    given = any(operand.causes for operand in operands)
    causes = causes or [Cause(site, given, derived=path)]
    return [_tracked(x, dict.fromkeys(causes, kinds(x) != _FINITE)) for x in results]


def like(value: Any, earlier: Tracked) -> Tracked:
    """A value with the causes of one from an earlier step, of which the masks may differ."""
    if not earlier.causes:
        return Tracked(value, {})
    bad = kinds(value) != _FINITE
    new = bad & ~functools.reduce(np.logical_or, earlier.causes.values())
    return _tracked(value, {cause: mask & bad | new for cause, mask in earlier.causes.items()})


def _tracked(value: Any, masks: dict[Cause, Any]) -> Tracked:
    return Tracked(value, {cause: np.asarray(mask) for cause, mask in masks.items() if mask.any()})


def _only(kept: Cause | None, operand: Tracked, stand_in: float) -> Any:
    """The operand, with no non-finite elements but those of one cause."""
    if not operand.causes:
        return operand.value
    others = functools.reduce(np.logical_or, operand.causes.values())
    if kept in operand.causes:
        others = others & ~operand.causes[kept]
    value = np.array(operand.value, jax.typeof(operand.value).dtype)
    value[others] = stand_in
    return value


def _computes_with(eqn: JaxprEqn, found: Any) -> bool:
    name = eqn.primitive.name
    return name not in _MOVES and (name not in _TAKES_INFINITY or bool(np.any(found == _NAN)))
