"""Turning whatever a user passes as a spec into one."""

import functools
import re
from collections.abc import Callable, Collection
from typing import Any, TypeAlias

import jax
import numpy as np

from treefreeze._errors import SelectionError, quoted
from treefreeze._specs.elements import mask
from treefreeze._specs.locators import At, Path, path
from treefreeze._specs.predicates import leaf
from treefreeze._specs.prefix import Branch, Prefix
from treefreeze._specs.spec import Constant, Spec
from treefreeze._trees.flatten import PyTree, children, key_value
from treefreeze._trees.leaves import describe, is_array
from treefreeze._trees.outline import Outline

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

_PATTERNS = (str, re.Pattern)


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
