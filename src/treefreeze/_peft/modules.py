"""PEFT's names for a model's modules, and for the tensors that it stores for each."""

import re
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import numpy as np

from treefreeze._errors import quoted
from treefreeze._files.names import cuts
from treefreeze._tree.leaves import is_array, is_traced, on_host, shape_of
from treefreeze._tree.outline import segments

WEIGHTS = "adapter_model.safetensors"
# The key of every tensor starts with this, and goes on with its module's name.
ROOT = "base_model.model."
LINEAR_FACTORS = ("lora_A.weight", "lora_B.weight")
EMBEDDING_FACTORS = ("lora_embedding_A", "lora_embedding_B")
# Despite its name, it holds the rows' values.
ROWS = "token_adapter.trainable_tokens_delta"
# The config has one `fan_in_fan_out` for all layers. Our metadata lists those for which it holds.
INPUTS_FIRST = "treefreeze.fan_in_fan_out"

# What the transformers library calls these modules.
_TOKEN_TABLES = ("embed_tokens", "embed_in", "tok_embeddings", "word_embeddings", "wte")
_OTHER_TABLES = ("embed_positions", "position_embeddings", "token_type_embeddings", "wpe")
_HEADS = ("lm_head", "embed_out")
_CONV1D = ("c_attn", "c_fc", "c_proj", "q_attn")

TIED_ADVICE = (
    "To change a tied embedding on both sides, train rows of it. To untie it, give the model an "
    '"lm_head.weight" of its own.'
)


def dotted(name: str) -> str:
    """A name as PyTorch spells it."""
    return ".".join(segments(name))


def module_of(name: str) -> str:
    return name.rpartition(".")[0]


def endings(module: str) -> list[str]:
    """The names that PEFT takes to mean this module in a list, longest first."""
    parts = module.split(".")
    return [".".join(parts[start:]) for start in range(len(parts))]


def is_inside(name: str, module: str) -> bool:
    """Whether `name` is in, or is, a module that answers to `module`."""
    return f".{module}." in f".{name}."


def is_token_table(name: str) -> bool:
    return _is_weight_of(name, _TOKEN_TABLES)


def is_table(name: str) -> bool:
    return _is_weight_of(name, _TOKEN_TABLES + _OTHER_TABLES)


def is_head(name: str) -> bool:
    return _is_weight_of(name, _HEADS)


def may_be_conv1d(name: str) -> bool:
    """Whether GPT-2 has a layer of this name. Its weights are `(inputs, outputs)`."""
    return _is_weight_of(name, _CONV1D)


def has_conv1d(leaves: Mapping[str, Any]) -> bool:
    """Whether the biases' shapes show GPT-2's `Conv1D` layers. StarCoder has only the names."""
    for name in filter(may_be_conv1d, leaves):
        shape, bias = shape_of(leaves[name]) or (), leaves.get(f"{module_of(name)}.bias")
        if shape[1:] == shape_of(bias) != shape[:1]:
            return True
    return False


def _is_weight_of(name: str, modules: tuple[str, ...]) -> bool:
    return name.rpartition(".")[0].rpartition(".")[2] in modules and name.endswith(".weight")


def split_key(key: str) -> tuple[str, str]:
    """The name of the leaf that a stored tensor is for, and its role: "" for the leaf itself."""
    # PEFT wraps the layers that it adapts, and its wrappers show in the names.
    name = re.sub(r"\.(token_adapter\.)?base_layer(?=\.)", "", key.removeprefix(ROOT))
    for role in (*LINEAR_FACTORS, *EMBEDDING_FACTORS, ROWS):
        if name.endswith(f".{role}"):
            return f"{name.removesuffix(role)}weight", role
    return name, ""


def head_that_copies(table: str, leaves: Mapping[str, Any]) -> str | None:
    """The output layer that has a token table's values, and so is tied to it in PyTorch."""
    if not is_token_table(table):
        return None
    heads = (name for name in leaves if is_head(name))
    return next((name for name in heads if same_values(leaves[name], leaves[table])), None)


def same_values(left: Any, right: Any) -> bool:
    if left is right:
        return True
    if not all(is_array(x) and hasattr(x, "astype") and not is_traced(x) for x in (left, right)):
        return False
    return shape_of(left) == shape_of(right) and np.array_equal(on_host(left), on_host(right))


def one_sided(table: str) -> str:
    """The warning for a table that may be tied, which PEFT changes only as an embedding."""
    return (
        f"PEFT changes {quoted(table)} only where it embeds the input. This model has no output "
        "layer of its own, so if it also scores tokens with that table, the two will disagree."
    )


class Prefixes(NamedTuple):
    """What the adapter's names start with and the model's do not, and the reverse.

    A checkpoint of a base model lacks the "transformer." or "model." that PyTorch puts before its
    names once it has a head.
    """

    adapter: str = ""
    model: str = ""

    def in_model(self, name: str, names: Collection[str]) -> str | None:
        """The leaf for a name of the adapter."""
        candidates = self.model + name.removeprefix(self.adapter), name
        return next((each for each in candidates if each in names), None)

    def in_adapter(self, name: str) -> str | None:
        """The adapter's name for a leaf, if it can have one."""
        return self.adapter + name.removeprefix(self.model) if name.startswith(self.model) else None


def prefixes(stored: Collection[str], names: Collection[str]) -> Prefixes:
    """The prefixes under which each stored name finds its own leaf, if exactly one choice does."""
    missing = [name for name in stored if name not in names and not is_head(name)]
    if not missing:
        return Prefixes()
    first = missing[0]
    candidates = [Prefixes(adapter=head) for head in _heads(first)]
    candidates += [Prefixes(model=h) for name in names for h in _heads(name) if name == h + first]

    def fits(candidate: Prefixes) -> bool:
        found = [leaf for name in stored if (leaf := candidate.in_model(name, names))]
        is_whole = all(candidate.in_model(name, names) for name in missing)
        return is_whole and len(set(found)) == len(found)

    fitting = list(filter(fits, candidates))
    return fitting[0] if len(fitting) == 1 else Prefixes()


def _heads(name: str) -> list[str]:
    """Each prefix of a name that leaves a module and its leaf."""
    return [head for head, tail in cuts(name) if head and "." in tail]
