"""Train a small model that has a frozen encoder, a partly frozen array and an integer leaf."""

from typing import Any

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float, Int

import treefreeze as tfz

keys = jax.random.split(jax.random.key(0), 4)
model = {
    "embedding": jax.random.normal(keys[0], (10, 8)),
    "encoder": {"weight": jax.random.normal(keys[1], (8, 8)) / 3, "repeats": 2},
    "head": {"weight": jnp.zeros(8), "bias": 0.0},
}
tokens, targets = jnp.arange(10), jax.random.normal(keys[2], (10,))

# Say once what trains: the head, and the last two rows of the embedding.
trainable = tfz.path("head") | (tfz.path("embedding") & tfz.index[-2:])


def loss(model: Any, tokens: Int[Array, " n"], targets: Float[Array, " n"]) -> Float[Array, ""]:
    x = model["embedding"][tokens]
    for _ in range(model["encoder"]["repeats"]):  # still a Python int, under `jit` and `grad`
        x = jnp.tanh(x @ model["encoder"]["weight"])
    return jnp.mean((x @ model["head"]["weight"] + model["head"]["bias"] - targets) ** 2)


print(tfz.summary(model, trainable=trainable))

# Weight decay moves even what has no gradient, so frozen values must be kept from the optimiser.
trainer = tfz.Trainer(loss, model, optax.adamw(0.05, weight_decay=0.01), trainable=trainable)
losses = trainer.fit([(tokens, targets)] * 301, progress=False)
for step in range(0, len(losses), 100):
    print(f"step {step:3}  loss {losses[step]:.4f}")

tfz.assert_frozen(model, trainer.model, ~trainable)
moved = (trainer.model["embedding"] != model["embedding"]).any(axis=1)
print("Embedding rows that moved:", jnp.flatnonzero(moved))
print("The encoder and the other rows are unchanged, bit for bit.")
