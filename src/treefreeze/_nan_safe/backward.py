"""Follow masks through the backward function of a `custom_vjp`.

That function need not be linear (it may clip its cotangents, or add to them), so masks cannot be
pulled through its transpose. They go forward instead, as each value's *support*: the elements that
are not certain to be zero when the cotangents of discarded elements are.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend.core import JaxprEqn, Var

from treefreeze._compat import prevents_cse, scan_layout
from treefreeze._jaxpr import primitives
from treefreeze._jaxpr.dataflow import carried, dependents, reads_into_condition
from treefreeze._jaxpr.derivatives import borrow_slope, chosen, vjp
from treefreeze._jaxpr.walk import (
    Atom,
    ClosedJaxpr,
    bind,
    evaluate,
    has_side_effects,
    is_inexact,
    is_plain_array,
    silence,
    source_of,
    split,
    sub_jaxprs,
    switch,
    while_layout,
)
from treefreeze._nan_safe.constants import constant_zero
from treefreeze._nan_safe.masks import (
    ALL,
    Mask,
    complement,
    dense,
    fit,
    indicator,
    intersection,
    is_partial,
    route,
    union,
    zeros,
)
from treefreeze._nan_safe.norms import across_zero_length, continuous_behind, zero_length_slopes
from treefreeze._nan_safe.probe import NoRule, Probe, Setting, body_setting, loop_setting

_KEEP_ZERO = primitives.LINEAR | {"abs", "sign", "square", "tanh"}
_LINEAR_IN_EACH = primitives.ROUTING | primitives.CONTRACTIONS


class Supports:
    """The supports of the variables of a program, found equation by equation.

    Args:
        probe: The program.
        cotangents: The variables that depend on a cotangent.
        inputs: The supports of its inputs.
    """

    def __init__(self, probe: Probe, cotangents: set[Var], inputs: Sequence[Mask]) -> None:
        self._probe, self._cotangents = probe, cotangents
        self._found: dict[Var, Mask] = {}
        self.set(probe.jaxpr.invars, inputs)

    def of(self, atoms: Sequence[Atom]) -> list[Mask]:
        return list(map(self._of, atoms))

    def _of(self, atom: Atom) -> Mask:
        if self._probe.signs.number(atom) == 0:
            return None
        return self._found.get(atom, ALL) if isinstance(atom, Var) else ALL

    def set(self, variables: Sequence[Var], masks: Sequence[Mask]) -> None:
        pairs = zip(variables, masks, strict=True)
        self._found.update((var, fit(mask, var)) for var, mask in pairs if is_inexact(var))

    def push(self, eqn: JaxprEqn, masks: list[Mask]) -> None:
        """Find the supports of an equation's results from those of its operands."""
        varying = [isinstance(atom, Var) and atom in self._cotangents for atom in eqn.invars]
        with contextlib.suppress(NoRule), eqn.ctx.manager:
            self.set(eqn.outvars, _push_supports(eqn, self._probe, masks, varying))


def predict_supports(
    closed: ClosedJaxpr, known: Sequence[Any], seeds: Sequence[Mask]
) -> list[Mask]:
    """The supports of the outputs of a program whose last inputs, cotangents, have `seeds`."""
    args = [*known, *[None] * len(seeds)]
    probe = Probe(closed, args, [False] * len(args))
    supports = Supports(probe, probe.tangents, [*[ALL] * len(known), *seeds])
    for eqn in probe.jaxpr.eqns:
        supports.push(eqn, supports.of(eqn.invars))
    return supports.of(probe.jaxpr.outvars)


def _push_supports(
    eqn: JaxprEqn, probe: Probe, masks: list[Mask], varying: list[bool]
) -> list[Mask]:
    name = eqn.primitive.name
    floats = [mask for mask, atom in zip(masks, eqn.invars, strict=True) if is_inexact(atom)]
    if all(mask is ALL for mask in floats) or not any(map(is_inexact, eqn.outvars)):
        raise NoRule
    if name in _KEEP_ZERO:
        return [functools.reduce(union, masks)]
    if name == "select_n" and not probe.knows(eqn.invars[0]):
        return [functools.reduce(union, floats)]
    if name == "mul":
        return [intersection(*masks)]
    if name == "div":
        return masks[:1]
    if name in primitives.EXTREMA:
        # A bound leaves a zero alone unless zero is on the wrong side of it.
        operands = [zeros(x) if v else probe[x] for x, v in zip(eqn.invars, varying, strict=True)]
        return [functools.reduce(union, chosen(masks, varying), bind(eqn, operands)[0] != 0)]
    if name in primitives.IDENTITIES:
        return masks
    if name in primitives.REARRANGEMENTS and all(mask is None for mask in floats):
        return [None] * len(eqn.outvars)
    if name in _LINEAR_IN_EACH:
        pairs = zip(masks, eqn.invars, strict=True)
        return route(eqn, [mask if is_inexact(atom) else probe[atom] for mask, atom in pairs])
    raise NoRule


def without_idle_lanes(eqn: JaxprEqn, operands: list[Any], masks: list[Mask]) -> list[Any]:
    """Zero the elements of each operand of a contraction that meet only zeros of the other."""
    if not any(map(is_partial, masks)) or not all(map(is_inexact, eqn.invars)):
        return operands
    indicators = [indicator(mask, atom) for mask, atom in zip(masks, eqn.invars, strict=True)]
    (partners,) = vjp(eqn, indicators, [True, True])[1]([indicator(ALL, eqn.outvars[0])])
    return [
        jnp.where(n != 0, x, jnp.zeros_like(x)) for n, x in zip(partners, operands, strict=True)
    ]


class _Results(NamedTuple):
    """Values, their supports, and whether a NaN has stopped a loop on the way to them."""

    values: list[Any]
    supports: list[Mask]
    stalled: Mask = None


class _Factor(NamedTuple):
    """The elements of a cotangent's factor that are constant zeros, and slopes of zero lengths.

    Equinox's loops compute a factor in one place, and multiply by it inside a `cond`.
    """

    zero: Mask = None
    slope: Mask = None


def run_backward(
    closed: ClosedJaxpr,
    residuals: Sequence[Any],
    cotangents: Sequence[Any],
    seeds: Sequence[Mask],
    setting: Setting,
    doubt: Mask,
) -> list[Any]:
    """Run a program of residuals and cotangents, holding each product at zero outside its support.

    Args:
        closed: The program.
        residuals: Its first inputs.
        cotangents: Its other inputs.
        seeds: The cotangents' supports.
        setting: What is known of the inputs.
        doubt: Whether a NaN that the function returned is in use. Then no zero hides another.
    """
    args, linear = [*residuals, *cotangents], [False] * len(residuals) + [True] * len(cotangents)
    values, supports, stalled = _Pass(closed, linear, setting, doubt).run(
        args, [*[ALL] * len(residuals), *seeds]
    )
    if stalled is not None:
        # What the loop had reached may look finite, and its supports are those of an early step.
        values = jax.lax.cond(stalled, lambda: evaluate(closed, args), lambda: values)
    return [None if mask is None else x for x, mask in zip(values, supports, strict=True)]


@dataclasses.dataclass
class _Pass:
    """A backward function, or a body inside one.

    Attributes:
        closed: The program.
        linear: Which of its inputs depend on cotangents.
        setting: As in `run_backward`.
        doubt: As in `run_backward`.
        factors: What is known of the first inputs from where they were computed.
    """

    closed: ClosedJaxpr
    linear: Sequence[bool]
    setting: Setting
    doubt: Mask
    factors: Sequence[_Factor] = ()

    def run(self, args: Sequence[Any], masks: Sequence[Mask]) -> _Results:
        moving = [flag is None for flag in self.setting.fixed]
        probe = Probe(self.closed, args, moving, self.setting)
        cotangents = dependents(probe.jaxpr, self.linear)
        supports = Supports(probe, cotangents, masks)
        tested, stalls = _tested(probe), []

        def step(eqn: JaxprEqn, operands: list[Any]) -> list[Any]:
            name, results = eqn.primitive.name, None
            linear = [isinstance(atom, Var) and atom in cotangents for atom in eqn.invars]
            if any(linear) and name in _BODIES and all(map(is_plain_array, eqn.invars)):
                with source_of(eqn), eqn.ctx.manager:
                    factors = [self._factor(probe, atom) for atom in eqn.invars]
                    inner = _Bodies(eqn, probe, linear, self.doubt, factors)
                    results, found, stalled = _BODIES[name](
                        inner, operands, supports.of(eqn.invars)
                    )
                supports.set(eqn.outvars, found)
                stalls.append(stalled)
            elif any(linear) and name in _PRODUCTS and eqn.outvars[0] not in tested:
                with source_of(eqn), eqn.ctx.manager:
                    results = self._product(eqn, probe, supports, operands, linear)
            else:
                results = bind(eqn, operands)
                supports.push(eqn, supports.of(eqn.invars))
            probe.record(eqn, results)
            return results

        values = evaluate(probe.closed, args, step)
        stalled = functools.reduce(union, stalls, None)
        return _Results(values, supports.of(probe.jaxpr.outvars), stalled)

    def _factor(self, probe: Probe, atom: Atom, supported: bool = False) -> _Factor:
        """The zeros of a cotangent that is `supported` are already known from its support."""
        for var, factor in zip(probe.jaxpr.invars, self.factors, strict=False):
            if var is atom:
                return factor
        if not is_inexact(atom) or not probe.knows(atom):
            return _Factor()
        zero = None if supported else constant_zero(probe, atom)
        return _Factor(zero, zero_length_slopes(probe, atom))

    def _product(
        self,
        eqn: JaxprEqn,
        probe: Probe,
        supports: Supports,
        operands: list[Any],
        linear: list[bool],
    ) -> list[Any]:
        factors = [self._factor(probe, *each) for each in zip(eqn.invars, linear, strict=True)]
        varying = [complement(factor.zero) for factor in factors]
        masks = list(map(intersection, supports.of(eqn.invars), varying))
        masks = [
            None if mask is None else fit(union(mask, self.doubt), atom)
            for mask, atom in zip(masks, eqn.invars, strict=True)
        ]
        supports.push(eqn, masks)
        if eqn.primitive.name in primitives.CONTRACTIONS:
            return bind(eqn, without_idle_lanes(eqn, operands, masks))
        (result,), (var,) = bind(eqn, operands), eqn.outvars
        if eqn.primitive.name == "mul" and (zero := factors[1].slope) is not None:
            zero = dense(intersection(zero, continuous_behind(probe, eqn.invars[:1])), var)
            result = across_zero_length(operands, result, zero, self.setting.subgradient)
        (mask,) = supports.of([var])
        return [result if mask is ALL else jnp.where(dense(mask, var), result, zeros(var))]


def _tested(probe: Probe) -> set[Var]:
    """What a comparison reads element by element. Turning its NaN to zero could change a choice."""
    found: set[Var] = set()
    for eqn in reversed(probe.jaxpr.eqns):
        passes = eqn.primitive.name in _ELEMENTS and not found.isdisjoint(eqn.outvars)
        if passes or eqn.primitive.name in primitives.TESTS:
            found.update(atom for atom in eqn.invars if isinstance(atom, Var) and is_inexact(atom))
    return found


@dataclasses.dataclass
class _Bodies:
    """An equation that holds programs. Each method runs one kind, given operands and supports."""

    eqn: JaxprEqn
    probe: Probe
    linear: list[bool]
    doubt: Mask
    factors: list[_Factor]

    def _pass(self, body: ClosedJaxpr, first: int = 0, carry: range | None = None) -> _Pass:
        atoms, linear = self.eqn.invars[first:], self.linear[first:]
        factors, steady = self.factors[first:], None
        slopes = any(factor.slope is not None for factor in factors)
        if slopes or self.probe.hazards.is_singular(self.eqn):
            steady = continuous_behind(self.probe, atoms)
        if carry is None:
            return _Pass(body, linear, body_setting(self.probe, atoms, steady), self.doubt, factors)
        setting = loop_setting(self.eqn, self.probe, atoms, body, carry, steady)
        linear = carried(body, carry, linear, dependents)
        return _Pass(body, linear, setting, self.doubt, factors[: carry.start])

    def checkpoint(self, args: list[Any], masks: list[Mask]) -> _Results:
        inner = self._pass(sub_jaxprs(self.eqn)[0])
        # The barrier keeps XLA from storing what this recomputes.
        args = jax.lax.optimization_barrier(args) if prevents_cse(self.eqn) else args
        return inner.run(args, masks)

    def custom(self, args: list[Any], masks: list[Mask]) -> _Results:
        """The body gives the values. The rule still gives their derivatives, where it agrees."""
        eqn = self.eqn
        if has_side_effects(silence(eqn)):
            return _Results(bind(eqn, args), [ALL] * len(eqn.outvars))
        found = self._pass(sub_jaxprs(eqn)[0]).run(jax.lax.stop_gradient(args), masks)
        results = zip(found.values, bind(silence(eqn), args), eqn.outvars, strict=True)
        values = [_if_close(x, lender) if is_inexact(var) else x for x, lender, var in results]
        return found._replace(values=values)

    def cond(self, args: list[Any], masks: list[Mask]) -> _Results:
        passes = {id(body): self._pass(body, 1) for body in sub_jaxprs(self.eqn)}
        whole, stalls = [True] * len(self.eqn.outvars), []

        def branch(body: ClosedJaxpr, args: list[Any]) -> Any:
            values, supports, stalled = passes[id(body)].run(args, masks[1:])
            whole[:] = [so_far and m is ALL for so_far, m in zip(whole, supports, strict=True)]
            stalls.append(stalled is not None)
            return values, _dense(supports, self.eqn.outvars), _flag(stalled)

        values, supports, stalled = switch(self.eqn, branch, args[0], args[1:])
        supports = [ALL if flag else mask for flag, mask in zip(whole, supports, strict=True)]
        return _Results(values, supports, stalled if any(stalls) else None)

    def scan(self, args: list[Any], masks: list[Mask]) -> _Results:
        eqn, layout = self.eqn, scan_layout(self.eqn)
        inner = self._pass(sub_jaxprs(eqn)[0], carry=range(layout[0], sum(layout)))
        (consts, start, xs), (const_masks, start_masks, x_masks) = (
            split(items, *layout) for items in (args, masks)
        )
        atoms = eqn.outvars[: len(start)]

        def step(carry: _Results, x: Any) -> Any:
            found = inner.run(
                [*consts, *carry.values, *x[0]], [*const_masks, *carry.supports, *x[1]]
            )
            values, supports = (split(items, len(start)) for items in found[:2])
            after = _Results(values[0], _like(carry.supports, supports[0], atoms))
            return after, _Results(values[1], supports[1], found.stalled)

        first = _Results(start, _like(start_masks, start_masks, atoms))
        options = (eqn.params[key] for key in ("length", "reverse", "unroll"))
        last, ys = jax.lax.scan(step, first, (xs, x_masks), *options)
        stalled = None if ys.stalled is None else ys.stalled.any()
        return _Results([*last.values, *ys.values], [*last.supports, *ys.supports], stalled)

    def while_loop(self, args: list[Any], masks: list[Mask]) -> _Results:
        eqn, (condition, body, counts) = self.eqn, while_layout(self.eqn)
        inner = self._pass(body, counts[0], range(counts[1], len(args) - counts[0]))
        (tested, consts, start), (_, const_masks, start_masks) = (
            split(items, *counts) for items in (args, masks)
        )
        stalls = []

        def step(carry: _Results) -> _Results:
            found = inner.run([*consts, *carry.values], [*const_masks, *carry.supports])
            stalls.append(found.stalled is not None)
            supports = _like(carry.supports, found.supports, eqn.outvars)
            return _Results(found.values, supports, union(carry.stalled, found.stalled))

        first = _Results(start, _like(start_masks, start_masks, eqn.outvars), _flag(None))
        last = jax.lax.while_loop(
            lambda carry: evaluate(condition, [*tested, *carry.values])[0], step, first
        )
        nans = [jnp.isnan(x).any() for x in chosen(last.values, reads_into_condition(eqn))]
        return last._replace(
            stalled=functools.reduce(union, nans, last.stalled if any(stalls) else None)
        )


_BODIES = {
    "cond": _Bodies.cond,
    "custom_vjp_call": _Bodies.custom,
    "remat2": _Bodies.checkpoint,
    "scan": _Bodies.scan,
    "while": _Bodies.while_loop,
}
_PRODUCTS = primitives.CONTRACTIONS | {"div", "mul"}
# `odeint` joins its state and its cotangents in one array, and compares only the state.
_ELEMENTS = (primitives.ELEMENTWISE | primitives.ROUTING) - {"concatenate", "reduce_sum"}


def _flag(mask: Mask) -> Any:
    return jnp.array(False) if mask is None else mask


def _dense(masks: Sequence[Mask], atoms: Sequence[Atom]) -> list[Mask]:
    return [
        dense(m, atom) if is_inexact(atom) else ALL for m, atom in zip(masks, atoms, strict=True)
    ]


def _like(before: Sequence[Mask], masks: Sequence[Mask], atoms: Sequence[Atom]) -> list[Mask]:
    """Supports of one type for a loop's carry. One that starts as `ALL` is not followed."""
    pairs = zip(before, masks, atoms, strict=True)
    return [
        ALL if old is ALL or not is_inexact(atom) else dense(new, atom) for old, new, atom in pairs
    ]


def _if_close(value: Any, lender: Any) -> Any:
    """`value` with the derivatives of `lender`, or with NaN ones where the two differ."""
    scale = jnp.max(jnp.abs(jnp.nan_to_num(value)), initial=0)
    close = jnp.isclose(value, jax.lax.stop_gradient(lender), atol=1e-3 * scale, equal_nan=True)
    return borrow_slope(value, lender * jnp.where(close, 1, jnp.nan).astype(lender.dtype))
