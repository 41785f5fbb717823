"""Giving the elements that were unfrozen later a step count of their own.

Adam divides its moments by a correction that depends on the step count. With fresh moments and
the old count, newly unfrozen elements take steps up to five times too large; with the count reset,
the old ones take steps too small. So what depends on the count is computed once for each *cohort*
of elements that were unfrozen together.
"""

import collections
import dataclasses
import json
import zlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import UInt8

from treefreeze._errors import quoted
from treefreeze._jaxpr.replay import Replay
from treefreeze._optim.slots import Slot, SlotKind, step_counts
from treefreeze._regions.arrays import sharded_like
from treefreeze._regions.picks import (
    Pick,
    Picks,
    as_mask,
    difference,
    from_flat_indices,
    intersection,
    intersection_by_leaf,
    take,
    union,
)
from treefreeze._regions.region import Block
from treefreeze._split.layout import Layout, Parameter
from treefreeze._tree.containers import register_with_flax
from treefreeze._tree.leaves import on_host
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
    if (form := parameter.leaf.form).keeps_base:
        # Whole layers join a cohort, so the first element of each speaks for its arrays.
        first = (0,) * (len(members.shape) - form.stacked)
        inside = inside[(..., *first, *[None] * (len(parameter.full_shape) - form.stacked))]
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
    """An optimiser's state, with its cohorts as one more leaf, so that any checkpointer saves them.

    It is indexed, and has attributes, as the state does.

    Attributes:
        cohorts: What `encode_cohorts` gives. It comes first, so that a reader that goes by the
            order of leaves cannot pass over it.
        optax_state: The state.
    """

    cohorts: Any
    optax_state: Any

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

    def _replace(self, **fields: Any) -> Any:
        return dataclasses.replace(self, optax_state=self.optax_state._replace(**fields))


def encode_cohorts(cohorts: Sequence[Cohort]) -> UInt8[np.ndarray, " n"] | None:
    """Cohorts as compressed JSON, whose checksum shows if it was mapped over with the moments."""

    def plain(pick: Any) -> Any:
        lists = pick is True or jax.tree.map(lambda line: line.tolist(), pick)
        return lists is True or vars(lists)

    record = [([(p, plain(x)) for p, x in members.items()], lags) for members, lags in cohorts]
    return np.frombuffer(zlib.compress(json.dumps(record).encode()), np.uint8) if record else None


def with_cohorts(state: PyTree, encoded: UInt8[np.ndarray, " n"] | None) -> PyTree:
    """An optimiser's state as the user gets it: Optax's own, unless there are cohorts."""
    if encoded is None:
        return state
    register_with_flax(StateWithCohorts)
    return StateWithCohorts(encoded, state)


def without_cohorts(
    state: PyTree, layout: Layout, own: Sequence[Cohort]
) -> tuple[PyTree, Sequence[Cohort]]:
    """The inverse of `with_cohorts`. A state that brings no cohorts gets the trainer's `own`."""
    if type(state) is dict and state.keys() == {"cohorts", "optax_state"}:
        state = StateWithCohorts(**state)  # as Orbax restores it without a target
    if not isinstance(state, StateWithCohorts):
        return state, own
    try:
        record = json.loads(zlib.decompress(on_host(state.cohorts).tobytes()))
    except zlib.error:
        if own:
            return state.optax_state, own
        raise ValueError(
            "`opt_state.cohorts`, the record of which elements were unfrozen late, has been "
            "changed. Leave that leaf as it is; or to do without it, pass `opt_state.optax_state`."
        ) from None

    def pick(position: int, fields: Any) -> Pick:
        if fields is True:
            return True
        if (shape := tuple(fields["shape"])) != layout.outline.shapes[position]:
            raise ValueError(
                f"`opt_state` is for a model in which {quoted(layout.names[position])} has shape "
                f"{shape}. Give it to a trainer of that model."
            )
        if "axes" in fields:
            return Block.of(shape, fields["axes"])
        return from_flat_indices(np.array(fields["flat"]), shape)

    free = {parameter.leaf.position: parameter.leaf.free for parameter in layout.parameters}
    cohorts = [
        Cohort(intersection_by_leaf({p: pick(p, x) for p, x in members if p in free}, free), lags)
        for members, lags in record
    ]
    return state.optax_state, [cohort for cohort in cohorts if cohort.members]
