"""Filtered derivatives are JAX's own, with `None` or exact zeros where the model is frozen."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import strategies
from exact import assert_close, assert_same_bits
from hypothesis import given
from strategies import examples

import treefreeze as tfz

pytestmark = strategies.BUILDS_SPECS

X = jnp.array([1.0, 2.0, 3.0])
FIRST_ORDER = [tfz.filter_grad, tfz.filter_jacfwd, tfz.filter_jacrev]
ALL = [*FIRST_ORDER, tfz.filter_value_and_grad, tfz.filter_hessian]


@examples(20)
@given(strategies.trainings())
def test_gradient_is_the_plain_gradient_masked(case):
    tree, specs, masks = case
    pairs = zip(strategies.plain_gradient(tree), masks, strict=True)
    expected = jax.tree.structure(tree).unflatten(g * m if m.any() else None for g, m in pairs)
    gradient = tfz.filter_jit(tfz.filter_grad(strategies.coupled_loss, **specs))(tree)
    assert_close(gradient, expected)
    assert_same_bits(*(jax.tree.map(lambda g: np.equal(g, 0), t) for t in (gradient, expected)))


MODEL = {"a": jnp.arange(4.0).reshape(2, 2) / 4, "b": 0.5, "frozen": X, "n": 2}
MASKS = {"a": np.eye(2), "b": 1.0}
SPECS = {"frozen": tfz.path("frozen") | (tfz.path("a") & ~np.eye(2, dtype=bool))}


def outputs(model):
    power = jnp.linalg.matrix_power(model["a"], model["n"])
    return {"matrix": jnp.sin(power * model["b"]), "scalar": (power * model["frozen"][:2]).sum()}


def free(fun):
    """`fun` of just the leaves that train, and those leaves."""
    return lambda part: fun({**MODEL, **part}), {name: MODEL[name] for name in MASKS}


def masked(blocks):
    return {**dict.fromkeys(MODEL), **{name: blocks[name] * MASKS[name] for name in MASKS}}


@pytest.mark.sample(2)
@pytest.mark.parametrize("jit", [tfz.filter_jit, lambda fun: fun], ids=["jit", "eager"])
@pytest.mark.parametrize("jacobian", [tfz.filter_jacfwd, tfz.filter_jacrev])
def test_jacobian_has_the_model_under_each_output(jacobian, jit):
    fun, part = free(outputs)
    expected = {name: masked(blocks) for name, blocks in jax.jit(jax.jacrev(fun))(part).items()}
    assert_close(jit(jacobian(outputs, **SPECS))(MODEL), expected)


def test_hessian_has_zero_rows_and_columns_where_frozen():
    def loss(model):
        return jnp.sum(outputs(model)["matrix"] ** 2)

    fun, part = free(loss)
    plain = jax.jit(jax.hessian(fun))(part)
    rows = {"a": {"a": MASKS["a"][..., None, None], "b": MASKS["a"]}, "b": {"a": 1, "b": 1}}
    expected = {name: masked(jax.tree.map(jnp.multiply, plain[name], rows[name])) for name in rows}
    hessian = tfz.filter_jit(tfz.filter_hessian(loss, **SPECS))(MODEL)
    assert_close(hessian, {**dict.fromkeys(MODEL), **expected})


@pytest.mark.parametrize("derivative", [*FIRST_ORDER, tfz.filter_hessian])
def test_frozen_element_at_a_singularity_gets_zero_and_not_nan(derivative):
    result = derivative(lambda x: jnp.sqrt(x).sum(), frozen=tfz.index[0])(X - 1)
    assert not result[0].any()
    assert not result[..., 0].any()


@pytest.mark.parametrize("derivative", ALL)
def test_frozen_leaves_reach_the_function_as_they_are(derivative):
    frozen = [3, np.float64(0.1), np.int64(2**40), 0.1, X, "relu"]
    seen = []

    def loss(model, scale, *, shift):
        seen.extend(model["frozen"])
        return sum(model["w"] * scale + shift for _ in range(model["frozen"][0]))

    derivative(loss, frozen="frozen")({"frozen": frozen, "w": 1.0}, 2.0, shift=1.0)
    assert all(new is old for new, old in zip(seen, frozen, strict=True))


@pytest.mark.parametrize("frozen", [False, tfz.index[0]])
@pytest.mark.parametrize("derivative", FIRST_ORDER)
def test_function_may_branch_on_values_outside_jit(derivative, frozen):
    gradient = derivative(lambda x: x.sum() if x[1] > 0 else -2 * x.sum(), frozen=frozen)
    assert [gradient(X)[1], gradient(-X)[1]] == [1, -2]


@pytest.mark.parametrize("derivative", ALL)
def test_aux_may_hold_anything(derivative):
    result = derivative(lambda x: (x.sum(), {"name": "run", "twice": 2 * x}), has_aux=True)(X)
    aux = result[0][1] if derivative is tfz.filter_value_and_grad else result[1]
    assert_same_bits(aux, {"name": "run", "twice": 2 * X})


@pytest.mark.parametrize("derivative", ALL)
def test_missing_aux_is_explained(derivative):
    with pytest.raises(TypeError, match=r"not a pair.*\(value, aux\)"):
        derivative(jnp.sum, has_aux=True)(X)


def test_forgotten_has_aux_is_explained():
    with pytest.raises(TypeError, match="pass has_aux=True"):
        tfz.filter_grad(lambda x: (x.sum(), "run"))(X)


def test_model_may_come_by_keyword_but_must_come():
    gradient = tfz.filter_grad(lambda model=1.0, a=2.0: model * a)
    assert gradient(a=3.0, model=1.0) == 3.0
    for kwargs in ({}, {"a": 3.0}):
        with pytest.raises(TypeError, match="first argument"):
            gradient(**kwargs)


@pytest.mark.parametrize("derivative", FIRST_ORDER)
def test_mask_may_be_traced(derivative):
    @jax.jit
    def gradient(x, mask):
        return derivative(lambda x: jnp.sum(x * x), frozen=mask)(x)

    assert gradient(X, jnp.array([True, False, True])).tolist() == [0, 4, 0]
    assert gradient(X, jnp.array([False, True, False])).tolist() == [2, 0, 6]


def test_python_floats_train_unless_only_arrays_are_asked_for():
    model = {"c": 2.0, "w": X}
    assert tfz.filter_grad(strategies.coupled_loss)(model)["c"] != 0
    only_arrays = tfz.filter_grad(strategies.coupled_loss, trainable=tfz.is_inexact_array)
    assert only_arrays(model)["c"] is None


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16, jnp.float8_e4m3fn])
def test_narrow_numpy_floats_get_a_gradient_of_their_own_dtype(dtype):
    gradient = tfz.filter_grad(lambda x: x.astype(jnp.float32) @ X, frozen=tfz.index[0])
    assert_same_bits(gradient(np.ones(3, dtype)), np.array([0, 2, 3], dtype))


def test_complex_gradients_keep_the_convention_of_jax():
    z = jnp.array([1 + 2j, 3 + 4j])
    assert tfz.filter_grad(lambda z: jnp.sum(z * z.conj()).real)(z).tolist() == [2 - 4j, 6 - 8j]
    square = tfz.filter_grad(lambda z: jnp.sum(z * z), frozen=tfz.index[0], holomorphic=True)
    assert square(z).tolist() == [0, 6 + 8j]


def test_gradients_nest_and_vectorise():
    inner = tfz.filter_grad(lambda x: jnp.sum(x**3), frozen=tfz.index[0])
    outer = tfz.filter_grad(lambda x: inner(x).sum(), frozen=tfz.index[1])
    assert jax.vmap(outer)(jnp.stack([X, 2 * X])).tolist() == [[0, 0, 18], [0, 0, 36]]


@pytest.mark.default_codegen
def test_frozen_layer_costs_no_backward_work():
    def flops(**specs):
        gradient = tfz.filter_grad(lambda m, x: jnp.sum(jnp.tanh(x @ m[0] @ m[1])), **specs)
        matrix = jnp.ones((64, 64))
        return jax.jit(gradient).lower([matrix] * 2, matrix).compile().cost_analysis()["flops"]

    assert flops(frozen="0") / flops() == pytest.approx(3 / 5, abs=0.02)


@pytest.mark.default_codegen
def test_forward_mode_makes_a_pass_only_for_each_trainable_element():
    table = jnp.ones((200, 50))
    jacobian = jax.jit(tfz.filter_jacfwd(lambda t: jnp.tanh(t).sum(), trainable=tfz.index[3]))
    scratch = jacobian.lower(table).compile().memory_analysis().temp_size_in_bytes
    assert scratch < 4 * 50 * table.nbytes  # a pass for every element takes 10,000 tables
    np.testing.assert_allclose(jacobian(table)[2:4, 0], [0, 1 - np.tanh(1) ** 2], rtol=1e-5)
