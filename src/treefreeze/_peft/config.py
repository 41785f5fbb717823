"""An adapter's `adapter_config.json`."""

import collections
import json
import math
import re
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any

from treefreeze._errors import listed, printable, quoted
from treefreeze._files.sources import without_repeats
from treefreeze._peft.modules import endings, is_inside

CONFIG = "adapter_config.json"
# PEFT refuses a LoRA config without targets, unless it has this for them.
_NO_TARGETS = "dummy-target-modules"
# The other ways to start the factors also change the base weights, which are not in the file.
_PLAIN_STARTS = ("gaussian", "eva", "orthogonal", "mica", "nora")
# These do not change what a stored adapter computes, or do so only through another option.
_IGNORED = {
    *("auto_mapping", "base_model_name_or_path", "peft_version", "revision", "runtime_config"),
    *("inference_mode", "lora_dropout", "ensure_weight_tying", "layers_pattern"),
    *("astra_config", "corda_config", "eva_config", "loftq_config", "lora_ga_config"),
    *("megatron_core", "qalora_group_size"),
}
_MERGE = "merge it with PEFT's merge_and_unload, save that model, and read it with `load`"


def _is_index(value: object) -> bool:
    return type(value) is int and value >= 0


def _is_rank(value: Any) -> bool:
    return _is_index(value) and value > 0


def _is_alpha(value: Any) -> bool:
    return type(value) in (int, float) and abs(value) < 1e300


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
    "lora_alpha": (8, "a number", _is_alpha),
    "rank_pattern": ({}, "ranks by regular expression", lambda x: _is_table(x, _is_rank)),
    "alpha_pattern": ({}, "numbers by regular expression", lambda x: _is_table(x, _is_alpha)),
    "use_rslora": _FLAG,
    "fan_in_fan_out": _FLAG,
    "bias": ("none", '"none", "all" or "lora_only"', lambda x: x in ("none", "all", "lora_only")),
    "target_modules": _MODULES,
    "exclude_modules": _MODULES,
    "modules_to_save": ([], "a list of names", _is_names),
    "layers_to_transform": ([], "layer numbers", lambda x: _is_index(x) or _is_list(x, _is_index)),
    "trainable_token_indices": (
        {},
        "a list of distinct row numbers, or such lists by module",
        lambda x: _is_tokens(x) or _is_table(x, _is_tokens),
    ),
    "init_lora_weights": (True, "true, false or a name", lambda x: isinstance(x, bool | str)),
    "task_type": ("", "a name", lambda x: isinstance(x, str)),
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
        if isinstance(start := self["init_lora_weights"], str) and start not in _PLAIN_STARTS:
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

    def targets(self, module: str) -> bool:
        """Whether the module is sure to have factors."""
        if self.saves(module) or _is_among(module, self["exclude_modules"]):
            return False
        layers = self["layers_to_transform"]
        numbers = {int(part) for part in module.split(".") if part.isdecimal()}
        chosen = {layers} if isinstance(layers, int) else set(layers)
        in_layers = not chosen or bool(numbers and numbers <= chosen)
        return in_layers and _is_among(module, self["target_modules"])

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


def target_options(
    targets: Mapping[str, tuple[int, float]], modules: Collection[str]
) -> dict[str, Any]:
    """The options that give just these of a model's modules factors, by `(rank, alpha)`."""
    if not targets:
        return {"target_modules": _NO_TARGETS}
    names: Any = list(targets)
    if any(name in targets for other in set(modules) - set(names) for name in endings(other)):
        names = "|".join(map(re.escape, names))
    options = {"target_modules": names}
    for key, pattern, which in ("r", "rank_pattern", 0), ("lora_alpha", "alpha_pattern", 1):
        values = {name: _plain(pair[which]) for name, pair in targets.items()}
        [(usual, _)] = collections.Counter(values.values()).most_common(1)
        options[key] = usual
        options[pattern] = {f"^{re.escape(name)}": x for name, x in values.items() if x != usual}
    return options


def _plain(number: int | float) -> int | float:
    return int(number) if number == int(number) else number
