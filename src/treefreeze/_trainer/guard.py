"""Refusing a step that would make a finite value non-finite, and saying so."""

import collections
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool

from treefreeze._elements.bits import sharded_like
from treefreeze._errors import listed, warn
from treefreeze._jaxprs.replay import Replay
from treefreeze._trainer.bundles import Bundling
from treefreeze._trees.leaves import is_inexact_array

# With more elements than this, it is cheaper to compute an update twice than to keep a copy.
_LARGE = 2**18


class Watch(NamedTuple):
    """An array that must stay finite.

    Attributes:
        name: What a message calls it. A moment has its parameter's name.
        dtype: A dtype of less range in which it must be finite too, as for a master of float16.
    """

    name: str
    dtype: Any = None


@jax.tree_util.register_static
class Legend:
    """What the flags of a step stand for. The first says whether any other is set."""

    def __init__(self, names: Sequence[str], sizes: Sequence[int]) -> None:
        self._names, self._ends = names, np.cumsum(sizes)

    def culprits(self, flags: np.ndarray) -> list[str]:
        found = np.searchsorted(self._ends, np.flatnonzero(flags[1:]), side="right")
        return list(dict.fromkeys(self._names[i] for i in np.unique(found)))


def bundling_for(arrays: Sequence[Any], watches: Sequence[Watch | None], allowed: bool) -> Bundling:
    """Bundles are checked whole, so they hold only arrays that are watched in the plain way."""
    plain = (
        bool(w) and not w.dtype and is_inexact_array(x)
        for x, w in zip(arrays, watches, strict=True)
    )
    return Bundling.of(arrays, [allowed and flag for flag in plain])


def guarded(
    advance: Callable[[list[Any]], list[Any]],
    stored: list[Any],
    bundling: Bundling,
    others: Sequence[tuple[Any, Any]],
    watches: Sequence[Watch | None],
    may_bundle: bool,
) -> tuple[list[Any], Bundling, list[Any], Bool[Array, " flags"], Legend]:
    """What `advance` makes of the stored arrays; or those, if it would spoil one.

    `others` are more arrays to guard, each with its next value. Their watches come last.

    Returns:
        The next stored arrays, their bundling, the next of the others, and flags for what would
        have been spoilt, with their legend.
    """
    old = bundling.fetch(stored)
    replay = Replay(advance, old) if sum(array.size for array in old) > _LARGE else None
    new = (replay or advance)(old)
    retyped = [a.dtype != b.dtype for a, b in zip(old, new, strict=True)]
    if any(retyped):  # An optimiser may widen its state on the first step, as may a loss.
        bundling = bundling_for(new, watches[: len(new)], may_bundle)
        triples = zip(old, new, retyped, strict=True)
        stored = bundling.store([a.astype(b.dtype) if cast else a for a, b, cast in triples])

    def stored_like_the_old(arrays: list[Any]) -> list[Any]:
        return list(map(sharded_like, stored, bundling.store(arrays)))

    proposed = stored_like_the_old(new)
    others = [(a if a.dtype == b.dtype else a.astype(b.dtype), b) for a, b in others]
    flags, legend = _check(stored, proposed, bundling, others, watches)
    if replay and replay.is_cheap and not any(retyped):
        # XLA keeps nothing of the first pass but its flags. The second is a loop of one turn or
        # none because, unlike a `cond`, that writes in place.
        _, stored = lax.while_loop(
            lambda turn: turn[0],
            lambda turn: (False, stored_like_the_old(replay(bundling.fetch(turn[1])))),
            (~flags[0], stored),
        )
    else:
        stored = [jnp.where(flags[0], a, b) for a, b in zip(stored, proposed, strict=True)]
    return stored, bundling, [jnp.where(flags[0], *pair) for pair in others], flags, legend


def _check(
    old: list[Any], new: list[Any], bundling: Bundling, others: Any, watches: Sequence[Any]
) -> tuple[Bool[Array, " flags"], Legend]:
    # A parameter and its moments are checked together, so that XLA reads each of them once.
    spoilt: dict[Any, Any] = {}
    loose = zip(bundling.loose, zip(old, new, strict=True), strict=False)
    for position, (before, after) in (*loose, *enumerate(others, len(bundling.shapes))):
        if (watch := watches[position]) and is_inexact_array(after):
            key, mask = (watch.name, after.shape), _spoilt(before, after, watch.dtype)
            spoilt[key] = spoilt[key] | sharded_like(spoilt[key], mask) if key in spoilt else mask
    names, sizes = [name for name, _ in spoilt], [1] * len(spoilt)
    flags = list(map(_any, spoilt.values()))
    for i, bundle in enumerate(bundling.bundles, len(bundling.loose)):
        flags.append(_spoilt(old[i], new[i]))
        names += [watches[position].name for position in bundle]
        sizes += [math.prod(bundling.shapes[position]) for position in bundle]
    flags = jnp.concatenate(flags)
    return jnp.concatenate([_any(flags), flags]), Legend(names, sizes)


def _any(mask: Bool[Array, "..."]) -> Bool[Array, " 1"]:
    # A CPU reduces bytes faster than booleans.
    return (jnp.max(mask.astype(jnp.uint8), initial=0) > 0)[None]


def _spoilt(old: Any, new: Any, dtype: Any = None) -> Bool[Array, "..."]:
    if dtype:
        largest = float(jnp.finfo(dtype).max)
        return (abs(old) <= largest) & ~(abs(new) <= largest)
    return jnp.isfinite(old) & ~jnp.isfinite(new)


class Monitor:
    """Reads each step's flags once the device has them.

    Attributes:
        refusals: How many refused steps it has learnt of.
    """

    def __init__(self) -> None:
        self.refusals = 0
        self._pending: collections.deque[tuple[int, Any, Legend]] = collections.deque()

    def add(self, step: int, flags: Any, legend: Legend) -> None:
        self._pending.append((step, flags, legend))

    def forget(self) -> None:
        self._pending.clear()

    def read(self, *, wait: bool) -> str | None:
        """Count the refused steps among those that have finished, and describe the first."""
        message, pending = None, self._pending
        while pending and (wait or pending[0][1].is_ready()):
            step, flags, legend = pending.popleft()
            with jax.transfer_guard_device_to_host("allow"):
                flags = np.asarray(flags)
            if flags[0]:
                self.refusals += 1
                message = message or _refusal(step, legend.culprits(flags))
        return message


def _refusal(step: int, culprits: list[str]) -> str:
    return (
        f"After {step - 1} steps, step {step} was not applied: it would have put NaN or infinity "
        f"into {listed(culprits)}, or the optimiser's moments for that. The trainer holds the last "
        "finite model. To find the cause, print treefreeze.diagnose(loss, trainer.model, *batch, "
        "trainable=trainer.selection) for that batch. To skip such steps and go on, wrap the "
        "optimiser in optax.apply_if_finite."
    )


def report(message: str | None) -> None:
    if message:
        warn(message, RuntimeWarning)
