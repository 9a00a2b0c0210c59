"""Reads TensorFlow Federated's SQLite: a `tf.train.Example` per row of `examples`, counted in `client_metadata`."""

import functools
import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from covey.core.digest import Files
from covey.data.cache import derived
from covey.data.columnar import InPlace
from covey.data.examples import Rows
from covey.data.formats.archives import copy_plain
from covey.data.formats.example import SAMPLE, ExampleColumns, LocatedRecord
from covey.data.reading import Reading, Splits
from covey.errors import DataError, StorageError

MAGIC = b"SQLite format 3\0"

_RECORDS = "SELECT serialized_example_proto FROM examples WHERE split_name = ? AND client_id = ? ORDER BY rowid"


def open_sqlite(path: Path, options: Reading) -> Splits:
    options.only("SQLite files", "shapes", "ragged")
    with path.open("rb") as file:
        is_plain = file.read(len(MAGIC)) == MAGIC
    # Without an index each client would cost a scan of the whole file. The user's own file is never changed.
    database = path
    if not (is_plain and _has_index(path, path)):
        database = derived(path, [path], "indexed", functools.partial(_indexed_copy, path)) / "copy"
    with _connected(database, path) as connection:
        names = [name for (name,) in connection.execute("SELECT DISTINCT split_name FROM client_metadata ORDER BY 1")]
    return {name: functools.partial(TFFSQLite, database, path, name, options) for name in names}


def is_whole(path: Path) -> bool:
    """Whether the file is as long as its header says. An interrupted download leaves a shorter one."""
    with path.open("rb") as file:
        header = file.read(100)
    page, pages = int.from_bytes(header[16:18]), int.from_bytes(header[28:32])
    return len(header) == 100 and path.stat().st_size >= (2**16 if page == 1 else page) * pages


@contextmanager
def _connected(database: Path, source: Path, mode: str = "ro") -> Iterator[sqlite3.Connection]:
    try:
        if not is_whole(database):
            raise DataError(f"{source} is cut short. Replace it with a whole copy.")
        with closing(sqlite3.connect(f"{database.as_uri()}?mode={mode}", uri=True)) as connection:
            yield connection
    except (sqlite3.Error, OSError) as error:
        if getattr(error, "sqlite_errorname", "") == "SQLITE_FULL":
            raise StorageError(f"The disk filled up while {source} was indexed. Free some space.") from None
        raise DataError(f"{source} cannot be read as a TensorFlow Federated database: {error}.") from None


def _has_index(database: Path, source: Path) -> bool:
    with _connected(database, source) as connection:
        return any("client_id=?" in step for *_, step in connection.execute(f"EXPLAIN QUERY PLAN {_RECORDS}", ("", "")))


def _indexed_copy(source: Path, folder: Path) -> None:
    copy_plain(source, folder / "copy")
    if not _has_index(folder / "copy", source):
        with _connected(folder / "copy", source, "rw") as connection:
            connection.executescript(
                "PRAGMA journal_mode = OFF; CREATE INDEX covey ON examples (split_name, client_id)"
            )


class TFFSQLite(InPlace):
    format = "TensorFlow Federated SQLite"

    def __init__(self, database: Path, source: Path, split: str, options: Reading) -> None:
        self._database, self._file, self._split = database, source, split
        with _connected(database, source) as connection:
            sizes = dict(
                connection.execute("SELECT client_id, num_examples FROM client_metadata WHERE split_name = ?", (split,))
            )
        per_client = max(4, SAMPLE // len(sizes))
        samples = (
            record for client, size in sizes.items() for record in self._read(client, np.arange(min(size, per_client)))
        )
        self._columns = ExampleColumns(islice(samples, SAMPLE), options)
        super().__init__(self._columns.schema, sizes)

    def _facts(self) -> Iterable[Any]:
        return [Files([str(self._file)]), self._split]

    def _place(self, position: int) -> str:
        return self._of(self._ids[position])

    def _of(self, client: str) -> str:
        return f"{self._file}, split {self._split}, client {client!r}"

    def _read(self, client: str, offsets: Rows) -> list[LocatedRecord]:
        records: list[LocatedRecord] = []
        place = self._of(client)
        with _connected(self._database, self._file) as connection:
            # SQLite skips far faster than Python does, so a long gap is worth another query.
            gaps = np.diff(offsets)
            for run in filter(len, np.split(offsets, np.flatnonzero((gaps < 1) | (gaps > 64)) + 1)):
                first, count = int(run[0]), int(run[-1] - run[0]) + 1
                rows = connection.execute(
                    f"{_RECORDS} LIMIT ? OFFSET ?", (self._split, client, count, first)
                ).fetchall()
                if len(rows) < count:
                    raise DataError(
                        f"{place}, record {first + len(rows) + 1} is missing, though client_metadata counts it."
                    )
                records += [(rows[offset - first][0], f"{place}, record {offset + 1}") for offset in run.tolist()]
        return records

    def _records(self, position: int, offsets: Rows) -> pa.Table:
        return self._columns.table(self._read(self._ids[position], offsets))
