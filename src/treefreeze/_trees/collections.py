"""The collections that Flax linen keeps beside its parameters."""

import sys
from collections.abc import Mapping

from treefreeze._trees.containers import LINEN_PARAMETERS
from treefreeze._trees.outline import Node, Outline

_WELL_KNOWN = ("constants", "intermediates", "perturbations")


def linen_collections(outline: Outline) -> list[Node]:
    """The nodes that stand beside a `params` collection."""
    found = []
    for node in outline.root.walk():
        if isinstance(node.value, Mapping) and isinstance(
            node.value.get(LINEN_PARAMETERS), Mapping
        ):
            found += [
                child
                for child in node.children or ()
                if child.label != LINEN_PARAMETERS
                and isinstance(child.value, Mapping)
                and (child.label in _WELL_KNOWN or "flax.linen" in sys.modules)
            ]
    return found
