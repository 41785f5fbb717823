"""What to try in place of a pattern that matches nothing."""

import difflib
import re

from treefreeze._errors import quoted
from treefreeze._specs.globs import Finder
from treefreeze._trees import containers
from treefreeze._trees.outline import Node, segments

# Integers or a subscript at the end of a pattern, such as ".1.2" and "[1, :3]".
_TRAILING_INDEX = re.compile(r"(?:(?:^|\.)(-?\d+)|\.?\[([-\d\s,:.]+)\])$")


def advice(pattern: str, root: Node) -> str:
    """What to try in place of a brace-free pattern that matches no leaf."""
    finder = Finder(root)
    if hollow := finder.find(pattern):
        return f"{quoted(hollow[0].name)} is there, but holds no leaves: it is None, or empty."
    if spec := _as_elements(pattern, finder):
        return f"A path ends at a leaf. For its elements, write {spec}."
    if deeper := [node.name for node in finder.find(f"**.{pattern}") if node.positions]:
        hint = f"Patterns start at the root; {quoted(f'**.{pattern}')} matches at any depth."
        return f"{_did_you_mean(deeper)} {hint}"
    return near_names(pattern, root) + _note_on_syntax(pattern)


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


def _note_on_syntax(pattern: str) -> str:
    """Why a pattern that is written in some other language does not mean what it seems to."""
    if re.search(r"\[-?\d*:", pattern):
        return ' A glob has no slices; write "layers.{0,1}", or "layers.{0..3}" for four layers.'
    if re.search(r"[\\^$|()?+]", pattern):
        return " A string is a glob; for a regular expression, pass re.compile(...)."
    if "," in pattern:
        return f" Alternatives go in braces, as in {quoted('{' + pattern + '}')}."
    return ""
