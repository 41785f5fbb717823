"""What `diagnose` says of a rounding, and of the barriers that `soften` does not get past."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gradients.test_diagnose import line_of
from jax import lax

import treefreeze as tfz

TIMES = np.arange(8, dtype=np.float32)
TABLE = np.sin(TIMES)
AT = np.float32(2.3)


def look_up(index):
    return jnp.asarray(TABLE)[index]


ROUNDINGS = {
    "histogram": lambda x: jnp.histogram(TABLE + x, TIMES)[0] @ TABLE[1:],
    "histogram with its own edges": lambda x: jnp.histogram(TABLE * x, 8)[0] @ TABLE,
    "roll": lambda x: jnp.roll(TABLE, jnp.round(x).astype(int)) @ TIMES,
    "roll by a float": lambda x: jnp.roll(TABLE, x) @ TIMES,
    "slice": lambda x: lax.dynamic_slice_in_dim(TABLE, jnp.int32(x), 3).sum(),
    "mask": lambda x: ((jnp.floor(x) <= TIMES) & (jnp.ceil(x) + 2 > TIMES)) @ TABLE,
    "trunc": lambda x: jnp.trunc(x),
    "floor division": lambda x: x // 2,
    "wrapped": lambda x: look_up(jnp.floor(x % 3).astype(int)),
    "digitize": lambda x: look_up(jnp.digitize(x, TIMES)),
    "searchsorted": lambda x: look_up(jnp.searchsorted(TIMES, x, method="sort")),
    "softmax": lambda x: jnp.round(jax.nn.softmax(x * TABLE)) @ TIMES,
}


@pytest.mark.sample("histogram", "roll", "slice")
@pytest.mark.parametrize("fun", ROUNDINGS.values(), ids=ROUNDINGS)
def test_a_line_that_rounds_is_one_finding_which_advises_soften(fun):
    (finding,) = tfz.diagnose(fun, AT).findings
    assert (finding.kind, finding.line) == ("blocked", fun.__code__.co_firstlineno)
    assert finding.advice.startswith("Wrap the loss in treefreeze.soften")
    assert "threshold" not in finding.advice


@pytest.mark.sample("histogram")
@pytest.mark.parametrize("fun", ROUNDINGS.values(), ids=ROUNDINGS)
def test_a_rounding_beside_a_prior_is_one_note(fun):
    report = tfz.diagnose(lambda x: fun(x) + (x - jnp.tanh(x)) ** 2, AT)
    assert report.findings == []
    assert str(report).count("Note:") == 1
    assert f"{__file__}:{fun.__code__.co_firstlineno}\n" in str(report)
    assert "tfz.soften(fun)" in str(report)


def echo(p):
    def step(carry, sample):
        ring, head = carry
        delay = p["pitch"].astype(int)
        out = p["volume"] * sample + jnp.exp(-p["pitch"]) * ring[(head - delay) % 4]
        return (ring.at[head].set(out), (head + 1) % 4), out

    return lax.scan(step, (jnp.zeros(4), 0), TABLE)[1] @ TIMES


@pytest.mark.sample(1)
@pytest.mark.parametrize("wrap", [jax.checkpoint, jax.jit, tfz.nan_safe])
def test_a_leaf_that_sets_a_delay_and_a_gain_gets_a_note(wrap):
    report = tfz.diagnose(wrap(echo), {"pitch": AT, "volume": AT})
    assert report.findings == []
    assert 'Note: a rounding hides part of the gradient: "pitch"\n' in str(report)
    assert f"{__file__}:{line_of(echo, 'astype')}\n" in str(report)


def between(index, fraction):
    return look_up(index) * (1 - fraction) + look_up(index + 1) * fraction


SMOOTH = {
    "by hand": lambda x: between(x.astype(int), x - jnp.floor(x)),
    "by remainder": lambda x: between(jnp.clip(x.astype(int), 0, 6), x % 1),
    "by search": lambda x: between(i := jnp.searchsorted(TIMES, x) - 1, x - jnp.asarray(TIMES)[i]),
    "interp": lambda x: jnp.interp(x, TIMES, TABLE),
    "soft_take": lambda x: tfz.soft_take(TABLE, x),
    "map_coordinates": lambda x: jax.scipy.ndimage.map_coordinates(TABLE, [x[None]], 1)[0],
    "quantile": lambda x: jnp.quantile(TABLE, x / 4),
    "expm": lambda x: jax.scipy.linalg.expm(x * jnp.eye(2)).sum(),
    "straight through": lambda x: x + lax.stop_gradient(jnp.round(x) - x),
    "detached": lambda x: x * look_up(lax.stop_gradient(x).astype(int)),
    "relu": lambda x: jnp.where(x > 0, x, 0),
}


@pytest.mark.sample("by hand", "straight through")
@pytest.mark.parametrize("fun", SMOOTH.values(), ids=SMOOTH)
def test_a_rounding_that_hides_nothing_gets_no_note(fun):
    assert str(tfz.diagnose(fun, AT)) == (
        "The gradient is finite, and can reach every trainable leaf."
    )


def test_a_window_between_two_floats_is_one_finding_which_advises_a_threshold():
    (finding,) = tfz.diagnose(lambda x: ((x <= TIMES) & (x + 3 > TIMES)) @ TABLE, AT).findings
    assert "tfz.soften(fun, threshold=" in finding.advice


HARD = {
    "argmax": lambda x: look_up((jnp.argmax(x * TABLE) / 2).astype(int)),
    "sort": lambda x: look_up(jnp.argsort(x * TABLE)) @ TIMES,
    "top_k": lambda x: look_up(lax.top_k(x * TABLE, 2)[1]).sum(),
    "sign": lambda x: look_up(jnp.sign(x).astype(int)),
    "stop_gradient": lambda x: jnp.floor(lax.stop_gradient(x)),
    "eq": lambda x: (x == TIMES) @ TABLE,
}


@pytest.mark.sample("sign")
@pytest.mark.parametrize("operation", HARD)
def test_what_soften_leaves_hard_is_named_even_behind_a_rounding(operation):
    (finding,) = tfz.diagnose(HARD[operation], AT).findings
    assert finding.operation == operation
    assert "soften" not in finding.advice


@pytest.mark.sample(1)
@pytest.mark.parametrize(
    "fun",
    [
        lambda x: lax.while_loop(lambda total: total < x, jnp.exp, 0.0),
        lambda x: lax.fori_loop(0, x.astype(int), lambda _, total: total + 1, 0.0),
    ],
    ids=["while", "fori"],
)
def test_a_trip_count_is_called_that(fun):
    (finding,) = tfz.diagnose(fun, AT).findings
    assert "trip count" in finding.advice
    assert "soften" not in finding.advice
