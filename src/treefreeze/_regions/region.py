"""Regions: some but not all of an array's elements, with a packed form."""

import abc
import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import NamedSharding, PartitionSpec
from jaxtyping import Array, Bool, Inexact, Integer, Shaped

from treefreeze._regions.arrays import choose, move_exactly, sharded_like
from treefreeze._tree.leaves import NUMPY, Shape, is_too_wide, is_traced

# Below this share of the array, a scatter is quicker than reading a whole map.
_DENSE = 0.25


@dataclasses.dataclass(frozen=True, eq=False)
class Region(abc.ABC):
    """Elements of an array of `shape`, each once and in row-major order.

    A region is a pytree whose leaves are its indices. While they are NumPy arrays, compiled code
    can specialise on them; as JAX arrays they are arguments like any other.
    """

    shape: Shape = dataclasses.field(metadata={"static": True})

    @property
    @abc.abstractmethod
    def packed_shape(self) -> Shape:
        """The shape of what `take` returns."""

    @abc.abstractmethod
    def mask(self) -> Bool[Array, "..."]:
        """True at the region's elements. Has the array's rank, and broadcasts to its shape."""

    @abc.abstractmethod
    def key(self) -> tuple[Any, ...]:
        """A NumPy index for which `array[key]` is the packed form."""

    @abc.abstractmethod
    def packed_sharding(self, sharding: NamedSharding) -> NamedSharding:
        """How to lay out the packed form of an array that is laid out by `sharding`."""

    @property
    def size(self) -> int:
        return math.prod(self.packed_shape)

    def spans(self) -> tuple[range, ...] | None:
        """The region as one unbroken range for each axis, if it is known to be that."""
        return None

    def on_host(self) -> Any:
        return jax.tree.map(np.asarray, self)

    def on_device(self) -> Any:
        with jax.ensure_compile_time_eval():
            return jax.tree.map(jnp.asarray, self)

    def take(self, array: Any) -> Any:
        """The region's elements of `array`, packed."""
        if isinstance(array, jax.ShapeDtypeStruct):
            return jax.ShapeDtypeStruct(self.packed_shape, array.dtype)
        if isinstance(array, np.ndarray) and not self._is_traced():
            return np.array(array[self.on_host().key()])
        if spans := self._spans_in(array):
            return move_exactly(functools.partial(_slice, spans), None, array)
        return _take(self, array)

    def put(self, array: Any, values: Any) -> Any:
        """`array` with the region's elements replaced by packed `values` of the same dtype."""
        if isinstance(array, jax.ShapeDtypeStruct):
            return array
        stays_numpy = isinstance(array, NUMPY) and (isinstance(values, NUMPY) or is_too_wide(array))
        if stays_numpy and not is_traced(values) and not self._is_traced():
            result = np.array(array)
            result[self.on_host().key()] = np.asarray(values)
            return result
        if spans := self._spans_in(array):
            return move_exactly(functools.partial(_update_slice, spans), None, array, values)
        return _put(self, array, values)

    def spread(self, values: Any, like: Any) -> Shaped[Array, "..."]:
        """Packed `values` in their places, among zeros that are laid out as `like` is."""
        return self.put(sharded_like(like, jnp.zeros_like(like, values.dtype)), values)

    def _is_traced(self) -> bool:
        return any(map(is_traced, jax.tree.leaves(self)))

    def _spans_in(self, array: Any) -> tuple[range, ...] | None:
        # To slice across shards XLA first copies the whole array to each device. It does not
        # for a gather or a scatter.
        return self.spans() if is_traced(array) and jax.typeof(array).sharding.mesh.empty else None


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Block(Region):
    """Whole rows, columns or layers: a product of index sets. Packing keeps the array's rank.

    Attributes:
        axes: For each axis its ascending indices, or `None` for all of them.
    """

    axes: tuple[Any, ...]

    @property
    def packed_shape(self) -> Shape:
        pairs = zip(self.shape, self.axes, strict=True)
        return tuple(length if indices is None else indices.shape[0] for length, indices in pairs)

    def mask(self) -> Bool[Array, "..."]:
        rank = len(self.shape)
        lines = (
            _along(jnp.zeros(self.shape[axis], bool).at[indices].set(True), axis, rank)
            for axis, indices in enumerate(self.axes)
            if indices is not None
        )
        return functools.reduce(jnp.logical_and, lines)

    def key(self) -> tuple[Any, ...]:
        # NumPy reorders the axes if a slice stands between two index arrays, so fill the gaps.
        partial = [axis for axis, indices in enumerate(self.axes) if indices is not None]
        run = range(partial[0], partial[-1] + 1)
        lines = [np.arange(self.shape[a]) if self.axes[a] is None else self.axes[a] for a in run]
        crossed = (_along(line, axis, len(run)) for axis, line in enumerate(lines))
        return (*[slice(None)] * run.start, *crossed)

    def packed_sharding(self, sharding: NamedSharding) -> NamedSharding:
        def divides(names: Any, length: int) -> bool:
            names = names if isinstance(names, tuple) else (names,)
            return length % math.prod(sharding.mesh.shape[name] for name in names if name) == 0

        pairs = zip(sharding.spec, self.packed_shape, strict=False)
        spec = (names if divides(names, length) else None for names, length in pairs)
        return NamedSharding(sharding.mesh, PartitionSpec(*spec))

    def spans(self) -> tuple[range, ...] | None:
        if not all(indices is None or isinstance(indices, np.ndarray) for indices in self.axes):
            return None
        spans = tuple(
            range(length) if indices is None else range(indices[0], indices[-1] + 1)
            for length, indices in zip(self.shape, self.axes, strict=True)
        )
        return spans if tuple(map(len, spans)) == self.packed_shape else None


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Points(Region):
    """Scattered elements. They pack into a vector.

    Attributes:
        flat: Ascending positions in the row-major order of the array.
    """

    flat: Any

    @property
    def packed_shape(self) -> Shape:
        return tuple(self.flat.shape)

    def mask(self) -> Bool[Array, "..."]:
        return self.put(jnp.zeros(self.shape, bool), jnp.ones(self.packed_shape, bool))

    def key(self) -> tuple[Any, ...]:
        # Indexing each axis keeps an array's sharding; reshaping it to a vector would not.
        strides = [math.prod(self.shape[axis + 1 :]) for axis in range(len(self.shape))]
        return tuple(self.flat // s % n for s, n in zip(strides, self.shape, strict=True))

    def packed_sharding(self, sharding: NamedSharding) -> NamedSharding:
        return NamedSharding(sharding.mesh, PartitionSpec())


def _along(line: Any, axis: int, rank: int) -> Any:
    return line.reshape([-1 if other == axis else 1 for other in range(rank)])


def _slice(spans: tuple[range, ...], _: None, array: Any) -> Any:
    return lax.slice(array, [span.start for span in spans], [span.stop for span in spans])


def _update_slice(spans: tuple[range, ...], _: None, array: Any, values: Any) -> Any:
    return lax.dynamic_update_slice(array, values, [span.start for span in spans])


_PROMISES = {"unique_indices": True, "mode": "promise_in_bounds", "wrap_negative_indices": False}


def _explicit_sharding(array: Any) -> NamedSharding | None:
    sharding = jax.typeof(array).sharding
    return sharding if sharding.mesh.explicit_axes else None


@functools.partial(jax.jit, inline=True)
def _take(region: Region, array: Any) -> Any:
    def gather(region: Region, array: Any) -> Any:
        sharding = _explicit_sharding(array)
        packed = sharding and region.packed_sharding(sharding)
        return array.at[region.key()].get(out_sharding=packed, **_PROMISES)

    return move_exactly(gather, region, jnp.asarray(array))


@functools.partial(jax.jit, inline=True)
def _put(region: Region, array: Any, values: Any) -> Any:
    def scatter(region: Region, array: Any, values: Any) -> Any:
        sharding = _explicit_sharding(array)
        return array.at[region.key()].set(values, out_sharding=sharding, **_PROMISES)

    return move_exactly(scatter, region, jnp.asarray(array), values)


def places_of(points: Points) -> Integer[np.ndarray, "..."] | None:
    """For each element of the array, its place among `points` or -1. `None` if they are few."""
    size = math.prod(points.shape)
    if points.size < _DENSE * size or size > np.iinfo(np.int32).max:
        return None
    places = np.full(size, -1, np.int32)
    places[np.asarray(points.flat)] = np.arange(points.size)
    return places.reshape(points.shape)


def put_by_gather(points: Points, places: Any, array: Any, values: Any) -> Inexact[Array, "..."]:
    """`points.put(array, values)`, given `places_of(points)`."""
    if not all(jax.typeof(x).sharding.mesh.empty for x in (array, values)):
        return points.put(array, values)
    flat_places, padding = places.reshape(-1), (0, places.size - points.size)

    def spread(_: Any, packed: Any) -> Any:
        return jnp.where(flat_places < 0, 0, _gather(packed, jnp.maximum(flat_places, 0)))

    def pack(full: Any) -> Any:
        return jnp.pad(_gather(full, points.flat), padding)

    # This is JAX's public way to give a linear map its transpose, to every order and under `vmap`.
    # It takes square systems only, hence the padding.
    full = lax.custom_linear_solve(
        pack, jnp.pad(values, padding), spread, lambda _, cotangent: pack(cotangent)
    )
    return choose(places >= 0, full.reshape(points.shape), jnp.asarray(array))


def _gather(vector: Any, indices: Any) -> Any:
    return vector.at[indices].get(mode="promise_in_bounds", wrap_negative_indices=False)
