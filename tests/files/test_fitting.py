"""Loading goes by name, and says what does not fit."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import safetensors.numpy
from exact import assert_same_bits

import treefreeze as tfz


@pytest.fixture
def file(tmp_path):
    return tmp_path / "tree.safetensors"


def blocks(value):
    return {"blocks": [{"w": jnp.full(2, value, jnp.float32)} for _ in range(6)]}


def test_a_blocks_file_loads_into_that_block_only(file):
    tfz.save(file, blocks(1), "blocks.5")
    assert [block["w"][0] for block in tfz.load(file, blocks(0))["blocks"]] == [0, 0, 0, 0, 0, 1]
    with pytest.raises(ValueError, match=r'Required, but not in the file: "blocks\.4\.w"'):
        tfz.load(file, blocks(0), require="blocks.4")
    with pytest.raises(ValueError, match=r'not in the tree: "blocks\.5\.w"'):
        tfz.load(file, {"blocks": blocks(0)["blocks"][:5]})


def test_one_error_lists_renamed_keys_and_wrong_shapes_and_dtypes(file):
    tfz.save(file, {"a": jnp.ones(2), "b": jnp.ones(2), "kernel": 1.0})
    with pytest.raises(ValueError, match="does not fit") as error:
        tfz.load(file, {"a": jnp.ones((2, 1)), "b": jnp.ones(2, jnp.bfloat16), "kernels": 0.0})
    for fact in (
        str(file),
        '"kernel" (nearest: "kernels")',
        '"a": the file has float32[2], the tree has float32[2, 1]',
        '"b": the file has float32[2], the tree has bfloat16[2]',
    ):
        assert fact in str(error.value)


def test_strict_false_skips_unknown_names_but_not_misfits(file):
    tfz.save(file, {"a": 1.0, "gone": jnp.ones(4)}, tfz.path("a") | tfz.index[0])
    assert tfz.load(file, {"a": 0.0, "gone": None}, strict=False) == {"a": 1.0, "gone": None}
    with pytest.raises(ValueError, match="Python float, the tree has str"):
        tfz.load(file, {"a": "text"}, strict=False)


@pytest.mark.parametrize(
    ("stored", "like"),
    [
        (1.5, 1),
        (np.float32(1.5), 1),
        (1j, 1.0),
        (2, True),
        (2**40, jnp.int32(0)),
        (1e300, jnp.float32(0)),
        (np.ones(1), 1.0),
        (np.array(0.1), jnp.float32(0)),
        (jax.random.key(0), jax.random.key(0, impl="rbg")),
        (jax.random.key(0), jax.random.PRNGKey(0)),
        (jax.random.PRNGKey(0), jax.random.split(jax.random.key(0))),
    ],
)
def test_no_value_is_changed_to_make_it_fit(file, stored, like):
    tfz.save(file, {"x": stored})
    with pytest.raises(ValueError, match='"x": the file has'):
        tfz.load(file, {"x": like})


def test_a_part_needs_a_real_leaf_of_the_same_full_shape(file):
    tfz.save(file, {"w": jnp.ones((5, 2))}, tfz.index[0])
    with pytest.raises(ValueError, match=r"part of float32\[5, 2\], the tree has float32\[6, 2\]"):
        tfz.load(file, {"w": jnp.ones((6, 2))}, require=tfz.index[0])
    with pytest.raises(ValueError, match="abstract"):
        tfz.load(file, {"w": jax.ShapeDtypeStruct((5, 2), jnp.float32)})


def test_require_counts_elements(file):
    tree = {"f": jnp.tanh, "w": jnp.ones((5, 2))}
    tfz.save(file, tree, tfz.index[:3])
    tfz.load(file, tree, require=tfz.index[1:3, 0])
    with pytest.raises(ValueError, match='file: 2 of the elements of "w"'):
        tfz.load(file, tree, require=tfz.index[2:4])
    with pytest.raises(ValueError, match=r'file: 4 of the elements of "w"\.$'):
        tfz.load(file, tree, require=True)


def test_a_typo_in_a_spec_is_an_error_and_writes_nothing(file):
    with pytest.raises(tfz.SelectionError, match="blcks"):
        tfz.save(file, blocks(1), "blcks")
    assert not file.exists()


@pytest.mark.parametrize("name", ["layer.0.w", "layer/0/w", "layer/0.w"])
def test_a_plain_file_loads_by_name_into_flat_and_nested_trees(file, name):
    w = np.array([1, 2], jnp.float8_e4m3fn)
    safetensors.numpy.save_file({name: w}, file, {"format": "pt"})
    for nest in (lambda w: {"layer": [{"w": w}]}, lambda w: {"layer/0": {"w": w}}):
        assert_same_bits(tfz.load(file, nest(np.zeros_like(w)), require=True), nest(w))


def test_a_name_that_could_mean_two_leaves_is_refused(file):
    tfz.save(file, {"a.b": 1.0})
    with pytest.raises(ValueError, match=r'Several leaves answer to "a\.b"'):
        tfz.load(file, {"a.b": 0.0, "a": {"b": 0.0}}, strict=False)


def test_the_model_can_be_taken_from_a_trainers_checkpoint(file):
    trainer = tfz.Trainer(lambda m: m["w"].sum(), like := {"w": jnp.zeros(2)}, optax.sgd(1.0))
    trainer.step()
    trainer.save(file)
    loaded = tfz.load(file, {"model": like}, strict=False, require=True)
    assert loaded["model"]["w"].tolist() == [-1, -1]


def test_an_error_points_out_a_prefix_that_the_tree_lacks(file):
    tfz.save(file, {"transformer": {"w": 1.0}})
    with pytest.raises(ValueError, match=r'"transformer\.w" \(nearest: "w"\)'):
        tfz.load(file, {"w": 0.0})


def test_leaves_without_values_are_refused_by_name(file):
    with pytest.raises(TypeError, match='"w": it is traced'):
        jax.jit(lambda w: tfz.save(file, {"w": w}))(1.0)
    with pytest.raises(TypeError, match='"w": a ShapeDtypeStruct'):
        tfz.save(file, {"w": jax.ShapeDtypeStruct((2,), jnp.float32)})
    (donated := jnp.ones(3)).delete()
    with pytest.raises(ValueError, match='"w": it was deleted'):
        tfz.save(file, {"w": donated}, tfz.index[0])
    assert not file.exists()
