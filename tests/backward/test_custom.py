"""Custom derivatives, narrow floats and empty axes give the dense gradient."""

import logging

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from backward import cases
from backward.cases import X, assert_close, assert_matches_combine, normal
from backward.programs import TOLERANCES, Program, decayed, leaky
from jax import lax
from jax.scipy.special import xlogy

import treefreeze as tfz

W = normal(4, 4, seed=3)
ROW = cases.block_mask([1], None, shape=W.shape)


@pytest.mark.sample(6)
@pytest.mark.parametrize("seed", range(60))
def test_a_random_program_has_the_gradient_of_combine(seed):
    program = Program.random(seed)
    tolerance = TOLERANCES[program.dtype]
    assert_matches_combine(jax.value_and_grad, program.loss, *program.split(), tolerance)


@pytest.mark.sample(0)
@pytest.mark.parametrize("seed", range(80, 96))
def test_a_random_program_has_the_second_derivatives_of_combine(seed):
    program = Program.random(seed)
    tolerance = TOLERANCES[program.dtype]
    assert_matches_combine(cases.everything, program.loss, *program.split(), tolerance)


def scaling(rule, scale):
    """The identity, with a derivative that this one of its rules takes from a closure."""
    identity = (jax.custom_jvp if rule == "jvp" else jax.custom_vjp)(lambda y: y)
    if rule == "jvp":
        identity.defjvp(lambda ys, ts: (ys[0], ts[0] * scale))
    elif rule == "forward":
        identity.defvjp(lambda y: (y, scale), lambda scale, g: (g * scale,))
    else:
        identity.defvjp(lambda y: (y, None), lambda _, g: (g * scale,))
    return identity


@pytest.mark.sample(2)
@pytest.mark.parametrize("wrap", [lambda f: f, jax.checkpoint, jax.vmap])
@pytest.mark.parametrize("rule", ["backward", "forward", "jvp"])
def test_a_rule_may_close_over_a_value_that_the_loss_computes(rule, wrap):
    def loss(w, x):
        return wrap(scaling(rule, x.mean()))(x @ w).sum()

    expected = np.where(ROW, X.sum(0)[:, None] * X.mean(), 0)
    assert_close(jax.jit(tfz.filter_grad(loss, trainable=ROW))(W, X), expected)
    assert_matches_combine(jax.grad, lambda w: loss(w, jnp.sin(X)), *adapted(W))


def test_a_rule_that_closes_over_a_computed_value_is_reported():
    def loss(w, x):
        return scaling("backward", x.mean())(x @ w).sum()

    trainer = tfz.Trainer(loss, W, optax.sgd(1.0), trainable=ROW)
    trainer.lower(X)
    assert "closes over a value" in trainer.fallbacks[""]


@pytest.mark.parametrize("rule", ["backward", "forward", "jvp"])
def test_a_rule_that_closes_over_an_argument_does_not_fall_back(rule, caplog):
    caplog.set_level(logging.INFO, "treefreeze")
    gradient = tfz.filter_grad(lambda w, s: scaling(rule, s)(w).sum(), trainable=ROW)
    assert_close(cases.quick_jit(gradient)(W, 3.0), np.where(ROW, np.float32(3), 0))
    assert not caplog.messages


def adapted(w):
    return cases.adapted(w, True, {"in_axis": 0})


# Each reads only frozen rows of what `decayed` gives.
DISCARDING = {
    "row": lambda w: decayed(w)[0],
    "no rows": lambda w: decayed(w)[:0],
    "split": lambda w: jnp.split(2 * decayed(w), 2)[1],
    "padded": lambda w: lax.pad(decayed(w), 0.0, [(-2, 0, 0), (0, 0, 0)]),
    "checkpoint": lambda w: jax.checkpoint(decayed)(w)[0],
    "custom_jvp": lambda w: leaky(decayed(w))[0],
    "joined": lambda w: jnp.concatenate([w, decayed(w[1:2])])[0],
    "stacked by a loop": lambda w: lax.map(decayed, w)[0],
    "read by a loop": lambda w: lax.map(lambda column: column[0], decayed(w).T),
    "forgotten by a loop": lambda w: lax.scan(lambda _, row: (decayed(row), None), X[0], w)[0],
}


@pytest.mark.sample("row", "stacked by a loop")
@pytest.mark.parametrize("name", DISCARDING)
def test_a_backward_function_runs_even_if_only_frozen_rows_of_its_result_are_read(name):
    gradient = tfz.filter_grad(lambda w: DISCARDING[name](w).sum(), trainable=ROW)
    assert_close(cases.quick_jit(gradient)(W), np.where(ROW, W / 2 + 1, 0))


def test_a_backward_function_does_not_run_if_nothing_reads_its_result():
    gradient = tfz.filter_grad(lambda w: (decayed(w)[0], w.sum())[1], trainable=ROW)
    assert_close(cases.quick_jit(gradient)(W), ROW.astype(np.float32))


@pytest.mark.sample(1)
@pytest.mark.parametrize("rows", [np.s_[1], np.s_[::3]], ids=str)
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("fun", [jnp.logaddexp, xlogy])
def test_a_narrow_block_may_meet_a_whole_leaf_in_a_custom_jvp(fun, dtype, rows):
    model = {"a": jnp.asarray(W, dtype), "b": jnp.asarray(1 + W.T**2, dtype)}
    halves = tfz.split(model, trainable=tfz.path("a") & tfz.index[rows] | tfz.path("b"))
    loss = cases.loss_of(lambda m: fun(m["a"], m["b"]).astype(float))
    assert_matches_combine(jax.grad, loss, *halves, TOLERANCES[dtype])


@pytest.mark.sample(1)
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_a_narrow_block_keeps_its_second_derivative_inside_a_scan(dtype):
    def looking_up(w):
        return jnp.square(lax.map(lambda row: row[np.array([0, 1])], w)).sum()

    def combining(params, rest):
        runs = jax.tree.map(lambda x: x[None], params)
        return jnp.square(lax.map(lambda params: tfz.combine(params, rest), runs)).sum()

    halves = tfz.split(jnp.ones((2, 4), dtype), trainable=tfz.index[:, :1])
    for loss in tfz.combined(looking_up), combining:
        hessian = cases.quick_jit(jax.hessian(loss))(*halves).values.values
        assert hessian.reshape(2, 2).tolist() == [[2, 0], [0, 2]]


def test_a_custom_vjp_after_a_custom_jvp_has_a_second_derivative():
    loss = cases.loss_of(jax.checkpoint(lambda w: decayed(jax.nn.softplus(w))))
    assert_matches_combine(jax.hessian, loss, *cases.patched(W, ROW))


@pytest.mark.parametrize("shape", [(2, 0), (0, 2)], ids=str)
def test_a_scan_may_go_over_an_empty_adapted_leaf(shape):
    def loss(w):
        return lax.scan(lambda total, row: (total + row.sum(), None), 0.0, w)[0]

    params, rest = adapted(jnp.ones(shape))
    gradient = cases.quick_jit(jax.grad(tfz.combined(loss)))(params, rest)
    assert np.array_equal(gradient.down, np.zeros((shape[0], 2)))
    assert np.array_equal(gradient.up, np.zeros((2, shape[1])))
