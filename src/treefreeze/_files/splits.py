"""What a file records of a split, so that its numbers are never read under another."""

import json
import zlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from treefreeze._errors import listed, printable, quoted, quoted_list
from treefreeze._files import archive, probes
from treefreeze._files.filling import does_not_fit, first_lines
from treefreeze._files.names import file_names
from treefreeze._files.regions import checksum_of
from treefreeze._regions.picks import Pick, intersection, packed_shape
from treefreeze._regions.region import Block
from treefreeze._rules.rule import Rule, reach_of
from treefreeze._split.layout import Layout
from treefreeze._tree.leaves import size_of

SPLIT = "treefreeze.split"

# For each spec of a rule, what it reaches of each leaf.
_Reach = Sequence[Sequence[Pick]]


def describe_rules(layout: Layout) -> dict[str, list[str]]:
    """The keys `rules` and `axes` of a checkpoint's record, with one item for each rule."""
    return _described([(rule, reach_of(rule)) for rule in layout.rules], layout.names)


def _described(rules: Sequence[tuple[Rule, _Reach]], names: Sequence[str]) -> dict[str, list[str]]:
    pairs = sorted((_line(rule, reach, names), _axes(reach)) for rule, reach in rules)
    return {"rules": [line for line, _ in pairs], "axes": [axes for _, axes in pairs]}


def _line(rule: Rule, reach: _Reach, names: Sequence[str]) -> str:
    """Files are compared by this text. So it must never change, and borrows no message's words."""
    crc, shown = 0, []
    for picks in reach:
        for position, pick in enumerate(picks):
            if pick is not False:
                name = "".join(c if c.isprintable() else repr(c)[1:-1] for c in names[position])
                shown.append(f'"{name}"' if name else "the root")
                indices = [np.asarray(x).tolist() for x in jax.tree.leaves(pick)]
                crc = zlib.crc32(repr([position, indices]).encode(), crc)
    text = ", ".join(shown[:2]) + (f" and {len(shown) - 2:,} more" if shown[2:] else "")
    return f"{rule._kind}({text}{rule._settings()}) #{crc:08x}"


def _axes(reach: _Reach) -> str:
    """A CRC of what `_line` leaves out: which spec, and which axis, each index belongs to."""
    parts = [
        [(p, x.cut_axes if isinstance(x, Block) else []) for p, x in enumerate(picks) if x]
        for picks in reach
    ]
    return f"{zlib.crc32(repr(parts).encode()):08x}"


def unlike_rules(saved: dict[str, Any], own: dict[str, Any], place: str) -> list[str]:
    """Lines for an error, if two records differ in their rules. `own` is that of `place`."""
    if (rules := saved.get("rules", [])) != own["rules"]:
        theirs, ours = ("; ".join(map(str, each)) or "none" for each in (rules, own["rules"]))
        return [f"In the file: {printable(theirs)}.", f"In {place}: {ours}."]
    if (axes := saved.get("axes", own["axes"])) != own["axes"]:
        lines = [line for line, crc in zip(rules, own["axes"], strict=True) if crc not in str(axes)]
        return [f"In the file, {listed(lines or rules)} reaches other elements."]
    return []


def unlike_functions(file: archive.File, saved: dict[str, Any], layout: Layout) -> list[str]:
    """A clause, such as 'another `mapped` for "x"', for each function that is not the saved one."""
    with archive.reading(file, "record of the rules"):
        found = list(probes.unlike(layout, saved.get("probes", {})))
    return [f"another `{kind}` for {quoted(name)}" for kind, name in found]


def _describe_split(layout: Layout) -> dict[str, Any]:
    """All but the functions that gives `params` their meaning, and nothing of what is frozen."""
    names, changing = file_names(layout.outline), layout.changing()
    order, rules = sorted(changing, key=names.__getitem__), []
    for rule in (rule for rule in layout.rules if not rule._limits_values):
        reach = [[intersection(picks[p], changing[p]) for p in order] for picks in reach_of(rule)]
        if any(pick is not False for picks in reach for pick in picks):
            rules.append((rule, reach))
    return {
        **_described(rules, [names[position] for position in order]),
        "selection": dict(_selection(layout, names)),
    }


def _selection(layout: Layout, names: Sequence[str]) -> Iterator[tuple[str, str]]:
    """A line for each leaf that trains. Files are compared by this text: never reword it."""
    arrays = layout.by_leaf([f"{x.path}{list(x.shape)}" for x in layout.parameters])
    for leaf, site in zip(layout.trained, layout.sites.values(), strict=True):
        text, size = str(list(site.shape)), size_of(packed_shape(leaf.pick, site.shape))
        if leaf.pick is not True:
            text = f"{size} elements #{checksum_of(leaf.pick)} of {text}"
        if leaf.form.kind:
            text += f" as {' '.join(sorted(arrays[leaf.position]))}"
        if leaf.sources:
            index = np.arange(size) if leaf.sources.index is None else leaf.sources.index
            leaders = " ".join(f'"{names[p]}"' for p in leaf.sources.positions)
            text += f" tied to {leaders} #{zlib.crc32(np.asarray(index, '<i8').tobytes()):08x}"
        yield names[leaf.position], text


def metadata_of(layout: Layout) -> dict[str, str]:
    return {SPLIT: json.dumps({**_describe_split(layout), "probes": probes.record(layout)})}


def check(file: archive.File, metadata: Mapping[str, str], layout: Layout | None) -> None:
    """Refuse a file of `params` unless this is their split; and any other file if there is one."""
    subject = quoted(str(file))
    if layout is None:
        if SPLIT in metadata:
            raise ValueError(
                f"{subject} holds the `params` of a split, which need not be a model's values.\n  "
                "Split the model as it was then, and call load(file, params, rest=rest)."
            )
        return
    if SPLIT not in metadata:
        raise ValueError(
            f"{subject} was saved without `rest`, so it has no split to check.\n  Leave `rest` "
            "out, and load it into the kind of tree that was saved."
        )
    saved, own = archive.json_object(file, metadata, SPLIT), _describe_split(layout)
    with archive.reading(file, "record of the split"):
        lines = _unlike_selection(saved["selection"], own["selection"])
        lines += unlike_rules(saved, own, "`rest`")
    if not lines:
        clauses = unlike_functions(file, saved, layout)
        lines = [f"It has {x}: the function gives other results." for x in first_lines(clauses)]
    if lines:
        remedy = "Split the model with the same `trainable`, `frozen` and `via` as then."
        raise does_not_fit(f"{subject} was saved under another split:", [*lines, remedy])


def _unlike_selection(saved: dict[str, str], own: dict[str, str]) -> list[str]:
    odd = {"the file": saved.keys() - own.keys(), "`rest`": own.keys() - saved.keys()}
    lines = [f"Trained only in {place}: {quoted_list(sorted(x))}." for place, x in odd.items() if x]
    return lines + first_lines(
        [
            f"{quoted(name)}: the file has {printable(saved[name])}, `rest` has {printable(text)}."
            for name, text in own.items()
            if saved.get(name, text) != text
        ],
        3,
    )
