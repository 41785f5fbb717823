"""Things in a tree that are probably not what its owner means."""

import collections
from collections.abc import Iterator

import jax
import numpy as np

from treefreeze._errors import listed, quoted
from treefreeze._reports.census import Entry, percent
from treefreeze._trees import leaves
from treefreeze._trees.roles import Role, remedies

_MOST_REPEATS = 3


def notes(entries: list[Entry]) -> list[str]:
    return [*_masks(entries), *_repeated_arrays(entries), *_ties(entries), *_hidden(entries)]


def _masks(entries: list[Entry]) -> Iterator[str]:
    masks = [entry for entry in entries if entry.trainable and _looks_like_a_mask(entry)]
    if masks:
        count, total = (sum(entry.trainable for entry in some) for some in (masks, entries))
        yield (
            f"{percent(count, total)} of what trains ({count:,} elements) looks like attention "
            f"masks, not weights: {_names(masks)}. Weight decay wears a mask away, so add any "
            "to `frozen`."
        )


def _looks_like_a_mask(entry: Entry) -> bool:
    """Checkpoints of GPT-2 and its kin keep causal masks as floats, and call them biases."""
    leaf, shape = entry.leaf, leaves.shape_of(entry.leaf) or ()
    if (
        len(shape) < 2
        or not 1 < shape[-1] == shape[-2]
        or not entry.name.endswith(("bias", "mask"))
    ):
        return False
    if isinstance(leaf, np.ndarray) or (
        isinstance(leaf, jax.Array)
        and not leaves.is_traced(leaf)
        and not leaf.is_deleted()
        and leaf.is_fully_addressable
    ):
        values = np.asarray(leaf)
        return bool(0 < np.count_nonzero(values) == np.count_nonzero(values == 1) < values.size)
    return shape[:-2] == (1, 1)


def _repeated_arrays(entries: list[Entry]) -> Iterator[str]:
    places = collections.defaultdict(list)
    for entry in entries:
        if (entry.trainable or entry.frozen) and isinstance(entry.leaf, jax.Array | np.ndarray):
            places[id(entry.leaf)].append(quoted(entry.name))
    repeats = [names for names in places.values() if len(names) > 1]
    if repeats:
        shown = [listed(names, 3) for names in repeats[:_MOST_REPEATS]]
        more = len(repeats) - len(shown)
        yield (
            f"The same array stands at {'; another at '.join(shown)}"
            + (f"; and {more:,} other arrays are repeated too" if more else "")
            + ". JAX sees separate leaves, which drift apart in training. To tie them, pass "
            "via=tied(...), use equinox.nn.Shared, or keep one and use it twice."
        )


def _ties(entries: list[Entry]) -> Iterator[str]:
    if tied := [entry for entry in entries if entry.is_alias and entry.role is Role.PARAMETER]:
        yield (
            f"A tied variable is counted once, as split, ravel and Trainer train it: "
            f"{_names(tied)}. filter_grad and filter_optimizer see a leaf at each place; give "
            "them the state from nnx.split."
        )


def _hidden(entries: list[Entry]) -> Iterator[str]:
    if opaque := [entry for entry in entries if entry.role is Role.OPAQUE]:
        yield f"The arrays inside {_names(opaque)} cannot train. {remedies([Role.OPAQUE])[0]}"


def _names(entries: list[Entry]) -> str:
    return listed([quoted(entry.name) for entry in entries], 2)
