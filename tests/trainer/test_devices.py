"""Training on eight devices, and in two processes, equals training on one."""

import contextlib
import re
import socket
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType
from trainer import sharded

import treefreeze as tfz

AXES = pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit], ids=str)


@pytest.fixture(scope="module")
def one_device():
    trainer = sharded.make_trainer(None)
    return sharded.train(trainer, None), trainer.model


def counted(traces):
    def loss(model, tokens):
        traces.append(1)
        return sharded.loss(model, tokens)

    return loss


@pytest.mark.sample("True-AxisType.Explicit")
@AXES
@pytest.mark.parametrize("in_context", [False, True])
def test_eight_devices_equal_one_and_leaves_keep_their_shardings(axis_type, in_context, one_device):
    mesh, traces = sharded.make_mesh(axis_type), []
    with jax.set_mesh(mesh) if in_context else contextlib.nullcontext():
        trainer = sharded.make_trainer(mesh, counted(traces))
        np.testing.assert_allclose(sharded.train(trainer, mesh), one_device[0], rtol=1e-4)
    assert len(traces) == 2
    for name, before in sharded.make_model(mesh).items():
        assert trainer.model[name].sharding.is_equivalent_to(before.sharding, before.ndim)
        np.testing.assert_allclose(trainer.model[name], one_device[1][name], atol=1e-5)


@pytest.mark.sample(1)
@AXES
def test_moments_follow_their_parameters_and_the_table_is_never_gathered(axis_type):
    mesh = sharded.make_mesh(axis_type)
    trainer, tokens = sharded.make_trainer(mesh), sharded.put(sharded.TOKENS, mesh, "data")
    trainer.step(tokens)
    moments = optax.tree_utils.tree_get(trainer.opt_state, "mu")
    assert moments["head"].sharding.shard_shape((8, 8)) == (8, 4)
    assert moments["table"].values.sharding.shard_shape((3, 8)) == (3, 4)
    program = trainer.lower(tokens).compile().as_text()
    assert "f32[16,4]" in program
    assert not re.search(r"f32\[64,[48]\]", program)


@pytest.mark.sample(1)
@AXES
def test_a_checkpoint_is_restored_onto_the_mesh(axis_type, tmp_path, one_device):
    mesh, alone = sharded.make_mesh(axis_type), sharded.make_trainer(None)
    alone.step(sharded.TOKENS)
    alone.save(tmp_path / "run")
    trainer = sharded.make_trainer(mesh)
    trainer.restore(tmp_path / "run")
    losses = trainer.fit([sharded.put(sharded.TOKENS, mesh, "data")] * 2, progress=False)
    np.testing.assert_allclose(losses, one_device[0][1:3], rtol=1e-4)
    assert trainer.model["table"].sharding.shard_shape((64, 8)) == (16, 4)


@pytest.mark.sample(1)
@pytest.mark.parametrize("placement", ["sharded batch", "another device"])
def test_a_model_follows_its_batch_in_one_compilation(placement, one_device):
    traces = []
    tokens = jax.device_put(sharded.TOKENS, jax.devices()[3])
    if placement == "sharded batch":
        tokens = sharded.put(sharded.TOKENS, sharded.make_mesh(AxisType.Auto), "data")
    trainer = sharded.make_trainer(None, counted(traces))
    np.testing.assert_allclose(
        trainer.fit([tokens] * 3, progress=False), one_device[0][:3], rtol=1e-4
    )
    assert len(traces) == 1
    tfz.assert_frozen(sharded.make_model(None), trainer.model, ~trainer.selection)


@pytest.mark.sample(0)
@pytest.mark.parametrize("axes", ["Auto", "Explicit"])
def test_two_processes_equal_one_device_and_can_save_and_restore(axes, tmp_path, one_device):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{free.getsockname()[1]}"
    logs = [tmp_path / f"{rank}.log" for rank in range(2)]
    with contextlib.ExitStack() as stack:
        processes = []
        for rank, log in enumerate(logs):
            command = [sys.executable, sharded.__file__, address, str(rank), tmp_path, axes]
            stream = stack.enter_context(log.open("w"))
            processes.append(
                stack.enter_context(subprocess.Popen(command, stdout=stream, stderr=stream))
            )
            stack.callback(processes[-1].kill)
        codes = [process.wait(timeout=600) for process in processes]
    assert codes == [0, 0], "\n".join(log.read_text()[-3000:] for log in logs)
    for rank in range(2):
        with np.load(tmp_path / f"{axes}-{rank}.npz") as result:
            np.testing.assert_allclose(result["losses"], one_device[0], rtol=1e-4)
            np.testing.assert_allclose(result["table"], one_device[1]["table"], atol=1e-5)


@pytest.mark.sample(0)
@pytest.mark.parametrize("leaves", [1, 10], ids=["loose", "bundled"])
def test_two_structures_of_batch_take_turns_though_one_is_on_a_mesh(leaves):
    def loss(model, x, y=0):
        return sum(model).sum() * jnp.mean(x + y)

    trainer, x = tfz.Trainer(loss, [jnp.zeros(8)] * leaves, optax.sgd(1.0, 0.0)), jnp.ones(8)
    on_mesh = sharded.put(x, sharded.make_mesh(AxisType.Auto), "data")
    trainer.fit([(x,), (on_mesh, x), (x,), (on_mesh, x), (on_mesh,), (x, x)], progress=False)
    np.testing.assert_array_equal(trainer.model, -9)


def test_as_many_leaves_of_other_shapes_are_selected_on_a_mesh():
    table = sharded.put(jnp.zeros((8, 2)), sharded.make_mesh(AxisType.Auto), "data")
    trainer = tfz.Trainer(lambda w, x: w.sum() * x, table, optax.sgd(1.0))
    for rows in [0, 2, 4, 6], [0, 2, 7]:
        trainer.reselect(trainable=tfz.index[rows])
        trainer.step(1)
    assert trainer.model[:, 0].tolist() == [-2, 0, -2, 0, -1, 0, -1, -1]
