"""`soft_take`, `soft_set` and `soft_add`, and the checks of their arguments."""

import dataclasses
import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, ArrayLike, Inexact

from treefreeze._jaxpr.derivatives import with_tangent_of
from treefreeze._jaxpr.walk import sub_jaxprs
from treefreeze._soft import kernels, windows
from treefreeze._tree.leaves import at_least_float32, is_traced

Numbers = ArrayLike | Sequence[Any]

DEFAULT_WIDTH = 0.75


def soft_take(
    array: Numbers,
    index: Numbers,
    *,
    axis: int | tuple[int, ...] = 0,
    width: Numbers = DEFAULT_WIDTH,
    exact: bool = False,
    kernel: Literal["gaussian", "linear"] = "gaussian",
    mode: Literal["clip", "drop", "wrap"] = "clip",
) -> Inexact[Array, "..."]:
    """Read an array at real-valued positions, differentiably in every argument.

    Each result is a weighted average of the elements near its position. Element `i` is at position
    `i`, and a negative position wraps around only with `mode="wrap"`.

    Args:
        array: What to read. Integers and booleans become floats.
        index: A position, or an array of them. If `axis` is a tuple, a tuple with such an entry for
            each axis, as in `(rows, columns)`. The entries broadcast together.
        axis: The axis that `index` counts along, or a tuple of axes for points in several
            dimensions.
        width: The Gaussian's standard deviation in elements, or a tuple with one for each axis. At
            0 this is ordinary indexing at the nearest element. A point costs about `12 * width`
            reads along each axis. It may be traced, and so learned.
        exact: Return the element nearest to each position, and use the weights only for gradients.
        kernel: `"gaussian"` is smooth, and blurs the array. `"linear"` interpolates between the two
            nearest elements along each axis, so it passes exactly through them. It has no `width`.
        mode: With `"clip"` the weights inside the array add up to 1, and a position beyond an end
            tends to the element there. With `"drop"` the array is as if surrounded by zeros.
            With `"wrap"` it repeats, as a wavetable or an angle does.

    Returns:
        An array of the shape that indexing those axes with arrays of integers would give.

    Examples:
        >>> ramp = 10.0 * jnp.arange(9)
        >>> print(f"{tfz.soft_take(ramp, 4.25):.1f}")
        42.5
        >>> print(f"{jax.grad(lambda i: tfz.soft_take(ramp, i))(4.25):.1f}")
        10.0
        >>> print(tfz.soft_take(ramp, 4.25, exact=True))
        40.0
        >>> image = jnp.array([[0.0, 4.0], [8.0, 12.0]])
        >>> print(tfz.soft_take(image, (0.5, 0.25), axis=(0, 1), kernel="linear"))
        5.0
    """
    return _apply(windows.sample, array, index, axis, width, exact, kernel, mode)


def soft_set(
    array: Numbers,
    index: Numbers,
    value: Numbers,
    *,
    axis: int | tuple[int, ...] = 0,
    width: Numbers = DEFAULT_WIDTH,
    exact: bool = False,
    kernel: Literal["gaussian", "linear"] = "gaussian",
    mode: Literal["clip", "drop", "wrap"] = "clip",
) -> Inexact[Array, "..."]:
    """Overwrite an array at real-valued positions, differentiably in every argument.

    Each element moves toward `value` by its weight in `soft_take`. Overlapping writes share an
    element whatever their order, so it stays between its old value and the new ones, and writes to
    the very same element are averaged.

    Args:
        array: What to write to. It is not changed.
        index: A position or an array of them; a tuple of those if `axis` is a tuple.
        value: What to write. It broadcasts to the shape of `soft_take(array, index, axis=axis)`.
        axis: The axis that `index` counts along, or a tuple of axes.
        width: The Gaussian's standard deviation in elements, or a tuple with one for each axis.
        exact: Write to the nearest element alone, and use the weights only for gradients.
        kernel: `"gaussian"`, or `"linear"` to write to the two nearest elements along each axis.
        mode: `"clip"` writes inside the array what would fall outside it. `"drop"` loses that.
            `"wrap"` writes it at the other end.

    Returns:
        A new array of the same shape. Integers and booleans become floats.

    Examples:
        >>> print(tfz.soft_set(jnp.ones(4), 1.5, 5.0, width=0.1))
        [1. 3. 3. 1.]
        >>> print(tfz.soft_set(jnp.ones(4), 1.8, 5.0, exact=True))
        [1. 1. 5. 1.]
    """
    return _apply(windows.overwrite, array, index, axis, width, exact, kernel, mode, value)


def soft_add(
    array: Numbers,
    index: Numbers,
    value: Numbers,
    *,
    axis: int | tuple[int, ...] = 0,
    width: Numbers = DEFAULT_WIDTH,
    exact: bool = False,
    kernel: Literal["gaussian", "linear"] = "gaussian",
    mode: Literal["clip", "drop", "wrap"] = "clip",
) -> Inexact[Array, "..."]:
    """Add to an array at real-valued positions, differentiably in every argument.

    Each value is shared out by the weights of `soft_take`. Use it to draw point sources in an
    image, or to deposit particles on a grid.

    Args:
        array: What to add to. It is not changed.
        index: A position or an array of them; a tuple of those if `axis` is a tuple.
        value: What to add. It broadcasts to the shape of `soft_take(array, index, axis=axis)`.
        axis: The axis that `index` counts along, or a tuple of axes.
        width: The Gaussian's standard deviation in elements, or a tuple with one for each axis.
        exact: Add to the nearest element alone, and use the weights only for gradients.
        kernel: `"gaussian"`, or `"linear"` to add to the two nearest elements along each axis.
        mode: With `"clip"` the array's sum grows by exactly the values' sum. With `"drop"`, what
            falls outside the array is lost. With `"wrap"` it goes to the other end.

    Returns:
        A new array of the same shape. Integers and booleans become floats.

    Examples:
        >>> print(tfz.soft_add(jnp.zeros(4), jnp.array([0.0, 2.5]), 2.0, width=0.01))
        [2. 0. 1. 1.]
        >>> options = {"axis": (0, 1), "kernel": "linear", "mode": "drop"}
        >>> print(tfz.soft_add(jnp.zeros((2, 3)), (-0.5, 1.25), 8.0, **options))
        [[0. 3. 1.]
         [0. 0. 0.]]
    """
    return _apply(windows.add, array, index, axis, width, exact, kernel, mode, value)


@dataclasses.dataclass(frozen=True)
class _SoftOptions:
    """What a call compiles for. `radii` is `None` if a width is traced."""

    operation: Callable[..., Any]
    axes: tuple[int, ...]
    radii: tuple[int, ...] | None
    exact: bool
    linear: bool
    mode: str


def _apply(
    operation: Callable[..., Any],
    array: Any,
    index: Any,
    axis: Any,
    width: Any,
    exact: Any,
    kernel: Any,
    mode: Any,
    *values: Any,
) -> Array:
    check_choice("kernel", kernel, "gaussian", "linear")
    check_choice("mode", mode, "clip", "drop", "wrap")
    array = jnp.asarray(array)
    axes = as_axes(axis, array.shape)
    index, widths = as_positions(index, axis), as_widths(width, axis, kernel)

    dtype = array.dtype if jnp.issubdtype(array.dtype, jnp.inexact) else jnp.result_type(float)
    # Half precision cannot tell positions apart beyond a few hundred.
    working = at_least_float32(dtype)
    real = np.float64 if any(i.dtype == np.float64 for i in index) else np.finfo(working).dtype
    shape = [length for each, length in enumerate(array.shape) if each not in axes]
    at = windows.points_axis(axes)
    shape[at:at] = index[0].shape
    values = tuple(as_values(value, tuple(shape), working) for value in values)

    radii = None
    if not any(map(is_traced, widths)):
        radii = tuple(
            max(1, math.ceil(min(float(each) * kernels.reach(real), array.shape[along])))
            for each, along in zip(widths, axes, strict=True)
        )
    options = _SoftOptions(operation, axes, radii, bool(exact), kernel == "linear", mode)
    widths = [jnp.asarray(each).astype(real) for each in widths]
    return _run(options, array.astype(working), index, widths, values).astype(dtype)


@functools.partial(jax.jit, static_argnums=0)
def _run(
    options: _SoftOptions, array: Array, index: Any, widths: list[Array], values: Any
) -> Array:
    axes, mode, real = options.axes, options.mode, widths[0].dtype
    lengths, shape = [array.shape[axis] for axis in axes], index[0].shape
    index = tuple(each.ravel() for each in index)
    front = tuple(range(len(shape)))
    indexed = tuple(windows.points_axis(axes) + axis for axis in front)
    values = [jnp.moveaxis(value, indexed, front) for value in values]
    values = [value.reshape(index[0].size, *value.shape[len(shape) :]) for value in values]

    def run(kernel: Callable[..., kernels.Taps], *settings: Any) -> Array:
        def taps(index: Sequence[Array]) -> list[kernels.Taps]:
            return list(map(kernel, index, lengths, [mode] * len(axes), *settings))

        points = windows.SoftPoints(axes, index, taps, kinked=kernel is kernels.linear)
        return options.operation(array, points, *values)

    if options.linear:
        result = run(kernels.linear, [real] * len(axes))
    elif options.radii:
        result = run(kernels.gaussian, widths, options.radii)
    else:
        # A window's size is fixed when it is compiled, so compile a few and run one that fits.
        radii = _radii(lengths, index[0].size)
        needed = jnp.abs(jnp.stack(widths)).max() * kernels.reach(real)
        branches = [
            functools.partial(run, kernels.gaussian, widths, [r] * len(axes)) for r in radii
        ]
        result = jax.lax.switch(jnp.sum(needed > jnp.array(radii[:-1], real)), branches)
    if options.exact:
        hard = run(kernels.nearest, [real] * len(axes))
        result = with_tangent_of(jax.lax.stop_gradient(hard), result)
    if values:
        return result
    return jnp.moveaxis(result.reshape((*shape, *result.shape[1:])), front, indexed)


def is_soft_call(eqn: Any) -> bool:
    """Whether a `jit` in a jaxpr is a call of one of these functions."""
    return sub_jaxprs(eqn)[0].jaxpr.debug_info.func_filename == __file__


def _radii(lengths: Sequence[int], count: Any) -> list[int]:
    """The windows to compile for a traced width. The last is the whole array."""
    if jax.export.is_symbolic_dim(count) or count * math.prod(lengths) <= windows.BATCH_ELEMENTS:
        return [max(lengths)]
    return [*(radius for radius in (8, 32, 128) if 4 * radius < max(lengths)), max(lengths)]


def check_choice(name: str, given: object, *choices: str) -> None:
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


def as_positions(index: Any, axis: object) -> list[Array]:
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
    if len(widths) != count or not all(map(is_width, widths)):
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


def as_values(value: object, shape: tuple[int, ...], dtype: DTypeLike) -> Array:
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


def _as_array(name: str, given: object) -> Array:
    try:
        return jnp.asarray(given)
    except (TypeError, ValueError) as error:
        hint = " For points in several dimensions, `axis` must be a tuple too."
        raise TypeError(
            f"`{name}` must be a number or an array of numbers, but it is {given!r:.80}."
            + (hint if name == "index" and isinstance(given, tuple) else "")
        ) from error


def is_width(width: Any) -> bool:
    if isinstance(width, tuple | list) or np.ndim(width) != 0 or np.iscomplexobj(width):
        return False
    try:
        return is_traced(width) or bool(width >= 0)
    except TypeError:
        return False
