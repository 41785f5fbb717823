"""The cost of `diagnose`: python benchmarks/diagnose.py

On a healthy model the target is 3 times the first call of its jitted gradient. A model with a NaN
is followed operation by operation, and has no target.
"""

import time

import jax
import jax.numpy as jnp
import numpy as np
from timing import duration, print_machine, verdict

from treefreeze import diagnose

TARGET = 3
LAYERS, TOKENS, WIDTH, HEADS = 60, 32, 64, 4


def attention_stack(layers, x):
    causal = jnp.tril(jnp.ones((len(x), len(x)), bool))
    for layer in layers:
        h = jax.nn.standardize(x)
        q, k, v = ((h @ layer[name]).reshape(len(x), HEADS, -1) for name in "qkv")
        scores = jnp.einsum("qhd,khd->hqk", q, k) / np.sqrt(q.shape[-1])
        weights = jax.nn.softmax(jnp.where(causal, scores, -jnp.inf))
        x = x + jnp.einsum("hqk,khd->qhd", weights, v).reshape(x.shape) @ layer["o"]
    return jnp.mean(x**2)


def with_a_kink(layers, x):
    return attention_stack(layers, x) + jnp.linalg.norm(layers[0]["q"] - layers[0]["q"])


def first_call(run):
    jax.clear_caches()
    start = time.perf_counter()
    result = jax.block_until_ready(run())
    return time.perf_counter() - start, result


def compare(name, fun, *args, findings, target=None):
    baseline, _ = first_call(lambda: jax.jit(jax.grad(fun))(*args))
    seconds, report = first_call(lambda: diagnose(fun, *args))
    assert [finding.operation for finding in report.findings] == findings, report
    ratio = seconds / baseline
    print(
        f"{name:<40}{duration(baseline):>16}{duration(seconds):>10}{ratio:>7.2f}"
        f"  {verdict(ratio <= target) if target else ''}"
    )


def main():
    rng = np.random.default_rng(0)

    def normal(*shape, scale=1.0):
        return jnp.asarray(rng.normal(0, scale, shape), jnp.float32)

    print_machine()
    jax.jit(jax.grad(jnp.sin))(1.0)  # starts the compiler
    layers = [{name: normal(WIDTH, WIDTH, scale=0.05) for name in "qkvo"} for _ in range(LAYERS)]
    x = normal(TOKENS, WIDTH)
    print(f"{'':<40}{'first gradient':>16}{'diagnose':>10}{'ratio':>7}")
    healthy = f"healthy attention stack, {LAYERS} layers"
    compare(healthy, attention_stack, layers, x, findings=[], target=TARGET)
    compare("its first 12 layers, with a NaN", with_a_kink, layers[:12], x, findings=["sqrt"])


if __name__ == "__main__":
    main()
