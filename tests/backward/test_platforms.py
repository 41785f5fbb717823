"""What differs on an accelerator, as far as a CPU shows it, and in the newest JAX."""

import contextlib
import logging
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from backward import cases
from backward.cases import X, assert_close, assert_matches_combine, normal
from jax import lax
from jax.ad_checkpoint import checkpoint_name

import treefreeze as tfz

W = normal(4, 4, seed=3)
PARTS = {
    "rows": tfz.index[1:3],
    "rows apart": tfz.index[::3],
    "few points": np.eye(4, k=2, dtype=bool),
    "many points": ~np.eye(4, dtype=bool),
}


def halves_of(w, part="factors"):
    if part == "factors":
        return cases.adapted(w, True, {"in_axis": 0})
    if part == "factors of layers":
        return cases.adapted(w, tfz.index[1:3], {"in_axis": 1, "stacked": 1})
    return tfz.split(w, trainable=PARTS[part])


@pytest.mark.sample("rows apart", "factors")
@pytest.mark.parametrize("part", [*PARTS, "factors", "factors of layers"])
def test_a_weight_in_host_memory_has_the_gradient_of_one_on_the_device(part):
    def loss(w):
        return jnp.sin(X @ jax.device_put(w, jax.memory.Space.Device)).sum()

    plain = normal(4, 4, 4) if part == "factors of layers" else W
    w = jax.device_put(plain, jnp.zeros(()).sharding.with_memory_kind("pinned_host"))
    expected = jax.grad(cases.of_combine(loss))(*halves_of(plain, part))
    for wrap in tfz.combined, cases.of_combine:
        assert_close(jax.jit(jax.grad(wrap(loss)))(*halves_of(w, part)), expected)
    assert jax.typeof(tfz.combine(*halves_of(w, part))) == jax.typeof(w)
    if part in PARTS:
        gradient = tfz.filter_grad(loss, trainable=PARTS[part])
        for found in gradient(w), jax.jit(gradient)(w):
            assert jax.typeof(found) == jax.typeof(w)
            assert_close(found, gradient(W))


def lowered_for_cuda(fun, *args):
    return jax.jit(fun).trace(*args).lower(lowering_platforms=("cuda",)).as_text()


def products(fun, *args):
    found = re.findall("stablehlo.dot_general.*", lowered_for_cuda(fun, *args))
    assert found
    return found


@pytest.mark.parametrize("as_default", [False, True])
@pytest.mark.parametrize(
    ("precision", "text"),
    [
        ("highest", "[HIGHEST, HIGHEST]"),
        ("F32_F32_F32", "lhs_precision_type = f32"),
        ("BF16_BF16_F32_X3", "num_primitive_operations = 3"),
    ],
)
def test_factors_are_multiplied_with_the_users_precision(precision, text, as_default):
    def loss(w):
        with jax.default_matmul_precision(precision if as_default else None):
            return jnp.matmul(X, w, precision=None if as_default else precision).sum()

    gradient = jax.value_and_grad(tfz.combined(loss))
    assert all(text in line for line in products(gradient, *halves_of(W)))


@pytest.mark.parametrize(
    "merge",
    [tfz.combine, tfz.combined(jnp.sin), tfz.combined(lambda w: w[np.array([0, 2])])],
    ids=["combine", "fallback", "look-up"],
)
def test_factors_are_merged_with_the_highest_precision(merge):
    assert all("[HIGHEST, HIGHEST]" in line for line in products(merge, *halves_of(W)))


@pytest.mark.sample(1)
@pytest.mark.parametrize("lines", [np.s_[:2], np.s_[:, :2]], ids=["rows", "columns"])
def test_trained_rows_of_layers_make_no_branch_or_loop_off_the_cpu(lines):
    def loss(layers, h):
        for w in layers:
            h = jnp.tanh(h @ w)
        return h.sum()

    halves = tfz.split([normal(80, 80, seed=i) for i in range(12)], trainable=tfz.index[lines])
    text = lowered_for_cuda(jax.grad(tfz.combined(loss)), *halves, normal(2, 80))
    assert not re.findall(r"stablehlo\.(case|if|while)", text)


@contextlib.contextmanager
def turned_on(flag):
    if flag not in jax.config.values:
        pytest.skip(f"This JAX has no {flag}.")
    before = jax.config.values[flag]
    jax.config.update(flag, True)
    try:
        yield
    finally:
        jax.config.update(flag, before)


@pytest.fixture(params=["traced", "remat3"])
def call(request):
    """A function that calls another, through an operation that only newer JAX has."""
    if request.param == "remat3":
        with turned_on("jax_remat3"):
            yield lambda fun, x: jax.checkpoint(fun)(x)
    elif not callable(jax.jit(jnp.sin).trace(1.0)):
        pytest.skip("This JAX cannot call a traced function.")
    else:
        yield lambda fun, x: jax.jit(fun).trace(x)(x)


@pytest.mark.parametrize("part", ["rows", "factors"])
def test_a_newer_kind_of_call_does_not_fall_back(call, part, caplog):
    caplog.set_level(logging.INFO, "treefreeze")
    loss = cases.loss_of(lambda w: call(lambda w: jnp.tanh(X @ w), w))
    assert_matches_combine(jax.value_and_grad, loss, *halves_of(W, part))
    assert not caplog.messages


def test_layers_may_be_scanned_inside_a_newer_kind_of_call(call):
    loss = cases.loss_of(lambda w: call(lambda w: cases.stack(w, jax.checkpoint(cases.layer)), w))
    assert_matches_combine(jax.grad, loss, *halves_of(normal(*cases.SHAPE), "rows"))


def test_nan_safe_repairs_inside_and_around_a_newer_kind_of_call(call):
    def inside(x):
        return call(lambda x: jnp.where(x > 0, checkpoint_name(jnp.sqrt(x), "root"), 0), x).sum()

    def around(x):
        return jnp.where(x > 0, call(jnp.sqrt, x), 0).sum()

    for loss in inside, around:
        gradient = cases.quick_jit(jax.grad(tfz.nan_safe(loss)))
        assert gradient(jnp.array([-1.0, 4.0])).tolist() == [0, 0.25]
        (finding,) = tfz.diagnose(loss, jnp.array([-1.0, 4.0])).findings
        assert (finding.operation, finding.repairable) == ("sqrt", True)


def test_nan_safe_keeps_an_unknown_operation_that_only_writes_to_a_reference():
    def total(x):
        return lax.scan(lambda total, x: (total + x**2, None), 0.0, x)[0]

    def outcome(fun):
        try:
            return jax.jit(jax.value_and_grad(fun))(jnp.array([1.0, 2.0]))[1].tolist()
        except NotImplementedError:  # JAX has yet to differentiate this loop.
            return "refused"

    with turned_on("jax_scan3"):
        assert outcome(tfz.nan_safe(total)) == outcome(total)
