"""An AdamW step with `adapted` on unchanged layers, beside the same method written in by hand.

python benchmarks/adapters.py               # every row
python benchmarks/adapters.py dora scan     # only the rows with all of these words
"""

import argparse
import functools
import itertools

import equinox as eqx
import jax
import jax.numpy as jnp
from backward import Step, error, normal, report
from flax import nnx
from timing import duration, print_machine, side_by_side

import treefreeze as tfz

LAYERS, WIDTH, BATCH, RANK = 4, 1536, 128, 8
QUERIES = WIDTH // 3
KEY = jax.random.key(0)


def factors(key, outputs):
    return {"a": jax.random.normal(key, (RANK, WIDTH)) / WIDTH, "b": jnp.zeros((outputs, RANK))}


# Each method is its `init`, its `apply`, and its layer by hand. `out` is the weight's output axis.
def dora(out):
    def merged(w, p):
        return w + (p["a"].T @ p["b"].T if out else p["b"] @ p["a"])

    def gain(w, p):
        return p["m"] / jax.lax.stop_gradient(jnp.linalg.norm(merged(w, p), axis=1 - out))

    return (
        lambda w, key: factors(key, WIDTH) | {"m": jnp.linalg.norm(w, axis=1 - out)},
        lambda w, p: merged(w, p) * jnp.expand_dims(gain(w, p), 1 - out),
        lambda y, x, w, p: (y + (x @ p["a"].T) @ p["b"].T) * gain(w, p),
    )


def ia3(out):
    return (
        lambda w, key: jnp.ones(WIDTH),
        lambda w, gain: w * jnp.expand_dims(gain, 1 - out),
        lambda y, x, w, gain: y * gain,
    )


def fused(out):
    def apply(w, p):
        update = p["b"] @ p["a"]
        return w.at[:, :QUERIES].add(update.T) if out else w.at[:QUERIES].add(update)

    return (
        lambda w, key: factors(key, QUERIES),
        apply,
        lambda y, x, w, p: y.at[:, :QUERIES].add((x @ p["a"].T) @ p["b"].T),
    )


METHODS = {"dora": dora, "ia3": ia3, "lora on a slice": fused}
# For each library: how to make a layer, call it and read its weight; and the output axis of that.
LIBRARIES = {
    "equinox": (
        lambda key: eqx.nn.Linear(WIDTH, WIDTH, use_bias=False, key=key),
        lambda layer, x: jax.vmap(layer)(x),
        lambda layer: layer.weight,
        0,
    ),
    "nnx": (
        lambda key: nnx.Linear(WIDTH, WIDTH, use_bias=False, rngs=nnx.Rngs(key)),
        lambda layer, x: layer(x),
        lambda layer: layer.kernel.get_value(),
        1,
    ),
}
LOOPS = ["unrolled", "checkpoint", "scan", "scan and checkpoint"]


def through(loop, layer, x, *layers):
    def step(x, own):
        return jnp.tanh(layer(x, *own))

    step = jax.checkpoint(step) if "checkpoint" in loop else step
    if "scan" in loop:
        return error(jax.lax.scan(lambda x, own: (step(x, own), None), x, layers)[0])
    return error(functools.reduce(step, zip(*layers, strict=True), x))


def compare(method, library, loop, rounds):
    make, call, weight, out = LIBRARIES[library]
    init, apply, written_in = METHODS[method](out)
    keys, x, is_stacked = jax.random.split(KEY, LAYERS), normal(BATCH, WIDTH), "scan" in loop
    model = jax.vmap(make)(keys) if is_stacked else list(map(make, keys))
    rule = tfz.adapted(True, init, apply, key=KEY, stacked=int(is_stacked))
    params, rest = tfz.split(model, via=rule)

    def layer_by_hand(x, layer, own):
        return written_in(call(layer, x), x, weight(layer), weight(own))

    def by_hand(params, model, x):
        return through(loop, layer_by_hand, x, model, params)

    loss = tfz.combined(lambda model, x: through(loop, lambda x, layer: call(layer, x), x, model))
    steps = {
        "combined": Step(loss, params, (rest, x), donate=False),
        "by hand": Step(by_hand, params, (model, x), donate=False),
    }
    times = side_by_side(rounds, **steps)
    flops = {name: step.compiled.cost_analysis()["flops"] for name, step in steps.items()}
    scratch = {k: step.compiled.memory_analysis().temp_size_in_bytes for k, step in steps.items()}
    print(f"{method}, {library}, {loop}")
    for name in steps:
        print(f"  {name:8} {duration(times[name]):>9} {scratch[name] / 1e6:8.1f} MB scratch")
    report("time over that by hand", times["combined"] / times["by hand"], at_most=1.25)
    report("FLOPs over those by hand", flops["combined"] / flops["by hand"], at_most=1.15)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("words", nargs="*", help="run the rows with all of these words")
    parser.add_argument("--rounds", type=int, default=9)
    options = parser.parse_args()
    print_machine()
    for row in itertools.product(METHODS, LIBRARIES, LOOPS):
        if all(word in " ".join(row) for word in options.words):
            compare(*row, options.rounds)


if __name__ == "__main__":
    main()
