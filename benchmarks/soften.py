"""The gradient of unchanged code under `soften`, beside linear interpolation written by hand.

python benchmarks/soften.py
"""

import jax
import jax.numpy as jnp
import numpy as np
from timing import duration, print_machine, side_by_side, verdict

import treefreeze as tfz

SAMPLES, SIDE = 48_000, 512
RANDOM = np.random.default_rng(0)
SOUND, TABLE, IMAGE = (
    jnp.asarray(RANDOM.normal(size=shape), jnp.float32) for shape in (SAMPLES, 2048, (SIDE, SIDE))
)


def below(position):
    """The integer below a position, and the weight of the one above."""
    lower = jnp.floor(position)
    return lower.astype(int), position - lower


def ring_buffer(by_hand):
    def loss(p):
        delay, along = below(p["delay"]) if by_hand else (jnp.round(p["delay"]).astype(int), None)

        def step(carry, sample):
            ring, head = carry
            old = ring[(head - delay) % len(ring)]
            if by_hand:
                old = (1 - along) * old + along * ring[(head - delay - 1) % len(ring)]
            out = sample + p["gain"] * old
            return (ring.at[head].set(out), (head + 1) % len(ring)), out

        return jnp.mean(jax.lax.scan(step, (jnp.zeros(1024), 0), SOUND)[1] ** 2)

    return loss, {"delay": 440.3, "gain": 0.9}


def wavetable(by_hand):
    def loss(p):
        phase, table = p["rate"] * jnp.arange(SAMPLES), p["table"]
        if by_hand:
            i, along = below(phase - 0.5)
            tone = (1 - along) * table[i % len(table)] + along * table[(i + 1) % len(table)]
        else:
            tone = table[phase.astype(int) % len(table)]
        return jnp.mean((tone - SOUND) ** 2)

    return loss, {"rate": 1.37, "table": TABLE}


def warp(by_hand, stacked=False):
    def loss(flow):
        grid = jnp.indices((SIDE, SIDE))
        points = (jnp.moveaxis(grid, 0, -1) if stacked else grid) + flow

        def pixel(i, j):
            return IMAGE[i.clip(0, SIDE - 1), j.clip(0, SIDE - 1)]

        def unstack(x):
            return (x[..., 0], x[..., 1]) if stacked else x

        if by_hand:
            (i, j), (u, v) = map(unstack, below(points))
            top, bottom = ((1 - v) * pixel(k, j) + v * pixel(k, j + 1) for k in (i, i + 1))
            warped = (1 - u) * top + u * bottom
        else:
            warped = pixel(*unstack(jnp.round(points).astype(int)))
        return jnp.mean((warped - IMAGE) ** 2)

    shape = (SIDE, SIDE, 2) if stacked else (2, SIDE, SIDE)
    return loss, jnp.asarray(np.random.default_rng(1).normal(size=shape), jnp.float32)


def measure(name, make):
    (unchanged, start), (by_hand, _) = make(False), make(True)
    losses = {"soften": tfz.soften(unchanged), "by hand": by_hand}
    compiled = {k: jax.jit(jax.grad(loss)).lower(start).compile() for k, loss in losses.items()}
    for ours, theirs in zip(*(jax.tree.leaves(f(start)) for f in compiled.values()), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-2 * abs(theirs).max())
    times = side_by_side(**{k: lambda f=f: f(start) for k, f in compiled.items()})
    print(name)
    for key, seconds in times.items():
        scratch = compiled[key].memory_analysis().temp_size_in_bytes / 1e6
        print(f"  {key:8} {duration(seconds):>8} {scratch:8.1f} MB scratch")
    ratio = times["soften"] / times["by hand"]
    print(f"  time over that by hand: {ratio:.2f} (at most 1.5: {verdict(ratio <= 1.5)})")


if __name__ == "__main__":
    print_machine()
    measure("a ring buffer", ring_buffer)
    measure("a wavetable", wavetable)
    measure("a warp", warp)
    measure("a warp, with the coordinates along the last axis", lambda x: warp(x, stacked=True))
