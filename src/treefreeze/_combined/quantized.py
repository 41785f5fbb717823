"""Rules for a quantised array, which is expanded only a window at a time.

An operation that moves or casts elements changes how a window is read. A look-up reads a window for
each index, and a product reads one in each step of a loop.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn

from treefreeze._combined import blocks
from treefreeze._combined.composites import LazyArray, Value
from treefreeze._combined.lookups import as_signed, is_inside, result_axes
from treefreeze._combined.rewriter import Rewriter, Rewritten, apply_lazily, rewrites
from treefreeze._combined.shapes import groups_of
from treefreeze._combined.skipping_dot import labels_of
from treefreeze._jaxpr.atoms import atom_shape, aval_of, is_inexact
from treefreeze._jaxpr.primitives import IN_PLACE
from treefreeze._jaxpr.walk import apply
from treefreeze._regions.region import Block
from treefreeze._rules.codes import Codes, Spans
from treefreeze._tree.flatten import replaced
from treefreeze._tree.leaves import at_least_float32, is_inexact_array
from treefreeze._types import Operand, Shape

# A product expands about this many elements at once, in at most so many steps.
_TILE, _MOST_TILES = 2**18, 32
# A matrix with fewer elements is not worth a loop.
_SMALL = 2**15


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class QuantizedArray(LazyArray):
    """A lazy array of which any window can be computed alone.

    Attributes:
        shape: Its shape.
        window: Computes some of it.
        axes: Those that a window may cut, each with whether a loop should go along it.
    """

    shape: Shape
    window: Callable[[Spans], Operand]
    axes: Mapping[int, bool]

    @classmethod
    def of_codes(cls, name: str, codes: Codes) -> "QuantizedArray":
        shape, spec = codes.shape, jax.typeof(codes.codes).sharding.spec
        slow = {*codes.sharded_axes, len(shape) - 1}
        axes = {axis: axis not in slow for axis in range(len(shape)) if not spec[axis]}
        read = functools.partial(codes.window, {})
        return cls(
            read, True, leaves=frozenset({name}), shape=shape, window=codes.window, axes=axes
        )

    def derive(
        self, aval: Any, window: Callable[[Spans], Operand], axes: Mapping[int, int]
    ) -> "QuantizedArray":
        """An array of this type, whose `axes` can be cut if the given ones of this array can."""
        spec, read = aval.sharding.spec, functools.partial(window, {})
        own = {new: self.axes[old] for new, old in axes.items() if old in self.axes}
        own = {axis: is_quick for axis, is_quick in own.items() if not spec[axis]}
        return dataclasses.replace(self, read=read, shape=aval.shape, window=window, axes=own)

    def cut(self, outer: Spans, aval: Any) -> "QuantizedArray | None":
        """A window as an array of this type, which may leave out axes of length 1."""
        outer = {axis: span for axis, span in outer.items() if span[1] < self.shape[axis]}
        if not outer.keys() <= self.axes.keys():
            return None
        shape = _shape_of(self.shape, outer)
        axes = {new[0]: old[0] for old, new in groups_of(shape, aval.shape)}

        def window(spans: Spans) -> Operand:
            inner = {axes[axis]: span for axis, span in spans.items()}
            inner |= {a: (outer[a][0] + inner[a][0], inner[a][1]) for a in inner.keys() & outer}
            return self.window({**outer, **inner}).reshape(_shape_of(aval.shape, spans))

        return self.derive(aval, window, axes)

    def use(self, fun: Callable[[Any], Any]) -> Any:
        """Unlike a row in a loop, it needs `prevent_cse`, or XLA would keep the expanded array."""
        return jax.checkpoint(lambda: fun(self.read()))()


def _shape_of(shape: Shape, spans: Spans) -> Shape:
    return tuple(spans[axis][1] if axis in spans else n for axis, n in enumerate(shape))


def _whole_lazily(rewriter: Rewriter, eqn: JaxprEqn, x: QuantizedArray) -> LazyArray:
    rewriter.report(eqn, x.leaves, "cannot work on a window alone")
    return apply_lazily(eqn, x)


@rewrites(QuantizedArray, *IN_PLACE, "sharding_constraint")
def _elementwise(rewriter: Rewriter, eqn: JaxprEqn, *operands: Any) -> Rewritten:
    side = next(i for i, x in enumerate(operands) if isinstance(x, QuantizedArray))
    x, shapes = operands[side], list(map(atom_shape, eqn.invars))

    def applied(array: Operand) -> Operand:
        return apply(eqn, list(map(rewriter.array, replaced(operands, [side], [array]))))

    if not x.shape or sum(map(bool, shapes)) > 1:
        rewriter.report(eqn, x.leaves, "combines it with another array")
        return x.use(applied)
    spec = getattr(eqn.params.get("sharding"), "spec", ())
    axes = {axis: axis for axis in range(len(x.shape)) if axis >= len(spec) or not spec[axis]}
    return x.derive(eqn.outvars[0].aval, lambda spans: applied(x.window(spans)), axes)


@rewrites(QuantizedArray, "transpose")
def _transpose(_: Rewriter, eqn: JaxprEqn, x: QuantizedArray) -> Rewritten:
    axes = dict(enumerate(map(int, eqn.params["permutation"])))

    def window(spans: Spans) -> Operand:
        return apply(eqn, [x.window({axes[axis]: span for axis, span in spans.items()})])

    return x.derive(eqn.outvars[0].aval, window, axes)


@rewrites(QuantizedArray, "broadcast_in_dim", "reshape", "squeeze")
def _reshape(rewriter: Rewriter, eqn: JaxprEqn, x: QuantizedArray) -> Rewritten:
    name, shape = eqn.primitive.name, atom_shape(eqn.outvars[0])
    if math.prod(shape) != math.prod(x.shape) or (name == "reshape" and eqn.params["dimensions"]):
        return _whole_lazily(rewriter, eqn, x)
    # Of axes that are split or merged, the first can be cut.
    axes = {
        new[0]: old[0]
        for old, new in groups_of(x.shape, shape)
        if 0 in (x.shape[old[0]] % shape[new[0]], shape[new[0]] % x.shape[old[0]])
    }

    def window(spans: Spans) -> Operand:
        inner, covered, excess = {}, dict(spans), {}
        for axis, (start, n) in spans.items():
            length = x.shape[axes[axis]]
            if (parts := shape[axis] // length) <= 1:
                inner[axes[axis]] = start * (length // shape[axis]), n * (length // shape[axis])
                continue
            rows = min(length, (n - 2) // parts + 2)  # enough wherever the window starts
            first = jnp.minimum(start // parts, length - rows)
            inner[axes[axis]], covered[axis] = (first, rows), (None, rows * parts)
            excess[axis] = start - first * parts, n
        own = {key: _shape_of(shape, covered) for key in eqn.params.keys() & {"new_sizes", "shape"}}
        piece = apply(eqn, [x.window(inner)], **own)
        for axis, (start, n) in excess.items():
            piece = lax.dynamic_slice_in_dim(piece, start, n, axis)
        return piece

    return x.derive(eqn.outvars[0].aval, window, axes)


@rewrites(QuantizedArray, "slice")
def _slice(rewriter: Rewriter, eqn: JaxprEqn, x: QuantizedArray) -> Rewritten:
    starts, aval = map(int, eqn.params["start_indices"]), aval_of(eqn.outvars[0])
    is_strided = max(eqn.params["strides"] or [1]) > 1
    spans = dict(enumerate(zip(starts, aval.shape, strict=True)))
    return (None if is_strided else x.cut(spans, aval)) or _whole_lazily(rewriter, eqn, x)


@rewrites(QuantizedArray, "split", "unstack")
def _split(_: Rewriter, eqn: JaxprEqn, x: QuantizedArray) -> Rewritten:
    sizes = list(map(int, eqn.params.get("sizes", [1] * len(eqn.outvars))))
    spans = zip(itertools.accumulate(sizes, initial=0), sizes, eqn.outvars, strict=False)
    pieces: Any = [x.cut({int(eqn.params["axis"]): (i, n)}, var.aval) for i, n, var in spans]
    return pieces if all(pieces) and all(sizes) else None


@rewrites(QuantizedArray, "dynamic_slice")
def _dynamic_slice(rewriter: Rewriter, eqn: JaxprEqn, x: Any, *starts: Value) -> Rewritten:
    if not isinstance(x, QuantizedArray):
        return None
    pairs = zip(map(rewriter.array, starts), eqn.params["slice_sizes"], x.shape, strict=True)
    spans = ((jnp.clip(as_signed(start), 0, n - width), width) for start, width, n in pairs)
    return x.cut(dict(enumerate(spans)), eqn.outvars[0].aval)


@rewrites(QuantizedArray, "gather")
def _gather(rewriter: Rewriter, eqn: JaxprEqn, x: Any, indices: Value) -> Rewritten:
    numbers, widths = eqn.params["dimension_numbers"], eqn.params["slice_sizes"]
    if not isinstance(x, QuantizedArray) or numbers.operand_batching_dims:
        return None
    cut = [axis for axis, width in enumerate(widths) if width < x.shape[axis]]
    if not set(cut) <= x.axes.keys():
        return None
    indices, aval = as_signed(rewriter.array(indices)), aval_of(eqn.outvars[0])

    def window(index: Operand) -> Operand:
        given = dict(zip(numbers.start_index_map, index, strict=True))
        starts = {a: jnp.clip(start, 0, x.shape[a] - widths[a]) for a, start in given.items()}
        piece = x.window({axis: (starts.get(axis, 0), widths[axis]) for axis in cut})
        return lax.squeeze(piece, numbers.collapsed_slice_dims)

    def look_up(spans: Spans) -> Operand:
        own = lax.dynamic_slice_in_dim(whole, *spans[listing[0]]) if spans else whole
        found = functools.reduce(lambda fun, _: jax.vmap(fun), listing, window)(own)
        found = lax.transpose(found, np.argsort([*listing, *numbers.offset_dims]).tolist())
        if eqn.params["mode"] == lax.GatherScatterMode.FILL_OR_DROP:
            found = jnp.where(is_inside(eqn, own), found, aval.dtype.type(eqn.params["fill_value"]))
        return blocks.sharded(Block.of(found.shape), found, aval)

    listing = result_axes(eqn)[0]
    # On Explicit mesh axes, `vmap` of a slice cannot tell how to shard what it gathers.
    whole = blocks.sharded(Block.of(indices.shape), indices, jax.typeof(np.zeros(())))
    if sum(width > 1 for width in widths) < 2:
        return look_up({})
    # These are whole matrices, such as each token's expert, so they too wait for their product.
    axes = {axis: True for axis in listing[:1] if not aval.sharding.spec[axis]}
    return dataclasses.replace(x.derive(aval, look_up, {}), axes=axes)


@rewrites(QuantizedArray, "dot_general")
def _dot(rewriter: Rewriter, eqn: JaxprEqn, *operands: Any) -> Rewritten:
    """A loop over tiles. Outside one, XLA would keep every expanded matrix of a CPU's step."""
    side = 1 if isinstance(operands[1], QuantizedArray) else 0
    w, x, aval = operands[side], rewriter.array(operands[1 - side]), aval_of(eqn.outvars[0])
    *labels, result = labels_of(
        eqn.params["dimension_numbers"], *map(len, map(atom_shape, eqn.invars))
    )
    own, others = labels[side], labels[1 - side]

    def product(tile: Operand, x: Operand) -> Operand:
        return apply(eqn, [x, tile] if side else [tile, x])

    sharded = {
        label
        for names, atom in zip((*labels, result), (*eqn.invars, *eqn.outvars), strict=True)
        for label, mesh_axes in zip(names, aval_of(atom).sharding.spec, strict=True)
        if mesh_axes
    }
    axes = [axis for axis, is_quick in w.axes.items() if is_quick and own[axis] not in sharded]
    is_plain = is_inexact(eqn.outvars[0]) and not aval.sharding.mesh.manual_axes
    if not (axes and is_plain) or math.prod(w.shape) < _SMALL:
        if math.prod(w.shape) >= _SMALL:
            rewriter.report(eqn, w.leaves, "has no unsharded rows to take a few at a time")
        return w.use(lambda array: product(array, x))
    axis = max(axes, key=w.shape.__getitem__)
    label, length, dtype = own[axis], w.shape[axis], jnp.result_type(x)
    is_summed = label not in result
    # Each step adds to a whole result or cotangent, so a tile should be no smaller than those.
    least = max(_TILE, jnp.size(x), aval.size * is_summed)
    count = min(max(math.prod(w.shape) // least, 2), _MOST_TILES, length)
    width = length // count

    def add_tile(total: Operand, x: Operand, start: Any, width: int) -> Operand:
        if label in others:
            x = lax.dynamic_slice_in_dim(x, start, width, others.index(label))
        new = product(w.window({axis: (start, width)}), x.astype(dtype)).astype(total.dtype)
        if is_summed:
            return total + new
        return lax.dynamic_update_slice_in_dim(total, new, start, result.index(label))

    @jax.checkpoint
    def tiled(x: Operand) -> Operand:
        # Both sums over the tiles, forward and backward, are in float32 at least.
        x = x.astype(at_least_float32(dtype)) if is_inexact_array(x) else x
        total = jnp.zeros(aval.shape, at_least_float32(aval.dtype) if is_summed else aval.dtype)
        total = blocks.sharded(Block.of(aval.shape), total, aval)
        step = jax.checkpoint(functools.partial(add_tile, width=width), prevent_cse=False)
        total, _ = lax.scan(lambda t, i: (step(t, x, i * width), None), total, jnp.arange(count))
        if left := length - count * width:
            total = add_tile(total, x, count * width, left)
        return total.astype(aval.dtype)

    return tiled(x)
