"""Regions in a file: a JSON record that refers to tensors of indices."""

import math
import zlib
from typing import Any

import jax
import numpy as np
from jaxtyping import Integer

from treefreeze._files.names import unused
from treefreeze._regions.region import Block, Points, Region


def store_region(name: str, region: Region, entries: dict[str, Any]) -> dict[str, Any]:
    """Add a region's indices to `entries`, which already has all the leaves, and describe it."""

    def store(label: str, indices: np.ndarray, length: int) -> dict[str, str]:
        key = unused(f"{name}#{label}", entries)
        form, entries[key] = _smaller_form(np.asarray(indices), length)
        return {form: key}

    record: dict[str, Any] = {"shape": list(region.shape)}
    if isinstance(region, Points):
        record["flat"] = store("flat", region.flat, math.prod(region.shape))
    elif isinstance(region, Block):
        record["axes"] = [
            None if indices is None else store(f"axis{axis}", indices, region.shape[axis])
            for axis, indices in enumerate(region.axes)
        ]
    return record


def restore_region(record: object, entries: dict[str, Any]) -> Region:
    """The region that `store_region` described. Its indices are taken out of `entries`.

    Raises:
        ValueError: The record or the indices are not those of a region. The text is a clause.
    """
    match record:
        case {"shape": [*shape]} if not all(type(n) is int and 0 < n < 2**63 for n in shape):
            raise ValueError(f"its shape is {shape}")
        case {"shape": [_, *_] as shape, "flat": flat}:
            return Points(tuple(shape), _indices(flat, math.prod(shape), entries))
        case {"shape": [*shape], "axes": [*axes]} if len(axes) == len(shape) and any(axes):
            lines = (
                None if axis is None else _indices(axis, length, entries)
                for axis, length in zip(axes, shape, strict=True)
            )
            return Block(tuple(shape), tuple(lines))
    raise ValueError("the record of its indices is malformed")


def checksum_of(pick: bool | Region) -> str:
    """A CRC of which elements of a leaf are picked. Files are compared by it: never change it."""
    crc = zlib.crc32(repr(list(pick.cut_axes) if isinstance(pick, Block) else []).encode())
    for indices in jax.tree.leaves(pick) if isinstance(pick, Region) else ():
        crc = zlib.crc32(np.asarray([len(indices)], "<i8").tobytes(), crc)
        crc = zlib.crc32(np.asarray(indices, "<i8").tobytes(), crc)
    return f"{crc:08x}"


def index_names(record: object) -> list[str]:
    """The names of the tensors that a record refers to, even if it is malformed."""
    match record:
        case {"flat": dict(flat)}:
            references = [flat]
        case {"axes": [*axes]}:
            references = [axis for axis in axes if isinstance(axis, dict)]
        case _:
            references = []
    return [name for each in references for name in each.values() if isinstance(name, str)]


def _smaller_form(indices: Integer[np.ndarray, " n"], length: int) -> tuple[str, np.ndarray]:
    """A list of indices, or one bit for each place if that is shorter, as for a pruning mask."""
    narrow = indices.astype(np.min_scalar_type(length - 1))
    if narrow.nbytes <= max(length // 8, 64):
        return "indices", narrow
    mask = np.zeros(length, bool)
    mask[indices] = True
    return "bits", np.packbits(mask)


def _indices(reference: object, length: int, entries: dict[str, Any]) -> Integer[np.ndarray, " n"]:
    match reference:
        case {"indices": str(key)} if _is_unsigned_vector(entries.get(key)):
            indices = entries.pop(key)
        case {"bits": str(key)} if _is_unsigned_vector(entries.get(key)):
            indices = np.flatnonzero(np.unpackbits(entries.pop(key).view(np.uint8)))
        case _:
            raise ValueError("its indices are missing, or are not a vector of unsigned integers")
    if not indices.size or np.any(indices[1:] <= indices[:-1]):
        raise ValueError("its indices are empty, repeated or out of order")
    if (last := int(indices[-1])) >= min(length, 2**63):
        raise ValueError(f"its index {last:,} is out of range for a length of {length:,}")
    indices = indices.astype(np.int32 if last <= np.iinfo(np.int32).max else np.int64)
    indices.flags.writeable = False
    return indices


def _is_unsigned_vector(value: object) -> bool:
    return isinstance(value, np.ndarray) and value.ndim == 1 and value.dtype.kind == "u"
