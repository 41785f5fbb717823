"""`path`, `instance` and `at` find what they name, and a typo is an error."""

import collections
import cProfile
import pstats
import re

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from strategies import Box, Pair

import treefreeze as tfz

X = np.ones(2, np.float32)
MODEL = {
    "head": {"bias": X, "weight": X},
    "layers": [{"bias": X, "weight": X} for _ in range(11)],
    "lm_head": {"weight": X},
}


def layers(*numbers, leaves=("bias", "weight")):
    return tuple(f"layers.{number}.{leaf}" for number in numbers for leaf in leaves)


def error_for(tree, spec):
    with pytest.raises(tfz.SelectionError) as caught:
        tfz.select(tree, spec)
    return str(caught.value)


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [
        ("head", ("head.bias", "head.weight")),
        ("layers.1", layers(1)),
        ("layers.1*", layers(1, 10)),
        ("*head.weight", ("head.weight", "lm_head.weight")),
        ("*.bias", ("head.bias",)),
        ("**.bias", ("head.bias", *layers(*range(11), leaves=["bias"]))),
        ("**.head.**", ("head.bias", "head.weight")),
        ("layers.{4,5}", layers(4, 5)),
        ("layers.{4, -1}.{bias,weight}", layers(4, 10)),
        ("layers.{8..10}", layers(8, 9, 10)),
        ("layers[{0, 3..2, -2..-1}]", layers(0, 2, 3, 9, 10)),
        ("layers.{4}", layers(4)),
        ("{lm_head,head.bias}", ("head.bias", "lm_head.weight")),
        ("layers.-1", layers(10)),
        ("layers.-11.bias", ("layers.0.bias",)),
        ("layers/2/bias", ("layers.2.bias",)),
        ("layers[0].weight", ("layers.0.weight",)),
        ("layers[-2]", layers(9)),
        ("['layers'][3]['bias']", ("layers.3.bias",)),
        ('["head"]["bias"]', ("head.bias",)),
        (re.compile(r"\.1\d\.w"), ("layers.10.weight",)),
        (lambda name: name.startswith("lm_"), ("lm_head.weight",)),
    ],
)
def test_pattern_matches_whole_segments_from_the_root(pattern, expected):
    assert tfz.select(MODEL, tfz.path(pattern)).paths == expected


def test_names_join_the_keys_of_every_kind_of_container():
    tree = {"a": Pair(X, [X, (X,)]), "b": Box({3: X}), "c": collections.OrderedDict(z=X, y=X)}
    expected = ("a.left", "a.right.0", "a.right.1.0", "b.content.3", "c.z", "c.y")
    assert tfz.select(tree, True).paths == expected


def test_every_path_that_jax_prints_selects_its_own_leaf():
    tree = {"mlp": eqx.nn.MLP(2, 2, 2, 1, key=jax.random.key(0)), "x": Box([X]), "y/z": {7: X}}
    names = tfz.select(tree, True).paths
    for name, (keys, _) in zip(names, jax.tree.leaves_with_path(tree), strict=True):
        assert tfz.select(tree, jax.tree_util.keystr(keys)).paths == (name,)


def test_flat_keys_behave_like_nested_ones():
    flat = {"h.0.attn.bias": X, "h.0.mlp.bias": X, "h.10.mlp.bias": X, "net/~/linear": {"w": X}}
    assert tfz.select(flat, "h.0").paths == ("h.0.attn.bias", "h.0.mlp.bias")
    assert tfz.select(flat, "h.*.mlp").paths == ("h.0.mlp.bias", "h.10.mlp.bias")
    assert tfz.select(flat, "net.*.linear.w").paths == ("net/~/linear.w",)


@pytest.mark.parametrize(
    "tree",
    [
        {f"model.layers.{i}.w": X for i in range(30)} | {"model.layers.norm": X},
        {"model": {"layers": {str(i): {"w": X} for i in range(30)}}},
        {"model": {"layers": {i: {"w": X} for i in range(30)}}},
    ],
    ids=["flat", "string keys", "int keys"],
)
def test_negative_index_counts_among_numbered_keys(tree):
    assert tfz.select(tree, "model.layers.-1").paths == ("model.layers.29.w",)
    assert tfz.select(tree, "**.{-4..-1}.w") == tfz.select(tree, "model.layers.{26..29}")
    for beyond in ("model.layers.-31", "model.layers.30"):
        assert "index[" not in error_for(tree, beyond)


def test_negative_index_counts_among_keys_only_if_nothing_else_matches():
    assert tfz.select({-1: X, 0: X}, "-1").paths == ("-1",)
    assert tfz.select({"dict": {"0": X}, "list": [X]}, "*.-1").paths == ("list.0",)


def test_range_keeps_its_leading_zeros():
    assert tfz.select({f"h{i:02}": X for i in range(12)}, "h{09..10}").paths == ("h09", "h10")


@pytest.mark.parametrize("nest", [lambda names: dict.fromkeys(names, X), lambda names: [X] * 2000])
def test_many_names_cost_work_in_proportion_to_names_plus_leaves(nest):
    def calls(count):
        tree = nest([f"model.{i}.w" for i in range(2000)])
        spec = tfz.path(*tfz.select(tree, True).paths[:count])
        with cProfile.Profile() as profile:
            assert len(tfz.select(tree, spec).paths) == count
        return pstats.Stats(profile).total_calls

    assert calls(100) < 2 * calls(1)


@pytest.mark.parametrize("spec", ["qqq", "\x1b[2Jwieght", "weight", "\x1b[2J{hole}", tfz.index[5]])
def test_terminal_escapes_in_names_are_spelt_out(spec):
    tree = {"\x1b[2J": {"weight": X}, "\x1b[2Jhole": None}
    for text in error_for(tree, spec), repr(tfz.select(tree, True)):
        assert "\x1b" not in text
        assert r"\x1b[2J" in text


def test_negative_index_counts_items_that_hold_no_leaves():
    assert tfz.select([X, X, None], "-2").paths == ("1",)


def test_negative_index_works_in_a_named_tuple():
    assert tfz.select(Pair(X, X), "-1").paths == ("right",)


@pytest.mark.parametrize(
    "spec",
    [
        tfz.path("head", "layres.0"),
        ["head", "layres.0"],
        tfz.path("head") | "layres.0",
        tfz.path("head") - "layres.0",
        False & tfz.path("layres.0"),
        ~tfz.path("layres.0"),
    ],
    ids=repr,
)
def test_typo_is_an_error_even_beside_a_pattern_that_matches(spec):
    message = error_for(MODEL, spec)
    assert 'path("layres.0") matches nothing' in message
    assert 'Did you mean "layers.0"' in message


def test_typo_in_one_alternative_is_an_error():
    assert 'alternative "40"' in error_for(MODEL, "layers.{4,40}")


def test_pattern_that_is_not_rooted_gets_the_full_name():
    message = error_for({"params": {"encoder": X}}, "encoder")
    assert '"params.encoder"' in message
    assert '"**.encoder"' in message


@pytest.mark.parametrize(
    ("tree", "spec", "advice"),
    [
        (MODEL, "**.bais", 'Did you mean "head.bias"'),
        (MODEL, "qqq", '"head", "layers", "lm_head"'),
        (MODEL, re.compile("wieght"), "weight"),
        (MODEL, tfz.path(lambda name: False), "head.bias"),
        (MODEL, r"head\.(bias|weight)$", "re.compile"),
        (MODEL, "head,lm_head", "{head,lm_head}"),
        (MODEL, "layers[:2]", "{0,1}"),
        (MODEL, "head.weight[0]", "index["),
        (MODEL, "", "empty"),
        ({"bias": None, "w": X}, "bias", "holds no leaves"),
        (MODEL, "layers.{9..11}", 'alternative "11"'),
        (MODEL, "layers.{9..}", "two ends"),
        (MODEL, "layers.{9..-1}", "same side"),
        (MODEL, "layers.{0..99999999999}", "too long"),
        ({"peaks": X}, "peaks[1, 1]", 'path("peaks") & index[1, 1]'),
        ({"peaks": X}, "peaks[1][-1]", 'path("peaks") & index[1, -1]'),
        ({"a": [X]}, "a[0][..., :2]", 'path("a.0") & index[..., :2]'),
        ({"h.0.w": X}, "h.0.w[1]", 'path("h.0.w") & index[1]'),
        (X, "[1, 1]", "write index[1, 1]"),
        (object(), "w", "register"),
    ],
)
def test_failed_match_says_what_to_try(tree, spec, advice):
    assert advice in error_for(tree, spec)


@pytest.mark.parametrize(
    "spec",
    [
        tfz.path("nothing", "{lm_head,nothing}.weight", optional=True) - "lm_head",
        tfz.instance(Box, optional=True),
        tfz.at(lambda m: m["nothing"], optional=True),
        tfz.at(lambda m: None, optional=True),
    ],
    ids=repr,
)
def test_optional_spec_may_match_nothing(spec):
    assert tfz.select(MODEL, spec).paths == ()


def test_selection_error_is_a_value_error():
    with pytest.raises(ValueError, match="nothing"):
        tfz.select(MODEL, "nothing")


def test_instance_selects_everything_under_each_node_of_the_type():
    tree = [Box(Pair(X, 1)), Pair(X, Box(X)), 2.0]
    expected = ("0.content.left", "0.content.right", "1.right.content")
    assert tfz.select(tree, tfz.instance(Box)).paths == expected
    assert tfz.select(tree, tfz.instance(Box, float)).paths == (*expected, "2")


def test_type_that_is_absent_is_an_error_that_lists_those_present():
    message = error_for([Box(X)], tfz.instance(Box, Pair))
    assert "instance(Pair)" in message
    assert "list, Box" in message


def test_at_goes_by_position_when_leaves_are_identical():
    assert tfz.select(MODEL, tfz.at(lambda m: m["layers"][-1])).paths == layers(10)
    several = tfz.at(lambda m: [layer["bias"] for layer in m["layers"][:2]])
    assert tfz.select(MODEL, several).paths == layers(0, 1, leaves=["bias"])
    assert tfz.select([1, 1, 1], tfz.at(lambda m: m[1])).paths == ("1",)


def test_at_takes_a_generator_of_nodes():
    spec = tfz.at(lambda m: (layer["bias"] for layer in m["layers"][:2]))
    assert tfz.select(MODEL, spec).paths == layers(0, 1, leaves=["bias"])


@pytest.mark.parametrize(
    ("getter", "advice"),
    [
        (lambda m: m.wieght, 'Did you mean "weight"'),
        (lambda m: m.bias, "not None"),
        (lambda m: m.in_features, "static field"),
        (lambda m: m.weight[0], "index[...]"),
        (lambda m: m.weight.T, "placeholder"),
        (lambda m: m.weight * 2, "placeholder"),
        (lambda m: jnp.zeros(2), "returned float32[2]"),
    ],
)
def test_getter_that_finds_no_node_is_an_error(getter, advice):
    linear = eqx.nn.Linear(2, 2, use_bias=False, key=jax.random.key(0))
    assert advice in error_for(linear, tfz.at(getter))


@pytest.mark.parametrize(
    "build",
    [
        lambda: tfz.path(["a", "b"]),
        lambda: tfz.path(3),
        lambda: tfz.path(tfz.is_array),
        lambda: tfz.instance("Linear"),
        lambda: tfz.at("layers"),
        lambda: tfz.leaf(True),
    ],
)
def test_wrong_kind_of_argument_fails_when_the_spec_is_built(build):
    with pytest.raises(TypeError):
        build()
