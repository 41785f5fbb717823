"""Rules for matrix products and convolutions."""

import functools
import itertools
import math
import string
from collections.abc import Callable, Sequence
from typing import Any

import jax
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
    common_dtype,
    levels,
    rounded_once,
)
from treefreeze._combined.rewriter import Rewriter, Rewritten, apply_packed, rewrites
from treefreeze._combined.skipping_dot import (
    LabelledArray,
    Labels,
    contract,
    labels_of,
    skipping_dot,
)
from treefreeze._jaxpr.atoms import Atom, atom_shape, aval_of, is_inexact
from treefreeze._jaxpr.walk import apply
from treefreeze._regions.arrays import is_sharded
from treefreeze._regions.region import Block
from treefreeze._tree.flatten import replaced
from treefreeze._types import Operand, Shape


@rewrites(LazyArray, "conv_general_dilated", "dot_general", "mul")
def _frozen_product(rewriter: Rewriter, eqn: JaxprEqn, *operands: Any) -> Rewritten:
    side = 1 if isinstance(operands[1], LazyArray) else 0
    if not any(map(rewriter.is_perturbed, operands)):
        return LazyArray.of(apply(eqn, list(map(rewriter.array, operands))))
    other = rewriter.array(operands[1 - side])
    return operands[side].use(lambda array: apply(eqn, _pair(array, other, side)))


def _pair(own: Any, other: Any, side: int) -> list[Any]:
    return [other, own] if side else [own, other]


@rewrites(Composite, "dot_general")
def _dot(rewriter: Rewriter, eqn: JaxprEqn, *operands: Any) -> Rewritten:
    side = 1 if isinstance(operands[1], Composite) else 0
    w, x = operands[side], operands[1 - side]
    x = x if isinstance(x, Composite) else jnp.asarray(rewriter.array(x))
    if masked := [level for level in levels(w) if level.masked_axes]:
        return _dot_in_pieces(rewriter, eqn, side, masked[0], operands)
    if isinstance(w, Factored):
        if not _can_move_scales(w, eqn.invars[1 - side], *_labels(eqn, side)):
            return None
        product = functools.partial(
            _factored_dot, eqn, rewriter.transposes.get(eqn.outvars[0]), side, w
        )
    else:
        plain = isinstance(x, Composite) or not is_inexact(eqn.invars[side])
        product = functools.partial(_patched_dot, eqn, side, w, plain)
    if isinstance(x, Composite):
        return rewriter.call(eqn, product, x)
    return product(x)


def _dot_in_pieces(
    rewriter: Rewriter, eqn: JaxprEqn, side: int, level: Composite, operands: Sequence[Value]
) -> Value | None:
    """A product for the slice that `level` scales, and one for each side of it."""
    (own, others, result), axis = _labels(eqn, side), level.masked_axes[0]
    line = level.part.axes[axis]
    if line[-1] - line[0] >= len(line) or is_sharded(aval_of(eqn.invars[side]).sharding):
        return None
    edges = sorted({0, int(line[0]), int(line[-1]) + 1, level.shape[axis]})

    def cut(x: Operand, labels: Labels, span: tuple[int, int]) -> Operand:
        return lax.slice_in_dim(x, *span, 1, labels.index(own[axis])) if own[axis] in labels else x

    def product(*arrays: Operand) -> Operand:
        pairs = list(zip(arrays, _pair(own, others, side), strict=True))
        pieces = [apply(eqn, [cut(*x, span) for x in pairs]) for span in itertools.pairwise(edges)]
        if own[axis] in result:
            return lax.concatenate(pieces, result.index(own[axis]))
        return functools.reduce(lax.add, pieces)

    return rewriter.call(eqn, product, *operands)


def _labels(eqn: JaxprEqn, side: int) -> tuple[Labels, Labels, Labels]:
    """Labels for the axes of the operand at `side`, the other one, and the result."""
    ranks = (len(atom_shape(atom)) for atom in eqn.invars)
    *labels, result = labels_of(eqn.params["dimension_numbers"], *ranks)
    return labels[side], labels[1 - side], result


def _on_labels(part: Block, own: Labels, shape: Shape, labels: Labels) -> Block:
    """The block of another array that matches `part` along the axes with shared labels."""
    return part.moved(shape, {a: own.index(name) for a, name in enumerate(labels) if name in own})


def _patched_dot(eqn: JaxprEqn, side: int, w: Patched, plain: bool, x: Operand) -> Any:
    own, others, result = _labels(eqn, side)
    summed = [axis for axis in w.part.cut_axes if own[axis] not in result]
    free = [axis for axis in w.part.cut_axes if own[axis] not in others]
    if summed and free:
        # No one mask on the input or the output leaves out a block that is cut both ways.
        w = w.widened(min(map(w.part.widened, (summed, free)), key=lambda part: part.size))
        return _patched_dot(eqn, side, w, plain, x)
    reads = _on_labels(w.part, own, x.shape, others)
    gives = _on_labels(w.part, own, atom_shape(eqn.outvars[0]), result)
    new = apply_packed(eqn, _pair(w.values, blocks.take(reads, x), side), gives)
    x = x if free else blocks.zeroed(reads, x)
    if plain or eqn.params["out_sharding"] is not None:
        old = w.base.use(lambda base: apply(eqn, _pair(blocks.zeroed(w.part, base), x, side)))
    else:
        old = _dot_around(eqn, side, w, x)
    return blocks.put(gives, old, blocks.take(gives, old) + new if summed else new)


def _dot_around(eqn: JaxprEqn, side: int, w: Patched, x: Operand) -> Operand:
    """The product of `x` with the base of `w`, leaving out the trained part."""
    own, others, result = _labels(eqn, side)
    base, labels = w.base, own
    # XLA folds a transpose into a product, but not into one that is inside a `cond`.
    while base.transposes:
        base, order = base.transposes
        labels = [labels[list(order).index(axis)] for axis in range(len(labels))]
    shape = tuple(w.shape[own.index(label)] for label in labels)
    params = {name: value for name, value in eqn.params.items() if name != "dimension_numbers"}
    part = _on_labels(w.part, own, shape, labels)
    dot = functools.partial(skipping_dot, side=side, part=part, **params)

    def product(array: Operand) -> Any:
        left, right = _pair(LabelledArray(array, labels), LabelledArray(x, others), side)
        return contract(left, right, result, dot)

    return base.use(product)


def _varying(factor: Operand, own: Labels) -> LabelledArray:
    """A factor without the axes along which it is constant."""
    varying = [label for label, n in zip(own, factor.shape[1:], strict=True) if n > 1]
    lone = [axis for axis in range(1, factor.ndim) if factor.shape[axis] == 1]
    return LabelledArray(lax.squeeze(factor, lone), ["rank", *varying])


def _fits(scale: Operand, own: Labels, labels: Labels) -> bool:
    return all(n == 1 or label in labels for label, n in zip(own, scale.shape[1:], strict=True))


def _can_move_scales(w: Factored, x: Atom, own: Labels, inputs: Labels, result: Labels) -> bool:
    """Whether each scale of a weight can multiply the product's result, or else its input `x`."""
    scales = [level.arrays[0] for level in levels(w) if isinstance(level, Scaled)]
    is_wide = is_inexact(x) and aval_of(x).dtype.itemsize > 1
    return all(_fits(s, own, result) or (is_wide and _fits(s, own, inputs)) for s in scales)


def _factored(
    w: Value,
    labels: Sequence[Labels],
    frozen: Callable[[Operand], Operand],
    update: Callable[[Factored, Operand], Operand],
    x: Operand,
) -> Operand:
    """A product of `x` with a weight, from those with its `frozen` root and with each `update`.

    `labels` are for the axes of the weight, of `x` and of the result.
    """
    if not isinstance(w, Factored):
        return frozen(x)
    with_base = functools.partial(_factored, w.base, labels, frozen, update)
    if not isinstance(w, Scaled):
        return rounded_once(jnp.add, with_base(x), update(w, x))
    own, inputs, result = labels

    def times(array: Operand, labels: Labels) -> Operand:
        scale, (_, *varying) = _varying(w.arrays[0], own)
        places = list(map(labels.index, varying))
        scale = lax.transpose(lax.squeeze(scale, [0]), np.argsort(places).tolist())
        scale = lax.expand_dims(scale, [a for a in range(len(labels)) if a not in places])
        return rounded_once(jnp.multiply, array, scale)

    if _fits(w.arrays[0], own, result):
        return times(with_base(x), result)
    return with_base(times(x, inputs))


def _factored_dot(
    eqn: JaxprEqn, transpose: JaxprEqn | None, side: int, w: Factored, x: Operand
) -> Operand:
    """XLA folds a `transpose` of the result into a product only if nothing comes between them."""
    own, others, result = _labels(eqn, side)
    order = transpose.params["permutation"] if transpose else range(len(result))
    labels = own, others, [result[axis] for axis in order]

    def frozen(x: Operand) -> Operand:
        return w.root.use(lambda base: lax.transpose(apply(eqn, _pair(base, x, side)), order))

    update = functools.partial(
        _adapted_dot, eqn.replace(outvars=(transpose or eqn).outvars), labels
    )
    return lax.transpose(_factored(w, labels, frozen, update, x), np.argsort(order).tolist())


def _adapted_dot(eqn: JaxprEqn, axes: Sequence[Labels], w: Factored, x: Operand) -> Operand:
    (own, others, result), aval = axes, aval_of(eqn.outvars[0])
    # The zeros around a slice are left out, unless that would move data between devices.
    part = w.part if w.part.spans() and aval.sharding.mesh.empty else Block.of(w.shape)
    x = blocks.take(_on_labels(part, own, x.shape, others), x)
    ranked = Block((1, *w.shape), (None, *part.axes))
    factors = [_varying(blocks.take(ranked.aligned(f.shape), f), own) for f in w.arrays]
    dtype = common_dtype(x, aval.dtype, *w.arrays)
    lengths = dict(zip([*own, *others], [*part.packed_shape, *x.shape], strict=True))
    new = LabelledArray(x.astype(dtype), others)

    def after(first: LabelledArray, second: LabelledArray) -> Labels:
        """The labels that are left once `first` is multiplied in."""
        needed = {*result, *second.labels}
        return [label for label in dict.fromkeys([*new.labels, *first.labels]) if label in needed]

    def size(labels: Labels) -> int:
        return math.prod(lengths.get(label, 1) for label in labels)

    first, second = min(factors, factors[::-1], key=lambda order: size(after(*order)))
    present = [label for label in result if label in (*others, *first.labels, *second.labels)]
    for factor, labels in (first, after(first, second)), (second, present):
        wide = LabelledArray(factor.array.astype(dtype), factor.labels)
        new = LabelledArray(_einsum(eqn, new, wide, labels, result), labels)
    update = lax.expand_dims(new.array, [a for a, name in enumerate(result) if name not in present])
    gives = _on_labels(part, own, aval.shape, result)
    if gives.is_whole:
        return update
    spans: Any = gives.spans()
    widths = [(span.start, n - span.stop) for span, n in zip(spans, aval.shape, strict=True)]
    return jnp.pad(jnp.broadcast_to(update, gives.packed_shape), widths)


def _einsum(
    eqn: JaxprEqn, left: LabelledArray, right: LabelledArray, labels: Labels, result: Labels
) -> Operand:
    """A product with the precision of `eqn`, and laid out as its result is."""
    aval = aval_of(eqn.outvars[0])
    layout = None
    if any(is_sharded(jax.typeof(x.array).sharding) for x in (left, right)):
        names = dict(zip(result, aval.sharding.spec, strict=True))
        layout = aval.sharding.update(spec=jax.sharding.PartitionSpec(*map(names.get, labels)))
    distinct = dict.fromkeys([*left.labels, *right.labels])
    letter = dict(zip(distinct, string.ascii_letters, strict=False))
    terms = ["".join(map(letter.__getitem__, x)) for x in (left.labels, right.labels, labels)]
    # An algorithm for 8-bit operands takes no others.
    is_8_bit = any(aval_of(atom).dtype.itemsize == 1 for atom in eqn.invars)
    precision = None if is_8_bit else eqn.params["precision"]
    formula = f"{terms[0]},{terms[1]}->{terms[2]}"
    return jnp.einsum(formula, left.array, right.array, precision=precision, out_sharding=layout)


@rewrites(Composite, "conv_general_dilated")
def _convolution(rewriter: Rewriter, eqn: JaxprEqn, x: Value, w: Any) -> Rewritten:
    if isinstance(x, Composite) or eqn.params["batch_group_count"] > 1:
        return None
    if eqn.params["feature_group_count"] > 1:
        return None
    x = jnp.asarray(rewriter.array(x))
    if isinstance(w, Patched):
        return _patched_convolution(eqn, x, w)
    image, kernel, result = eqn.params["dimension_numbers"]
    own, inputs, outputs = ([(name, a) for a in range(x.ndim)] for name in ("w", "x", "y"))
    inputs[image[1]], outputs[result[1]] = own[kernel[1]], own[kernel[0]]
    is_factored = all(
        not a.masked_axes if isinstance(a, Scaled) else _channel_factor(eqn, a) for a in levels(w)
    )
    if not is_factored or eqn.params.get("out_sharding") is not None:
        return None
    if not _can_move_scales(w, eqn.invars[0], own, inputs, outputs):
        return None

    def frozen(x: Operand) -> Operand:
        return w.root.use(lambda base: apply(eqn, [x, base]))

    update = functools.partial(_adapted_convolution, eqn)
    return _factored(w, (own, inputs, outputs), frozen, update, x)


def _patched_convolution(eqn: JaxprEqn, x: Operand, w: Patched) -> Any:
    image, (outputs, inputs, *window), result = eqn.params["dimension_numbers"]
    part = w.part.widened(window)
    if part.is_whole:
        return None
    reads = part.moved(x.shape, {image[1]: inputs})
    gives = part.moved(atom_shape(eqn.outvars[0]), {result[1]: outputs})
    # A kernel is small beside the work that is done with it, so a blanked copy costs little.
    around = blocks.zeroed(reads, x) if gives.is_whole else x
    old = w.base.use(lambda base: apply(eqn, [around, blocks.zeroed(part, base)]))
    new = apply_packed(eqn, [blocks.take(reads, x), w.take(part)], gives)
    return blocks.put(gives, old, new if reads.is_whole else blocks.take(gives, old) + new)


def _channel_factor(eqn: JaxprEqn, w: Factored) -> Any:
    """A factor that varies along a channel axis alone, the other, and that axis; or `None`."""
    outputs, inputs, *_ = eqn.params["dimension_numbers"][1]
    for (thin, other), axis in itertools.product((w.arrays, w.arrays[::-1]), (outputs, inputs)):
        is_alone = thin.size == len(thin) * w.shape[axis] == len(thin) * thin.shape[axis + 1]
        if is_alone and other.shape[axis + 1] == 1:
            return thin, other, axis
    return None


def _adapted_convolution(eqn: JaxprEqn, w: Factored, x: Operand) -> Operand:
    """One factor mixes channels, and the other convolves."""
    image, (outputs, *_), result = eqn.params["dimension_numbers"]
    dtype = common_dtype(x, *w.arrays)

    def convolve(x: Operand, factor: Operand, axis: int) -> Operand:
        """With a kernel that has the factor's rank in place of this axis."""
        shape = replaced(w.shape, [axis], [len(factor)])
        kernel = jnp.broadcast_to(jnp.swapaxes(factor, 0, axis + 1)[0], shape)
        return apply(eqn, [x.astype(dtype), kernel.astype(dtype)], preferred_element_type=None)

    def mix(x: Operand, matrix: Operand, axis: int) -> Operand:
        arrays = x.astype(dtype), matrix.astype(dtype)
        mixed = jnp.tensordot(*arrays, (axis, 0), precision=eqn.params["precision"])
        return jnp.moveaxis(mixed, -1, axis)

    thin, other, axis = _channel_factor(eqn, w)
    matrix = thin.reshape(len(thin), -1)
    if axis == outputs:
        return mix(convolve(x, other, axis), matrix, result[1])
    return convolve(mix(x, matrix.T, image[1]), other, axis)
