"""Reading an Optax state: which of its arrays belong to which parameter."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import optax

from treefreeze._elements.region import Region
from treefreeze._halves.packed import Packed
from treefreeze._trainer.plan import Plan
from treefreeze._trees.flatten import children, key_value
from treefreeze._trees.leaves import is_array, is_inexact_array


class Slot(NamedTuple):
    """One leaf of an optimiser's state.

    Attributes:
        owner: The name of the innermost state that holds it, such as `0.ScaleByAdamState`.
        field: Its name within the owner, such as `mu` or `count`.
        position: The model leaf that it is about, or `None`.
        elementwise: Whether it has one value for each trained element of that leaf.
    """

    owner: str
    field: str
    position: int | None = None
    elementwise: bool = False


def slots_of(state: Any, plan: Plan) -> list[Slot]:
    """A slot for each leaf of `state`, in order."""

    def is_masked(node: Any) -> bool:
        return isinstance(node, optax.MaskedNode)

    shapes = {
        position: pick.packed_shape
        if isinstance(pick, Region)
        else plan.selection._shapes[position]
        for position, pick in zip(plan.trained, plan.picks, strict=True)
    }

    def walk(value: Any, owner: str, field: str) -> Iterator[Slot]:
        if entries := _by_parameter(value, plan):
            for position, entry in entries.items():
                arrays = jax.tree.leaves(entry)
                fits = [array.shape for array in arrays] == [shapes[position]]
                yield from [Slot(owner, field, position, fits)] * len(arrays)
        elif (pairs := children(value)) is None:
            yield Slot(owner, field)
        else:
            if hasattr(value, "_fields"):
                owner, field = _joined(owner, field, type(value).__name__), ""
            for key, child in pairs:
                yield from walk(child, owner, _joined(field, str(key_value(key))))

    unmasked = jax.tree.map(lambda x: None if is_masked(x) else x, state, is_leaf=is_masked)
    return list(walk(unmasked, "", ""))


def step_counts(slots: list[Slot]) -> dict[str, int]:
    """By owner, the index of each count that stands beside moments, as Adam's does.

    A count that stands alone is a schedule's.
    """
    with_moments = {slot.owner for slot in slots if slot.elementwise}
    return {
        s.owner: i for i, s in enumerate(slots) if s.field == "count" and s.owner in with_moments
    }


def _by_parameter(value: Any, plan: Plan) -> dict[int, Any]:
    """If `value` has the model's structure, what it holds for each trained leaf."""
    try:
        found = plan.skeleton.counterparts(value, "state")
    except ValueError:
        return {}
    entries = {position: entry for position, entry in enumerate(found) if entry is not None}
    if plan.skeleton.root.children is None and is_array(value):
        # Anything has the structure of a model that is one bare array, even a count.
        return entries if is_inexact_array(value) and value.ndim else {}
    arrays_only = all(is_array(x) or isinstance(x, Packed | list) for x in entries.values())
    return entries if arrays_only and entries.keys() <= set(plan.trained) else {}


def _joined(*parts: str) -> str:
    return ".".join(filter(None, parts))
