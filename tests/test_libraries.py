"""Models from each library train in part, and Equinox code works with our functions swapped in."""

import equinox as eqx
import flax.linen as nn
import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from exact import assert_close, assert_same_bits
from flax import nnx
from flax.core import FrozenDict
from strategies import Box, Pair

import treefreeze as tfz

KEY = jax.random.key(0)
X = jax.random.normal(KEY, (8, 3))
FIRST, SECOND = X[:3], X[3:6]


def plain(build, read, *names):
    return lambda: (build(FIRST, SECOND), lambda m: jnp.tanh(X @ read(m)[0]) @ read(m)[1], *names)


def equinox_model():
    model = eqx.nn.MLP(3, 3, 3, depth=1, key=KEY)
    return model, lambda model: jax.vmap(model)(X), "layers.0", "layers.1.weight"


def nnx_model():
    rngs = nnx.Rngs(0)
    model = nnx.Sequential(nnx.Linear(3, 3, rngs=rngs), jnp.tanh, nnx.Linear(3, 3, rngs=rngs))
    return model, lambda model: model(X), "layers.0", "layers.2.kernel"


def nnx_state():
    model, _, *names = nnx_model()
    graph, state = nnx.split(model)
    return state, lambda state: nnx.merge(graph, state)(X), *names


def linen_model(container=dict):
    net = nn.Sequential([nn.Dense(3), jnp.tanh, nn.Dense(3)])
    names = "params.layers_0", "params.layers_2.kernel"
    return container(net.init(KEY, X)), lambda variables: net.apply(variables, X), *names


def haiku_model():
    net = hk.transform(lambda x: hk.nets.MLP([3, 3])(x))
    names = "mlp/~/linear_0", "mlp/~/linear_1.w"
    return net.init(KEY, X), lambda params: net.apply(params, None, X), *names


# Each gives a model, its forward pass, the name of its first layer and that of its last matrix.
MODELS = {
    "dict": plain(lambda a, b: {"a": a, "b": b, "n": 2}, lambda m: (m["a"], m["b"]), "a", "b"),
    "list": plain(lambda a, b: [a, b, "relu"], lambda m: m, "0", "1"),
    "named-tuple": plain(Pair, lambda m: m, "left", "right"),
    "dataclass": plain(lambda *m: Box(m), lambda m: m.content, "content.0", "content.1"),
    "equinox": equinox_model,
    "nnx": nnx_model,
    "nnx-state": nnx_state,
    "linen": linen_model,
    "linen-frozen-dict": lambda: linen_model(FrozenDict),
    "haiku": haiku_model,
}


@pytest.mark.sample("dict", "equinox", "nnx", "linen", "haiku")
@pytest.mark.parametrize("build", MODELS.values(), ids=MODELS)
def test_model_trains_in_part_as_under_a_hand_masked_optimiser(build):
    model, forward, first_layer, matrix = build()
    frozen = tfz.path(first_layer) | (tfz.path(matrix) & tfz.index[0])
    optimizer = tfz.filter_optimizer(optax.adamw(0.1), frozen=frozen)

    def loss(model):
        return jnp.mean((forward(model) - X) ** 2)

    @tfz.filter_jit
    def step(model, state):
        updates, state = optimizer.update(tfz.filter_grad(loss, frozen=frozen)(model), state, model)
        return tfz.apply_updates(model, updates), state

    trained, _ = step(model, optimizer.init(model))
    arrays, adamw = eqx.filter(model, eqx.is_array), optax.adamw(0.1)
    updates, _ = adamw.update(eqx.filter_grad(loss)(model), adamw.init(arrays), arrays)
    old, new, changes = (
        jax.tree.leaves(eqx.filter(t, eqx.is_array)) for t in (model, trained, updates)
    )
    half = len(old) // 2  # the two layers have as many arrays
    assert all(a is b for a, b in zip(new[:half], old[:half], strict=True))
    for before, after, change in zip(old[half:], new[half:], changes[half:], strict=True):
        assert_close(after, before + (change.at[0].set(0) if change.ndim == 2 else change))
    assert type(trained) is type(model)
    assert tfz.select(model, matrix).paths == (matrix,)
    assert_same_bits(tfz.combine(*tfz.partition(model, frozen)), model)
    assert_same_bits(tfz.pin(model, trained, ~frozen), trained)
    assert_same_bits(
        tfz.ravel(model, frozen=frozen)[1](tfz.ravel(trained, frozen=frozen)[0]), trained
    )
    tfz.assert_frozen(model, trained, frozen)


def train_in_the_style_of_equinox(library):
    """Freezing as Equinox's users write it, with the filtering functions of `library`."""
    model = eqx.nn.Sequential([eqx.nn.MLP(3, 3, 4, 1, key=KEY), eqx.nn.Dropout(0.25)])
    spec = jax.tree.map(lambda _: False, model)
    spec = eqx.tree_at(lambda m: m.layers[0].layers[-1], spec, replace=library.is_inexact_array)
    optimizer = optax.adam(0.1)

    @library.filter_value_and_grad(has_aux=True)
    def loss(trainable, rest, key):
        model = library.combine(trainable, rest)
        predictions = jax.vmap(lambda x: model(x, key=key))(X)
        return jnp.mean((predictions - X) ** 2), {"name": "run", "predictions": predictions}

    @library.filter_jit(donate="all-except-first")
    def step(key, model, state):
        results, grads = loss(*library.partition(model, spec), key)
        updates, state = optimizer.update(grads, state)
        return library.apply_updates(model, updates), state, results, grads

    state = optimizer.init(library.filter(model, spec))
    for _ in range(3):
        model, state, *outputs = step(KEY, model, state)
    return model, state, outputs


def test_equinox_training_loop_gives_the_same_results():
    ours, theirs = map(train_in_the_style_of_equinox, (tfz, eqx))
    assert eqx.tree_equal(ours, theirs, typematch=True, rtol=1e-6, atol=1e-7)


def is_linear(value):
    return isinstance(value, eqx.nn.Linear)


def is_none(value):
    return value is None


@pytest.mark.parametrize(
    ("spec", "options"),
    [
        (eqx.is_array, {}),
        (eqx.is_inexact_array_like, {"replace": 0}),
        (is_linear, {"is_leaf": is_linear}),
        (True, {"is_leaf": is_none, "replace": "hole"}),
        ([False, eqx.is_array, {"n": True, "none": None}], {}),
        ([is_linear, True, is_none], {"is_leaf": lambda x: is_linear(x) or is_none(x)}),
        ([True, True, {"n": False, "none": None}], {"is_leaf": lambda x: isinstance(x, dict)}),
    ],
)
def test_partition_filter_and_combine_match_equinox(spec, options):
    tree = [eqx.nn.MLP(3, 3, 4, 1, use_bias=False, key=KEY), np.ones(2), {"n": 1.0, "none": None}]
    halves = eqx.partition(tree, spec, **options)
    assert_same_bits(tfz.partition(tree, spec, **options), halves)
    assert_same_bits(tfz.filter(tree, spec, inverse=True, **options), halves[1])
    is_leaf = options.get("is_leaf")
    assert_same_bits(tfz.combine(*halves, is_leaf=is_leaf), eqx.combine(*halves, is_leaf=is_leaf))


@pytest.mark.sample(2)
@pytest.mark.parametrize(
    "name", ["filter_grad", "filter_jacfwd", "filter_jacrev", "filter_hessian"]
)
def test_derivatives_match_equinox(name):
    def loss(model, x):
        return jnp.sum(model(x) ** 2), x

    model = eqx.nn.MLP(3, 2, 2, 1, activation=jnp.tanh, key=KEY)
    ours, theirs = (m.filter_jit(getattr(m, name)(loss, has_aux=True)) for m in (tfz, eqx))
    assert_close(ours(model, X[0]), theirs(model, X[0]))


def test_transforms_of_equinox_compose_with_ours():
    ensemble = eqx.filter_vmap(lambda key: eqx.nn.MLP(3, 1, 2, 1, key=key))(jax.random.split(KEY))

    def loss(model):
        return model(X[0])[0] ** 2

    frozen = tfz.path("layers.0") & tfz.index[0]
    inner = tfz.filter_jit(tfz.filter_grad(eqx.filter_checkpoint(loss), frozen=frozen))
    ours = eqx.filter_jit(eqx.filter_vmap(inner))
    expected = eqx.tree_at(
        lambda m: jax.tree.leaves(m.layers[0]),
        eqx.filter_jit(eqx.filter_vmap(eqx.filter_grad(loss)))(ensemble),
        replace_fn=lambda g: g.at[:, 0].set(0),
    )
    assert_close(ours(ensemble), expected)
    assert eqx.filter_eval_shape(ours, ensemble).layers[0].bias.shape == (2, 2)


def test_equinox_state_and_hyperparameters_are_not_parameters():
    def build():
        return [eqx.nn.BatchNorm(3, "batch", mode="batch"), eqx.nn.Dropout()]

    for tree in ((build(),), eqx.nn.make_with_state(build)()):
        assert tfz.select(tree, tfz.is_parameter).paths == ("0.0.weight", "0.0.bias")


def test_linen_statistics_do_not_decay():
    variables = nn.BatchNorm(use_running_average=True).init(KEY, X)
    optimizer = tfz.filter_optimizer(optax.adamw(1.0, weight_decay=0.5))
    zeros = jax.tree.map(jnp.zeros_like, variables)
    trained = tfz.apply_updates(
        variables, optimizer.update(zeros, optimizer.init(variables), variables)[0]
    )
    assert trained["batch_stats"]["var"].tolist() == [1.0] * 3
    assert trained["params"]["scale"].tolist() == [0.5] * 3


class Adapted(nnx.Module):
    def __init__(self):
        rngs = nnx.Rngs(0)
        self.blocks = nnx.List([nnx.LoRALinear(3, 3, lora_rank=1, rngs=rngs) for _ in range(2)])
        self.dropout = nnx.Dropout(0.5, rngs=rngs)
        self.norm = nnx.BatchNorm(3, rngs=rngs)

    def __call__(self, x):
        return self.norm(self.dropout(self.blocks[0](x))).sum()


@pytest.mark.parametrize(
    ("spec", "paths"),
    [
        (tfz.is_parameter - "blocks", ("norm.bias", "norm.scale")),
        (tfz.instance(nnx.BatchStat), ("norm.mean", "norm.var")),
        (
            tfz.instance(nnx.LoRAParam) & "blocks.-1",
            ("blocks.1.lora.lora_a", "blocks.1.lora.lora_b"),
        ),
        (tfz.at(lambda m: m.blocks[-1].kernel), ("blocks.1.kernel",)),
        (".blocks[0].bias.value", ("blocks.0.bias",)),
    ],
    ids=repr,
)
def test_nnx_variables_are_selected_by_name_type_and_place(spec, paths):
    assert tfz.select(Adapted(), spec).paths == paths


def test_negative_index_counts_in_a_long_nnx_list():
    model = nnx.List([nnx.Param(jnp.zeros(i)) for i in range(12)])
    assert [tfz.select(model, f"-{i}").size for i in (1, 2, 3, 12)] == [11, 10, 9, 0]


@pytest.mark.sample(1)
@pytest.mark.parametrize(
    "run",
    [
        lambda model: tfz.filter_jit(lambda model, x: model(x))(model, X),
        lambda model: tfz.filter_jit(model)(X),
        lambda model: tfz.filter_grad(lambda model: model(X))(model),
    ],
    ids=["argument", "module", "gradient"],
)
def test_lost_nnx_mutation_warns_unless_the_model_is_in_inference_mode(run):
    model = Adapted()
    with pytest.warns(UserWarning, match=r"norm\.mean.*Trainer or nnx\.jit"):
        run(model)
    assert not model.norm.mean[...].any()
    model.eval()
    run(model)


def test_nnx_model_that_is_returned_carries_its_mutation():
    @tfz.filter_jit
    @tfz.filter_grad(has_aux=True)
    def step(model):
        return model(X), model

    expected = Adapted()
    expected(X)
    _, model = step(Adapted())
    assert_close(model.norm.mean[...], expected.norm.mean[...])
    assert model.dropout.rngs.count[...] == 1
