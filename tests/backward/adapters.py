"""Ways to write an adapter for a matrix, and random compositions of them."""

import jax
import jax.numpy as jnp
import numpy as np
from backward.cases import normal, straight_through, triple_slope
from jax import lax
from jax.lax import stop_gradient

import treefreeze as tfz

norm = jnp.linalg.norm


def init(w, key=None, rank=2):
    rows, columns = w.shape
    shapes = {"b": (rows, rank), "a": (rank, columns), "g": (rows,), "h": (columns,), "s": (rank,)}
    return {name: jnp.ones(shape) for name, shape in shapes.items()}


def lora(w, p):
    return w + p["b"] @ p["a"]


def dora(w, p):
    v = lora(w, p)
    return v * (p["g"] / stop_gradient(norm(v, axis=1)))[:, None]


def dora_by_division(w, p):
    v = lora(w, p)
    return p["g"][:, None] * v / stop_gradient(norm(v, axis=1, keepdims=True))


def dora_of_a_stopped_sum(w, p):
    v = lora(w, p)
    return p["h"] * (v / norm(stop_gradient(v), axis=0))


def dora_as_a_change(w, p):
    scale = (p["g"] / stop_gradient(norm(lora(w, p), axis=1)))[:, None]
    return w + (scale - 1) * w + scale * (p["b"] @ p["a"])


def rows(p, lines):
    return p | {"b": p["b"][lines], "g": p["g"][lines]}


def columns(p, lines):
    return p | {"a": p["a"][:, lines], "h": p["h"][lines]}


def product(p):
    return p["b"] @ p["a"]


def on_thirds(first, last):
    def apply(w, p):
        q, k, v = jnp.split(w, [2, len(w) - 2])
        return jnp.concatenate([first(q, rows(p, np.s_[:2])), k, last(v, rows(p, np.s_[-2:]))])

    return apply


def vera(w, p):
    down, up = normal(2, w.shape[1]), normal(len(w), 2)
    return w + p["g"][:, None] * ((up * p["s"]) @ down)


MIDDLE, ODD = np.s_[1:3], np.s_[1::2]

# With these, no leaf is built but under `stop_gradient`.
CHEAP = {
    "lora": lora,
    "scaled factor": lambda w, p: w + 0.5 * p["b"] @ p["a"],
    "scaled product": lambda w, p: product(p) * 3 / 2 + w,
    "transposed product": lambda w, p: w - (p["a"].T @ p["b"].T).T,
    "transposed leaf": lambda w, p: (w.T + jnp.einsum("or,ri->io", p["b"], p["a"])).T,
    "outer": lambda w, p: w + jnp.outer(p["g"], p["h"]) - jnp.einsum("o,i->oi", p["g"], p["a"][0]),
    "shift": lambda w, p: w + p["h"],
    "cast": lambda w, p: w.astype(jnp.float32) + product(p).astype(w.dtype),
    "decayed": lambda w, p: 0.9 * w - (-product(p) + normal(*w.shape)),
    "vera": vera,
    "adalora": lambda w, p: w + p["b"] @ jnp.diag(p["s"]) @ p["a"],
    "three by einsum": lambda w, p: w + jnp.einsum("or,r,ri->oi", p["b"], p["s"], p["a"]),
    "projection": lambda w, p: w + (w @ p["a"].T) @ p["a"] / 4,
    "rows": lambda w, p: p["g"][:, None] * w,
    "columns": lambda w, p: w * (1 + p["h"]),
    "both": lambda w, p: p["g"][:, None] * w / (1 + p["h"] ** 2),
    "both by outer": lambda w, p: w * jnp.outer(p["g"], p["h"]),
    "one gain": lambda w, p: jnp.exp(p["s"][0]) * w,
    "gain by einsum": lambda w, p: jnp.einsum("oi,i->oi", w, p["h"]),
    "gain as a change": lambda w, p: w + p["g"][:, None] * w,
    "broadcast gain": lambda w, p: w * jnp.broadcast_to(p["h"], w.shape),
    "heads": lambda w, p: (w.reshape(2, -1, w.shape[1]) * p["s"][:, None, None]).reshape(w.shape),
    "dora": dora,
    "dora by division": dora_by_division,
    "dora of a stopped sum": dora_of_a_stopped_sum,
    "dora as a change": dora_as_a_change,
    "dora in jit": jax.jit(dora),
    "dora in checkpoint": jax.checkpoint(dora),
    "add to rows": lambda w, p: w.at[MIDDLE].add(product(rows(p, MIDDLE))),
    "add to columns": lambda w, p: w.at[:, MIDDLE].subtract(product(columns(p, MIDDLE))),
    "add to odd rows": lambda w, p: w.at[ODD].add(product(rows(p, ODD))),
    "add to a block": lambda w, p: w.at[1:, :3].add(p["b"][1:] @ p["a"][:, :3]),
    "add twice": lambda w, p: w.at[:3].add(p["b"][:3] @ p["a"]).at[2:].add(p["b"][2:] @ p["a"]),
    "add padded": lambda w, p: w + jnp.pad(p["b"][2:] @ p["a"], ((2, 0), (0, 0))),
    "add joined": lambda w, p: w + jnp.vstack([jnp.zeros_like(w[:2]), p["b"][2:] @ p["a"]]),
    "add written": lambda w, p: w + jnp.zeros(w.shape).at[2:].set(p["b"][2:] @ p["a"]),
    "add to one row": lambda w, p: w.at[0].add(p["h"]).at[-1:].add(p["b"][:1] @ p["a"]),
    "multiply one line": lambda w, p: w.at[1].multiply(p["s"][0]).at[:, :1].multiply(p["b"][:, :1]),
    "multiply rows": lambda w, p: w.at[MIDDLE].multiply(p["g"][MIDDLE, None]),
    "multiply odd columns": lambda w, p: w.at[:, ODD].multiply(p["h"][ODD]),
    "multiply columns of rows": lambda w, p: w.at[MIDDLE].multiply(p["h"]),
    "divide rows": lambda w, p: w.at[MIDDLE].divide(1 + p["g"][MIDDLE, None] ** 2),
    "set rows": lambda w, p: w.at[MIDDLE].set(dora(w[MIDDLE], rows(p, MIDDLE))),
    "replace rows": lambda w, p: w.at[1:].set(p["b"][1:] @ p["a"]),
    "update rows": lambda w, p: lax.dynamic_update_slice(
        w, lora(w[MIDDLE], rows(p, MIDDLE)), (1, 0)
    ),
    "thirds": on_thirds(lora, dora),
    "thirds by column": on_thirds(dora_of_a_stopped_sum, lambda w, p: w * p["h"]),
    "halves": lambda w, p: jnp.hstack([w[:, :2], lora(w[:, 2:], columns(p, np.s_[2:]))]),
}
# These build the leaf.
COSTLY = {
    "nonlinear": lambda w, p: jnp.tanh(lora(w, p)),
    "loha": lambda w, p: w + product(p) * product(p),
    "masked": lambda w, p: w + jnp.where(normal(*w.shape) > 0, product(p), 0),
    "whole norm": lambda w, p: lora(w, p) / norm(lora(w, p), axis=1, keepdims=True),
    "straight through": lambda w, p: w + straight_through(0 * product(p)),
    "custom_vjp": lambda w, p: triple_slope(lora(w, p)),
    "rows out of order": lambda w, p: w.at[np.array([3, 0, 3])].add(p["b"][:3] @ p["a"]),
    "traced rows": lambda w, p: w.at[jnp.argsort(p["g"])[:3]].add(p["b"][:3] @ p["a"]),
    "rows beyond the end": lambda w, p: w.at[np.array([0, 1, 99])].add(p["b"][:3] @ p["a"]),
    "no base": lambda w, p: jnp.sin(p["g"][:, None] + p["h"]),
}
APPLIES = CHEAP | COSTLY


def split(w, apply, trainable=True, init=init):
    """A split of a matrix, or a stack of them, with random parameters."""
    rule = tfz.adapted(trainable, init, apply, stacked=w.ndim - 2)
    params, rest = tfz.split(w, trainable=trainable, via=rule)
    seeds = iter(range(10, 99))
    return jax.tree.map(lambda x: x * normal(*x.shape, seed=next(seeds)), params), rest


def composition(names):
    def apply(w, p):
        for name in names:
            w = APPLIES[name](w, p)
        return w

    return apply
