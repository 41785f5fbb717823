"""Three things that plain JAX makes hard: part of an array, a frozen encoder, an integer leaf."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from exact import assert_same_bits

import treefreeze as tfz


def mean_sine(x):
    return jnp.mean(jnp.sin(x))


def test_frozen_element_has_no_gradient_and_no_curvature():
    x, first = jnp.array([3.0, 1.0]), tfz.index[0]

    def stopped(x):
        return mean_sine(tfz.stop_gradient(x, first))

    for gradient in (tfz.filter_grad(mean_sine, frozen=first), jax.grad(stopped)):
        np.testing.assert_allclose(gradient(x), [0, 0.27015], rtol=1e-5)
    for hessian in (tfz.filter_hessian(mean_sine, frozen=first), jax.hessian(stopped)):
        np.testing.assert_allclose(hessian(x), [[0, 0], [0, -np.sin(1) / 2]], rtol=1e-5)


def test_pin_holds_voxels_through_a_three_dimensional_convolution():
    rng = np.random.default_rng(0)
    volume, known = rng.normal(size=(2, 5, 5, 5)).astype(np.float32)
    kernel = rng.normal(size=(3, 3, 3)).astype(np.float32) / 5
    fixed = rng.random(volume.shape) < 0.3

    def energy(volume, hold):
        for _ in range(2):
            volume = hold(jax.scipy.signal.convolve(hold(volume), kernel, mode="same"))
        return jnp.sum(volume**2), volume

    def gradient(hold):
        return jax.jit(jax.grad(lambda volume: energy(volume, hold), has_aux=True))(volume)

    slope, result = gradient(lambda volume: tfz.pin(volume, known, fixed))
    expected, _ = gradient(lambda volume: volume * ~fixed + known * fixed)
    assert_same_bits(result[fixed], known[fixed])
    assert not slope[fixed].any()
    assert slope[~fixed].all()
    np.testing.assert_allclose(slope, expected, rtol=1e-4, atol=1e-6)


class Autoencoder(nn.Module):
    @nn.compact
    def __call__(self, x):
        return nn.Dense(4, name="decoder")(nn.Dense(2, name="encoder")(x))


@pytest.mark.default_codegen
@pytest.mark.sample(1)
@pytest.mark.parametrize(
    "inner",
    [optax.sgd(0.1, 0.5), optax.adamw(0.05), optax.lion(0.02)],
    ids=["sgd", "adamw", "lion"],
)
def test_frozen_encoder_is_bit_identical_while_the_decoder_learns(inner):
    x = jax.random.normal(jax.random.key(0), (16, 4))
    start = Autoencoder().init(jax.random.key(1), x)
    optimizer = tfz.filter_optimizer(inner, frozen="params.encoder")

    def loss(variables):
        return jnp.mean((Autoencoder().apply(variables, x) - x) ** 2)

    @jax.jit
    def step(variables, state):
        updates, state = optimizer.update(jax.grad(loss)(variables), state, variables)
        return tfz.apply_updates(variables, updates), state

    variables, state = start, optimizer.init(start)
    for _ in range(50):
        variables, state = step(variables, state)
    assert_same_bits(variables["params"]["encoder"], start["params"]["encoder"])
    assert loss(variables) < 0.7 * loss(start)


@pytest.mark.parametrize("jit", [tfz.filter_jit, lambda fun: fun], ids=["jit", "eager"])
def test_float_trains_to_zero_beside_an_int_that_stays_an_int(jit):
    gradient = tfz.filter_grad(lambda p: p["c"] ** 2 * p["d"])
    optimizer = tfz.filter_optimizer(optax.sgd(0.4))

    @jit
    def step(model, state):
        updates, state = optimizer.update(gradient(model), state, model)
        return tfz.apply_updates(model, updates), state

    model = {"c": 2.0, "d": 1}
    assert jit(gradient)(model) == {"c": 4.0, "d": None}
    state = optimizer.init(model)
    for _ in range(12):
        model, state = step(model, state)
    assert abs(model["c"]) < 1e-6
    assert_same_bits(model["d"], 1)
