"""Rules for operations that cut an array into pieces or put it together, at fixed places.

A piece that lies outside the trained part is frozen, and one that lies inside it is a plain array.
"""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn

from treefreeze._jaxprs.rewrite.axes import applied_later, reshaped
from treefreeze._jaxprs.rewrite.elementwise import base_of, leaves_of, mixed
from treefreeze._jaxprs.rewrite.part import Axis, Line, Part, along, is_split, join
from treefreeze._jaxprs.rewrite.rewriter import Rewriter, apply, rewrites
from treefreeze._jaxprs.rewrite.values import AdaptedValue, Composite, Frozen, PatchedValue
from treefreeze._jaxprs.walk import atom_shape

_KINDS = (PatchedValue, AdaptedValue)


def picked(x: Composite, base: Frozen, sources: Mapping[Any, Line]) -> Any:
    """The value that has, along some axes, the elements of `x` at these indices."""
    shape = tuple(len(sources[a]) if a in sources else n for a, n in enumerate(x.shape))
    lines = list(x.part.lines)
    for axis in set(sources) & set(x.part.cut_axes):
        lines[axis] = np.flatnonzero(np.isin(sources[axis], lines[axis]))
    part, arrays = Part(shape, lines), list(x.arrays)
    if not part.size:
        return base
    for axis, source in sources.items():
        if isinstance(x, PatchedValue):
            places = np.searchsorted(x.part.indices(axis), source[part.indices(axis)])
            arrays = [along(arrays[0], axis, places)]
        else:
            arrays = [along(f, axis + 1, source) if f.shape[axis + 1] > 1 else f for f in arrays]
    return x.changed(base, part, *arrays)


@rewrites(_KINDS, "slice")
def _slice(_: Rewriter, eqn: JaxprEqn, x: Composite) -> Any:
    strides = eqn.params["strides"] or [1] * len(x.shape)
    ranges = map(range, eqn.params["start_indices"], eqn.params["limit_indices"], strides)
    sources = {
        a: np.arange(r.start, r.stop, r.step) for a, r in enumerate(ranges) if len(r) < x.shape[a]
    }
    return picked(x, applied_later(eqn, x.base), sources)


@rewrites(_KINDS, "rev")
def _reverse(_: Rewriter, eqn: JaxprEqn, x: Composite) -> Any:
    sources = {axis: np.arange(x.shape[axis])[::-1] for axis in eqn.params["dimensions"]}
    return picked(x, applied_later(eqn, x.base), sources)


@rewrites(_KINDS, "split")
def _split(_: Rewriter, eqn: JaxprEqn, x: Composite) -> Any:
    edges = itertools.accumulate(map(int, eqn.params["sizes"]), initial=0)
    return [_piece(x, eqn.params["axis"], *span) for span in itertools.pairwise(edges)]


@rewrites(_KINDS, "unstack")
def _unstack(_: Rewriter, eqn: JaxprEqn, x: Composite) -> Any:
    axis = eqn.params["axis"]

    def squeezed(piece: Any, aval: Any) -> Any:
        def squeeze(array: Any) -> Any:
            return lax.squeeze(array, [axis])

        if isinstance(piece, Composite):
            return reshaped(piece, piece.base.then(squeeze), aval)
        return piece.then(squeeze) if isinstance(piece, Frozen) else squeeze(piece)

    return [squeezed(_piece(x, axis, i, i + 1), var.aval) for i, var in enumerate(eqn.outvars)]


def _piece(x: Composite, axis: Axis, start: int, stop: int) -> Any:
    base = x.base.then(lambda array: lax.slice_in_dim(array, start, stop, axis=int(axis)))
    return picked(x, base, {axis: np.arange(start, stop)})


@rewrites(PatchedValue, "pad")
def _pad(rewriter: Rewriter, eqn: JaxprEqn, x: PatchedValue, padding: Any) -> Any:
    if rewriter.moves(padding):
        return mixed(rewriter, eqn, [x, padding])
    shape = atom_shape(eqn.outvars[0])
    kept, lines = list(x.part.lines), list(x.part.lines)
    for axis, (low, high, interior) in enumerate(eqn.params["padding_config"]):
        if low or high or interior:
            places = low + x.part.indices(axis) * (1 + interior)
            inside = (places >= 0) & (places < shape[axis])
            kept[axis], lines[axis] = x.part.indices(axis)[inside], places[inside]
    base, part = Frozen.of(apply(eqn, [x.base.read(), rewriter.array(padding)])), Part(shape, lines)
    return x.changed(base, part, x.take(Part(x.shape, kept))) if part.size else base


@rewrites(_KINDS, "stack")
def _stack(rewriter: Rewriter, eqn: JaxprEqn, *operands: Any) -> Any:
    axis = eqn.params["axis"]
    pieces = [rewriter.call(eqn, lambda array: lax.expand_dims(array, [axis]), x) for x in operands]
    return _joined(rewriter, eqn, operands, pieces, axis)


@rewrites(_KINDS, "concatenate")
def _concatenate(rewriter: Rewriter, eqn: JaxprEqn, *operands: Any) -> Any:
    return _joined(rewriter, eqn, operands, operands, eqn.params["dimension"])


def _joined(
    rewriter: Rewriter, eqn: JaxprEqn, operands: Sequence[Any], pieces: Sequence[Any], axis: Axis
) -> Any:
    aval: Any = eqn.outvars[0].aval
    kinds = {type(x) for x in pieces if isinstance(x, Composite)}
    if len(kinds) > 1 or (is_split(aval.sharding) and aval.sharding.spec[axis] is not None):
        return None
    bases = [base_of(rewriter, x) for x in pieces]
    starts = itertools.accumulate((base.shape[axis] for base in bases), initial=0)
    trained = [
        (x, x.part if isinstance(x, Composite) else Part(base.shape), start)
        for x, base, start in zip(pieces, bases, starts, strict=False)
        if isinstance(x, Composite) or rewriter.moves(x)
    ]
    part = join(
        own.with_line(axis, start + own.indices(axis), aval.shape) for _, own, start in trained
    )
    if kinds == {AdaptedValue}:
        if not all(isinstance(x, Composite) for x, _, _ in trained):
            return None
        terms = [_padded_factors(x, axis, start, aval.shape[axis]) for x, _, start in trained]
        base = Frozen.of(lax.concatenate(bases, int(axis)))
        return AdaptedValue(base, part, tuple(map(_ranks_joined, *terms)), leaves_of(pieces))
    if part.is_whole:
        return mixed(rewriter, eqn, operands)
    packed = []
    for x, own, _ in trained:
        wanted = part.with_line(axis, own.lines[axis], own.shape)
        packed.append(x.take(wanted) if isinstance(x, PatchedValue) else wanted.take(x))
    # A piece that trains is all in the part, so the base need not depend on it.
    bases = [
        jnp.zeros_like(base) if rewriter.moves(base) and base is x else base
        for x, base in zip(pieces, bases, strict=True)
    ]
    base = Frozen.of(lax.concatenate(bases, int(axis)))
    return PatchedValue(base, part, (lax.concatenate(packed, int(axis)),), leaves_of(pieces))


def _padded_factors(x: Composite, axis: Axis, start: int, length: int) -> list[Any]:
    """The factors of a piece, so that their product is zero in the other pieces' places."""
    factors = list(x.arrays)
    varying = [i for i, factor in enumerate(factors) if factor.shape[axis + 1] > 1]
    for i in varying or [1]:
        shape, widths = list(factors[i].shape), [(0, 0)] * factors[i].ndim
        shape[axis + 1], widths[axis + 1] = x.shape[axis], (start, length - start - x.shape[axis])
        factors[i] = jnp.pad(jnp.broadcast_to(factors[i], shape), widths)
    return factors


def _ranks_joined(*factors: Any) -> Any:
    shape = np.broadcast_shapes(*(factor.shape[1:] for factor in factors))
    return jnp.concatenate([jnp.broadcast_to(f, (len(f), *shape)) for f in factors])


@rewrites(PatchedValue, "dynamic_update_slice", "scatter", "scatter-add", "scatter-sub")
def _write(rewriter: Rewriter, eqn: JaxprEqn, x: Any, *others: Any) -> Any:
    if any(isinstance(other, Composite) or rewriter.moves(other) for other in others):
        return mixed(rewriter, eqn, [x, *others])
    others, old = tuple(map(rewriter.array, others)), x.base.read()
    base = apply(eqn, [old, *others])
    if eqn.primitive.name in ("scatter-add", "scatter-sub"):
        values = x.values + x.part.take(apply(eqn, [jnp.zeros_like(old), *others]))
    elif eqn.params.get("update_jaxpr") is None:
        update = 1 if eqn.primitive.name == "scatter" else 0
        marks = [jnp.ones_like(o, bool) if i == update else o for i, o in enumerate(others)]
        written = x.part.take(apply(eqn, [jnp.zeros_like(old, bool), *marks]))
        values = jnp.where(written, x.part.take(base), x.values)
    else:
        return None
    return x.changed(Frozen.of(base), x.part, values)
