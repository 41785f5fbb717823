"""`soften` gives the weighted mean of the original function at the neighbouring integers."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from exact import assert_same_bits
from hypothesis import given
from hypothesis import strategies as st
from jax import lax
from numpy.testing import assert_allclose
from soften.neighbours import GRID, ORDER, TABLE, derivative_of_mean, mean_over_cells
from strategies import examples

import treefreeze as tfz

# Each rounding, and where the middles of its cells lie past the integers.
ROUNDINGS = {
    "cast": (lambda x: x.astype(int), 0.5),
    "int32": (jnp.int32, 0.5),
    "floor": (lambda x: jnp.floor(x).astype(int), 0.5),
    "ceil": (lambda x: jnp.ceil(x).astype(int), 0.5),
    "trunc": (lambda x: jnp.trunc(x).astype(int), 0.5),
    "round": (lambda x: jnp.round(x).astype(int), 0.0),
    "rint": (lambda x: jnp.rint(x).astype(int), 0.0),
    "//": (lambda x: (3 * x // 3).astype(int), 0.5),
    "divmod": (lambda x: divmod(2 * x, 2)[0].astype(int), 0.5),
    "searchsorted": (lambda x: jnp.searchsorted(jnp.arange(-2.0, 4), x), 0.5),
    "digitize": (lambda x: jnp.digitize(x, jnp.arange(4.0, -3, -1)), 0.5),
}
INTEGER_CODE = [
    lambda i: i % 4,
    lambda i: 3 * i - 2,
    lambda i: -i,
    lambda i: i // 2,
    lambda i: i * i % 13,
    lambda i: jnp.clip(i, -1, 3),
    lambda i: (i << 1) ^ 5,
    lambda i: jnp.where(i > 1, i - 4, 2 - i),
    lambda i: (i * 0.5).astype(int),
    lambda i: jnp.argmax(jnp.arange(6) == i),
    lambda i: jnp.stack([i, 2 - i, 1]).max(),
    lambda i: jnp.sort(jnp.array([3, i, 0]))[1],
    lambda i: jnp.searchsorted(jnp.array([0, 2, 3]), i),
    lambda i: jax.nn.relu(i - 1.0).astype(int),
    lambda i: jax.checkpoint(lambda j: (j + 1) % 3)(i),
    lambda i: lax.switch(i % 3, [lambda: i, lambda: 4, lambda: -i]),
    lambda i: lax.cond(TABLE[0] > 0, lambda j: j % 2, lambda j: j + 1, i),
    lambda i: lax.fori_loop(0, 3, lambda t, j: (j + t * i) % 5, i),
    lambda i: lax.while_loop(lambda c: c[0] < 2, lambda c: (c[0] + 1, 2 * c[1] % 7), (0, i))[1],
    lambda i: lax.scan(lambda c, j: (c + j, c % 3), 0, jnp.arange(3) * i)[1][2],
]
# What these give is averaged once it becomes a float, so only an index stays exact after them.
READS_AND_SUMS = [
    lambda i: ORDER[i],
    lambda i: jnp.sum(jnp.arange(6) < i),
    lambda i: jnp.roll(ORDER, i)[2],
    lambda i: ORDER.at[i % 7].set(9).cumsum()[3],
]
INTEGER_CODE += READS_AND_SUMS
ENDINGS = [
    lambda i: i,
    lambda i: TABLE[i],
    lambda i: GRID[i % 3, -i],
    lambda i: GRID[:, i],
    lambda i: jnp.roll(TABLE, i),
    lambda i: lax.dynamic_slice(TABLE, [i], [3]),
    lambda i: lax.dynamic_update_slice(TABLE, i * jnp.ones(3), [i]),
    lambda i: TABLE.at[i].set(i * 0.5),
    lambda i: TABLE.at[i].add(2.0),
    lambda i: TABLE.at[i].multiply(2.0),
    lambda i: TABLE.at[i].max(0.0),
    lambda i: GRID.at[i % 7, i + jnp.arange(3)].set(1.0),
    lambda i: lax.scan(lambda x, t: (x.at[t % i].set(x[t] + 1), x[1]), TABLE, jnp.arange(5))[1],
    lambda i: jnp.take(TABLE, i, mode="wrap"),
    lambda i: jnp.sum(jnp.where(jnp.arange(11) < i, TABLE, 0) ** 2),
    lambda i: jax.nn.one_hot(i, 11) @ TABLE,
    lambda i: jnp.sin(1.5 ** (i % 9)),
    lambda i: jnp.where(i >= 2, 2 * TABLE[i - 2], 0) + TABLE[i] * (i < 2),
    lambda i: TABLE[(abs(TABLE)[i] * 4).astype(int)],
    lambda i: TABLE[jax.nn.relu(ORDER[i] * 0.5).astype(int)],
    lambda i: jax.nn.softmax(jnp.where(jnp.arange(3) < i, jnp.array([0.0, 0, 100]), -1e9)),
    lambda i: jnp.dot(TABLE - i, TABLE * i),
    lambda i: jnp.interp(i * 0.7, jnp.arange(11.0), TABLE),
    lambda i: lax.switch(i, [lambda: TABLE[i], lambda: 2.0, lambda: TABLE[-i]]),
]


def assert_is_the_mean(fun, x, width=None, middle=0.5):
    x = jnp.asarray(x)
    found = jax.jit(lambda x: jax.jvp(tfz.soften(fun, width=width), (x,), (jnp.ones_like(x),)))(x)
    expected = (each(fun, x, width, middle) for each in (mean_over_cells, derivative_of_mean))
    for own, wanted in zip(found, expected, strict=True):
        assert_allclose(own, wanted, atol=1e-4 * max(1, np.max(abs(wanted))))


@examples(100)
@given(
    st.sampled_from(list(ROUNDINGS.values())),
    st.lists(st.sampled_from(INTEGER_CODE), max_size=3),
    st.sampled_from(ENDINGS),
    st.integers(-12, 20),
    st.sampled_from([None, None, 0.3, 1.25]),
)
def test_any_integer_code_gives_the_mean_over_the_neighbours(rounding, code, ending, x, width):
    ending = ENDINGS[1] if set(code) & set(READS_AND_SUMS) else ending

    def fun(x):
        return ending(functools.reduce(lambda i, step: step(i), code, rounding[0](x)))

    assert_is_the_mean(fun, x / 4 + 0.125, width, rounding[1])


@pytest.mark.sample(3)
@pytest.mark.parametrize("x", [-0.7, 0.2, 2.9])
@pytest.mark.parametrize("name", ROUNDINGS)
def test_each_kind_of_rounding_is_softened(name, x):
    rounding, middle = ROUNDINGS[name]
    assert_is_the_mean(lambda x: TABLE[rounding(x)], x, middle=middle)


@pytest.mark.sample(0)
@pytest.mark.parametrize("width", [None, 0.75])
@pytest.mark.parametrize("number", range(len(INTEGER_CODE) + len(ENDINGS)))
def test_each_piece_of_code_gives_the_mean(number, width):
    pieces = [*(lambda i, step=step: TABLE[step(i)] for step in INTEGER_CODE), *ENDINGS]
    assert_is_the_mean(lambda x: pieces[number](x.astype(int)), 2.2, width)


def running(i):
    return lax.scan(lambda total, j: (total + TABLE[j], TABLE[(3 * j) % 11]), 0.0, i)


def rounded_in_a_loop(x):
    i, j = lax.map(lambda x: ((i := x.astype(int)) % 3, i + 1), x)
    return GRID[i, j]


def integers(fun):
    return lambda x: fun(x.astype(int))


SEVERAL = {
    "a pair": integers(lambda i: GRID[i[0], i[1]]),
    "a tuple": integers(lambda i: GRID[tuple(i[:2])]),
    "points": integers(lambda i: GRID[i[:-1], i[1:]]),
    "a reversal": integers(lambda i: GRID[i, i[::-1]]),
    "an outer difference": integers(lambda i: TABLE[(i[:, None] * 2 - i) % 11]),
    "a flat index": integers(lambda i: GRID.ravel()[i[0] * 9 + i[2]]),
    "joined": integers(lambda i: TABLE[jnp.concatenate([i[1:], ORDER[:2], i * i[0]]) % 11]),
    "stacked": lambda x: GRID[
        tuple(jnp.stack([x[:2].astype(int), x[1:].astype(int)[::-1] * 0 + 1]))
    ],
    "tiled and padded": integers(lambda i: TABLE[jnp.pad(jnp.tile(i, 2), 1)]),
    "gathered": integers(lambda i: GRID[i[ORDER[:3] % 3], i]),
    "written": integers(lambda i: TABLE[ORDER.at[1:4].set(i) + i[0]]),
    "along an axis": integers(lambda i: jnp.take_along_axis(GRID[:3], i[:, None], 1)),
    "a deposit": integers(lambda i: GRID.at[i, i[::-1]].add(i * 1.0)),
    "counts": integers(lambda i: jnp.bincount(i, length=6)),
    "segments": integers(lambda i: jax.ops.segment_sum(GRID[:3], i, 6)),
    "a sum": integers(lambda i: jnp.tile(i * i, 2).sum()),
    "any": integers(lambda i: (i == 2).any()),
    "all": integers(lambda i: (i > 1).all()),
    "vmapped rolls": integers(jax.vmap(lambda i: jnp.roll(TABLE, i))),
    "vmapped writes": integers(jax.vmap(lambda i: TABLE.at[i].set(5))),
    "vmapped slices": integers(
        jax.vmap(lambda i: lax.dynamic_update_slice(TABLE, GRID[0, :2], [i]))
    ),
    "vmapped counts": integers(jax.vmap(lambda i: TABLE[2 * (jnp.arange(5) < i).sum()])),
    "vmapped switch": integers(jax.vmap(lambda i: lax.switch(i, [jnp.sin, jnp.cos, jnp.exp], 1.0))),
    "vmapped loop": integers(
        jax.vmap(lambda i: TABLE[lax.fori_loop(0, 3, lambda t, j: 2 * j % 7, i)])
    ),
    "vmapped while": lambda x: jax.vmap(
        lambda i, n: TABLE[lax.fori_loop(0, n, lambda t, j: 2 * j % 7, i)]
    )(x.astype(int), jnp.arange(3)),
    "scanned": integers(lambda i: jnp.append(*running(i))),
    "read by a counter": integers(lambda i: lax.map(lambda t: GRID[i[t], i[2 - t]], jnp.arange(3))),
    "rounded in a loop": rounded_in_a_loop,
    "rounded in a branch": lambda x: TABLE[
        lax.cond(TABLE[0] > 0, lambda: x.astype(int) % 3, lambda: ORDER[:3])
    ],
    "a constant rounded in a loop": lambda x: TABLE[
        lax.fori_loop(0, 3, lambda _, i: (i + x.astype(int)) % 7, ORDER[:3])
    ],
    "a product with strides": integers(lambda i: GRID.ravel()[i[:2] @ jnp.array([9, 1])]),
    "a hash": integers(lambda i: TABLE[(i * jnp.array([73856093, 19349663, 83492791])).sum() % 11]),
    "sorted": integers(lambda i: TABLE[jnp.sort(i)]),
    "a running sum": integers(lambda i: TABLE[jnp.cumsum(i) % 11]),
    "guarded": integers(lambda i: jnp.where((i > 1)[:, None], GRID[i], 0)),
    "in a jitted map": jax.jit(functools.partial(lax.map, lambda x: TABLE[x.astype(int)])),
    "twice": lambda x: TABLE[(jnp.ceil(x) * 2 - jnp.floor(x)).astype(int)],
}


@pytest.mark.sample("an outer difference", "a deposit", "rounded in a loop", "vmapped writes")
@pytest.mark.parametrize("name", SEVERAL)
def test_independent_roundings_combine_as_a_product(name):
    assert_is_the_mean(SEVERAL[name], [1.8, 2.7, 2.1])


@pytest.mark.sample(1)
@pytest.mark.parametrize("name", ["points", "a deposit", "rounded in a loop", "vmapped writes"])
def test_gaussian_roundings_combine_as_a_product(name):
    assert_is_the_mean(SEVERAL[name], [1.8, 2.7], width=0.6)


@pytest.mark.sample(1)
@pytest.mark.parametrize("ending", [1, 7, 8, 14])
def test_a_traced_width_equals_a_fixed_one(ending):
    def fun(x):
        return ENDINGS[ending](lax.fori_loop(0, 2, lambda t, i: (i + 3) % 11, x.astype(int)))

    traced = jax.jit(lambda width: tfz.soften(fun, width=width)(2.2))
    for width in 0.3, 2.0, 8.0, 44.0:
        assert_allclose(traced(width), mean_over_cells(fun, 2.2, width), atol=1e-4)
    assert np.isnan(traced(50.0)).all()


def test_many_points_are_taken_in_batches():
    x = jnp.linspace(-20, 20, 40_001)
    softened = tfz.soften(lambda x: (jnp.round(x) ** 2).mean(), width=2.0)
    value, gradient = jax.jit(jax.value_and_grad(softened))(x)
    # Rounding adds a variance of 1/12 to that of the noise.
    assert_allclose(value, np.mean(np.square(x)) + 4 + 1 / 12, rtol=1e-4)
    assert_allclose(gradient * len(x), 2 * x, atol=1e-3)


def test_the_middle_of_a_cell_is_the_original_even_beside_a_nan():
    table = TABLE.at[3].set(jnp.nan).at[2].set(1e8)
    for fun in lambda x: table[x.astype(int)], lambda x: table.at[x.astype(int)].set(1e-3):
        assert_same_bits(tfz.soften(fun)(2.5), fun(jnp.asarray(2.5)))
    assert np.isnan(jax.grad(tfz.soften(lambda x: table[x.astype(int)]))(2.5))


def test_overlapping_writes_share_an_element():
    write = tfz.soften(lambda x: jnp.ones(4).at[x.astype(int)].set(jnp.array([3.0, 5.0])))
    assert_allclose(write(jnp.array([1.5, 1.5])), [1, 4, 1, 1])
    assert_allclose(write(jnp.array([1.0, 2.0])), [2, 4, 3, 1])


def test_a_rounded_value_is_averaged_before_it_is_rounded_again():
    softened = tfz.soften(lambda p: (p[0] * p[1].astype(int)).astype(int))
    value, gradient = jax.value_and_grad(softened)(jnp.array([0.3, 20.75]))
    assert_allclose([value, *gradient], [0.3 * 20.25 - 0.5, 20.25, 0.3], rtol=1e-5)


def test_a_bin_counts_as_one_cell_whatever_its_length():
    softened = tfz.soften(lambda p: jnp.searchsorted(p["edges"], p["x"]))
    edges = jnp.array([0.0, 1, 5, 5, jnp.inf])
    found = softened({"edges": edges, "x": jnp.array([-9, -0.25, 0.5, 4, 7, jnp.nan])})
    assert_allclose(found, [0, 0.25, 1, 2.25, 4, 5])
    gradient = jax.grad(softened)({"edges": edges, "x": 4.0})
    assert_allclose([gradient["x"], *gradient["edges"]], [1 / 4, 0, -1 / 16, -3 / 16, 0, 0])


SMOOTH_CODE = [
    jnp.sin,
    jax.nn.softplus,
    jax.nn.leaky_relu,
    jnp.sort,
    jnp.unwrap,
    lambda x: x % 0.7,
    lambda x: x * jnp.median(x),
    lambda x: jnp.interp(x, jnp.arange(11.0) - 5, TABLE),
    lambda x: jax.scipy.ndimage.map_coordinates(TABLE, [x], 1),
    lambda x: tfz.soft_take(TABLE, x),
    lambda x: x * TABLE[(ORDER[:3] * 1.5).astype(int)],
    lambda x: x + jnp.floor(lax.stop_gradient(x)),
    lambda x: jnp.where(x > 0.5, x, x[jnp.argmax(x)]),
    lambda x: lax.scan(lambda t, y: (t + 0.75, y * TABLE[t.astype(int)]), 0.0, x)[1],
    lambda x: x * jnp.floor(lax.fori_loop(0, 3, lambda _, c: (c[0] + 0.4, c[1] / 2), (0.0, x))[0]),
    jax.jit(lambda x: x * 1.1 + x / 3),
    jax.checkpoint(jnp.tanh),
]


@examples(40)
@given(st.lists(st.sampled_from(SMOOTH_CODE), min_size=1, max_size=4), st.sampled_from([None, 2.0]))
def test_where_nothing_is_rounded_it_is_the_original_bit_for_bit(code, width):
    def fun(x):
        return functools.reduce(lambda x, step: step(x), code, x)

    x, softened = jnp.array([0.3, 2.6, -1.4]), tfz.soften(fun, width=width)
    assert_same_bits(softened(x), fun(x))
    assert_same_bits(*(jax.jit(jax.grad(lambda x, f=f: f(x).sum()))(x) for f in (softened, fun)))
