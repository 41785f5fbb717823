"""Rules for `scan`, `while_loop`, `cond` and `checkpoint`.

Each replaces its body by `guarded`, which works out the body's own masks as it runs. So only the
masks at the body's edge are stored between the passes.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend.core import JaxprEqn

from treefreeze._compat import prevents_cse, scan_layout
from treefreeze._jaxpr.dataflow import carried, moving_variables
from treefreeze._jaxpr.walk import (
    Atom,
    ClosedJaxpr,
    evaluate,
    is_inexact,
    split,
    sub_jaxprs,
    switch,
    while_layout,
)
from treefreeze._nan_safe.engine import Plan, guarded, pull, rule
from treefreeze._nan_safe.masks import ALL, Mask, dense, is_partial, union
from treefreeze._nan_safe.norms import can_jump, continuous
from treefreeze._nan_safe.probe import Probe, body_setting, loop_setting


def _dense_all(masks: Sequence[Mask], atoms: Sequence[Atom]) -> list[Mask]:
    """Masks of one fixed type, as a loop's carry and the branches of a `cond` need."""
    return [
        dense(m, atom) if is_inexact(atom) else None for m, atom in zip(masks, atoms, strict=True)
    ]


def _continuous(eqn: JaxprEqn, probe: Probe) -> Mask:
    """Whether nothing jumps around a body. One with no singularity has no need to know."""
    return continuous(probe, around=eqn) if probe.hazards.is_singular(eqn) else None


@rule("remat2")
def _checkpoint(eqn: JaxprEqn, probe: Probe, masks: list[Mask]) -> Plan:
    (body,), moving = sub_jaxprs(eqn), probe.moving(eqn.invars)
    setting = body_setting(probe, eqn.invars, _continuous(eqn, probe))
    run = jax.checkpoint(
        lambda seeds, args: guarded(body, args, moving, seeds, setting),
        policy=eqn.params["policy"],
        prevent_cse=prevents_cse(eqn),
    )
    found = pull(Probe(body, probe.values(eqn.invars), moving, setting), masks)
    return Plan(found, guard=False, run=functools.partial(run, masks))


@rule("cond")
def _cond(eqn: JaxprEqn, probe: Probe, masks: list[Mask]) -> Plan:
    index, *operands = probe.values(eqn.invars)
    moving = probe.moving(eqn.invars[1:])
    setting = body_setting(probe, eqn.invars[1:], _continuous(eqn, probe))
    takes_all = [True] * len(operands)

    def pull_branch(branch: ClosedJaxpr, args: list[Any]) -> list[Mask]:
        found = pull(Probe(branch, args, moving, setting), masks)
        takes_all[:] = [so_far and m is ALL for so_far, m in zip(takes_all, found, strict=True)]
        return _dense_all(found, eqn.invars[1:])

    def run_branch(branch: ClosedJaxpr, args: list[Any]) -> list[Any]:
        return guarded(branch, args, moving, masks, setting)

    found = switch(eqn, pull_branch, index, operands)
    found = [ALL if whole else mask for whole, mask in zip(takes_all, found, strict=True)]
    return Plan([None, *found], guard=False, run=lambda xs: switch(eqn, run_branch, xs[0], xs[1:]))


class _Loop:
    """A `scan`, whose operands are constants, a carry and sequences, in that order."""

    def __init__(self, eqn: JaxprEqn, probe: Probe) -> None:
        (self.body,) = sub_jaxprs(eqn)
        self.params = eqn.params
        self.layout = scan_layout(eqn)
        self.consts, self.carry, _ = split(self.body.jaxpr.invars, *self.layout)
        carry = range(len(self.consts), sum(self.layout))
        self.moving = carried(self.body, carry, probe.moving(eqn.invars), moving_variables)
        # A jump in one step may meet a length in any other, so the loop's own count too.
        steady = continuous(probe) if probe.hazards.is_singular(eqn) else None
        self.setting = loop_setting(eqn, probe, eqn.invars, self.body, carry, steady)

    def scan(self, step: Callable[..., Any], carry: Any, xs: Any, *, backward: bool = False) -> Any:
        length, reverse, unroll = (self.params[key] for key in ("length", "reverse", "unroll"))
        return jax.lax.scan(step, carry, xs, length, reverse != backward, unroll)

    def pull(self, args: list[Any], seeds: list[Mask]) -> list[list[Mask]]:
        return split(pull(Probe(self.body, args, self.moving, self.setting), seeds), *self.layout)

    def steady_masks(self, seeds: list[Mask]) -> list[Mask] | None:
        """The operands' masks, if they are the same at each step and known while tracing."""
        if any(map(is_partial, seeds)):
            return None
        consts, carry, xs = jax.eval_shape(self.pull, self.body.in_avals, seeds)
        steady = all(new is old for new, old in zip(carry, seeds, strict=False))
        return [*consts, *carry, *xs] if steady and not any(map(is_partial, consts + xs)) else None

    def unsteady_masks(self, args: list[Any], seeds: list[Mask]) -> tuple[list[Mask], list[Mask]]:
        """The operands' masks, and those of the carry after each step."""
        consts, start, xs = split(args, *self.layout)
        final, ys = split(seeds, len(start))

        def forward(carry: list[Any], x: list[Any]) -> Any:
            probe = Probe(self.body, [*consts, *carry, *x], self.moving)
            return probe.values(probe.jaxpr.outvars[: len(carry)]), carry

        def backward(masks: Any, inputs: Any) -> Any:
            (so_far, after), (carry, x, y) = masks, inputs
            used, before, x_masks = self.pull([*consts, *carry, *x], [*after, *y])
            so_far = _dense_all(list(map(union, so_far, used)), self.consts)
            return (so_far, _dense_all(before, self.carry)), (x_masks, after)

        _, carries = self.scan(forward, start, xs)
        last = _dense_all([None] * len(consts), self.consts), _dense_all(final, self.carry)
        (used, first), (x_masks, after) = self.scan(
            backward, last, (carries, xs, ys), backward=True
        )
        return [*used, *first, *x_masks], after

    def run(self, seeds: list[Mask], args: list[Any]) -> list[Any]:
        consts, start, xs = split(args, *self.layout)

        def step(carry: list[Any], inputs: Any) -> tuple[list[Any], list[Any]]:
            x, seeds = inputs
            outputs = guarded(self.body, [*consts, *carry, *x], self.moving, seeds, self.setting)
            return outputs[: len(carry)], outputs[len(carry) :]

        # A guarded weight differs from step to step, and JAX would store a copy for each.
        thrifty = jax.checkpoint(
            step, prevent_cse=False, policy=jax.checkpoint_policies.dots_saveable
        )
        carry, ys = self.scan(step if self.body.effects else thrifty, start, (xs, seeds))
        return [*carry, *ys]


@rule("scan")
def _scan(eqn: JaxprEqn, probe: Probe, masks: list[Mask]) -> Plan:
    probe.require(eqn.invars)
    loop = _Loop(eqn, probe)
    found = loop.steady_masks(masks)
    if found is None:
        found, after = loop.unsteady_masks(probe.values(eqn.invars), masks)
        masks = [*after, *masks[len(after) :]]
    return Plan(found, guard=False, run=functools.partial(loop.run, masks))


@rule("while")
def _while(eqn: JaxprEqn, probe: Probe, masks: list[Mask]) -> Plan:
    """Guard what each step discards. JAX differentiates this loop in forward mode alone."""
    condition, body, counts = while_layout(eqn)
    atoms = eqn.invars[counts[0] :]
    carry, steady = range(counts[1], len(atoms)), None if can_jump(eqn) else _continuous(eqn, probe)
    moving = carried(body, carry, probe.moving(atoms), moving_variables)
    setting = loop_setting(eqn, probe, atoms, body, carry, steady)

    def run(args: list[Any]) -> list[Any]:
        tested, consts, start = split(args, *counts)
        return jax.lax.while_loop(
            lambda carry: evaluate(condition, [*tested, *carry])[0],
            lambda carry: guarded(body, [*consts, *carry], moving, [ALL] * len(carry), setting),
            start,
        )

    return Plan([ALL] * len(eqn.invars), run=run if probe.hazards.is_singular(eqn) else None)
