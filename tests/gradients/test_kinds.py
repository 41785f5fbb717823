"""Constants, lengths, repeated eigenvalues and overflow, with the traps that lie beside each.

Every slope here is worked out by hand.
"""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gradients import quick
from jax import lax
from jax.numpy.linalg import norm
from jax.scipy.spatial.transform import Rotation
from numpy.testing import assert_allclose

import treefreeze as tfz
from treefreeze import nan_safe

WEIGHTS = np.float32([0, 1])
DOSES = np.float32([0, 4])


def half_angle_sine(v):
    angle = norm(v)
    return v[0] * jnp.where(angle < 1e-3, 0.5 - angle**2 / 48, jnp.sin(angle / 2) / angle)


def coupled(t, diagonal=(2.0, 2.0, 5.0)):
    return jnp.diag(jnp.array(diagonal)) + t * jnp.array([[0, 0, 1], [0, 0, 0], [1, 0, 0]])


def top_projector(t):
    vector = jnp.linalg.eigh(coupled(t))[1][:, -1]
    return vector[0] * vector[2]


def best_rank_one(matrix):
    u, s, vt = jnp.linalg.svd(matrix, full_matrices=False)
    return (u[:, :1] * s[:1]) @ vt[:1]


def hill(p):
    power = (DOSES / p[0]) ** p[1]
    return jnp.sum(power / (1 + power))


def sersic(p):
    return jnp.sum(jnp.exp(-((DOSES / p[0]) ** (1 / p[1]))))


def pairs(points):
    return norm(points[:, None] - points[None], axis=-1)


def matern(scale):
    r = np.sqrt(3) * pairs(np.float32([[0], [1]]) / scale)
    return jnp.sum((1 + r) * jnp.exp(-r))


def total_variation(image):
    down, across = jnp.diff(image, axis=0)[:, :-1], jnp.diff(image, axis=1)[:-1]
    return jnp.sqrt(down**2 + across**2).sum()


# Each is a function, a point, and the gradient there.
REPAIRED = {
    "times a mask": (lambda x: jnp.sum(WEIGHTS * jnp.sqrt(jnp.abs(x))), [0, 4], [0, 0.25]),
    "times a boolean mask": (lambda x: jnp.sum(jnp.sqrt(x) * (DOSES > 0)), [0, 4], [0, 0.25]),
    "dot with a mask": (lambda x: WEIGHTS @ jnp.sqrt(x), [0, 4], [0, 0.25]),
    "weighted average": (lambda x: jnp.average(jnp.sqrt(x), weights=WEIGHTS), [0, 4], [0, 0.25]),
    "power of a zero dose": (lambda k: jnp.sum((DOSES / k) ** 0.5), 4, -0.125),
    "root of a zero time": (lambda d: jnp.sum(jnp.sqrt(d * DOSES)), 1, 1),
    "hill": (hill, [4, 0.5], [-1 / 32, 0]),
    "hill upside down": (lambda p: jnp.sum(1 / (1 + (p[0] / DOSES) ** p[1])), [4, 2], [-1 / 8, 0]),
    "hill by logarithms": (
        lambda p: jax.nn.sigmoid(p[1] * (jnp.log(DOSES) - p[0])).sum(),
        [np.log(4), 2],
        [-0.5, 0],
    ),
    "sersic": (sersic, [4, 4], [1 / (16 * np.e), 0]),
    "arrhenius": (lambda e: jnp.exp(-e / DOSES).sum(), 4, -1 / (4 * np.e)),
    "float exponents": (lambda x: jnp.array([1.0, 2.0, 3.0]) @ x ** jnp.arange(3.0), 0, 2),
    "squared norm": (lambda v: norm(v) ** 2 + v.sum(), [0, 0, 0], [1, 1, 1]),
    "scaled length": (lambda v: jnp.cos(jnp.sqrt(3 * v @ v / 2)) + v[0], [0, 0], [1, 0]),
    "squared std": (lambda v: v.std() ** 2 + v[0], [3, 3], [1, 0]),
    "quadratic drag": (lambda v: jnp.sum(v - norm(v) * v), [0, 0], [1, 1]),
    "small angle": (half_angle_sine, [0, 0], [0.5, 0]),
    "rotation": (
        lambda v: Rotation.from_rotvec(v).apply(jnp.array([1.0, 2.0, 3.0]))[0],
        [0, 0, 0],
        [0, 3, -2],
    ),
    "gaussian kernel": (
        lambda x: jnp.exp(-(pairs(x) ** 2)).sum(),
        [[0], [1]],
        [[4 / np.e], [-4 / np.e]],
    ),
    "infinite diagonal": (
        lambda x: jnp.sum(1 / (pairs(x) + np.diag([np.inf, np.inf])) ** 3),
        [[0], [1]],
        [[6], [-6]],
    ),
    "top eigenvector": (top_projector, 0, 1 / 3),
    "truncated svd": (lambda t: best_rank_one(coupled(t))[0, 2], 0, 5 / 3),
    "svd of low rank": (
        lambda t: best_rank_one(jnp.pad(coupled(t, (0.0, 0.0, 5.0)), ((0, 1), (0, 0))))[0, 2],
        0,
        1,
    ),
    "sigmoid": (lambda x: 1 / (1 + jnp.exp(-x)), -200, 0),
    "fermi": (lambda p: jnp.sum(1 / (jnp.exp((DOSES - p[0]) / p[1]) + 1)), [0, 0.01], [25, 0]),
    "planck": (
        lambda t: jnp.sum(2 / jnp.expm1(np.float32([np.log(2), 500]) / t)),
        1,
        4 * np.log(2),
    ),
    "soliton": (lambda x: 1 / jnp.cosh(x) ** 2, 200, 0),
    "gompertz": (lambda x: jnp.exp(-jnp.exp(x)), 200, 0),
    "root after a wide layer": (
        lambda w: jnp.sqrt(jnp.maximum(w @ w - 5, 0)).sum(),
        3 * np.eye(16),
        1.5 * np.eye(16),
    ),
}

# A kink of a length: the slope given is the subgradient.
KINKS = {
    "norm": (lambda v: norm(v) + v[0], [0, 0], [1, 0]),
    "std": (jnp.std, [2, 2, 2], [0, 0, 0]),
    "rmse": (lambda v: jnp.sqrt(jnp.mean((v - DOSES) ** 2)), DOSES, [0, 0]),
    "group lasso": (lambda w: norm(w, axis=1).sum(), [[0, 0], [3, 4]], [[0, 0], [0.6, 0.8]]),
    "total variation": (total_variation, [[1, 1, 5], [1, 4, 0]], [[0, -1.4, 0.8], [0, 0.6, 0]]),
}

# A shortcut would give a finite wrong number. `None` stands for a gradient that does not exist.
TRAPS = {
    "cube of a cube root": (lambda x: jnp.cbrt(x) ** 3, 0, 1),
    "square of a root": (lambda x: jnp.sqrt(x) ** 2, 0, 1),
    "length of roots": (lambda x: norm(jnp.sqrt(x)) ** 2, [0, 0], [1, 1]),
    "root of an absolute value": (lambda x: jnp.sqrt(jnp.abs(x)) ** 2, 0, None),
    "root of a length": (lambda v: jnp.sqrt(norm(v)), [0, 0], None),
    "reciprocal twice": (lambda x: 1 / (1 / x), 0, 1),
    "zero factor that moves": (lambda p: jnp.sqrt(p[0] * p[1]), [0, 1], None),
    "zero from sign": (lambda x: jnp.sign(x) * jnp.sqrt(x * x), 0, 1),
    "zero from comparisons": (lambda x: ((x > 0) * 1.0 - (x < 0)) * jnp.sqrt(x * x), 0, 1),
    "zero from rounding": (lambda x: (jnp.ceil(x) + jnp.floor(x)) * jnp.sqrt(x * x), 0, 1),
    "zero from sign in a loop": (
        lambda x: lax.fori_loop(0, 2, lambda _, c: (jnp.sign(x), c[0] * jnp.sqrt(x * x)), (x, x))[
            1
        ],
        0,
        1,
    ),
    "zero from sign in a branch": (
        lambda x: lax.cond(x < 1, jnp.sign, jnp.sin, x) * jnp.sqrt(x * x),
        0,
        1,
    ),
    "exponent that moves": (lambda p: p[0] ** p[1], [0, 0], None),
    "repeated vector in use": (
        lambda t: jnp.linalg.eigh(coupled(t, (2.0, 5.0, 2.0)))[1][0, 0],
        0,
        None,
    ),
    "overflow undone": (lambda x: 1 / jnp.log1p(jnp.exp(x)), 100, -1e-4),
    "overflow under a root": (lambda x: jnp.exp(x) ** -0.01, 100, -0.01 / np.e),
    "root of an overflow's reciprocal": (lambda x: (1 / jnp.exp(x)) ** 0.01, 100, -0.01 / np.e),
}


def gradients(fun, at):
    """JAX's gradient, the repaired one, and the one with subgradients."""
    funs = fun, nan_safe(fun), nan_safe(fun, subgradient=True)
    results = quick.jit(lambda x: [jax.value_and_grad(f)(x) for f in funs])(np.float32(at))
    values, slopes = zip(*results, strict=True)
    assert np.isfinite(values[0])
    assert_allclose(values[1:], [values[0]] * 2, rtol=1e-6)
    assert not np.isfinite(slopes[0]).all()
    return slopes[1:]


def assert_right_or_not_finite(got, true):
    got = np.asarray(got)
    assert_allclose(got[np.isfinite(got)], np.asarray(true)[np.isfinite(got)], 1e-4, 1e-6)


@pytest.mark.sample(4)
@pytest.mark.parametrize("name", REPAIRED)
def test_a_gradient_that_exists_is_repaired(name):
    fun, at, true = REPAIRED[name]
    for slope in gradients(fun, at):
        assert_allclose(slope, true, rtol=1e-5, atol=1e-6)


@pytest.mark.sample(2)
@pytest.mark.parametrize("name", KINKS)
def test_a_kink_has_a_slope_only_if_subgradients_are_asked_for(name):
    fun, at, subgradient = KINKS[name]
    default, chosen = gradients(fun, at)
    assert not np.isfinite(default).all()
    assert_allclose(chosen, subgradient, atol=1e-6)


def test_subgradients_repair_the_diagonal_of_a_matern_kernel():
    assert_allclose(gradients(matern, np.sqrt(3))[1], 2 / (np.e * np.sqrt(3)), rtol=1e-5)


@pytest.mark.sample(6)
@pytest.mark.parametrize("name", TRAPS)
def test_a_trap_gives_no_finite_wrong_number(name):
    fun, at, true = TRAPS[name]
    for slope in gradients(fun, at):
        if true is None:
            assert not np.isfinite(slope).all()
        else:
            assert_right_or_not_finite(slope, true)


@pytest.mark.sample(1)
@pytest.mark.parametrize("subgradient", [False, True])
@pytest.mark.parametrize(
    ("fun", "at", "true"),
    [
        (lambda v: norm(v) ** 2, [0, 0], 2 * np.eye(2)),
        (lambda v: jnp.cos(norm(v)), [0, 0], -np.eye(2)),
        (top_projector, 0, 0),
        (lambda t: jnp.linalg.eigh(coupled(t))[1][2, -1] ** 2, 0, -2 / 9),
    ],
    ids=["squared norm", "cosine", "projector", "eigenvector"],
)
def test_a_second_derivative_is_right_or_not_finite(fun, at, true, subgradient):
    fun, modes = nan_safe(fun, subgradient=subgradient), (jax.jacfwd, jax.jacrev)
    run = quick.jit(lambda x: [outer(inner(fun))(x) for outer in modes for inner in modes])
    for curvature in run(np.float32(at)):
        assert_right_or_not_finite(curvature, true)


def test_a_hill_curve_has_its_true_curvature_at_a_zero_dose():
    at = np.float32([3, 0.5])
    true = jax.hessian(lambda p: 1 / (1 + (p[0] / 4) ** p[1]))
    assert_allclose(*quick.jit(lambda p: (jax.hessian(nan_safe(hill))(p), true(p)))(at), rtol=1e-5)


AROUND = {
    "plain": lambda f: f,
    "jit": jax.jit,
    "checkpoint": jax.checkpoint,
    "cond": lambda f: lambda x: lax.cond(x > -1, f, jnp.sin, x),
    "scan": lambda f: lambda x: lax.map(f, x[None])[0],
    "vmap": lambda f: lambda x: jax.vmap(f)(x[None])[0],
}


@pytest.mark.sample(1)
@pytest.mark.parametrize("name", AROUND)
def test_a_zero_is_not_fixed_if_an_outer_derivative_moves_it(name):
    around = AROUND[name]

    def mixed(m):
        def fun(x):
            return m * (jnp.sqrt(x) + jnp.sin(x - 4))

        inside, outside = jax.grad(around(nan_safe(fun))), jax.grad(nan_safe(around(fun)))
        return jnp.stack(
            [inside(4.0), outside(4.0), around(jax.grad(nan_safe(fun)))(jnp.array(4.0))]
        )

    for outer in (jax.jacfwd, jax.jacrev):
        assert_allclose(quick.jit(outer(mixed))(0.0), [1.25] * 3)
        assert_allclose(quick.jit(outer(jax.jit(mixed)))(0.0), [1.25] * 3)


@pytest.mark.sample(2)
@pytest.mark.parametrize("name", AROUND)
def test_a_zero_that_is_an_argument_is_fixed_inside_and_around_other_transforms(name):
    around = AROUND[name]

    def slopes(dose):
        def fun(k):
            return (dose / k) ** 0.5 + jnp.sqrt((k - 1) ** 2) ** 2 + k

        return [jax.grad(f)(1.0) for f in (around(nan_safe(fun)), nan_safe(around(fun)))]

    assert_allclose(quick.jit(slopes)(0.0), [1, 1])


@pytest.mark.parametrize(
    "name", ["times a mask", "squared norm", "top eigenvector", "hill", "sigmoid"]
)
def test_debug_nans_is_not_tripped_by_a_nan_that_is_repaired(name):
    fun, at, true = REPAIRED[name]
    with jax.debug_nans():
        assert_allclose(jax.grad(nan_safe(fun))(jnp.float32(at)), true, atol=1e-6)


def test_debug_nans_is_still_tripped_by_a_nan_that_is_left():
    with jax.debug_nans(), pytest.raises(FloatingPointError):
        jax.grad(nan_safe(norm))(jnp.zeros(2))


def test_a_nested_nan_safe_keeps_its_subgradients():
    inner = nan_safe(norm, subgradient=True)
    assert_allclose(jax.grad(nan_safe(lambda v: inner(v) + v[0]))(jnp.zeros(2)), [1, 0])


@pytest.mark.sample(1)
@pytest.mark.parametrize("inside", [False, True])
def test_the_repairs_hold_for_a_part_of_a_leaf(inside):
    def loss(table):
        rows = table[jnp.array([0, 2])]
        return norm(rows, axis=1).sum() + jnp.sqrt(WEIGHTS * (rows[1] - 3)).sum() + rows[0, 0]

    table, rows = jnp.array([[0.0, 0], [7, 7], [3, 4]]), tfz.index[::2]
    params, rest = tfz.split(table, trainable=rows)
    safe = nan_safe(subgradient=True)
    fun = tfz.combined(safe(loss)) if inside else safe(tfz.combined(loss))
    (part,) = jax.tree.leaves(quick.jit(jax.grad(fun))(params, rest))
    assert_allclose(part.reshape(2, 2), [[1, 0], [0.6, 1.3]], rtol=1e-6)
    whole = quick.jit(tfz.filter_grad(safe(loss), trainable=rows))(table)
    assert_allclose(whole, [[1, 0], [0, 0], [0.6, 1.3]], rtol=1e-6)
