"""A tree with some leaves taken out, as a key for the code that is compiled for it."""

import functools
from collections.abc import Sequence
from typing import Any

from treefreeze._trees.flatten import PyTree, TreeDef, flatten, replaced
from treefreeze._trees.leaves import NUMPY


class Skeleton:
    """Call it with the missing leaves to get the tree. Equal ones trace to the same program."""

    def __init__(self, treedef: TreeDef, leaves: Sequence[Any], missing: Sequence[int]) -> None:
        self._treedef, self._missing = treedef, tuple(missing)
        self._leaves = replaced(leaves, missing, [None] * len(missing))

    def __call__(self, values: Sequence[Any]) -> PyTree:
        return self._treedef.unflatten(replaced(self._leaves, self._missing, values))

    @functools.cached_property
    def _key(self) -> Any:
        return self._treedef, self._missing, tuple(map(_static_key, self._leaves))

    @functools.cached_property
    def _hash(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Skeleton) and self._key == other._key)

    def __hash__(self) -> int:
        return self._hash

    def __repr__(self) -> str:
        return "..."


def _static_key(leaf: Any) -> Any:
    if isinstance(leaf, NUMPY) and not leaf.dtype.hasobject:
        return leaf.shape, leaf.dtype, leaf.tobytes()
    try:
        hash(leaf)
    except TypeError:
        return id(leaf)
    return type(leaf), repr(leaf) if isinstance(leaf, float | complex) else leaf


def take_out(tree: PyTree, wanted: Any) -> tuple[list[Any], Skeleton]:
    leaves, treedef = flatten(tree)
    positions = [i for i, leaf in enumerate(leaves) if wanted(leaf)]
    return [leaves[i] for i in positions], Skeleton(treedef, leaves, positions)
