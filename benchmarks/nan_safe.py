"""The cost of `nan_safe`: python benchmarks/nan_safe.py

Its jitted gradient is timed beside that of the function guarded by hand, with a target of 1.3
times, and beside plain JAX on models that need no repair. For an MLP and an attention stack the
targets are 1.2 times, and 2.5 times to trace and compile.
"""

import functools
import time

import jax
import jax.numpy as jnp
import numpy as np
from timing import duration, normal, print_machine, side_by_side, verdict, warm_up

from treefreeze import nan_safe

GUARDED, HEALTHY, COMPILING = 1.3, 1.2, 2.5


def entropy(p):
    return -jnp.where(p > 0, p * jnp.log(p), 0).sum()


def entropy_by_hand(p):
    return -jnp.where(p > 0, p * jnp.log(jnp.where(p > 0, p, 1)), 0).sum()


def pair_energy(points):
    distances = jnp.linalg.norm(points[:, None] - points[None], axis=-1)
    return jnp.where(jnp.eye(len(points), dtype=bool), 0, 1 / distances).sum()


def pair_energy_by_hand(points):
    same = jnp.eye(len(points), dtype=bool)
    squares = jnp.sum((points[:, None] - points[None]) ** 2, axis=-1)
    return jnp.where(same, 0, 1 / jnp.sqrt(jnp.where(same, 1, squares))).sum()


def hill(params, dose):
    power = (dose / params[0]) ** params[1]
    return jnp.mean(power / (1 + power))


def hill_by_hand(params, dose):
    power = jnp.where(dose > 0, (jnp.where(dose > 0, dose, 1) / params[0]) ** params[1], 0)
    return jnp.mean(power / (1 + power))


def attention(layers, x):
    def normalise(x):
        return (x - x.mean(-1, keepdims=True)) / jnp.sqrt(x.var(-1, keepdims=True) + 1e-5)

    causal = jnp.tri(x.shape[1], dtype=bool)
    for qkv, out, up, down in layers:
        q, k, v = jnp.split(normalise(x) @ qkv, 3, axis=-1)
        scores = jnp.where(causal, q @ k.mT / jnp.sqrt(q.shape[-1]), -jnp.inf)
        x = x + jax.nn.softmax(scores) @ v @ out
        x = x + jax.nn.relu(normalise(x) @ up) @ down
    return jnp.mean(x**2)


def mlp(activation, weights, x):
    for w in weights:
        x = activation(x @ w)
    return jnp.mean(x**2)


def rnn(activation, w, xs):
    _, states = jax.lax.scan(lambda h, x: (activation(h @ w + x),) * 2, xs[0], xs)
    return jnp.mean(states**2)


def compare(name, fun, baseline, *args, target=None):
    gradients, compiling = {}, {"baseline": np.inf, "nan_safe": np.inf}
    for key, each in [("baseline", baseline), ("nan_safe", nan_safe(fun))] * 2:
        jax.clear_caches()
        start = time.perf_counter()
        gradients[key] = functools.partial(jax.jit(jax.grad(each)).lower(*args).compile(), *args)
        compiling[key] = min(compiling[key], time.perf_counter() - start)
    for got, want in zip(*(jax.tree.leaves(run()) for run in gradients.values()), strict=True):
        np.testing.assert_allclose(got, want, atol=1e-3 * np.abs(want).max(), equal_nan=False)

    line = f"{name:<38}"
    targets = target, COMPILING if target == HEALTHY else None
    for times, limit in zip((side_by_side(**gradients), compiling), targets, strict=True):
        ratio = times["nan_safe"] / times["baseline"]
        line += f"{duration(times['baseline']):>10}{duration(times['nan_safe']):>10}{ratio:>7.2f}"
        line += f" {verdict(ratio <= limit) if limit else '':<6}"
    print(line)


def main():
    print_machine()
    warm_up()
    print(f"{'':<38}{'gradient':>20}{'':>14}{'trace and compile':>20}")
    print(f"{'':<38}" + f"{'baseline':>10}{'nan_safe':>10}{'ratio':>7}{'':>7}" * 2)
    p = jnp.maximum(normal(1_000_000), 0)
    compare("entropy, 1,000,000 values", entropy, entropy_by_hand, p / p.sum(), target=GUARDED)
    points = normal(1000, 3)
    compare("pair energy, 1,000 points", pair_energy, pair_energy_by_hand, points, target=GUARDED)
    compare(
        "Hill curve, 1,000,000 doses", hill, hill_by_hand, jnp.array([2, 0.7]), p, target=GUARDED
    )

    weights = [normal(512, 512, scale=0.05) for _ in range(4)]
    for name, activation in {"tanh": jnp.tanh, "relu": jax.nn.relu}.items():
        loss, x = functools.partial(mlp, activation), normal(256, 512)
        compare(f"healthy {name} MLP, 4 x 512, batch 256", loss, loss, weights, x, target=HEALTHY)
        loss = functools.partial(rnn, activation)
        w, xs = normal(128, 128, scale=0.05), normal(200, 32, 128)
        compare(f"healthy {name} RNN, 200 steps", loss, loss, w, xs)

    shapes = (128, 384), (128, 128), (128, 512), (512, 128)
    layers = [[normal(*shape, scale=0.05) for shape in shapes] for _ in range(4)]
    x = normal(4, 128, 128)
    compare("healthy attention, 4 layers x 128", attention, attention, layers, x, target=HEALTHY)


if __name__ == "__main__":
    main()
