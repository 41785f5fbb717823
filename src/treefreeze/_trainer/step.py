"""One training step as a pure function of flat lists of arrays."""

import collections
import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array

from treefreeze._combined.combined import call_combined
from treefreeze._errors import quoted
from treefreeze._filters.jit import flatten_result
from treefreeze._filters.updates import apply_updates
from treefreeze._optim import compat
from treefreeze._optim.cohorts import Cohort, encode_cohorts, update_by_cohort
from treefreeze._optim.slots import Slot, SlotKind, slots_of
from treefreeze._precompute.precompute import precomputed_in
from treefreeze._regions.arrays import sharded_like
from treefreeze._regions.picks import fingerprint
from treefreeze._specs.spec import Spec
from treefreeze._split.layout import Layout
from treefreeze._split.limits import projected
from treefreeze._split.split import Rest, layout_of
from treefreeze._trainer.bundles import Bundling
from treefreeze._trainer.finite_check import FiniteCheck, any_became_nonfinite, commit
from treefreeze._trainer.objective import LossResult, Objective
from treefreeze._trainer.state import TrainState
from treefreeze._tree.flatten import Skeleton, flatten, take_out
from treefreeze._tree.leaves import (
    as_strong_array,
    describe,
    in_dtype_of,
    is_array,
    is_inexact_array,
    is_numeric,
    shape_of,
)
from treefreeze._tree.outline import Outline
from treefreeze._types import Operand, Operands, PyTree


class Options(NamedTuple):
    """The arguments of `Trainer` that hold for its whole life."""

    objective: Objective
    donate: bool
    check_finite: bool
    trace: Spec | None


class StepResult(NamedTuple):
    """What a step gives.

    Attributes:
        stored: The next parameters, state and optimiser state, in that order.
        bundling: How they are stored: as before, or `None` if a dtype has changed. They are
            then plain.
        changed: By their places among the read-only arrays, those that an NNX model replaced.
        flags: Whether the step was refused, and why.
        flag_names: What the flags stand for.
        result: The loss and any other arrays of the result, and the `ResultDef` that rebuilds it.
    """

    stored: list[Any]
    bundling: Any = None
    changed: Any = None
    flags: Any = None
    flag_names: Any = None
    result: Any = None


@dataclasses.dataclass(frozen=True)
class Step:
    """All that is static about a step. Equal ones share compiled code.

    It takes the arrays that it replaces as `stored`, and those that it only reads as `readonly`.

    Attributes:
        readonly: Rebuilds the `Rest` and the loss, which may be a module.
        state: Rebuilds the loss's state.
        opt_state: Rebuilds the optimiser's.
        sizes: How many of the stored arrays are parameters, and how many are state.
        fallbacks: Filled in by tracing: why a partly trained leaf has to be built whole.
    """

    options: Options = dataclasses.field(compare=False)
    optimizer: Any
    readonly: Skeleton
    state: Skeleton
    opt_state: Skeleton
    sizes: tuple[int, int]
    cohorts: tuple[Cohort, ...] = dataclasses.field(compare=False)
    cohorts_key: Any
    checks: list[FiniteCheck | None]
    fallbacks: dict[str, str] = dataclasses.field(default_factory=dict, compare=False)

    @classmethod
    def of(cls, options: Options, train_state: TrainState) -> tuple["Step", list[Array], Operands]:
        """The step for this state, the arrays that it replaces, and those that it only reads."""
        rest_and_loss = Rest(train_state.layout), options.objective.loss
        readonly, readonly_skeleton = take_out(rest_and_loss, is_array)
        state, state_skeleton = take_out(train_state.state, is_numeric)
        moments, opt_skeleton = take_out(train_state.opt_state, lambda _: True)
        key = [
            ({p: fingerprint(x) for p, x in c.members.items()}, c.lags) for c in train_state.cohorts
        ]
        skeletons, sizes = (
            (readonly_skeleton, state_skeleton, opt_skeleton),
            (len(train_state.arrays), len(state)),
        )
        step = cls(
            options,
            train_state.optimizer,
            *skeletons,
            sizes,
            train_state.cohorts,
            key,
            _finite_checks(train_state),
        )
        return step, [as_strong_array(x) for x in (*train_state.arrays, *state, *moments)], readonly

    @functools.cached_property
    def encoded_cohorts(self) -> np.ndarray | None:
        return encode_cohorts(self.cohorts)

    def parts(self, arrays: Sequence[Any]) -> tuple[list[Any], list[Any], list[Any]]:
        """The parameters, the state and the optimiser's state among plain stored arrays."""
        params, both = self.sizes[0], sum(self.sizes)
        return list(arrays[:params]), list(arrays[params:both]), list(arrays[both:])

    def __call__(
        self,
        template: Skeleton,
        stored: list[Array],
        bundling: Bundling,
        anchors: list[Array],
        readonly: Operands,
        batch: Sequence[Operand],
    ) -> StepResult:
        rest, loss = self.readonly(readonly)
        layout, objective = layout_of(rest), dataclasses.replace(self.options.objective, loss=loss)
        arrays, state, moments = self.parts(bundling.fetch(stored, anchors))

        def on_model(model: PyTree) -> LossResult:
            # NNX lets a function change only the objects that were made under its own trace.
            call = template(batch)
            return objective(model, layout, self.state(state), call)

        def evaluate(params: PyTree) -> tuple[Array, Any]:
            params = layout.as_params(jax.tree.leaves(params))
            if cached := precomputed_in(template(batch)):
                loss_result, fallbacks = objective.resume(cached, params, rest, self.state(state))
            else:
                loss_result, fallbacks = call_combined(on_model, params, rest, (), {})
            self.fallbacks.update(fallbacks)
            return loss_result.value, flatten_result(loss_result)

        def differentiate(params: PyTree) -> tuple[LossResult, PyTree]:
            (_, (computed, result_def)), grads = jax.value_and_grad(evaluate, has_aux=True)(params)
            # JAX's gradient of a real loss is the conjugate of the direction of steepest ascent.
            grads = jax.tree.map(lambda g: jnp.conj(g) if jnp.iscomplexobj(g) else g, grads)
            return result_def.unflatten([], computed), grads

        loss_result, grads = differentiate(layout.as_params(arrays))
        functions = (lambda params: evaluate(params)[0]), (lambda params: differentiate(params)[1])
        # The arrays that an NNX model updates, such as statistics, are checked as `state` is.
        places, trained = places_of_kept(layout), {leaf.position for leaf in layout.trained}
        running = {p: x for p, x in loss_result.changed.items() if p in places and p not in trained}
        old = [*state, *(readonly[places[position]] for position in running)]
        new = [*loss_result.state, *running.values()]
        new, grads = _skipped_if_nonfinite(self.opt_state(moments), old, new, grads)

        def advance(plain: list[Array]) -> list[Array]:
            arrays, _, moments = self.parts(plain)
            arrays, moments = self._update(layout, loss_result, grads, functions, arrays, moments)
            return [*arrays, *new[: len(state)], *moments]

        checks = [*self.checks, *(FiniteCheck(quoted(layout.names[p])) for p in running)]
        changes = list(zip(old, new, strict=True))[len(state) :]
        stored, kept_bundling, kept, flags, flag_names = commit(
            advance, stored, bundling, anchors, changes, checks if self.options.check_finite else []
        )
        changed = {places[position]: array for position, array in zip(running, kept, strict=True)}
        result = (loss_result.value, loss_result.aux) if objective.has_aux else loss_result.value
        return StepResult(stored, kept_bundling, changed, flags, flag_names, flatten_result(result))

    def _update(
        self,
        layout: Layout,
        loss_result: LossResult,
        grads: PyTree,
        functions: tuple[Callable[[PyTree], PyTree], ...],
        arrays: list[Array],
        moments: list[Array],
    ) -> tuple[list[Array], list[Array]]:
        """The next parameters, and the leaves of the optimiser's next state."""
        parameters, opt_state = layout.parameters, self.opt_state(moments)
        arrays = [
            _overwritten(
                array, loss_result.changed.get(parameter.leaf.position), parameter.leaf.dtype
            )
            for parameter, array in zip(parameters, arrays, strict=True)
        ]
        params = layout.as_params(arrays)
        extras = compat.extra_arguments(
            self.optimizer, opt_state, loss_result.value, grads, *functions
        )

        def optimize(moments: list[Array]) -> list[Array]:
            updates, state = compat.update(
                self.optimizer, grads, self.opt_state(moments), params, **extras
            )
            _check_results(layout, updates, opt_state, state)
            return [as_strong_array(x) for x in (*updates, *jax.tree.leaves(state))]

        slots = slots_of(self.optimizer, opt_state, layout, arrays) if self.cohorts else []
        results = update_by_cohort(optimize, moments, self.cohorts, slots, parameters)
        before, arrays = arrays, apply_updates(arrays, results[: len(arrays)])
        if self.options.check_finite:
            arrays = _projected_for_check(layout, before, arrays)
        else:
            arrays = projected(layout, arrays)
        return list(map(as_strong_array, arrays)), results[len(arrays) :]


def _skipped_if_nonfinite(
    opt_state: PyTree, old: Operands, new: Operands, grads: PyTree
) -> tuple[Operands, PyTree]:
    """The next state and the gradient, so that `apply_if_finite` skips a bad batch whole."""
    kinds = list(compat.state_types(opt_state))
    if compat.SKIPS_NONFINITE not in kinds or not any(map(is_inexact_array, new)):
        return new, grads
    old = list(map(sharded_like, new, map(in_dtype_of, new, old)))
    skips = any_became_nonfinite(old, new)
    if type(opt_state).__name__ == compat.SKIPS_NONFINITE:
        # It sees only the gradient. Around all else, it is safe to tell it by a NaN there.
        grads = jax.tree.map(lambda g: jnp.where(skips, jnp.nan, g), grads)
    else:
        skips &= ~jnp.stack([jnp.isfinite(g).all() for g in jax.tree.leaves(grads)]).all()
    return [jnp.where(skips, a, b) for a, b in zip(old, new, strict=True)], grads


def _projected_for_check(layout: Layout, before: Operands, after: Operands) -> Operands:
    """`projected`, except that what should be refused is not finite afterwards."""
    arrays = projected(layout, after)
    for i, parameter in enumerate(layout.parameters):
        if arrays[i] is not after[i]:  # Clipping would hide an infinite step.
            arrays[i] = jnp.where(jnp.isfinite(after[i]), arrays[i], after[i])
        form, dtype = parameter.leaf.form, layout.sites[parameter.leaf.position].dtype
        if form.kind and not form.keeps_base:  # The free numbers stay finite where `exp` overflows.
            largest = float(jnp.finfo(dtype).max)
            was, now = (abs(form.values([x[i]])) <= largest for x in (before, arrays))
            arrays[i] = jnp.where((was & ~now).any(), jnp.nan, arrays[i])
    return arrays


def places_of_kept(layout: Layout) -> dict[int, int]:
    """By position, the index of each of a model's kept arrays among a step's read-only ones."""
    positions = (position for position, leaf in layout.kept_leaves() if is_array(leaf))
    return {p: place for place, p in enumerate(positions) if p not in layout.codes}


def _overwritten(array: Array, change: Array | None, dtype: DTypeLike) -> Array:
    """A parameter after the model wrote `change` to it. An unchanged element keeps its master."""
    if change is None:
        return array
    seen = array.astype(jax.dtypes.canonicalize_dtype(dtype))
    return jnp.where(change.astype(seen.dtype) == seen, array, change.astype(array.dtype))


def _check_results(layout: Layout, updates: list[Array], before: PyTree, after: PyTree) -> None:
    for parameter, update in zip(layout.parameters, updates, strict=True):
        if shape_of(update) != parameter.shape:
            raise ValueError(
                f"The optimiser gave an update of {describe(update)} for {quoted(parameter.name)}, "
                f"whose trained values have shape {parameter.shape}. One that wants a gradient for "
                "each example, as dpsgd does, needs a loop of your own: see `split` and `combined`."
            )
    if list(map(shape_of, flatten(before)[0])) != list(map(shape_of, flatten(after)[0])):
        raise ValueError(
            "The optimiser's state changed its shapes in a step, so it cannot be kept in place. "
            "Use a loop of your own: see `split` and `combined`."
        )


def _finite_checks(train_state: TrainState) -> list[FiniteCheck | None]:
    checks: list[FiniteCheck | None] = []
    slots, owners = train_state.annotated().slots, collections.defaultdict(set)
    for slot in slots:
        owners[slot.parameter and slot.parameter.key].add(slot.owner)
    for parameter, array in zip(train_state.layout.parameters, train_state.arrays, strict=True):
        dtype = parameter.leaf.dtype
        overflows = jnp.finfo(dtype).maxexp < jnp.finfo(array.dtype).maxexp
        is_value = not parameter.leaf.form.kind
        kind = frozenset(owners[parameter.key])
        checks.append(
            FiniteCheck(quoted(parameter.name), kind, dtype if overflows and is_value else None)
        )
    state = Outline({"state": train_state.state})
    pairs = zip(state.names, state.leaves, strict=True)
    checks += [FiniteCheck(quoted(name), "state") for name, leaf in pairs if is_numeric(leaf)]
    return [*checks, *map(_check_of_slot, slots)]


def _check_of_slot(slot: Slot) -> FiniteCheck | None:
    # Optimisers keep infinities of their own, in scalars and in a line search.
    if compat.is_line_search(slot.owner_type):
        return None
    if slot.parameter:
        return FiniteCheck(quoted(slot.parameter.name), (slot.owner, slot.field))
    return FiniteCheck(f"the optimiser's {slot.field}") if slot.kind is SlotKind.UNKNOWN else None


def with_changes(readonly: Operands, changed: dict[int, Array]) -> Operands:
    return [changed.get(place, array) for place, array in enumerate(readonly)]
