"""Base classes for data in files, which fetch rows as Arrow, still encoded, and decode them a batch at a time.

No file stays open between reads, so an object of these classes is a handle that any process can use.
"""

import copy
import os
from abc import abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from covey.core import Batch, ClientId, Key
from covey.data.arguments import checked_key, known_column
from covey.data.columns import Decoder, meaning, summary
from covey.data.examples import Rows
from covey.data.order import even_bounds, grouped
from covey.data.reading import Reading
from covey.data.spelling import matching_names
from covey.data.views import FederatedData, Loaded, ReadSizes
from covey.errors import DataError

RUN_BYTES = 2**18
WINDOW_BYTES = 24 * 2**20
"""The size of the shuffle buffer."""
POOL = pa.system_memory_pool()
"""Allocates pages and shuffle buffers. Arrow's default allocator retains tens of megabytes more, unpredictably."""
_PREFETCH_BYTES = 2**22


def run_bytes(columns: int) -> int:
    """Returns the size of a page. Each page costs a step for every column, so a wide table's hold as many rows."""
    return max(RUN_BYTES, 2**10 * columns)


class Columnar(FederatedData):
    """Federated data in files, whose batches are dicts of named columns."""

    schema: pa.Schema
    format: str
    is_public = False
    """Whether it is one of the named public datasets."""
    is_table = False
    """Whether it was imported from a table, whose cells people may have typed."""
    _names: dict[str, str] | None = None
    """Maps each selected column, as it was asked for, to its name in `schema`."""
    _image_size: tuple[int, int] | None = None
    _origin: Path | str | None = None
    reading = Reading()
    """The options that it was opened with."""

    @abstractmethod
    def _span(self, client: ClientId) -> range: ...

    @abstractmethod
    def _gather(self, rows: Rows) -> pa.Table:
        """Fetches these rows, in this order. Rows that are adjacent in the file mostly arrive adjacent."""

    @abstractmethod
    def _place(self, position: int) -> str:
        """Names the client's file for error messages, and also the client if the file holds several."""

    @cached_property
    @abstractmethod
    def _row_bytes(self) -> float: ...

    @property
    def origin(self) -> Path | str | None:
        return self._origin

    @property
    def columns(self) -> dict[str, str]:
        """Each column's name, and its type in a batch."""
        return {column.name: summary(column) for column in self._shown}

    def size(self, client: ClientId) -> int:
        return len(self._span(client))

    def read(self, client: ClientId, rows: Rows, key: Key) -> Batch:
        return self._take(rows + self._span(client).start, key)

    def batches(
        self, client: ClientId, batch_size: int, *, shuffle: bool = False, seed: int | Key = 0, limit: int | None = None
    ) -> Iterator[Batch]:
        key, span, sizes = checked_key(batch_size, seed), self._span(client), self._grain()
        count = len(span[:limit])
        if count > sizes.window:
            yield from self._stream(even_bounds(span.start, span.stop, sizes.run), batch_size, shuffle, key, stop=count)
        elif count:
            rows = key.rng().choice(len(span), count, replace=False) if shuffle else np.arange(count)
            loaded = self._fetch([(client, rows)])
            yield from (loaded(slice(start, start + batch_size), key) for start in range(0, count, batch_size))

    def select(self, columns: Iterable[str]) -> Self:
        wanted, shown = list(columns), self._names or {name: name for name in self.schema.names}
        matches = matching_names(wanted, shown)
        return self._with(_names={name: shown[known_column(matches.get(name, name), shown)] for name in wanted})

    def _where(self, row: int) -> str:
        """Names the row's file and record, for error messages."""
        [(position, offsets)] = grouped(np.array([row]), self._ends)
        return f"{self._place(position)}, record {offsets[0] + 1}"

    def _with(self, **changes: Any) -> Self:
        changed = copy.copy(self)
        vars(changed).pop("_decoder", None)
        vars(changed).update(changes)
        return changed

    @property
    def _shown(self) -> pa.Schema:
        if self._names is None:
            return self.schema
        return pa.schema(self.schema.field(stored).with_name(name) for name, stored in self._names.items())

    def _selected(self, rows: Rows) -> pa.Table:
        table = self._gather(rows)
        return table.select(list(self._names.values())).rename_columns(list(self._names)) if self._names else table

    @cached_property
    def _decoder(self) -> Decoder:
        return Decoder(self._shown, self._image_size)

    @property
    def _fetch_ahead(self) -> int:
        return self._grain().window

    def _rows_to_decode(self, added_bytes: int) -> int:
        """Returns how many rows are worth decoding at once, if each then grows by `added_bytes`. No images are."""
        if any("encoding" in meaning(column) for column in self._shown):
            return 0
        return int(min(WINDOW_BYTES, 8 * run_bytes(len(self.schema))) / (self._row_bytes + added_bytes))

    def _grain(self) -> ReadSizes:
        row_bytes = self._row_bytes + 32  # the row numbers that go with a window count too
        return ReadSizes(max(1, int(run_bytes(len(self.schema)) / row_bytes)), max(1, int(WINDOW_BYTES / row_bytes)))

    def _take(self, rows: Rows, key: Key) -> Batch:
        return self._load_any(rows)(slice(0, len(rows)), key)

    def _load(self, rows: Rows, order: Rows) -> Loaded:
        table = self._selected(rows)
        width, step = table.num_columns, -(-table.num_columns // 8)
        parts = [table.select(range(start, min(start + step, width))) for start in range(0, width, step)]
        del table
        columns = []
        while parts:  # an eighth of the columns at a time, which spares a whole copy of the window
            columns += pc.take(parts.pop(0).combine_chunks(POOL), order, memory_pool=POOL).columns
        window = pa.record_batch(
            [column.chunk(0) if column.num_chunks == 1 else column.combine_chunks(POOL) for column in columns],
            schema=self._decoder.schema,
        )

        def batch(part: slice, key: Key) -> Batch:
            batch_rows = window.slice(part.start, part.stop - part.start)
            return self._decoder(batch_rows, lambda row: self._where(int(rows[order[part.start + row]])))

        return batch

    def __repr__(self) -> str:
        return f"<FederatedData: {len(self.client_ids):,} clients; {', '.join(self.columns)}>"


class InPlace(Columnar):
    """Reads another program's files without importing them, which needs random access to each client's records."""

    def __init__(self, schema: pa.Schema, sizes: dict[str, int]) -> None:
        self.schema, self._ids = schema, SortedIds(sizes)
        self.sizes = np.array([sizes[client] for client in self._ids], np.int64)
        if not self.sizes.any():
            raise DataError(f"{self._place(0) if sizes else 'The data'} holds no examples.")

    @abstractmethod
    def _records(self, position: int, offsets: Rows) -> pa.Table:
        """Reads the records at `offsets` of the client at `position`."""

    @property
    def client_ids(self) -> Sequence[ClientId]:
        return self._ids

    def _span(self, client: ClientId) -> range:
        position = self._ids.find(client)
        if position is None:
            raise self._unknown(client)
        return range(self._ends[position] - self.sizes[position], self._ends[position])

    def _gather(self, rows: Rows) -> pa.Table:
        return pa.concat_tables(self._records(*group) for group in grouped(rows, self._ends))

    @cached_property
    def _row_bytes(self) -> float:
        rows = np.unique(np.linspace(0, self._ends[-1] - 1, 8).astype(np.int64))
        return float(self._gather(rows).nbytes / len(rows))


class SortedIds(Sequence[str]):
    """Keeps text ids in one sorted array, which workers can share, and looks them up by bisection."""

    def __init__(self, ids: Iterable[str]) -> None:
        self._ids = np.array(sorted(ids), str)

    def __len__(self) -> int:
        return len(self._ids)

    def __getitem__(self, index: int | slice) -> Any:
        return self._ids[index].tolist()

    def __contains__(self, client: object) -> bool:
        return self.find(client) is not None

    def find(self, client: object) -> int | None:
        if not isinstance(client, str) or len(client) > self._ids.itemsize // 4:  # a longer one would widen the array
            return None
        position = int(self._ids.searchsorted(client))
        return position if self[position : position + 1] == [client] else None


def read_soon(path: Path, offset: int = 0, length: int = _PREFETCH_BYTES) -> None:
    """Asks the system to prefetch these bytes, so that waiting for the disk overlaps with training."""
    with suppress(OSError, AttributeError), path.open("rb", 0) as file:
        os.posix_fadvise(file.fileno(), offset, min(length, _PREFETCH_BYTES), os.POSIX_FADV_WILLNEED)
