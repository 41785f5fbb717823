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


def packed_gradients(loss: Any, arrays: list[Any], picks: Any, names: Any) -> Any:
    """The loss's results, each array's packed gradient, and why some were computed whole."""
    from treefreeze._split.split import split_picks
    from treefreeze._transforms.combined import call_combined
    from treefreeze._trees.outline import Outline

    outline, fallbacks = Outline(list(arrays)), {}
    outline.names = tuple(names)  # pyright: ignore[reportAttributeAccessIssue]
    params, rest = split_picks(outline, picks)

    def of_params(params: Any) -> Any:
        results, reasons = call_combined(loss, params, rest, (), {})
        fallbacks.update(reasons)
        return results

    results, gradients = jax.value_and_grad(of_params, has_aux=True)(params)
    return results, jax.tree.leaves(gradients), fallbacks
