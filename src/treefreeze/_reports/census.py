"""What a tree holds and how much of it trains, leaf by leaf. `summary` and `plot` show this."""

from typing import Any, NamedTuple

from treefreeze._elements.picks import Pick
from treefreeze._elements.region import Block
from treefreeze._errors import quoted
from treefreeze._specs.coerce import SpecLike
from treefreeze._specs.resolve import concrete, resolve_trainable
from treefreeze._specs.selection import picked_size
from treefreeze._trees import leaves
from treefreeze._trees.containers import shared_variables
from treefreeze._trees.flatten import PyTree
from treefreeze._trees.outline import Outline
from treefreeze._trees.roles import Role, roles


class Entry(NamedTuple):
    """One leaf.

    Attributes:
        name: Its name, safe to print.
        leaf: The leaf itself.
        role: What it is to training.
        pick: What trains of it.
        size: How many elements it has.
        trainable: How many of them train.
        frozen: How many are parameters, and do not train.
        reason: Why those that do not train do not. Empty if all do.
        tied: Whether it is an NNX variable that was counted at an earlier place.
    """

    name: str
    leaf: Any
    role: Role
    pick: Pick
    size: int
    trainable: int
    frozen: int
    reason: str
    tied: bool = False


def census(tree: PyTree, trainable: SpecLike, frozen: SpecLike) -> list[Entry]:
    outline = Outline(tree)
    aliases, _ = shared_variables(tree)

    def picks_without(frozen: SpecLike) -> list[Pick]:
        picks = resolve_trainable(outline, trainable, frozen, aliases=aliases, allow_empty=True)
        return concrete(outline, picks)

    picks = picks_without(frozen)
    offered = picks if frozen is False else picks_without(False)
    entries: list[Entry] = []
    for position, role in enumerate(roles(outline)):
        name, leaf = _printable(outline.names[position]), outline.leaves[position]
        shape, pick = leaves.shape_of(leaf), picks[position]
        size, count = leaves.size_of(shape), picked_size(shape, pick)
        if position in aliases:
            reason = f"tied to {quoted(entries[aliases[position]].name)}"
            entries.append(Entry(name, leaf, role, False, 0, 0, 0, reason, tied=True))
        elif role is not Role.PARAMETER:
            entries.append(Entry(name, leaf, role, False, size, 0, 0, role.value))
        else:
            reason = _why_frozen(pick, offered[position])
            entries.append(Entry(name, leaf, role, pick, size, count, size - count, reason))
    return entries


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


def _printable(name: str) -> str:
    """A name whose line breaks and terminal escapes are spelt out."""
    return name if name.isprintable() else repr(name)[1:-1]
