"""A profile likelihood beside lmfit, and many fits under `vmap`.

The curve is that of NIST's Gauss2 problem: two peaks on a decaying baseline, at 250 points.
"""

import time

import jax
import jax.numpy as jnp
import lmfit
import numpy as np
import optimistix as optx
from timing import duration, print_machine, side_by_side, verdict

import treefreeze as tfz

jax.config.update("jax_enable_x64", True)

X = np.arange(1.0, 251)
TRUTH = {"b1": 99.0, "b2": 0.011, "b3": 102.0, "b4": 107.0, "b5": 22.0}
TRUTH |= {"b6": 72.0, "b7": 153.0, "b8": 22.0}
WIDTHS = tfz.tied("b5", "b8")
SOLVER = optx.LevenbergMarquardt(rtol=1e-8, atol=1e-8)


def curve(b, exp=jnp.exp):
    first, second = ((X - b["b4"]) / b["b5"]) ** 2, ((X - b["b7"]) / b["b8"]) ** 2
    return b["b1"] * exp(-b["b2"] * X) + b["b3"] * exp(-first) + b["b6"] * exp(-second)


DATA = curve(TRUTH, np.exp) + np.random.default_rng(0).normal(0, 2.5, (1000, len(X)))


def solve(start, unravel, y):
    """The least sum of squares."""

    def residuals(vector, _):
        return curve(unravel(vector)) - y

    return jnp.sum(residuals(optx.least_squares(residuals, SOLVER, start).value, None) ** 2)


def with_lmfit(y, centre=None):
    params = lmfit.create_params(**TRUTH)
    params["b8"].set(expr="b5")
    if centre is not None:
        params["b4"].set(value=centre, vary=False)
    return lmfit.minimize(lambda p: curve(p.valuesdict(), np.exp) - y, params).chisqr


def profile():
    centres, y, traces = np.linspace(105, 109, 200).tolist(), jnp.asarray(DATA[0]), []

    @jax.jit
    def best(start, unravel):
        traces.append(1)
        return solve(start, unravel, y)

    def at(model):
        return solve(*tfz.ravel(model, frozen="b4", via=WIDTHS), y)

    inside = jax.jit(at)
    contenders = {
        "`ravel` inside jit": lambda: [inside(TRUTH | {"b4": centre}) for centre in centres],
        "`ravel` for each value": lambda: [
            best(*tfz.ravel(TRUTH | {"b4": centre}, frozen="b4", via=WIDTHS)) for centre in centres
        ],
    }
    theirs = [with_lmfit(DATA[0], centre) for centre in centres]
    times = side_by_side(
        rounds=3, lmfit=lambda: [with_lmfit(DATA[0], centre) for centre in centres], **contenders
    )
    for name, run in contenders.items():
        np.testing.assert_allclose(run(), theirs, rtol=1e-6)
        ratio = times[name] / times["lmfit"]
        print(
            f"profile, {name}: {duration(times[name] / 200)} a value against lmfit's "
            f"{duration(times['lmfit'] / 200)}, {ratio:.2f} of its time; target 0.2: "
            f"{verdict(ratio < 0.2)}"
        )
    print(f"200 values of `unravel` took {len(traces)} compilation")


def many_fits():
    start, unravel = tfz.ravel(TRUTH, via=WIDTHS)
    fits = jax.jit(jax.vmap(solve, in_axes=(None, None, 0)))
    began = time.perf_counter()
    theirs = [with_lmfit(y) for y in DATA]
    seconds = time.perf_counter() - began
    np.testing.assert_allclose(fits(start, unravel, DATA), theirs, rtol=1e-6)
    ours = side_by_side(rounds=3, ours=lambda: fits(start, unravel, DATA))["ours"]
    print(f"1,000 fits under vmap: {duration(ours)} against lmfit's {duration(seconds)}")


if __name__ == "__main__":
    print_machine()
    profile()
    many_fits()
