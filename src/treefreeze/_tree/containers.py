"""All that the library knows about the containers of Equinox, Flax, Haiku and paramax.

A library is looked up in `sys.modules`: if the user has not imported it, no tree holds its types.
"""

import dataclasses
import functools
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import equinox as eqx
import jax

from treefreeze._tree.flatten import flatten, is_container
from treefreeze._tree.leaves import is_inexact_array
from treefreeze._types import PyTree, TreeDef

LINEN_PARAMETERS = "params"
LINEN_STATISTICS = "batch_stats"
_LINEN_STATE = (LINEN_STATISTICS, "cache")
_LINEN_COLLECTIONS = ("constants", "intermediates", "perturbations")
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


def is_mutable_leaf(leaf: Any) -> bool:
    """Whether this leaf keeps its arrays out of JAX's sight, in order to change them in place.

    So do a `jax.Ref`, a hijax variable, and an `nnx.Module` with `pytree=False`.
    """
    # A hijax variable only claims to be an instance of `Variable`.
    return isinstance(leaf, (jax.Ref, *_nnx_types("Variable", "Pytree")))


def would_train(leaf: Any) -> bool:
    """Whether a mutable leaf hides an array that would be a parameter if JAX could see it."""
    if isinstance(leaf, jax.Ref):
        return is_inexact_array(jax.ShapeDtypeStruct((), leaf.dtype))
    nodes = [leaf] if isinstance(leaf, _nnx_types("Variable")) else _graph_nodes(leaf)
    return any(isinstance(node, _nnx_types("Param")) or is_inexact_array(node) for node in nodes)


def _graph_nodes(module: Any) -> list[Any]:
    return [node for _, node in sys.modules["flax.nnx"].iter_graph(module)]


def is_non_trainable(value: Any) -> bool:
    """Whether this is paramax's mark on a frozen subtree."""
    paramax = sys.modules.get("paramax")
    return paramax is not None and issubclass(type(value), paramax.NonTrainable)


def holds_hyperparameters(value: Any) -> bool:
    """Whether the Python numbers under this container are settings, such as `Dropout.p`."""
    return isinstance(value, eqx.Module)


def is_equinox_layer(module: Any) -> bool:
    """Whether this is one of Equinox's own modules, or of a subclass of one."""
    return any(kind.__module__.startswith("equinox.nn") for kind in type(module).__mro__)


def is_state(value: Any, label: str | None, parent: Any) -> bool:
    """Whether `value`, found under `label` in `parent`, holds a layer's running state."""
    if isinstance(value, _EQUINOX_STATE):
        return True
    if is_nnx_variable(value):
        return not issubclass(type(value), _nnx_types("Param"))
    return label in _LINEN_STATE and isinstance(parent, Mapping) and LINEN_PARAMETERS in parent


def is_linen_collection(value: Any, label: str | None, parent: Any) -> bool:
    """Whether `value`, found under `label` in `parent`, stands beside linen's `params`."""
    if not all(isinstance(node, Mapping) for node in (parent, value)) or label == LINEN_PARAMETERS:
        return False
    is_linen = label in _LINEN_COLLECTIONS or "flax.linen" in sys.modules
    return is_linen and isinstance(parent.get(LINEN_PARAMETERS), Mapping)


def register_with_flax(*kinds: type) -> None:
    """Let Flax serialise these dataclasses, as dicts of the fields that are not static."""
    if flax := sys.modules.get("flax.serialization"):
        for kind in kinds:
            _register_with_flax(flax, kind)


@functools.cache
def _register_with_flax(flax: Any, kind: Any) -> None:
    names = [field.name for field in dataclasses.fields(kind) if not field.metadata.get("static")]

    def to_dict(node: Any) -> Any:
        return flax.to_state_dict({name: getattr(node, name) for name in names})

    def from_dict(node: Any, state: Any) -> Any:
        fields = flax.from_state_dict({name: getattr(node, name) for name in names}, state)
        return dataclasses.replace(node, **fields)

    flax.register_serialization_state(kind, to_dict, from_dict, override=True)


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
    """The part of a name that a linen or Haiku layer's parameters and statistics share."""
    address = tuple(s for s in segments if s not in (LINEN_PARAMETERS, LINEN_STATISTICS))
    # Haiku keeps a layer's averages in submodules, such as "batch_norm/~/mean_ema".
    return address[:-2] if address[-2:] in (("~", "mean_ema"), ("~", "var_ema")) else address


def shared_variables(tree: PyTree) -> tuple[dict[int, int], Callable[[Sequence[Any]], PyTree]]:
    """Find the NNX variables and submodules that stand at several places in a tree.

    Returns:
        A map from each later position of a shared leaf to its first; and an `unflatten` that,
        unlike JAX's, puts one and the same object at all of its places.
    """
    treedef = flatten(tree)[1]
    if not (shared := _shared_nnx_objects(tree)):
        return {}, treedef.unflatten
    aliases: dict[int, int] = {}
    # Each shared object, and last the tree, as its structure and its children. A child is a
    # position among the leaves, followed by the objects that are built before it.
    steps: list[tuple[TreeDef, list[int]]] = []
    seen: dict[int, tuple[range, int]] = {}

    def visit(node: Any, start: int) -> tuple[range, int]:
        units, structure = flatten(node, lambda x: x is not node and id(x) in shared)
        sources, position = [], start
        for unit in units:
            if id(unit) not in shared:
                first, source = range(position, position + 1), position
            elif id(unit) not in seen:
                first, source = seen[id(unit)] = visit(unit, position)
            else:
                first, source = seen[id(unit)]
                aliases.update({p: aliases.get(q, q) for p, q in enumerate(first, position)})
            sources.append(source)
            position += len(first)
        steps.append((structure, sources))
        return range(start, position), treedef.num_leaves + len(steps) - 1

    def unflatten(leaves: Sequence[Any]) -> PyTree:
        built = list(leaves)
        for structure, sources in steps:
            built.append(structure.unflatten([built[source] for source in sources]))
        return built[-1]

    visit(tree, 0)
    shared.clear()  # `visit` refers to itself, and would keep these until the next collection
    return aliases, unflatten


def _shared_nnx_objects(tree: PyTree) -> dict[int, Any]:
    """The NNX containers that stand at several places in a tree with no cycle, by `id`."""
    seen: dict[int, Any] = {}
    shared: dict[int, Any] = {}

    def is_repeat(node: Any) -> bool:
        if is_nnx_object(node) and is_container(node):
            (shared if id(node) in seen else seen)[id(node)] = node
        return id(node) in shared

    if "flax.nnx" in sys.modules:
        jax.tree.leaves(tree, is_repeat)
    return shared
