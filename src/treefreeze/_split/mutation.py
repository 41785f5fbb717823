"""What a call changes in an NNX model, which may replace its own leaves as it runs."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax

from treefreeze._errors import quoted, quoted_list
from treefreeze._split.layout import Layout
from treefreeze._tree import containers
from treefreeze._tree.leaves import describe, is_array, shape_of
from treefreeze._tree.outline import Outline, Role
from treefreeze._types import PyTree


class Changes(NamedTuple):
    """What a call changed.

    Attributes:
        leaves: By position, the new leaves that the next call should see.
        problem: Why a trainer could not carry some change to its next step, if it could not.
    """

    leaves: dict[int, Any]
    problem: str | None


def watch(layout: Layout, model: PyTree, batch: PyTree) -> Callable[[], Changes]:
    """Note a model and a batch before a call. The function returned tells what has changed."""
    before = Outline(model) if containers.nnx_objects(model) else None
    carried = _carried(layout, before) if before else []
    data = jax.tree.leaves(containers.nnx_objects(batch))

    def changes() -> Changes:
        found = _changes(before, Outline(model), carried) if before else Changes({}, None)
        if list(map(id, data)) == list(map(id, jax.tree.leaves(containers.nnx_objects(batch)))):
            return found
        return found._replace(
            problem="The loss changed an NNX object among the arguments of `step`, and that change "
            "would be lost. Keep the object in the model, or pass it as `state`."
        )

    return changes


def in_nnx_objects(outline: Outline) -> set[int]:
    """The positions of the leaves that model code may replace in place."""
    objects = (node for node in outline.root.walk() if containers.is_nnx_object(node.value))
    return {position for node in objects for position in node.positions}


def _carried(layout: Layout, model: Outline) -> list[int]:
    """The positions of the leaves whose changes by the model are kept for the next step.

    Layers such as `nnx.WeightNorm` overwrite a parameter as they run. That is kept only if the
    parameter trains directly, under no rule.
    """
    found = model.roles
    plain = {x.position for x in layout.trained if not (x.form.kind or x.sources)}
    positions = in_nnx_objects(model) - layout.outline.aliases.keys()
    state = {p for p in positions if found[p] is not Role.PARAMETER} - layout.changing().keys()
    return sorted(state | (positions & plain))


def _changes(before: Outline, after: Outline, carried: list[int]) -> Changes:
    old, new, problem = before.leaves, after.leaves, None
    if after.names != before.names:
        problem = (
            f"The loss added or removed {quoted_list(sorted({*after.names} ^ {*before.names}))} in "
            "the model, whose structure must stay the same. Take what a layer sows out with "
            "nnx.pop, and return it as aux."
        )
        by_name = dict(zip(after.names, after.leaves, strict=True))
        new = list(map(by_name.get, before.names, old))
    changed = {p: new[p] for p in carried if new[p] is not old[p]}
    for p, leaf in changed.items():
        if not problem and (not is_array(old[p]) or shape_of(leaf) != shape_of(old[p])):
            problem = (
                f"The loss changed {quoted(before.names[p])} from {describe(old[p])} to "
                f"{describe(leaf)}. To be carried from step to step, it must be an array that "
                "keeps its shape."
            )
    return Changes(changed, problem)
