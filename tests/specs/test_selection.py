"""A `Selection` fits every tree of its structure and no other, however large or deep."""

import collections
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import treefreeze as tfz

MODEL = {"body": {"b": jnp.ones(2), "n": 1}, "name": "net", "w": jnp.array([0.5, -3.0, 2.0])}


def test_size_counts_a_python_number_as_one_and_other_non_arrays_as_zero():
    selection = tfz.select(MODEL, True)
    assert selection.paths == ("body.b", "body.n", "name", "w")
    assert selection.size == 6


def test_repr_shows_what_is_selected():
    selection = tfz.select(MODEL, tfz.path("body.b") | (tfz.path("w") & tfz.index[0]))
    assert repr(selection) == "<Selection of 3 in 6 elements: body.b, w (1)>"


def test_selection_fixes_a_mask_that_depends_on_values():
    large = tfz.select(MODEL, tfz.mask(lambda w: abs(w) > 1))
    later = {**MODEL, "w": jnp.array([9.0, 0.0, 0.25])}
    assert tfz.filter_jit(tfz.filter)(later, large)["w"].values.tolist() == [0.0, 0.25]


def test_selection_from_an_abstract_tree_fits_the_real_one():
    model = {"b": jnp.ones(2), "w": jnp.arange(6.0).reshape(3, 2)}
    abstract = jax.eval_shape(lambda: model)
    selection = tfz.select(abstract, tfz.is_parameter & "w" & tfz.index[-1])
    assert tfz.filter(model, selection)["w"].values.tolist() == [[4.0, 5.0]]
    selected, rest = tfz.partition(abstract, selection)
    assert selected["w"].values == jax.ShapeDtypeStruct((1, 2), jnp.float32)
    assert tfz.combine(selected, rest) == abstract


@pytest.mark.parametrize("body", [None, {"b": None, "n": None}])
def test_selection_fits_a_gradient_with_holes(body):
    selection = tfz.select(MODEL, tfz.path("w") & tfz.index[1:])
    gradient = {"body": body, "name": None, "w": jnp.arange(3.0)}
    assert tfz.filter(gradient, selection)["w"].values.tolist() == [1.0, 2.0]


@pytest.mark.parametrize(
    ("model", "other"),
    [
        ({"a": None, "a.b": 1.0}, {"a": None, "a.b": 2.0}),
        ({"a": 1.0, "a.b": 1.0}, {"a": None, "a.b": 2.0}),
        ({"a": {"b": 1.0}, "a.b": 1.0}, {"a": {"b": None}, "a.b": 2.0}),
    ],
)
def test_hole_does_not_swallow_a_neighbour_with_a_like_name(model, other):
    selection = tfz.select(model, tfz.at(lambda m: m["a.b"]))
    assert tfz.filter(other, selection)["a.b"] == 2.0


def test_selection_tells_apart_leaves_whose_names_collide():
    for tree in ({"a": {"b": 1.0}, "a.b": 2.0}, collections.OrderedDict({0: 1.0, "0": 2.0})):
        selection = tfz.select(tree, lambda x: x == 2.0)
        assert jax.tree.leaves(tfz.filter(tree, selection)) == [2.0]


@pytest.mark.parametrize(
    ("other", "difference"),
    [
        ({**MODEL, "w": jnp.ones(4)}, r'"w" had shape \(3,\) and has \(4,\)'),
        ({**MODEL, "z": 1.0}, '"z"'),
        ({"body": MODEL["body"], "name": "net"}, 'lacks "w"'),
        ({"body": MODEL["body"], "name": "net", "v": MODEL["w"]}, '"v" where that had "w"'),
    ],
)
def test_selection_refuses_another_tree(other, difference):
    with pytest.raises(tfz.SelectionError, match=difference):
        tfz.select(other, tfz.select(MODEL, "body"))


def test_selections_of_the_same_elements_are_equal_however_written():
    by_index, by_mask = (
        tfz.select(np.ones((3, 2)), spec) for spec in (tfz.index[1:], np.c_[[False, True, True]])
    )
    assert by_index == by_mask
    assert hash(by_index) == hash(by_mask)
    assert by_index != tfz.select(np.ones((3, 2)), tfz.index[:2])


def nested(depth):
    tree = 1.0
    for _ in range(depth):
        tree = [tree]
    return tree


def cyclic():
    tree = {"w": 1.0}
    tree["left"] = tree["right"] = tree
    return tree


def second_call(tree):
    jitted = tfz.filter_jit(lambda tree: 0)
    jitted([1.0])
    jitted(tree)


@pytest.mark.parametrize("build", [cyclic, lambda: nested(1000)], ids=["cycle", "deep"])
@pytest.mark.parametrize(
    "use",
    [
        lambda tree: tfz.select(tree, True),
        lambda tree: tfz.select([1.0], tree),
        lambda tree: tfz.partition(tree, True, is_leaf=lambda _: False),
        lambda tree: tfz.combine(tree, tree),
        lambda tree: tfz.apply_updates(tree, None),
        lambda tree: tfz.filter_jit(lambda tree: 0)(tree),
        lambda tree: tfz.filter_jit(lambda: tree)(),
        lambda tree: tfz.filter_grad(lambda tree: 0.0)(tree),
        tfz.ravel,
        second_call,
    ],
)
def test_cycle_or_excessive_depth_is_a_short_error_that_states_the_limit(use, build):
    with pytest.raises(ValueError, match="limit of 512") as caught:
        use(build())
    assert len(str(caught.value)) < 300


def test_nesting_just_under_the_limit_works():
    tree = nested(500)
    assert tfz.select(tree, tfz.is_parameter & "**.0").size == 1
    assert jax.tree.leaves(tfz.combine(*tfz.partition(tree, jax.tree.map(bool, tree)))) == [1.0]


@pytest.mark.sample(0)
def test_a_hundred_thousand_leaves_work():
    # A fresh interpreter, because checking annotations at run time multiplies the cost.
    script = """
import numpy as np, treefreeze as tfz
tree = [{"bias": np.ones(2), "weight": np.ones(2)} for _ in range(50_000)]
selected, rest = tfz.partition(tree, "*.bias")
print(sum(layer["bias"].size for layer in selected), selected[-1]["weight"], rest[-1]["weight"])
"""
    output = subprocess.check_output([sys.executable, "-c", script], text=True, timeout=120)
    assert output == "100000 None [1. 1.]\n"
