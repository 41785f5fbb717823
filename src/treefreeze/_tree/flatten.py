"""JAX's flattening, with readable errors and in the forms that the rest of the library needs."""

import functools
import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import jax.tree_util as jtu

from treefreeze._compat import flatten_one_level

PyTree: TypeAlias = Any  # jaxtyping's means the same, but is "unknown" to a type checker
IsLeaf = Callable[[Any], Any] | None
TreeDef = Any  # jax.tree_util.PyTreeDef, which type checkers cannot see into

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
