"""Limits on trained values."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, ArrayLike

from treefreeze._errors import quoted
from treefreeze._regions.picks import Pick, as_mask, intersection, packed_shape, take
from treefreeze._rules.form import Site
from treefreeze._rules.rule import Plan, Rule, first_element
from treefreeze._specs.coerce import SpecLike, as_spec
from treefreeze._specs.reach import Reach
from treefreeze._specs.spec import Spec
from treefreeze._tree.leaves import at_least_float32, broadcasts, is_traced, on_host
from treefreeze._types import NDArray, Operand

_Limit = ArrayLike | list[Any] | tuple[Any, ...] | None


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class BoundedRule(Rule):
    _kind: ClassVar[str] = "bounded"
    _limits_values: ClassVar[bool] = True

    low: Any
    high: Any

    def _resolved(self, reaches: tuple[Reach, ...]) -> Any:
        widest = jnp.result_type(float)
        low, high = _rounded(self.low, widest, np.inf), _rounded(self.high, widest, -np.inf)
        with jax.ensure_compile_time_eval():
            low, high = (x if is_traced(x) else jnp.asarray(x) for x in (low, high))
        return dataclasses.replace(self, _specs=reaches, low=low, high=high)

    def _plan(self, plan: Plan, index: int) -> None:
        for position, pick in plan.governed[index].items():
            site = plan.sites.get(position)
            if site and intersection(pick, site.pick) is not False:
                self._check_fits(site)

    def _check_fits(self, site: Site) -> None:
        if jnp.issubdtype(site.dtype, jnp.complexfloating):
            raise ValueError(
                f"{self!r} reaches {quoted(site.name)}, which is complex and so has no order. "
                "Leave it out of the rule, or use `mapped`."
            )
        for limit in (self.low, self.high):
            if not broadcasts(limit.shape, site.shape):
                raise ValueError(
                    f"{self!r} has a limit of shape {limit.shape}, which does not broadcast to "
                    f"{quoted(site.name)}, of shape {site.shape}. Give a number, or an array for "
                    "the whole leaf."
                )

    def _limits(self, sites: Mapping[int, Site]) -> Iterator[tuple[int, Array, Array]]:
        reach: Any = self._specs[0]
        for position in sorted(reach.picks.keys() & sites.keys()):
            place = reach.picks[position], sites[position]
            yield position, _packed(self.low, np.inf, *place), _packed(self.high, -np.inf, *place)

    def _label(self) -> str:
        low, high = (
            "..." if limit.size != 1 or is_traced(limit) else f"{np.ravel(limit)[0]:.4g}"
            for limit in (self.low, self.high)
        )
        return f"bounded({low}, {high})"


def bounded(spec: SpecLike, low: _Limit = None, high: _Limit = None) -> Rule:
    """Keep trained values within limits. A value may start on one, and may reach one.

    `Trainer` projects onto the limits after each update. `combine` never clips, so a loop of your
    own calls `optax.projections.projection_box(params, *rest.bounds)`, and SciPy takes
    `unravel.bounds`. Limits round inward to each leaf's dtype, and overlapping ones intersect.
    Under an elementwise, monotonic `mapped`, `bounds` gives the limits of the free numbers.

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


def _packed(limit: Array, inward: float, reached: Pick, site: Site) -> Array:
    """One limit of a leaf's trained elements, packed. It is infinite outside `reached`."""
    rounded = jnp.where(jnp.isinf(limit), limit, _rounded(limit, site.dtype, inward).astype(float))
    limit = rounded.astype(at_least_float32(site.dtype))  # some narrower floats have no infinity
    if reached is not True:
        whole = limit.reshape((1,) * (len(site.shape) - limit.ndim) + limit.shape)
        limit = jnp.where(as_mask(reached), whole, -inward)
    if limit.size == 1:
        return jnp.broadcast_to(limit.reshape(()), packed_shape(site.pick, site.shape))
    return take(site.pick, jnp.broadcast_to(limit, site.shape))


def onto_limits(
    values: Operand, low: Operand, high: Operand, site: Site, units: str = ""
) -> Operand:
    """Check a leaf's starting values against its limits, and clip those off by only rounding."""
    if any(map(is_traced, (values, low, high))):
        return values
    start, least, most = (on_host(array).astype(float) for array in (values, low, high))
    with np.errstate(over="ignore"):
        below, above = (
            np.nextafter(limit.astype(site.dtype), np.asarray(outward, site.dtype)).astype(float)
            for limit, outward in ((least, -np.inf), (most, np.inf))
        )
    wrong = np.asarray(np.isnan(start) | (start < below) | (start > above) | (least > most))
    wrong &= np.isfinite(least) | np.isfinite(most)
    if wrong.any():
        element, place = first_element(site.name, site.shape, site.free, wrong)
        raise ValueError(
            f"{element} starts at {start.flat[place]:.7g}, outside its bounds of "
            f"[{least.flat[place]:.7g}, {most.flat[place]:.7g}]{units}.\n  Start it inside them, "
            "widen them, or freeze it."
        )
    return jnp.clip(values, low, high) if np.any((start < least) | (start > most)) else values
