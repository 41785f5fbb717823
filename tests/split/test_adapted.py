"""`adapted` equals a model that is rewritten by hand, wherever `via=` goes."""

import contextlib

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from exact import assert_close, assert_same_bits
from flax import nnx
from hypothesis import given
from hypothesis import strategies as st
from jax.sharding import AxisType
from strategies import BUILDS_SPECS, examples
from trainer import sharded

import treefreeze as tfz

KEY = jax.random.key(0)
X = np.linspace(-1, 1, 8, dtype=np.float32).reshape(2, 4)


def normal(*shape, seed=0):
    return jnp.asarray(np.random.default_rng(seed).normal(size=shape) / 2, jnp.float32)


def init(w, key):
    rows, columns = w.shape
    a = jax.random.normal(key, (2, columns))
    return {"a": a, "b": jnp.zeros((rows, 2)), "more": (jnp.linalg.norm(w, axis=1), 0.5)}


def dora(w, p):
    v = w + p["b"] @ p["a"]
    return v * (p["more"][0] / jax.lax.stop_gradient(jnp.linalg.norm(v, axis=1)))[:, None]


STEPS = [
    dora,
    lambda w, p: w + p["more"][1] * p["b"] @ p["a"],
    lambda w, p: p["more"][0][:, None] * w,
    lambda w, p: w * (1 + p["a"][0]),
    lambda w, p: w.at[1:3].add(p["b"][:2] @ p["a"]),
    lambda w, p: jnp.concatenate([w[:, :1] * p["more"][1], w[:, 1:]], axis=1),
    lambda w, p: jnp.tanh(w + p["b"].sum()),
    lambda w, p: w @ jax.scipy.linalg.expm(p["a"].T @ p["b"].T / 8),
]


def loss(model):
    h, _ = jax.lax.scan(lambda h, w: (jnp.tanh(h @ w.T), None), X, model["stack"])
    return jnp.sum(jnp.sin(h + model["bias"]))


def make_model():
    return {"bias": normal(4), "stack": normal(3, 4, 4, seed=1)}


@BUILDS_SPECS
@examples(10)
@given(
    st.lists(st.sampled_from(STEPS), min_size=1, max_size=3), st.sets(st.integers(0, 2), min_size=1)
)
def test_any_apply_trains_as_if_it_were_written_into_the_model(steps, layers):
    def apply(w, p):
        for step in steps:
            w = step(w, p)
        return w

    def by_hand(adapters):
        stack = list(model["stack"])
        for i, layer in enumerate(layers):
            stack[layer] = apply(stack[layer], jax.tree.map(lambda x, i=i: x[i], adapters))
        return {"bias": model["bias"], "stack": jnp.stack(stack)}

    model, layers = make_model(), sorted(layers)
    how = {
        "trainable": tfz.path("stack") & tfz.index[layers],
        "via": tfz.adapted("stack", init, apply, key=KEY, stacked=1),
    }
    trainer = tfz.Trainer(
        loss, model, tfz.groups({"**.a": optax.sgd(0.5), True: optax.sgd(0.1)}), **how
    )
    adapters, gradient = trainer.params["stack"], jax.jit(jax.grad(lambda x: loss(by_hand(x))))
    rates = {"a": 0.5, "b": 0.1, "more": (0.1, 0.1)}
    for _ in range(2):
        trainer.step()
        adapters = jax.tree.map(lambda x, g, r: x - r * g, adapters, gradient(adapters), rates)
    assert_close(trainer.params["stack"], adapters, 1e-4)
    vector = jnp.concatenate([x.ravel() for x in jax.tree.leaves(adapters)])
    assert_close(jax.jit(tfz.ravel(model, **how)[1])(vector), jax.jit(by_hand)(adapters), 1e-4)


def test_each_leaf_and_layer_has_a_key_of_its_own_whatever_else_trains():
    model = {name: jnp.zeros((2, 2, 3)) for name in "ab"}
    rule = tfz.adapted(
        True, lambda w, key: jax.random.normal(key, w.shape), jnp.add, key=KEY, stacked=2
    )
    everything, _ = tfz.split(model, via=rule)
    some, _ = tfz.split(model, trainable=tfz.path("b") & tfz.index[:, 1], via=rule)
    assert len(np.unique(jax.tree.leaves(everything))) == 24
    assert_same_bits(some["b"], everything["b"][:, 1:])


def test_init_gets_none_without_a_key_and_may_give_a_module_or_complex_numbers():
    def init(w, key):
        assert key is None
        return eqx.nn.Linear(2, 2, key=KEY), jnp.full(2, 1j)

    rule = tfz.adapted("w", init, lambda w, p: p[0](w) + abs(p[1]))
    vector, unravel = tfz.ravel({"w": jnp.ones(2)}, via=rule)
    assert unravel.names[3:7] == ["w.0.weight[1, 1]", "w.0.bias[0]", "w.0.bias[1]", "w.1[0]"]
    assert_close(unravel(vector)["w"], eqx.nn.Linear(2, 2, key=KEY)(jnp.ones(2)) + 1)


@pytest.mark.parametrize(("masters", "dtype"), [(True, jnp.float32), (False, jnp.bfloat16)])
def test_narrow_arrays_get_masters_and_the_model_keeps_its_dtype(masters, dtype):
    rule = tfz.adapted(True, lambda w, _: jnp.ones_like(w[0]), jnp.multiply)
    model = jnp.full((2, 2), 3, jnp.bfloat16)
    params, rest = tfz.split(model, via=rule, masters=masters)
    assert params.dtype == dtype
    assert_same_bits(tfz.combine(2 * params, rest), 2 * model)


def test_a_shared_nnx_variable_has_one_adapter():
    class Twice(nnx.Module):
        def __init__(self):
            self.first = self.second = nnx.Linear(4, 4, use_bias=False, rngs=nnx.Rngs(0))

    rule = tfz.adapted(True, lambda w, _: {"gain": jnp.ones(4)}, lambda w, p: w * p["gain"])
    optimizer, w = tfz.groups({"**.gain": optax.sgd(1.0)}), Twice().first.kernel[...]
    trainer = tfz.Trainer(lambda m: m.second(m.first(X)).sum(), Twice(), optimizer, via=rule)
    trainer.step()
    gain = 1 - jax.grad(lambda g: (X @ (w * g) @ (w * g)).sum())(jnp.ones(4))
    assert_close(jax.tree.leaves(trainer.params), [gain])
    assert_close(trainer.model.second.kernel[...], w * gain)


def gains(spec, **options):
    return tfz.adapted(
        spec, lambda w, _: {"gain": jnp.ones(())}, lambda w, p: w * p["gain"], **options
    )


def test_reselect_keeps_adapters_that_go_on_and_merges_those_that_stop():
    model, rule = {"a": jnp.ones((3, 2)), "b": jnp.ones((3, 2))}, gains(True, stacked=1)
    # Under a constant gradient, each of Adam's steps is as long as its learning rate.
    optimizer = tfz.groups({"b.gain": optax.adam(0.25), True: optax.adam(0.125)})
    first = tfz.path("a") & tfz.index[:2]
    trainer = tfz.Trainer(
        lambda m: m["a"].sum() + m["b"].sum(), model, optimizer, trainable=first, via=rule
    )
    trainer.step()
    trainer.reselect(trainable=(tfz.path("a") & tfz.index[1:]) | "b")
    trainer.step()
    assert_close(trainer.params["a"]["gain"], jnp.array([0.75, 0.875]))
    assert_close(trainer.model["a"][:, 0], jnp.array([0.875, 0.75, 0.875]))
    assert_close(trainer.model["b"], jnp.full((3, 2), 0.75))


@pytest.mark.parametrize(("scale", "gain"), [(1.0, -0.5), (2.0, 0)])
def test_reselect_knows_an_adapter_that_is_made_again(scale, gain):
    def rule(scale):
        def scaled(gain, times=1):
            return scale * gain if times == 1 else scaled(gain)

        return tfz.adapted(True, lambda w, _: 0.0, lambda w, gain: w + scaled(gain))

    trainer = tfz.Trainer(jnp.sum, jnp.ones(1), optax.sgd(0.5), via=rule(1.0))
    trainer.step()
    trainer.reselect(via=rule(scale))
    assert (trainer.model.item(), trainer.params.item()) == (0.5, gain)


def test_another_apply_starts_from_the_merged_leaf():
    trainer = tfz.Trainer(jnp.sum, jnp.ones(1), optax.sgd(0.5), via=gains(True))
    trainer.step()
    trainer.reselect(via=tfz.adapted(True, lambda w, _: {"gain": 0.0}, lambda w, p: w + p["gain"]))
    assert (trainer.model.item(), trainer.params["gain"].item()) == (0.5, 0)


@pytest.mark.sample(0)
@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit], ids=str)
def test_adapters_on_a_mesh_equal_one_device(axis_type, tmp_path):
    def make(mesh):
        via = [
            tfz.adapted("table", init, dora, key=KEY),
            tfz.adapted("head", lambda w, _: jnp.ones(8), jnp.multiply),
        ]
        model = sharded.make_model(mesh)
        return tfz.Trainer(
            sharded.loss, model, optax.sgd(0.05), trainable=["head", "table"], via=via
        )

    mesh = sharded.make_mesh(axis_type)
    trainer, twin, single = make(mesh), make(mesh), make(None)
    losses = trainer.fit([sharded.put(sharded.TOKENS, mesh, "data")] * 3, progress=False)
    assert_close(losses, single.fit([sharded.TOKENS] * 3, progress=False), 1e-4)
    trainer.save(tmp_path / "run", whole=False)
    twin.restore(tmp_path / "run")
    assert_same_bits(twin.params, trainer.params)
    for name, before in sharded.make_model(mesh).items():
        assert twin.model[name].sharding.is_equivalent_to(before.sharding, before.ndim)


def test_summary_counts_the_adapter_of_an_abstract_model():
    model, rule = jax.eval_shape(make_model), tfz.adapted("stack", init, dora, key=KEY, stacked=1)
    summary = tfz.summary(model, trainable="stack", via=rule)
    assert (summary.trainable, summary.frozen) == (3 * (8 + 8 + 4 + 1), 52)
    assert "adapted(dora)" in str(summary)


def ones(w, _):
    return jnp.ones(len(w))


@pytest.mark.parametrize(
    ("via", "message"),
    [
        (lambda: tfz.adapted("w", ones, lambda w, g: g), r'"w".*into float32\[4\]'),
        (lambda: tfz.adapted("w", ones, lambda w, g: (w, g)), r'"w".*into tuple'),
        (lambda: tfz.adapted("w", ones, lambda w, g: 1j * w), r'(?s)"w".*keep real values real'),
        (lambda: tfz.adapted("w", ones, jnp.multiply), r'"w".*its `apply` raised.*shapes'),
        (lambda: tfz.adapted("w", init, dora), r'(?s)"w".*its `init` raised.*pass `key`'),
        (lambda: tfz.adapted("w", lambda w, _: 1, jnp.multiply), r'"w".*`init` gave int32'),
        (lambda: tfz.adapted("w", lambda w, _: None, jnp.multiply), r'"w".*gave no array'),
        (lambda: gains("w", stacked=3), r'"w".*fewer axes'),
        (lambda: gains("w", key=0), r"jax.random.key\(0\)"),
        (lambda: gains(tfz.index[:2]), r'(?s)"w".*only some elements.*slice'),
        (lambda: [gains("w"), gains("w")], r'(?s)both reach "w".*Stack adapters'),
        (lambda: [gains("w"), tfz.mapped("w", jnp.exp, jnp.log)], 'both reach "w"'),
    ],
)
def test_an_adapter_that_does_not_fit_names_the_leaf(via, message):
    with pytest.raises((TypeError, ValueError), match=message):
        tfz.split({"w": jnp.ones((4, 3))}, via=via())


def test_save_peft_refuses_what_peft_cannot_run(tmp_path):
    model = {"a.weight": jnp.ones((2, 2)), "b.weight": jnp.ones((2, 2))}
    for rule in gains("b/weight"), tfz.derived("b/weight", lambda m: m["a.weight"].T):
        with pytest.raises(ValueError, match=r'(?s)Cannot save "b.weight".*rest=rest'):
            tfz.save_peft(tmp_path, *tfz.split(model, trainable=tfz.is_parameter, via=rule))


def lora(shape, rank=8, **options):
    rule = tfz.low_rank("w", rank, key=KEY, **options)
    return tfz.summary({"w": jax.ShapeDtypeStruct(shape, jnp.float32)}, via=rule)


@pytest.mark.parametrize(
    ("shape", "options", "message"),
    [
        ((512, 8, 64), {"in_axis": -2}, r"262,208 numbers.*in_axis=-3 they have 8,192"),
        ((12, 32, 32), {"in_axis": -1}, "shares one factor.*stacked=1"),
        ((64, 12, 64), {"in_axis": -2, "stacked": 1}, "axis 0 for 64 layers.*to the front"),
        ((1, 64), {"in_axis": -2}, "quantiser's scales"),
    ],
)
def test_low_rank_warns_of_factors_that_were_probably_not_meant(shape, options, message):
    with pytest.warns(UserWarning, match=f'"w".*{message}'):
        lora(shape, **options)


def test_low_rank_takes_attention_kernels_and_listed_axes_without_a_warning():
    assert lora((512, 8, 64), in_axis=-3).trainable == 8192
    assert lora((8, 64, 512), in_axis=(-3, -2)).trainable == 8192
    assert lora((8, 64, 512), in_axis=(-1,)).trainable == 8192
    with pytest.raises(ValueError, match=r'(?s)"w".*move it to the front'):
        lora((64, 12, 64), in_axis=0, stacked=1)


@pytest.mark.parametrize(("seeds", "rank"), [((1, 2), 3), ((0, 0), 1), ((None, None), 1)])
def test_a_new_key_merges_the_factors_and_restarts_them(seeds, rank):
    def rule(seed):
        return None if seed is None else tfz.low_rank(True, 1, in_axis=0, key=jax.random.key(seed))

    target = normal(4, 4)
    misfit = lambda w: jnp.sum((w - target) ** 2)  # noqa: E731
    trainer = tfz.Trainer(misfit, jnp.zeros((4, 4)), optax.sgd(0.2), via=rule(0))
    for seed in seeds:
        trainer.step()
        trainer.reselect(via=rule(seed))
    trainer.step()
    assert np.linalg.matrix_rank(trainer.model, 1e-5) == rank


def test_groups_cannot_select_rows_of_a_leaf_whose_adapter_is_one_array():
    rule = tfz.adapted("w", lambda w, key: jnp.ones(4), lambda w, gain: w * gain)
    optimizer = tfz.groups({tfz.index[:2]: optax.sgd(1.0), True: optax.sgd(0.0)})
    with pytest.raises(tfz.SelectionError, match=r'only some elements of a layer.*"w"'):
        tfz.Trainer(lambda m: m["w"].sum(), {"w": jnp.ones((4, 4))}, optimizer, via=rule)


def test_frozen_layers_of_a_float64_stack_keep_their_bits():
    stack = np.linspace(0, 1, 6).reshape(3, 2)
    merged = tfz.combine(*tfz.split(stack, trainable=tfz.index[2], via=gains(True, stacked=1)))
    assert_same_bits(merged[:2], stack[:2])


@pytest.mark.sample(0)
@pytest.mark.parametrize("is_set", [False, True])
@pytest.mark.parametrize("kind", ["low_rank", "adapted"])
def test_a_stack_may_be_sharded_along_its_layers(kind, is_set):
    def trained(stack):
        lora = tfz.low_rank(True, 1, in_axis=-1, key=KEY, stacked=1)
        via = lora if kind == "low_rank" else gains(True, stacked=1)
        trainer = tfz.Trainer(lambda w: jnp.sin(w @ X.T).sum(), stack, optax.sgd(0.1), via=via)
        trainer.step()
        return np.asarray(trainer.model)

    mesh, stack = sharded.make_mesh(AxisType.Explicit), normal(2, 3, 4)
    with jax.set_mesh(mesh) if is_set else contextlib.nullcontext():
        found = trained(sharded.put(stack, mesh, "model"))
    assert_close(found, trained(stack))


def test_an_init_that_does_not_fit_the_sharding_names_the_leaf():
    model = {"w": sharded.put(normal(4, 4), sharded.make_mesh(AxisType.Explicit), "data")}
    with pytest.raises(ValueError, match=r'"w".*`init` raised'):
        tfz.split(model, via=tfz.adapted("w", lambda w, key: w[:1], lambda w, row: w + row))
