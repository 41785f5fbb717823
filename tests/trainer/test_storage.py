"""A trainer stores some arrays in another form between steps, and nobody can tell."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from exact import assert_close
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import treefreeze as tfz

SHAPES = [(), (3,), (2, 5), (1, 1), (0,), (40, 40)] * 3


def make_model():
    rng = np.random.default_rng(0)
    return [jnp.asarray(rng.normal(size=shape), jnp.float32) for shape in SHAPES]


def loss(model, x):
    return sum(jnp.sum((leaf - x.mean()) ** 2) for leaf in model)


def assert_same(actual, expected):
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for a, e in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(a, e, rtol=1e-5, atol=1e-6, strict=True)


@pytest.mark.sample(0)
def test_many_small_moments_share_buffers_and_read_back_as_optax_has_them():
    model, optimizer, x = make_model(), optax.adam(0.1), jnp.arange(8.0)
    trainer, state = tfz.Trainer(loss, model, optimizer), optimizer.init(model)
    assert len(jax.tree.leaves(trainer.lower(x).args_info)) < 2 * len(model)

    @jax.jit
    def by_hand(model, state):
        updates, state = optimizer.update(jax.grad(loss)(model, x), state)
        return optax.apply_updates(model, updates), state

    # The sharded batch moves the run onto a mesh, where nothing is bundled.
    mesh = Mesh(np.array(jax.devices()), ("data",))
    sharded = jax.device_put(jnp.tile(x, 2), NamedSharding(mesh, PartitionSpec("data")))
    seen = []
    for batch in (x, x, sharded, x, sharded):
        trainer.step(batch)
        model, state = by_hand(model, state)
        seen.append(((trainer.model, trainer.opt_state), (model, state)))
    for actual, expected in seen:
        assert_same(actual, expected)


@pytest.mark.sample(0)
@pytest.mark.default_codegen
def test_a_run_with_bundles_is_restored_and_reselected_bit_for_bit(tmp_path):
    x = jnp.arange(8.0)
    first, second = (tfz.Trainer(loss, make_model(), optax.adam(0.1)) for _ in range(2))
    first.fit([x] * 2, progress=False)
    first.save(tmp_path / "run")
    second.restore(tmp_path / "run")
    second.reselect(frozen=["0", "1", "2"])
    for trainer in (first, second):
        trainer.fit([x] * 2, progress=False)
    assert [a.tobytes() for a in first.model[3:]] == [a.tobytes() for a in second.model[3:]]


@pytest.mark.default_codegen
@pytest.mark.sample(2)
@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16, jnp.float32])
@pytest.mark.parametrize("rows", [np.s_[-2:], np.array([7, 1999])])
def test_rows_train_in_place_even_if_no_gradient_depends_on_reading_them(dtype, rows):
    bits = np.full((2000, 64), 0x7FA5, np.uint16)  # a NaN with a payload, in each dtype
    bits[rows] = 0
    table, ids = jnp.asarray(bits.view(dtype)), jnp.arange(2000)[rows]
    loss = lambda table, ids: table[ids].astype(jnp.float32).sum()  # noqa: E731
    trainer = tfz.Trainer(loss, table, optax.sgd(0.25), trainable=tfz.index[rows])
    assert trainer.lower(ids).compile().memory_analysis().temp_size_in_bytes < table.nbytes / 10
    trainer.fit([ids] * 3, progress=False)
    bits.view(dtype)[rows] = -0.75
    assert trainer.model.dtype == dtype
    assert trainer.model.tobytes() == bits.tobytes()


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float32])
def test_a_partly_trained_array_is_read_saved_and_restored_with_its_last_update(dtype, tmp_path):
    device = jax.devices()[3]
    table = jax.device_put(jnp.zeros((4, 2), dtype), device)
    trainer = tfz.Trainer(lambda w: w.sum(), table, optax.sgd(1.0), trainable=tfz.index[1])
    trainer.step()
    trainer.save(tmp_path / "run")
    trainer.step()
    read = trainer.model
    assert trainer.model is read
    trainer.step()
    trainer.restore(tmp_path / "run")
    assert trainer.model.devices() == {device}
    assert [w[:, 0].tolist() for w in (table, trainer.model, read)] == [
        [0, -n, 0, 0] for n in range(3)
    ]


def test_a_trace_may_read_the_trainer_but_not_step_it_and_does_it_no_harm():
    x, trainable = jnp.arange(8.0), ~(tfz.path("2") & tfz.index[0])
    trainer, twin = (
        tfz.Trainer(loss, make_model(), optax.adam(0.1), trainable=trainable) for _ in "ab"
    )
    for _ in range(2):
        with pytest.raises(TypeError, match="outside `jit`"):
            jax.jit(lambda: trainer.step(x))()
        assert trainer.step(x) == twin.step(x)
        read = jax.jit(lambda: (trainer.model, trainer.opt_state))()
        assert_same(read, (twin.model, twin.opt_state))


def test_a_line_search_works_on_part_of_a_bfloat16_array():
    def distance(w):
        return jnp.sum((w.astype(jnp.float32) - 1) ** 2)

    start = jnp.zeros((3, 2), jnp.bfloat16)
    trainer = tfz.Trainer(distance, start, optax.lbfgs(), trainable=tfz.index[1])
    trainer.fit(steps=2, progress=False)
    np.testing.assert_allclose(np.float32(trainer.model[:, 0]), [0, 1, 0], atol=0.01)


JOINED = {
    "adamw": lambda: optax.adamw(0.1, mask=lambda p: [x.ndim > 1 for x in p]),
    "clipped": lambda: optax.chain(optax.clip_by_global_norm(0.5), optax.lion(0.1)),
    "norms": lambda: optax.lamb(0.1),
    "rates": lambda: optax.partition({i: optax.sgd(i / 10, 0.5) for i in range(2)}, [0, 1] * 8),
    "scaled": lambda: optax.stateless(lambda grads, _: [-i / 9 * g for i, g in enumerate(grads)]),
    "accumulated": lambda: optax.MultiSteps(optax.rmsprop(0.1), 2),
}


@pytest.mark.default_codegen
@pytest.mark.sample("adamw")
@pytest.mark.parametrize("name", JOINED)
def test_an_update_of_whole_bundles_equals_that_of_each_array(name):
    def loss(model):
        return sum(jnp.sum(jnp.sin(i + w)) for i, w in enumerate(model))

    rng, optimizer = np.random.default_rng(0), JOINED[name]()
    model = [jnp.float32(rng.normal(size=shape)) for shape in [(), (3,), (1,), (2, 2)] * 4]
    trainer, state = tfz.Trainer(loss, model, optimizer), optimizer.init(model)

    @jax.jit
    def step(model, state):
        updates, state = optimizer.update(jax.grad(loss)(model), state, model)
        return optax.apply_updates(model, updates), state

    for _ in range(3):
        trainer.step()
        model, state = step(model, state)
    assert_close((trainer.model, trainer.opt_state), (model, state))


@pytest.mark.parametrize("size", [2, 2**16], ids=["bundled", "large"])
def test_an_optimiser_prints_once_in_each_step(size):
    seen = []

    def noisy(grads, _):
        jax.debug.callback(seen.append, grads[0][0])
        return grads

    model = [jnp.ones(size)] * 8
    tfz.Trainer(lambda m: sum(m).sum(), model, optax.stateless(noisy)).fit(steps=2, progress=False)
    jax.effects_barrier()
    assert seen == [1, 1]
