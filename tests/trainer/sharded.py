"""One small job, on any mesh. As a script, it is one of two processes that run it together."""

import contextlib
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import treefreeze as tfz

LAYOUT = {"bias": (), "frozen": ("data",), "head": (None, "model"), "table": ("data", "model")}
SHAPES = {"bias": (8,), "frozen": (8, 8), "head": (8, 8), "table": (64, 8)}
FIRST = tfz.path("bias", "head") | (tfz.path("table") & tfz.index[[1, 17, 63]])
LATER = (
    tfz.path("bias")
    | (tfz.path("head", "table") & tfz.index[[0, 1, 7], [0, 3, 5]])
    | (tfz.path("table") & tfz.index[1])
)
TOKENS = np.array([1, 17, 17, 0, 63, 5, 7, 1])


def make_mesh(axis_type):
    return jax.make_mesh((4, 2), ("data", "model"), axis_types=(axis_type,) * 2)


def put(array, mesh, *spec):
    return jax.device_put(array, mesh and NamedSharding(mesh, PartitionSpec(*spec)))


def make_model(mesh):
    rng = np.random.default_rng(0)
    values = {name: rng.normal(size=shape).astype("float32") for name, shape in SHAPES.items()}
    return {name: put(value, mesh, *LAYOUT[name]) for name, value in values.items()}


def loss(model, tokens):
    explicit = jax.typeof(model["table"]).sharding.mesh.explicit_axes
    by_row = {"out_sharding": PartitionSpec("data")} if explicit else {}
    x = model["table"].at[tokens].get(**by_row)
    x = jnp.tanh(jnp.dot(x, model["frozen"], **by_row) / 4)
    return jnp.mean((jnp.dot(x, model["head"], **by_row) + model["bias"]) ** 2)


def make_trainer(mesh, loss=loss):
    optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(0.05))
    return tfz.Trainer(loss, make_model(mesh), optimizer, trainable=FIRST)


def train(trainer, mesh):
    batches = [put(TOKENS, mesh, "data")] * 3
    first = trainer.fit(batches, progress=False)
    trainer.reselect(trainable=LATER)
    return np.concatenate([first, trainer.fit(batches, progress=False)])


def global_array(values, mesh, *spec):
    sharding = NamedSharding(mesh, PartitionSpec(*spec))
    return jax.make_array_from_callback(values.shape, sharding, values.__getitem__)


def masked_pixels(mesh, file):
    """An image with NaN in it, which `jax.device_put` refuses to spread over several processes."""
    from jax.experimental.multihost_utils import process_allgather

    def gathered(array):
        return process_allgather(array, tiled=True)

    def blank():
        image = global_array(np.zeros((8, 4), np.float32), mesh, "data", "model")
        return {"dark": jnp.float32([np.nan, 1]), "gain": jnp.asarray(np.nan), "image": image}

    def make(model, trainable):
        def loss(model, key):
            return jnp.nansum(model["image"]), jax.random.split(key)[0]

        options = {"state": jax.random.key(0), "via": tfz.bounded("image", low=-np.inf)}
        return tfz.Trainer(loss, model, optax.adam(1.0), trainable=trainable, **options)

    values = np.arange(-16, 16, dtype=np.float32).reshape(8, 4)
    values[3, 1] = np.nan
    tfz.save(file, {**blank(), "image": values})
    model = tfz.load(file, blank())
    assert model["image"].sharding == blank()["image"].sharding
    np.testing.assert_array_equal(gathered(model["image"]), values)

    positive = tfz.path("image") & tfz.mask(lambda w: w > 0)
    assert tfz.select(model, positive) == tfz.select(
        model, tfz.path("image") & (model["image"] > 0)
    )
    trainer = make(model, positive)
    trainer.fit(steps=2, progress=False)
    trainer.reselect(trainable="image")
    trainer.step()
    trainer.save(file)
    restored, resumed = make(blank(), "image"), make(blank(), "image")
    restored.restore(file)
    on_host = {**trainer.model, "image": gathered(trainer.model["image"])}
    resumed.replace(model=on_host, opt_state=trainer.opt_state)
    for each in restored, resumed:
        each.step()
        expected = values - np.where(values > 0, 4, 2)
        np.testing.assert_allclose(gathered(each.model["image"]), expected, atol=1e-3)

    def roots(model):
        return jnp.where(model["image"] > 0, jnp.sqrt(model["image"]), 0).sum() + model["dark"][1]

    (finding,) = tfz.diagnose(roots, model, trainable="image").findings
    assert (finding.operation, finding.repairable) == ("sqrt", True)
    assert not tfz.diagnose(roots, model, trainable=positive).findings


def main(address, process, folder, axis_type):
    jax.config.update("jax_num_cpu_devices", 4)
    jax.distributed.initialize(address, 2, process, coordinator_bind_address=address)
    import orbax.checkpoint as ocp
    from jax.experimental.multihost_utils import process_allgather

    mesh = make_mesh(axis_type)
    trainer = make_trainer(mesh)
    losses, model = train(trainer, mesh), trainer.model
    assert not model["table"].is_fully_addressable
    tfz.assert_frozen(make_model(mesh), model, ~(FIRST | LATER))
    tfz.save(f"{folder}/delta", model, FIRST | LATER)
    tfz.assert_frozen(model, tfz.load(f"{folder}/delta", make_model(mesh)))
    trainer.save(f"{folder}/run")
    resumed = make_trainer(mesh)
    resumed.restore(f"{folder}/run")
    trainer.save(f"{folder}/part", whole=False)
    partial = make_trainer(mesh)
    partial.restore(f"{folder}/part")
    tfz.assert_frozen(model, partial.model)
    trainer.step(put(TOKENS, mesh, "data")), resumed.step(put(TOKENS, mesh, "data"))
    tfz.assert_frozen(trainer.model, resumed.model)
    with jax.set_mesh(mesh) if axis_type == AxisType.Explicit else contextlib.nullcontext():
        masked_pixels(mesh, f"{folder}/pixels")
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(f"{folder}/{axis_type.name}", model)
        checkpointer.wait_until_finished()
        model = checkpointer.restore(f"{folder}/{axis_type.name}", make_model(mesh))
    table = process_allgather(model["table"], tiled=True)
    np.savez(f"{folder}/{axis_type.name}-{process}.npz", losses=losses, table=table)


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), sys.argv[3], AxisType[sys.argv[4]])
