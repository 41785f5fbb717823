"""The cost of `nan_safe`: python benchmarks/nan_safe.py

Its jitted gradient is timed beside that of the function guarded by hand, with a target of 1.3
times, and beside plain JAX on models that need no repair.
"""

import functools
import time

import jax
import jax.numpy as jnp
import numpy as np
from timing import duration, print_machine, side_by_side, verdict

from treefreeze import nan_safe

TARGET = 1.3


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


def mlp(activation, weights, x):
    for w in weights:
        x = activation(x @ w)
    return jnp.mean(x**2)


def rnn(activation, w, xs):
    _, states = jax.lax.scan(lambda h, x: (activation(h @ w + x),) * 2, xs[0], xs)
    return jnp.mean(states**2)


def compare(name, fun, baseline, *args, target=None):
    gradients, compile_times = {}, {}
    for key, each in {"baseline": baseline, "nan_safe": nan_safe(fun)}.items():
        jax.clear_caches()
        start = time.perf_counter()
        gradients[key] = functools.partial(jax.jit(jax.grad(each)).lower(*args).compile(), *args)
        compile_times[key] = time.perf_counter() - start
    for got, want in zip(*(jax.tree.leaves(run()) for run in gradients.values()), strict=True):
        np.testing.assert_allclose(got, want, atol=1e-3 * np.abs(want).max(), equal_nan=False)

    times = side_by_side(**gradients)
    ratio = times["nan_safe"] / times["baseline"]
    print(
        f"{name:<38}{duration(times['baseline']):>10}{duration(times['nan_safe']):>10}{ratio:>7.2f}"
        f"{duration(compile_times['baseline']):>12}{duration(compile_times['nan_safe']):>10}"
        f"  {verdict(ratio <= target) if target else ''}"
    )


def main():
    rng = np.random.default_rng(0)

    def normal(*shape, scale=1.0):
        return jnp.asarray(rng.normal(0, scale, shape), jnp.float32)

    print_machine()
    jax.jit(jax.grad(jnp.sin))(1.0)  # starts the compiler
    print(f"{'':<38}{'gradient':>20}{'':>7}{'trace and compile':>22}")
    print(f"{'':<38}{'baseline':>10}{'nan_safe':>10}{'ratio':>7}{'baseline':>12}{'nan_safe':>10}")
    p = jnp.maximum(normal(1_000_000), 0)
    compare("entropy, 1,000,000 values", entropy, entropy_by_hand, p / p.sum(), target=TARGET)
    points = normal(1000, 3)
    compare("pair energy, 1,000 points", pair_energy, pair_energy_by_hand, points, target=TARGET)

    weights = [normal(512, 512, scale=0.05) for _ in range(4)]
    for name, activation in {"tanh": jnp.tanh, "relu": jax.nn.relu}.items():
        loss = functools.partial(mlp, activation)
        compare(f"healthy {name} MLP, 4 x 512, batch 256", loss, loss, weights, normal(256, 512))
        loss = functools.partial(rnn, activation)
        w, xs = normal(128, 128, scale=0.05), normal(200, 32, 128)
        compare(f"healthy {name} RNN, 200 steps", loss, loss, w, xs)


if __name__ == "__main__":
    main()
