"""`filter_optimizer`: an Optax optimiser that sees only the trainable half."""

import dataclasses
import functools
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from treefreeze._errors import SelectionError, listed, quoted, quoted_list, warn
from treefreeze._filters.updates import is_no_update
from treefreeze._optim import compat
from treefreeze._optim.compat import with_extra_args
from treefreeze._optim.groups import init_for_split
from treefreeze._regions.picks import Pick
from treefreeze._regions.region import Block, Packed, Points, Region
from treefreeze._specs.coerce import SpecLike, as_spec
from treefreeze._specs.resolve import concrete, resolve_trainable
from treefreeze._specs.selection import Selection
from treefreeze._specs.spec import Spec
from treefreeze._split.layout import Layout
from treefreeze._split.split import Rest, combine_split, layout_of, split_picks
from treefreeze._tree.containers import nnx_variables, register_with_flax
from treefreeze._tree.flatten import replaced
from treefreeze._tree.leaves import as_strong_array, describe, is_key, is_numeric
from treefreeze._tree.outline import Outline
from treefreeze._types import Operand, Operands, PyTree, TreeDef


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _StoredSelection:
    """A selection as a pytree, so that its indices pass through `jit` as arguments."""

    regions: tuple[Region, ...]
    # The selection, with `None` for each of the regions.
    rest: tuple[Any, ...] = dataclasses.field(metadata={"static": True})
    # That of the selected half, as the inner optimiser first saw it.
    structure: TreeDef = dataclasses.field(metadata={"static": True})
    # That of the inner optimiser's state, if it has NNX variables.
    with_variables: TreeDef | None = dataclasses.field(default=None, metadata={"static": True})

    @classmethod
    def of(cls, selection: Selection, half: PyTree, state: PyTree) -> "_StoredSelection":
        picks = selection._picks
        wholes = tuple(None if isinstance(pick, Region) else pick for pick in picks)
        regions = tuple(pick.on_device() for pick in picks if isinstance(pick, Region))
        return _from_examples(regions, (selection._names, selection._shapes, wholes), half, state)

    def __reduce__(self) -> Any:
        # A copy of an Equinox module's structure cannot be used, but a copy of the module can.
        structures = self.structure, self.with_variables
        examples = (x if x is None else x.unflatten([0] * x.num_leaves) for x in structures)
        return _from_examples, (self.regions, self.rest, *examples)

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
                f"The {what} have None at {quoted_list(holes)}, which the optimiser "
                "trains.\n  Give filter_grad the same `trainable` and `frozen` as the optimiser."
            )
        return outline, picks

    def half(self, outline: Outline, picks: list[Pick]) -> PyTree:
        """The `params` of a tree like the model, in the structure that the inner state has."""
        arrays = jax.tree.leaves(split_picks(outline, picks)[0])
        # A gradient may have one `None` for a whole frozen subtree; the state has them all.
        return self.structure.unflatten(map(as_strong_array, arrays))

    def as_first_made(self, state: PyTree) -> PyTree:
        """The inner state, with the NNX variables put back that `nnx.Optimizer` strips."""
        structure = self.with_variables
        return state if structure is None else structure.unflatten(jax.tree.leaves(state))

    def of_gradient(self, gradient: PyTree) -> PyTree:
        return self.half(*self.align(gradient, "`grad` values"))


def _from_examples(
    regions: tuple[Region, ...], rest: tuple[Any, ...], half: PyTree, state: PyTree
) -> _StoredSelection:
    with_variables = jax.tree.structure(state) if nnx_variables(state) else None
    return _StoredSelection(regions, rest, jax.tree.structure(half), with_variables)


class FilteredState(NamedTuple):
    """The state of `filter_optimizer`: the inner optimiser's, and what it trains."""

    inner_state: optax.OptState
    trained: _StoredSelection


def filter_optimizer(
    optimizer: compat.Optimizer, *, trainable: SpecLike = True, frozen: SpecLike = False
) -> optax.GradientTransformationExtraArgs:
    """Make an Optax optimiser act on the trainable part of a model, and on nothing else.

    `init` takes the whole model and resolves the specs, once. `update` takes gradients from
    `filter_grad` or `jax.grad`. Its updates are `None` where the gradient is `None`, and zero
    wherever else the model is frozen. So do not chain two of these: for an optimiser for each
    part, pass `groups`.

    The inner optimiser sees only the `params` of `split`, so frozen values take no part in decay,
    momentum, noise or clipping. One whose maths depends on a leaf's shape or norm (adafactor, sm3,
    muon, lamb, lars) sees the packed array. The extra arguments `grad`, `value_fn`, `obj_fn` and
    `grad_fn` are translated, so `optax.lbfgs` works. Compute them with `filter_value_and_grad`.

    It holds no float32 masters, so it warns of leaves that are narrower. Train those with `split`
    or `Trainer`.

    Args:
        optimizer: An Optax optimiser, or `groups` of them.
        trainable: A spec for what to train, among the parameters, as in `split`.
        frozen: A spec for what to leave out of that.

    Returns:
        An Optax transformation of whole models.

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
    warned = False

    def init(params: PyTree) -> Any:
        nonlocal warned
        register_with_flax(_StoredSelection, Block, Points, Packed)
        outline = Outline(params)
        picks = concrete(outline, resolve_trainable(outline, trainable, frozen))
        half, rest = split_picks(outline, picks)
        half, layout = jax.tree.map(as_strong_array, half), layout_of(rest)
        warned = warned or _warn_of_narrow_leaves(layout)
        state = init_for_split(inner, layout, half)
        return FilteredState(state, _StoredSelection.of(layout.selection(), half, state))

    def update(updates: PyTree, state: Any, params: PyTree = None, **extra_args: Any) -> Any:
        if not isinstance(state, FilteredState):
            raise TypeError(
                f"Expected the state that this optimiser's `init` gave, not {describe(state)}."
            )
        trained = state.trained
        grads, picks = trained.align(updates, "gradients")
        _warn_if_chained(grads, (trainable, frozen))
        selected = None
        if params is not None:
            model = trained.align(params, "parameters")
            selected = trained.half(*model)
            for name in extra_args.keys() & {"value_fn", "obj_fn", "grad_fn"}:
                finish = trained.of_gradient if name == "grad_fn" else None
                extra_args[name] = _of_half(extra_args[name], split_picks(*model)[1], finish)
        if extra_args.get("grad") is not None:
            extra_args["grad"] = trained.of_gradient(extra_args["grad"])
        half, inner_state = trained.half(grads, picks), trained.as_first_made(state.inner_state)
        steps, inner_state = compat.update(inner, half, inner_state, selected, **extra_args)
        updates = _spread(steps, grads, picks)
        _note_updates(updates, (trainable, frozen))
        return updates, FilteredState(inner_state, trained)

    return optax.GradientTransformationExtraArgs(init, update)


def _warn_of_narrow_leaves(layout: Layout) -> bool:
    narrow = [leaf for leaf in layout.trained if jnp.finfo(leaf.dtype).bits < 32]
    if narrow:
        warn(
            f"{listed([quoted(layout.names[leaf.position]) for leaf in narrow])} will train in "
            f"{narrow[0].dtype}, where small updates round away to nothing, because "
            "filter_optimizer holds no float32 masters. Use `split` or `Trainer`, which do."
        )
    return bool(narrow)


# The last updates that any filter_optimizer gave: a weak reference to one, and that one's specs.
_latest: list[Any] = [lambda: None, None]


def _note_updates(updates: PyTree, specs: tuple[Spec, Spec]) -> None:
    if arrays := [leaf for leaf in jax.tree.leaves(updates) if isinstance(leaf, jax.Array)]:
        _latest[:] = weakref.ref(arrays[0]), specs


def _warn_if_chained(grads: Outline, specs: tuple[Spec, Spec]) -> None:
    reference, others = _latest
    given = reference()
    if given is not None and any(leaf is given for leaf in grads.leaves) and others != specs:
        warn(
            "This filter_optimizer is chained after another that trains something else. Each "
            "zeroes what it does not train, so only what both select can move. For an optimiser "
            "for each part, write filter_optimizer(groups({a: first, b: second}), trainable=a | b)."
        )


def _of_half(
    function: Callable[..., Any], rest: Rest, finish: Callable[[PyTree], PyTree] | None
) -> Callable[..., Any]:
    """A function of the model, as one of the trainable half. `finish` is applied to its result."""

    # Optax reads the signature to decide which extra arguments to pass on.
    @functools.wraps(function)
    def of_half(selected: PyTree, /, *args: Any, **kwargs: Any) -> Any:
        params = layout_of(rest).as_params(jax.tree.leaves(selected))
        result = function(combine_split(params, rest), *args, **kwargs)
        return finish(result) if finish else result

    return of_half


def _spread(steps: Operands, grads: Outline, picks: list[Pick]) -> PyTree:
    """The inner optimiser's updates, in the structure and the shapes of the gradients."""
    remaining = iter(steps)

    def spread(grad: Any, pick: Pick) -> Operand:
        if pick is False:
            return _zero_update(grad)
        return next(remaining) if pick is True else pick.spread(next(remaining), like=grad)

    return grads.treedef.unflatten(list(map(spread, grads.leaves, picks)))


def _zero_update(grad: Any) -> Any:
    if is_no_update(grad):
        # Nothing can be added to JAX's float0, and a float zero would round a large integer.
        return jnp.zeros(grad.shape, bool)
    return jnp.zeros_like(grad) if is_numeric(grad) and not is_key(grad) else None
