"""Parts of arrays: a product of index sets that are known while the program is traced."""

import functools
import math
from collections.abc import Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import NamedSharding, PartitionSpec

from treefreeze._regions.arrays import is_split, on_mesh_of, sharded_like
from treefreeze._regions.region import Block
from treefreeze._tree.leaves import Shape

# Ascending indices along one axis, as a NumPy array. `None` is all of them.
Line = Any
# The parameters of an equation hold integers of both kinds.
Axis = int | np.integer


class Part:
    """A line for each axis of an array. Unlike a `Block`, it may be all of the array, or none."""

    def __init__(self, shape: Shape, lines: Iterable[Line] | None = None) -> None:
        self.shape = tuple(shape)
        pairs = zip([None] * len(shape) if lines is None else lines, shape, strict=True)
        self.lines: tuple[Line, ...] = tuple(_simplest(line, length) for line, length in pairs)

    def __repr__(self) -> str:
        return f"Part({self.packed_shape} of {self.shape})"

    @property
    def cut_axes(self) -> list[int]:
        return [axis for axis, line in enumerate(self.lines) if line is not None]

    @property
    def is_whole(self) -> bool:
        return not self.cut_axes

    @property
    def packed_shape(self) -> Shape:
        return self._block.packed_shape

    @property
    def size(self) -> int:
        return math.prod(self.packed_shape)

    @property
    def _block(self) -> Block:
        return Block(self.shape, self.lines)

    def indices(self, axis: Axis) -> Line:
        """The line along `axis`, spelt out even if it is all of the axis."""
        return np.arange(self.shape[axis]) if self.lines[axis] is None else self.lines[axis]

    def widened(self, axes: Iterable[Axis]) -> "Part":
        """This part, with all of each of `axes`."""
        axes = set(axes)
        return Part(self.shape, (None if a in axes else line for a, line in enumerate(self.lines)))

    def moved(self, shape: Shape, sources: Mapping[Any, Axis]) -> "Part":
        """The part of another array, whose axis `a` is this array's axis `sources[a]`."""
        lines = (self.lines[sources[a]] if a in sources else None for a in range(len(shape)))
        return Part(shape, lines)

    def aligned(self, shape: Shape) -> "Part":
        """The part of an array that broadcasts to this one, or that this one broadcasts to."""
        pairs = enumerate(zip(shape, self.shape, strict=False))
        return self.moved(shape, {axis: axis for axis, (a, b) in pairs if a == b})

    def with_line(self, axis: Axis, line: Line, shape: Shape | None = None) -> "Part":
        """The part of this array, or another, that differs from this one along `axis` alone."""
        return Part(shape or self.shape, [*self.lines[:axis], line, *self.lines[axis + 1 :]])

    def overlap(self, other: "Part") -> "Part":
        return Part(self.shape, map(_intersection, self.lines, other.lines))

    def within(self, outer: "Part") -> "Part":
        """The same elements, as a part of the packed form of a part that holds them."""
        return Part(outer.packed_shape, map(_positions, self.lines, outer.lines))

    def take(self, array: Any) -> Any:
        if self.is_whole:
            return array
        with on_mesh_of(array):
            return self._block.take(jnp.asarray(array))

    def put(self, array: Any, values: Any) -> Any:
        if self.is_whole:
            return values
        with on_mesh_of(array):
            return self._block.put(jnp.asarray(array), self.laid_out(values, jax.typeof(array)))

    def mask(self) -> Any:
        """True in this part, which is not whole. Broadcasts to the array."""
        return self._block.mask()

    def filled(self, array: Any, value: Any = 0) -> Any:
        """The array with one number all over this part, in a form that XLA fuses into its uses."""
        return jnp.where(sharded_like(array, self.mask()), jnp.full_like(array, value), array)

    def sharding(self, sharding: NamedSharding) -> NamedSharding:
        """How this part is laid out, in an array that is laid out by `sharding`."""
        return self._block.packed_sharding(sharding) if is_split(sharding) else sharding

    def laid_out(self, value: Any, aval: Any) -> Any:
        """A packed `value`, on Explicit mesh axes as this part of an array of type `aval` is."""
        found, wanted = jax.typeof(value).sharding, self.sharding(aval.sharding)
        if not (is_split(found) or is_split(wanted)) or found.spec == wanted.spec:
            return value
        return jax.reshard(value, wanted if is_split(wanted) else found.update(spec=wanted.spec))


def join(parts: Iterable[Part]) -> Part:
    """The smallest part that holds all of `parts`."""
    return functools.reduce(lambda a, b: Part(a.shape, map(_union, a.lines, b.lines)), parts)


def find(indices: Any, line: Line) -> tuple[Any, Any]:
    """Whether each traced index is in `line`, and its place there; 0 for one that is not."""
    sharding = jax.typeof(indices).sharding
    if line[-1] - line[0] == len(line) - 1:
        places = indices - int(line[0])
        found = (places >= 0) & (places < len(line))
    elif is_split(sharding):
        everywhere = jax.reshard(indices, sharding.update(spec=PartitionSpec()))
        found, places = jax.reshard(find(everywhere, line), sharding)
    else:
        line = jnp.asarray(line, indices.dtype)
        method = "compare_all" if len(line) <= 64 else "scan_unrolled"
        places, after = (
            jnp.searchsorted(line, indices, side, method=method) for side in ("left", "right")
        )
        found = places < after
    return found, jnp.where(found, places, 0).astype(indices.dtype)


def along(array: Any, axis: Axis, indices: Line) -> Any:
    """`array` at known `indices` of one axis, which ascend or descend."""
    if len(indices) > 1 and indices[0] > indices[-1]:
        return lax.rev(along(array, axis, indices[::-1]), [int(axis)])
    return Part(array.shape).with_line(axis, indices).take(array)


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


def _positions(line: Line, within: Line) -> Line:
    return line if within is None else np.searchsorted(within, line)
