"""The two laws of `nan_safe`, on random programs that are full of singularities and ties."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gradients import quick
from hypothesis import example, given
from hypothesis import strategies as st
from jax import lax
from jax.scipy import special
from strategies import examples

from treefreeze import nan_safe

KEEP = np.array([True, False, True, True])
MATRIX = np.array([[1, 2, -1, 0.5], [0.5, -1, 1, 2], [2, 1, 0.5, -1], [-1, 0.5, 2, 1]]) / 2
# No value that the programs compute lands on this, so no `where` switches at the point tested.
EDGE = 0.3719


@jax.custom_vjp
def cube(x):
    return x**3


cube.defvjp(lambda x: (x**3, x), lambda x, g: (3 * x**2 * g,))


def top_vector(column):
    """Two of the other three eigenvalues are always equal."""
    matrix = jnp.zeros((4, 4)).at[3].set(column).at[:, 3].set(column).at[3, 3].add(3)
    return jnp.linalg.eigh(matrix)[1][:, -1]


def recomputed(f):
    """`f`, differentiated only inside a backward function, as a solver's vector field is."""
    custom = jax.custom_vjp(f)
    custom.defvjp(lambda a, b: (f(a, b), (a, b)), lambda args, g: jax.vjp(f, *args)[1](g))
    return custom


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
DOSES = np.array([0, 2, 0, 0.5])
OPEN = np.array([np.inf, 1, np.inf, -1])
CONSTANT = {
    "mask": lambda a, b: a * KEEP,
    "masked matvec": lambda a, b: (MATRIX * KEEP) @ a,
    "root of a dose": lambda a, b: jnp.sqrt(DOSES * a),
    "hill": lambda a, b: (DOSES / a) ** b,
    "hill upside down": lambda a, b: 1 / (1 + (a / DOSES) ** b),
    "arrhenius": lambda a, b: jnp.exp(-a / DOSES),
    "empty bins": lambda a, b: special.xlogy(DOSES, DOSES * a) + b,
    "open edges": lambda a, b: special.log_ndtr((OPEN - a) / b),
    "impossible terms": lambda a, b: jnp.logaddexp(a * -OPEN, b),
    "exponents": lambda a, b: a ** np.array([0.0, 1.0, 0.0, 2.0]),
}
LENGTHS = {
    "hypot": SINGULAR["hypot"],
    "norms": lambda a, b: jnp.linalg.norm(a.reshape(2, 2), axis=1).repeat(2),
    "std": lambda a, b: jnp.stack([a, b]).std(0),
    "root of a product": lambda a, b: (a * b) ** 0.5,
    "squared length": lambda a, b: jnp.sqrt(a * a + 2 * b**2) ** 2,
    "signed length": lambda a, b: jnp.sign(a) * jnp.sqrt(a * a),
    "length on a side": lambda a, b: (2 * jnp.heaviside(a, 0.5) - 1) * jnp.sqrt(a * a),
    "stepped length": lambda a, b: ((a > 0) * 1.0 - (a < 0)) * jnp.sqrt(a * a),
}
FLAT = {"square": lambda a, b: a**2, "cos": lambda a, b: jnp.cos(a), "multiply": MIXING["multiply"]}
OTHERS = {
    "sigmoid": lambda a, b: b / (1 + jnp.exp(2000 * (EDGE - a))),
    "soliton": lambda a, b: b + jnp.cosh(2000 * (EDGE - a)) ** -2,
    "eigenvector": lambda a, b: top_vector(jnp.sin(a)) ** 2 + b,
}
TYING = {"maximum", "minimum", "clip", "max", "cummin"}
OPERATIONS = SINGULAR | DISCARDING | MIXING | CONSTANT | LENGTHS | FLAT | OTHERS
WRAPPERS = {
    "plain": lambda f: f,
    "jit": jax.jit,
    "checkpoint": jax.checkpoint,
    "custom": recomputed,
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
SMOOTH = {name: f for name, f in (DISCARDING | MIXING).items() if name not in TYING}
scientific_programs = st.builds(
    lambda first, middle, last: [*first, middle, *last],
    st.lists(steps(SINGULAR, LENGTHS, SMOOTH), max_size=1),
    steps(CONSTANT, CONSTANT, LENGTHS, LENGTHS, OTHERS),
    st.lists(steps(FLAT, FLAT, CONSTANT, LENGTHS, SMOOTH), max_size=2),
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
        if not sides.size and any(name.startswith("hill") for name, _, _ in program):
            continue  # A negative base has only whole powers, so a discarded one is NaN all around.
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


def measure_curvature(fun, x, output, direction):
    def one(x):
        return fun(x)[output]

    def curvatures(f):
        forward = jax.jvp(jax.grad(f), (x,), (direction,))[1]
        reverse = jax.vjp(jax.grad(f), x)[1](direction)[0]
        return jnp.where(direction != 0, jnp.stack([forward, reverse]), 0) @ direction

    step = 1e-5
    values = jax.vmap(lambda k: one(x + k * step * direction))(jnp.arange(-2.0, 3.0))
    sides = jnp.diff(values, 2)[::2] / step**2
    return values[2], curvatures(one), curvatures(nan_safe(one)), sides


def check_curvature(program):
    """Assert the laws at second order, and return how many curvatures were repaired."""
    rng = np.random.default_rng(1)
    outputs = np.arange(len(POINTS)) % 4
    directions = np.eye(4)[outputs] + 0.7 * np.eye(4)[rng.integers(4, size=len(POINTS))]
    with jax.enable_x64():
        run = quick.jit(jax.vmap(lambda *args: measure_curvature(build(program), *args)))
        value, plain, safe, sides = jax.device_get(run(POINTS, outputs, directions))

    finite = np.isfinite(plain)
    np.testing.assert_allclose(safe[finite], plain[finite], rtol=1e-6, atol=1e-6)
    repaired = np.isfinite(safe) & ~finite & (np.abs(value) < 50)[:, None] & (np.abs(safe) < 50)
    for point, mode in np.argwhere(repaired):
        errors = np.abs(sides[point] - safe[point, mode])
        assert (errors < 0.05).any(), (POINTS[point], safe[point], sides[point])
    return repaired.sum()


@pytest.mark.sample(0)
@examples(20)
@given(scientific_programs)
@example([("sqrt", "plain", 0), ("norms", "plain", 0), ("square", "plain", 0)])
@example([("signed length", "custom", 0), ("mask", "scan", 0)])
def test_constants_lengths_overflow_and_eigenvectors_keep_the_laws(program):
    check(program)


@pytest.mark.sample(0)
@examples(10)
@given(scientific_programs)
@example([("norms", "plain", 0), ("cos", "plain", 0)])
@example([("eigenvector", "plain", 0)])
def test_second_derivatives_keep_the_laws(program):
    check_curvature(program)


def test_the_checks_do_meet_the_repairs_of_lengths_and_constants():
    assert check([("norms", "plain", 0), ("cos", "plain", 0)]) > 0
    assert check_curvature([("root of a dose", "plain", 0), ("sin", "plain", 0)]) > 10
