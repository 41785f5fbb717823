"""The forms in which a trainer's arrays wait between steps, chosen to make a step cheap."""

import collections
import dataclasses
import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from treefreeze._elements.bits import integers_for
from treefreeze._elements.picks import Pick, put
from treefreeze._elements.region import Block
from treefreeze._trees.leaves import Shape, committed_sharding

_SMALL = 1024  # elements; a larger array costs more to copy than to pass
_FEWEST, _MOST = 8, 48  # arrays in a bundle; XLA is slow to compile a longer one


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class _Deferred:
    """An array, and new values for a block of it that the next step writes before anything else.

    XLA copies a whole array to change a block, unless every read of it is known to come before the
    write or after it. Only a write that comes first has that order for any loss. A narrow float
    waits as integers, because that is how `put` writes it.
    """

    array: Any
    values: Any
    block: Block = dataclasses.field(metadata={"static": True})


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class _Bundle:
    """Small arrays from some positions of a list, end to end in one vector.

    Each buffer that goes through a jitted call costs about a microsecond. In a small model that
    is most of a step's time, and two thirds of the buffers are the optimiser's.
    """

    values: Any
    positions: tuple[int, ...] = dataclasses.field(metadata={"static": True})
    shapes: tuple[Shape, ...] = dataclasses.field(metadata={"static": True})


def defer(pick: Pick, array: Any, values: Any) -> Any:
    """`put`, left for `fetch` to do if the pick is a block."""
    if not isinstance(pick, Block):
        return put(pick, array, values)
    integers = integers_for(array.dtype)
    return _Deferred(array if integers is None else _as(array, integers), values, pick)


def defer_blocks(arrays: list[Any], picks: Sequence[Pick]) -> None:
    """Give plain trained arrays, in place, the form in which a step returns them."""
    for i, pick in enumerate(picks):
        if isinstance(pick, Block):
            arrays[i] = defer(pick, arrays[i], pick.take(arrays[i]))


def tie(arrays: Sequence[Any]) -> list[Any]:
    """`arrays`, with small ones of a dtype taken out and put at the end in bundles."""
    small: dict[Any, list[int]] = collections.defaultdict(list)
    for position, array in enumerate(arrays):
        if array.dtype in (jnp.float32, jnp.float64) and 0 < array.size <= _SMALL:
            small[array.dtype].append(position)
    loose, bundles = dict(enumerate(arrays)), []
    for positions in small.values():
        for start in range(0, len(positions) - _FEWEST + 1, _MOST):
            group = tuple(positions[start : start + _MOST])
            members = [loose.pop(position) for position in group]
            bundles.append(_Bundle(_join(members), group, tuple(x.shape for x in members)))
    return [*loose.values(), *bundles]


def fetch(items: Sequence[Any]) -> list[Any]:
    """The plain arrays, in their first order, from a list that may hold either form."""
    loose, tied = [], {}
    for item in items:
        if isinstance(item, _Bundle):
            tied.update(zip(item.positions, _split(item.values, item.shapes), strict=True))
        elif isinstance(item, _Deferred):
            loose.append(item.block.put(_as(item.array, item.values.dtype), item.values))
        else:
            loose.append(item)
    supply = iter(loose)
    return [tied[p] if p in tied else next(supply) for p in range(len(loose) + len(tied))]


def unstore(items: list[Any]) -> None:
    """`fetch` in place. It writes one array at a time, so that each old one can be freed."""
    for i, item in enumerate(items):
        if isinstance(item, _Deferred):
            [items[i]] = fetch([item])
    items[:] = fetch(items)


def stand_in(item: Any) -> Any:
    """Something with the shape, dtype and place of a trained array, found without reading it."""
    if not isinstance(item, _Deferred):
        return item
    sharding = committed_sharding(item.values)
    return jax.ShapeDtypeStruct(item.block.shape, item.values.dtype, sharding=sharding)


def _as(array: Any, dtype: Any) -> Any:
    return array if array.dtype == dtype else jax.lax.bitcast_convert_type(array, dtype)


@functools.partial(jax.jit, inline=True)
def _join(arrays: list[Any]) -> Any:
    return jnp.concatenate([array.ravel() for array in arrays])


@functools.partial(jax.jit, inline=True, static_argnums=1)
def _split(values: Any, shapes: tuple[Shape, ...]) -> list[Any]:
    edges = itertools.pairwise(itertools.accumulate(map(math.prod, shapes), initial=0))
    return [values[a:b].reshape(shape) for (a, b), shape in zip(edges, shapes, strict=True)]
