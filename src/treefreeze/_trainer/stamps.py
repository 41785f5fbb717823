"""Telling whether a `Precomputed` was made from a trainer's present frozen values."""

import weakref
from collections.abc import Callable, Container
from typing import Any

import jax

from treefreeze._errors import quoted_list
from treefreeze._precompute.precompute import Precomputed
from treefreeze._split.layout import Layout
from treefreeze._trainer.fingerprints import checksum
from treefreeze._tree.leaves import is_array, is_key

# A token for the static leaves; and by position, the checksums of each leaf's frozen elements.
Stamp = tuple[object, tuple[tuple[int, tuple[str, ...]], ...]]


class Stamps:
    """Stamps what a trainer precomputes, and checks it. It reads each frozen array only once.

    Attributes:
        statics: It is replaced whenever a static leaf may have changed in place.
    """

    def __init__(self) -> None:
        self.statics: object = None
        # By position: the leaf, the leaves that trained then, and its checksums.
        self._known: dict[int, tuple[weakref.ref[Any], object, tuple[str, ...]]] = {}
        self._last: tuple[Any, ...] = (lambda: None, None, None)

    def of(self, layout: Layout, changing: Container[int]) -> Stamp:
        """The stamp of all that is frozen, but for the leaves that a step replaces."""
        picks, found = layout.changing(adapted=False), []
        for position, leaf in enumerate(layout.kept):
            if position in changing or not (is_array(leaf) or position in layout.codes):
                continue
            was, trained, sums = self._known.get(position, (lambda: None, None, ()))
            if was() is not leaf or trained is not layout.trained:
                arrays = (jax.random.key_data(x) if is_key(x) else x for x in jax.tree.leaves(leaf))
                sums = tuple(checksum(array, picks.get(position, False)) for array in arrays)
                if getattr(type(leaf), "__weakrefoffset__", 0):  # as all but NumPy's scalars have
                    self._known[position] = weakref.ref(leaf), layout.trained, sums
            found.append((position, sums))
        return self.statics, tuple(found)

    def checked(self, layout: Layout, fun: Callable[..., Any], cached: Precomputed) -> Precomputed:
        """`cached`, if it is up to date. It loses its stamp, so that a new one compiles nothing."""
        (was, own, seen), given = self._last, (cached._stamp, cached._fun)
        if was() is not layout or own is not fun or seen != given:
            cached._check_function(fun)  # In the step, any arrays in it have no values.
            self._check(layout, cached)
            self._last = weakref.ref(layout), fun, given
        return cached._stamped(None)

    def _check(self, layout: Layout, cached: Precomputed) -> None:
        stamp: Any = cached._stamp
        if stamp is None:
            raise ValueError(
                "A trainer cannot tell which frozen values this Precomputed was made from.\n  "
                "Make it with trainer.precompute(*batch), and not with treefreeze.precompute."
            )
        if (own := self.of(layout, cached._origin.changing)) == stamp:
            return
        odd = sorted({position for position, _ in {*own[1]} ^ {*stamp[1]}})
        names = quoted_list(layout.names[p] for p in odd if p < len(layout.names))
        raise ValueError(
            "This Precomputed is stale, or is for another model: what is frozen"
            f"{f' in {names}' if names else ''} differs from when it was made, as it may after "
            "`reselect`, `replace` or `restore`.\n  Call trainer.precompute(*batch) again."
        )
