"""Putting a trainer's arrays on the devices where they will stay.

A step's outputs are its next inputs. Unless they start out placed as they will come back, the
second step compiles again.
"""

import functools
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec, Sharding
from jaxtyping import Array

from treefreeze._compat import single_device_sharding
from treefreeze._tree.leaves import (
    as_strong_array,
    committed_sharding,
    in_dtype_of,
    is_too_wide,
    on_devices,
)
from treefreeze._types import Operand


def home_of(arrays: Iterable[Any], so_far: Sharding | None = None) -> Sharding | None:
    """Where an array belongs that is used with these: replicated on their mesh, or their device."""
    shardings = [s for s in (so_far, *map(committed_sharding, arrays)) if s is not None]
    meshes = [sharding.mesh for sharding in shardings if isinstance(sharding, NamedSharding)]
    for mesh in (*meshes, jax.sharding.get_mesh()):
        if not mesh.empty:
            return NamedSharding(mesh, PartitionSpec())
    # The device's own memory, even if that array is offloaded to the host's.
    return single_device_sharding(min(shardings[0].device_set, key=str)) if shardings else None


def placed(array: Operand, home: Sharding | None) -> Array:
    """`array` at `home`, unless the user has already placed it there in some way."""
    if isinstance(array, jax.Array) and (home is None or _is_placed(array, home)):
        return array
    return on_devices(array, home)


def _is_placed(array: jax.Array, home: Sharding) -> bool:
    on_mesh = isinstance(array.sharding, NamedSharding)
    return array.committed and (on_mesh or not isinstance(home, NamedSharding))


def placed_like(old: Array, new: Operand) -> Array:
    """`new`, with the dtype and placement of `old`, so that the step does not compile again."""
    new = in_dtype_of(old, as_strong_array(new))
    return on_devices(new, sharding) if (sharding := committed_sharding(old)) else new


@functools.lru_cache(64)
def count_at(count: int, home: Sharding | None) -> Array:
    with jax.ensure_compile_time_eval():
        return on_devices(np.uint32(count), home)


def snapshot(leaf: Any) -> Any:
    """A private copy of a NumPy array, which the caller could change. Other leaves as they are."""
    if not isinstance(leaf, np.ndarray) or leaf.dtype.hasobject:
        return leaf
    if is_too_wide(leaf) or leaf.dtype.kind in "SUMmT":
        return leaf.copy()
    # A CPU device shares this buffer with the step, where a plain copy might be copied again.
    return np.asarray(jnp.array(leaf))
