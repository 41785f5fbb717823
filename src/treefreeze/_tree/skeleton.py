"""A tree with some leaves taken out, as a key for the code that is compiled for it."""

import dataclasses
import functools
import struct
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from treefreeze._tree.flatten import PyTree, TreeDef, flatten, replaced
from treefreeze._tree.leaves import NUMBERS, NUMPY


class Skeleton:
    """Call it with the missing leaves to get the tree. Equal ones trace to the same program.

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
        return self.treedef, self.missing, tuple(map(_hashable_key, self._leaves))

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
    """The wanted leaves, and the rest of the tree, which may hold strings or functions."""
    leaves, treedef = flatten(tree)
    positions = [i for i, leaf in enumerate(leaves) if wanted(leaf)]
    return [leaves[i] for i in positions], Skeleton(treedef, leaves, positions)


def _hashable_key(leaf: Any) -> Any:
    # 1, 1.0 and True are equal and hash alike, but trace to different programs.
    key = type(leaf), static_key(leaf)
    try:
        hash(key)
    except TypeError:
        return id(leaf)
    return key


def is_own_key(leaf: Any) -> bool:
    """Whether `static_key` returns every leaf of this one's type as it is."""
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
