"""What a rule's spec reaches of a model's parameters."""

import dataclasses

import numpy as np
from jaxtyping import Integer

from treefreeze._regions.picks import Picks
from treefreeze._specs.resolve import check_reach, trainable_picks
from treefreeze._specs.selection import Selection, selection_of
from treefreeze._specs.spec import Spec
from treefreeze._tree.outline import Outline


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Reach(Selection):
    """A rule's spec, resolved.

    Attributes:
        picks: What it selects. A shared leaf is there once, at its first position.
    """

    picks: Picks

    def order(self, position: int) -> Integer[np.ndarray, "..."] | None:
        """The row-major position of each element that `index[...]` gives of a leaf, in NumPy's
        shape and order. `None` if that is the order of the packed form."""
        return None


def reach(outline: Outline, spec: Spec) -> Reach:
    check_reach(outline, spec)
    picks = trainable_picks(outline, spec, False, allow_empty=True)
    return Reach(outline.names, outline.shapes, selection_of(outline, picks)._picks, picks)
