"""What a tree holds and how much of it trains, leaf by leaf. `summary` and `plot` show this."""

import collections
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from treefreeze._errors import listed, printable, quoted
from treefreeze._regions.picks import Pick, intersection, union
from treefreeze._regions.region import Block
from treefreeze._rules.bounded import BoundedRule
from treefreeze._rules.mapped import MappedRule
from treefreeze._rules.rule import Via, as_rules, reach_of
from treefreeze._rules.tied import TiedRule
from treefreeze._specs.coerce import SpecLike
from treefreeze._specs.selection import picked_size
from treefreeze._specs.spec import display_name
from treefreeze._split.layout import Layout, Trained
from treefreeze._split.planning import plan
from treefreeze._tree import leaves
from treefreeze._tree.flatten import PyTree
from treefreeze._tree.outline import Outline, Role, roles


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
        frozen: How many parameter elements stay as they are. A matrix under `low_rank` does.
        followers: How many are counted elsewhere, with the element that they are tied to.
        rules: How it trains. Empty if no rule says.
        is_alias: Whether it is an NNX variable that was counted at an earlier place.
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


def census(tree: PyTree, trainable: SpecLike, frozen: SpecLike, via: Via) -> list[Entry]:
    outline, rules = Outline(tree), as_rules(via)
    layout = plan(outline, trainable, frozen, rules, allow_empty=True)
    ties = [rule for rule in rules if isinstance(rule, TiedRule)]
    picks = offered = layout.picks()
    if frozen is not False:
        offered = plan(outline, trainable, False, ties, allow_empty=True).picks()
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
        if (first := layout.structure.aliases.get(position)) is not None:
            return Entry(name, leaf, role, f"tied to {quoted(outline.names[first])}", is_alias=True)
        if role is not Role.PARAMETER:
            return Entry(name, leaf, role, role.value, size)
        reasons, distinct = [_why_frozen(pick, offered[position])], size
        if follower := following.get(position):
            distinct = picked_size(shape, follower.free)
            reasons.append(_tied_to(follower, outline.names))
        is_adapted = position in trained and trained[position].factoring
        counts = count, distinct if is_adapted else distinct - count, size - distinct
        reason = " or ".join(filter(None, reasons if distinct else reasons[1:]))
        return Entry(name, leaf, role, reason, size, pick, *counts, ", ".join(texts[position]))

    return [entry(position, role) for position, role in enumerate(roles(outline))]


def _tied_to(follower: Trained, names: tuple[str, ...]) -> str:
    sources = follower.sources.positions if follower.sources else ()
    others = [quoted(names[position]) for position in sources if position != follower.position]
    return f"tied to {listed(others, 2)}" if others else "tied"


def _rule_texts(layout: Layout) -> dict[int, list[str]]:
    """By position, each rule that governs a leaf, and where if that is not all that trains."""
    texts = collections.defaultdict(list)
    for leaf in layout.trained:
        if leaf.factoring:
            texts[leaf.position].append(f"low_rank({leaf.factoring.rank})")
    for text, leaf, pick in _governed(layout):
        shape = layout.structure.shapes[leaf.position]
        if (count := picked_size(shape, pick)) < picked_size(shape, leaf.pick):
            text += f" at {index_text(pick) or f'{count:,} elements'}"
        if text not in texts[leaf.position]:
            texts[leaf.position].append(text)
    return texts


def _governed(layout: Layout) -> Iterator[tuple[str, Trained, Pick]]:
    """Each tie, bound and map in a few characters, with trained elements that its specs reach."""
    for rule in layout.rules:
        if isinstance(rule, TiedRule):
            text = "tied(scalar)" if rule.scalar else "tied"
        elif isinstance(rule, BoundedRule):
            text = f"bounded({_limit_text(rule.low)}, {_limit_text(rule.high)})"
        elif isinstance(rule, MappedRule):
            name = display_name(rule.forward)
            text = f"mapped({name})" if name.isidentifier() else "mapped"
        else:
            continue
        reaches = reach_of(rule)
        for leaf in layout.trained:
            reached: Pick = False
            for picks in reaches:
                reached = union(reached, picks[leaf.position])
            if (reached := intersection(reached, leaf.pick)) is not False:
                yield text, leaf, reached


def _limit_text(limit: Any) -> str:
    return "..." if limit.size != 1 or leaves.is_traced(limit) else f"{np.ravel(limit)[0]:.4g}"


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


def _axis_text(indices: Any, length: int) -> str:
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
    """`offered` is what would train with nothing frozen."""
    if pick is True:
        return ""
    if offered is True:
        return "frozen"
    if picked_size(None, offered) == picked_size(None, pick):
        return "not selected"
    return "frozen or not selected" if pick else "frozen"
