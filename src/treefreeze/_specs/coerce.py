"""Turning whatever a user passes as a spec into one, be it a string, a mask or a prefix tree."""

import bisect
import dataclasses
import functools
import re
from collections.abc import Callable, Collection, Iterator
from typing import Any, TypeAlias

import jax
import numpy as np

from treefreeze._errors import SelectionError, quoted
from treefreeze._regions.picks import Draft
from treefreeze._specs.elements import mask
from treefreeze._specs.locators import At, Path, path
from treefreeze._specs.order import Index
from treefreeze._specs.predicates import leaf
from treefreeze._specs.spec import Constant, Query, Spec
from treefreeze._tree.flatten import children, key_value
from treefreeze._tree.leaves import describe, is_array
from treefreeze._tree.outline import Mismatch, Node, Outline
from treefreeze._types import PyTree

_PATTERNS = (str, re.Pattern)


@dataclasses.dataclass(frozen=True)
class Branch:
    """A container in a prefix tree."""

    kind: type
    keys: tuple[Any, ...]


@dataclasses.dataclass(frozen=True, repr=False)
class Prefix(Spec):
    """A prefix tree, as its containers and specs in the order of a walk from the root.

    Unlike JAX's own tree structure, this ignores static fields and the type of a mapping.
    """

    entries: tuple[Branch | Spec, ...]

    def _pair_with(self, root: Node) -> Iterator[tuple[Branch | Spec, Node]]:
        """Each entry, with the node of the tree that it stands for."""
        stack = [root]
        for entry in self.entries:
            node = stack.pop()
            if isinstance(entry, Branch):
                try:
                    stack.extend(reversed(node.children_like(entry.kind, entry.keys)))
                except Mismatch as mismatch:
                    raise SelectionError(
                        f"A tree of specs must be a prefix of the tree, but {mismatch}.\n  Give "
                        "each key a spec (False selects nothing), or select by name with `path`. "
                        "To select several things, join their specs with |."
                    ) from None
            yield entry, node

    def _parts(self, query: Query) -> Iterator[tuple[Spec, slice, Query]]:
        """Each spec, with its share of `query.positions` and the question about those."""
        for entry, node in self._pair_with(query.scope or query.outline.root):
            if isinstance(entry, Spec):
                start = bisect.bisect_left(query.positions, node.start)
                stop = bisect.bisect_left(query.positions, node.stop)
                yield entry, slice(start, stop), query.about(query.positions[start:stop], node)

    def _pick(self, query: Query) -> list[Draft]:
        picks: list[Draft] = [False] * len(query.positions)
        for spec, share, question in self._parts(query):
            picks[share] = spec._pick(question)
        return picks

    def _indices(self, query: Query) -> Iterator[tuple[int, Index]]:
        for spec, _, question in self._parts(query):
            yield from spec._indices(question)

    def _terms(self, positive: bool = True) -> Iterator[tuple[Spec, bool]]:
        for entry in self.entries:
            if isinstance(entry, Spec):
                yield from entry._terms(positive)

    def __repr__(self) -> str:
        root = self.entries[0]
        count = sum(isinstance(entry, Spec) for entry in self.entries)
        return f"<{root.kind.__name__ if isinstance(root, Branch) else root} of {count} specs>"


SpecLike: TypeAlias = (
    Spec
    | bool
    | str
    | re.Pattern[str]
    | Collection[str | re.Pattern[str]]
    | Callable[[Any], Any]
    | np.ndarray
    | jax.Array
    | PyTree
)
"""Whatever may stand for a spec, as in `trainable=` and `frozen=`.

- A `Spec`, such as `path("head") & index[0]`, or a `Selection`.
- `True` for everything, or `False` for nothing.
- A glob or a compiled regular expression, or a list, tuple or set of them, as for `path`.
- A function from a leaf to a bool, as for `leaf`.
- A boolean array, as for `mask`.
- A tree that is a prefix of the model, with a bool, a function, a mask or a spec for each subtree.
  Since that can be of any registered class, a type checker accepts any value here.
"""


def as_spec(value: SpecLike) -> Spec:
    if isinstance(value, Spec):
        return value
    if isinstance(value, _PATTERNS):
        return path(value)
    if type(value) in (list, tuple, set, frozenset):
        items: Any = sorted(value, key=str) if isinstance(value, set | frozenset) else value
        if all(isinstance(item, _PATTERNS) for item in items):
            return path(*items)
    if value is None or _is_predicate(value) or children(value) is None:
        return _simple(value, "")
    return Prefix(
        tuple(
            _inside_prefix(node.value, node.name)
            if node.children is None
            else Branch(type(node.value), tuple(key_value(child.key) for child in node.children))
            for node in Outline(value, _is_predicate).root.walk()
        )
    )


Spec._coerce = staticmethod(as_spec)


def _is_predicate(value: Any) -> bool:
    """Whether this is a function that happens to be a pytree. A callable module is not."""
    return isinstance(value, functools.partial)


def _simple(value: Any, name: str) -> Spec:
    if isinstance(value, bool | np.bool_):
        return Constant(bool(value))
    if is_array(value):
        return mask(value)
    if callable(value) and not isinstance(value, type):
        return leaf(value)
    where = f" (at {quoted(name)} in a tree of specs)" if name else ""
    if isinstance(value, type):
        raise SelectionError(f"A class is not a spec{where}. Write instance({value.__name__}).")
    raise SelectionError(
        f"{describe(value)} is not a spec{where}. Use True, False, a path pattern, a predicate, a "
        "boolean array, or a spec such as index[...]; join several with |."
    )


def _inside_prefix(value: Any, name: str) -> Spec:
    spec = as_spec(value) if isinstance(value, (Spec, *_PATTERNS)) else _simple(value, name)
    for term, _ in spec._terms():
        if isinstance(term, Path | At):
            raise SelectionError(
                f"{term!r} stands at {quoted(name)} in a tree of specs, but it starts from the "
                'root. To select several things, join them with |, as in path("a") | path("b").'
            )
    return spec
