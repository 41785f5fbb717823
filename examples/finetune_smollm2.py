"""Teach SmolLM2 a short text in its own bfloat16, in three ways, with layers stacked for `scan`.

First its last two layers and all its norms train. Then LoRA does, and is exported for PEFT. Last
comes DoRA, written here with `adapted`.

    pip install ".[examples]"
    python examples/finetune_smollm2.py [--adapter FOLDER]

The first run downloads 269 MB from Hugging Face. `benchmarks/pretrained.py` times the first way
beside the same model split by hand.
"""

import argparse
import tempfile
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


def megabytes(tree: PyTree) -> float:
    return sum(leaf.nbytes for leaf in jax.tree.leaves(tree)) / 1e6


def train(trainer: tfz.Trainer, tokens: Tokens, steps: int) -> None:
    losses = trainer.fit([tokens] * steps)
    print("Loss:", " -> ".join(f"{loss:.3f}" for loss in [*losses[:-1:3], losses[-1]]))
    print(f"Optimiser state: {megabytes(trainer.opt_state):.1f} MB.")
    assert losses[-1] < losses[0]


def last_layers_and_norms(model: Params, tokens: Tokens, steps: int) -> Params:
    trainable = LAST_LAYERS | NORMS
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
    return tuned


def lora(model: Params, tokens: Tokens, steps: int, folder: Path) -> None:
    settings = {"rank": 8, "alpha": 16, "in_axis": -1, "key": jax.random.key(0)}
    rule = tfz.low_rank(ATTENTION, stacked=1, **settings)
    trainer = tfz.Trainer(smollm2.loss, model, optax.adam(2e-3), trainable=ATTENTION, via=rule)
    train(trainer, tokens, steps)

    # PEFT has a module for each layer, so the export is a split with the checkpoint's own names.
    checkpoint = smollm2.unstack(model)
    _, rest = tfz.split(checkpoint, trainable=ATTENTION, via=tfz.low_rank(ATTENTION, **settings))
    tfz.save_peft(folder, smollm2.unstack(trainer.params), rest)
    size = sum(file.stat().st_size for file in folder.glob("adapter_*")) / 1e6
    print(f"Adapter for peft.PeftModel.from_pretrained: {size:.2f} MB.")

    params, _ = tfz.load_peft(folder, checkpoint)
    tfz.assert_frozen(trainer.params, smollm2.stack(params))
    print("It loads back bit for bit.")


def dora(model: Params, tokens: Tokens, steps: int, rank: int = 8, alpha: float = 16) -> None:
    def init(w: Float[Array, "outputs inputs"], key: PRNGKeyArray) -> Params:
        a = jax.random.uniform(key, (rank, w.shape[1]), minval=-1) / w.shape[1] ** 0.5
        norms = jnp.linalg.norm(w.astype(jnp.float32), axis=1)
        return {"a": a, "b": jnp.zeros((len(w), rank)), "magnitude": norms}

    def apply(w: Float[Array, "outputs inputs"], p: Params) -> Float[Array, "outputs inputs"]:
        w = w + (alpha / rank * p["b"]) @ p["a"]
        return (p["magnitude"] / jax.lax.stop_gradient(jnp.linalg.norm(w, axis=1)))[:, None] * w

    rule = tfz.adapted(ATTENTION, init, apply, key=jax.random.key(0), stacked=1)
    trainer = tfz.Trainer(smollm2.loss, model, optax.adam(2e-3), trainable=ATTENTION, via=rule)
    train(trainer, tokens, steps)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=12, help="how many each way (default: 12)")
    parser.add_argument("--adapter", type=Path, help="keep the LoRA adapter in this folder")
    arguments = parser.parse_args()
    if arguments.steps < 2:
        parser.error("--steps must be at least 2, to see the loss fall")
    model, text = smollm2.stack(smollm2.load()), Text(smollm2.REPOSITORY, smollm2.logits)
    tokens = text.encode(STORY)

    tuned = last_layers_and_norms(model, tokens, arguments.steps)
    print(f"\n{PROMPT}...")
    print(f"  pretrained: {text.continuation(model, PROMPT, 6)!r}")
    print(f"  fine-tuned: {text.continuation(tuned, PROMPT, 6)!r}")
    print("\nLoRA on the attention of all layers")
    with tempfile.TemporaryDirectory() as folder:
        lora(model, tokens, arguments.steps, arguments.adapter or Path(folder))
    print("\nDoRA on the same matrices")
    dora(model, tokens, arguments.steps)


if __name__ == "__main__":
    main()
