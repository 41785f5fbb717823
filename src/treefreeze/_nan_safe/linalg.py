"""Rules for contractions and linear algebra, whose derivatives mix the elements of an operand."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn, Var

from treefreeze._compat import ClosedJaxpr, close
from treefreeze._jaxpr import primitives
from treefreeze._jaxpr.atoms import atom_shape, dot_axes
from treefreeze._jaxpr.walk import split_list
from treefreeze._nan_safe.constants import constant_zero
from treefreeze._nan_safe.custom import with_guarded_jvp
from treefreeze._nan_safe.engine import Plan, pull, rule
from treefreeze._nan_safe.hazards import Hazard
from treefreeze._nan_safe.masks import (
    ALL,
    Mask,
    arrange,
    by_batch,
    complement,
    dense,
    intersection,
    is_partial,
    union,
)
from treefreeze._nan_safe.probe import NoRule, Probe
from treefreeze._types import Operand


@rule("dot_general")
def _dot(eqn: JaxprEqn, probe: Probe, masks: list[Mask]) -> Plan:
    (mask,) = masks
    lanes: list[Mask] = [ALL, ALL]
    if is_partial(mask):
        for side, axes in enumerate(dot_axes(eqn)):
            used = jnp.any(mask, [axis for axis in range(mask.ndim) if axis not in axes.values()])
            summed = eqn.params["dimension_numbers"][0][side]
            lanes[side] = jnp.expand_dims(arrange(used, list(axes)), summed)
    idle = [_meets_only_zeros(eqn, probe, side, lanes[1 - side]) for side in (0, 1)]
    return Plan(list(map(intersection, lanes, map(complement, idle))), fill=0.0)


def _meets_only_zeros(eqn: JaxprEqn, probe: Probe, side: int, others: Mask) -> Mask:
    """The finite elements of an operand that the `others` in use multiply by constant zeros."""
    atom, partner = eqn.invars[side], eqn.invars[1 - side]
    if not probe.hazards.has(atom, Hazard.SINGULAR) or not all(map(probe.knows, eqn.invars)):
        return None
    zero = constant_zero(probe, partner)
    if zero is None:
        return None
    summed, batch = eqn.params["dimension_numbers"]
    own, theirs = ([*summed[i], *batch[i]] for i in (side, 1 - side))
    zero = dense(union(zero, complement(others)), partner)
    idle = jnp.all(zero, [axis for axis in range(zero.ndim) if axis not in theirs])
    idle = arrange(idle, [own[theirs.index(axis)] for axis in sorted(theirs)])
    free = [axis for axis in range(len(atom_shape(atom))) if axis not in own]
    return jnp.expand_dims(idle, free) & jnp.isfinite(probe[atom])


@rule("ragged_dot_general")
def _ragged_dot(eqn: JaxprEqn, probe: Probe, masks: list[Mask]) -> Plan:
    """Rows times the matrix of each one's group, as in a mixture of experts."""
    (mask,), numbers = masks, eqn.params["ragged_dot_dimension_numbers"]
    layout = numbers.dot_dimension_numbers, numbers.lhs_ragged_dimensions
    usual = jax.tree.leaves((layout, numbers.rhs_group_dimensions)) == [1, 1, 0, 0]
    if not is_partial(mask) or mask.ndim != 2 or not usual:
        raise NoRule
    sizes = probe[eqn.invars[2]]
    before = jnp.cumsum(jnp.pad(mask, ((1, 0), (0, 0))), axis=0, dtype=jnp.int32)
    ends = jnp.cumsum(sizes)
    used = before.at[ends].get(mode="clip") > before.at[ends - sizes].get(mode="clip")
    return Plan([jnp.any(mask, 1, keepdims=True), used[:, None], None], fill=0.0)


@rule("conv_general_dilated")
def _convolution(eqn: JaxprEqn, probe: Probe, masks: list[Mask]) -> Plan:
    params = eqn.params
    if masks[0] is ALL and _covers_its_input(eqn):
        return Plan([ALL, ALL])
    if params["batch_group_count"] > 1:
        raise NoRule
    image_axes, kernel_axes, result_axes = params["dimension_numbers"]
    batch, channels, *image = (atom_shape(eqn.invars[0])[axis] for axis in image_axes)
    filters, _, *window = (atom_shape(eqn.invars[1])[axis] for axis in kernel_axes)
    groups = params["feature_group_count"]
    mask = jnp.transpose(dense(masks[0], eqn.outvars[0]), result_axes)

    # The channels of a group share their fate, so one channel is enough to find the pixels in use.
    def convolve(pixels: Operand) -> Operand:
        geometry = ("window_strides", "padding", "lhs_dilation", "rhs_dilation")
        kernel = jnp.ones((1, 1, *window), pixels.dtype)
        return jax.lax.conv_general_dilated(pixels, kernel, *(params[key] for key in geometry))

    grouped = mask.reshape(batch * groups, filters // groups, *mask.shape[2:]).any(1, keepdims=True)
    # Made from the mask, the example is sharded as it is.
    lanes = jnp.any(grouped, tuple(range(1, grouped.ndim)), keepdims=True).astype(jnp.float32)
    transpose = jax.linear_transpose(convolve, lanes * np.ones((1, 1, *image), np.float32))
    pixels = transpose(grouped.astype(jnp.float32))[0].reshape(batch, groups, *image) > 0.5
    pixels = jnp.repeat(pixels, channels // groups, axis=1)
    used = by_batch([jnp.moveaxis(mask, 1, 0)], 1, mask.ndim)
    return Plan([arrange(pixels, image_axes), arrange(used, kernel_axes)], fill=0.0)


def _covers_its_input(eqn: JaxprEqn) -> bool:
    """Whether a convolution certainly reads every pixel. Strides and crops can skip some."""
    params = eqn.params
    steps = math.prod([*params["window_strides"], *params["rhs_dilation"]])
    return steps == 1 and all(pad >= 0 for pair in params["padding"] for pad in pair)


@rule(*primitives.FACTORISATIONS)
def _factorisation(eqn: JaxprEqn, probe: Probe, masks: list[Mask]) -> Plan:
    rank = len(atom_shape(eqn.invars[0]))
    found = [by_batch(masks, rank - 2, rank)] * len(eqn.invars)
    # Each vector's derivative divides by the gaps to its own value, so only the kept ones count.
    if (
        eqn.primitive.name in ("eig", "eigh", "svd")
        and len(masks) > 1
        and any(map(is_partial, masks))
    ):
        return Plan(found, run=with_guarded_jvp(eqn, masks))
    return Plan(found)


@rule("fft")
def _fourier(eqn: JaxprEqn, probe: Probe, masks: list[Mask]) -> Plan:
    rank = len(atom_shape(eqn.invars[0]))
    return Plan([by_batch(masks, rank - len(eqn.params["fft_lengths"]), rank)])


@rule("triangular_solve")
def _triangular_solve(eqn: JaxprEqn, probe: Probe, masks: list[Mask]) -> Plan:
    (mask,), params, shape = masks, eqn.params, atom_shape(eqn.invars[0])
    triangle = jnp.tri(shape[-1], k=-params["unit_diagonal"], dtype=bool)
    triangle = jnp.broadcast_to(triangle if params["lower"] else triangle.T, shape)
    matrix = intersection(by_batch(masks, len(shape) - 2, len(shape)), triangle)
    if is_partial(mask):
        mask = jnp.any(mask, -2 if params["left_side"] else -1, keepdims=True)
    return Plan([matrix, mask], fill=0.0)


@rule("tridiagonal_solve")
def _tridiagonal_solve(eqn: JaxprEqn, probe: Probe, masks: list[Mask]) -> Plan:
    (mask,), rank = masks, len(atom_shape(eqn.invars[0]))
    columns = jnp.any(mask, -2, keepdims=True) if is_partial(mask) else mask
    return Plan([by_batch(masks, rank - 1, rank)] * 3 + [columns], fill=1.0)


@rule("custom_linear_solve")
def _linear_solve(eqn: JaxprEqn, probe: Probe, masks: list[Mask]) -> Plan:
    """Follow the derivative, `solve(db - dA @ x)`, through the `solve` and `matvec` given."""
    jaxprs = eqn.params["jaxprs"]
    if all(mask is ALL for mask in masks) or jaxprs.vecmat is None:
        raise NoRule
    parts = split_list(eqn.invars, *eqn.params["const_lengths"])
    matrix, transposed, factors, transposed_factors, targets = parts

    def through(
        jaxpr: Jaxpr | ClosedJaxpr, consts: list[Var], seeds: list[Mask]
    ) -> list[list[Mask]]:
        args = [*probe.values(consts), *[None] * len(targets)]
        inner = Probe(close(jaxpr), args, [False] * len(args))
        inner.require_linear()
        return split_list(pull(inner, seeds), len(consts))

    _, rows = through(jaxprs.solve, factors, masks)
    matrix_masks, columns = through(jaxprs.matvec, matrix, rows)
    # The transposed matrix is differentiated at second order, and the factors never are.
    transposed_masks, _ = through(jaxprs.vecmat, transposed, rows)
    unused = [None] * (len(factors) + len(transposed_factors))
    return Plan([*matrix_masks, *transposed_masks, *unused, *map(union, rows, columns)], fill=0.0)
