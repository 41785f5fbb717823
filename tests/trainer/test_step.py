"""`Trainer.step` against plain JAX and Optax on a model that is split by hand."""

import gc
import weakref

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import treefreeze as tfz

X = np.linspace(-1, 1, 12, dtype=np.float32).reshape(3, 4)
ROWS = tfz.path("bias") | (tfz.path("table") & tfz.index[[1, 3]])


def make_model():
    table = jax.random.normal(jax.random.key(0), (5, 4))
    return {"act": jnp.tanh, "bias": jnp.ones(5), "depth": 2, "scale": jnp.ones(4), "table": table}


def loss(model, x):
    out = model["act"]((x * model["scale"]) @ model["table"].T + model["bias"])
    return sum(jnp.mean(out**2) for _ in range(model["depth"]))


OPTIMIZERS = {
    "adamw": optax.adamw(0.05, weight_decay=0.1),
    "clipped": optax.chain(optax.clip_by_global_norm(0.01), optax.sgd(1.0, momentum=0.9)),
    "lamb": optax.lamb(0.05),
    "lbfgs": optax.lbfgs(),
    "backtracking": optax.chain(optax.sgd(1.0), optax.scale_by_backtracking_linesearch(5)),
    "polyak": optax.polyak_sgd(0.5),
    "plateau": optax.chain(optax.sgd(5.0), optax.contrib.reduce_on_plateau(patience=1)),
}


@pytest.mark.sample(1)
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_training_equals_optax_on_a_hand_split_model(name):
    model, optimizer = make_model(), optax.with_extra_args_support(OPTIMIZERS[name])
    rows = np.array([1, 3])

    def split_loss(p):
        return loss({**model, "bias": p[0], "table": model["table"].at[rows].set(p[1])}, X)

    @jax.jit
    def by_hand(p, state):
        value, grad = jax.value_and_grad(split_loss)(p)
        extras = {"value": value, "grad": grad, "value_fn": split_loss}
        updates, state = optimizer.update(grad, state, p, **extras)
        return optax.apply_updates(p, updates), state, value

    params = model["bias"], model["table"][rows]
    state = optimizer.init(params)
    trainer = tfz.Trainer(loss, model, OPTIMIZERS[name], trainable=ROWS)
    for _ in range(3):
        params, state, value = by_hand(params, state)
        np.testing.assert_allclose(trainer.step(X), value, rtol=1e-3, atol=1e-6)
    np.testing.assert_allclose(trainer.model["table"][rows], params[1], rtol=1e-3, atol=1e-5)
    assert trainer.model["table"][::2].tobytes() == model["table"][::2].tobytes()
    assert trainer.model["scale"] is model["scale"]
    assert trainer.steps == 3


def test_a_float_trains_to_zero_beside_an_int_in_one_compilation():
    traces = []

    def loss(p):
        traces.append(1)
        return p["c"] ** 2 * p["d"] + p["weak"] ** 2

    trainer = tfz.Trainer(loss, {"c": 2.0, "d": 1, "weak": jnp.asarray(1.0)}, optax.adam(0.1))
    trainer.fit(steps=300, progress=False)
    assert abs(trainer.model["c"]) < 1e-4
    assert type(trainer.model["d"]) is int
    assert len(traces) == 1


@pytest.mark.default_codegen
@pytest.mark.sample(3)
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16", "float64"])
@pytest.mark.parametrize("spec", [tfz.index[0], tfz.index[:, ::2], tfz.index[[0, 1], [0, 2]]])
def test_awkward_frozen_values_keep_their_bits_and_dtype(dtype, spec):
    table = np.array([[1, 2, 3], [4, -0.0, 5], [6, np.nan, 7], [8, 1e-40, 9], [1, 0.1, 1]])
    table = table.astype(jnp.dtype(dtype))
    table = table if dtype == "float64" else jnp.asarray(table)
    trainer = tfz.Trainer(
        lambda t: jnp.sum(t[0].astype("float32") ** 2),
        table,
        optax.adamw(0.5, eps=1e-3),
        trainable=spec,
    )
    trainer.fit(steps=2, progress=False)
    assert trainer.model.dtype == table.dtype
    assert trainer.model[0, 0] < 0.5
    assert np.asarray(trainer.model)[1:, 1].tobytes() == np.asarray(table)[1:, 1].tobytes()


def test_complex_parameters_descend():
    trainer = tfz.Trainer(lambda z: jnp.abs(z) ** 2, jnp.array(1 + 1j), optax.sgd(0.25))
    trainer.step()
    np.testing.assert_allclose(trainer.model, 0.5 + 0.5j, rtol=1e-6)


def test_arrays_that_were_passed_in_or_handed_out_stay_intact():
    def stateful(model, state, x):
        new = {"seen": state["seen"] + 1}
        return loss(model, x), (new, (model["table"], new["seen"], state["seen"], model["scale"]))

    model, state = make_model(), {"seen": jnp.zeros(())}
    trainer = tfz.Trainer(
        stateful, model, optax.adam(0.1), trainable=ROWS, state=state, has_aux=True
    )
    held = [model, state]
    copies = [jax.tree.map(lambda x: np.array(x) if eqx.is_array(x) else x, held)]
    for _ in range(3):
        handed = [trainer.step(X), trainer.model, trainer.state, trainer.opt_state]
        held.append(handed)
        copies.append(jax.tree.map(lambda x: np.array(x) if eqx.is_array(x) else x, handed))
        trainer.step(X)
    for array, copy in zip(jax.tree.leaves(held), jax.tree.leaves(copies), strict=True):
        np.testing.assert_array_equal(array, copy)


def test_one_array_in_two_places_is_two_parameters():
    w = jnp.ones(2)
    trainer = tfz.Trainer(lambda p: jnp.sum(p[0] + 2 * p[1]), [w, w], optax.sgd(1.0))
    trainer.step()
    np.testing.assert_array_equal(trainer.model, [[0, 0], [-1, -1]])


@pytest.mark.default_codegen
def test_steps_reuse_their_buffers():
    trainer = tfz.Trainer(loss, make_model(), optax.adam(0.1), trainable=ROWS)
    memory = trainer.lower(X).compile().memory_analysis()
    assert memory.alias_size_in_bytes >= 4 * 3 * (8 + 5)  # the trained values and two moments
    trainer.step(X)
    gc.collect()
    before = len(jax.live_arrays())
    for _ in range(50):
        trainer.step(X)
    assert trainer.skipped == 0  # waits for the steps that are on their way
    assert len(jax.live_arrays()) <= before


def test_a_dropped_trainer_frees_the_model():
    model = make_model()
    trainer = tfz.Trainer(loss, model, optax.adam(0.1), trainable=ROWS)
    trainer.step(X)
    arrays = [weakref.ref(model[name]) for name in ("scale", "table")]
    del trainer, model
    gc.collect()
    assert [array() for array in arrays] == [None, None]


def test_a_step_that_fails_before_it_runs_leaves_the_trainer_usable():
    trainer, twin = (tfz.Trainer(loss, make_model(), optax.adam(0.1)) for _ in range(2))
    trainer.step(X), twin.step(X)
    with pytest.raises((TypeError, ValueError), match="shapes"):
        trainer.step(X[:, :3])
    assert trainer.step(X) == twin.step(X)
    assert trainer.steps == 2


def checked(model, x):
    return loss(model, eqx.error_if(x, jnp.isnan(x).any(), "a NaN in the batch"))


def test_without_donation_a_run_time_error_leaves_the_trainer_usable():
    trainer = tfz.Trainer(checked, make_model(), optax.adam(0.1), donate=False)
    twin = tfz.Trainer(loss, make_model(), optax.adam(0.1))
    trainer.step(X), twin.step(X)
    with pytest.raises((RuntimeError, ValueError), match="a NaN in the batch"):
        trainer.step(X * np.nan)
    np.testing.assert_allclose(trainer.step(X), twin.step(X), rtol=1e-6)


def test_with_donation_a_run_time_error_says_to_restore(tmp_path):
    trainer = tfz.Trainer(checked, make_model(), optax.adam(0.1), trainable=ROWS)
    trainer.step(X)
    trainer.save(tmp_path / "run")
    expected = trainer.step(X)
    with pytest.raises(RuntimeError, match=r"(?s)a NaN in the batch.*restore"):
        trainer.step(X * np.nan)
    for use in (lambda: trainer.step(X), lambda: trainer.model, trainer.reselect):
        with pytest.raises(RuntimeError, match="restore"):
            use()
    with pytest.raises(RuntimeError, match="restore"):
        trainer.save(tmp_path / "run")
    trainer.restore(tmp_path / "run")
    assert trainer.step(X) == expected


def test_a_changing_python_argument_is_named_and_can_be_traced():
    traces = []

    def weighted(w, weight):
        traces.append(1)
        return weight * w**2

    trainer = tfz.Trainer(weighted, 1.0, optax.sgd(0.0))
    with pytest.warns(UserWarning, match='trace="weight"'):
        trainer.fit([0.1 * i for i in range(10)], progress=False)
    traces.clear()
    trainer = tfz.Trainer(weighted, 1.0, optax.sgd(0.0), trace="weight")
    assert trainer.fit([1.0, 2.0, 3.0], progress=False).tolist() == [1, 2, 3]
    assert len(traces) == 1


def test_aux_may_hold_anything_and_keywords_reach_the_loss():
    def labelled(w, *, label):
        return w**2, {"label": label, "twice": 2 * w}

    value, aux = tfz.Trainer(labelled, 3.0, optax.sgd(0.1), has_aux=True).step(label="train")
    assert (value, aux) == (9, {"label": "train", "twice": 6})


def test_a_module_can_be_the_loss():
    class Distance(eqx.Module):
        target: jax.Array

        def __call__(self, w):
            return jnp.sum((w - self.target) ** 2)

    trainer = tfz.Trainer(Distance(jnp.arange(2.0)), jnp.zeros(2), optax.sgd(0.5))
    trainer.step()
    assert trainer.model.tolist() == [0, 1]


def test_the_optimiser_sees_the_structure_of_the_model():
    decay = optax.adamw(1.0, weight_decay=0.5, mask={"a": True, "b": False, "c": True})
    model = {name: jnp.ones(2) for name in "abc"}
    trainer = tfz.Trainer(
        lambda m: 0 * m["a"].sum(), model, decay, frozen=tfz.path("c") & tfz.index[0]
    )
    trainer.step()
    expected = {"a": [0.5, 0.5], "b": [1, 1], "c": [1, 0.5]}
    assert jax.tree.map(lambda x: x.tolist(), trainer.model) == expected


@pytest.mark.parametrize(
    ("loss", "options", "message"),
    [
        (lambda w: (w, 1), {}, "has_aux=True"),
        (lambda w: jnp.ones(2) * w, {}, r"scalar, not float32\[2\]"),
        (lambda w: w, {"has_aux": True}, r"\(value, aux\)"),
        (lambda w, s: w, {"state": 0}, r"\(value, new_state\)"),
        (lambda w, s: (w, s), {"state": 0, "has_aux": True}, r"\(new_state, aux\)"),
        (lambda w, s: (w, {"n": jnp.ones(2)}), {"state": {"n": 0}}, '"n" was int32'),
        (lambda w, s: (w, {"m": 1}), {"state": {"n": 0}}, 'lacks "n"'),
    ],
)
def test_a_loss_that_returns_the_wrong_thing_is_told_what_to_return(loss, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        tfz.Trainer(loss, 1.0, optax.sgd(0.1), **options).step()


def test_step_refuses_to_be_traced():
    trainer = tfz.Trainer(loss, make_model(), optax.adam(0.1))
    for _ in range(2):
        with pytest.raises(TypeError, match="outside `jit`"):
            jax.jit(trainer.step)(X)
        trainer.step(X)
    assert trainer.steps == 2


def test_it_runs_with_x64_and_strict_promotion():
    with jax.enable_x64(), jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        model = {"a": jnp.ones((2, 2)), "b": jnp.ones(2, "float32")}

        def loss(m):
            return m["a"].sum() * 1e-12 + m["b"].sum().astype("float64")

        trainer = tfz.Trainer(loss, model, optax.sgd(1.0), frozen=tfz.index[0])
        trainer.step()
        assert trainer.model["a"].tolist() == [[1, 1], [1 - 1e-12, 1 - 1e-12]]
        assert trainer.model["b"].tolist() == [1, 0]
