"""`apply_updates`: adding updates to a model, so that elements without one keep their bits."""

import functools
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Inexact

from treefreeze._errors import quoted
from treefreeze._regions.arrays import choose, sharded_like
from treefreeze._regions.region import Packed
from treefreeze._tree import leaves
from treefreeze._tree.outline import Outline
from treefreeze._types import PyTree

_Tree = TypeVar("_Tree")


class NotANumberError(TypeError, ValueError):
    """A leaf or its update is not a number. Code written for Equinox catches a `TypeError`."""


def apply_updates(model: _Tree, updates: PyTree) -> _Tree:
    """Add `updates` to `model`, keeping its dtypes.

    A leaf whose update is `None` stays the same object. An element whose update is zero keeps its
    bits, even `-0.0` or a subnormal, and the result is still differentiable in that update.

    Args:
        model: Any tree.
        updates: A tree of the same structure, such as an optimiser gives. `None` may stand for a
            leaf or for a whole subtree.

    Returns:
        A new tree like `model`.

    Raises:
        ValueError: An update is neither a scalar nor of its leaf's shape, or the leaf's dtype
            cannot hold it. If either is not a number, the error is also a `TypeError`.

    Examples:
        >>> tfz.apply_updates({"c": 2.0, "d": 1}, {"c": -0.5, "d": None})
        {'c': 1.5, 'd': 1}
    """
    outline = Outline(model)
    pairs = zip(outline.leaves, outline.counterparts(updates, "updates"), strict=True)
    result: list[Any] = []
    for leaf, update in pairs:
        if is_no_update(update) or (leaves.is_key(leaf) and _is_boolean(update)):
            result.append(leaf)
        elif problem := _problem(leaf, update):
            are_numbers = leaves.is_numeric(leaf) and leaves.is_numeric(update)
            raise (ValueError if are_numbers else NotANumberError)(
                f"Cannot add an update of {leaves.describe(update)} to "
                f"{quoted(outline.names[len(result)])}, which is {leaves.describe(leaf)}: "
                f"{problem}."
            )
        else:
            result.append(_add(leaf, update))
    return outline.treedef.unflatten(result)


def is_no_update(update: Any) -> bool:
    """`None`, or the gradient that JAX gives an integer."""
    return update is None or getattr(update, "dtype", None) == jax.dtypes.float0


def _is_boolean(update: Any) -> bool:
    """Whether this is the boolean zero that `filter_optimizer` gives for a float0 gradient."""
    return leaves.is_array(update) and update.dtype == bool


def _problem(leaf: Any, update: Any) -> str | None:
    if isinstance(update, Packed):
        return "apply packed updates to the selected half, then `combine`"
    if not leaves.is_numeric(leaf) or not leaves.is_numeric(update) or leaves.is_key(leaf):
        return "both must be numbers or arrays; use None for a leaf that stays as it is"
    if np.shape(update) not in ((), np.shape(leaf)):
        return f"its shape {np.shape(update)} must be the leaf's, {np.shape(leaf)}, or a scalar's"
    if jnp.iscomplexobj(update) and not jnp.iscomplexobj(leaf):
        return "a real leaf cannot hold it; take its real part, or make the leaf complex"
    rounds = leaves.is_inexact_array_like(update) and not leaves.is_inexact_array_like(leaf)
    if rounds and not leaves.is_traced(update) and np.any(leaves.on_host(update) % 1):
        return "an integer cannot hold a fraction; make the leaf a float, or its update None"
    return None


def _add(leaf: Any, update: Any) -> ArrayLike:
    traced = leaves.is_traced(update)
    if leaves.is_number(leaf) and not traced and not update:
        return leaf
    if leaves.is_number(leaf) and leaves.is_number(update):
        return type(leaf)(leaf + (update if isinstance(leaf, float | complex) else round(update)))
    if leaves.is_too_wide(leaf) and not traced:
        update = leaves.on_host(update).astype(leaf.dtype)
        total = np.add(leaf, update, out=np.array(leaf), where=update != 0)
        return total if isinstance(leaf, np.ndarray) else total[()]
    return _add_arrays(leaf, update)


@functools.partial(jax.jit, inline=True)
def _add_arrays(leaf: Any, update: Any) -> Array:
    leaf = jnp.asarray(leaf)
    update = sharded_like(leaf, jnp.asarray(update))
    if leaves.is_inexact_array(leaf):
        return _add_keeping_bits(leaf, update)
    # A float32 cannot hold every int32, so the sum is taken in integers.
    whole = jnp.round(update) if leaves.is_inexact_array(update) else update
    return leaf + whole.astype(leaf.dtype)


def _sum(leaf: Any, update: Any) -> Inexact[Array, "..."]:
    # Add in the wider type and round once. JAX has no promotion rule for float8.
    wider = leaves.is_inexact_array(update) and not update.weak_type
    wider = wider and jnp.finfo(update.dtype).bits > jnp.finfo(leaf.dtype).bits
    dtype = (
        update.dtype if wider and jnp.iscomplexobj(update) == jnp.iscomplexobj(leaf) else leaf.dtype
    )
    return (leaf.astype(dtype) + update.astype(dtype)).astype(leaf.dtype)


@jax.custom_jvp
def _add_keeping_bits(leaf: Any, update: Any) -> Inexact[Array, "..."]:
    return choose(update == jnp.zeros_like(update), leaf, _sum(leaf, update))


@_add_keeping_bits.defjvp
def _add_tangents(primals: Any, tangents: Any) -> tuple[Array, Array]:
    # The plain derivative of the `where` would cut a zero update off from a meta-learner's loss.
    leaf, update = tangents
    return _add_keeping_bits(*primals), leaf if is_no_update(update) else _sum(leaf, update)
