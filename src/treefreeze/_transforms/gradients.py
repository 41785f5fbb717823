"""The gradient of a loss with respect to just the selected elements of a list of arrays."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from treefreeze._elements.picks import TracedPick, as_mask
from treefreeze._elements.region import Region

# From the full arrays to `(value, arrays)`, where the second is auxiliary.
Loss = Callable[[list[Any]], tuple[Any, list[Any]]]


def packed_gradients(
    loss: Loss, arrays: list[Any], picks: Sequence[TracedPick], names: Sequence[str]
) -> tuple[tuple[Any, list[Any]], list[Any], dict[str, str]]:
    """The loss's results, and each array's gradient, packed where its pick is a region.

    Returns:
        Also, by name, why each partly selected array that needed a dense gradient did.
    """
    results, dense = jax.value_and_grad(loss, has_aux=True)(arrays)
    pairs = zip(dense, picks, strict=True)
    return results, [pick.take(g) if isinstance(pick, Region) else g for g, pick in pairs], {}


def full_gradients(
    loss: Loss, arrays: list[Any], picks: Sequence[TracedPick], names: Sequence[str], **options: Any
) -> tuple[tuple[Any, list[Any]], list[Any]]:
    """The loss's results, and each array's full-shape gradient, zero where it is not picked."""
    results, dense = jax.value_and_grad(loss, has_aux=True, **options)(arrays)
    return results, list(map(zero_outside, dense, picks))


def zero_outside(derivative: Any, pick: TracedPick) -> Any:
    """Zero a derivative whose last axes are the leaf's, outside of what is picked."""
    if pick is True:
        return derivative
    mask = as_mask(pick)
    mask = mask.reshape((1,) * (derivative.ndim - mask.ndim) + mask.shape)
    return jnp.where(mask, derivative, jnp.zeros((), derivative.dtype))
