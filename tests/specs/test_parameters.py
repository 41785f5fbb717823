"""Which leaves are arrays and parameters, and the errors when `trainable` finds none."""

import dataclasses

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import treefreeze as tfz

KINDS = [tfz.is_array, tfz.is_array_like, tfz.is_inexact_array, tfz.is_inexact_array_like]


class Convertible:
    def __jax_array__(self):
        return jnp.ones(2)


@pytest.mark.parametrize(
    "value",
    [
        *(jnp.ones(2, dtype) for dtype in (bool, int, float, complex, jnp.bfloat16)),
        *(np.ones(2, dtype) for dtype in (bool, int, float, complex)),
        *(np.float64(1), np.int8(1), np.True_, jax.random.key(0), Convertible()),
        *(True, 1, 1.0, 1j, "text", abs, object(), np.float32, np.dtype(float)),
    ],
    ids=lambda value: type(value).__name__,
)
def test_predicates_agree_with_equinox(value):
    for kind in KINDS:
        expected = getattr(eqx, repr(kind))(value)
        assert kind(value) is bool(expected)
        assert tfz.select([value], kind).paths == ("0",) * bool(expected)


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (np.ones(2, jnp.bfloat16), [True] * 4),
        (np.ones(2, jnp.float8_e5m2), [True] * 4),
        (jax.ShapeDtypeStruct((2,), jnp.float32), [True] * 4),
        (jax.ShapeDtypeStruct((2,), jnp.int32), [True, True, False, False]),
        (np.array(["a"]), [False] * 4),
        (np.str_("a"), [False] * 4),
        (np.array([1.0], object), [False] * 4),
    ],
)
def test_predicates_differ_from_equinox_where_it_is_wrong(value, expected):
    assert [kind(value) for kind in KINDS] == expected


def test_predicates_and_their_combinations_work_inside_jit():
    tree = {"key": jax.random.key(0), "n": jnp.arange(2), "w": jnp.ones(2)}
    selected = jax.jit(lambda tree: tfz.filter(tree, tfz.is_array - tfz.is_inexact_array))(tree)
    assert [name for name, leaf in selected.items() if leaf is not None] == ["key", "n"]


def test_parameters_are_inexact_arrays_and_python_floats_outside_modules():
    tree = {
        "complex": 1j,
        "dropout": eqx.nn.Dropout(0.5),
        "flag": True,
        "float": 2.0,
        "function": abs,
        "int": 1,
        "key": jax.random.key(0),
        "numpy": np.float64(1),
        "steps": jnp.arange(2),
    }
    assert tfz.select(tree, tfz.is_parameter).paths == ("complex", "float", "numpy")


def test_batch_stats_and_cache_are_state_only_beside_params():
    tree = {"batch_stats": {"var": 1.0}, "cache": 1.0, "params": {"cache": 1.0}}
    assert tfz.select(tree, tfz.is_parameter).paths == ("params.cache",)
    assert tfz.select({"cache": 1.0}, tfz.is_parameter).paths == ("cache",)


@dataclasses.dataclass
class Unregistered:
    weight: jax.Array


class Weights(dict):
    pass


ENTRANCES = {
    "filter_grad": lambda model, **specs: tfz.filter_grad(lambda _: 0.0, **specs)(model),
    "filter_hessian": lambda model, **specs: tfz.filter_hessian(lambda _: 0.0, **specs)(model),
    "ravel": tfz.ravel,
    "optimizer": lambda model, **specs: tfz.filter_optimizer(optax.sgd(1), **specs).init(model),
}
W = jnp.ones(2)


@pytest.mark.parametrize("entrance", ENTRANCES.values(), ids=ENTRANCES)
@pytest.mark.parametrize(
    ("model", "specs", "advice"),
    [
        ({}, {}, "no leaves"),
        ({"n": 1}, {}, '(?s)"n" .* is an integer.*make it a float'),
        (Unregistered(W), {}, "register"),
        (Weights(w=W), {}, "register"),
        ({"w": W}, {"frozen": "w"}, "covers all"),
        ({"w": W}, {"trainable": tfz.index[5:]}, 'parameters are "w"'),
        ({"w": W}, {"frozen": "v"}, "matches nothing"),
        ({"n": 1, "w": W}, {"trainable": ["w", "n"]}, r'path\("n"\).*reaches no parameter'),
        ([eqx.nn.Dropout(), W], {"trainable": ["0.p", "1"]}, "make it an array"),
        ({"batch_stats": W, "params": W}, {"trainable": "batch_stats"}, "is state"),
        ({"c": 2.0}, {"trainable": tfz.is_inexact_array}, "Nothing to train"),
    ],
)
def test_training_nothing_is_an_error_that_says_why(entrance, model, specs, advice):
    with pytest.raises(tfz.SelectionError, match=advice):
        entrance(model, **specs)


@pytest.mark.parametrize(
    "specs",
    [
        {"frozen": "n"},
        {"trainable": ~tfz.path("n")},
        {"trainable": tfz.path("**") - "n"},
        {"trainable": tfz.path("w", "n", optional=True)},
        {"trainable": tfz.leaf(lambda x: x.ndim == 1)},
    ],
)
def test_leaving_out_what_cannot_train_is_no_error(specs):
    assert tfz.ravel({"n": 1, "w": W}, **specs)[1].names == ["w[0]", "w[1]"]


class Parameter(nnx.Variable):
    """A library's own kind of parameter, as evermore has."""


class Counts(nnx.Module):
    def __init__(self):
        self.mu, self.nuisance = Parameter(jnp.array(1.0)), Parameter(jnp.array(0.5))
        self.seen = nnx.BatchStat(jnp.array(0.0))


def test_naming_a_variables_own_type_trains_it(tmp_path):
    @nnx.remat
    def loss(model):
        model.seen[...] += 1
        return (model.mu[...] - 3) ** 2

    def make():
        rule = tfz.mapped(["mu", "nuisance"], jnp.exp, jnp.log)
        options = {"trainable": tfz.instance(Parameter), "frozen": "nuisance", "via": rule}
        return tfz.Trainer(loss, Counts(), optax.sgd(0.05), **options)

    trainer, resumed = make(), make()
    trainer.step()
    for _ in range(2):
        trainer.save(tmp_path / "run")
        resumed.restore(tmp_path / "run")
        trainer, resumed = resumed, make()
    assert jax.tree.leaves(trainer.model) == pytest.approx([np.exp(0.2), 0.5, 1])
    assert tfz.ravel(Counts(), trainable=trainer.selection)[1].names == ["mu"]
    assert (
        tfz.filter_grad(lambda m: m.mu[...] ** 2, trainable=tfz.instance(Parameter))(Counts()).mu[
            ...
        ]
        == 2
    )
    with pytest.raises(tfz.SelectionError, match=r"name its type: trainable=instance"):
        tfz.split(Counts())


def test_a_type_that_reaches_parameters_leaves_state_alone():
    norm = nnx.BatchNorm(2, rngs=nnx.Rngs(0))
    assert tfz.split(norm, trainable=tfz.instance(nnx.Variable))[1].trainable.paths == (
        "bias",
        "scale",
    )


def test_a_modules_floats_get_a_warning_unless_it_is_equinoxs_or_they_were_considered():
    class Kernel(eqx.Module):
        scale: float
        dropout: eqx.nn.Dropout

    model = {"k": Kernel(2.0, eqx.nn.Dropout(0.1)), "noise": 0.1}
    with pytest.warns(UserWarning, match=r'^"k.scale" will not train.*jnp.asarray'):
        tfz.ravel(model)
    assert tfz.ravel(model, trainable=tfz.is_parameter)[1].names == ["noise"]
    assert tfz.ravel(model, frozen="k")[1].names == ["noise"]


def test_a_path_into_a_container_with_numbered_leaves_suggests_at():
    class Cosmology:
        def __init__(self, h):
            self.h = h

    jax.tree_util.register_pytree_node(
        Cosmology, lambda c: ([c.h], None), lambda _, x: Cosmology(*x)
    )
    with pytest.raises(tfz.SelectionError, match=r"at\(lambda tree: tree\.h\)"):
        tfz.select(Cosmology(0.7), "h")
