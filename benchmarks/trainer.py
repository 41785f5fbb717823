"""`Trainer.step` beside the usual Equinox step, on a small model where dispatch is the cost."""

import os
import resource

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from timing import duration, print_machine, side_by_side, verdict

import treefreeze as tfz

MODEL = eqx.nn.MLP(16, 16, width_size=16, depth=20, key=jax.random.key(0))
X, Y = jax.random.normal(jax.random.key(1), (2, 8, 16))
OPTIMIZER = optax.adamw(1e-3)


def loss(model, x, y):
    return jnp.mean((jax.vmap(model)(x) - y) ** 2)


def usual_step(frozen):
    """The step of Equinox's own guide to freezing."""
    spec = jax.tree.map(eqx.is_inexact_array, MODEL)
    if frozen:
        spec = eqx.tree_at(lambda m: m.layers[:frozen], spec, replace_fn=lambda _: False)

    @eqx.filter_jit
    def step(model, state, x, y):
        params, rest = eqx.partition(model, spec)
        value, grads = eqx.filter_value_and_grad(lambda p: loss(eqx.combine(p, rest), x, y))(params)
        updates, state = OPTIMIZER.update(grads, state, params)
        return eqx.apply_updates(model, updates), state, value

    model, state = MODEL, OPTIMIZER.init(eqx.filter(MODEL, spec))

    def run():
        nonlocal model, state
        model, state, value = step(model, state, X, Y)
        return value

    return run


def compare(frozen, target):
    trainer = tfz.Trainer(loss, MODEL, OPTIMIZER, frozen=[f"layers.{i}" for i in range(frozen)])
    times = side_by_side(ours=lambda: trainer.step(X, Y), usual=usual_step(frozen))
    ratio = times["usual"] / times["ours"]
    print(
        f"{frozen} of 21 layers frozen: {duration(times['ours'])} against "
        f"{duration(times['usual'])}, {ratio:.1f} times as fast; "
        f"target {target}: {verdict(ratio >= target)}"
    )


def resident_megabytes():
    if not os.path.exists("/proc/self/statm"):
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6  # macOS: the peak, in bytes
    with open("/proc/self/statm") as stats:
        return int(stats.read().split()[1]) * resource.getpagesize() / 1e6


def memory():
    trainer = tfz.Trainer(loss, MODEL, OPTIMIZER)
    readings = []
    for steps in (1000, 10_000):
        for _ in range(steps):
            value = trainer.step(X, Y)
        value.block_until_ready()
        readings.append((resident_megabytes(), len(jax.live_arrays())))
    (before, arrays_before), (after, arrays_after) = readings
    print(
        f"over 10,000 steps: {after - before:+.1f} MB resident, "
        f"{arrays_after - arrays_before:+d} live arrays"
    )


if __name__ == "__main__":
    print_machine()
    compare(frozen=0, target=5)
    compare(frozen=16, target=10)
    memory()
