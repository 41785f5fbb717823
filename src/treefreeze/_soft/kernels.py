"""Along one axis: which elements are near each position, and what each of them weighs."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

# Within these bounds no logit's derivative overflows float32, and beyond them no weight changes.
_NARROWEST = 1e-6
_FARTHEST = 1e15


class Taps(NamedTuple):
    """The elements near each position, and their weights."""

    places: Int[Array, "points taps"]
    weights: Float[Array, "points taps"]


def reach(dtype: DTypeLike) -> float:
    """In widths, the distance beyond which a Gaussian weight is below the rounding error."""
    return math.sqrt(-2 * math.log(np.finfo(dtype).eps))


def nearest(index: Array, length: int, mode: str, dtype: DTypeLike) -> Taps:
    centre, offset = _centre(index, length, mode, dtype)
    weights = jnp.where(jnp.isnan(offset), offset, 1)
    if mode == "drop":
        rounded = jnp.round(index.astype(dtype))[:, None]
        weights = jnp.where((rounded < 0) | (rounded > length - 1), 0, weights)
    return Taps(centre, weights)


def linear(index: Array, length: int, mode: str, dtype: DTypeLike) -> Taps:
    """Linear interpolation. At a sample its derivative is the next cell's, or the last one's."""
    centre, offset = _centre(index, length, mode, dtype)
    below = jnp.where(offset < 0, centre - 1, centre)
    if mode == "wrap" and length > 1:
        along = jnp.where(offset < 0, 1 + offset, offset)
        return Taps((below + jnp.arange(2)[None]) % length, jnp.concatenate([1 - along, along], 1))
    places = _run_of(below, 2, length)
    past = offset - (places - centre).astype(dtype)
    if mode == "drop":
        hat = jnp.where(past < 0, 1 + past, 1 - past)
        return Taps(places, jnp.where((past < -1) | (past >= 1), 0, hat))
    if length == 1:
        return nearest(index, length, mode, dtype)
    # `jnp.clip` would halve the derivative at each sample.
    along = jnp.where(past < 0, 0, jnp.where(past > 1, 1, past))[:, :1]
    return Taps(places, jnp.concatenate([1 - along, along], axis=1))


def gaussian(index: Array, length: int, mode: str, width: Array, radius: int) -> Taps:
    centre, offset = _centre(index, length, mode, width.dtype)
    width = jnp.maximum(jnp.abs(width), _NARROWEST)
    if mode == "wrap":
        return _wrapped(centre, offset, length, width, radius)
    places = _run_of(centre - radius, 2 * radius + 1, length)
    distance = (places - centre).astype(width.dtype)
    if mode == "clip":
        return Taps(places, jax.nn.softmax(_logits(distance, offset, width), axis=-1))
    # Measure from the nearest element of an endless array. No weight is left at 40 widths.
    beyond = jnp.round(offset)
    limit = jax.lax.stop_gradient(40 * width + 2)
    logits = _logits(jnp.clip(distance - beyond, -limit, limit), offset - beyond, width)
    return Taps(places, jnp.exp(logits - _log_total(offset - beyond, width)))


def gaussian_mass(distance: Array, width: Array) -> Array:
    """How much of a Gaussian lies in the cell of length 1 whose middle is this far from its own."""
    far, scale = jnp.abs(distance), math.sqrt(2) * jnp.maximum(jnp.abs(width), _NARROWEST)
    return (jax.lax.erfc((far - 0.5) / scale) - jax.lax.erfc((far + 0.5) / scale)) / 2


def _wrapped(centre: Array, offset: Array, length: int, width: Array, radius: int) -> Taps:
    size = min(2 * radius + 1, length)
    steps = jnp.arange(size)[None] - size // 2
    distance = steps.astype(width.dtype)
    if size == length:  # The Gaussian may go round the circle, so each element sums its turns.
        distance = distance + length * jnp.round((offset - distance) / length)
        turns = _log_total(((offset - distance) / length).reshape(-1, 1), width / length)
        logits = _logits(distance, offset, width) + turns.reshape(distance.shape)
    else:
        logits = _logits(distance, offset, width)
    return Taps((centre + steps) % length, jax.nn.softmax(logits, axis=-1))


def _centre(index: Array, length: int, mode: str, dtype: DTypeLike) -> tuple[Array, Array]:
    """The element nearest to each position, and how far past it the position is, as columns."""
    if mode == "wrap":
        is_integer = jnp.issubdtype(index.dtype, jnp.integer)
        index = (index.astype(int) % length if is_integer else index).astype(dtype)
        rounded = jnp.round(index)
        return (rounded % length).astype(int)[:, None] % length, (index - rounded)[:, None]
    given, index = index, index.astype(dtype)
    rounded = jnp.round(index).clip(0, length)
    if jnp.issubdtype(given.dtype, jnp.integer):  # A float32 skips some positions beyond 2**24.
        rounded = jnp.where(index == rounded, given.astype(int), rounded.astype(int))
    centre = jnp.clip(rounded.astype(int), 0, length - 1)
    offset = jnp.clip(index - centre.astype(dtype), -_FARTHEST, _FARTHEST)
    return centre[:, None], offset[:, None]


def _run_of(start: Array, size: int, length: int) -> Array:
    """Consecutive places from each start, shifted to lie inside the array."""
    size = min(size, length)
    return jnp.clip(start, 0, length - size) + jnp.arange(size)[None]


def _logits(distance: Array, offset: Array, width: Array) -> Array:
    # This is -(distance - offset)**2 / 2, less its value at the nearest element. That keeps the
    # precision, and stays finite, however far outside the array the position lies.
    return distance * (offset - distance / 2) * width**-2


def _log_total(offset: Array, width: Array) -> Array:
    """The logarithm of the sum of `exp(_logits(...))` over all integers."""
    narrow, wide = jnp.where(width < 1, width, 1), jnp.where(width < 1, 1, width)
    distance = jnp.arange(-9, 10, dtype=width.dtype)[None]
    summed = jax.nn.logsumexp(_logits(distance, offset, narrow), axis=-1, keepdims=True)
    # By Poisson summation. From a width of 1, the terms after this one are below 1e-34.
    ripple = 2 * jnp.exp(-2 * (math.pi * jnp.minimum(wide, 10)) ** 2) * jnp.cos(math.tau * offset)
    area = jnp.log(wide * math.sqrt(math.tau)) + jnp.log1p(ripple)
    return jnp.where(width < 1, summed, area + (offset / wide) ** 2 / 2)
