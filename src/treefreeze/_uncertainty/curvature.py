"""The curvature of a misfit in its free numbers, and the errors that follow from it.

Each free number is first scaled by its own curvature, so that its units do not matter. The matrix
is computed twice, with other rounding errors. A direction whose curvature is no larger than the
difference is flat.
"""

import abc
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool

from treefreeze._uncertainty.derivatives import Matrix, Vector, VectorFunction

Flags = Bool[np.ndarray, " _"]

# How far above the rounding errors a curvature must be.
_MARGIN = 4
# Tangents of this length have other rounding errors than those of length 1.
_OTHER_UNIT = 1.1
_ROWS_AT_ONCE = 2**15


class Spectrum(NamedTuple):
    """The directions in which a misfit curves, among the free numbers that are not held.

    Attributes:
        directions: A column for each.
        strengths: For each, the singular value or eigenvalue of the scaled matrix.
        noise: How far rounding may have moved those.
        power: The curvature of the negative log-likelihood is the strength to this power.
    """

    directions: Matrix
    strengths: Vector
    noise: float
    power: int

    @property
    def is_flat(self) -> Flags:
        return self.strengths <= _MARGIN * self.noise

    @property
    def curves_down(self) -> bool:
        return bool(np.any(self.strengths < -_MARGIN * self.noise))

    @property
    def relative_error(self) -> float:
        """That of the weakest direction that is not flat."""
        return float(self.noise / self.strengths[~self.is_flat].min(initial=np.inf))

    def factor(self, jacobian: Matrix, rounding: Matrix | float = 0.0) -> tuple[Matrix, Flags]:
        """`F`, where `F @ F.T` is the covariance of some results; and which are undetermined.

        `rounding` is how far off each element of their `jacobian` may be.
        """
        along, flat = jacobian @ self.directions, self.is_flat
        firm, strengths = along[:, ~flat], self.strengths[~flat]
        # Rounding tilts a flat direction towards each firm one, by the noise over its strength.
        leak = self.noise * np.linalg.norm(firm / strengths, axis=1)
        leak += np.linalg.norm(
            np.broadcast_to(rounding, jacobian.shape) @ abs(self.directions[:, flat]), axis=1
        )
        is_undetermined = np.linalg.norm(along[:, flat], axis=1) > _MARGIN * leak
        return firm / strengths ** (self.power / 2), is_undetermined

    def newton_step(self, gradient: Vector) -> Vector:
        factor, _ = self.factor(np.eye(len(gradient)))
        return -factor @ (factor.T @ gradient)


class Curvature(abc.ABC):
    """A misfit near a point: half the sum of squares, or a negative log-likelihood.

    Attributes:
        point: The free numbers.
        gradient: That of the misfit.
        diagonal: That of its curvature.
        squares: Of any residuals, the sum of their squares, and how many are not masked out.
    """

    point: Vector
    gradient: Vector
    diagonal: Vector
    squares: tuple[float, int] | None = None

    @property
    def is_finite(self) -> Flags:
        return np.isfinite(self.gradient + self.diagonal)

    @abc.abstractmethod
    def spectrum(self, free: Flags) -> Spectrum:
        """The spectrum in the `free` numbers. Its directions are zero in the others."""


class LeastSquares(Curvature):
    """The curvature `J.T @ J`. It is never formed, which would square its condition number."""

    def __init__(self, residuals: VectorFunction, point: Vector, eps: float) -> None:
        self.point, self._eps = point, eps
        self._jacobian = jacobian = residuals.jacobian(point)
        pairs = zip(jacobian.T, residuals.columns(point, _OTHER_UNIT), strict=True)
        with np.errstate(invalid="ignore"):  # What is not finite is reported later.
            self._noise = np.array([np.linalg.norm(one - other) for one, other in pairs])
            self.diagonal = np.einsum("ij,ij->j", jacobian, jacobian)
            self.gradient = (values := residuals(point)) @ jacobian
        self.squares = float(values @ values), int(np.sum((values != 0) | jacobian.any(axis=1)))

    def spectrum(self, free: Flags) -> Spectrum:
        scales, weights = _scales(np.sqrt(self.diagonal), self._noise, free)
        triangle = np.zeros((len(weights), len(weights)))
        for start in range(0, len(self._jacobian), _ROWS_AT_ONCE):
            rows = self._jacobian[start : start + _ROWS_AT_ONCE]
            rows = rows[np.ix_(rows.any(axis=1), free)] * weights
            triangle = np.linalg.qr(np.vstack([triangle, rows]), mode="r")
        _, strengths, rows = np.linalg.svd(triangle)
        noise = np.linalg.norm(self._noise[free] * weights)
        return Spectrum(scales @ rows.T, strengths, noise + self._eps * strengths.max(initial=1), 2)


class Likelihood(Curvature):
    """The Hessian. `earlier` is the one at the point before, on the way to the minimum."""

    def __init__(
        self, nll: VectorFunction, point: Vector, eps: float, earlier: "Likelihood | None" = None
    ) -> None:
        self.point, self._nll, self._eps = point, nll, eps
        self._unit = _OTHER_UNIT * earlier._unit if earlier else 1.0
        try:
            self.gradient, self._hessian = nll.gradient(point), nll.hessian(point, self._unit)
        except (TypeError, ValueError) as error:
            error.add_note(
                "The Hessian of `nll` needs both modes of differentiation. Use scan in place of "
                "while_loop, and adjoint=diffrax.DirectAdjoint() in a solve; or pass `residuals`."
            )
            raise
        self._noise = self._hessian - (
            earlier._hessian if earlier else nll.hessian(point, _OTHER_UNIT)
        )
        self.diagonal = np.diag(self._hessian)

    def spectrum(self, free: Flags) -> Spectrum:
        sizes, noise = (np.sqrt(abs(np.diag(x))) for x in (self._hessian, self._noise))
        scales, weights = _scales(sizes, noise, free)
        hessian, noise = (
            x[np.ix_(free, free)] * np.outer(weights, weights) for x in (self._hessian, self._noise)
        )
        strengths, columns = np.linalg.eigh(hessian)
        floor = self._eps * abs(strengths).max(initial=1)
        return Spectrum(scales @ columns, strengths, float(np.linalg.norm(noise) + floor), 1)

    def polished(self, free: Flags, low: Vector, high: Vector) -> "Likelihood":
        """The curvature two Newton steps on, if it is finite there.

        Along a flat valley that bends, as for a product of two numbers, the Hessian is as far from
        zero as the solver stopped from the floor. After each step it is much nearer.
        """
        now = self
        for _ in range(2):
            step = now.spectrum(free).newton_step(np.where(free, now.gradient, 0))
            now = Likelihood(self._nll, np.clip(now.point + step, low, high), self._eps, now)
            if not np.isfinite(now._noise[np.ix_(free, free)]).all():
                return self
        return now


def _scales(sizes: Vector, noise: Vector, free: Flags) -> tuple[Matrix, Vector]:
    """From the scaled free numbers to all; and their weights, of 0 for one with no real effect."""
    has_effect = (sizes > 2 * noise)[free]
    scales = 1 / np.where(has_effect, sizes[free], 1)
    return np.eye(len(free))[:, free] * scales, scales * has_effect
