"""Running one equation, if possible without compiling it.

JAX compiles each operation anew for each shape, and a solver has hundreds that only keep its books.
NumPy does the small ones whose results are the same on any processor.
"""

import functools
from collections.abc import Callable
from typing import Any, cast

import jax
import numpy as np
from jax.extend.core import JaxprEqn

from treefreeze._jaxpr.atoms import Atom, aval_of, is_inexact, is_plain_array
from treefreeze._jaxpr.walk import bind
from treefreeze._types import Operand, Operands

_LARGEST = 10_000  # elements


def run_equation(eqn: JaxprEqn, operands: Operands) -> Operands:
    """An equation's results. It waits for them, and so raises their errors."""
    if rule := _rule(eqn):
        pairs = zip(operands, eqn.invars, strict=True)
        arrays = [np.asarray(x, aval_of(atom).dtype) for x, atom in pairs]
        with np.errstate(all="ignore"):
            result = np.asarray(rule(*arrays, **eqn.params), aval_of(eqn.outvars[0]).dtype)
        if not any(map(_has_subnormals, [*arrays, result])):  # A device may take those for zero.
            return [cast("Operand", result)]
    if is_foreign(eqn):  # Its code may use any method of JAX's arrays.
        operands = [jax.device_put(x) if isinstance(x, np.ndarray) else x for x in operands]
    return jax.block_until_ready(bind(eqn, operands))


def is_foreign(eqn: JaxprEqn) -> bool:
    """Whether a library other than JAX defines its primitive, with Python code of its own."""
    impl = eqn.primitive.impl
    module = getattr(impl, "__module__", None) or "jax"
    return type(impl) is not functools.partial and module.partition(".")[0] != "jax"


@functools.lru_cache(maxsize=4096)
def _rule(eqn: JaxprEqn) -> Callable[..., Any] | None:
    name, atoms = eqn.primitive.name, [*eqn.invars, *eqn.outvars]
    if jax.process_count() > 1 or not all(map(_is_ordinary, atoms)):
        return None
    if name == "convert_element_type":  # NaN becomes an integer in more than one way.
        return None if is_inexact(atoms[0]) and not is_inexact(atoms[1]) else _MOVES["copy"]
    if function := _ELEMENTWISE.get(name):
        is_same = not eqn.params.get("out_dtype") and (name != "div" or is_inexact(atoms[0]))
        return (lambda *arrays, **_: function(*arrays)) if is_same else None
    return _MOVES.get(name)


def _is_ordinary(atom: Atom) -> bool:
    """Whether it is small, NumPy has its dtype, and its type says nothing of devices."""
    if not (is_plain_array(atom) and isinstance((aval := aval_of(atom)).dtype, np.dtype)):
        return False
    return aval.dtype.char in "?bhilqBHILQfd" and aval.size <= _LARGEST and aval.sharding.mesh.empty


def _has_subnormals(x: np.ndarray) -> bool:
    return x.dtype.kind == "f" and bool(np.any((x != 0) & (np.abs(x) < np.finfo(x.dtype).tiny)))


def _broadcast(x: np.ndarray, *, shape: Any, broadcast_dimensions: Any, **_: Any) -> np.ndarray:
    added = tuple(axis for axis in range(len(shape)) if axis not in broadcast_dimensions)
    return np.broadcast_to(np.expand_dims(x, added), shape)


def _select(which: np.ndarray, *cases: np.ndarray) -> np.ndarray:
    return functools.reduce(
        lambda x, i: np.where(which >= i, cases[i], x), range(1, len(cases)), cases[0]
    )


def _window(x: np.ndarray, starts: Any, sizes: Any) -> tuple[slice, ...]:
    """A dynamic slice, moved so that it lies within the array."""
    firsts = (
        min(max(int(i), 0), n - size) for i, n, size in zip(starts, x.shape, sizes, strict=True)
    )
    return tuple(slice(i, i + size) for i, size in zip(firsts, sizes, strict=True))


def _update(x: np.ndarray, new: np.ndarray, *starts: np.ndarray) -> np.ndarray:
    x = x.copy()
    x[_window(x, starts, new.shape)] = new
    return x


_MOVES: dict[str, Callable[..., Any]] = {
    "broadcast_in_dim": _broadcast,
    "copy": lambda x, **_: x,
    "dynamic_slice": lambda x, *starts, slice_sizes: x[_window(x, starts, slice_sizes)],
    "dynamic_update_slice": _update,
    "reshape": lambda x, new_sizes, dimensions, **_: (
        x if dimensions is None else x.transpose(dimensions)
    ).reshape(new_sizes),
    "select_n": _select,
    "squeeze": lambda x, dimensions: x.squeeze(dimensions),
    "stop_gradient": lambda x: x,
    "transpose": lambda x, permutation: x.transpose(permutation),
}
_ELEMENTWISE = {
    "add": np.add,
    "add_any": np.add,
    "and": np.bitwise_and,
    "div": np.divide,
    "eq": np.equal,
    "ge": np.greater_equal,
    "gt": np.greater,
    "le": np.less_equal,
    "lt": np.less,
    "mul": np.multiply,
    "ne": np.not_equal,
    "neg": np.negative,
    "not": np.invert,
    "or": np.bitwise_or,
    "sub": np.subtract,
}
