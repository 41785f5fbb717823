"""What a variable of a softened jaxpr may hold in place of an array."""

import dataclasses
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from treefreeze._soften.draws import Draw, combinations
from treefreeze._types import Operand, PyTree, Shape

# A step for each draw of a value. `None` asks for what the original function computes.
Steps: TypeAlias = tuple[Any, ...] | None
# What has been computed in the current trace.
Cache: TypeAlias = dict[Hashable, Any]


@dataclasses.dataclass(frozen=True, eq=False)
class Perturbed:
    """Floats that have a derivative in the trainable parameters.

    Attributes:
        array: Their values.
        mask: Which of them do, if not all. It broadcasts to the array.
        unaveraged: What they are for each neighbour, if they come straight from an average.
    """

    array: Operand
    mask: np.ndarray | None = None
    unaveraged: "Rounded | None" = None


@dataclasses.dataclass(frozen=True, eq=False)
class Rounded:
    """An array that depends on some roundings. It is computed for their steps when it is averaged.

    Attributes:
        shape: Its shape.
        dtype: Its dtype in the original function.
        draws: The noise that it feels.
        fun: Computes it from its `operands`; or from the `Steps`, if it has no operands.
        operands: Arrays, and other such values.
        places: For each draw of each operand, its index in `draws`, or `None` if it has no effect.
        is_perturbed: Whether it has a derivative even at fixed steps.
        is_due: Whether it is to be averaged as soon as it leads to a float.
        is_linear: Whether `fun` of the operands' means is its mean.
        peak: The most elements in any array on the way to it.
    """

    shape: Shape
    dtype: Any
    draws: tuple[Draw, ...]
    fun: Callable[..., Any]
    operands: tuple[Any, ...] = ()
    places: tuple[tuple[int | None, ...], ...] = ()
    is_perturbed: bool = False
    is_due: bool = False
    is_linear: bool = False
    peak: int = 0

    @property
    def is_shared(self) -> bool:
        """Whether all its elements feel the same noise, so that any function of it is exact."""
        return not any(draw.ids.ndim for draw in self.draws)

    def at(self, steps: Steps, cache: Cache) -> PyTree:
        """The array, if each draw takes its step."""
        pending = [(self, steps)]  # An unrolled loop is deeper than Python can recurse.
        while pending:
            value, own = pending[-1]
            parts = [
                (x, None if own is None else tuple(0 if i is None else own[i] for i in places))
                for x, places in zip(value.operands, value.places, strict=True)
            ]
            if missing := [x for x in parts if isinstance(x[0], Rounded) and _key(*x) not in cache]:
                pending += missing
            elif (key := _key(*pending.pop())) not in cache:
                arrays = [cache[_key(x, s)] if isinstance(x, Rounded) else x for x, s in parts]
                cache[key] = value.fun(*arrays) if parts else value.fun(own)
        return cache[_key(self, steps)]


Value: TypeAlias = Operand | Perturbed | Rounded
Values: TypeAlias = list[Value]


def _key(value: Rounded, steps: Steps) -> Hashable:
    return value, steps and tuple(x if isinstance(x, int) else ("traced", id(x)) for x in steps)


def draws_of(value: Value) -> tuple[Draw, ...]:
    return value.draws if isinstance(value, Rounded) else ()


def is_perturbed(value: Value) -> bool:
    return value.is_perturbed if isinstance(value, Rounded) else isinstance(value, Perturbed)


def are_shared(values: Sequence[Value]) -> bool:
    return all(x.is_shared for x in values if isinstance(x, Rounded))


def adds_draws(values: Sequence[Value]) -> bool:
    """Whether together they feel more noise than any of them does alone."""
    keys = {draw.key for x in values for draw in draws_of(x)}
    return len(keys) > max(len(draws_of(x)) for x in values)


def are_few(values: Sequence[Value]) -> bool:
    """Whether their draws are few enough to keep together, where there is another way."""
    draws = {draw.key: draw for x in values for draw in draws_of(x)}
    return not adds_draws(values) or combinations(draws.values()) <= 256


def unwrapped(value: Any) -> Any:
    return value.array if isinstance(value, Perturbed) else value


def deferred(
    fun: Callable[..., Any],
    operands: Sequence[Value],
    like: Any,
    draws: Sequence[Sequence[Draw | None]] | None = None,
    *,
    is_due: bool = False,
    is_linear: bool = False,
) -> Rounded:
    """`fun(*operands)`, which has the shape and dtype of `like`.

    Args:
        fun: A pure function.
        operands: Its arguments.
        like: The result's type.
        draws: Those of each operand as the result feels them, if `fun` moves elements.
        is_due: See `Rounded`.
        is_linear: See `Rounded`.
    """
    draws = list(map(draws_of, operands)) if draws is None else draws
    joint = {draw.key: draw for own in draws for draw in own if draw}
    index = {key: i for i, key in enumerate(joint)}
    rounded = [x for x in operands if isinstance(x, Rounded)]
    return Rounded(
        like.shape,
        like.dtype,
        tuple(joint.values()),
        fun,
        tuple(map(unwrapped, operands)),
        tuple(tuple(draw and index[draw.key] for draw in own) for own in draws),
        is_perturbed=is_float(like) and any(map(is_perturbed, operands)),
        is_due=is_due or any(x.is_due for x in rounded),
        is_linear=is_linear,
        peak=max([math.prod(like.shape), *(x.peak for x in rounded)]),
    )


def by_position(value: Value, axis: int) -> Value:
    """The same value, with draws that are shared along an axis: some for each position on it."""
    if not isinstance(value, Rounded) or all(x.is_shared_along([axis]) for x in value.draws):
        return value

    def at(draw: Draw, i: int) -> Draw | None:
        is_shared = draw.is_shared_along([axis])
        return draw if is_shared else draw.with_ids(draw.ids[*[slice(None)] * axis, i : i + 1])

    def join(*copies: Operand) -> Operand:
        pieces = [lax.slice_in_dim(x, i, i + 1, axis=axis) for i, x in enumerate(copies)]
        return lax.concatenate(pieces, axis)

    draws = [[at(draw, i) for draw in value.draws] for i in range(value.shape[axis])]
    return deferred(join, [value] * len(draws), value, draws, is_linear=True)


def is_float(like: Any) -> bool:
    """Whether an array or its type is real or complex, so that its mean has its own dtype."""
    return jnp.issubdtype(like.dtype, jnp.inexact)


def type_of_mean(like: Any) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(
        like.shape, like.dtype if is_float(like) else jnp.result_type(float)
    )


def as_float(array: Any, dtype: Any = None) -> Operand:
    array = jnp.asarray(array)
    return lax.convert_element_type(array, dtype or type_of_mean(array).dtype)
