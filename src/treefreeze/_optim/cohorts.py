"""Giving the elements that were unfrozen later a step count of their own.

Adam divides its moments by a correction that depends on the step count. With fresh moments and
the old count, newly unfrozen elements take steps up to five times too large; with the count reset,
the old ones take steps too small. So what depends on the count is computed once for each *cohort*
of elements that were unfrozen together.
"""

import collections
import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from treefreeze._errors import quoted
from treefreeze._jaxpr.replay import Replay
from treefreeze._optim.slots import Slot, SlotKind, step_counts
from treefreeze._regions.arrays import sharded_like
from treefreeze._regions.grid import Grid
from treefreeze._regions.picks import (
    Pick,
    Picks,
    as_mask,
    difference,
    intersection,
    intersection_by_leaf,
    take,
    union,
)
from treefreeze._split.layout import Layout, Parameter
from treefreeze._tree.containers import register_with_flax
from treefreeze._tree.leaves import broadcasts, on_host
from treefreeze._types import ListFunction, Operand, Operands, PyTree


class Cohort(NamedTuple):
    """Elements that have taken fewer steps than the optimiser's counters say.

    Attributes:
        members: By position, what belongs to it of each leaf that has some.
        lags: By how many steps, for the state that owns each counter.
    """

    members: Picks
    lags: dict[str, int]


def update_by_cohort(
    optimize: ListFunction,
    state: Operands,
    cohorts: Sequence[Cohort],
    slots: list[Slot],
    parameters: list[Parameter],
) -> Operands:
    """`optimize(state)`, the updates and then the next state, under each cohort's own counts."""
    if not cohorts:
        return optimize(state)
    counts = step_counts(slots)
    results_of = collections.defaultdict(list)
    for i, parameter in enumerate(parameters):
        results_of[parameter.leaf.position].append((i, parameter, (parameter.pick,)))
    for i, slot in enumerate(slots, len(parameters)):
        if slot.kind is SlotKind.MOMENT and slot.parameter:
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


def _among(members: Any, parameter: Parameter, picks: Sequence[Pick]) -> Operand:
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
    cohorts: Sequence[Cohort], staying: Picks, trained: Picks, counts: dict[str, int], fresh: bool
) -> list[Cohort]:
    """Sort the `trained` elements into cohorts, oldest first, and merge those with equal lags.

    Elements that are not `staying` are new. If `fresh` they start from a count of 0, and otherwise
    from the optimiser's.
    """
    groups: dict[tuple[int, ...], Picks] = {}
    left = dict(trained)

    def enrol(members: Picks, lags: dict[str, int]) -> None:
        # A count that has restarted is 0, and no lag can exceed that.
        key = tuple(min(lags.get(owner, 0), count) for owner, count in counts.items())
        for position in sorted(members.keys() & left.keys()):
            if (joining := intersection(members[position], left[position])) is not False:
                group = groups.setdefault(key, {})
                group[position] = union(group.get(position, False), joining)
                left[position] = difference(left[position], joining)

    for members, lags in cohorts:
        enrol(intersection_by_leaf(members, staying), lags)
    if fresh:
        enrol(staying, {})
    enrol(dict(left), counts if fresh else {})
    return [Cohort(groups[key], dict(zip(counts, key, strict=True))) for key in sorted(groups)]


def rebase(
    cohorts: Sequence[Cohort], state: PyTree, slots: list[Slot]
) -> tuple[PyTree, list[Cohort]]:
    """Give the state the counts of the oldest cohort, so that this one needs no extra pass."""
    oldest, *later = cohorts
    leaves, treedef = jax.tree.flatten(state)
    for owner, i in step_counts(slots).items():
        if oldest.lags[owner]:
            leaves[i] = leaves[i] - oldest.lags[owner]
    later = [Cohort(m, {k: lag - oldest.lags[k] for k, lag in lags.items()}) for m, lags in later]
    return treedef.unflatten(leaves), later


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class StateWithCohorts:
    """An optimiser's state, with its cohorts as more leaves, so that any checkpointer saves them.

    It is indexed, and has attributes, as the state does.

    Attributes:
        optax_state: The state.
        cohorts: For each trained leaf, an array that broadcasts to it: the number of each
            element's cohort, from 1, or 0 for none.
        lags: By the owner of each counter, each cohort's lag.
    """

    optax_state: Any
    cohorts: Any
    lags: Any

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):  # `_fields` would pass this off as a named tuple.
            raise AttributeError(name)
        return getattr(self.optax_state, name)

    def __getitem__(self, key: Any) -> Any:
        return self.optax_state[key]

    def __iter__(self) -> Iterator[Any]:
        return iter(self.optax_state)

    def __len__(self) -> int:
        return len(self.optax_state)

    def _replace(self, **fields: Any) -> Self:
        return dataclasses.replace(self, optax_state=self.optax_state._replace(**fields))


def with_cohorts(state: PyTree, cohorts: Sequence[Cohort], parameters: list[Parameter]) -> PyTree:
    """An optimiser's state as the user gets it: Optax's own, unless there are cohorts."""
    if not cohorts:
        return state
    register_with_flax(StateWithCohorts)
    dtype = np.min_scalar_type(len(cohorts))
    numbers = {parameter.leaf.position: np.zeros((), dtype) for parameter in parameters}
    for number, (members, _) in enumerate(cohorts, 1):
        for position, pick in members.items():
            with jax.ensure_compile_time_eval():  # The caller may be inside `jit`.
                mask = pick is True or np.asarray(as_mask(pick))
            numbers[position] = np.where(mask, dtype.type(number), numbers[position])
    lags = {
        owner: np.array([cohort.lags[owner] for cohort in cohorts], np.int32)
        for owner in cohorts[0].lags
    }
    return StateWithCohorts(state, list(numbers.values()), lags)


def without_cohorts(
    state: PyTree, layout: Layout, default: Sequence[Cohort]
) -> tuple[PyTree, Sequence[Cohort]]:
    """The inverse of `with_cohorts`. Optax's own state has the `default` ones."""
    if type(state) is dict and state.keys() == {"optax_state", "cohorts", "lags"}:
        state = StateWithCohorts(**state)  # as Orbax restores it without a target
    if not isinstance(state, StateWithCohorts):
        return state, default
    leaves = {parameter.leaf.position: parameter.leaf for parameter in layout.parameters}
    lags = {owner: on_host(lag).tolist() for owner, lag in state.lags.items()}
    cohorts = [
        Cohort({}, dict(zip(lags, x, strict=True))) for x in zip(*lags.values(), strict=True)
    ]
    if len(state.cohorts) != len(leaves):
        raise ValueError(
            f"`opt_state` is for {len(state.cohorts)} trained leaves, and this trainer has "
            f"{len(leaves)}. Give it the selection of the run that the state comes from."
        )
    for (position, leaf), numbers in zip(leaves.items(), map(on_host, state.cohorts), strict=True):
        shape = layout.outline.shapes[position]
        if not broadcasts(numbers.shape, shape) or numbers.max(initial=0) > len(cohorts):
            raise ValueError(
                f"In `opt_state`, the cohorts of {quoted(layout.names[position])} do not fit. "
                "Start from `trainer.opt_state`, and leave its integers as they are."
            )
        for number in np.unique(numbers[numbers > 0]):
            members = Grid.from_mask(shape, np.asarray(numbers == number)).to_region()
            if (members := intersection(members, leaf.free)) is not False:
                cohorts[int(number) - 1].members[position] = members
    return state.optax_state, [cohort for cohort in cohorts if cohort.members]
