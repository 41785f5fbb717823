"""Rules for operations that rearrange, cut or join arrays at places known while tracing.

A piece that lies outside the trained part is frozen, and one that lies inside it is a plain array.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn

from treefreeze._combined import blocks
from treefreeze._combined.composites import (
    Composite,
    Factored,
    LazyArray,
    Patched,
    Value,
    root_of,
)
from treefreeze._combined.rewriter import (
    Rewriter,
    Rewritten,
    apply_lazily,
    apply_packed,
    apply_to_whole,
    rewrites,
)
from treefreeze._jaxpr.atoms import atom_shape
from treefreeze._jaxpr.primitives import RETYPINGS
from treefreeze._jaxpr.walk import apply
from treefreeze._regions.arrays import is_sharded
from treefreeze._regions.region import Block, Line
from treefreeze._types import Operand, Shape

# Runs of axes that hold the same elements, before and after a reshape.
Groups = Sequence[tuple[list[int], list[int]]]


@rewrites(LazyArray, "broadcast_in_dim", "reshape", "squeeze", "transpose", *RETYPINGS)
def _defer(_: Rewriter, eqn: JaxprEqn, x: LazyArray) -> LazyArray:
    return apply_lazily(eqn, x)


@rewrites(Composite, "transpose")
def _transpose(_: Rewriter, eqn: JaxprEqn, x: Composite) -> Rewritten:
    order = [int(axis) for axis in eqn.params["permutation"]]

    def transposed(x: Composite, base: Value) -> Value:
        part = x.part.moved(atom_shape(eqn.outvars[0]), dict(enumerate(order)))
        own = [0, *(axis + 1 for axis in order)] if isinstance(x, Factored) else order
        return x.changed(base, part, *(lax.transpose(a, own) for a in x.arrays))

    return x.rebuilt(apply_lazily(eqn, x.root), transposed)


@rewrites(Composite, "broadcast_in_dim")
def _broadcast(_: Rewriter, eqn: JaxprEqn, x: Composite) -> Rewritten:
    shape, places = atom_shape(eqn.outvars[0]), eqn.params["broadcast_dimensions"]

    def broadcast(x: Composite, base: Value) -> Value:
        part = x.part.moved(shape, {place: axis for axis, place in enumerate(places)})
        if isinstance(x, Patched):
            return x.changed(base, part, apply_packed(eqn, x.arrays, part, shape=part.packed_shape))
        new = [axis + 1 for axis in range(len(shape)) if axis not in places]
        return x.changed(base, part, *(lax.expand_dims(factor, new) for factor in x.arrays))

    return x.rebuilt(apply_lazily(eqn, x.root), broadcast)


@rewrites(Composite, "reshape", "squeeze")
def _reshape(_: Rewriter, eqn: JaxprEqn, x: Composite) -> Rewritten:
    if eqn.primitive.name == "reshape" and eqn.params["dimensions"] is not None:
        return None
    return x.rebuilt(apply_lazily(eqn, x.root), functools.partial(_reshaped, eqn.outvars[0].aval))


def _reshaped(aval: Any, x: Any, base: Any) -> Value | None:
    """One level in the shape of `aval`, or `None` if it would have to be whole."""
    groups = list(groups_of(x.shape, aval.shape))
    merged = _merged(x.part, [old for old, _ in groups])
    part = _unmerged(merged, aval.shape, [new for _, new in groups])
    if isinstance(x, Factored):
        factors = [_reshaped_factor(f, x.shape, aval.shape, groups) for f in x.arrays]
        grown = any(new.size > old.size for new, old in zip(factors, x.arrays, strict=True))
        too_large = grown and max(factor.size for factor in factors) >= math.prod(x.shape)
        loses_mask = x.masked_axes and (grown or part.size != x.part.size)
        return None if too_large or loses_mask else x.changed(base, part, *factors)
    if part.size == x.part.size:
        layout = blocks.sharding(part, aval.sharding) if is_sharded(aval.sharding) else None
        return x.changed(base, part, lax.reshape(x.values, part.packed_shape, out_sharding=layout))
    if part.is_whole or is_sharded(aval.sharding):
        return None
    # The elements are no block in the new shape, so those between them join in.
    wider = _merged(part, [new for _, new in groups])
    old = blocks.take(part, base.read()).reshape(wider.packed_shape)
    values = blocks.put(merged.within(wider), old, x.values.reshape(merged.packed_shape))
    return x.changed(base, part, values.reshape(part.packed_shape))


def _reshaped_factor(
    factor: Operand, old_shape: Shape, new_shape: Shape, groups: Groups
) -> Operand:
    before, after = list(factor.shape[1:]), [1] * len(new_shape)
    for old, new in groups:
        if any(before[axis] > 1 for axis in old):
            for axis in old:
                before[axis] = old_shape[axis]
            for axis in new:
                after[axis] = new_shape[axis]
    return jnp.broadcast_to(factor, (len(factor), *before)).reshape(len(factor), *after)


def groups_of(old: Shape, new: Shape) -> Iterator[tuple[list[int], list[int]]]:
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


def _merged(part: Block, groups: list[list[int]]) -> Block:
    """The same elements, once each group of axes is flattened to one."""

    def line(axes: list[int]) -> np.ndarray | None:
        if len(axes) == 1 or not set(axes) & set(part.cut_axes):
            return part.axes[axes[0]]
        grid = np.ix_(*map(part.indices, axes))
        return np.ravel_multi_index(grid, [part.shape[axis] for axis in axes]).ravel()

    lengths = tuple(math.prod(part.shape[axis] for axis in axes) for axes in groups)
    return Block.of(lengths, map(line, groups))


def _unmerged(merged: Block, shape: Shape, groups: list[list[int]]) -> Block:
    """The smallest part that holds the same elements, once each axis is split into its group."""
    lines: list[Any] = [None] * len(shape)
    for axes, line in zip(groups, merged.axes, strict=True):
        if line is not None:
            coordinates = np.unravel_index(line, [shape[axis] for axis in axes])
            for axis, indices in zip(axes, coordinates, strict=True):
                lines[axis] = np.unique(indices)
    return Block.of(shape, lines)


def indexed(x: Value, root: LazyArray, sources: Mapping[Any, Line]) -> Value:
    """A value's elements at the indices `sources` along some axes. `root` is already cut."""
    return (
        x.rebuilt(root, functools.partial(_indexed, sources)) if isinstance(x, Composite) else root
    )


def _indexed(sources: Mapping[Any, Line], x: Composite, base: Value) -> Value:
    shape = tuple(len(sources[a]) if a in sources else n for a, n in enumerate(x.shape))
    lines = list(x.part.axes)
    for axis in set(sources) & set(x.part.cut_axes):
        lines[axis] = np.flatnonzero(np.isin(sources[axis], lines[axis]))
    part, arrays = Block.of(shape, lines), list(x.arrays)
    if not part.size:
        return base
    for axis, source in sources.items():
        if isinstance(x, Patched):
            places = np.searchsorted(x.part.indices(axis), source[part.indices(axis)])
            arrays = [blocks.along(arrays[0], axis, places)]
        else:
            arrays = [
                blocks.along(f, axis + 1, source) if f.shape[axis + 1] > 1 else f for f in arrays
            ]
    return x.changed(base, part, *arrays)


@rewrites((Composite, LazyArray), "slice")
def _slice(_: Rewriter, eqn: JaxprEqn, x: Any) -> Rewritten:
    shape, params = atom_shape(eqn.invars[0]), eqn.params
    steps = params["strides"] or [1] * len(shape)
    part = Block.of(shape, map(np.arange, params["start_indices"], params["limit_indices"], steps))
    root = dataclasses.replace(apply_lazily(eqn, root_of(x)), source=root_of(x).source_of(part))
    return indexed(x, root, {axis: part.axes[axis] for axis in part.cut_axes})


@rewrites(Composite, "rev")
def _reverse(_: Rewriter, eqn: JaxprEqn, x: Composite) -> Rewritten:
    sources = {axis: np.arange(x.shape[axis])[::-1] for axis in eqn.params["dimensions"]}
    return indexed(x, apply_lazily(eqn, x.root), sources)


@rewrites((Composite, LazyArray), "split")
def _split(_: Rewriter, eqn: JaxprEqn, x: Any) -> Rewritten:
    edges = itertools.accumulate(map(int, eqn.params["sizes"]), initial=0)
    return [_piece(eqn, x, *span) for span in itertools.pairwise(edges)]


@rewrites(Composite, "unstack")
def _unstack(_: Rewriter, eqn: JaxprEqn, x: Composite) -> Rewritten:
    axis = eqn.params["axis"]

    def squeezed(piece: Value, aval: Any) -> Any:
        def squeeze(array: Operand) -> Operand:
            return lax.squeeze(array, [axis])

        if isinstance(piece, Composite):
            return piece.rebuilt(piece.root.then(squeeze), functools.partial(_reshaped, aval))
        return piece.then(squeeze) if isinstance(piece, LazyArray) else squeeze(piece)

    return [squeezed(_piece(eqn, x, i, i + 1), var.aval) for i, var in enumerate(eqn.outvars)]


def _piece(eqn: JaxprEqn, x: Any, start: int, stop: int) -> Value:
    axis, line, root = int(eqn.params["axis"]), np.arange(start, stop), root_of(x)
    source = root.source_of(Block.of(atom_shape(eqn.invars[0])).with_line(axis, line))
    root = root.then(lambda array: lax.slice_in_dim(array, start, stop, axis=axis))
    return indexed(x, dataclasses.replace(root, source=source), {axis: line})


@rewrites(Patched, "pad")
def _pad(rewriter: Rewriter, eqn: JaxprEqn, x: Patched, padding: Value) -> Rewritten:
    if rewriter.is_perturbed(padding):
        return apply_to_whole(rewriter, eqn, [x, padding])
    shape = atom_shape(eqn.outvars[0])
    kept, lines = list(x.part.axes), list(x.part.axes)
    for axis, (low, high, interior) in enumerate(eqn.params["padding_config"]):
        if low or high or interior:
            places = low + x.part.indices(axis) * (1 + interior)
            inside = (places >= 0) & (places < shape[axis])
            kept[axis], lines[axis] = x.part.indices(axis)[inside], places[inside]
    base, part = (
        LazyArray.of(apply(eqn, [x.base.read(), rewriter.array(padding)])),
        Block.of(shape, lines),
    )
    return x.changed(base, part, x.take(Block.of(x.shape, kept))) if part.size else base


@rewrites(Patched, "dynamic_update_slice", "scatter", "scatter-add", "scatter-sub")
def _write(rewriter: Rewriter, eqn: JaxprEqn, x: Any, *others: Any) -> Rewritten:
    if any(isinstance(other, Composite) or rewriter.is_perturbed(other) for other in others):
        return apply_to_whole(rewriter, eqn, [x, *others])
    others, old = tuple(map(rewriter.array, others)), x.base.read()
    base = apply(eqn, [old, *others])
    if eqn.primitive.name in ("scatter-add", "scatter-sub"):
        values = x.values + blocks.take(x.part, apply(eqn, [jnp.zeros_like(old), *others]))
    elif eqn.params.get("update_jaxpr") is None:
        update = 1 if eqn.primitive.name == "scatter" else 0
        marks = [jnp.ones_like(o, bool) if i == update else o for i, o in enumerate(others)]
        written = blocks.take(x.part, apply(eqn, [jnp.zeros_like(old, bool), *marks]))
        values = jnp.where(written, blocks.take(x.part, base), x.values)
    else:
        return None
    return x.changed(LazyArray.of(base), x.part, values)
