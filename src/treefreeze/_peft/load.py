"""Reading a PEFT adapter as a split of a model."""

import collections
import errno
from pathlib import Path
from typing import Any

import jax
import numpy as np

from treefreeze._errors import listed, quoted, warn
from treefreeze._files import archive, tensors
from treefreeze._files.filling import place
from treefreeze._peft import modules
from treefreeze._peft.changes import Change, Misfit, change_of, orientations
from treefreeze._peft.config import CONFIG, Config
from treefreeze._peft.modules import WEIGHTS, dotted, module_of, prefixes
from treefreeze._regions.grid import Grid
from treefreeze._rules.low_rank import low_rank
from treefreeze._rules.tied import tied
from treefreeze._specs.selection import selection_of
from treefreeze._split.split import Rest, layout_of, split
from treefreeze._tree.containers import shared_variables
from treefreeze._tree.flatten import PyTree
from treefreeze._tree.leaves import is_inexact_array, is_numeric
from treefreeze._tree.outline import Outline

_SHOWN = 5


def load_peft(folder: archive.File, model: PyTree) -> tuple[PyTree, Rest]:
    """Read a LoRA adapter from Hugging Face PEFT, as a split of a model. It needs no PyTorch.

    What trains is what trained there: the factors, `modules_to_save`, `trainable_token_indices`
    and any biases. `lora_dropout` is not applied.

    Args:
        folder: A local folder with `adapter_config.json` and `adapter_model.safetensors`, as
            PEFT's `save_pretrained` and `save_peft` write them.
        model: The base model, which is not changed. Its leaves have the names and shapes that
            they have in PyTorch; all of the names may differ by one prefix, such as `transformer.`.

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
    recorded = archive.json_object(path / WEIGHTS, metadata, modules.INPUTS_FIRST)
    stored: dict[str, dict[str, Any]] = collections.defaultdict(dict)
    for key in sorted(entries):
        name, role = modules.split_key(key)
        stored[name][role] = entries[key]
    if not stored:
        raise archive.damaged(path / WEIGHTS, "it holds no tensors")
    fitting = _Fitting(outline, config, stored, recorded)
    if fitting.problems:
        heading = f"The adapter in {quoted(str(folder))} does not fit this {type(model).__name__}:"
        raise ValueError("\n  ".join([heading, *fitting.problems]))
    return fitting.split()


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


class _Fitting:
    """An adapter, held against a model.

    Attributes:
        changes: What becomes of each leaf, by its first position.
        problems: Lines for an error, if it does not fit.
    """

    def __init__(
        self, outline: Outline, config: Config, stored: dict[str, Any], recorded: dict[str, Any]
    ) -> None:
        self.changes: dict[int, Change] = {}
        self.problems: list[str] = []
        self._outline, self._config, self._stored = outline, config, stored
        self._aliases, self._unflatten = shared_variables(outline.tree)
        self._names = [dotted(name) for name in outline.names]
        self._positions = {n: p for p, n in enumerate(self._names) if is_numeric(outline.leaves[p])}
        self._leaves = {name: outline.leaves[p] for name, p in self._positions.items()}
        self._prefixes = prefixes(stored, self._positions)

        found = {name: self._prefixes.in_model(name, self._positions) for name in stored}
        tables = list(filter(modules.is_token_table, self._positions))
        self._has_head = any(map(modules.is_head, self._positions))
        if len(tables) == 1 and not self._has_head:
            # A checkpoint leaves out an output layer that is tied to the embedding.
            found |= dict.fromkeys(filter(modules.is_head, stored), tables[0])
        self._found = {name: leaf for name, leaf in found.items() if leaf}
        self._check_names()
        places = self._read(recorded)
        if not self.problems:
            self._check_nothing_is_missing()
            for first, own in places.items():
                self._merge(first, own)

    def _first(self, name: str) -> int:
        return self._aliases.get(self._positions[name], self._positions[name])

    def _check_names(self) -> None:
        counts = collections.Counter(self._names)
        if several := [quoted(name) for name in self._found.values() if counts[name] > 1]:
            self.problems.append(f"Several leaves answer to {listed(several)}. Rename all but one.")
        if unknown := [quoted(name) for name in self._stored if name not in self._found]:
            unused = sorted(self._leaves.keys() - self._found.values())
            matrices = [name for name in unused if np.ndim(self._leaves[name]) > 1] or unused
            self.problems += [
                f"In the adapter, but not in the model: {listed(unknown, 3)}.",
                f"The model's other leaves: {listed(list(map(quoted, matrices)), 3) or 'none'}.",
                "Pass the model that it was trained on, with PyTorch's names, a leaf for each "
                "layer, and a leaf for any head that the adapter adds.",
            ]

    def _read(self, recorded: dict[str, Any]) -> dict[int, dict[str, Change]]:
        """For each leaf, its change under each name that the adapter has for it."""
        leaves = self._leaves | {name: self._leaves[leaf] for name, leaf in self._found.items()}
        guessed = orientations(self._stored, leaves, self._config["fan_in_fan_out"])
        places, misfits = collections.defaultdict(dict), []
        for name, leaf in self._found.items():
            known = recorded.get(module_of(name))
            inputs_first = known if isinstance(known, bool) else guessed.get(name)
            try:
                change = change_of(
                    name, self._stored[name], leaves[name], self._config, inputs_first
                )
                places[self._first(leaf)][name] = change
            except Misfit as misfit:
                misfits.append(str(misfit))
        if len(misfits) > _SHOWN:
            misfits[_SHOWN:] = [f"And {len(misfits) - _SHOWN:,} more like these."]
        if misfits:
            self.problems += [
                *misfits,
                "Pass the model that it was trained on, in PyTorch's shapes.",
            ]
        return places

    def _check_nothing_is_missing(self) -> None:
        """A deeper model has a leaf of the right shape for each tensor, and is still wrong."""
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
        name = self._names[first]
        covered = {self._prefixes.in_model(own, self._positions) for own in places}
        shared = [self._names[p] for p, other in self._aliases.items() if other == first]
        places = places | {n: Change() for n in (name, *shared) if n not in covered}
        change, *others = places.values()
        # PEFT gives the rows of a table to all of its places, but not those of an output layer.
        with_rows = [own for own in places if places[own].rows]
        head_only = others and with_rows and all(map(modules.is_head, with_rows))
        if head_only or not all(change.agrees_with(other) for other in others):
            self.problems.append(
                f"The adapter changes {' and '.join(map(quoted, places))} in different ways, but "
                "they are one array in the model. Give the model a leaf for each."
            )
        for other in others:
            change.rows, change.trains = change.rows or other.rows, change.trains or other.trains
            change.value = other.value if change.value is None else change.value
        self.changes[first] = change
        is_alone = not others and not self._has_head and modules.is_token_table(name)
        if is_alone and (change.factors or change.trains):
            message = f"{modules.one_sided(name)} {modules.TIED_ADVICE}"
            if self._config["task_type"] in ("CAUSAL_LM", "SEQ_2_SEQ_LM"):
                self.problems.append(message)
            else:
                warn(message)

    def split(self) -> tuple[PyTree, Rest]:
        outline, leaves = self._outline, list(self._outline.leaves)
        picks: dict[int, Any] = {}
        adapted, rules = collections.defaultdict(dict), []

        def spec(own: dict[int, Any]) -> Any:
            firsts = (self._aliases.get(p, p) for p in range(len(leaves)))
            return selection_of(outline, [own.get(first, False) for first in firsts])

        for position, change in list(self.changes.items()):
            if change.value is not None:
                leaves[position] = self._placed(position, change.value, leaves[position])
            if factors := change.factors:
                adapted[len(factors.up), factors.in_axes, factors.alpha][position] = True
            picks[position] = change.trains or factors is not None
            if change.rows:
                grid = Grid.from_index(leaves[position].shape, (change.rows.indices,))
                picks[position] = grid.to_region()
                head = modules.head_that_copies(self._names[position], self._leaves)
                if head and (other := self._first(head)) not in self.changes:
                    self.changes[other], picks[other] = change, picks[position]
                    leaves[other] = leaves[position]
                    rules.append(tied(*(spec({p: picks[p]}) for p in (position, other))))
        for (rank, in_axes, alpha), own in adapted.items():
            key = jax.random.key(0)
            rules.append(low_rank(spec(own), rank, in_axis=in_axes, alpha=alpha, key=key))
        params, rest = split(self._unflatten(leaves), trainable=spec(picks), via=rules)
        # Filling `params` from the file keeps the digits that a bfloat16 leaf has no room for.
        layout, arrays = layout_of(rest), []
        for parameter, start in zip(layout.parameters, layout.arrays_of(params), strict=True):
            change = self.changes[parameter.leaf.position]
            if parameter.factor:
                values = getattr(change.factors, parameter.factor)
            else:
                values = change.rows.values if change.rows else change.value
            arrays.append(self._placed(parameter.leaf.position, values, start))
        return layout.as_params(arrays), rest

    def _placed(self, position: int, value: Any, like: Any) -> Any:
        try:
            if tensors.can_cast(value, like):
                value = tensors.cast(value, tensors.native(like.dtype))
            elif (
                getattr(value, "dtype", None) == np.int64
                and getattr(like, "dtype", None) == np.int32
            ):
                value = value.astype(np.int32)  # PyTorch's counters, as JAX holds them
            return place(value, like)
        except (OverflowError, ValueError) as error:
            raise ValueError(
                f"Cannot load {quoted(self._names[position])} from the adapter: {error}.\n  Give "
                "that leaf the dtype that it has in PyTorch."
            ) from None
