"""Which elements of an array matter: none, all, or those marked in a boolean array.

The first two are known while tracing, so code that discards nothing is left as it is.
"""

import enum
from collections.abc import Sequence
from typing import Any, Final, TypeAlias, TypeGuard

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn
from jax.interpreters import ad
from jax.typing import DTypeLike

from treefreeze._jaxpr.atoms import Atom, atom_shape, aval_of, dot_axes, is_inexact
from treefreeze._jaxpr.walk import bind
from treefreeze._types import Operand


@jax.tree_util.register_static
class All(enum.Enum):
    """Every element. Like `None`, it is a pytree with no leaves and passes through `scan`."""

    ALL = enum.auto()


ALL: Final = All.ALL
Mask: TypeAlias = Operand | All | None


def is_partial(mask: Mask) -> TypeGuard[Operand]:
    return mask is not None and mask is not ALL


def union(first: Mask, second: Mask) -> Mask:
    if first is None or second is ALL:
        return second
    return first if second is None or first is ALL else first | second


def intersection(first: Mask, second: Mask) -> Mask:
    if first is None or second is ALL:
        return first
    return second if second is None or first is ALL else first & second


def marked(mask: Operand | All, flags: Operand) -> Operand:
    """`intersection`, for two that are known to give an array."""
    return flags if mask is ALL else mask & flags


def zeros(atom: Atom, dtype: DTypeLike | None = None) -> Any:
    """Zeros with the shape and sharding of `atom`."""
    aval = aval_of(atom)
    return ad.zeros_like_aval(aval if dtype is None else aval.update(dtype=dtype, weak_type=False))


def dense(mask: Mask, atom: Atom) -> Operand:
    """A mask as a boolean array with the shape of `atom`."""
    if is_partial(mask := reshaped_for(mask, atom)):
        return mask
    return zeros(atom, bool) if mask is None else ~zeros(atom, bool)


def dense_all(masks: Sequence[Mask], atoms: Sequence[Atom], exact: Mask = None) -> list[Mask]:
    """Masks whose types are always the same, as a loop's carry and a `cond`'s branches need.

    An atom that holds no floats gets the mask `exact`.
    """
    return [dense(m, x) if is_inexact(x) else exact for m, x in zip(masks, atoms, strict=True)]


def indicator(mask: Mask, atom: Atom) -> Operand:
    """A mask as ones and zeros that can stand in for `atom`."""
    return dense(mask, atom).astype(aval_of(atom).dtype)


def reshaped_for(mask: Mask, atom: Atom) -> Mask:
    """Give a mask the shape of `atom`: merge axes that it was broadcast along, and fill others."""
    shape = atom_shape(atom)
    if not is_partial(mask) or mask.shape == shape:
        return mask
    if not shape:
        return jnp.any(mask)
    merged = [axis for axis, size in enumerate(mask.shape) if size != 1 and shape[axis] == 1]
    return jnp.any(mask, merged, keepdims=True) | zeros(atom, bool)


def by_batch(masks: Sequence[Mask], batch_rank: int, rank: int) -> Mask:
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
    """For a linear equation, masks of the result elements that any marked element goes into.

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
    """A mask of the result elements of a `dot_general` that read only marked ones of an operand."""
    if not is_partial(mask):
        return mask
    places, rank = dot_axes(eqn)[side], len(atom_shape(eqn.outvars[0]))
    lanes = jnp.all(dense(mask, eqn.invars[side]), eqn.params["dimension_numbers"][0][side])
    lanes = arrange(lanes, [places[axis] for axis in sorted(places)])
    return jnp.expand_dims(lanes, [axis for axis in range(rank) if axis not in places.values()])


def arrange(array: Any, places: Sequence[int]) -> Operand:
    """Transpose an array so that its axes are in the order of their `places`."""
    return jnp.transpose(array, np.argsort(places).tolist())
