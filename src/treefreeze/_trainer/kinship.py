"""Telling whether a checkpoint was written under the same optimiser and rules.

Both are functions, which a file cannot hold. So it holds what can be seen of them.
"""

import zlib
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np

from treefreeze._errors import listed, quoted
from treefreeze._optimizers.calling import state_types
from treefreeze._split.layout import Layout
from treefreeze._split.low_rank import LowRankRule
from treefreeze._split.rule import kind_of, reach_of
from treefreeze._split.ties import TiedRule
from treefreeze._split.values import misfit_of_maps

# These have the same type of state, but mean different things by it.
_ADAM_FAMILY = {"scale_by_adam", "scale_by_adamax", "scale_by_radam", "scale_by_yogi"}


def describe_optimizer(optimizer: Any, opt_state: Any) -> dict[str, list[str]]:
    kinds = set(state_types(opt_state)) - {"EmptyState"}
    return {"states": sorted(kinds), "makers": sorted(set(_makers(optimizer)) & _ADAM_FAMILY)}


def _makers(value: Any, depth: int = 16) -> Iterator[str]:
    """The functions that made the parts of an optimiser, as far as its closures show."""
    if depth and isinstance(value, tuple | list):
        for item in value:
            yield from _makers(item, depth - 1)
    elif depth and "<locals>" in (name := getattr(value, "__qualname__", "")):
        yield name.partition(".")[0]
        if str(value.__module__).startswith(("optax.", "treefreeze.")):
            for cell in getattr(value, "__closure__", None) or ():
                yield from _makers(cell.cell_contents, depth - 1)


def check_optimizer(file: Any, saved: Any, optimizer: Any, opt_state: Any) -> None:
    own = describe_optimizer(optimizer, opt_state)
    for key, names in own.items():
        theirs = saved.get(key) if isinstance(saved, dict) else None
        # Optax adds and renames states without moments, so one list may extend the other.
        if theirs and names and set(theirs) - set(names) and set(names) - set(theirs):
            raise ValueError(
                f'"{file}" was saved under an optimiser with {listed(theirs)}, and this trainer\'s '
                f"has {listed(names)}.\n  Restore it into a Trainer that was made with the same "
                "kind of optimizer, and then call replace(optimizer=...)."
            )


def describe_rules(layout: Layout) -> list[str]:
    result = []
    for rule in layout.rules:
        crc, names = 0, []
        for picks in reach_of(rule):
            for position, pick in enumerate(picks):
                if pick is not False:
                    names.append(quoted(layout.names[position]))
                    indices = jax.tree.leaves(pick)
                    crc = zlib.crc32(
                        repr([position, [np.asarray(x).tolist() for x in indices]]).encode(), crc
                    )
        if isinstance(rule, LowRankRule):
            options = (
                f"rank {rule.rank}, alpha {rule.alpha}, axes {rule.in_axes}, stacked {rule.stacked}"
            )
            options = f", {options}"
        else:
            options = ", scalar" if isinstance(rule, TiedRule) and rule.scalar else ""
        result.append(f"{kind_of(rule)}({listed(names, 2)}{options}) #{crc:08x}")
    return sorted(result)


def check_rules(file: Any, saved: Any, layout: Layout) -> None:
    if saved != (own := describe_rules(layout)):
        theirs, ours = ("; ".join(map(str, rules)) or "none" for rules in (saved, own))
        raise ValueError(
            f'"{file}" was saved under other rules than this trainer has.\n  In the file: '
            f"{theirs}.\n  In the trainer: {ours}.\n  Give it the same `via`. To change the rules, "
            "restore and then call `reselect`."
        )


def check_maps(file: Any, layout: Layout, arrays: Sequence[Any], model: Sequence[Any]) -> None:
    """Refuse maps that do not take the saved free numbers to the saved model."""
    if (name := misfit_of_maps(layout, arrays, model)) is not None:
        raise ValueError(
            f'"{file}" was saved under another `mapped` for {quoted(name)}.\n  Give the trainer '
            "the same `via`."
        )
