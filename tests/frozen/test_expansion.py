"""Under `combined`, a quantised leaf gives what `combine` does, and is never whole in memory."""

import logging

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from backward import cases
from backward.cases import SHAPE, USES, assert_close, loss_of, normal, of_combine
from flax import nnx
from jax import lax
from trainer.sharded import make_mesh, put

import treefreeze as tfz
from treefreeze._combined import quantized

KEY = jax.random.key(0)
AxisType = jax.sharding.AxisType


@pytest.fixture
def small_tiles(monkeypatch):
    monkeypatch.setattr(quantized, "_SMALL", 0)
    monkeypatch.setattr(quantized, "_TILE", 1)


def qlora(w, kind="nf4", trainable=True, **options):
    rules = [tfz.low_rank(trainable, 2, key=KEY, **options), tfz.quantized(True, kind)]
    params, rest = tfz.split(w, trainable=trainable, via=rules)
    return jax.tree.map(lambda x: x + normal(*x.shape, seed=5) / 8, params), rest


@pytest.mark.sample("look-up, filled")
@pytest.mark.usefixtures("small_tiles")
@pytest.mark.parametrize("use", USES)
def test_every_use_matches_combine_alone_and_under_lora(use):
    def scaled(model):
        return loss_of(USES[use])(model["w"]) * model["gain"]

    model, rule = {"gain": 2.0, "w": normal(*SHAPE)}, tfz.quantized("w", "int8")
    params, rest = tfz.split(model, trainable="gain", via=rule)
    cases.assert_matches_combine(jax.value_and_grad, scaled, params, rest)
    split = qlora(model["w"], trainable=tfz.index[[1, 4, 5]], in_axis=-1, stacked=1)
    tolerance = 1e-3 if use == "cast" else 5e-5  # `combine` rounds the factors into the weight.
    cases.assert_matches_combine(jax.value_and_grad, loss_of(USES[use]), *split, tolerance)


X, IDS = normal(3, 7, seed=1), np.array([[69, 0], [64, -3]])
# Uses of a weight of shape (2, 7, 70), in which neither tiles nor blocks come out even.
UNEVEN = {
    "rows summed": lambda w: X @ w[1],
    "rows kept": lambda w: w[0] @ normal(70, 3),
    "batched": lambda w: jnp.einsum("lb,lij,bi->lj", normal(2, 3), w, X),
    "columns": lambda w: w[:, :, IDS],
    "column window": lambda w: X @ lax.dynamic_slice_in_dim(w[0], jnp.int32(61), 5, 1),
    "fused": lambda w: sum(X @ part for part in jnp.split(w[1], 2, 1)),
    "heads": lambda w: jnp.einsum("bi,ihd->bhd", X, w[0].reshape(7, 5, 14)),
    "split rows": lambda w: jnp.einsum("hdj,bd->bhj", w[0, 1:].reshape(2, 3, 70), X[:, :3]),
    "merged rows": lambda w: normal(3, 14) @ w.reshape(14, 70),
    "merged, and cut": lambda w: lax.dynamic_slice_in_dim(w.reshape(14, 70), jnp.int32(6), 2),
    "experts": lambda w: jnp.einsum("bi,bij->bj", X, w[np.array([1, 0, 1])]),
    "bfloat16 cast": lambda w: X @ w.astype(jnp.bfloat16).astype(jnp.float32)[0],
    "nan_safe": tfz.nan_safe(lambda w: jnp.where(X @ w > 0, jnp.sqrt(X @ w + 0.0), 0)),
}


@pytest.mark.sample("rows summed")
@pytest.mark.usefixtures("small_tiles")
@pytest.mark.parametrize("use", UNEVEN)
def test_uneven_sizes_match_combine_under_every_derivative(use):
    def loss(model):
        return loss_of(lambda w: UNEVEN[use](w) * model["gain"])(model["w"])

    model = {"gain": 0.5, "w": normal(2, 7, 70)}
    split = tfz.split(model, trainable="gain", via=tfz.quantized("w"))
    cases.assert_matches_combine(cases.everything, loss, *split)
    if use != "bfloat16 cast":  # which rounds the factors in `combine` alone
        split = qlora(model["w"], in_axis=-2, stacked=1)
        cases.assert_matches_combine(cases.everything, loss_of(UNEVEN[use]), *split, 1e-3)


def layer(h, w):
    return jnp.tanh(h @ w.T), None


def unrolled(layers, x):
    for w in layers:
        x = layer(x, w)[0]
    return x.sum()


MODELS = {
    "unrolled": (lambda w: list(w), unrolled),
    "indexed": (jnp.asarray, unrolled),
    "scanned": (jnp.asarray, lambda w, x: lax.scan(layer, x, w)[0].sum()),
    "rematted": (jnp.asarray, lambda w, x: lax.scan(jax.checkpoint(layer), x, w)[0].sum()),
    "merged heads": (
        lambda w: list(w.reshape(12, 8, 64, 512)),
        lambda layers, x: unrolled([w.reshape(512, 512) for w in layers], x),
    ),
    "tied table": (
        lambda w: w.reshape(-1, 512),
        lambda w, x: jnp.sin((w[x.argmax(1)] + x) @ w.T).sum(),
    ),
}


@pytest.mark.sample("scanned")
@pytest.mark.default_codegen
@pytest.mark.parametrize("name", MODELS)
def test_scratch_memory_is_a_small_part_of_the_expanded_weights(name):
    (arrange, loss), w = MODELS[name], np.ones((12, 512, 512), np.float32)
    model = arrange(w)
    params, rest = qlora(model, in_axis=(-1,), stacked=int(isinstance(model, jax.Array)))
    compiled = jax.jit(jax.grad(tfz.combined(loss))).lower(params, rest, normal(4, 512)).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < w.nbytes / 5


def test_a_use_that_needs_the_whole_leaf_is_logged(caplog):
    params, rest = tfz.split({"b": 1.0, "w": normal(4, 4)}, trainable="b", via=tfz.quantized("w"))
    with caplog.at_level(logging.INFO, "treefreeze"):
        jax.eval_shape(tfz.combined(lambda m: m["b"] * m["w"] @ m["w"]), params, rest)
        assert not caplog.messages
        jax.eval_shape(tfz.combined(lambda m: m["b"] * jnp.sort(m["w"])), params, rest)
    [message] = caplog.messages
    assert '"w" is expanded whole: `sort`' in message
    assert "test_expansion.py" in message


@pytest.mark.sample(1)
@pytest.mark.usefixtures("small_tiles")
@pytest.mark.parametrize("spec", [(None, "data"), (None, None, "data"), ()], ids=str)
@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_on_a_mesh_the_codes_are_sharded_and_a_run_is_as_on_one_device(axis_type, spec, tmp_path):
    def loss(model, ids):
        layout = {"out_sharding": jax.P()} if is_explicit else {}
        h = model["table"].at[ids].get(**layout)

        def layer(h, w):
            return jnp.tanh(jnp.einsum("bi,ij->bj", h, w, **layout)), None

        return lax.scan(layer, h, model["layers"])[0].sum()

    def make(mesh):
        # Four shards of 17 elements fill neither their bytes nor their blocks.
        model = {"layers": put(normal(2, 68, 68) / 4, mesh, *spec)}
        model["table"] = put(normal(8, 68), mesh, *spec[1:])
        rules = [tfz.low_rank("layers", 2, in_axis=-2, stacked=1, key=KEY), tfz.quantized(True)]
        return model, tfz.Trainer(loss, model, optax.sgd(0.02), trainable="layers", via=rules)

    batches, is_explicit = [np.array([7, 0, 3, 3])] * 2, False
    plain = make(None)[1]
    expected = plain.fit(batches, progress=False)
    mesh, is_explicit = make_mesh(axis_type), axis_type is AxisType.Explicit
    (model, trainer), resumed = make(mesh), make(mesh)[1]
    trainer.save(tmp_path / "run")
    resumed.restore(tmp_path / "run")
    assert_close(resumed.fit(batches, progress=False), expected)
    assert_close(jax.device_get(resumed.model), plain.model)
    codes = jax.tree.leaves(resumed.rest)[0]
    assert codes.addressable_shards[0].data.size == codes.size // (4 if spec else 1)
    assert resumed.model["table"].sharding.is_equivalent_to(model["table"].sharding, 2)


@pytest.mark.sample(0)
@pytest.mark.usefixtures("small_tiles")
def test_an_nnx_model_keeps_its_counters_through_remat():
    def make():
        rngs = nnx.Rngs(0)
        layers = [nnx.Linear(4, 4, rngs=rngs), nnx.Dropout(0.5, rngs=rngs)]
        return nnx.Sequential(*layers, nnx.BatchNorm(4, rngs=rngs), nnx.Linear(4, 2, rngs=rngs))

    loss = nnx.remat(lambda model, x: jnp.sin(model(x)).sum())
    options = {"trainable": ["**.bias", "layers.2"]}
    rule = tfz.quantized("**.kernel")
    found = tfz.Trainer(loss, make(), optax.sgd(0.1), via=rule, **options)
    expected = tfz.Trainer(loss, found.model, optax.sgd(0.1), **options)
    assert_close(*(each.fit([cases.X] * 3, progress=False) for each in (found, expected)))


@pytest.mark.sample(0)
def test_bfloat16_tiles_add_up_as_exactly_as_one_product():
    w, x = (normal(*shape).astype(jnp.bfloat16) for shape in [(8192, 1024), (2, 8192)])
    params, rest = tfz.split({"w": w, "x": x}, trainable="x", via=tfz.quantized("w"))
    found, expected = (
        jax.jit(wrap(lambda m: m["x"] @ m["w"]))(params, rest).astype(np.float32)
        for wrap in (tfz.combined, of_combine)
    )
    assert np.std(found - expected) < 2**-8 * np.std(expected)
