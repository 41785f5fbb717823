"""A region as a small image, without a mask as large as its array."""

import math
from typing import Any

import numpy as np
from jaxtyping import Float, Integer

from treefreeze._elements.region import Block, Region
from treefreeze._trees.leaves import Shape

# Few enough that one cell is several pixels wide, so that a lone selected row still shows.
_CELLS = 48


def fold_point(shape: Shape) -> int:
    """How many leading axes run down the image. The others run across."""
    splits = range(1, len(shape))
    return min(splits, key=lambda k: max(math.prod(shape[:k]), math.prod(shape[k:])), default=0)


def thumbnail(region: Region) -> Float[np.ndarray, "rows columns"]:
    """The selected share of each cell, in a coarse grid over the array."""
    split = fold_point(region.shape)
    down, across = region.shape[:split], region.shape[split:]
    picked = region.on_host()
    if isinstance(picked, Block):
        rows, columns = picked.axes[:split], picked.axes[split:]
        return np.outer(_line(down, rows), _line(across, columns))
    height, width = math.prod(down), math.prod(across)
    row, column = np.divmod(picked.flat.astype(np.int64), width)
    areas = np.outer(np.diff(_edges(height)), np.diff(_edges(width)))
    cells = _cell(row, height) * areas.shape[1] + _cell(column, width)
    return np.bincount(cells, minlength=areas.size).reshape(areas.shape) / areas


def _line(shape: Shape, axes: tuple[Any, ...]) -> Float[np.ndarray, " cells"]:
    """The selected share of each cell along some axes, taken as one."""
    length = math.prod(shape)
    if all(indices is None for indices in axes):
        return np.ones(min(length, _CELLS))
    lines = [np.arange(n) if at is None else at for n, at in zip(shape, axes, strict=True)]
    flat = np.ravel(np.ravel_multi_index(np.ix_(*lines), shape))
    edges = _edges(length)
    return np.diff(np.searchsorted(flat, edges)) / np.diff(edges)


def _edges(length: int) -> Integer[np.ndarray, " edges"]:
    cells = min(length, _CELLS)
    return np.arange(cells + 1) * length // cells


def _cell(indices: Integer[np.ndarray, " n"], length: int) -> Integer[np.ndarray, " n"]:
    return np.searchsorted(_edges(length), indices, side="right") - 1
