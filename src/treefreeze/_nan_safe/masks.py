"""Which elements of an array matter: none, all, or those marked in a boolean array.

The first two are known while tracing, so code that discards nothing gets no guards.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn
from jax.interpreters import ad

from treefreeze._jaxpr.walk import Atom, atom_shape, bind, dot_axes, is_inexact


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


def complement(mask: Mask) -> Mask:
    return ~mask if is_partial(mask) else ALL if mask is None else None


def route(eqn: JaxprEqn, operands: list[Any]) -> list[Any]:
    """The results of a linear equation that any marked element goes into.

    Each inexact operand is given as a mask, and each index as its value.
    """
    if eqn.primitive.name == "scatter-sub":  # Its indicators could cancel.
        return [dense(ALL, var) for var in eqn.outvars]
    indicators = [
        indicator(operand, atom) if is_inexact(atom) else operand
        for operand, atom in zip(operands, eqn.invars, strict=True)
    ]
    return [result != 0 for result in bind(eqn, indicators)]


def by_lane(eqn: JaxprEqn, side: int, mask: Mask) -> Mask:
    """The results of a `dot_general` that read only marked elements of one operand."""
    if not is_partial(mask):
        return mask
    places, rank = dot_axes(eqn)[side], len(atom_shape(eqn.outvars[0]))
    lanes = jnp.all(fit(mask, eqn.invars[side]), eqn.params["dimension_numbers"][0][side])
    lanes = arrange(lanes, [places[axis] for axis in sorted(places)])
    return jnp.expand_dims(lanes, [axis for axis in range(rank) if axis not in places.values()])


def arrange(array: Any, places: Sequence[int]) -> Any:
    """Sort the axes of an array by the places where they belong."""
    return jnp.transpose(array, np.argsort(places).tolist())
