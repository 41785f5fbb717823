"""Read and write the window of elements around each point, a bounded number of points at a time."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from treefreeze._jaxpr.derivatives import with_tangent_of
from treefreeze._soft.kernels import Taps
from treefreeze._types import PyTree

# The windows of a batch of points hold this many elements, or as many as the array if that is more.
BATCH_ELEMENTS = 2**18


@dataclasses.dataclass(frozen=True)
class SoftPoints:
    """Positions in an array, and the kernel that spreads them.

    Attributes:
        axes: The axes that they count along.
        index: For each of those, a vector of positions.
        kernel: Makes the taps along each axis from some of the positions.
        kinked: Whether a weight of zero can have a derivative.
    """

    axes: tuple[int, ...]
    index: tuple[Any, ...]
    kernel: Callable[[Sequence[Any]], list[Taps]]
    kinked: bool = False


def points_axis(axes: Sequence[int]) -> int:
    """Where NumPy puts the points in the result of indexing these axes."""
    return min(axes) if max(axes) - min(axes) < len(axes) else 0


def sample(array: Array, points: SoftPoints) -> Array:
    """The weighted sum around each point. The points are the first axis, here and in `value`."""
    return _in_batches(lambda _, window: (None, window.read(array)), None, array, points)[1]


def add(array: Array, points: SoftPoints, value: Array) -> Array:
    def step(total: Array, window: _Window, value: Array) -> tuple[Array, None]:
        return window.add(total, value), None

    return _in_batches(step, array, array, points, value)[0]


def overwrite(array: Array, points: SoftPoints, value: Array) -> Array:
    def step(totals: tuple[Array, ...], window: _Window, value: Array) -> tuple[Any, None]:
        written, weight, squares = totals
        return (window.add(written, value), window.tally(weight, 1), window.tally(squares, 2)), None

    shape = [length if axis in points.axes else 1 for axis, length in enumerate(array.shape)]
    zeros = jnp.zeros(shape, jax.eval_shape(points.kernel, points.index)[0].weights.dtype)
    start = jnp.zeros_like(array), zeros, zeros
    written, weight, squares = _in_batches(step, start, array, points, value)[0]
    # A smooth count of the writes that compete for each element: 1 for a single write of any
    # weight, m for m whole ones (which make m * (m - 1) ordered pairs), never below their weight.
    writers = (1 + jnp.sqrt(1 + 4 * (weight**2 - squares))) / 2
    kept = weigh(1 - weight / writers, array, points.kinked)
    return kept + written / writers.astype(array.dtype)


class _Window:
    """The elements around some points, as an array of shape `(points, *taps, *other axes)`."""

    def __init__(self, points: SoftPoints, index: Sequence[Array], ndim: int) -> None:
        taps, count = points.kernel(index), len(points.axes)

        def crossed(factor: Array, i: int) -> Array:
            return jnp.expand_dims(factor, [1 + other for other in range(count) if other != i])

        places = {axis: crossed(taps[i].places, i) for i, axis in enumerate(points.axes)}
        weights = math.prod(crossed(each.weights, i) for i, each in enumerate(taps))
        self._weights = jnp.expand_dims(weights, range(1 + count, 1 + ndim))
        self._key = tuple(places.get(axis, slice(None)) for axis in range(ndim))
        self._front = tuple(range(1 + count))
        self._indexed = tuple(points_axis(points.axes) + axis for axis in self._front)
        self._kinked = points.kinked

    def read(self, array: Array) -> Array:
        near = jnp.moveaxis(array.at[self._key].get(mode="clip"), self._indexed, self._front)
        return weigh(self._weights, near, self._kinked).sum(self._front[1:])

    def add(self, array: Array, value: Array) -> Array:
        value = jnp.expand_dims(value, self._front[1:])
        return self._scatter(array, weigh(self._weights, value, self._kinked))

    def tally(self, total: Array, power: int) -> Array:
        return self._scatter(total, self._weights**power)

    def _scatter(self, array: Array, shares: Array) -> Array:
        return array.at[self._key].add(jnp.moveaxis(shares, self._front, self._indexed))


def weigh(weights: Array, values: Array, kinked: bool) -> Array:
    """Multiply, so that an infinity or NaN with no weight is left out as by ordinary indexing."""
    weights = weights.astype(values.dtype)
    if not kinked:
        return weights * jnp.where((weights == 0) & ~jnp.isfinite(values), 0, values)
    # The derivative towards a NaN is not a number, even where the NaN has no weight yet.
    return with_tangent_of(jnp.where(weights == 0, 0, product := weights * values), product)


def _in_batches(
    step: Callable[..., tuple[Any, Any]],
    carry: PyTree,
    array: Array,
    points: SoftPoints,
    *values: Array,
) -> tuple[PyTree, PyTree]:
    """Like `scan` over the points, with `step(carry, window, *values)` taking many at once."""

    def run(carry: PyTree, batch: PyTree) -> tuple[PyTree, PyTree]:
        index, values = batch
        return step(carry, _Window(points, index, array.ndim), *values)

    taps = jax.eval_shape(points.kernel, points.index)
    others = [length for axis, length in enumerate(array.shape) if axis not in points.axes]
    each = math.prod([*others, *(each.places.shape[1] for each in taps)])
    count, inputs = points.index[0].shape[0], (points.index, values)
    if jax.export.is_symbolic_dim(count * each * array.size):
        return run(carry, inputs)
    size = max(BATCH_ELEMENTS, array.size) // max(1, each)
    if count <= size:
        return run(carry, inputs)

    # The backward pass makes each batch's windows again, rather than keeping them all.
    full = count - count % size
    batches = jax.tree.map(lambda x: x[:full].reshape(full // size, size, *x.shape[1:]), inputs)
    carry, head = jax.lax.scan(jax.checkpoint(run, prevent_cse=False), carry, batches)
    carry, tail = run(carry, jax.tree.map(lambda x: x[full:], inputs))
    return carry, jax.tree.map(
        lambda a, b: jnp.concatenate([a.reshape(full, *b.shape[1:]), b]), head, tail
    )
