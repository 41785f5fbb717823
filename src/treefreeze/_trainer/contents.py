"""All that a trainer holds at one step, as plain values; and the ways to change it."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from treefreeze._elements.picks import (
    Pick,
)
from treefreeze._errors import listed, quoted, warn
from treefreeze._optimizers import calling, carry
from treefreeze._optimizers.carry import Memory
from treefreeze._optimizers.cohorts import Cohort
from treefreeze._optimizers.slots import slots_of
from treefreeze._optimizers.view import initialising
from treefreeze._split.layout import Layout
from treefreeze._split.values import limits_of, within_limits
from treefreeze._trainer.placement import placed_like, snapshot
from treefreeze._trees import containers
from treefreeze._trees.flatten import PyTree
from treefreeze._trees.leaves import (
    as_strong_array,
    describe,
    is_numeric,
    shape_of,
)
from treefreeze._trees.outline import Outline
from treefreeze._trees.roles import Role, roles


@dataclasses.dataclass(frozen=True)
class Contents:
    """A run at one step.

    Attributes:
        optimizer: The optimiser.
        layout: The split.
        arrays: The leaves of `params`.
        state: What the loss updates by itself.
        opt_state: The optimiser's state.
        cohorts: The elements that are behind its step counts.
        altered: By position, the kept elements that may differ from the first model's.
        steps: How many steps were asked for.
        skipped: How many of them were not applied.
        has_given_opt_state: Whether the user has replaced the optimiser's state.
    """

    optimizer: Any
    layout: Layout
    arrays: list[Any]
    state: PyTree
    opt_state: Any
    cohorts: tuple[Cohort, ...] = ()
    altered: dict[int, Pick] = dataclasses.field(default_factory=dict)
    steps: int = 0
    skipped: int = 0
    has_given_opt_state: bool = False

    @property
    def remembers(self) -> bool:
        """Whether the optimiser's state may hold more than `init` would give again."""
        return self.steps > 0 or self.has_given_opt_state

    def memory(self) -> Memory:
        slots = slots_of(self.optimizer, self.opt_state, self.layout, self.arrays)
        return Memory(self.opt_state, slots, self.cohorts)

    def remembering(self, memory: Memory) -> "Contents":
        return dataclasses.replace(self, opt_state=memory.state, cohorts=memory.cohorts)

    def restarted(self) -> "Contents":
        """The same, with the optimiser's initial state."""
        with initialising(self.layout, self.arrays):
            opt_state = calling.init(self.optimizer, self.layout.as_params(self.arrays))
        check_line_search(self.layout, opt_state)
        return dataclasses.replace(self, opt_state=opt_state, cohorts=())


def outline_to_train(model: PyTree) -> Outline:
    """A model's outline, in which the counters of NNX layers are arrays, so that they can run."""
    outline = Outline(model)
    if not containers.nnx_objects(model):
        return outline
    found, leaves = roles(outline), list(outline.leaves)
    for position in in_nnx_objects(outline):
        if found[position] is Role.STATE and is_numeric(leaves[position]):
            leaves[position] = as_strong_array(leaves[position])
    return Outline(containers.shared_variables(model)[1](leaves))


def in_nnx_objects(outline: Outline) -> set[int]:
    """The positions of the leaves that model code may replace in place."""
    objects = (node for node in outline.root.walk() if containers.is_nnx_object(node.value))
    return {position for node in objects for position in node.positions}


def check_line_search(layout: Layout, opt_state: Any) -> None:
    searches = any("Linesearch" in name for name in calling.state_types(opt_state))
    if searches and (names := [quoted(layout.names[p]) for p in limits_of(layout)]):
        raise ValueError(
            f"{listed(names)} is bounded, and the optimiser has a line search. Projecting after "
            "such a search stops far from the optimum.\n  Use `mapped` in place of `bounded`, or "
            "give `ravel`'s vector and `unravel.bounds` to SciPy."
        )


def with_snapshots(layout: Layout, trusted: Sequence[Any] = ()) -> Layout:
    """The same layout, with a copy of each NumPy array that the caller could still change."""
    own = set(map(id, trusted))
    return layout.keeping([leaf if id(leaf) in own else snapshot(leaf) for leaf in layout.kept])


def with_params(old: Contents, params: PyTree) -> Contents:
    arrays = list(map(placed_like, old.arrays, old.layout.arrays_of(params)))
    return dataclasses.replace(old, arrays=within_limits(old.layout, arrays))


def after_new_values(new: Contents) -> Contents:
    """Deal with an optimiser that has its own copy of the values that were replaced."""
    copies = carry.copies_of_parameters(new.memory())
    if copies and not new.remembers:
        return new.restarted()
    if copies:
        warn(
            f"The optimiser keeps parameters of its own in {listed(copies)}, which may pull the "
            "new values back to the old. To start it afresh, pass "
            "opt_state=optimizer.init(params) to `replace` too."
        )
    return new


def with_optimizer(old: Contents, optimizer: Any, quietly: bool) -> Contents:
    new = dataclasses.replace(old, optimizer=optimizer).restarted()
    return new if quietly else new.remembering(carry.to_optimizer(old.memory(), new.memory()))


def with_opt_state(old: Contents, opt_state: Any, cohorts: Sequence[Cohort]) -> Contents:
    outline = Outline(old.opt_state)
    found = outline.counterparts(opt_state, "opt_state")
    for name, was, now in zip(outline.names, outline.leaves, found, strict=True):
        if shape_of(was) != shape_of(now):
            raise ValueError(
                f"In `opt_state`, {quoted(name)} is {describe(now)}, and the optimiser's is "
                f"{describe(was)}. Start from `trainer.opt_state`."
            )
    leaves = map(placed_like, map(as_strong_array, outline.leaves), found)
    opt_state = outline.treedef.unflatten(leaves)
    new = dataclasses.replace(old, opt_state=opt_state, has_given_opt_state=True)
    return new.remembering(carry.with_cohorts(new.memory(), cohorts))
