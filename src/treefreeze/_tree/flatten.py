"""Taking a tree apart and putting it together again, with readable errors."""

import dataclasses
import functools
import itertools
import operator
import struct
from collections.abc import Callable, Sequence
from typing import Any

import jax.tree_util as jtu
import numpy as np

from treefreeze._compat import flatten_one_level
from treefreeze._tree.leaves import NUMBERS, NUMPY, is_array_like
from treefreeze._types import IsLeaf, PyTree, TreeDef

# JAX recurses once for each level, and Python 3.11 allows 1,000 frames in all.
MAX_DEPTH = 512


def flatten(tree: PyTree, is_leaf: IsLeaf = None) -> tuple[list[Any], TreeDef]:
    """`jax.tree.flatten` that refuses a cycle.

    Catching JAX's own overflow is too late: it can use up all memory, or leave Python unable to
    call a function. So the walk is cut short from inside, by calling every further node a leaf.
    """
    # A small tree cannot be too deep, and its nodes can be counted without running Python.
    budget = itertools.repeat(False, MAX_DEPTH)
    is_spent = functools.partial(next, itertools.chain(budget, itertools.repeat(True)))
    flat = jtu.default_registry.flatten(
        tree, is_spent if is_leaf is None else lambda node: is_spent() or bool(is_leaf(node))
    )
    if operator.length_hint(budget):
        return flat
    too_deep = False

    def stop(path: Any, node: Any) -> bool:
        nonlocal too_deep
        too_deep = too_deep or len(path) > MAX_DEPTH
        return too_deep or (is_leaf is not None and bool(is_leaf(node)))

    pairs, treedef = jtu.tree_flatten_with_path(tree, stop, is_leaf_takes_path=True)
    if too_deep:
        raise ValueError(
            f"This tree has a cycle, or is nested deeper than the limit of {MAX_DEPTH} levels. "
            "Remove each container's references to itself and its parents; keep chains in a list."
        )
    return [leaf for _, leaf in pairs], treedef


def children(node: Any) -> list[tuple[Any, Any]] | None:
    """The `(key, child)` pairs of a container, or `None` for a leaf."""
    flat = flatten_one_level(node)
    return None if flat is None else flat[0]


def static_data(node: Any) -> Any:
    """What a container's structure holds besides its children. `None` for a leaf."""
    flat = flatten_one_level(node)
    return None if flat is None else flat[1]


def fields_of(container: Any) -> dict[str, Any]:
    """The attributes of a dataclass or a plain object, by name."""
    if dataclasses.is_dataclass(container):
        return {f.name: getattr(container, f.name, None) for f in dataclasses.fields(container)}
    return dict(getattr(container, "__dict__", {}))


def is_container(value: Any) -> bool:
    """Whether JAX sees inside this, as it does inside `None`."""
    return not jtu.all_leaves([value])


def key_value(key: Any) -> Any:
    """The attribute name, index or dictionary key inside one of JAX's path entries."""
    if isinstance(key, jtu.GetAttrKey):
        return key.name
    if isinstance(key, jtu.SequenceKey):
        return key.idx
    return key.key if isinstance(key, (jtu.DictKey, jtu.FlattenedIndexKey)) else key


def replaced(items: Sequence[Any], positions: Sequence[int], values: Sequence[Any]) -> list[Any]:
    """A copy of `items` with `values` at `positions`."""
    result = list(items)
    for position, value in zip(positions, values, strict=True):
        result[position] = value
    return result


class Skeleton:
    """A tree with some leaves taken out. Calling it with those leaves gives the tree back.

    Equal skeletons trace to the same program, so one serves as a key for compiled code.

    Attributes:
        treedef: The tree's structure.
        missing: The positions of the leaves that were taken out.
    """

    def __init__(self, treedef: TreeDef, leaves: Sequence[Any], missing: Sequence[int]) -> None:
        self.treedef, self.missing = treedef, tuple(missing)
        self._leaves = replaced(leaves, missing, [None] * len(missing))

    def __call__(self, values: Sequence[Any]) -> PyTree:
        return self.treedef.unflatten(self.leaves(values))

    def leaves(self, values: Sequence[Any]) -> list[Any]:
        """All of the tree's leaves, with `values` for the missing ones."""
        return replaced(self._leaves, self.missing, values)

    @functools.cached_property
    def _key(self) -> Any:
        return self.treedef, self.missing, tuple(map(hashable_key, self._leaves))

    @functools.cached_property
    def _hash(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Skeleton) and self._key == other._key)

    def __hash__(self) -> int:
        return self._hash

    def __repr__(self) -> str:
        return "..."


def take_out(tree: PyTree, wanted: Callable[[Any], bool]) -> tuple[list[Any], Skeleton]:
    """The leaves that pass `wanted`, and a `Skeleton` of the rest, which may be anything."""
    leaves, treedef = flatten(tree)
    positions = [i for i, leaf in enumerate(leaves) if wanted(leaf)]
    return [leaves[i] for i in positions], Skeleton(treedef, leaves, positions)


def hashable_key(leaf: Any) -> Any:
    # 1, 1.0 and True are equal and hash alike, but trace to different programs.
    key = type(leaf), static_key(leaf)
    try:
        hash(key)
    except TypeError:
        return id(leaf)
    return key


def may_change_in_place(leaf: Any) -> bool:
    """Whether a static leaf can change and still have the same key, as a mutable config can."""
    if is_array_like(leaf) or hasattr(leaf, "__name__") or isinstance(leaf, functools.partial):
        return False
    if dataclasses.is_dataclass(kind := type(leaf)):
        is_frozen = kind.__dataclass_params__.frozen  # pyright: ignore[reportAttributeAccessIssue]
        if not is_frozen or any(map(may_change_in_place, flatten(fields_of(leaf))[0])):
            return True
    elif kind.__hash__ is object.__hash__:
        return bool(getattr(leaf, "__dict__", getattr(leaf, "__slots__", None)))
    return hashable_key(leaf) == id(leaf)


def is_own_key(leaf: Any) -> bool:
    """Whether leaves of this type can be compared directly, with no need for `static_key`."""
    return not (isinstance(leaf, (float, complex, *NUMPY)) or _is_record(leaf))


def static_key(leaf: Any) -> Any:
    """What to compare a static leaf by, beside its type. By `==`, 0.0 is -0.0, and NaN differs."""
    if isinstance(leaf, NUMPY):
        if leaf.dtype.hasobject:
            return leaf.shape, tuple((type(item), static_key(item)) for item in leaf.ravel())
        return leaf.shape, leaf.dtype, leaf.tobytes()
    if isinstance(leaf, float | complex):
        return struct.pack("dd", leaf.real, leaf.imag)
    return (leaf, _numbers_in(leaf)) if _is_record(leaf) else leaf


def _is_record(value: Any) -> bool:
    """Whether this compares by its contents, as a frozen dataclass of settings does."""
    kind = type(value)
    compares_fields = dataclasses.is_dataclass(kind) and kind.__dataclass_params__.eq  # pyright: ignore[reportAttributeAccessIssue]
    holds = compares_fields or issubclass(kind, tuple | frozenset)
    return holds and kind.__hash__ is not object.__hash__


def _numbers_in(value: Any) -> Any:
    """The type and bits of each number in a record."""
    if not _is_record(value):
        return (
            (type(value), static_key(value)) if isinstance(value, (*NUMBERS, np.generic)) else None
        )
    if isinstance(value, tuple | frozenset):
        return (tuple if isinstance(value, tuple) else frozenset)(map(_numbers_in, value))
    fields = (field for field in dataclasses.fields(value) if field.compare)
    return tuple(_numbers_in(getattr(value, field.name, None)) for field in fields)
