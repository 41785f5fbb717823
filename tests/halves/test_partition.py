"""`partition` splits a tree, and `combine` undoes it bit for bit."""

import collections
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import strategies
from exact import COPIES, assert_same_bits, random_bits
from hypothesis import given
from jax.experimental import sparse
from strategies import examples

import treefreeze as tfz

pytestmark = strategies.BUILDS_SPECS

TABLE = jnp.arange(12.0).reshape(3, 4)
PARTS = [tfz.index[1:], tfz.index[::2, [0, 3]], tfz.index[[0, 2], [1, 3]]]


@examples(60)
@given(strategies.selections(strategies.awkward_leaves))
def test_combine_undoes_partition_in_either_order(case):
    tree, spec, _ = case
    selected, rest = tfz.partition(tree, spec)
    assert_same_bits(tfz.combine(selected, rest), tree)
    assert_same_bits(tfz.combine(rest, selected), tree)
    assert_same_bits(tfz.filter(tree, spec), selected)
    assert_same_bits(tfz.filter(tree, spec, inverse=True), rest)


@given(strategies.trainings())
def test_changing_the_selected_half_changes_just_the_selected_elements(case):
    tree, specs, masks = case
    selected, rest = tfz.partition(tree, (tfz.is_parameter & specs["trainable"]) - specs["frozen"])
    result = tfz.combine(jax.tree.map(lambda x: -x, selected), rest)
    for old, new, mask in zip(jax.tree.leaves(tree), jax.tree.leaves(result), masks, strict=True):
        assert np.array_equal(new, np.where(mask, -old, old)) if mask.any() else new is old


@pytest.mark.sample(3)
@pytest.mark.default_codegen
@pytest.mark.parametrize("spec", PARTS, ids=repr)
@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16, jnp.float8_e5m2])
def test_round_trip_inside_jit_keeps_every_bit_pattern(dtype, spec):
    array = jnp.asarray(random_bits((3, 2048), dtype))
    assert_same_bits(jax.jit(lambda x: tfz.combine(*tfz.partition(x, spec)))(array), array)
    assert_same_bits(jax.jit(tfz.combine)(*tfz.partition(array, spec)), array)


@pytest.mark.parametrize("spec", [True, False, tfz.is_parameter, tfz.index[..., ::2]], ids=repr)
def test_odd_leaves_and_containers_round_trip(spec):
    tree = {
        "a": {"b": jnp.ones(2)},
        "a.b": jnp.zeros(2),
        "empty": [(), {}, None, jnp.zeros((0, 3))],
        "keys": jax.random.split(jax.random.key(0), 3),
        "numbered": collections.OrderedDict({0: jnp.ones(2), "0": jnp.zeros(2)}),
        "sparse": sparse.BCOO.fromdense(jnp.eye(3)),
    }
    assert_same_bits(tfz.combine(*tfz.partition(tree, spec)), tree)


def test_whole_leaves_are_the_original_objects():
    tree = [np.float64(0.1), np.int64(2**40), TABLE]
    result = tfz.combine(*tfz.partition(tree, tfz.is_inexact_array))
    assert all(new is old for new, old in zip(result, tree, strict=True))


def test_frozen_part_of_a_float64_array_keeps_its_precision_with_x64_off():
    selected, rest = tfz.partition(np.array([0.1, 0.2]), tfz.index[0])
    result = tfz.combine(jax.tree.map(jnp.ones_like, selected), rest)
    assert_same_bits(result, np.array([1.0, 0.2]))


def test_replace_fills_the_holes_and_is_leaf_keeps_subtrees_whole():
    tree = {"a": [1, 2], "b": 3}

    def is_list(value):
        return isinstance(value, list)

    halves = tfz.partition(tree, is_list, is_leaf=is_list)
    assert halves == ({"a": [1, 2], "b": None}, {"a": None, "b": 3})
    assert tfz.combine(*halves) == tfz.combine(*halves[::-1], is_leaf=is_list) == tree
    assert tfz.partition(tree, "b", replace=0) == ({"a": [0, 0], "b": 3}, {"a": [1, 2], "b": 0})


def test_first_leaf_that_is_not_none_wins():
    assert tfz.combine([None, 1, None], [2, 3, None], [4, 5, None]) == [2, 1, None]


def test_packed_has_one_leaf_and_does_not_mix_with_full_shapes():
    selected = tfz.filter({"w": TABLE}, tfz.index[0])
    assert [leaf.shape for leaf in jax.tree.leaves(selected)] == [(1, 4)]
    with pytest.raises(ValueError, match="Packed"):
        jax.tree.map(jnp.add, selected, {"w": TABLE})
    with pytest.raises(TypeError):
        jax.tree.map(jnp.add, {"w": TABLE}, selected)


def test_indices_are_arguments_so_other_rows_reuse_the_compilation():
    traces = []

    @jax.jit
    def negate(selected, rest):
        traces.append(None)
        return tfz.combine(jax.tree.map(jnp.negative, selected), rest)

    for row in range(3):
        result = negate(*tfz.partition(TABLE, tfz.index[row]))
        np.testing.assert_array_equal(result, TABLE.at[row].multiply(-1))
    assert len(traces) == 1


@pytest.mark.parametrize("spec", PARTS, ids=repr)
def test_combine_is_differentiable_in_both_halves(spec):
    def loss(selected, rest):
        return jnp.sum(tfz.combine(selected, rest) ** 2)

    selected, rest = tfz.partition(TABLE, spec)
    inner, outer = jax.grad(loss, (0, 1), allow_int=True)(selected, rest)
    np.testing.assert_array_equal(inner.values, 2 * selected.values)
    chosen = np.isin(TABLE, selected.values)
    np.testing.assert_array_equal(jax.tree.leaves(outer)[0], np.where(chosen, 0, 2 * TABLE))


def test_halves_work_under_vmap_and_with_jit_disabled():
    selected, rest = tfz.partition(np.arange(3, dtype=np.float32), tfz.index[1])
    batch = jax.vmap(lambda values: tfz.combine(tfz.Packed(values), rest))(jnp.c_[[7.0, 8.0]])
    assert batch.tolist() == [[0, 7, 2], [0, 8, 2]]
    with jax.disable_jit():
        assert tfz.combine(jax.tree.map(jnp.negative, selected), rest).tolist() == [0, -1, 2]


@pytest.mark.parametrize("inner", [tfz.is_inexact_array, tfz.is_inexact_array & tfz.index[0]])
def test_halves_may_be_split_again(inner):
    selected, rest = tfz.partition({"w": TABLE}, tfz.index[1:])
    for pieces in itertools.permutations([*tfz.partition(selected, inner), rest]):
        assert_same_bits(tfz.combine(*pieces), {"w": TABLE})
    for pieces in itertools.permutations([selected, *tfz.partition(rest, inner)]):
        assert_same_bits(tfz.combine(*pieces), {"w": TABLE})


def test_halves_find_each_other_under_a_hole_in_the_first_tree():
    selected, rest = tfz.partition({"net": {"w": TABLE}}, tfz.index[0])
    assert_same_bits(tfz.combine({"net": None}, selected, rest), {"net": {"w": TABLE}})


@pytest.mark.parametrize(
    ("choose", "problem"),
    [
        (lambda selected, rest: [selected], "`rest`"),
        (lambda selected, rest: [rest, {"w": None}], "`selected`"),
        (lambda selected, rest: [selected, selected], "`rest`"),
        (lambda selected, rest: [selected, {"w": TABLE}], "`rest`"),
        (lambda selected, rest: [None, selected], "`rest`"),
        (lambda selected, rest: [{"w": tfz.Packed(jnp.ones(4))}, rest], r"shape \(1, 4\)"),
        (lambda selected, rest: [{"w": tfz.Packed(TABLE[:1] * 1j)}, rest], "do not fit"),
        (lambda selected, rest: [selected, {"v": None}], "structure"),
    ],
)
def test_halves_that_do_not_belong_together_are_an_error(choose, problem):
    with pytest.raises(ValueError, match=problem) as caught:
        tfz.combine(*choose(*tfz.partition({"w": TABLE}, tfz.index[0])))
    assert '"w"' in str(caught.value)


def test_halves_whose_static_fields_differ_are_an_error():
    with pytest.raises(ValueError, match='at "0" its static fields differ'):
        tfz.combine([strategies.Box(1.0, "train")], [strategies.Box(None, "eval")])


def test_packing_with_a_traced_mask_points_to_select():
    with pytest.raises(tfz.SelectionError, match=r'(?s)"w" is traced.*select'):
        jax.jit(lambda tree: tfz.partition(tree, tfz.mask(lambda w: w > 1)))({"w": TABLE})


@pytest.mark.parametrize("duplicate", COPIES.values(), ids=COPIES)
@pytest.mark.parametrize("spec", PARTS, ids=repr)
def test_copies_of_the_halves_combine(spec, duplicate):
    assert_same_bits(tfz.combine(*duplicate(tfz.partition([TABLE, "a"], spec))), [TABLE, "a"])
