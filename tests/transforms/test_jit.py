"""`filter_jit` compiles when it must and only then, and hands back what it did not change."""

import dataclasses
import functools
import gc
import threading
import warnings
import weakref

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from exact import assert_same_bits

import treefreeze as tfz

X = jnp.arange(3.0)


def counted(fun):
    """`fun`, and a list that grows each time it is traced."""
    traces = []

    @functools.wraps(fun)
    def wrapper(*args, **kwargs):
        traces.append(None)
        return fun(*args, **kwargs)

    return wrapper, traces


def test_arrays_are_traced_and_all_else_is_static_in_arguments_and_results():
    def fun(tree, *, repeats):
        traced = [name for name, leaf in tree.items() if isinstance(leaf, jax.core.Tracer)]
        return traced, jnp.tile(tree["f"](tree["jax"]), repeats), tree["names"][0]

    tree = {
        "f": jnp.negative,
        "jax": X,
        "key": jax.random.key(0),
        "names": np.array(["a"]),
        "numpy": np.ones(2),
        "objects": np.array([abs], object),
        "scalar": np.float32(1),
    }
    traced, tiled, name = tfz.filter_jit(fun)(tree, repeats=2)
    assert (traced, name) == (["jax", "key", "numpy", "scalar"], "a")
    assert tiled.tolist() == [0, -1, -2] * 2


def test_shape_dtype_struct_in_a_call_is_static_as_in_equinox():
    zeros = tfz.filter_jit(lambda like: jnp.zeros(like.shape, like.dtype))
    assert zeros(jax.ShapeDtypeStruct((2,), jnp.int8)).shape == (2,)
    assert zeros(jax.ShapeDtypeStruct((3,), jnp.int8)).shape == (3,)


def test_only_new_shapes_and_static_values_compile():
    fun, traces = counted(lambda x, mode: x * len(mode))
    jitted = tfz.filter_jit(fun)
    calls = [
        (X, "a"),
        (X + 1, "a"),
        (np.ones(3, np.float32), "a"),
        (X, "bb"),
        (X[:2], "a"),
        (X, "a"),
    ]
    counts = []
    for x, mode in calls:
        np.testing.assert_array_equal(jitted(x, mode), x * len(mode))
        counts.append(len(traces))
    assert counts == [1, 1, 1, 2, 3, 3]


def test_static_numbers_that_are_equal_but_differ_in_type_or_bits_are_told_apart():
    scale = tfz.filter_jit(lambda x, factor: x * factor)
    for factor in (2, 2.0, 1, 1.0, True, 0.0, -0.0, 0j, complex(-0.0, 0)):
        assert_same_bits(scale(jnp.int8(100), factor), jnp.int8(100) * factor)


def test_numbers_inside_a_static_record_are_told_apart_too():
    @dataclasses.dataclass(frozen=True)
    class Settings:
        factors: tuple

    fun, traces = counted(lambda x, settings: x * settings.factors[0])
    for factor in (2, 2.0, 0.0, -0.0, 2):
        assert_same_bits(
            tfz.filter_jit(fun)(jnp.int8(100), Settings((factor,))), jnp.int8(100) * factor
        )
    assert len(traces) == 4


def test_string_arrays_are_compared_by_content():
    length = tfz.filter_jit(lambda names: jnp.array(len(names[0])))
    for dtype in (str, object):
        assert [length(np.array([n, "xyz"], dtype)) for n in ("a", "ab")] == [1, 2]


def test_fresh_nan_compiles_once():
    fun, traces = counted(lambda x, fill: jnp.where(x > 1, fill, x))
    jitted = tfz.filter_jit(fun)
    for _ in range(3):
        assert jnp.isnan(jitted(X, float("nan"))[2])
    assert len(traces) == 1


@dataclasses.dataclass
class Unhashable:
    factor: int = 2

    def __call__(self, x):
        return x * self.factor


@pytest.mark.parametrize(
    ("args", "kwargs", "name"),
    [
        ((X, {"tags": {1}}), {}, "config.tags"),
        ((X,), {"config": [Unhashable()]}, "config.0"),
        ((X, None), {"extra": bytearray()}, "extra"),
    ],
)
def test_unhashable_static_leaf_is_named(args, kwargs, name):
    with pytest.raises(TypeError, match=f'"{name}" .* must be hashable'):
        tfz.filter_jit(lambda x, config, **_: x)(*args, **kwargs)


def test_unhashable_function_is_named():
    with pytest.raises(TypeError, match=r'"fun" \(Unhashable\)'):
        tfz.filter_jit(Unhashable())(X)


def test_changing_number_gets_one_warning_at_the_tenth_compilation():
    @tfz.filter_jit
    def step(x, config):
        return x * config["lr"]

    for i in range(9):
        step(X, {"lr": i / 10, "name": "run"})
    with pytest.warns(UserWarning, match=r'step .* "config\.lr" .* trace="config\.lr"') as caught:
        step(X, {"lr": 0.9, "name": "run"})
    assert caught[0].filename == __file__
    with warnings.catch_warnings(action="error"):
        for i in range(10, 21):
            step(X, {"lr": i / 10, "name": "run"})


def test_many_shapes_or_a_few_alternating_values_get_no_warning():
    jitted = tfz.filter_jit(lambda x, flag: x)
    with warnings.catch_warnings(action="error"):
        for i in range(12):
            jitted(np.ones(i), i % 2)


@pytest.mark.parametrize("trace", ["lr", ["lr"], tfz.is_inexact_array_like, lambda x: x != 2])
def test_traced_number_compiles_once_by_position_or_by_keyword(trace):
    fun, traces = counted(lambda repeats, lr=0.5: jnp.tile(X, repeats) * lr)
    jitted = tfz.filter_jit(fun, trace=trace)
    for lr in (0.25, 0.75, 4.0):
        assert jitted(2, lr)[1] == jitted(2, lr=lr)[1] == jitted(lr=lr, repeats=2)[1] == lr
    assert len(traces) == 3
    assert jitted(2)[1] == 0.5


def test_trace_reaches_into_arguments_and_keeps_their_dtypes():
    fun, traces = counted(lambda x, *rest, **options: x * options["cfg"]["lr"] + rest[0])
    jitted = tfz.filter_jit(fun, trace=["cfg", "rest.0"])
    for lr in (0.5, 2.0):
        result = jitted(jnp.ones((), jnp.bfloat16), 1, cfg={"lr": lr, "name": "run"})
        assert_same_bits(result, jnp.array(lr + 1, jnp.bfloat16))
    assert len(traces) == 1


def test_traced_argument_may_be_none():
    jitted = tfz.filter_jit(lambda x, lr=None: x if lr is None else x * lr, trace="lr")
    assert [jitted(X)[1], jitted(X, None)[1], jitted(X, 3.0)[1]] == [1, 1, 3]


def test_typo_in_trace_is_an_error():
    with pytest.raises(tfz.SelectionError, match='Did you mean "rate"'):
        tfz.filter_jit(lambda x, rate: x, trace="rat")(X, 0.1)


@pytest.mark.parametrize("donate", ["none", "all"])
def test_wide_numpy_input_that_is_returned_is_the_original(donate):
    frozen = [np.array([0.1]), np.float64(0.1), np.int64(2**40)]
    jitted = tfz.filter_jit(lambda frozen, x: (frozen, x + 1), donate=donate)
    jitted([jnp.ones(1), jnp.float32(1), jnp.int32(1)], X + 0)
    returned, _ = jitted(frozen, X + 0)
    assert all(new is old for new, old in zip(returned, frozen, strict=True))


def test_input_that_is_returned_is_the_same_array_on_every_call():
    swap = tfz.filter_jit(lambda a, b: {"first": b, "second": [a, a], "sum": a + b})
    for a, b in [(X, X), (X + 1, X + 2)]:
        result = swap(a, b)
        assert result["first"] is b
        assert result["second"][0] is result["second"][1] is a


@pytest.mark.parametrize(
    ("donate", "deleted"),
    [
        ("none", [False, False]),
        ("all", [True, True]),
        ("warn", [True, True]),
        ("all-except-first", [False, True]),
        ("warn-except-first", [False, True]),
    ],
)
@pytest.mark.parametrize("by_keyword", [False, True])
def test_donation_takes_the_buffers_that_it_says(donate, deleted, by_keyword):
    jitted = tfz.filter_jit(lambda z, a: (z["w"] + 1, a + 1), donate=donate)
    z, a = X + 0, X + 0
    jitted(z={"w": z}, a=a) if by_keyword else jitted({"w": z}, a)
    assert [z.is_deleted(), a.is_deleted()] == deleted


def test_unused_donation_warns_only_if_asked():
    tfz.filter_jit(jnp.sum, donate="all")(X + 0)
    with pytest.warns(UserWarning, match="not usable"):
        tfz.filter_jit(jnp.sum, donate="warn")(X + 0)


@pytest.mark.parametrize("donate", ["all", "all-except-first"])
def test_donation_works_when_an_input_is_returned_or_appears_twice(donate):
    jitted = tfz.filter_jit(lambda a, b, frozen: (a + b, b, frozen, frozen), donate=donate)
    shared = X + 0
    results = jitted(shared, shared, shared)
    results = jitted(*results[1:])
    assert [result.tolist() for result in results] == [[0, 2, 4], *[[0, 1, 2]] * 3]


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"donate": True}, ValueError),
        ({"static_argnums": 0}, ValueError),
        ({"donate_argnames": "x"}, ValueError),
        ({"inlin": True}, TypeError),
    ],
)
def test_wrong_option_fails_at_once(options, error):
    with pytest.raises(error, match=next(iter(options))):
        tfz.filter_jit(jnp.sum, **options)


def test_other_options_reach_jax_jit():
    def main_of(**options):
        return tfz.filter_jit(lambda a, b: -a, **options).lower(X, X).as_text()

    assert "%arg1" in main_of(keep_unused=True)
    assert "%arg1" not in main_of()


def test_lowered_function_runs_on_real_arrays_and_refuses_other_statics():
    jitted = tfz.filter_jit(lambda x, f: (f(x), x, "done"))
    for example in (X, jax.ShapeDtypeStruct((3,), jnp.float32)):
        lowered = jitted.lower(example, jnp.negative)
        assert "negate" in lowered.as_text()
        compiled = lowered.compile()
        assert_same_bits(compiled(X, jnp.negative), (-X, X, "done"))
        with pytest.raises(TypeError, match="other static arguments"):
            compiled(X, jnp.sin)


def test_dispatch_does_not_wait_for_the_result():
    @tfz.filter_jit
    def slow(x):
        return jax.lax.fori_loop(0, 100, lambda _, x: jnp.tanh(x @ x), x)

    x = slow(jnp.eye(300)).block_until_ready()
    assert not all(slow(x).is_ready() for _ in range(3))


def test_error_if_still_raises():
    checked = tfz.filter_jit(lambda x: eqx.error_if(x, x[0] > 0, "positive start"))
    assert checked(X).tolist() == [0, 1, 2]
    with pytest.raises(Exception, match="positive start"):
        checked(X + 1).tolist()


class Scale(eqx.Module):
    factor: jax.Array
    hook: object

    def __call__(self, x):
        return self.hook(x * self.factor).sum()


@pytest.mark.parametrize(
    "build",
    [
        lambda fun, i: fun,
        lambda fun, i: Scale(X + i, fun),
        lambda fun, i: Scale(X + i, fun).__call__,
        lambda fun, i: jax.tree_util.Partial(fun),
        lambda fun, i: tfz.filter_grad(fun, frozen=tfz.index[[0]] | np.zeros(3, bool)),
        lambda fun, i: tfz.filter_jit(tfz.filter_value_and_grad(Scale(X + i, fun))),
        lambda fun, i: eqx.filter_grad(fun),
    ],
    ids=["function", "module", "method", "partial", "grad", "nested", "equinox"],
)
def test_wrapping_an_equal_function_again_reuses_the_compilation(build):
    fun, traces = counted(lambda x: jnp.sum(x * x))
    for i in range(3):
        result = tfz.filter_jit(build(fun, i))(X)
        assert_same_bits(result, build(lambda x: jnp.sum(x * x), i)(X))
        gc.collect(0)
    assert len(traces) == 1


def test_wrappers_with_other_options_do_not_share_a_compilation():
    def gradient(frozen):
        return tfz.filter_jit(tfz.filter_grad(jnp.sum, frozen=frozen))(X).tolist()

    assert gradient(tfz.index[0]) == [0, 1, 1]
    assert gradient(tfz.index[1]) == [1, 0, 1]
    assert gradient(tfz.select(X, tfz.index[0])) == [0, 1, 1]
    assert gradient(tfz.select(X, tfz.index[1])) == [1, 0, 1]


@pytest.mark.sample(2)
@pytest.mark.parametrize(
    "wrap",
    [lambda f: f, tfz.filter_grad, lambda f: Scale(X, f), eqx.Partial],
    ids=["function", "grad", "module", "partial"],
)
def test_dropped_function_frees_its_compilations_and_arrays(wrap):
    def use():
        constant, argument = X + 1, X + 2

        def fun(x):
            return jnp.sum(x * constant)

        tfz.filter_jit(wrap(fun))(argument).block_until_ready()
        return list(map(weakref.ref, (fun, constant, argument)))

    references = use()
    gc.collect()
    gc.collect()  # the function's death frees its programs, which hold cycles of their own
    assert [reference() for reference in references] == [None] * 3


def test_jitted_function_composes_with_jax_transforms():
    jitted = tfz.filter_jit(lambda x, f: (f(x), x))
    np.testing.assert_allclose(
        jax.vmap(jax.grad(lambda x: sum(jitted(x, jnp.sin))))(X), jnp.cos(X) + 1
    )
    assert jax.eval_shape(lambda x: jitted(x, jnp.sum), X)[0].shape == ()
    with jax.disable_jit():
        assert jitted(X, lambda x: float(x[1]))[0] == 1.0


def test_threads_may_trace_one_module_class_with_their_own_arrays():
    results = {}

    def run(i):
        results[i] = float(tfz.filter_jit(Scale(X * 0 + i, abs))(jnp.ones((i + 1, 3))))

    threads = [threading.Thread(target=run, args=(i,)) for i in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert results == {i: 3 * i * (i + 1) for i in range(4)}
