"""Rules for reading and writing an array at an index, where the neighbours are averaged."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn
from jaxtyping import Array

from treefreeze._jaxpr.atoms import atom_shape, aval_of, is_inexact
from treefreeze._jaxpr.walk import apply
from treefreeze._soften import averages
from treefreeze._soften.draws import Draw
from treefreeze._soften.moves import move
from treefreeze._soften.softener import Softener, softens
from treefreeze._soften.values import (
    Rounded,
    Value,
    Values,
    are_few,
    are_shared,
    as_float,
    by_position,
    deferred,
    draws_of,
    type_of_mean,
)
from treefreeze._types import Operand

_Mode = lax.GatherScatterMode
_ADDITIONS = {"scatter-add": 1, "scatter-sub": -1}


def _is_rounded(values: Sequence[Value]) -> bool:
    return any(isinstance(x, Rounded) for x in values)


@softens("dynamic_slice", "gather")
def _read(softener: Softener, eqn: JaxprEqn, array: Value, *index: Value) -> Values | None:
    if not _is_rounded(index):
        return move(softener, eqn, array, *index)
    aval = like = aval_of(eqn.outvars[0])
    if not are_shared([array]):
        array, like = softener.mean(array), type_of_mean(aval)
    if eqn.primitive.name == "dynamic_slice":
        value = deferred(lambda *arrays: apply(eqn, arrays), [array, *index], like, is_due=True)
    else:
        points, draws = _points(index[0], eqn.params["dimension_numbers"].offset_dims)
        operands = [array, points, softener.hard(index[0])]
        gather = functools.partial(_gather, eqn)
        value = deferred(gather, operands, like, [draws_of(array), draws, []], is_due=True)
    if like is aval:
        return [softener.settle(value)]
    return [softener.with_mean(softener.mean(value), aval.dtype)]


def _gather(eqn: JaxprEqn, array: Operand, index: Operand, hard: Operand) -> Operand:
    """Read at a neighbour of `hard`, of which nothing is promised, and which may be outside."""
    fill, dtype = eqn.params["fill_value"], aval_of(eqn.outvars[0]).dtype
    promises = {"unique_indices": False, "indices_are_sorted": False}
    if eqn.params["mode"] != _Mode.FILL_OR_DROP:
        return apply(eqn, [array, index], mode=_Mode.CLIP, **promises)
    # By default, `jnp.take` fills with a value that stands for an error. A neighbour makes none.
    info = jnp.iinfo(dtype) if jnp.issubdtype(dtype, jnp.integer) else None
    if not (fill != fill or (info and fill == (info.min or info.max))):
        return apply(eqn, [array, index], **promises)
    is_outside = apply(eqn, [jnp.zeros(jnp.shape(array), bool), hard], fill_value=True)
    clipped = apply(eqn, [array, index], mode=_Mode.CLIP, **promises)
    return jnp.where(is_outside, np.array(fill, dtype), clipped)


def _points(index: Value, window_axes: Sequence[Any]) -> tuple[Value, list[Draw | None]]:
    """An index whose coordinates, along its last axis, take steps of their own.

    Also its draws, as the elements that are read or written feel them.
    """
    last = len(getattr(index, "shape", ())) - 1
    index, rank = by_position(index, last), last + len(window_axes)
    places = dict(enumerate(axis for axis in range(rank) if axis not in window_axes))
    return index, [draw.along(places, rank) for draw in draws_of(index)]


@softens(
    "dynamic_update_slice", "scatter", "scatter-max", "scatter-min", "scatter-mul", *_ADDITIONS
)
def _write(softener: Softener, eqn: JaxprEqn, *operands: Value) -> Values | None:
    name, aval = eqn.primitive.name, aval_of(eqn.outvars[0])
    is_slice, is_float = name == "dynamic_update_slice", is_inexact(eqn.outvars[0])
    is_set = is_slice or (name == "scatter" and eqn.params["update_jaxpr"] is None)
    array, *index, update = (operands[0], *operands[2:], operands[1]) if is_slice else operands
    # A loop's buffer is not kept for each neighbour, which would cost its length in every step.
    is_buffer = is_float and any(x.primitive.name in ("scan", "while") for x in softener.path)
    if is_set and not _is_rounded(index) and not (is_buffer and _is_rounded([update])):
        return move(softener, eqn, *operands)
    if not _is_rounded(operands):
        return None
    # The mean of two overwritten arrays is like neither, which would give a loss false minima.
    if is_set and not is_buffer and are_shared(operands) and are_few(operands):
        return softener.apply(eqn, operands)
    if not (is_set or name in _ADDITIONS) or (are_shared(operands) and not is_float):
        return softener.apply(eqn, operands, is_due=True)

    if is_slice:
        axes = tuple(range(aval.ndim))
        numbers, mode = lax.ScatterDimensionNumbers(axes, (), axes), _Mode.CLIP
        like = jax.ShapeDtypeStruct((aval.ndim,), aval_of(eqn.invars[2]).dtype)
        index = [softener.settle(deferred(lambda *x: jnp.stack(x), index, like))]
    else:
        numbers, mode = eqn.params["dimension_numbers"], eqn.params["mode"]
        mode = _Mode.FILL_OR_DROP if mode == _Mode.PROMISE_IN_BOUNDS else mode
    old, sign = softener.mean(array), _ADDITIONS.get(name)
    if not _is_rounded(index):
        scatter = {1: lax.scatter_add, -1: lax.scatter_sub, None: lax.scatter}[sign]
        arrays = old, softener.hard(index[0]), softener.mean(update)
        is_unique = is_slice or eqn.params["unique_indices"]
        new = scatter(*arrays, numbers, mode=mode, unique_indices=is_unique)
    else:
        like = aval_of(eqn.invars[1 if is_slice else 2])
        write = _SpreadWrite(softener, index[0], update, like, numbers, mode)
        lengths = enumerate(() if is_slice else atom_shape(eqn.invars[1])[:-1])
        points = math.prod(n for a, n in lengths if a not in numbers.scatter_indices_batching_dims)
        softener.findings.overwritten += is_set
        new = write.add(old, sign) if sign else write.overwrite(old, may_overlap=points > 1)
    return [softener.with_mean(new, aval.dtype)]


class _SpreadWrite:
    """A write that is shared out among the neighbours of its index, by their weights.

    Its work grows with the number of elements written, not with the length of the array.
    """

    def __init__(
        self, softener: Softener, index: Value, update: Value, like: Any, numbers: Any, mode: Any
    ) -> None:
        index, draws = _points(index, numbers.update_window_dims)
        self._softener, self._mode = softener, mode
        self._pairs = deferred(lambda *pair: pair, [index, update], like, [draws, draws_of(update)])
        # The neighbours come along a new first axis.
        shifted = "update_window_dims", "scatter_indices_batching_dims"
        self._numbers = numbers._replace(
            **{name: tuple(axis + 1 for axis in getattr(numbers, name)) for name in shifted}
        )

    def add(self, array: Operand, sign: int) -> Array:
        return self._added(
            array, lambda weights, _, update: self._times(sign * weights, update, array)
        )

    def overwrite(self, array: Operand, may_overlap: bool) -> Array:
        """Move each element toward its updates by their weights, which add up to 1 at most."""

        def share(weights: Array, index: Array, update: Array) -> Array:
            if total is None:
                return weights
            own = self._read(total, index, update)
            return weights / jnp.where(lax.stop_gradient(own) > 1, own, 1)

        def removed(weights: Array, index: Array, update: Array) -> Array:
            old = self._read(array, index, update)  # An infinity stays, and does not become NaN.
            return self._times(
                -share(weights, index, update), jnp.where(jnp.isfinite(old), old, 0), array
            )

        def written(weights: Array, index: Array, update: Array) -> Array:
            return self._times(share(weights, index, update), update, array)

        total = None
        if may_overlap:
            total = self._added(
                jnp.zeros(array.shape), lambda weights, *_: as_float(weights, float)
            )
        return self._added(self._added(array, removed), written)

    def _times(self, weights: Array, values: Array, like: Operand) -> Array:
        return averages.weighted(self._pairs, weights, values, like.dtype)

    def _added(self, array: Operand, amounts: Callable[[Array, Array, Array], Array]) -> Array:
        def add(total: Array, weights: Array, pair: tuple[Array, Array]) -> Array:
            own = jnp.broadcast_to(amounts(weights, *pair), pair[1].shape)
            return lax.scatter_add(total, pair[0], own, self._numbers, mode=self._mode)

        return self._softener.averaging(averages.accumulate, add, array, self._pairs)

    def _read(self, array: Operand, index: Array, update: Array) -> Array:
        """The elements that `update` goes to, and 0 where it is dropped."""

        def add(values: Array) -> Array:
            return lax.scatter_add(
                jnp.zeros_like(array), index, values, self._numbers, mode=self._mode
            )

        return jax.linear_transpose(add, jax.ShapeDtypeStruct(update.shape, array.dtype))(array)[0]
