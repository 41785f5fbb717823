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
from treefreeze._regions.region import Block
from treefreeze._rules.rule import Rule, reach_of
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


def describe_rules(layout: Layout) -> dict[str, list[str]]:
    """The keys `rules` and `axes` of a checkpoint's record, with one item for each rule."""
    pairs = sorted((_line(rule, layout), _axes(rule)) for rule in layout.rules)
    return {"rules": [line for line, _ in pairs], "axes": [axes for _, axes in pairs]}


def _line(rule: Rule, layout: Layout) -> str:
    """Files are compared by this text. So it must never change, and borrows no message's words."""
    crc, names = 0, []
    for picks in reach_of(rule):
        for position, pick in enumerate(picks):
            if pick is not False:
                name = "".join(
                    c if c.isprintable() else repr(c)[1:-1] for c in layout.names[position]
                )
                names.append(f'"{name}"' if name else "the root")
                indices = [np.asarray(x).tolist() for x in jax.tree.leaves(pick)]
                crc = zlib.crc32(repr([position, indices]).encode(), crc)
    text = ", ".join(names[:2]) + (f" and {len(names) - 2:,} more" if names[2:] else "")
    return f"{rule._kind}({text}{rule._settings()}) #{crc:08x}"


def _axes(rule: Rule) -> str:
    """A CRC of what `_line` leaves out: which spec, and which axis, each index belongs to."""
    parts = [
        [
            (p, pick.cut_axes if isinstance(pick, Block) else [])
            for p, pick in enumerate(picks)
            if pick
        ]
        for picks in reach_of(rule)
    ]
    return f"{zlib.crc32(repr(parts).encode()):08x}"


def check_rules(file: archive.File, record: dict[str, Any], layout: Layout) -> None:
    own, saved = describe_rules(layout), record.get("rules", [])
    if saved != own["rules"]:
        theirs, ours = ("; ".join(map(str, rules)) or "none" for rules in (saved, own["rules"]))
        difference = f"In the file: {theirs}.\n  In the trainer: {ours}."
    elif (axes := record.get("axes", own["axes"])) != own["axes"]:
        lines = [line for line, crc in zip(saved, own["axes"], strict=True) if crc not in str(axes)]
        difference = f"In the file, {listed(lines or saved)} reaches other elements."
    else:
        return
    raise ValueError(
        f'"{file}" was saved under other rules than this trainer has.\n  {difference}\n  Give it '
        "the same `via`. To change the rules, restore and then call `reselect`."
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
