"""Any numeric leaf as a tensor that safetensors can hold, and back."""

import re
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import safetensors
from jax.typing import DTypeLike
from jaxtyping import ArrayLike

from treefreeze._errors import quoted
from treefreeze._tree import leaves

DTYPES = {
    "BOOL": np.dtype(np.bool_),
    **{f"I{bits}": np.dtype(f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"U{bits}": np.dtype(f"uint{bits}") for bits in (8, 16, 32, 64)},
    **{f"F{bits}": np.dtype(f"float{bits}") for bits in (16, 32, 64)},
    "C64": np.dtype(np.complex64),
    "BF16": np.dtype(jnp.bfloat16),
    "F8_E4M3": np.dtype(jnp.float8_e4m3fn),
    "F8_E4M3FNUZ": np.dtype(jnp.float8_e4m3fnuz),
    "F8_E5M2": np.dtype(jnp.float8_e5m2),
    "F8_E5M2FNUZ": np.dtype(jnp.float8_e5m2fnuz),
    "F8_E8M0": np.dtype(jnp.float8_e8m0fnu),
}
if safetensors.__version__.startswith("0.7."):  # It lacks these, so they are saved as bytes.
    del DTYPES["F8_E4M3FNUZ"], DTYPES["F8_E5M2FNUZ"]


def unwrapped(leaf: Any) -> Any:
    """The array that a leaf with `__jax_array__` stands for, and any other leaf as it is."""
    converts = not leaves.is_numeric(leaf) and leaves.is_array_like(leaf)
    return leaf.__jax_array__() if converts else leaf


def check_savable(name: str, leaf: Any) -> None:
    """Refuse a leaf whose values this process cannot read."""
    subject = f"Cannot save {quoted(name)}"
    if leaves.is_traced(leaf):
        raise TypeError(f"{subject}: it is traced. Save outside `jit`, `grad` and `vmap`.")
    if isinstance(leaf, jax.ShapeDtypeStruct) or not leaves.is_numeric(leaf):
        raise TypeError(f"{subject}: a {type(leaf).__name__} has no numeric values.")
    if isinstance(leaf, jax.Array) and leaf.is_deleted():
        raise ValueError(f"{subject}: it was deleted, as a donated argument is. Save the result.")


def encode(leaf: Any) -> tuple[np.ndarray, str | None]:
    """A contiguous tensor, and a tag for `decode` unless the tensor is the leaf as it is."""
    if leaves.is_key(leaf):
        return _contiguous(jax.random.key_data(leaf)), f"key:{jax.random.key_impl(leaf)}"
    if leaves.is_number(leaf):
        return _encode_number(leaf)
    array = _contiguous(leaf)
    if array.dtype in DTYPES.values():
        return array, None
    return array[..., None].view(np.uint8), f"bytes:{array.dtype.name}"


def decode(tensor: np.ndarray, tag: str | None) -> Any:
    """The NumPy array, Python number or typed key that `encode` was given.

    Raises:
        ValueError: The tag is unknown, or does not fit the tensor.
    """
    if tag is None:
        return tensor
    try:
        match tag.split(":"), tensor.dtype.name, tensor.shape:
            case ["key", implementation], "uint32", _:
                return jax.random.wrap_key_data(jnp.asarray(tensor), impl=implementation)
            case ["python", "bool" | "int" | "float"], "bool" | "int64" | "float64", ():
                return tensor.item()
            case ["python", "int"], "uint8", (_,):
                return int.from_bytes(tensor.tobytes(), "little", signed=True)
            case ["python", "complex"], "float64", (2,):
                return complex(*tensor)
            case ["bytes", dtype], "uint8", (*shape, _) if re.fullmatch(r"[a-z]+\d\w*", dtype):
                if leaves.is_array(array := tensor.view(dtype).reshape(shape)):
                    return array
    except (TypeError, ValueError) as error:
        raise ValueError(f"its type is {tag!r}, which cannot be read here: {error}") from None
    raise ValueError(f"{leaves.describe(tensor)} cannot stand for the type {tag!r}")


def can_cast(stored: Any, leaf: Any) -> bool:
    """Whether these are arrays of two different floating dtypes, both real or both complex."""
    if not (leaves.is_inexact_array(stored) and leaves.is_inexact_array(leaf)):
        return False
    kinds = {jnp.issubdtype(array.dtype, jnp.complexfloating) for array in (stored, leaf)}
    return len(kinds) == 1 and stored.dtype != native(leaf.dtype)


def cast(array: np.ndarray, dtype: DTypeLike) -> np.ndarray:
    """An array in another floating dtype.

    Raises:
        OverflowError: A value would change by more than rounding. The text is a clause.
    """
    # NumPy converts every narrow float to and from float32, but not to every other.
    exact = array.astype(np.float32) if array.itemsize < 4 else array
    with np.errstate(over="ignore", invalid="ignore"):
        result = exact.astype(dtype)
        if np.can_cast(exact.dtype, dtype):
            return result
        back, limits = result.astype(exact.dtype), jnp.finfo(dtype)
        lost = (np.isfinite(back) != np.isfinite(exact)) | (np.isnan(back) != np.isnan(exact))
        if limits.bits < 8:  # These have no infinity and no NaN, and stop at their largest value.
            lost |= abs(exact) > float(limits.max) * (1 + float(limits.eps) / 2)
    if lost.any():
        raise OverflowError(f"its value {exact[lost][0]:.6g} overflows {np.dtype(dtype)}")
    return result


def _encode_number(number: int | float | complex) -> tuple[np.ndarray, str]:
    if isinstance(number, bool):
        return np.array(number), "python:bool"
    if isinstance(number, float):
        return np.array(number, np.float64), "python:float"
    if isinstance(number, complex):
        return np.array([number.real, number.imag]), "python:complex"
    if number.bit_length() < 64:
        return np.array(number, np.int64), "python:int"
    digits = number.to_bytes(number.bit_length() // 8 + 1, "little", signed=True)
    return np.frombuffer(digits, np.uint8), "python:int"


def _contiguous(array: ArrayLike) -> np.ndarray:
    """A row-major array on the host. safetensors copies memory with no regard to strides."""
    array = leaves.on_host(array)
    return np.asarray(array, native(array.dtype), order="C")


def native(dtype: Any) -> Any:
    """The same dtype in this machine's byte order."""
    return dtype if getattr(dtype, "isnative", True) else dtype.newbyteorder("=")
