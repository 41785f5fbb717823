"""`stop_gradient` and `pin` hold part of a tree still, and `ravel` leaves that part out."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.optimize
import strategies
from exact import COPIES, assert_close, assert_same_bits, random_bits
from hypothesis import given
from strategies import examples

import treefreeze as tfz

pytestmark = strategies.BUILDS_SPECS

X = jnp.array([1.0, 2.0, 3.0])
FIRST = jnp.array([True, False, False])


@examples(12)
@given(strategies.trainings())
def test_stop_gradient_gives_the_plain_gradient_masked(case):
    tree, specs, masks = case
    held = ~((tfz.is_parameter & specs["trainable"]) - specs["frozen"])
    leaves, treedef = jax.tree.flatten(tree)

    def loss(parameters):
        mixed = [old if new is None else new for old, new in zip(leaves, parameters, strict=True)]
        return strategies.coupled_loss(tfz.stop_gradient(treedef.unflatten(mixed), held))

    gradient = jax.jit(jax.grad(loss))([x if strategies.can_train(x) else None for x in leaves])
    pairs = zip(strategies.plain_gradient(tree), masks, strict=True)
    assert_close(gradient, [None if g is None else g * mask for g, mask in pairs])


@pytest.mark.sample(1)
@pytest.mark.parametrize("outer", [jax.jacfwd, jax.jacrev])
@pytest.mark.parametrize("inner", [jax.jacfwd, jax.jacrev])
def test_stopped_part_is_constant_to_second_order_in_both_modes(inner, outer):
    def loss(x, mask):
        return jnp.prod(tfz.stop_gradient(x, mask))

    expected = [[0, 0, 0], [0, 0, 1], [0, 1, 0]]
    assert jax.jit(outer(inner(lambda x: loss(x, FIRST))))(X).tolist() == expected
    assert jax.jit(outer(inner(loss)))(X, FIRST).tolist() == expected


def test_infinite_slope_at_a_stopped_element_gives_zero():
    gradient = jax.grad(lambda x: jnp.sqrt(tfz.stop_gradient(x, tfz.index[0])).sum())(X - 1)
    assert gradient[:2].tolist() == [0.0, 0.5]


@pytest.mark.default_codegen
@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16, jnp.float8_e5m2])
def test_stop_gradient_and_pin_keep_bits_inside_jit(dtype):
    old, new = (random_bits((2, 2048), dtype, seed) for seed in (0, 1))
    assert_same_bits(jax.jit(lambda x: tfz.stop_gradient(x, tfz.index[0]))(old), old)
    pinned = jax.jit(lambda x, y: tfz.pin(x, y, tfz.index[0]))(old, new)
    assert_same_bits(pinned, np.stack([new[0], old[1]]))


def test_traced_masks_combine_with_other_specs():
    def loss(x, mask):
        return tfz.stop_gradient(x, (~tfz.mask(mask) & tfz.index[0]) | tfz.index[1, 0]).sum()

    assert jax.jit(jax.grad(loss))(jnp.ones((2, 3)), FIRST).tolist() == [[1, 0, 0], [0, 1, 1]]


def test_pin_takes_values_from_a_like_tree_and_passes_them_no_gradient():
    def loss(tree, values):
        pinned = tfz.pin(tree, values, tfz.path("b") | tfz.index[0])
        return jnp.sum(pinned["a"] * pinned["b"])

    tree, values = {"a": X, "b": X}, {"a": 10 * X, "b": -X}
    value, (to_tree, to_values) = jax.value_and_grad(loss, (0, 1))(tree, values)
    assert value == -10 - 4 - 9
    assert_close(to_tree, {"a": np.array([0, -2, -3]), "b": np.zeros(3)})
    assert_close(to_values, {"a": np.zeros(3), "b": np.zeros(3)})


def test_pin_to_a_scalar_keeps_types_and_passes_over_what_is_no_number():
    key = jax.random.key(0)
    tree = [jnp.ones(2, jnp.bfloat16), jnp.ones(2, int), np.ones(1), 1.0, 1, "relu", key]
    expected = [jnp.zeros(2, jnp.bfloat16), jnp.zeros(2, int), np.zeros(1), 0.0, 0, "relu", key]
    for zero in (0.0, jnp.zeros(())):
        assert_same_bits(tfz.pin(tree, zero, True), expected)


def test_pin_keeps_float64_with_x64_off():
    assert_same_bits(tfz.pin(np.array([0.1, 0.2]), 0.3, tfz.index[0]), np.array([0.3, 0.2]))


def test_pin_works_with_a_traced_mask_and_value():
    assert jax.jit(tfz.pin)(X, 7.0, FIRST).tolist() == [7.0, 2.0, 3.0]
    assert jax.vmap(tfz.pin, (None, None, 0))(X[:2], 0.0, jnp.eye(2) > 0).tolist() == [
        [0, 2],
        [1, 0],
    ]


def test_pin_ignores_values_that_are_not_selected():
    tree, values = [jnp.arange(2), X], [jnp.array([5.0, jnp.nan]), None]
    assert tfz.pin(tree, values, tfz.path("0") & tfz.index[0])[0].tolist() == [5, 1]


@pytest.mark.parametrize(
    ("leaf", "value", "problem"),
    [
        (X, jnp.ones(2), r"\(2,\).*\(3,\)"),
        (X, None, "needs a leaf"),
        (X, 1j, "complex"),
        (jnp.arange(3), 0.5, "cannot hold"),
        (jnp.zeros(3, jnp.uint8), 256, "cannot hold"),
        (1, jnp.array(0.5), "cannot hold"),
        (jax.random.key(0), 0, "needs a leaf"),
    ],
)
def test_value_that_does_not_fit_is_an_error_naming_the_leaf(leaf, value, problem):
    with pytest.raises(ValueError, match=f'"w".*{problem}'):
        tfz.pin({"w": leaf}, {"w": value}, True)


@examples(12)
@given(strategies.trainings())
def test_ravel_holds_the_trainable_elements_and_unravel_is_differentiable(case):
    tree, specs, masks = case
    vector, unravel = tfz.ravel(tree, **specs)

    def picked(leaves):
        pairs = zip(leaves, masks, strict=True)
        return np.concatenate([np.asarray(x, np.float32)[m] for x, m in pairs if m.any()])

    np.testing.assert_array_equal(vector, picked(jax.tree.leaves(tree)))
    assert unravel.names == [
        f"{name}{at}" if at else name
        for (name, _), mask in zip(strategies.named_leaves(tree), masks, strict=True)
        for at in np.argwhere(mask).tolist()
    ]
    gradient = jax.jit(jax.grad(lambda v: strategies.coupled_loss(unravel(v))))(vector)
    assert_close(gradient, picked(strategies.plain_gradient(tree)))


def test_unravel_gives_each_leaf_its_own_dtype_back():
    dtypes = [jnp.float8_e4m3fn, jnp.bfloat16, jnp.float16, jnp.float32, jnp.complex64, jnp.int32]
    tree = [X.astype(dtype) for dtype in dtypes]
    vector, unravel = tfz.ravel(tree, frozen=tfz.index[0])
    assert (vector.dtype, vector.shape) == (jnp.complex64, (10,))
    assert_same_bits(unravel(vector), tree)


def test_unravel_refuses_a_vector_of_another_length():
    with pytest.raises(ValueError, match=r"3 trainable elements.*\(4,\)"):
        tfz.ravel(X)[1](jnp.ones(4))


@pytest.mark.parametrize("duplicate", COPIES.values(), ids=COPIES)
def test_copy_of_unravel_works(duplicate):
    _, unravel = tfz.ravel({"w": X}, frozen=FIRST)
    assert jax.jit(duplicate(unravel))(jnp.zeros(2))["w"].tolist() == [1.0, 0.0, 0.0]


def test_scipy_fit_and_standard_errors_match_least_squares_on_the_free_columns():
    rng = np.random.default_rng(0)
    design, target = rng.normal(size=(20, 3)) + 2, rng.normal(size=20)
    with jax.enable_x64():
        vector, unravel = tfz.ravel({"w": np.ones(3)}, frozen=tfz.index[0])

        def loss(vector):
            return jnp.sum((design @ unravel(vector)["w"] - target) ** 2) / 2

        fit = scipy.optimize.minimize(jax.jit(jax.value_and_grad(loss)), vector, jac=True)
        hessian = jax.hessian(loss)(fit.x)
    free = design[:, 1:]
    np.testing.assert_allclose(fit.x, np.linalg.lstsq(free, target - design[:, 0])[0], atol=1e-5)
    np.testing.assert_allclose(hessian, free.T @ free, rtol=1e-12)
