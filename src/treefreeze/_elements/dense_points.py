"""Writing scattered elements that make up much of an array, without a scatter.

A CPU scatters one element at a time, but gathers many at once. With a map in each direction, the
write and its transpose are both gathers.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Inexact, Integer

from treefreeze._elements.bits import choose
from treefreeze._elements.region import Points

# Below this share of the array, a scatter is quicker than reading a whole map.
_DENSE = 0.25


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
