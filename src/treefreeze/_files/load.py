"""Putting a file's values into a tree, by name."""

import collections
from typing import Any, NamedTuple, TypeVar

from treefreeze._elements.picks import Draft, both, either, negate, settle
from treefreeze._elements.region import Region
from treefreeze._errors import listed, quoted
from treefreeze._files import archive, names
from treefreeze._files.placing import misfit, place
from treefreeze._files.regions import restore_region
from treefreeze._files.save import PARTS, TIES, numeric
from treefreeze._files.tensors import encode
from treefreeze._specs.coerce import SpecLike
from treefreeze._specs.resolve import concrete, resolve
from treefreeze._trees import leaves
from treefreeze._trees.containers import shared_variables
from treefreeze._trees.outline import Outline

_Tree = TypeVar("_Tree")
_SHOWN = 10


class _Stored(NamedTuple):
    """A whole leaf from a file, or packed values and their region."""

    name: str
    value: Any
    region: Region | None


def load(
    file: archive.File, like: _Tree, *, strict: bool = True, require: SpecLike = False
) -> _Tree:
    """Return `like` with the parts that a file holds put in, by name.

    The file comes from `save`, or is any safetensors file; "." and "/" in its names both nest.
    Each leaf stays what it is in `like`: a NumPy array, a Python number, or a JAX array with its
    sharding. What the file lacks is left as it is, and `like` itself is not changed.

    Args:
        file: The path to read.
        like: A tree with the right names, shapes and dtypes. A leaf that the file holds whole
            may be a `jax.ShapeDtypeStruct`.
        strict: If `False`, stored names that `like` lacks are skipped.
        require: What the file must cover, down to elements. `True` asks for every number.

    Raises:
        ValueError: The file is damaged, or does not fit. The message lists each misfit.

    Examples:
        >>> tfz.save("head.safetensors", {"head": jnp.ones(2)})
        >>> like = {"body": jnp.zeros(2), "head": jnp.zeros(2)}
        >>> tfz.load("head.safetensors", like)["head"].tolist()
        [1.0, 1.0]
        >>> tfz.load("head.safetensors", like, require=True)
        Traceback (most recent call last):
        ValueError: "head.safetensors" does not fit this dict:
          Required, but not in the file: "body".
    """
    stored = _read(file)
    outline = Outline(like)
    result = list(map(numeric, outline.leaves))
    aliases, unflatten = shared_variables(like)
    matches = names.match(outline, stored)
    parts = collections.defaultdict(list)
    for name, positions in matches.items():
        if len(positions) == 1:
            parts[aliases.get(positions[0], positions[0])].append(stored[name])
    problems = [
        *_unmatched(outline, matches, strict),
        *_misfits(result, parts),
        *_uncovered(outline, require, parts, aliases),
    ]
    if not problems:
        for position, own in parts.items():
            for part in own:
                result[position] = place(part.value, result[position], part.region)
            problems += _conflicts(result[position], own)
    if problems:
        heading = f'"{file}" does not fit this {type(like).__name__}:'
        raise ValueError("\n  ".join([heading, *problems]))
    return unflatten([result[p] if p in parts else leaf for p, leaf in enumerate(outline.leaves)])


def _read(file: archive.File) -> dict[str, _Stored]:
    entries, metadata = archive.read(file)
    regions = {}
    for name, record in archive.json_object(file, metadata, PARTS).items():
        try:
            region = regions[name] = restore_region(record, entries)
            if leaves.shape_of(entries.get(name)) != region.packed_shape:
                raise ValueError(f"its indices call for values of shape {region.packed_shape}")
        except ValueError as error:
            raise archive.damaged(file, f"for {quoted(name)}, {error}") from None
    stored = {name: _Stored(name, entries[name], regions.get(name)) for name in sorted(entries)}
    for name, first in archive.json_object(file, metadata, TIES).items():
        if name in stored or not isinstance(first, str) or first not in stored:
            raise archive.damaged(file, f"{quoted(name)} cannot be tied to {first!r}")
        stored[name] = stored[first]._replace(name=name)
    return stored


def _unmatched(outline: Outline, matches: dict[str, list[int]], strict: bool) -> list[str]:
    problems = []
    if ambiguous := [quoted(name) for name, positions in matches.items() if len(positions) > 1]:
        problems.append(f"Several leaves answer to {listed(ambiguous)}. Rename all but one.")
    unknown = [name for name, positions in matches.items() if not positions]
    if strict and unknown:
        matched = {position for positions in matches.values() for position in positions}
        spare = [name for position, name in enumerate(outline.names) if position not in matched]
        shown = listed([names.with_hint(unknown[0], spare), *map(quoted, unknown[1:])], _SHOWN)
        remedy = "To skip such names, pass strict=False."
        problems.append(f"In the file, but not in the tree: {shown}. {remedy}")
    return problems


def _misfits(tree_leaves: list[Any], parts: dict[int, list[_Stored]]) -> list[str]:
    lines = [
        f"{quoted(part.name)}: {problem}."
        for position in sorted(parts)
        for part in parts[position]
        if (problem := misfit(part.value, tree_leaves[position], part.region))
    ]
    if len(lines) > _SHOWN:
        lines[_SHOWN:] = [f"And {len(lines) - _SHOWN:,} more like these."]
    remedy = "Nothing is cast or reshaped. Load into the stored shapes and dtypes, then convert."
    return [*lines, remedy] if lines else []


def _uncovered(
    outline: Outline, require: SpecLike, parts: dict[int, list[_Stored]], aliases: dict[int, int]
) -> list[str]:
    missing = []
    for position, wanted in enumerate(concrete(outline, resolve(outline, require))):
        leaf = outline.leaves[position]
        if wanted is False or not leaves.is_array_like(leaf):
            continue
        covered: Draft = False
        for part in parts.get(aliases.get(position, position), ()):
            # A region of another shape is reported as a misfit.
            fits = part.region and part.region.shape == leaves.shape_of(leaf)
            covered = either(covered, part.region if part.region and fits else True)
        if (gap := settle(both(wanted, negate(covered)))) is not False:
            count = f"{gap.size:,} of the elements of " if isinstance(gap, Region) else ""
            missing.append(count + quoted(outline.names[position]))
    return [f"Required, but not in the file: {listed(missing, _SHOWN)}."] if missing else []


def _conflicts(leaf: Any, parts: list[_Stored]) -> list[str]:
    """Several stored names can lead to one leaf, as those of a tied variable do."""
    for part in parts[:-1]:
        if part.value is parts[-1].value:
            continue
        again = place(part.value, leaf, part.region)
        if encode(again)[0].tobytes() != encode(leaf)[0].tobytes():
            both_names = " and ".join(quoted(part.name) for part in parts)
            return [f"{both_names} are one leaf in the tree, but differ in the file."]
    return []
