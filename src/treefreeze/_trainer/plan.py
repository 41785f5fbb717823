"""How a trainer holds a model: which leaves train, which are kept, and which are static."""

from collections.abc import Sequence
from typing import Any

from treefreeze._elements.picks import Pick
from treefreeze._elements.region import Region
from treefreeze._halves.packed import Packed
from treefreeze._specs.coerce import SpecLike
from treefreeze._specs.resolve import concrete, resolve_trainable
from treefreeze._specs.selection import selection_of
from treefreeze._trees import containers
from treefreeze._trees.flatten import PyTree, replaced
from treefreeze._trees.leaves import is_array, is_number
from treefreeze._trees.outline import Outline
from treefreeze._trees.roles import Role, roles


class Plan:
    """A model's structure and selection, without its arrays.

    Attributes:
        selection: What trains, under all of its names.
        skeleton: The outline of the model with each leaf replaced by its position.
        aliases: For each later position of a shared NNX variable, its first.
        trained: The positions of the leaves that train, without aliases.
        picks: For each of those, `True` or the region that trains.
        kept: The positions of the other arrays, without aliases.
        mutable: The positions that an NNX model may change in place.
        running: Those of them that hold state, such as statistics and RNG counts.
    """

    def __init__(self, outline: Outline, picks: list[Pick]) -> None:
        self.selection = selection_of(outline, picks)
        self.skeleton = Outline(outline.treedef.unflatten(range(len(picks))))
        self.aliases, self._unflatten = containers.shared_variables(outline.tree)
        own = [position for position in range(len(picks)) if position not in self.aliases]
        objects = (node for node in outline.root.walk() if containers.is_nnx_object(node.value))
        self.mutable = {p for node in objects for p in node.positions} - self.aliases.keys()
        found = roles(outline)
        self.running = {position for position in self.mutable if found[position] is Role.STATE}
        self.trained = [position for position in own if picks[position] is not False]
        self.picks = [picks[position] for position in self.trained]
        self.kept = [
            position
            for position, leaf in ((p, outline.leaves[p]) for p in own if picks[p] is False)
            if is_array(leaf) or (is_number(leaf) and position in self.running)
        ]
        arrays = [*self.trained, *self.kept, *self.aliases]
        self._statics = replaced(outline.leaves, arrays, [None] * len(arrays))

    @classmethod
    def resolve(cls, model: PyTree, trainable: SpecLike, frozen: SpecLike) -> "Plan":
        outline = Outline(model)
        aliases, _ = containers.shared_variables(model)
        picks = resolve_trainable(outline, trainable, frozen, aliases=aliases)
        return cls(outline, concrete(outline, picks))

    def leaves(self, trained: Sequence[Any], kept: Sequence[Any]) -> list[Any]:
        leaves = replaced(self._statics, [*self.trained, *self.kept], [*trained, *kept])
        return [leaves[self.aliases.get(position, position)] for position in range(len(leaves))]

    def model(self, trained: Sequence[Any], kept: Sequence[Any]) -> PyTree:
        return self._unflatten(self.leaves(trained, kept))

    def half(self, packed: Sequence[Any]) -> PyTree:
        """`partition`'s selected half, from the packed values of each trained leaf."""
        pairs = zip(packed, self.picks, strict=True)
        values = [Packed(x) if isinstance(pick, Region) else x for x, pick in pairs]
        holes = [None] * len(self._statics)
        return self.skeleton.treedef.unflatten(replaced(holes, self.trained, values))
