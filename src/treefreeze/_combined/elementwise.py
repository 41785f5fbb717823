"""Rules for operations on a patched value that leave its elements where they are."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn
from jax.sharding import NamedSharding, PartitionSpec

from treefreeze._combined.blocks import Part, join
from treefreeze._combined.composites import (
    AdaptedValue,
    Composite,
    Frozen,
    PatchedValue,
    flatten_values,
    leaves_of,
    wider,
)
from treefreeze._combined.rewriter import (
    Rewriter,
    applied_later,
    apply,
    apply_packed,
    base_of,
    mixed,
    rewrites,
)
from treefreeze._jaxpr import primitives
from treefreeze._jaxpr.primitives import RETYPINGS
from treefreeze._jaxpr.walk import atom_shape, is_inexact
from treefreeze._tree.leaves import is_traced

ELEMENTWISE = (
    primitives.LINEAR
    | primitives.NONLINEAR
    | primitives.EXTREMA
    | primitives.BARRIERS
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
        if eqn.primitive.name in primitives.NONLINEAR:
            bases = [shielded(x, part) for x in bases]
        base = Frozen.of(apply(eqn, bases))
    differentiable = is_inexact(eqn.outvars[0]) and eqn.primitive.name not in primitives.BARRIERS
    leaves = leaves_of(patches if differentiable else [])
    return PatchedValue(base, part, (apply_packed(eqn, packed, part),), leaves)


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


@rewrites(AdaptedValue, *RETYPINGS, "layout_constraint", "sharding_constraint")
def _retype(_: Rewriter, eqn: JaxprEqn, x: AdaptedValue) -> Any:
    """The factors keep their own type until they are multiplied."""
    avals: Any = [atom.aval for atom in (*eqn.invars, *eqn.outvars)]
    old, new = (aval.dtype for aval in avals)
    # A cast to fewer bits than these is meant to round, as a quantiser's is.
    is_float = all(jnp.issubdtype(t, jnp.floating) and jnp.finfo(t).bits >= 16 for t in (old, new))
    if not (is_float or old == new):
        return None
    factors, (was, now) = x.arrays, (aval.sharding for aval in avals)
    if was.mesh != now.mesh and not was.mesh.empty:  # as when Explicit axes turn Auto for a while
        factors = jax.reshard(factors, now.update(spec=PartitionSpec()))
    return x.changed(applied_later(eqn, x.base), x.part, *factors)


@rewrites(AdaptedValue, "stop_gradient")
def _stop_gradient(_: Rewriter, eqn: JaxprEqn, x: AdaptedValue) -> Any:
    return AdaptedValue(
        applied_later(eqn, x.base), x.part, lax.stop_gradient(x.arrays), frozenset()
    )


@rewrites(AdaptedValue, "neg")
def _negate(_: Rewriter, eqn: JaxprEqn, x: AdaptedValue) -> Any:
    return x.changed(applied_later(eqn, x.base), x.part, x.arrays[0], -x.arrays[1])


@rewrites(AdaptedValue, "add", "div", "mul", "sub")
def _affine(rewriter: Rewriter, eqn: JaxprEqn, *operands: Any) -> Any:
    name, side = eqn.primitive.name, 0 if isinstance(operands[0], AdaptedValue) else 1
    x, other, shape = operands[side], operands[1 - side], atom_shape(eqn.outvars[0])
    if isinstance(other, Composite) or (name, side) == ("div", 1):
        return None
    if rewriter.moves(other):
        return mixed(rewriter, eqn, operands)
    factors = list(x.arrays)
    if name in ("div", "mul"):
        lengths = (1, *(atom_shape(eqn.invars[1 - side]) or [1] * len(shape)))
        fitting = [
            i for i, f in enumerate(factors) if np.broadcast_shapes(f.shape, lengths) == f.shape
        ]
        if not fitting:
            return None
        factor = factors[fitting[-1]]
        dtype = wider(factor, rewriter.array(other))
        scale = jnp.asarray(rewriter.array(other), dtype).reshape(lengths)
        factors = [each.astype(dtype) for each in factors]
        factors[fitting[-1]] = (lax.mul if name == "mul" else lax.div)(factor.astype(dtype), scale)
    elif (name, side) == ("sub", 1):
        factors[1] = -factors[1]
    base = Frozen.of(apply(eqn, [base_of(rewriter, operand) for operand in operands]))
    return x.changed(base, x.part.aligned(shape), *factors)
