"""From derivatives with respect to packed elements to ones of the leaf's full shape."""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from treefreeze._elements.picks import TracedPick, as_mask
from treefreeze._elements.region import Region
from treefreeze._jaxprs.rewrite.part import on_mesh_of


def unpacked(derivative: Any, region: Region, leaf: Any) -> Any:
    """A derivative whose last axes are packed, with the leaf's full shape in their place."""
    spread = functools.partial(region.spread, like=leaf)
    for _ in range(derivative.ndim - len(region.packed_shape)):
        spread = jax.vmap(spread)
    with on_mesh_of(leaf):
        return spread(derivative)


def zero_outside(derivative: Any, pick: TracedPick) -> Any:
    """Zero a derivative whose last axes are the leaf's, outside of what is picked."""
    if pick is True:
        return derivative
    mask = as_mask(pick)
    mask = mask.reshape((1,) * (derivative.ndim - mask.ndim) + mask.shape)
    return jnp.where(mask, derivative, jnp.zeros((), derivative.dtype))
