"""Ties pair elements in NumPy's order, merge where they overlap, and may be many."""

import pickle
import sys
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from exact import assert_close
from flax import nnx
from hypothesis import given
from hypothesis import strategies as st
from strategies import examples

import treefreeze as tfz
from treefreeze import index, path

MIRROR = tfz.tied(index[[0, 1, 2]], index[[5, 4, 3]])
SHIFT = tfz.tied(index[[0, 1, 2]], index[[3, 4, 5]])


def numbered(model, via, **specs):
    """The model, with 1, 2, 3, ... for its free numbers."""
    vector, unravel = tfz.ravel(model, via=via, **specs)
    return jax.tree.map(lambda x: np.asarray(x).tolist(), unravel(np.arange(vector.size) + 1.0))


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        (([0, 1, 2], [5, 4, 3]), [1, 2, 3, 3, 2, 1]),
        ((np.s_[:3], np.s_[:2:-1]), [1, 2, 3, 3, 2, 1]),
        ((np.s_[:], np.s_[::-1]), [1, 2, 3, 3, 2, 1]),
        (([2, 1, 0], [5, 4, 3]), [1, 2, 3, 1, 2, 3]),
        (([0, 0, 1], [3, 4, 5]), [1, 2, 3, 1, 1, 2]),
        (([[0, 1], [2, 0]], [[4, 3], [5, 4]]), [1, 2, 3, 2, 1, 3]),
    ],
)
def test_a_tie_pairs_elements_in_numpys_order(keys, expected):
    assert numbered(jnp.ones(6), tfz.tied(*(index[key] for key in keys))) == expected


@pytest.mark.parametrize("pairs", [np.triu_indices(4, 1), np.indices((4, 4))])
def test_a_matrix_tied_to_its_transpose_is_symmetric(pairs):
    i, j = pairs
    matrix = numbered(jnp.ones((4, 4)), tfz.tied(index[i, j], index[j, i]))
    assert matrix == [[1, 2, 3, 4], [2, 5, 6, 7], [3, 6, 8, 9], [4, 7, 9, 10]]


def test_parts_must_have_equal_shapes_as_numpy_gives_them():
    model = {"a": jnp.ones((3, 2)), "b": jnp.ones((1, 2, 3))}
    moved = numbered(model, tfz.tied("a", path("b") & index[0, :, [0, 1, 2]]))
    assert moved["b"] == [[[1, 3, 5], [2, 4, 6]]]
    with pytest.raises(ValueError, match=r'\(2, 3\) of "b" against \(3, 2\) of "b"'):
        tfz.split(model, via=tfz.tied("b", path("b") & index[0, :, [0, 1, 2]]))
    with pytest.raises(ValueError, match=r"\(3,\) of the root against \(2,\)"):
        tfz.split(jnp.ones(6), via=tfz.tied(index[[0, 0, 1]], index[[3, 4]]))


def test_a_list_of_elements_that_happen_to_fill_a_block_fits_a_vector_or_that_block():
    model = {"a": jnp.ones((2, 2)), "b": jnp.ones((2, 2)), "c": jnp.ones(4)}
    listed = path("a") & index[[0, 0, 1, 1], [0, 1, 0, 1]]
    assert numbered(model, tfz.tied(listed, "b"))["b"] == [[1, 2], [3, 4]]
    assert numbered(model, tfz.tied(listed, "c"))["c"] == [1, 2, 3, 4]


@pytest.mark.parametrize(
    "spec",
    [
        (path("d") & index[[1, 2, 0]]) | (path("c") & index[::-1]),
        {"a": False, "b": False, "c": index[::-1], "d": index[[1, 2, 0]]},
    ],
)
def test_each_leaf_of_a_spec_has_its_own_order(spec):
    moved = numbered(dict.fromkeys("abcd", jnp.ones(3)), tfz.tied(["a", "b"], spec))
    assert (moved["c"], moved["d"]) == ([3, 2, 1], [6, 4, 5])


def test_a_shared_variable_is_ordered_under_any_of_its_names():
    shared = nnx.Param(jnp.ones(3))
    model = nnx.Dict(a=nnx.Param(jnp.ones(3)), b=shared, c=shared)
    via = tfz.tied("a", path("c") & index[::-1])
    for rules in via, tfz.split(model, via=via)[1].via:
        moved = tfz.ravel(model, via=rules)[1](jnp.arange(3.0))
        assert moved.b[...].tolist() == moved.c[...].tolist() == [2, 1, 0]


def test_the_order_survives_pickling_and_compiled_code_that_saw_another():
    through = jax.jit(lambda rest: rest)
    for rule, expected in (SHIFT, [1, 2, 3, 1, 2, 3]), (MIRROR, [1, 2, 3, 3, 2, 1]):
        rest = pickle.loads(pickle.dumps(through(tfz.split(jnp.ones(6), via=rule)[1])))
        assert numbered(jnp.ones(6), rest.via, trainable=rest.trainable) == expected


def test_a_resolved_tie_fits_a_tree_with_holes():
    model = dict.fromkeys("abc", jnp.ones(2))
    via = tfz.split(model, via=tfz.tied("b", path("c") & index[::-1]))[1].via
    assert numbered({**model, "a": None}, via) == {"a": None, "b": [1, 2], "c": [2, 1]}


def trainer(via):
    return tfz.Trainer(lambda w: -w @ 2.0 ** jnp.arange(6), jnp.zeros(6), optax.sgd(1.0), via=via)


def test_a_checkpoint_fits_the_same_pairing_however_it_is_written(tmp_path):
    file, saved = tmp_path / "run.safetensors", trainer(MIRROR)
    saved.step()
    saved.save(file)
    restored = trainer(tfz.tied(index[2::-1], index[3:]))
    restored.restore(file)
    restored.reselect(frozen=index[0])
    restored.step()
    assert restored.model.tolist() == [33, 36, 24, 24, 36, 33]
    for other in SHIFT, tfz.tied(index[:3], index[[4, 3, 5]]):
        with pytest.raises(ValueError, match="other rules"):
            trainer(other).restore(file)
    trainer(SHIFT).save(file)
    trainer(tfz.tied(index[2::-1], index[:2:-1])).restore(file)


@pytest.mark.parametrize(
    "key",
    [
        np.s_[[2, 0]],
        np.s_[:, ::-2],
        np.s_[[2, 0], [1, 3]],
        np.s_[[1, 0, 1, 0], [0, 0, 1, 1]],
        np.s_[[[0, 1], [2, 2]], [[0, 1], [2, 3]]],
        np.ix_([2, 0], [3, 1, 2]),
        np.s_[1, [3, 0]],
    ],
    ids=repr,
)
@pytest.mark.parametrize("frozen", [False, path("w") & index[0, 1]], ids=["all", "frozen"])
def test_a_derived_block_is_assigned_as_numpy_would(key, frozen):
    expected = np.zeros((3, 4))
    block = np.arange(1.0, expected[key].size + 1).reshape(expected[key].shape)
    expected[key] = block
    expected[0, 1] *= frozen is False
    rule = tfz.derived(path("w") & index[key], lambda m: m["a"] * block)
    params, rest = tfz.split({"a": 1.0, "w": jnp.zeros((3, 4))}, frozen=frozen, via=rule)
    assert tfz.combine(params, rest)["w"].tolist() == expected.tolist()


@pytest.mark.parametrize("pairs", ["ab bc cd", "cd bc ab", "bd ca dc", "ab cd db", "ad bd cd aa"])
def test_chains_of_whole_leaves_merge_without_indices(pairs):
    model, via = dict.fromkeys("abcd", jnp.ones(2)), [tfz.tied(*pair) for pair in pairs.split()]
    params, rest = tfz.split(model, trainable="c", via=via)
    assert len(jax.tree.leaves(params)) == 1
    assert not jax.tree.leaves(rest)
    assert numbered(model, via, trainable="d") == {name: [1, 2] for name in "abcd"}


def test_merged_ties_must_start_equal():
    model = {"a": jnp.ones(2), "b": jnp.ones(2), "c": jnp.array([1.0, 2.0])}
    via = [tfz.tied("b", "c"), tfz.tied(path("a") & index[0], path("c") & index[1])]
    with pytest.raises(ValueError, match=r'"c\[1\]" starts at 2.0, but is tied to "a\[0\]"'):
        tfz.split(model, via=via)


@pytest.mark.parametrize(
    "derived", ["a", "b", path("a") & index[0], path("b") & index[0]], ids=repr
)
@pytest.mark.parametrize("second", ["b", path("b") & index[::-1]], ids=["whole", "reversed"])
def test_a_tied_element_cannot_also_be_derived(derived, second):
    via = [tfz.tied("a", second), tfz.derived(derived, lambda m: m["c"])]
    with pytest.raises(ValueError, match="both reach"):
        tfz.split({"a": jnp.ones(2), "b": jnp.ones(2), "c": 1.0}, via=via)


NAMES = "abcde"
NUMBERS = dict(zip(NAMES, np.arange(20).reshape(5, 2, 2), strict=True))
KEYS = [
    [..., ..., ..., np.s_[::-1], np.s_[[[0, 1]], [[0], [1]]]],
    [np.s_[0], np.s_[:, 1], np.s_[1, ::-1], np.s_[[1, 0], [0, 1]], np.s_[[0, 0], 1]],
    [np.s_[0, 0], np.s_[1, 0], np.s_[1, 1]],
]


def parts(keys, least, most):
    part = st.tuples(st.sampled_from(NAMES), st.sampled_from(keys))
    return st.lists(part, min_size=least, max_size=most)


def spec_of(part):
    return path(part[0]) if part[1] is ... else path(part[0]) & index[part[1]]


def numbers_of(part):
    return np.ravel(NUMBERS[part[0]][part[1]])


ANY = [key for keys in KEYS for key in keys]
TIES = st.one_of(
    *(st.tuples(parts(keys, 2, 3), st.just(False)) for keys in [[...], *KEYS]),
    st.tuples(parts(ANY, 1, 2), st.just(True)),
)


@examples(30)
@given(st.lists(TIES, min_size=2, max_size=4), *(parts(ANY, 0, most) for most in (2, 1, 2, 1)))
def test_overlapping_ties_equal_a_union_find_by_hand(ties, named, frozen, bounded, mapped):
    first = np.arange(20)
    for members, scalar in ties:
        rows = list(map(numbers_of, members))
        for linked in [np.concatenate(rows)] if scalar else zip(*rows, strict=True):
            classes = first[list(linked)]
            first[np.isin(first, classes)] = classes.min()

    def closure(parts):
        return np.isin(first, [first[n] for part in parts for n in numbers_of(part)])

    def union(parts, default):
        return spec_of(parts[0]) | union(parts[1:], False) if parts else default

    trains = (closure(named) if named else np.ones(20, bool)) & ~closure(frozen)
    free = np.flatnonzero(trains & (first == np.arange(20)))
    start, is_mapped = 2 + first / 20, closure(mapped)
    model = {name: jnp.asarray(start[own], jnp.float32) for name, own in NUMBERS.items()}
    via = [tfz.tied(*map(spec_of, members), scalar=scalar) for members, scalar in ties]
    via += [tfz.bounded(spec_of(part), high=4 + i) for i, part in enumerate(bounded)]
    via += [tfz.mapped(spec_of(part), jnp.exp, jnp.log) for part in mapped]
    specs = {"trainable": union(named, True), "frozen": union(frozen, False), "via": via}
    if not free.size:
        with pytest.raises(tfz.SelectionError, match="Nothing to train"):
            tfz.split(model, **specs)
        return
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".* also maps ")
        vector, unravel = tfz.ravel(model, **specs)

    high = np.full(20, np.inf)
    for i, part in enumerate(bounded):
        high = np.where(closure([part]), np.minimum(high, 4 + i), high)
    for found, expected in (vector, start), (unravel.bounds[1], high):
        expected = np.where(is_mapped, np.log(expected), expected)[free]
        np.testing.assert_allclose(found, expected, 1e-5)

    moved, weights = np.zeros(20), np.sqrt(np.arange(1.0, 21))
    moved[free] = np.linspace(0, 1, free.size)
    values = np.where(trains, np.where(is_mapped, np.exp(moved[first]), moved[first]), start)
    gradient = np.bincount(first, weights * np.where(is_mapped, values, 1), 20)[free]

    def loss(vector):
        values = jnp.ravel(jnp.stack(jax.tree.leaves(unravel(vector))))
        return values @ weights, values

    found = jax.jit(jax.grad(loss, has_aux=True))(moved[free])
    assert_close(found, (gradient.astype(np.float32), values.astype(np.float32)), 1e-5)


def lines_run(function):
    """How many of the library's lines `function` runs, which unlike its time does not vary."""
    count, folder, before = 0, tfz.__path__[0], sys.gettrace()

    def trace(frame, event, _):
        nonlocal count
        is_own = frame.f_code.co_filename.startswith(folder)
        count += is_own
        return trace if is_own else None

    sys.settrace(trace)
    try:
        function()
    finally:
        sys.settrace(before)
    return count


MANY = {
    "tied": lambda i: [tfz.tied(f"a{i}", f"b{i}")],
    "chain": lambda i: [tfz.tied(f"a{max(i - 1, 0)}", f"a{i}")],
    "parts": lambda i: [tfz.tied(path(f"a{i}") & index[:2], index[:0:-1] & path(f"b{i}"))],
    "bounded": lambda i: [tfz.bounded(path(f"a{i}") & index[0], 0)],
    "mapped": lambda i: [
        tfz.tied(path(f"a{i}") & index[0], path(f"a{i}") & index[1]),
        tfz.mapped(f"b{i}", jnp.exp, jnp.log),
    ],
}


@pytest.mark.sample("parts")
@pytest.mark.parametrize("kind", MANY)
def test_the_work_of_a_split_is_linear_in_the_number_of_rules(kind):
    def work(count):
        model = {f"{name}{i}": np.ones(3, np.float32) for name in "ab" for i in range(count)}
        via = [rule for i in range(count) for rule in MANY[kind](i)]
        return lines_run(lambda: tfz.split(model, via=tfz.split(model, via=via)[1].via))

    work(2)  # fills the caches
    few, some, many = map(work, (10, 20, 30))
    assert many - some < 1.01 * (some - few)


def test_selections_pair_in_ascending_order_as_older_checkpoints_record(tmp_path):
    specs = (tfz.select(jnp.ones(6), tfz.index[i]) for i in ([0, 1, 2], [5, 4, 3]))
    trainer = tfz.Trainer(jnp.sum, jnp.ones(6), optax.adam(0.1), via=tfz.tied(*specs))
    trainer.save(file := tmp_path / "run.safetensors")
    assert b"tied(the root, the root) #56a57155" in file.read_bytes()
