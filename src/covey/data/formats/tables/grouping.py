"""Groups a table's rows by client. DuckDB sorts them, on disk if they exceed memory."""

import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import duckdb
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from covey.data.formats.tables.packing import Packing
from covey.data.formats.tables.part import Part
from covey.data.formats.tables.spool import Chunk, Spool
from covey.data.reading import Reading
from covey.data.spelling import MISSING_WORDS, VAGUE_WORDS, folded, usual_first
from covey.data.store.writer import StoreWriter
from covey.errors import StorageError

_SORT_MEMORY = "256MB"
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
    with (
        tempfile.TemporaryDirectory(dir=store.folder, prefix=".sort-") as scratch,
        Path(scratch, "large").open("w+b") as large_rows,
    ):
        spool = Spool(Path(scratch), options)
        for part in parts:
            spool.add(part)
        schema, chunks = spool.typed()
        packing = Packing(schema, large_rows)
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
                for batch, table in packing.unpack(ordered.to_arrow_reader(spool.rows_per_chunk())):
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


def _keyed(chunk: Chunk, packing: Packing, merges_ids: bool) -> pa.Table:
    ids = chunk.clients.dictionary_encode()
    spellings = map(folded, ids.dictionary.to_pylist()) if merges_ids else [""] * len(ids.dictionary)
    keys = {"split": chunk.splits, "client": chunk.clients, "file": chunk.origins[:, 0], "line": chunk.origins[:, 1]}
    return pa.table(keys | packing.pack(chunk.values) | {"folded": pa.array(spellings, pa.string()).take(ids.indices)})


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
