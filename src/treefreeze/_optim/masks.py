"""Warning of an Optax mask that takes the packed part of a leaf for something else."""

from collections.abc import Callable
from typing import Any

import jax

from treefreeze._errors import quoted_list, warn
from treefreeze._optim import compat
from treefreeze._regions.region import is_packed
from treefreeze._split.layout import Parameter
from treefreeze._types import PyTree


def warn_of_masks(
    optimizer: compat.Transformation, params: PyTree, parameters: list[Parameter]
) -> None:
    """Warn where a mask answers otherwise for a `Packed` than it would for the whole leaf.

    `parameters` describe the arrays of `params`, in order.
    """
    if all(p.leaf.form.keeps_base or p.pick is True for p in parameters):
        return
    arrays, treedef = jax.tree.flatten(params)
    pairs = zip(parameters, arrays, strict=True)
    full = treedef.unflatten(jax.ShapeDtypeStruct(p.full_shape, x.dtype) for p, x in pairs)
    whole = jax.tree.map(lambda x: x.values if is_packed(x) else x, full, is_leaf=is_packed)
    for mask in compat.masks_of(optimizer):
        answers = zip(parameters, _answers(mask, params), _answers(mask, whole), strict=False)
        if names := [p.name for p, own, wanted in answers if p.pick is not True and own != wanted]:
            warn(
                f"The optimiser's mask treats the trained part of {quoted_list(names)} otherwise "
                "than it would the whole leaf, because it sees that part packed, under the key "
                '"values". Use treefreeze.groups, whose specs see the model: '
                "groups({spec: optax.adam(...), True: optax.adamw(...)})."
            )


def _answers(mask: Callable[[PyTree], PyTree], tree: PyTree) -> list[Any]:
    """What a mask gives for each leaf, or nothing if it needs more than names and shapes."""
    try:
        return jax.tree.leaves(jax.tree.broadcast(mask(tree), tree))
    except Exception:
        return []
