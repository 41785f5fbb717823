"""An AdamW step of QLoRA on twelve 1024 x 1024 layers, beside LoRA in float32, and beside Qwix.

pip install qwix    # or its rows are left out
python benchmarks/quantized.py
"""

import argparse

import jax
import jax.numpy as jnp
from backward import Step, error, normal, report
from flax import linen
from timing import duration, print_machine, side_by_side

import treefreeze as tfz

LAYERS, WIDTH, RANK = 12, 1024, 8
KEY = jax.random.key(0)
MOST_MEMORY = {"nf4": 0.35, "int8": 0.5}


class Layer(linen.Module):
    @linen.compact
    def __call__(self, h, _=None):
        return jnp.tanh(linen.Dense(WIDTH, use_bias=False)(h)), None


class Network(linen.Module):
    is_scanned: bool

    @linen.compact
    def __call__(self, h):
        if self.is_scanned:
            options = {"variable_axes": {"params": 0}, "split_rngs": {"params": True}}
            return error(linen.scan(Layer, length=LAYERS, **options)()(h, None)[0])
        for _ in range(LAYERS):
            h, _ = Layer()(h)
        return error(h)


def ours(network, kind, x):
    rules = [tfz.low_rank(True, RANK, in_axis=-2, stacked=int(network.is_scanned), key=KEY)]
    rules += [tfz.quantized(True, kind)] if kind else []
    params, rest = tfz.split(network.init(KEY, x), via=rules)
    return Step(tfz.combined(network.apply), params, (rest, x), donate=False)


def with_qwix(network, kind, x):
    import qwix

    rule = qwix.LoraRule(weight_qtype=kind, tile_size=64, rank=RANK, alpha=RANK)
    adapted = qwix.apply_lora_to_model(network, qwix.LoraProvider([rule]))
    params, frozen = tfz.partition(adapted.init(KEY, x), tfz.path(lambda name: "lora" in name))

    def loss(params, frozen, x):
        return adapted.apply(tfz.combine(params, frozen), x)

    return Step(loss, params, (frozen, x), donate=False)


def steps(network, batch):
    x = normal(batch, WIDTH)
    result = {kind or "float32": ours(network, kind, x) for kind in (None, *MOST_MEMORY)}
    try:
        return result | {f"Qwix {kind}": with_qwix(network, kind, x) for kind in MOST_MEMORY}
    except ImportError as missing:
        print(f"  Qwix is left out: {missing}")
        return result


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=9)
    rounds = parser.parse_args().rounds
    print_machine()
    for name, network in {"unrolled": Network(False), "scanned": Network(True)}.items():
        print(f"{name}, batch 16: arguments and scratch over the float32 weights")
        for label, step in steps(network, 16).items():
            memory = step.compiled.memory_analysis()
            nbytes = memory.argument_size_in_bytes + memory.temp_size_in_bytes
            report(label, nbytes / (4 * LAYERS * WIDTH**2), at_most=MOST_MEMORY.get(label))
        times = side_by_side(rounds, **steps(network, 256))
        print(f"{name}, batch 256: time over the {duration(times['float32'])} of float32")
        for label in [label for label in times if label != "float32"]:
            at_most = 1.4 if label in MOST_MEMORY else None
            report(label, times[label] / times["float32"], at_most=at_most)


if __name__ == "__main__":
    main()
