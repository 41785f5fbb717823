"""Named numeric leaves in one versioned, checksummed safetensors file."""

import json
import os
import re
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import safetensors
import safetensors.numpy

from treefreeze._errors import quoted
from treefreeze._files import tensors
from treefreeze._files.atomic import replacing

File: TypeAlias = str | os.PathLike[str]

FORMAT = 1
_VERSION, _TYPES, _CHECKSUM = "treefreeze.format", "treefreeze.types", "treefreeze.crc32"
# safetensors keeps "__metadata__" for itself, so each name of this form gains an underscore.
_RESERVED = re.compile(r"__+metadata__")


def write(file: File, entries: Mapping[str, Any], metadata: Mapping[str, str]) -> None:
    """Write arrays, typed keys and Python numbers. If this fails, an older file is intact."""
    path = _as_path(file)
    for name, leaf in entries.items():
        tensors.check_savable(name, leaf)
    arrays, tags = {}, {}
    for name, leaf in entries.items():
        key = f"_{name}" if _RESERVED.fullmatch(name) else name
        arrays[key], tag = tensors.encode(leaf)
        if tag:
            tags[key] = tag
    header = {**metadata, _VERSION: str(FORMAT), _TYPES: json.dumps(tags)}
    header[_CHECKSUM] = _checksum(arrays, header)
    with replacing(path) as temporary:
        try:
            safetensors.numpy.save_file(arrays, temporary, header)
        except safetensors.SafetensorError as error:
            raise OSError(f'Cannot write "{path}", which is left as it was: {error}') from None


def read(file: File) -> tuple[dict[str, Any], dict[str, str]]:
    """The entries and metadata that `write` was given, or those of a plain safetensors file.

    Arrays come back as NumPy arrays of their stored dtypes. Python numbers and typed keys come
    back as such.

    Raises:
        ValueError: The file is damaged, is not safetensors, or has a newer format.
    """
    arrays, metadata = _read_safetensors(_as_path(file))
    if not metadata.keys() & {_VERSION, _TYPES, _CHECKSUM}:
        return arrays, metadata
    _check_version(file, metadata.get(_VERSION, ""))
    if metadata.pop(_CHECKSUM, None) != _checksum(arrays, metadata):
        raise damaged(file, "its contents do not match their checksum")
    tags = json_object(file, metadata, _TYPES)
    entries = {}
    for key, array in arrays.items():
        name = key[1:] if _RESERVED.fullmatch(key) else key
        try:
            entries[name] = tensors.decode(array, str(tags[key]) if key in tags else None)
        except ValueError as error:
            raise ValueError(f'Cannot read {quoted(name)} from "{file}": {error}.') from None
    return entries, {key: text for key, text in metadata.items() if key not in (_VERSION, _TYPES)}


def json_object(file: File, metadata: Mapping[str, str], key: str) -> dict[str, Any]:
    """The JSON object under `key` in a file's metadata. Empty if there is no such key."""
    try:
        parsed = json.loads(metadata.get(key, "{}"))
    except (ValueError, RecursionError):
        parsed = None
    if not isinstance(parsed, dict):
        raise damaged(file, f'"{key}" in its metadata is not a JSON object')
    return parsed


def damaged(file: File, reason: str) -> ValueError:
    return ValueError(f'"{file}" is damaged: {reason}.\n  Copy it again, or use another save.')


def _as_path(file: Any) -> Path:
    if not isinstance(file, str | os.PathLike):
        raise TypeError(f"The first argument is the file's path, not a {type(file).__name__}.")
    return Path(file)


def _read_safetensors(path: Path) -> tuple[dict[str, np.ndarray], dict[str, str]]:
    with path.open("rb") as stream:
        try:
            # This checks each shape and offset against the file's size. But it cannot hand
            # float8 to NumPy, so the bytes are read here.
            with safetensors.safe_open(path, "numpy"):
                header = json.loads(stream.read(int.from_bytes(stream.read(8), "little")))
        except (safetensors.SafetensorError, ValueError) as error:
            raise ValueError(
                f'"{path}" is not a safetensors file, or is damaged or cut short '
                f"({path.stat().st_size:,} bytes): {error}."
            ) from None
        metadata, start = header.pop("__metadata__", None) or {}, stream.tell()
        arrays = {}
        for name, entry in header.items():
            try:
                array = arrays[name] = np.empty(entry["shape"], tensors.DTYPES[entry["dtype"]])
            except (KeyError, TypeError, ValueError):
                raise ValueError(
                    f'Cannot read {quoted(name)} from "{path}": NumPy has no array for {entry}.'
                ) from None
            stream.seek(start + entry["data_offsets"][0])
            if stream.readinto(_bytes(array)) != array.nbytes:
                raise damaged(path, "it was cut short while it was read")
    return arrays, metadata


def _check_version(file: File, version: str) -> None:
    if not re.fullmatch(r"[1-9][0-9]{0,8}", version):
        raise damaged(file, f"its format version is {version!r}")
    if int(version) > FORMAT:
        raise ValueError(
            f'"{file}" has format version {version}, and this release reads up to {FORMAT}.\n'
            "  Upgrade treefreeze to open it."
        )


def _checksum(arrays: Mapping[str, np.ndarray], metadata: Mapping[str, str]) -> str:
    """Names count too: one flipped bit turns "layers.4" into "layers.5"."""
    names = sorted(arrays)
    layout = [[name, arrays[name].dtype.name, arrays[name].shape] for name in names]
    crc = zlib.crc32(json.dumps([sorted(metadata.items()), layout]).encode())
    for name in names:
        crc = zlib.crc32(_bytes(arrays[name]), crc)
    return f"{crc:08x}"


def _bytes(array: np.ndarray) -> memoryview:
    return array.reshape(-1).view(np.uint8).data
