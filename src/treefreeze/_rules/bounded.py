"""Limits on trained values."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, ArrayLike

from treefreeze._errors import quoted
from treefreeze._regions.picks import Pick, as_mask, packed_shape, take
from treefreeze._rules.rule import Rule, first_element
from treefreeze._specs.coerce import SpecLike, as_spec
from treefreeze._specs.spec import Spec
from treefreeze._tree.leaves import at_least_float32, broadcasts, is_traced, on_host
from treefreeze._types import NDArray, Operand, Shape

_Limit = ArrayLike | list[Any] | tuple[Any, ...] | None


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class BoundedRule(Rule):
    low: Any
    high: Any

    def _kind(self) -> str:
        return "bounded"

    def _resolved(self, selections: tuple[Spec, ...]) -> Any:
        widest = jnp.result_type(float)
        low, high = _rounded(self.low, widest, np.inf), _rounded(self.high, widest, -np.inf)
        with jax.ensure_compile_time_eval():
            low, high = (x if is_traced(x) else jnp.asarray(x) for x in (low, high))
        return dataclasses.replace(self, _specs=selections, low=low, high=high)


def bounded(spec: SpecLike, low: _Limit = None, high: _Limit = None) -> Rule:
    """Keep trained values within limits. A value may start on one, and may reach one.

    `Trainer` projects onto the limits after each update. `combine` never clips, so a loop of your
    own calls `optax.projections.projection_box(params, *rest.bounds)`, and SciPy takes
    `unravel.bounds`. Limits round inward to each leaf's dtype, and overlapping ones intersect.

    Args:
        spec: The elements to limit. Frozen ones are left alone.
        low: The least value, in the model's own units: a number, or an array that broadcasts to
            each leaf. `None` for no limit.
        high: The greatest, likewise.

    Returns:
        A rule, to pass as `via=`.

    Examples:
        >>> _, rest = tfz.split({"a": 0.5, "b": 2.0}, via=tfz.bounded("a", 0, 1))
        >>> jax.tree.map(float, rest.bounds)
        ({'a': 0.0, 'b': -inf}, {'a': 1.0, 'b': inf})
    """
    spec = as_spec(spec)
    return BoundedRule((spec,), _limit(spec, low, -np.inf), _limit(spec, high, np.inf))


def _limit(spec: Spec, value: Any, default: float) -> NDArray:
    if any(map(is_traced, jax.tree.leaves(value))):
        return jnp.asarray(value, float)
    array = np.array(default if value is None else value)
    if array.dtype.kind in "cOSU" or np.isnan(array.astype(float)).any():
        raise ValueError(
            f"The limits of bounded({spec!r}) must be real numbers, or None, not {value!r}."
        )
    return array.astype(float)


def _rounded(limit: NDArray, dtype: DTypeLike, inward: float) -> NDArray:
    """The nearest value of `dtype` that is not outside the limit."""
    xp = jnp if is_traced(limit) else np
    limit = xp.asarray(limit)
    with np.errstate(over="ignore"):
        nearest = limit.astype(dtype)
        exact = nearest.astype(limit.dtype)
        outside = exact < limit if inward > 0 else exact > limit
        inner = xp.nextafter(nearest, xp.asarray(inward, dtype))
        return xp.where(outside, inner, nearest)


def check_fits(rule: BoundedRule, name: str, shape: Shape, dtype: DTypeLike) -> None:
    if jnp.issubdtype(dtype, jnp.complexfloating):
        raise ValueError(
            f"{rule!r} reaches {quoted(name)}, which is complex and so has no order. Leave it out "
            "of the rule, or use `mapped`."
        )
    for limit in (rule.low, rule.high):
        if not broadcasts(limit.shape, shape):
            raise ValueError(
                f"{rule!r} has a limit of shape {limit.shape}, which does not broadcast to "
                f"{quoted(name)}, of shape {shape}. Give a number, or an array for the whole leaf."
            )


def packed_limits(
    rule: BoundedRule, reached: Pick, shape: Shape, dtype: DTypeLike, pick: Pick
) -> list[Array]:
    """The low and high limits of a leaf's `pick`, packed. They are infinite outside `reached`."""
    limits = []
    for limit, inward in (rule.low, np.inf), (rule.high, -np.inf):
        rounded = jnp.where(jnp.isinf(limit), limit, _rounded(limit, dtype, inward).astype(float))
        limit = rounded.astype(at_least_float32(dtype))  # some narrower floats have no infinity
        if reached is not True:
            whole = limit.reshape((1,) * (len(shape) - limit.ndim) + limit.shape)
            limit = jnp.where(as_mask(reached), whole, -inward)
        if limit.size == 1:
            limits.append(jnp.broadcast_to(limit.reshape(()), packed_shape(pick, shape)))
        else:
            limits.append(take(pick, jnp.broadcast_to(limit, shape)))
    return limits


def onto_limits(
    values: Operand,
    low: Operand,
    high: Operand,
    name: str,
    shape: Shape,
    dtype: DTypeLike,
    free: Pick,
) -> Operand:
    """Check a leaf's starting values against its limits, and clip those off by only rounding."""
    if any(map(is_traced, (values, low, high))):
        return values
    start, least, most = (on_host(array).astype(float) for array in (values, low, high))
    with np.errstate(over="ignore"):
        below, above = (
            np.nextafter(limit.astype(dtype), np.asarray(outward, dtype)).astype(float)
            for limit, outward in ((least, -np.inf), (most, np.inf))
        )
    wrong = np.asarray(np.isnan(start) | (start < below) | (start > above) | (least > most))
    wrong &= np.isfinite(least) | np.isfinite(most)
    if wrong.any():
        element, place = first_element(name, shape, free, wrong)
        raise ValueError(
            f"{element} starts at {start.flat[place]:.7g}, outside its bounds of "
            f"[{least.flat[place]:.7g}, {most.flat[place]:.7g}].\n  Start it inside them, widen "
            "them, or freeze it."
        )
    return jnp.clip(values, low, high) if np.any((start < least) | (start > most)) else values
