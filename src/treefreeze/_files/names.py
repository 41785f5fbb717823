"""The names that leaves have in a file."""

import collections
import difflib
from collections.abc import Container, Iterable, Sequence

from treefreeze._errors import quoted
from treefreeze._trees.flatten import key_value
from treefreeze._trees.outline import Outline, segments


def file_names(outline: Outline) -> list[str]:
    """A different name for each leaf: its own, or if two share that, its keys spelt out."""
    counts = collections.Counter(outline.names)
    names = list(outline.names)
    if len(counts) < len(names):
        taken = set(names)
        for position, spelt in enumerate(_spelt_out(outline)):
            if counts[names[position]] > 1:
                names[position] = unused(spelt, taken)
                taken.add(names[position])
    return names


def unused(name: str, taken: Container[str]) -> str:
    while name in taken:
        name += "#"
    return name


def match(outline: Outline, stored: Iterable[str]) -> dict[str, list[int]]:
    """The positions of the leaves that each stored name can mean. Only one is a match."""
    exact = {name: [position] for position, name in enumerate(file_names(outline))}
    found = {name: exact.get(name, []) for name in stored}
    if all(found.values()):
        return found
    loose = collections.defaultdict(list)
    for position, (name, spelt) in enumerate(zip(outline.names, _spelt_out(outline), strict=True)):
        for key in {tuple(segments(name)), tuple(segments(spelt))}:
            loose[key].append(position)
    return {name: at or loose.get(tuple(segments(name)), []) for name, at in found.items()}


def with_hint(name: str, candidates: Sequence[str]) -> str:
    """A quoted name, and the candidate that it may be a slip for."""
    nested = (c for c in candidates if c.endswith(f".{name}") or name.endswith(f".{c}"))
    # difflib takes seconds on 100,000 names.
    near = next(nested, None) or next(iter(difflib.get_close_matches(name, candidates[:2000])), "")
    return quoted(name) + (f" (nearest: {quoted(near)})" if near else "")


def _spelt_out(outline: Outline) -> list[str]:
    """Each leaf's keys as subscripts, such as `['layers'][0]`."""
    result, stack = [], [(outline.root, "")]
    while stack:
        node, spelt = stack.pop()
        if node.label is not None:
            spelt += f"[{key_value(node.key)!r}]"
        if node.children is None:
            result.append(spelt)
        else:
            stack.extend((child, spelt) for child in reversed(node.children))
    return result
