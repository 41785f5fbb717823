"""Changing the selection in the middle of a run."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from strategies import examples

import treefreeze as tfz

ELEMENTWISE = {
    "sgd": optax.sgd(0.1, momentum=0.9),
    "adam": optax.adam(0.1),
    "adamw": optax.adamw(0.1, weight_decay=0.1),
    "amsgrad": optax.amsgrad(0.1),
    "nadam": optax.nadam(0.1),
    "radam": optax.radam(0.1),
    "adagrad": optax.adagrad(0.1),
    "lion": optax.lion(0.1),
    "injected": optax.inject_hyperparams(optax.adam)(0.1),
}
START = np.linspace(1, 2, 6, dtype=np.float32).reshape(2, 3)
STEPS = 3


def loss(model):
    return sum(jnp.sum(jnp.cos(3 * leaf)) for leaf in jax.tree.leaves(model))


def each_element_alone(optimizer, masks):
    """The loss is a sum over elements, so each can have an optimiser of its own."""

    @jax.jit
    @jax.vmap
    def step(x, state):
        updates, state = optimizer.update(jax.grad(loss)(x), state, x)
        return x + updates, state

    x, before = jnp.ravel(START), np.zeros(START.size, bool)
    state = jax.vmap(optimizer.init)(x)
    for mask in map(np.ravel, masks):
        fresh = jax.vmap(optimizer.init)(x)
        state = jax.tree.map(lambda a, b, stays=before: jnp.where(stays, a, b), state, fresh)
        for _ in range(STEPS):
            moved, state = step(x, state)
            x = jnp.where(mask, moved, x)
        before = mask
    return x.reshape(START.shape)


def through_phases(optimizer, masks, wrap=lambda x: {"w": x}):
    trainer = tfz.Trainer(loss, wrap(jnp.asarray(START)), optimizer, trainable=masks[0])
    for mask in masks:
        trainer.reselect(trainable=mask)
        trainer.fit(steps=STEPS, progress=False)
    return jax.tree.leaves(trainer.model)[0]


@pytest.mark.sample("adamw")
@pytest.mark.parametrize("name", ELEMENTWISE)
def test_elements_that_stay_go_on_and_new_ones_start_afresh(name):
    masks = np.array([[[1, 1, 1], [0, 0, 0]], [[1, 0, 1], [1, 0, 0]], [[1, 1, 1], [1, 1, 1]]], bool)
    expected = each_element_alone(ELEMENTWISE[name], masks)
    np.testing.assert_allclose(through_phases(ELEMENTWISE[name], masks), expected, rtol=1e-4)


@examples(8)
@given(
    st.lists(arrays(bool, START.shape, fill=st.nothing()).filter(np.any), min_size=2, max_size=4),
    st.sampled_from([lambda x: x, lambda x: (x,), lambda x: [x], lambda x: {"count": x}]),
)
def test_any_sequence_of_masks_equals_one_optimiser_for_each_element(masks, wrap):
    expected = each_element_alone(optax.adam(0.1), masks)
    np.testing.assert_allclose(through_phases(optax.adam(0.1), masks, wrap), expected, rtol=1e-4)


@pytest.mark.sample(1)
@pytest.mark.parametrize(
    "optimizer",
    [
        optax.adam(1e-3),
        optax.partition({"a": optax.adam(1e-3), "b": optax.adam(1e-3)}, {"old": "a", "new": "b"}),
        optax.chain(optax.clip_by_global_norm(10.0), optax.apply_if_finite(optax.adam(1e-3), 1)),
    ],
)
def test_after_unfreezing_at_step_1000_every_step_is_the_learning_rate(optimizer):
    model = {"new": {"w": jnp.zeros(2)}, "old": {"w": jnp.zeros(2)}}
    trainer = tfz.Trainer(
        lambda m: jnp.sum(m["old"]["w"] + m["new"]["w"]), model, optimizer, frozen="new"
    )
    trainer.fit(steps=1000, progress=False)
    trainer.reselect()
    for _ in range(20):
        before = trainer.model
        trainer.step()
        for name in model:
            np.testing.assert_allclose(
                before[name]["w"] - trainer.model[name]["w"], 1e-3, rtol=1e-2
            )


@pytest.mark.sample(1)
@pytest.mark.parametrize("adam", [optax.adam, optax.inject_hyperparams(optax.adam)])
def test_the_schedule_keeps_the_global_step(adam):
    optimizer = adam(optax.piecewise_constant_schedule(1.0, {4: 0.01}))
    trainer = tfz.Trainer(lambda m: m[0] + m[1], [0.0, 0.0], optimizer, trainable="0")
    trainer.fit(steps=5, progress=False)
    trainer.reselect(trainable="1")
    trainer.step()
    np.testing.assert_allclose(trainer.model[1], -0.01, rtol=1e-4)
    assert trainer.steps == 6


@pytest.mark.sample(1)
@pytest.mark.parametrize("optimizer", [optax.adafactor(0.1), optax.sm3(0.1), optax.lbfgs()])
def test_state_that_is_not_shaped_like_the_parameters_restarts_with_a_warning(optimizer):
    trainer = tfz.Trainer(loss, {"w": jnp.asarray(START)}, optimizer, trainable=tfz.index[0])
    trainer.step()
    with pytest.warns(UserWarning, match="State is not shaped like the parameters"):
        trainer.reselect()
    fresh = tfz.Trainer(loss, trainer.model, optimizer)
    trainer.step(), fresh.step()
    np.testing.assert_allclose(trainer.model["w"], fresh.model["w"], rtol=1e-4)


def test_a_typo_in_reselect_leaves_the_trainer_as_it_was():
    trainer = tfz.Trainer(loss, {"a": 1.0, "b": 1.0}, optax.adam(0.1), trainable="a")
    trainer.step()
    with pytest.raises(tfz.SelectionError):
        trainer.reselect(trainable="c")
    trainer.step()
    assert (trainer.selection.paths, trainer.model["b"]) == (("a",), 1.0)


def test_reselect_leaves_arrays_that_were_frozen_intact():
    model = {"a": jnp.ones(2), "b": jnp.ones(2)}
    trainer = tfz.Trainer(loss, model, optax.adam(0.1), trainable="a")
    trainer.step()
    trainer.reselect(trainable="b")
    trainer.fit(steps=2, progress=False)
    assert model["b"].tolist() == [1, 1]


def through_orbax(target):
    def restored(opt_state, folder):
        import orbax.checkpoint as ocp

        with ocp.StandardCheckpointer() as checkpointer:
            checkpointer.save(folder / "state", opt_state)
            checkpointer.wait_until_finished()
            return checkpointer.restore(folder / "state", opt_state if target else None)

    return restored


ROUTES = {
    "as it is": lambda opt_state, _: opt_state,
    "pickled": lambda opt_state, _: pickle.loads(pickle.dumps(opt_state)),
    "through jit": lambda opt_state, _: jax.jit(lambda x: x)(opt_state),
    "Orbax": through_orbax(target=True),
    "Orbax with no target": through_orbax(target=False),
}


@pytest.mark.sample("as it is-rows", "Orbax with no target-points")
@pytest.mark.parametrize(
    "first", [tfz.index[0], tfz.index[[0, 1], [0, 2]], False], ids=["rows", "points", "leaf"]
)
@pytest.mark.parametrize("route", ROUTES)
def test_opt_state_is_enough_to_resume_after_unfreezing(route, first, tmp_path):
    def total(model):
        return model["old"] + model["w"].sum()

    model, trainable = {"old": 0.0, "w": jnp.zeros((2, 3))}, tfz.path("w") & first
    trainer = tfz.Trainer(total, model, optax.adam(0.1), trainable=tfz.path("old") | trainable)
    trainer.fit(steps=1000, progress=False)
    trainer.reselect()
    trainer.step()
    resumed = tfz.Trainer(total, trainer.model, optax.adam(0.1))
    resumed.replace(opt_state=ROUTES[route](trainer.opt_state, tmp_path))
    resumed.fit(steps=10, progress=False)
    np.testing.assert_allclose(trainer.model["w"] - resumed.model["w"], 1, rtol=1e-3)


def test_after_unfreezing_opt_state_still_reads_and_changes_as_optax_has_it():
    optimizer = optax.inject_hyperparams(optax.adam)(1.0)
    trainer = tfz.Trainer(lambda m: m[0] + m[1], [0.0, 0.0], optimizer, trainable="0")
    trainer.fit(steps=100, progress=False)
    trainer.reselect()
    opt_state = trainer.opt_state
    assert opt_state.inner_state[0].count == opt_state[0] == 100
    assert optax.tree_utils.tree_get(opt_state, "mu") == [pytest.approx(1, abs=1e-3), 0]
    assert optimizer.update(trainer.params, opt_state)[1].count == 101
    trainer.replace(opt_state=opt_state._replace(hyperparams=opt_state.hyperparams | {"b1": 0.5}))
    trainer.fit(steps=3, progress=False)
    assert trainer.model[1] == pytest.approx(-3, rel=1e-4)


def test_a_map_over_the_moments_does_not_lose_the_late_counts_in_silence():
    trainer = tfz.Trainer(jnp.sum, jnp.zeros(2), optax.adam(1.0), trainable=tfz.index[0])
    trainer.fit(steps=100, progress=False)
    trainer.reselect()
    zeroed = jax.tree.map(lambda x: 0 * x if x.ndim else x, trainer.opt_state)
    trainer.replace(opt_state=zeroed)
    trainer.step()
    assert trainer.model[1] == pytest.approx(-1, rel=1e-4)
    other = tfz.Trainer(jnp.sum, jnp.zeros(2), optax.adam(1.0))
    with pytest.raises(ValueError, match=r"opt_state\.optax_state"):
        other.replace(opt_state=zeroed)
    other.replace(opt_state=zeroed.optax_state)
    assert other.opt_state[0].count == 100
