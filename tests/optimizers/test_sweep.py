"""Every optimiser of Optax, through a step, a checkpoint and `reselect`.

Each equals plain Optax on a model that is split by hand, or says what it cannot do.
"""

import inspect
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from exact import assert_close, assert_same_bits
from optax import contrib

import treefreeze as tfz

RATE = 0.05
ADAM = optax.adam(RATE)
# After `reselect` these go on for old elements, and start afresh for new ones, without a word.
CARRIED = """
    adabelief adadelta adagrad adam adamax adamaxw adamw adan amsgrad fromage lamb lars lion nadam
    nadamw noisy_sgd polyak_sgd radam rmsprop rprop sgd sign_sgd signum yogi acprop adopt cocob muon
    simplified_ademamix accumulating averaged conditional skipping zeroing real_and_imaginary
"""
# These have state that is not one value for each element, so they warn.
RESTARTED = "adafactor lbfgs novograd sm3 galore flattened mechanized"
# These keep a number for the whole run, which new elements cannot have afresh, so they warn.
SHARED = """
    optimistic_adam_v2 optimistic_gradient_descent ademamix dadapt_adamw dog dowg madgrad momo
    momo_adam prodigy schedule_free_adamw schedule_free_sgd sam
"""
WITH_EXTRA_ARGUMENTS = "sophia plateau opaque_sam"
EVERY_OPTIMISER = " ".join([CARRIED, RESTARTED, SHARED, WITH_EXTRA_ARGUMENTS]).split()
MADE = {
    "accumulating": lambda: optax.MultiSteps(ADAM, 3),
    "averaged": lambda: optax.chain(optax.apply_every(3), ADAM, optax.ema(0.5)),
    "conditional": lambda: optax.conditionally_mask(ADAM, lambda step: step >= 0),
    "flattened": lambda: optax.flatten(ADAM),
    "mechanized": lambda: contrib.mechanize(ADAM),
    "noisy_sgd": lambda: optax.noisy_sgd(RATE, key=0),
    "opaque_sam": lambda: contrib.sam(ADAM, optax.sgd(0.1), opaque_mode=True),
    "plateau": lambda: optax.chain(ADAM, contrib.reduce_on_plateau()),
    "real_and_imaginary": lambda: contrib.split_real_and_imaginary(ADAM),
    "sam": lambda: contrib.sam(ADAM, optax.sgd(0.1)),
    "skipping": lambda: optax.apply_if_finite(ADAM, 1),
    "zeroing": lambda: optax.chain(optax.zero_nans(), ADAM),
}
STEPS = 3
MODEL = {
    "late": np.linspace(0.1, 0.3, 2, dtype=np.float32),
    "never": np.float32(0.5),
    "rows": np.linspace(0.2, 0.9, 12, dtype=np.float32).reshape(4, 3),
}
ROWS = tfz.path("rows") & tfz.index[:2]


def make(name, rate=RATE):
    if name in MADE:
        return MADE[name]()
    if not (maker := getattr(contrib, name, None) or getattr(optax, name, None)):
        pytest.skip(f"This Optax has no {name}.")
    return maker(rate)


def loss(model):
    return sum(jnp.sum(1 + jnp.cos(3 * leaf)) for leaf in jax.tree.leaves(model))


def by_hand(name, params, state=None, offset=0.0):
    """Plain Optax. `offset` is what the frozen elements add to the loss."""
    optimizer = optax.with_extra_args_support(make(name))

    def objective(params):
        return loss(params) + offset

    def step(carry, _):
        params, state = carry
        value, grads = jax.value_and_grad(objective)(params)
        extras = {"value": value, "grad": grads, "value_fn": objective, "obj_fn": objective}
        if name.endswith("sam"):
            extras = {"grad_fn": lambda params, _: jax.grad(objective)(params)}
        elif name == "lbfgs":
            del extras["obj_fn"]
        elif name == "accumulating":
            extras = {}
        updates, state = optimizer.update(grads, state, params, **extras)
        return (optax.apply_updates(params, updates), state), None

    carry = params, optimizer.init(params) if state is None else state
    step = jax.jit(step)
    for _ in range(STEPS):
        carry, _ = step(carry, None)
    return carry


def trained(model):
    return {"rows": model["rows"][:2]}


@pytest.mark.parametrize("name", EVERY_OPTIMISER)
def test_each_optimiser_traces_a_step_with_the_state_of_the_trained_rows_alone(name):
    trainer = tfz.Trainer(loss, MODEL, make(name), trainable=ROWS)
    trainer.lower()
    expected = jax.eval_shape(make(name).init, trained(MODEL))
    assert list(map(np.shape, jax.tree.leaves(trainer.opt_state))) == [
        leaf.shape for leaf in jax.tree.leaves(expected)
    ]


@pytest.mark.sample("adamw", "adafactor", "sam", "opaque_sam")
@pytest.mark.parametrize("name", EVERY_OPTIMISER)
def test_an_optimiser_equals_plain_optax_or_says_why_not(name, tmp_path):
    model = jax.device_put(MODEL)
    trainer = tfz.Trainer(loss, model, make(name), trainable=ROWS)
    trainer.fit(steps=1, progress=False)
    trainer.save(tmp_path / "run")
    trainer.fit(steps=STEPS - 1, progress=False)
    unbroken = trainer.model
    offset = float(loss(MODEL) - loss(trained(MODEL)))
    expected, state = by_hand(name, trained(model), offset=offset)
    assert_close(trained(unbroken), expected)
    assert np.any(unbroken["rows"] != MODEL["rows"])
    trainer.restore(tmp_path / "run")
    trainer.fit(steps=STEPS - 1, progress=False)
    assert_same_bits(trainer.model, unbroken)

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        trainer.reselect(trainable=ROWS | "late")
    said = " ".join(str(warning.message) for warning in caught)
    assert ("restarts" in said) == (name in RESTARTED.split())
    assert ("for the whole run" in said) == (name in SHARED.split())
    trainer.fit(steps=STEPS, progress=False)
    assert trainer.skipped == 0
    if name in CARRIED.split():
        late = {"late": model["late"]}
        if name in ("noisy_sgd", "polyak_sgd"):  # These have no moments, but couple the leaves.
            expected = by_hand(name, late | expected, state, offset - float(loss(late)))[0]
        else:
            expected = by_hand(name, expected, state)[0] | by_hand(name, late)[0]
        assert_close({"late": trainer.model["late"]} | trained(trainer.model), expected, 1e-4)


@pytest.mark.sample(1)
@pytest.mark.parametrize("size", [2, 3])
def test_flattened_moments_never_pass_to_another_leaf(size):
    model = {"a": jnp.zeros(2), "b": jnp.zeros(size)}
    trainer = tfz.Trainer(
        lambda m: m["a"].sum() - m["b"].sum(), model, optax.flatten(optax.adam(0.1)), trainable="a"
    )
    trainer.fit(steps=1000, progress=False)
    with pytest.warns(UserWarning, match="restarts"):
        trainer.reselect(trainable="b")
    trainer.fit(steps=5, progress=False)
    np.testing.assert_allclose(trainer.model["b"], 0.5, rtol=1e-3)


@pytest.mark.sample(1)
@pytest.mark.parametrize("name", ["momo", "madgrad", "prodigy"])
def test_an_optimiser_that_reads_its_own_schedule_warns_that_it_starts_again(name):
    trainer = tfz.Trainer(
        loss, MODEL, make(name, optax.linear_schedule(RATE, 0, 2)), trainable=ROWS
    )
    trainer.fit(steps=3, progress=False)
    with pytest.warns(UserWarning, match="schedule"):
        trainer.reselect()


@pytest.mark.sample(1)
@pytest.mark.parametrize("name", ["galore", "sophia", "opaque_sam"])
def test_optimisers_with_special_needs_work_in_filter_optimizer(name):
    optimizer, model = tfz.filter_optimizer(make(name), trainable=ROWS), jax.device_put(MODEL)
    extras = {"grad_fn": lambda m, _: jax.grad(loss)(m)} if "sam" in name else {"obj_fn": loss}

    @jax.jit
    def step(model, state):
        updates, state = optimizer.update(jax.grad(loss)(model), state, model, **extras)
        return tfz.apply_updates(model, updates), state

    expected, state = by_hand(name, trained(model))[0], optimizer.init(model)
    for _ in range(STEPS):
        model, state = step(model, state)
    assert_close(trained(model), expected)


@pytest.mark.filterwarnings('ignore:"seed" is deprecated')  # Optax 0.2.6 warns of its own call
def test_an_update_that_has_lost_an_axis_is_refused():
    seed = "key" if "key" in inspect.signature(contrib.dpsgd).parameters else "seed"
    trainer = tfz.Trainer(jnp.sum, jnp.ones(4), contrib.dpsgd(0.1, 1.0, 0.0, **{seed: 0}))
    with pytest.raises(ValueError, match=r"shape \(4,\).*dpsgd"):
        trainer.step()
    assert_same_bits(trainer.model, jnp.ones(4))


@pytest.mark.parametrize("other", [optax.yogi, optax.adamax, optax.lion, optax.sgd])
def test_a_checkpoint_of_adam_is_refused_by_another_optimiser(other, tmp_path):
    tfz.Trainer(loss, MODEL, ADAM).save(tmp_path / "run")
    with pytest.raises(ValueError, match="same kind of optimizer"):
        tfz.Trainer(loss, MODEL, other(RATE)).restore(tmp_path / "run")


def test_an_injected_rate_is_restored_and_replace_changes_it(tmp_path):
    injected = optax.inject_hyperparams(optax.adam)
    first, second = (tfz.Trainer(jnp.sum, jnp.zeros(1), injected(rate)) for rate in (1.0, 0.01))
    first.step()
    first.save(tmp_path / "run")
    second.restore(tmp_path / "run")
    assert second.opt_state.hyperparams["learning_rate"] == 1
    second.replace(optimizer=injected(0.01))
    second.step()
    np.testing.assert_allclose(second.model, -1.01, rtol=1e-4)
    assert second.opt_state.inner_state[0].count == 2


def test_lookahead_is_sent_to_a_loop_of_your_own():
    with pytest.raises(ValueError, match="LookaheadParams"):
        tfz.Trainer(loss, MODEL, optax.lookahead(ADAM, 2, 0.5))
