"""The loop around `step`: batches, interrupts and the progress display."""

import collections
import concurrent.futures
import gc
import itertools
import signal

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import treefreeze as tfz


@pytest.fixture(autouse=True)
def ctrl_c_raises():
    """A process that was started in the background ignores SIGINT."""
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous)


def halving(loss=lambda w, *batch: w**2):
    return tfz.Trainer(loss, 8.0, optax.sgd(0.25))


def test_fit_returns_the_loss_before_each_step():
    assert halving().fit(steps=3, progress=False).tolist() == [64, 16, 4]
    assert halving().fit([], progress=False).shape == (0,)


def test_with_aux_only_the_losses_are_returned():
    trainer = tfz.Trainer(lambda w: (w**2, "aux"), 8.0, optax.sgd(0.25), has_aux=True)
    assert trainer.fit(steps=2, progress=False).tolist() == [64, 16]


def test_steps_takes_no_batch_too_many():
    batches = iter(np.arange(5.0))
    assert len(halving().fit(batches, steps=2, progress=False)) == 2
    assert next(batches) == 2
    assert len(halving().fit(batches, steps=9, progress=False)) == 2


def test_tuples_are_spread_and_other_batches_are_not():
    pair = collections.namedtuple("Pair", "x y")(np.float32(2), np.float32(3))
    for loss, batch in [
        (lambda w, x, y: w * x + y, tuple(pair)),
        (lambda w, x, y: w * x + y, pair),
        (lambda w, b: w * b.x + b.y, pair),
        (lambda w, b: w * b["x"] + b["y"], pair._asdict()),
        (lambda w, b: w * b[0] + b[1], list(pair)),
    ]:
        assert halving(loss).fit([batch], progress=False).tolist() == [19]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((), "`steps`"),
        ((100,), r"fit\(steps=n\)"),
        (({"x": 1},), "repeat"),
        ((None, -1), "negative"),
    ],
)
def test_wrong_arguments_get_the_right_ones(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        halving().fit(*arguments)


def test_ctrl_c_during_a_step_lets_that_step_finish():
    def interrupted(w, now):
        if now:
            signal.raise_signal(signal.SIGINT)
        return w**2

    trainer, handler = halving(interrupted), signal.getsignal(signal.SIGINT)
    with pytest.raises(KeyboardInterrupt):
        trainer.fit([False, True, False], progress=False)
    assert (trainer.steps, trainer.model) == (2, 2)
    assert trainer.step(False) == 4
    assert signal.getsignal(signal.SIGINT) is handler


@pytest.mark.parametrize("presses", [1, 2])
def test_ctrl_c_waits_for_a_bare_step_unless_it_is_pressed_again(presses):
    def interrupted(w):
        for _ in range(presses):
            signal.raise_signal(signal.SIGINT)
        return w**2

    trainer, handler = halving(interrupted), signal.getsignal(signal.SIGINT)
    with pytest.raises(KeyboardInterrupt):
        trainer.step()
    assert (trainer.steps, trainer.model) == ((1, 4) if presses == 1 else (0, 8))
    assert signal.getsignal(signal.SIGINT) is handler


def test_a_trainer_works_in_another_thread():
    with concurrent.futures.ThreadPoolExecutor() as pool:
        assert pool.submit(halving().step).result() == 64


def test_an_interrupt_while_loading_data_leaves_the_trainer_usable():
    def batches():
        yield jnp.ones(())
        raise KeyboardInterrupt

    trainer = halving()
    with pytest.raises(KeyboardInterrupt):
        trainer.fit(batches())
    assert trainer.step(jnp.ones(())) == 16


def test_a_generator_may_reselect():
    trainer = tfz.Trainer(lambda m: m[0] + m[1], [0.0, 0.0], optax.sgd(1.0), trainable="0")

    def batches():
        yield ()
        trainer.reselect()
        yield ()

    trainer.fit(batches(), progress=False)
    assert trainer.model == [-2, -1]


def test_a_log_file_gets_a_plain_line(capsys, monkeypatch):
    monkeypatch.setenv("TTY_COMPATIBLE", "0")
    halving().fit(itertools.repeat(()), steps=4)
    out, err = capsys.readouterr()
    assert not out
    assert err.splitlines()[-1].startswith("step 4/4  loss 1  ")
    assert "\r" not in err
    assert "\x1b" not in err


def test_a_terminal_gets_a_bar(capsys, monkeypatch):
    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    monkeypatch.setenv("FORCE_COLOR", "1")  # the same, to Rich 13
    monkeypatch.setenv("TERM", "xterm")
    halving().fit(steps=4)
    err = capsys.readouterr().err
    assert all(part in err for part in ("━", "4/4", "loss 1"))


def test_a_notebook_gets_one_line_that_rewrites_itself(capsys, monkeypatch):
    shell = type("ZMQInteractiveShell", (), {})()
    monkeypatch.setattr("builtins.get_ipython", lambda: shell, raising=False)
    halving().fit(steps=4)
    out, err = capsys.readouterr()
    assert not err
    assert out.count("\n") == 1
    assert "step 4/4  loss 1" in out.split("\r")[-1]


def test_without_progress_nothing_is_printed(capsys):
    halving().fit(steps=2, progress=False)
    assert capsys.readouterr() == ("", "")


def slowly(loss):
    """The same loss, with enough work that the device is still at it when `step` returns."""

    def slow(w, x):
        work = jax.lax.fori_loop(0, 4, lambda _, a: jnp.tanh(a @ a), jnp.full((256, 256), w))
        return loss(w, x + 0 * jax.lax.stop_gradient(work[0, 0]))

    return slow


def test_a_loader_may_refill_one_numpy_buffer():
    memory = np.empty(200_016, np.float32)
    buffer = memory[-memory.ctypes.data % 64 // 4 :][:200_000]  # JAX shares an aligned one

    def batches():
        for i in range(20):
            buffer[:] = i
            yield buffer

    trainer = tfz.Trainer(slowly(lambda w, x: w * x.mean()), 0.0, optax.sgd(1.0))
    trainer.fit(batches(), progress=False)
    assert trainer.model == pytest.approx(-190, abs=1e-3)


def test_a_batch_is_loaded_while_the_step_before_it_runs():
    def batches():
        while trainer.steps < 200 and trainer.params.is_ready():
            yield jnp.float32(1)

    trainer = tfz.Trainer(slowly(lambda w, x: w * x), 0.0, optax.sgd(1.0))
    jax.block_until_ready(trainer.params)
    assert 0 < len(trainer.fit(batches(), progress=False)) < 200


@pytest.mark.parametrize("pace", [slowly, lambda loss: loss], ids=["slow", "quick"])
def test_a_batch_that_was_drawn_during_a_refused_step_starts_the_next_fit(pace):
    trainer = tfz.Trainer(pace(lambda w, x: w * x), 0.0, optax.sgd(1.0))
    batches = iter(np.float32([1, np.nan, 10, 100]))
    with pytest.warns(RuntimeWarning, match="step 2 "):
        trainer.fit(batches, progress=False)
    assert trainer.model == -1
    trainer.fit(np.float32([1000]), progress=False)
    assert len(trainer.fit(batches, steps=1, progress=False)) == 1
    assert len(trainer.fit(batches, progress=False)) == 1
    assert trainer.model == -1111


class Epochs:
    """A loader that is its own iterator, and starts again whenever it is asked for one."""

    epoch = 0

    def __iter__(self):
        self.epoch, self.left = self.epoch + 1, [1, np.nan, 10] if self.epoch == 0 else [100]
        return self

    def __next__(self):
        if not self.left:
            raise StopIteration
        return np.float32(self.left.pop(0))


def test_a_loader_that_restarts_is_started_once_in_each_fit_and_owes_no_batch():
    trainer, loader = tfz.Trainer(slowly(lambda w, x: w * x), 0.0, optax.sgd(1.0)), Epochs()
    with pytest.warns(RuntimeWarning, match="step 2 "):
        trainer.fit(loader, progress=False)
    trainer.fit(loader, progress=False)
    assert (loader.epoch, trainer.model) == (2, -101)


def test_a_generator_stays_open_after_fit_until_it_is_dropped():
    def generate():
        try:
            yield from np.float32([1, 1, np.nan, 1, 1])
        finally:
            closed.append(True)

    trainer = tfz.Trainer(slowly(lambda w, x: w * x), 0.0, optax.sgd(1.0))
    batches, closed = generate(), []
    trainer.fit(batches, steps=1, progress=False)
    with pytest.warns(RuntimeWarning, match="step 3 "):
        trainer.fit(batches, progress=False)
    assert not closed
    del batches
    gc.collect()
    assert closed
