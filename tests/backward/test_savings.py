"""Frozen work is really left out, as the compiled program's FLOPs and memory show."""

import logging
import re

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from backward import cases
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


def bodies(eqn):
    values = jax.tree.leaves(eqn.params)
    return [getattr(value, "jaxpr", value) for value in values if hasattr(value, "eqns")]


def products(jaxpr):
    """How many matrix products a program runs. XLA's own count leaves out a loop's length."""
    return sum(
        (eqn.primitive.name == "dot_general")
        + eqn.params.get("length", 1) * sum(map(products, bodies(eqn)))
        for eqn in jaxpr.eqns
    )


@pytest.mark.default_codegen
@pytest.mark.sample(1)
@pytest.mark.parametrize("rows", [np.s_[-8:], np.s_[::250]])
@pytest.mark.parametrize("kind", TABLES)
def test_training_a_few_rows_takes_no_table_of_scratch_memory(kind, rows):
    lowered, fallbacks = lowered_step(*TABLES[kind](), tfz.index[rows], IDS)
    assert scratch(lowered) < 2000 * 64 * 4 / 10
    assert not fallbacks


@pytest.mark.default_codegen
def test_a_tied_table_gets_no_table_sized_gradient():
    lowered, _ = lowered_step(jnp.ones((2000, 512)), lambda w, i: w[i] @ w.T, tfz.index[-3:], IDS)
    assert scratch(lowered) < 2000 * 512 * 4 / 4


@pytest.mark.default_codegen
@pytest.mark.sample(1)
@pytest.mark.parametrize("lines", [np.s_[::100], np.s_[:, ::100]])
@pytest.mark.parametrize("kind", MATRICES)
def test_training_a_few_rows_or_columns_costs_little_more_than_the_forward_product(kind, lines):
    lowered, _ = lowered_step(*MATRICES[kind](), tfz.index[lines], BATCH)
    assert 1 < flops(lowered) / (2 * 64 * 256 * 256) < 1.1


@pytest.mark.default_codegen
def test_filter_grad_under_jit_skips_the_same_arithmetic():
    def loss(w, x):
        return jnp.tanh(x @ w).sum()

    w = jnp.ones((256, 256))
    skipping = jax.jit(tfz.filter_value_and_grad(loss, trainable=tfz.index[:, ::100]))
    dense = jax.jit(jax.value_and_grad(loss))
    assert flops(skipping.lower(w, BATCH)) < 0.6 * flops(dense.lower(w, BATCH))


@pytest.mark.default_codegen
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


@pytest.mark.default_codegen
def test_frozen_layers_store_no_residuals():
    w, x = jnp.ones((12, 32, 32)), jnp.ones((512, 32))
    part, everything = (lowered_step(w, scanned, spec, x)[0] for spec in (tfz.index[-3:], True))
    assert scratch(part) < 0.45 * scratch(everything)


@pytest.mark.default_codegen
def test_frozen_layers_behind_a_custom_vjp_cost_no_backward_product():
    def apply(w, h):
        for layer in jnp.unstack(cases.triple_slope(w)):
            h = jnp.tanh(h @ layer)
        return h

    halves = tfz.split(normal(8, 64, 64), trainable=tfz.index[-1:])
    assert flops(lowered_gradient(apply, halves, normal(64, 64))) / (2 * 64**3) < 8 + 1.5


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


@pytest.mark.sample(0)
@pytest.mark.default_codegen
def test_the_weights_that_nnx_remat_hands_back_are_not_copied():
    keys = jax.random.split(jax.random.key(0), 24)
    model = nnx.vmap(lambda key: nnx.Linear(64, 64, rngs=nnx.Rngs(key)))(keys)
    layer = nnx.remat(lambda h, layer: jnp.tanh(layer(h)))
    stack = nnx.scan(layer, in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)
    lowered, _ = lowered_step(model, lambda m, x: stack(x, m), tfz.index[-2:], BATCH[:2, :64])
    assert scratch(lowered) < model.kernel[...].nbytes / 2


def lowered_gradient(apply, halves, *batch, outer=lambda fun: fun):
    loss = tfz.combined(lambda model, *batch: jnp.tanh(apply(model, *batch)).sum())
    return jax.jit(outer(jax.value_and_grad(loss))).lower(*halves, *batch)


@pytest.mark.default_codegen
@pytest.mark.parametrize("kind", TABLES)
def test_a_plain_gradient_of_combined_takes_no_table_of_scratch_memory(kind):
    model, apply = TABLES[kind]()
    halves = tfz.split(model, trainable=tfz.index[::250])
    assert scratch(lowered_gradient(apply, halves, IDS)) < 2000 * 64 * 4 / 10


@pytest.mark.default_codegen
def test_a_sweep_under_vmap_shares_one_table():
    table, apply = TABLES["array"]()
    params, rest = tfz.split(table, trainable=tfz.index[-8:])
    halves = jax.tree.map(lambda x: jnp.stack([x] * 8), params), rest
    lowered = lowered_gradient(apply, halves, IDS, outer=lambda f: jax.vmap(f, (0, None, None)))
    assert scratch(lowered) < table.nbytes / 2


@pytest.mark.default_codegen
def test_a_hessian_of_rows_takes_no_table_of_scratch_memory():
    table, apply = TABLES["array"]()
    loss = tfz.combined(lambda w: jnp.tanh(apply(w, np.array([3, 1999]))).sum())
    halves = tfz.split(table, trainable=tfz.index[-1:])
    assert scratch(jax.jit(jax.hessian(loss)).lower(*halves)) < table.nbytes / 2


LAYERS = {
    "product": lambda w, x: x @ w[0] @ w[1],
    "vmap": lambda w, x: jax.vmap(lambda x: w[0] @ x)(x),
    "transpose": lambda w, x: x @ w[0].T,
    "cast": lambda w, x: x @ w[0].astype(jnp.float16).astype(x.dtype),
    "heads": lambda w, x: jnp.einsum("bi,ihd->bhd", x, w[0].reshape(256, 4, 64)),
    "look-up": lambda w, x: w[0][np.arange(64) * 3] @ w[0].T,
    "look-up, in a loop": lambda w, x: lax.map(lambda i: jnp.sin(w[0][i]), np.arange(64) * 3) @ x.T,
    "checkpoint": jax.checkpoint(lambda w, x: x @ w[0]),
    "scan": scanned,
    "scan, checkpoint": lambda w, x: scanned(w, x, wrap=jax.checkpoint),
}


@pytest.mark.parametrize("name", LAYERS)
def test_low_rank_factors_meet_the_activations_and_never_each_other(name, log):
    halves = cases.adapted(jnp.ones((2, 256, 256)), True, {"in_axis": -2, "stacked": 1})
    text = lowered_gradient(LAYERS[name], halves, BATCH).as_text()
    # To merge the factors, or to take the weight's gradient, is a product of the weight's size.
    results = re.findall(r"dot_general.*-> tensor<([\dx]+)xf", text)
    assert results
    assert max(np.prod(list(map(int, shape.split("x")))) for shape in results) <= BATCH.size
    assert not log.messages


@pytest.mark.default_codegen
def test_a_low_rank_gradient_costs_little_more_flops_and_memory_than_the_forward_product():
    w, x = jnp.ones((512, 512)), normal(16, 512)
    lowered = lowered_gradient(lambda w, x: x @ w, cases.adapted(w, True, {"in_axis": 0}), x)
    assert 1 < flops(lowered) / (2 * 16 * 512 * 512) < 1.1
    assert scratch(lowered) < w.nbytes / 5


@pytest.mark.parametrize("in_axis", [0, (1,), (1, 2)], ids=str)
def test_a_kernel_that_is_factored_along_its_channels_does_not_fall_back(in_axis, log):
    halves = cases.adapted(normal(*SHAPE), True, {"in_axis": in_axis})
    jax.make_jaxpr(tfz.combined(convolve))(*halves)
    assert not log.messages


def test_an_adapted_weight_that_is_scaled_by_a_trained_vector_is_reported(log):
    model = {"gain": jnp.ones(256), "w": jnp.ones((256, 256))}
    rule = tfz.low_rank("w", 2, in_axis=0, key=jax.random.key(0))
    halves = tfz.split(model, trainable=["gain", "w"], via=rule)
    lowered_gradient(lambda m, x: x @ (m["w"] * m["gain"]), halves, BATCH)
    assert ['"w"' in message and "`mul`" in message for message in log.messages] == [True]


@pytest.mark.default_codegen
def test_a_transpose_in_a_scan_copies_no_stack():
    def loss(layers, x):
        def layer(h, w):
            return jnp.tanh(h @ w["adapted"].T @ w["frozen"].T), None

        return lax.scan(layer, x, layers)[0].sum()

    stack = jnp.ones((16, 256, 256))
    rule = tfz.low_rank("adapted", 2, in_axis=-1, stacked=1, key=jax.random.key(0))
    params, rest = tfz.split({"adapted": stack, "frozen": stack}, trainable="adapted", via=rule)
    compiled = jax.jit(jax.grad(tfz.combined(loss))).lower(params, rest, BATCH[:4]).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < stack.nbytes / 2
