"""A flattened tree that also knows the name and the role of each leaf."""

import dataclasses
import enum
import functools
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from treefreeze._errors import listed, quoted
from treefreeze._tree import containers, leaves
from treefreeze._tree.flatten import children, flatten, key_value, static_data
from treefreeze._types import IsLeaf, PyTree


def segments(name: str) -> list[str]:
    """A name or a pattern, split at its dots and slashes."""
    return [segment for segment in re.split(r"[./]", name) if segment]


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
    Role.STATE: (
        "Layers update their own state; to train it, make it an ordinary parameter. For an NNX "
        "variable, you may also name its type: trainable=instance(...)."
    ),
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


class Node:
    """One container or leaf, at one place in a tree.

    Attributes:
        value: The container or leaf itself.
        key: JAX's path entry that leads here from the parent.
        label: What this node adds to its parent's name. `None` if it adds nothing.
        name: The labels from the root to here, joined by dots.
        children: The nodes directly below. `None` for a leaf.
        start: The position of the first leaf at or under this node.
        stop: One past the position of the last.
    """

    __slots__ = ("children", "key", "label", "name", "start", "stop", "value")

    def __init__(
        self, value: Any, key: Any = None, parent: Any = None, boxes: bool = False
    ) -> None:
        self.value = value
        self.key = key
        unnamed = parent is None or containers.is_nnx_variable(parent.value)
        self.label: str | None = None if unnamed else str(key_value(key))
        if self.label == "value" and parent and not boxes and containers.is_linen_box(parent.value):
            self.label = None
        self.name: str = "" if parent is None else parent.name
        if self.label is not None:
            self.name = f"{self.name}.{self.label}" if self.name else self.label
        self.children: list[Node] | None = None
        self.start = self.stop = 0

    @property
    def positions(self) -> range:
        return range(self.start, self.stop)

    def walk(self) -> Iterator[Any]:
        """This node and all under it, parents first, in the order of the leaves."""
        stack: list[Node] = [self]
        while stack:
            node = stack.pop()
            yield node
            stack.extend(reversed(node.children or ()))

    def children_like(self, kind: type, keys: Sequence[Any]) -> list[Any]:
        """This node's children in the order of `keys`, which are those of a container of `kind`.

        Raises:
            Mismatch: That container is not like this one.
        """
        alike = type(self.value) is kind or any(
            issubclass(kind, family) and isinstance(self.value, family)
            for family in (Mapping, list | tuple)
        )
        if self.children is None or not alike:
            other = "None" if kind is type(None) else kind.__name__
            raise Mismatch(
                f"at {quoted(self.name)} it has {other}, not {leaves.describe(self.value)}"
            )
        own = {key_value(child.key): child for child in self.children}
        if own.keys() != set(keys):
            problems = {"lacks": own.keys() - set(keys), "adds": set(keys) - own.keys()}
            prefix = f"{self.name}." if self.name else ""
            raise Mismatch(
                " and ".join(
                    f"it {verb} {listed(sorted(quoted(f'{prefix}{key}') for key in odd))}"
                    for verb, odd in problems.items()
                    if odd
                )
            )
        return [own[key] for key in keys]


class Mismatch(Exception):
    """Two trees differ in structure. The message says where; whoever catches it names the trees."""


def _statics_differ(left: Any, right: Any) -> bool:
    if type(left) is not type(right) or isinstance(left, Mapping):
        return False
    return static_data(left) != static_data(right)


class Outline:
    """A flattened tree. What else it knows costs a walk in Python, and so is found on demand.

    Outlines are equal if their trees have the same structure, shapes and shared variables. With
    `boxes`, a linen box adds `.value` to a name, as it did in release 0.1.
    """

    def __init__(self, tree: PyTree, is_leaf: IsLeaf = None, *, boxes: bool = False) -> None:
        self.tree, self.is_leaf, self._boxes = tree, is_leaf, boxes
        self.leaves, self.treedef = flatten(tree, is_leaf)

    def blank(self, *, sharing: bool = True) -> "Outline":
        """An equal outline that holds none of the tree's values, and so can be static under `jit`.

        Without `sharing`, each place of a shared NNX variable is a leaf of its own in it.
        """
        blank = Outline(None)
        del blank.tree
        blank.leaves, blank.treedef = [np.zeros(())] * len(self.leaves), self.treedef
        blank.names, blank.shapes = self.names, self.shapes
        blank._sharing = self._sharing if sharing else ({}, self.treedef.unflatten)
        return blank

    @functools.cached_property
    def tree(self) -> PyTree:
        """Only a blank outline has to build its tree."""
        return self.unflatten(self.leaves)

    @functools.cached_property
    def root(self) -> Node:
        root = Node(self.tree)
        count, visited = 0, []
        for node in root.walk():  # reads `node.children` only after this body has set them
            node.start = count
            pairs = None if self.is_leaf and self.is_leaf(node.value) else children(node.value)
            if pairs is None:
                count += 1
            else:
                node.children = [Node(child, key, node, self._boxes) for key, child in pairs]
            node.stop = count
            visited.append(node)
        for node in reversed(visited):
            if node.children:
                node.stop = node.children[-1].stop
        return root

    @functools.cached_property
    def names(self) -> tuple[str, ...]:
        return tuple(node.name for node in self.root.walk() if node.children is None)

    @functools.cached_property
    def shapes(self) -> tuple[Any, ...]:
        """The shape of each leaf, or `None` for one that is not numeric."""
        return tuple(map(leaves.shape_of, self.leaves))

    @functools.cached_property
    def roles(self) -> list[Role]:
        """What each leaf is to training. `claim_parameters` may make parameters of some state."""
        return _find_roles(self.root)

    @functools.cached_property
    def _sharing(self) -> tuple[dict[int, int], Callable[[Sequence[Any]], PyTree]]:
        return containers.shared_variables(self.tree)

    @property
    def aliases(self) -> dict[int, int]:
        """For each later position of a shared NNX variable, its first."""
        return self._sharing[0]

    def first(self, position: int) -> int:
        """Where the leaf at `position` first stands. Only a shared one stands anywhere earlier."""
        return self.aliases.get(position, position)

    def unflatten(self, leaves: Sequence[Any]) -> PyTree:
        """A tree of other leaves. Unlike `treedef.unflatten`, it keeps shared variables shared."""
        return self._sharing[1](leaves)

    @functools.cached_property
    def former(self) -> Any:
        """The outline with the leaf names of release 0.1, or `None` if they are today's."""
        if self._boxes or not any(containers.is_linen_box(n.value) for n in self.root.walk()):
            return None
        return Outline(self.tree, self.is_leaf, boxes=True)

    def counterparts(
        self,
        other: PyTree,
        what: str,
        *,
        same_statics: bool = False,
        emptied: list[Any] | None = None,
    ) -> list[Any]:
        """For each leaf, what `other` holds in its place; `None` where `other` has a hole.

        Args:
            other: A tree of the same structure.
            what: The name of `other`, for the error.
            same_statics: Also refuse containers whose static fields differ.
            emptied: Collects this tree's containers that differ from those of `other` only for
                having been emptied. Without it they are refused.
        """
        try:
            return self.treedef.flatten_up_to(other)
        except (ValueError, TypeError):
            pass  # JAX also refuses a hole above the leaves, and a dict for a FrozenDict
        found = [None] * len(self.leaves)
        stack = [(self.root, other)]
        while stack:
            node, value = stack.pop()
            if node.children is None:
                found[node.start] = value
            elif value is not None:
                try:
                    stack.extend(_paired_children(node, value, same_statics))
                except Mismatch as mismatch:
                    if emptied is not None and _is_emptied(node.value, value):
                        emptied.append(node.value)
                    elif not _is_emptied(value, node.value):
                        raise ValueError(
                            f"`{what}` must have the tree's structure, but {mismatch}."
                            + _note_on_sorting(node.value)
                        ) from None
        return found

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Outline) and (
            (self.treedef, self.shapes, self.aliases)
            == (other.treedef, other.shapes, other.aliases)
        )

    def __hash__(self) -> int:
        return hash((self.names, self.shapes))

    def __reduce__(self) -> tuple[Any, ...]:
        # A copy of an Equinox module's structure cannot be used, but a copy of the module can.
        return Outline, (self.tree,), {"shapes": self.shapes}


def _paired_children(node: Node, value: Any, same_statics: bool) -> list[tuple[Node, Any]]:
    pairs = children(value) or []
    below = node.children_like(type(value), [key_value(key) for key, _ in pairs])
    if same_statics and _statics_differ(node.value, value):
        raise Mismatch(f"at {quoted(node.name)} its static fields differ")
    return list(zip(below, (child for _, child in pairs), strict=True))


def _without_leaves(container: Any) -> Any:
    treedef = flatten(container)[1]
    return treedef.unflatten([None] * treedef.num_leaves)


def _is_emptied(hollow: Any, full: Any) -> bool:
    """Whether `hollow` is `full` with a hole for each leaf.

    That changes the very structure of a container that sorts its fields into arrays and static
    values each time it is flattened, as Distrax's do.
    """
    return type(hollow) is type(full) and flatten(hollow)[1] == flatten(_without_leaves(full))[1]


def _note_on_sorting(container: Any) -> str:
    if len(children(container) or ()) == len(children(_without_leaves(container)) or ()):
        return ""
    return (
        f" A {type(container).__name__} changes its structure when it has holes, so select all of "
        "it or none, or build it inside the loss from plain arrays."
    )


def _find_roles(root: Node) -> list[Role]:
    result = []
    stack: list[Any] = [(root, None, None, False)]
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
    """Whether a leaf is an unregistered container that holds float arrays."""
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
