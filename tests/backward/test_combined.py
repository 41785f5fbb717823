"""`combined(loss)` and its derivatives equal those of the loss of `combine`."""

import functools
import traceback
import zlib
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from backward import cases
from backward.cases import (
    ADAPTERS,
    BLOCKS,
    SHAPE,
    USES,
    X,
    assert_close,
    assert_matches_combine,
    block_mask,
    everything,
    loss_of,
    normal,
    of_combine,
    quick_jit,
    with_direction,
)
from flax import nnx
from hypothesis import given
from hypothesis import strategies as st
from jax import lax
from jax.experimental import checkify
from strategies import examples

import treefreeze as tfz

W = normal(*SHAPE, seed=3)


def seeded(options, name):
    return options[zlib.crc32(name.encode()) % len(options)]


# For an index out of range, JAX's own two modes disagree. Low-rank factors follow its reverse mode.
BREAK_A_PROMISE = {"look-up", "look-up, two axes", "look-up, both vmapped"}
if "PROMISE_IN_BOUNDS" in str(jax.make_jaxpr(USES["look-up, vmapped"])(W)):  # Later JAX clips.
    BREAK_A_PROMISE.add("look-up, vmapped")
# Second derivatives are slow to compile, so each use gets them for one kind of part.
WITH_FACTORS = [name for name in list(USES)[::2] if name not in BREAK_A_PROMISE]
WITH_BLOCKS = [name for name in USES if name not in WITH_FACTORS]


def check_use(transform, name, halves):
    tolerance = 5e-3 if name == "cast" else 1e-4
    assert_matches_combine(transform, loss_of(USES[name]), *halves, tolerance)


@pytest.mark.parametrize("name", USES)
def test_each_use_of_a_weight_traces_to_a_gradient_with_the_types_of_params(name):
    gradient = jax.grad(tfz.combined(loss_of(USES[name])))
    for params, rest in (
        cases.patched(W, seeded(BLOCKS, name)),
        cases.adapted(W, *seeded(ADAPTERS, name)),
    ):
        assert jax.tree.leaves(jax.eval_shape(gradient, params, rest)) == [
            jax.ShapeDtypeStruct(x.shape, x.dtype) for x in jax.tree.leaves(params)
        ]


@pytest.mark.sample(2)
@pytest.mark.parametrize("name", WITH_BLOCKS)
def test_each_use_of_a_block_is_right_to_second_order_whatever_it_held(name):
    check_use(everything, name, cases.patched(W, seeded(BLOCKS, name)))


@pytest.mark.sample(3)
@pytest.mark.parametrize("name", USES)
def test_each_use_of_an_adapted_weight_is_right(name):
    transform = everything if name in WITH_FACTORS else jax.value_and_grad
    check_use(transform, name, cases.adapted(W, *seeded(ADAPTERS, name)))


# JAX has no forward derivative of a `custom_vjp`.
@pytest.mark.sample(1)
@pytest.mark.parametrize("transform", [with_direction, jax.hessian], ids=["jvp", "hessian"])
@examples(4)
@given(
    st.sampled_from(sorted(USES.keys() - BREAK_A_PROMISE - {"custom_vjp"})),
    cases.masks() | st.sampled_from(ADAPTERS),
)
def test_any_part_with_any_use_has_the_derivatives_of_combine(transform, name, part):
    halves = cases.adapted(W, *part) if isinstance(part, tuple) else cases.patched(W, part)
    check_use(transform, name, halves)


def test_one_element_of_an_adapted_weight_broadcasts():
    loss = loss_of(lambda w: w[4, 1, 2] * X + (w[0, 0, 0] + X) @ w[1] + w[5, 3, 3] / (2 + X))
    assert_matches_combine(jax.value_and_grad, loss, *cases.adapted(W, *ADAPTERS[0]))


@pytest.mark.sample(2)
@pytest.mark.parametrize("in_axis", [0, (1,), (1, 2), (0, 2), (2,)], ids=str)
def test_a_kernel_may_be_factored_along_any_axes(in_axis):
    halves = cases.adapted(W, True, {"in_axis": in_axis})
    assert_matches_combine(jax.value_and_grad, loss_of(cases.convolve), *halves)


def test_two_leaves_may_have_one_name():
    halves = tfz.split({"a.b": W, "a": {"b": -W}}, trainable=tfz.index[0])
    assert_matches_combine(jax.grad, loss_of(lambda m: m["a.b"] @ m["a"]["b"]), *halves)


def test_a_gradient_can_be_exported_for_any_batch_size():
    def loss(w, x):
        return jnp.tanh(x @ w[5] + w[4, 0]).sum()

    batch = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n, 4"), jnp.float32)
    for halves in cases.patched(W, BLOCKS[1]), cases.adapted(W, *ADAPTERS[0]):

        def gradient(wrap, x, halves=halves):
            return jax.tree.leaves(jax.grad(wrap(loss))(*halves, x))

        exported = jax.export.export(jax.jit(functools.partial(gradient, tfz.combined)))(batch)
        assert_close(exported.call(X), quick_jit(functools.partial(gradient, of_combine))(X))


@pytest.mark.sample(1)
@pytest.mark.parametrize(
    ("lines", "old"),
    [(np.s_[::30], np.nan), (np.s_[:, ::30], np.inf), (np.s_[:5, 7:9], np.nan)],
    ids=str,
)
def test_old_values_do_not_matter_in_a_matrix_too_large_to_blank(lines, old):
    w, x = normal(70, 70) / 8, normal(3, 70, seed=1)
    params, _ = tfz.split(w, trainable=tfz.index[lines])
    _, rest = tfz.split(jnp.asarray(w).at[lines].set(old), trainable=tfz.index[lines])
    loss = loss_of(lambda w: jnp.tanh(jnp.tanh(x @ w) @ w.T) @ w)
    assert_matches_combine(everything, loss, params, rest)


def test_a_bfloat16_leaf_reaches_the_loss_in_its_own_dtype_and_its_master_gets_the_gradient():
    def loss(w):
        assert w.dtype == jnp.bfloat16
        return jnp.sin(X.astype(w.dtype) @ w).astype(float).sum()

    w = jnp.asarray(W, jnp.bfloat16)
    for halves in cases.patched(w, BLOCKS[1]), cases.adapted(w, *ADAPTERS[0]):
        assert_matches_combine(jax.value_and_grad, loss, *halves, tolerance=3e-2)


def test_the_frozen_values_can_be_differentiated_too():
    def in_rest(fun):
        return lambda p, r: jax.tree.leaves(jax.grad(fun, 1, allow_int=True)(p, r))[0]

    loss = loss_of(USES["decay"])
    for halves in cases.patched(W, BLOCKS[1]), cases.adapted(W, *ADAPTERS[0]):
        assert_matches_combine(in_rest, loss, *halves)


def test_other_arguments_and_results_pass_as_they_are():
    seen = []

    def fun(model, depth, *, activation):
        return {"y": activation(model["w"][:depth]).sum(), "label": model["label"], "model": model}

    def step(params, rest):
        result = tfz.combined(fun)(params, rest, 5, activation=jnp.abs)
        seen.append(result["label"])
        return result["y"], result["model"]["w"]

    halves = tfz.split({"label": "net", "w": W}, trainable=tfz.index[4:])
    assert_close(jax.jit(step)(*halves), (np.abs(W[:5]).sum(), W))
    assert seen == ["net"]


def test_an_nnx_argument_is_changed_in_place_as_it_is_by_the_plain_call():
    def count(w, counter):
        counter[...] += w.sum()

    @jax.jit
    def step(params, rest):
        tfz.combined(count)(params, rest, counter := nnx.Variable(jnp.ones(())))
        return counter[...]

    assert_close(step(*cases.patched(W, BLOCKS[0])), 1 + W.sum())


def test_outside_jit_the_function_may_branch_on_values():
    params, rest = tfz.split(jnp.array([1.0, 2, 3]), trainable=tfz.index[1:])
    gradient = jax.grad(tfz.combined(lambda w: (w**2).sum() if w[1] > 0 else w.sum()))
    assert gradient(params, rest).values.tolist() == [4, 6]
    assert gradient(jax.tree.map(jnp.negative, params), rest).values.tolist() == [1, 1]


def test_jit_finds_static_arguments_by_name():
    scaled = tfz.combined(lambda w, n: sum(w[i].sum() for i in range(n)))
    found = jax.jit(scaled, static_argnames="n")(*cases.patched(W, BLOCKS[0]), 5)
    assert_close(found, W[:5].sum())


@pytest.mark.parametrize(
    "call",
    [
        lambda loss: jax.jit(jax.grad(tfz.combined(loss)))(*cases.patched(W, BLOCKS[0])),
        lambda loss: jax.grad(tfz.combined(loss))(*cases.adapted(W, *ADAPTERS[0])),
        lambda loss: tfz.filter_jit(tfz.filter_grad(loss, trainable=BLOCKS[0]))(W),
        lambda loss: tfz.filter_jit(tfz.filter_hessian(tfz.nan_safe(loss), frozen=BLOCKS[0]))(W),
    ],
    ids=["jit", "eager", "filter_grad", "filter_hessian"],
)
def test_an_error_in_the_loss_shows_at_most_five_of_our_frames(call):
    def loss(w):
        raise KeyError("mine")

    with pytest.raises(KeyError, match="mine") as error:
        call(loss)
    frames, package = traceback.extract_tb(error.tb), Path(tfz.__file__).parent
    assert frames[-1].name == "loss"
    assert sum(Path(frame.filename).is_relative_to(package) for frame in frames) <= 5


@pytest.mark.sample(1)
@pytest.mark.parametrize("rows", [np.s_[-2:], np.s_[::2], np.s_[[0, 1, 5]]], ids=str)
def test_index_checks_report_the_users_indices_and_none_of_ours(rows):
    def loss(w, ids):
        window = lax.dynamic_slice_in_dim(w, ids[0], 2)
        # JAX 0.8 cannot check an index inside a `checkpoint`, where a frozen layer is read.
        layers = cases.stack(w).sum() if jax.__version_info__ >= (0, 9) else 0
        return w[ids].sum() + window.sum() + (X @ w.T[0]).sum() + layers

    gradient = tfz.filter_grad(loss, trainable=tfz.index[rows])
    checked = quick_jit(checkify.checkify(gradient, checkify.index_checks))
    assert checked(W, np.array([0, 3, 5, -1]))[0].get() is None
    assert "out-of-bounds" in checked(W, np.array([0, 3, 6, -1]))[0].get()


@pytest.mark.default_codegen
def test_a_clipped_random_sample_has_the_dense_gradient_without_optimisations():
    # `clip` has a slope where its result equals its operand, so neither may be computed twice.
    def loss(w, key):
        return jnp.sin(jax.random.truncated_normal(key, w - 1, w + 1)).sum()

    w, mask = normal(20, 40), block_mask(range(0, 20, 2), range(1, 30), shape=(20, 40))
    options = {"xla_backend_optimization_level": 0, "xla_llvm_disable_expensive_passes": True}
    found, dense = (
        jax.jit(gradient, compiler_options=options)(w, jax.random.key(0))
        for gradient in (tfz.filter_grad(loss, trainable=mask), jax.grad(loss))
    )
    assert_close(found, np.where(mask, dense, 0))


@pytest.mark.default_codegen
def test_columns_of_a_bfloat16_constant_keep_their_bits_and_their_order_under_jit():
    x, columns = np.arange(24).reshape(4, 6).astype(jnp.bfloat16), np.array([1, 3, 4])
    w = jnp.eye(6, dtype=jnp.bfloat16)

    @jax.jit
    def run(params, rest):
        packed = tfz.partition(jnp.asarray(x), tfz.index[:, columns])[0].values
        pinned = tfz.pin(jnp.asarray(x)[:, columns], x[:, columns], tfz.index[0])
        return packed, pinned, tfz.combined(lambda w: x @ w)(params, rest)[:, columns]

    for found in run(*tfz.split(w, trainable=tfz.index[columns])):
        assert found.tolist() == x[:, columns].tolist()
