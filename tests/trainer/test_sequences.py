"""Any sequence of calls on a trainer equals the same on a few lines of NumPy."""

import copy
import dataclasses
import tempfile
from pathlib import Path

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st
from strategies import examples

import treefreeze as tfz

SHAPES = [(3, 2), *[(1,)] * 8]  # enough small leaves for a bundle
START = np.linspace(0.1, 1, 14)
FAILS = 99.0
OPTIMIZERS = {rate: optax.adam(rate, eps=1e-2) for rate in (0.1, 0.01)}


def as_model(vector, dtype=np.float32):
    parts = np.split(np.asarray(vector, dtype), range(6, 14))
    return [part.reshape(shape) for part, shape in zip(parts, SHAPES, strict=True)]


def as_vector(model):
    return np.concatenate([np.ravel(leaf) for leaf in model])


def loss(model, seen, x):
    x = eqx.error_if(x, x == FAILS, "a failing batch")
    return sum(jnp.sum(jnp.cos(w + x)) for w in model), seen / 2 + x


@dataclasses.dataclass
class Reference:
    """Adam, with a step count for each element."""

    trains: np.ndarray
    w: np.ndarray = dataclasses.field(default_factory=START.copy)
    moments: np.ndarray = dataclasses.field(default_factory=lambda: np.zeros((3, 14)))
    seen: float = 0.0
    steps: int = 0
    skipped: int = 0

    def step(self, x, rate):
        value, self.steps = np.cos(self.w + x).sum(), self.steps + 1
        if np.isnan(x):
            self.skipped += 1
            return value
        g, (m, v, t) = -np.sin(self.w + x), self.moments
        m, v, t = 0.9 * m + 0.1 * g, 0.999 * v + 0.001 * g**2, t + 1
        update = m / (1 - 0.9**t) / (np.sqrt(v / (1 - 0.999**t)) + 1e-2)
        self.w, self.seen = self.w - rate * update * self.trains, self.seen / 2 + x
        self.moments = np.stack([m, v, t]) * self.trains
        return value

    def reselect(self, trains, fresh):
        count = 0 if fresh else self.moments[2].max()
        self.moments = np.where(self.trains, self.moments, [[0], [0], [count]]) * trains
        self.trains = trains


class Both:
    """Each public method does one thing to a trainer, and the same to the reference."""

    def __init__(self, trains, donate, folder):
        self._reference, self._rate, self._donate = Reference(trains), 0.1, donate
        self._trainer, self._file, self._held = self._new(trains), Path(folder, "run"), []
        self.save(whole=True)

    def _new(self, trains):
        model, options = as_model(START), {"state": 0.0, "donate": self._donate}
        spec = as_model(trains, bool)
        return tfz.Trainer(loss, model, OPTIMIZERS[self._rate], trainable=spec, **options)

    def step(self, x):
        expected = self._reference.step(x, self._rate)
        np.testing.assert_allclose(self._trainer.step(np.float32(x)), expected, atol=1e-3)

    def fit(self, xs):
        expected = np.full(len(xs), np.nan)
        for i, x in enumerate(xs):
            expected[i] = self._reference.step(x, self._rate)
            if np.isnan(x):
                break
        losses = self._trainer.fit(np.float32(xs), progress=False)
        np.testing.assert_allclose(losses, expected, atol=1e-3)

    def fail(self):
        with pytest.raises((RuntimeError, ValueError), match="a failing batch"):
            self._trainer.fit([np.float32(FAILS)], progress=False)
        if self._donate:
            self.restore(into_new=False)

    def reselect(self, trains, fresh):
        self._trainer.reselect(trainable=as_model(trains, bool), fresh=fresh)
        self._reference.reselect(trains, fresh)

    def replace_model(self, where):
        model = as_model(np.where(where, 0.5, as_vector(self._trainer.model)))
        self._trainer.replace(model=model, state=1.0)
        self._reference.w, self._reference.seen = np.where(where, 0.5, self._reference.w), 1.0

    def replace_params(self):
        self._trainer.replace(params=jax.tree.map(jnp.negative, self._trainer.params))
        self._reference.w = np.where(self._reference.trains, -1, 1) * self._reference.w

    def replace_optimizer(self, rate):
        self._trainer.replace(optimizer=OPTIMIZERS[rate])
        self._rate = rate

    def hand_over(self):
        old, self._trainer = self._trainer, self._new(self._reference.trains)
        self._trainer.replace(model=old.model, opt_state=old.opt_state, state=old.state)
        self._reference.steps = self._reference.skipped = 0

    def save(self, whole):
        self._trainer.save(self._file, whole)
        self._saved, self._is_whole = copy.deepcopy(self._reference), whole

    def restore(self, into_new):
        if into_new or not self._is_whole:  # A partial file needs the first model's values.
            self._trainer = self._new(self._reference.trains)
        self._trainer.restore(self._file)
        self._reference = copy.deepcopy(self._saved)

    def check(self):
        trainer, reference = self._trainer, self._reference
        assert (trainer.steps, trainer.skipped) == (reference.steps, reference.skipped)
        assert trainer.selection.size == reference.trains.sum()
        np.testing.assert_allclose(as_vector(trainer.model), reference.w, atol=1e-4)
        np.testing.assert_allclose(trainer.state, reference.seen, atol=1e-5)
        arrays = jax.tree.leaves((trainer.params, trainer.opt_state, trainer.state))
        self._held += [(array, np.array(array)) for array in arrays]
        assert all(np.array_equal(array, values) for array, values in self._held)


XS = st.sampled_from([0.5, -1.0, 2.0, np.nan])
MASKS = st.builds(
    lambda table, vectors: np.array([*table, *vectors], bool),
    st.sampled_from([[1] * 6, [1, 1, 0, 0, 0, 0], [0, 0, 1, 1, 1, 1], [1, 0] * 3, [1, 0, 0] * 2]),
    st.sampled_from([[1] * 8, [0] * 8, [0, 1] * 4]),
)
CALLS = st.one_of(
    st.tuples(st.just(Both.step), XS),
    st.tuples(st.just(Both.fit), st.lists(XS, min_size=1, max_size=4)),
    st.tuples(st.just(Both.reselect), MASKS, st.booleans()),
    st.tuples(st.just(Both.reselect), MASKS, st.just(True)),
    st.tuples(st.just(Both.replace_model), MASKS),
    st.tuples(st.just(Both.replace_optimizer), st.sampled_from(list(OPTIMIZERS))),
    st.tuples(st.sampled_from([Both.save, Both.restore]), st.booleans()),
    st.tuples(st.sampled_from([Both.replace_params, Both.hand_over, Both.fail, Both.check])),
)


@pytest.mark.filterwarnings("ignore:After .* was not applied")
@examples(15)
@given(MASKS, st.booleans(), st.lists(st.tuples(CALLS, st.booleans()), min_size=8, max_size=16))
def test_any_sequence_of_calls_equals_the_reference(trains, donate, calls):
    with tempfile.TemporaryDirectory() as folder:
        both = Both(trains, donate, folder)
        for (method, *arguments), then_step in calls:
            method(both, *arguments)
            if then_step:
                both.step(0.25)
        both.check()
