"""Running the backward function of a `custom_vjp`, so that a discarded zero times a NaN is zero.

That function need not be linear (it may clip its cotangents, or add to them), so masks cannot be
pulled through its transpose. They go forward instead, as each value's *support*: the elements that
are not certain to be zero when the cotangents of discarded elements are.

Supports pass through loops and branches too. That reaches what is discarded inside a solver's
vector field, which only the solver's own backward function differentiates.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend.core import JaxprEqn, Var

from treefreeze._compat import ClosedJaxpr, prevents_cse, primitive_name, scan_layout, while_layout
from treefreeze._jaxpr import primitives
from treefreeze._jaxpr.atoms import Atom, is_among, is_inexact, is_plain_array
from treefreeze._jaxpr.dataflow import dependents, reads_into_condition, with_carry
from treefreeze._jaxpr.derivatives import chosen, vjp, with_tangent_of
from treefreeze._jaxpr.walk import (
    bind,
    evaluate,
    has_side_effects,
    scan_like,
    silence,
    source_of,
    split_list,
    sub_jaxprs,
    switch,
)
from treefreeze._nan_safe.constants import constant_zero
from treefreeze._nan_safe.masks import (
    ALL,
    Mask,
    complement,
    dense,
    dense_all,
    indicator,
    intersection,
    is_partial,
    reshaped_for,
    route,
    union,
    zeros,
)
from treefreeze._nan_safe.norms import (
    continuous_behind,
    product_at_zero_norm,
    zero_norm_derivatives,
)
from treefreeze._nan_safe.probe import Context, NoRule, Probe, body_context, loop_context
from treefreeze._types import Operand, Operands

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
        self._probe, self.cotangents = probe, cotangents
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
        self._found.update((var, reshaped_for(mask, var)) for var, mask in pairs if is_inexact(var))

    def push(self, eqn: JaxprEqn, masks: list[Mask]) -> None:
        """Find the supports of an equation's results from those of its operands."""
        varying = [is_among(atom, self.cotangents) for atom in eqn.invars]
        with contextlib.suppress(NoRule), eqn.ctx.manager:
            self.set(eqn.outvars, _push_supports(eqn, self._probe, masks, varying))


def predict_supports(
    closed: ClosedJaxpr, known: Sequence[Operand], seeds: Sequence[Mask]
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
    name = primitive_name(eqn)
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


def without_idle_lanes(eqn: JaxprEqn, operands: Operands, masks: list[Mask]) -> Operands:
    """Zero the elements of each operand of a contraction that meet only zeros of the other."""
    if not any(map(is_partial, masks)) or not all(map(is_inexact, eqn.invars)):
        return operands
    indicators = [indicator(mask, atom) for mask, atom in zip(masks, eqn.invars, strict=True)]
    (partners,) = vjp(eqn, indicators, [True, True])[1]([indicator(ALL, eqn.outvars[0])])
    return [
        jnp.where(n != 0, x, jnp.zeros_like(x)) for n, x in zip(partners, operands, strict=True)
    ]


class _Results(NamedTuple):
    """Values, their supports, and whether a NaN ended a loop early on the way to them."""

    values: list[Any]
    supports: list[Mask]
    nan_ended_loop: Mask = None


class _Factor(NamedTuple):
    """Of a value that multiplies a cotangent: its constant zeros, and derivatives of zero norms.

    Equinox's loops compute a factor in one place, and multiply by it inside a `cond`.
    """

    zero: Mask = None
    zero_norm: Mask = None


def run_backward(
    closed: ClosedJaxpr,
    residuals: Sequence[Operand],
    cotangents: Sequence[Operand],
    seeds: Sequence[Mask],
    context: Context,
    output_is_nan: Mask,
) -> list[Operand | None]:
    """Run a program of residuals and cotangents, holding each product at zero outside its support.

    Args:
        closed: The program.
        residuals: Its first inputs.
        cotangents: Its other inputs.
        seeds: The cotangents' supports.
        context: What is known of the inputs.
        output_is_nan: Whether the function returned a NaN that is used. Then no NaN is hidden.
    """
    args, linear = [*residuals, *cotangents], [False] * len(residuals) + [True] * len(cotangents)
    values, supports, nan_ended_loop = _Pass(closed, linear, context, output_is_nan).run(
        args, [*[ALL] * len(residuals), *seeds]
    )
    if nan_ended_loop is not None:
        # What the loop had reached may look finite, and its supports are those of an early step.
        values = jax.lax.cond(nan_ended_loop, lambda: evaluate(closed, args), lambda: values)
    return [None if mask is None else x for x, mask in zip(values, supports, strict=True)]


@dataclasses.dataclass
class _Pass:
    """A backward function, or a body inside one.

    Attributes:
        closed: The program.
        linear: Which of its inputs depend on cotangents.
        context: As in `run_backward`.
        output_is_nan: As in `run_backward`.
        factors: What is known of the first inputs from where they were computed.
    """

    closed: ClosedJaxpr
    linear: Sequence[bool]
    context: Context
    output_is_nan: Mask
    factors: Sequence[_Factor] = ()

    def run(self, args: Sequence[Operand], masks: Sequence[Mask]) -> _Results:
        perturbed = [flag is None for flag in self.context.independent]
        probe = Probe(self.closed, args, perturbed, self.context)
        cotangents = dependents(probe.jaxpr, chosen(probe.jaxpr.invars, self.linear))
        supports = Supports(probe, cotangents, masks)
        tested, endings = _tested(probe), []

        def step(eqn: JaxprEqn, operands: Operands) -> Operands:
            name, results = primitive_name(eqn), None
            linear = [is_among(atom, cotangents) for atom in eqn.invars]
            if any(linear) and name in _BODIES and all(map(is_plain_array, eqn.invars)):
                with source_of(eqn), eqn.ctx.manager:
                    factors = [self._factor(probe, atom) for atom in eqn.invars]
                    inner = _Bodies(eqn, probe, cotangents, linear, self.output_is_nan, factors)
                    results, found, nan_ended_loop = _BODIES[name](
                        inner, operands, supports.of(eqn.invars)
                    )
                supports.set(eqn.outvars, found)
                endings.append(nan_ended_loop)
            elif any(linear) and name in _PRODUCTS and eqn.outvars[0] not in tested:
                with source_of(eqn), eqn.ctx.manager:
                    results = self._product(eqn, probe, supports, operands, linear)
            else:
                results = bind(eqn, operands)
                supports.push(eqn, supports.of(eqn.invars))
            probe.record(eqn, results)
            return results

        values = evaluate(probe.closed, args, step)
        nan_ended_loop = functools.reduce(union, endings, None)
        return _Results(values, supports.of(probe.jaxpr.outvars), nan_ended_loop)

    def _factor(self, probe: Probe, atom: Atom, supported: bool = False) -> _Factor:
        """What is known of an operand of a product. A cotangent's support has its zeros."""
        for var, factor in zip(probe.jaxpr.invars, self.factors, strict=False):
            if var is atom:
                return factor
        if not is_inexact(atom) or not probe.knows(atom):
            return _Factor()
        zero = None if supported else constant_zero(probe, atom)
        return _Factor(zero, zero_norm_derivatives(probe, atom))

    def _product(
        self,
        eqn: JaxprEqn,
        probe: Probe,
        supports: Supports,
        operands: Operands,
        linear: list[bool],
    ) -> Operands:
        factors = [self._factor(probe, *each) for each in zip(eqn.invars, linear, strict=True)]
        varying = [complement(factor.zero) for factor in factors]
        masks = list(map(intersection, supports.of(eqn.invars), varying))
        masks = [
            None if mask is None else reshaped_for(union(mask, self.output_is_nan), atom)
            for mask, atom in zip(masks, eqn.invars, strict=True)
        ]
        supports.push(eqn, masks)
        if eqn.primitive.name in primitives.CONTRACTIONS:
            return bind(eqn, without_idle_lanes(eqn, operands, masks))
        (result,), (var,) = bind(eqn, operands), eqn.outvars
        if eqn.primitive.name == "mul" and (zero := factors[1].zero_norm) is not None:
            zero = dense(
                intersection(zero, continuous_behind(probe, eqn.invars[:1], supports.cotangents)),
                var,
            )
            result = product_at_zero_norm(operands, result, zero, self.context.subgradient)
        (mask,) = supports.of([var])
        return [result if mask is ALL else jnp.where(dense(mask, var), result, zeros(var))]


def _tested(probe: Probe) -> set[Var]:
    """The variables that a comparison reads. To zero a NaN there could change a choice."""
    found: set[Var] = set()
    for eqn in reversed(probe.jaxpr.eqns):
        passes = eqn.primitive.name in _ELEMENTS and not found.isdisjoint(eqn.outvars)
        if passes or eqn.primitive.name in primitives.COMPARISONS:
            found.update(atom for atom in eqn.invars if isinstance(atom, Var) and is_inexact(atom))
    return found


@dataclasses.dataclass
class _Bodies:
    """An equation that holds programs. Each method runs one kind, given operands and supports."""

    eqn: JaxprEqn
    probe: Probe
    cotangents: set[Var]
    linear: list[bool]
    output_is_nan: Mask
    factors: list[_Factor]

    def _pass(self, body: ClosedJaxpr, first: int = 0, carry: range | None = None) -> _Pass:
        atoms, linear = self.eqn.invars[first:], self.linear[first:]
        factors, no_jump = self.factors[first:], None
        has_zero_norm = any(factor.zero_norm is not None for factor in factors)
        if has_zero_norm or self.probe.hazards.is_singular(self.eqn):
            no_jump = continuous_behind(self.probe, atoms, self.cotangents)
        if carry is None:
            return _Pass(
                body, linear, body_context(self.probe, atoms, no_jump), self.output_is_nan, factors
            )
        context = loop_context(self.eqn, self.probe, atoms, body, carry, no_jump)
        linear = with_carry(body, carry, linear, dependents)
        return _Pass(body, linear, context, self.output_is_nan, factors[: carry.start])

    def checkpoint(self, args: list[Any], masks: list[Mask]) -> _Results:
        inner = self._pass(sub_jaxprs(self.eqn)[0])
        # The barrier keeps XLA from storing what this recomputes.
        args = jax.lax.optimization_barrier(args) if prevents_cse(self.eqn) else args
        return inner.run(args, masks)

    def custom(self, args: Operands, masks: list[Mask]) -> _Results:
        """Take values from the body, and their derivatives from the rule where the two agree."""
        eqn = self.eqn
        if has_side_effects(silence(eqn)):
            return _Results(bind(eqn, args), [ALL] * len(eqn.outvars))
        found = self._pass(sub_jaxprs(eqn)[0]).run(jax.lax.stop_gradient(args), masks)
        results = zip(found.values, bind(silence(eqn), args), eqn.outvars, strict=True)
        values = [_if_close(x, source) if is_inexact(var) else x for x, source, var in results]
        return found._replace(values=values)

    def cond(self, args: Operands, masks: list[Mask]) -> _Results:
        passes = {id(body): self._pass(body, 1) for body in sub_jaxprs(self.eqn)}
        whole, endings = [True] * len(self.eqn.outvars), []

        def branch(body: ClosedJaxpr, args: Operands) -> tuple[Operands, list[Mask], Operand]:
            values, supports, nan_ended_loop = passes[id(body)].run(args, masks[1:])
            whole[:] = [so_far and m is ALL for so_far, m in zip(whole, supports, strict=True)]
            endings.append(nan_ended_loop is not None)
            return values, dense_all(supports, self.eqn.outvars, ALL), _flag(nan_ended_loop)

        values, supports, nan_ended_loop = switch(self.eqn, branch, args[0], args[1:])
        supports = [ALL if flag else mask for flag, mask in zip(whole, supports, strict=True)]
        return _Results(values, supports, nan_ended_loop if any(endings) else None)

    def scan(self, args: Operands, masks: list[Mask]) -> _Results:
        eqn, layout = self.eqn, scan_layout(self.eqn)
        inner = self._pass(sub_jaxprs(eqn)[0], carry=range(layout[0], sum(layout)))
        (consts, start, xs), (const_masks, start_masks, x_masks) = (
            split_list(items, *layout) for items in (args, masks)
        )
        atoms = eqn.outvars[: len(start)]

        def step(carry: _Results, x: tuple[Operands, list[Mask]]) -> Any:
            found = inner.run(
                [*consts, *carry.values, *x[0]], [*const_masks, *carry.supports, *x[1]]
            )
            values, supports = (split_list(items, len(start)) for items in found[:2])
            after = _Results(values[0], _like(carry.supports, supports[0], atoms))
            return after, _Results(values[1], supports[1], found.nan_ended_loop)

        first = _Results(start, _like(start_masks, start_masks, atoms))
        last, ys = scan_like(eqn, step, first, (xs, x_masks))
        nan_ended_loop = None if ys.nan_ended_loop is None else ys.nan_ended_loop.any()
        return _Results([*last.values, *ys.values], [*last.supports, *ys.supports], nan_ended_loop)

    def while_loop(self, args: Operands, masks: list[Mask]) -> _Results:
        eqn, (condition, body, counts) = self.eqn, while_layout(self.eqn)
        inner = self._pass(body, counts[0], range(counts[1], len(args) - counts[0]))
        (tested, consts, start), (_, const_masks, start_masks) = (
            split_list(items, *counts) for items in (args, masks)
        )
        endings = []

        def step(carry: _Results) -> _Results:
            found = inner.run([*consts, *carry.values], [*const_masks, *carry.supports])
            endings.append(found.nan_ended_loop is not None)
            supports = _like(carry.supports, found.supports, eqn.outvars)
            return _Results(
                found.values, supports, union(carry.nan_ended_loop, found.nan_ended_loop)
            )

        first = _Results(start, _like(start_masks, start_masks, eqn.outvars), _flag(None))
        last = jax.lax.while_loop(
            lambda carry: evaluate(condition, [*tested, *carry.values])[0], step, first
        )
        nans = [jnp.isnan(x).any() for x in chosen(last.values, reads_into_condition(eqn))]
        return last._replace(
            nan_ended_loop=functools.reduce(
                union, nans, last.nan_ended_loop if any(endings) else None
            )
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
_ELEMENTS = (primitives.ARITHMETIC | primitives.ROUTING) - {"concatenate", "reduce_sum"}


def _flag(mask: Mask) -> Any:
    return jnp.array(False) if mask is None else mask


def _like(before: Sequence[Mask], masks: Sequence[Mask], atoms: Sequence[Atom]) -> list[Mask]:
    """Supports of the same types as `before`, for a loop's carry. `ALL` stays `ALL`."""
    pairs = zip(before, masks, atoms, strict=True)
    return [
        ALL if old is ALL or not is_inexact(atom) else dense(new, atom) for old, new, atom in pairs
    ]


def _if_close(value: Operand, source: Operand) -> Operand:
    """`value` with the derivatives of `source`, or with NaN ones where the two differ."""
    scale = jnp.max(jnp.abs(jnp.nan_to_num(value)), initial=0)
    close = jnp.isclose(value, jax.lax.stop_gradient(source), atol=1e-3 * scale, equal_nan=True)
    return with_tangent_of(value, source * jnp.where(close, 1, jnp.nan).astype(source.dtype))
