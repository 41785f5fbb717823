"""Rules for operations on a patched value that leave its elements where they are."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn
from jax.sharding import NamedSharding, PartitionSpec

from treefreeze._jaxprs import operations
from treefreeze._jaxprs.rewrite.part import Part, join
from treefreeze._jaxprs.rewrite.rewriter import Rewriter, apply, apply_packed, rewrites
from treefreeze._jaxprs.rewrite.values import (
    AdaptedValue,
    Composite,
    Frozen,
    PatchedValue,
    flatten_values,
)
from treefreeze._jaxprs.walk import atom_shape, is_inexact
from treefreeze._trees.leaves import is_traced, size_of

# These change at most the type of their one operand.
RETYPINGS = frozenset({"convert_element_type", "copy", "mesh_cast", "name", "pvary", "reshard"})
ELEMENTWISE = (
    operations.LINEAR
    | operations.NONLINEAR
    | operations.EXTREMA
    | operations.BARRIERS
    | RETYPINGS
    | {"and", "eq", "ge", "gt", "is_finite", "le", "lt", "ne", "not", "or", "xor"}
    | {"select_n", "stage"}
)


@rewrites(PatchedValue, *ELEMENTWISE)
def _elementwise(rewriter: Rewriter, eqn: JaxprEqn, *operands: Any) -> Any:
    shape = atom_shape(eqn.outvars[0])
    patches = [x for x in operands if isinstance(x, PatchedValue)]
    if any(isinstance(x, AdaptedValue) for x in operands) or len(patches[0].shape) != len(shape):
        return None
    part = join(patch.part.aligned(shape) for patch in patches)
    if part.is_whole or any(rewriter.moves(x) for x in operands if not isinstance(x, Composite)):
        return mixed(rewriter, eqn, operands)

    packed = []
    for x, atom in zip(operands, eqn.invars, strict=True):
        own = part.aligned(atom_shape(atom))
        packed.append(x.take(own) if isinstance(x, PatchedValue) else own.take(rewriter.array(x)))
    if eqn.primitive.name == "select_n":
        # Among sharded operands, JAX accepts a constant but not a part that was taken from one.
        packed = [part.laid_out(x, eqn.outvars[0].aval) if jnp.ndim(x) else x for x in packed]

    if eqn.primitive.name in RETYPINGS:
        base = patches[0].base.then(lambda array: apply(eqn, [array]))
    else:
        bases = [base_of(rewriter, x) for x in operands]
        if eqn.primitive.name in operations.NONLINEAR:
            bases = [shielded(x, part) for x in bases]
        base = Frozen.of(apply(eqn, bases))
    differentiable = is_inexact(eqn.outvars[0]) and eqn.primitive.name not in operations.BARRIERS
    leaves = leaves_of(patches if differentiable else [])
    return PatchedValue(base, part, (apply_packed(eqn, packed, part),), leaves)


def mixed(rewriter: Rewriter, eqn: JaxprEqn, operands: Sequence[Any]) -> Any:
    """Apply an operation all of whose result depends on trained values."""
    sizes = [size_of(atom_shape(atom)) for atom in eqn.invars]
    pairs = [(x, size) for x, size in zip(operands, sizes, strict=True) if rewriter.moves(x)]
    moving = sum(
        sum(array.size for array in x.arrays) if isinstance(x, Composite) else size
        for x, size in pairs
    )
    # A bias is no larger than the activations that it meets, and they have a gradient anyway.
    if all(size <= moving for _, size in pairs):
        return apply(eqn, list(map(rewriter.array, operands)))
    return rewriter.fall_back(eqn, operands, "reads all of it")


def base_of(rewriter: Rewriter, value: Any) -> Any:
    return value.base.read() if isinstance(value, Composite) else rewriter.array(value)


def leaves_of(values: Sequence[Any]) -> frozenset[str]:
    return frozenset[str]().union(*(x.leaves for x in values if isinstance(x, Composite)))


def shielded(operand: Any, part: Part) -> Any:
    """An operand whose derivative is dropped in `part`, where a NaN in the base would spoil it."""
    if not is_traced(operand) or not jnp.issubdtype(operand.dtype, jnp.inexact):
        return operand

    def drop(primals: Any, tangents: Any) -> Any:
        return identity(*primals), part.filled(tangents[0])

    identity = jax.custom_jvp(lambda x: x)
    identity.defjvp(drop)
    return identity(jnp.broadcast_to(operand, part.shape))


@rewrites(PatchedValue, "sharding_constraint")
def _sharding_constraint(_: Rewriter, eqn: JaxprEqn, x: PatchedValue) -> Any:
    sharding = eqn.params["sharding"]
    if not isinstance(sharding, NamedSharding) or eqn.params["layout"] is not None:
        return None
    spec = (None if axis in x.part.cut_axes else names for axis, names in enumerate(sharding.spec))
    values = lax.with_sharding_constraint(x.values, sharding.update(spec=PartitionSpec(*spec)))
    return x.changed(x.base.then(lambda array: apply(eqn, [array])), x.part, values)


@rewrites((PatchedValue, AdaptedValue), "optimization_barrier")
def _barrier(_: Rewriter, __: JaxprEqn, *operands: Any) -> Any:
    # The bases pass a barrier of their own, or they would get a tangent from the trained values.
    bases = lax.optimization_barrier([x.base.read() for x in operands if isinstance(x, Composite)])
    arrays, unflatten = flatten_values(operands)
    supply = iter(bases)
    return [
        x.changed(Frozen.of(next(supply)), x.part, *x.arrays) if isinstance(x, Composite) else x
        for x in unflatten(lax.optimization_barrier(arrays))
    ]


@rewrites(PatchedValue, "cumlogsumexp", "cummax", "cummin", "cumprod", "cumsum")
def _accumulate(_: Rewriter, eqn: JaxprEqn, x: PatchedValue) -> Any:
    part = x.part.widened([eqn.params["axis"]])
    if part.is_whole:
        return None
    base = Frozen.of(apply(eqn, [part.filled(x.base.read())]))
    return x.changed(base, part, apply(eqn, [x.take(part)]))


@rewrites(PatchedValue, "reduce_and", "reduce_max", "reduce_min", "reduce_or", "reduce_prod")
def _reduce(_: Rewriter, eqn: JaxprEqn, x: PatchedValue) -> Any:
    part = x.part.widened(eqn.params["axes"])
    if part.is_whole:
        return None
    base, reduced = Frozen.of(apply(eqn, [part.filled(x.base.read())])), _reduced(eqn, part)
    return x.changed(base, reduced, apply_packed(eqn, [x.take(part)], reduced))


@rewrites(PatchedValue, "reduce_sum")
def _sum(_: Rewriter, eqn: JaxprEqn, x: PatchedValue) -> Any:
    base, part = apply(eqn, [x.part.filled(x.base.read())]), _reduced(eqn, x.part)
    values = part.take(base) + apply_packed(eqn, [x.values], part)
    return x.changed(Frozen.of(base), part, values)


def _reduced(eqn: JaxprEqn, part: Part) -> Part:
    kept = [axis for axis in range(len(part.shape)) if axis not in eqn.params["axes"]]
    return part.moved(atom_shape(eqn.outvars[0]), dict(enumerate(kept)))
