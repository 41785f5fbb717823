"""Set algebra on an array's elements, without a mask as large as the array."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jaxtyping import Bool, Integer

from treefreeze._regions.region import Block, Points, Region
from treefreeze._types import Shape

_NO_MARKS = np.zeros(0, np.intp)


@dataclasses.dataclass(frozen=True, eq=False)
class Grid:
    """A boolean mask in which all the rows that nothing has singled out share one row.

    Eight rows of a 50,000 x 768 table are 9 x 1 cells.

    Attributes:
        shape: The array's shape.
        marks: For each axis, the ascending indices that have a cell of their own.
        cells: Along each axis, one entry for each mark, and a last one for any other index.
    """

    shape: Shape
    marks: tuple[Integer[np.ndarray, " _"], ...]
    cells: Bool[np.ndarray, "..."]

    @classmethod
    def from_mask(cls, shape: Shape, mask: Bool[np.ndarray, "..."]) -> "Grid":
        """The elements where `mask`, which broadcasts to `shape`, is true."""
        cells = mask.reshape((1,) * (len(shape) - mask.ndim) + mask.shape)
        return cls(shape, tuple(np.arange(n) if n > 1 else _NO_MARKS for n in cells.shape), cells)

    @classmethod
    def from_index(cls, shape: Shape, key: tuple[Any, ...]) -> "Grid":
        """The elements of `array[key]`.

        Raises:
            IndexError: NumPy refuses this key for this shape.
        """
        empty = np.broadcast_to(False, shape)[key].size == 0
        if empty:
            return cls.from_mask(shape, np.array(False))
        marks, cell_key = [], []
        for item, length in zip(_one_for_each_axis(key, len(shape)), shape, strict=True):
            if isinstance(item, slice):
                whole = len(range(length)[item]) == length
                marks.append(_NO_MARKS if whole else np.sort(np.arange(*item.indices(length))))
                cell_key.append(slice(None if whole else len(marks[-1])))
            else:
                indices = item.astype(np.intp) % length
                marks.append(np.unique(indices))
                cell_key.append(np.searchsorted(marks[-1], indices))
        cells = np.zeros([min(len(m) + 1, n) for m, n in zip(marks, shape, strict=True)], bool)
        cells[tuple(cell_key)] = True
        return cls(shape, tuple(marks), cells)

    @classmethod
    def from_region(cls, region: Region) -> "Grid":
        return cls.from_index(region.shape, region.on_host().key())

    def inverted(self) -> "Grid":
        return dataclasses.replace(self, cells=np.asarray(~self.cells))

    def merged(self, other: "Grid", operation: Callable[[Any, Any], Any]) -> "Grid":
        """Apply an elementwise boolean `operation` to two grids of one shape."""
        marks = tuple(map(np.union1d, self.marks, other.marks))
        cells = np.asarray(operation(self._cells_for(marks), other._cells_for(marks)))
        return dataclasses.replace(self, marks=marks, cells=cells)

    def to_region(self) -> Region | bool:
        """The same elements as a region, or a bool if they are all of the array or none."""
        count = np.count_nonzero(self.cells)
        if count in (0, self.cells.size):
            return bool(count)
        axes = range(len(self.shape))
        used: list[Any] = [
            self.cells.any(tuple(other for other in axes if other != axis)) for axis in axes
        ]
        lines: list[Any] = [
            None if used[axis].all() else self._indices(axis, used[axis]) for axis in axes
        ]
        if count == math.prod(np.count_nonzero(line) for line in used):
            return Block(self.shape, jax.tree.map(_compact, tuple(lines)))
        lines = [np.arange(self.shape[a]) if lines[a] is None else lines[a] for a in axes]
        inside = np.nonzero(self._cells_at(lines))
        coordinates = tuple(line[at] for line, at in zip(lines, inside, strict=True))
        return Points(self.shape, _compact(np.ravel(np.ravel_multi_index(coordinates, self.shape))))

    def _indices(self, axis: int, used: Bool[np.ndarray, " cells"]) -> Integer[np.ndarray, " _"]:
        """The indices along `axis` that the `used` cells stand for."""
        marks = self.marks[axis]
        if used[len(marks) :].any():
            return np.delete(np.arange(self.shape[axis]), marks[~used[: len(marks)]])
        return marks[used[: len(marks)]]

    def _cells_at(self, lines: Sequence[np.ndarray]) -> Bool[np.ndarray, "..."]:
        """The mask at the product of one line of indices for each axis."""
        cells = self.cells
        for axis, (marks, line) in enumerate(zip(self.marks, lines, strict=True)):
            own = np.where(np.isin(line, marks), np.searchsorted(marks, line), len(marks))
            cells = cells.take(own, axis)
        return cells

    def _cells_for(self, marks: Sequence[np.ndarray]) -> Bool[np.ndarray, "..."]:
        """The cells that this mask would have with more marks."""
        pairs = zip(marks, self.shape, strict=True)
        return self._cells_at([np.append(m, -1) if len(m) < n else m for m, n in pairs])


def _one_for_each_axis(key: tuple[Any, ...], rank: int) -> list[Any]:
    """A valid NumPy index as exactly one slice or integer array for each axis."""
    items = []
    for item in key:
        if item is Ellipsis or isinstance(item, slice):
            items.append(item)
        elif item is not None:
            array = np.asarray(item)
            if array.dtype != bool:
                items.append(array)
            elif array.ndim:
                items.extend(array.nonzero())
    gap = next((i for i, item in enumerate(items) if item is Ellipsis), len(items))
    before, after = items[:gap], items[gap + 1 :]
    return [*before, *[slice(None)] * (rank - len(before) - len(after)), *after]


def _compact(indices: Integer[np.ndarray, " n"]) -> Integer[np.ndarray, " n"]:
    """Ascending indices as read-only 32-bit integers, if they fit."""
    fits = indices[-1] <= np.iinfo(np.int32).max
    if not fits and jax.dtypes.canonicalize_dtype(np.int64) != np.int64:
        raise OverflowError("its positions do not fit in 32 bits; turn on `jax_enable_x64`")
    result = indices.astype(np.int32 if fits else np.int64)
    result.flags.writeable = False
    return result
