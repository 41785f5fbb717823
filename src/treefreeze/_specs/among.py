"""Resolving a spec for some of a tree's leaves."""

from collections.abc import Sequence

from treefreeze._elements.picks import TracedPick, settle
from treefreeze._specs.spec import Query, Spec
from treefreeze._trees.flatten import replaced
from treefreeze._trees.outline import Outline


def resolve_among(outline: Outline, spec: Spec, positions: Sequence[int]) -> list[TracedPick]:
    """What a spec selects of each leaf, if it is asked only about those at `positions`."""
    picks = list(map(settle, spec._pick(Query(outline, positions))))
    return replaced([False] * len(outline.leaves), positions, picks)
