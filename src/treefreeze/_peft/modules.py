"""PEFT's names for a model's modules, and for the tensors that it stores for each."""

import re
from collections.abc import Callable, Collection
from typing import NamedTuple

from treefreeze._files.names import cuts, renamed
from treefreeze._tree.outline import Outline, segments

Rename = Callable[[str], str | None]

WEIGHTS = "adapter_model.safetensors"
# The key of every tensor starts with this, and goes on with its module's name.
ROOT = "base_model.model."
LINEAR_FACTORS = ("lora_A.weight", "lora_B.weight")
EMBEDDING_FACTORS = ("lora_embedding_A", "lora_embedding_B")
# Despite its name, it holds the rows' values.
ROWS = "token_adapter.trainable_tokens_delta"
# The config has one `fan_in_fan_out` for all layers. Our metadata lists those for which it holds.
INPUTS_FIRST = "treefreeze.fan_in_fan_out"
# Our metadata also has the config's stamp, and the modules whose factors were swapped to suit PEFT.
RECORD = "treefreeze.adapter"

# What the transformers library calls these modules.
_TOKEN_TABLES = ("embed_tokens", "embed_in", "tok_embeddings", "word_embeddings", "wte")
_OTHER_TABLES = ("embed_positions", "position_embeddings", "token_type_embeddings", "wpe")
_HEADS = (
    *("lm_head", "embed_out", "decoder", "generator_lm_head"),
    *("output_projection", "proj_out", "vocab_projector"),
)
_WIDENING = ("gate_up_proj", "up_proj", "w1", "wi", "wi_0")
_CONV1D = ("c_attn", "c_fc", "c_proj", "q_attn")


def peft_names(outline: Outline, rename: Rename | None, prefix: str = "") -> list[str]:
    """Each leaf's name as PyTorch spells it. Empty if it is no number, or `rename` gives `None`."""
    pairs = list(zip(outline.names, outline.shapes, strict=True))
    numeric = [name for name, shape in pairs if shape is not None]
    new = {old: f"{prefix}.{name}" for name, old in renamed(numeric, rename).items()}
    return ["" if shape is None else ".".join(segments(new.get(name, ""))) for name, shape in pairs]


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
    """Whether this is an output layer. Some of their names also occur in numbered blocks."""
    return _is_weight_of(name, _HEADS) and not re.search(r"\.\d+\.", name)


def reads_embedding(name: str) -> bool:
    """Whether a layer is known to have as many inputs as the token table has columns."""
    return is_head(name) or _is_weight_of(name, _WIDENING)


def may_be_conv1d(name: str) -> bool:
    """Whether GPT-2 has a layer of this name. Its weights are `(inputs, outputs)`."""
    return _is_weight_of(name, _CONV1D)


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


def is_spare(key: str) -> bool:
    """Whether a key shows the inside of a module that goes whole, which has plain keys as well."""
    return bool(re.search(r"\.(original_module|modules_to_save)\.", key))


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
    missing = [name for name in stored if name not in names]
    missing = [name for name in missing if not is_head(name)] or missing  # a tied one has no leaf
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
