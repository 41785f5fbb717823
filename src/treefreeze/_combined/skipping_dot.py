"""Products in which each axis has a label, and a product that skips a block of one operand."""

import functools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from treefreeze._combined import blocks
from treefreeze._regions.region import Block
from treefreeze._tree.flatten import replaced
from treefreeze._types import Operand

# To blank a block copies the operand. Up to this many elements that costs less than avoiding it.
_CHEAP_TO_COPY = 4096
_CHUNKS = 64

# A label for each axis of an array. Axes with equal labels are matched up in a product.
Labels = list[Any]


class LabelledArray(NamedTuple):
    array: Any
    labels: Sequence[Hashable]


def labels_of(numbers: Any, left: int, right: int) -> tuple[Labels, Labels, Labels]:
    """Labels for the axes of a `dot_general`'s operands, which have these ranks, and its result."""
    (summed, batches), lhs = numbers, list(range(left))
    paired = dict(zip((*summed[1], *batches[1]), (*summed[0], *batches[0]), strict=True))
    rhs = [int(paired.get(axis, left + axis)) for axis in range(right)]
    free = [label for label in (*lhs, *rhs) if (label in lhs) != (label in rhs)]
    return lhs, rhs, [*map(int, batches[0]), *free]


def contract(
    left: LabelledArray, right: LabelledArray, result: Sequence[Hashable], dot: Callable[..., Any]
) -> Operand:
    """The product whose axes have the labels `result`, by `dot(left, right, dimension_numbers)`."""
    shared = [label for label in left.labels if label in right.labels]
    batch = [label for label in result if label in shared]
    summed = [label for label in shared if label not in batch]
    numbers = tuple(
        tuple(tuple(map(list(x.labels).index, labels)) for x in (left, right))
        for labels in (summed, batch)
    )
    found = [*batch, *(label for label in (*left.labels, *right.labels) if label not in shared)]
    return lax.transpose(dot(left.array, right.array, numbers), list(map(found.index, result)))


def skipping_dot(
    lhs: Operand, rhs: Operand, numbers: Any, *, side: int, part: Block, **params: Any
) -> Operand:
    """`dot_general`, unaffected even by a NaN in `part` of the operand at `side`.

    If the part is cut along an axis that is summed, the other operand must be zero there. If not,
    the caller must discard the results that it reaches. Either way it is the plain product while
    the part is finite, and so is its derivative, but `0 * nan` would make one of the two NaN.
    """
    operands = [lhs, rhs]
    meshes = [jax.typeof(x).sharding.mesh for x in operands]
    is_typed = any(mesh.explicit_axes or mesh.manual_axes for mesh in meshes)
    if is_typed or math.prod(part.shape) <= _CHEAP_TO_COPY:
        operands[side] = blocks.zeroed(part, operands[side])
        return lax.dot_general(operands[0], operands[1], numbers, **params)
    return _PRIMITIVE.bind(*operands, dimension_numbers=numbers, side=side, part=part, **params)


# Composed of `cond`, this would keep a copy of the frozen operand for the backward pass.
_PRIMITIVE = Primitive("skipping_dot_general")


@_PRIMITIVE.def_abstract_eval
def _result_type(*avals: ShapedArray, side: int, part: Block, **params: Any) -> ShapedArray:
    return lax.dot_general_p.abstract_eval(*avals, **params)[0]


@_PRIMITIVE.def_impl
def _product(
    *operands: Operand,
    side: int,
    part: Block,
    on_cpu: bool = False,
    on_mesh: bool = False,
    **params: Any,
) -> Operand:
    dot = functools.partial(lax.dot_general_p.bind, **params)
    *labels, result = labels_of(params["dimension_numbers"], *(x.ndim for x in operands))
    if all(labels[side][axis] in result for axis in part.cut_axes):
        return dot(*operands)

    def blanked(array: Operand) -> Operand:
        return dot(*replaced(operands, [side], [blocks.zeroed(part, array)]))

    # An accelerator would wait for its host to choose the branch.
    if not on_cpu:
        return blanked(operands[side])

    def in_chunks(axis: int) -> Operand:
        length = part.shape[axis]
        width, place = -(-length // _CHUNKS), result.index(labels[side][axis])

        def write(index: Operand, total: Operand) -> Operand:
            # Both of these move the last chunk back so that it fits.
            chunk = lax.dynamic_slice_in_dim(operands[side], index * width, width, axis)
            return lax.dynamic_update_slice_in_dim(total, blanked(chunk), index * width, place)

        empty = jnp.zeros_like(jax.eval_shape(dot, *operands))
        return lax.fori_loop(0, -(-length // width), write, empty)

    # With no axis of its own to go along, the operand is no larger than the other one.
    own = [axis for axis, label in enumerate(labels[side]) if label not in labels[1 - side]]
    if own and not on_mesh:
        careful = functools.partial(in_chunks, max(own, key=part.shape.__getitem__))
    else:
        careful = functools.partial(blanked, operands[side])
    return lax.cond(
        jnp.isfinite(blocks.take(part, operands[side])).all(), lambda: dot(*operands), careful
    )


def _lowering(context: mlir.LoweringRuleContext, *operands: Any, **params: Any) -> Any:
    # To slice along a sharded axis, XLA would send every device the whole operand.
    on_mesh = not context.avals_in[params["side"]].sharding.mesh.empty
    lower = mlir.lower_fun(functools.partial(_product, on_mesh=on_mesh), multiple_results=False)
    return lower(context, *operands, **params)


def _transpose(
    cotangent: Operand,
    *operands: Any,
    side: int,
    part: Block,
    dimension_numbers: Any,
    **params: Any,
) -> list[Operand | None]:
    linear = 0 if ad.is_undefined_primal(operands[0]) else 1
    aval, other = operands[linear].aval, operands[1 - linear]
    if isinstance(cotangent, ad.Zero):
        return [None, None]
    ranks = [aval.ndim, other.ndim] if linear == 0 else [other.ndim, aval.ndim]
    *labels, result = labels_of(dimension_numbers, *ranks)
    dot = lax.dot_general if linear == side else functools.partial(skipping_dot, side=1, part=part)
    pair = LabelledArray(cotangent, result), LabelledArray(other, labels[1 - linear])
    found = contract(*pair, labels[linear], functools.partial(dot, **params))
    found = lax.convert_element_type(found, aval.dtype)
    return [found, None] if linear == 0 else [None, found]


def _batch(
    operands: Sequence[Operand],
    axes: Sequence[int | None],
    *,
    side: int,
    part: Block,
    dimension_numbers: Any,
    **params: Any,
) -> tuple[Operand, int]:
    ranks = [x.ndim if axis is None else x.ndim - 1 for x, axis in zip(operands, axes, strict=True)]
    *labels, result = labels_of(dimension_numbers, *ranks)
    for own, axis in zip(labels, axes, strict=True):
        if axis is not None:
            own.insert(axis, "mapped")
    if (axis := axes[side]) is not None:
        part = Block.of(operands[side].shape, [*part.axes[:axis], None, *part.axes[axis:]])
    dot = functools.partial(skipping_dot, side=side, part=part, **params)
    left, right = map(LabelledArray, operands, labels)
    return contract(left, right, ["mapped", *result], dot), 0


mlir.register_lowering(_PRIMITIVE, _lowering)
mlir.register_lowering(_PRIMITIVE, functools.partial(_lowering, on_cpu=True), platform="cpu")
ad.defjvp(
    _PRIMITIVE,
    lambda tangent, _, rhs, **params: _PRIMITIVE.bind(tangent, rhs, **params),
    lambda tangent, lhs, _, **params: _PRIMITIVE.bind(lhs, tangent, **params),
)
ad.primitive_transposes[_PRIMITIVE] = _transpose
batching.primitive_batchers[_PRIMITIVE] = _batch


def as_dot_general(policy: Any) -> Callable[..., Any] | None:
    """Wrap a `checkpoint` policy so that it treats `skipping_dot` as `dot_general`."""

    def decide(primitive: Any, *args: Any, **params: Any) -> Any:
        if primitive is _PRIMITIVE:
            primitive = lax.dot_general_p
            params = {name: value for name, value in params.items() if name not in ("side", "part")}
        return policy(primitive, *args, **params)

    return policy and decide
