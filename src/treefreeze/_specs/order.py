"""The order in which NumPy gives the elements of an index, which a pick forgets."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Integer

from treefreeze._regions.grid import Grid
from treefreeze._regions.picks import Pick, flat_indices, packed_shape
from treefreeze._types import Shape

# Row-major positions in a leaf.
Positions = Integer[np.ndarray, "..."]


class Ambiguous(Exception):
    """A spec gives its elements no one order. The text says why."""


class Index(NamedTuple):
    """An `index[...]` through which a spec reaches a leaf.

    Attributes:
        key: What stands in the brackets.
        is_joined: Whether a `|` adds other elements of that leaf to it.
    """

    key: tuple[Any, ...]
    is_joined: bool = False

    def is_plain(self, shape: Shape) -> bool:
        """Whether it gives the packed form, but for axes of length 1."""
        # The two ends of each slice show its direction, so a large table costs nothing.
        if not is_ascending(_positions(self.key, shape, ends_only=True)):
            return False
        if sum(np.ndim(item) for item in self.key if isinstance(item, np.ndarray)) <= 1:
            return True
        packed = packed_shape(Grid.from_index(shape, self.key).to_region(), shape)
        return squeezed(np.broadcast_to(False, shape)[self.key].shape) == squeezed(packed)

    def ordered_axes(self, shape: Shape) -> set[int]:
        """The axes for which it spells out an order, by a list or by a negative step."""
        return {
            axis
            for axis, item, is_mask in _by_axis(self.key, len(shape))
            if axis is not None and not is_mask and may_reorder(item)
        }


def may_reorder(item: Any) -> bool:
    """Whether this part of an index can give it another order or shape than the packed form's."""
    if isinstance(item, slice):
        return isinstance(item.step, int) and item.step < 0
    return isinstance(item, np.ndarray) and item.size > 1


def is_ascending(positions: Positions) -> bool:
    return bool(np.all(np.diff(positions.ravel()) > 0))


def squeezed(shape: Shape) -> Shape:
    return tuple(length for length in shape if length != 1)


def order_of(indices: Sequence[Index], pick: Pick, shape: Shape) -> Positions | None:
    """The elements of `pick`, as `indices` give them. `None` if that is the packed form.

    Raises:
        Ambiguous: The indices do not agree on an order.
    """
    orders = [
        None if index.is_plain(shape) else _remaining(_positions(index.key, shape), pick, shape)
        for index in indices
    ]
    given = [pair for pair in zip(indices, orders, strict=True) if pair[1] is not None]
    unsorted: list[Any] = [pair for pair in given if not is_ascending(pair[1])]  # pyright: ignore
    if not unsorted:
        whole: list[Any] = [order for index, order in given if not index.is_joined]
        shapes = {squeezed(order.shape) for order in whole}
        is_reshaped = len(shapes) == 1 and shapes != {squeezed(packed_shape(pick, shape))}
        return whole[0] if is_reshaped else None
    if any(index.is_joined for index, _ in unsorted):
        raise Ambiguous("`|` joins other elements to an index that does not ascend")
    first, result = unsorted[0]
    for index, order in zip(indices, orders, strict=True):
        if order is None or is_ascending(order):
            agrees = not index.ordered_axes(shape) & first.ordered_axes(shape)
        else:
            agrees = np.array_equal(order.squeeze(), result.squeeze())
        if not agrees:
            raise Ambiguous("two of its indices give them in different orders")
    return result


def _by_axis(key: tuple[Any, ...], rank: int) -> list[tuple[int | None, Any, bool]]:
    """A valid index with an item for each axis: its axis, the item, and whether it was a mask.

    Items that take no axis stay, since they decide where NumPy puts the axes of index arrays.
    """
    items: list[tuple[bool, Any, bool]] = []
    for item in key:
        is_mask = isinstance(item, np.ndarray) and item.dtype == bool
        if is_mask and item.ndim:
            items += [(True, line, True) for line in item.nonzero()]
        else:
            items.append((not (is_mask or item is None or item is Ellipsis), item, is_mask))
    gap = next((i for i, (_, item, _) in enumerate(items) if item is Ellipsis), len(items))
    items[gap:gap] = [(True, slice(None), False)] * (rank - sum(takes for takes, *_ in items))
    axes = iter(range(rank))
    return [(next(axes) if takes else None, item, is_mask) for takes, item, is_mask in items]


def _positions(key: tuple[Any, ...], shape: Shape, *, ends_only: bool = False) -> Positions:
    """`np.arange(size).reshape(shape)[key]`, without an array of that size."""
    lines, small_key = [], []
    for axis, item, _ in _by_axis(key, len(shape)):
        if axis is None:
            small_key.append(item)
        elif isinstance(item, slice):
            span = range(shape[axis])[item]
            is_cut = ends_only and len(span) > 2
            lines.append(np.array([span[0], span[-1]]) if is_cut else np.arange(*_ends(span)))
            small_key.append(slice(None))
        else:
            wrapped = item.astype(np.intp) % shape[axis]
            lines.append(np.unique(wrapped))
            small_key.append(np.searchsorted(lines[-1], wrapped))
    small_shape, total = tuple(map(len, lines)), 0
    for axis, line in enumerate(np.ix_(*lines)):
        steps = line * math.prod(shape[axis + 1 :])
        total = total + np.broadcast_to(steps, small_shape)[tuple(small_key)]
    return np.asarray(total)


def _ends(span: range) -> tuple[int, int, int]:
    return span.start, span.stop, span.step


def _remaining(order: Positions, pick: Pick, shape: Shape) -> Positions:
    """What `pick` leaves of `order`. That keeps its axes if it loses only whole rows or columns."""
    if pick is True or (kept := np.isin(order, flat_indices(pick, shape))).all():
        return order
    axes = range(order.ndim)
    lines = [np.flatnonzero(kept.any(tuple(a for a in axes if a != axis))) for axis in axes]
    is_block = math.prod(map(len, lines)) == np.count_nonzero(kept)
    return order[np.ix_(*lines)] if is_block and order.ndim else order[kept]
