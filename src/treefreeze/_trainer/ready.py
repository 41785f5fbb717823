"""A run between two steps: its arrays, placed and bundled as its compiled steps take them."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding, Sharding
from jaxtyping import Array

from treefreeze._calls.arguments import Call
from treefreeze._filters.jit_cache import Programs
from treefreeze._precompute.precompute import precomputed_in
from treefreeze._split.layout import Layout
from treefreeze._split.split import Rest
from treefreeze._split.values import plain_leaves
from treefreeze._trainer.bundles import Bundling
from treefreeze._trainer.compiled import CompiledStep
from treefreeze._trainer.finite_check import Flags, bundling_for
from treefreeze._trainer.placement import count_at, home_of, placed
from treefreeze._trainer.state import TrainState
from treefreeze._trainer.step import Options, Step, StepResult, places_of_kept, with_changes
from treefreeze._types import Operand, Operands

PARAMS, STATE, OPT_STATE = range(3)


@dataclasses.dataclass(frozen=True)
class Setup:
    """All that is settled before a step is compiled, and the programs that were compiled for it.

    Attributes:
        step: What a step computes.
        home: The device or mesh that the run is on, or `None` if JAX may still move it.
        shardings: On a mesh, that of each stored array.
        bundling: How the arrays are stored.
        anchors: The bundling's own, on the device.
        programs: One for each structure of batch.
        resumptions: One for each structure of `Precomputed`, which has no numbers to `trace`.
    """

    step: Step
    home: Sharding | None
    shardings: list[Sharding] | None
    bundling: Bundling
    anchors: list[Array] = dataclasses.field(compare=False)
    programs: Programs[CompiledStep] = dataclasses.field(compare=False)
    resumptions: Programs[CompiledStep] = dataclasses.field(compare=False)

    def program_for(self, call: Call) -> tuple[CompiledStep, Sequence[Operand]]:
        """The program for the arguments of a step, and the arrays among them."""
        build = functools.partial(CompiledStep, self.step, self.home, self.shardings)
        programs = self.resumptions if precomputed_in(call) else self.programs
        return programs.find(self.step.options.objective.of_batch, call, build)[:2]


class Buffers:
    """The arrays that the next step replaces, and which of them the user can see.

    A step donates these buffers. So it first copies any that the user passed in, or has read.

    Attributes:
        stored: The parameters, the state and the optimiser's state, as a `Bundling` stores them.
        shared: The positions, before bundling, of those that the user may hold.
        plain: The arrays before bundling, once they have been asked for.
        model: The leaves of the plain model, likewise.
    """

    def __init__(self, setup: Setup, stored: list[Array]) -> None:
        self._loose, self.stored = setup.bundling.loose, stored
        self.shared: set[int] = set()
        self.plain: Operands | None = None
        self.model: list[Any] | None = None

    def unshare(self, *, copy: bool) -> None:
        if self.shared:
            self.plain = self.model = None
            for i, position in enumerate(self._loose):
                if copy and position in self.shared:  # in place, so that each original is freed
                    self.stored[i] = jnp.copy(self.stored[i])
            self.shared.clear()

    def are_deleted(self) -> bool:
        return any(array.is_deleted() for array in self.stored)


class Ready(NamedTuple):
    """A run that can be read, and can take a step.

    Attributes:
        setup: Its step, and where and how that runs.
        buffers: The arrays that a step replaces.
        readonly: The arrays that a step only reads.
        remainder: The parts of a `TrainState` that are not in the other fields.
        steps: How many steps were asked for.
        skipped: How many of them are known to have been refused.
        unread: The flags of the latest steps, which the device may still be working on.
    """

    setup: Setup
    buffers: Buffers
    readonly: Operands
    remainder: TrainState
    steps: int
    skipped: int
    unread: Sequence[Flags] = ()

    @classmethod
    def of(
        cls,
        options: Options,
        train_state: TrainState,
        before: "Ready | None" = None,
        batch: Sequence[Operand] = (),
        recompile: bool = False,
    ) -> "Ready":
        """Place and bundle a state. It keeps the programs of the run `before`, if they fit it."""
        step, arrays, readonly = Step.of(options, train_state)
        home = home_of([*arrays, *readonly, *batch], before and before.setup.home)
        arrays, readonly = ([placed(x, home) for x in group] for group in (arrays, readonly))
        # On a mesh each array needs a buffer of its own, to keep its sharding.
        shardings = [x.sharding for x in arrays] if isinstance(home, NamedSharding) else None
        bundling = bundling_for(arrays, step.checks, allowed=shardings is None)
        anchors = [count_at(anchor, home) for anchor in bundling.anchors]
        setup = Setup(
            step, home, shardings, bundling, anchors, Programs(options.trace), Programs(None)
        )
        if before and not recompile and setup == before.setup:
            setup = before.setup
        buffers = Buffers(setup, bundling.store_on_host(arrays))
        buffers.plain, buffers.shared = arrays, set(range(len(arrays)))
        remainder = dataclasses.replace(train_state, arrays=[], state=None, opt_state=None)
        return cls(setup, buffers, readonly, remainder, train_state.steps, train_state.skipped)

    @property
    def layout(self) -> Layout:
        return self.remainder.layout

    def peek(self, part: int) -> Operands:
        """The arrays of `PARAMS`, `STATE` or `OPT_STATE`, which the next step may overwrite."""
        setup, buffers = self.setup, self.buffers
        if buffers.plain is None:
            with jax.ensure_compile_time_eval():  # The caller may be inside `jit`.
                buffers.plain = setup.bundling.fetch(buffers.stored, setup.anchors)
        return setup.step.parts(buffers.plain)[part]

    def read(self, part: int) -> Operands:
        """`peek`, for arrays that the next step copies rather than overwrites."""
        positions = range(len(self.setup.bundling.shapes))
        self.buffers.shared.update(self.setup.step.parts(positions)[part])
        return self.peek(part)

    def model_leaves(self) -> list[Any]:
        """The leaves of the plain model, which are built once between two steps."""
        arrays = self.read(PARAMS)
        if self.buffers.model is None:
            with jax.ensure_compile_time_eval():
                self.buffers.model = plain_leaves(self.layout, arrays)
        return list(self.buffers.model)

    def placed_rest(self) -> Rest:
        """The `Rest` as a step sees it, with every array on its device."""
        return self.setup.step.readonly(self.readonly)[0]

    def train_state(self) -> TrainState:
        """The whole state, in arrays that later steps leave alone."""
        return dataclasses.replace(
            self.remainder,
            arrays=self.read(PARAMS),
            state=self.setup.step.state(self.read(STATE)),
            opt_state=self.setup.step.opt_state(self.read(OPT_STATE)),
            steps=self.steps,
            skipped=self.skipped,
        )

    def blank(self) -> "Ready":
        """A run like this one, with zeros for all that a failed step may have written."""
        failed = {i: jnp.zeros_like(x) for i, x in enumerate(self.readonly) if _has_failed(x)}
        buffers = Buffers(self.setup, list(map(jnp.zeros_like, self.buffers.stored)))
        return self._replace(buffers=buffers)._with_changes(failed)

    def may_move_for(self, batch: Sequence[Operand]) -> bool:
        """A quick test that is true if `moved_for` would put the run on a mesh."""
        return self.setup.shardings is None and any(
            type(getattr(x, "sharding", None)) is NamedSharding
            for x in (self.buffers.stored[0], *batch)
        )

    def moved_for(self, batch: Sequence[Operand]) -> "Ready":
        """The run on the mesh or the device of a batch, unless it has one of its own."""
        if home_of([*self.buffers.stored, *batch], self.setup.home) == self.setup.home:
            return self
        return self._settled(self.train_state(), batch)

    def arguments(self) -> tuple[Any, ...]:
        """What a compiled step takes before the batch."""
        return self.buffers.stored, self.setup.bundling, self.setup.anchors, self.readonly

    def after(self, last: StepResult, count: int) -> "Ready":
        """The run after `count` steps, of which the last gave this."""
        setup, _, readonly, remainder, steps, skipped, unread = self
        unread = (*unread, Flags(steps + count, last.flags, last.flag_names))
        buffers = Buffers(setup, last.stored)
        now = Ready(setup, buffers, readonly, remainder, steps + count, skipped, unread)
        now = now._with_changes(last.changed) if last.changed else now
        if last.bundling is None:
            buffers.plain = list(last.stored)
            return now._settled(now.train_state())
        return now

    def _settled(self, train_state: TrainState, batch: Sequence[Operand] = ()) -> "Ready":
        """The same run, placed and bundled again."""
        now = self.of(self.setup.step.options, train_state, self, batch)
        now.setup.step.fallbacks.update(self.setup.step.fallbacks)
        return now._replace(unread=self.unread)

    def _with_changes(self, changed: dict[int, Array]) -> "Ready":
        """The run with other values for some of its read-only arrays."""
        places = places_of_kept(self.layout)
        arrays = {position: changed[i] for position, i in places.items() if i in changed}
        layout = self.layout.keeping(with_changes(self.layout.kept, arrays))
        altered = {**self.remainder.altered, **dict.fromkeys(arrays, True)}
        remainder = dataclasses.replace(self.remainder, layout=layout, altered=altered)
        return self._replace(readonly=with_changes(self.readonly, changed), remainder=remainder)


def _has_failed(array: Operand) -> bool:
    try:
        jax.block_until_ready(array)
    except Exception:
        return True
    return False
