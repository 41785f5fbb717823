"""Reading and changing a trainer as it runs: `params`, `evaluate`, `replace` and callbacks."""

import dataclasses
import gc
import types
import weakref

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from exact import assert_close, assert_same_bits
from flax import nnx
from jax.sharding import AxisType
from trainer import sharded

import treefreeze as tfz

KEY = jax.random.key(0)
ROWS = tfz.path("bias") | (tfz.path("table") & tfz.index[1:3])


def make_model(dtype=jnp.float32):
    return {"bias": jnp.ones(2, dtype), "power": 2, "table": jnp.ones((4, 2), dtype)}


def total(model):
    return jnp.sum(model["bias"], dtype=jnp.float32) + jnp.sum(model["table"], dtype=jnp.float32)


def counted(fun):
    def wrapper(*args, **kwargs):
        wrapper.traces += 1
        return fun(*args, **kwargs)

    wrapper.traces = 0
    return wrapper


def make(optimizer=None, loss=total, dtype=jnp.float32, **options):
    optimizer = optimizer or optax.adam(0.125)
    return tfz.Trainer(loss, make_model(dtype), optimizer, **{"trainable": ROWS, **options})


def test_params_and_rest_make_the_model_and_outlive_later_steps():
    trainer = make(optax.sgd(0.25))
    trainer.step()
    params, rest, model = trainer.params, trainer.rest, trainer.model
    trainer.step()
    assert_same_bits(params["table"].values, jnp.full((2, 2), 0.75))
    assert_same_bits(tfz.combine(params, rest), model)
    assert model["table"][:, 0].tolist() == [1, 0.75, 0.75, 1]


def test_evaluate_sees_each_new_model_in_one_compilation():
    trainer = make(optax.sgd(0.25))
    fun = counted(lambda m, row, *, scale: (scale * m["table"][row] ** m["power"], "text"))
    for expected in (2, 1.125, 0.5):
        value, text = trainer.evaluate(fun, jnp.array(1), scale=2)
        assert (value.tolist(), text) == ([expected] * 2, "text")
        trainer.step()
    assert fun.traces == 1


def test_what_evaluate_returns_outlives_later_steps():
    trainer = make(optax.sgd(0.25))
    trainer.step()
    bias = trainer.evaluate(lambda model: model["bias"])
    trainer.step()
    assert bias.tolist() == [0.75, 0.75]


def test_no_table_is_copied_to_step_read_params_or_evaluate():
    table = jnp.ones((1000, 8))
    trainer = tfz.Trainer(lambda w: w[5].sum(), table, optax.adam(0.1), trainable=tfz.index[4:8])
    trainer.step()
    params, row = trainer.params, trainer.evaluate(lambda w: w[5])
    assert (params.values.shape, row[0]) == ((4, 8), pytest.approx(0.9))
    tables = {x.unsafe_buffer_pointer() for x in jax.live_arrays() if x.shape == table.shape}
    assert tables == {table.unsafe_buffer_pointer()}


def test_evaluate_keeps_nothing_that_an_nnx_model_changes():
    model, x = nnx.BatchNorm(2, rngs=nnx.Rngs(0)), jnp.arange(4.0).reshape(2, 2)
    trainer = tfz.Trainer(lambda m, x: m(x).sum(), model, optax.sgd(0.1))
    np.testing.assert_allclose(trainer.evaluate(lambda m, x: m(x), x), [[-1, -1], [1, 1]], 1e-4)
    assert not trainer.model.mean[...].any()


def test_a_frozen_python_number_reaches_the_loss_as_it_is():
    def loss(model):
        assert type(model["rate"]) is float
        return model["rate"] * model["w"]

    trainer = tfz.Trainer(loss, {"rate": 0.5, "w": 1.0}, optax.sgd(1.0), frozen="rate")
    trainer.step()
    assert trainer.model == {"rate": 0.5, "w": 0.5}


def test_a_pruned_model_replaces_the_old_one_without_a_compilation():
    loss = counted(total)
    trainer = make(optax.sgd(1.0, momentum=0.5), loss)
    trainer.step()
    model = trainer.model
    trainer.replace(model={**model, "table": model["table"].at[:2].set(8)})
    assert trainer.step() == 4 * 8 + 2
    assert trainer.model["table"][:, 0].tolist() == [8, 8 - 1.5, -1.5, 1]
    assert (loss.traces, trainer.steps) == (1, 2)


def test_under_a_new_model_an_unchanged_element_keeps_its_master():
    trainer = make(optax.sgd(1e-4), dtype=jnp.bfloat16)
    trainer.step()
    model = trainer.model
    trainer.replace(model={**model, "bias": model["bias"].at[0].set(0)})
    np.testing.assert_allclose(trainer.params["bias"], [0, 1 - 1e-4], rtol=1e-6)
    np.testing.assert_allclose(trainer.params["table"].values, 1 - 1e-4, rtol=1e-6)


def test_params_opt_state_and_state_are_replaced_without_a_compilation():
    loss = counted(lambda model, n: (n * total(model), n + 1))
    trainer = make(optax.sgd(1.0, momentum=0.5), loss, state=jnp.float32(1))
    trainer.step()
    params = jax.tree.map(jnp.zeros_like, trainer.params)
    moments = jax.tree.map(lambda x: 16 * x, trainer.opt_state)
    trainer.replace(params=params, opt_state=moments, state=jnp.float32(3))
    trainer.step()
    assert (trainer.model["bias"].tolist(), trainer.state, loss.traces) == ([-11, -11], 4, 1)
    assert (params["bias"].tolist(), moments[0].trace["bias"].tolist()) == ([0, 0], [16, 16])


@pytest.mark.sample(1)
@pytest.mark.parametrize(
    "new",
    [
        optax.sgd(0.25, momentum=0.5),
        optax.chain(optax.clip(10.0), optax.sgd(0.25, momentum=0.5)),
        optax.inject_hyperparams(optax.sgd)(0.25, momentum=0.5),
    ],
)
def test_a_new_rate_keeps_the_moments(new):
    trainer = make(optax.sgd(1.0, momentum=0.5))
    trainer.step()
    trainer.replace(optimizer=new)
    trainer.step()
    assert trainer.model["bias"].tolist() == [-0.25 * 1.5] * 2


def test_moments_that_a_new_optimiser_cannot_use_get_a_warning():
    trainer = make(optax.sgd(1.0, momentum=0.5))
    trainer.step()
    with pytest.warns(UserWarning, match="TraceState.*lost"):
        trainer.replace(optimizer=optax.adam(0.5))
    trainer.step()
    np.testing.assert_allclose(trainer.model["bias"], -0.5, rtol=1e-4)


def test_a_late_element_keeps_its_own_count_under_a_new_rate():
    trainer = make(optax.adam(1.0), trainable="table")
    trainer.fit(steps=100, progress=False)
    trainer.reselect()
    trainer.replace(optimizer=optax.adam(0.01))
    trainer.fit(steps=10, progress=False)
    np.testing.assert_allclose(trainer.model["bias"], 0.9, rtol=1e-4)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model": {"bias": jnp.ones(2), "power": 2}}, '"table"'),
        ({"model": {**make_model(), "table": jnp.ones((3, 2))}}, r'"table" is float32\[3, 2\]'),
        ({"model": {**make_model(), "bias": jnp.ones(2, int)}}, r'"bias" is int32.*cannot train'),
        ({"params": make_model()}, "does not belong"),
        ({"opt_state": optax.adam(1.0).init({"bias": jnp.ones(2)})}, "opt_state"),
        ({"state": 1.0}, "takes no `state`"),
    ],
)
def test_what_does_not_fit_is_refused_and_nothing_changes(change, message):
    trainer = make(optax.adam(1.0))
    with pytest.raises(ValueError, match=message):
        trainer.replace(optimizer=optax.adam(5.0), **change)
    trainer.step()
    np.testing.assert_allclose(trainer.model["bias"], 0, atol=1e-4)


@pytest.mark.parametrize(
    "change", [lambda t: t.reselect(), lambda t: t.replace(optimizer=optax.adam(1.0))]
)
@pytest.mark.parametrize("is_restored", [False, True])
def test_moments_that_were_given_before_the_first_step_are_kept(change, is_restored, tmp_path):
    trainer = make()
    trainer.replace(opt_state=jax.tree.map(jnp.ones_like, trainer.opt_state))
    if is_restored:
        trainer.save(tmp_path / "run")
        (trainer := make()).restore(tmp_path / "run")
    change(trainer)
    assert trainer.opt_state[0].mu["bias"].tolist() == [1, 1]


def test_an_optimiser_with_parameters_of_its_own_does_not_silently_undo_new_ones():
    trainer = tfz.Trainer(jnp.sum, jnp.zeros(2), optax.contrib.schedule_free_sgd(0.25))
    trainer.replace(model=jnp.full(2, 3.0))
    trainer.step()
    assert_close(trainer.model, jnp.full(2, 2.75))
    with pytest.warns(UserWarning, match=r"ScheduleFreeState\.z.*opt_state="):
        trainer.replace(params=jnp.zeros(2))


def test_new_params_in_the_middle_of_a_cycle_of_sam_get_a_warning():
    trainer = tfz.Trainer(jnp.sum, jnp.zeros(2), optax.contrib.sam(optax.sgd(1.0), optax.sgd(0.5)))
    trainer.fit(steps=2, progress=False)
    trainer.replace(params=jnp.full(2, 5.0))
    trainer.fit(steps=3, progress=False)
    assert trainer.model.tolist() == [4.5, 4.5]
    with pytest.warns(UserWarning, match=r"SAMState\.cache.*opt_state="):
        trainer.replace(params=jnp.zeros(2))


@dataclasses.dataclass
class Config:
    scale: float = 1.0


class PlainConfig:
    scale = 1.0

    def __call__(self):
        return self.scale


@pytest.mark.sample(2)
@pytest.mark.parametrize("config", [Config, PlainConfig, lambda: types.SimpleNamespace(scale=1.0)])
def test_a_config_that_was_changed_in_place_takes_effect_when_it_is_replaced(config):
    def loss(model):
        return model["w"] * model["config"].scale

    trainer = tfz.Trainer(loss, {"config": config(), "w": 3.0}, optax.sgd(1.0))
    assert (trainer.step(), trainer.evaluate(loss)) == (3, 2)
    model = trainer.model
    model["config"].scale = 10.0
    trainer.replace(model=model)
    assert (trainer.evaluate(loss), trainer.step(), trainer.model["w"]) == (20, 20, -8)


@pytest.mark.parametrize("every", [0, 1.5])
def test_callbacks_come_after_a_whole_number_of_steps(every):
    with pytest.raises((TypeError, ValueError), match="every"):
        make().fit(steps=2, callback=print, every=every)


def test_under_low_rank_a_new_model_points_to_params():
    trainer = make(trainable="table", via=tfz.low_rank("table", 1, in_axis=0, key=KEY))
    with pytest.raises(ValueError, match=r'(?s)"table".*params='):
        trainer.replace(model=trainer.model)


@pytest.mark.parametrize("name", ["model", "params", "optimizer", "opt_state", "state"])
def test_assignment_points_to_replace(name):
    with pytest.raises(AttributeError, match=rf"replace\({name}="):
        setattr(make(), name, None)


def test_a_model_put_in_inference_mode_is_used_by_the_next_step():
    x = jnp.ones(2)
    model = eqx.nn.Sequential([eqx.nn.Linear(2, 2, key=KEY), eqx.nn.Dropout(1 - 1e-7)])
    trainer = tfz.Trainer(lambda m: m(x, key=KEY).sum(), model, optax.adam(0.1))
    assert trainer.step() == 0
    trainer.replace(model=eqx.nn.inference_mode(trainer.model))
    assert trainer.step() == pytest.approx(float(model.layers[0](x).sum()), rel=1e-5)


def test_an_nnx_model_is_replaced_with_its_statistics_and_its_mode():
    x = jnp.arange(4.0).reshape(2, 2)
    model = nnx.BatchNorm(2, epsilon=0.0, rngs=nnx.Rngs(0))
    trainer = tfz.Trainer(lambda m: m(x).sum(), model, optax.sgd(0.0, momentum=0.5))
    trainer.step()
    model = trainer.model
    model.mean[...], model.var[...] = jnp.ones(2), jnp.full(2, 4.0)
    model.eval()
    trainer.replace(model=model)
    assert trainer.step() == trainer.step() == 1


@pytest.mark.sample(1)
@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit], ids=str)
def test_steering_keeps_shardings_on_a_mesh(axis_type):
    mesh, loss = sharded.make_mesh(axis_type), counted(sharded.loss)
    trainer, tokens = sharded.make_trainer(mesh, loss), sharded.put(sharded.TOKENS, mesh, "data")
    first, start = trainer.step(tokens), sharded.make_model(mesh)
    trainer.replace(model=jax.device_get(start))
    assert trainer.evaluate(sharded.loss, tokens) == pytest.approx(float(first), rel=1e-5)
    trainer.replace(params=jax.device_get(trainer.params))
    assert (trainer.step(tokens), loss.traces) == (first, 1)
    for name, leaf in trainer.model.items():
        assert leaf.sharding.is_equivalent_to(start[name].sharding, leaf.ndim)


DATA = pytest.mark.parametrize("batches", [None, [()] * 10, [(1,)] * 10], ids=["none", "()", "one"])


@DATA
@pytest.mark.parametrize("boolean", [bool, np.bool_, jnp.bool_])
def test_a_callback_runs_every_few_steps_of_this_call_and_may_stop_it(batches, boolean):
    trainer = tfz.Trainer(lambda w, *_: (w, {"w": w}), 0.0, optax.sgd(1.0), has_aux=True)
    trainer.step()
    seen = []

    def callback(own, result):
        seen.append((own.steps, float(own.model), float(result[1]["w"])))
        return boolean(len(seen) == 2)

    losses = trainer.fit(batches, 10, progress=False, callback=callback, every=3)
    assert seen == [(4, -4, -3), (7, -7, -6)]
    assert losses.tolist() == [-1, -2, -3, -4, -5, -6]


@pytest.mark.parametrize("answer", [1, "logged", jnp.float32(0.5), None])
def test_only_a_boolean_stops_a_fit(answer):
    assert len(make().fit(steps=3, progress=False, callback=lambda *_: answer)) == 3


@DATA
def test_a_callback_may_change_the_trainer(batches):
    trainer = tfz.Trainer(lambda w, *_: w, 0.0, optax.sgd(1.0))

    def callback(trainer, _):
        trainer.replace(optimizer=optax.sgd(10.0**trainer.steps))

    assert trainer.fit(batches, 3, False, callback).tolist() == [0, -1, -11]


@pytest.mark.default_codegen
def test_the_compiled_loop_equals_bare_steps_bit_for_bit():
    def loss(model, key):
        key, next_key = jax.random.split(key)
        return jnp.sum(jnp.sin(model["table"] * jax.random.normal(key, (4, 2)))), next_key

    looped, stepped = (make(loss=loss, state=KEY) for _ in "ab")
    assert_same_bits(
        looped.fit(steps=50, progress=False), jnp.stack([stepped.step() for _ in range(50)])
    )
    assert_same_bits((looped.model, looped.state), (stepped.model, stepped.state))


def test_sparse_training_compiles_once_and_keeps_the_global_count():
    rng, loss = np.random.default_rng(0), counted(jnp.sum)
    masks = [rng.permutation(64).reshape(8, 8) < 20 for _ in range(4)]
    trainer = tfz.Trainer(loss, jnp.zeros((8, 8)), optax.adam(0.1), trainable=masks[0])
    dense, optimizer = jnp.zeros((8, 8)), optax.adam(0.1)
    state = optimizer.init(dense)
    for mask in masks:
        trainer.reselect(trainable=mask, fresh=False)
        trainer.step()
        state = jax.tree.map(lambda x, mask=mask: x * mask if x.ndim else x, state)
        updates, state = optimizer.update(mask.astype(np.float32), state)
        dense += updates
    assert_close(trainer.model, dense)
    assert loss.traces == 1


@pytest.mark.sample(0)
def test_reselect_frees_the_old_compilation():
    class Witness:
        def __call__(self, _):
            pass

    witnesses = []

    def loss(model):
        witnesses.append(weakref.ref(witness := Witness()))
        jax.debug.callback(witness, 0)  # the compiled code keeps its callback alive
        return total(model)

    trainer = make(loss=loss)
    for stop in range(1, 5):
        trainer.reselect(trainable=tfz.path("table") & tfz.index[:stop])
        trainer.step()
    jax.effects_barrier()
    gc.collect()
    assert [witness() is None for witness in witnesses] == [True, True, True, False]
