"""`load_peft`: reading a PEFT adapter as a split of a model."""

import collections
import dataclasses
import errno
import functools
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from treefreeze._errors import listed, quoted, quoted_list, warn
from treefreeze._files import archive
from treefreeze._files.filling import PendingRead, does_not_fit, fill, first_lines
from treefreeze._peft import axes, modules, ties
from treefreeze._peft.changes import Change, Misfit, Tensors, change_of
from treefreeze._peft.config import CONFIG, STAMP, Config
from treefreeze._peft.modules import WEIGHTS, Rename, module_of, prefixes
from treefreeze._regions.grid import Grid
from treefreeze._rules.low_rank import low_rank
from treefreeze._rules.tied import tied
from treefreeze._specs.selection import selection_of
from treefreeze._split.split import Rest, layout_of, split
from treefreeze._tree.leaves import is_inexact_array, is_numeric
from treefreeze._tree.outline import Outline
from treefreeze._types import PyTree

_SAME_DTYPE = "Give each leaf the dtype that it has in PyTorch."


def load_peft(
    folder: archive.File, model: PyTree, *, rename: Rename | None = None
) -> tuple[PyTree, Rest]:
    """Read a LoRA adapter from Hugging Face PEFT, as a split of a model. It needs no PyTorch.

    What trains is what trained there: the factors, `modules_to_save`, `trainable_token_indices`
    and any biases. `lora_dropout` is not applied. As in PEFT, factors for a module that the
    config does not target are left out; a warning names them.

    Args:
        folder: A local folder with `adapter_config.json` and `adapter_model.safetensors`, as
            PEFT's `save_pretrained` and `save_peft` write them.
        model: The base model, which is not changed. Its leaves have the names and shapes that
            they have in PyTorch; all of the names may differ by one prefix, such as `transformer.`.
        rename: A function from each leaf's name to the one that it has in the adapter, or to
            `None` to leave it as it is. It is the same function as for `save_peft`.

    Returns:
        `(params, rest)`, as from `split`. Use them with `combined`, or merge them with `combine`.

    Raises:
        ValueError: The adapter is for another model, is damaged, or is not plain LoRA, as DoRA
            is not. The message names the leaves or the option.

    Examples:
        >>> model = {"q_proj.weight": jnp.ones((8, 4)), "norm.weight": jnp.ones(8)}
        >>> lora = tfz.low_rank("q_proj", 2, in_axis=-1, key=jax.random.key(0))
        >>> tfz.save_peft("adapter", *tfz.split(model, trainable="q_proj", via=lora))
        >>> params, rest = tfz.load_peft("adapter", model)
        >>> params["q_proj.weight"].down.shape, rest.trainable.paths
        ((4, 2), ('q_proj.weight',))
    """
    path = archive.as_path(folder)
    _check_folder(path)
    config, outline = Config(path / CONFIG), Outline(model)
    entries, metadata = archive.read(path / WEIGHTS)
    if not entries:
        raise archive.damaged(path / WEIGHTS, "it holds no tensors")
    record = _record(path, metadata, config)
    names = modules.peft_names(outline, rename)
    fitting = _Matching(outline, names, config, _by_leaf(entries, config, path), record)
    heading = f"The adapter in {quoted(str(folder))} does not fit this {type(model).__name__}:"
    if fitting.problems:
        raise does_not_fit(heading, fitting.problems)
    return fitting.split(heading)


def _check_folder(path: Path) -> None:
    if path.is_file():
        raise NotADirectoryError(errno.ENOTDIR, "Pass the adapter's folder, not a file", str(path))
    if not path.is_dir():
        problem = "No such folder. To fetch an adapter, use huggingface_hub.snapshot_download"
        raise FileNotFoundError(errno.ENOENT, problem, str(path))
    for name in (CONFIG, WEIGHTS):
        if not (path / name).is_file():
            problem = f"A PEFT adapter has {CONFIG} and {WEIGHTS}, and this one is missing"
            if name == WEIGHTS and (path / "adapter_model.bin").exists():
                problem += ". The .bin needs PyTorch: save it again with safe_serialization=True"
            raise FileNotFoundError(errno.ENOENT, problem, str(path / name))


class _Record(NamedTuple):
    """What `save_peft` notes beside the tensors. Other adapters have none of it.

    Attributes:
        inputs_first: By module, whether its weight is `(inputs, outputs)`.
        swapped: The modules whose factors trained with the other axis as their input.
        is_early: Whether a release wrote it that stored a `shared` table under that name alone.
    """

    inputs_first: dict[str, Any]
    swapped: list[str]
    is_early: bool


def _record(path: Path, metadata: Mapping[str, str], config: Config) -> _Record:
    inputs_first, record = (
        archive.json_object(path / WEIGHTS, metadata, key)
        for key in (modules.INPUTS_FIRST, modules.RECORD)
    )
    if record and record.get("stamp") != config[STAMP]:
        raise ValueError(
            f"In {quoted(str(path))}, {WEIGHTS} and {CONFIG} are from different saves, as after a "
            "crash between the two.\n  Save the adapter again. If you wrote this config for these "
            f'tensors, set "{STAMP}": {json.dumps(record.get("stamp"))} in it.'
        )
    is_early = modules.INPUTS_FIRST in metadata and not record
    return _Record(inputs_first, record.get("swapped", []), is_early)


def _by_leaf(entries: Mapping[str, Any], config: Config, path: Path) -> dict[str, Tensors]:
    """The tensors that PEFT would use, by the name of their leaf."""
    stored: dict[str, Any] = collections.defaultdict(dict)
    unused = set()
    for key in sorted(key for key in entries if not modules.is_spare(key)):
        name, role = modules.split_key(key)
        is_lora = role.startswith("lora_") or (".base_layer." in key and "token_adapter" not in key)
        if is_lora and config.targets(module_of(name)) is False:
            unused.add(module_of(name))
        else:
            stored[name][role] = entries[key]
    if unused:
        message = (
            f"{quoted(str(path / CONFIG))} does not target {quoted_list(sorted(unused), 3)}, so "
            'their factors are left out, as in PEFT. To apply them, change "target_modules", '
            '"exclude_modules", "layers_to_transform" or "modules_to_save".'
        )
        if not stored:
            raise ValueError(f"The adapter changes nothing. {message}")
        warn(message)
    return dict(stored)


class _Matching:
    """An adapter's tensors, matched with the leaves of a model.

    Attributes:
        changes: What becomes of each leaf, by its first position.
        problems: Lines for an error, if it does not fit.
    """

    def __init__(
        self,
        outline: Outline,
        names: list[str],
        config: Config,
        stored: dict[str, Tensors],
        record: _Record,
    ) -> None:
        self.changes: dict[int, Change] = {}
        self.problems: list[str] = []
        self._outline, self._names, self._config, self._stored = outline, names, config, stored
        self._positions = {n: p for p, n in enumerate(names) if n and is_numeric(outline.leaves[p])}
        if not record.is_early:
            left_out = ties.left_out(self._positions)
            self._positions |= {place: self._positions[name] for place, name in left_out.items()}
        self._leaves = {name: outline.leaves[p] for name, p in self._positions.items()}
        self._places = collections.defaultdict(list)
        for name in self._positions:
            self._places[self._first(name)].append(name)
        self._prefixes = prefixes(stored, self._positions)

        found = {name: self._prefixes.in_model(name, self._positions) for name in stored}
        tables = {self._first(n): n for n in self._positions if modules.is_token_table(n)}
        self._has_head = any(map(modules.is_head, self._positions))
        if len(tables) == 1 and not self._has_head:
            # A checkpoint leaves out an output layer that is tied to the embedding.
            found |= dict.fromkeys(filter(modules.is_head, stored), *tables.values())
        self._found = {name: leaf for name, leaf in found.items() if leaf}
        self._check_names()
        places = self._read(record)
        if not self.problems:
            self._check_nothing_is_missing()
            for first, own in places.items():
                self._merge(first, own)
            for name in self._found.values():
                self._check_readers(name, record.is_early)

    def _first(self, name: str) -> int:
        return self._outline.first(self._positions[name])

    def _passes_rows_on(self, name: str) -> bool:
        return ties.passes_rows_on(name, self._leaves)

    def _check_names(self) -> None:
        counts = collections.Counter(self._names)
        if several := [quoted(name) for name in self._found.values() if counts[name] > 1]:
            self.problems.append(f"Several leaves answer to {listed(several)}. Rename all but one.")
        if unknown := [quoted(name) for name in self._stored if name not in self._found]:
            unused = sorted(self._leaves.keys() - self._found.values())
            matrices = [name for name in unused if np.ndim(self._leaves[name]) > 1] or unused
            self.problems += [
                f"In the adapter, but not in the model: {listed(unknown, 3)}.",
                f"The model's other leaves: {quoted_list(matrices, 3) or 'none'}.",
                "Pass the model that it was trained on, with a leaf for each layer, and a leaf for "
                "any head that the adapter adds. If only the names differ, pass `rename`.",
            ]

    def _read(self, record: _Record) -> dict[int, dict[str, Change]]:
        """For each leaf, its change under each name that the adapter has for it."""
        a, b = modules.LINEAR_FACTORS
        sizes = {
            leaf: np.shape(own[b])[:1] + np.shape(own[a])[1:]
            for name, leaf in self._found.items()
            if {a, b} <= (own := self._stored[name]).keys() and not modules.is_token_table(leaf)
        }
        guessed = axes.inputs_first(sizes, self._leaves, self._config["fan_in_fan_out"])
        places, misfits = collections.defaultdict(dict), []
        for name, leaf in self._found.items():
            known = record.inputs_first.get(module_of(name))
            inputs_first = known if isinstance(known, bool) else guessed.get(leaf, False)
            try:
                change = change_of(
                    name, self._stored[name], self._leaves[leaf], self._config, inputs_first
                )
                if change.factors and module_of(name) in record.swapped:
                    change.factors = change.factors.swapped()
                places[self._first(leaf)][name] = change
            except Misfit as misfit:
                misfits.append(str(misfit))
        if misfits:
            remedy = (
                "Pass the model that it was trained on, in PyTorch's shapes, with any added tokens."
            )
            self.problems += [*first_lines(misfits, 5), remedy]
        return places

    def _check_nothing_is_missing(self) -> None:
        """Refuse a model with layers that the adapter targets but lacks, as a deeper one has."""
        config, covered, missing = self._config, set(self._found.values()), []
        listed_rows = config["trainable_token_indices"]
        for name, leaf in self._leaves.items():
            own = self._prefixes.in_adapter(name)
            if own and name not in covered and name.endswith(".weight") and is_inexact_array(leaf):
                module = module_of(own)
                if (leaf.ndim > 1 and config.targets(module)) or config.saves(module):
                    missing.append(quoted(name))
        if missing:
            self.problems += [
                f"Its config names {listed(missing, 3)}, but it has no tensors for them.",
                "Pass the model that it was trained on. If this is that model, take them out of "
                f'"target_modules" or "modules_to_save" in {CONFIG}.',
            ]
        if listed_rows and not any(modules.ROWS in own for own in self._stored.values()):
            self.problems.append('Its config has "trainable_token_indices", but it has no rows.')

    def _merge(self, first: int, places: dict[str, Change]) -> None:
        """One change for a leaf that may stand at several places in PyTorch."""
        covered = {self._prefixes.in_model(own, self._positions) for own in places}
        names = self._places[first]
        places = places | {name: Change() for name in names if name not in covered}
        change, *others = places.values()
        with_rows = [
            self._prefixes.in_model(x, self._leaves) or x for x in places if places[x].rows
        ]
        apart = others and with_rows and not any(map(self._passes_rows_on, with_rows))
        if apart or not all(change.agrees_with(other) for other in others):
            self.problems.append(
                f"The adapter changes {' and '.join(map(quoted, places))} in different ways, but "
                "they are one array in the model. Give the model a leaf for each."
            )
        for other in others:
            change.rows, change.trains = change.rows or other.rows, change.trains or other.trains
            change.value = other.value if change.value is None else change.value
        self.changes[first] = change
        has_head = self._has_head or any(map(modules.is_head, places))
        is_table = any(map(modules.is_token_table, names))
        if is_table and not has_head and (change.factors or change.unties):
            if self._config["task_type"] in ("CAUSAL_LM", "SEQ_2_SEQ_LM"):
                self.problems.append(ties.one_sided(names[0]))
            elif not self.problems:
                warn(ties.one_sided(names[0]))

    def _check_readers(self, name: str, is_early: bool) -> None:
        """Refuse a change to a `shared` table that has another effect in PEFT than it has here."""
        if not ties.is_shared_table(name, self._leaves):
            return
        change, places = self.changes[self._first(name)], ties.readers(name, self._leaves)
        report = warn if is_early else self.problems.append
        if (change.factors or change.unties) and set(places).isdisjoint(self._found.values()):
            report(
                f"The adapter changes {quoted(name)}, which has no effect in PEFT: the model reads "
                f"it through {quoted_list(places)}. If `save_peft` wrote it, save it again. If "
                f'not, take it out of "target_modules" or "modules_to_save" in {CONFIG}.'
            )
        if change.rows and (reason := ties.why_no_rows(name, self._leaves)):
            report(f"{quoted(name)}: {reason}. {ties.INSTEAD_OF_ROWS}")

    def _follow_ties(self) -> list[list[int]]:
        """Change the copies of a table as PyTorch does, and list the leaves that share rows."""
        groups = []
        for first, change in [(p, dataclasses.replace(x)) for p, x in self.changes.items()]:
            name, group = self._names[first], [first]
            for position in set(map(self._first, ties.copies(name, self._leaves))) - {first}:
                copy = self.changes.setdefault(position, Change())
                if copy.value is None and not change.unties:
                    copy.value = change.value
                is_free = not (copy.rows or copy.factors or copy.unties)
                is_tied = change.value is None or ties.same_values(change.value, copy.value)
                if change.rows and is_free and is_tied and self._passes_rows_on(name):
                    copy.rows = change.rows
                    group.append(position)
            groups += [group] if len(group) > 1 else []
        return groups

    def split(self, heading: str) -> tuple[PyTree, Rest]:
        """The model with all the changes. `heading` starts the error for a value that misfits."""

        def filled(likes: list[Any], values: dict[int, tuple[int, np.ndarray]]) -> list[Any]:
            reads = {i: [_read(self._names[p], x, likes[i])] for i, (p, x) in values.items()}
            return fill(likes, reads, heading, lambda _: [_SAME_DTYPE])

        outline, spec = self._outline, functools.partial(selection_of, self._outline)
        groups = self._follow_ties()
        wholes = {p: (p, x.value) for p, x in self.changes.items() if x.value is not None}
        leaves, picks = filled(outline.leaves, wholes), {}
        adapted = collections.defaultdict(dict)
        for position, change in self.changes.items():
            if factors := change.factors:
                adapted[len(factors.up), factors.in_axes, factors.alpha][position] = True
            picks[position] = change.trains or factors is not None
            if change.rows:
                grid = Grid.from_index(leaves[position].shape, (change.rows.indices,))
                picks[position] = grid.to_region()
        rules = [tied(*(spec({p: picks[p]}) for p in group)) for group in groups]
        for (rank, in_axes, alpha), own in adapted.items():
            key = jax.random.key(0)
            rules.append(low_rank(spec(own), rank, in_axis=in_axes, alpha=alpha, key=key))
        params, rest = split(outline.unflatten(leaves), trainable=spec(picks), via=rules)
        # Filling `params` from the file keeps the digits that a bfloat16 leaf has no room for.
        layout, stored = layout_of(rest), {}
        for i, (leaf, _, factor, *_) in enumerate(layout.parameters):
            change = self.changes[leaf.position]
            plain = change.rows.values if change.rows else change.value
            stored[i] = leaf.position, getattr(change.factors, factor) if factor else plain
        return layout.as_params(filled(layout.arrays_of(params), stored)), rest


def _read(name: str, value: Any, like: Any) -> PendingRead:
    if getattr(value, "dtype", None) == np.int64 and getattr(like, "dtype", None) == np.int32:
        value = value.astype(np.int32)  # PyTorch's counters, as JAX holds them
    return PendingRead.of(name, value, cast=True)
