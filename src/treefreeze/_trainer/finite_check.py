"""Refusing a step that would make a finite value non-finite, and saying so."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Bool

from treefreeze._errors import listed
from treefreeze._jaxpr.replay import Replay
from treefreeze._regions.arrays import sharded_like
from treefreeze._trainer.bundles import Bundling
from treefreeze._tree.leaves import in_dtype_of, is_inexact_array
from treefreeze._types import ListFunction, Operand, Operands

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


def commit(
    advance: ListFunction,
    stored: list[Array],
    bundling: Bundling,
    anchors: list[Array],
    others: Sequence[tuple[Operand, Operand]],
    checks: Sequence[FiniteCheck | None],
) -> tuple[list[Array], Bundling | None, Operands, Bool[Array, " flags"], FlagNames]:
    """Apply the update `advance`, unless it fails one of the `checks`, which may be empty.

    `others` are more arrays to check, each with its next value. Their `checks` come last.

    Returns:
        The next stored arrays; their bundling, or `None` if they are plain because a dtype has
        changed; the next of the others; and flags for what failed, with their names.
    """
    plain = bundling.fetch(stored, anchors)
    replay = Replay(advance, plain)
    # An optimiser may widen its state on the first step, as may a loss.
    kept = bundling if replay.dtypes == [array.dtype for array in plain] else None
    if kept is None:
        stored, bundling = plain, Bundling(bundling.shapes)

    def advanced(stored: list[Array]) -> list[Array]:
        vectors = dict(zip(bundling.bundles, stored[len(bundling.loose) :], strict=True))
        joiner = replay.joiner(bundling.fetch(stored, anchors), vectors)
        new = [*map(joiner.result, bundling.loose), *map(joiner.joined, bundling.bundles)]
        return list(map(sharded_like, stored, new))

    proposed = advanced(stored)
    if not checks:
        return proposed, kept, [new for _, new in others], jnp.zeros(1, bool), FlagNames([], [])
    stored = list(map(in_dtype_of, proposed, stored))
    others = [(in_dtype_of(new, old), new) for old, new in others]
    flags, flag_names = _check(stored, proposed, bundling, others, checks)
    if kept and sum(array.size for array in plain) > _LARGE and replay.is_cheap:
        # XLA keeps nothing of the first pass but its flags. The second is a loop of one turn or
        # none because, unlike a `cond`, that writes in place.
        _, stored = lax.while_loop(
            lambda turn: turn[0],
            lambda turn: (jnp.bool_(False), advanced(turn[1])),
            (~flags[0], stored),
        )
    else:
        stored = [jnp.where(flags[0], a, b) for a, b in zip(stored, proposed, strict=True)]
    return stored, kept, [jnp.where(flags[0], *pair) for pair in others], flags, flag_names


def any_became_nonfinite(old: Operands, new: Operands) -> Bool[Array, ""]:
    pairs = ((a, b) for a, b in zip(old, new, strict=True) if is_inexact_array(b))
    return jnp.concatenate([_any(_became_nonfinite(a, b)) for a, b in pairs]).any()


def _check(
    old: list[Array],
    new: list[Array],
    bundling: Bundling,
    others: Sequence[tuple[Operand, Operand]],
    checks: Sequence[Any],
) -> tuple[Bool[Array, " flags"], FlagNames]:
    """Flags for what became non-finite: one for each loose array, or element of a bundle."""
    singles = (*bundling.loose, *range(len(bundling.shapes), len(checks)))
    pairs: list[Any] = list(zip(old, new, strict=True))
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


def _became_nonfinite(
    old: Operand, new: Operand, dtype: DTypeLike | None = None
) -> Bool[Array, "..."]:
    if dtype:
        largest = float(jnp.finfo(dtype).max)
        return (abs(old) <= largest) & ~(abs(new) <= largest)
    return jnp.isfinite(old) & ~jnp.isfinite(new)


class Flags(NamedTuple):
    """Whether a step was refused, and why. The device may not have finished it yet."""

    step: int
    values: Any
    names: FlagNames

    def is_ready(self) -> bool:
        return self.values.is_ready()

    def is_refusal(self) -> bool:
        return bool(self._on_host()[0])

    def message(self) -> str:
        return (
            f"After {self.step - 1} steps, step {self.step} was not applied: it would have put NaN "
            f"or infinity into {listed(self.names.culprits(self._on_host()))}, or the optimiser's "
            "moments for that. The trainer holds the last finite model. To find the cause, print "
            "treefreeze.diagnose(loss, trainer.model, *batch, trainable=trainer.selection) for "
            "that batch. To skip such steps and go on, wrap the whole optimiser in "
            "optax.apply_if_finite."
        )

    def _on_host(self) -> np.ndarray:
        with jax.transfer_guard_device_to_host("allow"):
            return np.asarray(self.values)
