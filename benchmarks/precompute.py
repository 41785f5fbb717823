"""An AdamW step on a `Precomputed`, beside one on a model that is cut in two by hand.

python benchmarks/precompute.py               # every row
python benchmarks/precompute.py probe dpo     # only the rows with one of these words
"""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from backward import OPTIMIZER, Step, normal, report
from timing import duration, run_rows, side_by_side

import treefreeze as tfz

LAYERS, WIDTH, BATCH, RANK, POINTS = 24, 512, 256, 8, 1500
X, Y = normal(BATCH, WIDTH) * WIDTH**0.5, normal(BATCH)
KEY = jax.random.key(0)


@dataclasses.dataclass
class Work:
    """A job as it is, and cut in two.

    Attributes:
        cached: What one would keep of the batch by hand, with its labels.
        by_hand: `(loss, trained, frozen)`, where that loss also takes `cached`.
    """

    loss: Callable
    model: object
    trainable: object
    batch: tuple
    cached: tuple
    by_hand: tuple
    via: object = ()


def layer(h, w):
    return h + jnp.tanh(h @ w), None


def scanned(layers, h):
    return jax.lax.scan(layer, h, layers)[0]


def unrolled(layers, h):
    return functools.reduce(lambda h, w: layer(h, w)[0], layers, h)


def squared_error(h, head, y):
    return jnp.mean((h @ head - y[:, None]) ** 2)


def network(run, arrange=jnp.asarray):
    model = {"head": normal(WIDTH, 100), "layers": arrange(normal(LAYERS, WIDTH, WIDTH) / 4)}
    return (lambda m, x, y: squared_error(run(m["layers"], x), m["head"], y)), model


def probe():
    loss, model = network(unrolled, list)
    by_hand = (lambda head, _, h, y: squared_error(h, head, y)), model["head"], None
    return Work(loss, model, "head", (X, Y), (unrolled(model["layers"], X), Y), by_hand)


def last_layers():
    loss, model = network(scanned)
    cached, last = (scanned(model["layers"][:-2], X), Y), tfz.path("layers") & tfz.index[-2:]

    def by_hand(layers, head, h, y):
        return squared_error(scanned(layers, h), head, y)

    return Work(loss, model, last, (X, Y), cached, (by_hand, model["layers"][-2:], model["head"]))


def lora_layer(h, weights):
    w, down, up = weights
    return h + jnp.tanh(h @ w + h @ down @ up), None


def with_factors(layers, factors, h):
    if not isinstance(layers, list):
        return jax.lax.scan(lora_layer, h, (layers, *factors))[0]
    return functools.reduce(lambda h, w: lora_layer(h, w)[0], zip(layers, *factors, strict=True), h)


def first_factors(count, arrange=list):
    return arrange(normal(count, WIDTH, RANK)), arrange(jnp.zeros((count, RANK, WIDTH)))


def last_lora(run=unrolled, arrange=list):
    loss, model = network(run, arrange)
    is_stacked = arrange is not list
    last = tfz.path("layers") & tfz.index[-2:] if is_stacked else tfz.path("layers.{22,23}")
    rule = tfz.low_rank(last, RANK, in_axis=-2, stacked=int(is_stacked), key=KEY)

    def by_hand(factors, frozen, h, y):
        return squared_error(with_factors(frozen[0], factors, h), frozen[1], y)

    frozen, cached = (model["layers"][-2:], model["head"]), (run(model["layers"][:-2], X), Y)
    return Work(
        loss, model, last, (X, Y), cached, (by_hand, first_factors(2, arrange), frozen), rule
    )


def kernel():
    t = jnp.linspace(0, 100, POINTS)

    def factor(model, t):
        covariance = jnp.exp(-(((t[:, None] - t) / model["scale"]) ** 2)) + jnp.eye(len(t))
        return jnp.linalg.cholesky(covariance)

    def nll(mean, _, factor, t, y):
        residuals = y - mean[0] * jnp.sin(mean[1] * t)
        white = jax.scipy.linalg.solve_triangular(factor, residuals, lower=True)
        return white @ white / 2

    def loss(model, t, y):
        return nll(model["mean"], None, factor(model, t), t, y)

    model, y = {"mean": jnp.ones(2), "scale": jnp.array(3.0)}, jnp.sin(t)
    return Work(loss, model, "mean", (t, y), (factor(model, t), t, y), (nll, model["mean"], None))


def dpo():
    base = list(normal(6, WIDTH, WIDTH) / 4)
    rule = tfz.low_rank(True, RANK, in_axis=-2, key=KEY)

    def margin(h):
        chosen, rejected = jnp.split(jax.nn.log_softmax(h)[:, 0], 2)
        return chosen - rejected

    def loss(policy, reference, x):
        logits = margin(unrolled(policy, x)) - margin(unrolled(reference, x))
        return -jax.nn.log_sigmoid(logits).mean()

    def by_hand(factors, base, x, reference):
        return -jax.nn.log_sigmoid(margin(with_factors(base, factors, x)) - reference).mean()

    cached = X, margin(unrolled(base, X))
    return Work(
        loss, base, True, (base, X), cached, (by_hand, first_factors(len(base)), base), rule
    )


WORK = {
    "a linear probe": probe,
    "the last two of 24 scanned layers": last_layers,
    "lora on the last two layers": last_lora,
    "lora on the last two scanned layers": functools.partial(last_lora, scanned, jnp.asarray),
    "a fixed kernel": kernel,
    "the reference pass of dpo": dpo,
}


def compare(name, work, rounds):
    options = {"trainable": work.trainable, "via": work.via}
    params, rest = tfz.split(work.model, **options)
    cached = tfz.precompute(work.loss, params, rest, *work.batch)
    trainer, plain = (tfz.Trainer(work.loss, work.model, OPTIMIZER, **options) for _ in range(2))
    unchecked = tfz.Trainer(work.loss, work.model, OPTIMIZER, check_finite=False, **options)
    own = trainer.precompute(*work.batch)
    by_hand, trained, frozen = work.by_hand
    np.testing.assert_allclose(trainer.step(own), by_hand(trained, frozen, *work.cached), rtol=1e-3)
    times = side_by_side(
        rounds,
        Trainer=lambda: trainer.step(own),
        no_check=lambda: unchecked.step(own),
        combined=Step(tfz.combined(work.loss), params, (rest, cached), donate=False),
        by_hand=Step(by_hand, trained, (frozen, *work.cached), donate=False),
        uncached=lambda: plain.step(*work.batch),
    )
    print(name)
    for label, seconds in times.items():
        print(f"  {label:8} {duration(seconds):>9}")
    for label in "Trainer", "no_check", "combined":
        report(f"{label}, time over that by hand", times[label] / times["by_hand"], at_most=1.2)
    report("Trainer, times as fast as with no cache", times["uncached"] / times["Trainer"])
    report("bytes over those by hand", own.nbytes / sum(x.nbytes for x in work.cached), at_most=1)


if __name__ == "__main__":
    run_rows(__doc__, WORK, compare, rounds=15)
