"""Giving elements that were unfrozen later their own step count.

Adam divides its moments by a correction that depends on the step count. With fresh moments and
the old count, new elements take steps up to five times too large; with the count reset, the old
ones take steps too small. So the optimiser runs once for each cohort of elements that joined
together, on that cohort's count, and XLA drops the results that nobody uses.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from treefreeze._elements.picks import (
    Pick,
    as_mask,
    both,
    either,
    fingerprint,
    negate,
    put,
    settle,
    take,
)
from treefreeze._elements.region import Region
from treefreeze._errors import listed, warn
from treefreeze._trainer.plan import Plan
from treefreeze._trainer.slots import Slot, slots_of, step_counts
from treefreeze._trees.flatten import PyTree
from treefreeze._trees.leaves import committed_sharding


class Cohort(NamedTuple):
    """Elements whose step counts are behind those in the optimiser's state.

    Attributes:
        members: By position, what belongs to it of each leaf that has some.
        lags: By how much they are behind, for the owner of each count.
    """

    members: dict[int, Pick]
    lags: dict[str, int]


class Progress(NamedTuple):
    """What an optimiser remembers. The elements that are in no cohort use the state's counts."""

    state: Any
    cohorts: tuple[Cohort, ...] = ()


def update(
    optimize: Callable[[Any], tuple[PyTree, Any]], progress: Progress, plan: Plan
) -> tuple[list[Any], Any]:
    """Each trained leaf's packed update and the next state, from `optimize(state)`."""
    updates, state = optimize(progress.state)
    updates = jax.tree.leaves(updates)
    if not progress.cohorts:
        return updates, state
    slots = slots_of(progress.state, plan)
    leaves, treedef = jax.tree.flatten(state)
    picks = dict(zip(plan.trained, plan.picks, strict=True))
    for members, lags in progress.cohorts:

        def merge(position: Any, own: Any, other: Any, members: Any = members) -> Any:
            if position not in members:
                return other
            if members[position] is True:
                return own
            region = members[position]
            inside = take(picks[position], jnp.broadcast_to(as_mask(region), region.shape))
            return jnp.where(inside, own, other)

        own_updates, own_state = optimize(_set_back(progress.state, slots, lags))
        updates = list(map(merge, plan.trained, jax.tree.leaves(own_updates), updates))
        positions = (slot.position if slot.elementwise else None for slot in slots)
        leaves = list(map(merge, positions, jax.tree.leaves(own_state), leaves))
    return updates, treedef.unflatten(leaves)


def carry_over(before: Progress, old: Plan, new: Plan, fresh: Any, model: PyTree) -> Progress:
    """Move an optimiser's progress to a new selection.

    Args:
        before: The progress under `old`.
        old: The plan so far.
        new: The plan from now on.
        fresh: What the optimiser's `init` gives under `new`.
        model: The model, whose layout the moments follow.
    """
    old_slots, slots = slots_of(before.state, old), slots_of(fresh, new)
    restarting = {
        s.owner for s in old_slots + slots if s.position is not None and not s.elementwise
    }
    if restarting:
        kinds = sorted({owner.rpartition(".")[2] or "state" for owner in restarting})
        warn(
            f"The optimiser's {listed(kinds)} is not shaped like the parameters, so it restarts "
            "with the new selection. SGD, the Adam family and Lion carry theirs over."
        )
    arrays = jax.tree.leaves(model)
    known = dict(zip(old_slots, jax.tree.leaves(before.state), strict=True))

    def carried(slot: Slot, initial: Any) -> Any:
        if slot.owner in restarting or slot not in known:
            return initial
        if slot.position is None:
            return known[slot] if jnp.shape(known[slot]) == jnp.shape(initial) else initial
        was, now = (plan.selection._picks[slot.position] for plan in (old, new))
        return _repack(known[slot], was, initial, now, arrays[slot.position])

    leaves, treedef = jax.tree.flatten(fresh)
    leaves = list(map(carried, slots, leaves))
    counts = {owner: int(leaves[i]) for owner, i in step_counts(slots).items()}
    oldest, *later = _regroup(before.cohorts, old, new, counts)
    cohorts = [Cohort(c.members, {k: c.lags[k] - oldest.lags[k] for k in counts}) for c in later]
    return Progress(_set_back(treedef.unflatten(leaves), slots, oldest.lags), tuple(cohorts))


def _repack(values: Any, was: Pick, initial: Any, now: Pick, leaf: Any) -> Any:
    """`initial`, packed by `now`, with `values`, packed by `was`, wherever the two overlap."""
    if fingerprint(was) == fingerprint(now):
        return values
    full = initial.astype(values.dtype)
    full = now.spread(full, like=leaf) if isinstance(now, Region) else full
    return jax.device_put(take(now, put(was, full, values)), committed_sharding(initial))


def _regroup(
    cohorts: Sequence[Cohort], old: Plan, new: Plan, counts: dict[str, int]
) -> list[Cohort]:
    """All of the new selection in cohorts, oldest first. Those with equal lags are one."""
    groups: dict[tuple[int, ...], dict[int, Any]] = {}
    left: dict[int, Any] = dict(zip(new.trained, new.picks, strict=True))

    def enrol(members: dict[int, Any], lags: dict[str, int]) -> None:
        # A count that has restarted is 0, and nobody can be behind that.
        key = tuple(min(lags.get(owner, 0), count) for owner, count in counts.items())
        for position in members.keys() & left.keys():
            if (joining := settle(both(members[position], left[position]))) is not False:
                group = groups.setdefault(key, {})
                group[position] = settle(either(group.get(position, False), joining))
                left[position] = settle(both(left[position], negate(joining)))

    for cohort in cohorts:
        enrol(*cohort)
    enrol(dict(zip(old.trained, old.picks, strict=True)), {})
    enrol(dict(left), counts)
    return [Cohort(groups[key], dict(zip(counts, key, strict=True))) for key in sorted(groups)]


def _set_back(state: Any, slots: list[Slot], lags: dict[str, int]) -> Any:
    leaves, treedef = jax.tree.flatten(state)
    for owner, i in step_counts(slots).items():
        leaves[i] = leaves[i] - lags[owner] if lags.get(owner) else leaves[i]
    return treedef.unflatten(leaves)
