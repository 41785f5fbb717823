"""Passing many small arrays through a compiled step as a few vectors.

Each buffer that goes through a jitted call costs about a microsecond, and each that is checked and
updated costs a few kernels. In a small model that is most of a step's time.
"""

import collections
import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Hashable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from treefreeze._tree.leaves import committed_sharding
from treefreeze._types import Shape

_SMALL = 1024  # elements; a larger array costs more to copy than to pass
_FEWEST, _MOST = 8, 48  # arrays in a bundle; XLA is slow to compile a longer one
# XLA compiles equal kernels once, but two that read a bundle at constant places are not equal. So
# the place of every sixth array, its *anchor*, is an argument of the step.
_ARRAYS_TO_AN_ANCHOR = 6


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Bundling:
    """How a list of arrays is stored: the loose ones as they are, and then each bundle.

    Attributes:
        shapes: The shape of each array.
        bundles: For each bundle, the positions of the arrays that lie end to end in it.
        is_on_cpu: Whether they are on a CPU.
    """

    shapes: tuple[Shape, ...]
    bundles: tuple[tuple[int, ...], ...] = ()
    is_on_cpu: bool = False

    @classmethod
    def of(cls, arrays: Sequence[Array], kinds: Sequence[Hashable]) -> "Bundling":
        """Bundle small arrays of one kind together. Those whose kind is `None` stay loose."""
        small = collections.defaultdict(list)
        for position, array in enumerate(arrays):
            is_small = 0 < array.size <= _SMALL and array.dtype.itemsize >= 4
            if is_small and kinds[position] is not None:
                small[kinds[position], array.dtype].append(position)
        bundles = (
            tuple(positions[start : start + _MOST])
            for positions in small.values()
            for start in range(0, len(positions) - _FEWEST + 1, _MOST)
        )
        is_on_cpu = all(device.platform == "cpu" for device in arrays[0].devices())
        return cls(tuple(array.shape for array in arrays), tuple(bundles), is_on_cpu)

    @functools.cached_property
    def loose(self) -> list[int]:
        bundled = set(itertools.chain(*self.bundles))
        return [position for position in range(len(self.shapes)) if position not in bundled]

    @functools.cached_property
    def anchors(self) -> list[int]:
        starts = (self.starts(bundle)[::_ARRAYS_TO_AN_ANCHOR] for bundle in self.bundles)
        return sorted(set(itertools.chain(*starts)))

    def starts(self, bundle: tuple[int, ...]) -> list[int]:
        sizes = (math.prod(self.shapes[position]) for position in bundle[:-1])
        return list(itertools.accumulate(sizes, initial=0))

    def store(self, arrays: Sequence[Array]) -> list[Array]:
        vectors = (jnp.concatenate([arrays[p].ravel() for p in bundle]) for bundle in self.bundles)
        return [*(arrays[position] for position in self.loose), *vectors]

    def store_on_host(self, arrays: Sequence[Array]) -> list[Array]:
        """`store`, without compiling anything."""
        stored = [arrays[position] for position in self.loose]
        for bundle in self.bundles:
            members = jax.device_get([arrays[position] for position in bundle])
            vector = np.concatenate([member.ravel() for member in members])
            stored.append(jax.device_put(vector, committed_sharding(arrays[bundle[0]])))
        return stored

    def fetch(self, stored: Sequence[Array], anchors: Sequence[Array]) -> list[Array]:
        """The inverse of `store`. `anchors` are this bundling's own, as arrays."""
        arrays = dict(zip(self.loose, stored, strict=False))
        if self.bundles:
            arrays.update(_unbundler(self)(stored[len(self.loose) :], anchors))
        return [arrays[position] for position in range(len(self.shapes))]


@functools.lru_cache(8)  # so that the code for old selections is freed
def _unbundler(bundling: Bundling) -> Callable[..., dict[int, Array]]:
    return jax.jit(functools.partial(_unbundle, bundling), inline=True)


def _unbundle(
    bundling: Bundling, vectors: Sequence[Array], anchors: Sequence[Array]
) -> dict[int, Array]:
    arrays, traced = {}, dict(zip(bundling.anchors, anchors, strict=True))
    for bundle, vector in zip(bundling.bundles, vectors, strict=True):
        starts = bundling.starts(bundle)
        for i in range(0, len(bundle), _ARRAYS_TO_AN_ANCHOR):
            positions = bundle[i : i + _ARRAYS_TO_AN_ANCHOR]
            shapes = tuple(bundling.shapes[position] for position in positions)
            read = _read_in_turn if bundling.is_on_cpu else _read
            arrays.update(zip(positions, read(shapes, vector, traced[starts[i]]), strict=True))
    return arrays


def _read(shapes: tuple[Shape, ...], vector: Array, start: Array) -> list[Array]:
    """The arrays of these shapes that lie end to end in a vector, from `start` on."""
    offsets = itertools.accumulate(map(math.prod, shapes), initial=0)
    return [
        lax.dynamic_slice(vector, [start + np.uint32(offset)], [math.prod(shape)]).reshape(shape)
        for shape, offset in zip(shapes, offsets, strict=False)
    ]


@functools.partial(jax.jit, static_argnums=0, inline=True)
def _read_in_turn(shapes: tuple[Shape, ...], vector: Array, start: Array) -> list[Array]:
    """`_read`, inside a `cond` that is always true, so that a CPU sees it as one task.

    When many tasks are ready at once, XLA shares them among threads. To wake those costs a small
    step more than half as much again.
    """
    return lax.cond(
        start < vector.size,
        lambda: _read(shapes, vector, start),
        lambda: [jnp.zeros(shape, vector.dtype) for shape in shapes],
    )
