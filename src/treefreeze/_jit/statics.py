"""Sorting a call's leaves into traced and static ones, fast enough to do on every call."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from treefreeze._trees.leaves import is_array, is_traced
from treefreeze._trees.skeleton import is_own_key, static_key


def picker(positions: Sequence[int]) -> Callable[[Sequence[Any]], tuple[Any, ...]]:
    """`operator.itemgetter`, but always giving a tuple."""
    if len(positions) > 1:
        return operator.itemgetter(*positions)
    return lambda items: tuple([items[position] for position in positions])


def is_dynamic(leaf: Any) -> bool:
    """Whether compiled code takes or returns this leaf. A `ShapeDtypeStruct` has no values."""
    return is_traced(leaf) or (is_array(leaf) and not isinstance(leaf, jax.ShapeDtypeStruct))


class LeafKinds:
    """Which leaves are traced. It depends only on their types, so it is worked out once.

    Attributes:
        traced: The positions of the traced leaves.
        static: The positions of the others.
        arrays: Picks the traced leaves out of all.
        key: Equal for two calls that can share compiled code.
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
        self._are_own_keys = all(map(is_own_key, statics))

    def statics(self, leaves: Sequence[Any]) -> tuple[Any, ...]:
        """A key for each static leaf."""
        statics = self._statics(leaves)
        return statics if self._are_own_keys else tuple(map(static_key, statics))


_KNOWN: dict[Any, LeafKinds] = {}
_MAX_KNOWN = 1024


def leaf_kinds(leaves: Sequence[Any], numbers: tuple[int, ...] = ()) -> LeafKinds:
    """Which leaves are traced: the arrays, and those at the positions `numbers` too."""
    types = tuple(map(type, leaves))
    if (kinds := _KNOWN.get((types, numbers))) is not None:
        return kinds
    if any(issubclass(each, np.ndarray) for each in set(types)):
        # This one type covers both numbers, which are traced, and strings, which are not.
        types = tuple(
            [(type(x), x.dtype) if isinstance(x, np.ndarray) else type(x) for x in leaves]
        )
        if (kinds := _KNOWN.get((types, numbers))) is not None:
            return kinds
    if len(_KNOWN) >= _MAX_KNOWN:
        _KNOWN.clear()
    kinds = _KNOWN[types, numbers] = LeafKinds(leaves, numbers)
    return kinds
