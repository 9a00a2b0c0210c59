"""Reads the rows to predict on, in their order and a batch at a time: files, pictures, or data in memory."""

import functools
import logging
import math
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from covey.core.tree import take_rows, tensors_of
from covey.data import FederatedData, images
from covey.data.clients import as_federated
from covey.data.formats.listing import list_files
from covey.data.formats.recognition import find_files
from covey.data.locating import python_values
from covey.data.opening import Dataset, explained, is_hugging_face
from covey.data.reading import Reading
from covey.data.spelling import matching_names
from covey.errors import DataError, SettingsError, abridged, listed, suggest
from covey.runs.prediction.interface import INPUTS, TARGETS, Column
from covey.runs.prediction.preprocessing import Columns, Preprocessing, steps_of

logger = logging.getLogger("covey")

_LARGE_BATCH, _SMALL_BATCH = 1024, 32


@dataclass(frozen=True)
class RawBatch:
    columns: Columns
    rows: int
    where: Callable[[int], str]
    """Names one of the batch's rows."""
    kept: Columns = field(default_factory=dict)
    """The columns that go into the result as they are."""
    is_prepared: bool = False
    """Whether the data has been through its preprocessing, so that its column `INPUTS` is the model's."""


@dataclass(frozen=True)
class Request:
    """A prediction request: the columns that the model needs, those to keep, and how to read them."""

    preprocessing: Preprocessing
    keep: Sequence[str]
    options: Mapping[str, Any]
    """The user's reading options, which come before the run's."""

    @functools.cached_property
    def reading(self) -> Reading:
        options = {name: value for name, value in self.options.items() if name != "split"}
        return self.preprocessing.interface.reading.replace(**options)

    @functools.cached_property
    def columns(self) -> dict[str, Column | None]:
        return self.preprocessing.columns

    @property
    def batch_size(self) -> int:
        values = sum(math.prod(column.shape) for column in self.columns.values() if column)
        return _SMALL_BATCH if self.preprocessing.task or values > 512 else _LARGE_BATCH

    @functools.cached_property
    def picture(self) -> str | None:
        """The column that takes pictures, if there is just one."""
        names = [name for name, column in self.columns.items() if self.takes_any_size or (column and column.picture)]
        return names[0] if len(names) == 1 else None

    @property
    def takes_any_size(self) -> bool:
        return any(getattr(step, "takes_any_size", False) for step in self.preprocessing.steps)

    def matched(self, present: Iterable[str], place: str) -> dict[str, str]:
        """Maps each wanted column that is there to its name in the rows. Raises if one that is needed is absent."""
        present = list(present)
        names = matching_names([*self.columns, *self.keep], present)
        needed = [*(self.columns if self.preprocessing.encoder else ()), *self.keep]
        if absent := [name for name in needed if name not in names]:
            shown = abridged(map(repr, absent), 8)
            why = "the model needs" if absent[0] in self.columns else "is to be kept"
            raise DataError(f"{place} has no column {shown}, which {why}. {suggest(absent[0], present)}")
        return names

    def decoded(self, name: str, sources: Sequence[bytes | str], where: Callable[[int], str]) -> Any:
        """Decodes pictures to the size, the channels and the levels that the run's had."""
        column = self.columns[name]
        if self.takes_any_size or not (column and column.picture):
            return [
                images.decode([source], "RGB", None, functools.partial(_shifted, where, row))[0]
                for row, source in enumerate(sources)
            ]
        pixels = images.decode(sources, column.picture, column.size, where, drops_colour=True)
        if pixels.ndim == 4 and column.has_channels_first:
            pixels = pixels.permute(0, 3, 1, 2)
        pixels = pixels / 255 if pixels.dtype is torch.uint8 and column.dtype != "uint8" else pixels
        return pixels.reshape(len(sources), *column.shape)

    def only_column(self, what: str) -> str:
        """Returns the one column that rows without names can stand for."""
        columns = self.columns
        if not self.preprocessing.encoder and len(columns) > 1:  # a map may read the label too
            columns = {name: column for name, column in columns.items() if column and column.shape} or columns
        if len(columns) != 1:
            shown = abridged(columns, 8)
            raise DataError(
                f"The model takes named columns ({shown}), and not {what}. Pass a table or a dict of columns."
            )
        return next(iter(columns))


def _shifted(where: Callable[[int], str], start: int, row: int) -> str:
    return where(start + row)


def _numbered(row: int) -> str:
    return f"row {row + 1}"


def read_rows(rows: Any, request: Request) -> Iterator[RawBatch]:
    if isinstance(rows, str | os.PathLike):
        return _from_path(rows, request)
    if is_hugging_face(rows):
        return _from_data(Dataset(rows).open(request.options.get("split")), request)
    if isinstance(rows, FederatedData | torch.utils.data.Dataset):
        return _from_data(as_federated(rows), request)
    inputs = request.columns.get(INPUTS)
    if isinstance(rows, Mapping | tuple) and not request.preprocessing.interface.is_named and inputs == Column():
        return _from_tensors(INPUTS, rows, request)  # a model of several inputs
    if isinstance(rows, Tensor | np.ndarray):
        return _from_tensors(request.only_column("a bare array"), torch.as_tensor(rows), request)
    if isinstance(rows, Image.Image):
        rows = [rows]
    if isinstance(rows, Sequence) and rows and not isinstance(rows[0], Mapping):
        if isinstance(rows[0], Image.Image | os.PathLike) or (isinstance(rows[0], str) and request.picture):
            return _from_pictures(rows, None, request)
        if not isinstance(rows[0], str):
            return _from_tensors(request.only_column("bare lists"), torch.as_tensor(np.array(rows)), request)
        rows = {request.only_column("bare texts"): rows}
    with explained():
        from covey.runs.prediction import tables
    return tables.from_memory(rows, request)


def _from_path(given: Any, request: Request) -> Iterator[RawBatch]:
    try:
        with explained():
            root, names = list_files(path := Path(given).expanduser())
    except (DataError, OSError) as error:
        raise DataError(
            f"{error} Text or pictures to predict on go in a list." if " " in str(given) else error
        ) from None
    if path.exists() and not (path.is_file() or path.is_dir()):
        raise DataError(f"{path} is a pipe or a device, which can be read only once. Save the rows to a file.")
    pictures = [name for name in names if Path(name).suffix.lower() in images.SUFFIXES]
    if pictures and (request.picture or len(pictures) == len(names)):
        if others := sorted({*names} - {*pictures}):
            logger.warning("Left out the %s, of no known picture format.", listed("file", others))
        return _from_pictures([root / name for name in pictures], [str(path)] if path.is_file() else pictures, request)
    with explained():
        if found := find_files(path, request.reading).tables:
            from covey.runs.prediction import tables

            return tables.from_files(*found, request)
    options = {name: getattr(request.reading, name) for name in ("shapes", "ragged")} | dict(request.options)
    split = options.pop("split", None)
    dataset = Dataset(path, **options)
    data = dataset.open(split or dataset.find("test"))
    if request.picture and (column := request.columns[request.picture]) and not request.takes_any_size:
        data = data._with(_image_size=column.size)
    return _from_data(data, request)


def _from_pictures(pictures: Sequence[Any], names: Sequence[str] | None, request: Request) -> Iterator[RawBatch]:
    if not (column := request.picture):
        raise DataError(
            "The run was not trained on pictures whose size and levels Covey knows. Pass the rows as its data had them."
        )
    if unknown := set(request.keep) - ({"file"} if names else set()):
        raise DataError(f"Pictures have no column {min(unknown)!r} to keep.")
    for start in range(0, len(pictures), request.batch_size):
        part, where = slice(start, start + request.batch_size), functools.partial(_shifted, _numbered, start)
        sources = [images.encode(each) if isinstance(each, Image.Image) else str(each) for each in pictures[part]]
        kept = {"file": names[part]} if names else {}
        yield RawBatch({column: request.decoded(column, sources, where)}, len(sources), where, kept)


def _from_tensors(name: str, tree: Any, request: Request) -> Iterator[RawBatch]:
    if request.keep:
        raise SettingsError(f"These rows have no named columns, so {request.keep[0]!r} cannot be kept.")
    column = request.columns[name]
    if isinstance(tree, Tensor) and column and column.shape and tree.numel() == math.prod(column.shape):
        tree = tree[None]  # one example, with or without an axis for examples
    if not (tensors := tensors_of(tree)) or not tensors[0].ndim:
        raise DataError("The rows should be tensors with a first axis for the examples.")
    for start in range(0, count := len(tensors[0]), size := request.batch_size):
        where = functools.partial(_shifted, _numbered, start)
        yield RawBatch({name: take_rows(tree, slice(start, start + size))}, min(size, count - start), where)


def _from_data(data: FederatedData, request: Request) -> Iterator[RawBatch]:
    """Reads client after client, and names each row's client if there are several."""
    is_named, has_steps = request.preprocessing.interface.is_named, bool(steps_of(data))
    size = 1 if request.takes_any_size and not has_steps else request.batch_size
    for client, count in zip(data.client_ids, data.sizes.tolist(), strict=True):
        for start, batch in zip(range(0, count, size), data.batches(client, size), strict=True):
            rows, where = min(size, count - start), functools.partial(_of_client, client, start)
            kept: Columns = {"client": [client] * rows} if len(data.client_ids) > 1 else {}
            if isinstance(batch, Mapping):
                names = request.matched({"client": None, **batch}, "The data")
                kept |= {name: python_values(batch[names[name]]) for name in request.keep if names[name] in batch}
                columns = {name: batch[names[name]] for name in request.columns if name in names}
                yield RawBatch(columns if is_named else {INPUTS: batch}, rows, where, kept)
            elif set(request.keep) - {"client", TARGETS}:
                raise SettingsError(f"Of data without named columns only 'client' and {TARGETS!r} can be kept.")
            else:
                kept |= {TARGETS: python_values(batch[1])} if TARGETS in request.keep else {}
                yield RawBatch({INPUTS: batch[0]}, rows, where, kept, is_prepared=is_named or has_steps)


def _of_client(client: Any, start: int, row: int) -> str:
    return f"client {client!r}, row {start + row + 1}"
