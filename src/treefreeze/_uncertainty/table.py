"""The text of an `Uncertainty`."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from treefreeze._errors import printable
from treefreeze._uncertainty.derivatives import Matrix

MOST_ROWS = 100
_STRONG, _MOST_PAIRS = 0.5, 10


class Row(NamedTuple):
    name: str
    value: float
    error: float
    remarks: Sequence[str]


def rows_text(rows: Sequence[Row]) -> Iterator[str]:
    cells = [(printable(row.name), *_rounded(row.value, row.error)) for row in rows]
    name, value, error = (max(map(len, column)) for column in zip(*cells, strict=True))
    for (a, b, c), row in zip(cells, rows, strict=True):
        yield f"{a:{name}}  {b:>{value}} ± {c:{error}}  {', '.join(row.remarks)}".rstrip()


def _rounded(value: float, error: float) -> tuple[str, str]:
    """The error to two digits, and the value to the same place."""
    if not (0 < error < math.inf and math.isfinite(value)):
        return f"{value:.6g}", f"{error:g}"
    place, size = math.floor(math.log10(float(f"{error:.1e}"))) - 1, max(abs(value), error)
    if size >= 1e-4 and place <= 0:
        return f"{value:.{-place}f}", f"{error:.{-place}f}"
    digits = math.floor(math.log10(abs(value))) - place if value else 0
    return f"{value:.{min(max(digits, 0), 16)}e}", f"{error:.1e}"


def correlations_text(names: Sequence[str], correlation: Matrix) -> Iterator[str]:
    sizes = np.triu(np.nan_to_num(abs(correlation)), 1)
    pairs = sorted(np.argwhere(sizes >= _STRONG).tolist(), key=lambda pair: -sizes[*pair])
    if pairs:
        yield "Strong correlations:"
    for i, j in pairs[:_MOST_PAIRS]:
        yield f"  {correlation[i, j]:+.3f}  {printable(names[i])} and {printable(names[j])}"
    if len(pairs) > _MOST_PAIRS:
        yield f"  and {len(pairs) - _MOST_PAIRS:,} more"
