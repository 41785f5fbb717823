"""Holding part of a tree still inside a differentiated function."""

from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from treefreeze._elements.bits import choose
from treefreeze._elements.picks import TracedPick, as_mask
from treefreeze._elements.region import Region
from treefreeze._errors import quoted
from treefreeze._specs.coerce import SpecLike
from treefreeze._specs.resolve import resolve
from treefreeze._trees import leaves
from treefreeze._trees.flatten import PyTree
from treefreeze._trees.outline import Outline

_Tree = TypeVar("_Tree")


def stop_gradient(tree: _Tree, spec: SpecLike = True) -> _Tree:
    """The same values, with the selected part a constant to every order and in both modes.

    Args:
        tree: Any tree, inside a function that is differentiated.
        spec: A spec for the leaves or elements that get no gradient. Its masks may be traced.

    Returns:
        A tree like `tree`.

    Examples:
        >>> jax.grad(lambda x: tfz.stop_gradient(x, tfz.index[0]).sum())(jnp.ones(3)).tolist()
        [0.0, 1.0, 1.0]
    """
    outline = Outline(tree)
    return outline.treedef.unflatten(map(_stop, outline.leaves, resolve(outline, spec)))


def _stop(leaf: Any, pick: TracedPick = True) -> Any:
    if pick is False or not (leaves.is_traced(leaf) and leaves.is_inexact_array(leaf)):
        return leaf
    constant = lax.stop_gradient(leaf)
    return constant if pick is True else choose(as_mask(pick), constant, leaf)


def pin(tree: _Tree, values: PyTree, spec: SpecLike) -> _Tree:
    """`tree`, with the selected part replaced by that of `values`.

    No gradient flows through that part, to either argument. Arrays keep their dtypes.

    Args:
        tree: Any tree.
        values: A tree of the same structure and shapes, or one scalar for all selected numbers.
        spec: A spec for the leaves or elements to replace. Its masks may be traced.

    Returns:
        A new tree like `tree`.

    Examples:
        >>> tfz.pin(jnp.ones(4), 0.0, tfz.index[[0, -1]]).tolist()
        [0.0, 1.0, 1.0, 0.0]
    """
    outline = Outline(tree)
    if leaves.shape_of(values) == ():
        sources = [
            values if leaves.is_numeric(leaf) and not leaves.is_key(leaf) else leaf
            for leaf in outline.leaves
        ]
    else:
        sources = outline.counterparts(values, "values")
    result: list[Any] = []
    for leaf, source, pick in zip(outline.leaves, sources, resolve(outline, spec), strict=True):
        if pick is not False and (problem := _problem(leaf, source, pick)):
            raise ValueError(
                f"Cannot pin {quoted(outline.names[len(result)])}, which is "
                f"{leaves.describe(leaf)}, to {leaves.describe(source)}: {problem}."
            )
        result.append(leaf if pick is False else _pin(leaf, _stop(source), pick))
    return outline.treedef.unflatten(result)


def _problem(leaf: Any, source: Any, pick: TracedPick) -> str | None:
    kinds = (leaves.is_numeric, leaves.is_key)
    if source is None or any(is_kind(leaf) != is_kind(source) for is_kind in kinds):
        return "`values` needs a leaf of the same kind there; or select less"
    if leaves.shape_of(source) not in ((), leaves.shape_of(leaf)):
        return f"its shape {np.shape(source)} must be the leaf's, {np.shape(leaf)}, or a scalar's"
    if not leaves.is_numeric(leaf) or leaves.is_key(leaf):
        return None
    if jnp.iscomplexobj(source) and not jnp.iscomplexobj(leaf):
        return "a real leaf cannot hold a complex value"
    if not leaves.is_inexact_array_like(leaf) and not leaves.is_traced(source):
        wanted = np.asarray(source)
        if wanted.ndim and isinstance(pick, Region):
            wanted = pick.take(wanted)
        with np.errstate(invalid="ignore"):
            if np.any(wanted.astype(getattr(leaf, "dtype", type(leaf))) != wanted):
                return "its dtype cannot hold that value; select less, or make the leaf a float"
    return None


def _pin(leaf: Any, source: Any, pick: TracedPick) -> Any:
    if leaves.is_number(leaf):
        return source.astype(type(leaf)) if leaves.is_traced(source) else type(leaf)(source)
    if not leaves.is_array(leaf):
        return source
    if leaves.is_too_wide(leaf) and not leaves.is_traced(source) and not leaves.is_traced(pick):
        source = np.broadcast_to(np.asarray(source).astype(leaf.dtype), leaf.shape)
        return pick.put(leaf, pick.take(source)) if isinstance(pick, Region) else source.copy()
    leaf = jnp.asarray(leaf)
    source = source if leaves.is_key(leaf) else jnp.asarray(source).astype(leaf.dtype)
    if pick is True and jax.typeof(source) == jax.typeof(leaf):
        return source
    return choose(as_mask(pick), source, leaf)
