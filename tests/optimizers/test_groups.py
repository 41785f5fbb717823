"""`groups`: bare, in `filter_optimizer` and in `Trainer`."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from exact import assert_close, assert_same_bits
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from strategies import examples

import treefreeze as tfz

KEY = jax.random.key(0)
START = np.linspace(1, 2, 12, dtype=np.float32).reshape(4, 3)
VECTORS = tfz.leaf(lambda x: x.ndim < 2)
SCATTERED = tfz.path("layer.weight") & tfz.index[[0, 1, 3], [2, 0, 1]]


def make_model():
    return {"layer": {"bias": jnp.ones(3), "weight": jnp.asarray(START)}}


def total(model):
    return sum(map(jnp.sum, jax.tree.leaves(model)))


def in_own_loop(loss, model, make, steps=1, **specs):
    params, rest = tfz.split(model, **specs)
    optimizer = make(rest)

    @jax.jit
    def step(params, rest, state):
        updates, state = optimizer.update(jax.grad(tfz.combined(loss))(params, rest), state, params)
        return optax.apply_updates(params, updates), state

    state = optimizer.init(params)
    for _ in range(steps):
        params, state = step(params, rest, state)
    return tfz.combine(params, rest)


def in_filter_optimizer(loss, model, make, steps=1, **specs):
    optimizer = tfz.filter_optimizer(make(None), **specs)
    state = optimizer.init(model)
    for _ in range(steps):
        updates, state = jax.jit(optimizer.update)(jax.grad(loss)(model), state, model)
        model = tfz.apply_updates(model, updates)
    return model


def in_trainer(loss, model, make, steps=1, **specs):
    trainer = tfz.Trainer(loss, model, make(None), **specs)
    trainer.fit(steps=steps, progress=False)
    return trainer.model


LOOPS = pytest.mark.parametrize("train", [in_own_loop, in_filter_optimizer, in_trainer])


@LOOPS
@pytest.mark.parametrize("undecayed", [VECTORS, ~tfz.path("**.weight")], ids=["ndim", "name"])
def test_a_packed_matrix_is_still_a_matrix_with_its_own_name(train, undecayed):
    def make(rest):
        return tfz.groups({undecayed: optax.sgd(1.0), True: optax.add_decayed_weights(-0.5)}, rest)

    model = train(lambda m: 0 * total(m), make_model(), make, trainable=SCATTERED | "layer.bias")
    expected = make_model()
    expected["layer"]["weight"] = expected["layer"]["weight"].at[(0, 1, 3), (2, 0, 1)].mul(0.5)
    assert_close(model, expected)


@examples(6)
@given(
    arrays(bool, (3, *START.shape), fill=st.nothing()).filter(lambda masks: masks[0].any()),
    st.sampled_from([in_own_loop, in_filter_optimizer, in_trainer]),
)
def test_each_element_goes_to_the_first_group_that_selects_it(masks, train):
    trained, first, second = masks

    def make(rest):
        specs = tfz.mask(first), tfz.mask(second), True
        optimizers = optax.sgd(1.0, momentum=0.5), optax.adam(0.25), optax.sgd(4.0)
        return tfz.groups(list(zip(specs, optimizers, strict=True)), rest)

    model = train(jnp.sum, jnp.asarray(START), make, steps=2, trainable=trained)
    moved = np.select([~trained, first, second], [0, 1 + 1.5, 2 * 0.25], 2 * 4)
    np.testing.assert_allclose(model, START - moved, atol=1e-4)


@LOOPS
def test_groups_chain_after_clipping_by_the_norm_of_all_that_trains(train):
    def make(rest):
        rates = tfz.groups({"**.bias": optax.sgd(1.0), True: optax.sgd(2.0)}, rest)
        return optax.chain(optax.clip_by_global_norm(1.0), rates)

    model = train(total, make_model(), make, frozen=tfz.path("**.weight") & tfz.index[2:])
    np.testing.assert_allclose(model["layer"]["bias"], 1 - 1 / 3, rtol=1e-5)
    np.testing.assert_allclose(
        START - model["layer"]["weight"], [[2 / 3] * 3] * 2 + [[0] * 3] * 2, 1e-5
    )


@LOOPS
def test_an_element_with_no_group_is_named(train):
    def make(rest):
        return tfz.groups({tfz.path("**.bias") | tfz.index[:1]: optax.sgd(1.0)}, rest)

    with pytest.raises(tfz.SelectionError, match=r'(?s)9 elements of "layer.weight".*True: opt'):
        train(total, make_model(), make)


@LOOPS
def test_a_group_may_be_frozen_but_not_misspelt(train):
    def named(name):
        return lambda rest: tfz.groups({name: optax.adam(1.0), True: optax.sgd(1.0)}, rest)

    model = train(total, make_model(), named("layer.bias"), frozen="layer.bias")
    assert_close(model, {"layer": {"bias": jnp.ones(3), "weight": START - 1}})
    with pytest.raises(tfz.SelectionError, match=r"layer\.bias"):
        train(total, make_model(), named("layer.bais"), frozen="layer.bias")


@pytest.mark.parametrize("spec", [VECTORS, tfz.index[0]], ids=["ndim", "index"])
def test_without_rest_a_question_about_a_packed_leaf_is_refused(spec):
    params, _ = tfz.split(make_model(), trainable=SCATTERED)
    with pytest.raises(tfz.SelectionError, match=r'(?s)"layer.weight".*rest'):
        tfz.groups({spec: optax.sgd(1.0), True: optax.sgd(1.0)}).init(params)


@pytest.mark.parametrize("with_rest", [False, True])
def test_the_factors_of_a_low_rank_leaf_have_names_under_its_own(with_rest):
    rule = tfz.low_rank("**.weight", 2, in_axis=0, key=KEY)
    params, rest = tfz.split(make_model(), trainable="layer", via=rule)
    rates = {"**.weight.up": optax.sgd(16.0), "**.weight": optax.sgd(1.0), True: optax.sgd(0.5)}
    optimizer = tfz.groups(rates, rest if with_rest else None)
    updates, _ = optimizer.update(jax.tree.map(jnp.ones_like, params), optimizer.init(params))
    bias, factors = updates["layer"]["bias"], updates["layer"]["weight"]
    assert [set(x.ravel().tolist()) for x in (bias, factors.down, factors.up)] == [
        {-0.5},
        {-1},
        {-16},
    ]


@pytest.mark.parametrize("train", [in_own_loop, in_trainer])
def test_a_tie_follows_its_first_place(train):
    def make(rest):
        return tfz.groups({"b": optax.sgd(100.0), True: optax.sgd(1.0)}, rest)

    assert train(total, {"a": 1.0, "b": 1.0}, make, via=tfz.tied("a", "b")) == {"a": -1, "b": -1}


def test_groups_survive_reselect_and_a_checkpoint(tmp_path):
    def make():
        rates = {tfz.index[:1]: optax.adam(1.0), "**.bias": optax.adam(0.1), True: optax.adam(0.01)}
        return tfz.Trainer(
            total, make_model(), tfz.groups(rates), trainable=tfz.index[1:3] - VECTORS
        )

    trainer, twin = make(), make()
    trainer.fit(steps=5, progress=False)
    trainer.reselect()
    trainer.save(tmp_path / "run")
    twin.restore(tmp_path / "run")
    for each in trainer, twin:
        each.fit(steps=2, progress=False)
    assert_same_bits(twin.model, trainer.model)
    # Under a constant gradient, each of Adam's steps is its learning rate.
    layer = trainer.model["layer"]
    np.testing.assert_allclose(1 - layer["bias"], [2, 0.2, 0.2], rtol=1e-3)
    np.testing.assert_allclose((START - layer["weight"])[:, 0], [2, 0.07, 0.07, 0.02], rtol=1e-3)


@pytest.mark.parametrize(
    ("given", "error", "message"),
    [
        ({}, TypeError, "groups takes"),
        ([optax.sgd(1.0)], TypeError, "groups takes"),
        ({True: optax.sgd(1.0), "a": optax.sgd(1.0)}, ValueError, "must come last"),
        ({"a": 1e-3}, TypeError, "Optax optimiser"),
    ],
)
def test_wrong_arguments_get_the_right_form(given, error, message):
    with pytest.raises(error, match=message):
        tfz.groups(given)


def test_a_mask_or_a_selection_of_the_model_reaches_low_rank_factors():
    model = {"b": jnp.ones(2), "w": jnp.ones((2, 3, 4))}
    rule = tfz.low_rank("w", 1, in_axis=1, key=jax.random.key(0), stacked=1)
    params, rest = tfz.split(model, trainable=["b", "w"], via=rule)
    ones, mask = jax.tree.map(jnp.ones_like, params), np.zeros((2, 3, 4), bool)

    def rates(spec):
        optimizer = tfz.groups([(spec, optax.scale(2.0)), (True, optax.identity())], rest)
        updates, _ = optimizer.update(ones, optimizer.init(params))
        return [array.reshape(2, -1)[:, 0].tolist() for array in jax.tree.leaves(updates)]

    assert rates(tfz.select(model, "w")) == [[1, 1], [2, 2], [2, 2]]
    mask[1] = True
    assert rates({"b": True, "w": mask}) == [[2, 2], [1, 2], [1, 2]]
    mask[0, 0] = True
    with pytest.raises(tfz.SelectionError, match=r'some elements.*"w\.down"'):
        rates({"b": True, "w": mask})
