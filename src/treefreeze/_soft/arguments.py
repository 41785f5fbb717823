"""Check the arguments of soft indexing, and give each of them one form."""

import operator
from typing import Any

import jax.numpy as jnp
import numpy as np

from treefreeze._trees.leaves import is_traced

DEFAULT_WIDTH = 0.75


def check_choice(name: str, given: Any, *choices: str) -> None:
    if not (isinstance(given, str) and given in choices):
        options = " or ".join(f'"{choice}"' for choice in choices)
        raise ValueError(f"`{name}` must be {options}, but it is {given!r}.")


def as_axes(axis: Any, shape: tuple[int, ...]) -> tuple[int, ...]:
    try:
        axes = tuple(map(operator.index, axis if isinstance(axis, tuple) else (axis,)))
    except TypeError:
        hint = " To index the flattened array, pass array.ravel()." if axis is None else ""
        raise TypeError(
            f"`axis` must be a Python int or a tuple of them, but it is {axis!r}.{hint}"
        ) from None
    for each in axes:
        if not -len(shape) <= each < len(shape) or shape[each] == 0:
            raise ValueError(f"An array of shape {shape} has no elements along axis {each}.")
    axes = tuple(each % len(shape) for each in axes)
    if not axes or len(set(axes)) < len(axes):
        raise ValueError(f"`axis` must name one or more different axes, but it is {axis}.")
    return axes


def as_positions(index: Any, axis: Any) -> list[Any]:
    """An array of positions for each axis, all of one shape."""
    if not isinstance(axis, tuple):
        index = (index,)
    elif not isinstance(index, tuple) or len(index) != len(axis):
        found = f"has {len(index)}" if isinstance(index, tuple) else "is not a tuple"
        raise TypeError(
            f"With axis={axis}, `index` must be a tuple with an entry for each axis, but it "
            f"{found}. For an array with a point in each row, pass tuple(points.T)."
        )
    positions = [_as_array("index", each) for each in index]
    for each in positions:
        if jnp.iscomplexobj(each) or each.dtype == bool:
            raise TypeError(f"`index` must hold real positions, but its dtype is {each.dtype}.")
    shapes = [each.shape for each in positions]
    try:
        shape = jnp.broadcast_shapes(*shapes)
    except ValueError:
        raise ValueError(
            f"The entries of `index` have shapes {shapes}, which do not broadcast together. For "
            "every pairing of rows and columns, pass (rows[:, None], columns)."
        ) from None
    return [jnp.broadcast_to(each, shape) for each in positions]


def as_widths(width: Any, axis: Any, kernel: str) -> list[Any]:
    """A number for each axis."""
    count = len(axis) if isinstance(axis, tuple) else 1
    several = isinstance(width, tuple | list) or np.ndim(width) == 1
    widths = list(width) if several and isinstance(axis, tuple) else [width] * count
    if len(widths) != count or not all(map(_is_width, widths)):
        more = ", or one for each axis" if isinstance(axis, tuple) else ""
        hint = f" Leave it out for the default of {DEFAULT_WIDTH}." if width is None else ""
        raise ValueError(
            f"`width` must be one number that is not negative{more}, but it is {width!r}.{hint}"
        )
    if kernel == "linear" and any(is_traced(each) or each != DEFAULT_WIDTH for each in widths):
        raise ValueError(
            'kernel="linear" always reads the two nearest elements, so it takes no `width`. '
            'Leave that out, or use kernel="gaussian".'
        )
    return widths


def as_values(value: Any, shape: tuple[int, ...], dtype: Any) -> Any:
    value = _as_array("value", value)
    if jnp.iscomplexobj(value) and not jnp.issubdtype(dtype, jnp.complexfloating):
        raise TypeError("`value` is complex but the array is real. Make the array complex first.")
    try:
        return jnp.broadcast_to(value.astype(dtype), shape)
    except ValueError:
        raise ValueError(
            f"`value` has shape {value.shape}, which does not broadcast to {shape}, "
            "the shape of the array with `index` in place of the indexed axes."
        ) from None


def _as_array(name: str, given: Any) -> Any:
    try:
        return jnp.asarray(given)
    except (TypeError, ValueError) as error:
        hint = " For points in several dimensions, `axis` must be a tuple too."
        raise TypeError(
            f"`{name}` must be a number or an array of numbers, but it is {given!r:.80}."
            + (hint if name == "index" and isinstance(given, tuple) else "")
        ) from error


def _is_width(width: Any) -> bool:
    if isinstance(width, tuple | list) or np.ndim(width) != 0 or np.iscomplexobj(width):
        return False
    try:
        return is_traced(width) or bool(width >= 0)
    except TypeError:
        return False
