"""`split`, `Rest` and `combine`."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from exact import COPIES, assert_close, assert_same_bits, random_bits
from flax import nnx
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from strategies import examples

import treefreeze as tfz

ROWS = tfz.path("bias") | (tfz.path("table") & tfz.index[-2:])


def make_model(scale=1.0):
    table = scale * jnp.arange(12.0).reshape(4, 3)
    return {"act": jnp.tanh, "bias": jnp.ones(3), "depth": 2, "gain": scale / 2, "table": table}


def loss(model):
    out = model["act"](model["table"] * model["gain"] / 9 + model["bias"][None])
    return sum(jnp.sum(out) for _ in range(model["depth"]))


def test_params_holds_only_what_trains_and_rest_only_arrays_and_frozen_parameters():
    model = make_model()
    params, rest = tfz.split(model, trainable=ROWS)
    assert params["bias"] is model["bias"]
    assert params["table"].values.tolist() == [[6, 7, 8], [9, 10, 11]]
    assert [params[name] for name in ("act", "depth", "gain")] == [None] * 3
    gain, table = jax.tree.leaves(rest)
    assert gain == 0.5
    assert table is model["table"]


@pytest.mark.default_codegen
@examples(12)
@given(arrays(bool, (3, 4)).filter(np.any), st.sampled_from(["float32", "bfloat16", "float8_e5m2"]))
def test_frozen_elements_come_back_bit_for_bit(mask, dtype):
    leaf = random_bits((3, 4), jnp.dtype(dtype))
    leaf[mask] = 1
    params, rest = tfz.split(jnp.asarray(leaf), trainable=mask)
    leaf[mask] = 2
    doubled = jax.tree.map(lambda x: 2 * x, params)
    assert_same_bits(tfz.combine(doubled, rest), leaf)
    assert_same_bits(jax.jit(tfz.combine)(rest, doubled), leaf)


def test_like_models_share_a_compilation_in_which_an_int_stays_an_int():
    traces = []

    @jax.jit
    def value(params, rest):
        traces.append(1)
        return tfz.combined(loss)(params, rest)

    for scale, diagonal in (1.0, 0), (3.0, -1):
        model = make_model(scale)
        trainable = tfz.path("table") & np.eye(4, 3, diagonal, dtype=bool)
        via = tfz.bounded("table", -scale, 99)
        assert_close(value(*tfz.split(model, trainable=trainable, via=via)), loss(model))
    assert len(traces) == 1
    assert_close(value(*tfz.split({**model, "depth": 3})), 1.5 * loss(model))


def test_static_leaves_that_are_equal_but_of_other_types_compile_apart():
    kind = jax.jit(lambda params, rest: jnp.asarray(tfz.combine(params, rest)["n"]))
    assert [kind(*tfz.split({"n": n, "w": 1.0})).dtype for n in (1, True)] == ["int32", "bool"]


def test_an_unhashable_leaf_passes_through_jit():
    model = {"tags": {"a"}, "w": jnp.ones(2)}
    assert jax.jit(tfz.combined(lambda m: len(m["tags"]) * m["w"].sum()))(*tfz.split(model)) == 2


def test_masters_let_small_updates_to_bfloat16_add_up():
    params, rest = tfz.split(jnp.ones(4, jnp.bfloat16))
    optimizer = optax.adam(1e-3)

    def total(w):
        assert w.dtype == jnp.bfloat16
        return w.sum()

    def step(carry, _):
        params, state = carry
        updates, state = optimizer.update(jax.grad(tfz.combined(total))(params, rest), state)
        return (optax.apply_updates(params, updates), state), None

    (params, _), _ = jax.lax.scan(step, (params, optimizer.init(params)), length=300)
    np.testing.assert_allclose(params, 0.7, rtol=1e-4)
    assert tfz.combine(params, rest).dtype == jnp.bfloat16
    assert tfz.split(jnp.ones(4, jnp.bfloat16), masters=False)[0].dtype == jnp.bfloat16


def test_python_and_numpy_numbers_become_strong_jax_arrays_and_float64_stays_exact():
    model = {"a": 0.5, "wide": np.array([0.1, 0.25])}
    params, rest = tfz.split(model, frozen=tfz.path("wide") & tfz.index[0])
    assert all(isinstance(x, jax.Array) and not x.weak_type for x in jax.tree.leaves(params))
    assert_same_bits(tfz.combine(params, rest)["wide"], model["wide"])


def test_a_shared_variable_appears_once_and_comes_back_shared():
    model = nnx.Dict(a=nnx.Param(jnp.ones(2)))
    model.b = model.a
    params, rest = tfz.split(model, trainable="b")
    gradient = jax.grad(tfz.combined(lambda m: jnp.sum(m.a[...] + 2 * m.b[...])))(params, rest)
    assert [leaf.tolist() for leaf in jax.tree.leaves(gradient)] == [[3, 3]]
    again = tfz.combine(params, rest)
    assert again.a is again.b


def test_split_works_under_jit_and_vmap():
    @jax.jit
    @jax.vmap
    def gradient(w):
        params, rest = tfz.split(w, trainable=np.eye(2, dtype=bool), via=tfz.bounded(True, 0))
        return jax.grad(tfz.combined(lambda w: jnp.sum(w**2)))(params, rest).values

    assert gradient(jnp.arange(8.0).reshape(2, 2, 2)).tolist() == [[0, 6], [8, 14]]


def test_rest_makes_the_same_split_again_even_after_jit():
    model = {"a": jnp.ones((4, 4)), "b": jnp.arange(3.0), "c": jnp.arange(3.0), "d": 2.0}
    via = [
        tfz.low_rank("a", 2, in_axis=0, key=jax.random.key(1)),
        tfz.tied("b", "c"),
        tfz.bounded("c", 0, 2.1),
        tfz.mapped("d", jnp.exp, jnp.log),
    ]
    params, rest = tfz.split(model, trainable=~(tfz.path("b", "c") & tfz.index[0]), via=via)
    passed = jax.jit(lambda rest: rest)(rest)
    again = tfz.split(model, trainable=passed.trainable, via=passed.via)
    assert_same_bits(again, (params, rest))


@pytest.mark.parametrize("copy", COPIES.values(), ids=COPIES)
def test_a_split_can_be_copied(copy):
    model = eqx.nn.Linear(3, 2, key=jax.random.key(0))
    weight = tfz.path("weight") & np.eye(2, 3, dtype=bool)
    halves = tfz.split(model, trainable=weight, via=tfz.bounded(weight, -1, 1))
    assert_same_bits(tfz.combine(*copy(halves)), model)


def test_what_a_rest_or_an_unravel_holds_is_no_parameter():
    params, rest = tfz.split(make_model(), trainable=ROWS)
    holder = {"params": params, "rest": rest, "unravel": tfz.ravel(make_model(), frozen="gain")[1]}
    assert tfz.select(holder, tfz.is_parameter).size == 9


@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        (lambda params: make_model(), 'adds "act"'),
        (lambda params: {**params, "bias": None}, 'lacks "bias"'),
        (lambda params: {**params, "bias": None, "gain": params["bias"]}, 'lacks "bias"'),
        (lambda params: jax.tree.map(lambda x: x[None], params), r'"bias" is float32\[1, 3\]'),
        (lambda params: jax.tree.map(lambda x: x * 1j, params), '"bias" is complex64'),
    ],
)
def test_params_of_another_split_are_refused(wrong, message):
    params, rest = tfz.split(make_model(), trainable=ROWS)
    with pytest.raises(ValueError, match=message):
        tfz.combine(wrong(params), rest)


@pytest.mark.sample(1)
@pytest.mark.parametrize("transform", [jax.grad, jax.jacfwd, jax.hessian])
def test_a_volume_around_a_fixed_box_is_written_without_a_scatter(transform):
    volume, box = jnp.linspace(0, 1, 27).reshape(3, 3, 3), tfz.index[1, 1, 1:]
    free = np.delete(np.arange(27), [13, 14])

    def energy(volume):
        return jnp.sum(jnp.sin(jnp.diff(volume, axis=0)) ** 2)

    def by_hand(values):
        return energy(volume.ravel().at[free].set(values).reshape(3, 3, 3))

    params, rest = tfz.split(volume, frozen=box)
    ours = jax.jit(jax.vmap(transform(lambda v: tfz.combined(energy)(tfz.Packed(v), rest))))
    batch = jnp.stack([params.values, -params.values])
    assert_close(ours(batch), jax.jit(jax.vmap(transform(by_hand)))(batch))
    assert "scatter" not in ours.lower(batch).as_text()


@pytest.mark.sample(1)
@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit], ids=str)
def test_shardings_survive_every_rule(axis_type):
    mesh = jax.make_mesh((2,), ("x",), (axis_type,), devices=jax.devices()[:2])
    sharding = NamedSharding(mesh, P(None, "x"))
    model = {name: jax.device_put(jnp.ones((4, 4)), sharding) for name in "abcde"}
    via = [
        tfz.low_rank("a", 2, in_axis=0, key=jax.random.key(0)),
        tfz.tied(tfz.path("b") & tfz.index[0], tfz.path("c") & tfz.index[1]),
        tfz.bounded("b", 0, np.arange(1, 5)),
        tfz.mapped(tfz.path("d") & tfz.index[:2], jnp.exp, jnp.log),
    ]
    with jax.set_mesh(mesh):
        frozen = tfz.path("e") & tfz.index[0, 0]
        params, rest = tfz.split(model, trainable=~frozen, via=via)
        params = optax.projections.projection_box(params, *rest.bounds)
        for combine in (tfz.combine, jax.jit(tfz.combine)):
            again = combine(params, rest)
            assert_close(again, model)
            assert [
                k for k, x in again.items() if not x.sharding.is_equivalent_to(sharding, 2)
            ] == []
