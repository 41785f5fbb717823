"""A run with every kind of thing to save. As a script, it goes on from a file and saves again."""

import sys

import jax
import jax.numpy as jnp
import optax

import treefreeze as tfz

PHASES = [
    tfz.path("gain") | (tfz.path("table") & tfz.index[:2]),
    tfz.path("bias") | (tfz.path("table") & tfz.index[[0, 2, 3], [0, 1, 2]]),
    tfz.path("bias", "table"),
]


def loss(model, state):
    key, next_key = jax.random.split(state["key"])
    out = model["table"] @ jax.random.normal(key, (3,)) * model["gain"] + model["bias"]
    return jnp.sum(model["act"](out) ** model["power"]), {"key": next_key, "n": state["n"] + 1}


def make(start=1.0, optimizer=None):
    table = start * jnp.linspace(-1, 1, 12).reshape(4, 3)
    bias = jnp.full(4, start, jnp.bfloat16)
    model = {"act": jnp.sin, "bias": bias, "gain": start, "power": 2, "table": table}
    optimizer = optimizer or optax.adamw(optax.linear_schedule(0.1, 0.01, 10))
    state = {"key": jax.random.key(int(start)), "n": 0}
    return tfz.Trainer(loss, model, optimizer, trainable=PHASES[0], state=state)


def first_half(trainer):
    trainer.fit(steps=2, progress=False)
    trainer.reselect(trainable=PHASES[1])
    trainer.fit(steps=2, progress=False)


def second_half(trainer):
    trainer.fit(steps=2, progress=False)
    trainer.reselect(trainable=PHASES[2])
    trainer.fit(steps=2, progress=False)


if __name__ == "__main__":
    trainer = make(start=5.0)
    trainer.restore(sys.argv[1])
    second_half(trainer)
    trainer.save(sys.argv[2])
