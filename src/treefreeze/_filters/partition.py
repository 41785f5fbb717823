"""Splitting a tree in two, and putting it together again."""

from collections.abc import Callable, Sequence
from typing import Any

from treefreeze._regions.picks import Pick
from treefreeze._specs.coerce import SpecLike, as_spec
from treefreeze._specs.resolve import concrete, outline_for, resolve
from treefreeze._split.halves import Packed, Remainder
from treefreeze._tree.flatten import IsLeaf, PyTree
from treefreeze._tree.outline import Outline


def partition(
    pytree: PyTree,
    filter_spec: SpecLike,
    replace: Any = None,
    is_leaf: Callable[[Any], bool] | None = None,
) -> tuple[PyTree, PyTree]:
    """Split a tree into `(selected, rest)`, each with the tree's structure.

    A whole leaf goes to one half and leaves a hole in the other. A partly selected leaf becomes
    a `Packed` in `selected`, while `rest` keeps the original array and the indices.

    Args:
        pytree: Any tree.
        filter_spec: A spec for what to select, such as a path pattern or a predicate on a leaf.
        replace: What stands in the holes.
        is_leaf: Subtrees for which this is `True` count as leaves.

    Returns:
        The selected half and the rest, which `combine` joins again.

    Examples:
        >>> tfz.partition({"depth": 3, "scale": 2.0}, tfz.is_parameter)
        ({'depth': None, 'scale': 2.0}, {'depth': 3, 'scale': None})
    """
    outline, picks = _resolve(pytree, filter_spec, is_leaf)
    return selected_half(outline, picks, replace), other_half(outline, picks, replace)


def filter(
    pytree: PyTree,
    filter_spec: SpecLike,
    inverse: bool = False,
    replace: Any = None,
    is_leaf: Callable[[Any], bool] | None = None,
) -> PyTree:
    """The first half of `partition`, or with `inverse=True` its second.

    Args:
        pytree: Any tree.
        filter_spec: A spec for what to select, such as a path pattern or a predicate on a leaf.
        inverse: Keep what is not selected.
        replace: What stands in the holes.
        is_leaf: Subtrees for which this is `True` count as leaves.

    Returns:
        A tree with the structure of `pytree`, and holes for what is left out.

    Examples:
        >>> tfz.filter({"a": 1.0, "b": 2.0}, "a")
        {'a': 1.0, 'b': None}
    """
    half = other_half if inverse else selected_half
    return half(*_resolve(pytree, filter_spec, is_leaf), replace)


def _resolve(tree: PyTree, spec: SpecLike, is_leaf: IsLeaf) -> tuple[Outline, list[Pick]]:
    spec = as_spec(spec)
    outline = outline_for(tree, spec, is_leaf)
    return outline, concrete(outline, resolve(outline, spec))


def selected_half(outline: Outline, picks: Sequence[Pick], hole: Any = None) -> PyTree:
    return outline.treedef.unflatten(
        [
            leaf if pick is True else hole if pick is False else Packed(pick.take(leaf))
            for leaf, pick in zip(outline.leaves, picks, strict=True)
        ]
    )


def other_half(outline: Outline, picks: Sequence[Pick], hole: Any = None) -> PyTree:
    return outline.treedef.unflatten(
        [
            hole if pick is True else leaf if pick is False else Remainder(leaf, pick.on_device())
            for leaf, pick in zip(outline.leaves, picks, strict=True)
        ]
    )
