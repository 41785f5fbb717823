"""Writing the selected part of a tree."""

import json
from collections.abc import Mapping
from typing import Any

from treefreeze._errors import listed, quoted, quoted_list, warn
from treefreeze._files import archive, splits, tensors
from treefreeze._files.archive import PARTS, TIES
from treefreeze._files.names import file_names
from treefreeze._files.regions import store_region
from treefreeze._regions.picks import Pick, fingerprint
from treefreeze._regions.region import Region
from treefreeze._specs.coerce import SpecLike
from treefreeze._specs.predicates import is_array_like
from treefreeze._specs.resolve import concrete, resolve
from treefreeze._split.split import Rest, altered_in, layout_of
from treefreeze._tree import leaves
from treefreeze._tree.containers import is_mutable_leaf
from treefreeze._tree.outline import Outline, Role, remedies
from treefreeze._types import PyTree


def save(
    file: archive.File,
    tree: PyTree,
    spec: SpecLike = is_array_like,
    *,
    metadata: Mapping[str, Any] | None = None,
    rest: Rest | Any = None,
) -> None:
    """Write the selected part of a tree to a safetensors file, by name.

    Of a partly selected leaf, only the selected elements and their indices are written. Leaves
    that are not numbers, such as functions, never are. The file is replaced all at once, so if
    saving fails the old one is intact. If an array is sharded over several processes, they must
    all call this, and each writes the file.

    Args:
        file: The path to write. Missing folders are made, and `~` is the home folder.
        tree: Any tree.
        spec: A spec for what to save, such as a trainer's `selection`. By default, every number.
        metadata: Strings to put in the file's header, by key. They add to `{"format": "pt"}`,
            which Hugging Face's readers ask for, or override it. No key may start `treefreeze.`.
        rest: The `rest` of a split, if `tree` is its `params`. The file then records the selection
            and the rules, and loads only with a `rest` that has the same.

    Returns:
        Nothing. `load` reads the file, into a like tree or as a flat dict.

    Raises:
        SelectionError: The spec does not fit the tree.
        ValueError: `tree` is not the `params` of `rest`.
        OSError: The file cannot be written.

    Examples:
        >>> tuned = {"bias": jnp.ones(2), "table": jnp.ones((1000, 2))}
        >>> tfz.save("delta.safetensors", tuned, tfz.path("table") & tfz.index[-1])
        >>> base = {"bias": jnp.zeros(2), "table": jnp.zeros((1000, 2))}
        >>> tfz.load("delta.safetensors", base)["table"][-2:].tolist()
        [[0.0, 0.0], [1.0, 1.0]]
    """
    metadata = {} if metadata is None else metadata
    _check_metadata(metadata)
    if rest is not None:
        layout_of(rest).arrays_of(tree)
    outline = Outline(tree)
    picks = concrete(outline, resolve(outline, spec))
    _check_for_hidden_arrays(outline, None if spec is is_array_like else picks)
    entries, regions, ties, written = {}, {}, {}, {}
    for position, name in enumerate(file_names(outline)):
        leaf, pick = tensors.unwrapped(outline.leaves[position]), picks[position]
        if pick is False or not leaves.is_numeric(leaf):
            continue
        tensors.check_savable(name, leaf)
        first = written.setdefault((outline.first(position), fingerprint(pick)), name)
        if first != name:
            ties[name] = first
        elif isinstance(pick, Region):
            entries[name], regions[name] = pick.take(leaf), pick
        else:
            entries[name] = leaf
    parts = {name: store_region(name, region, entries) for name, region in regions.items()}
    if rest is not None:
        metadata = {**metadata, **splits.metadata_of(layout_of(rest))}
    archive.write(file, entries, {**metadata, PARTS: json.dumps(parts), TIES: json.dumps(ties)})
    if rest is not None and (lost := altered_in(rest)):
        warn(
            f"Earlier in this run, as before a `reselect`, {quoted_list(lost)} was trained or "
            "replaced in ways that `params` does not hold. The file lacks that, so on the first "
            "model it may not give `trainer.model`. To keep it, `save` that model, or call "
            "trainer.save(file, whole=False)."
        )


def _check_metadata(metadata: object) -> None:
    if not isinstance(metadata, Mapping):
        raise TypeError(f"`metadata` must be a dict of strings, not {leaves.describe(metadata)}.")
    for key, text in metadata.items():
        if not isinstance(key, str) or not isinstance(text, str):
            raise TypeError(
                f"`metadata` holds only strings, not {key!r}: {leaves.describe(text)}. Convert "
                "with str or json.dumps."
            )
        if key.startswith("treefreeze."):
            raise ValueError(
                f'`metadata` may not set {quoted(key)}: keys that start "treefreeze." describe the '
                "file's format. Choose another."
            )


def _check_for_hidden_arrays(outline: Outline, picks: list[Pick] | None) -> None:
    mutable, opaque = [], []
    for position, (leaf, role) in enumerate(zip(outline.leaves, outline.roles, strict=True)):
        if (picks is None or picks[position] is not False) and not leaves.is_array_like(leaf):
            if is_mutable_leaf(leaf):
                mutable.append(quoted(outline.names[position]))
            elif role is Role.OPAQUE:
                opaque.append(quoted(outline.names[position]))
    if mutable:
        raise TypeError(
            f"Cannot save the arrays inside {listed(mutable)}. {remedies([Role.MUTABLE])[0]}"
        )
    if opaque:
        warn(f"The arrays inside {listed(opaque)} are not saved. {remedies([Role.OPAQUE])[0]}")
