"""`filter_vmap`, `filter_scan` and `filter_cond`, against plain loops and Equinox."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from adapters import KEY, lora, normal
from beartype import beartype
from exact import assert_close
from flax import nnx
from jaxtyping import Array, Float, TypeCheckError, jaxtyped

import treefreeze as tfz

X = normal(2)
MODEL = {"heads": {"act": jnp.tanh, "w": normal(3, 2)}, "trunk": normal(2, 2)}
EACH_HEAD = np.tanh(MODEL["heads"]["w"] @ MODEL["trunk"] @ X)


def predict(model, x=X):
    return model["heads"]["act"](model["heads"]["w"] @ model["trunk"] @ x)


@pytest.mark.parametrize(
    "in_axes",
    [
        ("heads", None),
        (~tfz.path("trunk"), None),
        {"model": "heads", "x": None},
        ({"heads": tfz.is_array, "trunk": None}, None),
        (["heads.w", "heads.act"], None),
        "heads",
        "0.heads",
    ],
)
def test_a_spec_maps_the_arrays_that_it_selects(in_axes):
    assert_close(tfz.filter_vmap(predict, in_axes=in_axes)(MODEL, X), EACH_HEAD)


def test_a_spec_in_out_axes_leaves_the_others_unstacked():
    @tfz.filter_vmap(out_axes=("heads", 1))
    def make(w):
        return MODEL | {"heads": {"act": jnp.tanh, "w": w}}, 2 * w

    model, doubled = make(MODEL["heads"]["w"])
    assert_close(predict(model), EACH_HEAD)
    assert_close(doubled, 2 * MODEL["heads"]["w"].T)


def test_a_spec_that_does_not_fit_is_an_error():
    with pytest.raises(tfz.SelectionError, match='Did you mean "heads"'):
        tfz.filter_vmap(predict, in_axes="haeds")(MODEL, X)
    with pytest.raises(tfz.SelectionError, match='only some elements of "trunk"'):
        tfz.filter_vmap(predict, in_axes=(tfz.path("trunk") & tfz.index[0],))(MODEL)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"in_axes": (eqx.if_array(1), None), "out_axes": eqx.if_array(-1)},
        {"in_axes": {"y": None}},
        {"in_axes": None, "axis_size": 4},
    ],
)
def test_plain_axes_mean_what_they_do_in_equinox(options):
    def fun(x, y):
        return {"name": x["name"], "sum": jax.lax.psum(x["w"], "i") + x["w"] * y}

    args = {"name": "a", "w": normal(2, 2)}, X
    found, expected = (lib.filter_vmap(fun, axis_name="i", **options)(*args) for lib in (tfz, eqx))
    assert eqx.tree_equal(found, expected)


def test_a_module_and_its_method_are_mapped_without_a_warning():
    layer, xs = eqx.nn.Linear(2, 2, key=KEY), normal(3, 2)
    for fun in layer, layer.__call__:
        assert_close(tfz.filter_vmap(fun)(xs), xs @ layer.weight.T + layer.bias)


def test_an_ensemble_is_split_member_by_member():
    def loss(model):
        return model(X).sum()

    ensemble = tfz.filter_vmap(lambda key: eqx.nn.MLP(2, 2, 4, 1, key=key))(
        jax.random.split(KEY, 3)
    )
    with pytest.raises(ValueError, match=r"filter_vmap\(lambda model: split"):
        jax.vmap(tfz.combined(loss))(*tfz.split(ensemble))
    options = {"trainable": "layers.0.weight", "via": lora("layers.0.weight")}
    params, rest = tfz.filter_vmap(lambda model: tfz.split(model, **options))(ensemble)
    found = jax.jit(jax.vmap(tfz.combined(loss)))(params, rest)
    assert_close(found, eqx.filter_vmap(loss)(ensemble))


def stacked(layers, x):
    def step(carry, layer):
        h, name = carry
        return (layer["act"](h @ layer["w"].T), name), {"act": layer["act"], "sum": h.sum()}

    return tfz.filter_scan(step, (x, "h"), layers, reverse=True)


def test_scan_passes_static_leaves_through():
    layers, h, sums = {"act": jnp.sin, "w": normal(3, 2, 2)}, X, []
    for w in layers["w"][::-1]:
        h, sums = np.sin(w @ h), [h.sum(), *sums]
    (last, name), results = stacked(layers, X)
    assert (name, results["act"]) == ("h", jnp.sin)
    assert_close((last, results["sum"]), (h, np.array(sums)))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda c: c | {"n": c["n"] + 1}, r'"n" was 0 and a step made it 1\.\n.*jnp.asarray'),
        (lambda c: c | {"n": 0.0}, '"n" was 0 and a step made it 0.0'),
        (lambda c: c | {"n": c["h"]}, r'"n" was 0 and a step made it float32\[2\]'),
        (lambda c: c | {"h": None}, r'"h" was float32\[2\] and a step made it None'),
        (lambda c: c | {"new": 1}, 'adds "new"'),
        (lambda c: c | {"h": c["h"][0]}, r"\['h'\] has type float32\[2\]"),
    ],
)
def test_a_carry_that_changes_is_named(change, message):
    with pytest.raises((TypeError, ValueError), match=message):
        tfz.filter_scan(lambda carry, _: (change(carry), None), {"h": X, "n": 0}, length=2)


def test_cond_takes_any_tree_and_names_a_static_leaf_that_differs():
    def doubled(model):
        return model | {"trunk": 2 * model["trunk"]}

    choose = tfz.filter_jit(lambda flag: tfz.filter_cond(flag, doubled, lambda m: m, MODEL))
    for flag in True, False:
        assert_close(choose(jnp.array(flag))["trunk"], (1 + flag) * MODEL["trunk"])
    with pytest.raises(ValueError, match=r'"act" is .* in one branch and .* in the other'):
        tfz.filter_cond(True, lambda: {"act": jnp.sin}, lambda: {"act": jnp.cos})


def test_an_nnx_model_is_carried_or_its_lost_change_is_warned_of():
    def step(dropout, _):
        return dropout, dropout(jnp.ones(50))

    dropout, masks = tfz.filter_scan(step, nnx.Dropout(0.5, rngs=nnx.Rngs(0)), length=2)
    assert dropout.rngs.count[...] == 2
    assert (masks[0] != masks[1]).any()
    with pytest.warns(UserWarning, match="inside filter_cond"):
        tfz.filter_cond(True, lambda d: d(X), lambda d: X, dropout)


@pytest.mark.default_codegen
def test_they_keep_the_savings_of_combined():
    def loss(model, x):
        def look_up(carry, i):
            return carry, carry["table"][i]

        x = x + tfz.filter_scan(look_up, model, jnp.arange(4))[1]
        x = tfz.filter_cond(x.sum() > 0, lambda m: x + m["table"][-1], lambda m: x, model)
        return stacked(model["layers"], x)[0][0].sum()

    model = {"layers": {"act": jnp.sin, "w": normal(16, 128, 128)}, "table": normal(4000, 128)}
    trainer = tfz.Trainer(loss, model, optax.sgd(0.1), trainable=tfz.index[-1])
    memory = trainer.lower(normal(4, 128)).compile().memory_analysis()
    assert trainer.fallbacks == {}
    assert memory.temp_size_in_bytes < model["layers"]["w"].nbytes


@pytest.mark.sample(0)
def test_nan_safe_repairs_through_them():
    def loss(x):
        def step(total, row):
            root = tfz.filter_cond(total >= 0, row["fun"], lambda x: x, row["x"])
            return total + jnp.where(row["x"] > 0, root, 0), None

        return tfz.filter_scan(step, jnp.zeros(()), {"fun": jnp.sqrt, "x": x})[0]

    x = jnp.array([4.0, -1.0, 0.25])
    assert np.isnan(jax.grad(loss)(x)).any()
    assert_close(jax.grad(tfz.nan_safe(loss))(x), np.array([0.25, 0, 1]))


def test_a_users_annotations_are_checked_for_each_element():
    checked = jaxtyped(typechecker=beartype)

    def dot(w: Float[Array, " n"], x: Float[Array, " n"]) -> Float[Array, ""]:
        return w @ x

    @checked
    def step(h: Float[Array, " n"], w: Float[Array, "n n"]) -> tuple[Float[Array, " n"], None]:
        return w @ h, None

    w, x = jnp.ones((3, 2)), jnp.ones(2)
    for mapped in tfz.filter_vmap(checked(dot)), checked(tfz.filter_vmap(dot)):
        assert mapped(w, w).tolist() == [2, 2, 2]
    assert tfz.filter_scan(step, x, jnp.ones((3, 2, 2)))[0].tolist() == [8, 8]
    assert tfz.filter_cond(True, checked(dot), checked(dot), x, x) == 2
    for wrong in (
        lambda: tfz.filter_vmap(checked(dot))(w, w[:, :1]),
        lambda: tfz.filter_scan(step, x, w),
        lambda: tfz.filter_cond(True, checked(dot), checked(dot), w, x),
    ):
        with pytest.raises(TypeCheckError):
            wrong()
