"""Carrying an optimiser's state over to another selection, or to another optimiser."""

import collections
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from treefreeze._errors import listed, warn
from treefreeze._optim import compat
from treefreeze._optim.cohorts import Cohort, rebase, regroup
from treefreeze._optim.slots import Slot, SlotKind, step_counts
from treefreeze._regions.picks import (
    Picks,
    fingerprint,
    repack,
)
from treefreeze._tree.leaves import on_host
from treefreeze._types import Operand


class AnnotatedOptState(NamedTuple):
    """An optimiser's state, with a slot that describes each of its leaves, and its cohorts."""

    state: Any
    slots: list[Slot]
    cohorts: tuple[Cohort, ...] = ()


def to_selection(
    old: AnnotatedOptState, new: AnnotatedOptState, staying: Picks, trained: Picks, fresh: bool
) -> AnnotatedOptState:
    """Copy the moments of the `staying` elements from `old` into `new`, a state from `init`."""
    restarting = _warn_of_restarts([*old.slots, *new.slots])
    restarting |= {slot.owner for slot in new.slots if compat.is_line_search(slot.owner_type)}
    known = dict(
        zip((s.key for s in old.slots), enumerate(jax.tree.leaves(old.state)), strict=True)
    )

    def carried(slot: Slot, initial: Operand) -> Operand:
        if slot.owner in restarting or slot.kind is SlotKind.DERIVED or slot.key not in known:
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
    return AnnotatedOptState(state, new.slots, tuple(cohorts))


def _warn_of_restarts(slots: list[Slot]) -> set[str]:
    odd = [slot for slot in slots if slot.kind in (SlotKind.SUMMARY, SlotKind.UNKNOWN)]
    if odd:
        warn(
            f"The optimiser's {listed(sorted({slot.owner_type for slot in odd}))} is not shaped "
            "like the parameters, so it restarts with the new selection. SGD, the Adam family and "
            "Lion carry theirs over."
        )
    return {slot.owner for slot in odd}


def _warn_of_shared_scalars(slots: list[Slot]) -> None:
    counts = set(step_counts(slots).values())
    with_moments = {slot.owner for slot in slots if slot.kind is SlotKind.MOMENT}
    shared = {
        f"{slot.owner_type}.{slot.field}"
        for i, slot in enumerate(slots)
        if slot.kind is SlotKind.SCALAR
        and slot.owner in with_moments
        and slot.owner_type not in compat.CLOCKS
        and (i not in counts or slot.owner_type in compat.SELF_SCHEDULED)
    }
    if shared:
        warn(
            f"The optimiser keeps {listed(sorted(shared))} for the whole run, so newly trainable "
            "elements do not start quite as under a fresh optimiser, and a schedule that it reads "
            "itself starts again for them. To start all afresh, call "
            "trainer.replace(opt_state=optimizer.init(trainer.params))."
        )


def to_optimizer(old: AnnotatedOptState, new: AnnotatedOptState) -> AnnotatedOptState:
    """Copy into `new`, another optimiser's initial state, each state of `old` that matches one."""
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
    return with_capped_lags(AnnotatedOptState(treedef.unflatten(leaves), new.slots), cohorts)


def copies_of_parameters(annotated: AnnotatedOptState) -> dict[str, bool]:
    """The fields that hold parameters, each with whether the next update would go back to them."""
    pairs = list(zip(annotated.slots, jax.tree.leaves(annotated.state), strict=True))
    at_start = {s.owner for s, x in pairs if s.field == compat.PLACE_IN_CYCLE and on_host(x) == 0}
    copies: dict[str, bool] = collections.defaultdict(bool)
    for slot in annotated.slots:
        if slot.parameter and slot.field in compat.COPIES:
            copies[f"{slot.owner_type}.{slot.field}"] |= slot.owner not in at_start
    return copies


def with_capped_lags(annotated: AnnotatedOptState, cohorts: Sequence[Cohort]) -> AnnotatedOptState:
    """The same state with these `cohorts`, their lags capped at its counts."""
    leaves = jax.tree.leaves(annotated.state)
    counts = {owner: int(on_host(leaves[i])) for owner, i in step_counts(annotated.slots).items()}
    cohorts = [
        Cohort(members, {owner: min(lags.get(owner, 0), n) for owner, n in counts.items()})
        for members, lags in cohorts
    ]
    return annotated._replace(cohorts=tuple(c for c in cohorts if any(c.lags.values())))


def _is_per_element(slot: Slot) -> bool:
    return slot.kind in (SlotKind.MOMENT, SlotKind.SUMMARY, SlotKind.UNKNOWN)


def _by_owner(slots: list[Slot]) -> dict[str, list[int]]:
    owned = collections.defaultdict(list)
    for i, slot in enumerate(slots):
        if slot.kind not in (SlotKind.SETTING, SlotKind.DERIVED):
            owned[slot.owner].append(i)
    return owned


def _signature(annotated: AnnotatedOptState, indices: list[int]) -> Hashable:
    leaves, slots = jax.tree.leaves(annotated.state), annotated.slots
    return slots[indices[0]].owner_type, *(
        (
            slots[i].key[1:],
            np.shape(leaves[i]),
            tuple(fingerprint(pick) for pick in slots[i].picks if pick is not True),
        )
        for i in indices
    )
