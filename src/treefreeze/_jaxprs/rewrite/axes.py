"""Rules for operations that add, remove, reorder or regroup axes."""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn

from treefreeze._jaxprs.rewrite.elementwise import RETYPINGS
from treefreeze._jaxprs.rewrite.part import Part, is_split
from treefreeze._jaxprs.rewrite.rewriter import Rewriter, apply, apply_packed, rewrites
from treefreeze._jaxprs.rewrite.values import AdaptedValue, Frozen, PatchedValue
from treefreeze._jaxprs.walk import atom_shape
from treefreeze._trees.leaves import Shape

# Runs of axes that hold the same elements, before and after a reshape.
Groups = Sequence[tuple[list[int], list[int]]]


@rewrites(Frozen, "broadcast_in_dim", "reshape", "slice", "squeeze", "transpose", *RETYPINGS)
def _put_off(_: Rewriter, eqn: JaxprEqn, x: Frozen) -> Frozen:
    return applied_later(eqn, x)


def applied_later(eqn: JaxprEqn, x: Frozen) -> Frozen:
    result = x.then(lambda array: apply(eqn, [array]))
    if eqn.primitive.name == "transpose":
        return dataclasses.replace(result, transposes=(x, eqn.params["permutation"]))
    return result


@rewrites((PatchedValue, AdaptedValue), "transpose")
def _transpose(_: Rewriter, eqn: JaxprEqn, x: Any) -> Any:
    order = [int(axis) for axis in eqn.params["permutation"]]
    part = x.part.moved(atom_shape(eqn.outvars[0]), dict(enumerate(order)))
    if isinstance(x, AdaptedValue):
        order = [0, *(axis + 1 for axis in order)]
    return x.changed(applied_later(eqn, x.base), part, *(lax.transpose(a, order) for a in x.arrays))


@rewrites((PatchedValue, AdaptedValue), "broadcast_in_dim")
def _broadcast(_: Rewriter, eqn: JaxprEqn, x: Any) -> Any:
    shape, places = atom_shape(eqn.outvars[0]), eqn.params["broadcast_dimensions"]
    part = x.part.moved(shape, {place: axis for axis, place in enumerate(places)})
    if isinstance(x, PatchedValue):
        arrays = [apply_packed(eqn, x.arrays, part, shape=part.packed_shape)]
    else:
        new = [axis + 1 for axis in range(len(shape)) if axis not in places]
        arrays = [lax.expand_dims(factor, new) for factor in x.arrays]
    return x.changed(applied_later(eqn, x.base), part, *arrays)


@rewrites((PatchedValue, AdaptedValue), "reshape", "squeeze")
def _reshape(_: Rewriter, eqn: JaxprEqn, x: Any) -> Any:
    if eqn.primitive.name == "reshape" and eqn.params["dimensions"] is not None:
        return None
    return reshaped(x, applied_later(eqn, x.base), eqn.outvars[0].aval)


def reshaped(x: Any, base: Frozen, aval: Any) -> Any:
    """A composite value in the shape of `aval`, or `None` if it would have to be whole."""
    groups = list(_groups(x.shape, aval.shape))
    merged = _merged(x.part, [old for old, _ in groups])
    part = _unmerged(merged, aval.shape, [new for _, new in groups])
    if isinstance(x, AdaptedValue):
        factors = [_reshaped_factor(f, x.shape, aval.shape, groups) for f in x.arrays]
        grown = any(new.size > old.size for new, old in zip(factors, x.arrays, strict=True))
        too_large = grown and max(factor.size for factor in factors) >= math.prod(x.shape)
        return None if too_large else x.changed(base, part, *factors)
    if part.size == x.part.size:
        layout = part.sharding(aval.sharding) if is_split(aval.sharding) else None
        return x.changed(base, part, lax.reshape(x.values, part.packed_shape, out_sharding=layout))
    if part.is_whole or is_split(aval.sharding):
        return None
    # The elements are no block in the new shape, so those between them join in.
    wider = _merged(part, [new for _, new in groups])
    old = part.take(base.read()).reshape(wider.packed_shape)
    values = merged.within(wider).put(old, x.values.reshape(merged.packed_shape))
    return x.changed(base, part, values.reshape(part.packed_shape))


def _reshaped_factor(factor: Any, old_shape: Shape, new_shape: Shape, groups: Groups) -> Any:
    before, after = list(factor.shape[1:]), [1] * len(new_shape)
    for old, new in groups:
        if any(before[axis] > 1 for axis in old):
            for axis in old:
                before[axis] = old_shape[axis]
            for axis in new:
                after[axis] = new_shape[axis]
    return jnp.broadcast_to(factor, (len(factor), *before)).reshape(len(factor), *after)


def _groups(old: Shape, new: Shape) -> Iterator[tuple[list[int], list[int]]]:
    """The shortest runs of axes that hold the same elements in both shapes, ignoring length 1."""
    olds, news = ([axis for axis, n in enumerate(shape) if n > 1] for shape in (old, new))
    while olds:
        left, right = [olds.pop(0)], [news.pop(0)]
        while gap := math.prod(old[a] for a in left) - math.prod(new[a] for a in right):
            if gap < 0:
                left.append(olds.pop(0))
            else:
                right.append(news.pop(0))
        yield left, right


def _merged(part: Part, groups: list[list[int]]) -> Part:
    """The same elements, once each group of axes is flattened to one."""

    def line(axes: list[int]) -> Any:
        if len(axes) == 1 or not set(axes) & set(part.cut_axes):
            return part.lines[axes[0]]
        grid = np.ix_(*map(part.indices, axes))
        return np.ravel_multi_index(grid, [part.shape[axis] for axis in axes]).ravel()

    lengths = tuple(math.prod(part.shape[axis] for axis in axes) for axes in groups)
    return Part(lengths, map(line, groups))


def _unmerged(merged: Part, shape: Shape, groups: list[list[int]]) -> Part:
    """The smallest part that holds the same elements, once each axis is split into its group."""
    lines: list[Any] = [None] * len(shape)
    for axes, line in zip(groups, merged.lines, strict=True):
        if line is not None:
            coordinates = np.unravel_index(line, [shape[axis] for axis in axes])
            for axis, indices in zip(axes, coordinates, strict=True):
                lines[axis] = np.unique(indices)
    return Part(shape, lines)
