"""What a rule's spec reaches of a model's parameters."""

import dataclasses
import functools
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from treefreeze._errors import SelectionError, quoted
from treefreeze._regions.picks import Draft, Pick, Picks, fingerprint
from treefreeze._specs.elements import hashable
from treefreeze._specs.order import Ambiguous, Index, Positions, order_of
from treefreeze._specs.resolve import reached_picks
from treefreeze._specs.selection import places_in
from treefreeze._specs.spec import Query, Spec
from treefreeze._types import Shape


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Reach(Spec):
    """A rule's spec, resolved. Unlike a `Selection`, it keeps the order of `index[...]`, and
    costs nothing for the leaves that it does not reach.

    Attributes:
        names: The names of all the model's leaves.
        shapes: Their shapes.
        aliases: For each later position of a shared leaf, its first.
        picks: What it selects. A shared leaf is there once, at its first position.
        indices: How it indexes each leaf whose order may not be that of the packed form.
        text: The `repr` of the spec that it came from.
    """

    names: tuple[str, ...]
    shapes: tuple[Shape | None, ...]
    aliases: Mapping[int, int]
    picks: Picks
    indices: Mapping[int, tuple[Index, ...]]
    text: str

    def order(self, position: int) -> Positions | None:
        """The row-major position of each element that `index[...]` gives of a leaf, in NumPy's
        shape and order. `None` if that is the packed form, but for axes of length 1.

        Raises:
            SelectionError: The spec gives those elements no one order.
        """
        if position not in self.indices:
            return None
        try:
            return order_of(
                self.indices[position], self.picks[position], self.shapes[position] or ()
            )
        except Ambiguous as reason:
            raise SelectionError(
                f"{self!r} gives the elements of {quoted(self.names[position])} no one order: "
                f"{reason}.\n  Write them as a single index[...], or write a rule for each part."
            ) from None

    @property
    def _picks(self) -> tuple[Pick, ...]:
        """What it selects of each leaf, under all of its names."""
        firsts = (self.aliases.get(p, p) for p in range(len(self.names)))
        return tuple(self.picks.get(first, False) for first in firsts)

    def _places(self, query: Query) -> tuple[dict[int, int], dict[int, list[int]]]:
        """By position in the queried tree, the key in `picks` for that leaf; and the inverse."""
        root = query.scope or query.outline.root
        key = Reach, id(self.names), id(self.shapes), id(self.aliases), root
        if key not in query.memo:  # The rules of one split share the answer.
            own, theirs = query.memo[key] = {}, {}
            places = places_in(root, self.names, self.shapes)
            for position, place in enumerate(places, root.start):
                if place is not None:
                    own[position] = self.aliases.get(place, place)
                    theirs.setdefault(own[position], []).append(position)
        return query.memo[key]

    def _pick(self, query: Query) -> list[Draft]:
        own, _ = self._places(query)
        return [self.picks.get(own.get(position, -1), False) for position in query.positions]

    def _candidates(self, query: Query) -> Collection[int]:
        _, theirs = self._places(query)
        return [position for place in self.picks for position in theirs.get(place, ())]

    @property
    def _has_order(self) -> bool:
        return bool(self.indices)

    def _indices(self, query: Query) -> Iterator[tuple[int, Index]]:
        own, _ = self._places(query)
        for position in query.positions:
            yield from ((position, index) for index in self.indices.get(own[position], ()))

    @functools.cached_property
    def _identity(self) -> Any:
        picks = {position: fingerprint(pick) for position, pick in self.picks.items()}
        indices = {position: hashable(own) for position, own in self.indices.items()}
        return picks, indices, self.names, self.shapes, self.aliases

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Reach) and self._identity == other._identity

    def __hash__(self) -> int:
        return hash(tuple(self.picks))

    def __repr__(self) -> str:
        return self.text


def reach(query: Query, spec: Spec) -> Reach:
    """Resolve a rule's spec. The rules of one model share a `query`, about all of its leaves."""
    outline, picks = query.outline, reached_picks(query, spec, is_resolved=isinstance(spec, Reach))
    found: dict[int, list[Index]] = {}
    if any(term._has_order for term, _ in spec._terms()):
        for position, index in spec._indices(query.about(query.with_aliases(picks))):
            found.setdefault(outline.first(position), []).append(index)
    indices = {
        position: tuple(own)
        for position, own in found.items()
        if not all(index.is_plain(outline.shapes[position]) for index in own)
    }
    return Reach(outline.names, outline.shapes, outline.aliases, picks, indices, repr(spec))
