"""All that the library knows about the containers of Equinox, Flax NNX, linen and Haiku.

Flax is looked up in `sys.modules`: if the user has not imported it, no tree holds its types.
"""

import functools
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import equinox as eqx

from treefreeze._trees.flatten import PyTree, flatten

LINEN_PARAMETERS = "params"
LINEN_STATISTICS = "batch_stats"
_LINEN_STATE = (LINEN_STATISTICS, "cache")
_EQUINOX_STATE = (eqx.nn.State, eqx.nn.StateIndex)


def _nnx_types(*names: str) -> tuple[type, ...]:
    return _imported_nnx_types(names) if "flax.nnx" in sys.modules else ()


@functools.cache
def _imported_nnx_types(names: tuple[str, ...]) -> tuple[type, ...]:
    return tuple(getattr(sys.modules["flax.nnx"], name) for name in names)


def is_nnx_variable(value: Any) -> bool:
    return issubclass(type(value), _nnx_types("Variable"))


def is_linen_box(value: Any) -> bool:
    """Whether this adds metadata to the array in its field `value`, as `nn.Partitioned` does."""
    meta = sys.modules.get("flax.core.meta")
    return meta is not None and issubclass(type(value), meta.AxisMetadata)


def is_nnx_statistic(value: Any) -> bool:
    return issubclass(type(value), _nnx_types("BatchStat"))


def is_nnx_object(value: Any) -> bool:
    """Whether this is a container that model code changes in place."""
    return issubclass(type(value), _nnx_types("Variable", "Pytree"))


def is_nnx_list(value: Any) -> bool:
    """Whether this is a list whose items JAX sees as attributes, beside NNX's own."""
    return issubclass(type(value), _nnx_types("List"))


def nnx_objects(tree: PyTree) -> list[Any]:
    """The outermost NNX objects in a tree."""
    if "flax.nnx" not in sys.modules:
        return []
    return list(filter(is_nnx_object, flatten(tree, is_nnx_object)[0]))


def nnx_variables(tree: PyTree) -> list[Any]:
    return list(filter(is_nnx_variable, flatten(nnx_objects(tree), is_nnx_variable)[0]))


def read_variable(variable: Any) -> Any:
    """An NNX variable's value, without running its hooks."""
    return variable.get_raw_value()


def write_variable(variable: Any, value: Any) -> None:
    variable.set_raw_value(value)


def holds_hyperparameters(value: Any) -> bool:
    """Whether the Python numbers under this container are settings, such as `Dropout.p`."""
    return isinstance(value, eqx.Module)


def is_state(value: Any, label: str | None, parent: Any) -> bool:
    """Whether `value`, found under `label` in `parent`, holds a layer's running state."""
    if isinstance(value, _EQUINOX_STATE):
        return True
    if is_nnx_variable(value):
        return not issubclass(type(value), _nnx_types("Param"))
    return label in _LINEN_STATE and isinstance(parent, Mapping) and LINEN_PARAMETERS in parent


def equinox_state_of(index: Any, state: PyTree) -> PyTree:
    """What the Equinox states in `state` hold for `index`. `None` if it is no `StateIndex`."""
    if not isinstance(index, eqx.nn.StateIndex):
        return None
    held = []
    for candidate in flatten(state, lambda node: isinstance(node, eqx.nn.State))[0]:
        if isinstance(candidate, eqx.nn.State):
            try:
                held.append(candidate.get(index))
            except KeyError:
                continue
    return held


def layer_address(segments: Sequence[str]) -> tuple[str, ...]:
    """The part of a node's name that a linen or Haiku layer's parameters and statistics share."""
    address = tuple(s for s in segments if s not in (LINEN_PARAMETERS, LINEN_STATISTICS))
    # Haiku keeps a layer's averages in submodules, such as "batch_norm/~/mean_ema".
    return address[:-2] if address[-2:] in (("~", "mean_ema"), ("~", "var_ema")) else address


def shared_variables(tree: PyTree) -> tuple[dict[int, int], Callable[[Sequence[Any]], PyTree]]:
    """Find the NNX variables that stand at several places in a tree.

    Returns:
        A map from each later position of a shared leaf to its first; and an `unflatten` that,
        unlike JAX's, puts one and the same variable at all of its places.
    """
    units, outer = flatten(tree, is_nnx_variable)
    first: dict[int, int] = {}
    aliases: dict[int, int] = {}
    plan, position = [], 0
    for unit in units:
        inner = flatten(unit)[1]
        start = first.setdefault(id(unit), position) if is_nnx_variable(unit) else position
        if start != position:
            aliases.update({position + k: start + k for k in range(inner.num_leaves)})
        plan.append((start, start + inner.num_leaves, inner))
        position += inner.num_leaves

    def unflatten(leaves: Sequence[Any]) -> PyTree:
        built = {unit: unit[2].unflatten(leaves[unit[0] : unit[1]]) for unit in plan}
        return outer.unflatten([built[unit] for unit in plan])

    return aliases, unflatten if aliases else flatten(tree)[1].unflatten
