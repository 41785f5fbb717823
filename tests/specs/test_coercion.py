"""Whatever a user passes as a spec means what they would expect, or is refused."""

import re

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from exact import COPIES
from flax.core import FrozenDict

import treefreeze as tfz

TREE = {"a": np.ones(2), "b": {"c": np.ones(2), "n": 3}}


@pytest.mark.parametrize(
    ("spec", "paths", "size"),
    [
        (True, ("a", "b.c", "b.n"), 5),
        (np.True_, ("a", "b.c", "b.n"), 5),
        (False, (), 0),
        ([], (), 0),
        (eqx.is_array, ("a", "b.c"), 4),
        (lambda x: np.bool_(isinstance(x, int)), ("b.n",), 1),
        (lambda x: jnp.ndim(x) > jnp.array(0), ("a", "b.c"), 4),
        (jax.tree_util.Partial(np.array_equal, 3), ("b.n",), 1),
        (np.array([True, False]), ("a", "b.c"), 2),
        (jnp.array([True, False]), ("a", "b.c"), 2),
        ("b", ("b.c", "b.n"), 3),
        (["a", "b.n"], ("a", "b.n"), 3),
        (("a", "b.n"), ("a", "b.n"), 3),
        ({"a", "b.n"}, ("a", "b.n"), 3),
        ({"a": False, "b": True}, ("b.c", "b.n"), 3),
        ({"a": np.array([True, False]), "b": eqx.is_array}, ("a", "b.c"), 3),
        ({"a": tfz.index[0], "b": {"c": np.False_, "n": ~tfz.is_array}}, ("a", "b.n"), 2),
        ({"a": False, "b": tfz.select(TREE["b"], "n")}, ("b.n",), 1),
        (np.array([True, False]) & tfz.path("a"), ("a",), 1),
        (jnp.array([True, False]) & tfz.path("a"), ("a",), 1),
        ("a" | tfz.path("b.n"), ("a", "b.n"), 3),
        (True - tfz.path("b"), ("a",), 2),
        (tfz.is_array & {"a": False, "b": lambda x: x.ndim == 1}, ("b.c",), 2),
    ],
)
def test_shorthand_selects_what_it_says(spec, paths, size):
    selection = tfz.select(TREE, spec)
    assert (selection.paths, selection.size) == (paths, size)


@pytest.mark.parametrize(
    ("spec", "advice"),
    [
        (None, "None is not a spec"),
        (1, "Python int is not a spec"),
        (tfz.index, r"such as index\[\.\.\.\]"),
        (eqx.nn.Linear, r"instance\(Linear\)"),
        ([eqx.nn.Linear, eqx.nn.Conv], r"instance\(Linear\)"),
        ({"a": 1.0, "b": True}, 'at "a"'),
        ([tfz.path("a"), tfz.path("b")], r"with \|"),
        ([tfz.is_array, tfz.index[0]], r"with \|"),
        (["a", tfz.index[0]], r"with \|"),
        ({tfz.path("a"), tfz.path("b")}, r"with \|"),
        ({"a": True, "b": "c"}, r"with \|"),
        ({"a": True, "b": tfz.is_array & tfz.at(lambda b: b["c"])}, r"with \|"),
        ({"a": True}, 'lacks "b"'),
        ({"a": True, "b": {"c": True, "m": True}}, 'lacks "b.n" and it adds "b.m"'),
        ({"a": [True, False], "b": True}, 'at "a"'),
        ({"a": None, "b": True}, 'at "a" it has None'),
        (lambda x: "no", "returned 'no' for \"a\""),
        (lambda x: 1, 'returned 1 for "a"'),
        (lambda x: None, 'returned None for "a"'),
        (lambda x: x > 0, '"a".*`mask`'),
    ],
)
def test_what_is_no_spec_is_refused_with_advice(spec, advice):
    with pytest.raises(tfz.SelectionError, match=re.compile(advice, re.DOTALL)):
        tfz.select(TREE, spec)


def test_error_in_a_predicate_names_the_leaf():
    with pytest.raises(AttributeError, match=r'"b\.n", which is Python int'):
        tfz.select(TREE, lambda x: x.ndim == 1)


def test_predicate_on_traced_values_points_to_select():
    with pytest.raises(tfz.SelectionError, match="`select` before `jit`"):
        jax.jit(lambda x: tfz.filter(x, lambda x: x.sum() > 0))(jnp.ones(2))


def test_dict_of_bools_fits_a_frozen_dict():
    assert tfz.select(FrozenDict(TREE), {"a": True, "b": {"c": False, "n": True}}).size == 3


def test_callable_module_is_a_prefix_tree_and_not_a_predicate():
    mlp = eqx.nn.MLP(2, 2, 2, 1, use_bias=False, key=jax.random.key(0))
    spec = eqx.tree_at(lambda m: m.layers[0].weight, jax.tree.map(lambda _: False, mlp), True)
    assert tfz.select(mlp, spec).paths == ("layers.0.weight",)


@pytest.mark.parametrize(
    "misuse", [lambda a, b: a or b, lambda a, b: a and b, lambda a, b: not tfz.select(TREE, a)]
)
def test_spec_has_no_truth_value(misuse):
    with pytest.raises(TypeError, match=r"Use \|"):
        misuse(tfz.path("a"), tfz.path("b"))


SOURCES = [
    'path("a", "b.*", optional=True)',
    'path("a") & index[-8:]',
    '(path("a") | path("b")) - (is_array & index[::2])',
    'is_array - path("a") - index[0]',
    '(is_array - path("a")) & index[0] & index[:]',
    "~(is_parameter | is_inexact_array_like)",
    "index[..., [0, 1]]",
    "instance(dict) & leaf(callable)",
]


def build(source):
    return eval(source, dict(vars(tfz)))


@pytest.mark.parametrize("source", SOURCES)
def test_repr_is_the_code_that_builds_an_equal_spec(source):
    assert repr(build(source)) == source
    assert build(source) == build(source)
    assert hash(build(source)) == hash(build(source))
    assert [other for other in SOURCES if build(other) == build(source)] == [source]


@pytest.mark.parametrize("duplicate", COPIES.values(), ids=COPIES)
@pytest.mark.parametrize(
    "spec",
    [
        *map(build, SOURCES),
        tfz.mask([True, False]) | {"a": True, "b": False},
        tfz.select(TREE, tfz.index[0]),
    ],
    ids=repr,
)
def test_copy_of_a_spec_is_equal_and_selects_the_same(spec, duplicate):
    assert spec == duplicate(spec)
    assert hash(spec) == hash(duplicate(spec))
    assert tfz.select(TREE, duplicate(spec)) == tfz.select(TREE, spec)


@pytest.mark.parametrize("spec", [*map(build, SOURCES), tfz.is_array, tfz.select(TREE, "a")])
def test_specs_are_immutable(spec):
    with pytest.raises(AttributeError):
        setattr(spec, next(iter(vars(spec))), None)
