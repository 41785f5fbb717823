"""The loop of `Trainer.fit`, and its progress display for a terminal, a notebook or a log file."""

import contextlib
import inspect
import itertools
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, Float

from treefreeze._trainer.run import Run
from treefreeze._trainer.step import MOST_STEPS
from treefreeze._tree.leaves import is_array
from treefreeze._types import NDArray

_SECONDS_BETWEEN_REPORTS = 0.1
# Ctrl-C and the progress bar wait for one call of the compiled loop.
_SECONDS_IN_A_CALL = 0.2

# What the last of some steps returned, and the losses of them all.
_Stretch = tuple[Any, Any]

# Takes the number of finished steps and the latest loss.
Report = Callable[[int, float], None]

_SECONDS_BETWEEN_LOG_LINES = 10


def fit(
    run: Run,
    batches: Any,
    steps: int | None,
    progress: bool,
    callback: Callable[[Any], Any] | None,
    every: int,
) -> Float[Array, " steps"]:
    total = _total(batches, steps)
    run.skipped()  # an earlier refusal is no reason to stop
    refusals = run.monitor.refusals

    def was_refused() -> bool:
        run.skipped()
        return run.monitor.refusals > refusals

    if batches is None:
        stretches = _without_data(run, total or 0, every if callback else MOST_STEPS, was_refused)
    else:
        stretches = _with_data(run, itertools.islice(batches, steps), was_refused)
    display = progress_display(total) if progress else contextlib.nullcontext(lambda *_: None)
    with display as report:
        losses = _Losses(report)
        for result, own in stretches:
            losses.add(own)
            is_due = losses.count % every == 0
            if callback is not None and is_due and (was_refused() or _is_true(callback(result))):
                break
        values = losses.finish()
    if was_refused():
        values = np.pad(values, (0, (total or len(values)) - len(values)))
        values[losses.count - 1 :] = np.nan
    return jax.device_put(values)


def _with_data(
    run: Run, batches: Iterable[Any], was_refused: Callable[[], bool]
) -> Iterator[_Stretch]:
    takes_one = _takes_one_argument(run.objective.of_batch)
    for batch in batches:  # The device works on the last step while this batch is loaded.
        if was_refused():
            return
        result = run.step((_arguments(batch, takes_one), {}))
        yield result, result[0] if run.objective.has_aux else result


def _without_data(
    run: Run, total: int, every: int, was_refused: Callable[[], bool]
) -> Iterator[_Stretch]:
    done, count = 0, 1
    while done < total and not was_refused():
        start = time.monotonic()
        result, losses = run.repeat(min(count, total - done, every - done % every))
        done += len(losses)
        # Several processes must agree on each count, and their clocks do not.
        if jax.process_count() == 1:
            affordable = len(losses) * _SECONDS_IN_A_CALL / max(time.monotonic() - start, 1e-6)
            count = max(1, min(int(affordable), 16 * count, MOST_STEPS))
        yield result, losses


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

    def __init__(self, report: Report) -> None:
        self._report = report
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
        self._chunks.append(np.hstack(jax.device_get(self._pending)))
        self._pending.clear()
        self._report(self.count, float(self._chunks[-1][-1]))


@contextlib.contextmanager
def progress_display(total: int | None) -> Iterator[Report]:
    """Show the progress of `total` steps, in the way that suits where the output goes."""
    from rich.console import Console  # slow to import, and most programs never need it

    console = Console(stderr=True)
    if console.is_terminal and not console.is_jupyter and not console.is_dumb_terminal:
        display = _bar(total)
    else:
        display = _lines(total, overwrite=console.is_jupyter)
    with display as report:
        yield report


@contextlib.contextmanager
def _bar(total: int | None) -> Iterator[Report]:
    from rich import progress
    from rich.console import Console

    columns = (
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TextColumn("{task.description}"),
        progress.TimeRemainingColumn(elapsed_when_finished=True)
        if total
        else progress.TimeElapsedColumn(),
    )
    # Redirected prints would go to the bar's stream, which is wrong if stdout is a file.
    bar = progress.Progress(
        *columns, console=Console(stderr=True), redirect_stdout=sys.stdout.isatty()
    )
    with bar:
        task = bar.add_task("compiling", total=total)
        yield lambda done, loss: bar.update(task, completed=done, description=f"loss {loss:.5g}")


@contextlib.contextmanager
def _lines(total: int | None, overwrite: bool) -> Iterator[Report]:
    """Plain text: a line now and then in a log, or one that rewrites itself in a notebook.

    Rich's own bar needs ipywidgets in a notebook, where standard error also shows as an error.
    """
    start = last = time.monotonic()
    waiting = ""

    def write() -> None:
        nonlocal waiting, last
        if overwrite:
            print(f"\r{waiting:<72}", end="", flush=True)
        else:
            print(waiting, file=sys.stderr, flush=True)
        waiting, last = "", time.monotonic()

    def report(done: int, loss: float) -> None:
        nonlocal waiting
        now = time.monotonic()
        bar = f"{'━' * (24 * done // total):·<24} " if overwrite and total else ""
        waiting = (
            f"{bar}step {done}{f'/{total}' if total else ''}  loss {loss:.5g}  {now - start:.0f} s"
        )
        if overwrite or now - last >= _SECONDS_BETWEEN_LOG_LINES:
            write()

    try:
        yield report
    finally:
        if waiting:
            write()
        if overwrite:
            print()
