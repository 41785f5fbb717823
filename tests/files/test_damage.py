"""A bad file gives a clear error, and a failed save costs nothing."""

import json
import os
import pickle
import stat
import tracemalloc
from pathlib import Path

import jax
import numpy as np
import pytest
import safetensors.numpy
from exact import assert_same_bits
from hypothesis import given
from hypothesis import strategies as st
from strategies import examples

import treefreeze as tfz
from treefreeze._files import archive

SAVED = {"layer4": np.arange(12.0).reshape(4, 3), "layer5": np.ones((4, 3)), "n": 2**70}
LIKE = jax.tree.map(lambda leaf: leaf * 0, SAVED)


@pytest.fixture
def file(tmp_path):
    return tmp_path / "tree.safetensors"


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    """The bytes of a good file, what it loads as, and a place to write a bad one."""
    file = tmp_path_factory.mktemp("damage") / "tree.safetensors"
    tfz.save(file, SAVED, (tfz.path("layer4") & tfz.index[1:3]) | "n")
    return file.read_bytes(), tfz.load(file, LIKE), file


@examples(400)
@given(data=st.data())
def test_a_damaged_file_is_refused_or_loads_as_before(original, data):
    good, expected, file = original
    content = bytearray(good)
    places = st.integers(0, len(good) - 1)
    # Digits keep the header valid JSON, so they get past the first check.
    values = st.integers(0, 255) | st.sampled_from(b"0123456789")
    for place, value in data.draw(st.lists(st.tuples(places, values), max_size=3)):
        content[place] = value
    file.write_bytes(content[: data.draw(st.none() | places)])
    tracemalloc.start()
    try:
        outcome = tfz.load(file, LIKE)
    except ValueError as error:
        outcome = error
    finally:
        _, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
    assert peak < 1e6
    if isinstance(outcome, ValueError):
        assert str(file) in str(outcome)
    else:
        assert_same_bits(outcome, expected)


def test_one_changed_digit_cannot_move_values_to_another_layer(file):
    tfz.save(file, SAVED, "layer4")
    file.write_bytes(file.read_bytes().replace(b"layer4", b"layer5"))
    with pytest.raises(ValueError, match="checksum"):
        tfz.load(file, LIKE)


def with_header(header, body=b""):
    text = json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + body


@pytest.mark.parametrize(
    "content",
    [
        b"",
        b"version https://git-lfs.github.com/spec/v1\n",
        pickle.dumps(SAVED),
        (2**62).to_bytes(8, "little") + b"{}",
        with_header({"w": {"dtype": "F32", "shape": [2**40], "data_offsets": [0, 2**42]}}),
        with_header({"w": {"dtype": "F32", "shape": [2**40], "data_offsets": [0, 4]}}, b"1234"),
        with_header({"w": {"dtype": "F32", "shape": [0, 2**63], "data_offsets": [0, 0]}}),
        with_header({"w": {"dtype": "F4", "shape": [2], "data_offsets": [0, 1]}}, b"1"),
    ],
    ids=["empty", "text", "pickle", "long header", "huge", "lying", "huge and empty", "packed"],
)
def test_a_foreign_file_is_refused_by_name(file, content):
    file.write_bytes(content)
    with pytest.raises(ValueError, match=file.name):
        tfz.load(file, LIKE)


def test_a_newer_format_asks_for_a_newer_release(file):
    safetensors.numpy.save_file({}, file, {"treefreeze.format": "3"})
    with pytest.raises(ValueError, match=r"(?s)tree\.safetensors.*version 3.*Upgrade"):
        tfz.load(file, LIKE)


ROWS = {"shape": [4, 3], "axes": [{"indices": "i"}, None]}


@pytest.mark.parametrize(
    ("record", "indices", "complaint"),
    [
        (ROWS, np.uint8([1, 4]), "index 4 is out of range"),
        (ROWS, np.uint64([1, 2**63]), "out of range"),
        (ROWS, np.uint8([1, 1]), "repeated"),
        (ROWS, np.uint8([2, 1]), "out of order"),
        (ROWS, np.uint8([]), "empty"),
        (ROWS, np.int8([-1, 1]), "unsigned"),
        (ROWS, np.uint8([0, 1, 2]), r"values of shape \(3, 3\)"),
        ({**ROWS, "axes": [{"bits": "i"}, None]}, np.uint8([0b10000001]), "out of range"),
        ({**ROWS, "axes": [{"indices": "j"}, None]}, np.uint8([0, 1]), "missing"),
        ({**ROWS, "axes": [None, None]}, np.uint8([0, 1]), "malformed"),
        ({**ROWS, "shape": [4, "3"]}, np.uint8([0, 1]), "its shape"),
        ({"shape": [4, 3], "flat": {"indices": "i"}}, np.uint8([0, 12]), "out of range"),
        ([], np.uint8([0, 1]), "malformed"),
    ],
)
def test_bad_indices_are_refused_even_under_a_good_checksum(file, record, indices, complaint):
    parts = {"treefreeze.parts": json.dumps({"layer4": record})}
    archive.write(file, {"layer4": np.ones((2, 3)), "i": indices}, parts)
    with pytest.raises(ValueError, match=rf'tree\.safetensors.*"layer4".*{complaint}'):
        tfz.load(file, LIKE)


@pytest.mark.parametrize("failure", [OSError("disk full"), KeyboardInterrupt()], ids=repr)
def test_a_failure_halfway_through_save_leaves_the_old_file(file, monkeypatch, failure):
    def write_half(arrays, path, metadata):
        Path(path).write_bytes(b"half")
        raise failure

    tfz.save(file, SAVED)
    monkeypatch.setattr(safetensors.numpy, "save_file", write_half)
    with pytest.raises(type(failure)):
        tfz.save(file, LIKE)
    assert_same_bits(tfz.load(file, LIKE), SAVED)
    assert list(file.parent.iterdir()) == [file]


def test_missing_folders_are_made_and_a_missing_file_is_named(tmp_path):
    file = tmp_path / "runs" / "1" / ("long" * 60)
    with pytest.raises(FileNotFoundError, match="longlong"):
        tfz.load(file, 0.0)
    tfz.save(file, 1.0)
    assert tfz.load(str(file), 0.0) == 1.0


def test_only_a_regular_file_is_replaced(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(OSError, match="not a regular file"):
        tfz.save(tmp_path / "pipe", 1.0)
    with pytest.raises(IsADirectoryError):
        tfz.save(tmp_path, 1.0)


def test_saving_through_a_link_keeps_the_link(file):
    tfz.save(file, 1.0)
    (link := file.with_name("latest")).symlink_to(file.name)
    tfz.save(link, 2.0)
    assert link.is_symlink()
    assert tfz.load(file, 0.0) == 2.0


def test_permissions_are_those_that_open_would_leave(file):
    (ordinary := file.with_name("ordinary")).write_text("")
    tfz.save(file, 1.0)
    assert file.stat().st_mode == ordinary.stat().st_mode
    file.chmod(0o640)
    tfz.save(file, 2.0)
    assert stat.S_IMODE(file.stat().st_mode) == 0o640


def test_a_read_only_file_is_not_replaced(file, monkeypatch):
    tfz.save(file, 1.0)
    monkeypatch.setattr(os, "access", lambda *_: False)  # root may write to any file
    with pytest.raises(PermissionError, match="read-only"):
        tfz.save(file, 2.0)
    assert tfz.load(file, 0.0) == 1.0
