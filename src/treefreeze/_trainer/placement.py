"""Putting a trainer's arrays on the devices where they will stay.

A step's outputs are its next inputs. Unless they start out placed as they will come back, the
second step compiles again.
"""

from collections.abc import Iterable
from typing import Any

import jax
from jax.sharding import NamedSharding, PartitionSpec, Sharding

from treefreeze._elements.picks import Pick
from treefreeze._elements.region import Region
from treefreeze._trees.leaves import committed_sharding


def home_of(arrays: Iterable[Any]) -> Sharding | None:
    """Where an array belongs that is used with these: on all of their mesh, or on their device."""
    shardings = [s for s in map(committed_sharding, arrays) if s is not None]
    meshes = [sharding.mesh for sharding in shardings if isinstance(sharding, NamedSharding)]
    for mesh in (*meshes, jax.sharding.get_mesh()):
        if not mesh.empty:
            return NamedSharding(mesh, PartitionSpec())
    return shardings[0] if shardings else None


def placed(array: Any, home: Sharding | None) -> Any:
    """`array` at `home`, unless the user has already placed it there in some way."""
    if isinstance(array, jax.Array) and (home is None or _is_placed(array, home)):
        return array
    return jax.device_put(array, home)


def _is_placed(array: jax.Array, home: Sharding) -> bool:
    on_mesh = isinstance(array.sharding, NamedSharding)
    return array.committed and (on_mesh or not isinstance(home, NamedSharding))


def packed_in_place(pick: Pick, array: jax.Array) -> jax.Array:
    """What is picked of `array`, sharded like it as far as the packed shape allows."""
    if not isinstance(pick, Region):
        return array
    packed, sharding = pick.take(array), array.sharding
    if isinstance(sharding, NamedSharding):
        return jax.device_put(packed, pick.packed_sharding(sharding))
    return packed
