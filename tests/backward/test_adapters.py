"""Under `combined`, any `adapted` is right, and the usual ones are as cheap as by hand."""

import functools
import logging
import math
import re

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from backward import adapters, cases
from backward.adapters import APPLIES, CHEAP, COSTLY
from backward.cases import SHAPE, USES, assert_close, loss_of, normal, quick_jit
from flax import nnx
from hypothesis import given
from hypothesis import strategies as st
from jax import lax
from strategies import examples

import treefreeze as tfz

W, X = normal(6, 5, seed=3), normal(3, 5, seed=1)
STACK, LAYERS = normal(*SHAPE, seed=3), [np.s_[:], np.s_[[1, 4, 5]], np.s_[2:3]]


@pytest.fixture
def log(caplog):
    caplog.set_level(logging.INFO, "treefreeze")
    return caplog


def both_ways(w):
    return jnp.tanh(X @ w.T) @ w + jnp.take(w, np.array([1, 5, 7]), 0, fill_value=0)


def assert_matches_by_hand(use, w, apply, layers=np.s_[:], transform=jax.value_and_grad, tol=1e-4):
    """Compare with the loss of a leaf that is built in plain JAX."""

    def by_hand(params, _):
        if w.ndim == 2:
            return loss(apply(jnp.asarray(w), params).astype(w.dtype))
        new = jax.vmap(apply)(jnp.asarray(w)[layers,], params)
        return loss(jnp.asarray(w).at[layers,].set(new.astype(w.dtype)))

    loss, halves = loss_of(use), adapters.split(w, apply, tfz.index[layers])
    found, expected = (quick_jit(transform(f))(*halves) for f in (tfz.combined(loss), by_hand))
    assert all(np.isfinite(x).all() for x in jax.tree.leaves(expected))
    assert_close(found, expected, tol)


@pytest.mark.sample(3)
@pytest.mark.parametrize("name", APPLIES)
def test_each_way_to_write_an_adapter_has_the_dense_gradient(name):
    assert_matches_by_hand(both_ways, W, APPLIES[name])


@pytest.mark.sample(0)
@pytest.mark.parametrize("name", USES)
def test_each_use_of_a_stack_that_is_scaled_and_added_to_is_right(name):
    def apply(w, p):
        return adapters.dora(CHEAP["multiply columns of rows"](w, p) * p["h"], p)

    assert_matches_by_hand(
        USES[name], STACK, apply, LAYERS[1], tol=5e-3 if name == "cast" else 1e-4
    )


@pytest.mark.sample(0)
@pytest.mark.parametrize("name", ["tied", "look-up, clipped", "cond", "scan, checkpoint"])
def test_a_scaled_stack_is_right_to_second_order_under_vmap(name):
    def apply(w, p):
        return CHEAP["add to rows"](w * p["h"], p) * p["g"][:, None]

    assert_matches_by_hand(USES[name], STACK, apply, LAYERS[1], cases.everything)


@examples(10)
@given(
    st.lists(st.sampled_from([*CHEAP, *APPLIES]), min_size=2, max_size=3),
    st.sampled_from(sorted(USES.keys() - {"cast", "inverse", "sorted"})),
    st.sampled_from(range(len(LAYERS))),
)
def test_any_composition_of_adapters_in_any_use_has_the_dense_gradient(names, use, layers):
    assert_matches_by_hand(USES[use], STACK, adapters.composition(names), LAYERS[layers], tol=5e-4)


def traced_gradient(use, w, apply, trainable=True):
    halves = adapters.split(w, apply, trainable)
    return jax.jit(jax.grad(tfz.combined(lambda w: jnp.sin(use(w)).sum()))).trace(*halves)


def large_products(traced, size):
    """How many products give `size` numbers or more, as a merge or a weight's gradient does."""
    results = re.findall(r"dot_general.*-> tensor<([\dx]+)x\w*f\d+>", traced.lower().as_text())
    assert results
    return sum(math.prod(map(int, shape.split("x"))) >= size for shape in results)


def scanned(w):
    return lax.scan(lambda h, w: (jnp.tanh(h @ w.T) @ w, None), normal(3, 16), w)[0]


@pytest.mark.sample(4)
@pytest.mark.parametrize("name", CHEAP)
def test_a_cheap_adapter_gets_no_gradient_of_the_leafs_size(name, log):
    traced = traced_gradient(scanned, normal(4, 24, 16), CHEAP[name], tfz.index[1:3])
    # DoRA builds one layer at a time, for its norm.
    assert large_products(traced, 24 * 16) == ("dora" in name)
    assert not large_products(traced, 24 * 16 + 1)
    assert not log.messages


@pytest.mark.sample(3)
@pytest.mark.parametrize("name", COSTLY)
def test_an_adapter_that_builds_the_leaf_is_reported(name):
    rule = tfz.adapted("w", adapters.init, COSTLY[name])
    trainer = tfz.Trainer(lambda m: (X @ m["w"].T).sum(), {"w": W}, optax.sgd(0.1), via=rule)
    trainer.lower()
    assert list(trainer.fallbacks) == ["w"]
    assert name == "no base" or f"{adapters.__file__}:" in trainer.fallbacks["w"]


def test_a_use_that_needs_all_of_a_scaled_leaf_is_reported(log):
    traced_gradient(jnp.sort, W, CHEAP["rows"])
    assert ["`sort`" in message for message in log.messages] == [True]


@pytest.mark.sample(1)
@pytest.mark.parametrize("axis", [0, 1])
def test_dora_on_a_kernel_is_right_and_does_not_fall_back(axis, log):
    def init(w, key):
        return {"b": jnp.ones((6, 2)), "a": jnp.ones((2, 16)), "m": jnp.ones(w.shape[axis])}

    def apply(w, p):
        v, others = w + (p["b"] @ p["a"]).reshape(w.shape), (1 - axis, 2)
        length = jnp.sqrt((v**2).sum(others, keepdims=True))
        return jnp.expand_dims(p["m"], others) * v / lax.stop_gradient(length)

    params, rest = tfz.split(STACK, via=tfz.adapted(True, init, apply))
    cases.assert_matches_combine(jax.grad, loss_of(cases.convolve), cases.like(params, 1), rest)
    assert not log.messages


@pytest.mark.sample(1)
@pytest.mark.parametrize("name", ["dora", "both", "thirds"])
def test_a_bfloat16_leaf_with_float32_parameters_stays_cheap(name, log):
    def use(w):
        assert w.dtype == jnp.bfloat16
        return (X.astype(w.dtype) @ w.T).astype(jnp.float32)

    assert_matches_by_hand(use, jnp.asarray(W, jnp.bfloat16), CHEAP[name], tol=4e-2)
    assert not log.messages


@pytest.mark.parametrize("gain", [0, np.nan])
def test_a_gain_of_zero_or_nan_does_what_it_does_to_the_dense_weight(gain):
    def results(w):
        return X @ w.T, jnp.take(w, np.array([1, 2, 9]), 0)

    def apply(w, p):
        return adapters.lora(w, p) * p["g"][:, None]

    def run(wrap):
        gradient = jax.grad(wrap(lambda w: sum(map(jnp.nansum, results(w)))))
        return wrap(results)(params, rest), gradient(params, rest)["g"]

    params, rest = adapters.split(W, apply)
    params["g"] = params["g"].at[2].set(gain)
    found, expected = quick_jit(lambda: [run(tfz.combined), run(cases.of_combine)])()
    jax.tree.map(functools.partial(np.testing.assert_allclose, atol=1e-5), found, expected)


def test_a_print_in_an_adapter_still_runs(log):
    def apply(w, p):
        jax.debug.callback(seen.append, p["s"])
        return adapters.lora(w, p)

    seen = []
    quick_jit(tfz.combined(jnp.sum))(*adapters.split(W, apply)).block_until_ready()
    jax.effects_barrier()
    assert len(seen) == len(log.messages) == 1


def test_an_adapted_vector_is_not_reported(log):
    rule = tfz.adapted(True, lambda b, key: jnp.ones_like(b), jnp.multiply)
    gradient = quick_jit(jax.grad(tfz.combined(lambda b: (X + b).sum())))
    assert_close(gradient(*tfz.split(W[0], via=rule)), 3 * W[0])
    assert not log.messages


def dora_by_hand(y, x, w, p):
    gain = p["g"] / lax.stop_gradient(jnp.linalg.norm(adapters.lora(w, p), axis=1))
    return (y + x @ p["a"].T @ p["b"].T) * gain


# Each is for a weight whose rows are outputs: its `apply`, and its layer by hand.
METHODS = {
    "dora": (adapters.dora, dora_by_hand),
    "ia3": (CHEAP["rows"], lambda y, x, w, p: y * p["g"]),
    "slice": (
        lambda w, p: w.at[:32].add(p["b"][:32] @ p["a"]),
        lambda y, x, w, p: y.at[:, :32].add(x @ p["a"].T @ p["b"][:32].T),
    ),
}


@pytest.mark.sample(0)
@pytest.mark.default_codegen
@pytest.mark.parametrize("loop", ["unrolled", "checkpoint", "scan"])
@pytest.mark.parametrize("library", ["equinox", "nnx"])
@pytest.mark.parametrize("method", METHODS)
def test_an_adapter_takes_hardly_more_flops_than_by_hand(method, library, loop, log):
    (apply, written_in), is_nnx = METHODS[method], library == "nnx"
    turned = jnp.transpose if is_nnx else jnp.asarray

    def make(key):
        if is_nnx:
            return nnx.Linear(96, 96, use_bias=False, rngs=nnx.Rngs(key))
        return eqx.nn.Linear(96, 96, use_bias=False, key=key)

    def plain(x, layer):
        return layer(x) if is_nnx else jax.vmap(layer)(x)

    def by_hand(x, layer, own):
        w, p = (m.kernel.get_value() if is_nnx else m.weight for m in (layer, own))
        return written_in(plain(x, layer), x, turned(w), p)

    def through(layer, x, *layers):
        def step(x, own):
            return jnp.tanh(layer(x, *own))

        step = jax.checkpoint(step) if loop == "checkpoint" else step
        if loop == "scan":
            return lax.scan(lambda x, own: (step(x, own), None), x, layers)[0].sum()
        return functools.reduce(step, zip(*layers, strict=True), x).sum()

    def flops(loss, frozen):
        gradient = jax.jit(jax.value_and_grad(loss))
        return gradient.lower(params, frozen, normal(32, 96)).compile().cost_analysis()["flops"]

    keys, stacked = jax.random.split(jax.random.key(0), 3), int(loop == "scan")
    model = jax.vmap(make)(keys) if stacked else list(map(make, keys))
    rule = tfz.adapted(
        True, adapters.init, lambda w, p: turned(apply(turned(w), p)), stacked=stacked
    )
    params, rest = tfz.split(model, via=rule)
    ours = flops(tfz.combined(lambda model, x: through(plain, x, model)), rest)
    assert ours < 1.15 * flops(lambda p, model, x: through(by_hand, x, model, p), model)
    assert not log.messages
