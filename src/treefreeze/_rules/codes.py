"""A frozen array as small integer codes, with one scale for each block of its last axis."""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias, TypeGuard

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import get_abstract_mesh
from jaxtyping import Array, Float32, Integer

from treefreeze._regions.arrays import (
    in_device_memory,
    is_sharded,
    mesh_sharding,
    on_mesh_of,
    with_sharding,
)
from treefreeze._tree.leaves import is_traced
from treefreeze._types import NDArray, Operand, Shape

# By axis, the start and the length of a window. The start may be traced.
Spans: TypeAlias = Mapping[int, tuple[Any, int]]

CODES_IN_A_BYTE = {"nf4": 2, "int8": 1}
_BLOCK = 64
# A leaf is encoded in pieces of about this many elements, or else one stacked layer at a time.
_PIECE = 2**20

# The NormalFloat levels of QLoRA (Dettmers et al., 2023), as bitsandbytes has them.
_NF4 = np.array(
    [
        *(-1.0, -0.6961928, -0.52507305, -0.3949175, -0.28444138, -0.18477343, -0.091050036, 0.0),
        *(0.0795803, 0.1609302, 0.2461123, 0.33791524, 0.44070983, 0.562617, 0.72295684, 1.0),
    ],
    np.float32,
)
# The two levels of each byte. To look both up at once takes half the time.
_NF4_PAIRS = _NF4[np.stack(np.divmod(np.arange(256), 16), axis=-1)]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Codes:
    """What a layout keeps of a quantised leaf.

    Attributes:
        codes: It has the leaf's axes and sharding, and the last axis is packed into bytes.
        scales: The largest magnitude in each block. The last block of a row may be short.
        kind: A key of `CODES_IN_A_BYTE`.
        length: The length of the leaf's last axis.
        dtype: The leaf's own dtype.
        sharded_axes: The axes that were spread over a mesh, which a tracer need not show.
    """

    codes: Any
    scales: Any
    kind: str = dataclasses.field(metadata={"static": True})
    length: int = dataclasses.field(metadata={"static": True})
    dtype: Any = dataclasses.field(metadata={"static": True})
    sharded_axes: tuple[int, ...] = dataclasses.field(metadata={"static": True})

    @classmethod
    def planned(cls, leaf: Any, kind: str) -> "Codes":
        """The abstract form of a leaf's codes."""
        *rows, length = leaf.shape
        axes = tuple(axis for axis in range(leaf.ndim) if _shards(leaf, axis) > 1)
        # Every shard of the last axis gets equally many bytes.
        shards = _shards(leaf, leaf.ndim - 1)
        width = shards * -(-length // (CODES_IN_A_BYTE[kind] * shards))
        codes = jax.ShapeDtypeStruct((*rows, width), np.uint8 if kind == "nf4" else np.int8)
        scales = jax.ShapeDtypeStruct((*rows, -(-length // _BLOCK)), np.float32)
        return cls(codes, scales, kind, length, leaf.dtype, axes)

    @property
    def shape(self) -> Shape:
        return (*self.codes.shape[:-1], self.length)

    @property
    def nbytes(self) -> int:
        return sum(x.size * x.dtype.itemsize for x in (self.codes, self.scales))

    def of(self, leaf: NDArray) -> "Codes":
        """These planned codes, filled in. A block that is not finite gets an infinite scale."""
        is_whole = is_traced(leaf) or 0 in self.sharded_axes
        step = len(leaf) if is_whole else max(1, _PIECE // math.prod(leaf.shape[1:]))
        pieces = []
        for start in range(0, len(leaf), step):
            piece = leaf if step >= len(leaf) else leaf[start : start + step]
            piece = _encode(in_device_memory(piece), self.kind, self.codes.shape[-1])
            pieces.append(jax.block_until_ready(piece))  # or all would be on the device at once
        codes, scales = (
            with_sharding(jnp.concatenate(parts), _sharding_for(leaf, parts[0].shape[-1]))
            for parts in zip(*pieces, strict=True)
        )
        return dataclasses.replace(self, codes=codes, scales=scales)

    def window(self, spans: Spans) -> Array:
        """Some of the values, for which no others are expanded."""
        # The operation that reads them may have switched the mesh's axes from Explicit to Auto.
        with on_mesh_of(self.codes):
            return self._window({a: (_on_this_mesh(start), n) for a, (start, n) in spans.items()})

    def _window(self, spans: Spans) -> Array:
        codes, scales, last = self.codes, self.scales, len(self.shape) - 1
        dtype = jax.dtypes.canonicalize_dtype(self.dtype)
        for axis in spans.keys() - {last}:
            codes, scales = (_cut(x, *spans[axis], axis) for x in (codes, scales))
        if last not in spans:
            return _expand(codes, scales, self.kind, self.length, dtype)
        start, length = spans[last]
        if isinstance(start, int):  # XLA fuses this slice into the expansion.
            return _cut(_expand(codes, scales, self.kind, self.length, dtype), start, length, last)
        per_byte, places = CODES_IN_A_BYTE[self.kind], start + lax.iota(start.dtype, length)
        levels = _levels(jnp.take(codes, places // per_byte, last, mode="clip"), self.kind)
        levels = jnp.where(places % per_byte == 0, levels[..., 0], levels[..., -1])
        return (levels * jnp.take(scales, places // _BLOCK, last, mode="clip")).astype(dtype)


def is_codes(leaf: object) -> TypeGuard[Codes]:
    return isinstance(leaf, Codes)


def expanded(leaf: Any) -> Any:
    """A leaf that a layout keeps, as the model gets it."""
    return with_sharding(leaf.window({}), mesh_sharding(leaf.codes)) if is_codes(leaf) else leaf


def unexpanded(leaf: Any) -> Any:
    """A leaf that a layout keeps, or just its shape and dtype if it would have to be expanded."""
    return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype) if is_codes(leaf) else leaf


@functools.partial(jax.jit, static_argnums=(1, 2))
def _encode(piece: Array, kind: str, width: int) -> tuple[Array, Array]:
    count, size = -(-piece.shape[-1] // _BLOCK), width * CODES_IN_A_BYTE[kind]

    def encode(piece: Array) -> tuple[Array, Array]:
        blocks = _resized(piece.astype(np.float32), count * _BLOCK)
        blocks = blocks.reshape(*piece.shape[:-1], count, _BLOCK)
        scales = jnp.where(jnp.isfinite(blocks), abs(blocks), np.inf).max(-1, keepdims=True)
        # bitsandbytes multiplies by the reciprocal, and so does XLA for a division. That would
        # underflow for the largest floats, so those are first made smaller by a power of two.
        shrink = jnp.where(scales > 2.0**100, np.float32(2.0**-100), 1)
        scaled = blocks * shrink * (1 / jnp.where(scales > 0, scales * shrink, 1))
        if kind == "nf4":
            codes = sum((scaled > edge).astype(np.uint8) for edge in (_NF4[:-1] + _NF4[1:]) / 2)
        else:
            codes = jnp.round(scaled * 127).astype(np.int8)
        codes = _resized(lax.collapse(jnp.asarray(codes), piece.ndim - 1), size)
        return codes[..., ::2] << 4 | codes[..., 1::2] if kind == "nf4" else codes, scales[..., 0]

    return _sharded(encode, (_sharding_for(piece, width), _sharding_for(piece, count)), piece)


@functools.partial(jax.jit, static_argnums=(2, 3, 4), inline=True)
def _expand(codes: Array, scales: Array, kind: str, length: int, dtype: Any) -> Array:
    def expand(codes: Array, scales: Array) -> Array:
        levels = lax.collapse(_levels(codes, kind), codes.ndim - 1)
        blocks = _resized(levels, scales.shape[-1] * _BLOCK).reshape(*scales.shape, _BLOCK)
        values = lax.collapse(blocks * scales[..., None], codes.ndim - 1)
        return values[..., :length].astype(dtype)

    return _sharded(expand, mesh_sharding(codes), codes, scales)


def _levels(codes: Integer[Array, "*bytes"], kind: str) -> Float32[Array, "*bytes codes"]:
    """The numbers between -1 and 1 that each byte stands for."""
    if kind == "int8":
        return codes.astype(np.float32)[..., None] / 127
    return jnp.take(_NF4_PAIRS, codes.astype(np.int32), 0, mode="clip")


def _on_this_mesh(start: Any) -> Any:
    mesh = jax.typeof(start).sharding.mesh
    return start if mesh.empty or mesh == get_abstract_mesh() else jax.reshard(start, jax.P())


def _cut(array: Operand, start: Any, length: int, axis: int) -> Operand:
    if isinstance(start, int):
        return lax.slice_in_dim(array, start, start + length, axis=axis)
    return lax.dynamic_slice_in_dim(array, start, length, axis, allow_negative_indices=False)


def _resized(array: Array, length: int) -> Array:
    """An array with its last axis cut, or padded with zeros, to this length."""
    if (extra := length - array.shape[-1]) <= 0:
        return array[..., :length]
    return jnp.pad(array, [(0, 0)] * (array.ndim - 1) + [(0, extra)])


def _shards(array: object, axis: int) -> int:
    """Over how many devices an axis is known to be spread."""
    sharding = mesh_sharding(array)
    names = sharding.spec[axis] if sharding and axis < len(sharding.spec) else None
    names = names if isinstance(names, tuple) else (names,)
    return math.prod(sharding.mesh.shape[name] for name in names if name)


def _sharding_for(leaf: NDArray, length: int) -> Any:
    """A leaf's `mesh_sharding`, for an array whose last axis has this length instead."""
    sharding, last = mesh_sharding(leaf), leaf.ndim - 1
    if length % _shards(leaf, last):
        return sharding.update(spec=jax.P(*sharding.spec[:last]))
    return sharding


def _sharded(fun: Callable[..., Any], shardings: Any, *arrays: Array) -> Any:
    """`fun(*arrays)`, with these `shardings`. XLA chooses those on the way, on any mesh axis."""
    if not is_sharded(own := jax.typeof(arrays[0]).sharding):
        return fun(*arrays)
    specs = jax.tree.map(lambda sharding: sharding.spec, shardings)
    with on_mesh_of(arrays[0]):
        return jax.sharding.auto_axes(fun, axes=own.mesh.explicit_axes, out_sharding=specs)(*arrays)
