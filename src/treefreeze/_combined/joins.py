"""Rules for joining arrays, and putting a piece back into the array that it was cut from."""

import collections
import dataclasses
import math
from collections.abc import Sequence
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
    Scaled,
    Value,
    leaves_of,
    levels,
    root_of,
)
from treefreeze._combined.rewriter import Rewriter, Rewritten, apply_to_whole, base_of, rewrites
from treefreeze._combined.shapes import indexed
from treefreeze._jaxpr.atoms import atom_shape, aval_of
from treefreeze._regions.arrays import is_sharded
from treefreeze._regions.region import Axis, Block, Line
from treefreeze._types import Operand, Shape


@rewrites(Composite, "stack")
def _stack(rewriter: Rewriter, eqn: JaxprEqn, *operands: Composite) -> Rewritten:
    axis = eqn.params["axis"]
    pieces = [rewriter.call(eqn, lambda array: lax.expand_dims(array, [axis]), x) for x in operands]
    return _joined(rewriter, eqn, operands, pieces, axis)


@rewrites(Composite, "concatenate")
def _concatenate(rewriter: Rewriter, eqn: JaxprEqn, *operands: Value) -> Rewritten:
    return _joined(rewriter, eqn, operands, operands, eqn.params["dimension"])


def _joined(
    rewriter: Rewriter, eqn: JaxprEqn, operands: Sequence[Any], pieces: Sequence[Any], axis: Axis
) -> Rewritten:
    aval = aval_of(eqn.outvars[0])
    if is_sharded(aval.sharding) and aval.sharding.spec[axis] is not None:
        return None
    lengths = [atom_shape(a)[axis] if len(atom_shape(a)) == aval.ndim else 1 for a in eqn.invars]
    lines = np.split(np.arange(aval.shape[axis]), np.cumsum(lengths)[:-1])
    if any(isinstance(x, Factored) for x in pieces):
        if any((rewriter.is_perturbed(x) and not levels(x)) or type(x) is Patched for x in pieces):
            return None
        roots = [root_of(x) for x in pieces]
        root = LazyArray(lambda: lax.concatenate(list(map(rewriter.array, roots)), int(axis)))
        if all(isinstance(x, LazyArray) for x in roots):
            root = _simplified(root, aval, axis, roots, lines)
        return _factors_joined(root, aval.shape, axis, pieces, lines)
    bases = [base_of(rewriter, x) for x in pieces]
    trained = [
        (x, x.part if isinstance(x, Composite) else Block.of(base.shape), line)
        for x, base, line in zip(pieces, bases, lines, strict=True)
        if isinstance(x, Composite) or rewriter.is_perturbed(x)
    ]
    part = Block.around(
        own.with_line(axis, line[own.indices(axis)], aval.shape) for _, own, line in trained
    )
    if part.is_whole:
        return apply_to_whole(rewriter, eqn, operands)
    packed = []
    for x, own, _ in trained:
        wanted = part.with_line(axis, own.axes[axis], own.shape)
        packed.append(x.take(wanted) if isinstance(x, Patched) else blocks.take(wanted, x))
    # A piece that trains is all in the part, so the base need not depend on it.
    bases = [
        jnp.zeros_like(base) if rewriter.is_perturbed(base) and base is x else base
        for x, base in zip(pieces, bases, strict=True)
    ]
    base = LazyArray.of(lax.concatenate(bases, int(axis)))
    return Patched(base, part, (lax.concatenate(packed, int(axis)),), leaves_of(pieces))


def _simplified(
    joined: LazyArray, aval: Any, axis: Axis, roots: Sequence[LazyArray], lines: Sequence[Line]
) -> LazyArray:
    """The `joined` roots, without a copy if they were cut from one array and are in their order."""
    whole = Block.of(aval.shape)
    shapes = (whole.with_line(axis, line).packed_shape for line in lines)
    sources: Any = [x.source_of(Block.of(shape)) for x, shape in zip(roots, shapes, strict=True)]
    if all(sources) and all(array is sources[0][0] for array, _ in sources):
        indices = np.concatenate([part.indices(axis) for _, part in sources])
        array, part = sources[0][0], Block.around(part for _, part in sources)
        if part.packed_shape == aval.shape and np.array_equal(indices, part.indices(axis)):
            taken = LazyArray.of(array).take(part).then(lambda x: x.astype(aval.dtype))
            return dataclasses.replace(taken, source=(array, part))
    rereads, is_zero = any(x.rereads for x in roots), all(x.is_zero for x in roots)
    return dataclasses.replace(joined, rereads=rereads, is_zero=is_zero)


def _factors_joined(
    root: LazyArray, shape: Shape, axis: Axis, pieces: Sequence[Value], lines: Sequence[Line]
) -> Value:
    """The levels of all the pieces on their joined `root`. Each piece is at one of the `lines`."""
    placed = [(x, line) for piece, line in zip(pieces, lines, strict=True) for x in levels(piece)]
    value: Any = root
    shared, counts = (
        set(),
        collections.Counter(id(x.arrays[0]) for x, _ in placed if not x.masked_axes),
    )
    for x, line in sorted(placed, key=lambda pair: not isinstance(pair[0], Scaled)):
        part, first = x.part.with_line(axis, line[x.part.indices(axis)], shape), x.arrays[0]
        if not isinstance(x, Scaled):
            varying = [f for f in x.arrays if f.shape[axis + 1] > 1] or [
                min(x.arrays, key=jnp.size)
            ]
            factors = [
                _padded(f, 0, axis, line, shape) if any(f is v for v in varying) else f
                for f in x.arrays
            ]
        elif not x.masked_axes and first.shape[axis + 1] == 1 and counts[id(first)] == len(pieces):
            if id(first) in shared:
                continue
            shared.add(id(first))
            part, factors = part.widened([axis]), [first]
        elif first.shape[axis + 1] == 1 and (
            x.masked_axes or first.size * shape[axis] >= math.prod(shape)
        ):
            factors = [first]
        else:
            factors = [_padded(first, 1, axis, line, shape)]
        value = type(x)(value, part, tuple(factors), leaves_of(pieces))
    return value


def _padded(factor: Operand, fill: int, axis: Axis, line: Line, shape: Shape) -> Operand:
    """A piece's factor, with `fill` in the places of the other pieces."""
    lengths = [shape[axis] if a == axis + 1 else n for a, n in enumerate(factor.shape)]
    part = Block.of(tuple(lengths)).with_line(axis + 1, line)
    values = jnp.broadcast_to(factor, part.packed_shape)
    return blocks.put(part, jnp.full(lengths, fill, factor.dtype), values)


def cut(x: Any, part: Block) -> Value:
    """The packed form of a part of a frozen or factored value."""
    return indexed(x, root_of(x).take(part), {axis: part.axes[axis] for axis in part.cut_axes})


def written(x: Any, part: Block, piece: Any) -> Value:
    """`x` with a piece in its `part`. Both are frozen or factored."""
    if part.is_whole:
        return piece
    axis, whole = part.cut_axes[0], Block.of(part.shape)
    band = whole.with_line(axis, part.axes[axis])
    piece = written(cut(x, band), part.within(band), piece)
    lines = [np.setdiff1d(whole.indices(axis), band.axes[axis]), band.axes[axis]]
    old, new = root_of(x), root_of(piece)
    before, after = old.source_of(band), new.source_of(Block.of(band.packed_shape))
    if (old.is_zero and new.is_zero) or is_same_source(before, after):
        root = old
    else:
        root = LazyArray(lambda: blocks.put(band, old.read(), new.read()))
    return _factors_joined(
        root, part.shape, axis, [cut(x, whole.with_line(axis, lines[0])), piece], lines
    )


def is_same_source(left: Any, right: Any) -> bool:
    if not (left and right and left[0] is right[0]):
        return False
    return left[1].size == right[1].size == left[1].overlap(right[1]).size
