"""Looking through a dataset's folders and files."""

import bz2
import gzip
import io
import lzma
import os
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from covey.errors import DataError

_OPENERS: dict[bytes, Any] = {
    b"\x1f\x8b\x08": gzip.open,
    b"BZh": bz2.open,
    b"\xfd7zXZ": lzma.open,
    b"\x5d\0\0": lzma.open,
}
_JUNK = {"__MACOSX", "Thumbs.db", "desktop.ini"}


def _entries(folder: Path) -> list[os.DirEntry[str]]:
    with os.scandir(folder) as entries:
        wanted = (entry for entry in entries if not entry.name.startswith((".", "~$")) and entry.name not in _JUNK)
        return sorted(wanted, key=lambda entry: entry.name)


def file_names(folder: Path) -> list[str]:
    """For folders with a file per client, where a `Path` for each would take tens of megabytes."""
    return [entry.name for entry in _entries(folder) if entry.is_file()]


def files_in(folder: Path) -> list[Path]:
    return [folder / name for name in file_names(folder)]


def folders_in(folder: Path) -> list[Path]:
    return [folder / entry.name for entry in _entries(folder) if entry.is_dir()]


def plain_name(file: Path | str) -> str:
    return re.sub(r"(?i)\.(gz|bz2|xz|lzma)$", "", file if isinstance(file, str) else file.name)


def is_compressed(head: bytes) -> bool:
    return head.startswith(tuple(_OPENERS))


@contextmanager
def unpacked(path: Path) -> Iterator[io.BufferedIOBase]:
    """The file's bytes, decompressed if they begin as gzip, bzip2, XZ or LZMA do."""
    try:
        with path.open("rb") as file:
            head = file.peek(8)
            opener = next((opener for magic, opener in _OPENERS.items() if head.startswith(magic)), None)
            yield opener(file) if opener else file
    except (EOFError, zlib.error, lzma.LZMAError, gzip.BadGzipFile) as error:
        raise DataError(f"{path} is cut short or damaged ({error}). Replace it with a whole copy.") from None
    except OSError as error:
        if error.errno is None or error.filename == str(path):  # bzip2's errors have no number
            raise DataError(f"Cannot read {path}: {error.strerror or error}.") from None
        raise
