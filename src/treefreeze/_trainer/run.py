"""Training under one selection: who owns which buffer, and the compiled steps."""

import dataclasses
import warnings
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding

from treefreeze._elements.picks import put, take
from treefreeze._jit.programs import Programs, Template
from treefreeze._specs.spec import Spec
from treefreeze._trainer import statistics
from treefreeze._trainer.cohorts import Progress
from treefreeze._trainer.interrupts import HeldInterrupt
from treefreeze._trainer.objective import Objective
from treefreeze._trainer.placement import home_of, packed_in_place, placed
from treefreeze._trainer.plan import Plan
from treefreeze._trainer.step import Borrowed, Owned, Step
from treefreeze._trainer.storage import defer_blocks, stand_in, tie, unstore
from treefreeze._transforms.arguments import Call
from treefreeze._trees.flatten import PyTree, extract, flatten
from treefreeze._trees.leaves import as_strong_array, is_numeric, is_staging, is_too_wide, is_traced

_TRACED = "Trainer.step compiles itself and keeps state, so call it outside `jit` and `vmap`."
_LOST = (
    "A step failed while it ran, after the trainer's buffers had been donated to it. Call "
    "`restore` with a checkpoint to go on. With donate=False a trainer survives such errors."
)


@dataclasses.dataclass(frozen=True)
class Setup:
    """What stays the same when the selection changes."""

    objective: Objective
    optimizer: Any
    donate: bool
    trace: Spec | None
    warned: set[str] = dataclasses.field(default_factory=set)

    def fresh_state(self, plan: Plan, model: PyTree) -> Any:
        """The optimiser's initial state, sharded like the parameters."""
        leaves = flatten(model)[0]
        arrays = [as_strong_array(leaves[position]) for position in plan.trained]
        return self.optimizer.init(plan.half(list(map(packed_in_place, plan.picks, arrays))))


@dataclasses.dataclass
class _Program:
    """The step for one kind of batch. It has no compiled form until it has run once."""

    template: Template
    jitted: Any = None


class Run:
    """A model, its state and its optimiser's, as flat lists that each step replaces.

    An array that came from the caller, or was handed to them, is *lent*. It is copied before the
    next step, so that only buffers that nobody else can see are ever donated. Lent arrays are
    plain. So are those on a mesh, where each needs a buffer of its own to keep its sharding.
    """

    def __init__(
        self, setup: Setup, plan: Plan, model: PyTree, state: PyTree, progress: Progress, steps: int
    ) -> None:
        self.setup, self.plan, self.steps = setup, plan, steps
        leaves = flatten(model)[0]
        state_leaves, rebuild_state = extract(state, is_numeric)
        optimizer_leaves, treedef = flatten(progress.state)
        groups = [leaves[position] for position in plan.trained], state_leaves, optimizer_leaves
        self._owned = Owned(*(list(map(as_strong_array, group)) for group in groups))
        self._lent = set(Owned._fields)
        # What the caller gets back: their own objects, unless the model changes them.
        self._kept = {
            p: as_strong_array(leaves[p]) if p in plan.running else leaves[p] for p in plan.kept
        }
        self._wide = {p: np.array(leaves[p]) for p in plan.trained if is_too_wide(leaves[p])}
        self._borrowed = Borrowed.of(list(self._kept.values()), plan, setup.objective)
        self.definition = Step(
            setup.objective,
            setup.optimizer,
            plan,
            progress.cohorts,
            rebuild_state,
            treedef.unflatten,
        )
        self._programs: Programs[_Program] = Programs(setup.trace)
        self._lost = self._on_mesh = False

    def model(self) -> PyTree:
        trained = self._lend("trained")
        for i, (position, pick) in enumerate(zip(self.plan.trained, self.plan.picks, strict=True)):
            if (wide := self._wide.get(position)) is not None:
                # JAX trains a rounded copy of a float64 NumPy array; its frozen part stays exact.
                trained[i] = put(pick, wide, np.asarray(take(pick, trained[i])).astype(wide.dtype))
        return self.plan.model(trained, list(self._kept.values()))

    def state(self) -> PyTree:
        return self.definition.rebuild_state(self._lend("state"))

    def progress(self) -> Progress:
        state = self.definition.rebuild_optimizer(self._lend("optimizer"))
        return Progress(state, self.definition.cohorts)

    def blanks(self) -> tuple[PyTree, PyTree]:
        """The model and its state for their shapes, dtypes and devices, which outlive a failure."""
        pairs = zip(self.plan.trained, self._owned.trained, strict=True)
        trained = [self._wide.get(position, stand_in(item)) for position, item in pairs]
        model = self.plan.model(trained, list(self._kept.values()))
        return model, self.definition.rebuild_state(self._owned.state)

    def check_alive(self) -> None:
        if self._lost:
            raise RuntimeError(_LOST)

    def _lend(self, name: str) -> list[Any]:
        self.check_alive()
        self._lent.add(name)
        group = getattr(self._owned, name)
        with jax.ensure_compile_time_eval():  # the caller may be inside `jit`
            unstore(group)
        return list(group)

    def step(self, call: Call) -> Any:
        program, batch, _ = self._programs.find(self.setup.objective.of_batch, call, _Program)
        with HeldInterrupt():
            if program.jitted is None:
                return self._first_step(program, batch)
            return self._step(program.jitted, batch)

    def lower(self, call: Call) -> jax.stages.Lowered:
        program, batch, _ = self._programs.find(self.setup.objective.of_batch, call, _Program)
        jitted = program.jitted or self._jit(program.template, batch)
        self._reclaim()
        return jitted.lower(self._owned, self._borrowed, batch)

    def _step(self, jitted: Any, batch: Any) -> Any:
        if self._lent or self._lost:
            self._reclaim()
        try:
            owned, changed, (computed, recipe) = jitted(self._owned, self._borrowed, batch)
            if not self.setup.donate:
                jax.block_until_ready(owned)  # a late error must not cost the last good state
        except BaseException as error:
            self._lost = any(array.is_deleted() for array in jax.tree.leaves(self._owned))
            if self._lost and isinstance(error, Exception):
                raise RuntimeError(f"{error}\n\n{_LOST}") from error
            raise
        if is_traced(computed[0]):
            raise TypeError(_TRACED)
        self._owned, self.steps = owned, self.steps + 1
        if changed:
            self._kept.update(changed)
            pairs = zip(self.plan.kept, self._borrowed.kept, strict=True)
            self._borrowed.kept[:] = [changed.get(position, array) for position, array in pairs]
        return recipe.cook([], computed)

    def _first_step(self, program: _Program, batch: Any) -> Any:
        if is_staging() or any(map(is_traced, batch)):
            raise TypeError(_TRACED)
        jitted = self._jit(program.template, batch)
        before = self._frozen_statistics()
        with warnings.catch_warnings():
            # An optimiser may widen its state on the first step; the old buffer is then just freed.
            warnings.filterwarnings("ignore", "Some donated buffers were not usable")
            result = self._step(jitted, batch)
        program.jitted = jitted
        if before:
            statistics.warn_of_drift(before, self._frozen_statistics(), self.setup.warned)
        return result

    def _frozen_statistics(self) -> statistics.Statistics:
        if not self._owned.state and not self.plan.running:
            return {}
        return statistics.of_frozen_layers(*self.blanks(), self.plan.selection._picks)

    def _reclaim(self) -> None:
        self.check_alive()
        if is_staging():  # the run must not keep tracers
            raise TypeError(_TRACED)
        for name in self._lent:
            group = getattr(self._owned, name)
            unstore(group)
            if self.setup.donate:
                for i, array in enumerate(group):  # one by one, so that each original can be freed
                    group[i] = jnp.copy(array)
            if name == "optimizer" and not self._on_mesh:
                group[:] = tie(group)
            elif name == "trained" and not self._on_mesh:
                defer_blocks(group, self.plan.picks)
        self._lent.clear()

    def _jit(self, template: Template, batch: Any) -> Any:
        owned = Owned(*map(self._lend, Owned._fields))
        home = home_of(jax.tree.leaves((owned, self._borrowed, batch)))
        self._owned, self._borrowed = jax.tree.map(
            lambda array: placed(array, home), (owned, self._borrowed)
        )
        options: dict[str, Any] = {}
        step, mesh = self.definition, jax.sharding.get_abstract_mesh()
        self._on_mesh = on_mesh = isinstance(home, NamedSharding)
        if isinstance(home, NamedSharding):
            # Left to itself, XLA may return a leaf in another sharding than it came in.
            shardings = jax.tree.map(lambda array: array.sharding, self._owned)
            options, mesh = {"out_shardings": (shardings, None, None)}, home.mesh.abstract_mesh

        def train_step(owned: Owned, borrowed: Borrowed, batch: Any) -> Any:
            with jax.sharding.use_abstract_mesh(mesh):
                owned, changed, result = step(template, owned, borrowed, batch)
                return owned.plain() if on_mesh else owned.tied(), changed, result

        return jax.jit(train_step, donate_argnums=[0] * self.setup.donate, **options)
