"""A step on SmolLM2 in bfloat16, as examples/finetune_smollm2.py takes it, beside Equinox by hand.

python benchmarks/pretrained.py           # the last two layers and all norms; downloads 269 MB
python benchmarks/pretrained.py --lora    # LoRA on the attention of all layers
"""

import argparse
import sys
import types
from pathlib import Path

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from timing import duration, print_machine, side_by_side

import treefreeze as tfz

sys.path.append(str(Path(__file__).parents[1] / "examples"))
import smollm2

TOKENS = jnp.asarray(np.random.default_rng(0).integers(0, 49152, (1, 65)))
NORMS, ATTENTION = tfz.path("**.*norm.weight"), tfz.path("**.{q,v}_proj.weight")
FOR_NORMS, FOR_MATRICES = optax.adam(3e-3), optax.adamw(3e-4, weight_decay=0.1)


class Step:
    """A compiled step of `loss(params, frozen, tokens)`, which keeps its losses."""

    def __init__(self, loss, params, frozen, optimizer, tokens=TOKENS):
        def step(params, state, frozen, tokens):
            value, gradients = jax.value_and_grad(loss)(params, frozen, tokens)
            updates, state = optimizer.update(gradients, state, params)
            return optax.apply_updates(params, updates), state, value

        self.params, self.opt_state = jax.tree.map(jnp.copy, params), optimizer.init(params)
        self.args, self.losses = (frozen, tokens), []
        jitted = jax.jit(step, donate_argnums=(0, 1))
        self.compiled = jitted.lower(self.params, self.opt_state, *self.args).compile()

    def __call__(self):
        *state, value = self.compiled(self.params, self.opt_state, *self.args)
        self.params, self.opt_state = state
        self.losses.append(value)
        return value


class TrainerStep:
    def __init__(self, *args, **kwargs):
        self.trainer, self.losses = tfz.Trainer(*args, **kwargs), []
        self.compiled = self.trainer.lower(TOKENS).compile()

    @property
    def opt_state(self):
        return self.trainer.opt_state

    def __call__(self):
        self.losses.append(self.trainer.step(TOKENS))
        return self.losses[-1]


class WithFactors:
    """Stands for the right side of `h @ weight`, and adds what a LoRA layer does."""

    def __init__(self, weight, factors, scale=1):
        self.weight, self.factors, self.scale = weight, factors, scale

    def __rmatmul__(self, h):
        change = (h @ self.factors.down) @ (self.scale * self.factors.up)
        return h @ self.weight + change.astype(h.dtype)


def cast(tree, dtype):
    return jax.tree.map(lambda x: x.astype(dtype), tree)


def cross_entropy(model, x, tokens):
    scores = smollm2.scores(model, x)
    return optax.softmax_cross_entropy_with_integer_labels(scores, tokens[:, 1:]).mean()


def cut_by_hand(model):
    """The stack cut in two, with a scan for each, `eqx.partition`, and float32 masters."""

    def is_norm(path):
        return path[-1].key.endswith("norm.weight")

    def loss(params, frozen, tokens):
        model = eqx.combine(cast(params, jnp.bfloat16), frozen)
        x = model[smollm2.EMBEDDING][tokens[:, :-1]]
        for part in ("early", "late"):
            x, _ = jax.lax.scan(smollm2.layer, x, model[part])
        return cross_entropy(model, x, tokens)

    cut = {name: leaf for name, leaf in model.items() if name != "layers"}
    cut["early"] = jax.tree.map(lambda x: x[:-2], model["layers"])
    cut["late"] = jax.tree.map(lambda x: x[-2:], model["layers"])
    trains = jax.tree.map_with_path(lambda path, _: is_norm(path) or path[0].key == "late", cut)
    params, frozen = eqx.partition(cut, trains)
    labels = jax.tree.map_with_path(lambda path, _: is_norm(path), params)
    optimizer = optax.multi_transform({True: FOR_NORMS, False: FOR_MATRICES}, labels)
    return Step(loss, cast(params, jnp.float32), frozen, optimizer)


def factors_by_hand(model, params):
    """The factors written into the layer."""

    def layer(x, pair):
        weights, factors = pair
        adapted = {
            name: types.SimpleNamespace(T=WithFactors(weights[name].T, own))
            for name, own in factors.items()
            if own
        }
        return smollm2.layer(x, weights | adapted)

    def loss(params, model, tokens):
        x = model[smollm2.EMBEDDING][tokens[:, :-1]]
        x, _ = jax.lax.scan(layer, x, (model["layers"], params["layers"]))
        return cross_entropy(model, x, tokens)

    return Step(loss, params, model, FOR_MATRICES)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--lora", action="store_true")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    print_machine()
    model = smollm2.stack(smollm2.load())
    if options.lora:
        rule = tfz.low_rank(ATTENTION, 8, in_axis=-1, stacked=1, key=jax.random.key(0))
        what, optimizer = {"trainable": ATTENTION, "via": rule}, FOR_MATRICES
    else:
        what = {"trainable": (tfz.path("layers") & tfz.index[-2:]) | NORMS}
        optimizer = tfz.groups({NORMS: FOR_NORMS, True: FOR_MATRICES})
    params, rest = tfz.split(model, **what)
    steps = {
        "Trainer": TrainerStep(smollm2.loss, model, optimizer, **what),
        "combined": Step(tfz.combined(smollm2.loss), params, rest, optimizer),
        "by hand": factors_by_hand(model, params) if options.lora else cut_by_hand(model),
    }
    times = side_by_side(options.rounds, **steps)
    print(f"{TOKENS.size - 1} tokens; {sum(x.size for x in jax.tree.leaves(params)):,} train")
    print(f"  {'':8} {'step':>9} {'over hand':>9} {'scratch':>9} {'state':>9}  loss, steps 1 and 6")
    for name, step in steps.items():
        scratch = step.compiled.memory_analysis().temp_size_in_bytes / 1e6
        state = sum(x.nbytes for x in jax.tree.leaves(step.opt_state)) / 1e6
        print(
            f"  {name:8} {duration(times[name]):>9} {times[name] / times['by hand']:9.2f} "
            f"{scratch:6.0f} MB {state:6.1f} MB  {step.losses[0]:.3f} -> {step.losses[5]:.3f}"
        )


if __name__ == "__main__":
    main()
