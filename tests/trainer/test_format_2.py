"""Checkpoints with masters or rules, those that leave frozen values out, and saving in mid-run."""

import json
import os
import signal
import threading
import time
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from exact import assert_close, assert_same_bits
from flax import nnx
from safetensors import safe_open
from trainer import adapted, resumable

import treefreeze as tfz

WHOLE = pytest.mark.parametrize("whole", [True, False], ids=["whole", "partial"])


def contents(trainer):
    return trainer.model, trainer.params, jax.tree.leaves(trainer.opt_state), trainer.state


@pytest.fixture(scope="module")
def halfway():
    trainer = adapted.make()
    adapted.first_half(trainer)
    return trainer


@pytest.mark.default_codegen
@pytest.mark.sample(1)
@WHOLE
def test_a_resumed_run_equals_an_unbroken_one_bit_for_bit(whole, tmp_path):
    unbroken, resumed = adapted.make(), adapted.make()
    adapted.first_half(unbroken)
    unbroken.save(tmp_path / "run", whole=whole)
    resumed.restore(tmp_path / "run")
    resumed.save(tmp_path / "again", whole=whole)
    (resumed := adapted.make()).restore(tmp_path / "again")
    assert_same_bits(resumed.fit(steps=3, progress=False), unbroken.fit(steps=3, progress=False))
    assert_same_bits(contents(resumed), contents(unbroken))


@pytest.mark.sample(1)
@pytest.mark.parametrize("name", ["format-2-run", "format-2-partial-run"])
def test_a_checkpoint_of_format_2_still_goes_on(name, halfway):
    # The fixtures are `adapted.make()` after `first_half`. Never write them again.
    restored = adapted.make()
    restored.restore(Path(__file__).with_name(f"{name}.safetensors"))
    assert (restored.selection, restored.steps, restored.state) == (halfway.selection, 4, 4)
    assert_close(contents(restored)[1:], contents(halfway)[1:], 1e-2)
    assert restored.step() == pytest.approx(float(halfway.evaluate(adapted.loss, 0)[0]), rel=1e-2)


def test_the_narrow_moments_of_format_1_are_widened():
    trainer = resumable.make()
    trainer.restore(Path(__file__).with_name("format-1-run.safetensors"))
    moment = trainer.opt_state[0].mu["bias"]
    assert (moment.dtype, moment.all(), trainer.model["bias"].dtype) == (
        jnp.float32,
        True,
        jnp.bfloat16,
    )


def test_only_a_file_that_needs_format_2_has_it_and_its_model_loads(halfway, tmp_path):
    plain = tfz.Trainer(jnp.sum, jnp.ones(2), optax.sgd(1.0))
    for trainer, whole, version in (plain, True, "1"), (plain, False, "2"), (halfway, True, "2"):
        trainer.save(tmp_path / "run", whole)
        with safe_open(tmp_path / "run", "np") as file:
            assert file.metadata()["treefreeze.format"] == version
    loaded = tfz.load(tmp_path / "run", {"model": halfway.model}, strict=False, require=True)
    assert_same_bits(loaded["model"], halfway.model)


def test_a_partial_file_is_as_small_as_what_trains(tmp_path):
    model = {"bias": jnp.ones(100), "table": jnp.ones((1000, 100)), "weight": jnp.ones((100, 100))}
    trainable = tfz.path("bias") | (tfz.path("table") & tfz.index[:2])
    trainer = tfz.Trainer(lambda m: m["bias"].sum(), model, optax.adam(1.0), trainable=trainable)
    trainer.save(tmp_path / "run", whole=False)
    assert os.path.getsize(tmp_path / "run") < 3 * 300 * 4 + 2500


@pytest.mark.parametrize("name", ["frozen", "matrix", "table"])
def test_a_partial_file_refuses_other_frozen_values(name, halfway, tmp_path):
    halfway.save(tmp_path / "run", whole=False)
    model = adapted.make_model()
    model[name] = model[name].at[-1, -1].add(1)
    trainer = adapted.make(model)
    with pytest.raises(ValueError, match=f'checksum differs for "{name}"'):
        trainer.restore(tmp_path / "run")
    assert trainer.steps == 0


def test_a_partial_file_has_what_was_replaced_and_the_statistics_that_ran(tmp_path):
    def make():
        model = nnx.Sequential(
            nnx.Linear(2, 2, rngs=nnx.Rngs(0)), nnx.BatchNorm(2, rngs=nnx.Rngs(0))
        )
        return tfz.Trainer(lambda m: m(jnp.eye(2)).sum(), model, optax.sgd(1.0), frozen="layers.0")

    trainer, twin = make(), make()
    trainer.step()
    model = trainer.model
    model.layers[0].kernel[0, 0] = 0
    trainer.replace(model=model)
    trainer.save(tmp_path / "run", whole=False)
    twin.restore(tmp_path / "run")
    assert_same_bits(jax.tree.leaves(twin.model), jax.tree.leaves(model))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"via": adapted.rules(rank=2)}, "(?s)rank 1.*rank 2.*same `via`"),
        ({"via": adapted.rules()[:-1]}, "(?s)bounded.*same `via`"),
        ({"via": adapted.rules(1, jnp.square, jnp.sqrt)}, 'another `mapped` for "noise"'),
        ({"masters": False}, "masters=True"),
    ],
)
def test_a_trainer_that_would_misread_the_file_refuses_it(options, message, halfway, tmp_path):
    halfway.save(tmp_path / "run")
    with pytest.raises(ValueError, match=message):
        adapted.make(**options).restore(tmp_path / "run")


def counter():
    """After `n` steps, every weight and the state are `n`."""
    model = [jnp.zeros(size) for size in (2000, 3, 3)]

    def loss(model, n, *_):
        return -sum(map(jnp.sum, model)), n + 1

    return tfz.Trainer(loss, model, optax.sgd(1.0, momentum=0.0), state=jnp.int32(0))


def assert_each_is_one_step(files):
    reader, seen = counter(), set()
    for file in files:
        reader.restore(file)
        assert {*np.concatenate(reader.model).tolist(), int(reader.state)} == {reader.steps}
        seen.add(reader.steps)
    assert len(seen) > 1


def stream(finished):
    deadline = time.monotonic() + 120
    while not finished() and time.monotonic() < deadline:
        yield (0,)


def test_another_thread_saves_whole_steps(tmp_path):
    trainer, files = counter(), [tmp_path / str(i) for i in range(15)]
    trainer.step(0)
    thread = threading.Thread(target=lambda: list(map(trainer.save, files)))
    thread.start()
    trainer.fit(stream(lambda: not thread.is_alive()), progress=False)
    assert_each_is_one_step(files)


@pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="needs interval timers")
def test_a_signal_handler_saves_whole_steps(tmp_path):
    trainer, files = counter(), []
    trainer.step(0)

    def handler(*_):
        trainer.save(file := tmp_path / str(len(files)))
        files.append(file)
        if len(files) < 15:
            signal.setitimer(signal.ITIMER_REAL, 0.002)

    before = signal.signal(signal.SIGALRM, handler)
    try:
        signal.setitimer(signal.ITIMER_REAL, 0.002)
        trainer.fit(stream(lambda: len(files) == 15), progress=False)
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, before)
    assert_each_is_one_step(files)


def descending(via, dtype=jnp.float32):
    return tfz.Trainer(lambda w: w.sum(), jnp.zeros((2, 2), dtype), optax.sgd(1.0), via=via)


@pytest.mark.parametrize(
    "rule",
    [lambda spec: tfz.bounded(spec, -5), lambda spec: tfz.tied(spec, ~spec)],
    ids=["bounded", "tied"],
)
def test_a_rule_on_rows_is_not_taken_for_one_on_columns(rule, tmp_path):
    descending(rule(tfz.index[:, :1])).save(tmp_path / "run")
    with pytest.raises(ValueError, match=r"(?s)other rules.*the root.*other elements"):
        descending(rule(tfz.index[:1])).restore(tmp_path / "run")


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
@pytest.mark.parametrize(("low", "restored", "stepped"), [(-1, -1, -1), (-9, -3, -4)])
def test_the_limits_of_the_trainer_apply_after_restore(low, restored, stepped, dtype, tmp_path):
    saved, trainer = (descending(tfz.bounded(True, x), dtype) for x in (-3, low))
    saved.fit(steps=4, progress=False)
    saved.save(tmp_path / "run")
    trainer.restore(tmp_path / "run")
    assert (trainer.model == restored).all()
    trainer.step()
    assert (trainer.params == stepped).all()


def test_the_text_by_which_files_compare_their_rules_never_changes(tmp_path):
    model = {"a\n": 0.0, "b": 0.0, "c": 0.0}
    tfz.Trainer(len, model, optax.sgd(1.0), via=tfz.bounded(True, 0)).save(tmp_path / "run")
    with safe_open(tmp_path / "run", "np") as file:
        rules = json.loads(file.metadata()["treefreeze.trainer"])["rules"]
    assert rules == ['bounded("a\\n", "b" and 1 more) #5ab49e15']  # as format 2 first wrote it
