"""Adapt a network with BatchNorm to a new task, unfreezing one block at a time from the top.

    python examples/gradual_unfreezing.py

Freezing a block holds its parameters. Its running statistics are state, which it updates itself,
so a frozen block must also run in inference mode. `reselect` keeps Adam's moments for what already
trains, and starts them afresh for what joins.
"""

from collections.abc import Iterator

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float, PRNGKeyArray

import treefreeze as tfz

INPUTS, WIDTH, DEPTH, BATCH = 4, 32, 3, 128
Inputs, Targets = Float[Array, "batch inputs"], Float[Array, " batch"]


class Block(eqx.Module):
    linear: eqx.nn.Linear
    norm: eqx.nn.BatchNorm

    def __init__(self, inputs: int, key: PRNGKeyArray) -> None:
        self.linear = eqx.nn.Linear(inputs, WIDTH, use_bias=False, key=key)
        self.norm = eqx.nn.BatchNorm(WIDTH, "batch", momentum=0.9, mode="batch")


class Network(eqx.Module):
    blocks: list[Block]
    head: eqx.nn.Linear

    def __init__(self, key: PRNGKeyArray) -> None:
        *keys, head_key = jax.random.split(key, DEPTH + 1)
        self.blocks = [Block(WIDTH if i else INPUTS, key) for i, key in enumerate(keys)]
        self.head = eqx.nn.Linear(WIDTH, "scalar", key=head_key)

    def __call__(
        self, x: Float[Array, " inputs"], state: eqx.nn.State, frozen_blocks: int
    ) -> tuple[Float[Array, ""], eqx.nn.State]:
        for i, block in enumerate(self.blocks):
            x, state = block.norm(block.linear(x), state, inference=i < frozen_blocks)
            x = jax.nn.gelu(x)
        return self.head(x), state


def loss(
    model: Network, state: eqx.nn.State, x: Inputs, y: Targets, frozen_blocks: int
) -> tuple[Float[Array, ""], eqx.nn.State]:
    batched = jax.vmap(model, (0, None, None), (0, None), axis_name="batch")
    predictions, state = batched(x, state, frozen_blocks)
    return jnp.mean((predictions - y) ** 2), state


def task(shift: float, seed: int) -> Iterator[tuple[Inputs, Targets]]:
    """Endless batches. A shift moves the inputs, and changes the function to learn."""
    rng = np.random.default_rng(seed)
    while True:
        x = rng.normal(shift, 1, (BATCH, INPUTS)).astype(np.float32)
        yield jnp.asarray(x), jnp.asarray(np.sin(x[:, 0] + x[:, 1]) + shift * x[:, 2] * x[:, 3])


def train(trainer: tfz.Trainer, shift: float, frozen_blocks: int) -> None:
    batches = ((x, y, frozen_blocks) for x, y in task(shift, seed=trainer.steps))
    trainer.fit(batches, steps=200, progress=False)


def main() -> None:
    model, state = eqx.nn.make_with_state(Network)(jax.random.key(0))
    pretraining = tfz.Trainer(loss, model, optax.adam(1e-2), state=state)
    train(pretraining, shift=0.0, frozen_blocks=0)
    model, state = pretraining.model, pretraining.state

    held_out = next(task(shift=0.5, seed=12345))
    evaluate = tfz.filter_jit(lambda model, state: loss(model, state, *held_out, DEPTH)[0])
    scores = [float(evaluate(model, state))]
    print(f"{'trains':24}{'elements':>9}{'held-out loss':>15}")
    print(f"{'nothing':24}{0:9}{scores[0]:15.3f}")

    trainer = tfz.Trainer(loss, model, optax.adamw(3e-3), trainable="head", state=state)
    for frozen_blocks in range(DEPTH, -1, -1):
        frozen = [f"blocks.{i}" for i in range(frozen_blocks)]
        trainer.reselect(trainable=True, frozen=frozen)
        train(trainer, shift=0.5, frozen_blocks=frozen_blocks)

        tfz.assert_frozen(model, trainer.model, frozen)
        for block in model.blocks[:frozen_blocks]:
            tfz.assert_frozen(state.substate(block), trainer.state.substate(block))
        scores.append(float(evaluate(trainer.model, trainer.state)))
        stage = f"+ blocks.{frozen_blocks}" if frozen_blocks < DEPTH else "head"
        print(f"{stage:24}{trainer.selection.size:9,}{scores[-1]:15.3f}")

    assert scores[-1] < scores[1] / 2 < scores[0] / 2
    print("Until its turn came, each block kept its parameters and its statistics, bit for bit.")


if __name__ == "__main__":
    main()
