"""Specs that select elements within arrays."""

import abc
import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any, Final

import numpy as np
from jaxtyping import ArrayLike

from treefreeze._errors import SelectionError, quoted
from treefreeze._regions.grid import Grid
from treefreeze._regions.picks import Draft
from treefreeze._specs.order import Index, may_reorder
from treefreeze._specs.predicates import call_on
from treefreeze._specs.spec import Query, Spec, display_name
from treefreeze._tree.flatten import flatten
from treefreeze._tree.leaves import broadcasts, describe, is_array, is_traced, on_host
from treefreeze._types import Shape


class _DoesNotApply(Exception):
    """The spec cannot apply to a leaf. The text says why."""


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class _Elements(Spec):
    """Holds arrays, yet compares by value, so that an equal spec reuses a compilation."""

    source: Any

    @abc.abstractmethod
    def _pick_in(self, shape: Shape, query: Query, position: int) -> Draft: ...

    def _pick(self, query: Query) -> list[Draft]:
        picks: list[Draft] = []
        for position in query.positions:
            leaf = query.outline.leaves[position]
            try:
                pick = (
                    self._pick_in(tuple(leaf.shape), query, position) if is_array(leaf) else False
                )
            except _DoesNotApply as misfit:
                raise SelectionError(
                    f"{self!r} does not fit {quoted(query.outline.names[position])}, of shape "
                    f"{tuple(leaf.shape)}: {misfit}.\n  To apply it to some leaves only, write "
                    '`path("...") & ...`.'
                ) from None
            picks.append(False if isinstance(pick, Grid) and not pick.cells.any() else pick)
        return picks

    @functools.cached_property
    def _identity(self) -> Any:
        return hashable(self.source)

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and self._identity == other._identity  # pyright: ignore

    def __hash__(self) -> int:
        return hash(self._identity)


def hashable(value: Any) -> Any:
    if isinstance(value, tuple):
        return tuple(map(hashable, value))
    if isinstance(value, slice):
        return slice, value.start, value.stop, value.step
    if isinstance(value, np.ndarray):
        return value.dtype, value.shape, value.tobytes()
    return id(value) if is_traced(value) else value


def _snapshot(value: Any) -> np.ndarray:
    """A copy that later changes to the caller's array cannot reach."""
    array = np.array(on_host(value))
    array.flags.writeable = False
    return array


class _ByIndex(_Elements):
    def _pick_in(self, shape: Shape, query: Query, position: int) -> Draft:
        try:
            return Grid.from_index(shape, self.source)
        except (IndexError, TypeError, ValueError) as error:
            raise _DoesNotApply(str(error).rstrip(". ")) from None

    @property
    def _has_order(self) -> bool:
        return any(map(may_reorder, self.source))

    def _indices(self, query: Query) -> Iterator[tuple[int, Index]]:
        if self._has_order:
            yield from ((position, Index(self.source)) for position in query.positions)

    def __repr__(self) -> str:
        return f"index[{', '.join(map(_show_index, self.source)) or '()'}]"


def _show_index(item: Any) -> str:
    if isinstance(item, slice):
        bounds = [item.start, item.stop] + ([] if item.step is None else [item.step])
        return ":".join("" if bound is None else str(bound) for bound in bounds)
    if isinstance(item, np.ndarray):
        return repr(item.tolist()) if item.size <= 8 else describe(item)
    return "..." if item is Ellipsis else repr(item)


class Indexer:
    """The type of `index`."""

    def __getitem__(self, key: Any) -> Spec:
        return _ByIndex(tuple(map(_index_item, key if isinstance(key, tuple) else (key,))))

    def __repr__(self) -> str:
        return "index"


def _index_item(item: Any) -> Any:
    bounds = (item.start, item.stop, item.step) if isinstance(item, slice) else ()
    if any(map(is_traced, flatten((item, bounds))[0])):
        raise SelectionError(
            "index[...] needs concrete indices, and these are traced. Build the spec outside "
            "`jit`, or pass a traced boolean array to `mask`."
        )
    if isinstance(item, slice):
        return slice(*(bound.item() if is_array(bound) else bound for bound in bounds))
    if item is None or item is Ellipsis:
        return item
    array = _snapshot(item)
    return array.astype(int) if array.size == 0 and not is_array(item) else array


index: Final[Indexer] = Indexer()
"""Select elements of arrays by NumPy indexing: `index[-8:]`, `index[:, [0, 3]]`.

Each element counts once, in ascending order; only `tied` and `derived` take them in NumPy's. An
integer out of range raises `SelectionError`; slices stop at the array's edge, as in NumPy.
"""


class _ByMask(_Elements):
    def _pick_in(self, shape: Shape, query: Query, position: int) -> Draft:
        found = (
            call_on(self, self.source, query, position) if callable(self.source) else self.source
        )
        found: Any = found if is_traced(found) else on_host(found)
        if found.dtype != np.bool_:
            raise _DoesNotApply(
                f"the mask, of shape {found.shape}, is {found.dtype} and must be boolean, "
                "such as `m != 0`"
            )
        if not broadcasts(found.shape, shape):
            raise _DoesNotApply(f"a mask of shape {found.shape} does not broadcast to it")
        if is_traced(found):
            return found.reshape((1,) * (len(shape) - found.ndim) + found.shape)
        return Grid.from_mask(shape, np.asarray(found))

    def __repr__(self) -> str:
        return f"mask({(display_name if callable(self.source) else describe)(self.source)})"


def mask(m: ArrayLike | list[Any] | tuple[Any, ...] | Callable[[Any], Any]) -> Spec:
    """Select the elements of arrays at which a boolean mask is `True`.

    Args:
        m: A boolean array that broadcasts to each leaf, or a function from the leaf to one. It may
            be traced wherever no shape depends on it: in `stop_gradient`, `pin` and `filter_grad`.

    Returns:
        A spec for every array that it is asked about. For some only, write `path(...) & mask(m)`.

    Examples:
        >>> tfz.select(jnp.array([0.5, -3.0, 2.0]), tfz.mask(lambda w: abs(w) > 1)).size
        2
    """
    return _ByMask(m if callable(m) or is_traced(m) else _snapshot(m))
