"""Filling a trainer's trees from a checkpoint, each leaf exactly as it was saved."""

import contextlib
import dataclasses
import json
import zlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from treefreeze._errors import listed, quoted
from treefreeze._files import archive
from treefreeze._files.archive import PARTS
from treefreeze._files.filling import misfit, place
from treefreeze._files.names import current_names, file_names
from treefreeze._files.regions import restore_region, store_region
from treefreeze._optim import compat
from treefreeze._optim.cohorts import Cohort
from treefreeze._regions.picks import Pick, union
from treefreeze._regions.region import Region
from treefreeze._specs.selection import selection_of
from treefreeze._split.layout import Layout
from treefreeze._split.planning import plan
from treefreeze._split.values import initial_arrays, plain_leaves
from treefreeze._trainer import fingerprints
from treefreeze._trainer.state import Contents, differing
from treefreeze._tree.containers import shared_variables
from treefreeze._tree.flatten import PyTree
from treefreeze._tree.leaves import (
    committed_sharding,
    is_array,
    is_inexact_array,
    is_key,
    is_number,
    is_numeric,
    on_host,
    shape_of,
)
from treefreeze._tree.outline import Outline

_RECORD = "treefreeze.trainer"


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
            name: _place_as_saved(stored[name], x, keys[name] in self.weak)
            for name, x in wanted.items()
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


def _place_as_saved(stored: Any, like: Any, weak: bool) -> Any:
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


def writer(contents: Contents, whole: bool) -> Callable[[archive.File], None]:
    """A function that writes this run to a file."""
    layout = contents.layout
    outline = Outline(_blank_model(layout))
    names = file_names(outline)
    entries, regions, omitted = _model_entries(contents, outline, whole)
    for group, tree in ("state", contents.state), ("optimizer", contents.opt_state):
        entries.update({name: leaf for name, leaf in named(group, tree) if is_numeric(leaf)})
    held = {name: contents.arrays[i] for name, i in _held_apart(layout, names).items()}
    entries.update(held)

    def store(label: str, picks: dict[int, Pick]) -> dict[str, Any]:
        return {
            names[position]: pick is True
            or store_region(f"{label}.{names[position]}", pick, entries)
            for position, pick in picks.items()
            if pick is not False
        }

    record = {
        "steps": contents.steps,
        "skipped": contents.skipped,
        "weak": [name for name, leaf in entries.items() if is_weak(leaf)],
        "selection": store("selection", dict(enumerate(layout.picks()))),
        "cohorts": [
            {"members": store(f"cohorts.{i}", members), "lags": lags}
            for i, (members, lags) in enumerate(contents.cohorts)
        ],
        "optimizer": compat.describe_optimizer(contents.optimizer, contents.opt_state),
        "rules": fingerprints.describe_rules(layout),
        "omitted": omitted,
    }
    parts = {name: store_region(name, region, entries) for name, region in regions.items()}
    metadata = {_RECORD: json.dumps(record), PARTS: json.dumps(parts)}
    version = 2 if held or layout.rules or not whole else 1
    return lambda file: archive.write(file, entries, metadata, version=version)


def _blank_model(layout: Layout) -> Any:
    return layout.structure.treedef.unflatten([np.zeros(())] * len(layout.names))


def _held_apart(layout: Layout, names: list[str]) -> dict[str, int]:
    """By their names in a file, the arrays of `params` that the model's leaves do not hold."""
    result = {}
    for i, (leaf, factor, *_) in enumerate(layout.parameters):
        is_master = layout.dtype_in_params(leaf).itemsize > leaf.dtype.itemsize
        if factor or leaf.mappings or is_master:
            result[".".join(filter(None, ("params", names[leaf.position], factor)))] = i
    return result


def _model_entries(contents: Contents, outline: Outline, whole: bool) -> tuple[Any, Any, Any]:
    """The tensors for the model, the regions of those that are parts, and the checksums of what
    is left out."""
    layout, aliases = contents.layout, contents.layout.structure.aliases
    keys = [name for name, _ in named("model", outline.tree)]
    adapted = {leaf.position for leaf in layout.trained if leaf.factoring}
    leaves = plain_leaves(layout, contents.arrays, merge=False)
    altered = dict(contents.altered)
    for leaf in layout.trained:
        if not leaf.factoring:
            altered[leaf.position] = union(altered.get(leaf.position, False), leaf.pick)
    entries, regions, omitted = {}, {}, {}
    for position, leaf in enumerate(leaves):
        first = aliases.get(position, position)
        key = f"base{keys[position].removeprefix('model')}" if first in adapted else keys[position]
        pick = altered.get(first, False) if is_array(leaf) and not (whole or is_key(leaf)) else True
        if pick is not True:
            omitted[key] = _checksum(leaf, pick)
        if isinstance(pick, Region):
            entries[key], regions[key] = pick.take(leaf), pick.on_host()
        elif pick and is_numeric(leaf):
            entries[key] = leaf
    if whole and adapted:
        merged = plain_leaves(layout, contents.arrays)
        entries.update(
            {keys[p]: merged[p] for p in range(len(keys)) if aliases.get(p, p) in adapted}
        )
    return entries, regions, omitted


def _checksum(leaf: Any, stored: Pick) -> str:
    """Of the elements that are not `stored`."""
    array = on_host(leaf)
    if isinstance(stored, Region):
        array = stored.put(array, np.zeros(stored.packed_shape, array.dtype))
    crc = zlib.crc32(f"{array.dtype.name}{array.shape}".encode())
    return f"{zlib.crc32(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data, crc):08x}"


def restore(file: archive.File, own: Contents) -> Contents:
    """The run in the file. `own` lends it structure and devices, and what the file left out."""
    entries, metadata = archive.read(file)
    if _RECORD not in metadata:
        raise ValueError(
            f'"{file}" was not written by Trainer.save.\n  To start from the weights in it, make '
            "a Trainer of treefreeze.load(file, model)."
        )
    record = archive.json_object(file, metadata, _RECORD)
    current = own.layout.unflatten(plain_leaves(own.layout, own.arrays, merge=False))
    with _reading(file):
        parts = archive.json_object(file, metadata, PARTS)
        regions = {name: restore_region(part, entries) for name, part in parts.items()}
        omitted, weak = dict(record.get("omitted", {})), set(record.get("weak", []))
    fingerprints.check_rules(file, record.get("rules", []), own.layout)
    filler = Filler(file, _with_whole_leaves(file, entries, regions, omitted, current), weak)
    outline = Outline(filler.fill("model", current))
    state = filler.fill("state", own.state)
    with _reading(file):
        selected = _picks(record["selection"], outline, entries)
        cohorts = tuple(
            Cohort(
                _picks(c["members"], outline, entries), {k: int(n) for k, n in c["lags"].items()}
            )
            for c in record["cohorts"]
        )
        steps, skipped = int(record["steps"]), int(record.get("skipped", 0))
    selection = selection_of(outline, [selected.get(p, False) for p in range(len(outline.leaves))])
    layout = plan(outline, selection, False, own.layout.rules, masters=own.layout.masters)
    arrays = _arrays(file, filler, layout, outline)
    altered = dict(own.altered)
    for leaf in own.layout.trained:
        if not leaf.factoring:
            altered[leaf.position] = union(altered.get(leaf.position, False), leaf.pick)
    for p, change in enumerate(map(differing, Outline(current).leaves, outline.leaves)):
        altered[p] = union(altered.get(p, False), change)
    new = Contents(own.optimizer, layout, arrays, state, None, (), altered, steps, skipped)
    new = new.restarted()
    opt_state = filler.fill("optimizer", new.opt_state)
    fingerprints.check_optimizer(file, record.get("optimizer"), own.optimizer, opt_state)
    return dataclasses.replace(new, opt_state=opt_state, cohorts=cohorts)


@contextlib.contextmanager
def _reading(file: archive.File) -> Iterator[None]:
    try:
        yield
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise archive.damaged(file, f"its record of the run is malformed ({error})") from None


def _with_whole_leaves(
    file: archive.File, entries: dict[str, Any], regions: Any, omitted: Any, model: Any
) -> dict[str, Any]:
    """The entries, with each leaf of the unmerged model whole under `model`."""
    own, result, wrong = dict(named("model", model)), dict(entries), []
    for key in {*entries, *omitted}:
        group, dot, name = key.partition(".")
        target = f"model{dot}{name}"
        if group == "base" and key not in omitted:
            result[target] = entries[key]
        elif key in omitted:
            leaf, region = own.get(target), regions.get(key, False)
            fits = is_array(leaf) and not (region and misfit(entries[key], leaf, region))
            if fits and _checksum(leaf, region) == omitted[key]:
                result[target] = place(entries[key], leaf, region) if region else leaf
            else:
                wrong.append(quoted(name))
    if wrong:
        raise ValueError(
            f'"{file}" was saved with whole=False, and this trainer lacks the frozen values '
            f"that it left out: the checksum differs for {listed(sorted(wrong))}.\n  Restore it "
            "into a new Trainer of the model that the run started from."
        )
    return result


def _arrays(file: archive.File, filler: Filler, layout: Layout, model: Outline) -> list[Any]:
    """The leaves of `params`. A master that the file lacks is its model's value, widened."""
    held, stored = _held_apart(layout, file_names(model)), filler.names_in("params")
    if extra := stored - held.keys():
        raise ValueError(
            f'"{file}" has float32 masters, such as {quoted(min(extra))}, which would be lost.\n  '
            "Restore it into a Trainer that was made with masters=True."
        )
    known = {(leaf := layout.parameters[held[name]].leaf).position: leaf.free for name in stored}
    arrays = initial_arrays(layout, model.leaves, known)
    for name in stored:
        arrays[held[name]] = filler.array(name, arrays[held[name]])
    fingerprints.check_maps(file, layout, arrays, model.leaves)
    return arrays


def _picks(record: Any, outline: Outline, entries: dict[str, Any]) -> dict[int, Pick]:
    positions = {name: position for position, name in enumerate(file_names(outline))}
    positions.update({old: positions[new] for old, new in current_names(outline).items()})
    picks: dict[int, Pick] = {}
    for name, part in record.items():
        pick = picks[positions[name]] = part is True or restore_region(part, entries)
        if isinstance(pick, Region) and pick.shape != shape_of(outline.leaves[positions[name]]):
            raise ValueError(f"the selection in {quoted(name)} is for shape {pick.shape}")
    return picks
