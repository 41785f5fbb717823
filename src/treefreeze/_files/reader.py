"""Reading a plain safetensors file, one tensor at a time."""

import json
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import safetensors

from treefreeze._errors import printable, quoted
from treefreeze._files import tensors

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

    def read(self, name: str, dtype: Any = None) -> np.ndarray:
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


def damaged(file: Any, reason: str) -> ValueError:
    return ValueError(
        f"{quoted(str(file))} is damaged: {printable(reason)}.\n"
        "  Copy it again, or use another save."
    )


def _aligned_empty(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    size = math.prod(shape) * dtype.itemsize
    memory = np.empty(size + _ALIGNMENT, np.uint8)
    start = -memory.ctypes.data % _ALIGNMENT
    return memory[start : start + size].view(dtype).reshape(shape)
