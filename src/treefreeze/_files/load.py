"""Putting a file's values into a tree, by name."""

import collections
import enum
from collections.abc import Callable, Collection, Sequence
from typing import Any, TypeVar, overload

import jax

from treefreeze._elements.picks import Pick
from treefreeze._errors import listed, quoted, warn
from treefreeze._files import archive, names
from treefreeze._files.filling import PendingRead, Reads, fill, misfits, uncovered
from treefreeze._files.sources import Source, Stored
from treefreeze._specs.coerce import SpecLike
from treefreeze._specs.resolve import concrete, resolve
from treefreeze._trees.containers import is_mutable_leaf, shared_variables
from treefreeze._trees.outline import Outline, segments
from treefreeze._trees.roles import Role, remedies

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
