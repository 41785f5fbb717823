"""A fit at its minimum: what is held on a bound, how well the rest is known, and what is amiss."""

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from treefreeze._errors import quoted_list
from treefreeze._split.ravel import Unravel
from treefreeze._uncertainty.curvature import Curvature, Flags, LeastSquares, Likelihood
from treefreeze._uncertainty.derivatives import Matrix, Vector, VectorFunction

# A model within this many standard errors of the minimum counts as there.
_NEAR = 0.1
# A change of so many units in the last place counts as rounding.
_ULPS = 16
USE_X64 = 'Call jax.config.update("jax_enable_x64", True), make the arrays float64, and fit again.'


class Minimum:
    """A fit, in its free numbers.

    Attributes:
        point: Where its curvature was taken.
        held: The free numbers that are on a bound.
        squares: For residuals, the sum of their squares and its degrees of freedom.
        is_coarse: Whether anything was computed in less than float64.
    """

    def __init__(
        self, fun: VectorFunction, unravel: Unravel, start: Vector, kind: str, dtype: Any
    ) -> None:
        """`kind` is "nll", "residuals", or "absolute" for residuals in units of their errors."""
        dtypes = [dtype, *(x.dtype for x in jax.tree.leaves(fun.like))]
        self._eps = eps = max(float(jnp.finfo(jnp.result_type(x, 0.0)).eps) for x in dtypes)
        self._names, (low, high), self.is_coarse = unravel.names, unravel.bounds, eps > 1e-10
        if not np.isfinite(values := fun(start)).all():
            raise ValueError(
                f"At this model, {np.sum(~np.isfinite(values))} of the function's {len(values)} "
                "results are not finite.\n  Pass the fitted model, and leave out missing data."
            )
        self._at = at = (Likelihood if kind == "nll" else LeastSquares)(fun, start, eps)
        is_scaled, squares = kind == "residuals", float(values @ values)
        variance = squares / max(len(values) - len(start), 1) if is_scaled else 1.0
        self.held = _on_bounds(at, variance, low, high, eps)
        self._check_finite(at)
        self._spectrum = at.spectrum(~self.held)
        freedom = len(values) - int(np.sum(~self._spectrum.is_flat))
        self.squares = None if kind == "nll" else (squares, freedom)
        self._variance = (squares / freedom if freedom else np.inf) if is_scaled else 1.0

        # A number on its bound is in place if the gradient presses it there.
        inward = np.where(start - low < high - start, at.gradient < 0, at.gradient > 0)
        leaving = self.held & inward & np.isfinite(at.diagonal) & (low < high)
        gradient = np.where(self.held & ~leaving, 0, at.gradient)
        spectrum = at.spectrum(~self.held | leaving) if leaving.any() else self._spectrum
        self._step = spectrum.newton_step(gradient)
        self._gain = float(-gradient @ self._step)
        if isinstance(at, Likelihood) and self._gain < _NEAR**2:
            at = at.polished(~self.held, low, high)
            self._spectrum = at.spectrum(~self.held)
        self.point = at.point

    def factor(self, jacobian: Matrix) -> tuple[Matrix, Vector]:
        """For results with this Jacobian: a factor of their covariance, and their errors."""
        free = np.where(self.held, 0, jacobian)
        factor, is_undetermined = self._spectrum.factor(free)
        with np.errstate(invalid="ignore"):
            factor = np.where(factor == 0, 0, factor * np.sqrt(self._variance))
        errors = np.where(is_undetermined, np.inf, np.linalg.norm(factor, axis=1))
        is_held = jacobian[:, self.held].any(axis=1) & ~free.any(axis=1)
        errors[is_held | (self._spectrum.curves_down & free.any(axis=1))] = np.nan
        return np.where(np.isfinite(errors)[:, None], factor, np.nan), errors

    @property
    def is_minimum(self) -> bool:
        return not self._spectrum.curves_down

    @property
    def has_no_freedom(self) -> bool:
        return self._variance == np.inf

    def warnings(self) -> Iterator[str]:
        at, free = self._at, ~self.held
        # How much the misfit changes if a number moves by its rounding error.
        grain = np.where(free, abs(at.diagonal), 0) * (_ULPS * self._eps * at.point) ** 2
        if self.has_no_freedom:
            yield (
                "There are no more residuals than free numbers, so their scatter is unknown and "
                "the errors are infinite. Return a residual for each data point, not their sum; "
                "or divide them by known errors, and pass absolute_sigma=True."
            )
        elif self._spectrum.curves_down:
            yield (
                "The model is not at a minimum: `nll` curves downwards there, so the errors are "
                "NaN. Fit further, and check the sign: it is the negative log-likelihood."
            )
        elif self._gain > max(_NEAR**2 * self._variance, grain.sum()):
            farthest = self._names[int(np.argmax(abs(self._step) * np.sqrt(abs(at.diagonal))))]
            distance = np.sqrt(self._gain / self._variance)
            yield (
                f"The model is not at a minimum: that is some {distance:.2g} standard errors away, "
                f"most of all in {quoted_list([farthest])}. So the errors may be wrong. Fit "
                "further, with this same function, selection and rules."
            )
        if self.is_coarse and (names := self._named(grain > self._variance)):
            yield f"float32 is too coarse for {names}: it rounds by as much as the error. {USE_X64}"
        elif (error := self._spectrum.relative_error) > 0.01:
            yield (
                f"float{32 if self.is_coarse else 64} is too coarse for numbers that are so "
                f"strongly correlated: the errors may be wrong by {error:.0%}. "
                f"{USE_X64 if self.is_coarse else 'Fix one of them, or centre the data.'}"
            )

    def _check_finite(self, at: Curvature) -> None:
        if names := self._named(~self.held & ~np.isfinite(at.gradient + at.diagonal)):
            raise ValueError(
                f"At this model, the derivative in {names} is not finite.\n  If masked data cause "
                "that, wrap the function in `nan_safe`. If a value is at a singularity, as 0 is "
                "for a square root, freeze it. `diagnose` names the line."
            )

    def _named(self, flags: Flags) -> str:
        return quoted_list(self._names[i] for i in np.flatnonzero(flags))


def _on_bounds(at: Curvature, variance: float, low: Vector, high: Vector, eps: float) -> Flags:
    """The numbers that are on a bound, or as near to one as a solver that stays inside may stop."""
    below, above = at.point - low, high - at.point
    distance, pressure = np.minimum(below, above), np.where(below < above, 1, -1) * at.gradient
    with np.errstate(invalid="ignore"):
        is_touching = (at.diagonal > 0) & (distance**2 * at.diagonal < 1e-8 * variance)
        would_cross = pressure > distance * np.maximum(at.diagonal, 0)
        is_pressed = would_cross & (distance * pressure < _NEAR * variance)
    return (distance <= _ULPS * eps * abs(at.point)) | is_touching | is_pressed
