"""Which leaves are arrays and parameters, and the errors when `trainable` finds none."""

import dataclasses

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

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
