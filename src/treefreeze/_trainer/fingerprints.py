"""Telling whether a checkpoint was written under the same optimiser and rules.

Both are functions, which a file cannot hold. So it holds a description of each to compare.
"""

import zlib
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from treefreeze._errors import listed, quoted
from treefreeze._files import archive
from treefreeze._optim.compat import Transformation, describe_optimizer
from treefreeze._rules.low_rank import LowRankRule
from treefreeze._rules.rule import reach_of
from treefreeze._rules.tied import TiedRule
from treefreeze._split.layout import Layout
from treefreeze._split.values import misfit_of_maps
from treefreeze._types import Operand, PyTree


def check_optimizer(
    file: archive.File, saved: object, optimizer: Transformation, opt_state: PyTree
) -> None:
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
        result.append(f"{rule._kind()}({listed(names, 2)}{options}) #{crc:08x}")
    return sorted(result)


def check_rules(file: archive.File, saved: Any, layout: Layout) -> None:
    if saved != (own := describe_rules(layout)):
        theirs, ours = ("; ".join(map(str, rules)) or "none" for rules in (saved, own))
        raise ValueError(
            f'"{file}" was saved under other rules than this trainer has.\n  In the file: '
            f"{theirs}.\n  In the trainer: {ours}.\n  Give it the same `via`. To change the rules, "
            "restore and then call `reselect`."
        )


def check_maps(
    file: archive.File, layout: Layout, arrays: Sequence[Operand], model: Sequence[Any]
) -> None:
    """Refuse maps that do not take the saved free numbers to the saved model."""
    if (name := misfit_of_maps(layout, arrays, model)) is not None:
        raise ValueError(
            f'"{file}" was saved under another `mapped` for {quoted(name)}.\n  Give the trainer '
            "the same `via`."
        )
