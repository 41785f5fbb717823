"""The result of resolving a spec: a pick for each leaf."""

import collections
import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any

from treefreeze._errors import SelectionError, listed, printable, quoted, quoted_list
from treefreeze._regions.picks import Draft, Pick, fingerprint
from treefreeze._regions.region import Region
from treefreeze._specs.spec import Query, Spec
from treefreeze._tree.leaves import is_inexact_array, shape_of, size_of
from treefreeze._tree.outline import Node, Outline
from treefreeze._types import Shape


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Selection(Spec):
    """A spec, resolved against a tree by `select`.

    It is itself a spec for any tree with the same names and shapes, and holds none of the
    tree's values. Two selections of the same elements are equal and hash alike.

    Examples:
        >>> selection = tfz.select({"b": jnp.ones(2), "w": jnp.ones((3, 2))}, "w")
        >>> selection.paths, selection.size
        (('w',), 6)
    """

    __module__ = "treefreeze"

    _names: tuple[str, ...]
    _shapes: tuple[Shape | None, ...]
    _picks: tuple[Pick, ...]

    @property
    def paths(self) -> tuple[str, ...]:
        """The names of the leaves that are wholly or partly selected, in tree order."""
        pairs = zip(self._names, self._picks, strict=True)
        return tuple(name for name, pick in pairs if pick is not False)

    @property
    def size(self) -> int:
        """The number of selected elements. A Python number is 1, any other non-array 0."""
        return sum(map(picked_size, self._shapes, self._picks))

    def _pick(self, query: Query) -> list[Draft]:
        root = query.scope or query.outline.root
        picks, _ = self._align(root)
        return [picks[position - root.start] for position in query.positions]

    def _align(self, root: Node, *, skip_new: bool = False) -> tuple[list[Pick], list[str]]:
        """The pick for each leaf under `root`, and the selected names at which it has a hole."""
        places = places_in(root, self._names, self._shapes, skip_new=skip_new)
        missing = sorted(set(range(len(self._names))).difference(places))
        holes = [self._names[own] for own in missing if self._picks[own] is not False]
        return [own is not None and self._picks[own] for own in places], holes

    @functools.cached_property
    def _identity(self) -> Any:
        return self._names, self._shapes, tuple(map(fingerprint, self._picks))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Selection) and self._identity == other._identity

    def __hash__(self) -> int:
        return hash((self._names, self._shapes))

    def __repr__(self) -> str:
        total = sum(map(size_of, self._shapes))
        names = (printable(name) or "<root>" for name in self._names)
        shown = [
            f"{name} ({pick.size:,})" if isinstance(pick, Region) else name
            for name, pick in zip(names, self._picks, strict=True)
            if pick is not False
        ]
        return f"<Selection of {self.size:,} in {total:,} elements: {listed(shown) or 'nothing'}>"


def selection_of(outline: Outline, picks: Mapping[int, Pick]) -> Selection:
    """The selection of some leaves, by position. A shared leaf is given once, at its first."""
    firsts = map(outline.first, range(len(outline.leaves)))
    return Selection(outline.names, outline.shapes, tuple(picks.get(p, False) for p in firsts))


def picked_size(shape: Shape | None, pick: Pick) -> int:
    """How many elements `pick` selects of a leaf of this shape."""
    if isinstance(pick, Region):
        return pick.size
    return size_of(shape) if pick else 0


def places_in(
    root: Node, names: Sequence[str], shapes: Sequence[Shape | None], *, skip_new: bool = False
) -> list[int | None]:
    """For each leaf under `root`, its position in the tree that had these names and shapes.

    Gradients and halves are that tree with some leaves or subtrees set to `None`. With
    `skip_new`, that tree may itself have had holes, for all but float arrays.
    """
    ends = [
        (node.name.removeprefix(root.name).removeprefix(".") if root.name else node.name, node)
        for node in root.walk()
        if _is_hole(node) or node.children is None
    ]
    # By its name alone, a hole at "a" would also stand for a neighbour called "a.b".
    absent = collections.Counter(names)
    absent.subtract(name for name, node in ends if not _is_hole(node))
    places: list[int | None] = []
    own = 0  # the first of that tree's leaves that is not yet accounted for
    for name, node in ends:
        if _is_hole(node):
            while own < len(names) and _is_at_or_under(names[own], name) and absent[names[own]] > 0:
                absent[names[own]] -= 1
                own += 1
            places += [None] * len(node.positions)
        elif skip_new and absent[name] < 0 and not is_inexact_array(node.value):
            places.append(None)
        elif own == len(names) or names[own] != name:
            had = quoted(names[own]) if own < len(names) else "nothing"
            raise _another_tree(f"this one has {quoted(name)} where that had {had}")
        elif shapes[own] != (shape := shape_of(node.value)):
            raise _another_tree(f"{quoted(name)} had shape {shapes[own]} and has {shape}")
        else:
            places.append(own)
            own += 1
    if own < len(names):
        raise _another_tree(f"this one lacks {quoted_list(names[own:])}")
    return places


def _is_hole(node: Node) -> bool:
    # A container that sorts its fields, as Distrax's do, loses the children that are holes.
    is_emptied = not node.positions and not isinstance(node.value, Mapping | list | tuple)
    return node.value is None or is_emptied


def _is_at_or_under(name: str, ancestor: str) -> bool:
    return not ancestor or name == ancestor or name.startswith(f"{ancestor}.")


def _another_tree(difference: str) -> SelectionError:
    return SelectionError(
        f"This selection was made for another tree: {difference}.\n  Select again from this tree."
    )
