"""Tracks which files belong to Covey, so that it never replaces or deletes a user's file."""

import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Set
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import ClassVar

from covey.errors import SettingsError, StorageError
from covey.storage.files import PARTIAL, locked, make_private, replace_whole

SIGNATURE = "Made by Covey"
"""Marks a standalone file, such as a plot, as one that Covey wrote and may replace."""

_KINDS = {"run": "experiment.json", "sweep": "sweep.json", "site": "site.json"}


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turns an `OSError` while writing `path` into a `StorageError` with advice."""
    try:
        yield
    except OSError as error:
        raise StorageError(
            f"Could not write {path}: {error.strerror or error}. What was saved before is intact. "
            "Free some space or fix the permissions, then run the same command again."
        ) from None


def write_whole(path: Path, content: bytes | Iterable[bytes | memoryview], *, private: bool = False) -> None:
    with writing(path):
        replace_whole(path, content, private=private)


def write_signed(files: Mapping[Path, bytes], *, also_ours: bytes = b"", signed_by: Mapping[Path, Path] = {}) -> None:
    """Write files that stand alone, each with `SIGNATURE` in it. If any would replace a user's file, none is written.

    `also_ours` is other content by which such a file is known to be Covey's. A file with no room for a signature is
    `signed_by` another that is written with it.
    """
    for path in files:
        with writing(path):
            if is_taken(path) and not _has_text(signed_by.get(path, path), SIGNATURE.encode(), also_ours):
                raise SettingsError(f"{path} exists, and Covey did not write it. Move it, or choose another name.")
    for path, content in files.items():
        with writing(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            replace_whole(path, content)


def resolved(path: str | os.PathLike[str]) -> Path:
    try:
        folder = Path(path).expanduser().resolve()
        folder.exists()
    except (OSError, ValueError, RuntimeError) as error:
        raise SettingsError(
            f"{str(path)[:80]!r} cannot name a folder ({getattr(error, 'strerror', error)}). Choose another."
        ) from None
    return folder


class OwnedFolder:
    """A folder that may also hold the user's files. A hidden marker lists the entries that are Covey's.

    An entry is claimed before it is first written, and only if nothing has that name yet. So whatever is not listed
    is the user's, and is neither replaced nor deleted.
    """

    kind: ClassVar[str]
    subfolders: ClassVar[Mapping[str, str]] = {}
    """Maps each subfolder to a regex of the paths that Covey creates in it. Only the owner can enter one."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = resolved(path)
        self._marker = self.path / f".covey-{self.kind}.json"

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Creates the folder, and locks it against Covey's other processes."""
        self.check_kind()
        busy = SettingsError(f"Another {self.kind} is using {self.path}. Wait for it, or choose another folder.")
        with ExitStack() as held:
            with writing(self.path):
                held.enter_context(locked(self.path, busy))
            yield

    def owned(self) -> set[str]:
        """Returns the names of Covey's entries. A folder whose manifest is gone was emptied by hand, and has none."""
        if self.kind in _KINDS and not (self.path / _KINDS[self.kind]).exists():
            return set() if self._marker.exists() else self._unmarked()
        try:
            return set(json.loads(self._marker.read_bytes())["entries"])
        except (OSError, ValueError, KeyError, TypeError):
            return self._unmarked()

    def check_kind(self) -> None:
        """Rejects a path that is a file, or a folder that Covey uses for something else."""
        if self.path.exists() and not self.path.is_dir():
            raise SettingsError(f"{self.path} is a file, and a {self.kind} needs a folder. Choose another name.")
        for kind, manifest in _KINDS.items() if self.kind in _KINDS else ():
            if kind != self.kind and _has_text(self.path / manifest, b'"format_version"'):
                raise SettingsError(f"{self.path} is a {kind}'s folder. Give the {self.kind} one of its own.")

    def check(self, names: Iterable[str]) -> None:
        """Fails if one of these names is taken by something that does not belong to Covey."""
        owned = self.owned()
        for name in names:
            if name not in owned and is_taken(self.path / name):
                raise SettingsError(
                    f"{self.path} holds {name}, which is not this {self.kind}'s, and the {self.kind} needs that name. "
                    "Move it away, or choose another folder."
                )

    def claim(self, *names: str) -> None:
        """Records these names as Covey's, and creates the subfolders among them. Fails if a name is taken."""
        self.check(names)
        self.adopt(*names)
        with writing(self.path):
            for name in self.subfolders.keys() & names:
                (self.path / name).mkdir(0o700, exist_ok=True)
                make_private(self.path / name)

    def adopt(self, *names: str) -> None:
        """Records these names as Covey's even if they are taken, for files that the user put there for Covey."""
        owned = self.owned()
        if not (owned >= set(names) and self._marker.exists()):
            self._mark(owned | set(names))

    def delete(self, *names: str) -> None:
        """Delete those of these entries that are Covey's, in this order. What a user has put inside one stays."""
        owned = self.owned()
        with writing(self.path):
            for name in filter(owned.__contains__, names):
                if self._remove(name):
                    owned.remove(name)
        if self._marker.exists():
            self._mark(owned)

    def _unmarked(self) -> set[str]:
        """Returns Covey's entries in a folder without a marker: one of format 1, or a copy without hidden files."""
        return set()

    def _inside(self, name: str) -> str:
        """Returns a regex of the paths that Covey creates inside the entry, if that is a folder."""
        return self.subfolders.get(name, "")

    def _remove(self, name: str) -> bool:
        """Removes the entry, except for a user's files inside it, and returns whether it is gone."""
        entry = self.path / name
        if not entry.is_dir():
            entry.unlink(missing_ok=True)
            return True
        ours = re.compile(f"({self._inside(name)})({re.escape(PARTIAL)})?")
        for parent, folders, files in os.walk(entry, topdown=False):
            for path in (Path(parent, inner) for inner in (*files, *folders)):
                if ours.fullmatch(path.relative_to(entry).as_posix()):
                    _remove_if_empty(path) if path.is_dir() else path.unlink()
        _remove_if_empty(entry)
        return not entry.exists()

    def _mark(self, names: Set[str]) -> None:
        write_whole(self._marker, json.dumps({"entries": sorted(names)}).encode())


def is_taken(path: Path) -> bool:
    """Whether something exists at `path`. An empty folder does not count, since it holds nothing to lose."""
    return os.path.lexists(path) and not (path.is_dir() and not any(path.iterdir()))


def _has_text(path: Path, *texts: bytes) -> bool:
    content = path.read_bytes() if path.is_file() and os.access(path, os.R_OK) and path.stat().st_size < 2**28 else b""
    return any(text and text in content for text in texts)


def _remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()
