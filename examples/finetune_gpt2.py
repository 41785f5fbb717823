"""Teach distilgpt2 a short text by training only its biases and a few rows of its embedding.

    pip install ".[examples]"
    python examples/finetune_gpt2.py [--delta FILE] [--plot FILE]

The first run downloads 353 MB from Hugging Face. The manual's picture of this selection comes from
`--plot docs/images/distilgpt2.png`.
"""

import argparse
import tempfile
from pathlib import Path

import gpt2
import jax
import optax
from jaxtyping import PyTree
from text import PROMPT, STORY, Text

import treefreeze as tfz

NEW_WORDS = " Skerry heron Quill"


def size_in_bytes(tree: PyTree) -> int:
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


def finetune(steps: int, delta: Path, picture: Path | None) -> None:
    pretrained, text = gpt2.load(), Text(gpt2.REPOSITORY, gpt2.logits)
    tokens = text.encode(STORY)

    # "**.bias" alone would also train the causal masks. Drop the subtraction to see summary warn.
    biases = tfz.path("**.bias") - tfz.path(gpt2.CAUSAL_MASKS)
    rows = tfz.path(gpt2.EMBEDDING) & tfz.index[text.encode(NEW_WORDS)[0]]
    trainable = biases | rows
    print(tfz.summary(pretrained, trainable=trainable), end="\n\n")
    if picture:
        tfz.plot(pretrained, trainable=trainable).savefig(picture, dpi=90)

    optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(5e-3))
    trainer = tfz.Trainer(gpt2.loss, pretrained, optimizer, trainable=trainable)
    losses = trainer.fit([tokens] * steps)
    print("Loss:", " -> ".join(f"{loss:.3f}" for loss in [*losses[:-1:5], losses[-1]]))
    assert losses[-1] < losses[0]

    weights = tfz.filter(pretrained, gpt2.CAUSAL_MASKS, inverse=True)
    ours, full = map(size_in_bytes, (trainer.opt_state, jax.eval_shape(optimizer.init, weights)))
    print(f"Optimiser state: {ours / 1e6:.2f} MB; full fine-tuning needs {full / 1e6:.0f} MB.")

    tfz.assert_frozen(pretrained, trainer.model, ~trainable)
    print("Everything else kept its bits.")

    tfz.save(delta, trainer.model, trainable)
    stored, trained = delta.stat().st_size, size_in_bytes(tfz.filter(trainer.model, trainable))
    print(f"Delta file: {stored / 1e3:.0f} kB, for {trained / 1e3:.0f} kB of trained values.")
    assert stored < 1.1 * trained

    tuned = tfz.load(delta, pretrained, require=trainable)
    tfz.assert_frozen(trainer.model, tuned)
    print(f"\n{PROMPT}...")
    print(f"  pretrained:     {text.continuation(pretrained, PROMPT)!r}")
    print(f"  with the delta: {text.continuation(tuned, PROMPT)!r}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=30, help="how many to train (default: 30)")
    parser.add_argument("--delta", type=Path, help="keep the trained values in this file")
    parser.add_argument("--plot", type=Path, help="draw what trains into this image file")
    arguments = parser.parse_args()
    if arguments.steps < 2:
        parser.error("--steps must be at least 2, to see the loss fall")
    with tempfile.TemporaryDirectory() as folder:
        delta = arguments.delta or Path(folder, "delta.safetensors")
        finetune(arguments.steps, delta, arguments.plot)


if __name__ == "__main__":
    main()
