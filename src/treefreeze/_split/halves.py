"""The two halves of a partly selected leaf."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from treefreeze._errors import quoted
from treefreeze._regions.region import Region
from treefreeze._tree.flatten import PyTree, flatten, is_container
from treefreeze._tree.leaves import describe, is_array, is_too_wide, is_traced
from treefreeze._tree.outline import Outline


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Packed:
    """The selected elements of a partly selected leaf, as `partition` returns them.

    It is a pytree node with one leaf, so an optimiser's state is as small as the selection, and
    mixing it with a full-shape array fails rather than broadcasts.

    Attributes:
        values: The elements. Whole rows, columns or layers keep the leaf's rank; any other
            selection is a vector in row-major order.

    Examples:
        >>> selected, _ = tfz.partition(jnp.zeros((100, 4)), tfz.index[-8:])
        >>> selected.values.shape
        (8, 4)
    """

    __module__ = "treefreeze"

    values: Any


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Remainder:
    """The other half: the original array, and where the packed values belong in it."""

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


def _kind(dtype: Any) -> int:
    kinds = (np.bool_, jnp.integer, jnp.floating, jnp.complexfloating)
    return next(
        (rank for rank, kind in enumerate(kinds) if jnp.issubdtype(dtype, kind)), len(kinds)
    )


_HALVES = (Packed, Remainder)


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
