"""Follow each NaN and infinity, element by element, from the operation that made it.

No primitive needs a rule. To see where one cause's elements go, an equation is run again with the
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
from treefreeze._jaxprs.effects import has_side_effects
from treefreeze._jaxprs.explain.sites import CUSTOM_CALLS, Labelled, Site
from treefreeze._jaxprs.walk import (
    PLAIN_CALLS,
    ClosedJaxpr,
    bind,
    evaluate,
    scan_layout,
    split,
    sub_jaxprs,
)

_CALLS = PLAIN_CALLS | CUSTOM_CALLS | {"remat2"}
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
        eqn: The equation of the derivative in which it happened.
    """

    site: Site | None
    given: bool = False
    settled: bool = True
    eqn: JaxprEqn | None = dataclasses.field(default=None, compare=False)


class Tracked(NamedTuple):
    """A value, and for each cause a mask of the non-finite elements that it accounts for."""

    value: Any
    causes: dict[Cause, Any]


def blame(labels: Labelled, derivative: ClosedJaxpr, args: Sequence[Any]) -> list[Tracked]:
    """Run a program derived from a labelled one, and account for its non-finite outputs."""
    return _Tracker(labels).run(derivative, args, None)


def _kinds(value: Any) -> Any:
    if not jnp.issubdtype(jax.typeof(value).dtype, jnp.inexact):
        return np.zeros(np.shape(value), np.int8)
    array = np.asarray(value)
    return (~np.isfinite(array)).astype(np.int8) + np.isnan(array)


def _track(value: Any) -> Tracked:
    if isinstance(value, Tracked):
        return value
    bad = isinstance(jax.typeof(value), jax.core.ShapedArray) and _kinds(value) != _FINITE
    return Tracked(value, {Cause(None, given=True, settled=False): bad} if np.any(bad) else {})


class _Tracker:
    def __init__(self, labels: Labelled) -> None:
        self._labels = labels

    def run(self, closed: ClosedJaxpr, args: Sequence[Any], outer: Site | None) -> list[Tracked]:
        def step(eqn: JaxprEqn, operands: list[Any]) -> list[Tracked]:
            return self._step(eqn, list(map(_track, operands)), self._labels.site_of(eqn) or outer)

        return list(map(_track, evaluate(closed, args, step)))

    def _step(self, eqn: JaxprEqn, operands: list[Tracked], site: Site | None) -> list[Tracked]:
        name = eqn.primitive.name
        if name in _CALLS:
            return self.run(sub_jaxprs(eqn)[0], operands, site)
        if name == "cond":
            return self.run(sub_jaxprs(eqn)[int(operands[0].value)], operands[1:], site)
        results = bind(eqn, [operand.value for operand in operands])
        if not any(_track(result).causes for result in results):
            return [Tracked(result, {}) for result in results]
        if has_side_effects(eqn):  # It cannot be run again, so it takes the blame.
            operands = []
        elif name == "scan" and eqn.params["length"]:
            return self._scan(eqn, operands, site)
        return _attribute(eqn, operands, results, site)

    def _scan(self, eqn: JaxprEqn, operands: list[Tracked], site: Site | None) -> list[Tracked]:
        (body,) = sub_jaxprs(eqn)
        consts, carry, xs = split(operands, *scan_layout(eqn))
        compiled = jax.jit(functools.partial(evaluate, body))
        order = -1 if eqn.params["reverse"] else 1
        steps, known = [], {}
        for i in range(eqn.params["length"])[::order]:
            varying = [*carry, *(_item(x, i) for x in xs)]
            values = compiled([arg.value for arg in [*consts, *varying]])
            # A NaN in the carry makes every later step alike, and one look at them is enough.
            pattern = (*map(_fingerprint, varying), *(_kinds(v).tobytes() for v in values))
            if pattern not in known:
                known[pattern] = self.run(body, [*consts, *varying], site)
            outputs = [
                Tracked(v, old.causes) for v, old in zip(values, known[pattern], strict=True)
            ]
            carry, ys = split(outputs, len(carry))
            steps.append(ys)
        return [*carry, *map(_stack, zip(*steps[::order], strict=True))]


def _item(sequence: Tracked, i: int) -> Tracked:
    causes = {cause: mask[i] for cause, mask in sequence.causes.items() if mask[i].any()}
    return Tracked(jax.lax.dynamic_index_in_dim(sequence.value, i, keepdims=False), causes)


def _stack(items: Sequence[Tracked]) -> Tracked:
    clean = np.zeros(np.shape(items[0].value), bool)
    causes = dict.fromkeys(cause for item in items for cause in item.causes)
    masks = {cause: np.stack([item.causes.get(cause, clean) for item in items]) for cause in causes}
    values = [item.value for item in items]
    # JAX would compile a program with one argument for each step.
    is_key = jnp.issubdtype(values[0].dtype, jax.dtypes.extended)
    return Tracked(jnp.stack(values) if is_key else jnp.asarray(np.stack(values)), masks)


def _fingerprint(tracked: Tracked) -> Any:
    return frozenset((cause, mask.tobytes()) for cause, mask in tracked.causes.items())


def _attribute(
    eqn: JaxprEqn, operands: list[Tracked], results: list[Any], site: Site | None
) -> list[Tracked]:
    def rerun(kept: Cause | None, stand_in: float) -> list[Any]:
        return list(map(_kinds, bind(eqn, [_only(kept, x, stand_in) for x in operands])))

    causes = dict.fromkeys(cause for operand in operands for cause in operand.causes)
    actual = baseline = list(map(_kinds, results))
    if causes:  # No one stand-in is in the domain of both `atanh` and `acosh`.
        baseline = list(map(np.minimum, rerun(None, 0.5), rerun(None, 2.0)))
    alone = {cause: rerun(cause, 0.5) if len(causes) > 1 else actual for cause in causes}

    tracked = []
    for i, result in enumerate(results):
        bad = actual[i] != _FINITE
        own = bad & (baseline[i] != _FINITE)
        masks = {cause: bad & (kinds[i] > baseline[i]) for cause, kinds in alone.items()}
        # Some elements take two causes together, as does the maximum of -inf and -inf.
        joint = bad & ~functools.reduce(np.logical_or, masks.values(), own)
        found: dict[Cause, Any] = {Cause(site, eqn=eqn): own}
        for cause, mask in masks.items():
            if not cause.settled:
                cause = Cause(site, True, _computes_with(eqn, actual[i][mask | joint]), eqn)
            found[cause] = found.get(cause, False) | mask | joint
        tracked.append(Tracked(result, {c: np.asarray(m) for c, m in found.items() if m.any()}))
    return tracked


def _only(kept: Cause | None, operand: Tracked, stand_in: float) -> Any:
    """The operand, with no non-finite elements but those of one cause."""
    if not operand.causes:
        return operand.value
    others = functools.reduce(np.logical_or, operand.causes.values())
    if kept in operand.causes:
        others = others & ~operand.causes[kept]
    return jnp.where(others, jnp.full_like(operand.value, stand_in), operand.value)


def _computes_with(eqn: JaxprEqn, kinds: Any) -> bool:
    name = eqn.primitive.name
    return name not in _MOVES and (name not in _TAKES_INFINITY or bool(np.any(kinds == _NAN)))
