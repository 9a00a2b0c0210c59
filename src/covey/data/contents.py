"""Hashes data files, without reading all of a large dataset at every start."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from xxhash import xxh3_64

from covey.core.digest import WHOLE_BYTES
from covey.data.cache import derived, reading
from covey.errors import StorageError
from covey.storage.files import change_stamp

_UNCACHED_BYTES = 2**26


def files_digest(paths: Sequence[str], *, with_times: bool = True) -> str:
    """Hashes the files' contents, or only their sizes and modification times if they exceed `WHOLE_BYTES`.

    A slow hash is cached until a file changes. Turn `with_times` off to compare copies on two machines.
    """

    def save(folder: Path) -> None:
        (folder / "digest").write_text(_contents(paths))

    with reading("the data"):
        sizes = [Path(path).stat().st_size for path in paths]
        if (total := sum(sizes)) > WHOLE_BYTES:
            stats = [change_stamp(path)[:2] for path in paths] if with_times else [(size, 0) for size in sizes]
            return xxh3_64(repr(stats).encode()).hexdigest()
        if total + 4096 * len(paths) > _UNCACHED_BYTES:
            with suppress(StorageError):  # reading in place needs no cache
                return (derived(Path(paths[0]).absolute(), map(Path, paths), "digest", save) / "digest").read_text()
        return _contents(paths)


def _contents(paths: Sequence[str]) -> str:
    digest = xxh3_64()
    for path in paths:
        with Path(path).open("rb") as file:
            while piece := file.read(2**20):
                digest.update(piece)
            digest.update(b"%d" % file.tell())
    return digest.hexdigest()
