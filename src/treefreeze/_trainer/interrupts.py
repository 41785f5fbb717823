"""Holding signals back while a step has the trainer's buffers."""

# The `signal` module wraps these functions in enum look-ups, which would cost a small step as much
# again as all the rest.
import _signal  # pyright: ignore[reportMissingImports]
import contextlib
import signal
import threading
from types import FrameType
from typing import Any

_NAMES = "SIGINT SIGTERM SIGHUP SIGUSR1 SIGUSR2 SIGALRM SIGVTALRM SIGPROF SIGXCPU"
_HELD = [int(getattr(signal, name)) for name in _NAMES.split() if hasattr(signal, name)]


class HeldSignals:
    """A context that delays Python's signal handlers until its end, when the step is complete.

    So one may save the trainer, or raise, with nothing lost. A second Ctrl-C does not wait.

    Handlers are swapped one by one, and any of the user's that is in place may raise meanwhile.
    """

    def __enter__(self) -> None:
        self._waiting: dict[int, FrameType | None] = {}
        self._handlers: dict[int, Any] = {}
        self._is_holding = True
        if threading.current_thread() is threading.main_thread():
            self._handlers = {n: own for n in _HELD if callable(own := _signal.getsignal(n))}
            try:
                _install(dict.fromkeys(self._handlers, self._hold))
            except BaseException:
                self.__exit__()
                raise

    def __exit__(self, *_: object) -> None:
        try:
            self._release()
        finally:
            if self._waiting:
                with contextlib.ExitStack() as stack:  # Each runs, even if an earlier one raises.
                    while self._waiting:
                        number, frame = self._waiting.popitem()
                        stack.callback(self._handlers[number], number, frame)

    def _release(self) -> None:
        try:
            _install(self._handlers)
        except BaseException:
            self._is_holding = False  # So no signal is swallowed, even if this is cut short too.
            self._release()
            raise

    def _hold(self, number: int, frame: FrameType | None) -> None:
        if not self._is_holding:
            self._handlers[number](number, frame)
        elif number == signal.SIGINT and number in self._waiting:
            del self._waiting[number]
            self._release()
            self._handlers[number](number, frame)
        else:
            self._waiting[number] = frame


def _install(handlers: dict[int, Any]) -> None:
    # In Python 3.13.0, what a handler raises in a loop escapes a `try` of the same function.
    for number, handler in handlers.items():
        _signal.signal(number, handler)
