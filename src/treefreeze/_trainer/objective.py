"""Calling the user's loss, and collecting all that it changes."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
from jaxtyping import Array

from treefreeze._calls.arguments import Call
from treefreeze._calls.tracing import value_and_aux
from treefreeze._errors import quoted, quoted_list
from treefreeze._regions.picks import take
from treefreeze._split.layout import Layout
from treefreeze._trainer.state import in_nnx_objects
from treefreeze._tree import containers
from treefreeze._tree.leaves import as_strong_array, describe, is_array, is_numeric, shape_of
from treefreeze._tree.outline import Outline, Role
from treefreeze._types import PyTree


class LossResult(NamedTuple):
    """What one call of the loss gave.

    Attributes:
        value: The loss.
        aux: Its auxiliary result, or `None`.
        state: The numeric leaves of the next state.
        changed: By position, what an NNX model replaced in itself. Of a trained leaf, only the
            trained elements.
    """

    value: Any
    aux: PyTree
    state: list[Any]
    changed: dict[int, Any]


@dataclasses.dataclass(frozen=True)
class Objective:
    """A loss, and the convention by which it is called."""

    loss: Callable[..., Any]
    has_aux: bool
    has_state: bool

    @functools.cached_property
    def of_batch(self) -> Callable[..., Any]:
        """A stand-in with the signature of `Trainer.step`, from which its arguments get names."""
        leading = (None, None) if self.has_state else (None,)
        function: Any = functools.partial(self.loss, *leading)
        function.__name__ = "Trainer.step"
        return function

    def __call__(self, model: PyTree, layout: Layout, state: PyTree, call: Call) -> LossResult:
        args, kwargs = call
        before = Outline(model) if containers.nnx_objects(model) else None
        carried = _carried(layout, before) if before else []
        old_state = Outline(state)
        old_state.names  # noqa: B018 - Equinox invalidates a State that is used, so walk it first
        batch = jax.tree.leaves(containers.nnx_objects(call))
        leading = (model, state) if self.has_state else (model,)
        result = self.loss(*leading, *args, **kwargs)
        if list(map(id, batch)) != list(map(id, jax.tree.leaves(containers.nnx_objects(call)))):
            raise ValueError(
                "The loss changed an NNX object among the arguments of `step`, and that change "
                "would be lost. Keep the object in the model, or pass it as `state`."
            )
        value, aux, new_state = self._unpack(result)
        if shape_of(value) != ():
            hint = " If it returns (value, aux), pass has_aux=True." if type(value) is tuple else ""
            raise TypeError(f"The loss must be a scalar, not {describe(value)}.{hint}")
        changed = _changes(layout, before.leaves, Outline(model), carried) if before else {}
        return LossResult(value, aux, _next_state(old_state, new_state), changed)

    def _unpack(self, result: Any) -> tuple[Any, PyTree, PyTree]:
        if not self.has_state:
            return (*value_and_aux(result), None) if self.has_aux else (result, None, None)
        if not self.has_aux:
            value, state = value_and_aux(result, "with `state`, (value, new_state)")
            return value, None, state
        expected = "with `state` and has_aux=True, (value, (new_state, aux))"
        value, rest = value_and_aux(result, expected)
        state, aux = value_and_aux(rest, expected)
        return value, aux, state


def _next_state(old: Outline, state: PyTree) -> list[Array]:
    arrays = []
    for name, was, now in zip(
        old.names, old.leaves, old.counterparts(state, "new_state"), strict=True
    ):
        if shape_of(was) != shape_of(now) or not (is_numeric(was) or was == now):
            raise ValueError(
                f"In the state, {quoted(name)} was {describe(was)} and the loss returned "
                f"{describe(now)}. From step to step only the values of its arrays may change."
            )
        if is_numeric(was):
            arrays.append(as_strong_array(now))
    return arrays


def _carried(layout: Layout, model: Outline) -> list[int]:
    """The positions of the leaves whose changes by the model are kept for the next step.

    Layers such as `nnx.WeightNorm` overwrite a parameter as they run. That is kept only if the
    parameter trains directly, under no rule.
    """
    found = model.roles
    plain = {x.position for x in layout.trained if not (x.form.kind or x.sources)}
    positions = in_nnx_objects(model) - layout.outline.aliases.keys()
    return sorted(p for p in positions if p in plain or found[p] is not Role.PARAMETER)


def _changes(
    layout: Layout, before: list[Array], after: Outline, carried: list[int]
) -> dict[int, Array]:
    if after.names != layout.names:
        odd = sorted(set(after.names) ^ set(layout.names))
        raise ValueError(
            f"The loss added or removed {quoted_list(odd)} in the model, whose "
            "structure must stay the same. Take what a layer sows out with nnx.pop, and return it "
            "as aux."
        )
    changed = {p: after.leaves[p] for p in carried if after.leaves[p] is not before[p]}
    for position, leaf in changed.items():
        if not is_array(before[position]) or shape_of(leaf) != shape_of(before[position]):
            raise ValueError(
                f"The loss changed {quoted(after.names[position])} from "
                f"{describe(before[position])} to {describe(leaf)}. To be carried from step to "
                "step, it must be an array that keeps its shape."
            )
    picks = {leaf.position: leaf.pick for leaf in layout.trained}
    return {p: as_strong_array(take(picks.get(p, True), leaf)) for p, leaf in changed.items()}
