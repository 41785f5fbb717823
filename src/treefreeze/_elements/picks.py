"""Picks: what is selected of one leaf, and their boolean algebra."""

import operator
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool

from treefreeze._elements.grid import Grid
from treefreeze._elements.region import Region
from treefreeze._trees.leaves import is_traced

# The whole leaf, none of it, or a part.
Pick = bool | Region
# A traced mask selects elements too, but nothing can be packed by it.
TracedPick = Pick | Bool[Array, "..."]
# While a spec is worked out, parts stay grids, which are cheaper to combine.
Draft = TracedPick | Grid


def negate(draft: Draft) -> Draft:
    if isinstance(draft, bool):
        return not draft
    return ~as_mask(draft) if is_traced(draft) else _as_grid(draft).inverted()


def both(left: Draft, right: Draft) -> Draft:
    return _merge(left, right, operator.and_, neutral=True)


def either(left: Draft, right: Draft) -> Draft:
    return _merge(left, right, operator.or_, neutral=False)


def settle(draft: Draft) -> TracedPick:
    return draft.to_region() if isinstance(draft, Grid) else draft


def as_mask(draft: Draft) -> Bool[Array, "..."]:
    """A boolean array that broadcasts to the leaf."""
    pick = settle(draft)
    return pick.mask() if isinstance(pick, Region) else jnp.asarray(pick)


def take(pick: TracedPick, array: Any) -> Any:
    """The packed form of what is picked of an array. Only a region changes it."""
    return pick.take(array) if isinstance(pick, Region) else array


def put(pick: TracedPick, array: Any, values: Any) -> Any:
    """The array, with `values` in place of what `take` gives."""
    return pick.put(array, values) if isinstance(pick, Region) else values


def fingerprint(pick: Pick) -> Any:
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
