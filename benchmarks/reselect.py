"""Whether many calls of `Trainer.reselect` get slower, or take more and more memory."""

import statistics
import time

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from timing import duration, print_machine, resident_megabytes

import treefreeze as tfz

ROUNDS = 50


def run(title, model, selections, fresh):
    x, traces = jnp.ones((8, model.in_size)), []

    def loss(model, x):
        traces.append(1)
        return jnp.mean(jax.vmap(model)(x) ** 2)

    trainer, seconds, resident = tfz.Trainer(loss, model, optax.adamw(1e-3)), [], []
    for selection in selections:
        start = time.perf_counter()
        trainer.reselect(trainable=selection, fresh=fresh)
        trainer.fit([x] * 3, progress=False)
        seconds.append(time.perf_counter() - start)
        resident.append(resident_megabytes())
    print(f"{title}: {len(traces)} of {ROUNDS} rounds compiled")
    for end in 10, 25, ROUNDS:
        typical = duration(statistics.median(seconds[end - 5 : end]))
        print(f"  up to round {end}: {typical} a round, {resident[end - 1]:.0f} MB resident")


def sparse_training():
    model, rng = eqx.nn.MLP(256, 256, 256, 3, key=jax.random.key(0)), np.random.default_rng(0)

    def a_tenth(leaf):
        is_matrix = eqx.is_array(leaf) and leaf.ndim == 2
        return is_matrix and rng.permutation(leaf.size).reshape(leaf.shape) < leaf.size // 10

    masks = (jax.tree.map(a_tenth, model) for _ in range(ROUNDS))
    run("sparse training with fresh=False", model, masks, fresh=False)


def gradual_unfreezing():
    model = eqx.nn.MLP(16, 16, 16, ROUNDS - 1, key=jax.random.key(0))
    layers = [f"layers.{i}" for i in reversed(range(ROUNDS))]
    run("gradual unfreezing", model, (layers[: i + 1] for i in range(ROUNDS)), fresh=True)


if __name__ == "__main__":
    print_machine()
    sparse_training()
    gradual_unfreezing()
