"""A fit at its minimum: what is held on a bound, how well the rest is known, and what is amiss."""

import functools
from collections.abc import Callable, Iterator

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
        squares: For residuals, the sum of their squares and its degrees of freedom.
        is_coarse: Whether anything was computed in less than float64.
    """

    def __init__(
        self,
        fun: VectorFunction,
        elements: VectorFunction,
        unravel: Unravel,
        start: Vector,
        kind: str,
        eps: float,
    ) -> None:
        """`kind` is "nll", "residuals", or "absolute" for residuals in units of their errors."""
        self._names, (low, high) = unravel.names, unravel.bounds
        self._eps, self.is_coarse, is_scaled = eps, eps > 1e-10, kind == "residuals"
        measure = functools.partial(Likelihood if kind == "nll" else LeastSquares, fun, eps=eps)
        at, on_bounds = _with_bounds(measure, start, low, high, is_scaled, eps)
        self._at = at
        if names := self._named(~on_bounds & ~at.is_finite):
            raise ValueError(
                f"At this model, the derivative in {names} is not finite.\n  If masked data cause "
                "that, wrap the function in `nan_safe`. If a value is at a singularity, as 0 is "
                "for a square root, freeze it. `diagnose` names the line."
            )
        self._saturated = _saturated(at, elements, ~on_bounds)
        self._held = held = on_bounds | self._saturated
        self._spectrum = at.spectrum(~held)
        rank = int(np.sum(~self._spectrum.is_flat))
        self.squares = at.squares and (at.squares[0], at.squares[1] - rank)
        self._variance = _variance(at, rank) if is_scaled else 1.0

        # A number on its bound is in place if the gradient presses it there.
        is_pulled_in = _inward(start, low, high) * at.gradient < 0
        leaving = on_bounds & is_pulled_in & at.is_finite & (low < high)
        gradient = np.where(held & ~leaving, 0, at.gradient)
        spectrum = at.spectrum(~held | leaving) if leaving.any() else self._spectrum
        self._step = spectrum.newton_step(gradient)
        self._gain = float(-gradient @ self._step)
        if isinstance(at, Likelihood) and self._gain < _NEAR**2:
            at = at.polished(~held, low, high)
            self._spectrum = at.spectrum(~held)
        self.point = at.point

    def factor(self, values: Vector, jacobian: Matrix) -> tuple[Matrix, Vector]:
        """For results with this Jacobian: a factor of their covariance, and their errors."""
        free = np.where(self._held, 0, jacobian)
        # A result that is the same for all free numbers, as a sum of shares is, has this slope.
        rounding = self._eps * np.outer(abs(values), 1 / np.maximum(abs(self.point), 1))
        factor, is_undetermined = self._spectrum.factor(free, rounding)
        with np.errstate(invalid="ignore", divide="ignore"):
            factor = np.where(factor == 0, 0, factor * np.sqrt(self._variance))
            errors = np.where(is_undetermined, np.inf, np.linalg.norm(factor, axis=1))
            # Under a map that mixes them, an element at its limit depends a little on the others.
            reach = jacobian[:, self._saturated] / np.sqrt(self._at.diagonal[self._saturated])
        is_held = jacobian[:, self._held].any(axis=1) & ~free.any(axis=1)
        is_held |= 2 * np.linalg.norm(reach, axis=1) > np.linalg.norm(factor, axis=1)
        errors[is_held | (self._spectrum.curves_down & free.any(axis=1))] = np.nan
        return np.where(np.isfinite(errors)[:, None], factor, np.nan), errors

    @property
    def is_minimum(self) -> bool:
        return not self._spectrum.curves_down

    @property
    def has_no_freedom(self) -> bool:
        return self._variance == np.inf

    def warnings(self) -> Iterator[str]:
        at, free = self._at, ~self._held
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

    def _named(self, flags: Flags) -> str:
        return quoted_list(self._names[i] for i in np.flatnonzero(flags))


def _variance(at: Curvature, rank: int) -> float:
    """That of one residual, as their scatter shows it."""
    squares, count = at.squares or (0.0, 0)
    return squares / (count - rank) if count > rank else np.inf


def _inward(point: Vector, low: Vector, high: Vector) -> Vector:
    """For each number, the sign of a step away from its nearer bound."""
    return np.where(point - low < high - point, 1.0, -1.0)


def _with_bounds(
    measure: Callable[[Vector], Curvature],
    start: Vector,
    low: Vector,
    high: Vector,
    is_scaled: bool,
    eps: float,
) -> tuple[Curvature, Flags]:
    """The curvature with some numbers on their bounds, and which.

    They are those as near to one as a solver that stays inside may stop.
    """
    inward = _inward(start, low, high)
    bound = np.where(inward > 0, low, high)
    distance, at = abs(start - bound), measure(start)
    if not at.is_finite.all() and (distance == 0).any():  # as under a square root
        at = measure(start + (distance == 0) * inward * np.maximum(eps * abs(start), eps**2))
    variance, pressure = _variance(at, 0) if is_scaled else 1.0, inward * at.gradient
    with np.errstate(invalid="ignore"):
        is_touching = (at.diagonal > 0) & (distance**2 * at.diagonal < 1e-8 * variance)
        would_cross = pressure > distance * np.maximum(at.diagonal, 0)
        is_pressed = would_cross & (distance * pressure < _NEAR * variance)
    # By those tests alone, a number with almost no effect would be near any bound.
    is_near = distance < 1e-2 * np.minimum(high - low, np.maximum(abs(start), 1))
    held = (distance <= _ULPS * eps * abs(start)) | (is_near & (is_touching | is_pressed))
    # Only a peak whose height is exactly 0 shows that nothing depends on its position.
    if distance[held].any() and (moved := measure(np.where(held, bound, start))).is_finite.all():
        return moved, held
    return at, held


def _saturated(at: Curvature, elements: VectorFunction, free: Flags) -> Flags:
    """The `free` numbers that have run to the end of a map's range, as to 0 under `exp`.

    The Hessian in such a number is the map's curvature, and not the data's. It shows in a Newton
    step that is far less than a standard error, and yet takes away most of the map's slope.
    """
    flags = np.zeros_like(free)
    for i in np.flatnonzero(free if isinstance(at, Likelihood) else ()):
        gradient, curvature, point = at.gradient[i], at.diagonal[i], at.point.copy()
        if gradient**2 < _NEAR**2 * curvature:
            point[i] -= gradient / curvature
            old, new = (np.linalg.norm(elements.column(x, int(i))) for x in (at.point, point))
            flags[i] = new <= old / 2
    return flags
