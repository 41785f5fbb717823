"""Sorting a call's leaves into traced and static ones, fast enough to do on every call."""

import dataclasses
import operator
import struct
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from treefreeze._specs.spec import Spec
from treefreeze._trees.leaves import NUMBERS, NUMPY, is_array, is_traced


def picker(positions: Sequence[int]) -> Callable[[Sequence[Any]], tuple[Any, ...]]:
    """`operator.itemgetter`, but always giving a tuple."""
    if len(positions) > 1:
        return operator.itemgetter(*positions)
    return lambda items: tuple([items[position] for position in positions])


def is_dynamic(leaf: Any) -> bool:
    """Whether compiled code takes or returns this leaf. A `ShapeDtypeStruct` has no values."""
    return is_traced(leaf) or (is_array(leaf) and not isinstance(leaf, jax.ShapeDtypeStruct))


class Layout:
    """Which leaves are traced. It depends only on their types, so it is worked out once.

    Attributes:
        traced: The positions of the traced leaves.
        static: The positions of the others.
        arrays: Picks the traced leaves out of all.
        key: Equal for two layouts that can share compiled code.
    """

    def __init__(self, leaves: Sequence[Any], numbers: Sequence[int]) -> None:
        also = set(numbers)
        flags = [is_dynamic(x) or p in also for p, x in enumerate(leaves)]
        self.traced = [position for position, flag in enumerate(flags) if flag]
        self.static = [position for position, flag in enumerate(flags) if not flag]
        self.arrays = picker(self.traced)
        self._statics = picker(self.static)
        statics = self._statics(leaves)
        # 1, 1.0 and True are equal and hash alike, but trace to different programs.
        self.key = bytes(flags), tuple(map(type, statics))
        self._needs_bits = any(
            isinstance(x, (float, complex, *NUMPY)) or _is_record(x) for x in statics
        )

    def statics(self, leaves: Sequence[Any]) -> tuple[Any, ...]:
        """A key for each static leaf."""
        statics = self._statics(leaves)
        return tuple(map(_bits, statics)) if self._needs_bits else statics


_LAYOUTS: dict[Any, Layout] = {}
_MAX_LAYOUTS = 1024


def layout_of(leaves: Sequence[Any], numbers: tuple[int, ...] = ()) -> Layout:
    """The layout in which arrays are traced, and the leaves at positions `numbers` too."""
    kinds = tuple(map(type, leaves))
    if (layout := _LAYOUTS.get((kinds, numbers))) is not None:
        return layout
    if any(issubclass(kind, np.ndarray) for kind in set(kinds)):
        # This one type covers both numbers, which are traced, and strings, which are not.
        kinds = tuple(
            [(type(x), x.dtype) if isinstance(x, np.ndarray) else type(x) for x in leaves]
        )
        if (layout := _LAYOUTS.get((kinds, numbers))) is not None:
            return layout
    if len(_LAYOUTS) >= _MAX_LAYOUTS:
        _LAYOUTS.clear()
    layout = _LAYOUTS[kinds, numbers] = Layout(leaves, numbers)
    return layout


def _bits(leaf: Any) -> Any:
    """By `==`, 0.0 is -0.0 and a NaN is not itself."""
    if isinstance(leaf, NUMPY):
        if leaf.dtype.hasobject:
            return leaf.shape, tuple((type(item), _bits(item)) for item in leaf.ravel())
        return leaf.shape, leaf.dtype, leaf.tobytes()
    if isinstance(leaf, float | complex):
        return struct.pack("dd", leaf.real, leaf.imag)
    return (leaf, _numbers_in(leaf)) if _is_record(leaf) else leaf


def _is_record(value: Any) -> bool:
    """Whether this compares by its contents, as a frozen dataclass of settings does."""
    kind = type(value)
    holds = dataclasses.is_dataclass(kind) or issubclass(kind, tuple | frozenset)
    return holds and kind.__hash__ is not object.__hash__ and not issubclass(kind, Spec)


def _numbers_in(value: Any) -> Any:
    """The type and bits of each number in a record."""
    if not _is_record(value):
        return (type(value), _bits(value)) if isinstance(value, (*NUMBERS, np.generic)) else None
    if isinstance(value, tuple | frozenset):
        return (tuple if isinstance(value, tuple) else frozenset)(map(_numbers_in, value))
    fields = (field for field in dataclasses.fields(value) if field.compare)
    return tuple(_numbers_in(getattr(value, field.name, None)) for field in fields)
