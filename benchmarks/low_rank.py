"""A low-rank AdamW step on unchanged layers, beside factors that are written in by hand.

python benchmarks/low_rank.py               # every row
python benchmarks/low_rank.py scan quax     # only the rows with one of these words
"""

import dataclasses
import functools
from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from backward import Step, error, normal, report
from flax import nnx
from timing import duration, run_rows, side_by_side

import treefreeze as tfz

LAYERS, WIDTH, BATCH, RANK, HEADS = 4, 2048, 128, 8, 16
KEY = jax.random.key(0)


@dataclasses.dataclass
class Work:
    """A model, with its loss as it is and as it would be rewritten.

    Attributes:
        by_hand: A loss of the `LowRank` factors, the model and the batch.
        others: For each other library, a function that makes its step.
    """

    model: object
    loss: Callable
    by_hand: Callable
    batch: object
    in_axis: int = -2
    stacked: int = 0
    others: dict = dataclasses.field(default_factory=dict)


def through(layer, x, *layers):
    for arrays in zip(*layers, strict=True):
        x = jnp.tanh(layer(x, *arrays))
    return error(x)


def low_rank_product(x, w, factors):
    return x @ w + (x @ factors.down) @ factors.up


def layers(plain=jnp.matmul, by_hand=low_rank_product, shape=(WIDTH, WIDTH), dtype=None, **options):
    return Work(
        [normal(*shape, dtype=dtype or jnp.float32) + i / WIDTH for i in range(LAYERS)],
        lambda model, x: through(plain, x, model),
        lambda params, model, x: through(by_hand, x, model, params),
        normal(BATCH, WIDTH),
        **options,
    )


def scanned():
    def run(layer, x, *stacks):
        return error(jax.lax.scan(lambda h, w: (jnp.tanh(layer(h, *w)), None), x, stacks)[0])

    return Work(
        normal(LAYERS, WIDTH, WIDTH),
        lambda model, x: run(jnp.matmul, x, model),
        lambda params, model, x: run(low_rank_product, x, model, params),
        normal(BATCH, WIDTH),
        stacked=1,
    )


def tied_table():
    def by_hand(factors, table, ids):
        h = jnp.tanh(table[ids] + factors.down[ids] @ factors.up)
        return error(h @ table.T + (h @ factors.up.T) @ factors.down.T)

    ids = jnp.asarray(np.random.default_rng(0).integers(0, 16384, BATCH))
    return Work(normal(16384, 1024), lambda w, i: error(jnp.tanh(w[i]) @ w.T), by_hand, ids)


def equinox():
    def loss(model, x):
        return through(lambda h, layer: jax.vmap(layer)(h), x, model)

    def by_hand(params, model, x):
        def layer(h, layer, own):
            return jax.vmap(layer)(h) + (h @ own.weight.down) @ own.weight.up

        return through(layer, x, model, params)

    def with_quax():
        import quax
        from quax.examples import lora

        adapted = lora.loraify(model, rank=RANK, key=KEY)
        is_factor = jax.tree.map_with_path(lambda path, _: path[-1].name in ("a", "b"), adapted)
        params, frozen = eqx.partition(adapted, is_factor)
        quaxed = quax.quaxify(loss)
        return Step(lambda p, f, x: quaxed(eqx.combine(p, f), x), params, (frozen, x), donate=False)

    keys, x = jax.random.split(KEY, LAYERS), normal(BATCH, WIDTH)
    model = [eqx.nn.Linear(WIDTH, WIDTH, use_bias=False, key=key) for key in keys]
    return Work(model, loss, by_hand, x, in_axis=-1, others={"Quax": with_quax})


def flax():
    def loss(model, x):
        return through(lambda h, layer: layer(h), x, model)

    def by_hand(params, model, x):
        def layer(h, layer, own):
            factors = own.kernel.get_value()
            return layer(h) + (h @ factors.down) @ factors.up

        return through(layer, x, model, params)

    def with_nnx_lora():
        adapted = [nnx.LoRA(WIDTH, RANK, WIDTH, base_module=base, rngs=rngs) for base in model]
        graph, params, frozen = nnx.split(adapted, nnx.LoRAParam, ...)
        return Step(
            lambda p, f, x: loss(nnx.merge(graph, p, f), x), params, (frozen, x), donate=False
        )

    rngs, x = nnx.Rngs(0), normal(BATCH, WIDTH)
    model = [nnx.Linear(WIDTH, WIDTH, use_bias=False, rngs=rngs) for _ in range(LAYERS)]
    return Work(model, loss, by_hand, x, others={"nnx.LoRA": with_nnx_lora})


def heads(x, w):
    return jnp.einsum("bi,ihd->bhd", x, w).reshape(x.shape)


def widened(x, w):
    return x @ w.astype(x.dtype)


def plus_factors(layer):
    return lambda x, w, factors: layer(x, w) + (x @ factors.down) @ factors.up


def transposed(x, w):
    return x @ w.T


WORK = {
    "x @ w": layers,
    "equinox under vmap, beside quax": equinox,
    "nnx, beside nnx.LoRA": flax,
    "transposed": functools.partial(layers, transposed, plus_factors(transposed), in_axis=-1),
    "cast from bfloat16": functools.partial(
        layers, widened, plus_factors(widened), dtype=jnp.bfloat16
    ),
    "einsum over heads": functools.partial(
        layers, heads, plus_factors(heads), (WIDTH, HEADS, WIDTH // HEADS), in_axis=0
    ),
    "checkpoint": functools.partial(
        layers, jax.checkpoint(jnp.matmul), jax.checkpoint(low_rank_product)
    ),
    "scan": scanned,
    "look-ups, tied to the output": tied_table,
}


def compare(name, work, rounds):
    rule = tfz.low_rank(True, RANK, in_axis=work.in_axis, stacked=work.stacked, key=KEY)
    params, rest = tfz.split(work.model, via=rule)
    step = functools.partial(Step, params=params, donate=False)
    steps = {
        "combined": step(tfz.combined(work.loss), args=(rest, work.batch)),
        "by hand": step(work.by_hand, args=(work.model, work.batch)),
        "merged": step(lambda p, r, x: work.loss(tfz.combine(p, r), x), args=(rest, work.batch)),
    }
    print(name)
    for label, make in work.others.items():
        try:
            steps[label] = make()
        except ImportError as missing:
            print(f"  {label} is left out: {missing}")
    times = side_by_side(rounds, **steps)
    scratch = {k: step.compiled.memory_analysis().temp_size_in_bytes for k, step in steps.items()}
    for label in steps:
        print(f"  {label:8} {duration(times[label]):>9} {scratch[label] / 1e6:8.1f} MB scratch")
    report("time over that by hand", times["combined"] / times["by hand"], at_most=1.2)
    for label in [label for label in steps if label not in ("combined", "by hand")]:
        report(f"time over that of {label}", times["combined"] / times[label])
    extra = (scratch["combined"] - scratch["by hand"]) / (4 * WIDTH * WIDTH)
    report("scratch beyond that by hand, in matrices", extra, at_most=0.5)


if __name__ == "__main__":
    run_rows(__doc__, WORK, compare, rounds=9)
