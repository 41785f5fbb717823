"""Each piece of code in the advice replaces what it mends, and must give the true slope."""

import re
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import lineax as lx
import numpy as np
import pytest
from gradients.quick import jit

import treefreeze as tfz
from treefreeze._diagnose import advice


def solve(diagonal):
    """`sum(1 / (1 + diagonal()))`, by a solver that calls the function."""
    operator = lx.FunctionLinearOperator(lambda v: v * (1 + diagonal()), jnp.ones(2))
    return lx.linear_solve(operator, jnp.ones(2), throw=False).value.sum()


NAMES = {
    "solve": solve,
    "jax": jax,
    "jnp": jnp,
    "tfz": tfz,
    "a": 2.0,
    "b": 1.0,
    "y": 0.0,
    "width": 0.5,
    "temperature": 0.5,
    "p": np.array([0, 0.5, 1], np.float32),
    "array": np.arange(0, 30, 2, dtype=np.float32),
    "mask": np.array([[False, False], [True, True]]),
    "data": np.array([np.nan, 3], np.float32),
    "ok": np.array([False, True]),
    "f": jnp.sqrt,
}
SERIES = "jnp.where(x == 0, 1 + x / 2, jnp.expm1(x) / jnp.where(x == 0, 1, x))"


class Rewrite(NamedTuple):
    """`loss` is written with `old` or `new` for its `{}`. Slopes are worked out by hand."""

    loss: str
    old: str
    new: str
    at: Any
    slope: Any
    tolerance: float = 1e-4

    def function(self, part):
        code = compile(self.loss.format(f"({part})"), "<loss>", "eval")
        return lambda x: eval(code, {**NAMES, "x": x})


REWRITES = [
    Rewrite("{} + x[0]", "jnp.linalg.norm(x) ** 2", "jnp.sum(x**2)", [0, 0], [1, 0]),
    # At a kink, the slope is the mean of its sides.
    Rewrite("{} + x[0]", "jnp.linalg.norm(x)", "jnp.sqrt(jnp.sum(x**2) + 1e-12)", [0, 0], [1, 0]),
    Rewrite("{} + x[0]", "jnp.std(x)", "jnp.sqrt(jnp.var(x) + 1e-12)", [3, 3], [1, 0]),
    Rewrite(
        "jax.nn.softmax({})[:, 1] @ mask[:, 0]",
        "jnp.where(mask, x, -jnp.inf) + 0 * x",
        "jnp.where(mask, x, -1e9)",
        [[1, 2], [3, 3]],
        [[0, 0], [-0.25, 0.25]],
    ),
    Rewrite("{}[0]", "jnp.log(jax.nn.softmax(x))", "jax.nn.log_softmax(x)", [0, 200], [1, -1]),
    Rewrite("{}", "jnp.log(jax.nn.sigmoid(x))", "jax.nn.log_sigmoid(x)", -200, 1),
    Rewrite("x + x**2 * {}", "jnp.log(x)", "jnp.log(x + 1e-12)", 0, 1),
    Rewrite("{} ** 2", "jnp.sqrt(x)", "jnp.sqrt(x + 1e-12)", 0, 1),
    Rewrite("{} ** 2 @ array[1:4]", "x**p", "(x + 1e-12) ** p", 0, 4),
    Rewrite("1 / (1 + {})", "a / x", "a / (x + 1e-12)", 0, 0.5),
    Rewrite("{}", "jnp.expm1(x) / x", SERIES, 0, 0.5),
    Rewrite("{}", "jnp.where(x == 0, 1, jnp.expm1(x) / x)", SERIES, 0, 0.5),
    Rewrite("{}", "jnp.log1p(jnp.exp(x))", "jax.nn.softplus(x)", 200, 1),
    Rewrite("x * {}", "jnp.exp(x) / (1 + jnp.exp(x))", "jax.nn.sigmoid(x)", 200, 1),
    Rewrite("{}", "jnp.log(jnp.exp(x).sum())", "jax.nn.logsumexp(x)", [200, 200], [0.5, 0.5]),
    Rewrite("{} ** 2", "jnp.arccos(x)", "jnp.arccos(x * (1 - 1e-6))", 1, -2, 0.05),
    Rewrite("x + x**2 * {}", "jnp.arctan2(y, x)", "jnp.arctan2(y, x + 1e-12)", 0, 1),
    Rewrite(
        "({} ** 2).sum()",
        "jnp.diag((v := jnp.linalg.eigh(x)[1]).T @ x @ v)",
        "jnp.linalg.eigvalsh(x)",
        np.eye(2),
        2 * np.eye(2),
    ),
    Rewrite(
        "({} ** 2).sum()",
        "jnp.diag((s := jnp.linalg.svd(x))[0].T @ x @ s[2].T)",
        "jnp.linalg.svdvals(x)",
        np.eye(2),
        2 * np.eye(2),
    ),
    # The sum of the elements of the matrix exponential.
    Rewrite(
        "((e := jnp.linalg.eigh({}))[1] * jnp.exp(e[0]) @ e[1].T).sum()",
        "x",
        "x + jnp.diag(jnp.linspace(0, 1e-3, len(x)))",
        np.zeros((2, 2)),
        np.ones((2, 2)),
        2e-3,
    ),
    Rewrite(
        "(jnp.linalg.cholesky({}) ** 2).sum()",
        "x",
        "x + 1e-6 * jnp.eye(len(x))",
        np.diag([1, 0]),
        np.eye(2),
    ),
    Rewrite(
        "({} ** 2).sum()",
        "x - data",
        "jnp.where(jnp.isfinite(data), x - jnp.nan_to_num(data), 0)",
        [1, 1],
        [0, -4],
    ),
    Rewrite(
        "solve(lambda: {})",
        "jnp.where(ok, f(x), 0)",
        "jnp.where(ok, f(jnp.where(ok, x, 0.5)), 0)",
        [-1, 4],
        [0, -1 / 36],
    ),
    Rewrite("{}", "jnp.asarray(array)[x.astype(int)]", "tfz.soft_take(array, x)", 7.3, 2, 0.02),
    Rewrite("{} ** 2", "jnp.round(x)", "x + jax.lax.stop_gradient(jnp.round(x) - x)", 2.7, 6),
    Rewrite(
        "{}[0]",
        "jax.nn.one_hot(x.argmax(), 2)",
        "jax.nn.softmax(x / temperature)",
        [1, 1],
        [0.5, -0.5],
    ),
    Rewrite("{}", "jnp.sign(x)", "jnp.tanh(x / width)", 0, 2),
    Rewrite("1.0 * {}", "x > b", "jax.nn.sigmoid((x - b) / width)", 1, 0.5),
]


@pytest.mark.sample(3)
@pytest.mark.parametrize("rewrite", REWRITES, ids=lambda rewrite: rewrite.old)
def test_the_advised_rewrite_gives_the_true_slope(rewrite):
    at = jnp.asarray(rewrite.at, jnp.float32)
    report = tfz.diagnose(rewrite.function(rewrite.old), at)
    assert any(f"`{rewrite.new}`" in finding.advice for finding in report.findings), report
    slope = jit(jax.grad(rewrite.function(rewrite.new)))(at)
    np.testing.assert_allclose(slope, rewrite.slope, atol=rewrite.tolerance)


def rotated(v, at_zero):
    """The squared distance from the y axis to the x axis, turned by Rodrigues' formula."""
    angle = jnp.linalg.norm(v)
    skew = jnp.cross(jnp.eye(3), v / angle)
    turned = jnp.eye(3) + jnp.sin(angle) * skew + (1 - jnp.cos(angle)) * skew @ skew
    matrix = jnp.where(angle < 1e-8, eval(at_zero, {**NAMES, "x": v}), turned)
    return jnp.sum((matrix[:, 0] - jnp.array([0, 1, 0])) ** 2)


ROTATION = "jnp.eye(3) + jnp.cross(jnp.eye(3), x)"


@pytest.mark.sample(0)
def test_a_rotation_at_zero_is_told_that_its_branch_has_the_wrong_slope():
    report = tfz.diagnose(rotated, jnp.zeros(3), "jnp.eye(3)")
    assert {finding.repairable for finding in report.findings} == {False}
    assert "the branch taken here has the wrong slope" in report.findings[0].advice
    assert f"`{ROTATION}`" in report.findings[0].advice

    report = tfz.diagnose(rotated, jnp.zeros(3), ROTATION)
    assert {finding.repairable for finding in report.findings} == {True}
    slope = jit(jax.grad(tfz.nan_safe(lambda v: rotated(v, ROTATION))))(jnp.zeros(3))
    np.testing.assert_allclose(slope, [0, 0, -2])


WRAPPERS = {
    "jax.grad(tfz.nan_safe(fun))": [
        (lambda x: jnp.where(x > 0, jnp.sqrt(x), 0).sum(), [-1, 4], [0, 0.25]),
        (lambda x: jnp.array([1.0, 2, 3]) @ x ** jnp.arange(3.0), 0, 2),
    ],
    "jax.grad(tfz.nan_safe(fun, subgradient=True))": [
        (lambda x: jnp.sqrt(x[0] ** 2 + x[1] ** 2) + 3 * x[0], [0, 0], [3, 0]),
    ],
}


@pytest.mark.parametrize(
    ("code", "fun", "at", "slope"),
    [(code, *case) for code, cases in WRAPPERS.items() for case in cases],
    ids=["where", "polynomial", "kink"],
)
def test_the_advised_wrapper_gives_the_true_slope(code, fun, at, slope):
    at = jnp.asarray(at, jnp.float32)
    (finding,) = tfz.diagnose(fun, at).findings
    assert f"`{code}`" in finding.advice
    np.testing.assert_allclose(jit(eval(code, {**NAMES, "fun": fun}))(at), slope)


SOFTENERS = {
    "jax.grad(tfz.soften(fun))": (lambda x: jnp.arange(0.0, 30, 2)[x.astype(int)], 7.3, 2),
    "jax.grad(tfz.soften(fun, threshold=width))": (lambda x: 1.0 * (x > 1), 1.0, 0.5),
}


@pytest.mark.parametrize("code", SOFTENERS)
def test_the_advised_softening_gives_the_true_slope(code):
    fun, at, slope = SOFTENERS[code]
    (finding,) = tfz.diagnose(fun, jnp.float32(at)).findings
    assert f"`{code}`" in finding.advice
    np.testing.assert_allclose(jit(eval(code, {**NAMES, "fun": fun}))(at), slope, rtol=1e-5)


def test_a_subgradient_is_not_advised_for_a_root_with_an_infinite_slope():
    (finding,) = tfz.diagnose(jnp.sqrt, 0.0).findings
    assert "subgradient" not in finding.advice


def test_every_piece_of_code_in_the_advice_is_tried_here():
    texts = [
        text
        for name, value in vars(advice).items()
        for text in (value.values() if isinstance(value, dict) else [value])
        if isinstance(text, str) and not name.startswith("__")
    ]
    offered = set(re.findall("`([^`]*)`", " ".join(texts)))
    elsewhere = "tfz.nan_safe(f)"  # among the tests of solvers
    assert offered == {
        ROTATION,
        elsewhere,
        *WRAPPERS,
        *SOFTENERS,
        *(rewrite.new for rewrite in REWRITES),
    }


@pytest.mark.parametrize("order", [jnp.argmax, jnp.argsort, lambda x: jax.lax.top_k(x, 1)[1]])
def test_advice_for_an_order_points_to_softjax(order):
    (finding,) = tfz.diagnose(lambda x: jnp.arange(2.0)[order(x)].sum(), jnp.ones(2)).findings
    assert "softjax" in finding.advice
