"""The two halves of a partly selected leaf."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from treefreeze._elements.region import Region
from treefreeze._trees.leaves import describe, is_array, is_too_wide, is_traced


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Packed:
    """The selected elements of a partly selected leaf, as `partition` returns them.

    It is a pytree node with one leaf, so an optimiser's state is as small as the selection, and
    mixing it with a full-shape array fails rather than broadcasts.

    Attributes:
        values: The elements. Whole rows, columns or layers keep the leaf's rank; any other
            selection is a vector in row-major order.

    Examples:
        >>> selected, _ = tfz.partition(jnp.zeros((100, 4)), tfz.index[-8:])
        >>> selected.values.shape
        (8, 4)
    """

    __module__ = "treefreeze"

    values: Any


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Remainder:
    """The other half: the original array, and where the packed values belong in it."""

    array: Any
    region: Region

    def fill(self, packed: Packed) -> Any:
        """The array with the packed values in their places, and in its own dtype."""
        array, values = self.array, packed.values
        if not is_array(array):
            raise ValueError(f"the unselected half holds {describe(array)}, not its array")
        if tuple(array.shape) != self.region.shape:
            raise ValueError(
                f"the unselected half had shape {self.region.shape}, not {array.shape}"
            )
        if not is_array(values) or tuple(values.shape) != self.region.packed_shape:
            expected = self.region.packed_shape
            raise ValueError(f"the packed values are {describe(values)}, not of shape {expected}")
        if values.dtype != array.dtype and not (is_too_wide(array) and not is_traced(values)):
            if _kind(values.dtype) > _kind(array.dtype):
                raise ValueError(f"{describe(values)} values do not fit in {describe(array)}")
            values = values.astype(jax.dtypes.canonicalize_dtype(array.dtype))
        return self.region.put(array, values)


def _kind(dtype: Any) -> int:
    kinds = (np.bool_, jnp.integer, jnp.floating, jnp.complexfloating)
    return next(
        (rank for rank, kind in enumerate(kinds) if jnp.issubdtype(dtype, kind)), len(kinds)
    )
