"""`partition` and `filter`, which split a tree in two, and `combine`, which undoes that."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from treefreeze._errors import quoted
from treefreeze._regions.picks import Pick
from treefreeze._regions.region import Packed, Region
from treefreeze._specs.coerce import SpecLike, as_spec
from treefreeze._specs.resolve import concrete, outline_for, resolve
from treefreeze._split.split import Rest, combine_split
from treefreeze._tree.flatten import flatten, is_container
from treefreeze._tree.leaves import describe, is_array, is_too_wide, is_traced
from treefreeze._tree.outline import Outline
from treefreeze._types import IsLeaf, PyTree


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Remainder:
    """What `rest` holds for a `Packed` leaf: the original array, and where the values belong."""

    array: Any
    region: Region

    def fill(self, packed: Packed) -> Any:
        """The array with the packed values in their places, and in its own dtype."""
        array, values = self.array, packed.values
        if not is_array(array):
            raise ValueError(f"the unselected half holds {describe(array)}, not its array")
        if tuple(array.shape) != self.region.shape:
            raise ValueError(
                f"the unselected half had shape {self.region.shape}, not {array.shape}"
            )
        if not is_array(values) or tuple(values.shape) != self.region.packed_shape:
            expected = self.region.packed_shape
            raise ValueError(f"the packed values are {describe(values)}, not of shape {expected}")
        if values.dtype != array.dtype and not (is_too_wide(array) and not is_traced(values)):
            if _kind(values.dtype) > _kind(array.dtype):
                raise ValueError(f"{describe(values)} values do not fit in {describe(array)}")
            values = values.astype(jax.dtypes.canonicalize_dtype(array.dtype))
        return self.region.put(array, values)


def _kind(dtype: DTypeLike) -> int:
    kinds = (np.bool_, jnp.integer, jnp.floating, jnp.complexfloating)
    return next(
        (rank for rank, kind in enumerate(kinds) if jnp.issubdtype(dtype, kind)), len(kinds)
    )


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
    return _selected_half(outline, picks, replace), _other_half(outline, picks, replace)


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
    half = _other_half if inverse else _selected_half
    return half(*_resolve(pytree, filter_spec, is_leaf), replace)


def _resolve(tree: PyTree, spec: SpecLike, is_leaf: IsLeaf) -> tuple[Outline, list[Pick]]:
    spec = as_spec(spec)
    outline = outline_for(tree, spec, is_leaf)
    return outline, concrete(outline, resolve(outline, spec))


def _selected_half(outline: Outline, picks: Sequence[Pick], hole: Any = None) -> PyTree:
    return outline.treedef.unflatten(
        [
            leaf if pick is True else hole if pick is False else Packed(pick.take(leaf))
            for leaf, pick in zip(outline.leaves, picks, strict=True)
        ]
    )


def _other_half(outline: Outline, picks: Sequence[Pick], hole: Any = None) -> PyTree:
    return outline.treedef.unflatten(
        [
            hole if pick is True else leaf if pick is False else Remainder(leaf, pick.on_device())
            for leaf, pick in zip(outline.leaves, picks, strict=True)
        ]
    )


def combine(*pytrees: PyTree, is_leaf: Callable[[Any], bool] | None = None) -> PyTree:
    """Undo `split` or `partition`. Frozen elements come back bit for bit.

    Args:
        *pytrees: `params` and `rest` from `split`. Or the halves from `partition`, in any order:
            at each place the first leaf that is not `None` wins.
        is_leaf: For halves, subtrees for which this is `True` count as leaves.

    Returns:
        A plain model, with the original's containers and dtypes, and low-rank parts merged. It is
        differentiable in every argument. To differentiate a function of it, `combined` is faster.

    Raises:
        ValueError: The trees do not belong together.

    Examples:
        >>> params, rest = tfz.split(jnp.arange(4.0), trainable=tfz.index[:2])
        >>> tfz.combine(jax.tree.map(lambda x: x + 10, params), rest).tolist()
        [10.0, 11.0, 2.0, 3.0]
    """
    rests = [tree for tree in pytrees if isinstance(tree, Rest)]
    if not rests or len(rests) == len(pytrees) > 1:
        return _combine_halves(*pytrees, is_leaf=is_leaf)
    if len(pytrees) != 2:
        raise TypeError("combine takes a `Rest` with the `params` of the same split, and no more.")
    [params] = (tree for tree in pytrees if tree is not rests[0])
    return combine_split(params, rests[0])


def _combine_halves(*pytrees: PyTree, is_leaf: Callable[[Any], bool] | None = None) -> PyTree:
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
        return _combine_halves(first, *pytrees[1:], is_leaf=is_leaf)
    merged: list[Any] = []
    try:
        merged.extend(map(_merge, outline.leaves, *others))
    except ValueError as error:
        raise ValueError(f"Cannot combine {quoted(outline.names[len(merged)])}: {error}.") from None
    # Where the first tree has one hole for a whole subtree, halves may lie deeper in the others.
    subtrees = (new for old, new in zip(outline.leaves, merged, strict=True) if old is None)
    tree = outline.treedef.unflatten(merged)
    return _combine_halves(tree, *pytrees[1:]) if any(map(_hides_a_half, subtrees)) else tree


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
    """Join the pieces of one half of a packed leaf, if that half was itself partitioned."""
    if len(pieces) == 1:
        return pieces[0]
    if isinstance(pieces[0], Packed):
        return Packed(_merge(*(piece.values for piece in pieces)))
    region = _combine_halves(*(piece.region for piece in pieces))
    return Remainder(_merge(*(piece.array for piece in pieces)), region)
