"""A run with masters and every rule, whose checkpoints are of format 2."""

import jax
import jax.numpy as jnp
import numpy as np
import optax

import treefreeze as tfz

FIRST = tfz.path("matrix", "noise", "widths") | (tfz.path("table") & tfz.index[:2])
LATER = tfz.path("bias", "matrix", "noise", "widths") | (tfz.path("table") & tfz.index[1:3])


def make_model():
    return {
        "bias": jnp.ones(3, jnp.bfloat16),
        "frozen": jnp.asarray(np.arange(9, dtype=np.float32).reshape(3, 3) / 8),
        "matrix": jnp.eye(3),
        "noise": 2.0,
        "table": jnp.asarray(np.arange(12).reshape(4, 3) / 8, jnp.bfloat16),
        "widths": jnp.ones(2),
    }


def loss(model, calls):
    out = model["table"].astype(jnp.float32) @ model["matrix"] @ model["frozen"] + model["bias"]
    return jnp.mean(out**2) * model["noise"] + model["widths"].sum(), calls + 1


def rules(rank=1, forward=jnp.exp, inverse=jnp.log):
    first, second = (tfz.path("widths") & tfz.index[i] for i in range(2))
    return [
        tfz.low_rank("matrix", rank, in_axis=0, key=jax.random.key(0)),
        tfz.mapped("noise", forward, inverse),
        tfz.tied(first, second),
        tfz.bounded("widths", 0.97),
    ]


def make(model=None, **options):
    optimizer = tfz.groups({"matrix": optax.adam(0.05), True: optax.adam(0.01)})
    options = {"trainable": FIRST, "state": jnp.int32(0), "via": rules(), **options}
    return tfz.Trainer(loss, model or make_model(), optimizer, **options)


def first_half(trainer):
    trainer.fit(steps=2, progress=False)
    trainer.reselect(trainable=LATER)
    trainer.fit(steps=2, progress=False)
