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

SPLIT_NAMES = ("train", "test", "val", "validation", "valid", "dev", "heldout", "held_out")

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


def files_in(folder: Path) -> list[Path]:
    return [folder / entry.name for entry in _entries(folder) if entry.is_file()]


def folders_in(folder: Path) -> list[Path]:
    return [folder / entry.name for entry in _entries(folder) if entry.is_dir()]


def split_folders(path: Path) -> dict[str, Path]:
    """The subfolders that are named as splits are, or else the folder itself as the only split."""
    return {folder.name: folder for folder in folders_in(path) if folder.name.lower() in SPLIT_NAMES} or {"train": path}


def split_of(file: Path) -> str | None:
    """The split that ends a file's name, as in `fed_emnist_test.h5`."""
    found = re.search(rf"(?:^|[_.-])({'|'.join(SPLIT_NAMES)})$", Path(plain_name(file)).stem.lower())
    return found[1] if found else None


def plain_name(file: Path) -> str:
    return re.sub(r"(?i)\.(gz|bz2|xz|lzma)$", "", file.name)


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
