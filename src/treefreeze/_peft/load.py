"""`load_peft`: reading a PEFT adapter as a split of a model."""

import collections
import dataclasses
import errno
import functools
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from treefreeze._errors import listed, quoted, quoted_list, warn
from treefreeze._files import archive
from treefreeze._files.filling import PendingRead, does_not_fit, fill, first_lines
from treefreeze._peft import modules
from treefreeze._peft.config import CONFIG, Config
from treefreeze._peft.modules import WEIGHTS, dotted, module_of, prefixes
from treefreeze._regions.grid import Grid
from treefreeze._rules.low_rank import low_rank
from treefreeze._rules.tied import tied
from treefreeze._specs.selection import selection_of
from treefreeze._split.split import Rest, layout_of, split
from treefreeze._tree.leaves import describe, is_inexact_array, is_numeric, shape_of
from treefreeze._tree.outline import Outline
from treefreeze._types import PyTree

# A leaf's stored tensors, by their roles.
Tensors = Mapping[str, Any]

_SAME_DTYPE = "Give each leaf the dtype that it has in PyTorch."


class Misfit(Exception):
    """The adapter does not fit a leaf. The text is a sentence that names it."""


class Factors(NamedTuple):
    down: np.ndarray
    up: np.ndarray
    in_axes: tuple[int, ...]
    alpha: float

    def by_rows(self) -> tuple[np.ndarray, ...]:
        """The factors in a form that is equal for an embedding and a layer tied to it."""
        pair = (self.down, self.up) if self.in_axes == (0,) else (self.up.T, self.down.T)
        return (*pair, np.array(self.alpha))


class Rows(NamedTuple):
    """Ascending indices, and the values that belong there."""

    indices: np.ndarray
    values: np.ndarray


@dataclasses.dataclass
class Change:
    """What becomes of one leaf.

    Attributes:
        value: What replaces it, if anything.
        trains: Whether all of `value` trains.
        factors: Its low-rank part.
        rows: Its trained rows.
    """

    value: Any = None
    trains: bool = False
    factors: Factors | None = None
    rows: Rows | None = None

    def agrees_with(self, other: Any) -> bool:
        """Whether two changes to a shared array agree. Only one needs rows or frozen values."""
        if (self.factors is None) != (other.factors is None):
            return False
        in_both = self.value is not None and other.value is not None
        pairs = [(self.value, other.value)] if in_both or self.trains or other.trains else []
        if self.factors:
            pairs += zip(self.factors.by_rows(), other.factors.by_rows(), strict=True)
        if self.rows and other.rows:
            pairs += zip(self.rows, other.rows, strict=True)
        return all(modules.same_values(*pair) for pair in pairs)


def change_of(
    name: str, tensors: Tensors, leaf: Any, config: Config, inputs_first: bool | None
) -> Change:
    """What the tensors stored for `name` do to `leaf`.

    Args:
        name: The leaf's name in the adapter.
        tensors: What is stored for it.
        leaf: The model's leaf.
        config: The adapter's options.
        inputs_first: Whether the leaf, if square, is `(inputs, outputs)`. `None` if unknown.
    """
    change, module = Change(tensors.get("")), module_of(name)
    if change.value is not None:
        if shape_of(change.value) != shape_of(leaf):
            raise Misfit(_sizes(name, f"has {describe(change.value)}", leaf))
        is_bias = name.rpartition(".")[2] == "bias" and config["bias"] != "none"
        change.trains = is_bias or config.saves(module)
    if not (roles := tuple(sorted(tensors.keys() - {""}))):
        return change
    if not is_inexact_array(leaf) or not all(is_inexact_array(tensors[role]) for role in roles):
        found = ", ".join(describe(tensors[role]) for role in roles)
        raise Misfit(f"{_sizes(name, f'has {found}', leaf)} Both must be floating point.")
    change.trains = False
    if roles == (modules.ROWS,):
        change.rows = _rows(name, tensors[modules.ROWS], leaf, config.tokens(module))
    elif roles in (modules.LINEAR_FACTORS, modules.EMBEDDING_FACTORS):
        a, b = (tensors[role] for role in roles)
        in_axes = _in_axes(name, a, b, leaf, roles == modules.EMBEDDING_FACTORS, inputs_first)
        if len(a) != (rank := config.rank(module)):
            raise Misfit(
                f"{quoted(name)}: its factors have rank {len(a)}, but {CONFIG} says {rank}."
            )
        down, up = a.reshape(rank, -1).T, b.reshape(-1, rank).T
        change.factors = Factors(down, up, in_axes, config.alpha(module))
    else:
        raise Misfit(f"{quoted(name)}: the adapter has {' and '.join(roles)}, not two factors.")
    return change


def _sizes(name: str, clause: str, leaf: Any) -> str:
    return f"{quoted(name)}: the adapter {clause}, the model has {describe(leaf)}."


def _rows(name: str, values: np.ndarray, leaf: Any, tokens: list[int]) -> Rows:
    if values.ndim != 2 or len(values) != len(tokens) or not tokens:
        raise Misfit(
            f"{quoted(name)}: its rows are {describe(values)}, but {CONFIG} lists {len(tokens)} in "
            '"trainable_token_indices".'
        )
    if leaf.shape[1:] != values.shape[1:] or max(tokens) >= leaf.shape[0]:
        raise Misfit(_sizes(name, f"has row {max(tokens)} of width {values.shape[1]}", leaf))
    order = np.argsort(tokens)
    return Rows(np.array(tokens)[order], values[order])


def _in_axes(
    name: str, a: np.ndarray, b: np.ndarray, leaf: Any, is_table: bool, inputs_first: bool | None
) -> tuple[int, ...]:
    if not (a.ndim == b.ndim >= 2 and len(a) == b.shape[1] and math.prod(b.shape[2:]) == 1):
        raise Misfit(f"{quoted(name)}: {describe(a)} and {describe(b)} are not two factors.")
    shape = (len(b), *a.shape[1:])
    fits = leaf.shape == shape and not is_table
    fits_transposed = a.ndim == 2 and leaf.shape == shape[::-1]
    if not (fits or fits_transposed):
        shape = shape[::-1] if is_table or (inputs_first and a.ndim == 2) else shape
        raise Misfit(_sizes(name, f"is for a weight of shape {shape}", leaf))
    if fits and fits_transposed and inputs_first is None:
        raise Misfit(
            f"{quoted(name)} is square, so either axis may be its input, and the shapes of the "
            f'other layers contradict "fan_in_fan_out" in {CONFIG}. Set that to true if the '
            "weights are (inputs, outputs), and to false if they are (outputs, inputs)."
        )
    return (0,) if fits_transposed and (inputs_first or not fits) else tuple(range(1, a.ndim))


def orientations(
    stored: Mapping[str, Tensors], leaves: Mapping[str, Any], flag: bool
) -> dict[str, bool | None]:
    """For each linear layer with factors, whether its weight is `(inputs, outputs)`.

    PEFT goes by each layer's class, and leaves in `flag` what it found for the last. So the flag
    is wrong for some layers of an adapter that has both GPT-2's own and others, such as its head.
    """
    a, b = modules.LINEAR_FACTORS
    layers = {name: own for name, own in stored.items() if a in own and b in own and name in leaves}
    named = set(filter(modules.may_be_conv1d, layers))
    result: dict[str, Any] = dict.fromkeys(layers, flag and not named)
    result |= dict.fromkeys(named, flag or modules.has_conv1d(leaves))
    for name, own in layers.items():
        shape = own[b].shape[:1] + own[a].shape[1:]
        other = shape if result[name] else shape[::-1]
        if len(set(shape)) == len(shape) == 2 and shape_of(leaves[name]) == other:
            return dict.fromkeys(layers)
    return result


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
    fitting = _Matching(outline, config, stored, recorded)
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


class _Matching:
    """An adapter's tensors, matched with the leaves of a model.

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
        return self._outline.first(self._positions[name])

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
        if misfits:
            remedy = "Pass the model that it was trained on, in PyTorch's shapes."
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
        name = self._names[first]
        covered = {self._prefixes.in_model(own, self._positions) for own in places}
        shared = [self._names[p] for p, other in self._outline.aliases.items() if other == first]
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

    def split(self, heading: str) -> tuple[PyTree, Rest]:
        """The model with all the changes. `heading` starts the error for a value that misfits."""

        def filled(likes: list[Any], values: dict[int, tuple[int, np.ndarray]]) -> list[Any]:
            reads = {i: [_read(self._names[p], x, likes[i])] for i, (p, x) in values.items()}
            return fill(likes, reads, heading, lambda _: [_SAME_DTYPE])

        outline, spec = self._outline, functools.partial(selection_of, self._outline)
        wholes = {p: (p, x.value) for p, x in self.changes.items() if x.value is not None}
        leaves, picks = filled(outline.leaves, wholes), {}
        adapted, rules = collections.defaultdict(dict), []
        for position, change in list(self.changes.items()):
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
        params, rest = split(outline.unflatten(leaves), trainable=spec(picks), via=rules)
        # Filling `params` from the file keeps the digits that a bfloat16 leaf has no room for.
        layout, stored = layout_of(rest), {}
        for i, (leaf, factor, *_) in enumerate(layout.parameters):
            change = self.changes[leaf.position]
            plain = change.rows.values if change.rows else change.value
            stored[i] = leaf.position, getattr(change.factors, factor) if factor else plain
        return layout.as_params(filled(layout.arrays_of(params), stored)), rest


def _read(name: str, value: Any, like: Any) -> PendingRead:
    if getattr(value, "dtype", None) == np.int64 and getattr(like, "dtype", None) == np.int32:
        value = value.astype(np.int32)  # PyTorch's counters, as JAX holds them
    return PendingRead.of(name, value, cast=True)
