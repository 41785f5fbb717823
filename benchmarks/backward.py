"""AdamW steps by `Trainer` and `combined`, beside one that masks a dense gradient and one by hand.

python benchmarks/backward.py                 # everything that needs no download
python benchmarks/backward.py table scan      # only the rows with one of these words
python benchmarks/backward.py --distilgpt2    # that row alone; downloads 353 MB
"""

import argparse
import dataclasses
import functools
import sys
from collections.abc import Callable
from pathlib import Path

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from timing import duration, print_machine, side_by_side, verdict

import treefreeze as tfz

OPTIMIZER = optax.adamw(1e-4)
VOCABULARY, WIDTH, MATRIX, BATCH = 50257, 768, 4096, 256


@dataclasses.dataclass
class Work:
    """A model and a selection, with the targets for a step on them.

    Attributes:
        by_hand: `(loss, trained, frozen)`, for the same model rewritten as two sets of arrays.
        over_by_hand: The most time of `Trainer` and `combined`, as a multiple of that one's.
        speedup: The least ratio of the masked step's time to the trainer's.
        flops: The most FLOPs, as a fraction of the masked step's.
        scratch: The most scratch memory, in bytes.
        over_masked: The most time of `Trainer` and `combined`, as a multiple of the masked step's.
    """

    loss: Callable
    model: object
    trainable: object
    batch: tuple
    by_hand: tuple | None = None
    over_by_hand: float = 1.25
    speedup: float | None = None
    flops: float | None = None
    scratch: float | None = None
    over_masked: float | None = None


def normal(*shape, dtype=jnp.float32):
    values = np.random.default_rng(0).standard_normal(shape, np.float32)
    return jnp.asarray(values / shape[-1] ** 0.5, dtype)


def error(outputs):
    return jnp.mean((jnp.tanh(outputs.astype(jnp.float32)) - 0.5) ** 2)


def table(kind="array", rows=VOCABULARY, dtype=jnp.float32, spread=False):
    weight = jnp.resize(normal(1000, WIDTH, dtype=dtype), (rows, WIDTH))
    chosen = np.arange(8) * (rows // 8) if spread else np.arange(rows - 8, rows)
    ids = np.random.default_rng(0).integers(0, rows, BATCH)
    ids[::8] = np.resize(chosen, BATCH // 8)
    if kind == "equinox":
        model, apply = eqx.nn.Embedding(weight=weight), lambda m, ids: jax.vmap(m)(ids)
    elif kind == "nnx":
        model = nnx.Embed(rows, WIDTH, embedding_init=lambda *_: weight, rngs=nnx.Rngs(0))
        apply = nnx.Embed.__call__
    else:
        model, apply = weight, lambda w, ids: w[ids]

    def by_hand(new, old, ids):
        hits = ids[:, None] == chosen
        return error(jnp.where(hits.any(1, keepdims=True), new[hits.argmax(1)], old[ids]))

    return Work(
        lambda model, ids: error(apply(model, ids)),
        model,
        tfz.index[chosen],
        (jnp.asarray(ids),),
        (by_hand, weight[chosen], weight),
        over_by_hand=1.2,
        speedup=15,
        scratch=weight.nbytes / 10,
    )


def matrix(lines, kind="array"):
    weight = normal(MATRIX, MATRIX)
    chosen = np.sort(np.random.default_rng(0).choice(MATRIX, MATRIX // 100, replace=False))
    key = np.s_[:, chosen] if lines == "columns" else np.s_[chosen, :]
    if kind == "equinox":
        model = eqx.nn.Linear(MATRIX, MATRIX, use_bias=False, key=jax.random.key(0))
        apply = lambda m, x: jax.vmap(m)(x)  # noqa: E731
    elif kind == "nnx":
        model, apply = (
            nnx.Linear(MATRIX, MATRIX, use_bias=False, rngs=nnx.Rngs(0)),
            nnx.Linear.__call__,
        )
    else:
        model, apply = weight, lambda w, x: x @ w

    def by_hand(new, old, x):
        if lines == "columns":
            return error((x @ old).at[:, chosen].set(x @ new))
        return error(x @ old + x[:, chosen] @ new)

    return Work(
        lambda model, x: error(apply(model, x)),
        model,
        tfz.index[key],
        (normal(BATCH, MATRIX),),
        (by_hand, weight[key], weight.at[key].set(0)),
        speedup=2.5,
        flops=0.6,
    )


def layers(kind="array"):
    if kind == "equinox":
        keys = jax.random.split(jax.random.key(0), 12)
        model = jax.vmap(lambda key: eqx.nn.Linear(512, 512, key=key))(keys)
        apply = lambda layer, h: jax.vmap(layer)(h)  # noqa: E731
    elif kind == "nnx":
        keys = jax.random.split(jax.random.key(0), 12)
        model = nnx.vmap(lambda key: nnx.Linear(512, 512, rngs=nnx.Rngs(key)))(keys)
        apply = nnx.Linear.__call__
    else:
        model = {"w": normal(12, 512, 512), "b": normal(12, 512)}
        apply = lambda layer, h: h @ layer["w"] + layer["b"]  # noqa: E731

    def run(model, x):
        return jax.lax.scan(lambda h, layer: (jnp.tanh(apply(layer, h)), None), x, model)[0]

    halves = (jax.tree.map(lambda x, key=key: x[key], model) for key in (np.s_[9:], np.s_[:9]))
    return Work(
        lambda model, x: error(run(model, x)),
        model,
        tfz.index[-3:],
        (normal(BATCH, 512),),
        (lambda new, old, x: error(run(new, run(old, x))), *halves),
        speedup=2,
    )


def dense(trainable, use=lambda w: w):
    def loss(w, x):
        return error(x @ use(w))

    return Work(loss, normal(MATRIX, MATRIX), trainable, (normal(BATCH, MATRIX),), speedup=1)


def scattered(fraction):
    return dense(tfz.mask(np.random.default_rng(0).random((MATRIX, MATRIX)) < fraction))


def roughness(volume):
    return sum(jnp.sum(jnp.diff(volume, axis=axis) ** 2) for axis in range(3))


def tomography(volume, views):
    fit = sum(jnp.mean((volume.mean(axis) - views[axis]) ** 2) for axis in range(3))
    return fit + sum(jnp.mean(jnp.diff(volume, axis=axis) ** 2) for axis in range(3))


def volume(loss, *batch, over_masked):
    box = tfz.index[48:80, 48:80, 48:80]
    return Work(loss, normal(128, 128, 128), ~box, batch, over_masked=over_masked)


def distilgpt2():
    sys.path.append(str(Path(__file__).parents[1] / "examples"))
    import gpt2

    params = gpt2.load()
    biases = tfz.path("**.bias") - tfz.path(gpt2.CAUSAL_MASKS)
    trainable = biases | (tfz.path(gpt2.EMBEDDING) & tfz.index[-3:])
    tokens = jnp.asarray(np.random.default_rng(0).integers(0, VOCABULARY, (2, 33)))
    return Work(gpt2.loss, params, trainable, (tokens,), scratch=params[gpt2.EMBEDDING].nbytes)


KINDS = ("array", "equinox", "nnx")
WORK = {
    **{f"table, 8 rows, {kind}": functools.partial(table, kind) for kind in KINDS},
    "table, 8 rows far apart": functools.partial(table, spread=True),
    "table, 8 rows, bfloat16": functools.partial(table, dtype=jnp.bfloat16),
    **{
        f"matrix, 1% of {lines}, {kind}": functools.partial(matrix, lines, kind)
        for lines in ("columns", "rows")
        for kind in KINDS
    },
    **{f"scan, last 3 of 12, {kind}": functools.partial(layers, kind) for kind in KINDS},
    "128^3 volume around a fixed 32^3 box": lambda: volume(
        tomography, normal(3, 128, 128), over_masked=1.15
    ),
    "128^3 volume around that box, differences alone": lambda: volume(roughness, over_masked=1.1),
    "dense, scattered 1%": functools.partial(scattered, 0.01),
    "dense, 1% of rows, divided by the norm": lambda: dense(
        tfz.index[::100], lambda w: w / jnp.linalg.norm(w)
    ),
}


class Step:
    """A plain jitted step, which may donate its parameters and optimiser state."""

    def __init__(self, loss, params, args, mask=None, donate=True):
        def masked(tree, masks):
            return (
                tree
                if masks is None
                else jax.tree.map(lambda m, x: jnp.where(m, x, 0), masks, tree)
            )

        def step(params, state, masks, args):
            value, gradients = jax.value_and_grad(loss)(params, *args)
            updates, state = OPTIMIZER.update(masked(gradients, masks), state, params)
            return optax.apply_updates(params, masked(updates, masks)), state, value

        self.owned = jax.tree.map(jnp.copy, params), OPTIMIZER.init(params)
        self.args = mask, args
        jitted = jax.jit(step, donate_argnums=(0, 1) if donate else ())
        self.compiled = jitted.lower(*self.owned, *self.args).compile()

    def __call__(self):
        *self.owned, value = self.compiled(*self.owned, *self.args)
        return value


def masked_step(work):
    """Leaves that are wholly frozen get no gradient here either. The others get a dense one."""
    leaves, treedef = jax.tree.flatten(work.model)
    nothing = jax.tree.map(lambda x: jnp.zeros(x.shape, bool), work.model)
    everything = jax.tree.map(jnp.logical_not, nothing)
    masks = jax.tree.leaves(tfz.pin(nothing, everything, tfz.select(work.model, work.trainable)))
    trained = {i: leaf for i, leaf in enumerate(leaves) if masks[i].any()}
    frozen = {i: leaf for i, leaf in enumerate(leaves) if i not in trained}

    def loss(trained, frozen, *batch):
        return work.loss(treedef.unflatten(jax.tree.leaves(trained | frozen)), *batch)

    return Step(loss, trained, (frozen, *work.batch), {i: masks[i] for i in trained})


def trainer_step(work):
    trainer = tfz.Trainer(work.loss, work.model, OPTIMIZER, trainable=work.trainable)
    step = functools.partial(trainer.step, *work.batch)
    step.compiled = trainer.lower(*work.batch).compile()
    step.fallbacks = trainer.fallbacks
    return step


def combined_step(work, donate):
    params, rest = tfz.split(work.model, trainable=work.trainable)
    return Step(tfz.combined(work.loss), params, (rest, *work.batch), donate=donate)


def compare(name, work, rounds):
    steps = {"Trainer": trainer_step(work), "masked": masked_step(work)}
    # Each step is compared with one that donates if it does.
    steps["combined"] = combined_step(work, donate=not work.by_hand)
    if work.by_hand:
        loss, trained, frozen = work.by_hand
        steps["by hand"] = Step(loss, trained, (frozen, *work.batch))
        steps["by hand, no donation"] = Step(loss, trained, (frozen, *work.batch), donate=False)
    # Any step runs at half its speed for some 20 ms after the masked one, so that turn is a spare.
    times = side_by_side(rounds, **{"masked": steps["masked"], "spare": steps["combined"], **steps})
    flops = {label: step.compiled.cost_analysis()["flops"] for label, step in steps.items()}
    scratch = {k: step.compiled.memory_analysis().temp_size_in_bytes for k, step in steps.items()}
    print(name)
    for label in steps:
        cost = f"{flops[label] / 1e9:8.3f} GFLOP {scratch[label] / 1e6:8.1f} MB scratch"
        print(f"  {label:20} {duration(times[label]):>9} {cost}")
    speedup = times["masked"] / times["Trainer"]
    report("speed-up", speedup, at_least=work.speedup)
    if work.by_hand:
        for ours, theirs in ("Trainer", "by hand"), ("combined", "by hand, no donation"):
            ratio = times[ours] / times[theirs]
            report(f"{ours}'s time over that {theirs}", ratio, at_most=work.over_by_hand)
    for ours in ("Trainer", "combined") if work.over_masked else ():
        ratio = times[ours] / times["masked"]
        report(f"{ours}'s time over the masked step's", ratio, at_most=work.over_masked)
    if work.flops:
        report("share of the FLOPs", flops["Trainer"] / flops["masked"], at_most=work.flops)
    if work.scratch:
        report("MB of scratch", scratch["Trainer"] / 1e6, at_most=work.scratch / 1e6)
    for leaf, reason in steps["Trainer"].fallbacks.items():
        print(f"  dense gradient for {leaf or 'the array'}: {reason}")


def growth(rounds):
    steps = {f"x{n}": trainer_step(table(rows=n * VOCABULARY)) for n in (1, 10)}
    times = side_by_side(rounds, **steps)
    print(f"table, tenfold growth: from {duration(times['x1'])} to {duration(times['x10'])}")
    report("ratio of the times", times["x10"] / times["x1"], at_most=1.25)


def sweep(rounds, runs=16):
    work = table()
    params, rest = tfz.split(work.model, trainable=work.trainable)
    loss, trained, frozen = work.by_hand

    def step(loss, params, rest):
        many = jax.tree.map(lambda x: jnp.stack([x] * runs), params)
        args = many, rest, *work.batch
        compiled = jax.jit(jax.vmap(jax.grad(loss), (0, None, None))).lower(*args).compile()
        return functools.partial(compiled, *args)

    steps = {
        "ours": step(tfz.combined(work.loss), params, rest),
        "hand": step(loss, trained, frozen),
    }
    times = side_by_side(rounds, **steps)
    print(f"table, a sweep of {runs} gradients under vmap: {duration(times['ours'])}")
    report("time over that by hand", times["ours"] / times["hand"], at_most=1.25)
    scratch = steps["ours"].func.memory_analysis().temp_size_in_bytes
    report("scratch memory, in tables", scratch / work.model.nbytes, at_most=0.5)


def report(what, figure, at_least=None, at_most=None):
    target = ""
    if at_least:
        target = f" (at least {at_least:.3g}: {verdict(figure >= at_least)})"
    elif at_most:
        target = f" (at most {at_most:.3g}: {verdict(figure <= at_most)})"
    print(f"  {what}: {figure:.3g}{target}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("words", nargs="*", default=[""], help="run the rows with these words")
    parser.add_argument("--distilgpt2", action="store_true", help="download and run distilgpt2")
    parser.add_argument("--rounds", type=int, default=9)
    options = parser.parse_args()
    print_machine()
    if options.distilgpt2:
        return compare("distilgpt2, biases and 3 rows, 64 tokens", distilgpt2(), options.rounds)
    for name, work in WORK.items():
        if any(word in name for word in options.words):
            compare(name, work(), options.rounds)
    if any(word in "table, tenfold growth" for word in options.words):
        growth(options.rounds)
    if any(word in "table, a sweep under vmap" for word in options.words):
        sweep(options.rounds)
    print("\nXLA counts the FLOPs of a loop's body once, so those of the scan rows do not compare.")


if __name__ == "__main__":
    main()
