"""Every kind of operation, between a singularity and the place where it is discarded.

The expected gradient is plain JAX's on a twin program whose discarded elements are harmless.
"""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gradients import quick
from jax import lax
from jax.scipy import linalg, special

from treefreeze import nan_safe

RNG = np.random.default_rng(0)
X = RNG.uniform(0.2, 0.8, (3, 4)).astype(np.float32)
W = RNG.uniform(0.2, 0.8, (4, 4)).astype(np.float32)
GOOD = np.array([True, False, True])
ROWS = np.array([0, 2])


def rows(y):
    return y[ROWS]


def spd(y):
    return y[:, :, None] * y[:, None, :] + jnp.diag(jnp.arange(1.0, 5.0))[None]


def conv(image, kernel, **options):
    return lax.conv_general_dilated(image, kernel, **{"padding": "SAME", **options})


@jax.custom_vjp
def scaled(s, y):
    return s * y**2


scaled.defvjp(
    lambda s, y: (s * y**2, (s, y)),
    lambda kept, g: ((g * kept[1] ** 2).sum(), jnp.clip(2 * kept[0] * kept[1] * g, -50, 50)),
)


@jax.custom_vjp
def dense(y, w):
    return y @ w


dense.defvjp(lambda y, w: (y @ w, (y, w)), lambda kept, g: (g @ kept[1].T, kept[0].T @ g))


def recurrent(y, w):
    def step(h, inputs):
        row, good = inputs
        new = jnp.tanh(h @ w + row)
        return jnp.where(good, new, h), new

    h, outputs = lax.scan(step, w[0], (y, GOOD), reverse=True)
    return h + rows(outputs).sum(0)


# Row 1 of `y` is singular, and each of these drops it somehow.
PROGRAMS = {
    "slice": lambda y, w: (y * w[0, 0])[::2],
    "split": lambda y, w: jnp.split(y * w[:3], 3)[2],
    "unstack": lambda y, w: jnp.unstack(y / w[:3])[0],
    "overwrite": lambda y, w: (y * w[0, 0]).at[1].set(w[0]),
    "overwrite twice": lambda y, w: w.at[jnp.array([0, 1, 1])].set(y * w[1, 1]),
    "scatter drop": lambda y, w: w.at[jnp.array([0, 9, 2])].add(y * w[0, 0], mode="drop"),
    "scatter sub": lambda y, w: rows(w.at[jnp.arange(3)].subtract(y)),
    "scatter mul": lambda y, w: rows(w.at[jnp.arange(3)].multiply(y, unique_indices=True)),
    "scatter max": lambda y, w: rows(w.at[jnp.arange(3)].max(y)),
    "segment sum": lambda y, w: jax.ops.segment_sum(y * w[0, 0], jnp.array([0, 1, 0]), 2)[0],
    "gather fill": lambda y, w: (y * w[0, 0]).at[jnp.array([0, 7])].get(mode="fill", fill_value=1),
    "gather clip": lambda y, w: jnp.take(y * w[0, 0], jnp.array([7, 0]), 0, mode="clip"),
    "dynamic slice": lambda y, w: lax.dynamic_slice(y**w[0, 0], (jnp.int32(9), 0), (1, 4)),
    "dynamic update": lambda y, w: lax.dynamic_update_slice(y * w[0, 0], w[:1], (1, 0)),
    "negative pad": lambda y, w: lax.pad(y * w[0, 0], w[1, 1], [(-2, 1, 0), (0, 0, 1)]),
    "rearranged": lambda y, w: jnp.tile(jnp.stack([y, w[:3]]).prod(0).T[::-1], 2).ravel()[::3],
    "diagonal": lambda y, w: jnp.diagonal(y[:, :3] * w[0, 0])[::2],
    "tril": lambda y, w: jnp.tril(y * w[0, 0], -2),
    "select": lambda y, w: lax.select_n(jnp.array([[0] * 4, [2] * 4, [1] * 4]), y, y * y, w[:3]),
    "reductions": lambda y, w: rows(y.prod(1) + y.max(1) * y.min(1) + y.std(1) * w[0, 0]),
    "masked mean": lambda y, w: jnp.mean(y * w[0, 0], where=GOOD[:, None]),
    "logsumexp": lambda y, w: rows(special.logsumexp(y * w[:3], 1)),
    "softmax": lambda y, w: rows(jax.nn.softmax(y * w[:3]) * jax.nn.log_softmax(y)),
    "cumsum": lambda y, w: jnp.cumsum(y * w[0, 0], 0)[0],
    "cumprod": lambda y, w: jnp.cumprod(y[jnp.array([0, 2, 1])] * w[0, 0], 0)[:2],
    "cumlogsumexp": lambda y, w: lax.cumlogsumexp(y * w[0, 0], 0, reverse=True)[2],
    "cummax": lambda y, w: lax.cummax(y[jnp.array([0, 2, 1])] * w[0, 0], 0)[:2],
    "sort": lambda y, w: rows(jnp.sort(y * w[:3], 1))[:, 1:],
    "top k": lambda y, w: rows(lax.top_k(y * w[:3], 2)[0]),
    "sum pool": lambda y, w: lax.reduce_window(y * w[0, 0], 0.0, lax.add, (1, 2), (2, 1), "SAME"),
    "max pool": lambda y, w: rows(lax.reduce_window(y, -np.inf, lax.max, (1, 2), (1, 2), "SAME")),
    "dot left": lambda y, w: rows(y @ w),
    "dot right": lambda y, w: (w @ y.T)[:, ROWS],
    "dot both": lambda y, w: (y @ y.T)[::2, ::2],
    "dot batch": lambda y, w: jnp.einsum("ibk,kjb->jbi", y[None] * w[:2, None], spd(y).T)[:, ROWS],
    "conv batch": lambda y, w: rows(conv(y[:, None], w[:2, None, :3], window_strides=(1,))),
    "conv stride": lambda y, w: conv(y[None, None], w[None, None, :1], window_strides=(2, 1)),
    "conv filter": lambda y, w: conv(w[:, None], y[:, None], window_strides=(1,))[:, ROWS],
    "conv groups": lambda y, w: conv(
        y.T[None],
        w[:2, None, :3],
        window_strides=(1,),
        feature_group_count=3,
        dimension_numbers=("NHC", "HIO", "NHC"),
    )[..., ROWS],
    "fft": lambda y, w: rows(jnp.abs(jnp.fft.fft(y * w[0, 0]) * w[1, 1])),
    "complex": lambda y, w: rows(jnp.log(lax.complex(y, w[:3])).imag),
    "cholesky": lambda y, w: rows(jnp.linalg.cholesky(spd(y) * w[0, 0])),
    "eigh": lambda y, w: rows(jnp.linalg.eigvalsh(spd(y) * w[0, 0])),
    "qr": lambda y, w: rows(jnp.linalg.qr(spd(y) * w[0, 0])[1]),
    "slogdet": lambda y, w: rows(jnp.linalg.slogdet(spd(y) * w[0, 0])[1]),
    "inverse": lambda y, w: rows(jnp.linalg.inv(spd(y) * w[0, 0])),
    "solve batch": lambda y, w: rows(jax.vmap(jnp.linalg.solve, (0, None))(spd(y), w[0])),
    "solve column": lambda y, w: jnp.linalg.solve(w + 2 * jnp.eye(4), y.T)[:, ROWS],
    "triangular": lambda y, w: linalg.solve_triangular(w + jnp.eye(4), y.T)[:, ROWS],
    "tridiagonal": lambda y, w: lax.linalg.tridiagonal_solve(
        w[0].at[0].set(0), w[1] + 3, w[2].at[-1].set(0), y.T
    )[:, ROWS],
    "activations": lambda y, w: rows(jax.nn.relu(y - w[:3]) + jax.nn.softplus(y) * jax.nn.gelu(y)),
    "logaddexp": lambda y, w: rows(jnp.logaddexp(y, w[0, 0])),
    "xlogy": lambda y, w: rows(special.xlogy(w[0, 0], y)),
    "custom vjp": lambda y, w: rows(scaled(w[0, 0], y)),
    "custom vjp dot": lambda y, w: rows(dense(y, w)),
    "jit": lambda y, w: rows(jax.jit(jnp.dot)(y, w)),
    "checkpoint": lambda y, w: rows(jax.checkpoint(lambda y: jnp.sin(y @ w))(y)),
    "vmap": lambda y, w: rows(jax.vmap(lambda row: jnp.sin(w @ row))(y)),
    "map": lambda y, w: rows(lax.map(lambda row: jnp.sin(w @ row), y)),
    "scan": recurrent,
    "scan carry": lambda y, w: rows(lax.fori_loop(0, 3, lambda _, h: jnp.sin(h @ w), y)),
    "nested scan": lambda y, w: rows(lax.map(lambda r: lax.map(lambda v: v * w[0, 0], r), y)),
    "cond": lambda y, w: rows(lax.cond(w[0, 0] > 0, lambda: y @ w, lambda: y * y)),
    "cond inside": lambda y, w: lax.cond(w[0, 0] < 0, lambda: (y @ w)[:2], lambda: rows(y @ w)),
    "cond under vmap": lambda y, w: jax.vmap(
        lambda good, row: lax.cond(good, lambda: w @ row, lambda: w[0])
    )(GOOD, y),
}  # fmt: skip


def loss(program, shift):
    """With a shift of -1, row 1 has the square root of negative numbers."""

    def fun(params):
        x, w = params
        result = PROGRAMS[program](jnp.sqrt(x + np.array([[0], [shift], [0]], np.float32)), w)
        return jnp.sum(jnp.sin(result))

    return fun


def assert_close(got, want, tolerance=2e-4):
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True):
        assert np.isfinite(b).all()
        np.testing.assert_allclose(a, b, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("program", PROGRAMS)
def test_the_gradient_of_each_program_traces_with_guards_that_the_plain_one_lacks(program):
    broken = loss(program, -1)
    plain, repaired = (jax.make_jaxpr(jax.grad(f))((X, W)) for f in (broken, nan_safe(broken)))
    assert repaired.out_avals == plain.out_avals
    assert str(repaired).count("stop_gradient") > str(plain).count("stop_gradient")


@pytest.mark.sample(5)
@pytest.mark.parametrize("program", PROGRAMS)
def test_a_discarded_nan_leaves_the_gradient_of_the_harmless_twin(program):
    @quick.jit
    def gradients(params):
        broken, twin = loss(program, -1), loss(program, 0)
        return [jax.value_and_grad(f)(params) for f in (broken, nan_safe(broken), twin)]

    plain, repaired, expected = gradients((X, W))
    assert np.isnan(plain[1][0]).any()
    assert_close(repaired, expected)


@pytest.mark.sample(0)
@pytest.mark.parametrize(
    "program",
    ["dot both", "cumprod", "logaddexp", "scan", "cond", "checkpoint", "solve column"],
)
def test_second_derivatives_are_repaired_in_every_order_of_modes(program):
    def curvatures(fun):
        def slope(params):
            return sum(jnp.vdot(g, p) for g, p in zip(jax.grad(fun)(params), (X, W), strict=True))

        return jax.grad(slope)((X, W)), jax.jvp(jax.grad(fun), ((X, W),), ((X, W),))[1]

    got = quick.jit(lambda: curvatures(nan_safe(loss(program, -1))))()
    assert_close(got, quick.jit(lambda: curvatures(loss(program, 0)))(), 1e-3)
