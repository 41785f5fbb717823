import dataclasses
import gc
import io
import itertools
import re
import string
import weakref
from xml.etree import ElementTree

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from hypothesis import given
from hypothesis import strategies as st
from rich.console import Console

import treefreeze as tfz


def abstract(*shape):
    return jax.ShapeDtypeStruct(shape, jnp.float32)


def table(report):
    """The rows that a notebook shows, by name."""
    head, *rows = ElementTree.fromstring(report._repr_html_()).iter("tr")
    headings = [cell.text for cell in head]
    cells = [dict(zip(headings, [c.text or "" for c in row], strict=True)) for row in rows]
    return {row["name"]: row for row in cells}


def prose(report):
    return " ".join(str(report).split())


def transformer(mask):
    """distilgpt2's names and sizes, for the leaves that matter here."""
    tree = {"transformer.wte.weight": abstract(50257, 768)}
    for layer in range(6):
        tree[f"transformer.h.{layer}.attn.bias"] = mask
        for name in ("attn.c_attn", "attn.c_proj", "ln_1", "ln_2", "mlp.c_fc", "mlp.c_proj"):
            tree[f"transformer.h.{layer}.{name}.bias"] = abstract(768)
            tree[f"transformer.h.{layer}.{name}.weight"] = abstract(768, 768)
    return tree


def test_each_leaf_says_how_much_trains_and_why_the_rest_does_not():
    tree = {
        "all": 1.0,
        "batch_stats": jnp.ones(7),
        "cold": jnp.ones(3, jnp.bfloat16),
        "dropout": eqx.nn.Dropout(),
        "key": jax.random.key(0),
        "params": jnp.ones((10, 2)),
        "steps": 3,
        "unasked": np.ones(5),
    }
    frozen = tfz.path("cold") | (tfz.path("params") & tfz.index[:7])
    report = tfz.summary(tree, trainable=~tfz.path("unasked"), frozen=frozen)
    assert (report.trainable, report.frozen) == (1 + 6, 3 + 14 + 5)
    assert {name: row["why not all"] for name, row in table(report).items()} == {
        "all": "",
        "batch_stats": "state",
        "cold": "frozen",
        "dropout.p": "a Python number in a module",
        "dropout.inference": "a boolean",
        "key": "a PRNG key",
        "params": "only [7:, :]; rest frozen",
        "steps": "an integer",
        "unasked": "not selected",
    }
    assert "params (10, 2) float32 20 6 85.7% only [7:, :]; rest frozen" in prose(report)
    assert "7 of 29 parameter elements train (24.1%), leaving 22 frozen." in prose(report)
    assert repr(report) == str(report)
    assert str(report).isascii()


@pytest.mark.parametrize(
    ("tree", "trainable", "frozen"), [({}, True, 0), ({"n": 1}, "n", 0), ([1.0, 2.0], False, 2)]
)
def test_an_empty_selection_is_shown_and_not_refused(tree, trainable, frozen):
    report = tfz.summary(tree, trainable=trainable)
    assert (report.trainable, report.frozen) == (0, frozen)
    assert ("0 of 2" if frozen else "no parameters") in str(report)


def test_a_typo_is_still_an_error():
    with pytest.raises(tfz.SelectionError, match="wieght"):
        tfz.summary({"weight": 1.0}, frozen="wieght")


def test_a_share_is_0_or_100_percent_only_if_it_is_exactly_that():
    tree = {"huge": abstract(10**9), "tiny": abstract(1)}
    assert [row["of total"] for row in table(tfz.summary(tree)).values()] == [">99.9%", "<0.01%"]


@pytest.mark.parametrize(
    "name", ["<b>x</b>", "[red]", "[/red]", "$x$", ":smile:", "&amp;", "x" * 300]
)
def test_a_name_is_never_markup(name):
    report = tfz.summary({name: (w := jnp.ones(2)), "~twin": w})
    Console(file=(terminal := io.StringIO()), width=1000).print(report)
    assert name in table(report)
    for text in (str(report), terminal.getvalue()):
        assert text.count(name) == 2  # in its row, and in the note on shared arrays


def test_control_characters_in_a_name_are_spelt_out():
    assert r"a\nb\x1b[31m" in str(tfz.summary({"a\nb\x1b[31m": 1.0}))


@pytest.mark.parametrize("mask", [abstract(1, 1, 1024, 1024), np.tri(1024, dtype="f4")[None, None]])
def test_causal_masks_among_the_biases_stand_out(mask):
    tree = transformer(mask)
    row = table(tfz.summary(tree, trainable="**.bias"))["transformer.h.*.attn.bias"]
    assert (row["trainable"], row["of total"]) == ("6,291,456", "99.6%")
    for max_rows in (1, 40, None):
        text = prose(tfz.summary(tree, trainable="**.bias", max_rows=max_rows))
        assert 'attention masks, not weights: "transformer.h.0.attn.bias"' in text
    assert "masks" not in prose(tfz.summary(tree, trainable="**.bias", frozen="**.attn.bias"))


@pytest.mark.parametrize("bias", [jnp.zeros((8, 8)), jnp.arange(4.0).reshape(2, 2), abstract(8, 8)])
def test_a_square_bias_is_not_taken_for_a_mask(bias):
    assert "Note" not in str(tfz.summary({"bias": bias}))


def test_one_array_at_two_places_is_flagged():
    w = jnp.ones(3)
    text = prose(tfz.summary({"embed": w, "head": w, "equal": jnp.ones(3)}))
    assert 'The same array stands at "embed", "head".' in text
    assert "equinox.nn.Shared" in text
    shape, count = abstract(3), jnp.arange(3)
    assert "Note" not in str(tfz.summary([1.0, 1.0, shape, shape, count, count]))


def test_a_tied_nnx_variable_counts_once_and_either_name_freezes_it():
    model = nnx.Sequential(*(nnx.Linear(3, 3, rngs=nnx.Rngs(0)) for _ in range(2)))
    model.layers[1].kernel = model.layers[0].kernel
    report = tfz.summary(model, frozen="layers.1.kernel")
    assert (report.trainable, report.frozen) == (6, 9)
    assert table(report)["layers.1.kernel"]["why not all"] == 'tied to "layers.0.kernel"'
    assert "nnx.split" in str(report)
    assert "equinox.nn.Shared" not in str(report)


def test_an_unregistered_container_is_flagged_even_when_folded_away():
    layer = dataclasses.make_dataclass("Layer", ["w"])(jnp.ones(2))
    text = prose(tfz.summary({"a": 1.0, "layer": layer}, max_rows=1))
    assert 'The arrays inside "layer" cannot train' in text
    assert "register_dataclass" in text


def test_layers_share_a_row_only_if_they_train_alike():
    rows = table(tfz.summary(transformer(abstract(2)), frozen="transformer.h.{0,1,2,3}.mlp"))
    assert rows["transformer.h.{0..3}.mlp.c_fc.bias"]["trainable"] == "-"
    assert rows["transformer.h.{4,5}.mlp.c_fc.bias"]["trainable"] == "1,536"
    assert rows["transformer.h.*.ln_*.bias"]["shape"] == "12 x (768,)"


@given(st.lists(st.booleans(), min_size=27, max_size=27))
def test_a_shared_rows_name_is_a_pattern_for_just_its_leaves(flags):
    chosen = np.reshape(flags, (3, 3, 3))
    tree = np.ones((3, 3, 3)).tolist()
    rows = table(tfz.summary(tree, trainable=chosen.tolist(), max_rows=26))
    named = [
        n for name in rows if rows[name]["trainable"] != "-" for n in tfz.select(tree, name).paths
    ]
    assert sorted(named) == [".".join(map(str, at)) for at in np.argwhere(chosen)]


@given(
    st.dictionaries(st.text("ab1./", max_size=6), st.tuples(st.integers(1, 3), st.booleans())),
    st.integers(1, 8),
)
def test_folding_counts_every_leaf_once_within_the_row_limit(leaves, max_rows):
    tree = {name: abstract(size) for name, (size, _) in leaves.items()}
    trainable = {name: chosen for name, (_, chosen) in leaves.items()}
    report = tfz.summary(tree, trainable=trainable, max_rows=max_rows)
    assert report._repr_html_().count("<tr") <= 1 + max_rows
    assert report.trainable == sum(size for size, chosen in leaves.values() if chosen)
    assert report.frozen == sum(size for size, chosen in leaves.values() if not chosen)


def test_one_trainable_leaf_in_10_000_keeps_a_row_of_its_own():
    words = ["".join(word) for word in itertools.product(string.ascii_lowercase, repeat=2)]
    tree = dict.fromkeys(words[:125], dict.fromkeys(words[:80], abstract(3)))
    report = tfz.summary(tree, trainable="ef.bh")
    assert (report.trainable, report.frozen) == (3, 29_997)
    assert list(table(report)) == ["ef.bh", "ef.(79 more leaves)", "(9,920 more leaves)"]


def test_max_rows_none_lists_every_leaf_and_zero_is_refused():
    assert len(table(tfz.summary([1.0] * 50, max_rows=None))) == 50
    with pytest.raises(ValueError, match=re.escape("max_rows must be at least 1")):
        tfz.summary([1.0], max_rows=0)


def test_a_notebook_that_keeps_a_summary_does_not_keep_the_model():
    report, alive = tfz.summary(w := np.ones(3)), weakref.ref(w)
    del w
    gc.collect()
    assert (alive(), report.trainable) == (None, 3)


KEY = jax.random.key(0)


def test_low_rank_factors_count_beside_their_frozen_matrix():
    tree = {"b": abstract(8), "stack": abstract(6, 16, 8), "w": abstract(16, 8)}
    layers = tfz.path("stack") & tfz.index[4:]
    via = [
        tfz.low_rank(["b", "w"], 2, in_axis=-2, key=KEY),
        tfz.low_rank(layers, 1, in_axis=-2, key=KEY, stacked=1),
    ]
    report = tfz.summary(tree, trainable=layers | ["b", "w"], via=via)
    assert (report.trainable, report.frozen) == (8 + 2 * 24 + 2 * 24, 7 * 16 * 8)
    assert [row["via"] for row in table(report).values()] == ["", "low_rank(1)", "low_rank(2)"]
    assert table(report)["stack"]["why not all"] == "only [4:, :, :]; rest not selected"
    assert "via" not in table(tfz.summary(tree))["w"]
    assert tfz.summary(tree, trainable=False, via=via).trainable == 0


@pytest.mark.parametrize(
    ("options", "counts", "reason"),
    [
        ({}, (30, 0), ""),
        ({"frozen": "head"}, (0, 30), "frozen"),
        (
            {"trainable": tfz.path("head") & tfz.index[-1]},
            (3, 27),
            "only [9, :]; rest not selected",
        ),
    ],
)
def test_a_tie_counts_once_whether_or_not_it_trains(options, counts, reason):
    tree = dict.fromkeys(["embed", "head"], jnp.ones((10, 3)))
    report = tfz.summary(tree, via=tfz.tied("embed", "head"), **options)
    assert (report.trainable, report.frozen) == counts
    assert [row["why not all"] for row in table(report).values()] == [reason, 'tied to "embed"']
    assert "Note" not in str(report)


def test_each_rule_is_shown_with_the_elements_that_it_governs():
    tree = {"noise": 1.0, "peaks": jnp.ones((3, 3))}
    peaks = tfz.path("peaks")
    via = [
        tfz.tied(peaks & tfz.index[:, 2], scalar=True),
        tfz.bounded(peaks, 0),
        tfz.bounded(peaks & np.eye(3, dtype=bool), high=np.arange(1, 4)),
        tfz.mapped("noise", jnp.exp, jnp.log),
    ]
    options = {"frozen": peaks & tfz.index[0, 1], "via": via}
    report = tfz.summary(tree, **options)
    assert (report.trainable, report.frozen) == (1 + 6, 1)
    assert report.trainable == tfz.ravel(tree, **options)[0].size
    assert [row["via"] for row in table(report).values()] == [
        "mapped(exp)",
        "tied(scalar) at [:, 2], bounded(0, inf), bounded(-inf, ...) at 3 elements",
    ]
    assert table(report)["peaks"]["why not all"] == "rest frozen or tied"


def test_layers_share_a_row_only_under_the_same_rules():
    report = tfz.summary([1.0] * 6, via=tfz.bounded("{4,5}", 0, 2), max_rows=3)
    rules = {name: row["via"] for name, row in table(report).items()}
    assert rules == {"{0..3}": "", "{4,5}": "bounded(0, 2)"}


def test_a_rule_on_either_name_of_a_shared_nnx_variable_counts_once():
    model = dict.fromkeys(["embed", "head"], nnx.Param(jnp.ones((10, 4))))
    report = tfz.summary(model, via=tfz.low_rank("head", 1, in_axis=0, key=KEY))
    assert (report.trainable, report.frozen) == (14, 40)


def test_a_rule_that_does_not_fit_is_an_error():
    with pytest.raises(tfz.SelectionError, match=r"In bounded.*wieght"):
        tfz.summary({"weight": 1.0}, via=tfz.bounded("wieght", 0))
    with pytest.raises(TypeError, match="`via` takes a rule"):
        tfz.summary({"weight": 1.0}, via="weight")
