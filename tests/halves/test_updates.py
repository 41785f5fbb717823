"""`apply_updates` changes only what has an update, and `assert_frozen` notices any change."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from exact import assert_same_bits, random_bits

import treefreeze as tfz

MODES = {
    "eager": tfz.apply_updates,
    "jit": jax.jit(tfz.apply_updates),
    "no-jit": jax.disable_jit()(tfz.apply_updates),
}


def test_none_leaves_the_same_object():
    model = {"f": abs, "sub": [np.float64(0.1), jnp.ones(2)], "w": jnp.ones(2)}
    result = tfz.apply_updates(model, {"f": None, "sub": None, "w": 1.0})
    assert result["f"] is abs
    assert all(new is old for new, old in zip(result["sub"], model["sub"], strict=True))
    assert result["w"].tolist() == [2.0, 2.0]


@pytest.mark.default_codegen
@pytest.mark.sample(5)
@pytest.mark.parametrize("apply", MODES.values(), ids=MODES)
@pytest.mark.parametrize(
    "dtype", [np.float32, jnp.bfloat16, jnp.float8_e5m2, np.complex64, np.int32]
)
def test_zero_update_keeps_every_bit_pattern(dtype, apply):
    leaf = random_bits((4096,), dtype)
    for update in (np.zeros_like(leaf), jnp.zeros(4096), 0.0, -0.0, 0):
        assert_same_bits(apply(leaf, update), leaf)


@pytest.mark.parametrize("apply", MODES.values(), ids=MODES)
def test_awkward_frozen_values_survive_beside_an_element_that_moves(apply):
    model = [np.array([-0.0, 1e-40, np.nan, 1.0], np.float32), jnp.array([16777217, 1])]
    result = apply(model, [jnp.array([0.0, 0.0, 0.0, 1.0]), jnp.array([0.0, 1.0])])
    assert_same_bits(
        result, [np.array([-0.0, 1e-40, np.nan, 2.0], np.float32), jnp.array([16777217, 2])]
    )


def test_wide_numpy_and_python_leaves_keep_their_types_with_x64_off():
    model = [np.array([0.1, 0.1]), np.int64(2**40), np.float64(0.1), -0.0, 2**70, 1.0]
    updates = [jnp.array([0.0, 0.5]), jnp.zeros(()), 0.0, jnp.zeros(()), 0.0, 1]
    result = tfz.apply_updates(model, updates)
    assert_same_bits(result, [np.array([0.1, 0.6]), *model[1:5], 2.0])
    assert list(map(type, result)) == list(map(type, model))


def test_result_is_differentiable_in_a_zero_update():
    def loss(model, update):
        return jnp.sum(tfz.apply_updates(model, update) ** 2)

    model, zero = jnp.array([1.0, 2.0]), jnp.zeros(2)
    assert [g.tolist() for g in jax.grad(loss, (0, 1))(model, zero)] == [[2.0, 4.0]] * 2
    assert jax.grad(loss, 1)(model, 0.0) == 6.0
    assert jax.grad(loss, 1)(3.0, 0.0) == 6.0
    assert jax.hessian(loss, 1)(model, zero).tolist() == [[2.0, 0.0], [0.0, 2.0]]
    assert jax.grad(loss, 1)(model.astype(jnp.bfloat16), zero).tolist() == [2.0, 4.0]


def test_float32_update_to_bfloat16_is_rounded_once_and_stays_bfloat16():
    # Rounded to bfloat16 first, this update would be a tie, and the sum would round down to 1.
    result = tfz.apply_updates(jnp.ones(1, jnp.bfloat16), jnp.array([2**-8 + 2**-18]))
    assert_same_bits(result, jnp.array([1 + 2**-7], jnp.bfloat16))


@pytest.mark.parametrize(
    ("leaf", "update", "problem"),
    [
        (jnp.ones(2), jnp.ones((2, 1)), r"\(2, 1\).*\(2,\)"),
        (jnp.ones(2), jnp.ones(1), r"\(1,\).*\(2,\)"),
        (1.0, jnp.ones(2), r"\(2,\)"),
        (jnp.ones(2), 1j, "real leaf"),
        (jnp.arange(2), 0.5, "fraction"),
        (jnp.arange(2), jnp.nan, "fraction"),
        (1, 0.5, "fraction"),
        ("relu", 0.0, "use None"),
        (jax.random.key(0), 1.0, "use None"),
        (jnp.ones(2), tfz.Packed(jnp.ones(1)), "selected half"),
        (tfz.Packed(jnp.ones(1)), jnp.ones(2), "structure"),
        ({"a": 1.0}, {"b": 1.0}, "structure"),
    ],
)
def test_update_that_does_not_fit_is_an_error_naming_the_leaf(leaf, update, problem):
    with pytest.raises(ValueError, match=problem) as caught:
        tfz.apply_updates({"w": leaf}, {"w": update})
    assert '"w' in str(caught.value)


def test_assert_frozen_names_each_leaf_that_changed_with_count_and_extent():
    before = {"a": jnp.zeros((2, 3)), "b": jnp.zeros(2), "c": jnp.zeros(2), "free": jnp.zeros(2)}
    after = {
        "a": jnp.array([[9.0, 9.0, 9.0], [0.0, 0.25, -0.5]]),
        "b": jnp.zeros(2),
        "c": jnp.array([0.0, -0.0]),
        "free": jnp.ones(2),
    }
    with pytest.raises(AssertionError) as caught:
        tfz.assert_frozen(before, after, ~tfz.path("free") & tfz.index[1])
    assert str(caught.value).splitlines() == [
        "2 frozen leaves changed:",
        '  "a": 2 of 3 elements, by up to 0.5',
        '  "c": 1 of 1 elements, in the sign of a zero',
    ]


@pytest.mark.parametrize(
    ("old", "new", "change"),
    [
        (np.float32(0), np.float32(1e-40), "by up to 1e-40"),
        (np.int64(2**60), np.int64(2**60 + 1), "by up to 1"),
        (np.uint8(1), np.uint8(3), "by up to 2"),
        (jnp.ones(2, jnp.bfloat16), jnp.full(2, 2, jnp.bfloat16), "2 of 2 elements, by up to 1"),
        (jnp.ones(1, jnp.float8_e5m2), jnp.zeros(1, jnp.float8_e5m2), "by up to 1"),
        (jnp.array([True]), jnp.array([False]), "1 of 1"),
        (jnp.ones(1), jnp.full(1, jnp.nan), "NaN"),
        (np.array([0.1]), jnp.array([0.1]), r"was float64\[1\], is float32\[1\]"),
        (jnp.ones(2), jnp.ones((2, 1)), r"is float32\[2, 1\]"),
        (jnp.ones(2), None, "is None"),
        (jax.random.key(0), jax.random.key(1), "1 of 1"),
        (1, 1.0, "was Python int, is Python float"),
        (2**70, 2**70 + 1, "was 1180591620717411303424"),
        ("relu", "gelu", "was 'relu', is 'gelu'"),
        ({"a": 1}, {"b": 1}, "structure"),
    ],
)
def test_assert_frozen_notices_any_change(old, new, change):
    with pytest.raises(AssertionError, match=change):
        tfz.assert_frozen({"w": old}, {"w": new})


def test_assert_frozen_accepts_equal_bits_in_other_objects():
    def build():
        return [
            jnp.full(2, jnp.nan),
            jax.random.key(0),
            np.array(["a"]),
            jnp.zeros(0),
            float("nan"),
        ]

    tfz.assert_frozen(build(), build())
    tfz.assert_frozen([0.1, 3], jax.jit(lambda x: x)([0.1, 3]))


def test_assert_frozen_explains_a_donated_model():
    before = {"w": jnp.ones(2)}
    after = tfz.filter_jit(lambda m: {"w": m["w"] + 0}, donate="all")(before)
    with pytest.raises(ValueError, match=r'"w".*donated.*copy'):
        tfz.assert_frozen(before, after)


def test_assert_frozen_refuses_traced_values():
    with pytest.raises(TypeError, match="outside `jit`"):
        jax.jit(lambda x: tfz.assert_frozen(x, x + 1))(1.0)
