"""Sharded leaves keep their shardings, on Auto and on Explicit mesh axes."""

import contextlib
import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType, NamedSharding

import treefreeze as tfz

HOST = np.arange(64 * 16, dtype=np.float32).reshape(64, 16) / 1024
KEYS = {
    "rows": np.s_[-3:],
    "rows-that-divide": np.s_[8:16],
    "columns": np.s_[:, [1, 9]],
    "points": np.s_[[0, 20, 63], [1, 9, 4]],
}
MESHES = {
    "auto": (AxisType.Auto, False),
    "explicit": (AxisType.Explicit, False),
    "explicit-and-set": (AxisType.Explicit, True),
}


@pytest.fixture(params=MESHES.values(), ids=MESHES)
def table(request):
    kind, is_set = request.param
    mesh = jax.make_mesh((4, 2), ("x", "y"), axis_types=(kind, kind))
    with jax.set_mesh(mesh) if is_set else contextlib.nullcontext():
        yield jax.device_put(HOST, NamedSharding(mesh, jax.P("x", "y")))


def round_trip(table, spec):
    selected, rest = tfz.partition(table, spec)
    return tfz.combine(jax.tree.map(jnp.negative, selected), rest)


def through_ravel(table, spec):
    vector, unravel = tfz.ravel(table, trainable=spec)
    return unravel(-vector)


def through_pin(table, spec):
    return tfz.pin(table, -table, spec)


def energy(table):
    return jnp.sum(table * table)


def through_stop_gradient(table, spec):
    return table - jax.grad(lambda t: energy(tfz.stop_gradient(t, ~spec)))(table)


def through_filter_grad(table, spec):
    return tfz.apply_updates(table, -tfz.filter_grad(energy, trainable=spec)(table))


def through_optimizer(table, spec):
    optimizer = tfz.filter_optimizer(optax.sgd(1.0, momentum=0.9), trainable=spec)
    updates, _ = optimizer.update(jax.grad(energy)(table), optimizer.init(table), table)
    return tfz.apply_updates(table, updates)


# Each of these negates the selected part.
ROUTES = [
    round_trip,
    through_ravel,
    through_pin,
    through_stop_gradient,
    through_filter_grad,
    through_optimizer,
]


def largest_gather(compiled):
    shapes = re.findall(r"\[([\d,]+)\]\S* all-gather", compiled.as_text())
    return max((math.prod(map(int, shape.split(","))) for shape in shapes), default=0)


def test_the_detector_sees_an_all_gather(table):
    replicate = jax.jit(jnp.negative, out_shardings=table.sharding.update(spec=jax.P()))
    assert largest_gather(replicate.lower(table).compile()) == table.size


@pytest.mark.sample("auto-rows", "explicit-points")
@pytest.mark.parametrize("key", KEYS.values(), ids=KEYS)
def test_result_keeps_the_sharding_and_the_table_is_never_gathered(table, key):
    def routes(table, routes=ROUTES):
        return {route.__name__: route(table, tfz.index[key]) for route in routes}

    # Outside `jit`, jax.grad itself needs an Explicit mesh to be set.
    has_grad = table.sharding.mesh.auto_axes or not jax.sharding.get_abstract_mesh().empty

    expected = HOST.copy()
    expected[key] *= -1
    compiled = tfz.filter_jit(routes).lower(table).compile()
    for results in (routes(table, ROUTES if has_grad else ROUTES[:3]), compiled(table)):
        for name, result in results.items():
            np.testing.assert_array_equal(result, expected, err_msg=name)
            assert result.sharding.is_equivalent_to(table.sharding, 2), name
    assert largest_gather(compiled.compiled) < table.size / 4


@pytest.mark.sample(3)
@pytest.mark.parametrize(
    "change",
    [
        lambda table: tfz.pin(table, 0.0, True),
        lambda table: tfz.pin(table, np.zeros_like(HOST), True),
        lambda table: tfz.apply_updates(table, -HOST),
        lambda table: tfz.ravel(table)[1](np.zeros(HOST.size)),
    ],
    ids=["pin-scalar", "pin-array", "apply_updates", "unravel"],
)
def test_whole_leaf_keeps_its_sharding_when_the_new_values_have_none(table, change):
    result = change(table)
    assert not np.asarray(result).any()
    assert result.sharding.is_equivalent_to(table.sharding, 2)


@pytest.mark.sample(1)
def test_training_on_a_sharded_table_compiles_once(table):
    trainable = tfz.select(table, tfz.mask(lambda table: table >= HOST[-3, 0]))
    optimizer = tfz.filter_optimizer(optax.adam(0.1), trainable=trainable)
    traces = []

    @tfz.filter_jit
    def step(table, state):
        traces.append(None)
        updates, state = optimizer.update(jax.grad(energy)(table), state, table)
        return tfz.apply_updates(table, updates), state

    trained, state = step(*step(table, optimizer.init(table)))
    count = len(traces)
    trained, state = step(trained, state)
    assert len(traces) == count <= 2  # Adam's own count starts on no mesh
    tfz.assert_frozen(table, trained, ~trainable)
    assert (np.asarray(trained)[-3:] < HOST[-3:] - 0.25).all()
    assert trained.sharding.is_equivalent_to(table.sharding, 2)
