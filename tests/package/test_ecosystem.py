"""Our functions inside those of Equinox, Optimistix, Diffrax and Orbax, and around them."""

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import optimistix as optx
import orbax.checkpoint as ocp
import pytest

import treefreeze as tfz

FROZEN = tfz.path("layers.1") | (tfz.path("layers.0.weight") & tfz.index[0])
X = jnp.array([0.5, -1.0])


def make_mlp(key):
    return eqx.nn.MLP(2, "scalar", 3, depth=1, activation=jnp.tanh, key=key)


def masked_by_hand(model):
    grads = eqx.filter_grad(lambda m: m(X))(model).layers[0]
    return grads.weight.at[..., 0, :].set(0), grads.bias


@pytest.mark.sample(1)
@pytest.mark.parametrize("jit", [lambda f: f, tfz.filter_jit, eqx.filter_jit])
def test_filter_vmap_gives_each_member_of_an_ensemble_its_gradient(jit):
    ensemble = eqx.filter_vmap(make_mlp)(jax.random.split(jax.random.key(0), 3))
    grads = jit(eqx.filter_vmap(tfz.filter_grad(lambda m: m(X), frozen=FROZEN)))(ensemble)
    expected = eqx.filter_vmap(masked_by_hand)(ensemble)
    np.testing.assert_allclose(grads.layers[0].weight, expected[0], rtol=1e-5)
    assert grads.layers[1].weight is None


@pytest.mark.sample(1)
@pytest.mark.parametrize("inside", [True, False])
def test_filter_checkpoint_changes_no_gradient(inside):
    model, run = make_mlp(jax.random.key(0)), lambda m: m(X)
    if inside:
        gradient = tfz.filter_grad(eqx.filter_checkpoint(run), frozen=FROZEN)
    else:
        gradient = eqx.filter_checkpoint(tfz.filter_grad(run, frozen=FROZEN))
    grads = tfz.filter_jit(gradient)(model)
    np.testing.assert_allclose(grads.layers[0].weight, masked_by_hand(model)[0], rtol=1e-5)


def test_optimistix_fits_the_selected_half():
    x = np.linspace(-1, 1, 9)
    y = np.cos(x)
    free, rest = tfz.partition({"c": jnp.array([0.0, 0.5, 0.0]), "n": 3}, tfz.index[::2])

    def residuals(free, rest):
        model = tfz.combine(free, rest)
        return sum(model["c"][k] * x**k for k in range(model["n"])) - y

    solution = optx.least_squares(residuals, optx.LevenbergMarquardt(1e-5, 1e-5), free, rest)
    (c0, c2), *_ = np.linalg.lstsq(np.stack([x**0, x**2], axis=1), y - 0.5 * x)
    np.testing.assert_allclose(tfz.combine(solution.value, rest)["c"], [c0, 0.5, c2], atol=1e-3)


@pytest.mark.sample(0)
@pytest.mark.parametrize("jit", [lambda f: f, tfz.filter_jit])
def test_a_gradient_through_a_diffrax_solve_leaves_the_frozen_rates_out(jit):
    def final_total(model):
        term = diffrax.ODETerm(lambda t, y, rates: -rates * y)
        solution = diffrax.diffeqsolve(
            term, diffrax.Tsit5(), 0, 1, 0.1, model["y0"], model["rates"]
        )
        return solution.ys.sum()

    model = {"rates": jnp.array([1.0, 2.0]), "y0": jnp.array([3.0, 4.0])}
    grads = jit(tfz.filter_grad(final_total, trainable=tfz.path("rates") & tfz.index[1]))(model)
    np.testing.assert_allclose(grads["rates"], [0, -4 * np.exp(-2)], rtol=1e-4)
    assert grads["y0"] is None


def test_optimiser_state_round_trips_through_orbax_with_its_selection(tmp_path):
    model = make_mlp(jax.random.key(0))
    grads = eqx.filter_grad(lambda m: m(X))(model)
    optimizer = tfz.filter_optimizer(optax.adamw(0.1), frozen=FROZEN)
    _, state = optimizer.update(grads, optimizer.init(model), model)
    other_row = tfz.path("layers.1") | (tfz.path("layers.0.weight") & tfz.index[2])
    blank = tfz.filter_optimizer(optax.adamw(0.1), frozen=other_row).init(model)
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "state", state)
        checkpointer.wait_until_finished()
        restored = checkpointer.restore(tmp_path / "state", blank)
    updates = [optimizer.update(grads, each, model)[0] for each in (state, restored)]
    assert eqx.tree_equal(*updates)
    assert not updates[1].layers[0].weight[0].any()
