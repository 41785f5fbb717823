"""Finding the running statistics of layers whose parameters are all frozen."""

from typing import Any

import jax
import numpy as np

from treefreeze._errors import quoted_list, warn
from treefreeze._rules.codes import unexpanded
from treefreeze._split.layout import Layout
from treefreeze._tree import containers
from treefreeze._tree.leaves import is_inexact_array, on_host
from treefreeze._tree.outline import Node, Outline, Role, segments
from treefreeze._types import PyTree

_EQUINOX = "model = equinox.tree_at(where, model, replace_fn=equinox.nn.inference_mode)"
_NNX = "call the layer's .eval() before making the Trainer"
_BY_NAME = "call it with use_running_average=True in linen, or is_training=False in Haiku"

# By layer name: how to put the layer in inference mode, and its statistics.
Statistics = dict[str, tuple[str, list[Any]]]


def of_frozen_layers(layout: Layout, state: PyTree) -> Statistics:
    # Only names and roles matter, so any float can stand for a leaf that trains.
    leaves = [np.zeros(()) if x is None else unexpanded(x) for x in layout.kept]
    outline = Outline(layout.unflatten(leaves))
    if state is None and not containers.nnx_objects(outline.tree):
        return {}
    picks = layout.picks()
    found = outline.roles

    def is_frozen(layer: Node) -> bool:
        parameters = [picks[p] for p in layer.positions if found[p] is Role.PARAMETER]
        return bool(parameters) and all(pick is False for pick in parameters)

    result: Statistics = {}

    def note(layer: Node, remedy: str, statistics: PyTree) -> None:
        if arrays := list(filter(is_inexact_array, jax.tree.leaves(statistics))):
            result.setdefault(layer.name, (remedy, []))[1].extend(
                np.array(on_host(x)) for x in arrays
            )

    by_ending: dict[tuple[str, ...], list[Node]] = {}
    for layer in outline.root.walk():
        parts = layer.children or []
        if parts and is_frozen(layer):
            note(layer, _EQUINOX, [containers.equinox_state_of(x.value, state) for x in parts])
            note(layer, _NNX, [x.value for x in parts if containers.is_nnx_statistic(x.value)])
        if any(x.children is None and found[x.start] is Role.PARAMETER for x in parts):
            address = containers.layer_address(segments(layer.name))
            for start in range(len(address)):
                by_ending.setdefault(address[start:], []).append(layer)
    # linen and Haiku file a layer's statistics under its name, which the model may prefix.
    for holder in Outline(state).root.walk():
        layers = by_ending.get(containers.layer_address(segments(holder.name)), [])
        layer = min(layers, key=lambda layer: len(layer.name), default=None)
        if layer and is_frozen(layer):
            note(layer, _BY_NAME, [x.value for x in holder.children or [] if x.children is None])
    return result


def warn_of_drift(before: Statistics, after: Statistics, warned: set[str]) -> None:
    """Warn once of the layers whose statistics differ. `warned` remembers their names."""

    def same(old: np.ndarray, new: np.ndarray) -> bool:
        return old.tobytes() == new.tobytes()

    drifting = [
        name
        for name, (_, old) in before.items()
        if name not in warned and not all(map(same, old, after[name][1]))
    ]
    if drifting:
        warned.update(drifting)
        warn(
            f"The parameters of {quoted_list(drifting)} are frozen, but the running "
            "statistics are still being updated, so what the layer computes will drift. Put it in "
            f"inference mode: {before[drifting[0]][0]}."
        )
