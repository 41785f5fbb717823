"""A rule's spec keeps the shape and the order in which NumPy gives the elements of an index."""

import pickle
import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from strategies import examples

import treefreeze as tfz
from treefreeze import index, path

SHAPE = 3, 4, 3
NUMBERS = np.arange(36).reshape(SHAPE)
PLACES = st.integers(-3, 2)
ITEMS = st.one_of(
    PLACES,
    st.slices(3),
    st.lists(PLACES, min_size=2, max_size=2),
    st.lists(st.lists(PLACES, min_size=1, max_size=1), min_size=1, max_size=3),
    st.lists(st.booleans(), min_size=3, max_size=3),
    st.sampled_from([None, ..., True, np.s_[:], np.s_[::-1], np.arange(12).reshape(4, 3) % 5 < 2]),
)


def resolved(spec, model=None):
    model = np.zeros(SHAPE, np.float32) if model is None else model
    rules = []

    def keep(model):
        rules.extend(tfz.split(model, via=tfz.mapped(spec, jnp.sinh, jnp.arcsinh))[1].via)

    jax.eval_shape(keep, model)
    return rules[0]._specs[0]


def given_by(spec):
    """The elements as a rule sees them, without axes of length 1."""
    reach = resolved(spec)
    order, pick = reach.order(0), reach.picks[0]
    return np.squeeze((NUMBERS if pick is True else pick.take(NUMBERS)) if order is None else order)


@examples(400)
@given(st.lists(ITEMS, min_size=1, max_size=4).map(tuple))
def test_any_index_gives_what_numpy_gives(key):
    try:
        expected = NUMBERS[key]
    except IndexError:
        return
    if expected.size:
        np.testing.assert_array_equal(given_by(index[key]), expected.squeeze(), strict=True)


@pytest.mark.parametrize(
    ("spec", "expected"),
    [
        (index[0, :, [2, 0]], NUMBERS[0, :, [2, 0]]),
        (index[:, [0, 1], ..., [0, 1]], NUMBERS[:, [0, 1], ..., [0, 1]]),
        (index[np.ix_([2, 0], [1, 3])], NUMBERS[np.ix_([2, 0], [1, 3])]),
        (index[::-1] - index[1], NUMBERS[[2, 0]]),
        (index[:2] & index[::-1], NUMBERS[1::-1]),
        (index[[2, 0, 1]] & index[:, [0, 3]], NUMBERS[[2, 0, 1]][:, [0, 3]]),
        (index[::-1] & index[[2, 1]], NUMBERS[[2, 1]]),
        (index[[2, 0]] & (NUMBERS % 5 == 0), [25, 30, 35, 0, 5, 10]),
        (index[[1, 1, 0], 0, 0] - index[0], [12, 12]),
        (index[2, 0, 0] | index[0, 0, :2], [0, 1, 24]),
        (index[[1, 0], 0, 0] | False, [12, 0]),
        (~index[[2, 1]], NUMBERS[0]),
    ],
    ids=repr,
)
def test_a_chain_keeps_the_order_of_what_remains(spec, expected):
    np.testing.assert_array_equal(given_by(spec), expected, strict=True)


@pytest.mark.parametrize(
    "spec",
    [
        index[[0, 1]] & index[[1, 0]],
        index[::-1] & index[:, ::-1],
        index[[1, 0]] | index[2],
    ],
    ids=repr,
)
def test_an_ambiguous_order_is_an_error_only_for_a_rule_that_needs_one(spec):
    model = {"w": jnp.ones(SHAPE)}
    tfz.summary(model, via=[tfz.bounded(spec, 0), tfz.tied(spec, scalar=True)])
    with pytest.raises(tfz.SelectionError, match=r'(?s)elements of "w" no one order.*single index'):
        tfz.split(model, via=tfz.tied(spec, spec))


@pytest.mark.parametrize(
    "key",
    [np.s_[:], np.s_[:, [0, 3]], np.s_[[1, 5, 7]], np.s_[-5:, None], np.ix_([0, 9], [1, 2])],
    ids=repr,
)
def test_an_ascending_index_of_a_huge_table_has_no_order_to_hold(key):
    table = jax.ShapeDtypeStruct((40_000, 40_000), jnp.float32)
    tracemalloc.start()
    try:
        assert resolved(index[key], table).order(0) is None
        assert tracemalloc.get_traced_memory()[1] < 20e6
    finally:
        tracemalloc.stop()


def test_a_few_reversed_rows_of_a_huge_table_cost_only_their_own_size():
    table = jax.ShapeDtypeStruct((10**6, 1000), jnp.float32)
    order = resolved(index[[-1, 0]], table).order(0)
    assert (order.shape, order[0, 0], order[1, -1]) == ((2, 1000), 10**9 - 1000, 999)


def test_a_resolved_rule_shows_its_specs_and_holds_none_of_their_functions():
    model = {"a": jnp.ones(3), "b": jnp.ones(3)}
    rule = tfz.tied(tfz.at(lambda m: m["a"]), path("b") & index[::-1])
    [own] = pickle.loads(pickle.dumps(tfz.split(model, via=rule)[1].via))
    [again] = tfz.split(model, via=own)[1].via
    assert repr(own) == repr(again) == 'tied(at(<lambda>), path("b") & index[::-1])'
