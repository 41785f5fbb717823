"""One training step, as a pure function of flat lists of arrays."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from treefreeze._elements.picks import put, take
from treefreeze._elements.region import Points
from treefreeze._halves.updates import apply_updates
from treefreeze._jit.programs import Template
from treefreeze._jit.staging import split_result
from treefreeze._trainer import cohorts
from treefreeze._trainer.objective import Objective, Outcome
from treefreeze._trainer.plan import Plan
from treefreeze._trainer.storage import defer, fetch, tie
from treefreeze._transforms.gradients import packed_gradients
from treefreeze._trees.flatten import PyTree, extract
from treefreeze._trees.leaves import as_strong_array, is_array

Rebuild = Callable[[Sequence[Any]], PyTree]


class Owned(NamedTuple):
    """The arrays that each step replaces, and whose buffers it may reuse.

    Between steps, some are in the forms that `storage` gives them.
    """

    trained: list[Any]
    state: list[Any]
    optimizer: list[Any]

    def plain(self) -> "Owned":
        return Owned(*map(fetch, self))

    def tied(self) -> "Owned":
        return self._replace(optimizer=tie(self.optimizer))


class Borrowed(NamedTuple):
    """The arrays that a step only reads. As arguments, none is baked into compiled code.

    Attributes:
        kept: The model's frozen arrays.
        scattered: The indices of each region of scattered elements.
        loss: The arrays of a loss that is a module.
    """

    kept: list[Any]
    scattered: list[Any]
    loss: list[Any]

    @classmethod
    def of(cls, kept: list[Any], plan: Plan, objective: Objective) -> "Borrowed":
        scattered = [pick.flat for pick in plan.picks if isinstance(pick, Points)]
        return cls(kept, scattered, extract(objective.loss, is_array)[0])


@dataclasses.dataclass(frozen=True)
class Step:
    """All that is fixed about a step.

    Attributes:
        fallbacks: Filled in by tracing: why a partly selected leaf needs a dense gradient.
    """

    objective: Objective
    optimizer: Any
    plan: Plan
    cohorts: tuple[cohorts.Cohort, ...]
    rebuild_state: Rebuild
    rebuild_optimizer: Rebuild
    fallbacks: dict[str, str] = dataclasses.field(default_factory=dict)

    def __call__(self, template: Template, owned: Owned, borrowed: Borrowed, batch: Any) -> Any:
        """The next `owned`; the kept leaves that changed, by position; and the step's result."""
        plan, owned = self.plan, owned.plain()
        loss = extract(self.objective.loss, is_array)[1](borrowed.loss)
        objective = dataclasses.replace(self.objective, loss=loss)
        scattered = iter(borrowed.scattered)
        picks = [
            Points(p.shape, next(scattered)) if isinstance(p, Points) else p for p in plan.picks
        ]

        def evaluate(trained: Sequence[Any]) -> Outcome:
            # NNX lets a function change only the objects that were made under its own trace.
            call = template.treedef.unflatten(template.leaves(batch))
            return objective(plan, trained, borrowed.kept, self.rebuild_state(owned.state), call)

        def value_fn(half: PyTree) -> Any:
            # A line search may try values of a wider dtype than the model's.
            pairs = zip(jax.tree.leaves(half), owned.trained, strict=True)
            values = [value.astype(array.dtype) for value, array in pairs]
            return evaluate(list(map(put, picks, owned.trained, values))).value

        outcome, gradients = self._differentiate(evaluate, owned.trained, picks)
        changed = dict(outcome.changed)
        trained = list(map(changed.pop, plan.trained, owned.trained))
        packed = list(map(take, picks, trained))
        # JAX's gradient of a real loss is the conjugate of the direction of steepest ascent.
        grad = plan.half([jnp.conj(g) if jnp.iscomplexobj(g) else g for g in gradients])
        params, extras = plan.half(packed), {"value": outcome.value, "grad": grad}
        updates, state = cohorts.update(
            lambda state: self.optimizer.update(grad, state, params, value_fn=value_fn, **extras),
            cohorts.Progress(self.rebuild_optimizer(owned.optimizer), self.cohorts),
            plan,
        )
        packed = jax.tree.leaves(apply_updates(params, plan.half(updates)))
        owned = Owned(
            list(map(defer, picks, map(as_strong_array, trained), map(as_strong_array, packed))),
            outcome.state,
            [as_strong_array(leaf) for leaf in jax.tree.leaves(state)],
        )
        result = (outcome.value, outcome.aux) if objective.has_aux else outcome.value
        return owned, changed, split_result(result)

    def _differentiate(
        self, evaluate: Callable[[Sequence[Any]], Outcome], trained: list[Any], picks: list[Any]
    ) -> tuple[Outcome, list[Any]]:
        rebuild: list[Rebuild] = []

        def loss(arrays: list[Any]) -> tuple[Any, list[Any]]:
            outcome = evaluate(arrays)
            traced, rebuild_outcome = extract(outcome)
            rebuild.append(rebuild_outcome)
            return outcome.value, traced

        names = [self.plan.skeleton.names[position] for position in self.plan.trained]
        (value, traced), gradients, fallbacks = packed_gradients(loss, trained, picks, names)
        self.fallbacks.update(fallbacks)
        return rebuild[-1](traced)._replace(value=value), gradients
