"""Run heat flow backwards through a 3-D convolution, with some voxels held fixed.

    python examples/fixed_voxels.py

A block has cold walls and a heated rod. From its temperatures after a while, find those at the
start. The walls and the rod are fixed in two senses: `pin` holds them through each convolution,
and `frozen` keeps the optimiser off them.
"""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.scipy.signal import convolve
from jaxtyping import Array, Float

import treefreeze as tfz

Volume = Float[Array, "x y z"]

SIDE, TICKS = 16, 3
WALLS = ~tfz.index[1:-1, 1:-1, 1:-1]
ROD = tfz.index[4, 4, 1:-1]
FIXED = WALLS | ROD

# In a tick, each voxel passes a tenth of its heat to each of its six neighbours.
DISTANCE = np.abs(np.indices((3, 3, 3)) - 1).sum(0)
KERNEL = np.select([DISTANCE == 0, DISTANCE == 1], [0.4, 0.1]).astype(np.float32)


def diffuse(start: Volume) -> Volume:
    heat = start
    for _ in range(TICKS):
        heat = tfz.pin(convolve(heat, KERNEL, mode="same"), start, FIXED)
    return heat


def loss(start: Volume, observed: Volume) -> Float[Array, ""]:
    return jnp.sum((diffuse(start) - observed) ** 2)


def main() -> None:
    guess = tfz.pin(jnp.zeros((SIDE,) * 3), 1.0, ROD)
    hot_spot = jnp.exp(-jnp.sum((jnp.indices(guess.shape) - 9.0) ** 2, axis=0) / 10)
    truth = tfz.pin(hot_spot, guess, FIXED)
    observed = diffuse(truth)
    print(tfz.summary(guess, frozen=FIXED))

    gradient = tfz.filter_grad(loss, frozen=FIXED)(guess, observed)
    assert not tfz.filter(gradient, FIXED).values.any()

    trainer = tfz.Trainer(loss, guess, optax.sgd(0.4, momentum=0.9), frozen=FIXED)
    losses = trainer.fit([(observed,)] * 200, progress=False)
    error = float(jnp.abs(trainer.model - truth).max())
    print(f"Loss: {losses[0]:.3g} -> {losses[-1]:.3g}")
    print(f"The hot spot, of height 1, is found to within {error:.2g}.")
    assert error < 0.02

    tfz.assert_frozen(guess, trainer.model, FIXED)
    tfz.assert_frozen(guess, jax.jit(diffuse)(trainer.model), FIXED)
    print(f"All {tfz.select(guess, FIXED).size:,} fixed voxels kept their bits.")


if __name__ == "__main__":
    main()
