"""A LoRA step on distilgpt2, beside Hugging Face PEFT on PyTorch, and factors by hand in JAX.

    pip install ".[test,peft]"
    python benchmarks/beside_peft.py    # downloads 353 MB

All take AdamW steps in float32 with no dropout, on the same tokens and from the same factors,
which go to PEFT through `save_peft`. PyTorch runs eagerly, as PEFT's own examples do.
"""

import argparse
import sys
import tempfile
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import peft
import torch
import transformers
from pretrained import Step, WithFactors
from timing import duration, print_machine, side_by_side, verdict

import treefreeze as tfz

sys.path.append(str(Path(__file__).parents[1] / "examples"))
import gpt2

RANK, ALPHA, RATE, DECAY, TARGET = 8, 16, 1e-3, 0.01, 0.7
ATTENTION = tfz.path("**.c_attn.weight")


def loss_by_hand(params, model, tokens):
    adapted = {n: WithFactors(model[n], own, ALPHA / RANK) for n, own in params.items() if own}
    return gpt2.loss(model | adapted, tokens)


def peft_step(trainer, tokens, losses):
    base = transformers.AutoModelForCausalLM.from_pretrained(gpt2.REPOSITORY)
    with tempfile.TemporaryDirectory() as folder:
        tfz.save_peft(folder, trainer.params, trainer.rest)
        model = peft.PeftModel.from_pretrained(base, folder, is_trainable=True).eval()
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer, tokens = torch.optim.AdamW(trained, RATE, weight_decay=DECAY), torch.tensor(tokens)

    def step():
        logits = model(input_ids=tokens[:, :-1], use_cache=False).logits
        loss = torch.nn.functional.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())

    return step


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--batch", type=int, default=4)
    parser.add_argument("--length", type=int, default=64)
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()
    print_machine()
    tokens = np.random.default_rng(0).integers(0, 50257, (options.batch, options.length + 1))
    lora = tfz.low_rank(ATTENTION, RANK, in_axis=-2, alpha=ALPHA, key=jax.random.key(0))
    optimizer = optax.adamw(RATE, weight_decay=DECAY)
    model, batch = gpt2.load(), jnp.asarray(tokens)
    trainer = tfz.Trainer(gpt2.loss, model, optimizer, trainable=ATTENTION, via=lora)
    hand = Step(loss_by_hand, trainer.params, model, optimizer, batch)
    losses = {"Trainer": [], "hand": hand.losses, "PEFT": []}
    times = side_by_side(
        options.rounds,
        Trainer=lambda: losses["Trainer"].append(float(trainer.step(batch))),
        hand=hand,
        PEFT=peft_step(trainer, tokens, losses["PEFT"]),
    )
    print(
        f"Rank {RANK} on c_attn, {options.batch} x {options.length} tokens\n"
        f"peft {peft.__version__}, torch {torch.__version__} on {torch.get_num_threads()} threads"
    )
    for name, own in losses.items():
        print(f"  {name:8} {duration(times[name]):>9}   loss {own[0]:.4f}, at step 6 {own[5]:.4f}")
    print(f"  time over that by hand: {times['Trainer'] / times['hand']:.2f}")
    ratio = times["Trainer"] / times["PEFT"]
    print(f"  time over that of PEFT: {ratio:.2f} (under {TARGET}: {verdict(ratio < TARGET)})")


if __name__ == "__main__":
    main()
