"""A whole training run in one file. `docs/checkpoints.md` has the format."""

import dataclasses
import json
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
from jax.typing import DTypeLike

from treefreeze._errors import listed, quoted, quoted_list
from treefreeze._files import archive, probes, splits
from treefreeze._files.archive import PARTS
from treefreeze._files.filling import PendingRead, Reads, fill, misfit, place
from treefreeze._files.names import current_names, file_names
from treefreeze._files.regions import restore_region, store_region
from treefreeze._optim import compat
from treefreeze._optim.cohorts import Cohort
from treefreeze._regions.picks import Pick, union_by_leaf
from treefreeze._regions.region import Region
from treefreeze._rules.codes import expanded, is_codes, unexpanded
from treefreeze._split.layout import Layout, selection_under
from treefreeze._split.limits import projected
from treefreeze._split.planning import plan
from treefreeze._split.values import (
    initial_arrays,
    plain_leaves,
    trained_values,
    whole_leaf,
    with_codes,
)
from treefreeze._trainer import fingerprints
from treefreeze._trainer.state import TrainState, differing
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
from treefreeze._types import Operands, PyTree

_RECORD = "treefreeze.trainer"


def _named_leaves(group: str, tree: PyTree) -> list[tuple[str, Any]]:
    """Each leaf, with its name in a checkpoint."""
    outline = Outline({group: tree})
    return list(zip(file_names(outline), outline.leaves, strict=True))


def _is_weak(leaf: Any) -> bool:
    return getattr(leaf, "weak_type", False)


class _Entries(NamedTuple):
    """A checkpoint's values by name, and the names of those that JAX had typed weakly."""

    file: archive.File
    values: dict[str, Any]
    weak: set[str]

    def names_in(self, group: str) -> set[str]:
        return {name for name in self.values if name.partition(".")[0] == group}

    def filled(self, group: str, like: PyTree) -> PyTree:
        """`like`, with every number in it as it was saved."""
        outline = Outline({group: like})
        renamed, likes = current_names(outline), list(outline.leaves)
        keys = {renamed.get(key, key): key for key in self.names_in(group)}
        wanted = {name: p for p, name in enumerate(file_names(outline)) if is_numeric(likes[p])}
        reads = {}
        for name in wanted.keys() & keys.keys():
            position, stored = wanted[name], self.values[keys[name]]
            stored, like = _reconciled(stored, likes[position], group)
            stored, likes[position] = _as_saved(stored, like, keys[name] in self.weak)
            reads[position] = [PendingRead.of(name, stored)]
        odd = {"Not in": wanted.keys() - keys.keys(), "Only in": keys.keys() - wanted.keys()}
        problems = [f"{where} the file: {quoted_list(sorted(x))}." for where, x in odd.items() if x]
        return outline.unflatten(self.fill(group, likes, reads, problems))[group]

    def fill(self, group: str, likes: list[Any], reads: Reads, problems: list[str]) -> list[Any]:
        heading = f'"{self.file}" does not fit this trainer\'s {group}:'
        remedy = f"Restore it into a Trainer that was made with the same kind of {group}."
        return fill(likes, reads, heading, lambda _: [remedy], problems)


def _reconciled(stored: Any, like: Any, group: str) -> tuple[Any, Any]:
    """A stored array and its leaf, in one dtype if a step or a master explains the difference.

    A loss may return its state in any dtype. An optimiser's takes the wider: moments widen under
    float32 updates, and narrow ones come from a run without masters.
    """
    if group == "model" or not all(is_array(x) and not is_key(x) for x in (stored, like)):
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


def _as_saved(stored: Any, like: Any, weak: bool) -> tuple[Any, Any]:
    """The value, and a leaf like `like` in whose place it keeps the type that it was saved with.

    A number is static, an array is traced, and a weak one takes on the dtype of what it meets.
    To go on bit for bit, each must stay what it was.
    """
    if stored is like or misfit(stored, like):
        return stored, like
    if not is_number(stored) and weak != _is_weak(like):
        return stored, _retyped(like, stored.dtype, weak)
    if is_number(stored) or is_number(like):
        stored = like = stored if is_number(stored) else jax.device_put(stored)
    return stored, like


def _retyped(like: Any, dtype: DTypeLike, weak: bool = False) -> jax.ShapeDtypeStruct:
    sharding = committed_sharding(like)
    return jax.ShapeDtypeStruct(shape_of(like), dtype, sharding=sharding, weak_type=weak)


def writer(train_state: TrainState, whole: bool) -> Callable[[archive.File], None]:
    """A function that writes this run to a file."""
    layout = train_state.layout
    names = file_names(layout.outline)
    entries, regions, omitted = _model_entries(train_state, whole)
    for group, tree in ("state", train_state.state), ("optimizer", train_state.opt_state):
        entries.update(
            {name: leaf for name, leaf in _named_leaves(group, tree) if is_numeric(leaf)}
        )
    held = {name: train_state.arrays[i] for name, i in _stored_separately(layout, names).items()}
    entries.update(held)

    def store(label: str, picks: dict[int, Pick]) -> dict[str, Any]:
        return {
            names[position]: pick is True
            or store_region(f"{label}.{names[position]}", pick, entries)
            for position, pick in picks.items()
            if pick is not False
        }

    record = {
        "steps": train_state.steps,
        "skipped": train_state.skipped,
        "weak": [name for name, leaf in entries.items() if _is_weak(leaf)],
        "selection": store("selection", dict(enumerate(layout.picks()))),
        "cohorts": [
            {"members": store(f"cohorts.{i}", members), "lags": lags}
            for i, (members, lags) in enumerate(train_state.cohorts)
        ],
        "optimizer": compat.describe_optimizer(train_state.optimizer, train_state.opt_state),
        **splits.describe_rules(layout),
        "probes": probes.record(layout),
        "omitted": omitted,
        **({"quantized": _quantized_types(layout)} if layout.codes else {}),
    }
    parts = {name: store_region(name, region, entries) for name, region in regions.items()}
    metadata = {_RECORD: json.dumps(record), PARTS: json.dumps(parts)}
    version = 2 if held or layout.rules or not whole else 1
    return lambda file: archive.write(file, entries, metadata, version=version)


def _quantized_types(layout: Layout) -> dict[str, str]:
    """By file name, the dtype and shape that each quantised leaf is expanded to."""
    names = file_names(layout.outline)
    return {names[p]: f"{x.dtype.name}{list(x.shape)}" for p, x in layout.codes.items()}


def _stored_separately(layout: Layout, names: list[str]) -> dict[str, int]:
    """By file name, the index of each array of `params` that the model's leaves cannot give."""
    result = {}
    for i, (leaf, _, path, *_, dtype) in enumerate(layout.parameters):
        if leaf.form.kind or dtype.itemsize > leaf.dtype.itemsize:
            result[".".join(filter(None, ("params", names[leaf.position], path)))] = i
    return result


def _model_entries(
    train_state: TrainState, whole: bool
) -> tuple[dict[str, Any], dict[str, Region], dict[str, str]]:
    """The model's tensors, the regions of those that are parts, and checksums of the omitted."""
    layout, outline = train_state.layout, train_state.layout.outline
    keys = [name for name, _ in _named_leaves("model", outline.tree)]
    adapted = {leaf.position: leaf for leaf in layout.trained if leaf.form.keeps_base}
    leaves = plain_leaves(layout, train_state.arrays, merge=False)
    altered = union_by_leaf(train_state.altered, layout.changing(adapted=False))
    entries, regions, omitted = {}, {}, {}
    for position, leaf in enumerate(leaves):
        first = outline.first(position)
        base = f"base{keys[position].removeprefix('model')}"
        if is_codes(leaf):
            for key, array in (f"{base}.codes", leaf.codes), (f"{base}.scales", leaf.scales):
                if whole or altered.get(first, False) is not False:
                    entries[key] = array
                else:
                    omitted[key] = fingerprints.checksum(array, False)
            continue
        key = base if first in adapted else keys[position]
        pick = altered.get(first, False) if is_array(leaf) and not (whole or is_key(leaf)) else True
        if pick is not True:
            omitted[key] = fingerprints.checksum(leaf, pick)
        if isinstance(pick, Region):
            entries[key], regions[key] = pick.take(leaf), pick.on_host()
        elif pick and is_numeric(leaf):
            entries[key] = leaf
    if whole:
        values, merged = trained_values(layout, train_state.arrays), {}
        for p in sorted({*adapted, *layout.codes}):  # one at a time, as all may not fit the device
            leaf = expanded(layout.kept[p])
            leaf = whole_leaf(adapted[p], leaf, values[p]) if p in adapted else leaf
            merged[p] = on_host(leaf).astype(layout.kept[p].dtype, copy=False)
        firsts = enumerate(map(outline.first, range(len(keys))))
        entries.update({keys[p]: merged[first] for p, first in firsts if first in merged})
    return entries, regions, omitted


def restore(file: archive.File, own: TrainState) -> TrainState:
    """Read a run from a file. `own` gives its structure, its devices and any omitted values."""
    entries, metadata = archive.read(file)
    if _RECORD not in metadata:
        raise ValueError(
            f'"{file}" was not written by Trainer.save.\n  To start from the weights in it, make '
            "a Trainer of treefreeze.load(file, model)."
        )
    record = archive.json_object(file, metadata, _RECORD)
    current = own.layout.unflatten(plain_leaves(own.layout, own.arrays, merge=False))
    with archive.reading(file, "record of the run"):
        parts = archive.json_object(file, metadata, PARTS)
        regions = {name: restore_region(part, entries) for name, part in parts.items()}
        omitted, weak = dict(record.get("omitted", {})), set(record.get("weak", []))
    fingerprints.check_rules(file, record, own.layout)
    _check_quantized(file, record, own.layout)
    saved = _Entries(file, _with_whole_leaves(file, entries, regions, omitted, current), weak)
    kept = Outline(saved.filled("model", current), is_codes).leaves
    outline = Outline(own.layout.unflatten(list(map(unexpanded, kept))))
    state = saved.filled("state", own.state)
    with archive.reading(file, "record of the run"):
        selected = _picks(record["selection"], outline, entries)
        cohorts = tuple(
            Cohort(
                _picks(c["members"], outline, entries), {k: int(n) for k, n in c["lags"].items()}
            )
            for c in record["cohorts"]
        )
        steps, skipped = int(record["steps"]), int(record.get("skipped", 0))
    selection = selection_under(outline, selected, own.layout.rules)
    layout = plan(outline, selection, False, own.layout.rules, masters=own.layout.masters)
    layout = with_codes(layout, outline.leaves, {p: kept[p] for p in own.layout.codes})
    fingerprints.check_functions(file, record, layout)
    arrays = _arrays(saved, layout, outline)
    changes = map(differing, Outline(current, is_codes).leaves, kept)
    altered = union_by_leaf(own.altered_so_far(), dict(enumerate(changes)))
    new = TrainState(own.optimizer, layout, arrays, state, None, (), altered, steps, skipped)
    new = new.restarted()
    opt_state = saved.filled("optimizer", new.opt_state)
    fingerprints.check_optimizer(file, record.get("optimizer"), own.optimizer, opt_state)
    return dataclasses.replace(new, opt_state=opt_state, cohorts=cohorts)


def _check_quantized(file: archive.File, record: dict[str, Any], layout: Layout) -> None:
    with archive.reading(file, "record of the run"):
        saved = dict(record.get("quantized", {}))
    for name, own in _quantized_types(layout).items():
        if saved.get(name, own) != own:
            raise ValueError(
                f'In "{file}", {quoted(name)} is {saved[name]}, and this trainer\'s is {own}.\n  '
                "Restore it into a Trainer that was made with the same kind of model."
            )


def _with_whole_leaves(
    file: archive.File, entries: dict[str, Any], regions: Any, omitted: Any, model: Any
) -> dict[str, Any]:
    """The entries, with each leaf of the unmerged model whole under `model`."""
    own, result, wrong = dict(_named_leaves("model", model)), dict(entries), []
    nodes = Outline({"model": model}, is_codes)
    for key, node in zip(file_names(nodes), nodes.leaves, strict=True):
        if is_codes(node):  # Its codes are under `base`.
            result.pop(key, None)
    for key in sorted({*entries, *omitted}):  # in the same order in every process
        group, dot, name = key.partition(".")
        target = f"model{dot}{name}"
        if group == "base" and key not in omitted:
            result[target] = entries[key]
        elif key in omitted:
            leaf, region = own.get(target), regions.get(key, False)
            fits = is_array(leaf) and not (region and misfit(entries[key], leaf, region))
            if fits and fingerprints.checksum(leaf, region) == omitted[key]:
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


def _arrays(saved: _Entries, layout: Layout, model: Outline) -> Operands:
    """The leaves of `params`. A master that the file lacks is its model's value, widened."""
    held, stored = _stored_separately(layout, file_names(model)), saved.names_in("params")
    if extra := stored - held.keys():
        raise ValueError(
            f'"{saved.file}" has float32 masters, such as {quoted(min(extra))}, which would be '
            "lost.\n  Restore it into a Trainer that was made with masters=True."
        )
    known = {(leaf := layout.parameters[held[name]].leaf).position: leaf.free for name in stored}
    reads = {held[name]: [PendingRead.of(name, saved.values[name])] for name in stored}
    arrays = initial_arrays(layout, model.leaves, known, check_limits=False)
    arrays = saved.fill("params", arrays, reads, [])
    fingerprints.check_maps(saved.file, layout, arrays, model.leaves)
    return projected(layout, arrays)  # The trainer's limits may be tighter than the saved run's.


def _picks(record: Any, outline: Outline, entries: dict[str, Any]) -> dict[int, Pick]:
    positions = {name: position for position, name in enumerate(file_names(outline))}
    positions.update({old: positions[new] for old, new in current_names(outline).items()})
    picks: dict[int, Pick] = {}
    for name, part in record.items():
        pick = picks[positions[name]] = part is True or restore_region(part, entries)
        if isinstance(pick, Region) and pick.shape != shape_of(outline.leaves[positions[name]]):
            raise ValueError(f"the selection in {quoted(name)} is for shape {pick.shape}")
    return picks
