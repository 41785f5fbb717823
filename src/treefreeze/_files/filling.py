"""Putting a stored value in the place of a leaf."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AbstractMesh, NamedSharding

from treefreeze._files.tensors import native
from treefreeze._regions.region import Region
from treefreeze._tree import leaves

_KINDS = {bool: np.bool_, int: jnp.integer, float: jnp.floating, complex: jnp.complexfloating}


def misfit(value: Any, like: Any, region: Region | None = None) -> str | None:
    """Why `value` cannot take the place of `like`, or of a region of it. `None` if it can."""
    stored = leaves.describe(value)
    if region:
        stored = f"part of {value.dtype}{list(region.shape)}"
    problem = f"the file has {stored}, the tree has {leaves.describe(like)}"
    if leaves.shape_of(like) != (region.shape if region else leaves.shape_of(value)):
        return problem
    if leaves.is_number(value) or leaves.is_number(like):
        # `jit` and training turn Python numbers into arrays, so either may stand for the other.
        return None if _kind(value) is _kind(like) and _in_range(value, like) else problem
    if value.dtype != native(like.dtype):
        return problem
    if region and isinstance(like, jax.ShapeDtypeStruct):
        return f"the file has only {stored}, and the tree's leaf is abstract: it lacks the rest"
    return None


def place(value: Any, like: Any, region: Region | None = None) -> Any:
    """`value` as the same sort of leaf as `like`, and on its devices.

    With a region, `value` is packed, and the other elements are those of `like`.

    Raises:
        ValueError: The shape or dtype is wrong. The text is `misfit`'s clause.
    """
    if problem := misfit(value, like, region):
        raise ValueError(problem)
    if leaves.is_number(like):
        return type(like)(value if leaves.is_number(value) else value.item())
    if not leaves.is_key(like):
        value = np.asarray(value, like.dtype)
    if region:
        value = region.put(like, value)
    if isinstance(like, leaves.NUMPY):
        return value[()] if isinstance(like, np.generic) else value
    if leaves.is_too_wide(value):  # an abstract float64 leaf, which JAX would round
        return value
    if getattr(like, "weak_type", False) and not region:
        # A scatter keeps its operand's weak type, and JAX has no other public way to set one.
        weak = jnp.full(like.shape, _kind(like)())
        value = weak.at[...].set(value) if weak.dtype == like.dtype else value
    return jax.device_put(value, _sharding_of(like))


def _kind(value: Any) -> Any:
    """The Python type of a leaf's elements."""
    if leaves.is_number(value):
        return next(kind for kind in _KINDS if isinstance(value, kind))
    return next((k for k, dtype in _KINDS.items() if jnp.issubdtype(value.dtype, dtype)), None)


def _in_range(value: Any, like: Any) -> bool:
    """Whether a number can take the dtype of `like` with no more change than rounding."""
    if leaves.is_number(like) or not leaves.is_number(value) or isinstance(value, bool):
        return True
    if isinstance(value, int):
        return jnp.iinfo(like.dtype).min <= value <= jnp.iinfo(like.dtype).max
    with np.errstate(over="ignore", invalid="ignore"):
        return bool(np.isfinite(np.asarray(value, like.dtype)) == np.isfinite(value))


def _sharding_of(like: Any) -> Any:
    # An array that JAX placed by default must stay free to join others on any device.
    if leaves.is_traced(like) or (isinstance(like, jax.Array) and not like.committed):
        return None
    sharding = like.sharding
    if isinstance(sharding, NamedSharding) and isinstance(sharding.mesh, AbstractMesh):
        mesh = jax.sharding.get_mesh()  # `eval_shape` records axes, but no devices
        return None if mesh.empty else NamedSharding(mesh, sharding.spec)
    return sharding
