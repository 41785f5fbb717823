"""What is saved comes back, bit for bit, as the sort of leaf that `like` has."""

import collections
import dataclasses
import enum
import json
from pathlib import Path

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import safetensors.numpy
from exact import assert_same_bits, bits, random_bits
from flax import nnx
from hypothesis import given
from hypothesis import strategies as st
from strategies import SHAPES, awkward_leaves, elements, trees

import treefreeze as tfz

NARROW = ["bfloat16", "float8_e4m3fn", "float8_e5m2", "float8_e4m3b11fnuz", "float16", "complex64"]
WIDE = ["float64", "complex128", "int64", "uint64", ">f4", "int4", "float4_e2m1fn"]


@pytest.fixture
def file(tmp_path):
    return tmp_path / "tree.safetensors"


def blank(leaf):
    """A leaf of the same sort, with other values."""
    if isinstance(leaf, jax.Array):
        return jnp.zeros_like(leaf)
    if isinstance(leaf, np.ndarray | np.generic):
        return np.zeros_like(leaf) if leaf.dtype.kind not in "OSU" else leaf
    return type(leaf)() if isinstance(leaf, int | float | complex) else leaf


def round_trip(file, tree):
    tfz.save(file, tree)
    return tfz.load(file, jax.tree.map(blank, tree), require=True)


@given(tree=trees(awkward_leaves))
def test_load_undoes_save(tmp_path_factory, tree):
    assert_same_bits(round_trip(tmp_path_factory.mktemp("law") / "tree", tree), tree)


@given(data=st.data(), shape=st.sampled_from(SHAPES[1:]), convert=st.sampled_from([np, jnp]))
def test_a_partial_save_changes_only_its_elements(tmp_path_factory, data, shape, convert):
    spec, mask = data.draw(elements(shape))
    new, old = (random_bits(shape, jnp.bfloat16, seed) for seed in (1, 2))
    file = tmp_path_factory.mktemp("law") / "part"
    tfz.save(file, convert.asarray(new), spec)
    loaded = tfz.load(file, convert.asarray(old), require=spec)
    expected = np.where(mask, new.view(np.uint16), old.view(np.uint16)).view(new.dtype)
    assert bits(loaded) == bits(expected)
    assert isinstance(loaded, convert.ndarray)


@pytest.mark.parametrize("dtype", NARROW + WIDE)
def test_every_dtype_keeps_its_bits(file, dtype):
    tree = [random_bits(shape, dtype) for shape in [(), (0, 2), (3, 2)]]
    tree += list(map(jnp.asarray, tree)) if dtype in NARROW else []
    loaded = round_trip(file, tree)
    assert_same_bits(loaded, tree)
    assert list(map(type, loaded)) == list(map(type, tree))


def test_transposed_and_strided_numpy_arrays_round_trip(file):
    base = np.arange(24.0).reshape(4, 6)
    tree = [base.T, base[::2, ::-3], np.broadcast_to(base[0], (2, 6)), (base + 1j).T]
    assert_same_bits(round_trip(file, tree), tree)


def test_python_numbers_keep_their_types_and_all_their_digits(file):
    tree = [True, 0, -(2**63), 2**63, -(7**6000), 0.1, -0.0, float("inf"), complex(-0.0, 1e-320)]
    loaded = round_trip(file, tree)
    assert list(map(type, loaded)) == list(map(type, tree))
    assert loaded == tree
    assert repr(loaded[5:]) == repr(tree[5:])


def test_an_enum_and_a_numpy_scalar_stay_what_they_are(file):
    Mode = enum.IntEnum("Mode", "TRAIN TEST")
    tfz.save(file, [Mode.TEST, np.float64(0.1)])
    mode, scalar = tfz.load(file, [Mode.TRAIN, np.float64(0)])
    assert mode is Mode.TEST
    assert (type(scalar), scalar) == (np.float64, 0.1)


@pytest.mark.parametrize("impl", ["threefry2x32", "rbg"])
def test_typed_keys_round_trip_whole_and_in_part(file, impl):
    keys, others = (jax.random.split(jax.random.key(seed, impl=impl), 3) for seed in (0, 1))
    tfz.save(file, keys)
    assert bits(tfz.load(file, others)) == bits(keys)
    tfz.save(file, keys, tfz.index[1])
    assert bits(tfz.load(file, others)) == bits(jnp.stack([others[0], keys[1], others[2]]))


@pytest.mark.parametrize(
    "tree",
    [
        {"__metadata__": 1.0, "___metadata__": 2.0, "_metadata__": 3.0},
        {"a.b": 1.0, "a": {"b": 2.0}, "['a.b']": 3.0, "a/b": 4.0},
        collections.OrderedDict([(0, 1.0), ("0", 2.0)]),
        {"": {"a": 1.0}, "a": 2.0, 'é "\n': 3.0},
        1.0,
        {},
    ],
    ids=["reserved", "dots", "int and str", "odd", "root", "empty"],
)
def test_awkward_and_colliding_names_round_trip(file, tree):
    assert round_trip(file, tree) == tree


def test_colliding_names_do_not_depend_on_order(file):
    tfz.save(file, collections.OrderedDict([(0, 1.0), ("0", 2.0)]))
    assert tfz.load(file, collections.OrderedDict([("0", 0.0), (0, 0.0)])) == {0: 1.0, "0": 2.0}
    assert tfz.load(file, {"0": 0.0}, strict=False) == {"0": 2.0}


def test_a_leaf_may_have_the_name_of_another_leafs_indices(file):
    tree = {"w": jnp.arange(1.0, 4.0), "w#axis0": jnp.ones(1)}
    tfz.save(file, tree, (tfz.path("w") & tfz.index[1]) | "w#axis0")
    loaded = tfz.load(file, jax.tree.map(blank, tree))
    assert jax.tree.map(np.ndarray.tolist, jax.device_get(loaded)) == {
        "w": [0, 2, 0],
        "w#axis0": [1],
    }


def test_other_tools_read_ordinary_leaves_by_their_plain_names(file):
    model = eqx.nn.MLP(2, 2, 2, 1, use_bias=False, use_final_bias=False, key=jax.random.key(0))
    tfz.save(str(file), model, True)
    stored = safetensors.numpy.load_file(file)
    assert set(stored) == {"layers.0.weight", "layers.1.weight"}
    assert bits(stored["layers.1.weight"]) == bits(model.layers[1].weight)


def test_a_float_that_training_made_an_array_loads_into_the_float(file):
    like = {"c": 2.0, "d": 1}
    trainer = tfz.Trainer(lambda m: m["c"] ** 2 * m["d"], like, optax.sgd(0.125))
    trainer.step()
    tfz.save(file, trainer.model)
    assert_same_bits(tfz.load(file, like), {"c": 1.5, "d": 1})


def test_a_python_number_loads_into_the_array_that_jit_made_of_it(file):
    tfz.save(file, {"c": 0.1, "d": 7})
    loaded = tfz.load(file, jax.jit(lambda tree: tree)({"c": 0.0, "d": 0}))
    assert_same_bits(loaded, {"c": jnp.float32(0.1), "d": jnp.int32(7)})


def test_loading_keeps_weak_types_and_so_causes_no_recompilation(file):
    like = [jnp.asarray(0.0), jnp.full(3, 0.0), jnp.zeros(3)]
    tfz.save(file, [np.float32(2), np.ones(3, np.float32), np.ones(3, np.float32)])
    loaded = tfz.load(file, like)
    assert list(map(jax.typeof, loaded)) == list(map(jax.typeof, like))
    assert [leaf.tolist() for leaf in loaded] == [2, [1, 1, 1], [1, 1, 1]]
    assert not any(leaf.committed for leaf in loaded)


def test_an_abstract_like_is_filled_without_rounding(file):
    tree = {"key": jax.random.key(3), "w": jnp.ones(2), "wide": np.array([0.1])}
    tfz.save(file, tree)
    like = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype), tree)
    assert_same_bits(tfz.load(file, like), tree)


def test_like_is_not_changed_and_lends_its_other_leaves(file):
    like = {"other": jnp.ones(2), "w": np.zeros(3)}
    tfz.save(file, {"w": np.ones(3)}, tfz.index[0])
    loaded = tfz.load(file, like)
    assert loaded["other"] is like["other"]
    assert (loaded["w"].tolist(), like["w"].tolist()) == ([1, 0, 0], [0, 0, 0])


@pytest.mark.parametrize("axis_type", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit])
@pytest.mark.parametrize("key", [np.s_[:], np.s_[-3:], np.s_[:, 1], np.s_[[0, 9], [1, 3]]], ids=str)
def test_loaded_arrays_keep_the_sharding_of_like(file, axis_type, key):
    mesh = jax.make_mesh((4, 2), ("a", "b"), axis_types=(axis_type,) * 2)
    sharding = jax.NamedSharding(mesh, jax.P("a", "b"))
    new, expected = np.arange(64, dtype=np.float32).reshape(16, 4), np.zeros((16, 4), np.float32)
    tfz.save(file, jax.device_put(new, sharding), tfz.index[key])
    loaded = tfz.load(file, jax.device_put(expected.copy(), sharding))
    expected[key] = new[key]
    assert bits(loaded) == bits(expected)
    assert loaded.sharding == sharding


def test_an_abstract_like_from_eval_shape_gives_its_sharding(file):
    tfz.save(file, np.ones(8, np.float32))
    with jax.set_mesh(mesh := jax.make_mesh((8,), ("a",), (jax.sharding.AxisType.Explicit,))):
        loaded = tfz.load(file, jax.eval_shape(lambda: jnp.zeros(8, out_sharding=jax.P("a"))))
    assert loaded.sharding == jax.NamedSharding(mesh, jax.P("a"))


class Tied(nnx.Module):
    def __init__(self, value, tie=True):
        self.first = nnx.Param(jnp.full(1000, value, jnp.float32))
        self.second = self.first if tie else nnx.Param(jnp.full(1000, -value, jnp.float32))


def test_a_tied_variable_is_stored_once_and_stays_tied(file):
    tfz.save(file, Tied(1))
    assert file.stat().st_size < 4500
    loaded = tfz.load(file, like := Tied(0), require=True)
    assert loaded.first is loaded.second
    assert (loaded.second[0], like.second[0]) == (1, 0)
    assert tfz.load(file, Tied(0, tie=False)).second[0] == 1


def test_either_name_of_a_tied_variable_loads_it(file):
    tfz.save(file, Tied(1), "second")
    assert tfz.load(file, Tied(0), require="first").first[0] == 1


def test_two_different_values_for_one_tied_variable_are_refused(file):
    tfz.save(file, Tied(1, tie=False))
    with pytest.raises(ValueError, match="one leaf in the tree, but differ in the file"):
        tfz.load(file, Tied(0))


@pytest.mark.parametrize(
    ("key", "overhead"),
    [(np.s_[-8:], 1.05), (np.random.default_rng(0).random((2000, 500)) < 0.5, 1.07)],
    ids=["rows", "pruning mask"],
)
def test_a_delta_is_about_as_large_as_its_values(file, key, overhead):
    table = random_bits((2000, 500), np.float32)
    tfz.save(file, {"other": table, "table": table}, tfz.path("table") & tfz.index[key])
    assert file.stat().st_size < overhead * table[key].nbytes
    loaded = tfz.load(file, {"table": np.zeros_like(table)})["table"]
    assert bits(loaded[key]) == bits(table[key])
    assert np.count_nonzero(loaded.view(np.uint32)) == table[key].size


def test_arrays_that_jax_cannot_see_are_not_dropped_silently(file):
    hidden = dataclasses.make_dataclass("Layer", ["w"])(jnp.ones(2))
    with pytest.warns(UserWarning, match='inside "layer" are not saved'):
        tfz.save(file, {"layer": hidden, "w": 1.0})


FORMAT_1 = Path(__file__).with_name("format-1.safetensors")


def format_1_tree():
    """What `format-1.safetensors` was saved from. Never write that file again."""
    grid = np.arange(1, 13, dtype=np.float32).reshape(3, 4)
    return {
        "__metadata__": np.array([1.5, -2], jnp.bfloat16),
        "a": {"b": np.array([0.1 + 2j])},
        "a.b": np.array([0.5], jnp.float8_e4m3fn),
        "block": grid,
        "key": jax.random.wrap_key_data(np.array([1, 2], np.uint32), impl="threefry2x32"),
        "numbers": [True, -3, 2**70, 0.1, 1 - 2j],
        "points": grid,
        "pruned": np.ones(200, np.int8),
        "tied": [nnx.Param(grid)] * 2,
    }


FORMAT_1_PARTS = {"block": np.s_[::2, 1:3], "points": np.s_[[0, 2], [3, 1]], "pruned": np.s_[::2]}


def test_a_file_of_format_1_still_opens():
    expected = format_1_tree()
    like = jax.tree.map(blank, expected)
    for name, key in FORMAT_1_PARTS.items():
        part = np.zeros_like(expected[name])
        part[key] = expected[name][key]
        expected[name] = part
    assert_same_bits(tfz.load(FORMAT_1, like), expected)
    with safetensors.safe_open(FORMAT_1, "numpy") as stored:
        assert stored.metadata()["treefreeze.format"] == "1"
        assert "bits" in json.loads(stored.metadata()["treefreeze.parts"])["pruned"]["axes"][0]
