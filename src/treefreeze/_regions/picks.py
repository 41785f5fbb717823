"""Picks: what is selected of one leaf, and their boolean algebra."""

import math
import operator
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Integer

from treefreeze._regions.grid import Grid
from treefreeze._regions.region import Block, Points, Region
from treefreeze._tree.leaves import committed_sharding, is_traced, on_devices, on_host
from treefreeze._types import Operand, Shape

# The whole leaf, none of it, or a part.
Pick = bool | Region
# A traced mask selects elements too, but nothing can be packed by it.
TracedPick = Pick | Bool[Array, "..."]
# While a spec is worked out, parts stay grids, which are cheaper to combine.
Draft = TracedPick | Grid

# By the position of their leaf. One that is missing has nothing picked.
Picks = dict[int, Pick]


def negate(draft: Draft) -> Draft:
    if isinstance(draft, bool):
        return not draft
    return ~as_mask(draft) if is_traced(draft) else _as_grid(draft).inverted()


def both(left: Draft, right: Draft) -> Draft:
    return _merge(left, right, operator.and_, neutral=True)


def either(left: Draft, right: Draft) -> Draft:
    return _merge(left, right, operator.or_, neutral=False)


def to_region(draft: Draft) -> TracedPick:
    """A finished pick: a grid becomes a region or a bool, and anything else stays as it is."""
    return draft.to_region() if isinstance(draft, Grid) else draft


def as_mask(draft: Draft) -> Bool[Array, "..."]:
    """A boolean array that broadcasts to the leaf."""
    pick = to_region(draft)
    return pick.mask() if isinstance(pick, Region) else jnp.asarray(pick)


def take(pick: TracedPick, array: Any) -> Any:
    """The packed form of what is picked of an array. Only a region changes it."""
    return pick.take(array) if isinstance(pick, Region) else array


def put(pick: TracedPick, array: Operand, values: Any) -> Any:
    """The array, with `values` in place of what `take` gives."""
    return pick.put(array, values) if isinstance(pick, Region) else values


def packed_shape(pick: Pick, shape: Shape) -> Shape:
    """The shape of what `take` gives, for an array of `shape`."""
    return pick.packed_shape if isinstance(pick, Region) else shape


def as_argument(pick: Pick | None) -> Any:
    """Put scattered indices on the device, so that compiled code takes them as arguments.

    They may be many, and may change from one selection to the next.
    """
    return pick.on_device() if isinstance(pick, Points) else pick


def intersection(left: Pick, right: Pick) -> Any:
    return to_region(both(left, right))


def union(left: Pick, right: Pick) -> Any:
    return to_region(either(left, right))


def difference(left: Pick, right: Pick) -> Any:
    return to_region(both(left, negate(right)))


def nonempty(picks: Picks) -> Picks:
    return {position: pick for position, pick in picks.items() if pick is not False}


def intersection_by_leaf(left: Picks, right: Picks) -> Picks:
    return nonempty({p: intersection(pick, right.get(p, False)) for p, pick in left.items()})


def union_by_leaf(*operands: Picks) -> Picks:
    result: Picks = {}
    for picks in operands:
        result.update({p: union(result.get(p, False), pick) for p, pick in picks.items()})
    return result


def difference_by_leaf(left: Picks, right: Picks) -> Picks:
    return nonempty({p: difference(pick, right.get(p, False)) for p, pick in left.items()})


def flat_indices(pick: Pick, shape: Shape) -> Integer[np.ndarray, " n"]:
    """The row-major position of each picked element, in the order of the packed form."""
    if isinstance(pick, Points):
        return np.asarray(pick.flat, np.intp)
    if isinstance(pick, Block):
        return np.ravel(np.ravel_multi_index(np.ix_(*map(pick.indices, range(len(shape)))), shape))
    return np.arange(math.prod(shape) if pick else 0)


def from_flat_indices(indices: Integer[np.ndarray, " n"], shape: Shape) -> Pick:
    """The inverse of `flat_indices`."""
    if indices.size in (0, math.prod(shape)):
        return bool(indices.size)
    return Grid.from_index(shape, np.unravel_index(indices, shape)).to_region()


def within(outer: Pick, inner: Pick) -> Pick:
    """The elements of `inner`, which must all be in `outer`, as a pick of `outer`'s packed form."""
    if not isinstance(outer, Region) or not isinstance(inner, Region):
        return inner
    if isinstance(outer, Block) and isinstance(inner, Block):
        block = inner.on_host().within(outer.on_host())
        return block.is_whole or block
    places = np.searchsorted(flat_indices(outer, outer.shape), flat_indices(inner, inner.shape))
    return from_flat_indices(places, outer.packed_shape)


def fingerprint(pick: Pick) -> Hashable:
    """A hashable value that is equal for picks of the same elements."""
    if isinstance(pick, bool):
        return pick
    indices, treedef = jax.tree.flatten(pick)
    return treedef, tuple(np.asarray(line).tobytes() for line in indices)


def _merge(left: Draft, right: Draft, operation: Callable[..., Any], neutral: bool) -> Draft:
    if isinstance(left, bool):
        return right if left is neutral else left
    if isinstance(right, bool):
        return left if right is neutral else right
    if is_traced(left) or is_traced(right):
        with jax.numpy_rank_promotion("allow"):
            return operation(as_mask(left), as_mask(right))
    merged = _as_grid(left).merged(_as_grid(right), operation)
    # An empty result must be `False` at once: later specs are not asked about such a leaf.
    return merged if merged.cells.any() else False


def _as_grid(draft: Any) -> Grid:
    return draft if isinstance(draft, Grid) else Grid.from_region(draft)


def repack(
    shape: Shape, was: Sequence[Pick], old: Operand, now: Sequence[Pick], new: Operand
) -> Operand:
    """`new`, with the values of `old` at each element that both hold.

    Each was packed from an array of `shape`, by its picks in turn. The work is done in NumPy, which
    compiles nothing for a new shape, and leaves the untouched rows of a large table unallocated.
    """
    if list(map(fingerprint, was)) == list(map(fingerprint, now)):
        return old
    was_keys, now_keys = (
        [p.on_host().key() for p in x if isinstance(p, Region)] for x in (was, now)
    )
    full = np.zeros(shape, old.dtype)
    _write(full, now_keys, on_host(new))
    _write(full, was_keys, on_host(old))
    for key in now_keys:
        full = full[key]
    return on_devices(full, committed_sharding(new))


def _write(array: np.ndarray, keys: Sequence[Any], values: np.ndarray) -> None:
    if len(keys) > 1:
        part = array[keys[0]]
        _write(part, keys[1:], values)
        values = part
    array[keys[0] if keys else ...] = values
