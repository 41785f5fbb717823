"""Sharded leaves get the same gradient, and no device is sent the whole array."""

import contextlib
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from backward import adapters, cases
from backward.cases import SHAPE, USES, X, assert_close, block_mask, loss_of, normal
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import treefreeze as tfz

MASKS = block_mask([3, 4, 5], None, None), block_mask([0, 5], None, [1, 3])


@pytest.fixture(params=[AxisType.Auto, AxisType.Explicit], ids=str)
def mesh(request):
    return jax.make_mesh((2, 2), ("data", "model"), (request.param,) * 2, devices=jax.devices()[:4])


def place(array, mesh, *spec):
    return jax.device_put(array, NamedSharding(mesh, P(*spec)))


def look_up(w, ids, mesh):
    sharding = NamedSharding(mesh, P("data")) if mesh.explicit_axes else None
    return w.at[ids].get(out_sharding=sharding)


@pytest.mark.sample(2)
@pytest.mark.parametrize("name", ["product", "masked", "unrolled", "scan, keys", "map"])
@pytest.mark.parametrize("context", [jax.set_mesh, contextlib.nullcontext])
def test_a_sharded_leaf_gets_the_masked_dense_gradient(name, context, mesh):
    use = USES[name]
    if name in ("unrolled", "scan, keys"):
        w = place(normal(*SHAPE), mesh, *([None, None, "model"] if mesh.auto_axes else []))
    else:
        w = place(normal(*SHAPE), mesh, None, None, "model")
    with context(mesh):
        cases.assert_matches_dense(loss_of(use), w, *MASKS)


@pytest.mark.sample("AxisType.Explicit-decay-grad")
@pytest.mark.parametrize(
    ("name", "transform"),
    [("scaled", cases.everything), ("decay", jax.grad), ("scan", jax.grad)],
)
def test_combined_equals_combine_on_a_sharded_leaf(name, transform, mesh):
    if name == "scan" and mesh.explicit_axes and jax.__version_info__ < (0, 9):
        pytest.skip("this JAX cannot type the plain loss, whose carry becomes sharded")
    with jax.set_mesh(mesh):
        w, loss = place(normal(*SHAPE), mesh, None, None, "model"), loss_of(USES[name])
        block = tfz.split(w, trainable=cases.BLOCKS[3])
        for halves in block, cases.adapted(w, *cases.ADAPTERS[1]):
            cases.assert_matches_combine(transform, loss, *halves)


@pytest.mark.sample(1)
@pytest.mark.parametrize("spec", [("model", None), (None, "model")])
def test_an_adapted_table_is_looked_up_and_multiplied_without_gathering_it(spec, mesh):
    table, ids = normal(512, 16), np.array([0, 511, 511, 64, -2, 7, 300, 448])

    def loss(w, ids):
        layout = NamedSharding(mesh, P("data")) if mesh.explicit_axes else None
        return jnp.sin(jnp.dot(look_up(w, ids, mesh), w.T, out_sharding=layout)).mean()

    with jax.set_mesh(mesh):
        args = (
            *cases.adapted(place(table, mesh, *spec), True, {"in_axis": 0}),
            place(ids, mesh, "data"),
        )
        ours, plain = (jax.jit(jax.grad(wrap(loss))) for wrap in (tfz.combined, cases.of_combine))
        assert_close(ours(*args), plain(*args))
        assert "f32[512,16]" not in ours.lower(*args).compile().as_text()


@pytest.mark.sample(2)
@pytest.mark.parametrize("rows", [np.s_[-3:], np.s_[::64], np.s_[::7]])
@pytest.mark.parametrize("spec", [("model", None), (None, "model")])
def test_rows_of_a_sharded_table_train_without_gathering_it(rows, spec, mesh):
    table, ids = normal(512, 16), np.array([0, 511, 511, 64, -2, 7, 300, 448])
    trained = np.zeros((512, 1), bool)
    trained[rows] = True
    expected = table - trained * jax.grad(lambda w: jnp.sin(w[ids]).sum())(table)
    with jax.set_mesh(mesh):
        w, batch = place(table, mesh, *spec), place(ids, mesh, "data")
        loss = lambda w, ids: jnp.sin(look_up(w, ids, mesh)).sum()  # noqa: E731
        trainer = tfz.Trainer(loss, w, optax.sgd(1.0), trainable=tfz.index[rows])
        program = trainer.lower(batch).compile().as_text()
        trainer.step(batch)
    assert not trainer.fallbacks
    assert "f32[512,16]" not in program
    assert not re.search(r"f32\[(256,16|512,8)\]\S* all-", program)
    assert trainer.model.sharding.is_equivalent_to(w.sharding, 2)
    assert_close(trainer.model, expected)


@pytest.mark.sample(1)
def test_a_sharding_constraint_is_no_obstacle(mesh):
    constrain = jax.reshard if mesh.explicit_axes else jax.lax.with_sharding_constraint
    loss = loss_of(lambda w: X @ constrain(w, NamedSharding(mesh, P("data", None, "model"))))
    with jax.set_mesh(mesh):
        w = place(normal(*SHAPE), mesh, "model")
        cases.assert_matches_dense(loss, w, *MASKS)
        trainer = tfz.Trainer(loss, w, optax.sgd(1.0), trainable=MASKS[0])
        trainer.lower()
    assert not trainer.fallbacks


@pytest.mark.sample(1)
def test_inside_shard_map_the_devices_gradients_are_summed(mesh):
    def loss(w, x, ids):
        h = jax.lax.scan(cases.layer, x, w)[0]
        return jnp.sin(h).sum() + jnp.sin(w[ids]).sum() + cases.triple_slope(w * x.sum()).sum()

    w, ids = normal(*SHAPE), np.array([0, 5, 5, 3])
    gradient = jax.shard_map(
        tfz.filter_grad(lambda *args: jax.lax.psum(loss(*args), "data"), trainable=MASKS[1]),
        mesh=mesh,
        in_specs=(P(), P("data"), P("data")),
        out_specs=P(),
    )
    found = jax.jit(gradient)(place(w, mesh), place(X, mesh, "data"), place(ids, mesh, "data"))
    assert_close(found, np.where(MASKS[1], jax.grad(loss)(w, X, ids), 0))


@pytest.mark.sample(1)
@pytest.mark.parametrize("name", ["dora", "rows", "add to rows"])
@pytest.mark.parametrize("spec", [("model",), (None, "model"), (None, None, "model")], ids=str)
def test_an_adapter_on_a_sharded_stack_has_the_gradient_of_combine(name, spec, mesh, caplog):
    def loss(w):
        layout = NamedSharding(mesh, P()) if mesh.explicit_axes else None
        return jnp.sin(jnp.einsum("bi,loi->lbo", X, w, out_sharding=layout)).sum()

    if name == "add to rows" and mesh.explicit_axes:
        pytest.skip("JAX cannot type this write without `out_sharding`")
    caplog.set_level("INFO", "treefreeze")
    with jax.set_mesh(mesh):
        halves = adapters.split(place(normal(*SHAPE), mesh, *spec), adapters.CHEAP[name])
        cases.assert_matches_combine(jax.grad, loss, *halves)
    assert not caplog.messages
