"""Every difference between the supported versions of JAX, and each match on its internal names."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import jax.tree_util as jtu
from jax.extend import core
from jax.extend.core import Jaxpr, JaxprEqn, Primitive

# In newer JAX this is an undeclared alias of `Jaxpr`.
ClosedJaxpr = core.ClosedJaxpr  # pyright: ignore[reportPrivateImportUsage]

# Where JAX logs the error of a callback.
CALLBACK_LOGGER = "jax._src.callback"

# Options with which XLA compiles for a CPU in half the time. Later versions abort on this one.
QUICK_CODEGEN = {"xla_cpu_use_fusion_emitters": False} if jax.__version_info__ < (0, 11) else {}
# Without them, JAX 0.8 can crash while it compiles a ring buffer whose algebra is not simplified.
UNSIMPLIFIED_CODEGEN = QUICK_CODEGEN if jax.__version_info__ < (0, 10) else {}

# The function inside `jax.nn.logsumexp` that has a custom derivative.
LOGSUMEXP = "_logsumexp_impl"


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


def primitive_name(eqn: JaxprEqn) -> str:
    """The name of an equation's operation.

    Under flags such as `jax_remat3`, many operations are objects that one primitive calls. Each
    goes by its class, except that a `checkpoint` keeps its usual name.
    """
    if eqn.primitive.name != "call_hi_primitive":
        return eqn.primitive.name
    name = type(eqn.params["_prim"]).__name__
    return "remat2" if name == "RematTraced" else name


def params_of(eqn: JaxprEqn) -> Mapping[str, Any]:
    """An equation's parameters, also for a `checkpoint` that keeps them in an object."""
    is_object = "_prim" in eqn.params and primitive_name(eqn) == "remat2"
    return eqn.params["_prim"].params if is_object else eqn.params


def changed_params(eqn: JaxprEqn, changes: Mapping[str, Any]) -> dict[str, Any]:
    """What `eqn.params` would be, with these `changes` to what `params_of` gives."""
    if not changes or (params := params_of(eqn)) is eqn.params:
        return {**eqn.params, **changes}
    params = {name: changes.get(name, value) for name, value in params.items()}
    return {"_prim": type(eqn.params["_prim"])(**params | {"jaxpr": close(params["jaxpr"])})}


def close(jaxpr: Jaxpr | ClosedJaxpr) -> ClosedJaxpr:
    """A jaxpr as a closed one. Older JAX has two types, and `checkpoint` holds the open one."""
    return jaxpr if isinstance(jaxpr, ClosedJaxpr) else ClosedJaxpr(jaxpr, ())


def bind_arguments(
    primitive: Primitive, params: Mapping[str, Any]
) -> tuple[list[Any], dict[str, Any]]:
    """What `primitive.bind` takes before an equation's operands, and its keywords."""
    found = primitive.get_bind_params(params)
    # JAX 0.8 passes the functions that a primitive calls as leading operands.
    return (list(found[0]), found[1]) if isinstance(found, tuple) else ([], found)


def scan_layout(eqn: JaxprEqn) -> tuple[int, int]:
    """How many of a `scan`'s operands are constants, and how many after them are carried."""
    if "num_consts" in eqn.params:
        return eqn.params["num_consts"], eqn.params["num_carry"]
    consts, carry, _ = eqn.params["ft_in"].unpack()
    return len(consts), len(carry)


def while_layout(eqn: JaxprEqn) -> tuple[ClosedJaxpr, ClosedJaxpr, tuple[int, int]]:
    """A `while`'s condition, its body, and how many of its operands are the constants of each."""
    params = eqn.params
    counts = params["cond_nconsts"], params["body_nconsts"]
    return params["cond_jaxpr"], params["body_jaxpr"], counts


def prevents_cse(eqn: JaxprEqn) -> bool:
    """A `checkpoint`'s flag as one bool. It may have one for each operand."""
    flags = params_of(eqn).get("prevent_cse", True)
    return any(flags) if isinstance(flags, tuple) else flags


def count_of_constants(eqn: JaxprEqn) -> int:
    """How many of the first operands of a custom derivative its function closed over."""
    return eqn.params.get("num_consts", 0)


def trace_of(value: object) -> object:
    """The trace that a tracer belongs to, or `None` for any other value."""
    return getattr(value, "_trace", None)


def is_named_axis_effect(effect: object) -> bool:
    return type(effect).__name__ == "NamedAxisEffect"


def starts_a_trace(frame: Any) -> bool:
    """Whether this frame of a traceback is the one in which JAX starts to trace a function."""
    return frame.function_name.startswith("trace_to_")


def is_jax_source(file: str | None) -> bool:
    return file is not None and Path(file).is_relative_to(Path(jax.__file__).parent)


def is_array_source(file: str | None) -> bool:
    """Whether a file defines functions of `jax.numpy`, `jax.nn` or `jax.ops`."""
    folders = (Path(jax.__file__).parent / "_src" / name for name in ("numpy", "nn", "ops"))
    return file is not None and any(map(Path(file).is_relative_to, folders))


def is_numerical_source(file: str) -> bool:
    """Whether a file defines functions of `jax.numpy`, `jax.nn`, `jax.ops` or `jax.scipy`."""
    is_scipy = Path(file).is_relative_to(Path(jax.__file__).parent / "_src" / "scipy")
    plumbing = ("array_methods.py", "indexing.py", "scatter.py", "ufunc_api.py", "ufuncs.py")
    return (is_scipy or is_array_source(file)) and not file.endswith(plumbing)


def public_name(function: str) -> str:
    """The name that users know, for a private function of JAX's such as `_logsumexp_impl`."""
    return function.split(".")[0].strip("_").removesuffix("_impl")
