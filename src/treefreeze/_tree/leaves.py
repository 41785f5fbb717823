"""Questions about one leaf."""

import functools
import math
from typing import Any

import jax
import jax.core
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Shaped

from treefreeze._types import Shape

NUMBERS = (bool, int, float, complex)
NUMPY = (np.ndarray, np.generic)
_JAX = (jax.Array, jax.ShapeDtypeStruct)
_NOT_NUMERIC = "OSUTMm"  # NumPy's objects, strings and dates


def is_array(value: Any) -> bool:
    if isinstance(value, NUMPY):
        return value.dtype.kind not in _NOT_NUMERIC and value.dtype.names is None
    return isinstance(value, _JAX)


def is_number(value: Any) -> bool:
    """Whether this is a Python number. `np.float64` inherits from `float`, but is an array."""
    return isinstance(value, NUMBERS) and not isinstance(value, np.generic)


def is_numeric(value: Any) -> bool:
    return is_array(value) or is_number(value)


def is_array_like(value: Any) -> bool:
    return is_numeric(value) or _converts(value)


def is_inexact_array(value: Any) -> bool:
    return is_array(value) and _is_inexact(value.dtype)


def is_inexact_array_like(value: Any) -> bool:
    if is_array(value):
        return _is_inexact(value.dtype)
    if _converts(value):
        return is_inexact_array(value.__jax_array__())
    return isinstance(value, float | complex)


def is_traced(value: Any) -> bool:
    return isinstance(value, jax.core.Tracer)


def is_key(value: Any) -> bool:
    """Whether this is a typed PRNG key."""
    return is_array(value) and jnp.issubdtype(value.dtype, jax.dtypes.prng_key)


def is_too_wide(value: Any) -> bool:
    """Whether JAX would round this NumPy value, as it does float64 unless x64 is on."""
    return isinstance(value, NUMPY) and jax.dtypes.canonicalize_dtype(value.dtype) != value.dtype


def shape_of(value: Any) -> Shape | None:
    """An array's shape, `()` for a Python number, and `None` for anything else."""
    if is_array(value):
        return tuple(value.shape)
    return () if is_number(value) else None


def dtype_of(value: Any) -> np.dtype:
    """An array's own dtype, or the one that JAX would give a Python number."""
    return value.dtype if is_array(value) else jnp.result_type(value)


def size_of(shape: Shape | None) -> int:
    return 0 if shape is None else math.prod(shape)


def broadcasts(shape: Shape, to: Shape) -> bool:
    pairs = zip(shape[::-1], to[::-1], strict=False)
    return len(shape) <= len(to) and all(own in (1, full) for own, full in pairs)


def at_least_float32(dtype: DTypeLike) -> np.dtype:
    """An inexact dtype, or float32 in place of a narrower one, all of whose values that holds."""
    return np.dtype(np.float32 if jnp.finfo(dtype).bits < 32 else dtype)


def describe(value: Any) -> str:
    """A value's type in a few characters, such as `float32[2, 3]` or `Python int`."""
    if is_array(value):
        return f"{value.dtype}[{', '.join(map(str, value.shape))}]"
    if value is None:
        return "None"
    return ("Python " if is_number(value) else "") + type(value).__name__


def is_staging() -> bool:
    """Whether operations on concrete arrays are traced too: true under `jit`, not under `grad`."""
    return is_traced(jax.lax.iota(jnp.int32, 1))


def as_strong_array(value: Any) -> Shaped[Array, "..."]:
    """A JAX array that is not weakly typed, so that arithmetic on it returns its own type."""
    array = jnp.asarray(value, type(value) if type(value) is float else None)
    return array.astype(array.dtype) if getattr(array, "weak_type", False) else array


def in_dtype_of(model: Any, array: Any) -> Any:
    return array if array.dtype == model.dtype else array.astype(model.dtype)


def committed_sharding(value: Any) -> jax.sharding.Sharding | None:
    """The sharding of an array that was placed explicitly, or `None` if JAX may move it."""
    return value.sharding if isinstance(value, jax.Array) and value.committed else None


def on_host(value: Any) -> np.ndarray:
    """A NumPy array. If the value is sharded over several processes, they must all call this."""
    if isinstance(value, jax.Array) and not (
        value.is_fully_addressable or value.is_fully_replicated
    ):
        from jax.experimental.multihost_utils import process_allgather

        with jax.ensure_compile_time_eval():  # The caller may be inside `jit`.
            return np.asarray(process_allgather(value, tiled=True))
    return np.asarray(value)


def on_devices(value: Any, sharding: jax.sharding.Sharding | None) -> Any:
    """`jax.device_put`, except that each of several processes places only its own shards.

    JAX would gather a whole copy from each process to compare them, and refuse any NaN.
    """
    is_local = not is_traced(value) and getattr(value, "is_fully_addressable", True)
    if sharding is None or sharding.is_fully_addressable or not is_local:
        return jax.device_put(value, sharding)
    if is_key(value) or getattr(value, "weak_type", False):  # NumPy has neither
        return jax.jit(jnp.asarray, out_shardings=sharding)(value)
    array = np.asarray(value)
    return jax.make_array_from_callback(array.shape, sharding, array.__getitem__)


def _converts(value: Any) -> bool:
    return getattr(type(value), "__jax_array__", None) is not None


@functools.cache
def _is_inexact(dtype: Any) -> bool:
    # NumPy's own `issubdtype` does not know bfloat16 and float8.
    return bool(jnp.issubdtype(dtype, jnp.inexact))
