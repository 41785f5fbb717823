"""Every difference between the supported versions of JAX, and every match on its internal names.

Equations are taken as they come, untyped, so that only `_jaxprs` imports `jax.extend`.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import jax.tree_util as jtu

# Where JAX logs the error of a callback.
CALLBACK_LOGGER = "jax._src.callback"


def flatten_one_level(node: Any) -> tuple[list[tuple[Any, Any]], Any] | None:
    """A container's `(key, child)` pairs and its static data, or `None` for a leaf."""
    # JAX 0.8 has this only as a method of the registry.
    flat = jtu.default_registry.flatten_one_level_with_keys(node)
    if flat is None:
        return None
    pairs, data = flat
    if data is type(node) and hasattr(node, "_fields"):
        # JAX 0.10 gives every field of a named tuple the first one's name.
        pairs = zip(map(jtu.GetAttrKey, node._fields), node, strict=True)
    return list(pairs), data


def single_device_sharding(device: Any) -> jax.sharding.Sharding:
    # JAX 0.12 deprecates the class in favour of a function that JAX 0.8 lacks.
    make = getattr(jax.sharding, "make_single_device_sharding", None)
    return (make or jax.sharding.SingleDeviceSharding)(device)


def bind_arguments(primitive: Any, params: Mapping[str, Any]) -> tuple[list[Any], dict[str, Any]]:
    """What `primitive.bind` takes before an equation's operands, and its keywords."""
    found = primitive.get_bind_params(params)
    # JAX 0.8 passes the functions that a primitive calls as leading operands.
    return (list(found[0]), found[1]) if isinstance(found, tuple) else ([], found)


def scan_layout(eqn: Any) -> tuple[int, int]:
    """How many of a `scan`'s operands are constants, and how many after them are carried."""
    if "num_consts" in eqn.params:
        return eqn.params["num_consts"], eqn.params["num_carry"]
    consts, carry, _ = eqn.params["ft_in"].unpack()
    return len(consts), len(carry)


def prevents_cse(eqn: Any) -> bool:
    """A `checkpoint`'s flag as one bool. It may have one for each operand."""
    flags = eqn.params["prevent_cse"]
    return any(flags) if isinstance(flags, tuple) else flags


def starts_a_trace(frame: Any) -> bool:
    """Whether this frame of a traceback is JAX's own, turning a function into a jaxpr."""
    return frame.function_name.startswith("trace_to_")


def is_numerical_source(file: str) -> bool:
    """Whether a file defines functions of `jax.numpy`, `jax.nn`, `jax.ops` or `jax.scipy`."""
    folders = (
        Path(jax.__file__).parent / "_src" / name for name in ("numpy", "nn", "ops", "scipy")
    )
    plumbing = ("array_methods.py", "indexing.py", "scatter.py", "ufunc_api.py", "ufuncs.py")
    return any(map(Path(file).is_relative_to, folders)) and not file.endswith(plumbing)


def public_name(function: str) -> str:
    """The name that users know, for a private function of JAX's such as `_logsumexp_impl`."""
    return function.split(".")[0].strip("_").removesuffix("_impl")
