"""Indexing at real-valued positions, with a derivative with respect to the position."""

import dataclasses
import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Inexact, Int

from treefreeze._jaxprs.derivatives import borrow_slope
from treefreeze._trees.leaves import is_traced

Numbers = ArrayLike | Sequence[Any]

# Within these bounds no logit's derivative overflows float32, and beyond them no weight changes.
_NARROWEST = 1e-6
_FARTHEST = 1e15


def soft_take(
    array: Numbers, index: Numbers, *, axis: int = 0, width: ArrayLike = 0.75, exact: bool = False
) -> Inexact[Array, "..."]:
    """Read an array at real-valued positions, differentiably in every argument.

    Each result is an average of the elements near its position, with Gaussian weights that add up
    to 1. A position beyond either end tends to the element at that end; a negative one does not
    wrap around.

    Args:
        array: What to read. Integers and booleans become floats.
        index: A position, or an array of them.
        axis: The axis that `index` counts along.
        width: The Gaussian's standard deviation, in elements. At 0 this is ordinary indexing at the
            nearest element. A position costs about `12 * width` reads, or a read of the whole axis
            if `width` is traced.
        exact: Return the element nearest to each position, and use the weights only for the slope.

    Returns:
        The shape is that of `jnp.take(array, index, axis)`.

    Examples:
        >>> ramp = 10.0 * jnp.arange(9)
        >>> print(f"{tfz.soft_take(ramp, 4.25):.1f}")
        42.5
        >>> print(f"{jax.grad(lambda i: tfz.soft_take(ramp, i))(4.25):.1f}")
        10.0
        >>> print(tfz.soft_take(ramp, 4.25, exact=True))
        40.0
    """
    return _apply(_take, array, index, axis, width, exact)


def soft_set(
    array: Numbers,
    index: Numbers,
    value: Numbers,
    *,
    axis: int = 0,
    width: ArrayLike = 0.75,
    exact: bool = False,
) -> Inexact[Array, "..."]:
    """Overwrite an array at real-valued positions, differentiably in every argument.

    Each element moves toward `value` by its weight in `soft_take`, which describes the other
    arguments. Overlapping writes share an element whatever their order, so it stays between its old
    value and the new ones, and writes to the very same element are averaged.

    Args:
        array: What to write to. It is not changed.
        index: A position, or an array of them.
        value: What to write. It broadcasts to the shape of `soft_take(array, index, axis=axis)`.
        axis: The axis that `index` counts along.
        width: The Gaussian's standard deviation, in elements.
        exact: Write to the nearest element alone, and use the weights only for the slope.

    Examples:
        >>> print(tfz.soft_set(jnp.ones(4), 1.5, 5.0, width=0.1))
        [1. 3. 3. 1.]
        >>> print(tfz.soft_set(jnp.ones(4), 1.8, 5.0, exact=True))
        [1. 1. 5. 1.]
    """
    return _apply(_set, array, index, axis, width, exact, value)


def soft_add(
    array: Numbers,
    index: Numbers,
    value: Numbers,
    *,
    axis: int = 0,
    width: ArrayLike = 0.75,
    exact: bool = False,
) -> Inexact[Array, "..."]:
    """Add to an array at real-valued positions, differentiably in every argument.

    Each value is shared out by the weights of `soft_take`, so the array's sum grows by exactly the
    values' sum. The arguments are those of `soft_set`.

    Examples:
        >>> print(tfz.soft_add(jnp.zeros(4), jnp.array([0.0, 2.5]), 2.0, width=0.01))
        [2. 0. 1. 1.]
    """
    return _apply(_add, array, index, axis, width, exact, value)


@dataclasses.dataclass(frozen=True)
class _Window:
    """For each position, the elements near it along `axis` and their weights."""

    places: Int[Array, "*index window"]
    weights: Float[Array, "*index window"]
    axis: int

    def along(self, array: Any, factors: Any) -> Any:
        """Line `factors` up to multiply `array`, or what is gathered from it, at `axis`."""
        after = array.ndim - self.axis - 1
        return factors.astype(array.dtype).reshape((1,) * self.axis + factors.shape + (1,) * after)


def _apply(
    operation: Callable[..., Any],
    array: Any,
    index: Any,
    axis: int,
    width: Any,
    exact: bool,
    *values: Any,
) -> Any:
    array, index, axis = jnp.asarray(array), jnp.asarray(index), operator.index(axis)
    if not -array.ndim <= axis < array.ndim or array.shape[axis] == 0:
        raise ValueError(f"An array of shape {array.shape} has no elements along axis {axis}.")
    if jnp.iscomplexobj(index) or index.dtype == bool:
        raise TypeError(f"`index` must hold real positions, but its dtype is {index.dtype}.")
    if np.ndim(width) != 0 or not (is_traced(width) or width >= 0):
        raise ValueError(f"`width` must be one number that is not negative, but it is {width}.")
    axis %= array.ndim
    dtype = array.dtype if jnp.issubdtype(array.dtype, jnp.inexact) else jnp.result_type(float)
    # Half precision cannot tell positions apart beyond a few hundred.
    working = dtype if jnp.finfo(dtype).bits >= 32 else np.float32
    shape = (*array.shape[:axis], *index.shape, *array.shape[axis + 1 :])
    values = tuple(_broadcast(value, shape, working) for value in values)
    real = np.float64 if index.dtype == np.float64 else np.finfo(working).dtype
    index = index.astype(real if jnp.issubdtype(index.dtype, jnp.floating) else index.dtype)

    radius = array.shape[axis]
    if not is_traced(width):  # Leave out the elements whose weight is below the rounding error.
        reach = float(width) * math.sqrt(-2 * math.log(np.finfo(real).eps))
        radius = max(1, math.ceil(min(reach, radius)))
    arrays = array.astype(working), index, jnp.asarray(width).astype(real), values
    return _run(operation, axis, radius, bool(exact), *arrays).astype(dtype)


@functools.partial(jax.jit, static_argnums=range(4))
def _run(operation: Callable[..., Any], axis: int, radius: int, exact: bool, *arrays: Any) -> Any:
    array, index, width, values = arrays
    soft, hard = _windows(index[..., None], width, radius, array.shape[axis], axis)
    result = operation(array, soft, *values)
    if not exact:
        return result
    return borrow_slope(jax.lax.stop_gradient(operation(array, hard, *values)), result)


def _broadcast(value: Any, shape: tuple[int, ...], dtype: Any) -> Any:
    value = jnp.asarray(value)
    if jnp.iscomplexobj(value) and not jnp.issubdtype(dtype, jnp.complexfloating):
        raise TypeError("`value` is complex but the array is real. Make the array complex first.")
    try:
        return jnp.broadcast_to(value.astype(dtype), shape)
    except ValueError:
        raise ValueError(
            f"`value` has shape {value.shape}, which does not broadcast to {shape}, "
            "the shape of the array with `index` in place of the indexed axis."
        ) from None


def _windows(index: Any, width: Any, radius: int, length: int, axis: int) -> tuple[_Window, ...]:
    """The Gaussian window around each position, and the window of its nearest element alone."""
    given, index = index, index.astype(width.dtype)
    rounded = jnp.round(index).clip(0, length)
    if jnp.issubdtype(given.dtype, jnp.integer):  # A float32 skips some positions beyond 2**24.
        rounded = jnp.where(index == rounded, given.astype(int), rounded.astype(int))
    nearest = jnp.clip(rounded.astype(int), 0, length - 1)
    offset = jnp.clip(index - nearest.astype(index.dtype), -_FARTHEST, _FARTHEST)
    size = min(length, 2 * radius + 1)
    steps = jnp.expand_dims(jnp.arange(size), range(index.ndim - 1))
    places = jnp.clip(nearest - radius, 0, length - size) + steps

    # This is -(place - index)**2 / 2, less its value at the nearest element. That keeps the
    # precision, and stays finite, however far outside the array the index lies.
    distance = (places - nearest).astype(index.dtype)
    closeness = distance * (offset - distance / 2)
    sharpness = jnp.maximum(jnp.abs(width), _NARROWEST) ** -2
    weights = jax.nn.softmax(closeness * sharpness, axis=-1)
    whole = jnp.where(jnp.isnan(index), index, 1)
    return _Window(places, weights, axis), _Window(nearest, whole, axis)


def _weigh(weights: Any, values: Any) -> Any:
    """Multiply, so that an infinity or NaN with no weight is left out as by ordinary indexing."""
    return weights * jnp.where((weights == 0) & ~jnp.isfinite(values), 0, values)


def _take(array: Any, window: _Window) -> Any:
    near = jnp.take(array, window.places, window.axis, mode="clip")
    terms = _weigh(window.along(array, window.weights), near)
    return terms.sum(window.axis + window.places.ndim - 1)


def _add(array: Any, window: _Window, value: Any) -> Any:
    value = jnp.expand_dims(value, window.axis + window.places.ndim - 1)
    shares = _weigh(window.along(array, window.weights), value)
    return array.at[(slice(None),) * window.axis + (window.places,)].add(shares)


def _set(array: Any, window: _Window, value: Any) -> Any:
    def total(terms: Any) -> Any:
        return jnp.zeros(array.shape[window.axis], terms.dtype).at[window.places].add(terms)

    # A smooth count of the writes that compete for each element: 1 for a single write of any
    # weight, m for m whole ones (which make m * (m - 1) ordered pairs), never below their weight.
    weight = total(window.weights)
    pairs = weight**2 - total(window.weights**2)
    writers = (1 + jnp.sqrt(1 + 4 * pairs)) / 2
    written = _add(jnp.zeros_like(array), window, value) / window.along(array, writers)
    return _weigh(window.along(array, 1 - weight / writers), array) + written
