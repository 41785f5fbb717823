"""An adapter's `adapter_config.json`."""

import json
import math
import re
import zlib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from treefreeze._errors import listed, printable, quoted
from treefreeze._files.sources import without_repeats
from treefreeze._peft.modules import endings, is_head, is_inside, is_token_table

CONFIG = "adapter_config.json"
# The tensors repeat this option's value, to show which config they were saved with. PEFT warns of
# an option that it does not know, but keeps this one, and reads it only for Megatron's layers.
STAMP = "megatron_core"
# The other ways to start the factors also change the base weights, which are not in the file.
_PLAIN_STARTS = ("gaussian", "eva", "orthogonal", "mica", "nora")
# These do not change what a stored adapter computes, or do so only through another option.
_IGNORED = {
    *("auto_mapping", "base_model_name_or_path", "peft_version", "revision", "runtime_config"),
    *("inference_mode", "lora_dropout", "qalora_group_size"),
    *("astra_config", "corda_config", "eva_config", "loftq_config", "lora_ga_config"),
}
_MERGE = "merge it with PEFT's merge_and_unload, save that model, and read it with `load`"


def _is_index(value: object) -> bool:
    return type(value) is int and value >= 0


def _is_rank(value: Any) -> bool:
    return _is_index(value) and value > 0


def _is_alpha(value: Any) -> bool:
    return type(value) in (int, float) and abs(value) < float(np.finfo(np.float32).max)


def _is_regex(value: object) -> bool:
    try:
        return isinstance(value, str) and bool(re.compile(f"({value})") and re.compile(value))
    except (re.error, OverflowError, RecursionError):
        return False


def _is_list(value: object, fits: Callable[[Any], bool]) -> bool:
    return isinstance(value, list) and all(map(fits, value))


def _is_names(value: object) -> bool:
    return _is_list(value, lambda item: isinstance(item, str))


def _is_table(value: object, fits: Callable[[Any], bool]) -> bool:
    return isinstance(value, dict) and all(_is_regex(k) and fits(v) for k, v in value.items())


def _is_tokens(value: Any) -> bool:
    return _is_list(value, _is_index) and len(set(value)) == len(value)


_FLAG = False, "true or false", lambda x: isinstance(x, bool)
_MODULES = [], "a list of names or a regular expression", lambda x: _is_names(x) or _is_regex(x)
# For each option that is read: PEFT's default, what it may be, and the test of that.
_OPTIONS: dict[str, tuple[Any, str, Callable[[Any], bool]]] = {
    "r": (8, "a positive integer", _is_rank),
    "lora_alpha": (8, "a number that fits float32", _is_alpha),
    "rank_pattern": ({}, "ranks by regular expression", lambda x: _is_table(x, _is_rank)),
    "alpha_pattern": (
        {},
        "float32 numbers by regular expression",
        lambda x: _is_table(x, _is_alpha),
    ),
    "use_rslora": _FLAG,
    "fan_in_fan_out": _FLAG,
    "bias": ("none", '"none", "all" or "lora_only"', lambda x: x in ("none", "all", "lora_only")),
    "target_modules": _MODULES,
    "exclude_modules": _MODULES,
    "modules_to_save": ([], "a list of names", _is_names),
    "layers_to_transform": ([], "layer numbers", lambda x: _is_index(x) or _is_list(x, _is_index)),
    "layers_pattern": ([], "names of lists", lambda x: _is_regex(x) or _is_list(x, _is_regex)),
    "ensure_weight_tying": _FLAG,
    "trainable_token_indices": (
        {},
        "a list of distinct row numbers, or such lists by module",
        lambda x: _is_tokens(x) or _is_table(x, _is_tokens),
    ),
    "init_lora_weights": (True, "true, false or a name", lambda x: isinstance(x, bool | str)),
    "task_type": ("", "a name", lambda x: isinstance(x, str)),
    STAMP: ("", "a name", lambda x: isinstance(x, str)),
}


class Config:
    """The options of a plain LoRA adapter, and what they say of each module.

    Raises:
        ValueError: The file is damaged, or sets an option that has no counterpart here.
    """

    def __init__(self, path: Path) -> None:
        subject = quoted(str(path))
        try:
            # Given bytes, this also reads UTF-16 and a byte order mark.
            given = json.loads(path.read_bytes(), object_pairs_hook=without_repeats)
        except (ValueError, RecursionError) as error:
            raise ValueError(f"{subject} is not valid JSON: {printable(str(error))}.") from None
        kind = given.pop("peft_type", None) if isinstance(given, dict) else None
        if kind != "LORA":
            raise ValueError(
                f'{subject} is not the config of a LoRA adapter: its "peft_type" is '
                f'{_shown(kind)}, not "LORA".\n  If it is an adapter of another kind, {_MERGE}.'
            )
        self._options = {}
        for key, (default, wanted, fits) in _OPTIONS.items():
            value = given.pop(key, default)
            # PEFT writes null for what is not set, but cannot scale by it.
            value = default if value is None and key not in ("r", "lora_alpha") else value
            if not fits(value):
                raise ValueError(f'In {subject}, "{key}" must be {wanted}, not {_shown(value)}.')
            self._options[key] = value
        start = self["init_lora_weights"]
        if isinstance(start, str) and start.lower() not in _PLAIN_STARTS:
            raise ValueError(
                f'{subject} has "init_lora_weights": {_shown(start)}, so the adapter belongs to '
                "base weights that PEFT changed.\n  Save it again with PEFT's "
                f"path_initial_model_for_weight_conversion; or {_MERGE}."
            )
        if others := [key for key, value in given.items() if value and key not in _IGNORED]:
            shown = listed([f"{quoted(key)}: {_shown(given[key])}" for key in others])
            kind = "DoRA" if "use_dora" in others else "an adapter with this"
            raise ValueError(
                f"{subject} sets {shown}. Only plain LoRA can be loaded, not {kind}.\n  "
                f"If the option does not change the output, delete it. Otherwise {_MERGE}."
            )

    def __getitem__(self, key: str) -> Any:
        return self._options[key]

    def rank(self, module: str) -> int:
        return _look_up(self["rank_pattern"], module, self["r"])

    def alpha(self, module: str) -> float:
        """The `alpha` for which the scale is `alpha / rank`."""
        alpha = _look_up(self["alpha_pattern"], module, self["lora_alpha"])
        return alpha * math.sqrt(self.rank(module)) if self["use_rslora"] else float(alpha)

    def saves(self, module: str) -> bool:
        """Whether the module trains in full."""
        return any(is_inside(module, name) for name in self["modules_to_save"])

    def targets(self, module: str) -> bool | None:
        """Whether PEFT gives the module factors. `None` if that depends on the model's classes."""
        names, weight = self["target_modules"], f"{module}.weight"
        if self.saves(module) or _is_among(module, self["exclude_modules"]):
            return False
        if not names or (isinstance(names, str) and names.lower() == "all-linear"):
            return None
        if not _is_among(module, names):
            is_tied = self["ensure_weight_tying"] and (is_head(weight) or is_token_table(weight))
            return None if is_tied else False
        return isinstance(names, str) or module in names or self._is_in_layers(module)

    def _is_in_layers(self, module: str) -> bool:
        layers, lists = self["layers_to_transform"], self["layers_pattern"]
        if layers == []:
            return True
        lists = [lists] if lists and isinstance(lists, str) else lists
        for start in [rf"(?:^|.*?\.){name}" for name in lists] or [r".*?\.[^.]*"]:
            if match := re.match(rf"{start}\.(?P<layer>\d+)\.", module):
                number = int(match["layer"] or -1)  # a pattern with a "|" can match without it
                return number in (layers if isinstance(layers, list) else [layers])
        return False

    def tokens(self, module: str) -> list[int]:
        """The rows of a module that train, in the order in which they are stored."""
        tokens = self["trainable_token_indices"]
        if isinstance(tokens, list):
            return tokens
        return next((tokens[name] for name in endings(module) if name in tokens), [])


def _shown(value: object) -> str:
    text = json.dumps(value)
    return text if len(text) <= 60 else f"{text[:57]}..."


def _look_up(table: Mapping[str, Any], module: str, default: Any) -> Any:
    found = (value for key, value in table.items() if re.fullmatch(rf"(.*\.)?({key})", module))
    return next(found, table.get(module, default))


def _is_among(module: str, names: str | list[str]) -> bool:
    if isinstance(names, str):
        return bool(re.fullmatch(names, module))
    return any(name in names for name in endings(module))


def stamped(options: dict[str, Any]) -> dict[str, Any]:
    """The options, with a checksum of them under `STAMP`. It stays when they are edited by hand."""
    checksum = zlib.crc32(json.dumps(options, sort_keys=True).encode())
    return options | {STAMP: f"treefreeze-{checksum:08x}"}
