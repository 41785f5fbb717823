"""Rules for operations that leave elements where they are, and for reductions."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn
from jax.sharding import NamedSharding, PartitionSpec

from treefreeze._combined import blocks
from treefreeze._combined.composites import (
    Adapted,
    Composite,
    Factored,
    LazyArray,
    Patched,
    Scaled,
    Value,
    common_dtype,
    flatten_values,
    leaves_of,
    levels,
)
from treefreeze._combined.rewriter import (
    Rewriter,
    Rewritten,
    apply_lazily,
    apply_packed,
    apply_to_whole,
    base_of,
    float_bits,
    rewrites,
)
from treefreeze._jaxpr import primitives
from treefreeze._jaxpr.atoms import atom_shape, is_inexact
from treefreeze._jaxpr.primitives import RETYPINGS
from treefreeze._jaxpr.walk import apply
from treefreeze._regions.region import Block
from treefreeze._tree.leaves import is_traced
from treefreeze._types import Operand


@rewrites(Patched, *primitives.IN_PLACE)
def _elementwise(rewriter: Rewriter, eqn: JaxprEqn, *operands: Value) -> Rewritten:
    shape = atom_shape(eqn.outvars[0])
    patches = [x for x in operands if isinstance(x, Patched)]
    if any(isinstance(x, Factored) for x in operands) or len(patches[0].shape) != len(shape):
        return None
    part = Block.around(patch.part.aligned(shape) for patch in patches)
    if part.is_whole or any(
        rewriter.is_perturbed(x) for x in operands if not isinstance(x, Composite)
    ):
        return apply_to_whole(rewriter, eqn, operands)

    packed = []
    for x, atom in zip(operands, eqn.invars, strict=True):
        own = part.aligned(atom_shape(atom))
        packed.append(
            x.take(own) if isinstance(x, Patched) else blocks.take(own, rewriter.array(x))
        )
    if eqn.primitive.name == "select_n":
        # Among sharded operands, JAX accepts a constant but not a part that was taken from one.
        packed = [
            blocks.sharded(part, x, eqn.outvars[0].aval) if jnp.ndim(x) else x for x in packed
        ]

    if eqn.primitive.name in RETYPINGS:
        base = patches[0].base.then(lambda array: apply(eqn, [array]))
    else:
        bases = [base_of(rewriter, x) for x in operands]
        if eqn.primitive.name in primitives.NONLINEAR:
            bases = [without_tangent_in(x, part) for x in bases]
        base = LazyArray.of(apply(eqn, bases))
    differentiable = is_inexact(eqn.outvars[0]) and eqn.primitive.name not in primitives.BARRIERS
    leaves = leaves_of(patches if differentiable else [])
    return Patched(base, part, (apply_packed(eqn, packed, part),), leaves)


def without_tangent_in(operand: Operand, part: Block) -> Operand:
    """The operand, with its tangent zeroed in `part`, where the base may hold a NaN."""
    if not is_traced(operand) or not jnp.issubdtype(operand.dtype, jnp.inexact):
        return operand

    def drop(primals: tuple[Operand], tangents: tuple[Operand]) -> tuple[Operand, Operand]:
        return identity(*primals), blocks.zeroed(part, tangents[0])

    identity = jax.custom_jvp(lambda x: x)
    identity.defjvp(drop)
    return identity(jnp.broadcast_to(operand, part.shape))


@rewrites(Patched, "sharding_constraint")
def _sharding_constraint(_: Rewriter, eqn: JaxprEqn, x: Patched) -> Rewritten:
    sharding = eqn.params["sharding"]
    if not isinstance(sharding, NamedSharding) or eqn.params["layout"] is not None:
        return None
    spec = (None if axis in x.part.cut_axes else names for axis, names in enumerate(sharding.spec))
    values = lax.with_sharding_constraint(x.values, sharding.update(spec=PartitionSpec(*spec)))
    return x.changed(x.base.then(lambda array: apply(eqn, [array])), x.part, values)


@rewrites(Composite, "optimization_barrier")
def _barrier(_: Rewriter, __: JaxprEqn, *operands: Value) -> Rewritten:
    # The bases pass a barrier of their own, or they would get a tangent from the trained values.
    bases = lax.optimization_barrier([x.root.read() for x in operands if isinstance(x, Composite)])
    arrays, unflatten = flatten_values(operands)
    supply = iter(bases)
    return [
        x.rebuilt(LazyArray.of(next(supply))) if isinstance(x, Composite) else x
        for x in unflatten(lax.optimization_barrier(arrays))
    ]


@rewrites(Patched, "cumlogsumexp", "cummax", "cummin", "cumprod", "cumsum")
def _accumulate(_: Rewriter, eqn: JaxprEqn, x: Patched) -> Rewritten:
    part = x.part.widened([eqn.params["axis"]])
    if part.is_whole:
        return None
    base = LazyArray.of(apply(eqn, [blocks.zeroed(part, x.base.read())]))
    return x.changed(base, part, apply(eqn, [x.take(part)]))


@rewrites(Patched, "reduce_and", "reduce_max", "reduce_min", "reduce_or", "reduce_prod")
def _reduce(_: Rewriter, eqn: JaxprEqn, x: Patched) -> Rewritten:
    part = x.part.widened(eqn.params["axes"])
    if part.is_whole:
        return None
    base, reduced = (
        LazyArray.of(apply(eqn, [blocks.zeroed(part, x.base.read())])),
        _reduced(eqn, part),
    )
    return x.changed(base, reduced, apply_packed(eqn, [x.take(part)], reduced))


@rewrites(Patched, "reduce_sum")
def _sum(_: Rewriter, eqn: JaxprEqn, x: Patched) -> Rewritten:
    base, part = apply(eqn, [blocks.zeroed(x.part, x.base.read())]), _reduced(eqn, x.part)
    values = blocks.take(part, base) + apply_packed(eqn, [x.values], part)
    return x.changed(LazyArray.of(base), part, values)


def _reduced(eqn: JaxprEqn, part: Block) -> Block:
    kept = [axis for axis in range(len(part.shape)) if axis not in eqn.params["axes"]]
    return part.moved(atom_shape(eqn.outvars[0]), dict(enumerate(kept)))


@rewrites(Factored, *RETYPINGS, "layout_constraint", "sharding_constraint")
def _retype(_: Rewriter, eqn: JaxprEqn, x: Factored) -> Rewritten:
    """Cast or reshard the base. The factors keep their own type until they are multiplied."""
    avals: Any = [atom.aval for atom in (*eqn.invars, *eqn.outvars)]
    old, new = (aval.dtype for aval in avals)
    # A cast to fewer bits than these is meant to round, as a quantiser's is.
    if old != new and min(float_bits(old), float_bits(new)) < 16:
        return None
    was, now = (aval.sharding for aval in avals)

    def retyped(x: Factored, base: Value) -> Value:
        factors = x.arrays
        if was.mesh != now.mesh and not was.mesh.empty:  # as when Explicit axes turn Auto
            factors = jax.reshard(factors, now.update(spec=PartitionSpec()))
        return x.changed(base, x.part, *factors)

    return x.rebuilt(apply_lazily(eqn, x.root), retyped)


@rewrites(Factored, "stop_gradient")
def _stop_gradient(_: Rewriter, eqn: JaxprEqn, x: Factored) -> Rewritten:
    return x.rebuilt(
        apply_lazily(eqn, x.root),
        lambda x, base: type(x)(base, x.part, lax.stop_gradient(x.arrays), frozenset()),
    )


@rewrites(Factored, "neg")
def _negate(_: Rewriter, eqn: JaxprEqn, x: Factored) -> Rewritten:
    return x.rebuilt(apply_lazily(eqn, x.root), negated)


def negated(x: Factored, base: Value) -> Value:
    """One level of a value's negative, on a base that is negated already."""
    factors = (x.arrays[0], -x.arrays[1]) if isinstance(x, Adapted) else x.arrays
    return x.changed(base, x.part, *factors)


@rewrites(Factored, "add", "div", "mul", "sub")
def _affine(rewriter: Rewriter, eqn: JaxprEqn, *operands: Any) -> Rewritten:
    name, side = eqn.primitive.name, 0 if isinstance(operands[0], Factored) else 1
    x, other, shape = operands[side], operands[1 - side], atom_shape(eqn.outvars[0])
    if isinstance(other, Composite) or (name, side) == ("div", 1):
        return None
    if rewriter.is_perturbed(other):
        return apply_to_whole(rewriter, eqn, operands)
    if name in ("add", "sub") and isinstance(levels(x)[0], Scaled):
        return None
    x = x.rebuilt(x.root, lambda x, base: x.changed(base, x.part.aligned(shape), *x.arrays))
    root = LazyArray.of(apply(eqn, [base_of(rewriter, operand) for operand in operands]))
    if name in ("add", "sub"):
        return x.rebuilt(root, negated if (name, side) == ("sub", 1) else None)
    lengths = (1, *(atom_shape(eqn.invars[1 - side]) or [1] * len(shape)))
    scale = jnp.reshape(rewriter.array(other), lengths)
    return with_scaled_factors(x, root, lax.mul if name == "mul" else lax.div, scale)


def with_scaled_factors(
    x: Factored, root: Value, operation: Callable[[Any, Any], Any], scale: Operand
) -> Value | None:
    """`operation(x, scale)`, given that of its root. `None` if no factor would stay thin."""

    def scaled(x: Factored, base: Value) -> Value | None:
        factors = list(x.arrays)
        if isinstance(x, Adapted):
            sizes = [math.prod(np.broadcast_shapes(f.shape, scale.shape)) for f in factors]
            i = min((1, 0), key=lambda i: sizes[i] - factors[i].size)
            if sizes[i] > factors[i].size and sizes[i] >= math.prod(x.shape):
                return None
            dtype = common_dtype(factors[i], scale)
            factors = [factor.astype(dtype) for factor in factors]
            factors[i] = operation(factors[i], scale.astype(dtype))
        return x.changed(base, x.part, *factors)

    return x.rebuilt(root, scaled)
