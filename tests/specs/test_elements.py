"""`index` and `mask` select the elements that NumPy would, and specs combine as booleans do."""

import functools
import operator
import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import strategies
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp
from strategies import examples

import treefreeze as tfz

pytestmark = strategies.BUILDS_SPECS

TABLE = np.arange(12).reshape(3, 4)


def packed(array, spec):
    selected = tfz.filter(array, spec)
    return selected.values if isinstance(selected, tfz.Packed) else selected


@examples(400)
@given(st.data(), hnp.array_shapes(min_dims=0, max_dims=4, max_side=4))
def test_algebra_on_one_array_agrees_with_numpy_in_elements_and_packed_shape(data, shape):
    simple = strategies.elements(shape).map(lambda pair: (pair[0], [pair[1]]))
    spec, (mask,) = data.draw(strategies.algebra(simple))
    array = np.arange(np.prod(shape, dtype=int)).reshape(shape)
    values = packed(array, spec)
    if not mask.any():
        assert values is None
    elif mask.all():
        assert values is array
    else:
        lines = [np.unique(line) for line in np.nonzero(mask)]
        is_product = mask[np.ix_(*lines)].all()
        np.testing.assert_array_equal(
            values, array[np.ix_(*lines)] if is_product else array[mask], strict=True
        )
    selection = tfz.select(array, spec)
    assert selection.size == mask.sum()
    assert tfz.select(array, ~selection) == tfz.select(array, np.asarray(~mask))


@examples(150)
@given(strategies.selections(strategies.awkward_leaves))
def test_algebra_on_trees_agrees_with_numpy(case):
    tree, spec, masks = case
    facts = [(*pair, mask) for pair, mask in zip(strategies.named_leaves(tree), masks, strict=True)]
    selection = tfz.select(tree, spec)
    empty = {name for name, _, mask in facts if mask.size == 0}
    assert [n for n in selection.paths if n not in empty] == [n for n, _, m in facts if m.any()]
    assert selection.size == sum(
        mask.sum()
        for _, leaf, mask in facts
        if strategies.is_numeric_array(leaf) or isinstance(leaf, int | float)
    )


@pytest.mark.parametrize("rows", [[2, 0, 2, -1, -3], (np.array([2, 0]),), (jnp.array([0, 2]),)])
def test_repeated_unsorted_and_negative_indices_count_once_in_ascending_order(rows):
    np.testing.assert_array_equal(packed(TABLE, tfz.index[rows]), TABLE[[0, 2]])


@pytest.mark.parametrize("dtype", [np.int8, np.uint8, np.uint64])
def test_narrow_and_unsigned_indices_work_on_a_long_axis(dtype):
    assert packed(np.arange(300), tfz.index[np.array([5, 127], dtype)]).tolist() == [5, 127]


def test_slices_stop_at_the_edge():
    assert packed(TABLE, tfz.index[-8:]) is TABLE
    assert packed(TABLE, tfz.index[5:]) is None


@pytest.mark.parametrize(
    ("spec", "detail"),
    [
        (tfz.index[3], "index 3 is out of bounds"),
        (tfz.index[:, [0, -5]], "index -5 is out of bounds"),
        (tfz.index[0, 0, 0], "too many indices"),
        (tfz.index[0.5], "integer"),
        (tfz.index[np.ones(2, bool)], "boolean index"),
        (tfz.mask(np.ones(3, bool)), "(3,)"),
        (tfz.mask(np.ones((1, 3, 4), bool)), "(1, 3, 4)"),
        (tfz.mask(np.ones(4)), "boolean"),
        (tfz.mask(lambda x: x * 0), "boolean"),
        (tfz.mask(lambda x: None), "boolean"),
        (np.ones(4, int), "boolean"),
    ],
    ids=repr,
)
def test_spec_that_does_not_fit_names_the_leaf_and_its_shape(spec, detail):
    with pytest.raises(tfz.SelectionError) as caught:
        tfz.select({"net": {"table": TABLE}}, spec)
    for part in ('"net.table"', "(3, 4)", detail):
        assert part in str(caught.value)


@pytest.mark.parametrize("spec", [tfz.index[...], tfz.mask(True), tfz.mask(lambda x: x >= 0)])
def test_index_and_mask_never_select_a_non_array(spec):
    tree = {"f": abs, "n": 1.0, "s": np.array(["a"]), "w": TABLE}
    assert tfz.select(tree, spec).paths == ("w",)


def test_right_operand_is_asked_only_about_what_the_left_selects():
    tree = {"name": "net", "scalar": np.ones(()), "v": np.ones(2), "w": TABLE}
    assert tfz.select(tree, tfz.path("w") & tfz.index[2]).size == 4
    assert tfz.select(tree, tfz.path("w") - tfz.index[2]).size == 8
    assert tfz.select(tree, tfz.is_array & tfz.leaf(lambda x: x.ndim == 1)).paths == ("v",)


def test_changing_an_array_later_does_not_change_its_spec():
    rows, mask = np.array([0]), np.array([True, False, False, False])
    spec = tfz.index[rows] & tfz.mask(mask)
    rows[:], mask[:] = 2, True
    assert packed(TABLE, spec).tolist() == [[0]]


@pytest.mark.parametrize("key", [lambda i: i, lambda i: slice(i, None), lambda i: [0, i]])
def test_traced_index_points_to_mask(key):
    with pytest.raises(tfz.SelectionError, match="`mask`"):
        jax.jit(lambda i: tfz.index[key(i)])(1)


def test_rows_and_columns_of_a_huge_table_need_no_mask():
    table = jax.ShapeDtypeStruct((50257, 768), jnp.float32)
    spec = (tfz.index[-8:] | tfz.index[[5, 9]]) - tfz.index[:, 0]
    tracemalloc.start()
    sizes = tfz.select(table, spec).size, tfz.select(table, ~tfz.index[-8:]).size
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert sizes == (10 * 767, 50249 * 768)
    assert peak < table.size / 10


def test_positions_beyond_32_bits_are_an_error_not_a_wraparound():
    table = {"w": jax.ShapeDtypeStruct((2**20, 2**12), jnp.float32)}
    spec = tfz.index[[0, -1], [0, -1]]
    with pytest.raises(tfz.SelectionError, match=r'"w".*x64'):
        tfz.select(table, spec)
    with jax.enable_x64():
        assert tfz.select(table, spec).size == 2


@pytest.mark.parametrize(
    ("operation", "start", "size"),
    [(operator.or_, False, 1), (operator.and_, True, 1), (operator.sub, True, 0)],
)
def test_a_loop_may_join_thousands_of_terms(operation, start, size):
    spec = functools.reduce(operation, [tfz.is_array] * 1500, start)
    assert tfz.select(np.zeros(1), spec).size == size
    assert repr(spec).count("is_array") == 1500
