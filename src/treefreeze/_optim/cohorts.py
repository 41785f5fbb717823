"""Giving elements that were unfrozen later their own step count.

Adam divides its moments by a correction that depends on the step count. With fresh moments and
the old count, new elements take steps up to five times too large; with the count reset, the old
ones take steps too small. So what depends on the count is computed once for each cohort of
elements that joined together.
"""

import collections
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from treefreeze._jaxpr.replay import Replay
from treefreeze._optim.slots import Content, Slot, step_counts
from treefreeze._regions.arrays import sharded_like
from treefreeze._regions.picks import Pick, as_mask, difference, intersection, take, union
from treefreeze._split.layout import Parameter


class Cohort(NamedTuple):
    """Elements whose step counts are behind those in the optimiser's state.

    Attributes:
        members: By position, what belongs to it of each leaf that has some.
        lags: By how much they are behind, for the owner of each count.
    """

    members: dict[int, Pick]
    lags: dict[str, int]


def update(
    optimize: Callable[[list[Any]], list[Any]],
    state: list[Any],
    cohorts: Sequence[Cohort],
    slots: list[Slot],
    parameters: list[Parameter],
) -> list[Any]:
    """`optimize(state)`, which gives the updates and then the next state, for all cohorts."""
    if not cohorts:
        return optimize(state)
    counts = step_counts(slots)
    results_of = collections.defaultdict(list)
    for i, parameter in enumerate(parameters):
        results_of[parameter.leaf.position].append((i, parameter, (parameter.pick,)))
    for i, slot in enumerate(slots, len(parameters)):
        if slot.content is Content.MOMENT and slot.parameter:
            results_of[slot.parameter.leaf.position].append((i, slot.parameter, slot.picks))
    changes = [
        (
            {i: state[i] - lags[owner] for owner, i in counts.items() if lags.get(owner)},
            [i for position in members for i, _, _ in results_of[position]],
        )
        for members, lags in cohorts
    ]
    results, variants = Replay(optimize, state).variants(state, changes)
    for (members, _), own in zip(cohorts, variants, strict=True):
        for position, pick in members.items():
            for i, parameter, picks in results_of[position]:
                if pick is True:
                    results[i] = own[i]
                else:
                    among = sharded_like(results[i], _among(pick, parameter, picks))
                    results[i] = jnp.where(among, own[i], results[i])
    return results


def _among(members: Any, parameter: Parameter, picks: Sequence[Pick]) -> Any:
    """Which elements of a packed array are `members`."""
    inside = as_mask(members)
    if factoring := parameter.leaf.factoring:
        # Whole matrices join a cohort, so the first element of each speaks for its factors.
        first = (0,) * (len(members.shape) - factoring.stacked)
        inside = inside[(..., *first, None, None)]
    inside = jnp.broadcast_to(inside, parameter.full_shape)
    for pick in picks:
        inside = take(pick, inside)
    return inside


def regroup(
    cohorts: Sequence[Cohort],
    staying: Mapping[int, Pick],
    trained: Mapping[int, Pick],
    counts: dict[str, int],
    fresh: bool,
) -> list[Cohort]:
    """All that is now `trained` in cohorts, oldest first. Those with equal lags are one.

    What is not `staying` is new. It starts from a count of 0 if `fresh`, and else is not behind.
    """
    groups: dict[tuple[int, ...], dict[int, Pick]] = {}
    left = dict(trained)

    def enrol(members: Mapping[int, Pick], lags: dict[str, int]) -> None:
        # A count that has restarted is 0, and nobody can be behind that.
        key = tuple(min(lags.get(owner, 0), count) for owner, count in counts.items())
        for position in sorted(members.keys() & left.keys()):
            if (joining := intersection(members[position], left[position])) is not False:
                group = groups.setdefault(key, {})
                group[position] = union(group.get(position, False), joining)
                left[position] = difference(left[position], joining)

    for members, lags in cohorts:
        enrol({p: intersection(pick, staying.get(p, False)) for p, pick in members.items()}, lags)
    if fresh:
        enrol(staying, {})
    enrol(dict(left), counts if fresh else {})
    return [Cohort(groups[key], dict(zip(counts, key, strict=True))) for key in sorted(groups)]


def rebase(cohorts: Sequence[Cohort], state: Any, slots: list[Slot]) -> tuple[Any, list[Cohort]]:
    """Give the state the counts of the oldest cohort, which then needs no work of its own."""
    oldest, *later = cohorts
    leaves, treedef = jax.tree.flatten(state)
    for owner, i in step_counts(slots).items():
        if oldest.lags[owner]:
            leaves[i] = leaves[i] - oldest.lags[owner]
    later = [Cohort(m, {k: lag - oldest.lags[k] for k, lag in lags.items()}) for m, lags in later]
    return treedef.unflatten(leaves), later
