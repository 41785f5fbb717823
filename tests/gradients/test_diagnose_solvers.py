"""`diagnose` sees into solvers, and ends whatever they do."""

import functools

import diffrax
import jax
import jax.numpy as jnp
import lineax as lx
import numpy as np
import optimistix as optx
import pytest
from gradients.quick import jit
from gradients.test_diagnose import line_of
from jax import lax

from treefreeze import diagnose, nan_safe


def root(residual, p):
    return optx.root_find(residual, optx.Newton(1e-5, 1e-5), 1.0, args=p).value


def places(report):
    assert {finding.file for finding in report.findings} == {__file__}
    return [(finding.kind, finding.operation, finding.line) for finding in report.findings]


def test_a_healthy_root_has_an_empty_report():
    report = diagnose(lambda p: root(lambda y, p: y**3 + y - p, p), 3.0)
    assert report.findings == []
    assert report.value == pytest.approx(1.2134, abs=1e-4)


def test_it_names_the_line_in_a_residual_that_closes_over_an_array():
    edges = jnp.array([1.0, 5.0])

    def residual(y, p):
        extra = jnp.where(p > edges, jnp.sqrt(p - edges), 0)
        return y**3 + y - p + extra.sum()

    report = diagnose(functools.partial(root, residual), 3.0)
    assert places(report) == [("nonfinite", "sqrt", line_of(residual, "sqrt"))]


def spill(y, p):
    edges = p * jnp.array([1.0, 5.0])
    return jnp.where(y > edges, jnp.sqrt(y - edges), 0)


def least_squares(residual, p):
    return optx.least_squares(residual, optx.LevenbergMarquardt(1e-6, 1e-6), 3.0, args=p).value


# At p = 1, y - 3 + sqrt(y - p) is 0 for y = 2, where dy/dp is 1/3. The second root is y = p.
@pytest.mark.sample(0)
@pytest.mark.parametrize(
    ("solve", "residual", "slope"),
    [
        (least_squares, lambda y, p: (y - 3 + spill(y, p)) * jnp.array([1.0, 0.0]), 1 / 3),
        (root, lambda y, p: y - p + 1 / (1 + jnp.exp(200 * y * p)), 1),
    ],
    ids=["where", "overflow"],
)
def test_it_advises_wrapping_a_residual_and_that_gives_the_true_slope(solve, residual, slope):
    (finding,) = diagnose(functools.partial(solve, residual), 1.0).findings
    assert "wrap the residual" in finding.advice
    assert "`tfz.nan_safe(f)`" in finding.advice
    assert "does not repair" not in finding.advice
    wrapped = functools.partial(solve, nan_safe(residual))
    np.testing.assert_allclose(jit(jax.grad(wrapped))(1.0), slope, rtol=1e-4)


def test_it_finds_the_leaves_that_a_residual_rounds_or_ignores():
    def residual(y, p):
        return y**3 + y - p["a"] - jnp.round(p["b"])

    report = diagnose(functools.partial(root, residual), dict.fromkeys("abc", 1.0))
    assert [(f.kind, f.paths, f.line) for f in report.findings] == [
        ("blocked", ("b",), line_of(residual, "round")),
        ("unused", ("c",), None),
    ]


@pytest.mark.sample(0)
def test_it_names_the_line_in_a_vector_field_and_its_advice_works():
    def field(t, y, p):
        return -y + jnp.where(y > p, jnp.sqrt(y - p), 0)

    def fun(p):
        term, y0 = diffrax.ODETerm(field), jnp.array([0.5, 5.0])
        return diffrax.diffeqsolve(term, diffrax.Euler(), 0, 1, 1.0, y0, p, max_steps=2).ys.sum()

    report = diagnose(fun, 1.0)
    assert places(report) == [("nonfinite", "sqrt", line_of(field, "sqrt"))]
    assert report.findings[0].repairable
    # One Euler step gives sqrt(5 - p).
    np.testing.assert_allclose(jit(jax.grad(nan_safe(fun)))(1.0), -0.25)


def test_it_names_the_line_in_a_linear_operator():
    def fun(p):
        def product(v):
            return v * (1 + jnp.sqrt(jnp.array([1.0, 3.0]) - p))

        operator = lx.FunctionLinearOperator(product, jnp.ones(2), lx.positive_semidefinite_tag)
        return lx.linear_solve(operator, jnp.ones(2), lx.CG(1e-5, 1e-5)).value.sum()

    assert places(diagnose(fun, 1.0)) == [("nonfinite", "sqrt", line_of(fun, "sqrt"))]


def test_it_names_the_line_in_a_function_that_a_backward_rule_traces_anew():
    @functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
    def fixed_point(step, a):
        return lax.fori_loop(0, 30, lambda _, x: step(a, x), 1.0)

    def backward(step, point, cotangent):
        pull = jax.vjp(step, *point)[1]
        return (pull(lax.fori_loop(0, 30, lambda _, u: cotangent + pull(u)[1], cotangent))[0],)

    fixed_point.defvjp(lambda step, a: ((x := fixed_point(step, a)), (a, x)), backward)

    def step(a, x):
        return jnp.cos(x) / 2 + jnp.sqrt(a)

    report = diagnose(functools.partial(fixed_point, step), 0.0)
    assert places(report) == [("nonfinite", "sqrt", line_of(step, "sqrt"))]


def test_a_solver_that_fails_is_a_finding_and_logs_no_traceback(caplog):
    report = diagnose(lambda p: root(lambda y, p: (y - 0.3) ** 2 + p, p), 2.0)
    assert places(report) == [("error", None, line_of(root, "return"))]
    assert "cannot be computed" in str(report)
    assert "maximum number of steps" in report.findings[0].advice
    assert not caplog.records


def test_a_singular_solve_is_blamed_and_its_error_is_shown():
    def fun(p):
        operator = lx.MatrixLinearOperator(jnp.ones((2, 2)) * p)
        return lx.linear_solve(operator, jnp.arange(2.0)).value.sum()

    report = diagnose(fun, 1.0)
    assert places(report) == [("nonfinite", "linear_solve", line_of(fun, "linear_solve"))]
    assert "singular" in report.findings[0].advice
    assert "raises an error" in str(report)


@pytest.mark.sample(0)
def test_a_loop_that_never_ends_is_reported_at_its_line():
    def fun(p):
        def step(bound, _):
            return lax.while_loop(lambda x: x < bound, jnp.negative, 1.0) + 1, None

        return p * lax.scan(step, lax.stop_gradient(p), length=3)[0]

    report = diagnose(fun, 1.0)
    assert places(report) == [("error", None, line_of(fun, "while_loop"))]
    assert "has not ended" in report.findings[0].advice


def test_the_nan_that_keeps_a_loop_going_is_named():
    def step(x):
        return jnp.log(x) - 1

    def fun(p):
        return p * lax.while_loop(lambda x: ~(x > 7), step, lax.stop_gradient(p))

    report = diagnose(fun, 1.0)
    assert places(report) == [("nonfinite", "log", line_of(step, "log"))]
    assert "has not ended" in str(report)


@pytest.mark.sample(1)
@pytest.mark.parametrize("kind", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit])
def test_it_follows_a_loop_over_a_sharded_array(kind):
    def fun(x):
        scale = lax.while_loop(lambda y: y.sum() < 9, lambda y: y + 1, lax.stop_gradient(x))
        return jnp.sum(scale * jnp.sqrt(x))

    with jax.set_mesh(jax.make_mesh((2,), ("data",), (kind,))):
        report = diagnose(fun, jax.device_put(np.arange(4, dtype=np.float32), jax.P("data")))
    assert places(report) == [("nonfinite", "sqrt", line_of(fun, "sqrt"))]
