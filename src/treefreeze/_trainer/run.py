"""A run in progress: who owns which buffer, and the calls of its compiled steps."""

import dataclasses
import functools
import threading
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, Sharding
from jaxtyping import Array

from treefreeze._calls.arguments import Call
from treefreeze._filters.jit_cache import Programs
from treefreeze._specs.spec import Spec
from treefreeze._split.layout import Layout
from treefreeze._split.split import Rest
from treefreeze._split.values import plain_leaves
from treefreeze._trainer import statistics
from treefreeze._trainer.bundles import Bundling
from treefreeze._trainer.finite_check import Monitor, bundling_for, warn_of_refusal
from treefreeze._trainer.interrupts import HeldSignals
from treefreeze._trainer.objective import Objective
from treefreeze._trainer.placement import home_of, placed
from treefreeze._trainer.state import TrainState
from treefreeze._trainer.step import CompiledStep, Step, StepResult, places_of_kept, with_changes
from treefreeze._tree.leaves import is_inexact_array, is_staging, is_traced
from treefreeze._types import Operand, Operands

_TRACED = "Trainer.step compiles itself and keeps state, so call it outside `jit` and `vmap`."
_LOST = (
    "A step failed while it ran, after the trainer's buffers had been donated to it. Call "
    "`restore` with a checkpoint to go on. With donate=False a trainer survives such errors."
)
_BUSY = (
    "The trainer is in the middle of a step, so it can be neither read nor changed. Do that from "
    "the `callback` of `fit`, which runs between steps."
)
PARAMS, STATE, OPT_STATE = range(3)


class Run:
    """A trainer's state, as the flat lists of arrays that its step takes.

    A step donates the buffers that it replaces. So it first copies any array that the caller can
    still see: one that they passed in, or that they have read since the last step.

    Attributes:
        lock: Held by whoever reads or changes the run, so that other threads see whole steps.
    """

    def __init__(
        self, objective: Objective, train_state: TrainState, donate: bool, trace: Spec | None
    ) -> None:
        self.objective, self._donate, self._trace = objective, donate, trace
        self.lock: Any = _LockIn64Bits() if _needs_64_bits(train_state) else threading.RLock()
        self.monitor = Monitor()
        self.definition: Any = None
        self._home: Any = None
        self._warned: set[str] = set()
        self._busy = False
        self.load(train_state)

    def load(self, train_state: TrainState) -> None:
        """Go on from this state, and keep the compiled code that still fits it."""
        definition, arrays, readonly = Step.of(self.objective, train_state)
        if definition != self.definition:
            self.definition = definition
            self._programs: Programs[CompiledStep] = Programs(self._trace)
        self._store(arrays, readonly)
        self._last = dataclasses.replace(train_state, arrays=[], state=None, opt_state=None)
        self.steps, self._lost = train_state.steps, False
        self._skipped_offset = train_state.skipped - self.monitor.refusals

    def _store(self, arrays: Operands, readonly: Operands) -> None:
        arrays, readonly = ([placed(x, self._home) for x in group] for group in (arrays, readonly))
        # On a mesh each array needs a buffer of its own, to keep its sharding.
        on_mesh = isinstance(home_of([*arrays, *readonly]), NamedSharding)
        self._bundle(bundling_for(arrays, self.definition.checks, allowed=not on_mesh))
        self._stored, self._readonly = self._bundling.store_on_host(arrays), readonly
        self._plain: list[Any] | None = arrays
        self._model_leaves: list[Any] | None = None
        self._seen = {PARAMS, STATE, OPT_STATE}

    def _bundle(self, bundling: Bundling) -> None:
        self._bundling = bundling
        self._anchors = [_on_device(anchor, self._home) for anchor in bundling.anchors]

    @property
    def layout(self) -> Layout:
        return self._last.layout

    def poll(self) -> str | None:
        """The warning for any refused step that has finished since it was last asked."""
        with self.lock:
            return self.monitor.read(wait=False)

    def skipped(self) -> int:
        """How many steps were refused. It waits for the device, and warns of any new ones."""
        with self.lock:
            message = self.monitor.read(wait=True)
            count = self._skipped_offset + self.monitor.refusals
        warn_of_refusal(message)
        return count

    def peek(self) -> tuple[Operands, Operands, Operands]:
        """The parameters, state and optimiser state, which the next step may overwrite."""
        self._check_usable()
        if self._plain is None:
            with jax.ensure_compile_time_eval():  # the caller may be inside `jit`
                self._plain = self._bundling.fetch(self._stored, self._anchors)
        return self.definition.parts(self._plain)

    def read(self, part: int) -> Operands:
        """One of the three lists from `peek`, which the next step copies rather than overwrites."""
        with self.lock:
            arrays = self.peek()[part]
            self._seen.add(part)
            return arrays

    def model_leaves(self) -> list[Any]:
        """The leaves of the plain model, which are built once between two steps."""
        with self.lock:
            arrays = self.read(PARAMS)
            if self._model_leaves is None:
                with jax.ensure_compile_time_eval():  # the caller may be inside `jit`
                    self._model_leaves = plain_leaves(self.layout, arrays)
            return list(self._model_leaves)

    def train_state(self) -> TrainState:
        """The whole state, in arrays that later steps leave alone."""
        with self.lock:
            arrays, state, moments = map(self.read, (PARAMS, STATE, OPT_STATE))
            return self._train_state(arrays, state, moments, self.skipped())

    def blank_train_state(self) -> TrainState:
        """The state, or after a failed step, one with its shapes, dtypes and frozen values."""
        if not self._lost:
            return self.train_state()
        self.monitor.forget()
        zeros = self._bundling.fetch(list(map(jnp.zeros_like, self._stored)), self._anchors)
        arrays, state, moments = self.definition.parts(zeros)
        return self._train_state(arrays, state, moments, 0)

    def _train_state(
        self, arrays: list[Array], state: Operands, moments: Operands, skipped: int
    ) -> TrainState:
        trees = {
            "state": self.definition.state(state),
            "opt_state": self.definition.opt_state(moments),
        }
        return dataclasses.replace(
            self._last, arrays=arrays, steps=self.steps, skipped=skipped, **trees
        )

    def placed_rest(self) -> Rest:
        """The `Rest` as a step sees it, with every array on its device."""
        return self.definition.readonly(self._readonly)[0]

    def step(self, call: Call) -> Any:
        """Take one step, and give its result without waiting for the device."""
        if not call[0] and not call[1]:
            # One program serves `step` and `fit`, so that the two agree bit for bit.
            return self.repeat(None)[0]
        with HeldSignals(), self.lock:
            program, batch, _ = self._programs.find(self.objective.of_batch, call, CompiledStep)
            return self._call(program, batch, self._once)

    def repeat(self, count: int | None) -> tuple[Any, Any]:
        """Take up to `count` steps on no data, and give the last result and the losses.

        With `None` it takes one, does not wait for the device, and gives no losses.
        """
        with HeldSignals(), self.lock:
            program, _, _ = self._programs.find(self.objective.of_batch, ((), {}), CompiledStep)
            return self._call(program, (), functools.partial(self._repeatedly, count))

    def lower(self, call: Call) -> jax.stages.Lowered:
        with self.lock:
            program, batch, _ = self._programs.find(self.objective.of_batch, call, CompiledStep)
            self._prepare(program, batch)
            return program.once.lower(
                self._stored, self._bundling, self._anchors, self._readonly, batch
            )

    def _once(self, program: CompiledStep, batch: Sequence[Operand]) -> Any:
        return self._keep(
            program.once(self._stored, self._bundling, self._anchors, self._readonly, batch), 1
        )

    def _repeatedly(self, count: int | None, program: CompiledStep, _: object) -> Any:
        if jax.config.jax_debug_nans:  # pyright: ignore[reportAttributeAccessIssue]
            # JAX cannot look inside a loop for the operation that made a NaN.
            result = self._once(program, ())
            loss = result[0] if self.objective.has_aux else result
            return result, None if count is None else jax.device_get(loss)[None]
        limit = _on_device(count or 1, self._home)
        last, losses, done = program.repeatedly(
            self._stored, self._bundling, self._anchors, self._readonly, limit
        )
        if count is None:
            return self._keep(last, 1), None
        losses, done = jax.device_get((losses, done))
        return self._keep(last, int(done)), losses[:done]

    def _call(
        self, program: CompiledStep, batch: Sequence[Operand], run: Callable[..., Any]
    ) -> Any:
        if not program.has_run:
            return self._first_call(program, batch, run)
        if self._seen or self._lost or self._busy:
            self._copy_what_was_seen()
        self._busy = True
        try:
            return run(program, batch)
        except BaseException as error:
            self._lost = any(array.is_deleted() for array in self._stored)
            if self._lost and isinstance(error, Exception):
                raise RuntimeError(f"{error}\n\n{_LOST}") from error
            raise
        finally:
            self._busy = False

    def _keep(self, stepped: StepResult, count: int) -> Any:
        stored, bundling, changed, flags, flag_names, (computed, result_def) = stepped
        if is_traced(flags):
            raise TypeError(_TRACED)
        if not self._donate:
            jax.block_until_ready(stored)  # a late error must not cost the last good state
        if bundling is not self._bundling:
            self._bundle(bundling)
        self._stored = stored
        self._plain = self._model_leaves = None
        self.steps += count
        self.monitor.add(self.steps, flags, flag_names)
        if changed:
            self._keep_changes(changed)
        return result_def.unflatten([], computed)

    def _keep_changes(self, changed: dict[int, Array]) -> None:
        self._readonly = with_changes(self._readonly, changed)
        places = places_of_kept(self.layout)
        arrays = {position: changed[i] for position, i in places.items() if i in changed}
        layout = self.layout.keeping(with_changes(self.layout.kept, arrays))
        altered = {**self._last.altered, **dict.fromkeys(arrays, True)}
        self._last = dataclasses.replace(self._last, layout=layout, altered=altered)

    def _first_call(
        self, program: CompiledStep, batch: Sequence[Operand], run: Callable[..., Any]
    ) -> Any:
        self._prepare(program, batch)
        before = self._frozen_statistics()
        with warnings.catch_warnings():
            # An optimiser may widen its state on the first step; the old buffer is then just freed.
            warnings.filterwarnings("ignore", "Some donated buffers were not usable")
            program.has_run = True
            try:
                result = self._call(program, batch, run)
            except BaseException:
                program.has_run, program.once = False, None
                raise
        if before:
            statistics.warn_of_drift(before, self._frozen_statistics(), self._warned)
        return result

    def _prepare(self, program: CompiledStep, batch: Sequence[Operand]) -> None:
        if is_staging() or any(map(is_traced, batch)):
            raise TypeError(_TRACED)
        if program.once is None:
            arrays = [array for part in self.peek() for array in part]
            home = home_of([*arrays, *self._readonly, *batch])
            if home != self._home:
                self._home = home
                self._store(arrays, self._readonly)
            program.build(self.definition, self._stored, home, self._donate)

    def _check_usable(self) -> None:
        if self._busy or self._lost:
            raise RuntimeError(_BUSY if self._busy else _LOST)

    def _copy_what_was_seen(self) -> None:
        self._check_usable()
        if is_staging():  # the run must not keep tracers
            raise TypeError(_TRACED)
        self._plain = self._model_leaves = None
        parts = self.definition.parts(range(len(self._bundling.shapes)))
        seen = {position for part in self._seen for position in parts[part]}
        for i, position in enumerate(self._bundling.loose):
            if self._donate and position in seen:  # one by one, so that each original can be freed
                self._stored[i] = jnp.copy(self._stored[i])
        self._seen.clear()

    def _frozen_statistics(self) -> statistics.Statistics:
        _, state, _ = self.peek()
        return statistics.of_frozen_layers(self.layout, self.definition.state(state))


class _LockIn64Bits:
    """A lock whose holder is under `jax.enable_x64`, outside which float64 arrays are garbled."""

    def __init__(self) -> None:
        self._lock, self._contexts = threading.RLock(), []

    def __enter__(self) -> None:
        self._lock.acquire()
        self._contexts.append(jax.enable_x64(True))
        self._contexts[-1].__enter__()

    def __exit__(self, *error: object) -> None:
        self._contexts.pop().__exit__(*error)
        self._lock.release()


def _needs_64_bits(train_state: TrainState) -> bool:
    # A frozen array counts too, since a step reads it and `reselect` may come to train it.
    arrays = filter(is_inexact_array, (*train_state.arrays, *train_state.layout.kept))
    wide = np.float64, np.complex128
    return any(jax.dtypes.canonicalize_dtype(array.dtype) in wide for array in arrays)


@functools.lru_cache(64)
def _on_device(count: int, home: Sharding | None) -> Array:
    with jax.ensure_compile_time_eval():
        return jax.device_put(np.uint32(count), home)
