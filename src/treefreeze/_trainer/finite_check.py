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

from treefreeze._errors import listed, warn
from treefreeze._jaxpr.replay import Replay
from treefreeze._regions.arrays import sharded_like
from treefreeze._trainer.bundles import Bundling
from treefreeze._tree.leaves import is_inexact_array

# With more elements than this, it is cheaper to compute an update twice than to keep a copy.
_LARGE = 2**18


class Watch(NamedTuple):
    """An array that must stay finite.

    Attributes:
        name: What a message calls it. A moment has its parameter's name.
        kind: Equal for arrays that are likely to be updated alike, and so are bundled together.
        dtype: A dtype of less range in which it must be finite too, as for a master of float16.
    """

    name: str
    kind: Any = None
    dtype: Any = None


@jax.tree_util.register_static
class Legend:
    """What the flags of a step stand for. The first says whether any other is set."""

    def __init__(self, names: Sequence[str], sizes: Sequence[int]) -> None:
        self._names, self._ends = names, np.cumsum(sizes)

    def culprits(self, flags: np.ndarray) -> list[str]:
        found = np.searchsorted(self._ends, np.flatnonzero(flags[1:]), side="right")
        return list(dict.fromkeys(self._names[int(i)] for i in np.unique(found)))


def bundling_for(arrays: Sequence[Any], watches: Sequence[Watch | None], allowed: bool) -> Bundling:
    """Bundles are checked whole, so they hold only arrays that are watched in the plain way."""
    kinds = [
        watch.kind if allowed and watch and not watch.dtype and is_inexact_array(array) else None
        for array, watch in zip(arrays, watches, strict=True)
    ]
    return Bundling.of(arrays, kinds)


def guarded(
    advance: Callable[[list[Any]], list[Any]],
    stored: list[Any],
    bundling: Bundling,
    anchors: list[Any],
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
    old, replay = bundling.fetch(stored, anchors), None
    is_large = sum(array.size for array in old) > _LARGE
    if is_large or bundling.bundles:
        replay = Replay(advance, old)
        replay = replay if replay.dtypes == [array.dtype for array in old] else None

    def replayed(replay: Replay, stored: list[Any]) -> list[Any]:
        vectors = dict(zip(bundling.bundles, stored[len(bundling.loose) :], strict=True))
        joiner = replay.joiner(bundling.fetch(stored, anchors), vectors)
        new = [*map(joiner.result, bundling.loose), *map(joiner.joined, bundling.bundles)]
        return list(map(sharded_like, stored, new))

    if replay:
        proposed = replayed(replay, stored)
    else:  # An optimiser may widen its state on the first step, as may a loss.
        new = advance(old)
        bundling = bundling_for(new, watches[: len(new)], may_bundle)
        stored = bundling.store(list(map(_in_dtype_of, new, old)))
        proposed = list(map(sharded_like, stored, bundling.store(new)))
    others = [(_in_dtype_of(after, before), after) for before, after in others]
    flags, legend = _check(stored, proposed, bundling, others, watches)
    if is_large and replay and replay.is_cheap:
        # XLA keeps nothing of the first pass but its flags. The second is a loop of one turn or
        # none because, unlike a `cond`, that writes in place.
        _, stored = lax.while_loop(
            lambda turn: turn[0],
            lambda turn: (jnp.bool_(False), replayed(replay, turn[1])),
            (~flags[0], stored),
        )
    else:
        stored = [jnp.where(flags[0], a, b) for a, b in zip(stored, proposed, strict=True)]
    return stored, bundling, [jnp.where(flags[0], *pair) for pair in others], flags, legend


def _in_dtype_of(model: Any, array: Any) -> Any:
    return array if array.dtype == model.dtype else array.astype(model.dtype)


def _check(
    old: list[Any], new: list[Any], bundling: Bundling, others: Any, watches: Sequence[Any]
) -> tuple[Bool[Array, " flags"], Legend]:
    """A flag for each loose array, and for each element of a bundle."""
    singles = (*bundling.loose, *range(len(bundling.shapes), len(watches)))
    pairs = list(zip(old, new, strict=True))
    pairs[len(bundling.loose) : len(bundling.loose)] = others
    # A parameter and its moments are checked together, so that XLA reads each of them once.
    spoilt: dict[Any, Any] = {}
    for positions, (before, after) in zip([*zip(singles), *bundling.bundles], pairs, strict=True):
        if (watch := watches[positions[0]]) and is_inexact_array(after):
            shapes = [bundling.shapes[p] for p in positions] if positions[1:] else [after.shape]
            key = tuple(
                (watches[p].name, shape) for p, shape in zip(positions, shapes, strict=True)
            )
            mask = _spoilt(before, after, watch.dtype)
            spoilt[key] = spoilt[key] | sharded_like(spoilt[key], mask) if key in spoilt else mask
    flags = jnp.concatenate([mask if key[1:] else _any(mask) for key, mask in spoilt.items()])
    names = [name for key in spoilt for name, _ in key]
    sizes = [math.prod(shape) if key[1:] else 1 for key in spoilt for _, shape in key]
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
