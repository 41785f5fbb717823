"""The type aliases that every package uses. Plain `Any` is for a pytree's leaves."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeAlias

import jax
import numpy as np

PyTree: TypeAlias = Any  # jaxtyping's means the same, but is "unknown" to a type checker
TreeDef: TypeAlias = Any  # jax.tree_util.PyTreeDef, which type checkers cannot see into
IsLeaf: TypeAlias = Callable[[Any], Any] | None
Shape: TypeAlias = tuple[int, ...]
NDArray: TypeAlias = jax.Array | np.ndarray

# What JAX's operations take: usually a JAX array, but also a NumPy array, a Python number, or a
# literal in a private type of JAX's. No run-time check can list those, so only pyright sees a type.
if TYPE_CHECKING:
    Operand: TypeAlias = jax.Array
else:
    Operand = Any
Operands: TypeAlias = list[Operand]
ListFunction: TypeAlias = Callable[[Operands], Operands]
