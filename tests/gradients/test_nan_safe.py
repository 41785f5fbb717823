import dataclasses
import functools

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from gradients import quick
from gradients.singular import DISCARDED, REACHING
from jax import lax
from jax.experimental import checkify, io_callback
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from numpy.testing import assert_allclose, assert_array_equal

from treefreeze import nan_safe

X = np.array([-1.0, 0.0, 4.0], np.float32)
SLOPES = [0, 0, 0.25]


def roots(x):
    return jnp.where(x > 0, jnp.sqrt(x), 0).sum()


def reciprocals(a):
    return 1 / jnp.linspace(0, a, 100)


# The grid is a * k / 99, so the slope of a sum of reciprocals is minus that sum over a.
HARMONIC = -sum(99 / k for k in range(1, 100)) / 12**2


@pytest.mark.sample(1)
@pytest.mark.parametrize(
    ("fun", "expected"),
    [
        (lambda a: jnp.sum(reciprocals(a)[1:]), -3.55945),
        (lambda a: jnp.sum(reciprocals(a).at[0].set(0)), HARMONIC),
        (lambda a: reciprocals(a)[-1], -1 / 144),
        (lambda a: jnp.delete(1 / (a * jnp.arange(-2.0, 3.0)) ** 2, 2).sum(), -5 / 12**3),
    ],
    ids=["sliced", "overwritten", "last", "middle"],
)
def test_a_pole_on_a_grid_is_ignored_with_the_function_unchanged(fun, expected):
    assert np.isnan(jax.grad(fun)(12.0))
    assert_allclose(jax.grad(nan_safe(fun))(12.0), expected, rtol=1e-5)


@pytest.mark.sample(3)
@pytest.mark.parametrize("case", DISCARDED, ids=str)
def test_a_discarded_singularity_gives_the_true_gradient(case):
    value, plain = jax.value_and_grad(case.fun)(case.at)
    assert not np.isfinite(plain).all()
    same, repaired = jax.value_and_grad(nan_safe(case.fun))(case.at)
    assert_allclose(same, value, rtol=1e-6)
    assert_allclose(repaired, case.slope, rtol=1e-5, atol=1e-7)


@pytest.mark.sample(2)
@pytest.mark.parametrize("case", REACHING, ids=str)
def test_a_singularity_that_reaches_the_output_stays_visible(case):
    assert not np.isfinite(jax.grad(nan_safe(case.fun))(case.at)).all()


@pytest.mark.sample(4)
@pytest.mark.parametrize(
    "choose",
    [
        lambda y: jnp.maximum(y, 0)[0],
        lambda y: jnp.clip(y, 0, 1)[0],
        lambda y: lax.clamp(0.0, y, 1.0)[0],
        lambda y: y.min(),
        lambda y: lax.cummin(y)[-1],
        lambda y: lax.reduce_window(y, np.inf, lax.min, (2,), (1,), "VALID")[0],
        lambda y: jnp.ones(1).at[jnp.zeros(2, int)].min(y)[0],
    ],
)
@pytest.mark.parametrize("x", [0.0, -1.0], ids=["tie", "nan"])
def test_a_tie_or_a_nan_that_wins_is_not_discarded(choose, x):
    slope = quick.jit(jax.grad(nan_safe(lambda x: choose(jnp.stack([jnp.sqrt(x), 0.0])))))(x)
    assert not np.isfinite(slope)


def test_a_nan_that_passes_through_relu_is_not_discarded():
    assert np.isnan(jax.grad(nan_safe(lambda x: jax.nn.relu(jnp.sqrt(x))))(-1.0))


def test_where_a_choice_switches_the_slope_is_that_of_the_branch_taken():
    assert jax.grad(nan_safe(lambda x: jnp.where(x == 0, 1, jnp.expm1(x) / x)))(0.0) == 0


def test_a_comparison_still_sees_the_values_that_are_discarded():
    def fun(w):
        y = jnp.array([[1.0, 2.0], [np.nan, 1.0]]) @ w
        return jnp.where(jnp.isnan(y), 7 * w[0], y).sum(), y

    (value, y), slope = jax.value_and_grad(nan_safe(fun, has_aux=True), has_aux=True)(jnp.ones(2))
    assert value == 10
    assert_array_equal(y, [3, np.nan])
    assert_array_equal(slope, [8, 2])


def inside_custom_rule(fun):
    outer = jax.custom_vjp(fun)
    outer.defvjp(lambda x: (fun(x), x), lambda x, g: (g * jax.grad(fun)(x),))
    return outer


@pytest.mark.sample(3)
@pytest.mark.parametrize(
    "wrap",
    [
        jax.jit,
        jax.checkpoint,
        nan_safe,
        inside_custom_rule,
        lambda f: lambda x: jax.vmap(f)(x[:, None]).sum(),
        lambda f: lambda x: lax.scan(lambda total, v: (total + f(v), None), 0.0, x)[0],
        lambda f: lambda x: lax.fori_loop(0, 3, lambda i, total: total + f(x[i]), 0.0),
        lambda f: lambda x: lax.cond(x[0] < 0, f, jnp.sum, x),
    ],
)
def test_it_works_inside_other_transforms(wrap):
    assert_array_equal(jax.grad(wrap(nan_safe(roots)))(X), SLOPES)
    assert_array_equal(quick.jit(jax.vmap(jax.grad(wrap(nan_safe(roots)))))(X[None]), [SLOPES])


def test_jacobians_and_hessians_are_repaired():
    fun = nan_safe(lambda x: jnp.where(x > 0, jnp.sqrt(x), x))
    for jacobian in (jax.jacrev, jax.jacfwd):
        assert_array_equal(quick.jit(jacobian(fun))(X), np.diag([1, 1, 0.25]))
        for outer in (jax.jacrev, jax.jacfwd):
            hessian = quick.jit(outer(jacobian(nan_safe(roots))))
            assert_allclose(hessian(X), np.diag([0, 0, -1 / 32]))


def test_a_mixed_derivative_is_repaired_in_the_outer_variable_too():
    def slope(x):
        fun = nan_safe(lambda w: jnp.where(x > 0, w * jax.nn.relu(jnp.sqrt(x)), 0).sum())
        return jax.grad(fun)(2.0)

    assert_array_equal(jax.grad(slope)(jnp.asarray(X)), SLOPES)


def test_a_loss_may_itself_contain_a_gradient():
    def fun(x):
        return jnp.where(x > 0, jax.grad(lambda x: (x**1.5).sum())(x), 0).sum()

    assert_allclose(jax.grad(nan_safe(fun))(X), [0, 0, 0.375])


def test_forward_mode_keeps_its_exact_zeros_and_while_loops():
    def fun(x):
        doubled = lax.while_loop(lambda y: y < 10, lambda y: 2 * y, x)
        return doubled, jnp.floor(x) - 3

    def outer(x):
        doubled, zero = nan_safe(fun)(x)
        return doubled + jnp.sqrt(zero)

    assert jax.jvp(outer, (3.0,), (1.0,)) == (12, 4)


def straight_through_jvp():
    clip = jax.custom_jvp(lambda x: jnp.clip(x, 0, 1))
    clip.defjvps(lambda t, _, x: 3 * t)
    return clip


def with_backward(backward, fun=lambda x: jnp.clip(x, 0, 1)):
    custom = jax.custom_vjp(fun)
    custom.defvjp(lambda x: (fun(x), x), lambda x, g: (backward(x, g),))
    return custom


@pytest.mark.parametrize(
    "custom",
    [
        straight_through_jvp(),
        with_backward(lambda x, g: 3 * g),
        with_backward(lambda x, g: g[::-1]),
        with_backward(lambda x, g: g + x),
        with_backward(lambda x, g: jnp.clip(g, 0.5, 0.7)),
        with_backward(lambda x, g: jnp.sign(g) + g / jnp.linalg.norm(g)),
        with_backward(lambda x, g: jnp.where(g == 0, 5, g)),
        with_backward(lambda x, g: jnp.cumsum(g) - g.mean()),
        lambda x: x + lax.stop_gradient(jnp.round(x) - x),
    ],
)
def test_a_custom_rule_decides_which_inputs_matter(custom):
    def fun(x):
        return custom(jnp.exp(x))[2] ** 2

    assert_allclose(*quick.jit(lambda: [jax.grad(f)(X) for f in (nan_safe(fun), fun)])(), rtol=1e-6)


def test_what_a_custom_rule_discards_is_repaired_though_its_body_keeps_it():
    by_jvp, by_vjp = jax.custom_jvp(lambda y: y), jax.custom_vjp(lambda y: y)
    by_jvp.defjvps(lambda t, _, y: jnp.where(y > 0, t, 0))
    by_vjp.defvjp(lambda y: (by_vjp(y), y), lambda y, g: (jnp.where(y > 0, g, 0),))
    for custom in (by_jvp, by_vjp, with_backward(lambda y, g: 0 * g, lambda y: y)):
        slope = jax.grad(nan_safe(lambda x, f=custom: f(jnp.sqrt(x)).sum()))(X[1:])
        assert slope[0] == 0


def test_an_operand_that_only_scales_a_custom_rule_counts_at_second_order():
    scale = jax.custom_jvp(lambda x, s: x)
    scale.defjvps(lambda t, _, x, s: s * t, None)
    assert_allclose(jax.hessian(nan_safe(lambda x: scale(x, jnp.sin(x))))(1.0), np.cos(1), 1e-6)


def test_a_rule_is_not_asked_about_operands_that_are_not_differentiated():
    def fun(w, x):
        return roots(w * eqx.internal.nondifferentiable(x))

    assert jax.jit(jax.grad(nan_safe(fun)))(1.0, X) == 1


def test_arguments_and_results_may_hold_anything():
    @dataclasses.dataclass
    class Options:
        repeats: int

    @nan_safe
    def fun(params, options, *, kind):
        total = sum(params["f"](params["x"]) for _ in range(options.repeats))
        return {"total": total, "kind": kind, "count": (params["x"] > 0).sum(), "none": None}

    def total(x):
        result = fun({"x": x, "f": roots}, Options(2), kind="text")
        assert (result["kind"], result["count"], result["none"]) == ("text", 1, None)
        return result["total"]

    assert_array_equal(jax.grad(total)(X), [0, 0, 0.5])


def test_auxiliary_results_keep_no_singularity_alive_and_stay_differentiable():
    def fun(x):
        y = jnp.sqrt(x)
        return y[2], {"all": y, "other": x[0] ** 2, "name": "roots"}

    safe = nan_safe(has_aux=True)(fun)
    slope, aux = eqx.filter_grad(safe, has_aux=True)(jnp.asarray(X))
    assert_array_equal(slope, SLOPES)
    assert_array_equal(aux["all"], [np.nan, 0, 2])
    assert_array_equal(jax.grad(lambda x: safe(x)[1]["other"])(X), [-2, 0, 0])


def test_has_aux_without_a_pair_is_an_error():
    with pytest.raises(TypeError, match="not a pair: with has_aux=True"):
        nan_safe(roots, has_aux=True)(X)


def test_branching_on_a_value_says_what_to_use():
    with pytest.raises(jax.errors.TracerBoolConversionError, match="nan_safe traces"):
        jax.grad(nan_safe(lambda x: x if x > 0 else -x))(1.0)


def test_random_keys_give_the_same_draws():
    def fun(x, key):
        def step(key, v):
            key, now = jax.random.split(key)
            return key, jnp.where(jax.random.bernoulli(now) & (v > 0), jnp.sqrt(v), 0)

        return lax.scan(step, key, x)[1]

    x, key = jnp.tile(X, 6), jax.random.key(0)
    slope = jax.jit(jax.grad(nan_safe(lambda x, key: fun(x, key).sum())))(x, key)
    assert_array_equal(slope, fun(x, key) / 8)
    assert slope.any()


@pytest.mark.parametrize("transform", [lambda f: f, jax.grad, lambda f: jax.jit(jax.grad(f))])
def test_side_effects_happen_once(transform):
    seen = []

    def note(name, value):
        jax.debug.callback(lambda _: seen.append(name), value)
        return value

    def draw():
        seen.append("io")
        return np.float32(1)

    def fun(x):
        y = lax.map(lambda v: note("scan", jnp.sqrt(v)), note("top", x))
        y = lax.cond(x[0] < 0, functools.partial(note, "cond"), lambda y: y, y)
        noise = io_callback(draw, jax.ShapeDtypeStruct((), np.float32))
        return jnp.where(y > 0, y, 0).sum() * jnp.maximum(noise, 0)

    result = transform(nan_safe(fun))(X)
    jax.effects_barrier()
    assert sorted(seen) == ["cond", "io", "scan", "scan", "scan", "top"]
    assert_array_equal(result, SLOPES if result.ndim else 2)


def test_checks_and_mutable_arrays_still_work():
    def fun(x):
        checkify.check(x[2] < 5, "too big")
        ref = jax.new_ref(jnp.zeros(()))
        ref[...] = roots(x)
        return ref[...]

    checked = checkify.checkify(jax.grad(nan_safe(fun)))
    error, slope = checked(X)
    assert error.get() is None
    assert_array_equal(slope, SLOPES)
    assert "too big" in checked(2 * X)[0].get()


@pytest.mark.sample(0)
def test_what_an_nnx_model_changes_in_itself_is_kept():
    def loss(model, x):
        return roots(model(x))

    def make():
        rngs = nnx.Rngs(0)
        return nnx.Sequential(nnx.BatchNorm(3, rngs=rngs), nnx.Dropout(0.2, rngs=rngs))

    plain, safe, x = make(), make(), jnp.stack([X, X**2, -X])
    assert nnx.value_and_grad(loss)(plain, x)[0] == pytest.approx(
        nnx.value_and_grad(nan_safe(loss))(safe, x)[0]
    )
    assert_allclose(safe.layers[0].mean[...], 0.01 * x.mean(0), rtol=1e-4)
    assert safe.layers[1].rngs.count[...] == plain.layers[1].rngs.count[...] == 1


@pytest.mark.sample(1)
@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32", "float64", "complex64"])
def test_every_precision_works_under_strict_promotion(dtype):
    def fun(x):
        y = lax.map(jnp.sqrt, x)[:, None] @ jnp.ones((1, 2), dtype)
        return jax.nn.relu(jnp.cumprod(y[::-1], 0)[0].real).max()

    with jax.enable_x64(), jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        slope = quick.jit(jax.grad(nan_safe(fun)))(jnp.asarray(X, dtype))
        assert slope.dtype == dtype
    assert_array_equal(np.asarray(slope, complex), SLOPES)


@pytest.mark.sample(1)
@pytest.mark.parametrize("axis_type", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit])
def test_sharded_arrays_keep_their_sharding(axis_type):
    def fun(x, w):
        y = jax.nn.relu(jnp.sqrt(x) @ w)
        y = lax.fori_loop(0, 2, lambda _, y: y * y.max(1, keepdims=True), y)
        return jnp.where(x[:, :1] > 0, y, 0).sum()

    x, w = np.tile(np.float32([[-1, -1], [4, 1]]), (4, 1)), np.float32([[1, 2], [3, 1]])
    expected = quick.jit(jax.grad(nan_safe(fun)))(x, w)
    with jax.set_mesh(mesh := jax.make_mesh((8,), ("rows",), (axis_type,))):
        x = jax.device_put(x, NamedSharding(mesh, P("rows")))
        slope = jax.jit(jax.grad(nan_safe(fun)))(x, w)
    assert_allclose(slope, expected, equal_nan=False, rtol=1e-5)
    assert slope.sharding.is_equivalent_to(x.sharding, 2)


def test_a_value_used_on_another_device_is_not_discarded():
    def local(x):
        total = lax.psum(jnp.where(x > 0, jnp.sqrt(x), 0).sum(), "devices")
        return jnp.where(lax.axis_index("devices") == 0, total, 0)[None]

    mesh = jax.make_mesh((3,), ("devices",), (jax.sharding.AxisType.Auto,))
    spec = P("devices")
    mapped = jax.shard_map(nan_safe(local), mesh=mesh, in_specs=spec, out_specs=spec)
    for fun in (mapped, jax.vmap(nan_safe(local), axis_name="devices")):
        assert_array_equal(jax.jit(jax.grad(lambda x, fun=fun: fun(x).sum()))(X), SLOPES)


@pytest.mark.default_codegen
def test_a_recurrent_weight_is_not_stored_once_for_each_step():
    def fun(w, xs):
        return lax.scan(lambda h, x: (jax.nn.relu(h @ (2 * w) + x), None), xs[0], xs)[0].sum()

    w, xs = jnp.ones((128, 128)), jnp.ones((200, 128))
    scratch = jax.jit(jax.grad(nan_safe(fun))).lower(w, xs).compile().memory_analysis()
    assert scratch.temp_size_in_bytes < 30 * w.nbytes


@pytest.mark.default_codegen
def test_code_that_discards_nothing_costs_no_more_arithmetic():
    def fun(w):
        return jnp.mean(jnp.tanh(jnp.tanh(w @ w) @ w) ** 2)

    plain, safe = (
        jax.jit(jax.grad(f)).lower(jnp.ones((8, 8))).compile().cost_analysis()["flops"]
        for f in (fun, nan_safe(fun))
    )
    assert safe == plain


def test_a_tie_falls_as_it_does_in_jax_though_a_derivative_rounds_differently():
    def spectral_norm(w):
        return jnp.linalg.norm(w, 2)

    repaired, plain = jax.jit(jax.grad(nan_safe(spectral_norm))), jax.jit(jax.grad(spectral_norm))
    for seed in range(20):
        w = jax.nn.initializers.orthogonal()(jax.random.key(seed), (8, 8))
        assert_allclose(repaired(w), plain(w), atol=1e-5)


def test_a_rule_whose_value_is_not_its_body_s_decides_what_is_discarded():
    shifted = jax.custom_vjp(lambda x: x)
    shifted.defvjp(lambda x: (x + 1, None), lambda _, g: (g,))
    fun = nan_safe(lambda x: jnp.maximum(shifted(x), 0.5))
    assert jax.value_and_grad(fun)(0.0) == (1, 1)


@pytest.mark.sample(1)
@pytest.mark.parametrize("kind", ["jvp", "vjp"])
def test_an_element_that_a_rule_masks_still_counts_through_its_value_at_second_order(kind):
    def clipped(x, slope):
        return jnp.where(jnp.abs(x) < 1, slope, 0)

    if kind == "jvp":
        through = jax.custom_jvp(lambda x: x)
        through.defjvp(lambda xs, ts: (xs[0], clipped(xs[0], ts[0])))
    else:
        through = jax.custom_vjp(lambda x: x)
        through.defvjp(lambda x: (x, x), lambda x, g: (clipped(x, g),))
    fun, x = lambda x: through(jnp.sinh(x)).sum() ** 2, jnp.array([0.5, 2.0])
    expected = jax.hessian(fun)(x)
    assert expected[0, 1] != 0
    assert_allclose(jax.hessian(nan_safe(fun))(x), expected, rtol=1e-5)


def test_an_operation_with_no_derivative_may_be_used_on_constants():
    fun = nan_safe(lambda x: (jnp.ones(2).at[0].apply(jnp.sin) * x).sum())
    assert_allclose(jax.grad(fun)(jnp.ones(2)), [np.sin(1), 1], rtol=1e-6)


def test_a_nested_nan_safe_does_not_hide_what_the_outer_one_discards():
    inner = nan_safe(lambda y: lax.map(jnp.sin, y))
    gradient = jax.grad(nan_safe(lambda x: inner(jnp.sqrt(x))[2]))(X)
    assert_allclose(gradient, [0, 0, np.cos(2) / 4], rtol=1e-6)


def test_the_where_of_logsumexp_discards():
    fun = nan_safe(lambda w: jax.nn.logsumexp(jnp.log(w), where=w > 0))
    assert_allclose(jax.grad(fun)(X), [0, 0, 0.25], rtol=1e-6)


@pytest.mark.parametrize("manual", [False, True])
def test_a_convolution_of_sharded_images_is_repaired(manual):
    def loss(kernel, images):
        return roots(lax.conv(images, kernel, (1,), "VALID"))

    mesh = jax.make_mesh((2,), ("data",), axis_types=(jax.sharding.AxisType.Explicit,))
    gradient = jax.grad(nan_safe(loss))
    if manual:
        gradient = jax.shard_map(gradient, mesh=mesh, in_specs=(P(), P("data")), out_specs=P())
    with jax.set_mesh(mesh):
        images = jax.device_put(np.tile(X, (2, 1, 1)), P("data"))
        assert_allclose(jax.jit(gradient)(jnp.ones((1, 1, 1)), images), 2, rtol=1e-6)


def test_a_ragged_product_ignores_discarded_rows_and_the_experts_that_only_they_use():
    def fun(rows, experts):
        products = lax.ragged_dot(jnp.sqrt(rows), jnp.sqrt(experts), jnp.array([2, 0, 1]))
        return products[1].sum()

    rows, experts = jnp.array([[-1.0], [4.0], [1.0]]), jnp.array([9.0, -1.0, -1.0])[:, None, None]
    by_row, by_expert = jax.grad(nan_safe(fun), (0, 1))(rows, experts)
    assert_allclose(by_row.ravel(), [0, 3 / 4, 0], rtol=1e-6)
    assert_allclose(by_expert.ravel(), [2 / 6, 0, 0], rtol=1e-6)


@pytest.mark.sample(0)
def test_a_ragged_product_that_is_finite_keeps_its_gradient():
    def fun(args):
        return jnp.sum(jnp.maximum(lax.ragged_dot(*args, jnp.array([1, 3, 0, 2])), 0) ** 2)

    rng = np.random.default_rng(0)
    args = [jnp.asarray(rng.normal(size=shape), float) for shape in ((7, 2), (4, 2, 3))]
    for repaired, plain in zip(jax.grad(nan_safe(fun))(args), jax.grad(fun)(args), strict=True):
        assert_allclose(repaired, plain, rtol=1e-5)


def test_a_finite_hessian_through_a_scan_is_kept():
    def fun(x):
        def step(scale, element):
            return scale, jnp.maximum(jnp.sqrt(element * scale), 0.1) ** 3

        return jnp.square(lax.scan(step, x[0], x)[1]).sum()

    # This is the sum of (x[0] * x) ** 3.
    hessian = jax.jit(jax.hessian(nan_safe(fun)))(jnp.array([1.0, 2.0]))
    assert_allclose(hessian, [[78, 36], [36, 12]], rtol=1e-5)
