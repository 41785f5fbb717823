"""The loop of `Trainer.fit`."""

import contextlib
import inspect
import itertools
import time
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, Float

from treefreeze._trainer.compiled import MOST_STEPS
from treefreeze._trainer.progress import Report, progress_display
from treefreeze._trainer.run import Run, Taken
from treefreeze._tree.leaves import is_array
from treefreeze._types import NDArray

_SECONDS_BETWEEN_REPORTS = 0.1
# Ctrl-C and the progress bar wait for one call of the compiled loop.
_SECONDS_IN_A_CALL = 0.2


class SpareBatch:
    """A batch that was drawn while a step ran, after which `fit` stopped."""

    def __init__(self) -> None:
        self._source: Callable[[], Any] = lambda: None
        self._batch: Any = None

    def keep(self, batches: Any, batch: Any) -> None:
        """Keep it, if `batches` goes on from where it is: an `__iter__` that does more restarts."""
        code = getattr(getattr(type(batches), "__iter__", None), "__code__", None)
        if isinstance(batches, Iterator) and not (code and code.co_names):
            self._batch = batch
            try:
                self._source = weakref.ref(batches)  # A generator that was dropped must close.
            except TypeError:
                self._source = lambda: batches

    def followed_by(self, batches: Any) -> Iterator[Any]:
        """The batches, after the spare one if it came from them."""
        if self._source() is batches:
            batch, self._batch, self._source = self._batch, None, lambda: None
            yield batch
        for batch in batches:  # `yield from` would close the user's generator with this one.
            yield batch


def fit(
    run: Run,
    batches: Any,
    spare: SpareBatch,
    steps: int | None,
    progress: bool,
    callback: Callable[[Any], Any] | None,
    every: int,
) -> Float[Array, " steps"]:
    total, last = _total(batches, steps), None

    def was_refused(wait: bool = True) -> bool:
        """Whether the last step of this loop was. A callback's or a loader's own do not count."""
        if last is None or not run.options.check_finite:
            return False
        return (wait or last.flags.is_ready()) and run.was_refused(last)

    if batches is None:
        stretches = _without_data(run, total or 0, every if callback else MOST_STEPS, was_refused)
    else:
        stretches = _with_data(run, batches, spare, steps, was_refused)
    run.finished()
    display = progress_display(total) if progress else contextlib.nullcontext(lambda *_: None)
    with display as report:
        losses = _Losses(run.fetch, report)
        for last in stretches:
            loss = last.result[0] if run.options.objective.has_aux else last.result
            losses.add(loss if last.losses is None else last.losses)
            if callback is None or losses.count % every:
                continue
            if was_refused() or _is_true(callback(last.result)):
                break
        values = losses.finish()
    run.finished()
    if was_refused():
        values = np.pad(values, (0, (total or len(values)) - len(values)))
        values[losses.count - 1 :] = np.nan
    return jax.device_put(values)


def _with_data(
    run: Run, batches: Any, spare: SpareBatch, steps: int | None, was_refused: Callable[..., bool]
) -> Iterator[Taken]:
    takes_one = _takes_one_argument(run.options.objective.of_batch)
    # The device works on the last step while the next batch is loaded.
    for batch in itertools.islice(spare.followed_by(batches), steps):
        goes_on = False
        try:
            goes_on = not was_refused()
        finally:
            if not goes_on:
                spare.keep(batches, batch)
        if not goes_on:
            return
        yield run.step((_arguments(batch, takes_one), {}))
        # Several processes must draw equally many batches, and their devices keep different time.
        if jax.process_count() == 1 and was_refused(wait=False):
            return


def _without_data(
    run: Run, total: int, every: int, was_refused: Callable[[], bool]
) -> Iterator[Taken]:
    done, count = 0, 1
    while done < total and not was_refused():
        start = time.monotonic()
        taken = run.step(((), {}), min(count, total - done, every - done % every))
        stride = 1 if taken.losses is None else len(taken.losses)
        done += stride
        # Several processes must agree on each count, and their clocks do not.
        if jax.process_count() == 1:
            affordable = stride * _SECONDS_IN_A_CALL / max(time.monotonic() - start, 1e-6)
            count = max(1, min(int(affordable), 16 * count, MOST_STEPS))
        yield taken


def _is_true(answer: Any) -> bool:
    """Whether a callback asked to stop. Only a true boolean does, not what its logger gave."""
    is_boolean = type(answer) is bool or (is_array(answer) and answer.dtype == np.bool_)
    return is_boolean and bool(jax.device_get(answer))


def _total(batches: Any, steps: int | None) -> int | None:
    if batches is None and steps is None:
        raise ValueError("fit needs `batches`, or `steps` for a loss that takes only the model.")
    if isinstance(batches, Mapping) or not (batches is None or _is_iterable(batches)):
        raise TypeError(
            f"`batches` must be an iterable of batches, not {type(batches).__name__}. To take n "
            "steps, write fit(steps=n). To repeat a batch, fit(itertools.repeat(batch), steps=n)."
        )
    if steps is not None and steps < 0:
        raise ValueError(f"`steps` cannot be negative, and is {steps}.")
    try:
        length = len(batches) if isinstance(batches, Sized) else None
    except TypeError:  # a data loader over a stream has the method, but no length
        length = None
    return min((int(n) for n in (steps, length) if n is not None), default=None)


def _is_iterable(value: object) -> bool:
    return isinstance(value, Iterable) or hasattr(value, "__getitem__")


def _takes_one_argument(loss: Callable[..., Any]) -> bool:
    try:
        inspect.signature(loss).bind(None)
    except (TypeError, ValueError):
        return False
    return True


def _arguments(batch: Any, takes_one: bool) -> tuple[Any, ...]:
    # A named tuple is as often one record as several arguments. The loss says which.
    is_record = takes_one and hasattr(batch, "_fields")
    return tuple(batch) if isinstance(batch, tuple) and not is_record else (batch,)


class _Losses:
    """Collects losses, and now and then brings those that are finished to the host."""

    def __init__(self, fetch: Callable[[Any], Any], report: Report) -> None:
        self._fetch, self._report = fetch, report
        self._pending: list[Any] = []
        self._chunks: list[np.ndarray] = []
        self._next_report = 0.0
        self.count = 0

    def add(self, losses: NDArray) -> None:
        """Take one step's loss, which may still be on its way, or a vector of finished ones."""
        finished = isinstance(losses, np.ndarray)
        if finished:
            self._pending.append(losses)
            self.count += len(losses)
        if self._pending and (now := time.monotonic()) >= self._next_report:
            self._next_report = now + _SECONDS_BETWEEN_REPORTS
            self._collect()
        if not finished:
            self._pending.append(losses)
            self.count += 1

    def finish(self) -> Float[np.ndarray, " steps"] | Any:
        if self._pending:
            self._collect()
        return np.concatenate(self._chunks) if self._chunks else np.zeros(0)

    def _collect(self) -> None:
        self._chunks.append(np.hstack(self._fetch(self._pending)))
        self._pending.clear()
        self._report(self.count, float(self._chunks[-1][-1]))
