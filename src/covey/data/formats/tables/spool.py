"""Cleans a table's rows, and keeps them on disk until their types are known."""

import functools
from collections.abc import Iterator
from dataclasses import replace
from itertools import chain, pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from covey.data.arguments import known_column
from covey.data.columns import field, is_number, meaning
from covey.data.formats.tables import rows as table_rows
from covey.data.formats.tables.cells import Columns, TextTypes, cleaned
from covey.data.formats.tables.part import Part
from covey.data.formats.tables.values import ValueTypes, plain_type
from covey.data.reading import Reading
from covey.data.spelling import matching_names
from covey.errors import DataError

_CHUNK_BYTES = 2**22


class Chunk(NamedTuple):
    splits: pa.Array
    clients: pa.Array
    origins: NDArray[np.int64]
    """For each row, its file's number and its own."""
    values: pa.Table


class Spool:
    """Holds chunks of rows in a file. A chunk's columns are row number, split and client, and then the values."""

    def __init__(self, folder: Path, options: Reading) -> None:
        self._path, self._options = folder / "rows", options
        self._verbatim = {*options.verbatim, *options.text_columns}
        self._text, self._values = TextTypes(options), ValueTypes()
        self._omissions = table_rows.Omissions()
        self._parts: list[Part] = []
        self._chunks: list[int] = []
        """The part that each chunk comes from."""
        self._names: dict[str, None] = {}
        self._id_types: set[pa.DataType] = set()
        self._rows = self._bytes = 0

    @property
    def places(self) -> list[str]:
        return [part.place for part in self._parts]

    def notes(self) -> list[str]:
        filled = set(self._chunks)
        empty = [f"{place} has no rows." for number, place in enumerate(self.places) if filled and number not in filled]
        return [*(note for part in self._parts for note in part.notes), *empty, *self._omissions.notes()]

    def no_rows(self) -> DataError:
        return DataError(" ".join([f"{self._parts[0].place} has no rows to read.", *self.notes()]))

    def rows_per_chunk(self) -> int:
        size = max(_CHUNK_BYTES, 2**12 * len(self._names))
        return min(2**15, max(1, size * self._rows // max(self._bytes, 1)))

    def add(self, part: Part) -> None:
        self._parts.append(replace(part, tables=()))
        options, row, rows_before = self._options, part.first_row, self._rows
        where = functools.partial(_row, part.place)
        blanks: dict[str, list[int]] = {}
        for table, following in pairwise(chain[Any](part.tables, [None])):
            numbers, row = np.arange(row, row + len(table)), row + len(table)
            if not len(table):
                continue
            table = self._renamed(table)
            columns = {name: _plain(cells) for name, cells in zip(table.column_names, table.columns, strict=True)}
            text = {name: cells for name, cells in columns.items() if name not in self._verbatim}
            columns |= cleaned(text, options)
            missing = table_rows.gaps(columns)
            kept = np.asarray(~missing.all(0))
            captions = [columns[name] for name in {next(iter(columns)), options.client} & text.keys()]
            for why, marked in {
                "repeating the header": table_rows.repeated_headers(columns, kept),
                "of totals": table_rows.totals(captions, missing, kept, following is None),
            }.items():
                self._omissions.leave_out(why, numbers[marked], where)
                kept &= ~marked
            owners = []
            keys = {"split": (options.split_column, part.split), "client id": (options.client, part.client)}
            for what, (name, default) in keys.items():
                ids = pa.repeat(default, len(table)) if name is None else _ids(columns, name, part, name in text)
                is_blank = np.asarray(ids.is_null())
                self._omissions.leave_out(f"with no {what}", blank := numbers[kept & is_blank], where)
                if name and name not in options.require:
                    blanks.setdefault(name, []).extend(blank.tolist())
                kept &= ~is_blank
                owners.append(ids)
            if kept.any():
                owners[0] = pc.utf8_lower(owners[0].cast(pa.string()))  # Train and train are one split
                fields = [
                    column for column in table.schema if column.name not in (options.split_column, options.client)
                ]
                chunk = pa.record_batch(
                    [numbers, *owners, *(columns[column.name] for column in fields)],
                    schema=pa.schema(
                        [("", pa.int64()), *(("", ids.type) for ids in owners)]
                        + [column.with_type(columns[column.name].type).with_nullable(True) for column in fields]
                    ),
                ).filter(kept)
                self._append(chunk, part)
                # Pages, and so a saved run's digest of its data, follow from this size. So it is that before cleaning.
                written = table.select([column.name for column in fields]).filter(kept)
                self._bytes += written.nbytes + sum(pa.concat_arrays([key]).nbytes for key in chunk.columns[:3])
        for name, rows in blanks.items():
            table_rows.refuse_many_blanks(part.place, name, rows, kept=self._rows - rows_before)

    def _renamed(self, table: pa.Table) -> pa.Table:
        """Spells the columns' names as the options do, or else as the first file does."""
        options = self._options
        wanted = filter(None, (options.client, options.split_column, *options.require, *options.verbatim, *self._names))
        names = {column: name for name, column in matching_names(wanted, table.column_names).items()}
        return table.rename_columns([names.get(name, name) for name in table.column_names])

    def _append(self, chunk: pa.RecordBatch, part: Part) -> None:
        fields, numbers = list(chunk.schema)[3:], chunk[0].to_numpy()
        text = {}
        for column, cells in zip(fields, chunk.columns[3:], strict=True):
            if self._is_text(column):
                text[column.name] = cells
            elif cells.null_count < len(cells) or column.name not in self._values:
                self._values.observe(column, cells, _row(part.place, numbers[np.asarray(cells.is_valid()).argmax()]))
        self._text.observe(text, part.place, lambda row: _row(part.place, numbers[row]))
        if part.has_header and self._chunks[-1:] != [len(self._parts) - 1]:
            self._check_header([column.name for column in fields], part.place)
        self._names |= dict.fromkeys(column.name for column in fields)
        self._id_types.add(chunk[2].type)
        with self._path.open("ab") as file, pa.ipc.new_stream(file, chunk.schema) as stream:
            stream.write_batch(chunk)
        self._chunks.append(len(self._parts) - 1)
        self._rows += len(chunk)

    def _check_header(self, names: list[str], place: str) -> None:
        """Refuses a file whose named columns are not those of the first."""
        if self._chunks:
            first = self._parts[self._chunks[0]].place
            for lacking, having, absent in (
                (place, first, self._names.keys() - names),
                (first, place, set(names) - self._names.keys()),
            ):
                if named := sorted(name for name in absent if not name.startswith("column ")):
                    raise DataError(f"{lacking} has no column {named[0]!r}, which {having} has. Add or rename it.")

    def _is_text(self, column: pa.Field) -> bool:
        return column.type == pa.string() and column.name not in self._verbatim and not meaning(column)

    def typed(self) -> tuple[pa.Schema, Iterator[Chunk]]:
        """Returns the values' schema, and the converted chunks."""
        if not self._chunks:
            raise self.no_rows()
        options, place = self._options, self._parts[0].place
        keys = (options.client, options.split_column)
        for name in (*options.require, *options.verbatim):
            if name not in keys:
                known_column(name, self._names, place)
        fields = ((self._field(name), self._is_empty(name)) for name in self._names)
        schema = pa.schema(
            column for column, is_empty in fields if not (is_empty and column.name.startswith("column "))
        )
        if not schema.names:
            raise DataError(f"{place} has no column besides the client's.")
        return schema, self._converted(schema, [name for name in options.require if name not in keys])

    def _is_empty(self, name: str) -> bool:
        return self._text.type_of(name) == pa.null() and not self._values.rows[name]

    def _field(self, name: str) -> pa.Field:
        """Returns the type that holds both the column's text and its other values."""
        kind, has_gaps = self._text.type_of(name), self._text.rows[name] + self._values.rows[name] < self._rows
        if kind == pa.null():
            return self._values.field(name, has_gaps) if name in self._values else field(name, pa.float64())
        if self._values.rows[name]:
            other = self._values.field(name, False)
            if pa.types.is_nested(other.type) or pa.types.is_binary(other.type):
                raise DataError(
                    f"{self._values.places[name]}: the column {name!r} holds {other.type}, but other rows hold text. "
                    "Give every row the same type."
                )
            if kind != other.type:
                kind = pa.float64() if is_number(kind) and is_number(other.type) else pa.string()
        return field(name, pa.float64() if has_gaps and is_number(kind) else kind)

    def _converted(self, schema: pa.Schema, required: list[str]) -> Iterator[Chunk]:
        id_type = pa.int64() if self._id_types == {pa.int64()} else pa.string()
        types = dict(zip(schema.names, schema.types, strict=True))
        with self._path.open("rb") as file:
            for number in self._chunks:
                part, [chunk] = self._parts[number], pa.ipc.open_stream(file)
                columns = dict(zip(chunk.schema.names[3:], chunk.columns[3:], strict=True))
                text = {
                    name: cells
                    for name, cells in columns.items()
                    if cells.type == pa.string() and types.get(name, pa.string()) != pa.string()
                }
                numeric = {name: cells for name, cells in text.items() if is_number(types[name])}
                columns |= dict.fromkeys(text, pa.nulls(len(chunk)))
                columns |= self._text.convert(numeric, types, part.place, part.prefers_point)
                absent = pa.nulls(len(chunk))
                values = {
                    column.name: self._values.convert(column, columns.get(column.name, absent)) for column in schema
                }
                kept, numbers = np.ones(len(chunk), bool), chunk[0].to_numpy()
                for name in required:
                    lacking = kept & np.asarray(values[name].is_null(nan_is_null=True))
                    self._omissions.leave_out(f"with no {name}", numbers[lacking], functools.partial(_row, part.place))
                    kept &= ~lacking
                yield Chunk(
                    chunk[1].filter(kept),
                    chunk[2].cast(id_type).filter(kept),
                    np.stack([np.full(kept.sum(), number), numbers[kept]], 1),
                    pa.table(list(values.values()), schema=schema).filter(kept),
                )


def _row(place: str, number: int) -> str:
    return f"{place}, row {number}"


def _plain(cells: pa.ChunkedArray) -> pa.Array:
    """Returns one array, in which UUIDs and text of any kind are plain strings."""
    array = cells.chunk(0) if cells.num_chunks == 1 else cells.combine_chunks()
    if isinstance(array, pa.UuidArray):
        return pa.array([value and str(value) for value in array.to_pylist()], pa.string())
    is_text = array.type != pa.string() and plain_type(array.type) == pa.string()
    return array.cast(pa.string()) if is_text else array


def _ids(columns: Columns, name: str, part: Part, is_cleaned: bool) -> pa.Array:
    """Returns a column of client ids or splits, as text or whole numbers. pandas makes floats of ids that have gaps."""
    ids = columns[known_column(name, columns, part.place)]
    kind = plain_type(ids.type)
    try:
        if pa.types.is_integer(kind) or pa.types.is_floating(kind):
            ids = pc.if_else(ids.is_null(nan_is_null=True), None, ids.cast(kind))
            return ids.cast(pa.string() if part.has_header else pa.int64())
        ids = ids.cast(pa.string())
    except pa.ArrowException:
        raise DataError(
            f"{part.place}: the column {name!r} holds {ids.type}, and ids must be text or whole numbers."
        ) from None
    return pc.replace_substring_regex(ids, r"^(-?\d+)\.0+$", r"\1") if is_cleaned else ids
