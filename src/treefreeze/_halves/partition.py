"""Splitting a tree in two, and putting it together again."""

from collections.abc import Callable, Sequence
from typing import Any

from treefreeze._elements.picks import Pick
from treefreeze._errors import quoted
from treefreeze._halves.packed import Packed, Remainder
from treefreeze._specs.coerce import SpecLike, as_spec
from treefreeze._specs.resolve import concrete, outline_for, resolve
from treefreeze._trees.flatten import IsLeaf, PyTree, flatten, is_container
from treefreeze._trees.outline import Outline

_HALVES = (Packed, Remainder)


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


def combine_halves(*pytrees: PyTree, is_leaf: Callable[[Any], bool] | None = None) -> PyTree:
    """`combine` for the halves from `partition`: the first leaf that is not `None` wins."""
    if not pytrees:
        raise TypeError("combine() needs at least one tree.")
    stop = _is_hole_or_half if is_leaf is None else lambda x: _is_hole_or_half(x) or is_leaf(x)
    outline = Outline(pytrees[0], stop)
    emptied: list[Any] = []
    others = [
        outline.counterparts(tree, f"pytrees[{i}]", same_statics=True, emptied=emptied)
        for i, tree in enumerate(pytrees)
        if i
    ]
    if ids := set(map(id, emptied)):
        nodes, treedef = flatten(pytrees[0], lambda x: id(x) in ids or stop(x))
        first = treedef.unflatten([None if id(node) in ids else node for node in nodes])
        return combine_halves(first, *pytrees[1:], is_leaf=is_leaf)
    merged: list[Any] = []
    try:
        merged.extend(map(_merge, outline.leaves, *others))
    except ValueError as error:
        raise ValueError(f"Cannot combine {quoted(outline.names[len(merged)])}: {error}.") from None
    # Where the first tree has one hole for a whole subtree, halves may lie deeper in the others.
    subtrees = (new for old, new in zip(outline.leaves, merged, strict=True) if old is None)
    tree = outline.treedef.unflatten(merged)
    return combine_halves(tree, *pytrees[1:]) if any(map(_hides_a_half, subtrees)) else tree


def _is_hole_or_half(value: Any) -> bool:
    return value is None or type(value) in _HALVES


def _hides_a_half(value: Any) -> bool:
    if type(value) in _HALVES or not is_container(value):
        return False
    return any(type(x) in _HALVES for x in flatten(value, _is_hole_or_half)[0])


def _merge(*candidates: Any) -> Any:
    for first in candidates:
        if first is not None:
            return _join(candidates) if type(first) in _HALVES else first
    return None


def _join(candidates: Sequence[Any]) -> Any:
    packed = [value for value in candidates if isinstance(value, Packed)]
    remainders = [value for value in candidates if isinstance(value, Remainder)]
    if packed and remainders:
        return _reunite(remainders).fill(_reunite(packed))
    halves = packed or remainders
    if len(halves) > 1 and any(map(_was_split_again, halves)):
        return _reunite(halves)
    missing = "`rest`" if packed else "`selected`"
    raise ValueError(f"it is half of a packed leaf; also pass the {missing} that `partition` gave")


def _was_split_again(half: Packed | Remainder) -> bool:
    return _is_hole_or_half(half.values if isinstance(half, Packed) else half.array)


def _reunite(pieces: list[Any]) -> Any:
    """One half of a packed leaf, from the pieces into which it may have been split again."""
    if len(pieces) == 1:
        return pieces[0]
    if isinstance(pieces[0], Packed):
        return Packed(_merge(*(piece.values for piece in pieces)))
    region = combine_halves(*(piece.region for piece in pieces))
    return Remainder(_merge(*(piece.array for piece in pieces)), region)
