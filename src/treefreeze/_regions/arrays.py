"""Moving array elements without changing their bits, and keeping arrays sharded as they were."""

import contextlib
import contextvars
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import AbstractMesh, NamedSharding
from jaxtyping import Array, ArrayLike, Bool, Shaped

from treefreeze._jaxpr.derivatives import with_tangent_of
from treefreeze._tree.leaves import is_traced, on_devices
from treefreeze._types import Operand, PyTree

_Space = jax.memory.Space

# Whether narrow floats are moved as integers. A `jit` around a move must take it as static.
KEEPS_BITS = contextvars.ContextVar("keeps_bits", default=True)


def move_exactly(move: Callable[..., Any], where: Any, *arrays: Any) -> Shaped[Array, "..."]:
    """`move(where, *arrays)`, for a `move` that only copies elements among arrays of one dtype.

    XLA widens bfloat16 and float8 even to copy them, which rewrites NaNs and can cost a
    temporary as large as the array. As integers they are left alone.

    The result is in device memory, wherever the arrays are.
    """
    arrays = tuple(map(in_device_memory, arrays))
    dtype = arrays[0].dtype
    if (integers := integers_for(dtype)) is None or not KEEPS_BITS.get():
        return move(where, *arrays)
    exact = _bitcast(move(where, *(_bitcast(array, integers) for array in arrays)), dtype)
    return with_tangent_of(exact, move(where, *arrays)) if any(map(is_traced, arrays)) else exact


@contextlib.contextmanager
def moving_tangents() -> Iterator[None]:
    """A context in which floats are moved as floats, since JAX cannot transpose a bitcast."""
    token = KEEPS_BITS.set(False)
    try:
        yield
    finally:
        KEEPS_BITS.reset(token)


def in_device_memory(array: Any) -> Any:
    """An array that may be offloaded to the host's memory, in the device's."""
    return jax.device_put(array, _Space.Device) if _is_offloaded(array) else array


def in_memory_of(model: Any, array: Any) -> Any:
    """`array`, offloaded if `model` is."""
    if _is_offloaded(array) or not _is_offloaded(model):
        return array
    # Without `src`, JAX would leave the cotangent on the host.
    return jax.device_put(array, _Space.Host, src=_Space.Device)


def _is_offloaded(array: object) -> bool:
    return isinstance(array, jax.Array) and jax.typeof(array).memory_space == _Space.Host


def integers_for(dtype: Any) -> np.dtype | None:
    """The dtype to move a narrow float as, or `None` for a dtype that is safe to move."""
    if jnp.issubdtype(dtype, jnp.floating) and (bits := jnp.finfo(dtype).bits) in (8, 16):
        return jnp.dtype(f"uint{bits}")
    return None


def choose(mask: Bool[ArrayLike, "..."], chosen: Operand, other: Operand) -> Shaped[Array, "..."]:
    """`jnp.where` that keeps bits, and the sharding of `other`."""
    return move_exactly(jnp.where, sharded_like(other, mask), sharded_like(other, chosen), other)


def sharded_like(model: Operand, array: Any) -> Operand:
    """`array`, sharded as `model` is on Explicit mesh axes, where JAX does not do that itself."""
    own, wanted = jax.typeof(array), jax.typeof(model)
    if own.shape != wanted.shape or own.sharding.spec == wanted.sharding.spec:
        return array
    if not wanted.sharding.mesh.explicit_axes:
        return array
    if is_traced(model):
        return jax.sharding.reshard(array, wanted.sharding)
    return on_devices(array, model.sharding)


def mesh_sharding(array: object) -> Any:
    """The sharding of an array on a mesh, as far as it is known, or `None` if it is on none."""
    if not isinstance(array, jax.Array):
        return None
    sharding = jax.typeof(array).sharding
    if is_traced(array):
        return sharding if any(sharding.spec) else None
    return None if sharding.mesh.empty else array.sharding


def mesh_of_traced(tree: PyTree) -> AbstractMesh:
    """The mesh that any of these tracers is on; or else the current one."""
    meshes = (jax.typeof(leaf).sharding.mesh for leaf in jax.tree.leaves(tree))
    return next((mesh for mesh in meshes if not mesh.empty), jax.sharding.get_abstract_mesh())


def with_sharding(array: Operand, sharding: NamedSharding | None) -> Operand:
    """`array`, with a sharding that `mesh_sharding` gave."""
    if sharding is None:
        return array
    if isinstance(sharding.mesh, jax.sharding.AbstractMesh):
        return jax.sharding.reshard(array, sharding)
    if is_traced(array) and not sharding.mesh.explicit_axes:
        return lax.with_sharding_constraint(array, sharding)
    if is_traced(array) and is_sharded(jax.typeof(array).sharding):
        # In JAX 0.8, `device_put` does not give the cotangent the old sharding back.
        array = jax.sharding.reshard(array, jax.typeof(array).sharding.update(spec=sharding.spec))
    return on_devices(array, sharding)


def as_vector(array: Operand) -> Shaped[Array, " n"]:
    """`jnp.ravel`. On Explicit mesh axes, JAX reshapes and joins only what is not sharded."""
    sharding = jax.typeof(array).sharding
    if any(sharding.spec):
        array = jax.sharding.reshard(array, sharding.update(spec=jax.P()))
    return jnp.ravel(array)


def _bitcast(array: Operand, dtype: Any) -> Operand:
    # XLA folds the bitcast of a constant as if it were row-major, which a gathered one may not be.
    # A vector has only one layout, but to flatten a sharded array would send it between devices.
    sharding = jax.typeof(array).sharding
    if jnp.ndim(array) < 2 or any(sharding.spec) or sharding.mesh.auto_axes:
        return lax.bitcast_convert_type(array, dtype)
    return lax.bitcast_convert_type(jnp.ravel(array), dtype).reshape(array.shape)


def is_sharded(sharding: NamedSharding) -> bool:
    """Whether a sharding spreads any axis over devices. A type records only Explicit mesh axes."""
    return any(names is not None for names in sharding.spec)


def on_mesh_of(array: Operand) -> contextlib.AbstractContextManager[Any]:
    """A context in which new arrays are on the same mesh as this one."""
    # The user need not have set a mesh, and one program can switch it between Explicit and Auto.
    mesh = jax.typeof(array).sharding.mesh
    return contextlib.nullcontext() if mesh.empty else jax.sharding.use_abstract_mesh(mesh)
