"""Fixed zeros and infinities in layers, custom rules and loops, and choices at a norm of zero.

Each expected gradient is worked out by hand, or is JAX's for the same model with no infinity in it.
"""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gradients import quick
from jax import lax
from jax.experimental.ode import odeint
from jax.nn import logsumexp, relu
from jax.scipy import special, stats
from numpy.testing import assert_allclose

from treefreeze import nan_safe

INF = np.inf


def repaired(fun, *args, **options):
    return quick.jit(jax.grad(nan_safe(fun, **options)))(*args)


def assert_same_gradient(fun, reference, at):
    funs = jax.value_and_grad(nan_safe(fun)), jax.value_and_grad(reference)
    got, true = quick.jit(lambda x: [f(x) for f in funs])(np.float32(at))
    for actual, expected in zip(got, true, strict=True):
        assert_allclose(actual, expected, rtol=2e-4, atol=1e-5, equal_nan=False)


LAYERS = {
    "maximum": lambda w, x: jnp.maximum(jnp.log(x) @ w, 0),
    "relu and bias": lambda w, x: relu(jnp.log(x) @ w + 1),
    "clip": lambda w, x: jnp.clip(jnp.log(x) @ w, 0, 1e6),
    "after a layer": lambda w, x: relu(jnp.log(x) @ relu(jnp.eye(len(w)) @ w)),
    "checkpoint": lambda w, x: jax.checkpoint(lambda logs: relu(logs @ w))(jnp.log(x)),
    "scan": lambda w, x: lax.map(lambda logs: relu(logs @ w), jnp.log(x)[None]),
    "convolution": lambda w, x: relu(lax.conv(jnp.log(x).T[None], w.T[..., None], (1,), "VALID")),
}


def with_a_zero(size):
    """Data, positive weights, and the gradient of a layer that drops the row with the zero."""
    x = np.random.default_rng(0).uniform(1, 3, (size, size)).astype(np.float32)
    x[0, 1] = 0
    return x, np.ones_like(x), np.log(x[1:]).sum(0)[:, None] * np.ones(size)


@pytest.mark.sample("maximum-16")
@pytest.mark.parametrize("size", [15, 16, 64])
@pytest.mark.parametrize("name", LAYERS)
def test_an_infinite_row_that_an_activation_discards_is_repaired_at_any_size(name, size):
    x, w, true = with_a_zero(size)
    assert_allclose(repaired(lambda w, x: LAYERS[name](w, x).sum(), w, x), true, rtol=1e-4)


def test_data_may_be_infinite_already_when_it_enters_the_first_layer():
    x, w, true = with_a_zero(16)
    assert_allclose(repaired(lambda w, logs: relu(logs @ w).sum(), w, jnp.log(x)), true, rtol=1e-4)


COUNTS, SHAPE = np.float32([0, 3, 4]), np.float32([0, 2, 3])


def poisson(mu, counts=COUNTS, shape=SHAPE):
    return stats.poisson.logpmf(counts, mu * shape).sum()


# Each is a function, a point, and the gradient there.
EMPTY_BINS = {
    "poisson": (poisson, 1.1, 7 / 1.1 - 5),
    "in a loop": (
        lambda mu: lax.map(lambda bin: poisson(mu, *bin), (COUNTS, SHAPE)).sum(),
        1.1,
        7 / 1.1 - 5,
    ),
    "templates": (lambda mu: poisson(1, shape=np.stack([SHAPE] * 2, 1) @ mu), [1, 1], [-1.5, -1.5]),
    "free rates": (lambda mu: stats.poisson.logpmf(COUNTS, mu).sum(), SHAPE, [-1, 1 / 2, 1 / 3]),
    "after a root": (lambda x: special.xlogy(COUNTS, jnp.sqrt(x)).sum(), SHAPE, [0, 3 / 4, 2 / 3]),
    "certain success": (lambda p: stats.bernoulli.logpmf(1, p), 1, 1),
    "entropy": (lambda a: special.entr(a * SHAPE).sum(), 1, -5 - np.log(4 * 27)),
}


@pytest.mark.sample("poisson")
@pytest.mark.parametrize("name", EMPTY_BINS)
def test_a_fixed_zero_in_a_custom_rule_is_repaired(name):
    fun, at, true = EMPTY_BINS[name]
    assert_allclose(repaired(fun, np.float32(at)), true, rtol=1e-5)


@pytest.mark.sample(0)
@pytest.mark.parametrize("inner", [jax.jacfwd, jax.jacrev])
@pytest.mark.parametrize("outer", [jax.jacfwd, jax.jacrev])
def test_an_empty_bin_leaves_the_true_curvature(inner, outer):
    assert_allclose(quick.jit(outer(inner(nan_safe(poisson))))(1.1), -7 / 1.1**2, rtol=1e-5)


@pytest.mark.sample(1)
@pytest.mark.parametrize(
    ("fun", "at"),
    [
        (lambda mu: poisson(mu, counts=COUNTS + 1), 1.1),
        (lambda p: special.xlogy(p, p), 0.0),
        (lambda s: stats.norm.logcdf(-INF, 0, s), 1.1),
    ],
    ids=["count in an empty bin", "zero that moves", "impossible edge"],
)
def test_an_infinity_that_reaches_the_output_stays_visible(fun, at):
    assert not np.isfinite(repaired(fun, at)).all()


@pytest.mark.sample(0)
def test_a_count_is_not_fixed_if_an_outer_derivative_moves_it():
    def slope(count):
        return jax.grad(nan_safe(lambda rate: special.xlogy(count, rate)))(2.0)

    assert_allclose(quick.jit(jax.grad(slope))(0.0), 0.5)


@pytest.mark.sample(0)
def test_a_straight_through_rule_passes_its_gradient_at_a_fixed_infinity():
    clip = jax.custom_jvp(lambda x: jnp.clip(x, -1, 1))
    clip.defjvps(lambda t, _, x: t)

    def fun(x):
        return jnp.sum((COUNTS[1:] * clip(x + np.float32([-INF, 0]))) ** 2)

    assert_same_gradient(fun, fun, [0.5, 0.5])


def normalised_by_logsumexp(p, low, high):
    """A truncated normal's density, as NumPyro writes it."""
    edges = stats.norm.logcdf(jnp.array([high, low]), *p)
    return stats.norm.logpdf(0.5, *p) - logsumexp(edges, b=jnp.array([1, -1]))


EDGES = {
    "logcdf": lambda p, far: stats.norm.logcdf(jnp.array([far, 1]), *p).sum(),
    "regression": lambda p, far: stats.norm.logcdf(
        jnp.array([far, 1]), EMISSIONS[:2, :2] @ p, p[1]
    ).sum(),
    "logsf": lambda p, far: stats.norm.logsf(jnp.array([-far, 1]), *p).sum(),
    "log_sigmoid": lambda p, far: jax.nn.log_sigmoid((jnp.array([far, 1]) - p[0]) / p[1]).sum(),
    "no upper edge": lambda p, far: normalised_by_logsumexp(p, 0, far),
    "no lower edge": lambda p, far: normalised_by_logsumexp(p, -far, 1),
    "truncnorm": lambda p, far: stats.truncnorm.logpdf(1, -p[0] / p[1], (far - p[0]) / p[1], *p),
    "truncnorm's tail": lambda p, far: stats.truncnorm.logpdf(
        1, (0.5 - p[0]) / p[1], (far - p[0]) / p[1], *p
    ),
}


@pytest.mark.sample("logcdf")
@pytest.mark.parametrize("name", EDGES)
def test_an_infinite_edge_has_the_gradient_of_a_distant_one(name):
    assert_same_gradient(lambda p: EDGES[name](p, INF), lambda p: EDGES[name](p, 30), [0.3, 1.1])


ALLOWED = np.eye(4) + np.eye(4, k=1) > 0
EMISSIONS = np.random.default_rng(0).normal(size=(5, 4)).astype(np.float32)


def sum_over_all(alpha, moves):
    return logsumexp(alpha[:, None] + moves, 0)


def stay_or_advance(alpha, moves):
    advanced = jnp.pad(alpha[:-1] + jnp.diag(moves, 1), (1, 0), constant_values=-INF)
    return jnp.logaddexp(alpha + jnp.diag(moves), advanced)


STEPS = {
    "logsumexp": sum_over_all,
    "logaddexp": stay_or_advance,
    "by hand": lambda alpha, moves: jnp.log(jnp.exp(alpha[:, None] + moves).sum(0)),
    "product": lambda alpha, moves: jnp.log(jnp.exp(alpha) @ jnp.exp(moves)),
    "checkpoint": jax.checkpoint(sum_over_all),
    "cond": lambda alpha, moves: lax.cond(
        jnp.array(True), sum_over_all, stay_or_advance, alpha, moves
    ),
}


def forward_algorithm(w, step, length):
    """A chain that starts in its first state, and may stay or move to the next."""
    moves = jnp.where(ALLOWED, w, -INF)
    start = np.float32([0, -INF, -INF, -INF])
    return lax.scan(lambda a, e: (step(a, moves) + e, None), start, EMISSIONS[:length])[0]


def every_path(w, length):
    paths = np.cumsum([(0, *moves) for moves in itertools.product((0, 1), repeat=length)], 1)
    paths = paths[paths[:, -1] < 4]
    scores = w[paths[:, :-1], paths[:, 1:]] + EMISSIONS[np.arange(length), paths[:, 1:]]
    return logsumexp(scores.sum(1))


@pytest.mark.sample(0)
@pytest.mark.parametrize("length", [2, 5])
@pytest.mark.parametrize("name", STEPS)
def test_a_forward_algorithm_with_unreachable_states_is_the_sum_over_its_paths(name, length):
    assert_same_gradient(
        lambda w: logsumexp(forward_algorithm(w, STEPS[name], length)),
        lambda w: every_path(w, length),
        EMISSIONS[:4],
    )


@pytest.mark.sample(0)
@pytest.mark.parametrize("name", ["logsumexp", "logaddexp"])
def test_the_emissions_of_a_forward_algorithm_may_come_from_a_network(name):
    def likelihood(w, never):
        first, *rest = jax.nn.log_softmax(EMISSIONS[:3] @ w)
        moves, start = np.where(ALLOWED, 0, never), np.float32([0, never, never, never]) + first

        def step(alpha, emission):
            return STEPS[name](alpha, moves) + emission, None

        return logsumexp(lax.scan(step, start, jnp.stack(rest))[0])

    assert_same_gradient(lambda w: likelihood(w, -INF), lambda w: likelihood(w, -50.0), ALLOWED)


@pytest.mark.default_codegen
@pytest.mark.sample(0)
def test_a_loop_that_takes_no_logarithm_is_not_run_again_to_find_constants():
    def fun(p, start):
        def step(c, _):
            return (c - 0.1 * p[0] * c / (p[1] + c),) * 2

        return lax.scan(step, start, length=20)[1].sum()

    args = jnp.ones(2), jnp.ones(100)
    plain, safe = (jax.jit(jax.grad(f)).lower(*args).compile() for f in (fun, nan_safe(fun)))
    assert safe.as_text().count(" while(") == plain.as_text().count(" while(")


def size(x):
    return jnp.sqrt(x * x)


def side(x):
    return 2 * jnp.heaviside(x, 0.5) - 1


def integrated(f):
    return lambda x: odeint(lambda y, t, x: f(x) + 0 * y, 0.0, jnp.arange(2.0), x)[1]


# Each is `x`, written with a norm.
IDENTITIES = {
    "heaviside": lambda x: side(x) * size(x),
    "copysign": lambda x: jnp.copysign(size(x), x),
    "copysign of one": lambda x: jnp.copysign(1.0, x) * size(x),
    "where": lambda x: jnp.where(x > 0, 1.0, -1.0) * size(x),
    "where of norms": lambda x: jnp.where(x < 0, x, size(x)),
    "select": lambda x: jnp.select([x > 0, x < 0], [1.0, -1.0]) * size(x),
    "table": lambda x: jnp.array([-1.0, 0, 1])[jnp.sign(x).astype(int) + 1] * size(x),
    "cond": lambda x: lax.cond(x > 0, size, lambda x: -size(x), x),
    "step in a checkpoint": lambda x: jax.checkpoint(side)(x) * size(x),
    "copysign in a checkpoint": lambda x: jax.checkpoint(jnp.copysign)(size(x), x),
    "norm in a checkpoint": lambda x: jnp.copysign(*jax.checkpoint(lambda x: (size(x), x))(x)),
    "step in a loop": lambda x: lax.fori_loop(0, 2, lambda _, c: (side(x), c[0] * size(x)), (x, x))[
        1
    ],
    "copysign in a loop": lambda x: lax.fori_loop(
        0, 2, lambda _, c: (size(x), jnp.copysign(c[0], x)), (x, x)
    )[1],
    "step in a solver": integrated(lambda x: side(x) * size(x)),
    "copysign in a solver": integrated(lambda x: jnp.copysign(size(x), x)),
}


@pytest.mark.sample("heaviside-False", "copysign-True")
@pytest.mark.parametrize("subgradient", [False, True])
@pytest.mark.parametrize("name", IDENTITIES)
def test_a_choice_of_side_at_a_norm_of_zero_gives_no_wrong_number(name, subgradient):
    slope = repaired(IDENTITIES[name], 0.0, subgradient=subgradient)
    assert np.isnan(slope) or np.isclose(slope, 1)


HARMLESS = {
    "guarded by hand": lambda x: x * jnp.where(size(x) > 0, jnp.cos(size(x)), 1) + size(x) ** 2,
    "continuous": lambda x: jax.nn.elu(x) + size(x) ** 2,
    "of the norm": lambda x: x + jax.nn.leaky_relu(-2 * size(x) ** 2),
    "away from its edge": lambda x: x + side(x + 1) * size(x) ** 2,
    "of data": lambda x: x + jnp.sum(side(SHAPE) * size(x) ** 2),
}


@pytest.mark.sample(1)
@pytest.mark.parametrize("subgradient", [False, True])
@pytest.mark.parametrize("name", HARMLESS)
def test_a_choice_that_is_no_jump_leaves_a_norm_repaired(name, subgradient):
    assert repaired(HARMLESS[name], 0.0, subgradient=subgradient) == 1


def test_a_repair_follows_the_computed_value_where_float16_overflows():
    gate = quick.jit(jax.value_and_grad(nan_safe(lambda x: 1000 * (1 / (1 + jnp.exp(x))))))
    assert gate(np.float16(11.5)) == (0, 0)
    assert_allclose(gate(np.float32(11.5))[1], -1000 * np.exp(-11.5), rtol=1e-4)


def test_a_numerator_that_may_undo_an_overflow_keeps_its_nan():
    assert np.isnan(repaired(lambda x: 1000 / (1 + jnp.exp(x)), np.float16(11.5)))
