"""Holding part of a tree constant, and checking that it kept its bits."""

from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from treefreeze._errors import quoted
from treefreeze._regions.arrays import choose
from treefreeze._regions.picks import Pick, TracedPick, as_mask, take
from treefreeze._regions.region import Region
from treefreeze._specs.coerce import SpecLike
from treefreeze._specs.resolve import concrete, resolve
from treefreeze._tree import leaves
from treefreeze._tree.outline import Outline
from treefreeze._types import PyTree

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
        wanted = leaves.on_host(source)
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
        source = np.broadcast_to(leaves.on_host(source).astype(leaf.dtype), leaf.shape)
        return pick.put(leaf, pick.take(source)) if isinstance(pick, Region) else source.copy()
    leaf = jnp.asarray(leaf)
    source = source if leaves.is_key(leaf) else jnp.asarray(source).astype(leaf.dtype)
    if pick is True and jax.typeof(source) == jax.typeof(leaf):
        return source
    return choose(as_mask(pick), source, leaf)


def assert_frozen(before: PyTree, after: PyTree, spec: SpecLike = True) -> None:
    """Check that the selected part of `before` is in `after`, bit for bit.

    So a NaN equals itself, and `-0.0` does not equal `0.0`.

    Args:
        before: The tree as it was.
        after: A tree of the same structure.
        spec: A spec for what must not have changed, such as `~trainer.selection`.

    Returns:
        Nothing, if no selected bit has changed.

    Raises:
        AssertionError: It names each leaf that differs, in how many elements and by how much.

    Examples:
        >>> before = {"w": jnp.zeros(3)}
        >>> after = {"w": jnp.array([0.0, 0.0, 0.5])}
        >>> tfz.assert_frozen(before, after, tfz.index[:2])
        >>> tfz.assert_frozen(before, after)
        Traceback (most recent call last):
        AssertionError: 1 frozen leaf changed:
          "w": 1 of 3 elements, by up to 0.5
    """
    __tracebackhide__ = True
    outline = Outline(before)
    picks = concrete(outline, resolve(outline, spec))
    try:
        counterparts = outline.counterparts(after, "after")
    except ValueError as error:
        raise AssertionError(str(error)) from None
    changes = []
    for name, old, new, pick in zip(
        outline.names, outline.leaves, counterparts, picks, strict=True
    ):
        if pick is not False and old is not new:
            _check_readable(name, old, new)
            if change := _change(old, new, pick):
                changes.append(f"  {quoted(name)}: {change}")
    if changes:
        count = f"{len(changes)} frozen {'leaf' if len(changes) == 1 else 'leaves'}"
        raise AssertionError("\n".join([f"{count} changed:", *changes]))


def _check_readable(name: str, *values: Any) -> None:
    if any(map(leaves.is_traced, values)):
        raise TypeError("assert_frozen compares values, so call it outside `jit` and `grad`.")
    if any(isinstance(value, jax.Array) and value.is_deleted() for value in values):
        raise ValueError(
            f"{quoted(name)} was donated, so its values are gone. Compare with a copy from before "
            "training: copy.deepcopy(model)."
        )


def _change(old: Any, new: Any, pick: Pick) -> str | None:
    if not leaves.is_numeric(old) or not leaves.is_numeric(new):
        same = type(old) is type(new) and np.array_equal(old, new)
        return None if same else f"was {old!r}, is {new!r}"
    a, b = _on_host(old, new), _on_host(new, old)
    if (a.dtype, a.shape) != (b.dtype, b.shape):
        return f"was {leaves.describe(old)}, is {leaves.describe(new)}"
    a, b = take(pick, a), take(pick, b)
    if a.dtype == object:  # Python ints beyond 64 bits
        return None if old == new else f"was {old!r}, is {new!r}"
    count = pick.size if isinstance(pick, Region) else np.size(old)
    differs = (_bytes(a, count) != _bytes(b, count)).any(axis=1)
    if not differs.any():
        return None
    return f"{differs.sum():,} of {count:,} elements" + _extent(a, b, differs, old)


def _on_host(value: Any, other: Any) -> np.ndarray:
    if leaves.is_key(value):
        return leaves.on_host(jax.random.key_data(value))
    if leaves.is_number(value) and isinstance(other, jax.Array):
        # `jax.jit` turns a Python number into an array, which is no change in itself.
        return np.asarray(jnp.asarray(value))
    return leaves.on_host(value)


def _bytes(array: np.ndarray, count: int) -> np.ndarray:
    """One row of bytes for each of `count` elements."""
    flat = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
    return flat.reshape(count, flat.size // max(count, 1))


def _extent(a: np.ndarray, b: np.ndarray, differs: np.ndarray, leaf: Any) -> str:
    if leaves.is_key(leaf):
        return ""
    # Python's numbers are wide enough for the difference of any two elements.
    wide = complex if leaves.is_inexact_array(a) else object
    with np.errstate(invalid="ignore", over="ignore"):
        largest = np.max(
            abs(a.reshape(-1)[differs].astype(wide) - b.reshape(-1)[differs].astype(wide))
        )
    if largest != largest:
        return ", to or from a NaN"
    return f", by up to {largest:.3g}" if largest else ", in the sign of a zero"
