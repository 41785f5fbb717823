"""A step that would make a finite value non-finite changes nothing."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from exact import assert_same_bits
from flax import nnx
from jax.sharding import AxisType
from trainer import sharded

import treefreeze as tfz

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def cliff(model, *_):
    """Under SGD at a rate of 1, `w` falls by 1 a step. Its slope is NaN once it is negative."""
    return model["w"] + 0 * jnp.sqrt(model["w"]) + model["healthy"]


@pytest.mark.parametrize(
    ("batches", "steps", "length"),
    [(None, 2000, 2000), ([(0,)] * 600, None, 600), (itertools.repeat((0,)), None, 500)],
    ids=["no data", "a list", "a stream"],
)
def test_fit_stops_at_the_step_that_goes_nan_and_keeps_the_model(batches, steps, length):
    trainer = tfz.Trainer(cliff, {"healthy": 0.0, "w": 498.5}, optax.sgd(1.0))
    with pytest.warns(RuntimeWarning, match=r'step 500 .* into "w",.*diagnose') as caught:
        losses = trainer.fit(batches, steps, progress=False)
    assert (len(caught), caught[0].filename) == (1, __file__)
    np.testing.assert_array_equal(losses[:499], 498.5 - 2 * np.arange(499))
    assert (len(losses), np.isnan(losses[499:]).all()) == (length, True)
    assert trainer.model == {"healthy": -499, "w": -0.5}
    assert (trainer.steps, trainer.skipped) == (500, 1)


def scaled(model, state, scale):
    return scale * sum(map(jnp.sum, jax.tree.leaves(model))), state + 1


def refuse(trainer, *batch, match):
    def step_and_read():
        trainer.step(*batch)
        return trainer.model

    with pytest.warns(RuntimeWarning, match=match):
        step_and_read()


# The step keeps its values in three ways: loose, in bundles, and by computing an update twice.
@pytest.mark.default_codegen
@pytest.mark.sample(3)
@pytest.mark.parametrize("sizes", [[2], [2] * 10, [2**18, 2]], ids=["few", "many", "large"])
@pytest.mark.parametrize("scale", [np.nan, np.inf, 1e30], ids=["NaN", "inf", "second moment"])
def test_a_refused_step_leaves_every_bit_and_the_next_one_goes_on(sizes, scale):
    def make():
        return tfz.Trainer(scaled, list(map(jnp.ones, sizes)), optax.adam(0.1), state=jnp.int32(0))

    def contents(trainer):
        return trainer.model, trainer.opt_state, trainer.state

    trainer, healthy = make(), make()
    trainer.step(jnp.float32(1)), healthy.step(jnp.float32(1))
    refuse(trainer, jnp.float32(scale), match='step 2 .*"0"')
    assert_same_bits(contents(trainer), contents(healthy))
    trainer.step(jnp.float32(2)), healthy.step(jnp.float32(2))
    assert_same_bits(contents(trainer), contents(healthy))
    assert (trainer.steps, trainer.skipped) == (3, 1)


def test_only_the_spoilt_leaf_of_a_bundle_is_named():
    model = [jnp.full(i % 3 + 1, float(i != 7)) for i in range(12)]
    trainer = tfz.Trainer(lambda m: jnp.sqrt(jnp.hstack(m)).sum(), model, optax.adam(0.1))
    refuse(trainer, match='into "7", or')


def test_state_that_would_be_spoilt_is_named():
    def loss(w, state, x):
        return w, {"mean": state["mean"] + x}

    trainer = tfz.Trainer(loss, 1.0, optax.sgd(1.0), state={"mean": jnp.zeros(())})
    refuse(trainer, jnp.float32(np.inf), match='"state.mean"')
    assert (trainer.model, trainer.state) == (1, {"mean": 0})


def test_the_statistics_of_an_nnx_model_are_guarded():
    def loss(model, x):
        model(x)
        return model.bias[...].sum()

    trainer = tfz.Trainer(loss, nnx.BatchNorm(1, rngs=nnx.Rngs(0)), optax.sgd(1.0))
    refuse(trainer, jnp.full((2, 1), np.nan), match='"mean"')
    assert (trainer.model.mean[0], trainer.model.bias[0]) == (0, 0)


def test_a_master_may_not_outgrow_its_dtype():
    trainer = tfz.Trainer(lambda m: -m["w"], {"w": jnp.float16(60_000)}, optax.sgd(10_000.0))
    refuse(trainer, match='"w"')
    assert trainer.model["w"] == 60_000


def test_a_bound_does_not_hide_an_infinite_step():
    bound = tfz.bounded("w", 0, 2)
    trainer = tfz.Trainer(lambda m: jnp.sqrt(m["w"]), {"w": 0.0}, optax.sgd(1.0), via=bound)
    refuse(trainer, match='"w"')


def test_a_value_that_was_never_finite_stops_nothing():
    model = {"frozen": jnp.float32(np.nan), "w": jnp.array([-np.inf, 1.0])}
    trainer = tfz.Trainer(lambda m: m["w"][1], model, optax.sgd(1.0), frozen="frozen")
    assert trainer.fit(steps=2, progress=False).tolist() == [1, 0]
    assert trainer.skipped == 0


def test_what_apply_if_finite_skips_is_no_refusal():
    optimizer = optax.apply_if_finite(optax.sgd(1.0), 5)
    trainer = tfz.Trainer(lambda w, x: w * x, 0.0, optimizer)
    trainer.fit(np.float32([1, np.nan, 1]), progress=False)
    assert (trainer.model, trainer.skipped, trainer.opt_state.total_notfinite) == (-2, 0, 1)


def test_a_refusal_is_counted_in_a_checkpoint_and_does_not_stop_a_later_fit(tmp_path):
    trainer, twin = (tfz.Trainer(lambda w, x: w * x, 0.0, optax.sgd(1.0)) for _ in "ab")
    refuse(trainer, np.float32(np.nan), match="step 1 ")
    trainer.save(tmp_path / "run")
    twin.restore(tmp_path / "run")
    assert twin.fit(np.float32([1, 1]), progress=False).tolist() == [0, -1]
    assert (twin.steps, twin.skipped) == (3, 1)


@pytest.mark.sample(1)
@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit], ids=str)
def test_a_step_is_refused_on_every_device_of_a_mesh(axis_type):
    mesh = sharded.make_mesh(axis_type)
    trainer = sharded.make_trainer(mesh, lambda m, tokens: np.nan * sharded.loss(m, tokens))
    refuse(trainer, sharded.put(sharded.TOKENS, mesh, "data"), match='"bias"')
    assert_same_bits(trainer.model, sharded.make_model(mesh))


@pytest.mark.default_codegen
def test_the_check_needs_no_memory_for_a_second_model():
    model = [jnp.ones((512, 512)) for _ in range(4)]
    trainer = tfz.Trainer(
        lambda m, x: functools.reduce(jnp.dot, m, x).sum(), model, optax.adam(0.1)
    )
    memory = trainer.lower(jnp.ones((8, 512))).compile().memory_analysis()
    assert memory.output_size_in_bytes - memory.alias_size_in_bytes < 1000
    assert memory.temp_size_in_bytes < 1.5 * sum(w.nbytes for w in model)  # the gradient is one


def test_debug_nans_names_the_operation_in_a_loss_without_data():
    trainer = tfz.Trainer(lambda x: jnp.sqrt(x), jnp.ones(()), optax.sgd(4.0))
    with jax.debug_nans(True):
        assert trainer.fit(steps=1, progress=False).tolist() == [1]
        with pytest.raises((FloatingPointError, RuntimeError), match="encountered in sqrt"):
            trainer.step()


@pytest.mark.parametrize("reaches_gradient", [True, False])
def test_under_apply_if_finite_a_batch_that_spoils_the_state_is_skipped_whole(reaches_gradient):
    def loss(w, state, x):
        return w * (x if reaches_gradient else 1), {"n": state["n"] + 1, "sum": state["sum"] + x}

    optimizer = optax.apply_if_finite(optax.sgd(1.0), 1)
    trainer = tfz.Trainer(loss, 0.0, optimizer, state={"n": 0, "sum": 0.0})
    assert len(trainer.fit(np.float32([1, np.nan, 1]), progress=False)) == 3
    assert (trainer.model, trainer.state) == (-2, {"n": 2, "sum": 2})
    assert (trainer.skipped, trainer.opt_state.total_notfinite) == (0, 1)
    with pytest.warns(RuntimeWarning, match="step 5 "):  # The optimiser gives up.
        trainer.fit(np.float32([np.inf] * 3), progress=False)
    assert (trainer.model, trainer.state) == (-2, {"n": 2, "sum": 2})


def test_under_apply_if_finite_the_statistics_of_an_nnx_model_skip_a_bad_batch():
    def make():
        optimizer = optax.apply_if_finite(optax.adam(0.1), 3)
        model = nnx.BatchNorm(1, rngs=nnx.Rngs(0))
        return tfz.Trainer(lambda m, x: jnp.sum(m(x) * x), model, optimizer)

    trainer, healthy, x = make(), make(), jnp.array([[1.0], [3.0]])
    trainer.fit([x, x * np.nan, x], progress=False), healthy.fit([x, x], progress=False)
    assert_same_bits(jax.tree.leaves(trainer.model), jax.tree.leaves(healthy.model))


def test_a_step_that_a_callback_takes_is_not_mistaken_for_one_of_fit():
    def callback(trainer, _):
        if trainer.steps == 2:
            trainer.step(np.float32(np.nan))

    trainer = tfz.Trainer(lambda w, x: w * x, 5.0, optax.sgd(1.0))
    with pytest.warns(RuntimeWarning, match="step 3 "):
        losses = trainer.fit(np.ones(4, np.float32), progress=False, callback=callback)
    assert (losses.tolist(), trainer.skipped) == ([5, 4, 3, 2], 1)


@pytest.mark.sample(2)
@pytest.mark.parametrize("batches", [None, [(0,)] * 4], ids=["no data", "data"])
@pytest.mark.parametrize("leaves", [1, 10], ids=["loose", "bundled"])
def test_without_the_check_no_step_is_refused(batches, leaves):
    model = {"healthy": 0.0, "others": [0.0] * leaves, "w": 1.5}
    trainer = tfz.Trainer(cliff, model, optax.sgd(1.0), check_finite=False)
    losses = trainer.fit(batches, 4, progress=False)
    np.testing.assert_array_equal(losses, [1.5, -0.5, np.nan, np.nan])
    assert (trainer.model["healthy"], trainer.steps, trainer.skipped) == (-4, 4, 0)
    assert np.isnan(trainer.model["w"])


def test_without_the_check_an_infinite_step_ends_on_its_bound_and_a_map_may_overflow():
    via = [tfz.bounded("a", 0, 2), tfz.mapped("b", jnp.exp, jnp.log)]
    trainer = tfz.Trainer(
        lambda m: -jnp.sqrt(m["a"]) - m["b"],
        {"a": 0.0, "b": 1.0},
        optax.sgd(100.0),
        via=via,
        check_finite=False,
    )
    trainer.step()
    assert (trainer.model, trainer.params["b"]) == ({"a": 2, "b": np.inf}, 100)


def test_without_the_check_a_step_has_no_trace_of_it():
    def program(check_finite):
        model = [jnp.ones((512, 512)) for _ in range(2)]
        options = {"state": 0.0, "check_finite": check_finite}
        return tfz.Trainer(scaled, model, optax.adam(0.1), **options).lower(1.0).as_text()

    for operation in "is_finite", "while":
        assert (operation in program(True), operation in program(False)) == (True, False)


INSIDE = {
    "chain": lambda skipping: optax.chain(optax.clip(1.0), skipping),
    "groups": lambda skipping: tfz.groups({"0": skipping, True: optax.sgd(1.0)}),
}


@pytest.mark.parametrize("wrap", INSIDE)
def test_where_apply_if_finite_would_not_skip_a_batch_its_state_is_refused(wrap):
    optimizer = INSIDE[wrap](optax.apply_if_finite(optax.sgd(1.0), 3))
    trainer = tfz.Trainer(lambda m, s, x: (sum(m), s + x), [0.0, 0.0], optimizer, state=0.0)
    refuse(trainer, np.float32(np.nan), match='into "state", or')
    assert (trainer.model, trainer.state) == ([0, 0], 0)


def test_apply_if_finite_in_a_chain_skips_state_that_a_sharded_batch_reaches():
    def loss(w, state, x):
        return w * x.mean(), state + x

    optimizer = INSIDE["chain"](optax.apply_if_finite(optax.sgd(1.0), 3))
    trainer = tfz.Trainer(loss, 0.0, optimizer, state=jnp.zeros(4))
    x = sharded.put(jnp.ones(4), sharded.make_mesh(AxisType.Explicit), "data")
    trainer.fit([x, x * np.nan, x], progress=False)
    assert (trainer.model, trainer.state.tolist(), trainer.skipped) == (-2, [2] * 4, 0)
