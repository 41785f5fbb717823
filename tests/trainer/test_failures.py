"""Errors that come after `step` has returned, and signals at any moment."""

import contextlib
import signal

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import treefreeze as tfz

NEEDS_TIMERS = pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="needs interval timers")


@pytest.fixture
def handlers():
    """Installs signal handlers until the end of the test."""
    before = {}

    def install(number, handler):
        before.setdefault(number, signal.signal(number, handler))

    install(signal.SIGINT, signal.default_int_handler)  # ignored in a background process
    yield install
    for number, handler in before.items():
        signal.signal(number, handler)


def late_failure():
    """A batch that the device is still computing, and for which it will run out of memory.

    A callback that raises would not do, since newer JAX waits for those on a CPU.
    """
    slow = jax.jit(lambda w: jax.lax.fori_loop(0, 60, lambda _, w: jnp.tanh(w @ w), w)[0, 0])
    vast = jax.jit(lambda x: (jnp.full((4, 2), x), jnp.full((2**30, 2**25), x)))
    failing = vast.lower(jnp.ones(())).compile()
    return failing(slow(jnp.ones((512, 512))))[0]


def normalised(model, x):
    return jnp.sum(model(x) * x)


USES = {
    "nothing": None,
    "model": lambda trainer: trainer.model,
    "skipped": lambda trainer: trainer.skipped,
    "fit": lambda trainer: trainer.fit([jnp.ones((4, 2))] * 2, progress=False),
    "reselect": lambda trainer: trainer.reselect(),
}


@pytest.mark.sample("nothing-True", "fit-False")
@pytest.mark.parametrize("check_finite", [True, False])
@pytest.mark.parametrize("use", USES)
def test_a_step_that_fails_after_it_has_returned_is_restored(use, check_finite, tmp_path):
    model, x = nnx.BatchNorm(2, rngs=nnx.Rngs(0)), jnp.arange(8.0).reshape(4, 2)
    trainer = tfz.Trainer(normalised, model, optax.adam(0.1), check_finite=check_finite)
    trainer.step(x)
    trainer.save(tmp_path / "run")
    expected, mean = trainer.step(x), trainer.model.mean[...]
    trainer.step(x).block_until_ready()
    with contextlib.suppress(RuntimeError):  # On a busy machine, the failure may come first.
        trainer.step(late_failure())
    for _ in range(2 * (use != "nothing")):
        with pytest.raises(RuntimeError, match=r"(?s)memory.*restore"):
            USES[use](trainer)
    trainer.restore(tmp_path / "run")
    assert (trainer.step(x), trainer.steps) == (expected, 2)
    np.testing.assert_array_equal(trainer.model.mean[...], mean)


class AlarmError(BaseException):
    """Not an `Exception`, which the checks of annotations would turn into one of their own."""


@NEEDS_TIMERS
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")  # in a GC callback
def test_a_handler_that_raises_at_any_moment_loses_no_step_and_no_handler(handlers):
    def alarm(*_):
        rung.append(True)
        raise AlarmError

    def steps_until_the_alarm(seconds):
        signal.setitimer(signal.ITIMER_REAL, seconds)
        while not rung:
            trainer.step(x)

    trainer, x = tfz.Trainer(lambda w, x: w * x, 0.0, optax.sgd(1.0)), jnp.ones(())
    trainer.step(x)
    own = {signal.SIGINT: signal.default_int_handler, signal.SIGALRM: alarm, signal.SIGPROF: print}
    for number, handler in own.items():
        handlers(number, handler)
    for seconds in np.random.default_rng(0).uniform(1e-5, 3e-4, 1000):
        rung = []
        with contextlib.suppress(AlarmError):
            steps_until_the_alarm(seconds)
        assert {number: signal.getsignal(number) for number in own} == own
    assert trainer.model == -trainer.steps


@pytest.mark.parametrize("order", [1, -1])
def test_each_signal_of_a_step_gets_its_handler_even_if_another_raises(order, handlers):
    def interrupted(w):
        for number in (signal.SIGINT, signal.SIGTERM)[::order]:
            signal.raise_signal(number)
        return w

    trainer, seen = tfz.Trainer(interrupted, 0.0, optax.sgd(1.0)), []
    handlers(signal.SIGTERM, lambda *_: seen.append(trainer.model))
    with pytest.raises(KeyboardInterrupt):
        trainer.step()
    assert seen == [-1]


def test_a_loss_may_not_read_its_trainer():
    trainer = tfz.Trainer(lambda w, reads: w * (trainer.model if reads else 1), 0.0, optax.sgd(1.0))
    with pytest.raises(RuntimeError, match="middle of a step"):
        trainer.step(True)
    trainer.step(False)
    assert (trainer.model, trainer.steps) == (-1, 1)
