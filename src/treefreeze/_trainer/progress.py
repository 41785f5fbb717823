"""The progress of `Trainer.fit`, shown in a terminal, a notebook or a log file."""

import contextlib
import sys
import time
from collections.abc import Callable, Iterator

# Takes the number of finished steps and the latest loss.
Report = Callable[[int, float], None]

_SECONDS_BETWEEN_LOG_LINES = 10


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
