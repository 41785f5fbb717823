"""Training through `via=`."""

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from exact import assert_close, assert_same_bits
from flax import nnx
from jax.sharding import AxisType
from trainer import sharded

import treefreeze as tfz

KEY = jax.random.key(0)
X = jnp.linspace(-1, 1, 8).reshape(2, 4)
# A linear layer of each library, its matrix's name and input axis, and how it is called.
LAYERS = {
    "dict": (lambda: {"w": jnp.ones((4, 3))}, "w", 0, lambda m: X @ m["w"]),
    "equinox": (
        lambda: eqx.nn.Linear(4, 3, False, key=KEY),
        "weight",
        -1,
        lambda m: jax.vmap(m)(X),
    ),
    "nnx": (lambda: nnx.Linear(4, 3, rngs=nnx.Rngs(0)), "kernel", -2, lambda m: m(X)),
    "linen": (lambda: nn.Dense(3).init(KEY, X), "**.kernel", -2, lambda m: nn.Dense(3).apply(m, X)),
}


@pytest.mark.sample(1)
@pytest.mark.parametrize("library", LAYERS)
def test_low_rank_training_equals_factors_written_by_hand(library):
    make, name, in_axis, call = LAYERS[library]
    rule = tfz.low_rank(name, 2, in_axis=in_axis, key=KEY, alpha=6)
    optimizer = optax.adamw(0.1)
    trainer = tfz.Trainer(
        lambda m: jnp.sin(call(m)).sum(), make(), optimizer, trainable=name, via=rule
    )
    factors, base = jax.tree.leaves(trainer.params), call(make())
    state = optimizer.init(factors)

    @jax.jit
    def step(factors, state):
        grads = jax.grad(lambda f: jnp.sin(base + 3 * X @ f[0] @ f[1]).sum())(factors)
        updates, state = optimizer.update(grads, state, factors)
        return optax.apply_updates(factors, updates), state

    for _ in range(3):
        trainer.step()
        factors, state = step(factors, state)
    assert_close(jax.tree.leaves(trainer.params), factors)
    assert_close(call(trainer.model), base + 3 * X @ factors[0] @ factors[1])
    assert (type(trainer.model), trainer.fallbacks) == (type(make()), {})


def test_a_value_may_start_on_a_bound_leave_it_and_reach_the_other():
    bounds = tfz.bounded("x", 0, np.array([1.5, 10]))
    trainer = tfz.Trainer(lambda m: -m["x"].sum(), {"x": jnp.zeros(2)}, optax.sgd(1.0), via=bounds)
    assert trainer.fit(steps=4, progress=False).tolist() == [0, -2, -3.5, -4.5]


def test_bounds_with_a_line_search_are_refused():
    with pytest.raises(ValueError, match=r'(?s)"x".*mapped.*SciPy'):
        tfz.Trainer(jnp.sum, {"x": 1.0}, optax.lbfgs(), via=tfz.bounded("x", 0))


def test_reselect_refuses_bounds_with_a_line_search_too():
    trainer = tfz.Trainer(jnp.sum, {"x": 1.0}, optax.lbfgs())
    with pytest.raises(ValueError, match="line search"):
        trainer.reselect(via=tfz.bounded("x", 0))


def test_new_params_must_be_inside_their_bounds():
    trainer = tfz.Trainer(jnp.sum, {"x": jnp.ones(2)}, optax.sgd(1.0), via=tfz.bounded("x", 0, 2))
    with pytest.raises(ValueError, match=r'"x\[1\]" starts at 5, outside'):
        trainer.replace(params={"x": jnp.array([2.0, 5.0])})


@pytest.mark.parametrize(("dtype", "rate"), [(jnp.float32, 100.0), (jnp.float16, 12.0)])
def test_a_step_is_refused_if_a_map_would_overflow(dtype, rate):
    rule = tfz.mapped(True, jnp.exp, jnp.log)
    trainer = tfz.Trainer(lambda x: -x, jnp.ones((), dtype), optax.sgd(rate), via=rule)
    with pytest.warns(RuntimeWarning, match="step 1 was not applied"):
        trainer.fit(steps=2, progress=False)
    assert trainer.model == 1


def test_reselect_refuses_part_of_a_leaf_whose_map_mixes_elements():
    rule = tfz.mapped("p", jax.nn.softmax, jnp.log)
    trainer = tfz.Trainer(jnp.sum, {"p": jnp.full(4, 0.25)}, optax.sgd(1.0), via=rule)
    with pytest.raises(ValueError, match=r'"p".*mixes elements'):
        trainer.reselect(trainable=tfz.index[:2])
    assert trainer.model["p"].tolist() == [0.25] * 4


def test_a_tie_of_mapped_values_takes_the_sum_of_their_gradients():
    via = [tfz.tied("a", "b"), tfz.mapped("a", jnp.exp, jnp.log)]
    trainer = tfz.Trainer(
        lambda m: m["a"] + 2 * m["b"], {"a": 1.0, "b": 1.0}, optax.sgd(1.0), via=via
    )
    trainer.step()
    assert_close(trainer.model, {"a": np.exp(-3), "b": np.exp(-3)})


def two_layers():
    model = {"a": jnp.eye(4), "b": jnp.eye(4)}
    rule = tfz.low_rank(True, 1, in_axis=0, key=KEY)
    return tfz.Trainer(
        lambda m: jnp.sin(X @ m["a"]).sum() + jnp.cos(X @ m["b"]).sum(),
        model,
        optax.adam(0.1),
        trainable="a",
        via=rule,
    )


def test_reselect_keeps_the_rules_and_the_factors_that_go_on():
    trainer, unbroken = two_layers(), two_layers()
    trainer.fit(steps=2, progress=False)
    trainer.reselect(trainable=["a", "b"])
    assert not trainer.params["b"].up.any()
    trainer.fit(steps=2, progress=False)
    unbroken.fit(steps=4, progress=False)
    assert_close(trainer.params["a"], unbroken.params["a"])
    assert_close(trainer.model["a"], unbroken.model["a"])


@pytest.mark.sample(1)
@pytest.mark.parametrize("change", [{"trainable": "b"}, {"trainable": "b", "via": ()}])
def test_a_low_rank_leaf_that_stops_training_keeps_its_merged_value(change):
    trainer = two_layers()
    trainer.fit(steps=2, progress=False)
    factors = trainer.params["a"]
    trainer.reselect(**change)
    trainer.step()
    assert_close(trainer.model["a"], jnp.eye(4) + factors.down @ factors.up)
    assert isinstance(trainer.params["b"], tfz.LowRank) == ("via" not in change)


@pytest.mark.sample(0)
def test_more_layers_of_a_stack_join_with_factors_of_their_own():
    def loss(stack):
        return jnp.sin(X @ stack).sum()

    def make(layers):
        rule = tfz.low_rank(True, 1, in_axis=1, key=KEY, stacked=1)
        return tfz.Trainer(loss, jnp.ones((3, 4, 2)), optax.adam(0.1), trainable=layers, via=rule)

    trainer, last, middle = make(tfz.index[2:]), make(tfz.index[2:]), make(tfz.index[1:2])
    trainer.fit(steps=2, progress=False)
    trainer.reselect(trainable=tfz.index[1:])
    for each, steps in (trainer, 2), (last, 4), (middle, 2):
        each.fit(steps=steps, progress=False)
    assert_close(trainer.model, jnp.stack([jnp.ones((4, 2)), middle.model[1], last.model[2]]))


def test_experts_that_join_late_need_not_form_a_block():
    rule = tfz.low_rank(True, 1, in_axis=2, key=KEY, stacked=2)
    model, first = jnp.ones((2, 2, 3, 2)), tfz.index[0, 0]
    trainer = tfz.Trainer(jnp.sum, model, optax.adam(0.125), trainable=first, via=rule)
    trainer.step()
    trainer.reselect(trainable=tfz.is_parameter)
    trainer.step()
    # Under a constant gradient, each of Adam's steps is as long as its rate.
    moved = abs(trainer.params.up[:, :, 0, 0])
    np.testing.assert_allclose(moved, [[0.25, 0.125], [0.125, 0.125]], rtol=1e-4)


@pytest.mark.sample(0)
@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit], ids=str)
def test_rules_on_a_mesh_equal_one_device(axis_type, tmp_path):
    def make(mesh):
        via = [tfz.low_rank(["head", "table"], 2, in_axis=0, key=KEY), tfz.bounded("bias", -3, 3)]
        model = sharded.make_model(mesh)
        return tfz.Trainer(sharded.loss, model, optax.adam(0.05), frozen="frozen", via=via)

    mesh = sharded.make_mesh(axis_type)
    trainer, twin, single = make(mesh), make(mesh), make(None)
    losses = trainer.fit([sharded.put(sharded.TOKENS, mesh, "data")] * 3, progress=False)
    assert_close(losses, single.fit([sharded.TOKENS] * 3, progress=False), 1e-4)
    trainer.save(tmp_path / "run", whole=False)
    twin.restore(tmp_path / "run")
    assert_same_bits(twin.params, trainer.params)
    for name, before in sharded.make_model(mesh).items():
        assert twin.model[name].sharding.is_equivalent_to(before.sharding, before.ndim)


def test_late_elements_may_share_an_array_that_is_spread_over_an_explicit_mesh():
    model = {"x": sharded.put(jnp.zeros(4), sharded.make_mesh(AxisType.Explicit), "model")}
    trainer = tfz.Trainer(lambda m: m["x"].sum(), model, optax.adam(0.125), trainable=tfz.index[:2])
    trainer.step()
    trainer.reselect()
    trainer.step()
    np.testing.assert_allclose(trainer.model["x"], [-0.25, -0.25, -0.125, -0.125], rtol=1e-4)
