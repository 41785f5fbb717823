"""The noise on each rounding, and which element's noise each element of an array feels.

A rounding's *step* picks one of its neighbouring results: 0 the one below, and 1 the one above.
"""

import dataclasses
import functools
import itertools
import math
import sys
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from treefreeze._soft import kernels
from treefreeze._tree.leaves import is_traced
from treefreeze._types import Operand

# Stands for an element that feels no noise.
NOBODY = -1


@dataclasses.dataclass(frozen=True, eq=False)
class Noise:
    """What is added to the input of a rounding.

    Attributes:
        width: A Gaussian's standard deviation, or `None` for uniform noise in ±½.
        radii: How many neighbours count on each side. A traced width chooses among several.
    """

    width: Any = None
    radii: tuple[int, ...] = (1,)

    @classmethod
    def gaussian(cls, width: Any) -> "Noise":
        if is_traced(width):
            return cls(width, (4, 16, 64, 256))
        return cls(width, (math.ceil(_extent(float(width))),))

    @property
    def extent(self) -> Any:
        """The radius that the width needs."""
        return _extent(self.width)

    def steps(self, radius: int = sys.maxsize) -> range:
        radius = min(radius, self.radii[-1]) if self.radii[1:] else self.radii[0]
        return range(1 - radius, radius + 1)

    def weight(self, step: Any, offset: Array) -> Array:
        if self.width is not None:
            return kernels.gaussian_mass(step - offset, jnp.asarray(self.width, offset.dtype))
        if isinstance(step, int):
            return offset if step else 1 - offset
        return jnp.where(step == 0, 1 - offset, offset)


UNIFORM = Noise()


def _extent(width: Any) -> Any:
    return abs(width) * kernels.reach(jnp.result_type(float)) + 0.5


class Source(NamedTuple):
    """The elements of one rounding.

    Attributes:
        first: The number of the first. No other rounding has any of their numbers.
        offsets: How far each lies from its step 0 towards its step 1.
    """

    first: int
    offsets: Operand


@dataclasses.dataclass(frozen=True, eq=False)
class Draw:
    """For each element of an array, a rounded element whose step it depends on.

    Attributes:
        noise: The noise on those.
        ids: Their numbers. It has the array's rank, with length 1 along each axis where it does
            not vary; or rank 0 if the whole array shares one.
        sources: The roundings that they belong to, in order.
    """

    noise: Noise
    ids: Any
    sources: tuple[Source, ...]

    @classmethod
    def of(cls, noise: Noise, ids: Any, sources: Iterable[Source]) -> "Draw | None":
        """The draw in its smallest form, or `None` if no element feels it."""
        sources = sorted({x.first: x for x in sources}.values(), key=lambda x: x.first)
        if not is_traced(ids):
            if np.all((ids := np.asarray(ids)) == NOBODY):
                return None
            for axis in range(ids.ndim):
                most = ids.max(axis, keepdims=True)
                ids = most if np.all((ids == most) | (ids == NOBODY)) else ids
            owners = np.searchsorted([x.first for x in sources], ids[ids != NOBODY], "right") - 1
            sources = [sources[i] for i in np.flatnonzero(np.bincount(owners))]
        return cls(noise, ids.reshape(()) if ids.size == 1 else ids, tuple(sources))

    def with_ids(self, ids: Any) -> "Draw | None":
        return Draw.of(self.noise, ids, self.sources) if self.ids.ndim else self

    def along(self, axes: Mapping[int, int], rank: int) -> "Draw | None":
        """For an array of this rank to which `axes` are mapped. It is shared along the others."""
        if not self.ids.ndim:
            return self
        order = sorted(range(self.ids.ndim), key=lambda axis: axes.get(axis, rank))
        lengths = {new: self.ids.shape[old] for old, new in axes.items()}
        return self.with_ids(
            self.ids.transpose(order).reshape([lengths.get(a, 1) for a in range(rank)])
        )

    @functools.cached_property
    def elements(self) -> Hashable:
        """Equal for draws of the same elements in the same order."""
        return self.noise, id(self.ids) if is_traced(self.ids) else self.ids.tobytes()

    @property
    def key(self) -> Hashable:
        return self.elements, self.ids.shape

    def is_shared_along(self, axes: Iterable[int]) -> bool:
        return not self.ids.ndim or all(self.ids.shape[axis] == 1 for axis in axes)

    def offsets(self) -> Any:
        """The offset of each of `ids`."""
        xp, flat = jnp if is_traced(self.ids) else np, self.ids.ravel()
        firsts = xp.array([x.first for x in self.sources])
        starts = xp.array([0, *itertools.accumulate(x.offsets.size for x in self.sources)])
        owners = xp.maximum(xp.searchsorted(firsts, flat, side="right") - 1, 0)
        places: Any = xp.where(flat == NOBODY, NOBODY, flat - firsts[owners] + starts[owners])
        offsets, *more = (x.offsets for x in self.sources)
        offsets = jnp.concatenate([x.ravel() for x in (offsets, *more)]) if more else offsets
        return _taken(offsets, places).reshape(self.ids.shape)


def _taken(array: Operand, places: Int[Operand, " n"]) -> Operand:
    """The elements at row-major `places`, and 0 for `NOBODY`. A slice has a cheaper gradient."""
    if not is_traced(places) and places.min() != NOBODY:
        starts, lasts = (np.unravel_index(places[i], array.shape) for i in (0, -1))
        box = tuple(slice(start, last + 1) for start, last in zip(starts, lasts, strict=True))
        if np.array_equal(np.arange(array.size).reshape(array.shape)[box].ravel(), places):
            return array[box]
    return jnp.where(places == NOBODY, 0, jnp.ravel(array)[places])


def joint_weight(draws: Sequence[Draw], offsets: Sequence[Array], steps: Sequence[Any]) -> Any:
    """For each element, the probability that its draws take these steps."""
    factors = []
    for i, draw in enumerate(draws):
        weight = draw.noise.weight(steps[i], offsets[i])
        for earlier, step in zip(draws[:i], steps, strict=False):
            # Two draws of one element agree, as on the diagonal of `i[:, None] - i`.
            firsts = {x.first for x in draw.sources} & {x.first for x in earlier.sources}
            if firsts and (is_traced(is_same := draw.ids == earlier.ids) or is_same.any()):
                weight = jnp.where(is_same, jnp.asarray(step == steps[i], weight.dtype), weight)
        factors.append(weight)
    return functools.reduce(jnp.multiply, factors)


def combinations(draws: Iterable[Draw], radius: int = sys.maxsize) -> int:
    return math.prod(len(draw.noise.steps(radius)) for draw in draws)
