"""The glob language: parsing a pattern, and matching it against a tree's nodes."""

import dataclasses
import difflib
import functools
import itertools
import re
from collections.abc import Iterator, Mapping
from typing import Any

from jax.tree_util import SequenceKey

from treefreeze._errors import SelectionError
from treefreeze._trees import containers
from treefreeze._trees.outline import Node, segments

_BRACES = re.compile(r"\{([^{}]+)\}")
_SUBSCRIPT = re.compile(r"""\[(?:'([^']*)'|"([^"]*)"|<flat index (\d+)>|(-?\d+|\*|\{[^{}]*\}))\]""")


def expand(pattern: str) -> Iterator[tuple[str, frozenset[tuple[int, str]]]]:
    """Each brace-free reading of a pattern, with the choices that it made."""
    dotted = _SUBSCRIPT.sub(lambda match: f".{match[match.lastindex or 0]}.", pattern)
    parts = _BRACES.split(dotted)
    options = [[choice.strip() for choice in group.split(",")] for group in parts[1::2]]
    for choices in itertools.product(*options):
        parts[1::2] = choices
        yield ".".join(segments("".join(parts))), frozenset(enumerate(choices))


def find(pattern: str, root: Node) -> list[Node]:
    """The outermost nodes whose names match a brace-free pattern."""
    glob = _Glob(tuple(segments(pattern)))
    if not glob.parts:
        raise SelectionError('A path pattern is empty. "**" matches everything.')
    found = []
    stack = [(root, glob.closure({0}))]
    while stack:
        node, states = stack.pop()
        if glob.accepts(states, node):
            found.append(node)
            continue
        for child, from_end in reversed(_numbered_from_end(node)):
            if reached := glob.enter(states, child, from_end):
                stack.append((child, reached))
    return found


def _numbered_from_end(node: Node) -> list[tuple[Node, str | None]]:
    """Each child with its negative index, if the node is a sequence."""
    below = node.children or []
    if containers.is_nnx_list(node.value):
        length, labels = len(node.value), [child.label or "" for child in below]
        indices = [str(int(label) - length) if label.isdigit() else None for label in labels]
    elif isinstance(node.value, tuple) or all(type(child.key) is SequenceKey for child in below):
        indices = map(str, range(-len(below), 0))
    else:
        indices = [None] * len(below)
    return list(zip(below, indices, strict=True))


@dataclasses.dataclass(frozen=True)
class _Glob:
    """An automaton. A state is the number of the pattern's parts that are used up."""

    parts: tuple[str, ...]

    def closure(self, states: set[int]) -> set[int]:
        for state, part in enumerate(self.parts):
            if part == "**" and state in states:
                states.add(state + 1)
        return states

    def accepts(self, states: set[int], node: Node) -> bool:
        end = len(self.parts)
        # JAX prints an NNX variable with a trailing ".value". Take that only when spelt out in
        # full, or "**.value" would match every variable and not just attention's projection.
        return end in states or (
            end - 1 in states
            and self.parts[-1] == "value"
            and containers.is_nnx_variable(node.value)
            and not any("*" in part for part in self.parts)
        )

    def enter(self, states: set[int], child: Node, from_end: str | None) -> set[int]:
        """The states after reading a child's label, which may hold several segments."""
        for segment in segments(child.label or ""):
            if len(self.parts) in states:
                break
            reached = set()
            for state in states:
                part = self.parts[state]
                if part == "**":
                    reached.add(state)
                elif part in (segment, from_end) or (
                    "*" in part and _wild(part).fullmatch(segment)
                ):
                    reached.add(state + 1)
            states = self.closure(reached)
        return states


@functools.lru_cache(256)
def _wild(part: str) -> re.Pattern[str]:
    return re.compile(".*".join(map(re.escape, re.split(r"\*+", part))), re.DOTALL)


def advice(pattern: str, root: Node) -> str:
    """What to try in place of a brace-free pattern that matches no leaf."""
    if hollow := find(pattern, root):
        return f'"{hollow[0].name}" is there, but holds no leaves: it is None, or empty.'
    if deeper := [node.name for node in find(f"**.{pattern}", root) if node.positions]:
        hint = f'Patterns start at the root; "**.{pattern}" matches at any depth.'
        return f"{_did_you_mean(deeper)} {hint}"
    return near_names(pattern, root) + _note_on_syntax(pattern, root)


def near_names(text: str, root: Node) -> str:
    """The names that most resemble `text`, or else the tree's top level."""
    words = [part for part in segments(text) if part.strip("*")]
    target = ".".join(words)
    # Compare with as many trailing segments, so that depth alone does not hide a near miss.
    by_ending: dict[str, list[str]] = {}
    for node in root.walk():
        if node.label is not None and node.positions:
            parts = segments(node.name)
            for ending in {
                ".".join(parts[-len(words) :]),
                ".".join(parts[: len(words)]),
                node.name,
            }:
                by_ending.setdefault(ending, []).append(node.name)
    if close := difflib.get_close_matches(target, by_ending):
        return _did_you_mean([by_ending[ending][0] for ending in close])
    top = [f'"{child.name}"' for child in root.children or [] if child.positions]
    if not top:
        return "It has no named leaves. If it is a container, register it as a pytree."
    return f"Its top level has {', '.join(top[:8])}{', ...' if len(top) > 8 else ''}."


def _did_you_mean(names: list[str]) -> str:
    return "Did you mean " + " or ".join(f'"{name}"' for name in [*dict.fromkeys(names)][:3]) + "?"


def _note_on_syntax(pattern: str, root: Node) -> str:
    """Why a pattern that is written in some other language does not mean what it seems to."""

    def is_numbered(value: Any) -> bool:
        return isinstance(value, Mapping) and any(str(key).isdigit() for key in value)

    *parents, last = segments(pattern)
    if parents and re.fullmatch(r"-?\d+", last):
        owners = find(".".join(parents), root)
        if any(node.children is None or containers.is_nnx_variable(node.value) for node in owners):
            return f" A path ends at a leaf; for its elements, add `& index[{last}]`."
    if re.search(r"\[-?\d*:", pattern):
        return ' A glob has no slices; list the items, as in "layers.{0,1}".'
    if re.search(r"[\\^$|()?+]", pattern):
        return " A string is a glob; for a regular expression, pass re.compile(...)."
    if "," in pattern:
        return f' Alternatives go in braces, as in "{{{pattern}}}".'
    negative = any(re.fullmatch(r"-\d+", part) for part in (*parents, last))
    if negative and any(is_numbered(node.value) for node in root.walk()):
        return " A negative index counts from the end of a list or tuple, not of a dict."
    return ""
