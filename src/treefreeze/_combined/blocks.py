"""Reading and writing blocks in a rewritten program, where a block may be the whole array."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import NamedSharding, PartitionSpec

from treefreeze._regions.arrays import is_sharded, on_mesh_of, sharded_like
from treefreeze._regions.region import Axis, Block, Line
from treefreeze._types import Operand


def take(part: Block, array: Any) -> Operand:
    """`part.take(array)`, on that array's mesh."""
    if part.is_whole:
        return array
    with on_mesh_of(array):
        return part.take(jnp.asarray(array))


def put(part: Block, array: Operand, values: Operand) -> Operand:
    """`part.put(array, values)`, on that array's mesh."""
    if part.is_whole:
        return values
    with on_mesh_of(array):
        return part.put(jnp.asarray(array), sharded(part, values, jax.typeof(array)))


def zeroed(part: Block, array: Operand) -> Operand:
    """The array with zeros in `part`, in a form that XLA fuses into its uses."""
    return jnp.where(sharded_like(array, part.mask()), jnp.full_like(array, 0), array)


def sharding(part: Block, whole: NamedSharding) -> NamedSharding:
    """The sharding of `part`, packed, in an array whose own is `whole`."""
    return part.packed_sharding(whole) if is_sharded(whole) else whole


def sharded(part: Block, values: Operand, aval: Any) -> Operand:
    """Packed `values`, sharded on Explicit mesh axes as `part` of an array of type `aval` is."""
    found, wanted = jax.typeof(values).sharding, sharding(part, aval.sharding)
    if not (is_sharded(found) or is_sharded(wanted)) or found.spec == wanted.spec:
        return values
    return jax.reshard(values, wanted if is_sharded(wanted) else found.update(spec=wanted.spec))


def find(indices: Operand, line: Line) -> tuple[Operand, Operand]:
    """Whether each traced index is in `line`, and its place there; 0 for one that is not."""
    layout = jax.typeof(indices).sharding
    if line[-1] - line[0] == len(line) - 1:
        places = indices - int(line[0])
        found = (places >= 0) & (places < len(line))
    elif is_sharded(layout):
        everywhere = jax.reshard(indices, layout.update(spec=PartitionSpec()))
        found, places = jax.reshard(find(everywhere, line), layout)
    else:
        line = jnp.asarray(line, indices.dtype)
        method = "compare_all" if len(line) <= 64 else "scan_unrolled"
        places, after = (
            jnp.searchsorted(line, indices, side, method=method) for side in ("left", "right")
        )
        found = places < after
    return found, jnp.where(found, places, 0).astype(indices.dtype)


def along(array: Operand, axis: Axis, indices: Line) -> Operand:
    """`array` at known `indices` of one axis, which ascend or descend."""
    if len(indices) > 1 and indices[0] > indices[-1]:
        return lax.rev(along(array, axis, indices[::-1]), [int(axis)])
    return take(Block.of(array.shape).with_line(axis, indices), array)
