"""The gradient that skips frozen work equals the dense one, masked."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from backward import cases
from backward.cases import SHAPE, USES, X, assert_close, block_mask, loss_of, normal
from hypothesis import given
from hypothesis import strategies as st
from jax import lax
from strategies import examples

import treefreeze as tfz

W = normal(*SHAPE, seed=3)
LAST_LAYERS = block_mask([4, 5], None, None)
CROSSED = block_mask([0, 2, 5], [1, 2], [0, 3])


@pytest.mark.sample(4)
@pytest.mark.parametrize("name", USES)
def test_each_use_of_a_weight_gives_the_masked_dense_gradient(name):
    tolerance = 2e-3 if name == "cast" else 2e-5
    cases.assert_matches_dense(loss_of(USES[name]), W, LAST_LAYERS, CROSSED, tolerance=tolerance)


@examples(8)
@given(
    st.lists(st.sampled_from(sorted(USES.keys() - {"cast"})), min_size=2, max_size=2), cases.masks()
)
def test_any_block_of_a_weight_with_any_two_uses_gives_the_masked_dense_gradient(names, mask):
    cases.assert_matches_dense(lambda w: sum(loss_of(USES[name])(w) for name in names), W, mask)


@examples(8)
@given(
    st.lists(st.integers(-400, 400), min_size=1, max_size=9),
    st.sampled_from(["clip", "fill", "promise_in_bounds"]),
    st.sampled_from([np.s_[-3:], np.s_[::50], np.s_[1::2], np.s_[[0, 199]]]),
)
def test_any_indices_reach_the_rows_that_they_would_in_the_dense_gradient(ids, mode, rows):
    ids, mask = np.array([*ids, 0, 199, 199, -1]), np.zeros((200, 2), bool)
    mask[rows] = True
    loss = loss_of(lambda w: w.at[ids].get(mode=mode, fill_value=0))
    cases.assert_matches_dense(loss, normal(200, 2), mask)


@examples(8)
@given(st.sampled_from([(96,), (6, 16), (24, 4), (2, 3, 1, 16), (4, 6, 4)]), st.data())
def test_a_leaf_of_any_shape_can_be_reshaped_for_use(shape, data):
    loss = loss_of(lambda w: X @ w.reshape(SHAPE))
    cases.assert_matches_dense(loss, W.reshape(shape), data.draw(cases.masks(shape)))


def test_layers_too_scattered_for_a_loop_each_are_still_right():
    mask = block_mask(range(3, 36, 2), None, None, shape=(40, 4, 4))
    cases.assert_matches_dense(loss_of(cases.stack), normal(40, 4, 4), mask)


@pytest.mark.sample(1)
@pytest.mark.parametrize("reverse", [False, True])
def test_leaves_of_one_stack_can_train_different_layers_and_the_input_too(reverse):
    def loss(m):
        def layer(h, p):
            return jnp.tanh(h @ p[0] + p[1][None]) @ m["shared"], None

        return lax.scan(layer, m["x"], (m["w"], m["b"]), reverse=reverse)[0].sum()

    model = {"b": normal(6, 4), "shared": normal(4, 4), "w": W, "x": X}
    masks = {
        "b": block_mask([1, 2], [3], shape=(6, 4)),
        "shared": block_mask(None, [0], shape=(4, 4)),
        "w": LAST_LAYERS,
        "x": np.ones(X.shape, bool),
    }
    expected = jax.tree.map(lambda m, g: np.where(m, g, 0), masks, jax.jit(jax.grad(loss))(model))
    assert_close(jax.jit(tfz.filter_grad(loss, trainable=masks))(model), expected)


@pytest.mark.sample(1)
@pytest.mark.parametrize(
    "name",
    ["tied", "look-up, clipped", "look-up, filled", "custom_jvp", "scan, checkpoint", "cond"],
)
def test_an_outer_derivative_or_vmap_sees_the_masked_dense_gradient(name):
    def loss(w):
        return loss_of(USES[name])(w) ** 2  # the square ties each element to the others

    def outer(gradient):
        backward = jax.grad(lambda w: jnp.sum(gradient(w) ** 2))
        return jax.jit(lambda ws: jax.vmap(backward)(ws))(np.stack([W, -W]))

    expected = outer(lambda w: jnp.where(CROSSED, jax.grad(loss)(w), 0))
    assert np.asarray(expected)[:, ~CROSSED].any()
    assert_close(outer(tfz.filter_grad(loss, trainable=tfz.mask(CROSSED))), expected, 1e-4)


def test_nan_safe_repairs_the_skipping_gradient_too():
    def loss(w):
        h = X @ w
        return jnp.where(h > 0, jnp.sqrt(h), 0).sum()

    assert np.isnan(jax.jit(jax.grad(loss))(W)[CROSSED]).any()
    cases.assert_matches_dense(tfz.nan_safe(loss), W, CROSSED, LAST_LAYERS)
    assert np.isfinite(jax.jit(tfz.filter_grad(tfz.nan_safe(loss), trainable=CROSSED))(W)).all()


def test_a_nan_in_the_gradient_of_a_frozen_row_stays_out():
    loss = lambda w, scale: (w[np.array([0, 2, 1])] * scale).sum()  # noqa: E731
    gradient = jax.jit(tfz.filter_grad(loss, trainable=tfz.index[::2]))
    assert gradient(np.ones(4), np.array([2, 3, np.nan])).tolist() == [2, 0, 3, 0]


@pytest.mark.sample(2)
@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float64])
@pytest.mark.parametrize("name", ["look-up, clipped", "look-up, in a loop", "slices", "map"])
def test_other_dtypes_work_with_x64_and_strict_promotion(name, dtype):
    use = USES[name] if name != "map" else lambda w: lax.map(jnp.sin, w)
    with jax.enable_x64(), jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        w = jnp.asarray(W, dtype)
        tolerance = 2e-2 if dtype is jnp.bfloat16 else 1e-12
        cases.assert_matches_dense(lambda w: (use(w) ** 2).sum(), w, CROSSED, tolerance=tolerance)


def test_aux_results_and_python_numbers_pass_through():
    def loss(m):
        h = X @ m["w"] * m["scale"]
        return h.sum(), {"h": h, "label": "text", "depth": 6}

    trainable = tfz.path("scale") | tfz.index[-2:]
    gradient, aux = tfz.filter_jit(tfz.filter_grad(loss, has_aux=True, trainable=trainable))(
        {"scale": 2.0, "w": W}
    )
    assert (aux["label"], aux["depth"]) == ("text", 6)
    assert_close((aux["h"], gradient["scale"]), (2 * X @ W, (X @ W).sum()))


@pytest.mark.parametrize("outer", [lambda f: f, lambda f: lambda w: jax.jvp(f, (w,), (w,))[0]])
def test_outside_jit_the_loss_may_branch_on_values(outer):
    def loss(w):
        return (w**2).sum() if w[0] > 0 else w.sum()

    gradient = outer(tfz.filter_grad(loss, trainable=tfz.index[1:]))
    assert gradient(jnp.array([1.0, 2, 3])).tolist() == [0, 4, 6]
    assert gradient(jnp.array([-1.0, 2, 3])).tolist() == [0, 1, 1]


def on_backward(action):
    identity = jax.custom_vjp(lambda x: x)
    identity.defvjp(lambda x: (x, None), lambda _, g: (action(g),))
    return identity


@pytest.mark.sample(1)
@pytest.mark.parametrize("wrap", [lambda f: f, jax.checkpoint])
def test_callbacks_run_as_often_as_in_the_dense_gradient(wrap):
    seen = []

    def note(label, x):
        jax.debug.callback(lambda x: seen.append((label, round(float(x), 3))), x.sum())
        return x

    def layer(h, w):
        return cases.layer(on_backward(lambda g: note("backward", g))(note("forward", h)), w)

    def calls(gradient):
        seen.clear()
        jax.block_until_ready(jax.jit(gradient)(W))
        jax.effects_barrier()
        return sorted(seen)

    loss = loss_of(lambda w: cases.stack(w, wrap(layer)))
    expected = calls(jax.grad(loss))
    assert [label for label, _ in expected].count("backward") == 6
    assert calls(tfz.filter_grad(loss, trainable=LAST_LAYERS)) == expected


def test_error_if_still_checks_the_backward_steps_of_frozen_layers():
    @jax.custom_vjp
    def check(h, bad):
        return h

    check.defvjp(lambda h, bad: (h, bad), lambda bad, g: (eqx.error_if(g, bad, "alarm"), None))

    def loss(w):
        step = lambda h, inputs: (check(jnp.tanh(h @ inputs[0]), inputs[1]), None)  # noqa: E731
        return lax.scan(step, X, (w, np.arange(6) == 1))[0].sum()

    with pytest.raises(Exception, match="alarm"):
        jax.block_until_ready(jax.jit(tfz.filter_grad(loss, trainable=LAST_LAYERS))(W))


@pytest.mark.parametrize("rows", [np.s_[:2], np.s_[2:]])
def test_an_unsigned_index_too_large_for_int32_is_clipped_to_the_last_row(rows):
    def loss(w):
        huge = jnp.array([2**31 + 5], jnp.uint32)
        return jnp.take(w, huge, mode="clip").sum() + lax.dynamic_slice(w, huge, (1,)).sum()

    expected = np.zeros(4)
    expected[rows] = np.array([0, 0, 0, 2])[rows]
    gradient = jax.jit(tfz.filter_grad(loss, trainable=tfz.index[rows]))(np.ones(4))
    assert gradient.tolist() == expected.tolist()


def test_a_stack_may_return_keys():
    def loss(w, keys):
        def layer(h, inputs):
            return jnp.tanh(h @ inputs[0]), jax.random.fold_in(inputs[1], 1)

        h, keys = lax.scan(layer, X, (w, keys))
        return h.sum(), jax.random.key_data(keys)

    keys = jax.random.split(jax.random.key(0), len(W))
    gradient, aux = jax.jit(tfz.filter_grad(loss, trainable=LAST_LAYERS, has_aux=True))(W, keys)
    dense, expected = jax.grad(loss, has_aux=True)(W, keys)
    assert_close(gradient, np.where(LAST_LAYERS, dense, 0))
    assert aux.tolist() == expected.tolist()
