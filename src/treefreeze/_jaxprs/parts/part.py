"""Parts of arrays, and values that hold just a part."""

import contextlib
import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.interpreters import ad
from jax.sharding import NamedSharding

from treefreeze._elements.region import Block
from treefreeze._trees.leaves import Shape, is_traced

# Ascending indices along one axis, as a NumPy array or a traced one. `None` is all of them.
Line = Any
# The parameters of an equation hold integers of both kinds.
Axis = int | np.integer


class Part:
    """A line for each axis of an array. Unlike a `Block`, it may be the whole array."""

    def __init__(self, shape: Shape, lines: Iterable[Line] | None = None) -> None:
        self.shape = tuple(shape)
        pairs = zip([None] * len(shape) if lines is None else lines, shape, strict=True)
        self.lines = tuple(_simplest(line, length) for line, length in pairs)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Part) and all(map(_same, self.lines, other.lines))

    @property
    def cut_axes(self) -> list[int]:
        return [axis for axis, line in enumerate(self.lines) if line is not None]

    @property
    def is_whole(self) -> bool:
        return not self.cut_axes

    @property
    def packed_shape(self) -> Shape:
        return self.block().packed_shape

    def block(self) -> Block:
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

    def with_line(self, axis: Axis, line: Line, shape: Shape) -> "Part":
        """The part of another array, which differs from this one along `axis` alone."""
        return Part(shape, [*self.lines[:axis], line, *self.lines[axis + 1 :]])

    def without_axis(self, axis: Axis) -> "Part":
        before, after = slice(axis), slice(axis + 1, None)
        return Part(self.shape[before] + self.shape[after], self.lines[before] + self.lines[after])

    def with_axis(self, axis: Axis, length: int, line: Line) -> "Part":
        shape = (*self.shape[:axis], length, *self.shape[axis:])
        return Part(shape, [*self.lines[:axis], line, *self.lines[axis:]])

    def sharding(self, sharding: NamedSharding) -> NamedSharding:
        """How this part is laid out, in an array that is laid out by `sharding`."""
        return self.block().packed_sharding(sharding) if is_split(sharding) else sharding

    def zeros(self, aval: Any) -> Any:
        """This part of an array of zeros whose type is `aval`."""
        packed = aval.update(shape=self.packed_shape, sharding=self.sharding(aval.sharding))
        with on_mesh_of(aval):
            if jnp.issubdtype(aval.dtype, jax.dtypes.prng_key):  # JAX's zero would be a float0.
                return self.laid_out(jnp.zeros(self.packed_shape, aval.dtype), aval)
            return ad.zeros_like_aval(packed)

    def laid_out(self, value: Any, aval: Any) -> Any:
        """A packed `value`, on Explicit mesh axes as this part of an array of type `aval` is."""
        found, wanted = jax.typeof(value).sharding, self.sharding(aval.sharding)
        if not (is_split(found) or is_split(wanted)) or found.spec == wanted.spec:
            return value
        return jax.reshard(value, wanted if is_split(wanted) else found.update(spec=wanted.spec))


def join(parts: Iterable[Part | None]) -> Part | None:
    """The smallest part that holds all of `parts`, where `None` is no element at all."""
    present = [part for part in parts if part is not None]
    if len(present) < 2:
        return present[0] if present else None
    return Part(present[0].shape, map(_union, *(part.lines for part in present)))


@dataclasses.dataclass(frozen=True, eq=False)
class Held:
    """The packed `value` of one `part` of an array."""

    value: Any
    part: Part

    def take(self, part: Part) -> Any:
        """The packed value of a part that lies within this one."""
        if part == self.part:
            return self.value
        within = Part(self.part.packed_shape, map(_positions, part.lines, self.part.lines))
        with on_mesh_of(jax.typeof(self.value)):
            return within.block().take(jnp.asarray(self.value))


def is_split(sharding: NamedSharding) -> bool:
    """Whether a sharding spreads any axis over devices. A type records only Explicit mesh axes."""
    return any(names is not None for names in sharding.spec)


def on_mesh_of(aval: Any) -> Any:
    """A context in which new arrays are on the same mesh as those of this type."""
    # The user need not have set a mesh, and one program can switch it between Explicit and Auto.
    mesh = aval.sharding.mesh
    return contextlib.nullcontext() if mesh.empty else jax.sharding.use_abstract_mesh(mesh)


def _simplest(line: Line, length: int) -> Line:
    if line is None or len(line) == length:
        return None
    return line if is_traced(line) else np.asarray(line)


def _same(left: Line, right: Line) -> bool:
    known = isinstance(left, np.ndarray) and isinstance(right, np.ndarray)
    return left is right or (known and np.array_equal(left, right))


def _union(first: Line, *others: Line) -> Line:
    if all(_same(first, other) for other in others):
        return first
    known = all(isinstance(line, np.ndarray) for line in (first, *others))
    return np.unique(np.concatenate([first, *others])) if known else None


def _positions(line: Line, within: Line) -> Line:
    if within is None:
        return line
    return None if _same(line, within) else np.searchsorted(within, line)
