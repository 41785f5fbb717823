"""Calling any Optax optimiser, and every match on the names of its states and their fields.

Optax has no other way to ask an optimiser what it needs, or what its state means.
"""

import inspect
from collections.abc import Callable, Iterator
from typing import Any

import jax
import optax

from treefreeze._tree.flatten import children
from treefreeze._types import Operand, PyTree

Optimizer = optax.GradientTransformation | optax.MultiSteps

# Any optimiser, once `with_extra_args` has wrapped it.
Transformation = optax.GradientTransformationExtraArgs

# These states count steps only to know when to act, which is the same for every element.
CLOCKS = {"ApplyEvery", "MultiStepsState"}
# Fields that hold what the optimiser was made with. The second is Muon's.
SETTINGS = ("hyperparams", "ns_coeffs")

# These use one count both for the learning rate's schedule and for bias correction.
SELF_SCHEDULED = {"MadgradState"}
# The fields in which Optax's optimisers keep the first parameters, or iterates of their own.
COPIES = {"cache", "init_params", "init_particles", "params0", "x0", "z"}
# SAM takes a new copy whenever this field is 0.
PLACE_IN_CYCLE = "steps_since_sync"

# The state of an optimiser that passes over a gradient that is not finite.
SKIPS_NONFINITE = "ApplyIfFiniteState"

# The fields in which a state counts its steps.
STEP_COUNTS = ("count", "t")

# The arguments by which `masked`, `partition` and the optimisers with decay choose leaves.
_MASKS = {"mask", "param_labels", "weight_decay_mask"}

# These have the same type of state, but mean different things by it.
_ADAM_FAMILY = {"scale_by_adam", "scale_by_adamax", "scale_by_radam", "scale_by_yogi"}


def with_extra_args(optimizer: Any) -> Transformation:
    if not hasattr(optimizer, "init") or not hasattr(optimizer, "update"):
        raise TypeError(
            f"Expected an Optax optimiser, such as optax.adam(1e-3), not {optimizer!r}."
        )
    return optax.with_extra_args_support(optimizer)


def state_types(state: PyTree) -> Iterator[str]:
    """The name of each named tuple or dataclass in an optimiser's state that is itself a state."""
    if type(state).__name__.endswith("State"):
        yield type(state).__name__
    for _, child in children(state) or ():
        yield from state_types(child)


def is_line_search(state_type: str) -> bool:
    """Such a state only remembers the last search, and may hold infinity."""
    return "Linesearch" in state_type


def is_projected(owner: str) -> bool:
    """Whether the arrays under this state are in another basis, as GaLore's are."""
    return "GaLoreState" in owner


def init(optimizer: Transformation, params: PyTree) -> Any:
    state = _init_around_holes(optimizer, params)
    if "LookaheadState" in state_types(state):
        raise ValueError(
            "optax.lookahead keeps two sets of parameters, so it needs a loop of your own. Give it "
            "optax.LookaheadParams.init_synced(params), with the `params` from `split`."
        )
    return state


def _init_around_holes(optimizer: Transformation, params: PyTree) -> PyTree:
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


def update(
    optimizer: Transformation, grads: PyTree, state: PyTree, params: PyTree, **extras: Any
) -> Any:
    """The leaves of the updates, and the next state."""
    if _needs_masked_holes(state):
        grads, params = _masked_holes(grads), params if params is None else _masked_holes(params)
    updates, state = optimizer.update(grads, state, params, **extras)
    return jax.tree.structure(grads).flatten_up_to(updates), state


def _needs_masked_holes(state: PyTree) -> bool:
    return any(map(is_projected, state_types(state)))


def _masked_holes(tree: PyTree) -> PyTree:
    def fill(leaf: Any) -> Any:
        return optax.MaskedNode() if leaf is None else leaf

    return jax.tree.map(fill, tree, is_leaf=lambda leaf: leaf is None)


def extra_arguments(
    optimizer: Transformation,
    state: PyTree,
    value: Operand,
    grad: PyTree,
    value_fn: Callable[[PyTree], Any],
    grad_fn: Callable[[PyTree], PyTree],
) -> dict[str, Any]:
    """The extra arguments for this optimiser's `update`. SAM and line searches refuse others."""
    kinds = set(state_types(state))
    if "SAMState" in kinds:
        return {"grad_fn": lambda params, _: grad_fn(params)}
    extras = {"value": value, "grad": grad, "value_fn": value_fn}
    if "SophiaState" in kinds:
        extras["obj_fn"] = value_fn
    taken = inspect.signature(optimizer.update).parameters
    takes_any = any(each.kind is each.VAR_KEYWORD for each in taken.values())
    return {name: extra for name, extra in extras.items() if takes_any or name in taken}


def describe_optimizer(optimizer: Transformation, opt_state: PyTree) -> dict[str, list[str]]:
    """What a checkpoint records of an optimiser, to tell it from one of another kind."""
    kinds = set(state_types(opt_state)) - {"EmptyState"}
    makers = {maker for maker, _ in _closures(optimizer, ("optax.", "treefreeze."))}
    return {"states": sorted(kinds), "makers": sorted(makers & _ADAM_FAMILY)}


def masks_of(optimizer: Transformation) -> list[Callable[[PyTree], PyTree]]:
    """The functions by which parts of an optimiser choose their leaves, but not inside `groups`."""
    found = {}
    for _, variables in _closures(optimizer, ("optax.",)):
        variables = {**variables, **variables.get("other_hps", {})}  # of `inject_hyperparams`
        found.update({id(x): x for name, x in variables.items() if name in _MASKS and callable(x)})
    return list(found.values())


def _closures(
    value: Any, packages: tuple[str, ...], depth: int = 16
) -> Iterator[tuple[str, dict[str, Any]]]:
    """The function that made each part of an optimiser, and the variables that the part keeps."""
    inner: Any = ()
    if isinstance(value, tuple | list | dict):
        inner = value.values() if isinstance(value, dict) else value
    elif isinstance(owner := getattr(value, "__self__", value), optax.MultiSteps):
        inner = [owner.inner_opt]
    elif "<locals>" in (name := getattr(value, "__qualname__", "")):
        variables = {}
        if str(value.__module__).startswith(packages) and inspect.isfunction(value):
            cells = (cell.cell_contents for cell in value.__closure__ or ())
            variables = dict(zip(value.__code__.co_freevars, cells, strict=True))
        yield name.partition(".")[0], variables
        inner = variables.values()
    for item in inner if depth > 1 else ():
        yield from _closures(item, packages, depth - 1)
