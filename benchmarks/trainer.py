"""What `Trainer` costs beside a step or a loop that is written by hand."""

import functools
import signal
import statistics
import time
from unittest import mock

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from timing import duration, print_machine, resident_megabytes, side_by_side, verdict

import treefreeze as tfz
from treefreeze._trainer import bundles, interrupts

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


def report(what, times, ours, theirs, target):
    ratio = times[ours] / times[theirs]
    print(
        f"{what}: {duration(times[ours])} against {duration(times[theirs])}, {ratio:.2f} times "
        f"the time; target {target}: {verdict(ratio <= target)}"
    )


def first_step():
    contenders = {
        "ours": lambda: tfz.Trainer(loss, MODEL, OPTIMIZER).step(X, Y),
        "usual": lambda: usual_step(0)(),
    }
    samples = {name: [] for name in contenders}
    for _ in range(5):
        for name, run in contenders.items():
            jax.clear_caches()
            start = time.perf_counter()
            jax.block_until_ready(run())
            samples[name].append(time.perf_counter() - start)
    times = {name: statistics.median(each) for name, each in samples.items()}
    report("making a trainer and its first step", times, "ours", "usual", 1.5)


def shortcuts():
    """What is gained by bundling small arrays, and by calling `_signal` in place of `signal`."""

    def step(trainer, module):
        interrupts._signal = module
        return trainer.step(X, Y)

    private, trainer = interrupts._signal, tfz.Trainer(loss, MODEL, OPTIMIZER)
    with mock.patch.object(bundles, "_SMALL", 0):
        loose = tfz.Trainer(loss, MODEL, OPTIMIZER)
        loose.step(X, Y)
    times = side_by_side(
        bundles=lambda: step(loose, private),
        _signal=lambda: step(trainer, signal),
        ours=lambda: step(trainer, private),
    )
    for name in "bundles", "_signal":
        print(f"a step without {name} takes {times[name] / times['ours']:.2f} times the time")


def compiled_loop(steps=20_000):
    x = jnp.linspace(0, 1, 100)
    y, optimizer = 2 * jnp.exp(-3 * x), optax.adam(1e-2)
    model = {"height": jnp.array(1.0), "offset": jnp.array(0.0), "rate": jnp.array(1.0)}

    def misfit(model):
        return jnp.mean((model["height"] * jnp.exp(-model["rate"] * x) + model["offset"] - y) ** 2)

    def step(carry, _):
        free, state = carry
        value, grads = jax.value_and_grad(lambda free: misfit(model | free))(free)
        updates, state = optimizer.update(grads, state, free)
        return (optax.apply_updates(free, updates), state), value

    scan = jax.jit(lambda free: jax.lax.scan(step, (free, optimizer.init(free)), length=steps))
    trainer = tfz.Trainer(misfit, model, optimizer, frozen="offset")
    params, opt_state = trainer.params, trainer.opt_state

    def fit():
        trainer.replace(params=params, opt_state=opt_state)
        return trainer.fit(steps=steps, progress=False)

    times = side_by_side(ours=fit, scan=lambda: scan({k: model[k] for k in ("height", "rate")}))
    report(f"fit(steps={steps:_}) beside lax.scan", times, "ours", "scan", 3)


def check_for_nan(batch):
    model = eqx.nn.MLP(1024, 1024, width_size=1024, depth=9, key=jax.random.key(0))
    x, y = jax.random.normal(jax.random.key(1), (2, batch, 1024))
    params, static = eqx.partition(model, eqx.is_array)

    @functools.partial(jax.jit, donate_argnums=0)
    def unchecked(carry, x, y):
        params, state = carry
        value, grads = jax.value_and_grad(lambda p: loss(eqx.combine(p, static), x, y))(params)
        updates, state = OPTIMIZER.update(grads, state, params)
        return (optax.apply_updates(params, updates), state), value

    carry = jax.tree.map(jnp.copy, (params, OPTIMIZER.init(params)))

    def by_hand():
        nonlocal carry
        carry, _ = unchecked(carry, x, y)
        return carry

    trainer = tfz.Trainer(loss, model, OPTIMIZER)
    without = tfz.Trainer(loss, model, OPTIMIZER, check_finite=False)
    times = side_by_side(
        check=lambda: trainer.step(x, y),
        no_check=lambda: without.step(x, y),
        by_hand=by_hand,
        seconds=0.3,
    )
    for name in "check", "no_check":
        report(f"10.5M elements, batch {batch}, {name}", times, name, "by_hand", 1.1)
    scratch = (
        f"{lowered.compile().memory_analysis().temp_size_in_bytes / 1e6:.0f} MB"
        for lowered in (trainer.lower(x, y), without.lower(x, y), unchecked.lower(carry, x, y))
    )
    print("  scratch memory: {} and {} against {}, for a model of 42 MB".format(*scratch))


def reading():
    table, ids = jnp.ones((50_257, 768)), jnp.arange(256)

    def lookup(table, ids):
        return jnp.mean(table[ids] ** 2)

    trainer = tfz.Trainer(lookup, table, OPTIMIZER, trainable=tfz.index[:4])
    times = side_by_side(
        alone=lambda: trainer.step(ids),
        params=lambda: (trainer.step(ids), trainer.params, trainer.evaluate(lookup, ids)),
        model=lambda: (trainer.step(ids), trainer.model),
    )
    print(
        f"4 rows of a 154 MB table: a step takes {duration(times['alone'])}; with `params` and "
        f"`evaluate` {duration(times['params'])}; with `model` {duration(times['model'])}"
    )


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
    compare(frozen=0, target=9)
    compare(frozen=16, target=10)
    memory()
    shortcuts()
    first_step()
    compiled_loop()
    check_for_nan(batch=64)
    check_for_nan(batch=512)
    reading()
