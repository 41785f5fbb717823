"""The glob language: parsing a pattern, matching it, and advising on one that matches nothing."""

import dataclasses
import difflib
import functools
import itertools
import re
from collections.abc import Iterator
from typing import Any

from jax.tree_util import FlattenedIndexKey, SequenceKey

from treefreeze._errors import SelectionError, quoted
from treefreeze._tree import containers
from treefreeze._tree.outline import Node, segments

_BRACES = re.compile(r"\{([^{}]+)\}")
_SUBSCRIPT = re.compile(r"""\[(?:'([^']*)'|"([^"]*)"|<flat index (\d+)>|(-?\d+|\*|\{[^{}]*\}))\]""")
_RANGE = re.compile(r"(-?[0-9]*)\s*\.\.\s*(-?[0-9]*)")
_NEGATIVE = re.compile(r"-[0-9]+")
_MAX_RANGE = 100_000

# Integers or a subscript at the end of a pattern, such as ".1.2" and "[1, :3]".
_TRAILING_INDEX = re.compile(r"(?:(?:^|\.)(-?\d+)|\.?\[([-\d\s,:.]+)\])$")


def expand(pattern: str) -> Iterator[tuple[str, frozenset[tuple[int, str]]]]:
    """Each brace-free reading of a pattern, with the choices that it made."""
    dotted = _SUBSCRIPT.sub(lambda match: f".{match[match.lastindex or 0]}.", pattern)
    parts = _BRACES.split(dotted)
    options = [
        [choice for item in group.split(",") for choice in _choices(item.strip(), pattern)]
        for group in parts[1::2]
    ]
    for choices in itertools.product(*options):
        parts[1::2] = choices
        # The dots of a subscript such as "[..., 0]" stay, for the hint that it gets.
        reading = re.sub(r"(\[[^\]]*\])|[./]+", lambda match: match[1] or ".", "".join(parts))
        yield reading.strip("."), frozenset(enumerate(choices))


def _choices(item: str, pattern: str) -> list[str]:
    """One item in braces, or each number of a range such as `26..29` or `08..11`."""
    if not (match := _RANGE.fullmatch(item)):
        return [item]
    ends = match.groups()
    numbers = [int(end) for end in ends if end.lstrip("-")]
    if len(numbers) < 2 or min(numbers) < 0 <= max(numbers):
        raise SelectionError(
            f"The range {{{item}}} in {quoted(pattern)} needs two ends that count from the same "
            "side, as in {26..29} or {-4..-1}. Both are included."
        )
    if max(numbers) - min(numbers) > _MAX_RANGE:
        raise SelectionError(f"The range {{{item}}} is too long. For every item, write *.")
    width = max((len(end) for end in ends if end.startswith("0")), default=0)
    return [str(number).zfill(width) for number in range(min(numbers), max(numbers) + 1)]


class _Trie:
    """A container's children by the segments of their labels, so that a name is looked up.

    Attributes:
        next: The trie after each segment.
        ends: The children whose labels end here.
        below: Those, and the children whose labels go on.
        from_end: In a sequence, the segment that each negative index stands for.
    """

    def __init__(self) -> None:
        self.next: dict[str, _Trie] = {}
        self.ends: list[Node] = []
        self.below: list[Node] = []
        self.from_end: dict[str, str] = {}

    @classmethod
    def of(cls, container: Node) -> Any:
        root = cls()
        for child in container.children or ():
            trie = root
            for segment in segments(child.label or ""):
                trie = trie.next.get(segment) or trie.next.setdefault(segment, cls())
                trie.below.append(child)
            trie.ends.append(child)
        labels = [child.label or "" for child in container.children or ()]
        if containers.is_nnx_list(container.value):
            length = len(container.value)
            root.from_end = {str(int(label) - length): label for label in labels if label.isdigit()}
        elif isinstance(container.value, tuple) or all(
            type(child.key) is SequenceKey for child in container.children or ()
        ):
            root.from_end = _from_end(labels)
        return root

    @functools.cached_property
    def from_last_number(self) -> dict[str, str]:
        """`from_end`, or else the same among the segments that are numbers."""
        return self.from_end or _from_end(sorted(filter(str.isdecimal, self.next), key=int))


def _from_end(labels: list[str]) -> dict[str, str]:
    return {str(i): label for i, label in enumerate(labels, -len(labels))}


class Finder:
    """Matches patterns against one tree. A pattern with no `*` costs little after the first."""

    def __init__(self, root: Node) -> None:
        self.root = root
        self._trie_of = functools.cache(_Trie.of)

    def find(self, pattern: str) -> list[Node]:
        """The outermost nodes whose names match a brace-free pattern."""
        glob = _Glob(tuple(segments(pattern)))
        if not glob.parts:
            raise SelectionError('A path pattern is empty. "**" matches everything.')
        found = self._search(glob, among_keys=False)
        if not found and any(map(_NEGATIVE.fullmatch, glob.parts)):
            found = self._search(glob, among_keys=True)
        return sorted(found, key=lambda node: node.start)

    def _search(self, glob: Any, among_keys: bool) -> list[Node]:
        found: list[Node] = []
        stack: list[tuple[Node | _Trie, set[int]]] = [(self.root, glob.closure({0}))]
        while stack:
            at, states = stack.pop()
            if isinstance(at, Node):
                if glob.accepts(states, at):
                    found.append(at)
                elif at.children:
                    stack.append((self._trie_of(at), states))
            elif len(glob.parts) in states:
                found += at.below
            else:
                stack += [(child, states) for child in at.ends]
                from_end = at.from_last_number if among_keys else at.from_end
                stack += glob.steps(states, at, from_end)
        return found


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

    def steps(
        self, states: set[int], trie: _Trie, from_end: dict[str, str]
    ) -> list[tuple[_Trie, set[int]]]:
        """The trie and the states after each segment that can come next."""
        reached: dict[str, set[int]] = {}
        for state in states:
            part = self.parts[state]
            if "*" in part:
                matching = filter(_wild(part).fullmatch, trie.next)
            else:
                matching = filter(trie.next.__contains__, (part, from_end.get(part, part)))
            for segment in matching:
                reached.setdefault(segment, set()).add(state if part == "**" else state + 1)
        return [(trie.next[segment], self.closure(after)) for segment, after in reached.items()]


@functools.lru_cache(256)
def _wild(part: str) -> re.Pattern[str]:
    return re.compile(".*".join(map(re.escape, re.split(r"\*+", part))), re.DOTALL)


def no_match_advice(pattern: str, root: Node) -> str:
    """What to try in place of a brace-free pattern that matches no leaf."""
    finder = Finder(root)
    if hollow := finder.find(pattern):
        return f"{quoted(hollow[0].name)} is there, but holds no leaves: it is None, or empty."
    if spec := _as_elements(pattern, finder):
        return f"A path ends at a leaf. For its elements, write {spec}."
    if deeper := [node.name for node in finder.find(f"**.{pattern}") if node.positions]:
        hint = f"Patterns start at the root; {quoted(f'**.{pattern}')} matches at any depth."
        return f"{_did_you_mean(deeper)} {hint}"
    return near_names(pattern, root) + _note_on_syntax(pattern) + _note_on_numbers(pattern, root)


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
    top = [quoted(child.name) for child in root.children or [] if child.positions]
    if not top:
        return "It has no named leaves. If it is a container, register it as a pytree."
    return f"Its top level has {', '.join(top[:8])}{', ...' if len(top) > 8 else ''}."


def _did_you_mean(names: list[str]) -> str:
    return "Did you mean " + " or ".join(map(quoted, [*dict.fromkeys(names)][:3])) + "?"


def _as_elements(pattern: str, finder: Finder) -> str | None:
    """The spec for a pattern that indexes into a leaf, as `peaks[1, 1]` does."""

    def is_leaf(node: Node) -> bool:
        is_box = containers.is_nnx_variable(node.value) or containers.is_linen_box(node.value)
        return node.children is None or is_box

    head, indices = pattern, []
    while match := _TRAILING_INDEX.search(head):
        head = head[: match.start()]
        indices.insert(0, match[1] or match[2])
        index = f"index[{', '.join(indices)}]"
        if not head:
            return index if is_leaf(finder.root) else None
        # "layers" also finds the leaf under a flat key "layers.0.w", but does not end there.
        if any(map(is_leaf, finder.find(head))) and not finder.find(f"{head}.*"):
            return f"path({quoted(head)}) & {index}"
    return None


def _note_on_numbers(pattern: str, root: Node) -> str:
    """How to reach an attribute of a container that gives JAX no names for its children."""
    last = (segments(pattern) or [""])[-1]
    for node in root.walk():
        is_unnamed = any(isinstance(child.key, FlattenedIndexKey) for child in node.children or ())
        if is_unnamed and not containers.is_nnx_variable(node.value):
            owner = "tree" if node is root else "tree[...]"
            return (
                f" A {type(node.value).__name__} numbers its leaves, so go by the attribute: "
                f"at(lambda tree: {owner}.{last if last.isidentifier() else 'name'})."
            )
    return ""


def _note_on_syntax(pattern: str) -> str:
    """Why a pattern that is written in some other language does not mean what it seems to."""
    if re.search(r"\[-?\d*:", pattern):
        return ' A glob has no slices; write "layers.{0,1}", or "layers.{0..3}" for four layers.'
    if re.search(r"[\\^$|()?+]", pattern):
        return " A string is a glob; for a regular expression, pass re.compile(...)."
    if "," in pattern:
        return f" Alternatives go in braces, as in {quoted('{' + pattern + '}')}."
    return ""
