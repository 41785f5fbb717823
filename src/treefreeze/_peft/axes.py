"""Which axis of a square weight is its input.

PEFT goes by the layer's class, which no file records. GPT-2's `Conv1D` is `(inputs, outputs)`, or
*inputs first*, and `torch.nn.Linear` is the reverse. So the layers that are not square must tell.
"""

from collections.abc import Mapping
from typing import Any

from treefreeze._peft.modules import is_token_table, may_be_conv1d, module_of, reads_embedding
from treefreeze._tree.leaves import shape_of


def evidence(leaves: Mapping[str, Any], known: Mapping[str, bool]) -> dict[bool, set[bool]]:
    """Whether the weights that are not square are inputs first: for each value of `may_be_conv1d`.

    The names alone do not say, since StarCoder gives those of `Conv1D` to linear layers.

    Args:
        leaves: The model's leaves, whose biases and embeddings show some of the answers.
        known: The answers that the shapes of factors give.
    """
    shapes = {name: shape_of(leaf) or () for name, leaf in leaves.items()}
    widths = {shape[1:] for name, shape in shapes.items() if is_token_table(name)}
    found: dict[bool, set[bool]] = {False: set(), True: set()}
    for name, shape in shapes.items():
        if len(shape) == 2 and shape[0] != shape[1] and name.endswith(".weight"):
            answers, bias = found[may_be_conv1d(name)], shapes.get(f"{module_of(name)}.bias")
            first, last = shape[:1], shape[1:]
            if name in known:
                answers.add(known[name])
            elif bias in (first, last):
                answers.add(bias == last)
            elif reads_embedding(name) and (first in widths) != (last in widths):
                answers.add(first in widths)
    return found


def inputs_first(
    sizes: Mapping[str, tuple[int, ...]], leaves: Mapping[str, Any], flag: bool
) -> dict[str, bool | None]:
    """For each linear layer of an adapter, whether it is inputs first. `None` if that is unclear.

    Args:
        sizes: The `(outputs, inputs)` of each layer, by its factors.
        leaves: The model's leaves.
        flag: The config's `fan_in_fan_out`. PEFT ignores it, and overwrites it with what it found
            for the last layer. So it is false, or was set by hand, or some layer is a `Conv1D`.
    """
    known = {
        name: shape_of(leaves[name]) != size
        for name, size in sizes.items()
        if shape_of(leaves[name]) in (size, size[::-1])
    }
    shown = evidence(leaves, known)
    conv1d = None if len(shown[True]) == 2 else next(iter(shown[True]), flag)
    is_explained = conv1d and any(map(may_be_conv1d, sizes))

    def decide(name: str) -> bool | None:
        if may_be_conv1d(name):
            return conv1d
        if not flag or is_explained:
            return None if shown[False] == {True} else False
        if True in shown[False]:
            return None if False in shown[False] else True
        return None if f"{module_of(name)}.bias" in leaves else False  # a `Conv1D` has a bias

    return {name: decide(name) for name in sizes}
