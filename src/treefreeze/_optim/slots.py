"""Reading an Optax state: which of its arrays belong to which parameter."""

import enum
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from treefreeze._optim import compat
from treefreeze._optim.compat import CLOCKS, SETTINGS
from treefreeze._optim.groups import GroupsState
from treefreeze._regions.picks import Pick, packed_shape
from treefreeze._split.halves import Packed
from treefreeze._split.layout import Layout, Parameter
from treefreeze._tree.flatten import PyTree, children, key_value
from treefreeze._tree.leaves import is_array, is_inexact_array_like, is_numeric, shape_of
from treefreeze._tree.outline import Outline


class Content(enum.Enum):
    """What one leaf of an optimiser's state holds."""

    MOMENT = "a value for each trained element of a parameter"
    SUMMARY = "something else about one parameter, such as a norm or a factor"
    SCALAR = "a count, a key or another value for the whole run"
    SETTING = "an injected hyperparameter"
    DERIVED = "something that `init` or the next update makes anew"
    UNKNOWN = "an array whose meaning cannot be told"


class Slot(NamedTuple):
    """One leaf of an optimiser's state.

    Attributes:
        owner: The name of the innermost state that holds it, such as `0.ScaleByAdamState`.
        field: Its name within the owner, such as `mu` or `count`.
        content: What it holds.
        parameter: The array of `params` that it is about, if any.
        picks: How to get its elements from that whole leaf: by each of these in turn.
    """

    owner: str
    field: str
    content: Content
    parameter: Parameter | None = None
    picks: tuple[Pick, ...] = ()

    @property
    def key(self) -> tuple[Any, ...]:
        """Equal for the slots that mean the same under two selections."""
        return self.owner, self.field, self.parameter and self.parameter.key

    @property
    def owner_type(self) -> str:
        return self.owner.rpartition(".")[2] or "state"

    @property
    def is_of_line_search(self) -> bool:
        """Such a slot only remembers the last search, and may hold infinity."""
        return "Linesearch" in self.owner_type


def slots_of(optimizer: Any, state: Any, layout: Layout, arrays: Sequence[Any]) -> list[Slot]:
    """A slot for each leaf of `state`, in order. `arrays` are those of `params`."""
    params = layout.as_params(arrays)
    if is_array(params):
        # Any array has the structure of a model that is one bare array, even a count. A node
        # around that array shows where the optimiser really puts it.
        boxed = _boxed_state(optimizer, state, params)
        params, state = (params, state) if boxed is None else (Packed(params), boxed)
    unmasked = jax.tree.map(lambda x: None if _is_masked(x) else x, state, is_leaf=_is_masked)
    return list(_Reader(layout.parameters, Outline(params)).walk(unmasked, "", "", {}))


def _is_masked(node: Any) -> bool:
    return isinstance(node, optax.MaskedNode)


def _boxed_state(optimizer: Any, state: Any, array: Any) -> Any:
    """`state` as it would be for `Packed(array)`, or `None` if the optimiser cannot say."""
    try:
        boxed = jax.eval_shape(lambda x: compat.init(optimizer, Packed(x)), array)
    except (AttributeError, TypeError, ValueError):
        return None
    treedef, leaves = jax.tree.structure(boxed), jax.tree.leaves(state)
    return treedef.unflatten(leaves) if treedef.num_leaves == len(leaves) else None


class _Reader(NamedTuple):
    parameters: list[Parameter]
    params: Outline

    def walk(self, value: Any, owner: str, field: str, shares: Mapping[int, Any]) -> Iterator[Slot]:
        """`shares` has, for each parameter, the picks by which enclosing groups took part of it."""
        is_setting = field.partition(".")[0] in SETTINGS
        if isinstance(value, GroupsState):
            owner = _joined(owner, field, type(value).__name__)
            for i, (inner, members) in enumerate(zip(*value, strict=True)):
                pairs = zip(members.numbers, members.picks(), strict=True)
                own = {number: (*shares.get(number, ()), pick) for number, pick in pairs}
                yield from self.walk(inner, owner, str(i), own)
            yield from (Slot(owner, "", Content.DERIVED) for _ in jax.tree.leaves(value[1]))
        elif not is_setting and (entries := self._by_parameter(value)):
            for number, entry in entries.items():
                parameter = self.parameters[number]
                picks, arrays = (parameter.pick, *shares.get(number, ())), jax.tree.leaves(entry)
                # GaLore's arrays are in another basis, even where the shapes agree.
                is_projected = "GaLoreState" in owner
                content = Content.SUMMARY if is_projected else _content(arrays, parameter, picks)
                yield from (Slot(owner, field, content, parameter, picks) for _ in arrays)
        elif (pairs := children(value)) is not None:
            if hasattr(value, "_fields"):
                owner, field = _joined(owner, field, type(value).__name__), ""
            for key, child in pairs:
                yield from self.walk(child, owner, _joined(field, str(key_value(key))), shares)
        elif is_setting:
            yield Slot(owner, field, Content.SETTING)
        else:
            is_unknown = bool(shape_of(value)) and is_inexact_array_like(value)
            yield Slot(owner, field, Content.UNKNOWN if is_unknown else Content.SCALAR)

    def _by_parameter(self, value: PyTree) -> dict[int, Any]:
        """If `value` has the structure of `params`, what it holds for each array of that."""
        if self.params.root.children is None and not shape_of(value):
            return {}
        try:
            found = self.params.counterparts(value, "state")
        except ValueError:
            return {}
        entries = {number: entry for number, entry in enumerate(found) if entry is not None}
        return entries if all(is_numeric(x) or type(x) is list for x in entries.values()) else {}


def _content(arrays: list[Any], parameter: Parameter, picks: tuple[Pick, ...]) -> Content:
    shape = parameter.full_shape
    for pick in picks:
        shape = packed_shape(pick, shape)
    if all(jnp.result_type(array) == jnp.bool_ and not shape_of(array) for array in arrays):
        return Content.DERIVED  # a flag about the last gradient, as `zero_nans` keeps
    return Content.MOMENT if list(map(shape_of, arrays)) == [shape] else Content.SUMMARY


def step_counts(slots: Sequence[Slot]) -> dict[str, int]:
    """By owner, the index of each count that stands beside moments, as Adam's does.

    A count that stands alone is a schedule's.
    """
    with_moments = {slot.owner for slot in slots if slot.content is Content.MOMENT}
    return {
        slot.owner: i
        for i, slot in enumerate(slots)
        if slot.content is Content.SCALAR
        and slot.field in ("count", "t")
        and slot.owner in with_moments
        and slot.owner_type not in CLOCKS
    }


def _joined(*parts: str) -> str:
    return ".".join(filter(None, parts))
