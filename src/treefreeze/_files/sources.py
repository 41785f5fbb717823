"""The leaves that a file, a sharded checkpoint's index or a folder holds."""

import contextlib
import errno
import json
from pathlib import Path, PureWindowsPath
from typing import Any, NamedTuple

from jax.typing import DTypeLike

from treefreeze._errors import listed, printable, quoted, quoted_list
from treefreeze._files import archive
from treefreeze._files.archive import PARTS, TIES
from treefreeze._files.regions import index_names, restore_region
from treefreeze._regions.region import Region
from treefreeze._tree.leaves import shape_of

_SINGLE, _INDEX = "model.safetensors", "*.safetensors.index.json"


class Stored(NamedTuple):
    """A leaf in an open file, not yet read: the whole of it, or packed values and their region."""

    file: archive.Archive
    entry: str
    region: Region | None

    @property
    def is_foreign(self) -> bool:
        return not any(key.startswith("treefreeze.") for key in self.file.metadata)

    def peek(self) -> Any:
        return self.file.peek(self.entry)

    def read(self, dtype: DTypeLike | None = None) -> Any:
        return self.file.read(self.entry, dtype)


class Source(contextlib.ExitStack):
    """Stored leaves by name. A shard is opened when one of its leaves is first wanted."""

    def __init__(self, file: archive.File) -> None:
        super().__init__()
        path = archive.as_path(file)
        self._path = _checkpoint_in(path) if path.is_dir() else path
        self.metadata: dict[str, str] = {}  # of the files that have been opened
        self._opened: dict[Path, dict[str, Stored]] = {}
        if self._path.suffix.lower() == ".json":
            self._shards = _read_index(self._path)
        else:
            self._shards = dict.fromkeys(self._leaves_in(self._path), self._path)
        self.names = sorted(self._shards)

    def __getitem__(self, name: str) -> Stored:
        shard = self._shards[name]
        if shard not in self._opened and not shard.is_file():
            problem = f"The index has {quoted(name)} in a shard that is missing. Download it too"
            raise FileNotFoundError(errno.ENOENT, problem, str(shard))
        if name not in (stored := self._leaves_in(shard)):
            raise archive.damaged(self._path, f"{quoted(shard.name)} does not hold {quoted(name)}")
        return stored[name]

    def _leaves_in(self, path: Path) -> dict[str, Stored]:
        if path not in self._opened:
            with contextlib.ExitStack() as on_error:
                file = on_error.enter_context(contextlib.closing(archive.Archive(path)))
                self._opened[path] = _leaves(file)
                self.metadata.update(file.metadata)
                self.push(on_error.pop_all())
        return self._opened[path]


def _leaves(file: archive.Archive) -> dict[str, Stored]:
    records = archive.json_object(file.file, file.metadata, PARTS)
    names, regions = set(file.names), {}
    for name, record in records.items():
        indices = {key: file.read(key) for key in index_names(record) if key in names}
        names -= indices.keys()
        try:
            region = regions[name] = restore_region(record, indices)
            if name not in names or shape_of(file.peek(name)) != region.packed_shape:
                raise ValueError(f"its indices call for values of shape {region.packed_shape}")
        except ValueError as error:
            raise archive.damaged(file.file, f"for {quoted(name)}, {error}") from None
    stored = {name: Stored(file, name, regions.get(name)) for name in names}
    for name, first in archive.json_object(file.file, file.metadata, TIES).items():
        if name in stored or not isinstance(first, str) or first not in stored:
            raise archive.damaged(file.file, f"{quoted(name)} cannot be tied to {first!r}")
        stored[name] = stored[first]
    return stored


def _checkpoint_in(folder: Path) -> Path:
    found = [path for path in sorted(folder.glob(_INDEX)) if not path.name.startswith(".")]
    single = folder / _SINGLE
    if single.exists() and not any(single in _read_index(index).values() for index in found):
        found.append(single)
    if len(found) > 1:
        raise ValueError(
            f"{quoted(str(folder))} holds several checkpoints: "
            f"{listed([quoted(path.name) for path in found])}.\n  Pass the path of one."
        )
    if not found:
        names = sorted((path.name for path in folder.iterdir()), key=lambda n: "safet" not in n)
        problem = (
            f"Found no {_SINGLE} and no {_INDEX} here, but "
            f"{quoted_list(names) or 'an empty folder'}. Pass a file's own path"
        )
        raise FileNotFoundError(errno.ENOENT, problem, str(folder))
    return found[0]


def _read_index(index: Path) -> dict[str, Path]:
    """The shard that holds each name."""
    subject = f"{quoted(str(index))} is not the index of a sharded checkpoint"
    try:
        # Given bytes, this also reads UTF-16 and a byte order mark.
        parsed = json.loads(index.read_bytes(), object_pairs_hook=without_repeats)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{subject}, or is damaged: {printable(str(error))}.") from None
    shards = parsed.get("weight_map") if isinstance(parsed, dict) else None
    if not isinstance(shards, dict) or not shards:
        raise ValueError(f'{subject}: it needs a "weight_map" from names to files.')
    for name, shard in shards.items():
        # A downloaded index must not reach other files. Windows' rules take either slash.
        relative = PureWindowsPath(shard if isinstance(shard, str) else "")
        if not relative.parts or relative.anchor or ".." in relative.parts:
            raise ValueError(f"{subject}: {quoted(name)} is in {shard!r}, not a file beside it.")
        shards[name] = index.parent.joinpath(*relative.parts)
    return shards


def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """A JSON object, in which no key may have two values."""
    merged = dict(pairs)
    for key, value in pairs:
        if value is not merged[key] and value != merged[key]:
            raise ValueError(f"{quoted(key)} has two values")
    return merged
