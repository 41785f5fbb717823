"""Moving packed values from one selection of an array's elements to another."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from treefreeze._elements.picks import Pick, fingerprint
from treefreeze._elements.region import Region
from treefreeze._trees.leaves import Shape, committed_sharding, on_host


def repack(shape: Shape, was: Sequence[Pick], old: Any, now: Sequence[Pick], new: Any) -> Any:
    """`new`, with the values of `old` at each element that both hold.

    Each was packed from an array of `shape`, by its picks in turn. The work is done in NumPy, which
    compiles nothing for a new shape, and leaves the untouched rows of a large table unallocated.
    """
    if list(map(fingerprint, was)) == list(map(fingerprint, now)):
        return old
    was_keys, now_keys = (
        [p.on_host().key() for p in x if isinstance(p, Region)] for x in (was, now)
    )
    full = np.zeros(shape, old.dtype)
    _write(full, now_keys, on_host(new))
    _write(full, was_keys, on_host(old))
    for key in now_keys:
        full = full[key]
    return jax.device_put(full, committed_sharding(new))


def _write(array: np.ndarray, keys: Sequence[Any], values: np.ndarray) -> None:
    if len(keys) > 1:
        part = array[keys[0]]
        _write(part, keys[1:], values)
        values = part
    array[keys[0] if keys else ...] = values
