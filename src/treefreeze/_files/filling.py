"""Checking that stored leaves fit those of a tree, and reading them into it."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax

from treefreeze._elements.picks import Draft, Pick, both, either, negate, settle
from treefreeze._elements.region import Region
from treefreeze._errors import listed, quoted
from treefreeze._files import tensors
from treefreeze._files.placing import misfit, place
from treefreeze._files.save import numeric
from treefreeze._files.sources import Stored
from treefreeze._specs.coerce import SpecLike
from treefreeze._specs.resolve import concrete, resolve
from treefreeze._trees import leaves
from treefreeze._trees.outline import Outline

_SHOWN = 10


class Part(NamedTuple):
    """A stored leaf on its way into the tree.

    Attributes:
        name: Its name after `rename`.
        stored: Where to read it.
        dtype: What to cast it to, if anything.
        abstract: Its shape and dtype after that cast, or a Python number.
    """

    name: str
    stored: Stored
    dtype: Any
    abstract: Any

    @classmethod
    def of(cls, name: str, stored: Stored, leaf: Any, cast: bool) -> Any:
        if (abstract := stored.peek()) is None:
            stored.read()  # raises, and names the dtype
        leaf = numeric(leaf)
        if cast and tensors.can_cast(abstract, leaf):
            dtype = tensors.native(leaf.dtype)
            return cls(name, stored, dtype, jax.ShapeDtypeStruct(abstract.shape, dtype))
        return cls(name, stored, None, abstract)


Parts = Mapping[int, list[Part]]


def misfits(outline: Outline, parts: Parts, picks: Sequence[Pick]) -> list[str]:
    """Lines for an error, if some parts have the wrong shape or dtype."""
    lines, remedies = [], {}
    for position in sorted(parts):
        leaf = numeric(outline.leaves[position])
        for part in parts[position]:
            if problem := misfit(part.abstract, leaf, part.stored.region):
                lines.append(f"{quoted(part.name)}: {problem}.")
                remedies.setdefault(*_remedy(part, leaf, outline.names[position]))
            elif picks[position] is not True and isinstance(leaf, jax.ShapeDtypeStruct):
                lines.append(f"{quoted(part.name)}: `only` takes part of it, but it is abstract.")
    if len(lines) > _SHOWN:
        lines[_SHOWN:] = [f"And {len(lines) - _SHOWN:,} more like these."]
    return [*lines, *remedies.values()]


def _remedy(part: Part, leaf: Any, name: str) -> tuple[str, str]:
    """The argument that would mend a misfit, and a sentence that says so."""
    shape = part.stored.region.shape if part.stored.region else leaves.shape_of(part.abstract)
    if shape == leaves.shape_of(leaf) and tensors.can_cast(part.abstract, leaf):
        return "cast", "To convert between floating dtypes, pass cast=True."
    example = f", as in only=~path({quoted(name)})" if name else ""
    return "only", f"To keep a leaf as it is in the tree, leave it out with `only`{example}."


def uncovered(
    outline: Outline,
    require: SpecLike,
    parts: Parts,
    picks: Sequence[Pick],
    aliases: dict[int, int],
) -> list[str]:
    """A line for an error, if the parts lack something that `require` and `picks` select."""
    missing = []
    for position, required in enumerate(concrete(outline, resolve(outline, require))):
        leaf, wanted = outline.leaves[position], both(required, picks[position])
        if wanted is False or not leaves.is_array_like(leaf):
            continue
        covered: Draft = False
        for part in parts.get(aliases.get(position, position), ()):
            # A region of another shape is reported as a misfit.
            region = part.stored.region
            fits = region and region.shape == leaves.shape_of(leaf)
            covered = either(covered, region if region and fits else True)
        if (gap := settle(both(wanted, negate(covered)))) is not False:
            count = f"{gap.size:,} of the elements of " if isinstance(gap, Region) else ""
            missing.append(count + quoted(outline.names[position]))
    return [f"Required, but not in the file: {listed(missing, _SHOWN)}."] if missing else []


def fill(leaf: Any, parts: list[Part], pick: Pick, problems: list[str]) -> Any:
    """The leaf with what `pick` selects of its parts put in. What goes wrong joins `problems`."""

    def put(part: Part, into: Any) -> Any:
        value, region = part.stored.read(part.dtype), part.stored.region
        if isinstance(pick, Region):
            value = pick.take(place(value, into, region) if region else value)
            value, region = (value if leaves.is_key(value) else leaves.on_host(value)), pick
        # A transfer that is still queued would keep its tensor on the host.
        return jax.block_until_ready(place(value, into, region))

    # Several stored names can lead to one leaf, as those of a tied variable do.
    distinct = list({(id(part.stored.file), part.stored.entry): part for part in parts}.values())
    leaf = numeric(leaf)
    for part in distinct:
        try:
            leaf = put(part, leaf)
        except OverflowError as error:
            problems.append(f"{quoted(part.name)}: {error}. Give that leaf a wider dtype.")
            return leaf
    if any(_bits(put(part, leaf)) != _bits(leaf) for part in distinct[:-1]):
        both_names = " and ".join(quoted(part.name) for part in parts)
        problems.append(f"{both_names} are one leaf in the tree, but differ in the file.")
    return leaf


def _bits(leaf: Any) -> bytes:
    return tensors.encode(leaf)[0].tobytes()
