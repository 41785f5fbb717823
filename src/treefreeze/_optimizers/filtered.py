"""`filter_optimizer`: an Optax optimiser that sees only the trainable half."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from treefreeze._elements.picks import Pick
from treefreeze._elements.region import Region
from treefreeze._errors import SelectionError, listed, quoted
from treefreeze._halves.partition import combine, other_half, selected_half
from treefreeze._halves.updates import is_no_update
from treefreeze._specs.coerce import SpecLike, as_spec
from treefreeze._specs.resolve import concrete, resolve_trainable
from treefreeze._specs.selection import Selection, selection_of
from treefreeze._trees.flatten import PyTree, TreeDef, replaced
from treefreeze._trees.leaves import as_strong_array, describe, is_key, is_numeric
from treefreeze._trees.outline import Outline


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Carried:
    """A selection as a pytree, so that its indices pass through `jit` as arguments."""

    regions: tuple[Region, ...]
    # The selection, with `None` for each of the regions.
    rest: tuple[Any, ...] = dataclasses.field(metadata={"static": True})
    # That of the selected half, as the inner optimiser first saw it.
    structure: TreeDef = dataclasses.field(metadata={"static": True})

    @classmethod
    def of(cls, selection: Selection, half: PyTree) -> "_Carried":
        picks = selection._picks
        wholes = tuple(None if isinstance(pick, Region) else pick for pick in picks)
        regions = tuple(pick.on_device() for pick in picks if isinstance(pick, Region))
        return cls(regions, (selection._names, selection._shapes, wholes), jax.tree.structure(half))

    def __reduce__(self) -> Any:
        # A copy of an Equinox module's structure cannot be used, but a copy of the module can.
        example = self.structure.unflatten([0] * self.structure.num_leaves)
        return _from_example, (self.regions, self.rest, example)

    def selection(self) -> Selection:
        names, shapes, wholes = self.rest
        gaps = [position for position, pick in enumerate(wholes) if pick is None]
        return Selection(names, shapes, tuple(replaced(wholes, gaps, self.regions)))

    def align(self, tree: PyTree, what: str) -> tuple[Outline, list[Pick]]:
        """A tree like the model, and the pick for each of its leaves."""
        outline = Outline(tree)
        try:
            picks, holes = self.selection()._align(outline.root, skip_new=True)
        except SelectionError as error:
            problem = str(error).splitlines()[0]
            raise SelectionError(
                f"The {what} do not match the model that `init` got. {problem}\n  Pass whole "
                "trees, not halves; after changing the model's structure, call `init` again."
            ) from None
        if holes:
            raise SelectionError(
                f"The {what} have None at {listed(list(map(quoted, holes)))}, which the optimiser "
                "trains.\n  Give filter_grad the same `trainable` and `frozen` as the optimiser."
            )
        return outline, picks

    def half(self, outline: Outline, picks: list[Pick]) -> PyTree:
        # A gradient may have one `None` for a whole frozen subtree; the state has them all.
        return _as_arrays(self.structure.unflatten(jax.tree.leaves(selected_half(outline, picks))))


def _from_example(regions: tuple[Region, ...], rest: tuple[Any, ...], half: PyTree) -> _Carried:
    return _Carried(regions, rest, jax.tree.structure(half))


class FilteredState(NamedTuple):
    """The state of `filter_optimizer`: the inner optimiser's, and what it trains."""

    inner_state: optax.OptState
    trained: _Carried


def filter_optimizer(
    optimizer: optax.GradientTransformation | optax.MultiSteps,
    *,
    trainable: SpecLike = True,
    frozen: SpecLike = False,
) -> optax.GradientTransformationExtraArgs:
    """Make an Optax optimiser act on the trainable part of a model, and on nothing else.

    `init` takes the whole model and resolves the specs, once. `update` takes gradients from
    `filter_grad` or `jax.grad`. Its updates are `None` where the gradient is `None`, and zero
    wherever else the model is frozen.

    The inner optimiser sees only `partition`'s selected half, so frozen values take no part in
    decay, momentum, noise or clipping. One whose maths depends on a leaf's shape or norm
    (adafactor, sm3, muon, lamb, lars) sees the packed array. The extra arguments `grad` and
    `value_fn` are translated to that half, so `optax.lbfgs` works. Compute them with
    `filter_value_and_grad`: `optax.value_and_grad_from_state` would find only a half.

    Examples:
        >>> model = {"decoder": jnp.ones(2), "encoder": jnp.ones(2)}
        >>> optimizer = tfz.filter_optimizer(optax.sgd(0.5), frozen="encoder")
        >>> state = optimizer.init(model)
        >>> grads = jax.grad(lambda m: m["decoder"] @ m["encoder"])(model)
        >>> updates, state = optimizer.update(grads, state, model)
        >>> jax.tree.map(lambda x: x.tolist(), tfz.apply_updates(model, updates))
        {'decoder': [0.5, 0.5], 'encoder': [1.0, 1.0]}
    """
    inner = with_extra_args(optimizer)
    trainable, frozen = as_spec(trainable), as_spec(frozen)

    def init(params: PyTree) -> Any:
        outline = Outline(params)
        picks = concrete(outline, resolve_trainable(outline, trainable, frozen))
        half = _as_arrays(selected_half(outline, picks))
        return FilteredState(inner.init(half), _Carried.of(selection_of(outline, picks), half))

    def update(updates: PyTree, state: Any, params: PyTree = None, **extra_args: Any) -> Any:
        if not isinstance(state, FilteredState):
            raise TypeError(
                f"Expected the state that this optimiser's `init` gave, not {describe(state)}."
            )
        trained = state.trained
        grads, picks = trained.align(updates, "gradients")
        selected = None
        if params is not None:
            model = trained.align(params, "parameters")
            selected = trained.half(*model)
            for name in extra_args.keys() & {"value_fn", "obj_fn"}:
                extra_args[name] = _of_half(extra_args[name], other_half(*model))
        if extra_args.get("grad") is not None:
            extra_args["grad"] = trained.half(*trained.align(extra_args["grad"], "`grad` values"))
        half = trained.half(grads, picks)
        steps, inner_state = inner.update(half, state.inner_state, selected, **extra_args)
        return _spread(steps, grads, picks), FilteredState(inner_state, trained)

    return optax.GradientTransformationExtraArgs(init, update)


def with_extra_args(optimizer: Any) -> Any:
    if not hasattr(optimizer, "init") or not hasattr(optimizer, "update"):
        raise TypeError(
            f"Expected an Optax optimiser, such as optax.adam(1e-3), not {optimizer!r}."
        )
    return optax.with_extra_args_support(optimizer)


def _as_arrays(half: PyTree) -> PyTree:
    return jax.tree.map(as_strong_array, half)


def _of_half(function: Callable[..., Any], rest: PyTree) -> Callable[..., Any]:
    # Optax reads the signature to decide which extra arguments to pass on.
    @functools.wraps(function)
    def of_half(selected: PyTree, /, *args: Any, **kwargs: Any) -> Any:
        return function(combine(rest, selected), *args, **kwargs)

    return of_half


def _spread(steps: PyTree, grads: Outline, picks: list[Pick]) -> PyTree:
    """The inner optimiser's updates, in the structure and the shapes of the gradients."""
    remaining = iter(jax.tree.leaves(steps))

    def spread(grad: Any, pick: Pick) -> Any:
        if pick is False:
            return _zero_update(grad)
        return next(remaining) if pick is True else pick.spread(next(remaining), like=grad)

    return grads.treedef.unflatten(list(map(spread, grads.leaves, picks)))


def _zero_update(grad: Any) -> Any:
    if is_no_update(grad):
        # Nothing can be added to JAX's float0, and a float zero would round a large integer.
        return jnp.zeros(grad.shape, bool)
    return jnp.zeros_like(grad) if is_numeric(grad) and not is_key(grad) else None
