"""A whole training run in one file."""

import json
from typing import Any

import jax

from treefreeze._elements.picks import Pick
from treefreeze._elements.region import Region
from treefreeze._errors import listed, quoted
from treefreeze._files import archive
from treefreeze._files.names import file_names
from treefreeze._files.placing import misfit, place
from treefreeze._files.regions import restore_region, store_region
from treefreeze._trainer.cohorts import Cohort, Progress
from treefreeze._trainer.plan import Plan
from treefreeze._trainer.run import Run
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

_RECORD = "treefreeze.trainer"


def save(file: archive.File, run: Run) -> None:
    model, progress = run.model(), run.progress()
    entries = {}
    for group, tree in ("model", model), ("state", run.state()), ("optimizer", progress.state):
        entries.update({name: leaf for name, leaf in _named(group, tree) if is_numeric(leaf)})
    names = file_names(Outline(model))

    def store(label: str, picks: dict[int, Pick]) -> dict[str, Any]:
        return {
            names[position]: pick is True
            or store_region(f"{label}.{names[position]}", pick, entries)
            for position, pick in picks.items()
            if pick is not False
        }

    record = {
        "steps": run.steps,
        "weak": [name for name, leaf in entries.items() if _is_weak(leaf)],
        "selection": store("selection", dict(enumerate(run.plan.selection._picks))),
        "cohorts": [
            {"members": store(f"cohorts.{i}", members), "lags": lags}
            for i, (members, lags) in enumerate(progress.cohorts)
        ],
    }
    archive.write(file, entries, {_RECORD: json.dumps(record)})


def restore(file: archive.File, run: Run) -> Run:
    """A new run that goes on from the file. `run` lends it only structure and devices."""
    entries, metadata = archive.read(file)
    if _RECORD not in metadata:
        raise ValueError(
            f'"{file}" was not written by Trainer.save.\n  To start from the weights in it, make '
            "a Trainer of treefreeze.load(file, model)."
        )
    record = archive.json_object(file, metadata, _RECORD)
    if not isinstance(weak := record.get("weak", []), list):
        raise archive.damaged(file, "its list of weakly typed leaves is malformed")
    model, state = run.blanks()
    model = _fill(file, entries, weak, "model", model)
    state = _fill(file, entries, weak, "state", state)
    try:
        outline = Outline(model)
        selected = _picks(record["selection"], outline, entries)
        plan = Plan(
            outline, [selected.get(position, False) for position in range(len(outline.leaves))]
        )
        cohorts = tuple(
            Cohort(
                _picks(c["members"], outline, entries), {k: int(n) for k, n in c["lags"].items()}
            )
            for c in record["cohorts"]
        )
        steps = int(record["steps"])
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise archive.damaged(file, f"its record of the run is malformed ({error})") from None
    optimizer = _fill(file, entries, weak, "optimizer", run.setup.fresh_state(plan, model))
    return Run(run.setup, plan, model, state, Progress(optimizer, cohorts), steps)


def _named(group: str, tree: PyTree) -> list[tuple[str, Any]]:
    outline = Outline({group: tree})
    return list(zip(file_names(outline), outline.leaves, strict=True))


def _fill(
    file: archive.File, entries: dict[str, Any], weak: list[str], group: str, like: PyTree
) -> PyTree:
    """`like`, with every number in it taken from the file."""
    named = _named(group, like)
    wanted = {name: leaf for name, leaf in named if is_numeric(leaf)}
    stored = {name for name in entries if name == group or name.startswith(f"{group}.")}
    if group != "model":
        wanted = {
            name: _as_stepped(leaf, entries.get(name), group) for name, leaf in wanted.items()
        }
    problems = [
        f"{heading}: {listed(list(map(quoted, sorted(names))))}."
        for heading, names in (
            ("Not in the file", wanted.keys() - stored),
            ("Only in the file", stored - wanted.keys()),
        )
        if names
    ] + [
        f"{quoted(name)}: {problem}."
        for name, leaf in wanted.items()
        if name in stored and (problem := misfit(entries[name], leaf))
    ]
    if problems:
        remedy = f"Restore it into a Trainer that was made with the same kind of {group}."
        heading = f'"{file}" does not fit this trainer\'s {group}:'
        raise ValueError("\n  ".join([heading, *problems[:10], remedy]))
    _, unflatten = shared_variables(like)
    return unflatten(
        [
            _place(entries[name], wanted[name], name in weak) if name in wanted else leaf
            for name, leaf in named
        ]
    )


def _as_stepped(like: Any, stored: Any, group: str) -> Any:
    """`like`, in the stored dtype if a step could have given it that.

    A loss may return its state in any dtype. An optimiser's can only widen, as bfloat16 moments do
    under float32 updates.
    """
    if not is_array(stored) or is_key(stored) or is_key(like) or like.dtype == stored.dtype:
        return like
    dtype = jax.dtypes.canonicalize_dtype(stored.dtype)
    inexact = is_inexact_array(like) and is_inexact_array(stored)
    if group == "state" or (inexact and dtype.itemsize > like.dtype.itemsize):
        return _retyped(like, dtype)
    return like


def _place(stored: Any, like: Any, weak: bool) -> Any:
    # A number is static, an array is traced, and a weak one takes on the dtype of what it meets.
    # To go on bit for bit, each must stay what it was.
    if is_number(stored):
        return stored
    if weak != _is_weak(like):
        return place(stored, _retyped(like, stored.dtype, weak))
    return jax.device_put(stored) if is_number(like) else place(stored, like)


def _is_weak(leaf: Any) -> bool:
    return getattr(leaf, "weak_type", False)


def _retyped(like: Any, dtype: Any, weak: bool = False) -> jax.ShapeDtypeStruct:
    sharding = committed_sharding(like)
    return jax.ShapeDtypeStruct(shape_of(like), dtype, sharding=sharding, weak_type=weak)


def _picks(record: Any, outline: Outline, entries: dict[str, Any]) -> dict[int, Pick]:
    positions = {name: position for position, name in enumerate(file_names(outline))}
    picks: dict[int, Pick] = {}
    for name, part in record.items():
        pick = picks[positions[name]] = part is True or restore_region(part, entries)
        if isinstance(pick, Region) and pick.shape != shape_of(outline.leaves[positions[name]]):
            raise ValueError(f"the selection in {quoted(name)} is for shape {pick.shape}")
    return picks
