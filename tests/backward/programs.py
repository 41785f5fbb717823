"""Random programs on two matrices, in any float dtype and with axes that may be empty."""

import dataclasses
import functools
import operator
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from backward.cases import normal, straight_through, triple_slope
from jax import lax
from jax.scipy.special import xlogy

import treefreeze as tfz


@jax.custom_vjp
def decayed(x):
    """Its backward function is not linear: it makes something of a zero cotangent."""
    return x


decayed.defvjp(lambda x: (x, x), lambda x, g: (g + x / 2 + 1,))


@jax.custom_vjp
def crossed(x, y):
    return x * y


crossed.defvjp(lambda x, y: (x * y, (x, y)), lambda xy, g: (g * xy[1] + xy[0], g[::-1]))


@jax.custom_jvp
def leaky(x):
    """A frozen row gets a tangent from its mirror image."""
    return x


leaky.defjvp(lambda xs, ts: (leaky(*xs), ts[0] + ts[0][::-1] / 2))


@jax.custom_jvp
def upper_half(x):
    return x[: len(x) // 2]


upper_half.defjvp(lambda xs, ts: (upper_half(*xs), 2 * ts[0][: len(xs[0]) // 2]))


def constant(like, *shape):
    return jnp.asarray(normal(*shape, seed=4), like.dtype)


def fitted(b, a):
    """The second matrix, cut or padded to the shape of the first."""
    widths = [(0, m - n, 0) for m, n in zip(a.shape, b.shape, strict=True)]
    return lax.pad(b, jnp.zeros((), b.dtype), widths)


def closing_over(a, b):
    scale = constant(a, 3).mean() + 2
    scaled = jax.custom_vjp(lambda x: x)
    scaled.defvjp(lambda x: (x, None), lambda _, g: (g * scale,))
    return scaled(a)


def recurrence(step):
    def run(a, b):
        last, rows = lax.scan(step, constant(a, a.shape[1]), a)
        return jnp.concatenate([rows, last[None]])

    return run


def looked_up(a, b):
    return jnp.take(a, np.array([0, 3, 1, 1]), 0, mode="clip") if len(a) else a


# Each makes a matrix of two, whatever their shapes.
STEPS: dict[str, Callable[[Any, Any], Any]] = {
    "first row": lambda a, b: a[:1],
    "later rows": lambda a, b: a[1:],
    "no rows": lambda a, b: a[:0],
    "last column": lambda a, b: a[:, -1:],
    "split": lambda a, b: jnp.split(a, [len(a) // 2])[0],
    "transpose": lambda a, b: a.T,
    "flip": lambda a, b: a[::-1],
    "flatten": lambda a, b: a.reshape(1, a.size),
    "pad": lambda a, b: jnp.pad(a, ((1, 0), (0, 1))),
    "join": lambda a, b: jnp.concatenate([fitted(b, a), a]),
    "join, empty": lambda a, b: jnp.concatenate([a[:0], a, fitted(b, a)[:0]]),
    "join, custom": lambda a, b: jnp.concatenate([decayed(fitted(b, a)), a])[len(a) :],
    "look-up": looked_up,
    "look-up, of nothing": lambda a, b: a[np.zeros(0, int)],
    "window": lambda a, b: lax.dynamic_slice_in_dim(a, jnp.argmax(np.arange(2)), len(a) // 2),
    "overwrite": lambda a, b: a.at[:1].set(0.5),
    "product": lambda a, b: constant(a, 3, len(a)) @ a,
    "product, of nothing": lambda a, b: constant(a, 0, len(a)) @ a,
    "product, of both": lambda a, b: a @ fitted(b, a).T / 2,
    "sum": lambda a, b: a.sum(0, keepdims=True) / 2,
    "cumsum": lambda a, b: jnp.cumsum(a, 1) / 2,
    "scale": lambda a, b: a * constant(a, 1, a.shape[1]),
    "add": lambda a, b: a + fitted(b, a),
    "cast": lambda a, b: jnp.sin(a.astype(jnp.float32)).astype(a.dtype),
    "softplus": lambda a, b: jax.nn.softplus(a),
    "logaddexp": lambda a, b: jnp.logaddexp(a, fitted(b, a)),
    "xlogy": lambda a, b: xlogy(a, 1 + fitted(b, a) ** 2),
    "custom_jvp": lambda a, b: straight_through(a * 0) + a,
    "custom_jvp, mixing": lambda a, b: leaky(a),
    "custom_jvp, cutting": lambda a, b: upper_half(a),
    "custom_vjp": lambda a, b: triple_slope(a),
    "custom_vjp, affine": lambda a, b: decayed(a),
    "custom_vjp, of both": lambda a, b: crossed(a, fitted(b, a)),
    "custom_vjp, closure": closing_over,
    "scan": recurrence(lambda h, row: (jnp.tanh(h + row), h * row)),
    "scan, forgetful": recurrence(lambda h, row: (decayed(row), row)),
    "scan, cutting": lambda a, b: lax.map(lambda row: row[:1], a),
    "map": lambda a, b: lax.map(decayed, a),
}
WRAPPERS = {
    "": lambda step: step,
    "jit": jax.jit,
    "checkpoint": jax.checkpoint,
    "cond": lambda step: lambda a, b: lax.cond(constant(a, 2).sum() < 9, step, step, a, b),
}
# Several roundings of a number near 1.
TOLERANCES = {"float32": 1e-4, "float16": 1e-2, "bfloat16": 6e-2}


@dataclasses.dataclass
class Program:
    """A loss of `{"a": ..., "b": ...}`, and what trains of those.

    Attributes:
        parts: For each leaf, an index, `True`, `False` or `"low rank"`.
        steps: The name of each step, and of what it is wrapped in.
    """

    dtype: str
    shape: tuple[int, int]
    parts: dict[str, Any]
    steps: list[tuple[str, str]]

    @classmethod
    def random(cls, seed):
        rng = np.random.default_rng(seed)

        def pick(options):
            return list(options)[rng.integers(len(options))]

        shape = pick([(4, 3)] * 6 + [(2, 5), (4, 1), (2, 0), (0, 3)])
        lines = [np.s_[-1:], np.s_[1:2], np.s_[::2], np.s_[:, :1], np.s_[:, ::2], np.s_[1:, :1]]
        parts = [*lines, "low rank"] if 0 not in shape else [True, "low rank"]
        steps = [(pick(STEPS), pick(["", "", *WRAPPERS])) for _ in range(rng.integers(2, 5))]
        parts = {"a": pick(parts), "b": pick([True, False, pick(parts)])}
        return cls(pick(TOLERANCES), shape, parts, steps)

    def loss(self, model):
        a = model["a"]
        for name, wrapper in self.steps:
            # JAX itself refuses a rule that closes over a value of an inner trace.
            wrap = WRAPPERS["" if "closure" in name else wrapper]
            a = wrap(lambda a, b, name=name: STEPS[name](a, b))(a, model["b"])
        return jnp.sum(jnp.sin(a.astype(jnp.float32)) * normal(*a.shape, seed=2))

    def split(self):
        model = {
            name: jnp.asarray(normal(*self.shape, seed=seed), self.dtype)
            for seed, name in enumerate(self.parts)
        }
        specs = [
            tfz.path(name) & tfz.index[part] if isinstance(part, slice | tuple) else tfz.path(name)
            for name, part in self.parts.items()
            if part is not False
        ]
        adapted = [name for name, part in self.parts.items() if part == "low rank"]
        rules = [tfz.low_rank(name, 1, in_axis=0, key=jax.random.key(0)) for name in adapted]
        params, rest = tfz.split(model, trainable=functools.reduce(operator.or_, specs), via=rules)
        # The factor `up` starts at zero, which would hide the gradient of `down`.
        return jax.tree.map(lambda x: x + 0.25, params), rest
