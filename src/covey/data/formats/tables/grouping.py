"""Groups a table's rows by client. DuckDB sorts them, on disk if they exceed memory."""

import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import duckdb
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from covey.data.formats.tables.part import Part
from covey.data.formats.tables.spool import Chunk, Spool
from covey.data.reading import Reading
from covey.data.spelling import MISSING_WORDS, VAGUE_WORDS, folded, usual_first
from covey.data.store.writer import StoreWriter
from covey.errors import StorageError

_SORT_MEMORY = "256MB"
_MOST_LOOSE_COLUMNS = 32
_SPELLINGS = """
    WITH doubtful AS (
        SELECT folded FROM (SELECT DISTINCT folded, client FROM rows)
        GROUP BY folded HAVING count(*) > 1 OR list_contains(?, folded)
    )
    SELECT list((client, times, file, line) ORDER BY client) FROM (
        SELECT folded, client, count(*) AS times, arg_min(file, rowid) AS file, arg_min(line, rowid) AS line
        FROM rows SEMI JOIN doubtful USING (folded) GROUP BY folded, client
    )
    GROUP BY folded ORDER BY folded
"""
"""Selects the ids that have several spellings or a suspect one, with each spelling's count and first place.

They are picked out first, because DuckDB cannot move a list for every client to disk.
"""


def write_grouped(parts: Iterable[Part], store: StoreWriter, options: Reading) -> None:
    with tempfile.TemporaryDirectory(dir=store.folder, prefix=".sort-") as scratch:
        spool = Spool(Path(scratch), options)
        for part in parts:
            spool.add(part)
        schema, chunks = spool.typed()
        packing = _Packing(schema)
        merges_ids = bool(options.client) and options.client not in options.verbatim
        settings = {
            "memory_limit": _SORT_MEMORY,
            "threads": 1,
            "temp_directory": f"{scratch}/spill",
            "autoinstall_known_extensions": False,
        }
        try:
            with duckdb.connect(f"{scratch}/sort.duckdb", config=settings) as database:  # type: ignore[arg-type]
                for index, chunk in enumerate(chunks):
                    relation = database.from_arrow(_keyed(chunk, packing, merges_ids))
                    (relation.insert_into if index else relation.create)("rows")
                notes = _merge_ids(database, spool.places, options.client or "") if merges_ids else []
                ordered = database.sql("SELECT * EXCLUDE (folded) FROM rows ORDER BY split, client, rowid")
                for batch in ordered.to_arrow_reader(spool.rows_per_chunk()):
                    table = packing.unpack(batch.columns[4:])
                    origins = np.stack([batch["file"].to_numpy(), batch["line"].to_numpy()], 1)
                    for split, start, stop in _runs(batch["split"]):
                        writer = store.split(split)
                        for client, first, last in _runs(batch["client"][start:stop]):
                            writer.index.add(client, last - first)
                        writer.extend(table[start:stop])
                        writer.add_origins(origins[start:stop])
        except (duckdb.IOException, duckdb.OutOfMemoryException) as error:
            raise StorageError(f"Sorting the rows in {scratch} failed: {error}") from None
    if not store.splits:
        raise spool.no_rows()
    for writer in store.splits.values():
        writer.notes, writer.places = [*spool.notes(), *notes], spool.places


class _Packing:
    """Packs a wide table's columns of one plain type into one list per row. DuckDB needs memory for every column."""

    def __init__(self, schema: pa.Schema) -> None:
        self._schema = schema
        by_type: dict[pa.DataType, list[int]] = {}
        for index, kind in enumerate(schema.types):
            by_type.setdefault(kind, []).append(index)
        self._groups: list[list[int]] = []
        for kind, group in by_type.items():
            is_packed = len(group) > _MOST_LOOSE_COLUMNS and not pa.types.is_nested(kind)
            self._groups += [group] if is_packed else [[index] for index in group]

    def pack(self, table: pa.Table) -> Iterator[pa.Array]:
        for group in self._groups:
            if len(group) == 1:
                yield table[group[0]]
                continue
            cells = pa.chunked_array([chunk for index in group for chunk in table[index].chunks], table[group[0]].type)
            by_row = cells.combine_chunks().take(_transposition(len(group), len(table)))
            yield pa.ListArray.from_arrays(np.arange(len(table) + 1, dtype=np.int32) * len(group), by_row)

    def unpack(self, arrays: list[pa.Array]) -> pa.Table:
        columns: dict[int, pa.Array] = {}
        for group, array in zip(self._groups, arrays, strict=True):
            rows = len(array)
            cells = array if len(group) == 1 else array.flatten().take(_transposition(rows, len(group)))
            cells = cells.cast(self._schema.field(group[0]).type)
            columns |= {index: cells.slice(place * rows, rows) for place, index in enumerate(group)}
        return pa.table([columns[index] for index in sorted(columns)], schema=self._schema)


def _transposition(rows: int, columns: int) -> Any:
    return np.arange(rows * columns).reshape(rows, columns).T.ravel()


def _keyed(chunk: Chunk, packing: _Packing, merges_ids: bool) -> pa.Table:
    ids = chunk.clients.dictionary_encode()
    spellings = map(folded, ids.dictionary.to_pylist()) if merges_ids else [""] * len(ids.dictionary)
    keys = {"split": chunk.splits, "client": chunk.clients, "file": chunk.origins[:, 0], "line": chunk.origins[:, 1]}
    values = {f"c{index}": array for index, array in enumerate(packing.pack(chunk.values))}
    return pa.table(keys | values | {"folded": pa.array(spellings, pa.string()).take(ids.indices)})


def _merge_ids(database: duckdb.DuckDBPyConnection, places: list[str], column: str) -> list[str]:
    """Gives each client its commonest spelling. Returns notes on those, and on ids that may mark a missing value."""
    suspects = MISSING_WORDS | VAGUE_WORDS
    notes, renames = [], []
    for (spellings,) in database.execute(_SPELLINGS, [sorted(suspects)]).fetchall():
        first = {client: f"{places[file]}, row {row}" for client, _, file, row in spellings}
        usual, *others = usual_first({client: times for client, times, *_ in spellings})
        renames += [{"old": other, "new": usual, "place": first[other]} for other in others]
        if folded(usual) in suspects:
            notes.append(
                f"{first[usual]}: {usual!r} in the column {column!r} is taken as a client. "
                "If it marks a missing value, add it to missing_values."
            )
    if renames:
        database.register("renames", pa.Table.from_pylist(renames))
        database.execute("UPDATE rows SET client = renames.new FROM renames WHERE client = renames.old")
        shown = "; ".join("{old!r} as {new!r} ({place})".format(**rename) for rename in renames[:3])
        notes.append(
            f"Read {len(renames):,} other spelling{'s' * (len(renames) > 1)} of an id in the column {column!r}: "
            f"{shown}. If they are different clients, set verbatim = [{column!r}]."
        )
    return notes


def _runs(values: pa.Array) -> Iterator[tuple[Any, int, int]]:
    encoded = pc.run_end_encode(values)
    ends = encoded.run_ends.to_pylist()
    return zip(encoded.values.to_pylist(), [0, *ends[:-1]], ends, strict=True)
