"""Changing the selection in the middle of a run."""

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
