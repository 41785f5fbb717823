"""Uses of one weight, and a comparison of the skipping gradient with the masked dense one."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from hypothesis import strategies as st
from jax import lax

import treefreeze as tfz

SHAPE = (6, 4, 4)
IDS = np.array([[0, 5, 5, -1], [2, -6, 9, -8]])  # repeated, negative and out of range


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(0, 0.5, shape).astype(np.float32)


X = normal(8, 4, seed=1)


def layer(h, w):
    return jnp.tanh(h @ w), h.sum(0)


def stack(w, layer=layer, **options):
    h, sums = lax.scan(layer, X, w, **options)
    return h + sums.sum(0)


@jax.custom_vjp
def triple_slope(x):
    return x


triple_slope.defvjp(lambda x: (x, None), lambda _, g: (3 * g,))


@jax.custom_jvp
def straight_through(x):
    return jnp.round(x)


straight_through.defjvp(lambda xs, ts: (straight_through(*xs), ts[0] * jnp.cos(xs[0])))


def with_dropout(h, inputs):
    w, key = inputs
    return jnp.tanh(h @ w) * jax.random.bernoulli(key, 0.8, h.shape), None


def convolve(w, groups=1):
    image = normal(2, 4 * groups, 9)
    return lax.conv_general_dilated(image, w, (2,), "SAME", feature_group_count=groups)


def unrolled(layers):
    h = X
    for w in layers:
        h = jnp.tanh(h @ w)
    return h


def patches(w, mode):
    numbers = lax.GatherDimensionNumbers((1, 2), (0,), (0, 2))
    return lax.gather(w, IDS.reshape(4, 2), numbers, (1, 4, 2), mode=mode, fill_value=0)


# For these, no choice of rows, columns or layers needs the whole gradient.
SKIPPED = {
    "look-up": lambda w: w[IDS],
    "look-up, clipped": lambda w: w.at[IDS].get(mode="clip"),
    "look-up, filled": lambda w: jnp.take(w, IDS, axis=0, fill_value=0),
    "look-up, wrapped": lambda w: jnp.take(w, IDS, axis=1, mode="wrap"),
    "look-up, not wrapped": lambda w: w.at[IDS].get(mode="clip", wrap_negative_indices=False),
    "look-up, sorted": lambda w: w.at[np.array([0, 2, 5])].get(
        unique_indices=True, indices_are_sorted=True
    ),
    "look-up, bytes": lambda w: jnp.take(w, IDS.astype(np.uint8), axis=0, mode="clip"),
    "look-up, two axes": lambda w: w[IDS, :, IDS[::-1]],
    "look-up, vmapped": lambda w: jax.vmap(lambda i: w[i])(IDS.ravel()),
    "look-up, both vmapped": lambda w: jax.vmap(lambda t, i: t[i])(w, np.resize(IDS, (6, 3))),
    "look-up, along an axis": lambda w: jnp.take_along_axis(w, np.resize(IDS % 4, SHAPE), 2),
    "look-up, in a loop": lambda w: lax.map(lambda i: w[i], IDS.ravel()),
    "window": lambda w: lax.dynamic_slice(w, jnp.array([5, 1, -3]), (3, 2, 4)),
    "tied": lambda w: jnp.einsum("abij,vij->abv", w[IDS.clip(-6, 5)], w),
    "product": lambda w: X @ w,
    "both operands": lambda w: w @ w,
    "einsum": lambda w: jnp.einsum("lij,bj,bl->ib", w, X, normal(8, 6)),
    "transpose": lambda w: w.transpose(2, 0, 1) @ X.T,
    "cast": lambda w: (X @ w.astype(jnp.float16).astype(w.dtype)).astype(jnp.float32),
    "complex": lambda w: jnp.abs(lax.complex(w, w + 1) @ X.T.astype(jnp.complex64)),
    "decay": lambda w: (X @ w).sum() + 0.1 * jnp.sum(w**2),
    "masked": lambda w: X @ jnp.where(normal(*SHAPE) > 0, w, 0.5 * w),
    "scaled": lambda w: X @ (w * normal(6, 1, 4)),
    "slices": lambda w: w[1:4, :, 2:].sum(0) * w[5, :, :2],
    "padded": lambda w: lax.pad(w, 1.0, [(1, 2, 1), (0, -1, 0), (0, 0, 0)]),
    "concatenated": lambda w: X @ jnp.concatenate([normal(2, 4, 4), w, 2 * w]),
    "split": lambda w: jnp.split(w, [2, 4])[0] * jnp.split(w, 3)[2],
    "stacked": lambda w: X @ jnp.stack([w, 2 * w], 1),
    "flipped": lambda w: X @ w[::-1, :, ::-1],
    "flattened": lambda w: normal(3, 6) @ w.reshape(6, 16),
    "new axes": lambda w: X @ w[None, :, None],
    "overwritten": lambda w: X @ w.at[np.array([1, 4])].set(0.0),
    "vmap": lambda w: jax.vmap(lambda x: jax.vmap(jnp.dot, (0, None))(w, x))(X),
    "nested jit": lambda w: jax.jit(lambda w: jax.jit(jnp.matmul)(X, w) + X @ w)(w),
    "checkpoint": jax.checkpoint(lambda w: jnp.tanh(X @ jnp.sin(w))),
    "barrier": lambda w: X @ lax.optimization_barrier((w, X))[0],
    "cond": lambda w: lax.cond(
        w.sum() > 0, lambda: (X @ w).sum(), lambda: w[IDS.clip(-6, 5)].sum()
    ),
    "custom_vjp": lambda w: X @ triple_slope(w),
    "custom_jvp": lambda w: X @ straight_through(w),
    "unrolled": lambda w: unrolled(w[i] for i in range(6)),
    "iterated": lambda w: unrolled(jnp.unstack(w)),
    "scan": stack,
    "scan, reverse": lambda w: stack(w, reverse=True, unroll=2),
    "scan, checkpoint": lambda w: stack(w, jax.checkpoint(layer)),
    "scan, in checkpoint": jax.checkpoint(stack),
    "scan, twice": lambda w: stack(w) * stack(w, reverse=True),
    "scan, keys": lambda w: lax.scan(with_dropout, X, (w, jax.random.split(jax.random.key(0), 6)))[
        0
    ],
    "scan, shared": lambda w: lax.scan(lambda h, x: layer(h + x, w), normal(6, 8, 4), X[:3, 0])[0],
    "scan, nested": lambda w: lax.scan(lambda h, _: lax.scan(layer, h, w), X, length=2)[0],
    "map": lambda w: lax.map(lambda w: jnp.tanh(X @ w), w),
    "fori_loop": lambda w: lax.fori_loop(0, 6, lambda i, h: jnp.tanh(h @ w[i]), X),
    "unused": lambda w: jnp.asarray(X),
}

# These need the whole gradient for some choices, or for all.
OTHERS = {
    "strided": lambda w: w[::2, 1::2],
    "regrouped": lambda w: normal(3, 8) @ w.reshape(8, 12),
    "grouped scan": lambda w: lax.scan(
        lambda h, w: lax.scan(layer, h, w), X, w.reshape(2, 3, 4, 4)
    )[0],
    "carried": lambda w: lax.scan(lambda w, x: (jnp.roll(w, 1, 0) * x, w[0]), w, X[:3, 0])[1],
    "patches": lambda w: patches(w, "fill") + patches(w, "clip"),
    "convolution": convolve,
    "grouped convolution": lambda w: convolve(w, groups=2),
    "cumsum": lambda w: jnp.cumsum(w, 1),
    "normalised": lambda w: X @ (w / jnp.linalg.norm(w, axis=1, keepdims=True)),
    "sorted": lambda w: jnp.sort(w, 0),
    "fft": lambda w: jnp.fft.rfft(w).real,
    "inverse": lambda w: jnp.linalg.inv(w + 4 * np.eye(4, dtype=np.float32)[None]),
    "error_if": lambda w: stack(w, lambda h, w: layer(eqx.error_if(h, h.max() > 9, "big"), w)),
    "inner gradient": lambda w: jax.grad(lambda x: jnp.tanh(x @ w).sum())(X),
}
USES = SKIPPED | OTHERS


def loss_of(use):
    def loss(w):
        result = use(w)
        return jnp.sum(jnp.sin(result) * normal(*result.shape, seed=2))

    return loss


def block_mask(*lines, shape=SHAPE):
    """True at the product of `lines`, where `None` is a whole axis."""
    mask = np.zeros(shape, bool)
    mask[np.ix_(*(line or range(n) for line, n in zip(lines, shape, strict=True)))] = True
    return mask


def masks(shape=SHAPE):
    lines = (st.none() | st.lists(st.integers(0, n - 1), min_size=1, max_size=n) for n in shape)
    blocks = st.tuples(*lines).map(lambda lines: block_mask(*lines, shape=shape))
    return blocks.filter(lambda mask: not mask.all())


def patched(w, mask):
    """A split that trains `mask` of `w`. In its `rest`, the old values there are NaN."""
    spoilt = jnp.where(mask, jnp.nan, w)
    return tfz.split(w, trainable=mask)[0], tfz.split(spoilt, trainable=mask)[1]


def adapted(w, spec, options):
    """A split with low-rank factors, of which neither is zero."""
    rule = tfz.low_rank(spec, 2, key=jax.random.key(0), alpha=3, **options)
    params, rest = tfz.split(w, trainable=spec, via=rule)
    return tfz.LowRank(params.down, params.up + normal(*params.up.shape, seed=5)), rest


def quick_jit(fun):
    """These programs run once, so tuning their machine code would be most of a test's time."""
    return jax.jit(fun, compiler_options={"xla_backend_optimization_level": 0})


def assert_close(actual, expected, tolerance=2e-5):
    def check(actual, expected):
        assert actual.dtype == expected.dtype
        scale = float(np.abs(np.asarray(expected)).max(initial=1))
        np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance * scale)

    jax.tree.map(check, actual, expected)


def assert_matches_dense(loss, w, *masks, tolerance=2e-5):
    funs = [tfz.filter_value_and_grad(loss, trainable=tfz.mask(mask)) for mask in masks]
    value, dense = quick_jit(jax.value_and_grad(loss))(w)
    for mask, found in zip(masks, quick_jit(lambda w: [fun(w) for fun in funs])(w), strict=True):
        assert_close(found, (value, np.where(mask, dense, 0)), tolerance)
        assert not np.asarray(found[1])[~mask].any()


BLOCKS = [
    block_mask([4, 5], None, None),
    block_mask(None, [1, 3], None),
    block_mask(None, None, [0]),
    block_mask([0, 2, 5], [1, 2], [0, 3]),
]
ADAPTERS = [
    (True, {"in_axis": -2, "stacked": 1}),
    (tfz.index[[1, 4, 5]], {"in_axis": -1, "stacked": 1}),
    (True, {"in_axis": (0, 2)}),
]


def like(params, seed):
    return jax.tree.map(lambda x: normal(*x.shape, seed=seed), params)


def with_direction(fun):
    return lambda p, r: jax.jvp(lambda p: fun(p, r), (p,), (like(p, 7),))


def mapped(fun):
    return lambda p, r: jax.vmap(fun, (0, None))(jax.tree.map(lambda x: jnp.stack([x, -x]), p), r)


def of_combine(loss):
    return lambda params, rest, *args: loss(tfz.combine(params, rest), *args)


def assert_matches_combine(transform, loss, params, rest, tolerance=5e-5):
    found, expected = (
        quick_jit(transform(wrap(loss)))(params, rest) for wrap in (tfz.combined, of_combine)
    )
    assert all(np.isfinite(x).all() for x in jax.tree.leaves(expected))
    assert_close(found, expected, tolerance)


def everything(fun):
    """The value, `grad`, `jvp` and a product with the Hessian, all under `vmap`."""
    return mapped(with_direction(jax.value_and_grad(fun)))
