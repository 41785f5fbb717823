"""Frozen work is really left out, as the compiled program's FLOPs and memory show."""

import logging
import re

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from backward.cases import SHAPE, SKIPPED, X, block_mask, convolve, loss_of, normal
from flax import nnx
from jax import lax

import treefreeze as tfz

IDS, BATCH = np.arange(32) * 61, normal(64, 256)
TABLES = {
    "array": lambda: (jnp.ones((2000, 64)), lambda w, ids: w[ids]),
    "equinox": lambda: (
        eqx.nn.Embedding(weight=jnp.ones((2000, 64))),
        lambda m, ids: jax.vmap(m)(ids),
    ),
    "nnx": lambda: (nnx.Embed(2000, 64, rngs=nnx.Rngs(0)), nnx.Embed.__call__),
}
MATRICES = {
    "array": lambda: (jnp.ones((256, 256)), lambda w, x: x @ w),
    "equinox": lambda: (
        eqx.nn.Linear(256, 256, use_bias=False, key=jax.random.key(0)),
        lambda m, x: jax.vmap(m)(x),
    ),
    "nnx": lambda: (nnx.Linear(256, 256, use_bias=False, rngs=nnx.Rngs(0)), nnx.Linear.__call__),
}


def lowered_step(model, apply, trainable, *batch):
    def loss(model, *batch):
        return jnp.tanh(apply(model, *batch)).sum()

    trainer = tfz.Trainer(loss, model, optax.adamw(1e-3), trainable=trainable)
    return trainer.lower(*batch), trainer.fallbacks


def scratch(lowered):
    return lowered.compile().memory_analysis().temp_size_in_bytes


def flops(lowered):
    return lowered.compile().cost_analysis()["flops"]


def products(jaxpr):
    """How many matrix products a program runs. XLA's own count leaves out a loop's length."""
    return sum(
        (eqn.primitive.name == "dot_general")
        + eqn.params.get("length", 1)
        * sum(map(products, jax.extend.core.jaxprs_in_params(eqn.params)))
        for eqn in jaxpr.eqns
    )


@pytest.mark.parametrize("rows", [np.s_[-8:], np.s_[::250]])
@pytest.mark.parametrize("kind", TABLES)
def test_training_a_few_rows_takes_no_table_of_scratch_memory(kind, rows):
    lowered, fallbacks = lowered_step(*TABLES[kind](), tfz.index[rows], IDS)
    assert scratch(lowered) < 2000 * 64 * 4 / 10
    assert not fallbacks


def test_a_tied_table_gets_no_table_sized_gradient():
    lowered, _ = lowered_step(jnp.ones((2000, 512)), lambda w, i: w[i] @ w.T, tfz.index[-3:], IDS)
    assert scratch(lowered) < 2000 * 512 * 4 / 4


@pytest.mark.parametrize("lines", [np.s_[::100], np.s_[:, ::100]])
@pytest.mark.parametrize("kind", MATRICES)
def test_training_a_few_rows_or_columns_costs_little_more_than_the_forward_product(kind, lines):
    lowered, _ = lowered_step(*MATRICES[kind](), tfz.index[lines], BATCH)
    assert 1 < flops(lowered) / (2 * 64 * 256 * 256) < 1.1


def test_filter_grad_under_jit_skips_the_same_arithmetic():
    def loss(w, x):
        return jnp.tanh(x @ w).sum()

    w = jnp.ones((256, 256))
    skipping = jax.jit(tfz.filter_value_and_grad(loss, trainable=tfz.index[:, ::100]))
    dense = jax.jit(jax.value_and_grad(loss))
    assert flops(skipping.lower(w, BATCH)) < 0.6 * flops(dense.lower(w, BATCH))


@pytest.mark.parametrize("channels", [np.s_[:1], np.s_[:, :1]])
def test_a_few_channels_of_a_kernel_cost_less_than_all(channels):
    loss, w = loss_of(convolve), normal(*SHAPE)
    text = str(jax.make_jaxpr(tfz.filter_grad(loss, trainable=tfz.index[channels]))(w))
    shapes = re.findall(r"f32\[([\d,]+)\] = conv_general_dilated", text)
    assert shapes[-1] == ",".join(map(str, w[channels].shape))


def scanned(w, x, reverse=False, wrap=lambda f: f):
    return lax.scan(wrap(lambda h, w: (jnp.tanh(h @ w), None)), x, w, reverse=reverse)[0]


@pytest.mark.parametrize(
    ("options", "layers", "backward"),
    [
        # A layer that trains takes two products, and a frozen one above it takes one.
        ({}, np.s_[-3:], 3 * 2),
        ({"reverse": True}, np.s_[:3], 3 * 2),
        ({}, np.s_[:3], 3 * 2 + 9),
        ({}, np.s_[[5, 11]], 2 * 2 + 5),
        ({"wrap": jax.checkpoint}, np.s_[-3:], 3 * 3),
    ],
)
def test_the_backward_pass_stops_at_the_first_layer_that_trains(options, layers, backward):
    gradient = tfz.filter_grad(
        lambda w: scanned(w, X, **options).sum(), trainable=tfz.index[layers]
    )
    assert products(jax.make_jaxpr(gradient)(normal(12, 4, 4)).jaxpr) == 12 + backward


def test_frozen_layers_store_no_residuals():
    w, x = jnp.ones((12, 32, 32)), jnp.ones((512, 32))
    part, everything = (lowered_step(w, scanned, spec, x)[0] for spec in (tfz.index[-3:], True))
    assert scratch(part) < 0.45 * scratch(everything)


@pytest.fixture
def log(caplog):
    caplog.set_level(logging.INFO, "treefreeze")
    return caplog


@pytest.mark.parametrize("name", SKIPPED)
def test_common_uses_do_not_fall_back(name, log):
    for mask in block_mask([0, 5], None, None), block_mask(None, None, [1, 2]):
        jax.make_jaxpr(tfz.filter_grad(loss_of(SKIPPED[name]), trainable=mask))(normal(*SHAPE))
    assert not log.messages


def spectrum(w):
    return jnp.fft.fft(w).real


def normalised(w):
    return w / jnp.linalg.norm(w)


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit, jax.checkpoint])
@pytest.mark.parametrize(("use", "why"), [(spectrum, "`fft`"), (normalised, "reads all of it")])
def test_a_fallback_names_the_leaf_the_operation_and_the_line(use, why, wrap, log):
    def apply(model):
        return X @ wrap(use)(model["slow"]) @ model["fast"]

    _, fallbacks = lowered_step({"fast": normal(4, 4), "slow": normal(4, 4)}, apply, tfz.index[:1])
    assert list(fallbacks) == ["slow"]
    assert why in fallbacks["slow"]
    assert f"{__file__}:{use.__code__.co_firstlineno + 1}," in fallbacks["slow"]
    assert log.messages == [f'The whole gradient of "slow" is computed: {fallbacks["slow"]}.']


def test_a_fallback_inside_a_scan_is_found():
    def apply(w):
        return lax.scan(lambda h, w: (h @ spectrum(w), None), X, w)[0]

    assert "`fft`" in lowered_step(normal(*SHAPE), apply, tfz.index[:, :1])[1][""]
    assert not lowered_step(normal(*SHAPE), apply, tfz.index[-1:])[1]


def test_scattered_and_traced_masks_are_reported(log):
    diagonal = np.eye(4, dtype=bool)
    assert "scattered" in lowered_step(normal(4, 4), lambda w: X @ w, diagonal)[1][""]
    jax.make_jaxpr(lambda w, m: tfz.filter_grad(jnp.sum, trainable=m)(w))(normal(4, 4), diagonal)
    assert "traced" in log.messages[-1]


def test_the_weights_that_nnx_remat_hands_back_are_not_copied():
    keys = jax.random.split(jax.random.key(0), 24)
    model = nnx.vmap(lambda key: nnx.Linear(64, 64, rngs=nnx.Rngs(key)))(keys)
    layer = nnx.remat(lambda h, layer: jnp.tanh(layer(h)))
    stack = nnx.scan(layer, in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)
    lowered, _ = lowered_step(model, lambda m, x: stack(x, m), tfz.index[-2:], BATCH[:2, :64])
    assert scratch(lowered) < model.kernel[...].nbytes / 2
