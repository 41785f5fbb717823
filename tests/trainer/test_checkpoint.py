"""`Trainer.save` and `restore`."""

import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from trainer import resumable

import treefreeze as tfz


def contents(trainer):
    trees = trainer.model, trainer.opt_state, jax.random.key_data(trainer.state["key"])
    arrays = [leaf for leaf in jax.tree.leaves(trees) if not callable(leaf)]
    return [np.asarray(x).tobytes() for x in arrays], trainer.selection, trainer.steps


@pytest.mark.sample(0)
def test_a_run_continued_in_a_new_process_equals_an_unbroken_one(tmp_path):
    unbroken = resumable.make()
    resumable.first_half(unbroken)
    unbroken.save(tmp_path / "half")
    resumable.second_half(unbroken)
    script = [sys.executable, resumable.__file__, tmp_path / "half", tmp_path / "whole"]
    subprocess.run(script, check=True, timeout=600)
    continued = resumable.make(start=2.0)
    continued.restore(tmp_path / "whole")
    assert contents(continued) == contents(unbroken)
    assert continued.state["n"] == continued.steps == 8


def test_a_checkpoint_of_format_1_still_goes_on():
    # The fixture is `resumable.make()` after `first_half`. Never write it again.
    restored, unbroken = resumable.make(start=2.0), resumable.make()
    restored.restore(Path(__file__).with_name("format-1-run.safetensors"))
    resumable.first_half(unbroken)
    assert (restored.selection, restored.steps) == (unbroken.selection, 4)
    restored.fit(steps=2, progress=False), unbroken.fit(steps=2, progress=False)
    np.testing.assert_allclose(restored.model["table"], unbroken.model["table"], atol=1e-3)


def test_an_earlier_checkpoint_rewinds_the_same_trainer(tmp_path):
    trainer = resumable.make()
    trainer.save(tmp_path / "start")
    resumable.first_half(trainer)
    expected = contents(trainer)
    trainer.restore(tmp_path / "start")
    resumable.first_half(trainer)
    assert contents(trainer) == expected


@pytest.mark.parametrize(
    ("start", "dtype"),
    [(jnp.zeros((), jnp.bfloat16), jnp.float32), (0, jnp.float32), (0.0, jnp.bfloat16)],
)
def test_state_whose_dtype_the_first_step_changed_is_restored(start, dtype, tmp_path):
    def loss(w, total):
        return jnp.sum(w**2), (total + jnp.float32(0.1)).astype(dtype)

    trainer, twin = (tfz.Trainer(loss, jnp.ones(2), optax.sgd(0.1), state=start) for _ in "ab")
    trainer.save(tmp_path / "start")
    trainer.step()
    trainer.save(tmp_path / "run")
    twin.restore(tmp_path / "run")
    trainer.restore(tmp_path / "start")
    assert twin.state.tobytes() == np.asarray(0.1, dtype).tobytes()
    assert (trainer.state, trainer.state.dtype) == (0, jnp.asarray(start).dtype)


@pytest.mark.parametrize("saved_weak", [True, False])
def test_a_frozen_leaf_is_restored_as_weakly_or_strongly_typed_as_it_was(saved_weak, tmp_path):
    def make(weak):
        model = {"scale": jnp.asarray(0.37, None if weak else "float32"), "w": jnp.bfloat16(3)}
        return tfz.Trainer(lambda m: m["w"] * m["scale"], model, optax.sgd(0.1), frozen="scale")

    saved, restored = make(saved_weak), make(not saved_weak)
    saved.save(tmp_path / "run")
    restored.restore(tmp_path / "run")
    assert restored.step().tobytes() == saved.step().tobytes()


def test_load_reads_the_model_out_of_a_checkpoint(tmp_path):
    trainer = resumable.make()
    trainer.step()
    trainer.save(tmp_path / "run")
    like = {"model": resumable.make(start=2.0).model}
    loaded = tfz.load(tmp_path / "run", like, strict=False, require=True)["model"]
    assert loaded["table"].tobytes() == trainer.model["table"].tobytes()


def test_a_file_of_another_run_is_refused_and_nothing_changes(tmp_path):
    trainer = resumable.make()
    before = contents(trainer)
    resumable.make(optimizer=optax.sgd(0.1, momentum=0.9)).save(tmp_path / "optimizer")
    tfz.Trainer(jnp.sum, jnp.ones(2), optax.sgd(0.1)).save(tmp_path / "model")
    tfz.save(tmp_path / "weights", trainer.model)
    (tmp_path / "cut").write_bytes((tmp_path / "model").read_bytes()[:-3])
    for name, message in {
        "optimizer": r"Not in the file: .*mu",
        "model": r'Not in the file: "model.bias"',
        "weights": "not written by Trainer.save",
        "cut": "cut short",
    }.items():
        with pytest.raises(ValueError, match=message) as caught:
            trainer.restore(tmp_path / name)
        assert str(tmp_path / name) in str(caught.value)
    assert contents(trainer) == before
