"""Check a repaired gradient against the gradients on both sides of its point.

Where a `where` switches, the repaired slope is that of the branch taken, which may not be the slope
of the smooth function that was meant.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from treefreeze._jaxprs.explain.running import RUNTIME_ERRORS

# Far steps see the function's curvature, and near ones its rounding. Some between see neither.
_STEPS = 4.0 ** -np.arange(2, 11)


def contradicted(
    run: Callable[..., Any], args: Sequence[Any], slopes: Sequence[Any], repaired: Sequence[Any]
) -> list[Any]:
    """For each input, a mask of the elements whose slope both sides agree is another.

    Args:
        run: A function from the inputs to the value and its repaired gradients.
        args: The inputs.
        slopes: The gradients there.
        repaired: Masks of the elements to move and to check.
    """
    rng = np.random.default_rng(0)
    directions = [
        _direction(np.asarray(x), mask, rng) for x, mask in zip(args, repaired, strict=True)
    ]

    def at(step: float) -> list[Any]:
        moved = [
            x + (step * d).astype(jnp.result_type(x)) if d.any() else x
            for x, d in zip(args, directions, strict=True)
        ]
        try:
            value, *found = run(moved)
        except RUNTIME_ERRORS:  # The function refuses this point.
            value, found = np.nan, [np.full(np.shape(x), np.nan) for x in args]
        return [_wide(value), *masked(found)]

    def masked(arrays: Sequence[Any]) -> list[Any]:
        return [_wide(array)[mask] for array, mask in zip(arrays, repaired, strict=True)]

    # Each of these has an axis for the steps, and one for the sides.
    samples = zip(*(at(sign * step) for step in _STEPS for sign in (1, -1)), strict=True)
    values, *nearby = (np.stack(each).reshape(len(_STEPS), 2, *each[0].shape) for each in samples)
    wrong = [np.zeros_like(mask) for mask in repaired]
    with np.errstate(all="ignore"):
        moves, centres = masked(directions), masked(slopes)
        here = sum(map(np.dot, centres, moves), np.zeros(())).real
        around = sum(map(np.dot, nearby, moves), np.zeros(())).real.mean(axis=1)
        measured = (values[:, 0] - values[:, 1]) / (2 * _STEPS)
        confirmed = np.abs(measured - around) < 0.2 * np.abs(here - around)
        for i, (centre, mask) in enumerate(zip(centres, repaired, strict=True)):
            rounding = max(1e-3, 8 * float(jnp.finfo(jnp.result_type(slopes[i])).eps))
            wrong[i][mask] = _jumps(nearby[i] - centre, rounding * np.abs(centre), confirmed)
    return wrong


def _wide(array: Any) -> Any:
    return np.asarray(array, complex if np.iscomplexobj(array) else float)


def _direction(x: Any, mask: Any, rng: np.random.Generator) -> Any:
    """A random step in the masked elements, each on its own scale."""
    size = np.abs(_wide(x))
    usable = np.isfinite(size) & (size > 0)
    scale = np.where(usable, size, np.median(size[usable]) if usable.any() else 1)
    return np.where(mask, scale * rng.uniform(0.5, 1, x.shape) * rng.choice([-1, 1], x.shape), 0)


def _jumps(gaps: Any, rounding: Any, confirmed: Any) -> Any:
    """The elements whose gap, of shape `(steps, sides, elements)`, stays as the step shrinks.

    `confirmed` marks the steps at which the function's values bear out the gradients beside it.
    """
    wrong = np.zeros(gaps.shape[2], bool)
    sizes = np.abs(gaps).max(axis=1)
    for i in range(len(gaps) - 2):
        gap = gaps[i + 2].mean(axis=0)
        steady = (np.abs(gaps[i : i + 3] - gap) < 0.2 * np.abs(gap)).all(axis=(0, 1))
        # A narrow but smooth feature closes its gap little by little, where a branch does at once.
        left = sizes[i + 2 :] / np.abs(gap)
        closing = (left[1:] < left[:-1] / 2) & (left[1:] > 0)
        gradual = (left[:-2] > 0.02) & (left[:-2] < 0.8) & closing[:-1] & closing[1:]
        found = steady & (np.abs(gap) > rounding) & ~gradual.any(axis=0)
        # A gap that opens only close to the point may come from cancellation, as in `1 - cos(x)`.
        if not confirmed[i : i + 3].any():
            found &= ~(sizes[:i] < 0.1 * np.abs(gap)).any(axis=0)
        # Among many kinks a few gaps agree by chance, but those are a small part of the whole.
        if np.sum(sizes[i + 2][found] ** 2) > 0.5 * np.nansum(sizes[i + 2] ** 2):
            wrong |= found
    return wrong
