"""Carrying masks backward through a jaxpr, and running it with *guards*.

A guard is a `where` that keeps a value, and stops the gradient of its elements outside a mask.
"""

import dataclasses
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import JaxprEqn, Var

from treefreeze._compat import ClosedJaxpr, primitive_name
from treefreeze._jaxpr.atoms import Atom, is_inexact, is_plain_array
from treefreeze._jaxpr.derivatives import with_tangent_of
from treefreeze._jaxpr.walk import bind, evaluate, has_side_effects, source_of
from treefreeze._nan_safe.masks import ALL, Mask, complement, is_partial, reshaped_for, union
from treefreeze._nan_safe.probe import Context, NoRule, Probe
from treefreeze._types import Operand, Operands


@dataclasses.dataclass(frozen=True)
class Plan:
    """What a rule decided about one equation.

    Attributes:
        masks: For each operand, the elements that reach the output through this equation.
        guard: Whether to cut the other elements off from the derivative. An operation that never
            multiplies by a value cannot turn their zero cotangent into NaN, and needs no guard.
        fill: For an operation whose derivative mixes elements, a harmless number that stands in
            for the other elements while it is differentiated.
        run: Takes the place of the equation, given its operands.
        constant: The elements of its one result that have no derivative.
    """

    masks: Sequence[Mask]
    guard: bool = True
    fill: float | None = None
    run: Callable[[list[Any]], Sequence[Any]] | None = None
    constant: Mask = None


# A rule gets an equation, the values around it, and a mask for each result, not all of them `None`.
MaskRule = Callable[[JaxprEqn, Probe, list[Mask]], Plan]
RULES: dict[str, MaskRule] = {}


def rule(*names: str) -> Callable[[MaskRule], MaskRule]:
    """Register a rule for the primitives with these names."""

    def register(function: MaskRule) -> MaskRule:
        RULES.update(dict.fromkeys(names, function))
        return function

    return register


def run_masked(
    closed: ClosedJaxpr,
    args: Sequence[Operand],
    perturbed: Sequence[bool],
    seeds: Sequence[Mask],
    context: Context,
) -> Operands:
    """Run a program so that only what reaches the outputs marked by `seeds` is differentiated."""
    return replay(Probe(closed, args, perturbed, context), args, seeds)


def pull(probe: Probe, seeds: Sequence[Mask], *, tangents_only: bool = False) -> list[Mask]:
    """The elements of each input that reach the outputs marked by `seeds`."""
    eqns = probe.jaxpr.eqns
    if tangents_only:
        eqns = [eqn for eqn in eqns if any(map(probe.is_tangent, eqn.invars))]
    masks, _ = _plan_all(probe, eqns, seeds)
    return [masks.get(var) for var in probe.jaxpr.invars]


def replay(probe: Probe, args: Sequence[Operand], seeds: Sequence[Mask]) -> Operands:
    """Run the probed program for real, side effects included, with its guards in place."""
    _, plans = _plan_all(probe, probe.jaxpr.eqns, seeds)

    # A choice, and any value that one is made from, is computed once. Otherwise rounding could
    # make the masks disagree with the program.
    def step(eqn: JaxprEqn, operands: Operands) -> Sequence[Operand]:
        chosen = all(var in probe.computed and not is_inexact(var) for var in eqn.outvars)
        if chosen and eqn.outvars and not has_side_effects(eqn):
            return probe.values(eqn.outvars)
        results = _run(eqn, plans[eqn], operands, [probe.is_tangent(atom) for atom in eqn.invars])
        return [
            with_tangent_of(probe[var], result)
            if is_inexact(var) and var in probe.consulted
            else result
            for var, result in zip(eqn.outvars, results, strict=True)
        ]

    return evaluate(probe.closed, args, step)


def _plan_all(
    probe: Probe, eqns: Sequence[JaxprEqn], seeds: Sequence[Mask]
) -> tuple[dict[Var, Mask], dict[JaxprEqn, Plan]]:
    masks: dict[Var, Mask] = {}

    def mark(atoms: Iterable[Atom], new: Iterable[Mask]) -> None:
        for atom, mask in zip(atoms, new, strict=True):
            if isinstance(atom, Var) and is_inexact(atom) and masks.get(atom) is not ALL:
                masks[atom] = union(masks.get(atom), reshaped_for(mask, atom))

    mark(probe.jaxpr.outvars, seeds)
    plans = {}
    for eqn in reversed(eqns):
        plans[eqn] = _plan(eqn, probe, [masks.pop(var, None) for var in eqn.outvars])
        mark(eqn.invars, plans[eqn].masks)
    return masks, plans


def _plan(eqn: JaxprEqn, probe: Probe, masks: list[Mask]) -> Plan:
    ordinary = Plan([ALL] * len(eqn.invars))
    # A derivative can pass through a mutable reference, unseen by the masks.
    if not all(map(is_plain_array, [*eqn.invars, *eqn.outvars])):
        return ordinary
    if all(mask is None for mask in masks):
        return Plan([None] * len(eqn.invars))
    if primitive_name(eqn) not in RULES:
        return ordinary
    try:
        with eqn.ctx.manager:
            return RULES[primitive_name(eqn)](eqn, probe, masks)
    except NoRule:
        return ordinary


def _run(eqn: JaxprEqn, plan: Plan, operands: Operands, tangent: list[bool]) -> Sequence[Operand]:
    masks = [
        mask if isinstance(atom, Var) and is_inexact(atom) else ALL
        for atom, mask in zip(eqn.invars, plan.masks, strict=True)
    ]
    with source_of(eqn), eqn.ctx.manager:
        cut = [
            _cut(*each) if plan.guard or each[1] is None else each[0]
            for each in zip(operands, masks, tangent, strict=True)
        ]
        if plan.constant is not None:
            (result,) = plan.run(cut) if plan.run else bind(eqn, cut)
            return [_cut(result, complement(plan.constant), False)]
        if plan.run:
            return plan.run(cut)
    if plan.fill is None or not any(map(is_partial, masks)):
        return bind(eqn, cut)

    # The stand-ins serve the derivative alone: a comparison may still read the true results.
    filled = [_fill(x, mask, plan.fill) for x, mask in zip(operands, masks, strict=True)]
    sources = bind(eqn, filled)
    if any(tangent):
        return sources
    return [
        with_tangent_of(value, source) if is_inexact(var) else value
        for var, value, source in zip(eqn.outvars, bind(eqn, cut), sources, strict=True)
    ]


def _cut(value: Operand, mask: Mask, is_tangent: bool) -> Operand:
    """Put a guard on an operand."""
    if mask is ALL:
        return value
    if mask is not None and jnp.shape(value) != mask.shape:
        # Broadcast once, so that XLA sees a choice between equal values and computes no copy.
        value = jnp.broadcast_to(value, jnp.broadcast_shapes(jnp.shape(value), mask.shape))
    # A tangent inside a custom rule is going to be transposed, which `stop_gradient` cannot be.
    constant = jnp.zeros_like(value) if is_tangent else jax.lax.stop_gradient(value)
    return constant if mask is None else jnp.where(mask, value, constant)


def _fill(value: Operand, mask: Mask, fill: float) -> Operand:
    return jnp.where(mask, value, jnp.full_like(value, fill)) if is_partial(mask) else value
