"""Carrying an optimiser's state over to another selection, or to another optimiser."""

import collections
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from treefreeze._errors import listed, warn
from treefreeze._optim.cohorts import Cohort, rebase, regroup
from treefreeze._optim.compat import CLOCKS, COPIES, SELF_SCHEDULED
from treefreeze._optim.slots import Content, Slot, step_counts
from treefreeze._regions.picks import Pick, fingerprint, repack
from treefreeze._tree.leaves import on_host


class Memory(NamedTuple):
    """An optimiser's state, a slot for each of its leaves, and who is behind its counts."""

    state: Any
    slots: list[Slot]
    cohorts: tuple[Cohort, ...] = ()


def to_selection(
    old: Memory, new: Memory, staying: Mapping[int, Pick], trained: Mapping[int, Pick], fresh: bool
) -> Memory:
    """`new`, a state from `init`, with what `old` knows of the elements that are `staying`."""
    restarting = _warn_of_restarts([*old.slots, *new.slots])
    restarting |= {slot.owner for slot in new.slots if slot.is_of_line_search}
    known = dict(
        zip((s.key for s in old.slots), enumerate(jax.tree.leaves(old.state)), strict=True)
    )

    def carried(slot: Slot, initial: Any) -> Any:
        if slot.owner in restarting or slot.content is Content.DERIVED or slot.key not in known:
            return initial
        i, value = known[slot.key]
        if slot.parameter is None:
            return value if jnp.shape(value) == jnp.shape(initial) else initial
        if slot.parameter.leaf.position not in staying:
            return initial
        return repack(slot.parameter.full_shape, old.slots[i].picks, value, slot.picks, initial)

    leaves, treedef = jax.tree.flatten(new.state)
    leaves = list(map(carried, new.slots, leaves))
    counts = {owner: int(on_host(leaves[i])) for owner, i in step_counts(new.slots).items()}
    if fresh and any(
        fingerprint(staying.get(p, False)) != fingerprint(x) for p, x in trained.items()
    ):
        _warn_of_shared_scalars([s for s in new.slots if s.owner not in restarting])
    cohorts = regroup(old.cohorts, staying, trained, counts, fresh)
    state, cohorts = rebase(cohorts, treedef.unflatten(leaves), new.slots)
    return Memory(state, new.slots, tuple(cohorts))


def _warn_of_restarts(slots: list[Slot]) -> set[str]:
    odd = [slot for slot in slots if slot.content in (Content.SUMMARY, Content.UNKNOWN)]
    if odd:
        warn(
            f"The optimiser's {listed(sorted({slot.owner_type for slot in odd}))} is not shaped "
            "like the parameters, so it restarts with the new selection. SGD, the Adam family and "
            "Lion carry theirs over."
        )
    return {slot.owner for slot in odd}


def _warn_of_shared_scalars(slots: list[Slot]) -> None:
    counts = set(step_counts(slots).values())
    with_moments = {slot.owner for slot in slots if slot.content is Content.MOMENT}
    shared = {
        f"{slot.owner_type}.{slot.field}"
        for i, slot in enumerate(slots)
        if slot.content is Content.SCALAR
        and slot.owner in with_moments
        and slot.owner_type not in CLOCKS
        and (i not in counts or slot.owner_type in SELF_SCHEDULED)
    }
    if shared:
        warn(
            f"The optimiser keeps {listed(sorted(shared))} for the whole run, so newly trainable "
            "elements do not start quite as under a fresh optimiser, and a schedule that it reads "
            "itself starts again for them. To start all afresh, call "
            "trainer.replace(opt_state=optimizer.init(trainer.params))."
        )


def to_optimizer(old: Memory, new: Memory) -> Memory:
    """`new`, another optimiser's initial state, with each part of `old` that is like its own."""
    spare = collections.defaultdict(list)
    for owner, indices in _by_owner(old.slots).items():
        spare[_signature(old, indices)].append((owner, indices))
    values, (leaves, treedef) = jax.tree.leaves(old.state), jax.tree.flatten(new.state)
    renamed = {}
    for owner, indices in _by_owner(new.slots).items():
        if matches := spare[_signature(new, indices)]:
            former, sources = matches.pop(0)
            renamed[former] = owner
            for i, source in zip(indices, sources, strict=True):
                same = jnp.result_type(values[source]) == jnp.result_type(leaves[i])
                leaves[i] = values[source] if same else values[source].astype(leaves[i].dtype)
    lost = {s.owner_type for s in old.slots if s.owner not in renamed and _is_per_element(s)}
    if lost:
        warn(
            f"The new optimiser has no {listed(sorted(lost))} like the old one's, so those moments "
            "are lost, and its own start afresh."
        )
    cohorts = [
        Cohort(members, {renamed[owner]: lag for owner, lag in lags.items() if owner in renamed})
        for members, lags in old.cohorts
    ]
    return with_cohorts(Memory(treedef.unflatten(leaves), new.slots), cohorts)


def copies_of_parameters(memory: Memory) -> list[str]:
    """The names of the fields that go stale when the parameters are replaced."""
    slots = (slot for slot in memory.slots if slot.parameter and slot.field in COPIES)
    return sorted({f"{slot.owner_type}.{slot.field}" for slot in slots})


def with_cohorts(memory: Memory, cohorts: Sequence[Cohort]) -> Memory:
    """The same state, with those `cohorts` that can still be behind its counts."""
    leaves = jax.tree.leaves(memory.state)
    counts = {owner: int(on_host(leaves[i])) for owner, i in step_counts(memory.slots).items()}
    cohorts = [
        Cohort(members, {owner: min(lags.get(owner, 0), n) for owner, n in counts.items()})
        for members, lags in cohorts
    ]
    return memory._replace(cohorts=tuple(c for c in cohorts if any(c.lags.values())))


def _is_per_element(slot: Slot) -> bool:
    return slot.content in (Content.MOMENT, Content.SUMMARY, Content.UNKNOWN)


def _by_owner(slots: list[Slot]) -> dict[str, list[int]]:
    owned = collections.defaultdict(list)
    for i, slot in enumerate(slots):
        if slot.content not in (Content.SETTING, Content.DERIVED):
            owned[slot.owner].append(i)
    return owned


def _signature(memory: Memory, indices: list[int]) -> tuple[Any, ...]:
    leaves, slots = jax.tree.leaves(memory.state), memory.slots
    return slots[indices[0]].owner_type, *(
        (
            slots[i].key[1:],
            np.shape(leaves[i]),
            tuple(fingerprint(pick) for pick in slots[i].picks if pick is not True),
        )
        for i in indices
    )
