"""Rules for functions with a derivative of their own. That derivative decides what matters.

The body of a straight-through `clip` discards the very inputs that its derivative lets through.
"""

import contextvars
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import JaxprEqn

from treefreeze._jaxpr.derivatives import (
    chosen,
    inexact_results,
    spread,
    trace_jvp,
    trace_primal,
    trace_vjp,
    vjp,
    with_jvp,
)
from treefreeze._jaxpr.walk import ClosedJaxpr, bind, function_name, is_inexact, sub_jaxprs
from treefreeze._nan_safe.backward import predict_supports, run_backward
from treefreeze._nan_safe.engine import Plan, pull, replay, rule
from treefreeze._nan_safe.masks import ALL, Mask, intersection, is_partial, union, zeros
from treefreeze._nan_safe.norms import continuous, rounds
from treefreeze._nan_safe.probe import NoRule, Probe, Setting
from treefreeze._nan_safe.rules import with_surviving_nans

# The functions whose rules are being searched. Most rules call their own function.
_SEARCHING = contextvars.ContextVar("searching", default=frozenset[str]())


@rule("custom_jvp_call")
def _custom_jvp(eqn: JaxprEqn, probe: Probe, masks: list[Mask]) -> Plan:
    if all(mask is ALL for mask in masks) and probe.hazards.is_activation(eqn):
        raise NoRule
    derivative = functools.cache(functools.partial(trace_jvp, eqn))
    args = probe.values(eqn.invars)
    moving, (closed, moved) = _trace(derivative, eqn, probe)
    inner = _open_rule(closed, args, moving)
    inner.require_linear()
    found = pull(inner, [*[None] * len(masks), *chosen(masks, moved)], tangents_only=True)
    found = spread(found[len(args) :], moving)
    if function_name(eqn) == "_logsumexp_impl":
        # JAX's rule applies `where=` by multiplying by zero, and its body by discarding.
        found = list(map(intersection, found, pull(Probe(sub_jaxprs(eqn)[0], args, moving), masks)))
    return _plan(eqn, probe, masks, found, with_guarded_jvp(eqn, masks, derivative))


def with_guarded_jvp(
    eqn: JaxprEqn, masks: list[Mask], derivative: Callable[..., Any] | None = None
) -> Callable[[list[Any]], list[Any]]:
    """An equation whose derivative, as `trace_jvp` gives it, is itself run with guards."""

    def push(args: list[Any], tangents: list[Any], masks: list[Mask]) -> tuple[Any, Any]:
        moving = tuple(tangent is not None for tangent in tangents)
        closed, moved = derivative(moving) if derivative else trace_jvp(eqn, moving)
        inputs = [*args, *chosen(tangents, moving)]
        outputs = replay(_open_rule(closed, args, moving), inputs, [*masks, *chosen(masks, moved)])
        return outputs[: len(masks)], spread(outputs[len(masks) :], moved)

    return lambda args: with_jvp(functools.partial(bind, eqn), push, args, masks)


def _open_rule(closed: ClosedJaxpr, args: list[Any], moving: Sequence[bool]) -> Probe:
    return Probe(closed, [*args, *[None] * sum(moving)], [*moving, *[False] * sum(moving)])


@rule("custom_vjp_call")
def _custom_vjp(eqn: JaxprEqn, probe: Probe, masks: list[Mask]) -> Plan:
    args, seeds = probe.values(eqn.invars), chosen(masks, inexact_results(eqn))
    # A backward function is seen one step at a time, so a jump in another step would be missed.
    steady = None if rounds(eqn) else continuous(probe, around=eqn)
    known = seeds, list(map(probe.fixed, eqn.invars)), steady

    def run(args: list[Any]) -> list[Any]:
        return _with_masked_vjp(eqn, probe.setting.subgradient)(args, known)

    try:
        moving, closed = _trace(functools.partial(trace_vjp, eqn), eqn, probe)
    except NoRule:
        return Plan([ALL] * len(args), run=run)
    return _plan(eqn, probe, masks, spread(predict_supports(closed, args, seeds), moving), run)


def _with_masked_vjp(eqn: JaxprEqn, subgradient: bool) -> Callable[..., list[Any]]:
    @jax.custom_vjp
    def call(args: list[Any], known: Any) -> list[Any]:
        return bind(eqn, args)

    def forward(args: list[Any], known: Any) -> Any:
        moving = [arg.perturbed and is_inexact(x) for arg, x in zip(args, eqn.invars, strict=True)]
        values = [arg.value for arg in args]
        results, pullback = vjp(eqn, values, moving)
        seeds, fixed, steady = jax.custom_derivatives.custom_vjp_primal_tree_values(known)
        # A residual is known to be fixed only if it is an operand, passed on as it is.
        by_identity = dict(zip(map(id, values), fixed, strict=True))
        fixed = [by_identity.get(id(leaf)) for leaf in jax.tree.leaves(pullback)]
        used = zip(seeds, chosen(results, inexact_results(eqn)), strict=True)
        nans = [intersection(seed, jnp.isnan(x)).any() for seed, x in used if seed is not None]
        # Residuals hold arrays and structure only, so `ALL` and `None` stand for the flags.
        flags = [ALL if flag else None for flag in moving]
        return results, (pullback, seeds, fixed, steady, functools.reduce(union, nans, None), flags)

    def backward(residuals: Any, cotangents: list[Any]) -> Any:
        pullback, seeds, fixed, steady, doubt, moving = residuals
        pairs = chosen(list(zip(cotangents, eqn.outvars, strict=True)), inexact_results(eqn))
        filled = [zeros(var) if isinstance(ct, SymbolicZero) else ct for ct, var in pairs]
        closed = jax.make_jaxpr(lambda pullback, cts: pullback(cts))(pullback, filled)
        setting = Setting([*fixed, *[None] * len(filled)], None, steady, subgradient)
        results = run_backward(closed, jax.tree.leaves(pullback), filled, seeds, setting, doubt)
        return spread(results, [flag is ALL for flag in moving]), None

    call.defvjp(forward, backward, symbolic_zeros=True)
    return call


def _trace(trace: Callable[..., Any], eqn: JaxprEqn, probe: Probe) -> tuple[tuple[bool, ...], Any]:
    moving = probe.moving(eqn.invars)
    if not any(moving):  # Only an outer derivative, which cannot be seen from here, may need it.
        moving = [is_inexact(atom) for atom in eqn.invars]
    try:
        return tuple(moving), trace(tuple(moving))
    except Exception as error:
        # A rule may refuse an operand that `moving` overestimates. If JAX does differentiate
        # that operand, the ordinary derivative raises the same error.
        raise NoRule from error


def _plan(
    eqn: JaxprEqn, probe: Probe, masks: list[Mask], found: Sequence[Mask], run: Callable[..., Any]
) -> Plan:
    # An operand that the rule ignores gets no cotangent in the first place. It must stay
    # unguarded, because it may scale the derivative, and so count at second order.
    found = [ALL if mask is None else mask for mask in found]
    if any(map(is_partial, found)):
        found = list(map(union, found, _behind_the_value(eqn, probe, masks)))
    return Plan(with_surviving_nans(eqn, probe, masks, found, elementwise=True), run=run)


def _behind_the_value(eqn: JaxprEqn, probe: Probe, masks: list[Mask]) -> list[Mask]:
    """The elements from which the rule computes its value. A second derivative follows those."""
    name = sub_jaxprs(eqn)[0].jaxpr.debug_info.func_src_info
    if name in _SEARCHING.get():
        return [None] * len(eqn.invars)
    token = _SEARCHING.set(_SEARCHING.get() | {name})
    try:
        moving, closed = _trace(functools.partial(trace_primal, eqn), eqn, probe)
        found = pull(Probe(closed, probe.values(eqn.invars), moving), masks)
    finally:
        _SEARCHING.reset(token)
    # Where a partial mask has become `ALL`, an operation without a rule has lost track of it.
    return [None if m is ALL and any(map(is_partial, masks)) else m for m in found]
