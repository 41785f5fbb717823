"""Arrays kept as a frozen base and a small trained part, so that the whole need not be built."""

import dataclasses
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Inexact

from treefreeze._regions.picks import put, take
from treefreeze._regions.region import Block


@dataclasses.dataclass(frozen=True, eq=False)
class Patched:
    """`base`, with a block of it replaced by packed `values` of the same dtype.

    The block's indices are NumPy arrays. What `base` holds there must not matter, even if NaN.
    """

    base: Any
    block: Block
    values: Any

    def dense(self) -> Any:
        return self.block.put(self.base, self.values)


@dataclasses.dataclass(frozen=True, eq=False)
class Adapted:
    """`base`, plus a product of two low-rank factors.

    Attributes:
        base: An array whose axes are the stacked ones, then inputs and outputs in any order.
        down: Of shape `(*stacked, inputs, rank)`. It may have a wider dtype than `base`.
        up: Of shape `(*stacked, rank, outputs)`, and already scaled.
        in_axes: The ascending axes of `base` that are flattened into `inputs`.
        layers: The block, cut along stacked axes only, that has factors. `True` for all.
    """

    base: Any
    down: Any
    up: Any
    in_axes: tuple[int, ...]
    layers: Block | bool = True

    def dense(self) -> Inexact[Array, "..."]:
        base = jnp.asarray(self.base)
        old, stacked = take(self.layers, base), range(self.down.ndim - 2)
        out_axes = [axis for axis in range(old.ndim) if axis not in (*stacked, *self.in_axes)]
        order = [*stacked, *self.in_axes, *out_axes]
        product = (self.down @ self.up).reshape([old.shape[axis] for axis in order])
        new = old.astype(product.dtype) + product.transpose(np.argsort(order))
        return put(self.layers, base, new.astype(base.dtype))
