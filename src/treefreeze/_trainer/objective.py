"""Calling the user's loss, and collecting all that it changes."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from jaxtyping import Array

from treefreeze._calls.arguments import Call
from treefreeze._calls.tracing import value_and_aux
from treefreeze._errors import quoted
from treefreeze._precompute.precompute import Precomputed
from treefreeze._regions.picks import take
from treefreeze._split.layout import Layout
from treefreeze._split.mutation import Changes, watch
from treefreeze._split.split import Rest, layout_of
from treefreeze._tree.leaves import as_strong_array, describe, is_numeric, shape_of
from treefreeze._tree.outline import Outline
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
        function: Any = functools.partial(self.loss, None, *self.leading(None))
        function.__name__ = "Trainer.step"
        return function

    def __call__(self, model: PyTree, layout: Layout, state: PyTree, call: Call) -> LossResult:
        args, kwargs = call
        changes, old_state = watch(layout, model, call), _walked(state)
        result = self.loss(model, *self.leading(state), *args, **kwargs)
        return self._collected(layout, old_state, result, changes())

    def resume(
        self, cached: Precomputed, params: PyTree, rest: Rest, state: PyTree
    ) -> tuple[LossResult, dict[str, str]]:
        """What a call on the batch of `cached` gives, and why leaves were built whole."""
        old_state, leading = _walked(state), self.leading(state)
        (result, changes), fallbacks = cached._resume(self.loss, params, rest, leading)
        return self._collected(layout_of(rest), old_state, result, changes), fallbacks

    def leading(self, state: PyTree) -> tuple[PyTree, ...]:
        """The arguments between the model and the batch."""
        return (state,) if self.has_state else ()

    def _collected(
        self, layout: Layout, old_state: Outline, result: Any, changes: Changes
    ) -> LossResult:
        if changes.problem:
            raise ValueError(changes.problem)
        value, aux, new_state = self._unpack(result)
        if shape_of(value) != ():
            hint = " If it returns (value, aux), pass has_aux=True." if type(value) is tuple else ""
            raise TypeError(f"The loss must be a scalar, not {describe(value)}.{hint}")
        picks = {leaf.position: leaf.pick for leaf in layout.trained}
        changed = {
            p: as_strong_array(take(picks.get(p, True), x)) for p, x in changes.leaves.items()
        }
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


def _walked(state: PyTree) -> Outline:
    outline = Outline(state)
    outline.names  # noqa: B018 - Equinox invalidates a State that is used, so walk it first
    return outline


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
