"""What is made once from a user's files, and made again when they change."""

import hashlib
import os
import re
import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from covey.errors import DataError, StorageError
from covey.files import locked, sync

_READERS_VERSION = 1
"""Raised whenever a reader would make something else of the same file."""


def cache_folder() -> Path:
    """`$COVEY_CACHE`, or `covey` in the user's cache folder."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "covey"
    return Path(os.environ.get("COVEY_CACHE") or default).expanduser().resolve()


@contextmanager
def storing(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        file = f" ({error.filename})" if error.filename else ""
        raise StorageError(
            f"Could not fill {folder}: {error.strerror or error}{file}. "
            "Free some space or mend the permissions. COVEY_CACHE moves the cache."
        ) from None


def derived(source: Path, files: Iterable[Path], how: object, make: Callable[[Path], None]) -> Path:
    """The folder that `make` fills from `files`. It appears only when whole; `how` is all else that shapes it."""
    name = re.sub(r"[^\w.-]", "_", source.name)[:40]
    home = cache_folder() / "imports" / f"{name}-{_digest([(_READERS_VERSION, str(source), how)])}"
    try:
        stats = ((str(file), file.stat()) for file in files)
        folder = home / _digest((path, own.st_size, own.st_mtime_ns, own.st_ctime_ns) for path, own in stats)
    except OSError as error:
        raise DataError(f"Cannot read {error.filename}: {error.strerror}.") from None
    if not folder.exists():
        with storing(home), locked(home):
            if not folder.exists():  # another process may have made it meanwhile
                make_whole(folder, make)
                for outdated in {path for path in home.iterdir() if path.is_dir()} - {folder}:
                    shutil.rmtree(outdated)
    return folder


def make_whole(folder: Path, make: Callable[[Path], None]) -> None:
    """Have `make` fill a hidden folder that then becomes `folder`. The caller holds the parent's lock."""
    partial = folder.with_name(".partial")
    shutil.rmtree(partial, ignore_errors=True)
    partial.mkdir()
    try:
        make(partial)
        for file in partial.iterdir():
            sync(file)
        partial.rename(folder)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def _digest(facts: Iterable[object]) -> str:
    digest = hashlib.blake2b(digest_size=8)
    for fact in facts:
        digest.update(ascii(fact).encode())
    return digest.hexdigest()
