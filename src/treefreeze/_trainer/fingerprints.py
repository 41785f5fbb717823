"""Telling whether a checkpoint was written under the same optimiser, rules and frozen values.

A file cannot hold functions, and may leave values out. So it holds a description to compare.
"""

import zlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from treefreeze._errors import listed, quoted
from treefreeze._files import archive, splits
from treefreeze._files.filling import does_not_fit
from treefreeze._optim.compat import Transformation, describe_optimizer
from treefreeze._regions.picks import Pick
from treefreeze._regions.region import Region
from treefreeze._split.layout import Layout
from treefreeze._split.values import misfit_of_maps
from treefreeze._tree.leaves import on_host
from treefreeze._types import Operand, PyTree


def checksum(leaf: Any, stored: Pick) -> str:
    """A CRC of the elements of a leaf that are not `stored`."""
    array = on_host(leaf)
    if isinstance(stored, Region):
        array = stored.put(array, np.zeros(stored.packed_shape, array.dtype))
    crc = zlib.crc32(f"{array.dtype.name}{array.shape}".encode())
    return f"{zlib.crc32(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data, crc):08x}"


def check_optimizer(
    file: archive.File, saved: object, optimizer: Transformation, opt_state: PyTree
) -> None:
    own = describe_optimizer(optimizer, opt_state)
    for key, names in own.items():
        theirs = saved.get(key) if isinstance(saved, dict) else None
        # Optax adds and renames states without moments, so one list may extend the other.
        if theirs and names and set(theirs) - set(names) and set(names) - set(theirs):
            raise ValueError(
                f'"{file}" was saved under an optimiser with {listed(theirs)}, and this trainer\'s '
                f"has {listed(names)}.\n  Restore it into a Trainer that was made with the same "
                "kind of optimizer, and then call replace(optimizer=...)."
            )


def check_rules(file: archive.File, record: dict[str, Any], layout: Layout) -> None:
    if lines := splits.unlike_rules(record, splits.describe_rules(layout), "the trainer"):
        heading = f'"{file}" was saved under other rules than this trainer has.'
        remedy = "Give it the same `via`. To change the rules, restore and then call `reselect`."
        raise does_not_fit(heading, [*lines, remedy])


def check_functions(file: archive.File, record: dict[str, Any], layout: Layout) -> None:
    if clauses := splits.unlike_functions(file, record, layout):
        raise _other_function(file, listed(clauses))


def check_maps(
    file: archive.File, layout: Layout, arrays: Sequence[Operand], model: Sequence[Any]
) -> None:
    """Refuse maps that do not take the saved free numbers to the saved model.

    An older file has no other record of its functions.
    """
    if (name := misfit_of_maps(layout, arrays, model)) is not None:
        raise _other_function(file, f"another `mapped` for {quoted(name)}")


def _other_function(file: archive.File, clause: str) -> ValueError:
    return ValueError(
        f'"{file}" was saved under {clause}.\n  Give the trainer the same `via`. To change a '
        "function, restore and then call `reselect`."
    )
