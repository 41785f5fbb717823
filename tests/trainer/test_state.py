"""Running statistics, RNG counts and shared variables, in the real libraries."""

import equinox as eqx
import flax.linen as nn
import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import treefreeze as tfz

X = np.random.default_rng(0).normal(3, 2, (8, 4)).astype("float32")
KEY = jax.random.key(0)


def equinox_trainer(inference, **specs):
    def make():
        norm = eqx.nn.BatchNorm(4, "batch", mode="batch", inference=inference)
        return {"body": {"norm": norm}, "head": eqx.nn.Linear(4, 1, key=KEY)}

    def loss(model, state, x):
        norm = jax.vmap(model["body"]["norm"], (0, None), (0, None), axis_name="batch")
        x, state = eqx.filter_checkpoint(norm)(x, state)
        return jnp.mean(jax.vmap(model["head"])(x) ** 2), state

    model, state = eqx.nn.make_with_state(make)()
    trainer = tfz.Trainer(loss, model, optax.adamw(0.1), state=state, **specs)
    return trainer, lambda: trainer.state


class Linen(nn.Module):
    inference: bool

    @nn.compact
    def __call__(self, x):
        x = nn.BatchNorm(use_running_average=self.inference, name="body")(x)
        return nn.Dense(1, name="head")(x)


def linen_trainer(inference, **specs):
    def loss(params, stats, x):
        variables = {"params": params, "batch_stats": stats}
        out, new = Linen(inference).apply(variables, x, mutable=["batch_stats"])
        return jnp.mean(out**2), new["batch_stats"]

    variables = Linen(inference).init(KEY, X)
    trainer = tfz.Trainer(
        loss, variables["params"], optax.adamw(0.1), state=variables["batch_stats"], **specs
    )
    return trainer, lambda: trainer.state


def haiku_trainer(inference, **specs):
    @hk.without_apply_rng
    @hk.transform_with_state
    def net(x, training):
        x = hk.BatchNorm(True, True, 0.9, name="body")(x, training)
        return jnp.mean(hk.Linear(1, name="head")(x) ** 2)

    params, state = net.init(KEY, X, True)
    trainer = tfz.Trainer(
        lambda p, s, x: net.apply(p, s, x, not inference),
        params,
        optax.adamw(0.1),
        state=state,
        **specs,
    )
    return trainer, lambda: trainer.state


class Net(nnx.Module):
    def __init__(self, rate=0.0):
        rngs = nnx.Rngs(0)
        self.body = nnx.BatchNorm(4, rngs=rngs)
        self.dropout = nnx.Dropout(rate, rngs=rngs)
        self.head = nnx.Linear(4, 1, rngs=rngs)

    def loss(self, x):
        return jnp.mean(self.head(self.dropout(self.body(x))) ** 2)


def nnx_trainer(inference, **specs):
    model = Net()
    if inference:
        model.body.eval()
    trainer = tfz.Trainer(Net.loss, model, optax.adamw(0.1), **specs)
    return trainer, lambda: nnx.state(trainer.model, nnx.BatchStat)


LIBRARIES = pytest.mark.parametrize(
    "make", [equinox_trainer, linen_trainer, haiku_trainer, nnx_trainer]
)


def as_bytes(tree):
    return [np.asarray(leaf).tobytes() for leaf in jax.tree.leaves(tree)]


@pytest.mark.sample(2)
@LIBRARIES
def test_drifting_statistics_of_a_frozen_layer_are_named_once(make):
    trainer, _ = make(inference=False, frozen="body")
    with pytest.warns(UserWarning, match=r'"body.*inference mode') as caught:
        trainer.fit([X, X, X[:4]], progress=False)
    assert len(caught) == 1
    assert caught[0].filename == __file__


@pytest.mark.sample(1)
@LIBRARIES
def test_in_inference_mode_nothing_moves_and_nothing_is_said(make):
    trainer, statistics = make(inference=True, frozen="body")
    before = as_bytes(statistics())
    trainer.fit([X, X], progress=False)
    assert as_bytes(statistics()) == before


@pytest.mark.sample(1)
@LIBRARIES
def test_statistics_of_a_trained_layer_move_until_it_is_frozen_with_a_warning(make):
    trainer, statistics = make(inference=False, frozen="head")
    before = as_bytes(statistics())
    trainer.step(X)
    assert as_bytes(statistics()) != before
    trainer.reselect(frozen="body")
    with pytest.warns(UserWarning, match="running statistics"):
        trainer.step(X + 1)


@pytest.mark.sample(1)
@LIBRARIES
def test_state_is_restored_with_the_run(make, tmp_path):
    (trainer, statistics), (twin, restored) = make(inference=False), make(inference=False)
    trainer.step(X)
    trainer.save(tmp_path / "run")
    twin.restore(tmp_path / "run")
    assert trainer.step(X + 1) == twin.step(X + 1)
    assert as_bytes(statistics()) == as_bytes(restored())


def test_an_nnx_model_trains_as_under_nnx_itself():
    model, reference = Net(0.5), Net(0.5)
    optimizer = nnx.Optimizer(reference, optax.adam(0.1), wrt=nnx.Param)
    trainer = tfz.Trainer(Net.loss, model, optax.adam(0.1))
    for _ in range(3):
        value, grads = nnx.value_and_grad(Net.loss)(reference, X)
        optimizer.update(reference, grads)
        np.testing.assert_allclose(trainer.step(X), value, rtol=1e-4)
    np.testing.assert_allclose(trainer.model.body.var[...], reference.body.var[...], rtol=1e-5)
    assert trainer.model.dropout.rngs.count[...] == 3
    assert model.dropout.rngs.count[...] == 0


def test_linen_statistics_beside_the_parameters_do_not_decay():
    variables = Linen(True).init(KEY, X)
    trainer = tfz.Trainer(
        lambda v: jnp.mean(Linen(True).apply(v, X) ** 2),
        variables,
        optax.adamw(0.1, weight_decay=1),
    )
    trainer.fit(steps=3, progress=False)
    assert trainer.model["batch_stats"]["body"]["var"].tolist() == [1, 1, 1, 1]


class Tied(nnx.Module):
    def __init__(self):
        self.bias = nnx.Param(jnp.zeros(()))
        self.embed = self.head = nnx.Param(jnp.ones(2))
        self.calls = self.same_calls = nnx.Variable(0)

    def loss(self):
        self.calls.set_value(self.calls.get_value() + 1)
        self.same_calls.set_value(self.same_calls.get_value() + 1)
        return jnp.sum(self.embed[...] + 2 * self.head[...]) + self.bias[...]


@pytest.mark.parametrize(
    ("specs", "expected"),
    [
        ({}, [-2, -2]),
        ({"trainable": "head"}, [-2, -2]),
        ({"frozen": "embed"}, [1, 1]),
        ({"frozen": "head"}, [1, 1]),
        ({"trainable": ~tfz.path("head")}, [1, 1]),
        ({"frozen": tfz.path("head") & tfz.index[0]}, [1, -2]),
    ],
)
def test_a_shared_variable_is_one_parameter_under_either_name(specs, expected):
    trainer = tfz.Trainer(Tied.loss, Tied(), optax.sgd(1.0), **specs)
    trainer.step()
    model = trainer.model
    assert model.embed is model.head
    assert model.embed[...].tolist() == expected
    assert model.calls[...] == 2


def test_a_shared_variable_stays_shared_through_reselect_and_restore(tmp_path):
    trainer, twin = (tfz.Trainer(Tied.loss, Tied(), optax.sgd(1.0), frozen="head") for _ in "ab")
    trainer.step()
    trainer.reselect()
    trainer.save(tmp_path / "run")
    twin.restore(tmp_path / "run")
    twin.step()
    model = twin.model
    assert model.embed is model.head
    assert model.head[...].tolist() == [-2, -2]


def test_changes_that_cannot_be_carried_are_refused():
    def sowing(model, x):
        model.seen = nnx.Intermediate(x)
        return model.loss(x)

    with pytest.raises(ValueError, match=r'"seen.*nnx.pop'):
        tfz.Trainer(sowing, Net(), optax.sgd(0.1)).step(X)
    noisy = tfz.Trainer(lambda w, rngs: w * jax.random.normal(rngs()), 1.0, optax.sgd(0.1))
    with pytest.raises(ValueError, match="pass it as `state`"):
        noisy.step(nnx.Rngs(0))


def test_rngs_as_state_advance():
    def loss(w, rngs):
        return w * jax.random.normal(rngs()), rngs

    trainer = tfz.Trainer(loss, 1.0, optax.sgd(0.0), state=nnx.Rngs(0))
    rngs = nnx.Rngs(0)
    expected = [jax.random.normal(rngs()) for _ in range(3)]
    np.testing.assert_allclose(trainer.fit(steps=3, progress=False), expected, rtol=1e-6)


@pytest.mark.parametrize("collection", ["constants", "perturbations"])
def test_a_linen_collection_that_would_train_unasked_gets_a_warning(collection):
    variables = {"params": {"w": jnp.ones(1)}, collection: {"c": jnp.ones(1)}}

    def make(**specs):
        return tfz.Trainer(lambda v: v[collection]["c"][0], variables, optax.sgd(1.0), **specs)

    with pytest.warns(UserWarning, match=f'"{collection}" will train'):
        assert make().selection.size == 2
    sizes = [make(**x).selection.size for x in ({"trainable": "params"}, {"frozen": collection})]
    assert sizes == [1, 1]
