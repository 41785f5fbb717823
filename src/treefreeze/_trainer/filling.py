"""Filling a trainer's trees from a checkpoint, each leaf exactly as it was saved."""

from typing import Any, NamedTuple

import jax

from treefreeze._errors import listed, quoted
from treefreeze._files.names import current_names, file_names
from treefreeze._files.placing import misfit, place
from treefreeze._trees.containers import shared_variables
from treefreeze._trees.flatten import PyTree
from treefreeze._trees.leaves import (
    committed_sharding,
    is_array,
    is_inexact_array,
    is_key,
    is_number,
    is_numeric,
    shape_of,
)
from treefreeze._trees.outline import Outline


def named(group: str, tree: PyTree) -> list[tuple[str, Any]]:
    """Each leaf, with its name in a checkpoint."""
    outline = Outline({group: tree})
    return list(zip(file_names(outline), outline.leaves, strict=True))


def is_weak(leaf: Any) -> bool:
    return getattr(leaf, "weak_type", False)


class Filler(NamedTuple):
    """A checkpoint's entries, and the names of those that JAX had typed weakly."""

    file: Any
    entries: dict[str, Any]
    weak: set[str]

    def names_in(self, group: str) -> set[str]:
        return {name for name in self.entries if name.partition(".")[0] == group}

    def array(self, name: str, like: Any) -> Any:
        if problem := misfit(self.entries[name], like):
            raise self._misfit("params", [f"{quoted(name)}: {problem}."])
        return place(self.entries[name], like)

    def fill(self, group: str, like: PyTree) -> PyTree:
        """`like`, with every number in it taken from the file."""
        renamed = current_names(Outline({group: like}))
        keys = {renamed.get(key, key): key for key in self.names_in(group)}
        stored = {name: self.entries[key] for name, key in keys.items()}
        leaves = named(group, like)
        wanted = {name: leaf for name, leaf in leaves if is_numeric(leaf)}
        for name in wanted.keys() & stored.keys() if group != "model" else ():
            stored[name], wanted[name] = _reconciled(stored[name], wanted[name], group)
        problems = [
            f"{heading}: {listed(list(map(quoted, sorted(names))))}."
            for heading, names in (
                ("Not in the file", wanted.keys() - stored.keys()),
                ("Only in the file", stored.keys() - wanted.keys()),
            )
            if names
        ] + [
            f"{quoted(name)}: {problem}."
            for name, leaf in wanted.items()
            if name in stored and (problem := misfit(stored[name], leaf))
        ]
        if problems:
            raise self._misfit(group, problems)
        placed = {
            name: _place(stored[name], x, keys[name] in self.weak) for name, x in wanted.items()
        }
        return shared_variables(like)[1]([placed.get(name, leaf) for name, leaf in leaves])

    def _misfit(self, group: str, problems: list[str]) -> ValueError:
        remedy = f"Restore it into a Trainer that was made with the same kind of {group}."
        heading = f'"{self.file}" does not fit this trainer\'s {group}:'
        return ValueError("\n  ".join([heading, *problems[:10], remedy]))


def _reconciled(stored: Any, like: Any, group: str) -> tuple[Any, Any]:
    """The two in one dtype, if a step or a master explains why theirs differ.

    A loss may return its state in any dtype. An optimiser's takes the wider: moments widen under
    float32 updates, and narrow ones come from a run without masters.
    """
    if not (is_array(stored) and is_array(like)) or is_key(stored) or is_key(like):
        return stored, like
    dtype = jax.dtypes.canonicalize_dtype(stored.dtype)
    inexact = is_inexact_array(like) and is_inexact_array(stored)
    if like.dtype != dtype and (
        group == "state" or (inexact and dtype.itemsize > like.dtype.itemsize)
    ):
        return stored, _retyped(like, dtype)
    if inexact and dtype.itemsize < 4 and dtype.itemsize < like.dtype.itemsize:
        return stored.astype(like.dtype), like
    return stored, like


def _place(stored: Any, like: Any, weak: bool) -> Any:
    # A number is static, an array is traced, and a weak one takes on the dtype of what it meets.
    # To go on bit for bit, each must stay what it was.
    if is_number(stored) or stored is like:
        return stored
    if weak != is_weak(like):
        return place(stored, _retyped(like, stored.dtype, weak))
    return jax.device_put(stored) if is_number(like) else place(stored, like)


def _retyped(like: Any, dtype: Any, weak: bool = False) -> jax.ShapeDtypeStruct:
    sharding = committed_sharding(like)
    return jax.ShapeDtypeStruct(shape_of(like), dtype, sharding=sharding, weak_type=weak)
