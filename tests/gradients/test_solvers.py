"""Singularities inside loops and solvers, against central differences in float64."""

import diffrax
import equinox.internal as eqxi
import jax
import jax.numpy as jnp
import numpy as np
import optimistix
import pytest
from gradients import quick
from jax import lax
from jax.experimental.ode import odeint
from numpy.testing import assert_allclose

from treefreeze import nan_safe

START, DOSES, SELF = np.array([0.0, 1.0, 3.0]), np.array([0.0, 2.0, 1.0]), np.eye(3, dtype=bool)


def tank(y, p):
    return jnp.where(y > p[1], -p[0] * jnp.sqrt(y - p[1]), 0)


def gravity(y, p):
    offsets = (y - y[:, None])[..., None]
    pull = jnp.where(SELF, 0, jnp.linalg.norm(offsets, axis=-1) ** -3)
    return p[0] * (pull * offsets[..., 0]).sum(1)


def softened_gravity(y, p):
    offsets = y - y[:, None]
    distances = jnp.linalg.norm(offsets[..., None], axis=-1)
    return p[0] * (offsets / (distances**2 + p[1]) ** 1.5).sum(1)


def gravity_with_a_unit_diagonal(y, p):
    offsets = y - y[:, None]
    return p[0] * (offsets / ((offsets**2) ** 0.5 + SELF) ** 3).sum(1)


def gravity_with_an_infinite_diagonal(y, p):
    offsets = y - y[:, None]
    distances = jnp.linalg.norm(offsets[..., None], axis=-1) + jnp.diag(jnp.full(3, jnp.inf))
    return p[0] * (offsets / distances**3).sum(1)


def hill(y, p):
    power = (DOSES / p[0]) ** p[1]
    return power / (1 + power) - y


@nan_safe
def switch(y, p):
    return p[0] / (1 + jnp.exp(2000 * (p[1] - y)))


def by_diffrax(field, p):
    term = diffrax.ODETerm(lambda t, y, p: field(y, p))
    start = jnp.asarray(START)
    return diffrax.diffeqsolve(term, diffrax.Euler(), 0, 0.2, 0.1, start, p, max_steps=4).ys[-1]


def by_odeint(field, p):
    times = jnp.array([0, 0.2])
    return odeint(lambda y, t, p: field(y, p), START, times, p, rtol=1e-10, atol=1e-10)[-1]


def by_loop(loop, **options):
    def solve(field, p):
        def step(carry):
            return carry[0] + 1, carry[1] + 0.05 * field(carry[1], p)

        return loop(lambda carry: carry[0] < 4, step, (0, jnp.asarray(START)), **options)[1]

    return solve


def by_newton(field, p):
    solver, start = optimistix.Newton(1e-12, 1e-12), jnp.asarray(START)
    return optimistix.root_find(lambda y, p: START - y + field(y, p) / 9, solver, start, p).value


SOLVERS = {
    "diffrax": by_diffrax,
    "odeint": by_odeint,
    "checkpointed": by_loop(eqxi.while_loop, max_steps=8, kind="checkpointed"),
    "while": by_loop(lax.while_loop),
    "newton": by_newton,
}


def assert_true_gradient(fun, derivative=jax.grad, **options):
    with jax.enable_x64():
        at, value = np.array([0.7, 0.6]), quick.jit(fun)
        true = [(value(at + move) - value(at - move)) / 2e-5 for move in 1e-5 * np.eye(2)]
        got = quick.jit(derivative(nan_safe(fun, **options)))(at)
    assert np.abs(true).max() > 1e-3
    assert_allclose(got, true, atol=1e-4, equal_nan=False)


@pytest.mark.sample("checkpointed-switch")
@pytest.mark.parametrize(
    ("solver", "field"),
    [
        ("diffrax", gravity),
        ("odeint", tank),
        ("odeint", softened_gravity),
        ("checkpointed", hill),
        ("checkpointed", gravity_with_a_unit_diagonal),
        ("checkpointed", gravity_with_an_infinite_diagonal),
        ("checkpointed", switch),
        ("newton", nan_safe(tank)),
    ],
    ids=lambda x: getattr(x, "__name__", x),
)
def test_a_singularity_in_a_vector_field_is_repaired(solver, field):
    assert_true_gradient(lambda p: jnp.sum(SOLVERS[solver](field, p) ** 2))


def test_a_kink_in_a_vector_field_gets_its_subgradient():
    def field(y, p):
        return p[0] * jnp.linalg.norm((y - y[:, None])[..., None], axis=-1).sum(1)

    assert_true_gradient(lambda p: SOLVERS["checkpointed"](field, p).sum(), subgradient=True)


def test_a_loser_inside_a_while_loop_is_ignored_in_forward_mode():
    def field(y, p):
        return jnp.maximum(jnp.sqrt(p[0] * y), p[1]) * (y > 0)

    assert_true_gradient(lambda p: SOLVERS["while"](field, p).sum(), jax.jacfwd)


@pytest.mark.sample(0)
def test_one_euler_step_has_the_slope_of_its_field():
    def fun(p):
        term = diffrax.ODETerm(lambda t, y, p: jnp.where(y > p, jnp.sqrt(y - p), 0))
        start = jnp.array([0.5, 5.0])
        return diffrax.diffeqsolve(term, diffrax.Euler(), 0, 1, 1.0, start, p, max_steps=4).ys.sum()

    assert_allclose(quick.jit(jax.grad(nan_safe(fun)))(1.0), -0.25, rtol=1e-6)


@pytest.mark.sample(0)
def test_a_nan_that_stops_the_backward_loop_leaves_no_finite_wrong_gradient():
    def fun(p):
        return by_odeint(lambda y, p: p[0] * jnp.cbrt(y) ** 3 + p[1] * y, p).sum()

    with jax.enable_x64():
        slope = np.asarray(quick.jit(jax.grad(nan_safe(fun)))(np.array([0.7, 0.6])))
    assert_allclose(slope[np.isfinite(slope)], 0.2 * START.sum() * np.exp(0.26), rtol=1e-5)
