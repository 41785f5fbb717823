"""Rules for `scan`, `while_loop`, `cond` and `checkpoint`.

Each replaces its body by `run_masked`, which works out the body's own masks as it runs. So only the
masks at the body's edge are stored between the passes.
"""

import dataclasses
import functools
from typing import Any, TypeAlias

import jax
from jax.extend.core import JaxprEqn

from treefreeze._compat import ClosedJaxpr, params_of, prevents_cse, scan_layout, while_layout
from treefreeze._jaxpr.dataflow import perturbed_variables, with_carry
from treefreeze._jaxpr.walk import evaluate, scan_like, split_list, sub_jaxprs, switch
from treefreeze._nan_safe.constants import (
    THROUGH_BODY,
    constant_mask,
    constant_results,
    with_constants,
)
from treefreeze._nan_safe.engine import Plan, pull, replay, rule, run_masked
from treefreeze._nan_safe.hazards import Hazard
from treefreeze._nan_safe.masks import ALL, Mask, dense, dense_all, intersection, is_partial, union
from treefreeze._nan_safe.norms import can_jump, continuous_around
from treefreeze._nan_safe.probe import Context, NoRule, Probe, body_context, loop_context
from treefreeze._types import Operands, PyTree

_Pair: TypeAlias = tuple[Any, Mask]


def _continuous(eqn: JaxprEqn, probe: Probe, *, own: bool = False) -> Mask:
    """Whether no jump surrounds a body. `None` if the body has no singularity to repair."""
    return continuous_around(probe, eqn, own=own) if probe.hazards.is_singular(eqn) else None


def _context(eqn: JaxprEqn, probe: Probe, no_jump: Mask = None) -> Context:
    """The context of a `checkpoint`'s body, or of a `cond`'s branches."""
    atoms = eqn.invars[1:] if eqn.primitive.name == "cond" else eqn.invars
    return with_constants(body_context(probe, atoms, no_jump), eqn, probe)


@rule("remat2")
def _checkpoint(eqn: JaxprEqn, probe: Probe, masks: list[Mask]) -> Plan:
    (body,), perturbed = sub_jaxprs(eqn), probe.perturbed(eqn.invars)
    context = _context(eqn, probe, _continuous(eqn, probe))
    run = jax.checkpoint(
        lambda seeds, args: run_masked(body, args, perturbed, seeds, context),
        policy=params_of(eqn)["policy"],
        prevent_cse=prevents_cse(eqn),
    )
    found = pull(Probe(body, probe.values(eqn.invars), perturbed, context), masks)
    return Plan(found, guard=False, run=functools.partial(run, masks))


@rule("cond")
def _cond(eqn: JaxprEqn, probe: Probe, masks: list[Mask]) -> Plan:
    index, *operands = probe.values(eqn.invars)
    perturbed = probe.perturbed(eqn.invars[1:])
    context = _context(eqn, probe, _continuous(eqn, probe))
    takes_all = [True] * len(operands)

    def pull_branch(branch: ClosedJaxpr, args: Operands) -> list[Mask]:
        found = pull(Probe(branch, args, perturbed, context), masks)
        takes_all[:] = [so_far and m is ALL for so_far, m in zip(takes_all, found, strict=True)]
        return dense_all(found, eqn.invars[1:])

    def run_branch(branch: ClosedJaxpr, args: Operands) -> Operands:
        return run_masked(branch, args, perturbed, masks, context)

    found = switch(eqn, pull_branch, index, operands)
    found = [ALL if whole else mask for whole, mask in zip(takes_all, found, strict=True)]
    return Plan([None, *found], guard=False, run=lambda xs: switch(eqn, run_branch, xs[0], xs[1:]))


def _checkpoint_constants(eqn: JaxprEqn, probe: Probe) -> list[Mask]:
    known = probe.values(eqn.invars), probe.perturbed(eqn.invars), _context(eqn, probe)
    return constant_results(Probe(sub_jaxprs(eqn)[0], *known))


def _cond_constants(eqn: JaxprEqn, probe: Probe) -> list[Mask]:
    """As for a `where`, an element is constant only if the choice is too."""
    if (fixed := probe.independent(eqn.invars[0])) is None:
        raise NoRule
    index, *operands = probe.values(eqn.invars)
    known = probe.perturbed(eqn.invars[1:]), _context(eqn, probe)

    def visit(branch: ClosedJaxpr, args: Operands) -> list[Mask]:
        return dense_all(constant_results(Probe(branch, args, *known)), eqn.outvars)

    return [intersection(mask, fixed) for mask in switch(eqn, visit, index, operands)]


class _Loop:
    """A `scan`, whose operands are constants, a carry and sequences, in that order.

    Each operand is handled as a pair of its value and the mask of its constant elements.
    """

    def __init__(self, eqn: JaxprEqn, probe: Probe, no_jump: Mask = None) -> None:
        (self.body,) = sub_jaxprs(eqn)
        self.scan = functools.partial(scan_like, eqn)
        self.layout = scan_layout(eqn)
        self.consts, self.carry, _ = split_list(self.body.jaxpr.invars, *self.layout)
        carry = range(len(self.consts), sum(self.layout))
        self.perturbed = with_carry(
            self.body, carry, probe.perturbed(eqn.invars), perturbed_variables
        )
        self.context = loop_context(eqn, probe, eqn.invars, self.body, carry, no_jump)
        self.constant = list(with_constants(self.context, eqn, probe).constant)
        for i in carry:
            followed = Hazard.INFINITE in self.context.hazards[i] and self.perturbed[i]
            self.constant[i] = dense(self.constant[i], eqn.invars[i]) if followed else None

    def split(self, args: Operands) -> list[list[_Pair]]:
        return split_list(zip(args, self.constant, strict=True), *self.layout)

    def enter(self, *parts: list[_Pair]) -> Probe:
        """The body at one step."""
        pairs = [pair for part in parts for pair in part]
        context = dataclasses.replace(self.context, constant=[mask for _, mask in pairs])
        return Probe(self.body, [value for value, _ in pairs], self.perturbed, context)

    def carried(self, probe: Probe, values: Operands) -> list[_Pair]:
        """The carry after that step, given the first results."""
        results = zip(values, probe.jaxpr.outvars, self.constant[len(self.consts) :], strict=False)
        return [
            (x, None if first is None else dense(constant_mask(probe, atom), atom))
            for x, atom, first in list(results)[: len(self.carry)]
        ]

    def advance(self, probe: Probe) -> list[_Pair]:
        return self.carried(probe, probe.values(probe.jaxpr.outvars[: len(self.carry)]))

    def pull(self, parts: list[list[_Pair]], seeds: list[Mask]) -> list[list[Mask]]:
        return split_list(pull(self.enter(*parts), seeds), *self.layout)

    def constant_results(self, args: Operands) -> list[Mask]:
        consts, start, xs = self.split(args)

        def step(carry: list[_Pair], x: list[_Pair]) -> tuple[list[_Pair], list[Mask]]:
            probe = self.enter(consts, carry, x)
            return self.advance(probe), constant_results(probe)[len(carry) :]

        last, ys = self.scan(step, start, xs)
        return [*(mask for _, mask in last), *ys]

    def uniform_masks(self, seeds: list[Mask]) -> list[Mask] | None:
        """The operands' masks, if they are the same at each step and known while tracing."""
        if any(map(is_partial, seeds)):
            return None
        pairs = [
            (
                atom.aval,
                jax.eval_shape(functools.partial(dense, None, atom)) if is_partial(m) else m,
            )
            for atom, m in zip(self.body.jaxpr.invars, self.constant, strict=True)
        ]
        consts, carry, xs = jax.eval_shape(self.pull, [pairs], seeds)
        uniform = all(new is old for new, old in zip(carry, seeds, strict=False))
        return [*consts, *carry, *xs] if uniform and not any(map(is_partial, consts + xs)) else None

    def varying_masks(self, args: Operands, seeds: list[Mask]) -> tuple[list[Mask], list[Mask]]:
        """The operands' masks, and those of the carry after each step."""
        consts, start, xs = self.split(args)
        final, ys = split_list(seeds, len(start))

        def forward(carry: list[_Pair], x: list[_Pair]) -> tuple[list[_Pair], list[_Pair]]:
            return self.advance(self.enter(consts, carry, x)), carry

        def backward(masks: PyTree, inputs: PyTree) -> PyTree:
            (so_far, after), (carry, x, y) = masks, inputs
            used, before, x_masks = self.pull([consts, carry, x], [*after, *y])
            so_far = dense_all(list(map(union, so_far, used)), self.consts)
            return (so_far, dense_all(before, self.carry)), (x_masks, after)

        _, carries = self.scan(forward, start, xs)
        last = dense_all([None] * len(consts), self.consts), dense_all(final, self.carry)
        (used, first), (x_masks, after) = self.scan(
            backward, last, (carries, xs, ys), backward=True
        )
        return [*used, *first, *x_masks], after

    def run(self, seeds: list[Mask], args: Operands) -> Operands:
        consts, start, xs = self.split(args)

        def step(carry: list[_Pair], inputs: PyTree) -> tuple[list[_Pair], Operands]:
            x, seeds = inputs
            probe = self.enter(consts, carry, x)
            outputs = replay(probe, [value for value, _ in [*consts, *carry, *x]], seeds)
            return self.carried(probe, outputs), outputs[len(carry) :]

        # A guarded weight differs from step to step, and JAX would store a copy for each.
        thrifty = jax.checkpoint(
            step, prevent_cse=False, policy=jax.checkpoint_policies.dots_saveable
        )
        carry, ys = self.scan(step if self.body.effects else thrifty, start, (xs, seeds))
        return [*(value for value, _ in carry), *ys]


@rule("scan")
def _scan(eqn: JaxprEqn, probe: Probe, masks: list[Mask]) -> Plan:
    probe.require(eqn.invars)
    # A jump in one step may meet a norm in any other, so the loop's own count too.
    loop = _Loop(eqn, probe, _continuous(eqn, probe, own=True))
    found = loop.uniform_masks(masks)
    if found is None:
        found, after = loop.varying_masks(probe.values(eqn.invars), masks)
        masks = [*after, *masks[len(after) :]]
    return Plan(found, guard=False, run=functools.partial(loop.run, masks))


THROUGH_BODY.update(
    cond=_cond_constants,
    remat2=_checkpoint_constants,
    scan=lambda eqn, probe: _Loop(eqn, probe).constant_results(probe.values(eqn.invars)),
)


@rule("while")
def _while(eqn: JaxprEqn, probe: Probe, masks: list[Mask]) -> Plan:
    """Guard what each step discards. JAX differentiates this loop in forward mode alone."""
    condition, body, counts = while_layout(eqn)
    atoms = eqn.invars[counts[0] :]
    carry, no_jump = (
        range(counts[1], len(atoms)),
        None if can_jump(eqn) else _continuous(eqn, probe),
    )
    perturbed = with_carry(body, carry, probe.perturbed(atoms), perturbed_variables)
    context = loop_context(eqn, probe, atoms, body, carry, no_jump)

    def run(args: Operands) -> Operands:
        tested, consts, start = split_list(args, *counts)
        return jax.lax.while_loop(
            lambda carry: evaluate(condition, [*tested, *carry])[0],
            lambda carry: run_masked(
                body, [*consts, *carry], perturbed, [ALL] * len(carry), context
            ),
            start,
        )

    return Plan([ALL] * len(eqn.invars), run=run if probe.hazards.is_singular(eqn) else None)
