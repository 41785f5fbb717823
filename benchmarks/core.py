"""The cost of `filter_jit`, `partition` and `select`, and the size of a packed optimiser state.

Run with `python benchmarks/core.py`.
"""

import functools
import gc
import time
import tracemalloc

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from timing import duration, print_machine, side_by_side, verdict

import treefreeze as tfz

SIZES = (10, 100, 1000)
JUDGED = 100  # the targets are set for this many arrays


def mlp(arrays):
    return eqx.nn.MLP(8, 8, 8, depth=arrays // 2 - 1, key=jax.random.key(0))


def change_one_leaf(model):
    return eqx.tree_at(lambda m: m.layers[0].bias, model, model.layers[0].bias + 1)


def one_array(model):
    return sum(layer.weight.sum() + layer.bias.sum() for layer in model.layers)


def jitted_three_ways(fun, model):
    return side_by_side(
        ours=functools.partial(tfz.filter_jit(fun), model),
        equinox=functools.partial(eqx.filter_jit(fun), model),
        jax=functools.partial(jax.jit(fun), eqx.filter(model, eqx.is_array)),
    )


def report(arrays, times, met=None):
    others = "  ".join(
        f"{name} {duration(seconds):>8} ({seconds / times['ours']:.2f} times ours)"
        for name, seconds in times.items()
        if name != "ours"
    )
    judged = verdict(met) if arrays == JUDGED and met is not None else ""
    print(f"  {arrays:>5} arrays  ours {duration(times['ours']):>8}  {others}  {judged}")


def calls():
    models = {arrays: mlp(arrays) for arrays in SIZES}
    print("filter_jit, one leaf changed. Target: 3 times as fast as Equinox, faster than jax.jit")
    for arrays, model in models.items():
        t = jitted_three_ways(change_one_leaf, model)
        report(arrays, t, t["equinox"] >= 3 * t["ours"] and t["jax"] > t["ours"])
    print("filter_jit, one array returned. Target: at most 1.25 times jax.jit, so 0.80 or more")
    for arrays, model in models.items():
        t = jitted_three_ways(one_array, model)
        report(arrays, t, t["ours"] <= 1.25 * t["jax"])
    print("partition(model, is_inexact_array). Target: twice as fast as Equinox")
    for arrays, model in models.items():
        t = side_by_side(
            ours=functools.partial(tfz.partition, model, tfz.is_inexact_array),
            equinox=functools.partial(eqx.partition, model, eqx.is_inexact_array),
        )
        report(arrays, t, t["equinox"] >= 2 * t["ours"])
    print("combine. No target")
    for arrays, model in models.items():
        halves = tfz.partition(model, tfz.is_inexact_array)
        t = side_by_side(
            ours=functools.partial(tfz.combine, *halves),
            equinox=functools.partial(eqx.combine, *halves),
        )
        report(arrays, t)


def peak_bytes(fun):
    """The most memory that Python and NumPy hold at once for `fun`."""
    tracemalloc.start()
    fun()
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return peak


def best_time(fun, calls):
    """The least time per call. Give a small job more calls, so that it too pays for collection."""
    times = []
    for _ in range(3):
        gc.collect()
        start = time.process_time()
        for _ in range(calls):
            fun()
        times.append((time.process_time() - start) / calls)
    return min(times)


def scaling():
    print("From 10,000 to 100,000 leaves. Target: linear, taken as at most 15 times the cost")
    array = jnp.zeros(2)
    spec = tfz.is_parameter & tfz.path("**.bias")
    trees = [
        {"layers": [{"bias": array, "weight": array} for _ in range(leaves // 2)]}
        for leaves in (10_000, 100_000)
    ]
    for fun in (tfz.select, tfz.partition):
        jobs = [functools.partial(fun, tree, spec) for tree in trees]
        (t0, t1), (m0, m1) = map(best_time, jobs, (10, 1)), map(peak_bytes, jobs)
        print(
            f"  {fun.__name__:>9}  {duration(t0)} to {duration(t1)} ({t1 / t0:.1f} times)  "
            f"{m0 / 1e6:.1f} MB to {m1 / 1e6:.1f} MB ({m1 / m0:.1f} times)  "
            f"{verdict(max(t1 / t0, m1 / m0) <= 15)}"
        )


def optimiser_state():
    print("Adam on 8 rows of a 50257 x 768 table. Target: under 60 kB, and no table-sized mask")
    model = {"table": jnp.zeros((50257, 768))}
    optimizer = tfz.filter_optimizer(optax.adam(1e-3), trainable=tfz.index[-8:])
    size = sum(leaf.nbytes for leaf in jax.tree.leaves(optimizer.init(model)))
    host = peak_bytes(lambda: optimizer.init(model))
    device = jax.jit(optimizer.init).lower(model).compile().memory_analysis().temp_size_in_bytes
    mask = model["table"].size
    print(
        f"  state {size / 1e3:.1f} kB; scratch {host / 1e3:.1f} kB on the host and "
        f"{device / 1e3:.1f} kB on the device, where a mask is {mask / 1e6:.1f} MB  "
        f"{verdict(size < 60e3 and max(host, device) < mask / 10)}"
    )


if __name__ == "__main__":
    print_machine()
    calls()
    scaling()
    optimiser_state()
