"""Packs a table's rows so that DuckDB can sort them in a fixed amount of memory, and unpacks them afterwards.

DuckDB needs memory for every column, and holds 2,048 rows at a time however large they are.
"""

from collections.abc import Iterable, Iterator
from itertools import pairwise
from typing import Any, BinaryIO

import numpy as np
import pyarrow as pa

from covey.data.formats.tables.values import plain_type

_MOST_LOOSE_COLUMNS = 32
_LARGE_CELL_BYTES = 2**11
"""A row is large if it has more than this for each of its variable columns, counting at most four."""
_PIECE_BYTES = 2**26
_STAND_INS = {pa.duration(unit): pa.int64() for unit in ("s", "ms", "us", "ns")} | {pa.uuid(): pa.binary(16)}
"""DuckDB would give these types back as others, which Arrow cannot cast."""


class Packing:
    """Joins a wide table's columns of one plain type into one list per row, and sets large rows aside.

    The text, bytes and lists of a large row wait in `file`. DuckDB gets nulls in their place, and where they are.
    """

    def __init__(self, schema: pa.Schema, file: BinaryIO) -> None:
        self._schema, self._file = schema, file
        by_type: dict[pa.DataType, list[int]] = {}
        for index, kind in enumerate(schema.types):
            by_type.setdefault(kind, []).append(index)
        self._groups: dict[str, list[int]] = {}
        fields = []
        for kind, indices in by_type.items():
            is_joined = len(indices) > _MOST_LOOSE_COLUMNS and not pa.types.is_nested(kind)
            for group in [indices] if is_joined else [[index] for index in indices]:
                self._groups[name := f"c{len(self._groups)}"] = group
                fields.append(pa.field(name, plain_type(pa.list_(kind) if is_joined else kind, _STAND_INS)))
        self._packed = pa.schema(fields)
        self._variable = pa.schema(field for field in fields if not pa.types.is_primitive(field.type))
        """The packed columns whose cells may have any size."""

    def pack(self, table: pa.Table) -> dict[str, pa.Array]:
        packed = pa.record_batch(
            [_joined(table.select(self._groups[field.name])).cast(field.type) for field in self._packed], self._packed
        )
        variable = packed.select(self._variable.names)
        offsets, sizes = np.zeros((2, len(table)), np.int64)
        for row in _large_rows(variable, 0):
            offsets[row] = self._file.tell()
            sizes[row] = self._file.write(variable.slice(row, 1).serialize())
        if sizes.any():
            variable = variable.take(pa.array(np.arange(len(table)), mask=sizes > 0))
        return _columns(packed) | _columns(variable) | {"offset": pa.array(offsets), "size": pa.array(sizes)}

    def unpack(self, batches: Iterable[pa.RecordBatch]) -> Iterator[tuple[pa.RecordBatch, pa.Table]]:
        """Yields packed rows with their values. A batch comes in pieces if the sort has gathered many large rows."""
        for batch in batches:
            _, starts = np.unique(batch["size"].to_numpy().cumsum() // _PIECE_BYTES, return_index=True)
            for start, stop in pairwise([*starts.tolist(), len(batch)]):
                yield batch[start:stop], self._values(batch[start:stop])

    def _values(self, rows: pa.RecordBatch) -> pa.Table:
        packed = _columns(rows) | self._restored(rows)
        columns: dict[int, pa.Array] = {}
        for name, group in self._groups.items():
            array, count = packed[name], len(rows)
            cells = array if len(group) == 1 else array.flatten().take(_transposition(count, len(group)))
            cells = cells.cast(kind := self._schema.field(group[0]).type)
            if pa.types.is_nested(kind) or pa.types.is_duration(kind):
                # DuckDB leaves stray bytes under their nulls. Without those, equal tables get equal checksums.
                cells = cells.take(np.arange(len(cells)))
            columns |= {index: cells.slice(place * count, count) for place, index in enumerate(group)}
        return pa.table([columns[index] for index in sorted(columns)], schema=self._schema)

    def _restored(self, rows: pa.RecordBatch) -> dict[str, pa.Array]:
        """Returns the columns of which cells were set aside, with those cells back in place."""
        offsets, sizes = rows["offset"].to_numpy(), rows["size"].to_numpy()
        if not (is_aside := sizes > 0).any():
            return {}
        pieces = [rows.select(self._variable.names).cast(self._variable)]
        for offset, size in zip(offsets[is_aside].tolist(), sizes[is_aside].tolist(), strict=True):
            self._file.seek(offset)
            pieces.append(pa.ipc.read_record_batch(pa.py_buffer(self._file.read(size)), self._variable))
        order = np.where(is_aside, len(rows) - 1 + is_aside.cumsum(), np.arange(len(rows)))
        return {name: pa.concat_arrays([piece[name] for piece in pieces]).take(order) for name in self._variable.names}


def _columns(rows: pa.RecordBatch) -> dict[str, pa.Array]:
    return dict(zip(rows.column_names, rows.columns, strict=True))


def _joined(columns: pa.Table) -> pa.Array:
    """Returns a lone column as it is, and several as a list for each row."""
    rows, width = columns.shape
    cells = pa.chunked_array([chunk for column in columns.columns for chunk in column.chunks], columns[0].type)
    if width == 1:
        return cells.combine_chunks()
    by_row = cells.combine_chunks().take(_transposition(width, rows))
    return pa.ListArray.from_arrays(np.arange(rows + 1, dtype=np.int32) * width, by_row)


def _transposition(rows: int, columns: int) -> Any:
    return np.arange(rows * columns).reshape(rows, columns).T.ravel()


def _large_rows(rows: pa.RecordBatch, first: int) -> Iterator[int]:
    """Finds the large rows by halving, which works for cells of any type."""
    if rows.nbytes <= _LARGE_CELL_BYTES * min(rows.num_columns, 4):
        return
    if half := len(rows) // 2:
        yield from _large_rows(rows[:half], first)
        yield from _large_rows(rows[half:], first + half)
    else:
        yield first
