"""Putting a file's values into a tree, by name."""

import collections
import enum
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar, overload

import jax

from treefreeze._errors import listed, quoted, warn
from treefreeze._files import archive, names, tensors
from treefreeze._files.filling import misfit, place
from treefreeze._files.save import numeric
from treefreeze._files.sources import Source, Stored
from treefreeze._regions.picks import Draft, Pick, both, either, negate, settle
from treefreeze._regions.region import Region
from treefreeze._specs.coerce import SpecLike
from treefreeze._specs.resolve import concrete, resolve
from treefreeze._tree import leaves
from treefreeze._tree.containers import is_mutable_leaf, shared_variables
from treefreeze._tree.outline import Outline, Role, remedies, segments

_SHOWN = 10

_Tree = TypeVar("_Tree")
_Rename = Callable[[str], str | None]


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


class _Default(enum.Enum):
    OMITTED = "<omitted>"  # `None` is a tree

    def __repr__(self) -> str:
        return self.value


@overload
def load(
    file: archive.File,
    *,
    strict: bool = True,
    require: SpecLike = False,
    only: SpecLike = True,
    cast: bool = False,
    rename: _Rename | None = None,
) -> dict[str, Any]: ...
@overload
def load(
    file: archive.File,
    like: _Tree,
    *,
    strict: bool = True,
    require: SpecLike = False,
    only: SpecLike = True,
    cast: bool = False,
    rename: _Rename | None = None,
) -> _Tree: ...
def load(
    file: archive.File,
    like: Any = _Default.OMITTED,
    *,
    strict: bool = True,
    require: SpecLike = False,
    only: SpecLike = True,
    cast: bool = False,
    rename: Any = None,
) -> Any:
    """Read a safetensors checkpoint, into a tree by name or as a flat dict.

    Only the tensors that are needed are read, one at a time; but all of a file from `save` is
    first checked against its checksum. In a stored name, "." and "/" both nest.

    Args:
        file: The path of a file from `save`, any safetensors file, a Hugging Face
            `*.safetensors.index.json`, or a folder that holds one or a `model.safetensors`.
        like: A tree with the right names, shapes and dtypes, which is not changed. A leaf that is
            loaded whole may be a `jax.ShapeDtypeStruct`. Leave it out to get a flat dict.
        strict: If `False`, stored names that `like` lacks are skipped.
        require: A spec for what the file must cover, within `only` and down to elements. `True`
            asks for every number.
        only: A spec over `like` for what to load. `~path("head")` keeps a fresh head, even of
            another size. Without `like` it is over the flat dict, and the rest is left out.
        cast: Whether to convert stored floats to the floating dtypes of `like`.
        rename: A function from each stored name to its leaf's name, or to `None` to skip it.

    Returns:
        `like` with the stored values put in. Each leaf stays a NumPy array, a Python number, or a
        JAX array with its sharding, and one that is not loaded is the same object. Without
        `like`, a dict of JAX arrays by name; a dtype that JAX would round stays a NumPy array.

    Raises:
        ValueError: The file is damaged, or does not fit. The message lists each misfit.

    Examples:
        >>> tfz.save("head.safetensors", {"head": jnp.ones(2)})
        >>> tfz.load("head.safetensors")
        {'head': Array([1., 1.], dtype=float32)}
        >>> like = {"body": jnp.zeros(2), "out": jnp.zeros(2, jnp.bfloat16)}
        >>> tfz.load("head.safetensors", like, rename=lambda name: "out", cast=True)["out"]
        Array([1, 1], dtype=bfloat16)
        >>> tfz.load("head.safetensors", {"body": 0.0, "head": jnp.zeros(2)}, require=True)
        Traceback (most recent call last):
        ValueError: "head.safetensors" does not fit this dict:
          Required, but not in the file: "body".
    """
    with Source(file) as source:
        stored_as = names.renamed(source.names, rename)
        is_flat = like is _Default.OMITTED
        if is_flat:
            like = {name: _blank(source[stored]) for name, stored in stored_as.items()}
        outline = Outline(like)
        aliases, unflatten = shared_variables(like)
        picks = concrete(outline, resolve(outline, only, aliases))
        _check_fillable(outline, picks, stored_as)
        matches = names.match(outline, stored_as)
        wanted = {
            name: at for name, at in matches.items() if any(picks[p] is not False for p in at)
        }
        reads: dict[int, list[PendingRead]] = collections.defaultdict(list)
        for name, (position, *others) in wanted.items():
            if not others:
                read = PendingRead.of(name, source[stored_as[name]], outline.leaves[position], cast)
                reads[aliases.get(position, position)].append(read)
        if is_flat:
            _check_whole(file, outline, reads, picks)
        problems = [
            *names.ambiguous(wanted),
            *(names.unknown(outline, matches) if strict else ()),
            *misfits(outline, reads, picks),
            *uncovered(outline, require, reads, picks, aliases),
        ]
        result = list(outline.leaves)
        if not problems:
            for position, own in reads.items():
                result[position] = fill(result[position], own, picks[position], problems)
    if problems:
        heading = f"{quoted(str(file))} does not fit this {type(like).__name__}:"
        raise ValueError("\n  ".join([heading, *problems]))
    if source.names and not any(matches.values()):
        advice = names.renaming_advice(outline, matches) or "To match them, pass `rename`."
        shown = listed(list(map(quoted, source.names)), 3)
        warn(f"Nothing was loaded: no name in {quoted(str(file))} ({shown}) has a leaf. {advice}")
    if is_flat:
        return {outline.names[position]: result[position] for position in sorted(reads)}
    return unflatten(result)


def _blank(stored: Stored) -> Any:
    """A leaf that a stored one fits. A dtype that NumPy lacks has a string in its place."""
    abstract = stored.peek()
    if stored.region:
        return jax.ShapeDtypeStruct(stored.region.shape, abstract.dtype)
    return "unreadable" if abstract is None else abstract


def _check_fillable(outline: Outline, picks: Sequence[Pick], stored: Collection[str]) -> None:
    for name, leaf, pick in zip(outline.names, outline.leaves, picks, strict=True):
        if pick is not False and is_mutable_leaf(leaf):
            own = segments(name)
            if any(segments(each)[: len(own)] == own for each in stored):
                raise TypeError(f"Cannot load into {quoted(name)}. {remedies([Role.MUTABLE])[0]}")


def _check_whole(file: Any, outline: Outline, reads: Reads, picks: Sequence[Pick]) -> None:
    partial = [p for p, (read,) in reads.items() if read.stored.region or picks[p] is not True]
    if partial:
        raise ValueError(
            f"Only some elements of {listed([quoted(outline.names[p]) for p in partial])} are in "
            f"{quoted(str(file))}, or in `only`.\n  Pass a tree with the others as `like`."
        )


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
