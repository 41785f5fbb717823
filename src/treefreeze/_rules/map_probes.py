"""Finding out what the functions of `mapped` do, by calling them. They need not be traceable."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array

from treefreeze._regions.picks import Pick, as_mask
from treefreeze._tree.leaves import at_least_float32, is_traced, on_host
from treefreeze._types import Shape

_Map = Callable[[Any], Any]


def _results(forward: _Map, dtype: DTypeLike, *inputs: Any) -> list[np.ndarray] | None:
    """`forward` of each input; or `None` if it takes no such array, or its result is traced."""
    try:
        with jax.ensure_compile_time_eval(), np.errstate(all="ignore"):
            return [np.asarray(forward(jnp.asarray(x, at_least_float32(dtype)))) for x in inputs]
    except Exception:
        return None


def uncached(result: Any, dtype: DTypeLike) -> Array:
    """A copy of what `inverse` gave. Given the array itself, a TFP bijector recalls its input."""
    return jnp.array(result, dtype)


def sample(shape: Shape) -> np.ndarray:
    return np.asarray(np.random.default_rng(0).uniform(0.1, 0.9, shape))


def mixes(forward: _Map, shape: Shape, dtype: DTypeLike, inside: Pick | None = None) -> bool:
    """Whether the results `inside` depend on the inputs outside, or the reverse.

    By default it tries half of the elements, which tells whether the map is elementwise.
    """
    x = sample(shape)
    with jax.ensure_compile_time_eval():
        mask = x > np.median(x) if inside is None else np.broadcast_to(as_mask(inside), shape)
    results = _results(forward, dtype, x, np.where(mask, x, -x), np.where(mask, -x, x))
    if results is None or results[0].shape != shape:
        return results is not None
    pairs = zip((mask, ~mask), results[1:], strict=True)
    return not all(np.array_equal(results[0][m], other[m], equal_nan=True) for m, other in pairs)


def is_affine(forward: _Map, shape: Shape, dtype: DTypeLike) -> bool:
    x = sample(shape)
    results = _results(forward, dtype, x, 2 * x, 3 * x)
    return results is not None and np.allclose(results[0] + results[2], 2 * results[1], 1e-4, 0)


def not_undone(forward: _Map, start: Array, inverted: Array, back: Array) -> np.ndarray:
    """Which elements `forward` does not take back to their start, allowing for rounding."""
    # An error in the free number moves the result by as much as the map's derivative says. JAX
    # lets an accelerator's logarithm err by thousands of units in the last place.
    eps = float(jnp.finfo(start.dtype).eps)
    nudged = forward(inverted + min(8192 * eps, 0.03) * (1 + abs(inverted)))
    x, y, z, near = (on_host(a).astype(complex) for a in (start, inverted, back, nudged))
    is_finite = np.isfinite(y) if y.shape == x.shape else np.isfinite(y).all()
    with np.errstate(invalid="ignore"):
        slack = np.nan_to_num(abs(near - z), posinf=0) + min(64 * eps, 0.03) * abs(x)
        # The last of some weights may be one less the others, and so have their rounding errors.
        if np.any(abs(z - x) > slack) and mixes(forward, inverted.shape, inverted.dtype):
            slack = slack + min(8 * eps, 0.03) * abs(x).max()
        return np.asarray(~is_finite | ~(abs(z - x) <= slack))


def free_limits(forward: _Map, inverse: _Map, low: Array, high: Array) -> tuple[Array, Array]:
    """The limits of the free numbers that an elementwise, monotonic map takes to `[low, high]`."""
    least, most = jnp.full_like(low, -np.inf), jnp.full_like(high, np.inf)
    for limit, inward in (low, 1), (high, -1):
        with np.errstate(all="ignore"):
            end, direction = _free_limit(forward, inverse, limit, inward)
        least = jnp.where(direction > 0, jnp.maximum(least, end), least)
        most = jnp.where(direction < 0, jnp.minimum(most, end), most)
    return jnp.minimum(least, most), most


def _free_limit(forward: _Map, inverse: _Map, limit: Array, inward: int) -> tuple[Array, Array]:
    """The free number at a limit, and the sign of the way inside: 0 if the map never gets there."""
    end, eps = uncached(inverse(limit), limit.dtype), jnp.finfo(limit.dtype).eps
    step = 0.01 * jnp.maximum(abs(end), 0.01)
    near = jnp.stack([forward(end - step), forward(end), forward(end + step)]) - limit
    slack = 16 * eps * abs(limit)
    is_met = (jnp.nanmin(near, axis=0) <= slack) & (jnp.nanmax(near, axis=0) >= -slack)
    is_met &= jnp.isfinite(end) & jnp.isfinite(limit)
    # Where `forward` is too flat to show the way, `inverse` is steep.
    way = jnp.nan_to_num(inward * (near[2] - near[0]))
    further = inverse(limit + inward * jnp.where(limit == 0, eps, slack))
    way = jnp.where(way == 0, jnp.nan_to_num(further - end), way)
    direction = jnp.where(is_met, jnp.sign(way), 0).astype(end.dtype)
    # Rounding may leave `forward(inverse(limit))` just outside.
    step = eps * jnp.where(end == 0, 1, abs(end))
    for _ in range(24):
        is_outside = is_met & (inward * (forward(end) - limit) < 0)
        if not (is_traced(is_outside) or is_outside.any()):
            break
        end, step = jnp.where(is_outside, end + direction * step, end), 2 * step
    return end, direction


def escapes(forward: _Map, limits: tuple[Array, Array], low: Array, high: Array) -> bool:
    """Whether some free number within `limits` is seen to give a value outside `[low, high]`."""
    for number in np.array([-64, -8, -2, -0.5, 0, 0.5, 2, 8, 64], low.dtype):
        with np.errstate(all="ignore"):
            value = forward(jnp.clip(number, *limits))
        # Equal limits may have no free number that gives just that value.
        found = (((value < low) | (value > high)) & (limits[0] < limits[1])).any()
        if not is_traced(found) and found:
            return True
    return False
