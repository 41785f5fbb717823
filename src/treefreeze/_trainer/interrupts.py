"""Holding signals back while a step has the trainer's buffers."""

# The `signal` module wraps these functions in enum look-ups, which would cost a small step as much
# again as all the rest.
import _signal  # pyright: ignore[reportMissingImports]
import signal
import threading
from types import FrameType
from typing import Any

_NAMES = "SIGINT SIGTERM SIGHUP SIGUSR1 SIGUSR2 SIGALRM SIGVTALRM SIGPROF SIGXCPU"
_HELD = [int(getattr(signal, name)) for name in _NAMES.split() if hasattr(signal, name)]


class HeldSignals:
    """A context that delays Python's signal handlers until its end, when the step is complete.

    So one may save the trainer, or raise, with nothing lost. A second Ctrl-C does not wait.
    """

    def __enter__(self) -> None:
        self._waiting: dict[int, Any] = {}
        self._handlers: dict[int, Any] = {}
        if threading.current_thread() is threading.main_thread():
            for number in _HELD:
                if callable(handler := _signal.getsignal(number)):
                    self._handlers[number] = handler
                    _signal.signal(number, self._hold)

    def __exit__(self, *_: object) -> None:
        for number, handler in self._handlers.items():
            _signal.signal(number, handler)
        for number, frame in self._waiting.items():
            self._handlers[number](number, frame)

    def _hold(self, number: int, frame: FrameType | None) -> None:
        if number == signal.SIGINT and number in self._waiting:
            del self._waiting[number]
            self._handlers[number](number, frame)
        else:
            self._waiting[number] = frame
