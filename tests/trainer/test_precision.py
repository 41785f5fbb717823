"""Float32 masters, and frozen values that must not move whatever is done around them."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from exact import assert_same_bits
from flax import nnx

import treefreeze as tfz


def total(model):
    return sum(jnp.sum(leaf) for leaf in jax.tree.leaves(model))


@pytest.mark.parametrize(("masters", "expected"), [(True, 0.7), (False, 1.0)])
def test_masters_let_bfloat16_train(masters, expected):
    def loss(w):
        assert w.dtype == jnp.bfloat16
        return w.sum()

    trainer = tfz.Trainer(loss, jnp.ones(4, jnp.bfloat16), optax.adam(1e-3), masters=masters)
    trainer.fit(steps=300, progress=False)
    assert_same_bits(trainer.model, jnp.full(4, expected, jnp.bfloat16))


def test_masters_survive_reselect_and_a_checkpoint(tmp_path):
    def make():
        model = jnp.ones(3, jnp.bfloat16)
        return tfz.Trainer(total, model, optax.sgd(1e-4), trainable=tfz.index[:2])

    trainer, twin = make(), make()
    trainer.step()
    trainer.reselect(trainable=tfz.index[1:])
    trainer.save(tmp_path / "run")
    twin.restore(tmp_path / "run")
    twin.step()
    np.testing.assert_allclose(1 - twin.params.values, [2e-4, 1e-4], rtol=1e-2)


def test_a_trainer_made_under_x64_steps_outside_it(tmp_path):
    with jax.enable_x64():
        trainer = tfz.Trainer(jnp.sum, jnp.ones(4), optax.sgd(0.25), trainable=tfz.index[0])
        trainer.step()
    trainer.step()
    trainer.save(tmp_path / "run")
    trainer.reselect()
    trainer.step()
    assert_same_bits(trainer.model, np.array([0.25, 0.75, 0.75, 0.75]))
    trainer.restore(tmp_path / "run")
    assert_same_bits(trainer.model, np.array([0.5, 1, 1, 1]))


@pytest.mark.sample(1)
@pytest.mark.parametrize("wrapper", [nnx.WeightNorm, nnx.SpectralNorm])
def test_a_layer_that_overwrites_its_kernel_cannot_move_a_frozen_one(wrapper):
    model = wrapper(nnx.Linear(3, 2, rngs=nnx.Rngs(0)), rngs=nnx.Rngs(1))
    kernel = model.layer_instance.kernel[...]
    trainer = tfz.Trainer(lambda m: m(jnp.ones(3)).sum(), model, optax.sgd(0.5), frozen="**.kernel")
    trainer.fit(steps=2, progress=False)
    assert_same_bits(trainer.model.layer_instance.kernel[...], kernel)
    assert trainer.model.layer_instance.bias[...].tolist() == [-1, -1]


@pytest.mark.parametrize("offset", range(0, 16, 4))
def test_a_frozen_numpy_leaf_that_the_caller_changes_is_the_same_everywhere(offset):
    frozen = np.ones(64 + offset, np.float32)[offset:]
    trainer = tfz.Trainer(total, {"frozen": frozen, "w": 0.0}, optax.sgd(0.0), trainable="w")
    trainer.step()
    frozen[:] = 2
    assert trainer.step() == total(trainer.model) == trainer.evaluate(total) == 64


def test_a_frozen_leaf_may_stay_in_host_memory():
    host = jnp.zeros(()).sharding.with_memory_kind("pinned_host")
    model = {"frozen": jax.device_put(jnp.full(2, 3.0), host), "w": jnp.ones(2)}

    def loss(model):
        return jax.device_put(model["frozen"], jax.memory.Space.Device) @ model["w"]

    trainer = tfz.Trainer(loss, model, optax.sgd(1.0, momentum=0.0), trainable="w")
    assert trainer.fit(steps=2, progress=False).tolist() == [6, -12]
    assert trainer.model["frozen"] is model["frozen"]
    assert trainer.model["w"].sharding.memory_kind == "device"


@pytest.mark.parametrize("batches", [None, [(jnp.ones(()),)] * 3], ids=["no data", "data"])
def test_fit_makes_no_implicit_transfer(batches):
    model = {"frozen": np.ones(2, np.float32), "w": jnp.ones(3)}
    trainer = tfz.Trainer(
        lambda m, *_: total(m), model, optax.sgd(1.0), trainable=tfz.path("w") & tfz.index[[0, 2]]
    )
    with jax.transfer_guard("disallow"):
        losses = trainer.fit(batches, 3)
    assert losses.tolist() == [5, 3, 1]


@pytest.mark.parametrize("through", ["step", "fit", "evaluate"])
def test_an_error_in_the_loss_shows_few_of_our_frames(through):
    def loss(model, *_):
        raise ZeroDivisionError

    trainer = tfz.Trainer(loss, jnp.ones(4), optax.sgd(1.0), trainable=tfz.index[:2])
    arguments = {"step": (1,), "fit": (None, 1, False), "evaluate": (loss,)}
    with pytest.raises(ZeroDivisionError) as caught:
        getattr(trainer, through)(*arguments[through])
    assert sum("treefreeze" in entry.path.parts for entry in caught.traceback) <= 5
    assert caught.traceback[-1].name == "loss"


def test_a_frozen_float64_array_may_join_outside_x64():
    with jax.enable_x64():
        model = {"a": jnp.ones(1, jnp.float32), "b": jnp.full(2, 1 + 2**-40)}
        trainer = tfz.Trainer(lambda m: m["b"].sum(), model, optax.sgd(0.25), trainable="a")
    trainer.reselect(trainable=tfz.index[0])
    trainer.step()
    assert_same_bits(trainer.model["b"], np.array([0.75, 1]) + 2**-40)
