"""Holding Ctrl-C back while a step has the trainer's buffers."""

# The `signal` module wraps these functions in enum look-ups that would cost a small step a tenth.
import _signal  # pyright: ignore[reportMissingImports]
import threading
from typing import Any


class HeldInterrupt:
    """Within this context the first Ctrl-C waits for its end. A second one goes through."""

    def __init__(self) -> None:
        self._held: Any = None
        self._handler: Any = None

    def __enter__(self) -> None:
        handler = _signal.getsignal(_signal.SIGINT)
        if callable(handler) and threading.current_thread() is threading.main_thread():
            self._handler = handler
            _signal.signal(_signal.SIGINT, self._hold)

    def __exit__(self, *_: Any) -> None:
        if self._handler is not None:
            _signal.signal(_signal.SIGINT, self._handler)
            if self._held is not None:
                self._handler(*self._held)

    def _hold(self, *details: Any) -> None:
        if self._held is None:
            self._held = details
        else:
            self._held = None
            self._handler(*details)
