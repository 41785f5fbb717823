"""Fit a synthesiser to a recording, though its pitch and its plucking point become integers.

Run it with `python examples/plucked_string.py`. It saves a picture if given a file name.
"""

import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float

import treefreeze as tfz

RATE, LENGTH, RING = 8000, 600, 128  # samples a second, in the note, and in the delay line
STRIKE = jnp.exp(-(((jnp.arange(LENGTH) - 8) / 3) ** 2))

Knobs = dict[str, float]


def synthesise(knobs: Knobs) -> Float[Array, " samples"]:
    """A Karplus-Strong string, written with no thought of gradients."""
    period = (RATE / knobs["hertz"]).astype(int)
    pick = (knobs["position"] * period).astype(int)
    force = STRIKE - jnp.roll(STRIKE, pick)

    def tick(state: tuple, sample: Array) -> tuple:
        ring, head = state
        echo = (ring[(head - period) % RING] + ring[(head - period - 1) % RING]) / 2
        out = sample + knobs["sustain"] * echo
        return (ring.at[head].set(out), (head + 1) % RING), out

    return jax.lax.scan(tick, (jnp.zeros(RING), 0), force)[1]


START = {"hertz": 128.0, "position": 0.45, "sustain": 0.7}
TRUTH = {"hertz": 110.0, "position": 0.3, "sustain": 0.96}
RECORDING = jax.jit(synthesise)(TRUTH)


def loss(knobs: Knobs) -> Float[Array, ""]:
    return jnp.sum((synthesise(knobs) - RECORDING) ** 2) / jnp.sum(RECORDING**2)


def fit(knobs: Knobs, width: float | None) -> Knobs:
    def adam(rate: float) -> optax.GradientTransformation:
        return optax.adam(optax.cosine_decay_schedule(rate, 200), b2=0.9)

    optimizer = tfz.groups({"hertz": adam(0.3), True: adam(0.01)})
    trainer = tfz.Trainer(tfz.soften(loss, width=width), knobs, optimizer)
    trainer.fit(steps=200, progress=False)
    return trainer.model


def draw(fitted: Knobs, file: str) -> None:
    import matplotlib.pyplot as plt

    figure, (left, right) = plt.subplots(1, 2, figsize=(9, 3.2), layout="constrained")
    pitches = np.linspace(95, 135, 1200)
    losses = {"original": loss, "soften": tfz.soften(loss), "width=4": tfz.soften(loss, width=4)}
    for label, fun in losses.items():
        left.plot(
            pitches, jax.vmap(lambda x, fun=fun: fun(TRUTH | {"hertz": x}))(pitches), label=label
        )
    left.set(xlabel="pitch (Hz)", ylabel="relative squared error")

    milliseconds = np.arange(300) * 1000 / RATE
    right.plot(milliseconds, RECORDING[:300], color="silver", linewidth=4, label="recording")
    right.plot(milliseconds, jax.jit(synthesise)(START)[:300], "C3:", label="start")
    right.plot(milliseconds, jax.jit(synthesise)(fitted)[:300], "k", linewidth=1, label="fit")
    right.set(xlabel="time (ms)", ylabel="original synthesiser's output")
    for axes in left, right:
        axes.spines[["top", "right"]].set_visible(False)
        axes.legend(loc="lower center", bbox_to_anchor=(0.5, 1), ncols=3, frameon=False)
    figure.savefig(file, dpi=110)


def main() -> None:
    fitted = fit(fit(START, width=4.0), width=None)  # first wide, to see past the local minima
    for name, knobs in ("start", START), ("fit", fitted), ("truth", TRUTH):
        values = "  ".join(f"{key} {value:7.3f}" for key, value in knobs.items())
        print(f"{name:6}{values}  original loss {jax.jit(loss)(knobs):.1e}")
    assert jax.jit(loss)(fitted) < 1e-4
    if sys.argv[1:]:
        draw(fitted, sys.argv[1])


if __name__ == "__main__":
    main()
