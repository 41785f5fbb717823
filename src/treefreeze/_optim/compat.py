"""Calling any Optax optimiser on a tree with holes, with the extra arguments that it takes."""

import inspect
from collections.abc import Callable, Iterator
from typing import Any

import jax
import optax

from treefreeze._tree.flatten import PyTree, children

Optimizer = optax.GradientTransformation | optax.MultiSteps

# The counts of these states only say when to act, which is the same for every element.
CLOCKS = {"ApplyEvery", "MultiStepsState"}
# Fields that hold what the optimiser was made with. The second is Muon's.
SETTINGS = ("hyperparams", "ns_coeffs")

# These read their learning rate's schedule from the count that corrects their moments.
SELF_SCHEDULED = {"MadgradState"}
# The fields in which Optax's optimisers keep the first parameters, or a sequence of their own.
COPIES = {"init_params", "init_particles", "params0", "x0", "z"}

# These have the same type of state, but mean different things by it.
_ADAM_FAMILY = {"scale_by_adam", "scale_by_adamax", "scale_by_radam", "scale_by_yogi"}


def with_extra_args(optimizer: Any) -> Any:
    if not hasattr(optimizer, "init") or not hasattr(optimizer, "update"):
        raise TypeError(
            f"Expected an Optax optimiser, such as optax.adam(1e-3), not {optimizer!r}."
        )
    return optax.with_extra_args_support(optimizer)


def state_types(state: Any) -> Iterator[str]:
    """The name of each named tuple or dataclass in an optimiser's state that is itself a state."""
    if type(state).__name__.endswith("State"):
        yield type(state).__name__
    for _, child in children(state) or ():
        yield from state_types(child)


def init(optimizer: Any, params: PyTree) -> Any:
    state = _init_around_holes(optimizer, params)
    if "LookaheadState" in state_types(state):
        raise ValueError(
            "optax.lookahead keeps two sets of parameters, so it needs a loop of your own. Give it "
            "optax.LookaheadParams.init_synced(params), with the `params` from `split`."
        )
    return state


def _init_around_holes(optimizer: Any, params: PyTree) -> Any:
    try:
        return optimizer.init(params)
    except (TypeError, ValueError, AttributeError) as error:
        # GaLore takes a `None` for a leaf, but passes over Optax's own kind of hole.
        try:
            state = optimizer.init(_masked_holes(params))
        except (TypeError, ValueError, AttributeError):
            state = None
        if not _needs_masked_holes(state):
            raise error from None
        return state


def update(optimizer: Any, grads: PyTree, state: Any, params: PyTree, **extras: Any) -> Any:
    """The leaves of the updates, and the next state."""
    if _needs_masked_holes(state):
        grads, params = _masked_holes(grads), params if params is None else _masked_holes(params)
    updates, state = optimizer.update(grads, state, params, **extras)
    return jax.tree.structure(grads).flatten_up_to(updates), state


def _needs_masked_holes(state: Any) -> bool:
    return "GaLoreState" in state_types(state)


def _masked_holes(tree: PyTree) -> PyTree:
    def fill(leaf: Any) -> Any:
        return optax.MaskedNode() if leaf is None else leaf

    return jax.tree.map(fill, tree, is_leaf=lambda leaf: leaf is None)


def extra_arguments(
    optimizer: Any,
    state: Any,
    value: Any,
    grad: PyTree,
    value_fn: Callable[[PyTree], Any],
    grad_fn: Callable[[PyTree], PyTree],
) -> dict[str, Any]:
    """What an optimiser may ask of the loss. SAM and the line searches refuse any other."""
    kinds = set(state_types(state))
    if "SAMState" in kinds:
        return {"grad_fn": lambda params, _: grad_fn(params)}
    extras = {"value": value, "grad": grad, "value_fn": value_fn}
    if "SophiaState" in kinds:
        extras["obj_fn"] = value_fn
    taken = inspect.signature(optimizer.update).parameters
    takes_any = any(each.kind is each.VAR_KEYWORD for each in taken.values())
    return {name: extra for name, extra in extras.items() if takes_any or name in taken}


def describe_optimizer(optimizer: Any, opt_state: Any) -> dict[str, list[str]]:
    kinds = set(state_types(opt_state)) - {"EmptyState"}
    return {"states": sorted(kinds), "makers": sorted(set(_makers(optimizer)) & _ADAM_FAMILY)}


def _makers(value: Any, depth: int = 16) -> Iterator[str]:
    """The functions that made the parts of an optimiser, as far as its closures show."""
    if depth and isinstance(value, tuple | list):
        for item in value:
            yield from _makers(item, depth - 1)
    elif depth and "<locals>" in (name := getattr(value, "__qualname__", "")):
        yield name.partition(".")[0]
        if str(value.__module__).startswith(("optax.", "treefreeze.")):
            for cell in getattr(value, "__closure__", None) or ():
                yield from _makers(cell.cell_contents, depth - 1)
