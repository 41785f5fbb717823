"""Rules for the elementwise operations that keep a low-rank update low-rank."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn
from jax.sharding import PartitionSpec

from treefreeze._jaxprs.rewrite.axes import applied_later
from treefreeze._jaxprs.rewrite.elementwise import RETYPINGS, base_of, mixed
from treefreeze._jaxprs.rewrite.rewriter import Rewriter, apply, rewrites
from treefreeze._jaxprs.rewrite.values import AdaptedValue, Composite, Frozen, wider
from treefreeze._jaxprs.walk import atom_shape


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
