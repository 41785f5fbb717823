"""Find the positions of stars in a noisy image, to a small fraction of a pixel.

Run it with `python examples/point_sources.py`. It saves a picture if given a file name.
"""

import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float

import treefreeze as tfz

SIZE = 48  # pixels along each side
BLUR = 1.2  # the telescope's, in pixels
SKY = 20.0  # photons in each pixel
# Row, column and photons. The light of the last two falls partly outside the image.
STARS = np.array([
    [8.31, 10.74, 9000], [12.58, 33.12, 5000], [24.45, 22.60, 12000], [27.20, 26.35, 7000],
    [36.87, 9.41, 4000], [39.06, 30.93, 8000], [20.66, 46.72, 10000], [46.38, 41.27, 6000],
])  # fmt: skip


def photograph() -> np.ndarray:
    rows, columns = np.indices((SIZE, SIZE))
    light = sum(
        photons * np.exp(-((rows - row) ** 2 + (columns - column) ** 2) / (2 * BLUR**2))
        for row, column, photons in STARS
    )
    return np.random.default_rng(0).poisson(SKY + light / (2 * np.pi * BLUR**2)).astype(np.float32)


def first_guess(image: np.ndarray) -> dict:
    """A star on each pixel that is brighter than its neighbours, and well above the sky."""
    around = np.lib.stride_tricks.sliding_window_view(np.pad(image, 1), (3, 3)).max((2, 3))
    peaks = np.argwhere((image == around) & (image > 5 * np.median(image)))
    return {
        "points": jnp.asarray(peaks, float),
        "log_photons": jnp.log(2 * np.pi * image[tuple(peaks.T)]),
        "blur": jnp.array(1.0),
        "log_sky": jnp.log(np.median(image)),
    }


def render(scene: dict) -> Float[Array, "rows columns"]:
    sky = jnp.full((SIZE, SIZE), jnp.exp(scene["log_sky"]))
    index, photons = tuple(scene["points"].T), jnp.exp(scene["log_photons"])
    return tfz.soft_add(sky, index, photons, axis=(0, 1), width=scene["blur"], mode="drop")


def loss(scene: dict, image: np.ndarray) -> Float[Array, ""]:
    """The negative log-likelihood of the photon counts, up to a constant."""
    expected = render(scene)
    return jnp.mean(expected - image * jnp.log(expected))


def errors(scene: dict) -> np.ndarray:
    """From each true star to the nearest one in the scene, in pixels."""
    offsets = np.asarray(scene["points"]) - STARS[:, None, :2]
    return offsets[np.arange(len(STARS)), np.linalg.norm(offsets, axis=2).argmin(axis=1)]


def draw(file: str, image: np.ndarray, start: dict, fitted: dict) -> None:
    import matplotlib.pyplot as plt

    figure, (sky, misses) = plt.subplots(1, 2, figsize=(7.4, 3.8), layout="constrained")
    sky.imshow(image, cmap="gray_r", norm="log", vmin=SKY)
    sky.plot(*fitted["points"].T[::-1], "+", color="tab:orange")
    sky.set(title="Image and fitted positions", xlabel="column", ylabel="row")
    misses.add_patch(plt.Rectangle((-0.5, -0.5), 1, 1, color="0.93", label="one pixel"))
    misses.plot(*errors(start).T[::-1], "o", fillstyle="none", label="brightest pixel")
    misses.plot(*errors(fitted).T[::-1], "+", color="tab:orange", label="fitted")
    misses.set(title="Error of each position", xlabel="columns", ylabel="rows", aspect="equal")
    misses.set(xlim=(-0.7, 0.7), ylim=(0.7, -0.7), xticks=[-0.5, 0, 0.5], yticks=[-0.5, 0, 0.5])
    misses.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside lower right", ncols=3, frameon=False)
    figure.savefig(file, dpi=110)


def main() -> None:
    image = photograph()
    start = first_guess(image)
    optimizer = optax.adam(optax.cosine_decay_schedule(0.05, 300))

    @jax.jit
    def step(scene: dict, state: optax.OptState) -> tuple:
        updates, state = optimizer.update(jax.grad(loss)(scene, image), state)
        return optax.apply_updates(scene, updates), state

    fitted, state = start, optimizer.init(start)
    for _ in range(300):
        fitted, state = step(fitted, state)

    before, after = (np.linalg.norm(errors(scene), axis=1).max() for scene in (start, fitted))
    print(f"found {len(start['points'])} of {len(STARS)} stars")
    print(f"worst position: {before:.3f} pixels off at the brightest pixel, {after:.3f} fitted")
    print(f"blur: {fitted['blur']:.3f} pixels fitted, {BLUR} true")
    assert after < 0.1
    if sys.argv[1:]:
        draw(sys.argv[1], image, start, fitted)


if __name__ == "__main__":
    main()
