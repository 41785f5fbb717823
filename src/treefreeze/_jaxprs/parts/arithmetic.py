"""Rules for elementwise operations, reductions and products."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import JaxprEqn
from jax.sharding import NamedSharding, PartitionSpec

from treefreeze._jaxprs import operations
from treefreeze._jaxprs.parts.part import Part
from treefreeze._jaxprs.parts.plan import Step, packed_step, rebind, rule, same_operation, take_all
from treefreeze._jaxprs.walk import atom_shape, dot_axes

_ELEMENTWISE = (
    operations.LINEAR
    | operations.NONLINEAR
    | operations.EXTREMA
    | (operations.BARRIERS - {"bitcast_convert_type"})
    | {"and", "eq", "ge", "gt", "is_finite", "le", "lt", "ne", "not", "or", "xor"}
    | {"copy", "name", "pvary", "reshard", "stage"}
)


@rule(*_ELEMENTWISE)
def _elementwise(eqn: JaxprEqn, part: Part) -> Step | None:
    # An operand may be a scalar, or have axes of length 1 that broadcast.
    needs = [
        part.moved(shape, {a: a for a, length in enumerate(shape) if length == part.shape[a]})
        for shape in map(atom_shape, eqn.invars)
    ]
    return same_operation(eqn, needs, part)


@rule("select_n")
def _select(eqn: JaxprEqn, part: Part) -> Step | None:
    def run(*operands: Any) -> Any:
        # Among sharded operands, JAX accepts a constant but not a part that was taken from one.
        aval = eqn.outvars[0].aval
        return rebind(eqn, [part.laid_out(x, aval) if jnp.ndim(x) else x for x in operands], part)

    return packed_step([part if atom_shape(atom) else Part(()) for atom in eqn.invars], part, run)


@rule("psum", "psum_invariant")
def _sum_over_devices(eqn: JaxprEqn, part: Part, *others: Part | None) -> Step | None:
    over_array_axes = any(isinstance(axis, int) for axis in eqn.params["axes"])
    return None if others or over_array_axes else _elementwise(eqn, part)


@rule("sharding_constraint")
def _sharding_constraint(eqn: JaxprEqn, part: Part) -> Step | None:
    sharding = eqn.params["sharding"]
    if not isinstance(sharding, NamedSharding) or eqn.params["layout"] is not None:
        return None
    spec = (None if axis in part.cut_axes else names for axis, names in enumerate(sharding.spec))
    packed = sharding.update(spec=PartitionSpec(*spec))
    return packed_step([part], part, lambda x: jax.lax.with_sharding_constraint(x, packed))


@rule("optimization_barrier")
def _barrier(eqn: JaxprEqn, *parts: Part | None) -> Step:
    return Step(parts, parts, lambda xs: jax.lax.optimization_barrier(take_all(xs, parts)))


@rule("reduce_max", "reduce_min", "reduce_prod", "reduce_sum")
def _reduce(eqn: JaxprEqn, part: Part) -> Step | None:
    shape = atom_shape(eqn.invars[0])
    kept = [axis for axis in range(len(shape)) if axis not in eqn.params["axes"]]
    return same_operation(eqn, [part.moved(shape, {a: i for i, a in enumerate(kept)})], part)


@rule("cumlogsumexp", "cummax", "cummin", "cumprod", "cumsum")
def _accumulate(eqn: JaxprEqn, part: Part) -> Step | None:
    return _elementwise(eqn, part.widened([eqn.params["axis"]]))


@rule("dot_general")
def _dot(eqn: JaxprEqn, part: Part) -> Step | None:
    needs = list(map(part.moved, map(atom_shape, eqn.invars), dot_axes(eqn)))
    return same_operation(eqn, needs, part)


@rule("conv_general_dilated")
def _convolution(eqn: JaxprEqn, part: Part) -> Step | None:
    # In the gradient of a kernel, the "batch" is the kernel's input channels.
    image, kernel, (batch, feature, *spatial) = eqn.params["dimension_numbers"]
    if eqn.params["batch_group_count"] > 1:
        return None
    part = part.widened([*spatial, feature] if eqn.params["feature_group_count"] > 1 else spatial)
    left, right = map(atom_shape, eqn.invars)
    needs = [part.moved(left, {image[0]: batch}), part.moved(right, {kernel[0]: feature})]
    return same_operation(eqn, needs, part)
