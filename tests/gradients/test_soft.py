import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gradients import quick
from hypothesis import given
from hypothesis import strategies as st
from jax.test_util import check_grads
from numpy.testing import assert_allclose, assert_array_equal

from treefreeze import nan_safe, soft_add, soft_set, soft_take

ARRAY = np.random.default_rng(0).normal(size=(3, 20, 2)).astype(np.float32)
ROW = ARRAY[0, :, 0]


def ignoring_value(array, index, value, **options):
    return soft_take(array, index, **options)


ALL_THREE = pytest.mark.parametrize("soft", [ignoring_value, soft_set, soft_add])


def test_gradient_descent_learns_which_index_to_set():
    ramp = jnp.arange(5)
    assert jax.grad(lambda i: jnp.sum((ramp.at[i.astype(int)].set(2) - ramp) ** 2.0))(4.0) == 0
    slope = jax.grad(lambda i: jnp.sum((soft_set(ramp, i, 2) - ramp) ** 2))
    index = jax.lax.fori_loop(0, 300, lambda _, i: i - 0.1 * slope(i), 4.0)
    assert index == pytest.approx(2, abs=1e-3)


@jax.jit
def all_three(index, width):
    writes = (soft(ROW, index, 3.0, width=width) for soft in (soft_set, soft_add))
    return soft_take(ROW, index, width=width), *writes


@given(st.floats(-5, 25, width=32, allow_subnormal=False), st.sampled_from([0.25, 0.75, 4.0]))
def test_the_weights_are_a_normalised_gaussian_whether_or_not_the_width_is_traced(index, width):
    weights = np.exp(-0.5 * ((np.arange(20) - index) / width) ** 2)
    weights /= weights.sum()
    expected = weights @ ROW, (1 - weights) * ROW + weights * 3, ROW + weights * 3
    for results in (all_three(index, width), all_three.__wrapped__(index, width)):
        for result, value in zip(results, expected, strict=True):
            assert_allclose(result, value, atol=1e-5)


@pytest.mark.parametrize("options", [{"width": 0}, {"width": 1e-3}, {"exact": True}], ids=str)
@pytest.mark.parametrize(
    ("axis", "index"), [(0, 1.8), (1, [[0.4, 17.6], [3.2, 4.1]]), (-1, [0.9]), (1, [])]
)
def test_a_narrow_or_exact_window_is_ordinary_indexing_along_any_axis(axis, index, options):
    key = (slice(None),) * (axis % 3) + (np.round(index).astype(int),)
    value = 1 + ARRAY[key] ** 2
    array, options = jnp.asarray(ARRAY), {"axis": axis, **options}
    assert_array_equal(soft_take(array, index, **options), ARRAY[key])
    assert_array_equal(soft_set(array, index, value, **options), array.at[key].set(value))
    assert_array_equal(soft_add(array, index, value, **options), array.at[key].add(value))


@ALL_THREE
def test_derivatives_in_every_input_match_finite_differences(soft):
    index = [-0.7, 2.5, 3.0, 19.2]

    def fun(array, index, value, width):
        return [soft(array, index, value, axis=1, width=w) for w in (0.75, width)]

    with jax.enable_x64():
        args = jnp.asarray(ARRAY, float), jnp.asarray(index), jnp.array([1.0, -2.0]), jnp.array(0.9)
        check_grads(fun, args, order=1, eps=1e-5)


@ALL_THREE
def test_exact_keeps_the_soft_slopes(soft):
    exact, smooth = (
        quick.jit(jax.jacrev(functools.partial(soft, exact=flag), (0, 1, 2)))(ROW, 3.3, 2.0)
        for flag in (True, False)
    )
    assert np.any(exact[1])
    jax.tree.map(functools.partial(assert_allclose, atol=1e-6), exact, smooth)


@ALL_THREE
def test_any_index_and_width_give_finite_values_and_slopes(soft):
    def total(array, index, value, width):
        return sum(jnp.sum(soft(array, index, value, width=w) ** 2) for w in (0.75, width))

    indices, widths = np.meshgrid([-np.inf, -1e30, -50, 2.5, 1e3, 3e9, np.inf], [0, 1e-20, 1, 1e20])
    run = jax.vmap(jax.value_and_grad(total, (0, 1, 2, 3)), (None, 0, None, 0))
    results = quick.jit(run)(ROW, indices.ravel(), 1.0, widths.ravel())
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(results))


def test_far_outside_the_array_is_its_nearest_end():
    assert_allclose(soft_take(ROW, [-100, 1e9]), ROW[[0, -1]])


def test_a_nan_index_gives_nan_but_a_nan_with_no_weight_does_not():
    assert np.isnan([soft_take(ROW, np.nan, exact=flag) for flag in (True, False)]).all()
    assert soft_take([np.nan, 1, np.inf], 1, width=0) == 1
    assert_array_equal(soft_set([np.nan, 1], 0, 5, exact=True), [5, 1])


@given(st.lists(st.floats(0, 3, width=32, allow_subnormal=False), min_size=4, max_size=4))
def test_overlapping_writes_never_overshoot_and_additions_lose_nothing(indices):
    written = soft_set(jnp.zeros(4), indices, 1.0)
    assert np.all((written >= 0) & (written <= 1 + 1e-6))
    assert soft_add(jnp.zeros(4), indices, 1.0).sum() == pytest.approx(4)


def test_writes_to_one_element_are_averaged():
    assert_allclose(soft_set([9.0, 9.0], [1, 1, 1], [1, 2, 6], width=0), [9, 3], rtol=1e-6)


def test_reading_costs_the_same_however_long_the_array():
    def flops(length):
        slope = jax.jit(jax.grad(lambda index, array: soft_take(array, index).sum()))
        compiled = slope.lower(jnp.ones(50), jax.ShapeDtypeStruct((length,), "float32")).compile()
        return compiled.cost_analysis()["flops"], compiled.memory_analysis().temp_size_in_bytes

    assert flops(1_000_000) == flops(100)


@ALL_THREE
@pytest.mark.parametrize("dtype", ["int8", "bool", "bfloat16", "float32", "float64", "complex64"])
def test_inexact_dtypes_are_kept_under_strict_promotion(soft, dtype):
    with jax.enable_x64(), jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        result = jax.eval_shape(soft, jnp.ones((4, 2), dtype), jnp.array([1.5, 2.0]), 0)
    assert result.dtype == ("float64" if dtype in ("int8", "bool") else dtype)


def test_half_precision_arrays_are_indexed_at_full_precision():
    assert soft_take(jnp.zeros(2000, "bfloat16").at[1001].set(1), 1001.0, width=0.1) == 1


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: soft_take(ROW, 1.0, axis=1), "no elements along axis 1"),
        (lambda: soft_take([], 1.0), "no elements along axis 0"),
        (lambda: soft_take(ROW, 1j), "real positions"),
        (lambda: soft_take(ROW, 1.0, width=-1), "not negative"),
        (lambda: soft_take(ROW, 1.0, width=np.nan), "not negative"),
        (
            lambda: soft_set(ROW, [1.0, 2.0], [1, 2, 3]),
            r"\(3,\), which does not broadcast to \(2,\)",
        ),
        (lambda: soft_add(ROW, 1.0, 1j), "array is real"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


def test_a_whole_position_too_large_for_float32_is_read_exactly():
    array = jnp.zeros(2**24 + 3).at[2**24 + 1].set(1)
    assert soft_take(array, 2**24 + 1, exact=True) == 1


def test_a_discarded_exact_read_keeps_no_nan_alive():
    def read(x):
        return soft_take(jnp.arange(5.0), jnp.sqrt(x), exact=True)[1]

    assert jax.grad(nan_safe(read))(jnp.array([-1.0, 4.0]))[0] == 0
