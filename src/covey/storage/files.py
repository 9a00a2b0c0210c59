"""Writes files atomically, and locks folders against other processes."""

import errno
import hashlib
import logging
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from xxhash import xxh3_64

logger = logging.getLogger("covey")

StrPath = str | os.PathLike[str]

PARTIAL = ".covey-partial"
LOCK = ".lock"

_locked_here: set[Path] = set()  # lockf does not keep a process out of its own lock


def open_to_write(path: Path, mode: str, *, private: bool) -> BinaryIO:
    """Opens a file in a binary mode. If `private`, a new file is readable only by its owner from the start."""
    file: BinaryIO = open(path, mode, opener=lambda name, flags: os.open(name, flags, 0o600 if private else 0o666))  # type: ignore[assignment]  # noqa: SIM115
    return file


def replace_whole(path: Path, content: bytes | Iterable[bytes | memoryview], *, private: bool = False) -> None:
    """Replaces the file atomically, by syncing a temporary file and renaming it. A private file stays private."""
    partial = path.with_name(path.name + PARTIAL)
    private = private or (path.exists() and not path.stat().st_mode & 0o077)
    try:
        partial.unlink(missing_ok=True)
        with open_to_write(partial, "xb", private=private) as file:
            file.writelines([content] if isinstance(content, bytes) else content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
    with suppress(OSError):  # not every system can sync a folder
        sync(path.parent)


def change_stamp(path: StrPath) -> tuple[int, int, int]:
    """Returns what changes when the file does: its size and two times. Gramine has no times, so there it is hashed."""
    if (stat := os.stat(path)).st_ctime_ns:  # noqa: PTH116
        return stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns
    with open(path, "rb") as file:  # noqa: PTH123
        return stat.st_size, int(hashlib.file_digest(file, xxh3_64).hexdigest(), 16), 0


def make_private(path: Path) -> None:
    """Removes all access but the owner's. Failure is tolerated, since some file systems have no modes."""
    with suppress(OSError):
        path.chmod(path.stat().st_mode & 0o700)


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def locked(folder: Path, busy: Exception | None = None) -> Iterator[None]:
    """Creates `folder` and locks it. If another process holds the lock, raises `busy` if given, or else waits."""
    if folder in _locked_here:
        raise busy or RuntimeError(f"This process already holds {folder}")
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / LOCK).open("ab") as lock:
        try:
            os.lockf(lock.fileno(), os.F_TLOCK, 0)
        except (OSError, AttributeError) as error:
            if getattr(error, "errno", None) not in (errno.EACCES, errno.EAGAIN):
                logger.warning("%s cannot be locked here (%s). Let only one process use it.", folder, error)
            elif busy:
                raise busy from None
            else:
                logger.warning("Waiting for another process that is filling %s.", folder)
                os.lockf(lock.fileno(), os.F_LOCK, 0)
        _locked_here.add(folder)
        try:
            yield
        finally:
            _locked_here.remove(folder)
