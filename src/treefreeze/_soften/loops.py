"""Rules for loops. A rounded value goes in and out as a table, with an entry for each step."""

import dataclasses
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn

from treefreeze._compat import ClosedJaxpr, scan_layout, while_layout
from treefreeze._jaxpr.atoms import atom_shape, is_among
from treefreeze._jaxpr.dataflow import dependents, inputs_behind, reads
from treefreeze._jaxpr.walk import (
    evaluate,
    has_side_effects,
    scan_like,
    split_list,
    sub_jaxprs,
    with_equations,
)
from treefreeze._soften import averages
from treefreeze._soften.draws import Draw, combinations
from treefreeze._soften.softener import Softener, is_repeatable, softens
from treefreeze._soften.values import (
    Perturbed,
    Rounded,
    Steps,
    Value,
    Values,
    are_shared,
    draws_of,
    is_float,
    is_perturbed,
)
from treefreeze._tree.leaves import is_traced
from treefreeze._types import Operand, Operands

_LARGEST_TABLE = 1024  # entries


@dataclasses.dataclass(frozen=True)
class _Form:
    """How a value is held in plain arrays.

    Attributes:
        keys: Those of the draws that its table is for.
        is_averaged: Whether it is held as its mean instead.
        is_perturbed: See `Rounded`.
        is_due: See `Rounded`.
        draws: The draws of `keys`.
    """

    keys: tuple[Hashable, ...] = ()
    is_averaged: bool = False
    is_perturbed: bool = False
    is_due: bool = False
    draws: tuple[Draw, ...] = dataclasses.field(default=(), compare=False)

    def holding(self, value: Value, may_keep: Callable[[Draw], bool] = lambda _: True) -> "_Form":
        """The form that holds all that this one does, and `value`."""
        draws = {draw.key: draw for draw in (*self.draws, *draws_of(value))}
        is_large = combinations(draws.values()) > _LARGEST_TABLE
        if self.is_averaged or is_large or not all(map(may_keep, draws_of(value))):
            return _Form(is_averaged=True)
        perturbed = self.is_perturbed or is_perturbed(value)
        is_due = self.is_due or (isinstance(value, Rounded) and value.is_due)
        return _Form(tuple(draws), False, perturbed, is_due, tuple(draws.values()))

    def pack(self, softener: Softener, value: Value) -> Operands:
        """The hard value, and its mean or table if it has one."""
        hard = jnp.asarray(softener.hard(value))
        if self.is_averaged:
            return [hard, softener.mean(value)]
        if not self.draws:
            return [hard]
        if isinstance(value, Rounded):
            return [hard, averages.tabulate(value, self.draws, softener.cache)]
        return [hard, jnp.broadcast_to(hard, (combinations(self.draws), *jnp.shape(hard)))]

    def unpack(
        self, softener: Softener, arrays: Operands, draws: Sequence[Any] | None = None
    ) -> Value:
        hard, own = arrays[0], self.draws if draws is None else tuple(draws)
        if self.is_averaged:
            return softener.with_mean(arrays[1], hard.dtype, hard)
        if not own or not all(own):  # An empty array feels no noise.
            return Perturbed(hard) if self.is_perturbed else hard

        def at(steps: Steps) -> Operand:
            return hard if steps is None else averages.look_up(arrays[1], own, steps)

        flags = {"is_perturbed": self.is_perturbed, "is_due": self.is_due}
        return Rounded(hard.shape, hard.dtype, own, at, **flags)  # pyright: ignore[reportArgumentType]


def _packed(softener: Softener, forms: Sequence[_Form], values: Values) -> list[Operands]:
    return [form.pack(softener, x) for form, x in zip(forms, values, strict=True)]


def _unpacked(softener: Softener, forms: Sequence[_Form], packed: Sequence[Operands]) -> Values:
    return [form.unpack(softener, x) for form, x in zip(forms, packed, strict=True)]


def _is_older(draw: Draw, number: int) -> bool:
    """Whether a draw can outlive a trace that began when `number` elements had been rounded."""
    return not is_traced(draw.ids) and draw.sources[-1].first < number


def _forms_of_carry(
    softener: Softener, start: Values, step: Callable[[Softener, Values], Values]
) -> list[_Form]:
    """Forms that hold the carry in every step."""
    number = softener.findings.rounded

    def holding(forms: Sequence[_Form], values: Values) -> list[_Form]:
        pairs = zip(forms, values, strict=True)
        return [form.holding(x, lambda draw: _is_older(draw, number)) for form, x in pairs]

    def try_forms() -> None:
        inner = softener.inner()
        carry = _unpacked(inner, history[-1], _packed(inner, history[-1], start))
        history.append(holding(history[-1], step(inner, carry)))

    history = [holding([_Form()] * len(start), start)]
    while len(history) < 2 or history[-1] != history[-2]:
        jax.eval_shape(lambda: try_forms())
    pairs = zip(history[-1], map(softener.hard, start), strict=True)
    if any(form.is_averaged and not is_float(jnp.asarray(x)) for form, x in pairs):
        softener.report("carries an integer that it rounds, as its mean")
    return history[-1]


@softens("while")
def _while(softener: Softener, eqn: JaxprEqn, *operands: Value) -> Values:
    condition, body, counts = while_layout(eqn)
    tested, consts, start = split_list(operands, *counts)
    forms = _forms_of_carry(softener, start, lambda inner, x: inner.run(body, [*consts, *x]))
    is_soft = [isinstance(x, Perturbed | Rounded) for x in tested] + [x != _Form() for x in forms]
    if any(map(min, is_soft, inputs_behind(condition.jaxpr, [True]))):
        softener.report("has a number of steps that stays hard")
    elif are_shared(operands) and is_repeatable(eqn) and not any(map(is_perturbed, operands)):
        # JAX has no backward pass for this loop, and to weigh its whole results needs none.
        return softener.defer_call(eqn, operands)

    def step(carry: list[Operands]) -> list[Operands]:
        inner = softener.inner()
        return _packed(inner, forms, inner.run(body, [*consts, *_unpacked(inner, forms, carry)]))

    def goes_on(carry: list[Operands]) -> Operand:
        return evaluate(condition, [*limits, *(arrays[0] for arrays in carry)])[0]

    limits, packed = list(map(softener.hard, tested)), _packed(softener, forms, start)
    if atom_shape(condition.jaxpr.outvars[0]):  # Under `vmap`, each example stops in its own time.
        return _unpacked(softener, forms, _while_any(goes_on, step, packed, forms))
    return _unpacked(softener, forms, lax.while_loop(goes_on, step, packed))


def _while_any(
    goes_on: Callable[..., Any], step: Callable[..., Any], start: Any, forms: Sequence[_Form]
) -> list[Operands]:
    def step_some(carry: list[Operands]) -> list[Operands]:
        flags = goes_on(carry)

        def chosen(new: Operand, old: Operand, is_table: bool) -> Operand:
            return jnp.where(
                flags.reshape(flags.shape + (1,) * (new.ndim - flags.ndim - is_table)), new, old
            )

        return [
            list(map(chosen, new, old, [False, bool(form.draws)]))
            for new, old, form in zip(step(carry), carry, forms, strict=True)
        ]

    return lax.while_loop(lambda carry: goes_on(carry).any(), step_some, start)


@softens("scan")
def _scan(softener: Softener, eqn: JaxprEqn, *operands: Value) -> Values | None:
    if not eqn.params["length"]:
        return None
    [body], y_forms = sub_jaxprs(eqn), []
    consts, start, xs = split_list(operands, *scan_layout(eqn))
    body, consts = _hoisted(softener, body, consts)
    number, overwritten = softener.findings.rounded, softener.findings.overwritten
    x_forms = [_Form().holding(x) for x in xs]
    # A draw that varies from step to step is passed as its offsets, and is drawn anew from those.
    x_draws = [x for form in x_forms for x in form.draws if not x.is_shared_along([0])]
    rows = _swapped(x_forms, _packed(softener, x_forms, xs)), _offsets(x_draws)

    def run(inner: Softener, carry: Values, row: Any) -> list[Values]:
        def in_row(draw: Draw) -> Draw | None:
            if draw.is_shared_along([0]):
                return draw.with_ids(draw.ids[0]) if draw.ids.ndim else draw
            return _reshaped(new[draw.elements], draw.ids.shape[1:])

        new, pairs = _drawn(inner, x_draws, row[1]), zip(x_forms, row[0], strict=True)
        values = [form.unpack(inner, x, list(map(in_row, form.draws))) for form, x in pairs]
        return split_list(inner.run(body, [*consts, *carry, *values]), len(start))

    def step(carry: list[Operands], row: Any) -> tuple[list[Operands], Any]:
        inner = softener.inner()
        new, ys = run(inner, _unpacked(inner, forms, carry), row)
        own = [_Form().holding(y) for y in ys]
        draws = [x for form in own for x in form.draws if not _is_older(x, number)]
        # Draws of zeros stand for those of this trace, whose tracers must not outlive it.
        blanks = _drawn(inner, draws, [np.zeros(x.shape) for x in _offsets(draws)])
        for form in own:
            kept = (_reshaped(blanks.get(x.elements, x), x.ids.shape) for x in form.draws)
            y_forms.append(dataclasses.replace(form, keys=(), draws=tuple(kept)))
        return _packed(inner, forms, new), (_packed(inner, own, ys), _offsets(draws))

    def in_stack(draw: Draw | None, rank: int) -> Draw | None:
        if not draw or _is_older(draw, number):
            return draw and draw.with_ids(draw.ids[None])
        shape = draw.ids.shape or (1,) * (rank - 1)
        return _reshaped(new[draw.elements], (eqn.params["length"], *shape))

    first_row = jax.tree.map(lambda x: x[0], rows)
    forms = _forms_of_carry(softener, start, lambda inner, carry: run(inner, carry, first_row)[0])
    # Averaged in each step, one write would erase part of the last, and favour whole numbers.
    overwrites = softener.findings.overwritten > overwritten and softener.findings.rounded == number
    if overwrites and are_shared([*consts, *start, *xs]) and is_repeatable(eqn):
        return _scan_for_each_neighbour(softener, eqn, body, consts, start, xs)
    if softener.findings.overwritten > overwritten:
        softener.report("averages each of its writes, so a loss may favour whole numbers")
    carry, (ys, offsets) = scan_like(eqn, step, _packed(softener, forms, start), rows)
    y_forms = y_forms[len(y_forms) - len(ys) :]  # JAX may trace a step twice.
    y_draws = [x for form in y_forms for x in form.draws if x and not _is_older(x, number)]
    new = _drawn(softener, y_draws, offsets)
    stacks = [
        form.unpack(softener, y, [in_stack(draw, y[0].ndim) for draw in form.draws])
        for form, y in zip(y_forms, _swapped(y_forms, ys), strict=True)
    ]
    return [*_unpacked(softener, forms, carry), *stacks]


def _hoisted(softener: Softener, body: ClosedJaxpr, consts: Values) -> tuple[ClosedJaxpr, Values]:
    """A loop's body and constants, once all that is the same in every step has been run.

    So a constant that is rounded inside the loop feels one noise, as if it were rounded outside.
    """
    jaxpr, count = body.jaxpr, len(consts)
    effects = (var for eqn in jaxpr.eqns if has_side_effects(eqn) for var in eqn.outvars)
    varying = dependents(jaxpr, [*jaxpr.invars[count:], *effects])
    late = [eqn for eqn in jaxpr.eqns if has_side_effects(eqn) or reads(eqn, varying)]
    early = [eqn for eqn in jaxpr.eqns if not (has_side_effects(eqn) or reads(eqn, varying))]
    known = {*jaxpr.invars[:count], *(var for eqn in early for var in eqn.outvars)}
    atoms = [*(atom for eqn in late for atom in eqn.invars), *jaxpr.outvars]
    passed = list(dict.fromkeys(atom for atom in atoms if is_among(atom, known)))
    names = {"debug_info": jaxpr.debug_info.with_unknown_names()}
    before = with_equations(body, early, invars=jaxpr.invars[:count], outvars=passed, **names)
    after = with_equations(body, late, invars=[*passed, *jaxpr.invars[count:]], **names)
    return after, softener.run(before, consts)


def _scan_for_each_neighbour(
    softener: Softener, eqn: JaxprEqn, body: ClosedJaxpr, *operands: Values
) -> Values:
    def run(*arrays: Operand) -> Operands:
        consts, start, xs = split_list(arrays, *map(len, operands[:2]))

        def step(carry: Operands, row: Operands) -> Any:
            return tuple(split_list(evaluate(body, [*consts, *carry, *row]), len(start)))

        carry, ys = scan_like(eqn, step, start, xs)
        return [*carry, *ys]

    return softener.defer(eqn, [x for own in operands for x in own], fun=run, is_due=True)


def _offsets(draws: Sequence[Draw]) -> Operands:
    """The offsets of each set of elements among some draws."""
    return [draw.offsets() for draw in {x.elements: x for x in draws}.values()]


def _drawn(
    softener: Softener, draws: Sequence[Draw], offsets: Sequence[Any]
) -> dict[Hashable, Any]:
    """By each set of elements among some draws, a new draw with the next of these `offsets`."""
    pairs = zip({x.elements: x for x in draws}.items(), offsets, strict=True)
    return {elements: softener.draw(draw.noise, own) for (elements, draw), own in pairs}


def _reshaped(draw: Draw | None, shape: Sequence[int]) -> Draw | None:
    return draw.with_ids(draw.ids.reshape(shape)) if draw and draw.ids.ndim else draw


def _swapped(forms: Sequence[_Form], packed: Sequence[Operands]) -> list[Operands]:
    """Each table with its first two axes exchanged: that of its entries, and that of the loop."""
    pairs = zip(forms, packed, strict=True)
    return [[x[0], jnp.swapaxes(x[1], 0, 1)] if form.draws else x for form, x in pairs]
