"""Writing what trains as a PEFT adapter."""

import collections
import json
from typing import Any

import numpy as np

from treefreeze._errors import listed, quoted, quoted_list, warn
from treefreeze._files import archive
from treefreeze._files.atomic import replacing
from treefreeze._files.tensors import check_savable
from treefreeze._peft import axes, modules, ties
from treefreeze._peft.config import CONFIG, STAMP, stamped
from treefreeze._peft.modules import ROOT, Rename, endings, is_inside, module_of
from treefreeze._peft.targets import target_options
from treefreeze._regions.region import Block, Packed
from treefreeze._rules.codes import expanded, unexpanded
from treefreeze._rules.low_rank import Factoring, LowRank
from treefreeze._specs.coerce import SpecLike
from treefreeze._specs.resolve import resolve
from treefreeze._split.layout import Layout, TrainedLeaf
from treefreeze._split.split import altered_in, layout_of
from treefreeze._split.values import trained_values
from treefreeze._tree.leaves import is_numeric, on_host
from treefreeze._tree.outline import Outline
from treefreeze._types import Operand, PyTree

_USE_SAVE = "To keep it in a file of another kind, use `save`."


def save_peft(
    folder: archive.File,
    params: PyTree,
    rest: Any,
    *,
    prefix: str = "",
    embeddings: SpecLike = False,
    rename: Rename | None = None,
) -> None:
    """Write what trains as a LoRA adapter that Hugging Face PEFT loads. It needs no PyTorch.

    The model's leaves must have the names and shapes that they have in PyTorch, with a leaf for
    each layer. Low-rank factors go as LoRA weights, and rows of a table as
    `trainable_token_indices`. Any other module that trains goes whole, with its frozen leaves,
    as `modules_to_save`.

    Args:
        folder: Where to write `adapter_config.json` and `adapter_model.safetensors`. Missing
            folders are made, and other files in it stay.
        params: The trained values, from `split` or a trainer.
        rest: The `Rest` that belongs to them.
        prefix: What the PyTorch model's names have before those of the leaves, such as
            `"transformer."`. If it is missing, PEFT only warns, and runs the base model.
        embeddings: A spec for the leaves that are `torch.nn.Embedding` tables, which PEFT stores
            in another way. Those with the usual names, such as `embed_tokens` and `wte`, count
            without being named.
        rename: A function from each leaf's name to the one that it has in the PyTorch model's
            `state_dict`, or to `None` if it has none. `prefix` goes before the result. It is
            needed for GPT-NeoX, ViT, Gemma 3 and others that Transformers renames on loading.

    Raises:
        ValueError: PEFT cannot express something that trains, such as a scattered mask or factors
            for a stack of layers. Nothing is written.

    Examples:
        >>> model = {"q_proj.weight": jnp.ones((8, 8)), "norm.weight": jnp.ones(8)}
        >>> lora = tfz.low_rank("q_proj", 2, in_axis=-1, key=jax.random.key(0))
        >>> params, rest = tfz.split(model, trainable="q_proj", via=lora)
        >>> tfz.save_peft("adapter", params, rest)
        >>> list(tfz.load("adapter/adapter_model.safetensors"))
        ['base_model.model.q_proj.lora_A.weight', 'base_model.model.q_proj.lora_B.weight']
    """
    path, layout = archive.as_path(folder), layout_of(rest)
    if not isinstance(prefix, str):
        raise TypeError(f'`prefix` must be a string such as "transformer.", not {prefix!r}.')
    arrays = layout.arrays_of(params)
    _check_rules(layout)
    for parameter, array in zip(layout.parameters, arrays, strict=True):
        check_savable(parameter.name, array)
    names = modules.peft_names(layout.outline, rename, prefix)
    adapter = _Adapter(layout, trained_values(layout, arrays), names, embeddings)
    whole = {layout.names[p] for p, name in enumerate(names) if ROOT + name in adapter.tensors}
    if lost := [name for name in altered_in(rest) if name not in whole]:
        warn(
            f"Earlier in this run, as before a `reselect`, {quoted_list(lost)} was trained or "
            "replaced in ways that `params` does not hold. The adapter lacks that, so on the "
            "first model it may not give `trainer.model`. To keep it, `save` that model; or "
            "`reselect` those leaves too, with no rule, before this call."
        )
    config = stamped(adapter.config())
    record = {"stamp": config[STAMP], "swapped": adapter.swapped}
    metadata = {modules.INPUTS_FIRST: adapter.inputs_first, modules.RECORD: record}
    # The config takes its place only once the tensors are written.
    with replacing(path / CONFIG) as temporary:
        temporary.write_text(json.dumps(config, indent=2, sort_keys=True) + "\n", "utf-8")
        texts = {key: json.dumps(value) for key, value in metadata.items()}
        archive.write(path / modules.WEIGHTS, adapter.tensors, texts)


class _Adapter:
    """A split in PEFT's terms. Each place of a shared variable is a module of its own there.

    Attributes:
        tensors: What to store, by key.
        targets: The rank and alpha of each module with factors.
        inputs_first: For each linear layer with factors, whether its weight is as GPT-2's.
        swapped: The modules whose input axis in PyTorch is the output axis of their rule.
        tokens: The rows that train, by module.
        saved: The modules that go whole.
        bias: PEFT's option of that name.
    """

    def __init__(
        self, layout: Layout, values: dict[int, Any], names: list[str], embeddings: SpecLike
    ) -> None:
        self.tensors: dict[str, Any] = {}
        self.targets: dict[str, tuple[int, float]] = {}
        self.inputs_first: dict[str, bool] = {}
        self.swapped: list[str] = []
        self.tokens: dict[str, list[int]] = {}
        self.saved: list[str] = []
        self.bias = "none"

        by_position = {leaf.position: leaf for leaf in layout.trained}
        whole = {
            p: values[p] for p, x in by_position.items() if x.pick is True and not x.form.keeps_base
        }
        firsts = [layout.outline.first(p) for p in range(len(layout.names))]
        # Enough of the model for specs, and for all that is stored whole.
        leaves = [whole.get(first, unexpanded(layout.kept[first])) for first in firsts]
        model = layout.unflatten(leaves)
        _check_is_model(model)
        picks = resolve(Outline(model), embeddings)
        _check_names(layout, names)
        positions = {name: p for p, name in enumerate(names) if name and is_numeric(leaves[p])}
        positions |= {place: positions[name] for place, name in ties.left_out(positions).items()}
        self._leaves = {name: leaves[p] for name, p in positions.items()}
        self._codes = {name: layout.codes.get(firsts[p]) for name, p in positions.items()}
        self._leaves |= {
            x: self._values(x) for x in positions if ties.may_have_copies(x, positions)
        }
        self._trained = {
            name: by_position[firsts[p]] for name, p in positions.items() if firsts[p] in values
        }
        self._tables = {
            name
            for name in self._trained
            if picks[positions[name]] is not False
            or modules.is_table(name)
            or ties.is_shared_table(name, positions)
        }
        self._has_head = any(map(modules.is_head, positions))
        known = {n: x.form.in_axes == (0,) for n, x in self._trained.items() if x.form.keeps_base}
        linear = {name: known[name] for name in known.keys() - self._tables}
        self._are_linear = {
            kind: shown == {False} for kind, shown in axes.evidence(self._leaves, linear).items()
        }
        self._has_conv1d = True in axes.evidence(self._leaves, {})[True]
        self._check_tables()
        in_full = []
        for name, leaf in self._trained.items():
            if leaf.form.keeps_base:
                self._add_factors(name, leaf, *values[leaf.position])
            elif leaf.pick is not True or self._may_be_tied(name):
                self._add_rows(name, leaf.pick, values[leaf.position])
            else:
                in_full.append(name)
        self._add_whole(in_full)
        for name in self._leaves:
            self._check_readers(name)
        self._follow_ties()

    def config(self) -> dict[str, Any]:
        return {
            "peft_type": "LORA",
            "bias": self.bias,
            "fan_in_fan_out": any(self.inputs_first.values()),
            "inference_mode": True,
            "modules_to_save": self.saved or None,
            # Left out unless it is needed, since PEFT before 0.15 does not know it.
            **({"trainable_token_indices": self.tokens} if self.tokens else {}),
            **target_options(self.targets, self._modules()),
        }

    def _values(self, name: str) -> Any:
        return expanded(self._codes[name] or self._leaves[name])

    def _modules(self) -> set[str]:
        parts = (name.split(".") for name in self._leaves)
        return {".".join(own[:end]) for own in parts for end in range(1, len(own))}

    def _check_tables(self) -> None:
        for name in sorted(self._tables):
            if np.ndim(self._leaves[name]) != 2 or not name.endswith(".weight"):
                raise _refusal(
                    name,
                    'an embedding is a matrix called "weight"',
                    "Name only such leaves in `embeddings`.",
                )

    def _may_be_tied(self, name: str) -> bool:
        """Whether a table may be the output layer too. PEFT unties one that it saves whole."""
        return name in self._tables and not self._has_head

    def _is_conv1d(self, name: str) -> bool:
        is_named = modules.may_be_conv1d(name) and np.ndim(self._leaves[name]) == 2
        return is_named and self._has_conv1d

    def _add_factors(self, name: str, leaf: TrainedLeaf, down: Operand, up: Operand) -> None:
        factoring: Factoring = leaf.form
        module, shape, in_axes = module_of(name), self._leaves[name].shape, factoring.in_axes
        if factoring.stacked:
            raise _refusal(
                name,
                "it is a stack of layers, and PEFT has a module for each",
                "Split the model with a leaf for each layer, under the same rule without "
                "`stacked`, and pass that `rest` with each layer's slice of the factors.",
            )
        if not name.endswith(".weight"):
            raise _refusal(
                name,
                'PEFT adapts only a module\'s "weight"',
                "Give the leaves the shapes that they have in PyTorch, and pass `rename`.",
            )
        if len(shape) > 2 and in_axes != tuple(range(1, len(shape))):
            raise _refusal(
                name,
                f"of shape {shape}, it is a convolution to PEFT, whose first axis is the output",
                f"Use in_axis={tuple(range(1, len(shape)))}, or the checkpoint's own shape.",
            )
        is_table = name in self._tables
        # Where PyTorch's input axis is known, the same product is factored along that.
        wanted = in_axes
        if is_table or self._is_conv1d(name):
            wanted = (0,)
        elif any(self._trained[table] is leaf for table in self._tables):
            wanted = (1,)
        elif shape == (shape[0],) * 2 and self._are_linear[modules.may_be_conv1d(name)]:
            wanted = (1,)  # PEFT would not notice the other axis, and apply the transpose
        if in_axes != wanted:
            down, up = up.T, down.T
            self.swapped.append(module)
        if len(ties.readers(name, self._leaves)) > 1 and not self._has_head:
            raise ValueError(ties.one_sided(name))  # there is a decoder, so there is a tied head
        if modules.is_token_table(name) and not self._has_head:
            warn(ties.one_sided(name))
        if not is_table:
            self.inputs_first[module] = wanted == (0,)
        a, b = on_host(down).T, on_host(up).T
        if len(shape) > 2:
            a, b = a.reshape(len(a), *shape[1:]), b.reshape(b.shape + (1,) * (len(shape) - 2))
        roles = modules.EMBEDDING_FACTORS if is_table else modules.LINEAR_FACTORS
        self.tensors |= {f"{ROOT}{module}.{role}": x for role, x in zip(roles, (a, b), strict=True)}
        self.targets[module] = factoring.rank, factoring.alpha

    def _add_rows(self, name: str, pick: Any, values: Any) -> None:
        is_rows = isinstance(pick, Block) and len(pick.axes) == 2 and pick.axes[1] is None
        is_rows = is_rows and name.endswith(".weight") and not self._is_conv1d(name)
        if pick is not True and not is_rows:
            raise _refusal(
                name,
                f"only {pick.size:,} of its elements train, and PEFT has no masks",
                f"Train all of it, or whole rows of an embedding. {_USE_SAVE}",
            )
        rows = range(len(values)) if pick is True else np.asarray(pick.axes[0]).tolist()
        self.tokens[module_of(name)] = list(rows)
        self.tensors[f"{ROOT}{module_of(name)}.{modules.ROWS}"] = values

    def _check_readers(self, name: str) -> None:
        for place in ties.readers(name, self._leaves):
            is_lost = name in self._trained and place not in self._trained
            if is_lost or (module_of(place) in self.tokens and module_of(name) not in self.tokens):
                raise _refusal(
                    name if is_lost else place,
                    f"PyTorch reads {quoted(name)} through {quoted(place)}, which differs here",
                    "Train the two as one with `tied`, or take the second out of the model.",
                )
        if module_of(name) in self.tokens and (reason := ties.why_no_rows(name, self._leaves)):
            raise _refusal(name, reason, ties.INSTEAD_OF_ROWS)

    def _follow_ties(self) -> None:
        """PEFT gives a table's rows to the layers that are tied to it, and stores them once."""
        tables = [name for name in self._trained if module_of(name) in self.tokens]
        for table in (name for name in tables if ties.passes_rows_on(name, self._leaves)):
            for name in ties.copies(table, self._leaves):
                own, its = (f"{ROOT}{module_of(x)}.{modules.ROWS}" for x in (table, name))
                same_rows = self.tokens.get(module_of(name)) == self.tokens[module_of(table)]
                if same_rows and ties.same_values(self.tensors.get(own), self.tensors.get(its)):
                    del self.tensors[its]
                elif same_rows or name not in self._trained:
                    state = "trains apart" if same_rows else "is frozen"
                    warn(
                        f"{quoted(name)} {state}, but has the values of {quoted(table)}. If "
                        "PyTorch ties the two, PEFT will give both the rows of the second. To do "
                        "so here too, use `tied`."
                    )

    def _add_whole(self, names: list[str]) -> None:
        wrappers = dict.fromkeys(self.targets, "base_layer.")
        wrappers |= dict.fromkeys(self.tokens, "token_adapter.base_layer.")
        # PEFT stores biases alone if they are all of the model's, or those of adapted layers.
        biases = {n for n, x in self._leaves.items() if n.endswith(".bias") and np.ndim(x) == 1}
        all_train = biases <= set(names)
        alone = {n for n in biases & set(names) if all_train or module_of(n) in self.targets}
        # A module whose weight is tied, and so has no leaf, cannot go whole.
        tied = {n for n in biases & set(names) if f"{module_of(n)}.weight" not in self._leaves}
        alone |= tied
        saved = {module_of(name) for name in names if name not in alone}
        self.saved = sorted(m for m in saved if not any(m.startswith(f"{o}.") for o in saved))
        self._check_modules(names, wrappers)
        if any(modules.is_token_table(f"{module}.weight") for module in self.tokens):
            # PEFT wraps the output layer too, to give it the rows.
            heads = [m for m in map(module_of, tied) if modules.is_head(f"{m}.weight")]
            heads = [m for m in heads if not ties.readers(f"{m}.bias", self._leaves)]
            wrappers |= dict.fromkeys(heads, "token_adapter.base_layer.")
        inside = tuple(f"{module}." for module in self.saved)
        for name, leaf in self._leaves.items():
            if name.startswith(inside):
                self.tensors[ROOT + name] = self._values(name)
            elif name in alone:
                module = module_of(name)
                self.tensors[f"{ROOT}{module}.{wrappers.get(module, '')}bias"] = leaf
                is_adapted = module in self.targets and self.bias != "all"
                self.bias = "lora_only" if is_adapted else "all"

    def _check_modules(self, names: list[str], adapted: dict[str, str]) -> None:
        for module in self.saved:
            if held := [quoted(other) for other in adapted if is_inside(other, module)]:
                raise _refusal(
                    next(name for name in names if name.startswith(f"{module}.")),
                    f"its module would go whole, and then PEFT does not adapt {listed(held, 3)}",
                    f"Freeze it, or train the whole module in full. {_USE_SAVE}",
                )
        chosen = {*self.saved, *self.tokens}
        for other in sorted(self._modules() - chosen):
            for module in endings(other):
                if module in chosen:
                    raise _refusal(
                        module,
                        f"PEFT finds modules by the ends of their names, and would take "
                        f"{quoted(other)} too",
                        f"Train both in the same way. {_USE_SAVE}",
                    )


def _check_rules(layout: Layout) -> None:
    remedy = (
        "`save(file, params, rest=rest)` keeps any adapter. For PyTorch, `save` the merged model."
    )
    for leaf in layout.trained:
        if leaf.form.keeps_base and not isinstance(leaf.form, Factoring):
            raise _refusal(layout.names[leaf.position], "PEFT cannot run its `apply`", remedy)
    for derivation in layout.derivations:
        raise _refusal(layout.names[derivation.position], "it is derived", remedy)


def _check_is_model(model: PyTree) -> None:
    """Refuse a split of `params`, whose factors or rows would go under names that PEFT ignores."""
    kinds = LowRank | Packed
    outline = Outline(model, lambda node: isinstance(node, kinds))
    for name, node in zip(outline.names, outline.leaves, strict=True):
        if isinstance(node, kinds):
            raise _refusal(
                name,
                f"it is a {type(node).__name__}, but `rest` does not say what it is a part of",
                "Pass the `rest` from the split of the model itself, with the same `trainable` "
                "and `via`.",
            )


def _check_names(layout: Layout, names: list[str]) -> None:
    counts = collections.Counter(names)
    for own, name, pick in zip(layout.names, names, layout.picks(), strict=True):
        if pick is False:
            continue
        if own and not name:
            raise _refusal(own, "`rename` gives it no name", f"Give it one. {_USE_SAVE}")
        if counts[name] > 1:
            raise _refusal(name, "several leaves have that name", "Rename all but one.")
        if not module_of(name):
            raise _refusal(
                name, "it is in no module", 'Name the leaves as PyTorch does, as in "head.weight".'
            )


def _refusal(name: str, reason: str, remedy: str) -> ValueError:
    return ValueError(f"Cannot save {quoted(name)} for PEFT: {reason}.\n  {remedy}")
