"""The rows that `summary` and `plot` show: what each leaf holds, and how much of it trains.

Any number of leaves must fit into a few rows, with what trains in sight. First, leaves that are
alike but for the numbers in their names share a row, as the layers of a transformer do. If that is
not enough, whole subtrees do.
"""

import collections
import itertools
import math
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from treefreeze._errors import listed, printable, quoted
from treefreeze._regions.picks import Pick, intersection
from treefreeze._regions.region import Block
from treefreeze._rules.rule import Via, as_rules, governed_by
from treefreeze._rules.tied import TiedRule
from treefreeze._specs.coerce import SpecLike
from treefreeze._specs.selection import picked_size
from treefreeze._split.layout import Layout, TrainedLeaf
from treefreeze._split.planning import plan
from treefreeze._tree import leaves
from treefreeze._tree.outline import Outline, Role
from treefreeze._types import PyTree

_NUMBER = re.compile(r"[0-9]{1,18}")
_SLOT = "\0"  # stands for a number; a printable name has none
_AFTER_SEPARATOR = re.compile(r"(?<=[./])")


class Entry(NamedTuple):
    """One leaf.

    Attributes:
        name: Its name, safe to print.
        leaf: The leaf itself.
        role: What it is to training.
        reason: Why the elements that do not train do not. Empty if all do.
        size: How many elements it has. 0 for an alias.
        pick: The elements that training changes.
        trainable: How many numbers `params` holds for it.
        frozen: How many parameter elements stay as they are. A leaf under an adapter does.
        followers: How many are counted elsewhere, with the elements that they follow.
        rules: How it trains. Empty if no rule says.
        is_alias: Whether it is an NNX variable that was counted at an earlier place.
        code_bytes: How many bytes its codes and scales take, if it is quantised.
    """

    name: str
    leaf: Any
    role: Role
    reason: str
    size: int = 0
    pick: Pick = False
    trainable: int = 0
    frozen: int = 0
    followers: int = 0
    rules: str = ""
    is_alias: bool = False
    code_bytes: int = 0


def entries_of(tree: PyTree, trainable: SpecLike, frozen: SpecLike, via: Via) -> list[Entry]:
    outline, rules = Outline(tree), as_rules(via)
    layout = plan(outline, trainable, frozen, rules, allow_empty=True)
    ties = [rule for rule in rules if isinstance(rule, TiedRule)]
    derived = collections.Counter[int]()
    for derivation in layout.derivations:
        derived[derivation.position] += picked_size(derivation.shape, derivation.pick)
    picks = offered = layout.picks()
    if frozen is not False:
        computing = [rule for rule in layout.rules if rule._computes]
        offered = plan(outline, trainable, False, [*ties, *computing], allow_empty=True).picks()
    # Were everything to train, these would follow. So a tie counts once even if it is frozen.
    everything = plan(outline, True, False, ties, allow_empty=True).trained if ties else ()
    following = {leaf.position: leaf for leaf in everything if leaf.sources}
    trained, texts = {leaf.position: leaf for leaf in layout.trained}, _rule_texts(layout)
    free = collections.Counter[int]()
    for parameter in layout.parameters:
        free[parameter.leaf.position] += math.prod(parameter.shape)

    def entry(position: int, role: Role) -> Entry:
        name, leaf = printable(outline.names[position]), outline.leaves[position]
        shape, pick = leaves.shape_of(leaf), picks[position]
        size, count = leaves.size_of(shape), free[position]
        if (first := layout.outline.aliases.get(position)) is not None:
            return Entry(name, leaf, role, f"tied to {quoted(outline.names[first])}", is_alias=True)
        if role is not Role.PARAMETER:
            return Entry(name, leaf, role, role.value, size)
        reasons, distinct = [_why_frozen(pick, offered[position])], size
        if follower := following.get(position):
            distinct = picked_size(shape, follower.free)
            reasons.append(_tied_to(follower, outline.names))
        if derived[position]:
            distinct -= derived[position]
            reasons.append("derived")
        own = trained.get(position)
        replaced = picked_size(shape, own.free) if own and not own.form.keeps_base else 0
        counts = count, distinct - replaced, size - distinct
        reason = " or ".join(filter(None, reasons if distinct else reasons[1:]))
        codes = layout.codes.get(position)
        rules = ", ".join([*texts[position], *([f"quantized({codes.kind})"] if codes else [])])
        code_bytes = codes.nbytes if codes else 0
        return Entry(name, leaf, role, reason, size, pick, *counts, rules, code_bytes=code_bytes)

    return [entry(position, role) for position, role in enumerate(outline.roles)]


def _tied_to(follower: TrainedLeaf, names: tuple[str, ...]) -> str:
    sources = follower.sources.positions if follower.sources else ()
    others = [quoted(names[position]) for position in sources if position != follower.position]
    return f"tied to {listed(others, 2)}" if others else "tied"


def _rule_texts(layout: Layout) -> dict[int, list[str]]:
    """By position, each rule that governs a leaf, and where if that is not all that trains."""
    texts = collections.defaultdict(list)
    changing, shapes = layout.changing(), layout.outline.shapes
    for rule in (rule for rule in layout.rules if not rule._encodes):
        for position, pick in governed_by(rule, shapes).items():
            own = changing.get(position, False)
            if (pick := intersection(pick, own)) is False:
                continue
            text, count = rule._label(), picked_size(shapes[position], pick)
            if count < picked_size(shapes[position], own):
                text += f" at {index_text(pick) or f'{count:,} elements'}"
            if text not in texts[position]:
                texts[position].append(text)
    return texts


def headline(trainable: int, frozen: int) -> str:
    if not (total := trainable + frozen):
        return "This tree has no parameters"
    return f"{trainable:,} of {total:,} parameter elements train ({percent(trainable, total)})"


def percent(part: int, whole: int) -> str:
    """A share that reads as 0% or 100% only if it is exactly that."""
    if part in (0, whole):
        return "100%" if part else "0%"
    share = 100 * part / whole
    if not 0.01 <= share <= 99.9:
        return "<0.01%" if share < 1 else ">99.9%"
    return f"{share:.2f}%" if share < 1 else f"{share:.1f}%"


def index_text(pick: Pick) -> str:
    """Whole rows or columns as an index, such as `[92:, :]`. Empty for any other pick."""
    if not isinstance(pick, Block):
        return ""
    return f"[{', '.join(map(_axis_text, pick.axes, pick.shape))}]"


def _axis_text(indices: np.ndarray | None, length: int) -> str:
    if indices is None:
        return ":"
    first, last = int(indices[0]), int(indices[-1])
    if last - first + 1 == len(indices):
        return (
            str(first)
            if first == last
            else f"{first or ''}:{'' if last + 1 == length else last + 1}"
        )
    return str(indices.tolist()) if len(indices) <= 3 else f"{len(indices):,} of {length:,}"


def _why_frozen(pick: Pick, offered: Pick) -> str:
    """Why not all of a leaf trains. `offered` is what would train with nothing frozen."""
    if pick is True:
        return ""
    if offered is True:
        return "frozen"
    if picked_size(None, offered) == picked_size(None, pick):
        return "not selected"
    return "frozen or not selected" if pick else "frozen"


class Row:
    """Leaves that are shown together.

    Attributes:
        parts: The pieces of the row's name. Each but the last ends in a separator.
        entries: The leaves.
        rows: For a subtree, the rows that were folded into it. Otherwise its leaves are alike.
        size: The sum over its leaves, as are `trainable`, `frozen` and `followers`.
    """

    def __init__(
        self, parts: tuple[str, ...], entries: list[Entry], rows: Sequence[Any] = ()
    ) -> None:
        self.parts, self.entries, self.rows = parts, entries, rows
        self.size = self.trainable = self.frozen = self.followers = 0
        for entry in entries:
            self.size += entry.size
            self.trainable += entry.trainable
            self.frozen += entry.frozen
            self.followers += entry.followers

    @property
    def name(self) -> str:
        return "".join(self.parts) or "(root)"

    @property
    def status(self) -> tuple[bool, bool]:
        """Whether any of its parameters train, and whether any are frozen."""
        return self.trainable > 0, self.frozen > 0

    @property
    def reason(self) -> str:
        # Frozen parameters matter more than the functions and counters among them.
        entries = [entry for entry in self.entries if entry.frozen] or self.entries
        text = _first_few([entry.reason for entry in entries])
        if not (text and self.trainable):
            return text
        index = "" if self.rows else index_text(entries[0].pick)
        return f"only {index}; rest {text}" if index else f"rest {text}"

    @property
    def rules(self) -> str:
        return _first_few([entry.rules for entry in self.entries])


def _first_few(texts: list[str]) -> str:
    distinct = list(dict.fromkeys(filter(None, texts)))
    return ", ".join(distinct[:2]) + (", ..." if len(distinct) > 2 else "")


def fold(entries: list[Entry], max_rows: int | None) -> list[Row]:
    """At most `max_rows` rows, in tree order, that hold each entry once."""
    if max_rows is not None and max_rows < 1:
        raise ValueError(f"max_rows must be at least 1, or None for every leaf, not {max_rows}.")
    if max_rows is None or len(entries) <= max_rows:
        return [Row((entry.name,), [entry]) for entry in entries]
    rows = _merge_repeats(entries)
    if len(rows) > max_rows:
        rows = _fold_subtrees(rows, max_rows)
    position = {id(entry): i for i, entry in enumerate(entries)}

    def place(row: Row) -> int:
        leftovers = bool(row.rows) and "more" in row.parts[-1]
        return (max if leftovers else min)(position[id(entry)] for entry in row.entries)

    return sorted(rows, key=place)


def _merge_repeats(entries: list[Entry]) -> list[Row]:
    """One row for each set of alike leaves, with a name such as `layers.*.bias`."""
    groups, seen = collections.defaultdict(list), collections.defaultdict(list)
    for entry in entries:
        template, numbers = _NUMBER.sub(_SLOT, entry.name), tuple(_NUMBER.findall(entry.name))
        leaf = entry.leaf
        kind = (leaf.dtype, leaf.shape) if leaves.is_array(leaf) else type(leaf)
        picked = entry.trainable, index_text(entry.pick)
        groups[template, kind, entry.reason, entry.rules, picked].append((numbers, entry))
        seen[template].append(numbers)
    rows = []
    everything = {template: _slots(numbers) for template, numbers in seen.items()}
    for (template, *_), group in groups.items():
        for members in _products(group):
            slots = _slots([numbers for numbers, _ in members])
            parts = _filled(template, map(_slot_text, slots, everything[template]))
            rows.append(Row(parts, [entry for _, entry in members]))
    return rows


def _slots(numbers: Sequence[tuple[str, ...]]) -> list[set[str]]:
    return [set(column) for column in zip(*numbers, strict=True)]


def _filled(template: str, texts: Iterator[str]) -> tuple[str, ...]:
    parts = _AFTER_SEPARATOR.split(template)
    return tuple(re.sub(_SLOT, lambda _: next(texts), p) if _SLOT in p else p for p in parts)


def _products(group: list[Any]) -> list[list[Any]]:
    """Split a group so that in each piece, any choice of one number a slot names a member.

    Otherwise "{0,1}.{0,1}" could stand for just "0.0" and "1.1".
    """
    pieces = [group]
    for slot in range(len(group[0][0]) - 1):
        pieces = [part for piece in pieces for part in _by_what_follows(piece, slot)]
    return pieces


def _by_what_follows(members: list[Any], slot: int) -> list[list[Any]]:
    branches = _grouped(members, lambda member: member[0][slot])
    alike = _grouped(branches, lambda branch: frozenset(own[slot + 1 :] for own, _ in branch))
    return [[member for branch in same for member in branch] for same in alike]


def _slot_text(values: set[str], everything: set[str]) -> str:
    if len(values) == 1:
        return next(iter(values))
    if len(values) == len(everything):
        return "*"
    ordered = sorted(values, key=int)
    pieces = []
    for _, run in itertools.groupby(enumerate(ordered), lambda pair: int(pair[1]) - pair[0]):
        run = [text for _, text in run]
        pieces += [f"{run[0]}..{run[-1]}"] if len(run) > 3 else run
    return "{" + ",".join(pieces if len(pieces) <= 6 else [*pieces[:3], "...", pieces[-1]]) + "}"


def _fold_subtrees(rows: list[Row], max_rows: int) -> list[Row]:
    """Start from the root, and open subtrees while there is room."""
    root = _subtree(rows)
    done: list[Row] = []
    waiting = [root]
    while waiting:
        first = min(waiting, key=_urgency)
        room = max_rows - len(done) - len(waiting)
        # Of twins, such as the blocks of a model, all open or none, unless they are mixed.
        mixed = all(first.status)
        twins = [first] if mixed else [row for row in waiting if _urgency(row) == _urgency(first)]
        waiting = [row for row in waiting if row not in twins]
        children = [child for twin in twins for child in _children(twin)]
        if len(children) - len(twins) > room:
            shown = _most_telling(children)[: (room + 1) // 2] if mixed or first is root else []
            others = [r for child in children if child not in shown for r in child.rows or [child]]
            done += [_subtree(others, "more ")] if shown else twins
            children = shown
        for child in children:
            (waiting if child.rows else done).append(child)
    return done


def _urgency(row: Row) -> tuple[int, ...]:
    """A key by which subtrees that are partly trained, and so matter most, are opened first."""
    return not all(row.status), not row.trainable, len(row.parts), -row.trainable, -row.size


def _most_telling(rows: list[Row]) -> list[Row]:
    """The unusual rows, such as frozen ones among trained, or else all. Largest first."""
    rows = [row for row in rows if any(row.status)] or rows
    [(usual, _)] = collections.Counter(row.status for row in rows).most_common(1)
    exceptions = [row for row in rows if row.status != usual or all(row.status)]
    return sorted(exceptions or rows, key=lambda row: (-row.trainable, -row.size))


def _children(subtree: Row) -> list[Row]:
    depth = len(subtree.parts) - 1
    groups = _grouped(subtree.rows, lambda r: r.parts[depth] if len(r.parts) > depth + 1 else r)
    return list(map(_subtree, groups))


def _subtree(rows: Sequence[Row], adjective: str = "") -> Row:
    if len(rows) == 1:
        return rows[0]
    columns = zip(*(row.parts[:-1] for row in rows), strict=False)
    shared = [column[0] for column in itertools.takewhile(lambda c: len(set(c)) == 1, columns)]
    entries = [entry for row in rows for entry in row.entries]
    return Row((*shared, f"({len(entries):,} {adjective}leaves)"), entries, rows)


def _grouped(items: Sequence[Any], key: Any) -> list[list[Any]]:
    groups = collections.defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return list(groups.values())
