"""Reading an Optax state: which of its arrays belong to which parameter."""

import enum
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from treefreeze._optim import compat
from treefreeze._optim.groups import GroupsState
from treefreeze._regions.picks import Pick, packed_shape
from treefreeze._regions.region import Packed
from treefreeze._split.layout import Layout, Parameter
from treefreeze._tree.flatten import children, key_value
from treefreeze._tree.leaves import is_array, is_inexact_array_like, is_numeric, shape_of
from treefreeze._tree.outline import Outline
from treefreeze._types import Operand, Operands, PyTree


class SlotKind(enum.Enum):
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
        kind: What it holds.
        parameter: The array of `params` that it is about, if any.
        picks: How to get its elements from that whole leaf: by each of these in turn.
    """

    owner: str
    field: str
    kind: SlotKind
    parameter: Parameter | None = None
    picks: tuple[Pick, ...] = ()

    @property
    def key(self) -> tuple[Any, ...]:
        """Equal for the slots that mean the same under two selections."""
        return self.owner, self.field, self.parameter and self.parameter.key

    @property
    def owner_type(self) -> str:
        return self.owner.rpartition(".")[2] or "state"


def slots_of(
    optimizer: compat.Transformation, state: PyTree, layout: Layout, arrays: Sequence[Operand]
) -> list[Slot]:
    """Describe each leaf of an optimiser's `state`, in order. `arrays` are those of `params`."""
    params = layout.as_params(arrays)
    if is_array(params):
        # Any array has the structure of a model that is one bare array, even a count. A node
        # around that array shows where the optimiser really puts it.
        boxed = _boxed_state(optimizer, state, params)
        params, state = (params, state) if boxed is None else (Packed(params), boxed)
    unmasked = jax.tree.map(lambda x: None if _is_masked(x) else x, state, is_leaf=_is_masked)
    return list(_Reader(layout.parameters, Outline(params)).walk(unmasked, "", "", {}))


def _is_masked(node: object) -> bool:
    return isinstance(node, optax.MaskedNode)


def _boxed_state(optimizer: compat.Transformation, state: PyTree, array: Operand) -> PyTree:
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

    def walk(
        self, value: PyTree, owner: str, field: str, shares: Mapping[int, tuple[Pick, ...]]
    ) -> Iterator[Slot]:
        """The slots of `value`. `shares` has the picks that enclosing groups took of each array."""
        is_setting = field.partition(".")[0] in compat.SETTINGS
        if isinstance(value, GroupsState):
            owner = _joined(owner, field, type(value).__name__)
            for i, (inner, members) in enumerate(zip(*value, strict=True)):
                pairs = zip(members.numbers, members.picks(), strict=True)
                own = {number: (*shares.get(number, ()), pick) for number, pick in pairs}
                yield from self.walk(inner, owner, str(i), own)
            yield from (Slot(owner, "", SlotKind.DERIVED) for _ in jax.tree.leaves(value[1]))
        elif not is_setting and (entries := self._by_parameter(value)):
            for number, entry in entries.items():
                parameter = self.parameters[number]
                picks, arrays = (parameter.pick, *shares.get(number, ())), jax.tree.leaves(entry)
                is_projected = compat.is_projected(owner)  # even where the shapes agree
                kind = SlotKind.SUMMARY if is_projected else _kind_of(arrays, parameter, picks)
                yield from (Slot(owner, field, kind, parameter, picks) for _ in arrays)
        elif (pairs := children(value)) is not None:
            if hasattr(value, "_fields"):
                owner, field = _joined(owner, field, type(value).__name__), ""
            for key, child in pairs:
                yield from self.walk(child, owner, _joined(field, str(key_value(key))), shares)
        elif is_setting:
            yield Slot(owner, field, SlotKind.SETTING)
        else:
            is_unknown = bool(shape_of(value)) and is_inexact_array_like(value)
            yield Slot(owner, field, SlotKind.UNKNOWN if is_unknown else SlotKind.SCALAR)

    def _by_parameter(self, value: PyTree) -> dict[int, Operand]:
        """If `value` has the structure of `params`, what it holds for each array of that."""
        if self.params.root.children is None and not shape_of(value):
            return {}
        try:
            found = self.params.counterparts(value, "state")
        except ValueError:
            return {}
        entries = {number: entry for number, entry in enumerate(found) if entry is not None}
        return entries if all(is_numeric(x) or type(x) is list for x in entries.values()) else {}


def _kind_of(arrays: Operands, parameter: Parameter, picks: tuple[Pick, ...]) -> SlotKind:
    shape = parameter.full_shape
    for pick in picks:
        shape = packed_shape(pick, shape)
    if all(jnp.result_type(array) == jnp.bool_ and not shape_of(array) for array in arrays):
        return SlotKind.DERIVED  # a flag about the last gradient, as `zero_nans` keeps
    return SlotKind.MOMENT if list(map(shape_of, arrays)) == [shape] else SlotKind.SUMMARY


def step_counts(slots: Sequence[Slot]) -> dict[str, int]:
    """By owner, the index of each step counter that corrects moments, as Adam's does.

    A counter with no moments beside it is a schedule's.
    """
    with_moments = {slot.owner for slot in slots if slot.kind is SlotKind.MOMENT}
    return {
        slot.owner: i
        for i, slot in enumerate(slots)
        if slot.kind is SlotKind.SCALAR
        and slot.field in compat.STEP_COUNTS
        and slot.owner in with_moments
        and slot.owner_type not in compat.CLOCKS
    }


def _joined(*parts: str) -> str:
    return ".".join(filter(None, parts))
