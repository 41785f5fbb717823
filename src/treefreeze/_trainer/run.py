"""A run in progress: its one current value, and the steps that replace it."""

import contextlib
import functools
import threading
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from treefreeze._calls.arguments import Call, traced_numbers
from treefreeze._errors import warn
from treefreeze._precompute.precompute import Precomputed, precompute_call, precomputed_in
from treefreeze._rules.codes import unexpanded
from treefreeze._trainer import statistics
from treefreeze._trainer.compiled import CompiledStep
from treefreeze._trainer.finite_check import Flags
from treefreeze._trainer.interrupts import HeldSignals
from treefreeze._trainer.ready import PARAMS, STATE, Ready
from treefreeze._trainer.stamps import Stamps
from treefreeze._trainer.state import TrainState
from treefreeze._trainer.step import Options
from treefreeze._tree.flatten import flatten, replaced
from treefreeze._tree.leaves import is_array, is_inexact_array, is_staging, is_traced
from treefreeze._types import Operands

_TRACED = "Trainer.step compiles itself and keeps state, so call it outside `jit` and `vmap`."
_LOST = (
    "A step failed while it ran, after the trainer's buffers had been donated to it. Call "
    "`restore` with a checkpoint to go on. With donate=False a trainer survives such errors."
)
_BUSY = (
    "The trainer is in the middle of a step, so it can be neither read nor changed. Do that from "
    "the `callback` of `fit`, which runs between steps."
)


class Busy(NamedTuple):
    """A run that is in the middle of a step."""

    last: Ready


class Lost(NamedTuple):
    """A run whose step failed. Of the arrays in `last`, only the shapes and shardings are left."""

    last: Ready
    cause: str


class Taken(NamedTuple):
    """What some steps gave.

    Attributes:
        result: What the last of them returned.
        flags: Whether it was refused. No earlier one was.
        losses: Those of them all, if the caller asked for several and so waited for them.
    """

    result: Any
    flags: Flags
    losses: Float[np.ndarray, " steps"] | None


class Run:
    """A trainer's state: `Ready`, `Busy` or `Lost`, and replaced whole under one lock."""

    def __init__(self, options: Options, train_state: TrainState) -> None:
        self.options = options
        self._lock = threading.RLock()
        # Outside `enable_x64`, JAX would garble float64 arrays.
        self._precision: Callable[[], Any] = contextlib.nullcontext
        if _needs_64_bits(train_state):
            self._precision = functools.partial(jax.enable_x64, True)
        self.stamps = Stamps()
        self._drifting_layers: set[str] = set()
        self._now: Ready | Busy | Lost = Ready.of(options, train_state)

    @property
    def last(self) -> Ready:
        """The latest value, to read what is not in its buffers."""
        return now if isinstance(now := self._now, Ready) else now.last

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """A context in which no other thread takes a step. To replace the value, hold signals."""
        with self._lock, self._precision():
            yield

    def ready(self) -> Ready:
        """The current value. Its buffers may be used for as long as the run is `locked`."""
        if isinstance(now := self._now, Ready):
            return now
        raise RuntimeError(_BUSY if isinstance(now, Busy) else f"{now.cause}\n\n{_LOST}")

    def finished(self) -> Ready:
        """`ready`, once the device has finished. It warns of a step that was refused."""
        with HeldSignals(), self.locked():
            self._read_flags(self.ready(), wait=True)
            return self.ready()

    def was_refused(self, taken: Taken) -> bool:
        """Whether a step was refused. It waits for the device."""
        now = self.last
        if now.unread:
            now = self.finished()
        return now.skipped > 0 and taken.flags.is_refusal()

    def fetch(self, results: Any) -> Any:
        """The results of some steps, on the host."""
        try:
            return jax.device_get(results)
        except Exception:
            self.finished()  # If a step failed, this says what to do.
            raise

    def change(self, change: Callable[[TrainState], TrainState], recompile: bool = False) -> None:
        """Go on from a changed state. If `change` raises, the run is as it was."""
        with HeldSignals(), self.locked():
            now = self.finished()
            self._now = Ready.of(self.options, change(now.train_state()), now, recompile=recompile)
            if recompile:
                self.stamps.statics = object()

    def restore(self, read: Callable[[TrainState], TrainState]) -> None:
        """`change`, which also revives a lost run. That one offers `read` zeros for its values."""
        with HeldSignals(), self.locked():
            try:
                own = self.finished().train_state()
            except RuntimeError:
                if not isinstance(self._now, Lost):
                    raise
                own = self.last.blank().train_state()
            self._now = Ready.of(self.options, read(own), self.last)

    def lower(self, call: Call) -> jax.stages.Lowered:
        with self.locked():
            with HeldSignals():
                now, program, batch = self._prepared(self.ready(), call)
                self._now = now
            return program.once.lower(*now.arguments(), batch)

    def precompute(self, call: Call) -> Precomputed:
        objective, (leaves, treedef) = self.options.objective, flatten(call)
        if self.options.trace is not None:
            numbers = traced_numbers(objective.of_batch, call, self.options.trace)
            leaves = replaced(leaves, numbers, [jnp.asarray(leaves[i]) for i in numbers])
        with self.locked():
            with HeldSignals():
                self._now = now = self.ready().moved_for(list(filter(is_array, leaves)))
            leading = objective.leading(now.setup.step.state(now.peek(STATE)))
            split = now.layout.as_params(now.peek(PARAMS)), now.placed_rest()
            call = treedef.unflatten(leaves)
            cached = precompute_call(objective.loss, *split, leading, call, self.stamps.statics)
            return cached._stamped(self.stamps.of(now.layout, cached._origin.changing))

    def step(self, call: Call, count: int | None = None) -> Taken:
        """Take one step, without waiting for the device; or up to `count` on no data, and wait."""
        with HeldSignals(), self._lock, self._precision():  # `locked`, but quicker
            now = self.ready()
            try:
                self._now = Busy(now)
                now, program, batch = self._prepared(now, call)
                watched = {} if program.has_run else _frozen_statistics(now)
                has_data = bool(call[0] or call[1])
                now, taken = _stepped(now, program, batch if has_data else None, count)
            except BaseException as error:
                if now.buffers.are_deleted():
                    self._lose(now, error)
                self._now = now
                raise
            self._now = now
            if watched:
                after = _frozen_statistics(self.finished())
                statistics.warn_of_drift(watched, after, self._drifting_layers)
            else:
                self._read_flags(now, wait=False)
            return taken

    def _prepared(self, now: Ready, call: Call) -> tuple[Ready, CompiledStep, Operands]:
        """The run, moved to the devices of the batch if need be; its program; and the batch."""
        if cached := precomputed_in(call):
            call = (self.stamps.checked(now.layout, self.options.objective.loss, cached),), {}
        program, batch = now.setup.program_for(call)
        is_new = not program.has_run
        if (is_new or now.buffers.shared) and (is_staging() or any(map(is_traced, batch))):
            raise TypeError(_TRACED)  # The run must not keep tracers.
        if (is_new or now.may_move_for(batch)) and (moved := now.moved_for(batch)) is not now:
            now, (program, batch) = moved, moved.setup.program_for(call)
        # JAX may read a NumPy array after the step has returned, when a loader is refilling it.
        return now, program, [x.copy() if isinstance(x, np.ndarray) else x for x in batch]

    def _read_flags(self, now: Ready, *, wait: bool) -> None:
        """Count the refused steps among those that have finished, and warn of the first."""
        unread, refused = list(now.unread), []
        try:
            while unread and (wait or unread[0].is_ready()):
                if (flags := unread.pop(0)).is_refusal():
                    refused.append(flags)
        except Exception as error:
            self._lose(now, error)
        self._now = now._replace(skipped=now.skipped + len(refused), unread=unread)
        if refused:
            warn(refused[0].message(), RuntimeWarning)

    def _lose(self, now: Ready, error: BaseException) -> NoReturn:
        self._now = Lost(now, str(error) or type(error).__name__)
        if isinstance(error, Exception):
            raise RuntimeError(f"{error}\n\n{_LOST}") from error
        raise error


def _stepped(
    now: Ready, program: CompiledStep, batch: Operands | None, count: int | None
) -> tuple[Ready, Taken]:
    donate = now.setup.step.options.donate
    now.buffers.unshare(copy=donate)
    if program.has_run:
        last, losses = program.run(now.arguments(), batch, count)
    else:
        with warnings.catch_warnings():
            # An optimiser may widen its state on the first step; the old buffer is then just freed.
            warnings.filterwarnings("ignore", "Some donated buffers were not usable")
            last, losses = program.run(now.arguments(), batch, count)
    if is_traced(last.stored[0]):
        raise TypeError(_TRACED)
    if not donate:
        jax.block_until_ready(last.stored)  # A late error must not cost the last good state.
    program.has_run = True
    now = now.after(last, 1 if losses is None else len(losses))
    computed, result_def = last.result
    return now, Taken(result_def.unflatten([], computed), now.unread[-1], losses)


def _frozen_statistics(now: Ready) -> statistics.Statistics:
    return statistics.of_frozen_layers(now.layout, now.setup.step.state(now.peek(STATE)))


def _needs_64_bits(train_state: TrainState) -> bool:
    # A frozen array counts too, since a step reads it and `reselect` may come to train it.
    kept = map(unexpanded, train_state.layout.kept)
    arrays = filter(is_inexact_array, (*train_state.arrays, *kept))
    wide = np.float64, np.complex128
    return any(jax.dtypes.canonicalize_dtype(array.dtype) in wide for array in arrays)
