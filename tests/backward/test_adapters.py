"""Under `combined`, any `adapted` is right, and the usual ones are as cheap as by hand."""

import logging

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from backward import adapters, cases
from backward.adapters import APPLIES, CHEAP, COSTLY
from backward.cases import SHAPE, USES, assert_close, loss_of, normal, quick_jit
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


@pytest.mark.sample(2)
@pytest.mark.parametrize("name", USES)
def test_each_use_of_a_stack_that_is_scaled_and_added_to_is_right(name):
    def apply(w, p):
        return adapters.dora(CHEAP["multiply columns of rows"](w, p) * p["h"], p)

    assert_matches_by_hand(USES[name], STACK, apply, LAYERS[1], tol=5e-3 if name == "cast" else 1e-4)
