"""The two laws of `nan_safe`, on random programs that are full of singularities and ties."""

import jax
import jax.numpy as jnp
import numpy as np
from gradients import quick
from hypothesis import example, given
from hypothesis import strategies as st
from jax import lax
from jax.scipy import special

from treefreeze import nan_safe

KEEP = np.array([True, False, True, True])
MATRIX = np.array([[1, 2, -1, 0.5], [0.5, -1, 1, 2], [2, 1, 0.5, -1], [-1, 0.5, 2, 1]]) / 2
# No value that the programs compute lands on this, so no `where` switches at the point tested.
EDGE = 0.3719


@jax.custom_vjp
def cube(x):
    return x**3


cube.defvjp(lambda x: (x**3, x), lambda x, g: (3 * x**2 * g,))

SINGULAR = {
    "sqrt": lambda a, b: jnp.sqrt(a),
    "log": lambda a, b: jnp.log(a),
    "cbrt": lambda a, b: jnp.cbrt(a),
    "divide": lambda a, b: a / b,
    "arccos": lambda a, b: jnp.arccos(a),
    "hypot": lambda a, b: jnp.sqrt(a**2 + b**2),
}
DISCARDING = {
    "where": lambda a, b: jnp.where(b > EDGE, a, b),
    "fixed where": lambda a, b: jnp.where(KEEP, a, b),
    "finite": lambda a, b: jnp.where(jnp.abs(a) < 10 + EDGE, a, 1),
    "maximum": lambda a, b: jnp.maximum(a, b),
    "minimum": lambda a, b: jnp.minimum(a, 1),
    "clip": lambda a, b: jnp.clip(a, -1, 1),
    "clamp": lambda a, b: lax.clamp(-EDGE, a, 3 * EDGE),
    "relu": lambda a, b: jax.nn.relu(a - EDGE),
    "max": lambda a, b: a.reshape(2, 2).max(0).repeat(2),
    "cummin": lambda a, b: lax.cummin(a),
    "set": lambda a, b: a.at[0].set(b[3]),
    "gather": lambda a, b: a[jnp.array([3, 3, 1, 2])],
    "slices": lambda a, b: jnp.concatenate([a[2:], b[:2]]),
    "pad": lambda a, b: jnp.pad(a[1:], (0, 1), constant_values=1),
    "argmax": lambda a, b: jnp.full(4, a[jnp.argmax(jnp.abs(b - EDGE) + jnp.arange(4) * EDGE)]),
}
MIXING = {
    "multiply": lambda a, b: a * b,
    "scale": lambda a, b: a * b[0],
    "add": lambda a, b: a + b[::-1],
    "sin": lambda a, b: jnp.sin(a),
    "cube": lambda a, b: cube(a),
    "logaddexp": lambda a, b: jnp.logaddexp(a, b[1]),
    "xlogy": lambda a, b: special.xlogy(a, b**2 + 1),
    "matvec": lambda a, b: MATRIX @ a,
    "matmul": lambda a, b: (a.reshape(2, 2) @ b.reshape(2, 2)).ravel(),
    "convolve": lambda a, b: jnp.append(jnp.convolve(a, b[:2], "valid"), 1),
    "cumsum": lambda a, b: jnp.cumsum(a),
    "cumprod": lambda a, b: jnp.cumprod(a),
}
TYING = {"maximum", "minimum", "clip", "max", "cummin"}
OPERATIONS = SINGULAR | DISCARDING | MIXING
WRAPPERS = {
    "plain": lambda f: f,
    "jit": jax.jit,
    "checkpoint": jax.checkpoint,
    "cond": lambda f: lambda a, b: lax.cond(b[0] > EDGE, f, lambda a, b: a, a, b),
    "loop": lambda f: lambda a, b: lax.fori_loop(0, 2, lambda _, a: f(a, b), a),
    "scan": lambda f: lambda a, b: lax.scan(lambda c, x: (x, f(c, x)), a, jnp.stack([b, a]))[1][0],
}


def steps(*kinds):
    names = st.sampled_from(kinds).flatmap(lambda kind: st.sampled_from(list(kind)))
    return st.tuples(names, st.sampled_from(["plain"] * 4 + list(WRAPPERS)), st.integers(0, 9))


programs = st.builds(
    lambda first, middle, last: [first, *middle, *last],
    steps(SINGULAR, SINGULAR, DISCARDING),
    st.lists(steps(SINGULAR, DISCARDING, MIXING, MIXING), max_size=3),
    st.lists(steps(DISCARDING), min_size=1, max_size=2),
)
POINTS = np.random.default_rng(0).choice([-1.5, -1, 0, 0, 0.5, 0.75, 1, 2], (48, 4))


def build(program):
    """Each step combines the latest value with an earlier one. Each element is one output."""

    def fun(x):
        values = [x]
        for name, wrapper, other in program:
            values.append(
                WRAPPERS[wrapper](OPERATIONS[name])(values[-1], values[other % len(values)])
            )
        return values[-1]

    return fun


def measure(fun, x, output):
    def one(x):
        return fun(x)[output]

    def slopes(step):
        return jax.vmap(lambda move: (one(x + move) - one(x)) / step)(step * jnp.eye(4))

    differences = jax.vmap(slopes)(jnp.array([-1e-7, 1e-7, -1e-9, 1e-9]))
    return jax.value_and_grad(one)(x), jax.value_and_grad(nan_safe(one))(x), differences


def check(program):
    """Assert the laws at every point, and return how many slopes were repaired."""
    outputs = np.arange(len(POINTS)) % 4
    with jax.enable_x64():
        run = quick.jit(jax.vmap(lambda x, output: measure(build(program), x, output)))
        (value, plain), (same, safe), differences = jax.device_get(run(POINTS, outputs))

    np.testing.assert_allclose(same, value, rtol=1e-9, atol=1e-9)
    finite = np.isfinite(plain)
    np.testing.assert_allclose(safe[finite], plain[finite], rtol=1e-7, atol=1e-7)

    # A repaired slope is the true one, from one side at least or between the two at a kink.
    repaired = np.isfinite(safe) & ~finite & (np.abs(value) < 50)[:, None] & (np.abs(safe) < 50)
    differences = differences.swapaxes(1, 2)[repaired]
    for slope, (left, right, *closer) in zip(safe[repaired], differences, strict=True):
        sides = np.array([side for side in (left, right) if np.isfinite(side)])
        assert sides.size, f"slope {slope} where the function is defined at one point only"
        if sides.size == 1 and any(name in TYING for name, _, _ in program):
            continue  # JAX averages over a tie, and one side is not enough to bracket that
        assert sides.min() - 0.02 <= slope <= sides.max() + 0.02, (slope, left, right)
        assert not np.nanmin(np.abs(closer)) > 1e3, f"slope {slope} at a cusp"
    return repaired.sum()


@given(programs)
@example([("cbrt", "plain", 0), ("cube", "scan", 0), ("gather", "plain", 0)])
@example([("sqrt", "loop", 0), ("relu", "plain", 0), ("maximum", "cond", 0)])
def test_finite_gradients_are_kept_and_repaired_ones_match_finite_differences(program):
    check(program)


def test_the_check_does_meet_repaired_slopes():
    assert check([("log", "plain", 0), ("matmul", "scan", 0), ("where", "plain", 0)]) > 20
