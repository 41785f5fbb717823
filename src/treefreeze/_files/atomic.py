"""Replacing a file all at once, or not at all."""

import contextlib
import errno
import os
import secrets
import shutil
import stat
from collections.abc import Iterator
from pathlib import Path


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A temporary file that takes the place of `path` if the block succeeds.

    As with `open(path, "w")`, a symbolic link is followed, an existing file keeps its permissions,
    and a read-only one is refused. Missing folders are made.
    """
    target = Path(os.path.realpath(path))
    _check_replaceable(target)
    target.parent.mkdir(parents=True, exist_ok=True)
    # safetensors writes to a temporary file of its own beside the one that it is given. In a
    # folder, all that a killed process leaves has one name.
    folder = target.with_name(f".treefreeze-{secrets.token_hex(8)}.tmp")
    temporary = folder / folder.name
    try:
        folder.mkdir()
        temporary.touch(exist_ok=False)  # `tempfile` would ignore the umask
        mode = stat.S_IMODE((target if target.exists() else temporary).stat().st_mode)
        yield temporary
        with temporary.open("rb+") as stream:
            os.fsync(stream.fileno())
        with contextlib.suppress(OSError):  # not every file system has permissions
            temporary.chmod(mode)
        os.replace(temporary, target)
    finally:
        shutil.rmtree(folder, ignore_errors=True)
    _sync_folder(target.parent)


def _check_replaceable(target: Path) -> None:
    if target.is_dir():
        raise IsADirectoryError(errno.EISDIR, "This is a folder; name a file in it", str(target))
    if target.exists() and not target.is_file():
        raise OSError(errno.EINVAL, "This is not a regular file", str(target))
    if target.exists() and not os.access(target, os.W_OK):
        raise PermissionError(errno.EACCES, "This file is read-only", str(target))


def _sync_folder(folder: Path) -> None:
    """Make the new name survive a power cut. Windows and some network drives cannot."""
    with contextlib.suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
