"""Regions: some of an array's elements, with a packed form."""

import abc
import dataclasses
import functools
import math
from collections.abc import Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.custom_derivatives import SymbolicZero
from jax.sharding import NamedSharding, PartitionSpec
from jaxtyping import Array, Bool, Inexact, Integer, Shaped

from treefreeze._regions.arrays import (
    KEEPS_BITS,
    choose,
    in_device_memory,
    in_memory_of,
    move_exactly,
    sharded_like,
)
from treefreeze._tree.leaves import NUMPY, is_too_wide, is_traced
from treefreeze._types import NDArray, Operand, Shape

# Below this share of the array, a scatter is quicker than reading a whole map.
_DENSE = 0.25


# Ascending indices along one axis of a block: a NumPy or JAX array, or `None` for all of them.
Line = Any
# The parameters of JAX's equations hold integers of both kinds.
Axis = int | np.integer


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
        return _take(self, array, KEEPS_BITS.get())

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
            result = move_exactly(functools.partial(_update_slice, spans), None, array, values)
        else:
            result = _put(self, array, values, KEEPS_BITS.get())
        return in_memory_of(array, result)

    def spread(self, values: Operand, like: Operand) -> Shaped[Array, "..."]:
        """A full-size array, sharded as `like` is, of zeros with `values` in the region."""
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

    The methods that give another block need NumPy indices, and may give all of the array or none.
    Such a block is not a pick: read and write it with `_combined/blocks.py`.

    Attributes:
        axes: For each axis its ascending indices, or `None` for all of them.
    """

    axes: tuple[Line, ...]

    @classmethod
    def of(cls, shape: Shape, lines: Iterable[Line] | None = None) -> "Block":
        """The block with these indices along each axis. By default it is the whole array."""
        pairs = zip([None] * len(shape) if lines is None else lines, shape, strict=True)
        return cls(tuple(shape), tuple(_simplest(line, length) for line, length in pairs))

    @classmethod
    def around(cls, blocks: Iterable["Block"]) -> "Block":
        """The smallest block that holds all of `blocks`."""
        return functools.reduce(lambda a, b: cls.of(a.shape, map(_union, a.axes, b.axes)), blocks)

    @property
    def cut_axes(self) -> list[int]:
        """The axes of which it has only some indices."""
        return [axis for axis, line in enumerate(self.axes) if line is not None]

    @property
    def is_whole(self) -> bool:
        return not self.cut_axes

    def indices(self, axis: Axis) -> Line:
        """The indices along `axis`, spelt out even if they are all of it."""
        return np.arange(self.shape[axis]) if self.axes[axis] is None else self.axes[axis]

    def widened(self, axes: Iterable[Axis]) -> "Block":
        """This block, with all of each of `axes`."""
        axes = set(axes)
        return self.of(
            self.shape, (None if a in axes else line for a, line in enumerate(self.axes))
        )

    def moved(self, shape: Shape, sources: Mapping[Any, Axis]) -> "Block":
        """The block of another array, whose axis `a` is this array's axis `sources[a]`."""
        lines = (self.axes[sources[a]] if a in sources else None for a in range(len(shape)))
        return self.of(shape, lines)

    def aligned(self, shape: Shape) -> "Block":
        """The block of an array that broadcasts to this one, or that this one broadcasts to."""
        pairs = enumerate(zip(shape, self.shape, strict=False))
        return self.moved(shape, {axis: axis for axis, (a, b) in pairs if a == b})

    def with_line(self, axis: Axis, line: Line, shape: Shape | None = None) -> "Block":
        """The block of this array, or another, that differs from this one along `axis` alone."""
        return self.of(shape or self.shape, [*self.axes[:axis], line, *self.axes[axis + 1 :]])

    def overlap(self, other: "Block") -> "Block":
        return self.of(self.shape, map(_intersection, self.axes, other.axes))

    def within(self, outer: "Block") -> "Block":
        """The same elements, as a block of the packed form of a block that holds them."""
        pairs = zip(outer.axes, self.axes, strict=True)
        lines = (own if all_ is None else np.searchsorted(all_, own) for all_, own in pairs)
        return self.of(outer.packed_shape, lines)

    @property
    def packed_shape(self) -> Shape:
        pairs = zip(self.shape, self.axes, strict=True)
        return tuple(length if indices is None else indices.shape[0] for length, indices in pairs)

    def mask(self) -> Bool[Array, "..."]:
        lines = (
            _along(jnp.zeros(self.shape[a], bool).at[self.axes[a]].set(True), a, len(self.shape))
            for a in self.cut_axes
        )
        return functools.reduce(jnp.logical_and, lines)

    def key(self) -> tuple[Any, ...]:
        # NumPy reorders the axes if a slice stands between two index arrays, so fill the gaps.
        run = range(self.cut_axes[0], self.cut_axes[-1] + 1)
        crossed = (_along(self.indices(axis), i, len(run)) for i, axis in enumerate(run))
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


def _simplest(line: Line, length: int) -> Line:
    if line is None or len(line) == length:
        return None
    return np.asarray(line, np.int32 if length <= np.iinfo(np.int32).max else np.int64)


def _union(left: Line, right: Line) -> Line:
    return None if left is None or right is None else np.union1d(left, right)


def _intersection(left: Line, right: Line) -> Line:
    if left is None or right is None:
        return right if left is None else left
    return np.intersect1d(left, right, assume_unique=True)


def _along(line: NDArray, axis: int, rank: int) -> Any:
    return line.reshape([-1 if other == axis else 1 for other in range(rank)])


def _slice(spans: tuple[range, ...], _: None, array: Array) -> Array:
    return lax.slice(array, [span.start for span in spans], [span.stop for span in spans])


def _update_slice(spans: tuple[range, ...], _: None, array: Operand, values: Operand) -> Operand:
    return lax.dynamic_update_slice(array, values, [span.start for span in spans])


_PROMISES = {"unique_indices": True, "mode": "promise_in_bounds", "wrap_negative_indices": False}


def _explicit_sharding(array: Array) -> NamedSharding | None:
    sharding = jax.typeof(array).sharding
    return sharding if sharding.mesh.explicit_axes else None


@functools.partial(jax.jit, inline=True, static_argnums=2)
def _take(region: Region, array: Array, _keeps_bits: bool) -> Array:
    def gather(region: Region, array: Array) -> Array:
        sharding = _explicit_sharding(array)
        packed = sharding and region.packed_sharding(sharding)
        return array.at[region.key()].get(out_sharding=packed, **_PROMISES)

    return move_exactly(gather, region, jnp.asarray(array))


@functools.partial(jax.jit, inline=True, static_argnums=3)
def _put(region: Region, array: NDArray, values: Array, _keeps_bits: bool) -> Array:
    def scatter(region: Region, array: Array, values: Array) -> Array:
        sharding = _explicit_sharding(array)
        return array.at[region.key()].set(values, out_sharding=sharding, **_PROMISES)

    return move_exactly(scatter, region, jnp.asarray(array), values)


def gather_map(points: Points) -> Integer[np.ndarray, "..."] | None:
    """For each element of the array, its position among `points` or -1. `None` for few points."""
    size = math.prod(points.shape)
    if points.size < _DENSE * size or size > np.iinfo(np.int32).max:
        return None
    places = np.full(size, -1, np.int32)
    places[np.asarray(points.flat)] = np.arange(points.size)
    return places.reshape(points.shape)


def put_by_gather(
    points: Points, places: Operand, array: Operand, values: Operand
) -> Inexact[Array, "..."]:
    """`points.put(array, values)` without a scatter, given `gather_map(points)`.

    A CPU scatters one element at a time, but gathers many at once. With a map in each direction,
    the write and its transpose are both gathers.
    """
    if not all(jax.typeof(x).sharding.mesh.empty for x in (array, values)):
        return points.put(array, values)
    return in_memory_of(array, _put_by_maps(points.flat, places, in_device_memory(array), values))


@jax.custom_jvp
@functools.partial(jax.jit, inline=True)
def _put_by_maps(flat: Array, places: Array, array: Array, values: Array) -> Array:
    def put() -> Array:
        return choose(places >= 0, _gather(values, jnp.maximum(places, 0)), array)

    # The condition always holds, and makes XLA store the result. Otherwise, on a CPU, each use
    # repeats the choice, and the gather that is left on its own is not vectorised.
    return lax.platform_dependent(
        cpu=lambda: lax.cond(flat[0] >= 0, put, lambda: array), default=put
    )


@functools.partial(_put_by_maps.defjvp, symbolic_zeros=True)
def _put_tangents(primals: Any, tangents: Any) -> tuple[Array, Any]:
    (flat, places, *_), (*_, array, values) = primals, tangents
    flat_places, padding = places.reshape(-1), (0, places.size - flat.size)

    def spread(_: object, packed: Array) -> Array:
        return jnp.where(flat_places < 0, 0, _gather(packed, jnp.maximum(flat_places, 0)))

    def pack(full: Array) -> Array:
        return jnp.pad(_gather(full, flat), padding)

    terms = [] if isinstance(array, SymbolicZero) else [jnp.where(places < 0, array, 0)]
    if not isinstance(values, SymbolicZero):
        # This is JAX's public way to give a linear map its transpose, to every order and under
        # `vmap`. It takes square systems only, hence the padding.
        full = lax.custom_linear_solve(
            pack, jnp.pad(values, padding), spread, lambda _, cotangent: pack(cotangent)
        )
        terms.append(full.reshape(places.shape))
    return _put_by_maps(*primals), functools.reduce(jnp.add, terms) if terms else array


def _gather(vector: Array, indices: Array) -> Array:
    return vector.at[indices].get(mode="promise_in_bounds", wrap_negative_indices=False)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Packed:
    """The selected elements of a partly selected leaf, as `partition` returns them.

    It is a pytree node with one leaf, so an optimiser's state is as small as the selection, and
    mixing it with a full-shape array fails rather than broadcasts.

    Attributes:
        values: The elements. Whole rows, columns or layers keep the leaf's rank; any other
            selection is a vector in row-major order.

    Examples:
        >>> selected, _ = tfz.partition(jnp.zeros((100, 4)), tfz.index[-8:])
        >>> selected.values.shape
        (8, 4)
    """

    __module__ = "treefreeze"

    values: Any


def is_packed(node: object) -> bool:
    return isinstance(node, Packed)
