"""Teach SmolLM2 a short text in its own bfloat16, in several ways, with layers stacked for `scan`.

    pip install ".[examples]"
    python examples/finetune_smollm2.py [WAY ...] [--adapter FOLDER]

norms    its last two layers and all its norms
last     its last two layers alone
cached   the same, with the frozen layers' work done once
lora     LoRA on the attention of all layers, exported for PEFT
qlora    the same, with every matrix in 4 bits
dora     DoRA, written here with `adapted`

The first run downloads 269 MB from Hugging Face. `benchmarks/pretrained.py` times the first way
beside the same model split by hand.
"""

import argparse
import tempfile
import time
from pathlib import Path

import jax
import jax.numpy as jnp
import optax
import smollm2
from jaxtyping import Array, Float, PRNGKeyArray, PyTree
from smollm2 import Params, Tokens
from text import PROMPT, STORY, Text

import treefreeze as tfz

NORMS = tfz.path("**.*norm.weight")
LAST_LAYERS = tfz.path("layers") & tfz.index[-2:]
ATTENTION = tfz.path("**.{q,v}_proj.weight")
MATRICES = tfz.path("**.*_proj.weight") | smollm2.EMBEDDING


def megabytes(tree: PyTree) -> float:
    return sum(leaf.nbytes for leaf in jax.tree.leaves(tree)) / 1e6


def pretrained() -> Params:
    return smollm2.stack(smollm2.load())


def train(trainer: tfz.Trainer, batch: Tokens | tfz.Precomputed, steps: int) -> None:
    first = float(trainer.step(batch))  # This one compiles.
    start = time.perf_counter()
    losses = [first, *trainer.fit([batch] * (steps - 1))]
    seconds = (time.perf_counter() - start) / (steps - 1)
    print("Loss:", " -> ".join(f"{loss:.3f}" for loss in [*losses[:-1:3], losses[-1]]))
    print(
        f"A step takes {seconds:.2f} s. Frozen weights: {megabytes(trainer.rest):.0f} MB. "
        f"Optimiser state: {megabytes(trainer.opt_state):.1f} MB."
    )
    assert losses[-1] < losses[0]


def last_layers_and_norms(text: Text, tokens: Tokens, steps: int) -> None:
    model, trainable = pretrained(), LAST_LAYERS | NORMS
    print(tfz.summary(model, trainable=trainable), end="\n\n")
    # Each element goes to the first group that selects it, so no norm decays.
    rates = tfz.groups({NORMS: optax.adam(3e-3), True: optax.adamw(3e-4, weight_decay=0.1)})
    optimizer = optax.chain(optax.clip_by_global_norm(1.0), rates)
    trainer = tfz.Trainer(smollm2.loss, model, optimizer, trainable=trainable)
    train(trainer, tokens, steps)

    # Many steps are too small for bfloat16. They add up in the trainer's float32 masters.
    tuned = trainer.model
    for name, spec in {"norms": NORMS, "last layers' matrices": LAST_LAYERS - NORMS}.items():
        before, after = (tfz.ravel(each, trainable=spec)[0] for each in (model, tuned))
        moved = int(jnp.sum(before != after))
        print(f"Of the {before.size:,} weights in the {name}, {moved:,} moved.")
        assert moved > 0
    assert {leaf.dtype.name for leaf in jax.tree.leaves(tuned)} == {"bfloat16"}
    tfz.assert_frozen(model, tuned, ~trainable)
    print("The model is still bfloat16, and everything else kept its bits.")
    print(f"{PROMPT}...")
    print(f"  pretrained: {text.continuation(model, PROMPT, 6)!r}")
    print(f"  fine-tuned: {text.continuation(tuned, PROMPT, 6)!r}")


def last_layers(tokens: Tokens, steps: int, cached: bool = False) -> None:
    trainer = tfz.Trainer(smollm2.loss, pretrained(), optax.adam(3e-4), trainable=LAST_LAYERS)
    if cached:
        batch = trainer.precompute(tokens)
        print(f"The input of layer 28 and the labels take {batch.nbytes / 1e3:.0f} kB.")
    train(trainer, batch if cached else tokens, steps)


def lora(tokens: Tokens, steps: int, folder: Path, quantize: bool = False) -> None:
    settings = {"rank": 8, "alpha": 16, "in_axis": -1, "key": jax.random.key(0)}
    rules = [tfz.low_rank(ATTENTION, stacked=1, **settings)]
    rules += [tfz.quantized(MATRICES)] if quantize else []
    # Nothing else refers to this model, so its matrices are freed once they are quantised.
    trainer = tfz.Trainer(
        smollm2.loss, pretrained(), optax.adam(2e-3), trainable=ATTENTION, via=rules
    )
    train(trainer, tokens, steps)

    # PEFT has a module for each layer, so the export is a split with the checkpoint's own names.
    factors, checkpoint = trainer.params, smollm2.load()
    _, rest = tfz.split(checkpoint, trainable=ATTENTION, via=tfz.low_rank(ATTENTION, **settings))
    tfz.save_peft(folder, smollm2.unstack(factors), rest)
    size = sum(file.stat().st_size for file in folder.glob("adapter_*")) / 1e6
    print(f"Adapter for peft.PeftModel.from_pretrained: {size:.2f} MB.")

    params, _ = tfz.load_peft(folder, checkpoint)
    tfz.assert_frozen(factors, smollm2.stack(params))
    print("It loads back bit for bit.")


def dora(tokens: Tokens, steps: int, rank: int = 8, alpha: float = 16) -> None:
    def init(w: Float[Array, "outputs inputs"], key: PRNGKeyArray) -> Params:
        a = jax.random.uniform(key, (rank, w.shape[1]), minval=-1) / w.shape[1] ** 0.5
        norms = jnp.linalg.norm(w.astype(jnp.float32), axis=1)
        return {"a": a, "b": jnp.zeros((len(w), rank)), "magnitude": norms}

    def apply(w: Float[Array, "outputs inputs"], p: Params) -> Float[Array, "outputs inputs"]:
        w = w + (alpha / rank * p["b"]) @ p["a"]
        return (p["magnitude"] / jax.lax.stop_gradient(jnp.linalg.norm(w, axis=1)))[:, None] * w

    rule = tfz.adapted(ATTENTION, init, apply, key=jax.random.key(0), stacked=1)
    trainer = tfz.Trainer(
        smollm2.loss, pretrained(), optax.adam(2e-3), trainable=ATTENTION, via=rule
    )
    train(trainer, tokens, steps)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("ways", nargs="*", help="which of the ways to try (default: all)")
    parser.add_argument("--steps", type=int, default=12, help="how many each way (default: 12)")
    parser.add_argument("--adapter", type=Path, help="keep the last adapter in this folder")
    arguments = parser.parse_args()
    if (steps := arguments.steps) < 2:
        parser.error("--steps must be at least 2, to see the loss fall")
    text = Text(smollm2.REPOSITORY, smollm2.logits)
    tokens = text.encode(STORY)
    with tempfile.TemporaryDirectory() as temporary:
        folder = arguments.adapter or Path(temporary)
        ways = {
            "norms": lambda: last_layers_and_norms(text, tokens, steps),
            "last": lambda: last_layers(tokens, steps),
            "cached": lambda: last_layers(tokens, steps, cached=True),
            "lora": lambda: lora(tokens, steps, folder),
            "qlora": lambda: lora(tokens, steps, folder, quantize=True),
            "dora": lambda: dora(tokens, steps),
        }
        if not set(arguments.ways) <= ways.keys():
            parser.error(f"the ways are {', '.join(ways)}")
        for name in arguments.ways or ways:
            print(f"\n== {name}")
            ways[name]()


if __name__ == "__main__":
    main()
