"""A user's code, for pyright. Each `pyright: ignore` marks a mistake that it must report."""

from typing import assert_type

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float

import treefreeze as tfz


class Model(eqx.Module):
    weight: Float[Array, "out in"]

    @tfz.filter_jit
    def predict(self, x: Float[Array, " in"]) -> Float[Array, " out"]:
        return self.weight @ x


def loss(model: Model, x: Float[Array, " in"], *, scale: float = 1.0) -> Float[Array, ""]:
    return scale * jnp.sum(model.predict(x) ** 2)


trainable = (tfz.path("weight") & tfz.index[:1]) | ~tfz.is_array - tfz.instance(Model)


@tfz.filter_jit(donate="none")
@tfz.filter_value_and_grad(trainable=trainable)
def value_and_grad(model: Model, x: Float[Array, " in"]) -> Float[Array, ""]:
    return loss(model, x)


def main() -> None:
    model, x = Model(jnp.ones((2, 3))), jnp.ones(3)
    value, grads = value_and_grad(model, x)
    assert_type(value, Array)
    assert_type(model.predict(x), Array)
    assert_type(tfz.nan_safe(loss)(model, x, scale=2.0), Array)
    assert_type(tfz.filter_jit(loss).lower(model, x).as_text(), str)
    assert_type(tfz.apply_updates(model, grads), Model)
    assert_type(tfz.pin(tfz.stop_gradient(model), 0.0, trainable), Model)
    assert_type(tfz.is_array(x), bool)

    trainer = tfz.Trainer(loss, model, optax.adam(0.1), trainable=trainable)
    assert_type(trainer.fit([x], progress=False), Array)
    assert_type(trainer.model, Model)
    assert_type(trainer.selection.size, int)
    assert_type(tfz.load("file", model), Model)
    assert_type(tfz.summary(model).trainable, int)
    assert_type(tfz.soft_take(x, 1.5), jax.Array)
    assert_type(trainer.precompute(x).nbytes, int)
    assert_type(tfz.uncertainty(model, nll=lambda m: loss(m, x)).names, list[str])
    assert_type(tfz.filter_scan(lambda m, row: (m, row), model, x)[0], Model)
    assert_type(tfz.filter_cond(True, lambda: model, lambda: model), Model)
    tfz.filter_vmap(in_axes=("weight", None))(loss)(model, x)

    value_and_grad(model)  # pyright: ignore[reportCallIssue]
    value_and_grad(model, "x")  # pyright: ignore[reportArgumentType]
    model.predict("x")  # pyright: ignore[reportArgumentType]
    tfz.filter_grad(loss)(model, x, scale="2")  # pyright: ignore[reportArgumentType]
    tfz.filter_jacfwd(loss)(x, x)  # pyright: ignore[reportArgumentType]
    tfz.filter_jacrev(has_aux=False)(loss)(x, x)  # pyright: ignore[reportArgumentType]
    tfz.filter_hessian(loss)(model, x, size=2)  # pyright: ignore[reportCallIssue]
    tfz.nan_safe(loss)(model)  # pyright: ignore[reportCallIssue]
    tfz.filter_jit(loss, donate="some")  # pyright: ignore[reportArgumentType]
    print(trainer.model.bias)  # pyright: ignore[reportAttributeAccessIssue]
