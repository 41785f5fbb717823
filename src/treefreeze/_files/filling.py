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


class PendingRead(NamedTuple):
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
        if cast and abstract is not None and tensors.can_cast(abstract, leaf):
            dtype = tensors.native(leaf.dtype)
            return cls(name, stored, dtype, jax.ShapeDtypeStruct(abstract.shape, dtype))
        return cls(name, stored, None, abstract)


Reads = Mapping[int, list[PendingRead]]


def misfits(outline: Outline, reads: Reads, picks: Sequence[Pick]) -> list[str]:
    """Lines for an error, if some reads have the wrong shape or dtype."""
    lines, remedies = [], {}
    for position in sorted(reads):
        leaf = numeric(outline.leaves[position])
        for read in reads[position]:
            if problem := misfit(read.abstract, leaf, read.stored.region):
                lines.append(f"{quoted(read.name)}: {problem}.")
                remedies.setdefault(*_remedy(read, leaf, outline.names[position]))
            elif picks[position] is not True and isinstance(leaf, jax.ShapeDtypeStruct):
                lines.append(f"{quoted(read.name)}: `only` takes part of it, but it is abstract.")
    if len(lines) > _SHOWN:
        lines[_SHOWN:] = [f"And {len(lines) - _SHOWN:,} more like these."]
    return [*lines, *remedies.values()]


def _remedy(read: PendingRead, leaf: Any, name: str) -> tuple[str, str]:
    """The argument that would mend a misfit, and a sentence that says so."""
    shape = read.stored.region.shape if read.stored.region else leaves.shape_of(read.abstract)
    if shape == leaves.shape_of(leaf) and tensors.can_cast(read.abstract, leaf):
        return "cast", "To convert between floating dtypes, pass cast=True."
    example = f", as in only=~path({quoted(name)})" if name else ""
    return "only", f"To keep a leaf as it is in the tree, leave it out with `only`{example}."


def uncovered(
    outline: Outline,
    require: SpecLike,
    reads: Reads,
    picks: Sequence[Pick],
    aliases: dict[int, int],
) -> list[str]:
    """A line for an error, if the reads lack something that `require` and `picks` select."""
    missing = []
    for position, required in enumerate(concrete(outline, resolve(outline, require))):
        leaf, wanted = outline.leaves[position], both(required, picks[position])
        if wanted is False or not leaves.is_array_like(leaf):
            continue
        covered: Draft = False
        for read in reads.get(aliases.get(position, position), ()):
            # A region of another shape is reported as a misfit.
            region = read.stored.region
            fits = region and region.shape == leaves.shape_of(leaf)
            covered = either(covered, region if region and fits else True)
        if (gap := settle(both(wanted, negate(covered)))) is not False:
            count = f"{gap.size:,} of the elements of " if isinstance(gap, Region) else ""
            missing.append(count + quoted(outline.names[position]))
    return [f"Required, but not in the file: {listed(missing, _SHOWN)}."] if missing else []


def fill(leaf: Any, reads: list[PendingRead], pick: Pick, problems: list[str]) -> Any:
    """The leaf with what `pick` selects of its reads put in. What goes wrong joins `problems`."""

    def put(read: PendingRead, into: Any) -> Any:
        value, region = read.stored.read(read.dtype), read.stored.region
        if isinstance(pick, Region):
            value = pick.take(place(value, into, region) if region else value)
            value, region = (value if leaves.is_key(value) else leaves.on_host(value)), pick
        # A transfer that is still queued would keep its tensor on the host.
        return jax.block_until_ready(place(value, into, region))

    # Several stored names can lead to one leaf, as those of a tied variable do.
    distinct = list({(id(read.stored.file), read.stored.entry): read for read in reads}.values())
    leaf = numeric(leaf)
    for read in distinct:
        try:
            leaf = put(read, leaf)
        except OverflowError as error:
            problems.append(f"{quoted(read.name)}: {error}. Give that leaf a wider dtype.")
            return leaf
    if any(_encoded(put(read, leaf)) != _encoded(leaf) for read in distinct[:-1]):
        both_names = " and ".join(quoted(read.name) for read in reads)
        problems.append(f"{both_names} are one leaf in the tree, but differ in the file.")
    return leaf


def _encoded(leaf: Any) -> bytes:
    return tensors.encode(leaf)[0].tobytes()
