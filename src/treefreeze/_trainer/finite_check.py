"""Refusing a step that would make a finite value non-finite, and saying so."""

import collections
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Bool

from treefreeze._errors import listed, warn
from treefreeze._jaxpr.replay import Replay
from treefreeze._regions.arrays import sharded_like
from treefreeze._trainer.bundles import Bundling
from treefreeze._tree.leaves import is_inexact_array
from treefreeze._types import ListFunction

# With more elements than this, it is cheaper to compute an update twice than to keep a copy.
_LARGE = 2**18


class FiniteCheck(NamedTuple):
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
class FlagNames:
    """The names of the arrays behind a step's flags. The first flag is set if any other is."""

    def __init__(self, names: Sequence[str], sizes: Sequence[int]) -> None:
        self._names, self._ends = names, np.cumsum(sizes)

    def culprits(self, flags: np.ndarray) -> list[str]:
        found = np.searchsorted(self._ends, np.flatnonzero(flags[1:]), side="right")
        return list(dict.fromkeys(self._names[int(i)] for i in np.unique(found)))


def bundling_for(
    arrays: Sequence[Array], checks: Sequence[FiniteCheck | None], allowed: bool
) -> Bundling:
    """Choose bundles. Each is checked whole, so it holds only arrays with the plain check."""
    kinds = [
        check.kind if allowed and check and not check.dtype and is_inexact_array(array) else None
        for array, check in zip(arrays, checks, strict=True)
    ]
    return Bundling.of(arrays, kinds)


def commit_if_finite(
    advance: ListFunction,
    stored: list[Array],
    bundling: Bundling,
    anchors: list[Array],
    others: Sequence[tuple[Array, Array]],
    checks: Sequence[FiniteCheck | None],
    may_bundle: bool,
) -> tuple[list[Array], Bundling, list[Array], Bool[Array, " flags"], FlagNames]:
    """Apply the update `advance`, unless it makes a finite value non-finite.

    `others` are more arrays to check, each with its next value. Their `checks` come last.

    Returns:
        The next stored arrays, their bundling, the next of the others, and flags for what would
        have become non-finite, with their names.
    """
    old, replay = bundling.fetch(stored, anchors), None
    is_large = sum(array.size for array in old) > _LARGE
    if is_large or bundling.bundles:
        replay = Replay(advance, old)
        replay = replay if replay.dtypes == [array.dtype for array in old] else None

    def replayed(replay: Replay, stored: list[Array]) -> list[Array]:
        vectors = dict(zip(bundling.bundles, stored[len(bundling.loose) :], strict=True))
        joiner = replay.joiner(bundling.fetch(stored, anchors), vectors)
        new = [*map(joiner.result, bundling.loose), *map(joiner.joined, bundling.bundles)]
        return list(map(sharded_like, stored, new))

    if replay:
        proposed = replayed(replay, stored)
    else:  # An optimiser may widen its state on the first step, as may a loss.
        new = advance(old)
        bundling = bundling_for(new, checks[: len(new)], may_bundle)
        stored = bundling.store(list(map(_in_dtype_of, new, old)))
        proposed = list(map(sharded_like, stored, bundling.store(new)))
    others = [(_in_dtype_of(after, before), after) for before, after in others]
    flags, flag_names = _check(stored, proposed, bundling, others, checks)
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
    return stored, bundling, [jnp.where(flags[0], *pair) for pair in others], flags, flag_names


def _in_dtype_of(model: Array, array: Array) -> Array:
    return array if array.dtype == model.dtype else array.astype(model.dtype)


def _check(
    old: list[Array],
    new: list[Array],
    bundling: Bundling,
    others: Sequence[tuple[Array, Array]],
    checks: Sequence[Any],
) -> tuple[Bool[Array, " flags"], FlagNames]:
    """Flags for what became non-finite: one for each loose array, or element of a bundle."""
    singles = (*bundling.loose, *range(len(bundling.shapes), len(checks)))
    pairs = list(zip(old, new, strict=True))
    pairs[len(bundling.loose) : len(bundling.loose)] = others
    # A parameter and its moments are checked together, so that XLA reads each of them once.
    masks: dict[Any, Any] = {}
    for positions, (before, after) in zip([*zip(singles), *bundling.bundles], pairs, strict=True):
        if (check := checks[positions[0]]) and is_inexact_array(after):
            shapes = [bundling.shapes[p] for p in positions] if positions[1:] else [after.shape]
            key = tuple((checks[p].name, shape) for p, shape in zip(positions, shapes, strict=True))
            mask = _became_nonfinite(before, after, check.dtype)
            masks[key] = masks[key] | sharded_like(masks[key], mask) if key in masks else mask
    flags = jnp.concatenate([mask if key[1:] else _any(mask) for key, mask in masks.items()])
    names = [name for key in masks for name, _ in key]
    sizes = [math.prod(shape) if key[1:] else 1 for key in masks for _, shape in key]
    return jnp.concatenate([_any(flags), flags]), FlagNames(names, sizes)


def _any(mask: Bool[Array, "..."]) -> Bool[Array, " 1"]:
    # A CPU reduces bytes faster than booleans.
    return (jnp.max(mask.astype(jnp.uint8), initial=0) > 0)[None]


def _became_nonfinite(old: Array, new: Array, dtype: DTypeLike | None = None) -> Bool[Array, "..."]:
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
        self._pending: collections.deque[tuple[int, Any, FlagNames]] = collections.deque()

    def add(self, step: int, flags: Array, flag_names: FlagNames) -> None:
        self._pending.append((step, flags, flag_names))

    def forget(self) -> None:
        self._pending.clear()

    def read(self, *, wait: bool) -> str | None:
        """Count the refused steps among those that have finished, and describe the first."""
        message, pending = None, self._pending
        while pending and (wait or pending[0][1].is_ready()):
            step, flags, flag_names = pending.popleft()
            with jax.transfer_guard_device_to_host("allow"):
                flags = np.asarray(flags)
            if flags[0]:
                self.refusals += 1
                message = message or _refusal(step, flag_names.culprits(flags))
        return message


def _refusal(step: int, culprits: list[str]) -> str:
    return (
        f"After {step - 1} steps, step {step} was not applied: it would have put NaN or infinity "
        f"into {listed(culprits)}, or the optimiser's moments for that. The trainer holds the last "
        "finite model. To find the cause, print treefreeze.diagnose(loss, trainer.model, *batch, "
        "trainable=trainer.selection) for that batch. To skip such steps and go on, wrap the "
        "optimiser in optax.apply_if_finite."
    )


def warn_of_refusal(message: str | None) -> None:
    if message:
        warn(message, RuntimeWarning)
