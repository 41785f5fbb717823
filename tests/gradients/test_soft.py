import functools
import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gradients import quick
from hypothesis import given
from hypothesis import strategies as st
from jax.test_util import check_grads
from numpy.testing import assert_allclose, assert_array_equal
from scipy import ndimage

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


@pytest.mark.sample(2)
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


@pytest.mark.sample(1)
@ALL_THREE
def test_derivatives_in_every_input_match_finite_differences(soft):
    index = [-0.7, 2.5, 3.0, 19.2]

    def fun(array, index, value, width):
        return [soft(array, index, value, axis=1, width=w) for w in (0.75, width)]

    with jax.enable_x64():
        args = jnp.asarray(ARRAY, float), jnp.asarray(index), jnp.array([1.0, -2.0]), jnp.array(0.9)
        check_grads(fun, args, order=1, eps=1e-5)


@pytest.mark.sample(1)
@ALL_THREE
def test_exact_keeps_the_soft_slopes(soft):
    exact, smooth = (
        quick.jit(jax.jacrev(functools.partial(soft, exact=flag), (0, 1, 2)))(ROW, 3.3, 2.0)
        for flag in (True, False)
    )
    assert np.any(exact[1])
    jax.tree.map(functools.partial(assert_allclose, atol=1e-6), exact, smooth)


@pytest.mark.sample(1)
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


@pytest.mark.default_codegen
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


@pytest.mark.sample(0)
def test_a_discarded_exact_read_keeps_no_nan_alive():
    def read(x):
        return soft_take(jnp.arange(5.0), jnp.sqrt(x), exact=True)[1]

    assert jax.grad(nan_safe(read))(jnp.array([-1.0, 4.0]))[0] == 0


IMAGE = ARRAY[:, :7, 0]
PLANE = {"axis": (0, 1)}
MODES = pytest.mark.parametrize("mode", ["clip", "drop"])
COORDINATES = st.lists(
    st.floats(-4, 10, width=32, allow_subnormal=False) | st.integers(-2, 8).map(float),
    min_size=3,
    max_size=3,
)


def gaussian_weights(index, length, width, mode):
    """For each position, the weight of each element."""
    places = np.arange(length) if mode == "clip" else np.arange(-900, 900)
    logits = -0.5 * ((places - np.asarray(index, float)[:, None]) / width) ** 2
    weights = np.exp(logits - logits.max(axis=1, keepdims=True))
    return (weights / weights.sum(axis=1, keepdims=True))[:, (places >= 0) & (places < length)]


@functools.partial(quick.jit, static_argnames="mode")
def read_and_add(index, width, mode):
    options = {"width": width, "mode": mode, **PLANE}
    return soft_take(IMAGE, index, **options), soft_add(IMAGE, index, ROW[:3], **options)


@pytest.mark.sample(0)
@MODES
@given(COORDINATES, COORDINATES, st.sampled_from([(0.3, 0.99), (1.0, 30.0)]))
def test_a_point_in_a_plane_has_the_product_of_two_gaussians(mode, rows, columns, width):
    down, across = map(gaussian_weights, (rows, columns), IMAGE.shape, width, [mode] * 2)
    weights = down[:, :, None] * across[:, None]
    for run in (read_and_add, read_and_add.__wrapped__):
        read, added = run((np.array(rows), np.array(columns)), width, mode)
        assert_allclose(read, (weights * IMAGE).sum((1, 2)), atol=1e-5)
        assert_allclose(added, IMAGE + np.tensordot(ROW[:3], weights, 1), atol=1e-5)


@pytest.mark.sample(1)
@pytest.mark.parametrize(("mode", "edge"), [("clip", "nearest"), ("drop", "grid-constant")])
@pytest.mark.parametrize("image", [IMAGE, IMAGE[:1]], ids=["3x7", "1x7"])
@given(COORDINATES, COORDINATES)
def test_the_linear_kernel_is_scipys_and_adding_is_its_transpose(mode, edge, image, rows, columns):
    options = {"kernel": "linear", "mode": mode, **PLANE}
    expected = ndimage.map_coordinates(image, [rows, columns], order=1, mode=edge)
    assert_allclose(soft_take(image, (rows, columns), **options), expected, atol=1e-5)
    added = soft_add(np.zeros_like(image), (rows, columns), ROW[:3], **options)
    assert_allclose(np.vdot(added, image), expected @ ROW[:3], atol=1e-5)


@MODES
def test_the_linear_kernel_passes_exactly_through_the_samples_even_beside_a_nan(mode):
    image = np.where(IMAGE > 1, np.nan, IMAGE)
    grid = np.arange(3.0)[:, None], np.arange(7.0)
    options = {"kernel": "linear", "mode": mode, **PLANE}
    assert_array_equal(soft_take(image, grid, **options), image)
    assert_array_equal(soft_set(image, grid, IMAGE, **options), IMAGE)


def test_a_position_that_starts_on_a_sample_has_the_slope_of_the_line():
    def slopes(array):
        return jax.grad(lambda i: soft_take(array, i, kernel="linear").sum())(jnp.arange(-1.0, 4))

    assert_array_equal(slopes([1.0, 3.0, 8.0]), [0, 2, 5, 5, 0])
    assert_array_equal(slopes([1.0, 3.0, np.nan])[:3], [0, 2, np.nan])


@pytest.mark.sample(1)
@pytest.mark.parametrize("axis", [(2, 1), (0, -1), (2, 0, 1)], ids=str)
def test_points_are_laid_out_as_numpy_lays_them_out(axis):
    index = ([[0.2], [0.9]], [1.1, -0.3], 1.0)[: len(axis)]
    key = [slice(None)] * 3
    for each, positions in zip(axis, index, strict=True):
        key[each] = np.round(positions).astype(int)
    key, array, options = tuple(key), jnp.asarray(ARRAY), {"axis": axis, "width": 0}
    value = 1 + ARRAY[key] ** 2
    assert_array_equal(soft_take(array, index, **options), ARRAY[key])
    assert_array_equal(soft_set(array, index, value, **options), array.at[key].set(value))
    assert_array_equal(soft_add(array, index, value, **options), array.at[key].add(value))


@pytest.mark.sample(1)
@pytest.mark.parametrize("options", [{"width": 0}, {"exact": True}], ids=str)
def test_dropping_loses_what_is_nearest_to_a_place_outside(options):
    index, options = [-np.inf, -0.6, -0.4, 2.4, 2.6, 1e30], {"mode": "drop", **options}
    assert_array_equal(soft_take([1, 2, 3], index, **options), [0, 0, 1, 3, 0, 0])
    assert_array_equal(soft_set([1, 2, 3], index, np.arange(6), **options), [2, 2, 3])
    assert np.isnan(soft_take([1, 2, 3], np.nan, **options))


@pytest.mark.sample(1)
@pytest.mark.parametrize(("soft", "kernel"), [(ignoring_value, "gaussian"), (soft_set, "linear")])
def test_derivatives_of_dropped_points_match_finite_differences(soft, kernel):
    def fun(image, rows, columns, value, width):
        options = {"width": width} if kernel == "gaussian" else {"kernel": kernel}
        return soft(image, (rows, columns), value, mode="drop", **options, **PLANE)

    with jax.enable_x64():
        args = IMAGE, [-0.7, 1.5, 1.3], [2.2, 6.6, 6.1], [1.0, -2.0, 3.0], [0.6, 1.0]
        check_grads(fun, [jnp.asarray(x, float) for x in args], 1, modes=["rev"], eps=1e-6)


@pytest.mark.sample(1)
@pytest.mark.parametrize("derivative", [jax.jacfwd, jax.jacrev])
def test_any_dropped_index_and_width_give_finite_slopes(derivative):
    def read(index, width):
        return sum(soft_take(ROW, index, mode="drop", **options) for options in (
            {"width": width}, {"kernel": "linear"}
        ))  # fmt: skip

    indices, widths = np.meshgrid([-np.inf, -1e30, -50, 2.5, 3e9], [0, 1e-20, 1, 1e20])
    assert np.isfinite(jax.vmap(derivative(read, (0, 1)))(indices.ravel(), widths.ravel())).all()


@pytest.mark.default_codegen
@pytest.mark.sample(0)
@pytest.mark.parametrize(
    ("soft", "traced"), [(soft_set, False), (soft_add, True), (ignoring_value, True)]
)
def test_memory_grows_with_the_points_not_with_points_times_pixels(soft, traced):
    def loss(index, value, width, image):
        return jnp.sum(soft(image, index, value, width=width if traced else 1.0, **PLANE) ** 2)

    points, image = jnp.ones(4000), jax.ShapeDtypeStruct((128, 128), "float32")
    lowered = quick.jit(jax.grad(loss, (0, 1, 2, 3))).lower((points, points), points, 1.0, image)
    assert lowered.compile().memory_analysis().temp_size_in_bytes < 4 * 4000 * 128**2 / 10


@pytest.mark.sample(0)
def test_many_points_with_a_learned_width_have_the_dense_values_and_slopes():
    rng = np.random.default_rng(0)
    image, points = rng.normal(size=(40, 50)), rng.uniform(-3, 50, (2, 1100))

    def dense(points, width):
        places = jnp.arange(-200.0, 200)
        down, across = jax.nn.softmax(-0.5 * ((places - points[..., None]) / width) ** 2)
        down, across = down[:, 200:240], across[:, 200:250]
        return jnp.sum((down @ image * across).sum(1) ** 2) + jnp.sum((down.T @ across) ** 2)

    def soft(points, width):
        options = {"width": width, "mode": "drop", **PLANE}
        drawn = soft_add(np.zeros_like(image), tuple(points), 1.0, **options)
        return jnp.sum(soft_take(image, tuple(points), **options) ** 2) + jnp.sum(drawn**2)

    dense, soft = (quick.jit(jax.value_and_grad(fun, (0, 1))) for fun in (dense, soft))
    close = functools.partial(assert_allclose, rtol=1e-3, atol=1e-4)
    for width in (1.4, 5.0):
        jax.tree.map(close, soft(points, width), dense(points, width))


@pytest.mark.parametrize(
    ("index", "options", "message"),
    [
        (1.0, {"width": None}, "Leave it out for the default"),
        (1.0, {"width": "wide"}, "one number"),
        (1.0, {"width": (1.0,)}, "one number"),
        (1.0, {"width": 2.0, "kernel": "linear"}, "takes no `width`"),
        (1.0, {"axis": None}, r"array.ravel\(\)"),
        (1.0, {"axis": [0, 1]}, "int or a tuple"),
        (1.0, {"kernel": "cubic"}, '"gaussian" or "linear"'),
        (1.0, {"mode": "reflect"}, '"clip" or "drop" or "wrap"'),
        (None, {}, "`index` must be a number"),
        ((1.0, [1.0, 2.0]), {}, "`axis` must be a tuple too"),
        (np.ones((2, 2)), PLANE, r"not a tuple.*tuple\(points.T\)"),
        ((1.0, 1.0, 1.0), PLANE, "it has 3"),
        (([1, 2], [1, 2, 3]), PLANE, "do not broadcast"),
        ((1.0, 1.0), {"width": (1, 2, 3), **PLANE}, "one for each axis"),
        ((1.0, 1.0), {"axis": (1, -1)}, "different axes"),
        ((), {"axis": ()}, "one or more"),
    ],
)
def test_bad_options_are_named(index, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        inspect.unwrap(soft_take)(IMAGE, index, **options)  # without the tests' type checker


@pytest.mark.sample("linear")
@pytest.mark.parametrize("width", [0.25, 0.75, 4.0, 30.0, "linear"])
def test_wrap_treats_the_array_as_a_circle(width):
    def by_hand(index):
        distance = np.arange(-400, 400) - index
        if width == "linear":
            weights = np.maximum(0, 1 - abs(distance))
        else:
            weights = np.exp(-0.5 * (distance / width) ** 2)
        weights = weights.reshape(-1, 20).sum(0) / weights.sum()
        return weights @ ROW, (1 - weights) * ROW + weights * 3, ROW + weights * 3

    def run(index, **options):
        writes = (soft(ROW, index, 3.0, mode="wrap", **options) for soft in (soft_set, soft_add))
        return soft_take(ROW, index, mode="wrap", **options), *writes

    options = {"kernel": "linear"} if width == "linear" else {"width": width}
    for index in (-21.25, -0.25, 19.5, 19.75, 47):
        traced = run if width == "linear" else jax.jit(run)
        for results in run(index, **options), traced(index, **options):
            for result, value in zip(results, by_hand(index), strict=True):
                assert_allclose(result, value, atol=1e-5)
    expected = (by_hand(19.751)[0] - by_hand(19.749)[0]) / 0.002
    assert_allclose(jax.grad(lambda i: run(i, **options)[0])(19.75), expected, atol=1e-4)
    assert run(-0.75, exact=True, **options)[0] == ROW[-1]
