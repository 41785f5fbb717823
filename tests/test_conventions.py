"""What Flax, paramax and Distrax mean by their containers is what happens to them."""

import dataclasses
import re

import distrax
import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import paramax
import pytest
from exact import assert_close, assert_same_bits
from flax import nnx

import treefreeze as tfz
from treefreeze._files import names
from treefreeze._tree.outline import Outline

KEY = jax.random.key(0)


@pytest.fixture
def file(tmp_path):
    return tmp_path / "model.safetensors"


def boxed(value):
    box = nn.Partitioned(jnp.full(2, value), names=("model",))
    return {"params": {"query": {"kernel": box}, "value": {"kernel": box}}}


def test_a_linen_box_adds_nothing_to_a_name(file):
    assert tfz.select(boxed(0.0), True).paths == tfz.select(nn.unbox(boxed(0.0)), True).paths
    assert tfz.select(boxed(0.0), "**.value").paths == ("params.value.kernel",)
    tfz.save(file, nn.unbox(boxed(1.0)))
    assert_same_bits(tfz.load(file, boxed(0.0), require=True), boxed(1.0))


@pytest.mark.parametrize(
    "spec",
    [
        "params.query.kernel.value",
        "**.query.*.value",
        re.compile(r"query\.kernel\.value$"),
        tfz.path(lambda name: name.endswith("y.kernel.value")),
    ],
    ids=repr,
)
def test_a_spec_may_still_name_the_value_in_a_linen_box(spec):
    assert tfz.select(boxed(0.0), spec).paths == ("params.query.kernel",)


def test_a_file_may_still_name_the_value_in_a_linen_box(file):
    former = {f"params.{name}.kernel.value": jnp.full(2, 1.0) for name in ("query", "value")}
    tfz.save(file, former)
    assert_same_bits(tfz.load(file, boxed(0.0), require=True), boxed(1.0))
    assert names.current_names(Outline(boxed(0.0))) == {name: name[:-6] for name in former}


class Scale(nnx.Module):
    def __init__(self):
        self.gain = jnp.ones(1)
        self.shift = nnx.Param(jnp.zeros(1))


class Twice(nnx.Module):
    def __init__(self):
        self.first = self.second = Scale()
        self.shift = self.first.shift


def test_a_shared_nnx_submodule_holds_one_parameter(file):
    def loss(model):
        return (model.first.gain + 3 * model.second.gain + model.shift[...]).sum()

    trainer = tfz.Trainer(loss, Twice(), optax.sgd(0.1))
    trainer.step()
    tfz.save(file, trainer.model)
    for model in trainer.model, tfz.load(file, Twice(), require=True):
        assert model.first is model.second
        assert model.shift is model.first.shift
        assert_close([model.second.gain[0], model.shift[0]], [0.6, -0.1])
    assert tfz.ravel(Twice())[0].size == 2


class Graph(nnx.Module, pytree=False):
    def __init__(self):
        self.w = nnx.Param(jnp.ones(2))


def hijax_variable():
    keyword = "hijax" if hasattr(nnx, "vars_as") else "is_hijax"
    return nnx.Param(jnp.ones(2), **{keyword: True})


def reference():
    return jax.new_ref(jnp.ones(2))


@pytest.mark.parametrize("make", [Graph, hijax_variable, reference])
def test_a_parameter_that_jax_cannot_see_is_never_skipped_silently(make, file):
    model = {"b": jnp.ones(2), "hidden": make()}
    for trainable in True, tfz.leaf(lambda x: x.ndim == 1):
        with pytest.raises(tfz.SelectionError, match=r'(?s)"hidden".*nnx\.split'):
            tfz.ravel(model, trainable=trainable)
    assert tfz.ravel(model, frozen="hidden")[0].size == tfz.ravel(model, trainable="b")[0].size == 2
    tfz.save(file, {"b": jnp.ones(2), "hidden": jnp.ones(2)})
    with pytest.raises(TypeError, match=r'"hidden".*nnx\.split'):
        tfz.load(file, model)
    assert tfz.load(file, model, only="b")["hidden"] is model["hidden"]


@pytest.mark.parametrize("make", [Graph, reference])
def test_arrays_that_jax_cannot_see_are_refused_by_save(make, file):
    with pytest.raises(TypeError, match=r"the root.*nnx\.split"):
        tfz.save(file, make())
    assert not file.exists()
    tfz.save(file, nnx.split(Graph())[1])
    assert list(tfz.load(file)) == ["w"]


def test_what_paramax_marks_as_non_trainable_does_not_decay():
    model = {"fixed": paramax.non_trainable({"w": jnp.ones(2)}), "free": jnp.ones(2)}
    assert tfz.select(model, tfz.is_parameter).paths == ("free",)
    optimizer = tfz.filter_optimizer(optax.adamw(1.0, weight_decay=0.5))
    zeros = jax.tree.map(jnp.zeros_like, model)
    trained = tfz.apply_updates(model, optimizer.update(zeros, optimizer.init(model), model)[0])
    assert_same_bits(
        paramax.unwrap(trained), {"fixed": {"w": jnp.ones(2)}, "free": jnp.ones(2) / 2}
    )
    with pytest.raises(tfz.SelectionError, match=r"out of its paramax\.NonTrainable"):
        tfz.ravel(model, trainable="fixed")


@pytest.mark.parametrize("kind", [TypeError, ValueError])
def test_an_update_to_what_is_not_a_number_raises_what_equinox_does_too(kind):
    with pytest.raises(kind, match='"f"'):
        tfz.apply_updates({"f": jnp.tanh}, {"f": 1.0})


def with_prior():
    prior = distrax.Independent(distrax.Normal(jnp.zeros(2), jnp.ones(2)), 1)
    return {"prior": prior, "w": jnp.ones(2)}


def surprise(model):
    return -model["prior"].log_prob(model["w"])


@pytest.mark.parametrize("spec", ["w", "prior", tfz.at(lambda model: model["prior"])], ids=repr)
def test_a_distribution_that_is_wholly_on_one_side_is_put_together_again(spec):
    halves = tfz.partition(model := with_prior(), spec)
    for order in halves, halves[::-1]:
        assert_same_bits(tfz.combine(*order), model)


def test_a_distribution_that_is_cut_in_two_says_what_to_do():
    with pytest.raises(ValueError, match=r"Independent.*select all of it or none"):
        tfz.combine(*tfz.partition(with_prior(), tfz.leaf(lambda x: x[0] == 0)))


@pytest.mark.parametrize(
    ("frozen", "expected"),
    [("prior", [[0, 0], [1, 1], [0.5, 0.5]]), ("w", [[0.5] * 2, [1, 1], [1, 1]])],
)
def test_a_model_with_a_distribution_trains(frozen, expected):
    optimizer = tfz.filter_optimizer(optax.sgd(0.5), frozen=frozen)

    @tfz.filter_jit(trace="scale")
    def step(model, scale):
        grads = tfz.filter_grad(lambda model: scale * surprise(model), frozen=frozen)(model)
        return tfz.apply_updates(model, optimizer.update(grads, optimizer.init(model), model)[0])

    assert_close(np.stack(jax.tree.leaves(step(with_prior(), 1.0))), np.array(expected))


class EquinoxGrid(eqx.Module):
    w: jax.Array
    points: tuple = eqx.field(static=True)

    def __call__(self):
        return self.w


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class DataclassGrid:
    w: jax.Array
    points: tuple = dataclasses.field(metadata={"static": True})

    def __call__(self):
        return self.w


@pytest.mark.filterwarnings("ignore:A JAX array is being set as static")
@pytest.mark.parametrize("kind", [EquinoxGrid, DataclassGrid])
@pytest.mark.parametrize(
    "call",
    [
        tfz.filter_jit(lambda grid: grid()),
        tfz.filter_jit(lambda grid, n=1: grid(), trace="n"),
        lambda grid: tfz.filter_jit(grid)(),
    ],
    ids=["argument", "with trace", "function"],
)
def test_an_array_in_a_static_field_is_named(kind, call):
    call(kind(jnp.ones(2), (np.arange(3),)))
    with pytest.raises(ValueError, match=r'\.points" has an array in a static field'):
        call(kind(jnp.ones(2), (np.arange(3),)))


def test_a_static_array_of_strings_is_traced_with_the_value_that_was_passed():
    first = tfz.filter_jit(lambda labels, x: str(labels[0]))
    labels = np.array(["a"])
    assert first(labels, jnp.ones(1)) == "a"
    labels[0] = "b"
    assert first(np.array(["a"]), jnp.ones(2)) == "a"
    assert first(labels, jnp.ones(2)) == "b"


def test_a_function_under_filter_jit_is_exported_inside_jax_jit():
    scaled = tfz.filter_jit(lambda model, x: model["act"](model["w"] * x))
    of_arrays = jax.jit(lambda w, x: scaled({"act": jnp.abs, "w": w}, x))
    exported = jax.export.export(of_arrays)(jnp.ones(2), jnp.ones(2))
    assert exported.call(jnp.array([-1.0, 2.0]), jnp.full(2, 3.0)).tolist() == [3, 6]
