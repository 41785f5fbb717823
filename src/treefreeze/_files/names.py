"""The names that leaves have in a file."""

import collections
import difflib
import re
from collections.abc import Container, Iterable, Iterator, Sequence
from typing import Any

from treefreeze._errors import listed, quoted
from treefreeze._tree.flatten import key_value
from treefreeze._tree.outline import Outline, segments

Matches = dict[str, list[int]]

# What PyTorch models tie: a token table, an output layer, and the bias of BERT's.
_OFTEN_TIED = re.compile(
    r"(^|\.)((\w*emb\w*|wte|shared|lm_head)\.weight|(predictions|lm_head)\.bias)$"
)


def is_often_tied(stored: str) -> bool:
    return bool(_OFTEN_TIED.search(stored))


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


def current_names(outline: Outline) -> dict[str, str]:
    """A map from the file names of release 0.1 that changed, such as `kernel.value`, to today's."""
    if outline.former is None:
        return {}
    current = file_names(outline)
    taken = set(current)
    pairs = zip(file_names(outline.former), current, strict=True)
    return {former: name for former, name in pairs if former not in taken}


def renamed(stored: Iterable[str], rename: Any) -> dict[str, str]:
    """For each name that the user's `rename` gives, the stored name that it came from."""
    if rename is not None and not callable(rename):
        raise TypeError(
            f"`rename` must be a function, not a {type(rename).__name__}. For a table of names, "
            "pass lambda name: table.get(name, name)."
        )
    result: dict[str, str] = {}
    for old in stored:
        new = old if rename is None else rename(old)
        if new is None:
            continue
        if not isinstance(new, str):
            raise TypeError(f"`rename` must return a name or None, not {new!r} for {quoted(old)}.")
        if result.setdefault(new, old) != old:
            raise ValueError(
                f"`rename` turns both {quoted(result[new])} and {quoted(old)} into {quoted(new)}. "
                "Return None for the one to skip."
            )
    return result


def match(outline: Outline, stored: Iterable[str]) -> Matches:
    """For each stored name, the positions of the leaves that it can mean. Several are an error."""
    exact = {name: [position] for position, name in enumerate(file_names(outline))}
    found = {name: exact.get(name, []) for name in stored}
    if all(found.values()):
        return found
    loose = collections.defaultdict(list)
    for position, (name, spelt) in enumerate(zip(outline.names, _spelt_out(outline), strict=True)):
        for key in {tuple(segments(name)), tuple(segments(spelt))}:
            loose[key].append(position)
    found = {name: at or loose.get(tuple(segments(name)), []) for name, at in found.items()}
    if outline.former is not None:
        found |= match(outline.former, [name for name, at in found.items() if not at])
    return found


def ambiguous(matches: Matches) -> list[str]:
    """A line for an error, if some stored names mean several leaves."""
    shown = listed([quoted(name) for name, positions in matches.items() if len(positions) > 1])
    return [f"Several leaves answer to {shown}. Rename all but one."] if shown else []


def unknown(outline: Outline, matches: Matches) -> list[str]:
    """Lines for an error, if some stored names mean no leaf."""
    if not (missing := [name for name, positions in matches.items() if not positions]):
        return []
    first = _with_hint(missing[0], _spare(outline, matches))
    shown = listed([first, *map(quoted, missing[1:])], 10)
    advice = renaming_advice(outline, matches)
    return [
        f"In the file, but not in the tree: {shown}.",
        f"{advice} To skip such names, pass strict=False.".lstrip(),
    ]


def renaming_advice(outline: Outline, matches: Matches) -> str:
    """The `rename` that changes a prefix so that most stored names match. Empty if none does."""
    missing = [name for name, positions in matches.items() if not positions]
    heads = collections.defaultdict(list)
    for name in _spare(outline, matches):
        for head, tail in cuts(name):
            heads[tail].append(head)
    # A few names, from all over the file, are enough to propose a prefix that most of them have.
    proposals = {
        (old, new)
        for name in missing[:: len(missing) // 8 + 1]
        for old, tail in cuts(name)
        for new in heads.get(tail, [])[:4]
    }
    known = set(outline.names)

    def score(change: tuple[str, str]) -> int:
        old, new = change
        return len(known & {new + name.removeprefix(old) for name in matches})

    best = max(sorted(proposals, key=lambda c: (len(c[0] + c[1]), c)), key=score, default=None)
    if best is None or score(best) <= max(len(matches) - len(missing), len(matches) // 2):
        return ""
    old, new = best
    code = f"name.removeprefix({quoted(old)})" if old else "name"
    code = f"{quoted(new)} + {code}" if new else code
    return f"The names differ by a prefix: pass rename=lambda name: {code}."


def cuts(name: str) -> Iterator[tuple[str, str]]:
    """A name cut in two at its start, and after each dot up to its first number."""
    yield "", name
    for dot in re.finditer(r"\.", name):
        head = name[: dot.end()]
        # To rename one layer to another would load the wrong weights.
        if any(map(str.isdigit, segments(head))):
            return
        yield head, name[dot.end() :]


def _spare(outline: Outline, matches: Matches) -> list[str]:
    matched = {position for positions in matches.values() for position in positions}
    return [name for position, name in enumerate(outline.names) if position not in matched]


def _with_hint(name: str, candidates: Sequence[str]) -> str:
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
