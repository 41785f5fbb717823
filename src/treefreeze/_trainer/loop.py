"""The loop of `Trainer.fit`: batches in, losses out, and the device never kept waiting."""

import collections
import contextlib
import inspect
import itertools
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from treefreeze._reports.progress import Report, progress_display
from treefreeze._trainer.run import Run

_SECONDS_BETWEEN_REPORTS = 0.1


def fit(
    current: Callable[[], Run], batches: Any, steps: int | None, progress: bool
) -> Float[Array, " steps"]:
    """Step through the batches. The run is asked for anew each time: a generator may reselect."""
    total = _total(batches, steps)
    objective = current().setup.objective
    takes_one = _takes_one_argument(objective.of_batch)
    display = progress_display(total) if progress else contextlib.nullcontext(lambda *_: None)
    with display as report:
        losses = _Losses(report)
        for batch in itertools.islice(itertools.repeat(()) if batches is None else batches, steps):
            result = current().step((_arguments(batch, takes_one), {}))
            losses.add(result[0] if objective.has_aux else result)
        return losses.finish()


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


def _is_iterable(value: Any) -> bool:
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
    """Collects losses as the device finishes them."""

    def __init__(self, report: Report) -> None:
        self._report = report
        self._pending: collections.deque[Any] = collections.deque()
        self._chunks: list[np.ndarray] = []
        self._count = 0
        self._next_report = 0.0

    def add(self, loss: Any) -> None:
        self._pending.append(loss)
        if (now := time.monotonic()) >= self._next_report:
            self._next_report = now + _SECONDS_BETWEEN_REPORTS
            self._collect(list(self._ready()))

    def finish(self) -> Float[Array, " steps"]:
        self._collect(list(self._pending))
        return jnp.asarray(np.concatenate(self._chunks) if self._chunks else np.zeros(0))

    def _ready(self) -> Iterator[jax.Array]:
        while self._pending and self._pending[0].is_ready():
            yield self._pending.popleft()

    def _collect(self, losses: list[jax.Array]) -> None:
        if losses:
            self._chunks.append(np.array(jax.device_get(losses)))
            self._count += len(losses)
            self._report(self._count, float(self._chunks[-1][-1]))
