"""`filter_optimizer` trains the selected half as Optax would, and nothing else."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import strategies
from exact import COPIES, assert_close, assert_same_bits
from flax import nnx, serialization
from hypothesis import given
from strategies import examples

import treefreeze as tfz

pytestmark = strategies.BUILDS_SPECS

OPTIMIZERS = {
    "adamw": optax.adamw(0.1, weight_decay=0.5),
    "lion": optax.lion(0.1),
    "fromage": optax.fromage(0.1),
    "noisy_sgd": optax.noisy_sgd(0.1, key=0),
    "muon": optax.contrib.muon(0.1, weight_decay=0.5),
    "centralize": optax.chain(optax.centralize(), optax.sgd(0.1)),
    "momentum": optax.sgd(0.1, momentum=0.9),
    "clipped": optax.chain(optax.clip_by_global_norm(0.1), optax.sgd(1.0)),
    "adafactor": optax.adafactor(0.1, min_dim_size_to_factor=2),
    "sm3": optax.sm3(0.1),
    "lamb": optax.lamb(0.1),
    "lars": optax.lars(0.1, trust_coefficient=1.0),
}
# The last two rows of the table and the bias train. Adding zero would change much of the rest.
AWKWARD = np.array([[-0.0, 1e-40, np.nan]], np.float32)
ROWS = np.array([[0.5, -1.0, 2.0], [1.5, 0.25, -0.75]], np.float32)
MODEL = {
    "bias": jnp.array([1.0, -2.0]),
    "count": jnp.array(16777217),
    "encoder": jnp.asarray(AWKWARD),
    "table": jnp.concatenate([AWKWARD, ROWS]),
}
TRAINABLE = tfz.path("bias") | (tfz.path("table") & tfz.index[1:])


def loss(model):
    return jnp.sum(jnp.sin(model["table"][-2:]) * model["bias"][:, None])


def train(optimizer, model, gradient, apply=tfz.apply_updates, steps=3):
    @tfz.filter_jit
    def step(model, state):
        updates, state = optimizer.update(gradient(model), state, model)
        return apply(model, updates), state

    state = optimizer.init(model)
    for _ in range(steps):
        model, state = step(model, state)
    return model


@pytest.mark.sample(2)
@pytest.mark.parametrize("inner", OPTIMIZERS.values(), ids=OPTIMIZERS)
def test_training_matches_optax_on_a_model_that_is_split_by_hand(inner):
    by_hand = {"bias": MODEL["bias"], "table": jnp.asarray(ROWS)}
    expected = train(inner, by_hand, jax.grad(loss), optax.apply_updates)
    optimizer = tfz.filter_optimizer(inner, trainable=TRAINABLE)

    # Frozen gradients that are huge or NaN must not reach a norm or a mean.
    def gradient(model):
        def noisy(model):
            return loss(model) + jnp.sum(1e6 * model["encoder"] ** 2 + model["table"][:1] ** 2)

        return jax.grad(noisy, allow_int=True)(model)

    trained = train(optimizer, MODEL, gradient)
    assert_close({"bias": trained["bias"], "table": trained["table"][1:]}, expected)
    assert not np.allclose(expected["table"], ROWS)
    assert_same_bits(
        [trained["count"], trained["encoder"], trained["table"][:1]],
        [MODEL["count"], AWKWARD, AWKWARD],
    )


@pytest.mark.default_codegen
@pytest.mark.sample("adamw")
@pytest.mark.parametrize("inner", OPTIMIZERS.values(), ids=OPTIMIZERS)
@examples(3)
@given(case=strategies.trainings())
def test_frozen_bits_survive(inner, case):
    tree, specs, masks = case
    if inner is OPTIMIZERS["sm3"]:  # Optax's sm3 fails on a scalar
        specs = {**specs, "frozen": specs["frozen"] | tfz.leaf(lambda x: np.ndim(x) == 0)}
    gradient = tfz.filter_grad(strategies.coupled_loss)
    trained = train(tfz.filter_optimizer(inner, **specs), tree, gradient, steps=2)
    for old, new, mask in zip(jax.tree.leaves(tree), jax.tree.leaves(trained), masks, strict=True):
        if isinstance(old, jax.Array):
            assert_same_bits(np.asarray(new)[~mask], np.asarray(old)[~mask])
        elif not mask.any():
            assert np.array_equal(new, np.asarray(old, np.asarray(new).dtype))


def test_updates_are_none_where_the_gradient_is_and_otherwise_zero_where_frozen():
    optimizer = tfz.filter_optimizer(optax.sgd(1.0), frozen=tfz.path("b", "c") | tfz.index[0])
    model = {name: jnp.ones(2) for name in "abc"}
    updates, _ = optimizer.update({**model, "c": None}, optimizer.init(model))
    assert_close(updates, {"a": np.array([0, -1]), "b": np.zeros(2), "c": None})


def test_optax_apply_updates_works_after_jax_grad():
    optimizer = tfz.filter_optimizer(optax.adamw(0.1), trainable=TRAINABLE)
    gradient = jax.grad(loss, allow_int=True)
    theirs = train(optimizer, MODEL, gradient, optax.apply_updates)
    assert_close(theirs, train(optimizer, MODEL, gradient))
    assert theirs["count"] == 16777217


def test_keys_pass_through_a_step_with_jax_grad():
    model = {**MODEL, "key": jax.random.key(0)}
    optimizer = tfz.filter_optimizer(optax.sgd(0.1), trainable=TRAINABLE)
    assert_same_bits(train(optimizer, model, jax.grad(loss, allow_int=True))["key"], model["key"])


def test_state_for_eight_rows_of_a_table_is_as_small_as_the_rows():
    optimizer = tfz.filter_optimizer(optax.adam(1e-3), trainable=tfz.index[-8:])
    state = jax.eval_shape(optimizer.init, {"table": jax.ShapeDtypeStruct((50257, 768), "float32")})
    assert optax.tree.get(state, "mu")["table"].values.shape == (8, 768)
    assert sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(state)) < 60_000


def test_specs_are_resolved_once_by_init():
    optimizer = tfz.filter_optimizer(optax.sgd(1.0), trainable=tfz.mask(lambda w: w > 0))
    assert train(optimizer, jnp.array([0.5, -0.5]), jnp.ones_like).tolist() == [-2.5, -0.5]


def test_steps_compile_once_even_for_other_rows():
    traces = []

    @jax.jit
    def update(model, state):
        traces.append(None)
        return tfz.filter_optimizer(optax.adam(1.0)).update(model, state, model)

    for row in range(2):
        state = tfz.filter_optimizer(optax.adam(1.0), trainable=tfz.index[row]).init(ROWS)
        updates, _ = update(ROWS, update(ROWS, state)[1])
        assert np.flatnonzero(updates.any(axis=1)).tolist() == [row]
    assert len(traces) == 1


@pytest.mark.parametrize(
    "mask",
    [
        {"bias": False, "count": False, "encoder": True, "table": True},
        lambda half: jax.tree.map(lambda x: x.ndim > 1, half),
    ],
)
def test_inner_mask_has_the_structure_of_the_model(mask):
    inner = optax.adamw(1.0, weight_decay=0.5, mask=mask)
    optimizer = tfz.filter_optimizer(inner, trainable=TRAINABLE)
    trained = train(optimizer, MODEL, tfz.filter_grad(lambda _: 0.0), steps=1)
    assert_close([trained["bias"], trained["table"][1:]], [MODEL["bias"], ROWS / 2])


@pytest.mark.parametrize(
    ("gradient", "problem"),
    [
        ({**MODEL, "bias": None}, '(?s)None at "bias".*same `trainable`'),
        ({**MODEL, "bias": jnp.ones((2, 1))}, r'"bias" had shape \(2,\)'),
        ({**MODEL, "extra": jnp.ones(2)}, '"extra"'),
        (tfz.filter(MODEL, TRAINABLE), "not halves"),
        ((jnp.zeros(()), MODEL), "do not match"),
    ],
)
def test_gradient_that_does_not_fit_is_an_error(gradient, problem):
    optimizer = tfz.filter_optimizer(optax.sgd(0.1), trainable=TRAINABLE)
    with pytest.raises(tfz.SelectionError, match=problem):
        optimizer.update(gradient, optimizer.init(MODEL), MODEL)


def test_what_is_no_optimiser_or_no_state_of_ours_is_refused():
    with pytest.raises(TypeError, match="optax"):
        tfz.filter_optimizer(optax.adam)
    with pytest.raises(TypeError, match="`init`"):
        tfz.filter_optimizer(optax.adam(0.1)).update(ROWS, optax.adam(0.1).init(ROWS))


@pytest.mark.parametrize("with_params", [False, True])
def test_gradient_may_have_one_hole_for_a_frozen_subtree(with_params):
    model = {"encoder": {"w": jnp.ones(2)}, "head": jnp.ones(2)}
    optimizer = tfz.filter_optimizer(optax.sgd(1.0, momentum=0.9), frozen="encoder")
    gradient = {**model, "encoder": None}
    updates, _ = optimizer.update(gradient, optimizer.init(model), model if with_params else None)
    assert_close(updates, {"encoder": None, "head": -jnp.ones(2)})


@pytest.mark.parametrize("filter_first", [False, True])
def test_model_may_be_filtered_for_init_or_for_update_alone(filter_first):
    model = [eqx.nn.MLP(2, 2, 2, 1, key=jax.random.key(0)), eqx.nn.Dropout()]
    models = [model, eqx.filter(model, eqx.is_array)]
    optimizer = tfz.filter_optimizer(optax.adamw(1.0, weight_decay=1.0))
    gradient = tfz.filter_grad(lambda _: 0.0)(model)
    updates, _ = optimizer.update(
        gradient, optimizer.init(models[filter_first]), models[not filter_first]
    )
    assert_close(updates, jax.tree.map(jnp.negative, models[1]))


def test_lbfgs_reaches_the_constrained_minimum():
    def bowl(model, centre):
        return jnp.sum((jnp.cumsum(model["w"]) - centre) ** model["power"])

    specs = {"frozen": tfz.index[0]}
    optimizer = tfz.filter_optimizer(optax.lbfgs(), **specs)

    @tfz.filter_jit
    def step(model, state):
        value, grad = tfz.filter_value_and_grad(bowl, **specs)(model, 5.0)
        updates, state = optimizer.update(
            grad, state, model, value=value, grad=grad, value_fn=bowl, centre=5.0
        )
        return tfz.apply_updates(model, updates), state

    model = {"power": 2, "w": jnp.ones(3)}
    state = optimizer.init(model)
    for _ in range(8):
        model, state = step(model, state)
    assert model["w"][0] == 1
    assert_close(model["w"], np.array([1, 4, 0]), 1e-3)


@pytest.mark.parametrize(
    "inner",
    [
        optax.polyak_sgd(),
        optax.chain(optax.sgd(0.1), optax.contrib.reduce_on_plateau()),
        optax.chain(optax.sgd(9.0), optax.scale_by_backtracking_linesearch(9, store_grad=True)),
    ],
    ids=["polyak", "plateau", "backtracking"],
)
def test_value_grad_and_value_fn_are_passed_on(inner):
    def first_update(optimizer, model):
        def bowl(model):
            return jnp.sum(model[-2:] ** 2)

        value, grad = jax.value_and_grad(bowl)(model)
        extra = {"value": value, "grad": grad, "value_fn": bowl}
        return optimizer.update(grad, optimizer.init(model), model, **extra)[0]

    optimizer = tfz.filter_optimizer(inner, frozen=tfz.index[0])
    updates = jax.jit(first_update, static_argnums=0)(optimizer, MODEL["table"])
    assert_close(updates[1:], jax.jit(first_update, static_argnums=0)(inner, ROWS))


@pytest.mark.parametrize(
    "wrap",
    [
        lambda filtered: filtered(optax.MultiSteps(optax.sgd(0.5), 2)),
        lambda filtered: optax.MultiSteps(filtered(optax.sgd(0.5)), 2),
        lambda filtered: optax.apply_if_finite(filtered(optax.sgd(0.25)), 1),
        lambda filtered: optax.chain(filtered(optax.sgd(1.0)), optax.scale(0.25)),
        lambda filtered: filtered(optax.inject_hyperparams(optax.sgd)(0.25)),
        lambda filtered: filtered(filtered(optax.sgd(0.25)), tfz.is_array),
    ],
)
def test_optimiser_composes_with_the_wrappers_of_optax(wrap):
    def filtered(inner, trainable=tfz.index[1:]):
        return tfz.filter_optimizer(inner, trainable=trainable)

    assert train(wrap(filtered), jnp.zeros(3), jnp.ones_like, steps=4).tolist() == [0, -1, -1]


@pytest.mark.parametrize("duplicate", COPIES.values(), ids=COPIES)
def test_copy_of_the_state_goes_on_identically(duplicate):
    optimizer = tfz.filter_optimizer(optax.adam(0.1), trainable=TRAINABLE)
    gradient = tfz.filter_grad(loss)(MODEL)
    _, state = optimizer.update(gradient, optimizer.init(MODEL))
    assert_same_bits(
        optimizer.update(gradient, duplicate(state)), optimizer.update(gradient, state)
    )


@pytest.mark.filterwarnings("ignore:.*holds no float32 masters")
def test_bfloat16_stays_bfloat16_and_complex_gradients_are_not_conjugated():
    model = [jnp.ones(2, jnp.bfloat16), jnp.ones(2, jnp.complex64)]
    optimizer = tfz.filter_optimizer(optax.sgd(1.0), frozen=tfz.index[0])
    trained = train(optimizer, model, lambda _: [jnp.ones(2), jnp.full(2, 1j)], steps=1)
    assert_same_bits(trained, [jnp.array([1, 0], jnp.bfloat16), jnp.array([1, 1 - 1j])])


@pytest.mark.filterwarnings("ignore:.*holds no float32 masters")
@pytest.mark.parametrize("x64", [False, True])
def test_a_whole_step_runs_with_strict_promotion(x64):
    def mixed_loss(model, mask):
        held = tfz.pin(tfz.stop_gradient(model, tfz.path("narrow") & mask), 0, "count")
        vector, unravel = tfz.ravel(held, frozen=tfz.path("table") & tfz.index[0])
        return jnp.sum(tfz.ravel(unravel(vector))[0] ** 2) / 2

    with (
        jax.enable_x64(x64),
        jax.numpy_dtype_promotion("strict"),
        jax.numpy_rank_promotion("raise"),
    ):
        table = jnp.full((2, 3), 0.1)
        model = {"count": jnp.array(1), "narrow": jnp.ones((2, 3), jnp.bfloat16), "table": table}
        frozen = tfz.path("table") & tfz.index[[0, 1], [0, 1]]
        optimizer = tfz.filter_optimizer(optax.sgd(1.0), frozen=frozen)
        gradient = jax.grad(mixed_loss, allow_int=True)
        trained = train(optimizer, model, lambda m: gradient(m, jnp.arange(3) > 0), steps=1)
        tfz.assert_frozen(model, trained, frozen | "count")
    assert_same_bits(trained["narrow"], jnp.array([[0, 1, 1]] * 2, jnp.bfloat16))
    assert_same_bits(trained["table"], np.eye(2, 3, dtype=table.dtype) * np.asarray(table))
    assert table.dtype == (np.float64 if x64 else np.float32)


@pytest.mark.parametrize("copy", COPIES.values(), ids=COPIES)
def test_a_copied_state_of_an_equinox_module_goes_on_as_the_original(copy):
    model = eqx.nn.MLP(2, "scalar", 3, depth=1, key=jax.random.key(0))
    grads = eqx.filter_grad(lambda m: m(jnp.ones(2)))(model)
    optimizer = tfz.filter_optimizer(optax.adamw(0.1), frozen=tfz.index[0])
    _, state = optimizer.update(grads, optimizer.init(model), model)
    assert eqx.tree_equal(*(optimizer.update(grads, s, model) for s in (state, copy(state))))


def test_a_narrow_leaf_gets_one_warning_that_points_to_masters():
    optimizer, model = tfz.filter_optimizer(optax.adam(1e-3)), {"w": jnp.ones(4, jnp.bfloat16)}
    with pytest.warns(UserWarning, match='"w" will train in bfloat16.*`split` or `Trainer`'):
        optimizer.init(model)
    optimizer.update(model, optimizer.init(model))
    tfz.filter_optimizer(optax.adam(1e-3), frozen="w").init({**model, "v": jnp.ones(1)})


@pytest.mark.parametrize("wrap", [jax.jit, lambda fun: fun], ids=["jit", "eager"])
def test_a_chain_of_two_for_different_parts_points_to_groups(wrap):
    model = {"a": jnp.ones(2), "b": jnp.ones(2)}

    def chain(*specs):
        optimizer = optax.chain(*(tfz.filter_optimizer(optax.sgd(1.0), trainable=s) for s in specs))
        return wrap(optimizer.update)(model, optimizer.init(model))[0]

    with pytest.warns(UserWarning, match="groups"):
        chain("a", "b")
    assert chain("a", "a")["a"].tolist() == [1, 1]


def test_nnx_optimizer_drives_it():
    model = nnx.Linear(2, 2, kernel_init=nnx.initializers.ones, rngs=nnx.Rngs(0))
    inner = tfz.filter_optimizer(optax.adam(0.5), trainable=tfz.path("kernel") & tfz.index[0])
    optimizer = nnx.Optimizer(model, inner, wrt=nnx.Param)

    @nnx.jit
    def step(model, optimizer):
        optimizer.update(model, nnx.grad(lambda m: m(jnp.ones(2)).sum())(model))

    step(model, optimizer), step(model, optimizer)
    np.testing.assert_allclose(model.kernel[...], [[0, 0], [1, 1]], atol=1e-4)
    assert model.bias[...].tolist() == [0, 0]


@pytest.mark.parametrize(
    "inner", [optax.adam(0.1), tfz.groups({tfz.index[0]: optax.adam(0.1), True: optax.lion(0.1)})]
)
def test_flax_serialises_the_state(inner):
    model = {"a": jnp.ones((3, 2)), "b": jnp.ones((2, 2)), "c": jnp.ones(2)}
    trainable = (tfz.path("a") & tfz.index[[0, 2]]) | (tfz.path("b") & tfz.index[[0, 1], [1, 0]])
    optimizer = tfz.filter_optimizer(inner, trainable=trainable)
    _, state = optimizer.update(model, optimizer.init(model), model)
    restored = serialization.from_bytes(optimizer.init(model), serialization.to_bytes(state))
    assert_same_bits(
        optimizer.update(model, restored, model), optimizer.update(model, state, model)
    )
