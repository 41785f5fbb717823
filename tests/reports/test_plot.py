import subprocess
import sys
import tracemalloc

import jax
import jax.numpy as jnp
import matplotlib
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from matplotlib import pyplot
from strategies import SHAPES, elements, examples

import treefreeze as tfz

TABLE = {"table": jax.ShapeDtypeStruct((50257, 768), jnp.float32)}


@pytest.fixture(autouse=True)
def headless():
    matplotlib.use("agg")
    yield
    pyplot.close("all")


def images(figure):
    return [image for axes in figure.axes for image in axes.images]


def orange_pixels(axes):
    """Where the drawn picture is orange inside `axes`, top row first."""
    canvas = axes.get_figure(root=True).canvas
    canvas.draw()
    left, bottom, right, top = np.round(axes.bbox.extents).astype(int)
    pixels = np.asarray(canvas.buffer_rgba(), int)[::-1][bottom:top, left:right][::-1]
    return pixels[..., 0] - pixels[..., 2] > 80


def test_bars_show_each_leafs_shares_and_size():
    tree = {"a": jnp.ones(8), "b": jnp.ones(100), "n": jnp.arange(3)}
    shares, sizes = tfz.plot(tree, frozen=tfz.path("a") & tfz.index[:2]).subfigs[0].axes
    widths = {bars.get_label(): [bar.get_width() for bar in bars] for bars in shares.containers}
    assert widths == {
        "trainable": [0.75, 1, 0],
        "frozen": [0.25, 0, 0],
        "not a parameter": [0, 0, 1],
    }
    assert [bar.get_width() for bar in sizes.containers[0]] == [8, 100, 3]
    assert [text.get_text() for text in sizes.get_yticklabels()] == [
        "6 of 8",
        "all 100",
        "an integer",
    ]


@examples(15)
@given(data=st.data(), shape=st.sampled_from(SHAPES[1:]))
def test_a_small_arrays_image_is_its_mask(data, shape):
    spec, mask = data.draw(elements(shape))
    figure = tfz.plot(np.ones(shape), trainable=spec)
    pyplot.close(figure)
    expected = [] if mask.all() or not mask.any() else [mask.ravel().tolist()]
    assert [image.get_array().ravel().tolist() for image in images(figure)] == expected


@pytest.mark.sample(1)
@pytest.mark.parametrize(
    ("key", "height"),
    [(np.s_[-8:], 1), (np.s_[:8], 0), (np.s_[25000:25008], 0.5), (np.s_[[0, 1], [0, 1]], 0)],
    ids=str,
)
def test_a_few_rows_of_a_huge_table_are_visible_where_they_are(key, height):
    figure = tfz.plot(TABLE, trainable=tfz.index[key])
    lines = orange_pixels(images(figure)[0].axes).any(axis=1)
    assert 2 <= lines.sum() <= 8
    assert np.flatnonzero(lines).mean() / len(lines) == pytest.approx(height, abs=0.03)
    assert orange_pixels(figure.subfigs[0].axes[0]).any()


def test_no_table_sized_mask_is_built():
    tfz.plot(jnp.ones(2), trainable=tfz.index[0])  # Matplotlib's own imports and caches
    tracemalloc.start()
    tfz.plot(TABLE, frozen=tfz.index[:-8])
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 50257 * 768 / 8


def test_names_are_not_read_as_formulas():
    name = r"$\nocommand{x$"
    figure = tfz.plot({name: jnp.ones(2)}, frozen=tfz.index[0])
    figure.canvas.draw()  # raises if the name is parsed
    assert images(figure)[0].axes.get_title().startswith(name)


def test_equal_masks_share_an_image_and_the_excess_is_counted():
    tree = [jax.ShapeDtypeStruct((2 + i // 10,), jnp.float32) for i in range(120)]
    figure = tfz.plot(tree, trainable=tfz.index[0])
    figure.canvas.draw()
    assert len(images(figure)) == 9
    assert images(figure)[0].axes.get_title() == "0 and 9 more\n[0]"
    assert figure.subfigs[1].get_supxlabel() == "3 more masks are not shown"


@pytest.mark.parametrize(
    "tree", [{}, {"f": len}, {"empty": jnp.ones(0)}, {"w": jnp.ones(2)}], ids=str
)
def test_an_empty_selection_is_drawn(tree):
    figure = tfz.plot(tree, trainable=False)
    figure.canvas.draw()
    assert figure.get_suptitle().startswith("0 of 2" if "w" in tree else "This tree has no")


def test_without_matplotlib_the_error_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    with pytest.raises(ImportError, match=r"treefreeze\[plot\]"):
        tfz.plot({"w": 1.0})


def test_importing_the_library_does_not_import_matplotlib():
    program = "import sys, treefreeze; sys.exit('matplotlib' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", program], check=False).returncode == 0


def test_bars_show_derived_elements_and_adapters():
    gain = tfz.adapted("w", lambda w, _: jnp.ones(2), jnp.multiply)
    mirror = tfz.derived(tfz.path("field") & tfz.index[3:], lambda m: m["field"][::-1])
    figure = tfz.plot({"field": jnp.ones(4), "w": jnp.ones((3, 2))}, via=[gain, mirror])
    bars = {x.get_label(): [bar.get_width() for bar in x] for x in figure.axes[0].containers}
    assert bars == {"trainable": [0.75, 0.25], "tied or derived": [0.25, 0], "frozen": [0, 0.75]}


def test_bars_show_ties_and_low_rank_factors_and_name_their_rules():
    tree = {"a": jnp.ones(4), "b": jnp.ones(4), "gain": jnp.ones(4), "w": jnp.ones((6, 6))}
    via = [
        tfz.tied("a", "b"),
        tfz.tied("gain", scalar=True),
        tfz.low_rank("w", 1, in_axis=0, key=jax.random.key(0)),
    ]
    figure = tfz.plot(tree, via=via)
    shares, sizes = figure.axes
    widths = {bars.get_label(): [bar.get_width() for bar in bars] for bars in shares.containers}
    assert widths == {
        "trainable": [1, 0, 0.25, 0.25],
        "tied to another": [0, 1, 0.75, 0],
        "frozen": [0, 0, 0, 0.75],
    }
    assert [text.get_text() for text in sizes.get_yticklabels()] == [
        "all 4, tied",
        'tied to "a"',
        "1 of 4, tied(scalar)",
        "12 of 48, low_rank(1)",
    ]
    assert figure.get_suptitle().startswith("17 of 53 ")
