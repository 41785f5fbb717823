"""Checkpoints from other tools: sharded, in another dtype, under other names, and large."""

import errno
import io
import json
import os
import pickle
import signal
import subprocess
import sys
import tracemalloc
import zipfile
from pathlib import Path

import huggingface_hub
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy
from exact import assert_same_bits, bits
from flax import nnx

import treefreeze as tfz
from treefreeze._files import archive

WEIGHTS = {
    "model.head": np.arange(6, dtype=np.float32).reshape(3, 2),
    "model.layers.0.w": np.float32([1, 2]),
    "model.layers.1.w": np.float32([3, 4]),
}
INDEX = "model.safetensors.index.json"


@pytest.fixture
def file(tmp_path):
    return tmp_path / "model.safetensors"


@pytest.fixture
def sharded(tmp_path):
    """A folder that Hugging Face's own code has cut into one shard for each tensor."""
    split = huggingface_hub.split_state_dict_into_shards_factory(
        WEIGHTS,
        get_storage_size=lambda array: array.nbytes,
        filename_pattern="model{suffix}.safetensors",
        max_shard_size=8,
    )
    for shard, names in split.filename_to_tensors.items():
        safetensors.numpy.save_file({name: WEIGHTS[name] for name in names}, tmp_path / shard)
    index = {"metadata": split.metadata, "weight_map": split.tensor_to_filename}
    (tmp_path / INDEX).write_text(json.dumps(index))
    return tmp_path


def fresh(head=(3, 2), dtype=jnp.float32):
    return {"head": jnp.zeros(head, dtype), "layers": [{"w": jnp.zeros(2, dtype)}] * 2}


def unprefixed(name):
    return name.removeprefix("model.")


def shard_of(folder, name):
    return folder / json.loads((folder / INDEX).read_text())["weight_map"][name]


def test_without_a_tree_the_result_is_a_flat_dict(file):
    tied = nnx.Param(jnp.ones(2))
    leaves = {"key": jax.random.key(1), "n": 3, "wide": np.array([0.1 + 1j])}
    tfz.save(file, {"a": [tied, tied], **leaves})
    loaded = tfz.load(file)
    assert_same_bits(loaded, {"a.0": jnp.ones(2), "a.1": jnp.ones(2), **leaves})
    assert isinstance(loaded["a.0"], jax.Array)
    assert list(tfz.load(file, only="a", rename=lambda n: None if n == "a.0" else n)) == ["a.1"]
    with pytest.raises(ValueError, match="not in the tree"):
        tfz.load(file, None)


def test_a_partly_saved_leaf_needs_a_tree(file):
    tfz.save(file, {"b": 1.0, "w": jnp.ones(3)}, tfz.index[0] | "b")
    with pytest.raises(ValueError, match=r'(?s)Only some elements of "w".*`like`'):
        tfz.load(file)
    assert tfz.load(file, only="b") == {"b": 1.0}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_an_index_and_its_folder_load_every_shard(sharded, encoding):
    (sharded / INDEX).write_text((sharded / INDEX).read_text(), encoding)
    assert_same_bits(tfz.load(sharded / INDEX), WEIGHTS)
    loaded = tfz.load(str(sharded), {"model": fresh()}, require=True)
    assert loaded["model"]["layers"][1]["w"].tolist() == [3, 4]


def test_a_folder_must_hold_exactly_one_checkpoint(sharded, file):
    tfz.save(file, {"w": 1.0})
    with pytest.raises(ValueError, match=r'several checkpoints: ".*json", "model.safetensors"'):
        tfz.load(sharded)
    (sharded / INDEX).unlink()
    assert tfz.load(sharded) == {"w": 1.0}
    file.unlink()
    with pytest.raises(FileNotFoundError, match=r"no model\.safetensors.*00001-of-00003"):
        tfz.load(sharded)


def test_only_a_shard_that_is_needed_must_be_there(sharded):
    shard_of(sharded, "model.head").unlink()
    tfz.load(sharded, {"model": fresh()}, only="model.layers", require=True)
    with pytest.raises(FileNotFoundError, match=r'"model\.head" in a shard that is missing'):
        tfz.load(sharded, {"model": fresh()})


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ('{"weight_map": {"w": "model.safetensors"', "damaged"),
        ('{"hidden_size": 8}', "weight_map"),
        ('{"weight_map": {"w": 3}}', "not a file beside it"),
        ('{"weight_map": {"w": "../model.safetensors"}}', "not a file beside it"),
        ('{"weight_map": {"w": "/model.safetensors"}}', "not a file beside it"),
        ('{"weight_map": {"w": "a", "w": "model.safetensors"}}', '"w" has two values'),
        ('{"weight_map": {"v": "model.safetensors"}}', 'does not hold "v"'),
    ],
)
def test_a_bad_index_is_refused_by_name(file, text, complaint):
    tfz.save(file, {"w": 1.0})
    (index := file.with_name(INDEX)).write_text(text)
    with pytest.raises(ValueError, match=f"{INDEX}.*{complaint}"):
        tfz.load(index)


def test_only_keeps_a_fresh_head_of_another_size(sharded):
    like = fresh(head=(5, 2))
    with pytest.raises(ValueError, match=r'only=~path\("head"\)'):
        tfz.load(sharded, like, rename=unprefixed)
    loaded = tfz.load(sharded, like, rename=unprefixed, only=~tfz.path("head"), require=True)
    assert loaded["head"] is like["head"]
    assert loaded["layers"][0]["w"].tolist() == [1, 2]


@pytest.mark.parametrize("saved", [np.s_[:], np.s_[1:3]], ids=str)
def test_only_and_require_go_down_to_elements(file, saved):
    tfz.save(file, jnp.arange(1.0, 5.0), tfz.index[saved])
    loaded = tfz.load(file, jnp.zeros(4), only=tfz.index[2:], require=tfz.index[:3])
    assert loaded.tolist() == [0, 0, 3, 4 if saved == np.s_[:] else 0]


def test_only_knows_a_tied_variable_by_any_of_its_names(file):
    tfz.save(file, {"embed": jnp.ones(2)})
    like = dict.fromkeys(["embed", "head"], nnx.Param(jnp.zeros(2)))
    assert tfz.load(file, like, only="head")["embed"][0] == 1
    assert tfz.load(file, like, only=~tfz.path("head"))["embed"][0] == 0


FLOATS = ["float64", "float32", "bfloat16", "float16", "float8_e4m3fn", "float4_e2m1fn"]


@pytest.mark.parametrize("stored", FLOATS)
def test_cast_converts_between_any_floating_dtypes(file, stored):
    values = np.array([-1.5, -0.0, 4.0])
    tfz.save(file, values.astype(stored))
    for dtype in FLOATS:
        assert bits(tfz.load(file, np.ones(3, dtype), cast=True)) == bits(values.astype(dtype))


def test_cast_is_suggested_and_rounds_to_nearest(file):
    values = np.random.default_rng(0).normal(size=2**20 + 5).astype(np.float32)
    values[:2] = np.inf, np.nan
    tfz.save(file, values)
    like = jax.ShapeDtypeStruct(values.shape, jnp.bfloat16)
    with pytest.raises(ValueError, match="pass cast=True"):
        tfz.load(file, like)
    assert bits(tfz.load(file, like, cast=True)) == bits(values.astype(jnp.bfloat16))


@pytest.mark.parametrize(
    ("value", "dtype", "complaint"),
    [
        (np.float32(7e4), "float16", "70000 overflows float16"),
        (np.float64(1e300), "float32", "overflows"),
        (np.float32(500), "float8_e4m3fn", "overflows"),
        (np.float32(np.inf), "float8_e4m3fn", "overflows"),
        (np.float32(9), "float4_e2m1fn", "overflows"),
        (np.float32(1), "int32", "the file has"),
        (np.int32(1), "float32", "the file has"),
        (np.complex64(1j), "float32", "the file has"),
    ],
)
def test_cast_changes_no_value_by_more_than_rounding(file, value, dtype, complaint):
    tfz.save(file, {"w": np.full(2, value)})
    with pytest.raises(ValueError, match=f'"w": .*{complaint}'):
        tfz.load(file, {"w": np.zeros(2, dtype)}, cast=True)


def test_rename_must_give_each_name_once(sharded):
    with pytest.raises(ValueError, match=r'both "model.layers.0.w" and "model.layers.1.w" into "w'):
        tfz.load(sharded, rename=lambda name: name.split(".")[-1])
    with pytest.raises(TypeError, match=r'not False for "model\.head"'):
        tfz.load(sharded, rename=lambda name: "layers" in name and name)
    with pytest.raises(TypeError, match=r"table\.get"):
        tfz.load(sharded, rename={"a": "b"})


@pytest.mark.parametrize("nest", [lambda m: m, lambda m: {"net": m}, lambda m: {"a": {"model": m}}])
def test_the_rename_that_is_suggested_for_a_prefix_works(sharded, nest):
    with pytest.raises(ValueError, match="rename=") as error:
        tfz.load(sharded, nest(fresh()))
    code = str(error.value).partition("rename=")[2].partition(". To skip")[0]
    loaded = tfz.load(sharded, nest(fresh()), rename=eval(code), require=True)
    assert_same_bits(jax.tree.leaves(loaded), list(WEIGHTS.values()))
    with pytest.warns(UserWarning, match="Nothing was loaded.*rename=lambda"):
        tfz.load(sharded, nest(fresh()), strict=False)


def test_no_rename_is_suggested_from_one_layer_to_another(file):
    tfz.save(file, {"layers": {"5": {"w": 1.0}}})
    with pytest.raises(ValueError, match="strict=False") as error:
        tfz.load(file, {"layers": [{"w": 0.0}]})
    assert "rename" not in str(error.value).partition("does not fit")[2]


def peak_memory(function):
    tracemalloc.start()
    try:
        return function(), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("save", [safetensors.numpy.save_file, lambda t, f: tfz.save(f, t)])
def test_loading_holds_little_more_than_its_result(file, save):
    save({"large": (large := np.ones(2**23, np.float32)), "small": np.ones(2, np.float32)}, file)
    loaded, peak = peak_memory(lambda: tfz.load(file))
    assert peak < 1.25 * large.nbytes
    assert loaded["large"].unsafe_buffer_pointer() % 64 == 0
    _, peak = peak_memory(lambda: tfz.load(file, only="small"))
    assert peak < 0.3 * large.nbytes


@pytest.mark.skipif(not Path("/proc/self/io").exists(), reason="only Linux counts bytes read")
def test_one_tensor_of_a_plain_file_is_read_alone(file):
    safetensors.numpy.save_file({"large": np.ones(2**21), "small": np.ones(2)}, file)

    def bytes_read():
        tfz.load(file, {"small": np.zeros(2)}, strict=False)
        return int(Path("/proc/self/io").read_text().split()[1])

    assert -(bytes_read() - bytes_read()) < 10_000


def test_a_dtype_that_numpy_lacks_is_an_error_only_if_it_is_wanted(file):
    header = {
        "packed": {"dtype": "F4", "shape": [2], "data_offsets": [0, 1]},
        "w": {"dtype": "U8", "shape": [1], "data_offsets": [1, 2]},
    }
    text = json.dumps(header).encode()
    file.write_bytes(len(text).to_bytes(8, "little") + text + b"\x01\x07")
    assert tfz.load(file, {"w": np.uint8([0])}, strict=False)["w"] == 7
    assert list(tfz.load(file, only="w")) == ["w"]
    with pytest.raises(ValueError, match=r'(?s)"packed".*F4\[2\].*`only`'):
        tfz.load(file)


def zipped():
    with zipfile.ZipFile(stream := io.BytesIO(), "w") as content:
        content.writestr("archive/data.pkl", "")
    return stream.getvalue()


@pytest.mark.parametrize(
    ("content", "kind"),
    [
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\n", "git lfs pull"),
        (zipped(), "PyTorch"),
        (pickle.dumps({}, protocol=2), "pickle"),
        (b"<!DOCTYPE html><html>", "web page"),
        ((0x0280).to_bytes(8, "little") + b'{"w":', "cut short"),
    ],
    ids=["lfs", "zip", "pickle", "html", "cut short like a pickle"],
)
def test_a_file_of_another_kind_is_called_what_it_is(file, content, kind):
    file.write_bytes(content)
    with pytest.raises(ValueError, match=kind):
        tfz.load(file)


def test_metadata_has_the_format_that_hugging_face_asks_for(file):
    def stored():
        with safetensors.safe_open(file, "numpy") as opened:
            return {k: v for k, v in opened.metadata().items() if not k.startswith("treefreeze.")}

    tfz.save(file, 1.0)
    assert stored() == {"format": "pt"}
    tfz.save(file, 1.0, metadata={"format": "flax", "run": "é"})
    assert stored() == {"format": "flax", "run": "é"}
    with pytest.raises(ValueError, match=r'may not set "treefreeze\.parts"'):
        tfz.save(file, 2.0, metadata={"treefreeze.parts": "{}"})
    with pytest.raises(TypeError, match="only strings, not 'step'"):
        tfz.save(file, 2.0, metadata={"step": 3})
    assert tfz.load(file, 0.0) == 1.0


def test_a_file_of_format_2_opens(file):
    archive.write(file, {"w": 1.0}, {}, version=2)
    assert tfz.load(file) == {"w": 1.0}


def test_a_tilde_is_the_home_folder_and_a_trailing_slash_is_refused(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)
    tfz.save("~/m.safetensors", 1.0)
    assert tfz.load("~/m.safetensors", 0.0) == 1.0
    with pytest.raises(IsADirectoryError, match="runs/"):
        tfz.save("runs/", 1.0)
    assert os.listdir(tmp_path) == ["home"]


@pytest.mark.skipif(sys.platform != "linux", reason="limits a file's size with a Linux signal")
def test_a_write_that_fails_gives_its_errno_and_one_that_is_killed_leaves_one_name(file):
    program = """
import resource, signal, sys, numpy, treefreeze
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))
try:
    treefreeze.save(sys.argv[1], numpy.ones(10_000))
except OSError as error:
    print(error.errno, flush=True)
signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
treefreeze.save(sys.argv[1], numpy.ones(10_000))
"""
    tfz.save(file, 1.0)
    command = [sys.executable, "-B", "-c", program, file]
    child = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert (child.stdout.strip(), child.returncode) == (str(errno.EFBIG), -signal.SIGXFSZ)
    (left,) = set(file.parent.iterdir()) - {file}
    assert left.match(".treefreeze-*.tmp")
    assert tfz.load(file, 0.0) == 1.0


def test_terminal_escapes_in_stored_names_are_spelt_out(file):
    tfz.save(file, {"\x1b[2Jw": 1.0})
    with pytest.raises(ValueError, match=r"\\x1b\[2Jw") as error:
        tfz.load(file, {"\x1b[2Jv": 0.0})
    assert "\x1b" not in str(error.value)
