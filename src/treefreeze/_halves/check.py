"""Checking that the frozen part of a tree kept its bits."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from treefreeze._elements.picks import Pick, take
from treefreeze._elements.region import Region
from treefreeze._errors import quoted
from treefreeze._specs.coerce import SpecLike
from treefreeze._specs.resolve import concrete, resolve
from treefreeze._trees import leaves
from treefreeze._trees.flatten import PyTree
from treefreeze._trees.outline import Outline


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
