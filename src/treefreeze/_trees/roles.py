"""Which leaves are parameters, and what the others are."""

import dataclasses
import enum
import weakref
from collections.abc import Iterable, Mapping
from typing import Any

import jax.numpy as jnp

from treefreeze._trees import containers, leaves
from treefreeze._trees.outline import Outline


class Role(enum.Enum):
    """What a leaf is to training. The value completes "This leaf is ..."."""

    PARAMETER = "a parameter"
    STATE = "state"
    HYPERPARAMETER = "a Python number in a module"
    INTEGER = "an integer"
    BOOLEAN = "a boolean"
    KEY = "a PRNG key"
    OPAQUE = "an unregistered container of arrays"
    NON_TRAINABLE = "marked as NonTrainable"
    SET_ASIDE = "inside a Rest or an Unravel"
    MUTABLE = "a mutable object whose arrays JAX cannot see"
    OTHER = "not a number"


class SetAside:
    """A base for the pytree nodes that hold what a split has frozen. None of it is a parameter."""


_REMEDIES = {
    Role.STATE: "Layers update their own state; to train it, make it an ordinary parameter.",
    Role.HYPERPARAMETER: "To train a module's float, make it an array: jnp.asarray(value).",
    Role.INTEGER: "An integer has no gradient; to train it, make it a float.",
    Role.NON_TRAINABLE: "To train it, take it out of its paramax.NonTrainable.",
    Role.SET_ASIDE: "To train it, split its model again with another `trainable`.",
    Role.MUTABLE: (
        "For an nnx.Module with pytree=False, use the state from nnx.split(model); make NNX "
        "variables without hijax or ref; and for a jax.Ref, use its value, ref[...]."
    ),
    Role.OPAQUE: (
        "JAX cannot see inside an unregistered class; register it, as with "
        "jax.tree_util.register_dataclass, or use a plain dict."
    ),
}


def remedies(found: Iterable[Role]) -> list[str]:
    """How to turn leaves of these roles into parameters, where that can be done."""
    return [_REMEDIES[role] for role in dict.fromkeys(found) if role in _REMEDIES]


_KNOWN: weakref.WeakKeyDictionary[Outline, list[Role]] = weakref.WeakKeyDictionary()


def roles(outline: Outline) -> list[Role]:
    """The role of each leaf. One split asks many times, so the answer lasts with the outline."""
    if outline not in _KNOWN:
        _KNOWN[outline] = _find_roles(outline)
    return _KNOWN[outline]


def _find_roles(outline: Outline) -> list[Role]:
    result = []
    stack: list[Any] = [(outline.root, None, None, False)]
    while stack:
        node, parent, inherited, in_module = stack.pop()
        if inherited is None and containers.is_state(node.value, node.label, parent):
            inherited = Role.STATE
        if node.children is None:
            result.append(inherited or _own_role(node.value, in_module))
        else:
            if inherited is None and containers.is_non_trainable(node.value):
                inherited = Role.NON_TRAINABLE
            elif isinstance(node.value, SetAside):
                inherited = Role.SET_ASIDE
            in_module = in_module or containers.holds_hyperparameters(node.value)
            stack.extend((child, node.value, inherited, in_module) for child in node.children[::-1])
    return result


def _own_role(leaf: Any, in_module: bool) -> Role:
    if leaves.is_inexact_array(leaf):
        return Role.PARAMETER
    if leaves.is_key(leaf):
        return Role.KEY
    if leaves.is_array(leaf):
        return Role.BOOLEAN if leaf.dtype == jnp.bool_ else Role.INTEGER
    if isinstance(leaf, float | complex):
        return Role.HYPERPARAMETER if in_module else Role.PARAMETER
    if isinstance(leaf, int):
        return Role.BOOLEAN if isinstance(leaf, bool) else Role.INTEGER
    if containers.is_mutable_leaf(leaf):
        return Role.MUTABLE
    return Role.OPAQUE if _hides_parameters(leaf) else Role.OTHER


def _hides_parameters(leaf: Any, depth: int = 4) -> bool:
    if isinstance(leaf, Mapping):
        contents = list(leaf.values())
    elif isinstance(leaf, list | tuple):
        contents = list(leaf)
    elif dataclasses.is_dataclass(leaf) and not isinstance(leaf, type):
        contents = [getattr(leaf, field.name, None) for field in dataclasses.fields(leaf)]
    else:
        # A function's attributes are its own business; a plain object's are a model's weights.
        plain = not isinstance(leaf, type) and not hasattr(leaf, "__name__")
        contents = list(getattr(leaf, "__dict__", {}).values()) if plain else []
    return any(
        leaves.is_inexact_array(item) or (depth > 0 and _hides_parameters(item, depth - 1))
        for item in contents
    )
