"""The cost of `diagnose`: python benchmarks/diagnose.py

The target is 3 times the first call of the jitted gradient, for a healthy model of any depth and
for a NaN in a short Diffrax solve. A deep model with a NaN is followed operation by operation, and
has no target. Times are the process's CPU time, which a busy machine disturbs less.
"""

import time

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
from timing import duration, normal, print_machine, verdict, warm_up

from treefreeze import diagnose

TARGET = 3
DEPTHS = 10, 50, 100
TOKENS, WIDTH, HEADS = 32, 64, 4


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


def gain_stack(gains, x):
    """XLA fuses all of this, so the time to compile its gradient grows with the depth squared."""
    for gain in gains:
        x = x + jnp.tanh(x * gain)
    return jnp.mean(x**2)


def draining(level):
    def field(t, y, level):
        return -y + jnp.where(y > level, jnp.sqrt(y - level), 0)

    term, y0 = diffrax.ODETerm(field), jnp.array([0.5, 5.0])
    return diffrax.diffeqsolve(term, diffrax.Tsit5(), 0, 1, 0.1, y0, level).ys.sum()


def first_call(run):
    jax.clear_caches()
    start = time.process_time()
    result = jax.block_until_ready(run())
    return time.process_time() - start, result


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
    print_machine()
    warm_up()
    layers = [
        {name: normal(WIDTH, WIDTH, scale=0.05) for name in "qkvo"} for _ in range(max(DEPTHS))
    ]
    x = normal(TOKENS, WIDTH)
    print(f"{'':<40}{'first gradient':>16}{'diagnose':>10}{'ratio':>7}")
    for depth in DEPTHS:
        name = f"healthy attention stack, {depth} layers"
        compare(name, attention_stack, layers[:depth], x, findings=[], target=TARGET)
    compare("its first 12 layers, with a NaN", with_a_kink, layers[:12], x, findings=["sqrt"])
    for depth in DEPTHS[:2]:
        gains = [normal(WIDTH, scale=0.1) for _ in range(depth)]
        name = f"healthy elementwise stack, {depth} layers"
        compare(name, gain_stack, gains, x, findings=[], target=TARGET)
    compare("Diffrax, ten steps, with a NaN", draining, 1.0, findings=["sqrt"], target=TARGET)


if __name__ == "__main__":
    main()
