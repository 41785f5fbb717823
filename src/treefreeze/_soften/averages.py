"""Going through every combination of a value's steps, a bounded number of elements at a time."""

import bisect
import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from treefreeze._soft import windows
from treefreeze._soften.draws import UNIFORM, Draw, combinations, joint_weight
from treefreeze._soften.values import Cache, Rounded, Steps, as_float, is_float, type_of_mean
from treefreeze._tree.leaves import at_least_float32
from treefreeze._types import PyTree

_UNROLLED = 8  # combinations
_MOST_COMBINATIONS, _MOST_DRAWS = 2**19, 10

# From a total, and the weights and values of some combinations along a new first axis, to a total.
Accumulate = Callable[[Array, Array, PyTree], Array]


class TooManyCombinations(Exception):
    """Its text says how many there are."""


def mean(value: Rounded, cache: Cache) -> Array:
    """The weighted mean over all steps, as floats."""
    pending = [value]
    while pending:
        x = pending[-1]
        # A sum of many rounded terms has too many combinations, and needs none of them.
        terms = x.operands if x.is_linear and len(x.draws) > 1 else ()
        if missing := [y for y in terms if isinstance(y, Rounded) and (y, mean) not in cache]:
            pending += missing
        elif (pending.pop(), mean) not in cache:
            means = [cache[y, mean] if isinstance(y, Rounded) else as_float(y) for y in terms]
            cache[x, mean] = x.fun(*means) if terms else _weighted_sum(x, cache)
    return cache[value, mean]


def _weighted_sum(value: Rounded, cache: Cache) -> Array:
    def add(total: Array, weights: Array, values: Array) -> Array:
        return total + weighted(value, weights, values, total.dtype).sum(0)

    dtype = type_of_mean(value).dtype
    zeros = jnp.zeros(value.shape, at_least_float32(dtype))
    return accumulate(add, zeros, value, cache).astype(dtype)


def weighted(source: Rounded, weights: Array, values: Array, dtype: Any) -> Array:
    """Some of the values that `source` takes, times their weights."""
    if not is_float(values):
        return as_float(weights, dtype) * as_float(values, dtype)
    is_kinked = any(draw.noise is UNIFORM for draw in source.draws)
    return windows.weigh(weights, as_float(values, dtype), is_kinked)


def accumulate(add: Accumulate, total: Array, value: Rounded, cache: Cache) -> Array:
    """Pass every combination of the value's steps to `add`."""
    offsets = [draw.offsets() for draw in value.draws]

    def term(cache: Cache, steps: Steps) -> tuple[Array, PyTree]:
        weights = joint_weight(value.draws, offsets, steps or ())
        weights = jnp.expand_dims(weights, range(len(value.shape) - weights.ndim))
        return weights, value.at(steps, cache)

    def run(radius: int, cache: Cache, total: Array) -> Array:
        ranges = [draw.noise.steps(radius) for draw in value.draws]
        if combinations(value.draws, radius) > _UNROLLED:
            return _in_batches(add, total, term, ranges, max(value.peak, math.prod(value.shape)))
        for steps in itertools.product(*ranges):
            total = add(total, *jax.tree.map(lambda x: jnp.asarray(x)[None], term(cache, steps)))
        return total

    noise = max((draw.noise for draw in value.draws), key=lambda noise: len(noise.radii))
    count = functools.partial(combinations, value.draws)
    largest = bisect.bisect(range(1, noise.radii[-1] + 1), _MOST_COMBINATIONS, key=count)
    radii = sorted({min(radius, largest) for radius in noise.radii})
    if largest < noise.radii[0] or len(value.draws) > _MOST_DRAWS:
        raise TooManyCombinations(
            f"{len(value.draws)} independent roundings meet, and their neighbours make "
            f"10^{math.log10(count(noise.radii[0])):.0f} combinations"
        )
    if not noise.radii[1:]:
        return run(radii[0], cache, total)
    # A window's size is fixed when it is compiled, so compile a few and run one that fits.
    branches = [lambda total, r=r: run(r, {}, total) for r in radii]
    index = jnp.sum(~(lax.stop_gradient(noise.extent) <= jnp.array(radii)))

    def too_wide(total: Array) -> Array:
        return total + jnp.nan * offsets[0].sum().astype(total.dtype)  # in the gradient too

    return lax.switch(index, [*branches, too_wide], total)


def _in_batches(
    add: Accumulate, total: Array, term: Callable[..., Any], ranges: Sequence[range], peak: int
) -> Array:
    count = math.prod(map(len, ranges))
    batches = -(-count // max(1, windows.BATCH_ELEMENTS // max(1, peak)))
    size = -(-count // batches)

    def run(total: Array, start: Any) -> tuple[Array, None]:
        numbers = start + jnp.arange(size)
        weights, values = jax.vmap(functools.partial(term, {}))(_steps(ranges, numbers))
        is_real = jnp.expand_dims(numbers < count, range(1, weights.ndim))
        return add(total, jnp.where(is_real, weights, 0), values), None

    if batches == 1:
        return run(total, 0)[0]
    # The backward pass computes each batch again, rather than keeping them all.
    return lax.scan(jax.checkpoint(run, prevent_cse=False), total, size * jnp.arange(batches))[0]


def _steps(ranges: Sequence[range], numbers: Array) -> tuple[Array, ...]:
    places = jnp.unravel_index(numbers, tuple(map(len, ranges)))
    return tuple(place + steps.start for place, steps in zip(places, ranges, strict=True))


def tabulate(value: Rounded, draws: Sequence[Draw], cache: Cache) -> Array:
    """The value for each combination of the steps of `draws`, which include its own."""
    keys, ranges = [draw.key for draw in draws], [draw.noise.steps() for draw in draws]

    def at(cache: Cache, steps: Sequence[Any]) -> Array:
        return value.at(tuple(steps[keys.index(draw.key)] for draw in value.draws), cache)

    if combinations(draws) <= _UNROLLED:
        return jnp.stack([at(cache, steps) for steps in itertools.product(*ranges)])
    return jax.vmap(functools.partial(at, {}))(_steps(ranges, jnp.arange(combinations(draws))))


def look_up(table: Array, draws: Sequence[Draw], steps: Sequence[Any]) -> Array:
    """The entry for some steps, in a table that `tabulate` made."""
    place = 0
    for draw, step in zip(draws, steps, strict=True):
        place = place * len(draw.noise.steps()) + step - draw.noise.steps().start
    return table[place]
