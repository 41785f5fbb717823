"""Rules for elementwise operations, reductions and indexing."""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax.extend.core import JaxprEqn, Var

from treefreeze._jaxpr import primitives
from treefreeze._jaxpr.atoms import atom_shape, is_inexact
from treefreeze._jaxpr.derivatives import vjp, with_gaps
from treefreeze._jaxpr.walk import bind
from treefreeze._nan_safe.constants import constant_elements
from treefreeze._nan_safe.engine import Plan, rule
from treefreeze._nan_safe.masks import (
    ALL,
    Mask,
    by_batch,
    complement,
    indicator,
    intersection,
    is_partial,
    marked,
    reshaped_for,
    union,
    zeros,
)
from treefreeze._nan_safe.norms import norm_rule
from treefreeze._nan_safe.overflow import with_finite_derivative
from treefreeze._nan_safe.probe import NoRule, Probe
from treefreeze._types import Operand, Operands


@rule(*primitives.BARRIERS)
def _barrier(eqn: JaxprEqn, probe: Probe, masks: list[Mask]) -> Plan:
    return Plan([None])


@rule(*primitives.IDENTITIES)
def _identity(eqn: JaxprEqn, probe: Probe, masks: list[Mask]) -> Plan:
    return Plan(masks, guard=False)


@rule(*primitives.LINEAR)
def _linear(eqn: JaxprEqn, probe: Probe, masks: list[Mask]) -> Plan:
    return Plan(masks * len(eqn.invars), guard=False)


@rule(*primitives.NONLINEAR)
def _nonlinear(eqn: JaxprEqn, probe: Probe, masks: list[Mask]) -> Plan:
    constant = constant_elements(eqn, probe)
    run = with_finite_derivative(eqn) if eqn in probe.overflowing else norm_rule(eqn, probe)
    # The masks keep the result's shape, so an operand is broadcast before it is guarded. Otherwise
    # one discarded NaN would be summed into the derivative of a scalar.
    used = intersection(masks[0], complement(constant))
    is_tangent = probe.is_tangent(eqn.outvars[0])  # Then the guard has made it zero.
    return Plan([used] * len(eqn.invars), run=run, constant=None if is_tangent else constant)


@rule(*primitives.EXTREMA)
def _extremum(eqn: JaxprEqn, probe: Probe, masks: list[Mask]) -> Plan:
    if masks[0] is ALL and probe.hazards.is_activation(eqn):
        return Plan([ALL] * len(eqn.invars), run=functools.partial(_without_losers, eqn))
    result = probe[eqn.outvars[0]]
    return Plan([intersection(masks[0], _wins(x, result)) for x in probe.values(eqn.invars)])


def _without_losers(eqn: JaxprEqn, operands: Operands) -> Operands:
    """JAX multiplies a loser's cotangent by zero, which is not enough if that is infinite."""
    values = jax.lax.stop_gradient(operands)
    (result,) = bind(eqn, values)
    winners = [
        jnp.where(_wins(value, result), x, value) if isinstance(atom, Var) else x
        for atom, x, value in zip(eqn.invars, operands, values, strict=True)
    ]
    return bind(eqn, winners)


@rule("reduce_max", "reduce_min")
def _reduce_extremum(eqn: JaxprEqn, probe: Probe, masks: list[Mask]) -> Plan:
    result = jnp.expand_dims(probe[eqn.outvars[0]], eqn.params["axes"])
    return Plan([intersection(_unreduce(eqn, masks[0]), _wins(probe[eqn.invars[0]], result))])


def _wins(operand: Operand, result: Operand) -> Operand:
    """Both sides of a tie reach the result, and so does a NaN, which equals nothing."""
    return (operand == result) | jnp.isnan(result)


def _unreduce(eqn: JaxprEqn, mask: Mask) -> Mask:
    if not is_partial(mask):
        return mask
    return reshaped_for(jnp.expand_dims(mask, eqn.params["axes"]), eqn.invars[0])


@rule("reduce_prod", "reduce_sum")
def _reduction(eqn: JaxprEqn, probe: Probe, masks: list[Mask]) -> Plan:
    return Plan([_unreduce(eqn, masks[0])], guard=eqn.primitive.name == "reduce_prod")


@rule("cumlogsumexp", "cumprod")
def _cumulative(eqn: JaxprEqn, probe: Probe, masks: list[Mask]) -> Plan:
    if not is_partial(mask := masks[0]):
        return Plan([ALL])
    axis, reverse = eqn.params["axis"], eqn.params["reverse"]
    return Plan([jax.lax.cummax(mask.astype(jnp.int8), axis, not reverse) > 0], fill=1.0)


@rule("select_n")
def _select(eqn: JaxprEqn, probe: Probe, masks: list[Mask]) -> Plan:
    which = probe[eqn.invars[0]]
    if which.dtype == bool:
        taken = [~which, which][: len(eqn.invars) - 1]
    else:
        # An index out of range takes the nearest case.
        which = jnp.clip(which, 0, len(eqn.invars) - 2)
        taken = [which == case for case in range(len(eqn.invars) - 1)]
    return Plan([None, *(intersection(masks[0], case) for case in taken)], guard=False)


@rule(*(primitives.REARRANGEMENTS | primitives.INDEXING) - {"reduce_sum", "select_n"})
def _routing(eqn: JaxprEqn, probe: Probe, masks: list[Mask]) -> Plan:
    if eqn.primitive.name in primitives.REARRANGEMENTS and all(mask is ALL for mask in masks):
        return Plan([ALL] * len(eqn.invars))
    operands = [zeros(atom) if is_inexact(atom) else probe[atom] for atom in eqn.invars]
    return Plan(_transpose(eqn, operands, masks), guard=False)


@rule("scatter-mul")
def _scatter_mul(eqn: JaxprEqn, probe: Probe, masks: list[Mask]) -> Plan:
    return Plan(_routing(eqn.replace(primitive=jax.lax.scatter_add_p), probe, masks).masks)


@rule(*primitives.CONTESTS)
def _contest(eqn: JaxprEqn, probe: Probe, masks: list[Mask]) -> Plan:
    if eqn.primitive.name == "sort" and all(mask is ALL for mask in masks):
        return Plan(masks)
    winners = _transpose(eqn, probe.values(eqn.invars), masks)
    return Plan(with_surviving_nans(eqn, probe, masks, winners, elementwise=False))


def _transpose(eqn: JaxprEqn, operands: Operands, masks: list[Mask]) -> list[Mask]:
    """Send masks through the equation's own derivative, in which no two terms can cancel."""
    inexact = [is_inexact(atom) for atom in eqn.invars]
    pairs = zip(masks, eqn.outvars, strict=True)
    cotangents = [indicator(mask, var) for mask, var in pairs if is_inexact(var)]
    try:
        (counts,) = vjp(eqn, operands, inexact)[1](cotangents)
    except NotImplementedError as error:  # It has no derivative, which is fine for constants.
        raise NoRule from error
    return with_gaps([count != 0 for count in counts], inexact)


def with_surviving_nans(
    eqn: JaxprEqn, probe: Probe, masks: list[Mask], found: Sequence[Mask], *, elementwise: bool
) -> list[Mask]:
    """Add to the masks `found` the operands' NaNs, if a NaN comes out and reaches the output.

    A NaN loses every comparison, so a derivative that compares takes it for discarded.
    """
    survivors = [
        marked(mask, jnp.isnan(probe[var]))
        for mask, var in zip(masks, eqn.outvars, strict=True)
        if mask is not None
    ]
    found = list(found)
    for i, atom in enumerate(eqn.invars):
        if is_inexact(atom) and is_partial(found[i]):
            aligned = elementwise and all(s.shape == atom_shape(atom) for s in survivors)
            rank = len(atom_shape(atom)) if aligned else 0
            nans = intersection(jnp.isnan(probe[atom]), by_batch(survivors, rank, rank))
            found[i] = union(found[i], nans)
    return found
