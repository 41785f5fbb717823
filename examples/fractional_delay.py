"""Learn by how many samples one recording of a sound lags another, to a fraction of a sample.

Run it with `python examples/fractional_delay.py`. It saves a picture if given a file name.
"""

import functools
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, ArrayLike, Float

import treefreeze as tfz

RATE = 8000  # samples a second
TRUE_DELAY = 13.37  # samples
SAMPLES = np.arange(2000)
# A wide window hears only the lowest note, whose one nearby minimum is the right one.
COARSE_TO_FINE = (12.0, 6.0, 2.0, 0.75)


def pluck(samples: np.ndarray) -> np.ndarray:
    """A plucked note at 110 Hz, with overtones that are louder than the note."""
    t = np.maximum(samples, 0) / RATE
    partials = {110: 0.4, 550: 0.6, 660: 1.0}
    tone = sum(level * np.sin(2 * np.pi * hertz * t) for hertz, level in partials.items())
    return tone * np.exp(-12 * t)


NOISE = np.random.default_rng(0).normal(0, 0.02, (2, len(SAMPLES)))
NEAR = jnp.asarray(pluck(SAMPLES) + NOISE[0])
FAR = jnp.asarray(pluck(SAMPLES - TRUE_DELAY) + NOISE[1])


def mismatch(delay: ArrayLike, width: float) -> Float[Array, ""]:
    # Both recordings go through the same window, so that its blur is not mistaken for an error.
    delayed = tfz.soft_take(NEAR, SAMPLES - delay, width=width)
    heard = tfz.soft_take(FAR, SAMPLES, width=width)
    return jnp.mean((delayed - heard) ** 2) / jnp.mean(heard**2)


def descend(delay: float, width: float) -> float:
    optimizer = optax.adam(optax.cosine_decay_schedule(width / 10, 100))

    def step(carry: tuple, _: None) -> tuple:
        delay, state = carry
        update, state = optimizer.update(jax.grad(mismatch)(delay, width), state)
        return (delay + update, state), None

    start = jnp.float32(delay)
    (end, _), _ = jax.lax.scan(step, (start, optimizer.init(start)), length=100)
    return float(end)


def draw(file: str) -> None:
    import matplotlib.pyplot as plt

    delays = np.linspace(-15, 40, 400)
    figure, axes = plt.subplots(figsize=(7, 3), layout="constrained")
    for width in (0.75, 6.0):
        losses = jax.lax.map(lambda delay, width=width: mismatch(delay, width), delays)
        axes.plot(delays, losses, label=f"width {width:g}")
    axes.axvline(TRUE_DELAY, color="gray", linestyle=":", label="true delay")
    axes.set(xlabel="delay (samples)", ylabel="relative squared error")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper center", ncols=3, frameon=False)
    figure.savefig(file, dpi=110)


def main() -> None:
    print(f"true delay                 {TRUE_DELAY:6.2f} samples")
    print(f"learned at width 0.75      {descend(0.0, 0.75):6.2f} (a local minimum)")
    print(f"learned from wide to narrow{functools.reduce(descend, COARSE_TO_FINE, 0.0):6.2f}")


if __name__ == "__main__":
    main()
    if sys.argv[1:]:
        draw(sys.argv[1])
