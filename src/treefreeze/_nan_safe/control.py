"""Rules for `scan`, `while_loop`, `cond` and `checkpoint`.

Each replaces its body by `run_masked`, which works out the body's own masks as it runs. So only the
masks at the body's edge are stored between the passes.
"""

import functools

import jax
from jax.extend.core import JaxprEqn

from treefreeze._compat import ClosedJaxpr, params_of, prevents_cse, scan_layout, while_layout
from treefreeze._jaxpr.dataflow import perturbed_variables, with_carry
from treefreeze._jaxpr.walk import evaluate, scan_like, split_list, sub_jaxprs, switch
from treefreeze._nan_safe.engine import Plan, pull, rule, run_masked
from treefreeze._nan_safe.masks import ALL, Mask, dense_all, is_partial, union
from treefreeze._nan_safe.norms import can_jump, continuous
from treefreeze._nan_safe.probe import Probe, body_context, loop_context
from treefreeze._types import Operands, PyTree


def _continuous(eqn: JaxprEqn, probe: Probe) -> Mask:
    """Whether no jump surrounds a body. `None` if the body has no singularity to repair."""
    return continuous(probe, around=eqn) if probe.hazards.is_singular(eqn) else None


@rule("remat2")
def _checkpoint(eqn: JaxprEqn, probe: Probe, masks: list[Mask]) -> Plan:
    (body,), perturbed = sub_jaxprs(eqn), probe.perturbed(eqn.invars)
    context = body_context(probe, eqn.invars, _continuous(eqn, probe))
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
    context = body_context(probe, eqn.invars[1:], _continuous(eqn, probe))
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


class _Loop:
    """A `scan`, whose operands are constants, a carry and sequences, in that order."""

    def __init__(self, eqn: JaxprEqn, probe: Probe) -> None:
        (self.body,) = sub_jaxprs(eqn)
        self.scan = functools.partial(scan_like, eqn)
        self.layout = scan_layout(eqn)
        self.consts, self.carry, _ = split_list(self.body.jaxpr.invars, *self.layout)
        carry = range(len(self.consts), sum(self.layout))
        self.perturbed = with_carry(
            self.body, carry, probe.perturbed(eqn.invars), perturbed_variables
        )
        # A jump in one step may meet a norm in any other, so the loop's own count too.
        no_jump = continuous(probe) if probe.hazards.is_singular(eqn) else None
        self.context = loop_context(eqn, probe, eqn.invars, self.body, carry, no_jump)

    def pull(self, args: Operands, seeds: list[Mask]) -> list[list[Mask]]:
        return split_list(
            pull(Probe(self.body, args, self.perturbed, self.context), seeds), *self.layout
        )

    def uniform_masks(self, seeds: list[Mask]) -> list[Mask] | None:
        """The operands' masks, if they are the same at each step and known while tracing."""
        if any(map(is_partial, seeds)):
            return None
        consts, carry, xs = jax.eval_shape(self.pull, self.body.in_avals, seeds)
        uniform = all(new is old for new, old in zip(carry, seeds, strict=False))
        return [*consts, *carry, *xs] if uniform and not any(map(is_partial, consts + xs)) else None

    def varying_masks(self, args: Operands, seeds: list[Mask]) -> tuple[list[Mask], list[Mask]]:
        """The operands' masks, and those of the carry after each step."""
        consts, start, xs = split_list(args, *self.layout)
        final, ys = split_list(seeds, len(start))

        def forward(carry: Operands, x: Operands) -> tuple[Operands, Operands]:
            probe = Probe(self.body, [*consts, *carry, *x], self.perturbed)
            return probe.values(probe.jaxpr.outvars[: len(carry)]), carry

        def backward(masks: PyTree, inputs: PyTree) -> PyTree:
            (so_far, after), (carry, x, y) = masks, inputs
            used, before, x_masks = self.pull([*consts, *carry, *x], [*after, *y])
            so_far = dense_all(list(map(union, so_far, used)), self.consts)
            return (so_far, dense_all(before, self.carry)), (x_masks, after)

        _, carries = self.scan(forward, start, xs)
        last = dense_all([None] * len(consts), self.consts), dense_all(final, self.carry)
        (used, first), (x_masks, after) = self.scan(
            backward, last, (carries, xs, ys), backward=True
        )
        return [*used, *first, *x_masks], after

    def run(self, seeds: list[Mask], args: Operands) -> Operands:
        consts, start, xs = split_list(args, *self.layout)

        def step(carry: Operands, inputs: tuple[Operands, list[Mask]]) -> tuple[Operands, Operands]:
            x, seeds = inputs
            outputs = run_masked(
                self.body, [*consts, *carry, *x], self.perturbed, seeds, self.context
            )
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
    found = loop.uniform_masks(masks)
    if found is None:
        found, after = loop.varying_masks(probe.values(eqn.invars), masks)
        masks = [*after, *masks[len(after) :]]
    return Plan(found, guard=False, run=functools.partial(loop.run, masks))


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
