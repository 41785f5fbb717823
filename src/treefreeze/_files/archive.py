"""Named numeric leaves in one versioned, checksummed safetensors file, read one at a time."""

import contextlib
import errno
import json
import math
import os
import re
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeAlias

import jax
import numpy as np
import safetensors
import safetensors.numpy
from jax.typing import DTypeLike

from treefreeze._errors import printable, quoted
from treefreeze._files import tensors
from treefreeze._files.atomic import replacing

File: TypeAlias = str | os.PathLike[str]

NEWEST_FORMAT = 2
_VERSION, _TYPES, _CHECKSUM = "treefreeze.format", "treefreeze.types", "treefreeze.crc32"
# safetensors keeps "__metadata__" for itself, so each name of this form gains an underscore.
_RESERVED = re.compile(r"__+metadata__")

_CHUNK = 2**20  # elements
_ALIGNMENT = 64  # On a CPU, JAX takes over an array that is so aligned, and copies any other.
_CONVERT = "Convert it with safetensors, or load it with its own library and `save` the arrays."
_FOREIGN = {
    b"version https://git-lfs": "a Git LFS pointer. Run `git lfs pull` to fetch the real file.",
    b"PK\x03\x04": f"a zip archive, as a PyTorch .bin or .pt and a NumPy .npz are. {_CONVERT}",
    **{
        bytes([0x80, protocol]): f"a pickle, as an old PyTorch .bin is. {_CONVERT}"
        for protocol in range(2, 6)
    },
    b"\x93NUMPY": f"a NumPy .npy file. {_CONVERT}",
    b"\x89HDF": f"an HDF5 file. {_CONVERT}",
    b"GGUF": f"a GGUF file. {_CONVERT}",
    (b"<!DOCTYPE", b"<!doctype", b"<html"): "a web page. Download the file that it links to.",
}

PARTS, TIES = "treefreeze.parts", "treefreeze.ties"


def write(
    file: File, entries: Mapping[str, Any], metadata: Mapping[str, str], *, version: int = 1
) -> None:
    """Write arrays, typed keys and Python numbers. If this fails, an older file is intact.

    Args:
        file: The path to write.
        entries: The leaves, by name.
        metadata: Strings to store with them.
        version: The oldest format whose readers understand the file.
    """
    path = as_path(file)
    if os.path.basename(file) in ("", os.curdir):  # `Path` drops the slash of "runs/"
        raise IsADirectoryError(errno.EISDIR, "This is a folder; name a file in it", str(file))
    for name, leaf in entries.items():
        tensors.check_savable(name, leaf)
    arrays, tags = {}, {}
    for name, leaf in entries.items():
        key = f"_{name}" if _RESERVED.fullmatch(name) else name
        arrays[key], tag = tensors.encode(leaf)
        if tag:
            tags[key] = tag
    # Hugging Face's readers refuse a file that has metadata, but not this "format".
    header = {"format": "pt", **metadata, _VERSION: str(version), _TYPES: json.dumps(tags)}
    layout = {key: (array.shape, array.dtype) for key, array in arrays.items()}
    header[_CHECKSUM] = _checksum(header, layout, lambda key: [arrays[key]])
    with replacing(path) as temporary:
        try:
            safetensors.numpy.save_file(arrays, temporary, header)
        except safetensors.SafetensorError as error:
            message = f"Cannot write {quoted(str(path))}, which is left as it was: {error}"
            if code := re.search(r"\(os error (\d+)\)", str(error)):
                raise OSError(int(code[1]), message) from None
            raise OSError(message) from None


class Archive:
    """An open file from `write`, or a plain safetensors file. Entries are read when asked for.

    Attributes:
        names: The entries' names.
        metadata: The metadata, without the keys that only this module reads.

    Raises:
        ValueError: The file is damaged, is not safetensors, or has a newer format.
    """

    def __init__(self, file: File) -> None:
        self.file = file
        self._reader = reader = TensorReader(as_path(file))
        own = (_VERSION, _TYPES, _CHECKSUM)
        is_plain = not reader.metadata.keys() & own
        try:
            if not is_plain:
                self._verify()
            self._tags = json_object(file, reader.metadata, _TYPES)
        except BaseException:
            self.close()
            raise
        self._keys = {
            key[1:] if not is_plain and _RESERVED.fullmatch(key) else key: key
            for key in reader.layout
        }
        self.names = self._keys.keys()
        self.metadata = {key: text for key, text in reader.metadata.items() if key not in own}

    def close(self) -> None:
        self._reader.close()

    def peek(self, name: str) -> Any:
        """An entry's shape and dtype; a Python number itself; or `None` if NumPy has no dtype."""
        key = self._keys[name]
        shape, dtype = self._reader.layout[key]
        if key not in self._tags:
            return None if dtype is None else jax.ShapeDtypeStruct(shape, dtype)
        value = self.read(name)
        return jax.ShapeDtypeStruct(value.shape, value.dtype) if hasattr(value, "shape") else value

    def read(self, name: str, dtype: DTypeLike | None = None) -> Any:
        """A NumPy array, a Python number or a typed key. `dtype` casts as `tensors.cast` does."""
        key = self._keys[name]
        if key not in self._tags:
            return self._reader.read(key, dtype)
        try:
            value = tensors.decode(self._reader.read(key), str(self._tags[key]))
        except ValueError as error:
            subject = f"{quoted(name)} from {quoted(str(self.file))}"
            raise ValueError(f"Cannot read {subject}: {printable(str(error))}.") from None
        return value if dtype is None else tensors.cast(value, dtype)

    def _verify(self) -> None:
        reader, metadata = self._reader, dict(self._reader.metadata)
        _check_version(self.file, metadata.get(_VERSION, ""))
        stored = metadata.pop(_CHECKSUM, None)
        is_readable = all(dtype is not None for _, dtype in reader.layout.values())
        if not is_readable or stored != _checksum(metadata, reader.layout, reader.chunks):
            raise damaged(self.file, "its contents do not match their checksum")


def read(file: File) -> tuple[dict[str, Any], dict[str, str]]:
    """All the entries of an `Archive`, and its metadata."""
    with contextlib.closing(Archive(file)) as opened:
        return {name: opened.read(name) for name in opened.names}, opened.metadata


def json_object(file: File, metadata: Mapping[str, str], key: str) -> dict[str, Any]:
    """The JSON object under `key` in a file's metadata. Empty if there is no such key."""
    try:
        parsed = json.loads(metadata.get(key, "{}"))
    except (ValueError, RecursionError):
        parsed = None
    if not isinstance(parsed, dict):
        raise damaged(file, f'"{key}" in its metadata is not a JSON object')
    return parsed


def as_path(file: object) -> Path:
    """The path that a user means by `file`, in which `~` is the home folder."""
    if not isinstance(file, str | os.PathLike):
        raise TypeError(f"The first argument is the file's path, not a {type(file).__name__}.")
    return Path(os.path.expanduser(file))


def _check_version(file: File, version: str) -> None:
    if not re.fullmatch(r"[1-9][0-9]{0,8}", version):
        raise damaged(file, f"its format version is {version!r}")
    if int(version) > NEWEST_FORMAT:
        raise ValueError(
            f"{quoted(str(file))} has format version {version}, and this release reads up to "
            f"{NEWEST_FORMAT}.\n  Upgrade treefreeze to open it."
        )


def _checksum(
    metadata: Mapping[str, str],
    layout: Mapping[str, tuple[tuple[int, ...], Any]],
    chunks: Callable[[str], Iterable[np.ndarray]],
) -> str:
    """A CRC of the metadata, the tensors and their names, since one bit can rename a layer."""
    rows = [[name, layout[name][1].name, layout[name][0]] for name in sorted(layout)]
    crc = zlib.crc32(json.dumps([sorted(metadata.items()), rows]).encode())
    for name in sorted(layout):
        for chunk in chunks(name):
            crc = zlib.crc32(chunk.reshape(-1).view(np.uint8).data, crc)
    return f"{crc:08x}"


class TensorReader:
    """An open safetensors file. It stays the same file even if another takes its name.

    Attributes:
        metadata: The file's metadata.
        layout: Each tensor's shape and dtype, which is `None` if NumPy has no such dtype.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self._stream = path.open("rb", buffering=0)
        try:
            self._header = self._read_header()
        except BaseException:
            self.close()
            raise
        self._start = self._stream.tell()
        self.metadata: dict[str, str] = self._header.pop("__metadata__", None) or {}
        self.layout: dict[str, tuple[tuple[int, ...], np.dtype | None]] = {
            name: (tuple(entry["shape"]), tensors.DTYPES.get(entry["dtype"]))
            for name, entry in self._header.items()
        }

    def close(self) -> None:
        self._stream.close()

    def read(self, name: str, dtype: DTypeLike | None = None) -> np.ndarray:
        """A tensor, cast to a floating `dtype` if one is given.

        Raises:
            OverflowError: The cast would lose a value. The text is a clause.
        """
        shape, stored = self.layout[name]
        try:
            if stored is None:
                raise ValueError("no such dtype")
            array = _aligned_empty(shape, np.dtype(stored if dtype is None else dtype))
        except (ValueError, OverflowError):
            raise ValueError(
                f"Cannot read {quoted(name)} from {quoted(str(self.path))}: NumPy has no array of "
                f"{printable(self._header[name]['dtype'])}{list(shape)}.\n  To load the others, "
                "leave it out with `only` or `rename`."
            ) from None
        flat = array.reshape(-1)
        if array.dtype == stored:
            self._fill(flat, self._header[name]["data_offsets"][0])
        else:
            for i, chunk in enumerate(self.chunks(name)):
                flat[i * _CHUNK : (i + 1) * _CHUNK] = tensors.cast(chunk, array.dtype)
        return array

    def chunks(self, name: str) -> Iterator[np.ndarray]:
        """A tensor's elements in order, a few megabytes at a time."""
        shape, dtype = self.layout[name]
        size, offset = math.prod(shape), self._header[name]["data_offsets"][0]
        for start in range(0, size, _CHUNK):
            chunk = np.empty(min(_CHUNK, size - start), dtype)
            self._fill(chunk, offset + start * chunk.itemsize)
            yield chunk

    def _fill(self, flat: np.ndarray, offset: int) -> None:
        self._stream.seek(self._start + offset)
        rest = flat.view(np.uint8).data
        while rest:  # One call reads at most 2 GB.
            if not (count := self._stream.readinto(rest)):
                raise damaged(self.path, "it was cut short while it was read")
            rest = rest[count:]

    def _read_header(self) -> dict[str, Any]:
        try:
            # This checks each shape and offset against the file's size. But it cannot hand
            # float8 to NumPy, so the bytes are read here.
            with safetensors.safe_open(self.path, "numpy"):
                return json.loads(self._stream.read(int.from_bytes(self._stream.read(8), "little")))
        except (safetensors.SafetensorError, ValueError) as error:
            self._stream.seek(0)
            head, subject = self._stream.read(32), quoted(str(self.path))
            # A header's length can begin with any two bytes, but a brace follows it.
            for magic, kind in _FOREIGN.items():
                if head.startswith(magic) and head[7:9] != b"\0{":
                    raise ValueError(f"{subject} is not a safetensors file, but {kind}") from None
            raise ValueError(
                f"{subject} is not a safetensors file, or is damaged or cut short "
                f"({self.path.stat().st_size:,} bytes): {printable(str(error))}."
            ) from None


def damaged(file: File, reason: str) -> ValueError:
    return ValueError(
        f"{quoted(str(file))} is damaged: {printable(reason)}.\n"
        "  Copy it again, or use another save."
    )


@contextlib.contextmanager
def reading(file: File, record: str) -> Iterator[None]:
    """Blame the file for what goes wrong while a record in its metadata is taken apart."""
    try:
        yield
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise damaged(file, f"its {record} is malformed ({error})") from None


def _aligned_empty(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    size = math.prod(shape) * dtype.itemsize
    memory = np.empty(size + _ALIGNMENT, np.uint8)
    start = -memory.ctypes.data % _ALIGNMENT
    return memory[start : start + size].view(dtype).reshape(shape)
