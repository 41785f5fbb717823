"""Fit two overlapping peaks with SciPy, holding some elements fixed, and report standard errors.

    pip install ".[examples]"
    python examples/curve_fit.py

`ravel` hands SciPy only the free elements. So the covariance is of those alone, and the errors are
not inflated by uncertainty in what is already known.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy.optimize
from jaxtyping import Array, Float, PyTree

import treefreeze as tfz

Samples = Float[Array, " samples"]


class Estimate(NamedTuple):
    value: float
    error: float


def fit(
    curve: Callable[[PyTree, Samples], Samples],
    guess: PyTree,
    x: Samples,
    y: Samples,
    frozen: Any = False,
) -> tuple[PyTree, dict[str, Estimate]]:
    """The least-squares model, and each free element's value and standard error, by name."""
    start, unravel = tfz.ravel(guess, frozen=frozen)

    def residuals(vector: Float[Array, " free"]) -> Samples:
        return curve(unravel(vector), x) - y

    jacobian = jax.jit(jax.jacfwd(residuals))
    tight = {"ftol": 1e-15, "xtol": 1e-15, "gtol": 1e-15}
    found = scipy.optimize.least_squares(jax.jit(residuals), start, jacobian, method="lm", **tight)
    if not found.success:
        raise RuntimeError(f"The fit did not converge: {found.message}")

    # The covariance is s^2 (J'J)^-1. With J = QR, that needs no product that squares J's condition.
    noise = np.sqrt(np.sum(found.fun**2) / (len(y) - len(start)))
    errors = noise * np.linalg.norm(np.linalg.inv(np.linalg.qr(found.jac, mode="r")), axis=1)
    return unravel(found.x), dict(zip(unravel.names, map(Estimate, found.x, errors), strict=True))


def spectrum(model: dict[str, Any], x: Samples) -> Samples:
    """Gaussian peaks on a decaying baseline. A row of `peaks` is a height, centre and width."""
    height, centre, width = model["peaks"].T[..., None]
    peaks = height * jnp.exp(-(((x - centre) / width) ** 2))
    return model["baseline"]["height"] * jnp.exp(-model["baseline"]["rate"] * x) + peaks.sum(0)


def main() -> None:
    jax.config.update("jax_enable_x64", True)
    truth = {
        "baseline": {"height": 40.0, "rate": 0.02},
        "peaks": jnp.array([[60.0, 45.0, 9.0], [35.0, 58.0, 7.0]]),
    }
    x = jnp.linspace(0, 100, 200)
    y = spectrum(truth, x) + np.random.default_rng(0).normal(0, 1.5, x.shape)

    # The two centres are known from a table of lines. All the rest is a rough guess.
    centres = tfz.path("peaks") & tfz.index[:, 1]
    guess = {
        "baseline": {"height": 30.0, "rate": 0.01},
        "peaks": jnp.array([[50.0, 45.0, 5.0], [50.0, 58.0, 5.0]]),
    }
    model, estimates = fit(spectrum, guess, x, y, frozen=centres)
    _, all_free = fit(spectrum, guess, x, y)

    true_vector, unravel = tfz.ravel(truth, frozen=centres)
    print(f"{'':16}{'fitted':>10}{'error':>11}{'true':>8}{'error with free centres':>26}")
    for name, true in zip(unravel.names, true_vector.tolist(), strict=True):
        value, error = estimates[name]
        print(f"{name:16}{value:10.5f} +-{error:8.5f}{true:8g}{all_free[name].error:26.5f}")
        assert abs(value - true) < 3 * error

    tfz.assert_frozen(guess, model, centres)
    print(f"The centres are still {model['peaks'][:, 1].tolist()}, bit for bit.")


if __name__ == "__main__":
    main()
