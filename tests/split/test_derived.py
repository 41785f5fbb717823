"""`derived` equals a model that is rewritten by hand, wherever `via=` goes."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from exact import assert_close, assert_same_bits
from flax import nnx
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from jax.sharding import AxisType
from strategies import BUILDS_SPECS, examples
from trainer import sharded

import treefreeze as tfz

MASKS = arrays(bool, (2, 3), fill=st.nothing())
RATIO = tfz.derived("strong", lambda m: 3 * m["weak"])
# Each is given the other leaf, and the elements of its own leaf that are not derived.
FUNCTIONS = [
    lambda a, own: 2 * a,
    lambda a, own: 1 - own.sum(),
    lambda a, own: jnp.sin(a[:1]) * own.max(),
    lambda a, own: (a * own)[::-1, ::-1],
    lambda a, own: jnp.cumsum(a, axis=1) + own.mean(1, keepdims=True),
]


def normal(*shape, seed=0):
    return jnp.asarray(np.random.default_rng(seed).normal(size=shape), jnp.float32)


def loss(model):
    return sum(jnp.sum(jnp.sin(x) * normal(2, 3, seed=i)) for i, x in enumerate(model.values()))


def at(name, *key):
    return tfz.path(name) & tfz.index[key]


@BUILDS_SPECS
@examples(15)
@given(st.sampled_from(FUNCTIONS), MASKS.filter(np.any), MASKS, st.booleans())
def test_any_function_trains_as_if_it_were_written_into_the_model(fun, chosen, frozen, trains_b):
    def derive(model):
        return fun(model["a"], jnp.where(chosen, 0, model["b"]))

    def by_hand(free):
        b = jnp.where(~chosen & ~frozen & trains_b, free["b"], start["b"])
        return {"a": free["a"], "b": jnp.where(chosen & ~frozen, derive({**free, "b": b}), b)}

    start = {"a": normal(2, 3), "b": normal(2, 3, seed=1)}
    model = {**start, "b": jnp.where(chosen & ~frozen, jnp.nan, start["b"])}
    how = {
        "trainable": trains_b or "a",
        "frozen": tfz.path("b") & frozen,
        "via": tfz.derived(tfz.path("b") & chosen, derive),
    }
    trainer = tfz.Trainer(
        loss, model, tfz.groups({"a": optax.sgd(0.5), True: optax.sgd(0.1)}), **how
    )
    trainer.step()
    gradient = jax.jit(jax.grad(lambda free: loss(by_hand(free))))(start)
    moved = jax.tree.map(lambda x, g, rate: x - rate * g, start, gradient, {"a": 0.5, "b": 0.1})
    assert_close(trainer.model, by_hand(moved))
    vector, unravel = tfz.ravel(model, **how)
    assert (
        vector.size
        == tfz.summary(model, **how).trainable
        == 6 + trains_b * np.sum(~chosen & ~frozen)
    )
    assert_close(unravel(vector), by_hand(start))
    again = tfz.split(model, trainable=trainer.selection, via=trainer.rest.via)[1]
    assert_close(tfz.combine(trainer.params, again), by_hand(moved))


def test_two_mirrors_make_a_fourfold_symmetry_that_keeps_its_bounds():
    via = [
        tfz.derived(tfz.index[:, 2:], lambda field: field[:, ::-1]),
        tfz.derived(tfz.index[2:], lambda field: field[::-1]),
        tfz.bounded(True, 0, 20),
    ]
    vector, unravel = tfz.ravel(jnp.arange(16.0).reshape(4, 4), via=via)
    assert unravel(vector).tolist() == [[0, 1, 1, 0], [4, 5, 5, 4], [4, 5, 5, 4], [0, 1, 1, 0]]
    assert unravel.bounds[1].tolist() == [20] * 4
    assert jax.grad(lambda v: unravel(v).sum())(vector).tolist() == [4] * 4


def test_a_rule_reads_ties_maps_adapters_and_earlier_rules():
    model = {"a": 1.0, "b": 1.0, "c": 0.0, "d": 0.0, "head": jnp.zeros(2), "w": jnp.ones(2)}
    via = [
        tfz.derived("c", lambda m: m["a"] + m["b"]),
        tfz.derived("d", lambda m: m["c"] ** 2),
        tfz.derived("head", lambda m: -m["w"]),
        tfz.tied("a", "b"),
        tfz.mapped(["a", "b"], jnp.exp, jnp.log),
        tfz.adapted("w", lambda w, _: 3.0, jnp.multiply),
    ]
    params, rest = tfz.split(model, via=via)
    total = jax.jit(jax.value_and_grad(tfz.combined(lambda m: m["d"] + m["head"].sum())))
    value, gradient = total(params, rest)
    assert (value, jax.tree.leaves(gradient)) == (4 - 6, [8, -2])


@pytest.mark.parametrize(
    ("key", "result"),
    [
        (np.s_[:, 2], np.array([7, 8, 9])),
        (np.s_[:, 2], np.array([[7], [8], [9]])),
        (np.s_[1:, :2], np.array([[6, 7], [8, 9]])),
        (np.s_[[0, 2], [1, 0]], np.array([8, 9])),
        (np.s_[[2, 0], [0, 1]], np.array([8, 9])),
        (np.s_[::-2], np.array([[4, 5, 6], [7, 8, 9]])),
        (np.s_[1, 1], 9),
    ],
)
def test_a_result_of_the_selected_shape_is_placed_as_numpy_would(key, result):
    expected = np.ones((3, 3))
    expected[key] = np.reshape(result, expected[key].shape)
    rule = tfz.derived(tfz.index[key], lambda _: result)
    assert tfz.combine(*tfz.split(jnp.ones((3, 3)), via=rule)).tolist() == expected.tolist()


def test_frozen_elements_of_a_block_keep_their_values():
    rule = tfz.derived(tfz.index[2:], lambda w: w[:2] + 10)
    params, rest = tfz.split(jnp.arange(4.0), frozen=tfz.index[2], via=rule)
    assert tfz.combine(params, rest).tolist() == [0, 1, 2, 11]


def test_reselect_holds_and_frees_derived_elements_at_their_latest_values():
    model = {"strong": 0.0, "weak": 1.0}
    trainer = tfz.Trainer(lambda m: m["strong"] + m["weak"], model, optax.sgd(0.125), via=RATIO)

    def after_a_step():
        trainer.step()
        return [float(x) for x in trainer.model.values()]

    assert after_a_step() == [1.5, 0.5]
    trainer.reselect(frozen="strong")
    trainer.replace(model=trainer.model)
    assert after_a_step() == [1.5, 0.375]
    trainer.reselect()
    assert after_a_step() == [-0.375, -0.125]
    trainer.reselect(via=())
    assert after_a_step() == [-0.5, -0.25]


def test_it_works_on_nnx_under_jit_and_vmap_and_keeps_a_numpy_leafs_dtype():
    layer = nnx.Linear(2, 2, rngs=nnx.Rngs(0))
    rule = tfz.derived("bias", lambda m: m.kernel.sum(0))
    assert_close(tfz.combine(*tfz.split(layer, via=rule)).bias[...], layer.kernel[...].sum(0))
    last = tfz.derived(tfz.index[2], lambda w: w.at[2].set(0).sum())
    batch = jax.jit(jax.vmap(lambda w: tfz.combine(*tfz.split(w, via=last))))(jnp.eye(3))
    assert batch[:, 2].tolist() == [1, 1, 0]
    wide = tfz.combine(*tfz.split(np.array([0.1, 2, 0]), frozen=tfz.index[0], via=last))
    assert_same_bits(wide, np.array([0.1, 2, np.float32(2.1)]))


@pytest.mark.sample(0)
@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit], ids=str)
def test_derived_elements_on_a_mesh_equal_one_device(axis_type, tmp_path):
    def make(mesh):
        via = [
            tfz.derived(at("table", np.s_[32:]), lambda m: m["bias"] * 2),
            tfz.derived("frozen", lambda m: m["head"].T),
        ]
        return tfz.Trainer(sharded.loss, sharded.make_model(mesh), optax.sgd(0.05), via=via)

    mesh = sharded.make_mesh(axis_type)
    trainer, twin, single = make(mesh), make(mesh), make(None)
    losses = trainer.fit([sharded.put(sharded.TOKENS, mesh, "data")] * 3, progress=False)
    assert_close(losses, single.fit([sharded.TOKENS] * 3, progress=False), 1e-4)
    trainer.save(tmp_path / "run", whole=False)
    twin.restore(tmp_path / "run")
    assert_same_bits(twin.model, trainer.model)
    for name, before in sharded.make_model(mesh).items():
        assert twin.model[name].sharding.is_equivalent_to(before.sharding, before.ndim)


def test_summary_counts_derived_elements_as_neither_trainable_nor_frozen():
    model = {"other": 1.0, "strong": jax.ShapeDtypeStruct((2,), jnp.float32), "weak": 1.0}
    summary = tfz.summary(model, trainable="weak", via=RATIO)
    assert (summary.trainable, summary.frozen) == (1, 1)
    assert "derived" in str(summary)


SELF = 'for "{}" depends on elements of that leaf'


@pytest.mark.parametrize(
    ("via", "message"),
    [
        (lambda: tfz.derived("b", lambda m: m["a"] * m["b"]), SELF.format("b")),
        (lambda: tfz.derived("b", lambda m: 1e-20 * jnp.floor(m["b"])), SELF.format("b")),
        (lambda: tfz.derived("b", lambda m: jnp.maximum(m["b"], 1e6)), SELF.format("b")),
        (lambda: tfz.derived(at("w", 2), lambda m: 1 - m["w"].sum()), SELF.format("w")),
        (
            lambda: [tfz.derived("a", lambda m: m["b"]), tfz.derived("b", lambda m: m["w"][0, 0])],
            'for "a" depends on elements of "b"',
        ),
        (lambda: tfz.derived("w", lambda m: jnp.ones(9)), r'(?s)\(9,\) for "w".*\(3, 3\)'),
        (lambda: tfz.derived(at("w", np.s_[1:]), lambda m: jnp.ones(2)), r'(?s)"w".*\(2, 3\)'),
        (
            lambda: tfz.derived(at("w", [0, 0, 1], [1, 2, 2]), lambda m: jnp.ones(3)),
            '"w".*whole leaf',
        ),
        (lambda: tfz.derived(at("w", np.s_[::-1]), lambda m: jnp.eye(3)), '"w".*whole leaf'),
        (lambda: tfz.derived("a", lambda m: None), 'gave None for "a"'),
        (lambda: tfz.derived("a", lambda m: 1j * m["b"]), '"a".*real if the leaf is'),
        (lambda: tfz.derived("a", lambda m: m["c"]), '"a".*KeyError'),
        (lambda: tfz.derived(["a", "b"], jnp.sum), r'(?s)"a", "b".*a rule for each leaf'),
        (lambda: [tfz.tied("a", "b"), tfz.derived("b", lambda m: 1.0)], 'both reach "b"'),
    ],
)
def test_a_function_that_does_not_fit_names_the_leaf(via, message):
    with pytest.raises((TypeError, ValueError), match=message):
        tfz.split({"a": 0.0, "b": 0.0, "w": jnp.ones((3, 3))}, via=via())


@pytest.mark.parametrize("fun", [jnp.exp, jnp.log, lambda w: jnp.log(1 - w)])
def test_elements_that_a_function_multiplies_by_zero_are_not_read(fun):
    rule = tfz.derived(tfz.index[1], lambda w: w[0] * fun(w) @ np.array([1.0, 0]))
    vector, unravel = tfz.ravel(jnp.array([0.25, jnp.nan]), via=rule)
    found = jax.value_and_grad(lambda v: unravel(v)[1])(vector)
    assert_close(found, jax.value_and_grad(lambda v: v[0] * fun(v[0]))(vector))


def test_a_cycle_is_refused_under_jit_too():
    rule = tfz.derived(tfz.index[1:], lambda w: jnp.roll(w, 1))
    with pytest.raises(ValueError, match="depends on elements"):
        jax.jit(lambda w: tfz.split(w, via=rule))(jnp.ones(3))


def test_limits_that_cannot_hold_get_a_warning_and_fill_is_refused():
    model = {"strong": 1.0, "weak": 1.0}
    with pytest.warns(UserWarning, match='does not hold for the elements of "strong"'):
        vector, unravel = tfz.ravel(model, via=[RATIO, tfz.bounded(True, 0, 2)])
    with pytest.raises(ValueError, match='"strong" is under derived'):
        unravel(vector, fill=0)


def test_a_function_of_the_whole_leaf_has_its_gradient_far_from_one():
    rule = tfz.derived(at("a", np.s_[2:]), lambda m: m["c"] * jnp.log(m["a"] - 3)[::-1])
    params, rest = tfz.split({"a": jnp.array([4.0, 9, 0, 0]), "c": 2.0}, via=rule)
    gradient = jax.grad(lambda params: tfz.combine(params, rest)["a"].sum())(params)
    assert_close(gradient["c"], np.log(6))


def test_a_cycle_is_seen_where_the_function_is_defined_only_near_the_start():
    rule = tfz.derived(tfz.index[-1], lambda w: jnp.log(w - 273).mean())
    with pytest.raises(ValueError, match="depends on elements"):
        tfz.split(jnp.array([300.0, 310, 320]), via=rule)
