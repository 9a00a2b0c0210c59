"""Streams a table to predict on. It is cleaned as training data is, but keeps its order and leaves no cache."""

import functools
import logging
import math
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor

from covey.data import images
from covey.data.columns import Decoder, meaning, tensor_array, tensor_field
from covey.data.formats.tables.files import read_part, reasons_to_leave_out
from covey.data.formats.tables.part import Part, column_of
from covey.data.formats.tables.spool import Spool
from covey.data.locating import python_values
from covey.data.opening import explained
from covey.errors import DataError, printable
from covey.runs.prediction.interface import INPUTS
from covey.runs.prediction.rows import RawBatch, Request

logger = logging.getLogger("covey")

_POSITION = "\0position"
"""A column that keeps a row in memory from being left out as blank, as a total or as a repeated header."""
_ORIGINS = ("file", "row")


def from_files(files: Sequence[Path], others: Sequence[Path], request: Request) -> Iterator[RawBatch]:
    with explained():
        reasons = reasons_to_leave_out(files, others, request.reading)
        for file, reason in reasons.items():
            logger.warning("Left out %s: %s", file, reason)
        chosen = sorted({*files, *others} - reasons.keys())
        yield from _batches((_opened(file, request) for file in chosen), request, _ORIGINS * (len(chosen) > 1))


def _opened(file: Path, request: Request) -> Part:
    """Opens a file under its own header. Without one it may have the run's columns, with or without the label."""
    reading, label = request.reading, getattr(getattr(request.preprocessing.encoder, "settings", None), "label", None)
    attempts: list[Sequence[str] | None] = [reading.names]
    if "names" not in request.options:
        inherited = [reading.names, [name for name in reading.names or () if name != label], list(request.columns)]
        attempts = [None, *(inherited if reading.names else ())]
        if (inputs := request.columns.get(INPUTS)) and not request.preprocessing.interface.is_named:
            attempts.append([f"value {number}" for number in range(math.prod(inputs.shape))])
    errors = []
    for names in attempts:
        try:
            part = read_part(file, reading.replace(names=names))
            if (first := next(tables := iter(part.tables), None)) is None:
                return part
            _wanted(first.column_names, part.place, request)
            if attempts[1:] and names and part.notes:  # it has a header, and of other columns
                break
            if names and [str(cells[0]) for cells in first.columns] == list(map(str, range(first.num_columns))):
                return replace(part, tables=chain([first[1:]], tables), first_row=part.first_row + 1)  # pandas' header
            if attempts[1:] and names and reading.names:
                logger.info("%s has no header, so its columns are taken to be %s.", file, ", ".join(names))
            return replace(part, tables=chain([first], tables))
        except DataError as error:
            errors.append(error)
    raise errors[0]


def _wanted(present: Sequence[str], place: str, request: Request) -> dict[str, str]:
    """Maps the columns to read to their names in the table. Inputs without names take all others, in order."""
    absent_origins = [name for name in _ORIGINS if name not in present and name not in request.columns]
    names = request.matched([*present, *absent_origins], place)
    in_table = set(present)
    names = {name: written for name, written in names.items() if written in in_table}
    if request.preprocessing.interface.is_named:
        return names
    taken = {*names.values(), _POSITION}
    values, inputs = [name for name in present if name not in taken], request.columns[INPUTS]
    if not inputs or len(values) != math.prod(inputs.shape):
        raise DataError(
            f"The run's inputs had no names, so each of a table's columns is one of their "
            f"{math.prod(inputs.shape) if inputs else 0} values, but {place} has {len(values)}. "
            "List the others, such as an id or the label, under keep."
        )
    return names | {name: name for name in values}


def from_memory(rows: Any, request: Request) -> Iterator[RawBatch]:
    """Takes a data frame, an Arrow table, a dict of columns, a list of dicts, or one dict for a single row."""
    if isinstance(rows, pa.Table | pa.RecordBatch):
        rows = dict(zip(rows.column_names, rows.columns, strict=True))
    elif isinstance(rows, Sequence) and all(isinstance(row, Mapping) for row in rows):
        rows = {name: [row.get(name) for row in rows] for name in dict.fromkeys(chain.from_iterable(rows))}
    elif hasattr(rows, "columns"):
        rows = {name: rows[name] for name in rows.columns}
    if not isinstance(rows, Mapping):
        raise DataError(f"predict takes a path, a table, an array or a list of rows, and not a {type(rows).__name__}.")
    if any(isinstance(value, str | bytes) or not np.iterable(value) for value in rows.values()):
        rows = {name: [value] for name, value in rows.items()}
    if len(lengths := {len(values) for values in rows.values()}) > 1:
        raise DataError(f"The columns should be equally long, but have from {min(lengths)} to {max(lengths)} values.")
    if not any(lengths):
        return iter(())
    rows = {str(name): values for name, values in rows.items()}
    wanted = _wanted(list(rows), "The table", request).values()
    columns = [(pa.field(_POSITION, pa.int64()), pa.array(np.arange(max(lengths))))]
    columns += [_arrow(name, rows[name]) for name in rows if name in wanted]
    table = pa.table([array for _, array in columns], schema=pa.schema(field for field, _ in columns))
    return _batches([Part("The table", (table.slice(at, 2**13) for at in range(0, len(table), 2**13)))], request, ())


def _arrow(name: str, values: Any) -> tuple[pa.Field, Any]:
    values = values.detach().cpu().numpy() if isinstance(values, Tensor) else values
    first = next(iter(values))
    if isinstance(first, Image.Image):
        values = list(map(images.encode, values))
    elif isinstance(first, np.ndarray | Tensor) and len({np.shape(value) for value in values}) == 1:
        stacked = np.stack(list(map(np.asarray, values)))
        return (field := tensor_field(name, stacked.dtype, stacked.shape[1:])), tensor_array(stacked, field)
    try:
        array = values if isinstance(values, pa.ChunkedArray) else pa.array(values, from_pandas=True)
    except (pa.ArrowException, TypeError):  # text among numbers
        array = column_of([None if isinstance(value, float) and math.isnan(value) else value for value in values])
    return pa.field(name, array.type), array


def _batches(parts: Iterable[Part], request: Request, origins: Sequence[str]) -> Iterator[RawBatch]:
    """Reads all the rows to a temporary file first, since a column's type is known only at its end."""
    with tempfile.TemporaryDirectory(prefix="covey-") as folder:
        spool, wanted = None, dict[str, str]()
        for part in parts:
            tables = iter(part.tables)
            first = next(tables, pa.table({}))
            names = _wanted(first.column_names, part.place, request) if first.num_columns else {}
            if not spool:
                # A column that the model does not read stays as written. The first may tell a row of totals.
                reading, wanted = request.reading, names
                unread = {*first.column_names[1:], *request.keep} - {*names.values(), *names} | {*request.keep}
                text = {*reading.verbatim, *reading.text_columns, *unread - request.columns.keys()}
                text |= {*getattr(request.preprocessing.task, "text_columns", ())}
                options = {"client": None, "split_column": None, "require": (), "verbatim": (), "text_columns": [*text]}
                spool = Spool(Path(folder), reading.replace(**options))
            renames = {written: name for name, written in names.items()}
            spool.add(replace(part, tables=(_renamed(table, renames) for table in chain([first], tables))))
        assert spool
        schema, chunks = spool.typed()
        for note in spool.notes():
            logger.warning("%s", note)
        kept = list(dict.fromkeys([*origins, *request.keep]))
        read = [name for name in wanted if name in schema.names]
        pictures = [name for name in read if name in request.columns and "mode" in meaning(schema.field(name))]
        decoder = Decoder(pa.schema(schema.field(name) for name in read if name not in pictures))
        places, previous, has_warned = spool.places, np.empty((0, 2), np.int64), "row" in kept
        for chunk in chunks:
            numbers, previous = np.concatenate([previous, chunk.origins]), chunk.origins[-1:]
            if not has_warned and (has_warned := len(skips := np.flatnonzero(np.diff(numbers[:, 1]) > 1)) > 0):
                logger.warning(
                    "%s holds no example, so the predictions below it do not line up with the file's rows. To match "
                    "them, keep an id, or 'row'.",
                    _where(places, numbers + np.array([0, 1]), int(skips[0])),
                )
            for start in range(0, len(chunk.values), request.batch_size):
                table = chunk.values.slice(start, request.batch_size).combine_chunks()
                at = chunk.origins[start : start + len(table)]
                where = functools.partial(_where, places, at)
                columns = decoder(table.select(decoder.schema.names).to_batches()[0], where) if decoder.schema else {}
                columns |= {name: request.decoded(name, table[name].to_pylist(), where) for name in pictures}
                known = {"file": [places[file] for file in at[:, 0]], "row": at[:, 1]}
                copied = {name: python_values(columns[name]) if name in columns else known[name] for name in kept}
                yield RawBatch(_model_columns(columns, request, where), len(table), where, copied)


def _model_columns(columns: dict[str, Any], request: Request, where: Any) -> dict[str, Any]:
    if request.preprocessing.interface.is_named:
        return {name: columns[name] for name in request.columns if name in columns}
    values = {name: column for name, column in columns.items() if name not in request.keep}
    if text := [name for name, column in values.items() if not isinstance(column, Tensor)]:
        raise DataError(f"The column {printable(text[0])!r} is not all numbers, from {where(0)} on. Fix it.")
    return {INPUTS: torch.stack([column.double() for column in values.values()], 1)}


def _renamed(table: pa.Table, names: Mapping[str, str]) -> pa.Table:
    return table.rename_columns([names.get(name, name) for name in table.column_names])


def _where(places: Sequence[str], origins: NDArray[np.int64], row: int) -> str:
    return f"{places[origins[row, 0]]}, row {origins[row, 1]}"
