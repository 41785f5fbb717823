"""`load`: putting a file's values into a tree, by name."""

import collections
import enum
import functools
from collections.abc import Callable, Collection, Sequence
from typing import Any, TypeVar, overload

import jax

from treefreeze._errors import listed, quoted, quoted_list, warn
from treefreeze._files import archive, names, splits, tensors
from treefreeze._files.filling import PendingRead, Reads, fill
from treefreeze._files.sources import Source, Stored
from treefreeze._regions.picks import Draft, Pick, both, either, negate, to_region
from treefreeze._regions.region import Region
from treefreeze._specs.coerce import SpecLike
from treefreeze._specs.resolve import concrete, resolve
from treefreeze._split.layout import Layout
from treefreeze._split.split import Rest, layout_of
from treefreeze._tree import leaves
from treefreeze._tree.containers import is_mutable_leaf
from treefreeze._tree.outline import Outline, Role, remedies, segments

_Tree = TypeVar("_Tree")
_Rename = Callable[[str], str | None]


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
    rest: Rest | None = None,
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
    rest: Any = None,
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
        rest: The `rest` of a split, if `like` is its `params`. It is for a file that was saved
            with one, and must have the same selection and rules. Keys and bounds may differ.

    Returns:
        `like` with the stored values put in. Each leaf stays a NumPy array, a Python number, or a
        JAX array with its sharding, and one that is not loaded is the same object. Without
        `like`, a dict of JAX arrays by name; a dtype that JAX would round stays a NumPy array.
        A warning names any leaf that a file from another tool seems to leave out as tied.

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
    layout = None if rest is None else _layout_for(like, rest, rename)
    with Source(file) as source:
        stored_as = names.renamed(source.names, rename)
        is_flat = like is _Default.OMITTED
        if not is_flat:
            splits.check(file, source.metadata, layout)
        else:
            like = {name: _blank(source[stored]) for name, stored in stored_as.items()}
        outline = Outline(like)
        picks = concrete(outline, resolve(outline, only, outline.aliases))
        _check_fillable(outline, picks, stored_as)
        matches = names.match(outline, stored_as)
        wanted = {
            name: at for name, at in matches.items() if any(picks[p] is not False for p in at)
        }
        reads: dict[int, list[PendingRead]] = collections.defaultdict(list)
        for name, (position, *others) in wanted.items():
            if not others:
                stored, first = source[stored_as[name]], outline.first(position)
                if (abstract := stored.peek()) is None:
                    stored.read()  # raises, and names the dtype
                read = PendingRead(name, abstract, stored.read, cast, stored.region, picks[first])
                reads[first].append(read)
        if is_flat:
            _check_whole(file, outline, reads, picks)
        problems = [
            *names.ambiguous(wanted),
            *(names.unknown(outline, matches) if strict else ()),
            *_uncovered(outline, require, reads, picks),
        ]
        heading = f"{quoted(str(file))} does not fit this {type(like).__name__}:"
        advice = functools.partial(_remedies, outline)
        result = fill(outline.leaves, reads, heading, advice, problems)
        # Whoever skips such a tensor with `rename` knows that its leaf stays as it is.
        if not any(map(names.is_often_tied, set(source.names) - set(stored_as.values()))):
            tied = [name for name in wanted if names.is_often_tied(stored_as[name])]
            foreign = [wanted[name][0] for name in tied if source[stored_as[name]].is_foreign]
            _warn_of_ties(file, outline, foreign, reads, picks)
    if source.names and not any(matches.values()):
        remedy = names.renaming_advice(outline, matches) or "To match them, pass `rename`."
        shown = quoted_list(source.names, 3)
        warn(f"Nothing was loaded: no name in {quoted(str(file))} ({shown}) has a leaf. {remedy}")
    if is_flat:
        return {outline.names[position]: result[position] for position in sorted(reads)}
    return outline.unflatten(result)


def _layout_for(params: Any, rest: object, rename: object) -> Layout:
    layout = layout_of(rest)
    if params is _Default.OMITTED:
        raise TypeError("With `rest`, pass its `params` too: load(file, params, rest=rest).")
    if rename is not None:
        raise TypeError(
            "`rename` cannot go with `rest`: the file's split is checked by name. To move its "
            "arrays to other names, take them from the flat dict that load(file) gives."
        )
    layout.arrays_of(params)
    return layout


def _blank(stored: Stored) -> Any:
    """An abstract leaf that a stored one fits, or a string if NumPy lacks its dtype."""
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


def _check_whole(file: archive.File, outline: Outline, reads: Reads, picks: Sequence[Pick]) -> None:
    partial = [p for p, (read,) in reads.items() if read.region or picks[p] is not True]
    if partial:
        raise ValueError(
            f"Only some elements of {listed([quoted(outline.names[p]) for p in partial])} are in "
            f"{quoted(str(file))}, or in `only`.\n  Pass a tree with the others as `like`."
        )


def _warn_of_ties(
    file: archive.File, outline: Outline, tables: list[int], reads: Reads, picks: Sequence[Pick]
) -> None:
    """Name the leaves that the file may lack only because they are tied to one of its `tables`."""
    for table in tables:
        shape = outline.shapes[table] or ()
        missing = [
            name
            for position, name in enumerate(outline.names)
            if outline.shapes[position] in (shape, shape[::-1])
            and picks[position] is not False
            and outline.first(position) not in reads
        ]
        if missing:
            warn(
                f"{quoted(str(file))} lacks {quoted_list(missing)}, left as in the tree. A "
                "checkpoint stores tied weights once, and the shape is that of "
                f"{quoted(outline.names[table])}. If they are tied, copy that leaf after loading. "
                f"To do so without this warning, pass only=~path({quoted(missing[0])})."
            )


def _remedies(outline: Outline, misfits: list[tuple[int, PendingRead]]) -> list[str]:
    """A sentence on each argument of `load` that would mend some of the misfits."""
    found = {}
    for position, read in misfits:
        leaf, name = tensors.unwrapped(outline.leaves[position]), outline.names[position]
        shape = read.region.shape if read.region else leaves.shape_of(read.abstract)
        castable = not read.cast and tensors.can_cast(read.abstract, leaf)
        if castable and shape == leaves.shape_of(leaf):
            found["cast"] = "To convert between floating dtypes, pass cast=True."
        else:
            example = f", as in only=~path({quoted(name)})" if name else ""
            remedy = f"To keep a leaf as it is in the tree, leave it out with `only`{example}."
            found.setdefault("only", remedy)
    return list(found.values())


def _uncovered(
    outline: Outline, require: SpecLike, reads: Reads, picks: Sequence[Pick]
) -> list[str]:
    """A line for an error, if the reads lack something that `require` and `picks` select."""
    missing = []
    for position, required in enumerate(concrete(outline, resolve(outline, require))):
        leaf, wanted = outline.leaves[position], both(required, picks[position])
        if wanted is False or not leaves.is_array_like(leaf):
            continue
        covered: Draft = False
        for read in reads.get(outline.first(position), ()):
            # A region of another shape is reported as a misfit.
            fits = read.region and read.region.shape == leaves.shape_of(leaf)
            covered = either(covered, read.region if read.region and fits else True)
        if (gap := to_region(both(wanted, negate(covered)))) is not False:
            count = f"{gap.size:,} of the elements of " if isinstance(gap, Region) else ""
            missing.append(count + quoted(outline.names[position]))
    return [f"Required, but not in the file: {listed(missing, 10)}."] if missing else []
