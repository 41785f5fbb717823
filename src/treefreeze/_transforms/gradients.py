"""The gradient of a loss with respect to just the selected elements of a list of arrays."""

import functools
import logging
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from treefreeze._elements.picks import TracedPick, as_mask
from treefreeze._elements.region import Block, Points, Region
from treefreeze._errors import quoted
from treefreeze._jaxprs.parts.part import on_mesh_of
from treefreeze._jaxprs.parts.program import gradient_blocks
from treefreeze._trees.leaves import is_staging, is_traced

_LOGGER = logging.getLogger("treefreeze")

# From the full arrays to `(value, arrays)`, where the second is auxiliary.
Loss = Callable[[list[Any]], tuple[Any, list[Any]]]


def packed_gradients(
    loss: Loss, arrays: list[Any], picks: Sequence[TracedPick], names: Sequence[str]
) -> tuple[tuple[Any, list[Any]], list[Any], dict[str, str]]:
    """The loss's results, and each array's gradient, packed where its pick is a region.

    Returns:
        Also, by name, why each partly selected array that needed a dense gradient did.
    """
    results, gradients, fallbacks = _gradients(loss, arrays, picks, names)
    packed = [
        pick.take(gradient)
        if isinstance(pick, Region) and gradient.shape == pick.shape
        else gradient
        for gradient, pick in zip(gradients, picks, strict=True)
    ]
    return results, packed, fallbacks


def full_gradients(
    loss: Loss, arrays: list[Any], picks: Sequence[TracedPick], names: Sequence[str], **options: Any
) -> tuple[tuple[Any, list[Any]], list[Any]]:
    """The loss's results, and each array's full-shape gradient, zero where it is not picked."""
    # Skipping work takes the loss's whole program, and outside `jit` it may branch on values.
    if all(pick is True for pick in picks) or not is_staging():
        results, gradients = jax.value_and_grad(loss, has_aux=True, **options)(arrays)
    else:
        results, gradients, _ = _gradients(loss, arrays, picks, names, **options)
    return results, list(map(_full_shape, gradients, picks, arrays))


def _gradients(
    loss: Loss, arrays: list[Any], picks: Sequence[TracedPick], names: Sequence[str], **options: Any
) -> tuple[tuple[Any, list[Any]], list[Any], dict[str, str]]:
    """As `packed_gradients`, but a gradient that had to be computed whole is left so."""
    dense = functools.partial(jax.value_and_grad(loss, has_aux=True, **options), arrays)
    blocks = [pick if isinstance(pick, Block) else None for pick in picks]
    results, gradients, reasons = gradient_blocks(dense, blocks) if any(blocks) else (*dense(), {})
    fallbacks = {}
    for position, (name, pick) in enumerate(zip(names, picks, strict=True)):
        if reason := reasons.get(position) or _unsuitable(pick):
            _LOGGER.info("The whole gradient of %s is computed: %s.", quoted(name), reason)
            fallbacks[name] = reason
    return results, gradients, fallbacks


def _unsuitable(pick: TracedPick) -> str | None:
    if isinstance(pick, Points):
        return "the selected elements are scattered, rather than whole rows, columns or layers"
    return "its mask is traced, so fix it first with `select`" if is_traced(pick) else None


def _full_shape(gradient: Any, pick: TracedPick, array: Any) -> Any:
    if isinstance(pick, Block) and gradient.shape != pick.shape:
        with on_mesh_of(jax.typeof(array)):
            return pick.spread(gradient, array)
    return zero_outside(gradient, pick)


def zero_outside(derivative: Any, pick: TracedPick) -> Any:
    """Zero a derivative whose last axes are the leaf's, outside of what is picked."""
    if pick is True:
        return derivative
    mask = as_mask(pick)
    mask = mask.reshape((1,) * (derivative.ndim - mask.ndim) + mask.shape)
    return jnp.where(mask, derivative, jnp.zeros((), derivative.dtype))
