"""Fit two overlapping peaks with SciPy, report standard errors, and check them with a sampler.

    pip install ".[examples]"
    python examples/curve_fit.py

The centres are known, and the heights and widths are fitted as logarithms, so they stay positive.
All the errors are still in the model's own units.
"""

from typing import Any

import blackjax
import jax
import jax.numpy as jnp
import numpy as np
import scipy.optimize
from jaxtyping import Array, Float, PRNGKeyArray

import treefreeze as tfz

Model = dict[str, Any]
Samples = Float[Array, " samples"]
Vector = Float[Array, " free"]

NOISE = 1.5
CENTRES = tfz.path("peaks") & tfz.index[:, 1]
POSITIVE = tfz.mapped(tfz.path("peaks") - CENTRES, jnp.exp, jnp.log)


def spectrum(model: Model, x: Samples) -> Samples:
    """Gaussian peaks on a decaying baseline. A row of `peaks` is a height, centre and width."""
    height, centre, width = model["peaks"].T[..., None]
    peaks = height * jnp.exp(-(((x - centre) / width) ** 2))
    return model["baseline"]["height"] * jnp.exp(-model["baseline"]["rate"] * x) + peaks.sum(0)


def areas(model: Model) -> Float[Array, " peaks"]:
    return model["peaks"][:, 0] * model["peaks"][:, 2] * np.sqrt(np.pi)


def main() -> None:
    jax.config.update("jax_enable_x64", True)
    truth = {
        "baseline": {"height": 40.0, "rate": 0.02},
        "peaks": jnp.array([[60.0, 45.0, 9.0], [35.0, 58.0, 7.0]]),
    }
    x = jnp.linspace(0, 100, 200)
    y = spectrum(truth, x) + np.random.default_rng(0).normal(0, NOISE, x.shape)

    def residuals(model: Model) -> Samples:
        return (spectrum(model, x) - y) / NOISE

    guess = {
        "baseline": {"height": 30.0, "rate": 0.01},
        "peaks": jnp.array([[50.0, 45.0, 5.0], [50.0, 58.0, 5.0]]),
    }
    start, unravel = tfz.ravel(guess, frozen=CENTRES, via=POSITIVE)
    misfit = jax.jit(lambda vector: residuals(unravel(vector)))
    fit = scipy.optimize.least_squares(misfit, start, jax.jit(jax.jacfwd(misfit)))
    model = unravel(fit.x)
    tfz.assert_frozen(guess, model, CENTRES)

    options = {"absolute_sigma": True, "frozen": CENTRES, "via": POSITIVE}
    found = tfz.uncertainty(model, residuals=residuals, **options)
    print(found)

    # The prior is flat in the model's units. Without `log_det` it would be flat in the logarithms.
    def log_density(vector: Vector) -> Float[Array, ""]:
        return unravel.log_det(vector) - jnp.sum(misfit(vector) ** 2) / 2

    def draw(state: Any, key: PRNGKeyArray) -> tuple[Any, Array]:
        state, _ = nuts.step(key, state)
        return state, areas(unravel(state.position))

    nuts = blackjax.nuts(log_density, 0.5, jnp.linalg.inv(fit.jac.T @ fit.jac))
    keys = jax.random.split(jax.random.key(0), 3000)
    _, draws = jax.lax.scan(draw, nuts.init(jnp.asarray(fit.x)), keys)

    print("\nThe peaks' areas:")
    for value, error, own, true in zip(*found.of(areas), draws.T, areas(truth), strict=True):
        sampled = f"{own.mean():.1f} ± {own.std():.1f}"
        print(f"  fitted {value:.1f} ± {error:.1f}, sampled {sampled}, true {true:.1f}")
        assert abs(value - true) < 3 * error
        assert abs(own.std() / error - 1) < 0.1


if __name__ == "__main__":
    main()
