"""The library's exception, and helpers that word its messages."""

import os
import sys
import warnings
from collections.abc import Iterable, Sequence

_LIBRARIES = ("treefreeze", "jax", "jaxtyping", "beartype", "equinox", "optax")


class SelectionError(ValueError):
    """A spec does not fit the tree that it was applied to, or selects nothing to train."""

    __module__ = "treefreeze"


def printable(text: str) -> str:
    """The text with its line breaks and terminal escapes written as escape sequences."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


def quoted(name: str) -> str:
    """A leaf's name as messages show it. The root has no name."""
    return f'"{printable(name)}"' if name else "the root"


def listed(items: Sequence[str], limit: int = 5) -> str:
    """The first few items, and how many are left out."""
    more = f" and {len(items) - limit:,} more" if len(items) > limit else ""
    return ", ".join(items[:limit]) + more


def quoted_list(names: Iterable[str], limit: int = 5) -> str:
    """The first few of some leaves' names, and how many are left out."""
    return listed(list(map(quoted, names)), limit)


def warn(message: str, category: type[Warning] = UserWarning) -> None:
    """Warn at the line of the user's code that led here."""
    modules = filter(None, map(sys.modules.get, _LIBRARIES))
    folders = tuple(folder + os.sep for module in modules for folder in module.__path__)
    frame, level = sys._getframe(), 1
    while frame.f_back and frame.f_code.co_filename.startswith((*folders, "<@beartype")):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, category, stacklevel=level)
