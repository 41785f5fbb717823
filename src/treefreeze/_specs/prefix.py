"""Prefix trees: a spec for each subtree."""

import bisect
import dataclasses
from collections.abc import Iterator
from typing import Any

from treefreeze._elements.picks import Draft
from treefreeze._errors import SelectionError
from treefreeze._specs.spec import Query, Spec
from treefreeze._trees.outline import Mismatch, Node


@dataclasses.dataclass(frozen=True)
class Branch:
    """A container in a prefix tree."""

    kind: type
    keys: tuple[Any, ...]


@dataclasses.dataclass(frozen=True, repr=False)
class Prefix(Spec):
    """A prefix tree, as its containers and specs in the order of a walk from the root.

    Unlike JAX's own tree structure, this ignores static fields and the type of a mapping.
    """

    entries: tuple[Branch | Spec, ...]

    def _pair_with(self, root: Node) -> Iterator[tuple[Branch | Spec, Node]]:
        """Each entry, with the node of the tree that it stands for."""
        stack = [root]
        for entry in self.entries:
            node = stack.pop()
            if isinstance(entry, Branch):
                try:
                    stack.extend(reversed(node.children_like(entry.kind, entry.keys)))
                except Mismatch as mismatch:
                    raise SelectionError(
                        f"A tree of specs must be a prefix of the tree, but {mismatch}.\n  Give "
                        "each key a spec (False selects nothing), or select by name with `path`. "
                        "To select several things, join their specs with |."
                    ) from None
            yield entry, node

    def _pick(self, query: Query) -> list[Draft]:
        picks: list[Draft] = [False] * len(query.positions)
        for entry, node in self._pair_with(query.scope or query.outline.root):
            if isinstance(entry, Spec):
                start = bisect.bisect_left(query.positions, node.start)
                stop = bisect.bisect_left(query.positions, node.stop)
                picks[start:stop] = entry._pick(query.about(query.positions[start:stop], node))
        return picks

    def _terms(self, positive: bool = True) -> Iterator[tuple[Spec, bool]]:
        for entry in self.entries:
            if isinstance(entry, Spec):
                yield from entry._terms(positive)

    def __repr__(self) -> str:
        root = self.entries[0]
        count = sum(isinstance(entry, Spec) for entry in self.entries)
        return f"<{root.kind.__name__ if isinstance(root, Branch) else root} of {count} specs>"
