"""Rules for functions with a derivative of their own. That derivative decides what matters.

The body of a straight-through `clip` discards the very inputs that its derivative lets through.
"""

import contextvars
import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import JaxprEqn

from treefreeze._compat import LOGSUMEXP, ClosedJaxpr, primitive_name
from treefreeze._jaxpr import primitives
from treefreeze._jaxpr.atoms import atom_shape, is_inexact
from treefreeze._jaxpr.dataflow import reads
from treefreeze._jaxpr.derivatives import (
    chosen,
    inexact_results,
    trace_jvp,
    trace_primal,
    trace_vjp,
    vjp,
    with_gaps,
    with_jvp,
)
from treefreeze._jaxpr.walk import any_nested, bind, function_name, sub_jaxprs
from treefreeze._nan_safe.backward import predict_supports, run_backward
from treefreeze._nan_safe.constants import (
    THROUGH_BODY,
    constant_elements,
    constant_mask,
    constant_results,
    with_constants,
)
from treefreeze._nan_safe.engine import Plan, pull, replay, rule
from treefreeze._nan_safe.hazards import Hazard
from treefreeze._nan_safe.masks import (
    ALL,
    Mask,
    complement,
    intersection,
    is_partial,
    marked,
    union,
    zeros,
)
from treefreeze._nan_safe.norms import continuous_around, has_rounding
from treefreeze._nan_safe.probe import UNKNOWN, Context, NoRule, Probe, body_context
from treefreeze._nan_safe.rules import with_surviving_nans
from treefreeze._types import ListFunction, Operand, Operands, PyTree

_IN_PLACE = primitives.IN_PLACE | primitives.PLAIN_CALLS | {"custom_jvp_call"}
_PLAIN = primitives.ELEMENTWISE | primitives.ROUTING | primitives.CONTRACTIONS

# The functions whose rules are being searched. Most rules call their own function.
_SEARCHING = contextvars.ContextVar("searching", default=frozenset[str]())


@rule("custom_jvp_call")
def _custom_jvp(eqn: JaxprEqn, probe: Probe, masks: list[Mask]) -> Plan:
    if all(mask is ALL for mask in masks) and probe.hazards.is_activation(eqn):
        raise NoRule
    derivative = functools.cache(functools.partial(trace_jvp, eqn))
    args = probe.values(eqn.invars)
    perturbed, (closed, has_tangent) = _trace(derivative, eqn, probe)
    _open_rule(closed, args, perturbed).require_linear()
    plain = probe.hazards.follows_network(eqn)
    constant = None if plain or len(masks) > 1 else constant_elements(eqn, probe)
    masks = [intersection(mask, complement(constant)) for mask in masks]
    context = body_context(probe, eqn.invars, None) if plain else _context(eqn, probe)
    # What a constant cuts off matters to the operations before this one only if they are singular.
    upstream = probe.hazards.lasting(eqn.invars) & (Hazard.SINGULAR | Hazard.POLE)
    shared = context if upstream and not plain else UNKNOWN
    seeds = [*[None] * len(masks), *chosen(masks, has_tangent)]
    found = pull(_open_rule(closed, args, perturbed, shared), seeds, tangents_only=True)
    found = with_gaps(found[len(args) :], perturbed)
    if function_name(eqn) == LOGSUMEXP:
        # JAX's rule applies `where=` by multiplying by zero, and its body by discarding.
        body = Probe(sub_jaxprs(eqn)[0], args, perturbed, shared)
        found = list(map(intersection, found, pull(body, masks)))
    run = with_guarded_jvp(eqn, masks, derivative, context)
    return dataclasses.replace(_plan(eqn, probe, masks, found, run, shared), constant=constant)


def _context(eqn: JaxprEqn, probe: Probe) -> Context:
    """What the body and the rule of a custom function know of its operands."""
    return with_constants(body_context(probe, eqn.invars, None), eqn, probe)


def _constant_results(eqn: JaxprEqn, probe: Probe) -> list[Mask]:
    """The elements that are constant by the function's body, and by its rule as well."""
    args = probe.values(eqn.invars)
    perturbed, (closed, has_tangent) = _trace(functools.partial(trace_jvp, eqn), eqn, probe)
    if any_nested(sub_jaxprs(eqn)[0].eqns, _mixes_elements):
        found = constant_results(Probe(sub_jaxprs(eqn)[0], args, perturbed, _context(eqn, probe)))
    else:  # The body of a special function is long, and tells no more than this.
        masks = [constant_mask(probe, atom) for atom in eqn.invars]
        found = [functools.reduce(intersection, masks, ALL)] * len(eqn.outvars)
    if all(mask is None for mask in found):
        return found
    rule = _open_rule(closed, args, perturbed)
    if any(reads(e, rule.tangents) and primitive_name(e) not in _PLAIN for e in rule.jaxpr.eqns):
        raise NoRule  # The tangent of a `custom_vjp`, for one, cannot be computed.
    varying = [complement(constant_mask(probe, x)) for x in chosen(eqn.invars, perturbed)]
    supports = with_gaps(predict_supports(closed, args, varying)[len(found) :], has_tangent)
    # `x + inf` is constant, yet has a tangent, which a straight-through rule would pass on.
    tangents = [jnp.where(jnp.isinf(x), jnp.ones_like(x), 0) for x in chosen(args, perturbed)]
    tried = Probe(closed, [*args, *tangents], [False] * len(closed.in_avals))
    passed = [jnp.isfinite(t) & (t != 0) for t in tried.values(tried.jaxpr.outvars[len(found) :])]
    moved = map(union, supports, with_gaps(passed, has_tangent))
    return list(map(intersection, found, map(complement, moved)))


def _mixes_elements(eqn: JaxprEqn) -> bool:
    return eqn.primitive.name not in _IN_PLACE and any(map(atom_shape, eqn.invars))


THROUGH_BODY["custom_jvp_call"] = _constant_results


def with_guarded_jvp(
    eqn: JaxprEqn,
    masks: list[Mask],
    derivative: Callable[..., Any] | None = None,
    context: Context = UNKNOWN,
) -> ListFunction:
    """An equation whose derivative, as `trace_jvp` gives it, is itself run with guards."""
    hazards = context.hazards

    def push(args: Operands, tangents: list[Operand | None], known: PyTree) -> tuple[Any, Any]:
        masks, independent, constant = known
        perturbed = tuple(tangent is not None for tangent in tangents)
        closed, has_tangent = derivative(perturbed) if derivative else trace_jvp(eqn, perturbed)
        inner = _open_rule(
            closed, args, perturbed, Context(independent, hazards, constant=constant)
        )
        inputs = [*args, *chosen(tangents, perturbed)]
        outputs = replay(inner, inputs, [*masks, *chosen(masks, has_tangent)])
        return outputs[: len(masks)], with_gaps(outputs[len(masks) :], has_tangent)

    known = masks, context.independent, context.constant
    return lambda args: with_jvp(functools.partial(bind, eqn), push, args, known)


def _open_rule(
    closed: ClosedJaxpr, args: Operands, perturbed: Sequence[bool], context: Context = UNKNOWN
) -> Probe:
    tangents = [None] * sum(perturbed)
    return Probe(closed, [*args, *tangents], [*perturbed, *[False] * len(tangents)], context)


@rule("custom_vjp_call")
def _custom_vjp(eqn: JaxprEqn, probe: Probe, masks: list[Mask]) -> Plan:
    args, seeds = probe.values(eqn.invars), chosen(masks, inexact_results(eqn))
    # A backward function is seen one step at a time, so a jump in another step would be missed.
    no_jump = None if has_rounding(eqn) else continuous_around(probe, eqn)
    known = seeds, list(map(probe.independent, eqn.invars)), no_jump

    def run(args: Operands) -> Operands:
        return _with_masked_vjp(eqn, probe.context.subgradient)(args, known)

    try:
        perturbed, closed = _trace(functools.partial(trace_vjp, eqn), eqn, probe)
    except NoRule:
        return Plan([ALL] * len(args), run=run)
    return _plan(
        eqn, probe, masks, with_gaps(predict_supports(closed, args, seeds), perturbed), run
    )


def _with_masked_vjp(eqn: JaxprEqn, subgradient: bool) -> Callable[..., Operands]:
    @jax.custom_vjp
    def call(args: Operands, known: PyTree) -> Operands:
        return bind(eqn, args)

    def forward(args: list[Any], known: PyTree) -> tuple[Operands, PyTree]:
        perturbed = [
            arg.perturbed and is_inexact(x) for arg, x in zip(args, eqn.invars, strict=True)
        ]
        values = [arg.value for arg in args]
        results, pullback = vjp(eqn, values, perturbed)
        seeds, independent, no_jump = jax.custom_derivatives.custom_vjp_primal_tree_values(known)
        # A residual is known to be independent only if it is an operand, passed on as it is.
        by_identity = dict(zip(map(id, values), independent, strict=True))
        independent = [by_identity.get(id(leaf)) for leaf in jax.tree.leaves(pullback)]
        used = zip(seeds, chosen(results, inexact_results(eqn)), strict=True)
        nans = [marked(seed, jnp.isnan(x)).any() for seed, x in used if seed is not None]
        # Residuals hold arrays and structure only, so `ALL` and `None` stand for the flags.
        flags = [ALL if flag else None for flag in perturbed]
        return results, (
            pullback,
            seeds,
            independent,
            no_jump,
            functools.reduce(union, nans, None),
            flags,
        )

    def backward(residuals: PyTree, cotangents: list[Any]) -> PyTree:
        pullback, seeds, independent, no_jump, output_is_nan, perturbed = residuals
        pairs = chosen(list(zip(cotangents, eqn.outvars, strict=True)), inexact_results(eqn))
        filled = [zeros(var) if isinstance(ct, SymbolicZero) else ct for ct, var in pairs]
        closed = jax.make_jaxpr(lambda pullback, cts: pullback(cts))(pullback, filled)
        context = Context([*independent, *[None] * len(filled)], (), no_jump, subgradient)
        results = run_backward(
            closed, jax.tree.leaves(pullback), filled, seeds, context, output_is_nan
        )
        return with_gaps(results, [flag is ALL for flag in perturbed]), None

    call.defvjp(forward, backward, symbolic_zeros=True)
    return call


def _trace(trace: Callable[..., Any], eqn: JaxprEqn, probe: Probe) -> tuple[tuple[bool, ...], Any]:
    perturbed = probe.perturbed(eqn.invars)
    if not any(perturbed):  # Only an outer derivative, which cannot be seen from here, may need it.
        perturbed = [is_inexact(atom) for atom in eqn.invars]
    try:
        return tuple(perturbed), trace(tuple(perturbed))
    except Exception as error:
        # A rule may refuse an operand that `perturbed` overestimates. If JAX does differentiate
        # that operand, the ordinary derivative raises the same error.
        raise NoRule from error


def _plan(
    eqn: JaxprEqn,
    probe: Probe,
    masks: list[Mask],
    found: Sequence[Mask],
    run: ListFunction,
    context: Context = UNKNOWN,
) -> Plan:
    # An operand that the rule ignores gets no cotangent in the first place. It must stay
    # unguarded, because it may scale the derivative, and so count at second order.
    found = [ALL if mask is None else mask for mask in found]
    if any(map(is_partial, found)):
        found = list(map(union, found, _behind_the_value(eqn, probe, masks, context)))
    return Plan(with_surviving_nans(eqn, probe, masks, found, elementwise=True), run=run)


def _behind_the_value(
    eqn: JaxprEqn, probe: Probe, masks: list[Mask], context: Context
) -> list[Mask]:
    """The operand elements from which a rule computes its value, which a Hessian follows."""
    name = sub_jaxprs(eqn)[0].jaxpr.debug_info.func_src_info
    if name in _SEARCHING.get():
        return [None] * len(eqn.invars)
    token = _SEARCHING.set(_SEARCHING.get() | {name})
    try:
        perturbed, closed = _trace(functools.partial(trace_primal, eqn), eqn, probe)
        found = pull(Probe(closed, probe.values(eqn.invars), perturbed, context), masks)
    finally:
        _SEARCHING.reset(token)
    # Where a partial mask has become `ALL`, an operation without a rule has lost track of it.
    return [None if m is ALL and any(map(is_partial, masks)) else m for m in found]
