"""Showing what `diagnose` is doing, once it has taken long enough for someone to wonder."""

import contextlib
import sys
import threading
import time
from collections.abc import Callable, Iterator

# Takes the name of the stage that now begins.
Announce = Callable[[str], None]

_QUIET_SECONDS = 2.0
_SECONDS_BETWEEN_LOOKS = 0.25
_SECONDS_BETWEEN_LOG_LINES = 10


@contextlib.contextmanager
def stage_display(first: str) -> Iterator[Announce]:
    """One line that rewrites itself in a terminal or a notebook. A log gets a line for each stage.

    A thread writes it, because the caller spends most of its time inside the compiler.
    """
    start, stages, done = time.monotonic(), [first], threading.Event()

    def show() -> None:
        if done.wait(_QUIET_SECONDS):
            return
        from rich.console import Console  # slow to import, and most programs never need it

        console = Console(stderr=True)
        stream = sys.stdout if console.is_jupyter else sys.stderr
        overwrite = console.is_jupyter or (console.is_terminal and not console.is_dumb_terminal)
        shown, last, width = None, start, 0
        while True:
            stage, now = stages[-1], time.monotonic()
            line = f"diagnose: {stage}, {now - start:.0f} s"
            if overwrite:
                width = max(width, len(line))
                print(f"\r{line:<{width}}", end="", file=stream, flush=True)
            elif stage != shown or now - last >= _SECONDS_BETWEEN_LOG_LINES:
                print(line, file=stream, flush=True)
                shown, last = stage, now
            if done.wait(_SECONDS_BETWEEN_LOOKS):
                break
        if overwrite:
            print(f"\r{'':<{width}}\r", end="", file=stream, flush=True)

    thread = threading.Thread(target=show, daemon=True)
    thread.start()
    try:
        yield stages.append
    finally:
        done.set()
        thread.join()
