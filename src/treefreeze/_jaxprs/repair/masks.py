"""Which elements of an array matter: none, all, or those marked in a boolean array.

The first two are known while tracing, so code that discards nothing gets no guards.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax.interpreters import ad

from treefreeze._jaxprs.walk import Atom, atom_shape


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class All:
    """Every element. Like `None`, it is a pytree with no leaves and passes through `scan`."""


ALL = All()
Mask = Any  # None, ALL or a boolean array


def is_partial(mask: Mask) -> bool:
    return mask is not None and mask is not ALL


def union(first: Mask, second: Mask) -> Mask:
    if first is None or second is ALL:
        return second
    return first if second is None or first is ALL else first | second


def intersection(first: Mask, second: Mask) -> Mask:
    if first is None or second is ALL:
        return first
    return second if second is None or first is ALL else first & second


def zeros(atom: Atom, dtype: Any = None) -> Any:
    """Zeros with the shape and sharding of `atom`."""
    aval: Any = atom.aval
    return ad.zeros_like_aval(aval if dtype is None else aval.update(dtype=dtype, weak_type=False))


def dense(mask: Mask, atom: Atom) -> Any:
    """A mask as a boolean array with the shape of `atom`."""
    if is_partial(mask):
        return fit(mask, atom)
    return zeros(atom, bool) if mask is None else ~zeros(atom, bool)


def indicator(mask: Mask, atom: Atom) -> Any:
    """A mask as ones and zeros that can stand in for `atom`."""
    aval: Any = atom.aval
    return dense(mask, atom).astype(aval.dtype)


def fit(mask: Mask, atom: Atom) -> Mask:
    """Give a mask the shape of `atom`: merge axes that it was broadcast along, and fill others."""
    shape = atom_shape(atom)
    if not is_partial(mask) or mask.shape == shape:
        return mask
    if not shape:
        return jnp.any(mask)
    merged = [axis for axis, size in enumerate(mask.shape) if size != 1 and shape[axis] == 1]
    return jnp.any(mask, merged, keepdims=True) | zeros(atom, bool)


def by_batch(masks: list[Mask], batch_rank: int, rank: int) -> Mask:
    """Whether anything is marked in each entry of the leading axes, padded to `rank` axes."""
    lanes = None
    for mask in masks:
        if is_partial(mask):
            mask = jnp.any(mask, tuple(range(batch_rank, mask.ndim)))
            mask = jnp.expand_dims(mask, tuple(range(batch_rank, rank)))
        lanes = union(lanes, mask)
    return lanes
