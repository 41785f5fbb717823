"""A fit with a fixed value, a tie, a bound or expressions agrees with lmfit.

The curve is that of NIST's Gauss2 problem, and the data are drawn from it here.
"""

import jax
import jax.numpy as jnp
import lmfit
import numpy as np
import optimistix as optx
import pytest
import scipy.optimize

import treefreeze as tfz

X = np.arange(1.0, 251)
TRUTH = {"baseline": [99.0, 0.011], "peaks": [[101.9, 107.0, 23.6], [72.0, 153.3, 19.5]]}
GUESS = {"baseline": [96.0, 0.011], "peaks": [[103.0, 106.0, 18.0], [60.0, 151.0, 18.0]]}
RATE = tfz.path("baseline") & tfz.index[1]
SECOND_HEIGHT = tfz.path("peaks") & tfz.index[1, 0]
WIDTHS = tfz.tied(tfz.path("peaks") & tfz.index[:, 2], scalar=True)
ACTIVE, INACTIVE = 65.0, 200.0


@pytest.fixture(autouse=True)
def x64():
    with jax.enable_x64():
        yield


def curve(model, exp=jnp.exp):
    peaks = (h * exp(-(((X - centre) / width) ** 2)) for h, centre, width in model["peaks"])
    return model["baseline"][0] * exp(-model["baseline"][1] * X) + sum(peaks)


Y = curve(TRUTH, np.exp) + np.random.default_rng(0).normal(0, 2.5, X.shape)


def as_model(numbers):
    return {"baseline": np.array(numbers[:2]), "peaks": np.reshape(numbers[2:], (2, 3))}


def with_lmfit(most, **expressions):
    """The values and the standard errors."""
    numbers = np.hstack([GUESS["baseline"], *GUESS["peaks"]])
    params = lmfit.create_params(**{f"b{i}": x for i, x in enumerate(numbers, 1)})
    params["b2"].set(vary=False), params["b6"].set(max=most), params["b8"].set(expr="b5")
    for name, expression in expressions.items():
        params[name].set(expr=expression)

    def residuals(params):
        return curve(as_model(list(params.valuesdict().values())), np.exp) - Y

    tight = {"ftol": 1e-14, "xtol": 1e-14, "gtol": 1e-14}
    found = lmfit.minimize(residuals, params, "least_squares", **tight).params.values()
    return as_model([p.value for p in found]), as_model([p.stderr or 0.0 for p in found])


def assert_agree(ours, theirs, tolerance):
    for name in theirs:
        np.testing.assert_allclose(ours[name], theirs[name], rtol=tolerance)


def standard_errors(jacobian, residuals):
    variance = residuals @ residuals / (jacobian.shape[0] - jacobian.shape[1])
    return np.sqrt(variance * np.diag(np.linalg.inv(jacobian.T @ jacobian)))


def guess():
    return {name: jnp.array(values) for name, values in GUESS.items()}


@pytest.mark.sample(1)
@pytest.mark.parametrize("most", [ACTIVE, INACTIVE])
def test_ravel_and_scipy_agree_with_lmfit(most):
    via = [WIDTHS, tfz.bounded(SECOND_HEIGHT, high=most)]
    start, unravel = tfz.ravel(guess(), frozen=RATE, via=via)
    residuals = jax.jit(lambda vector: curve(unravel(vector)) - Y)
    jacobian = jax.jit(jax.jacfwd(residuals))
    found = scipy.optimize.least_squares(
        residuals, start, jacobian, unravel.bounds, ftol=1e-14, xtol=1e-14
    )
    values, errors = with_lmfit(most)
    assert_agree(unravel(found.x), values, 1e-6)
    assert found.active_mask.any() == (most == ACTIVE)
    if most == INACTIVE:
        assert_agree(unravel(standard_errors(found.jac, found.fun), fill=0), errors, 1e-4)


@pytest.mark.sample(1)
@pytest.mark.parametrize("most", [ACTIVE, INACTIVE])
def test_combined_and_optimistix_agree_with_lmfit(most):
    # Optimistix's solvers take no bounds, so the limit is a change of variables.
    below = tfz.mapped(SECOND_HEIGHT, lambda u: most - u**2, lambda x: jnp.sqrt(most - x))
    params, rest = tfz.split(guess(), frozen=RATE, via=[WIDTHS, below])
    residuals = tfz.combined(lambda model: curve(model) - Y)
    solver = optx.LevenbergMarquardt(rtol=1e-10, atol=1e-10)
    found = optx.least_squares(residuals, solver, params, rest, max_steps=2000)
    model, (values, errors) = tfz.combine(found.value, rest), with_lmfit(most)
    assert_agree(model, values, 1e-5)
    if most == INACTIVE:
        vector, unravel = tfz.ravel(model, frozen=RATE, via=WIDTHS)
        jacobian = jax.jit(jax.jacfwd(lambda vector: curve(unravel(vector))))(vector)
        ours = standard_errors(np.asarray(jacobian), np.asarray(curve(model) - Y))
        assert_agree(unravel(ours, fill=0), errors, 1e-4)


@pytest.mark.sample(0)
@pytest.mark.parametrize("most", [ACTIVE, INACTIVE])
def test_derived_values_agree_with_lmfits_expressions(most):
    def peak(row, column):
        return tfz.path("peaks") & tfz.index[row, column]

    # The second expression reads the first, which reads a value that is mapped and bounded.
    via = [
        tfz.derived(peak(0, 0), lambda m: 174 - m["peaks"][1, 0]),
        tfz.derived(peak(1, 2), lambda m: m["peaks"][0, 2] * jnp.sqrt(70 / m["peaks"][0, 0])),
        tfz.mapped(SECOND_HEIGHT, jnp.exp, jnp.log),
        tfz.bounded(SECOND_HEIGHT, high=most),
    ]
    start, unravel = tfz.ravel(guess(), frozen=RATE, via=via)
    residuals = jax.jit(lambda vector: curve(unravel(vector)) - Y)
    found = scipy.optimize.least_squares(
        residuals, start, jax.jit(jax.jacfwd(residuals)), unravel.bounds, ftol=1e-14, xtol=1e-14
    )
    values, errors = with_lmfit(most, b3="174 - b6", b8="b5 * sqrt(70 / b3)")
    assert len(start) == 5
    assert_agree(unravel(found.x), values, 1e-6)
    assert found.active_mask.any() == (most == ACTIVE)
    if most == INACTIVE:
        variance = found.fun @ found.fun / (len(X) - len(start))
        covariance = variance * np.linalg.inv(found.jac.T @ found.jac)
        jacobians = jax.jit(jax.jacfwd(unravel))(found.x)
        ours = {n: np.sqrt(np.sum((j @ covariance) * j, -1)) for n, j in jacobians.items()}
        assert_agree(ours, errors, 1e-4)
