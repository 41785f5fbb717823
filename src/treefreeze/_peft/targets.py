"""The options by which a saved adapter tells PEFT which modules have factors."""

import collections
import re
from collections.abc import Collection, Mapping
from typing import Any

from treefreeze._errors import quoted, warn
from treefreeze._peft.modules import endings

# PEFT refuses a LoRA config without targets, unless it has this for them.
_NO_TARGETS = "dummy-target-modules"
# An expert's projection, or the router, in a checkpoint of a mixture of experts.
_MIXTURE = re.compile(
    r"(?P<layer>.*)\.(mlp|block_sparse_moe)\."
    r"(gate|experts\.\d+\.(?P<projection>w[123]|(gate|up|down)_proj))"
)


def target_options(
    targets: Mapping[str, tuple[int, float]], modules: Collection[str]
) -> dict[str, Any]:
    """The options that give just these of a model's modules factors, by `(rank, alpha)`."""
    if not targets:
        return {"target_modules": _NO_TARGETS}
    fused = _fused_names(targets, modules)
    names: Any = list(dict.fromkeys([*targets, *fused.values()]))
    if any(name in targets for other in set(modules) - set(names) for name in endings(other)):
        names = "|".join(map(re.escape, names))
    options = {"target_modules": names}
    for key, pattern, which in ("r", "rank_pattern", 0), ("lora_alpha", "alpha_pattern", 1):
        values = {name: _plain(pair[which]) for name, pair in targets.items()}
        # PEFT applies no pattern to the experts that it fuses.
        [(usual, _)] = collections.Counter(map(values.get, fused or values)).most_common(1)
        options[key] = usual
        options[pattern] = {_pattern(name, values): x for name, x in values.items() if x != usual}
    return options


def _pattern(name: str, values: Mapping[str, int | float]) -> str:
    """A key for a module's value. PEFT 0.14 finds a plain name, but never one with a `^`."""
    if re.fullmatch(r"[\w.]+", name):
        matches = re.compile(rf"(.*\.)?{name}").fullmatch
        if not any(x != values[name] and matches(other) for other, x in values.items()):
            return name
    return f"^{re.escape(name)}"


def _fused_names(
    targets: Mapping[str, tuple[int, float]], modules: Collection[str]
) -> dict[str, str]:
    """For each expert or router among the targets, the name by which PEFT finds it once fused.

    Transformers 5 stacks a layer's experts, and joins their gate and up projections. PEFT does the
    same to the factors, but only for a target that has no expert's number in its name.
    """
    parts = [match for match in map(_MIXTURE.fullmatch, sorted(modules)) if match]
    experts = collections.defaultdict(list)
    for part in filter(lambda part: part["projection"], parts):
        experts[part["layer"]].append(part)
    fused, seen, needed = {}, set(), set()
    for part in (part for part in parts if part[0] in targets and part["layer"] in experts):
        layer, projection = part["layer"], part["projection"]
        name = f"{layer}.mlp.experts.{projection}" if projection else f"{layer}.mlp.gate"
        if projection and name not in seen:
            # PEFT looks for the gate and up factors inside its wrapper of the down projection.
            is_down = projection in ("w2", "down_proj")
            needed |= {x[0] for x in experts[layer] if x["projection"] == projection or not is_down}
        fused[part[0]] = name
        seen.add(name)
    first = min(fused, default="")
    if odd := [name for name in needed | fused.keys() if targets.get(name) != targets[first]]:
        warn(
            "PEFT cannot run this adapter under Transformers 5, which fuses experts: "
            f"{quoted(min(odd))} lacks factors like those of {quoted(first)}. Adapt all of a "
            "layer's experts, in all three projections or the down projection alone. Give all "
            "experts and routers one rank and alpha."
        )
    return fused


def _plain(number: int | float) -> int | float:
    return int(number) if number == int(number) else number
