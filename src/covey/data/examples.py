"""Wraps arrays and torch datasets as indexed examples that can be read many rows at a time."""

import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from typing import Any, TypeAlias
from weakref import WeakKeyDictionary

import numpy as np
import torch
from numpy.typing import NDArray
from PIL.Image import Image
from torch import Tensor
from torch.utils.data import Dataset, IterableDataset, Subset, TensorDataset, default_collate

from covey.core import Batch, Key
from covey.core.digest import Lazy
from covey.core.randomness import PrivateGenerators
from covey.core.references import reachable
from covey.core.tree import leaves, map_leaves, outline, sparse_tensor
from covey.errors import DataError

Rows: TypeAlias = NDArray[np.int64]
Collate: TypeAlias = Callable[[list[Any]], Batch]

_READ_AHEAD_BYTES = 2**20
_ABSENT = object()
_OPENED: "WeakKeyDictionary[Items, list[tuple[dict[str, Any], dict[str, Any]]]]" = WeakKeyDictionary()
"""For each dataset that has been read, the attributes that its first read changed, with their earlier values."""


class Examples(Dataset[Any], ABC):
    """A map-style torch dataset that can also gather a batch in one go."""

    read_ahead = 0
    """How many rows are worth gathering at once, to be cut into batches afterwards."""
    is_public = False
    """Whether it is one of the named public datasets."""

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def take(self, rows: Rows, key: Key) -> Batch:
        """Returns a new batch of these rows, which the caller may modify. `key` seeds a dataset's own generators."""

    @abstractmethod
    def targets(self) -> NDArray[Any]:
        """Returns every example's target, without reading the inputs if that can be avoided."""

    def __getitem__(self, index: int) -> Any:
        return map_leaves(lambda leaf: leaf[0], self.take(np.array([range(len(self))[index]]), Key(0).fold(index)))


class Arrays(Examples):
    """Holds inputs and targets as arrays, without copying them."""

    def __init__(self, inputs: Any, targets: Any, *, is_public: bool = False) -> None:
        self.is_public = is_public
        self._columns = (_as_arrays(inputs), _as_arrays(targets))
        arrays = list(leaves(self._columns))
        if any(array.ndim == 0 for array in arrays) or len({array.shape[0] for array in arrays}) != 1:
            raise DataError(f"Inputs and targets need one row per example, but are {outline(self._columns)}.")
        self._length = len(arrays[0])
        if not any(getattr(array, "is_sparse", False) for array in arrays):  # which cannot be cut into batches
            self.read_ahead = _READ_AHEAD_BYTES * self._length // max(1, sum(array.nbytes for array in arrays))

    def __len__(self) -> int:
        return self._length

    def take(self, rows: Rows, key: Key) -> Batch:
        index = torch.from_numpy(rows)
        return map_leaves(
            lambda leaf: leaf.index_select(0, index) if isinstance(leaf, Tensor) else leaf[rows], self._columns
        )

    def _facts(self) -> Iterable[Any]:
        return [self._columns]

    def targets(self) -> NDArray[Any]:
        return _as_numpy(self._columns[1])


class NamedArrays(Arrays):
    """Holds a dict of columns, and returns batches that are dicts."""

    def __init__(self, columns: Mapping[str, Any]) -> None:
        # NumPy would pad texts, and make a matrix of conversations.
        kept = {name: np.fromiter(column, object) for name, column in columns.items() if is_list_of_examples(column)}
        super().__init__({**columns, **kept}, ())

    def take(self, rows: Rows, key: Key) -> Batch:
        return super().take(rows, key)[0]


class Images(Arrays):
    """Stores images as bytes, in a quarter of the memory, and returns them as float32 in [0, 1]."""

    def take(self, rows: Rows, key: Key) -> Batch:
        pixels, labels = super().take(rows, key)
        return pixels.float().div_(255), labels


def is_list_of_examples(column: Any) -> bool:
    """Whether it is a list of texts, pictures or conversations, none of which is ever stacked."""
    first = column[0] if isinstance(column, list) and column else None
    message = first[0] if isinstance(first, list) and first else None
    return isinstance(first, str | Image) or (isinstance(message, Mapping) and ("role" in message or "from" in message))


def _collate(items: list[Any]) -> Batch:
    """Collates as `default_collate` does, except that a dict's images and conversations stay lists."""
    if type(items[0]) is not dict:
        return default_collate(items)
    columns = {name: [item[name] for item in items] for name in items[0]}
    return {
        name: values if is_list_of_examples(values) else default_collate(values) for name, values in columns.items()
    }


class Items(Examples):
    """Wraps any map-style torch dataset, and collates its items into batches."""

    def __init__(self, dataset: Any, collate: Collate | None) -> None:
        self.dataset, self._collate = dataset, collate or _collate
        self._generators = PrivateGenerators((dataset, collate))

    def __getstate__(self) -> dict[str, Any]:
        """Undoes what reading has set in any dataset, since a file that it opens on first use cannot be sent."""
        while _OPENED:
            for attributes, before in _OPENED.popitem()[1]:
                for name, value in before.items():
                    attributes.pop(name, None) if value is _ABSENT else attributes.update({name: value})
        return vars(self)

    def __len__(self) -> int:
        return len(self.dataset)

    def take(self, rows: Rows, key: Key) -> Batch:
        with self._generators.following(key):
            return self._collated(self.items(rows.tolist(), key))

    def items(self, rows: list[int], key: Key) -> list[Any]:
        with (
            self._generators.following(key.fold("items")),
            nullcontext() if self in _OPENED else self._noting_changes(),
        ):
            return [self.dataset[row] for row in rows]

    @contextmanager
    def _noting_changes(self) -> Iterator[None]:
        tables = [
            vars(item)
            for item in reachable(self.dataset)
            if hasattr(type(item), "__getitem__") and hasattr(item, "__dict__")
        ]
        tables += [value for table in tables for value in table.values() if type(value) is dict and not value]
        copies = [dict(table) for table in tables]
        yield
        _OPENED[self] = [
            (table, {name: before.get(name, _ABSENT) for name in table if table[name] is not before.get(name, _ABSENT)})
            for table, before in zip(tables, copies, strict=True)
        ]

    def _collated(self, items: list[Any]) -> Batch:
        try:
            return self._collate(items)
        except (RuntimeError, TypeError) as error:
            if self._collate is not _collate:
                raise
            raise DataError(
                f"The dataset's items cannot be stacked into a batch: {error}. "
                "Make them tensors of one shape, or pass collate=."
            ) from error

    def _facts(self) -> Iterable[Any]:
        return [Lazy(self.dataset), default_collate if self._collate is _collate else self._collate]

    def targets(self) -> NDArray[Any]:
        declared = _declared_targets(self.dataset)
        if declared is not None:
            return declared
        try:
            return np.array([np.asarray(self.items([row], Key(0))[0][1]) for row in range(len(self))])
        except (KeyError, IndexError, ValueError) as error:
            raise DataError("The dataset's items are not (input, label) pairs. Pass its labels as labels=.") from error


class Selection(Examples):
    """Shows only the given rows of other examples."""

    def __init__(self, source: Examples, rows: Rows) -> None:
        self._source, self._rows, self.read_ahead = source, rows, source.read_ahead
        self.is_public = source.is_public

    def __len__(self) -> int:
        return len(self._rows)

    def take(self, rows: Rows, key: Key) -> Batch:
        return self._source.take(self._rows[rows], key)

    def _facts(self) -> Iterable[Any]:
        return [self._source, self._rows]

    def targets(self) -> NDArray[Any]:
        return self._source.targets()[self._rows]


def as_examples(dataset: Any, collate: Collate | None = None) -> Examples:
    """Wraps a pair `(inputs, targets)`, a dict of columns, or anything with `__len__` and `__getitem__`."""
    if collate is None:
        if isinstance(dataset, Examples):
            return dataset
        if type(dataset) is TensorDataset and len(dataset.tensors) == 2:
            return Arrays(*dataset.tensors)
        if type(dataset) is Subset:
            return Selection(as_examples(dataset.dataset), np.array([int(row) for row in dataset.indices], np.int64))
        if isinstance(dataset, Mapping) and dataset:
            return NamedArrays(dataset)
    is_list_of_items = isinstance(dataset, list) and (
        all(isinstance(item, tuple) for item in dataset[:2])
        or all(isinstance(item, Mapping) and item.keys() == dataset[0].keys() for item in dataset[:2])
    )
    if isinstance(dataset, tuple | list) and len(dataset) == 2 and not is_list_of_items:
        return Arrays(*dataset) if collate is None else Items(list(zip(*dataset, strict=True)), collate)
    is_indexed = hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")
    if not is_indexed or isinstance(dataset, IterableDataset | Tensor | np.ndarray | Mapping | str):
        raise DataError(
            f"Expected a map-style torch dataset or a pair (inputs, targets), but got a {type(dataset).__name__}."
            + (" Pass its .dataset." if hasattr(dataset, "dataset") else "")
        )
    return Items(dataset, collate)


def _as_arrays(values: Any) -> Any:
    """Converts to tensors wherever torch has the dtype. Text stays in NumPy until a `map` encodes it."""
    if isinstance(values, Mapping):
        return {name: _as_arrays(column) for name, column in values.items()}
    if isinstance(values, tuple):
        return tuple(map(_as_arrays, values))
    if hasattr(values, "tocoo"):  # a SciPy sparse matrix
        matrix = values.tocoo()
        indices = torch.from_numpy(np.stack([matrix.row, matrix.col]))
        values = sparse_tensor(indices, matrix.data, matrix.shape)
    if isinstance(values, Tensor):  # of the sparse layouts, only COO can select rows
        return (values if values.layout is torch.strided else values.to_sparse_coo().coalesce()).detach().cpu()
    try:
        array = np.asarray(values)
    except ValueError as error:
        raise DataError("The examples differ in shape. Pad them, or pass collate= to pad each batch.") from error
    if array.dtype.kind not in "biufc":
        return array
    with warnings.catch_warnings(action="ignore"):  # about read-only arrays, which are never written here
        return torch.from_numpy(np.require(array, array.dtype.newbyteorder("="), "C"))


def _as_numpy(targets: Any) -> NDArray[Any]:
    if isinstance(targets, Mapping | tuple):
        raise DataError("The targets have several columns. Pass the one to go by as labels=.")
    return np.asarray(targets.float() if isinstance(targets, Tensor) and targets.dtype is torch.bfloat16 else targets)


def _declared_targets(dataset: Any) -> NDArray[Any] | None:
    """Returns the dataset's `targets` attribute, as torchvision has it, which avoids decoding every image."""
    if type(dataset) is Subset:
        inner = _declared_targets(dataset.dataset)
        return None if inner is None else inner[np.asarray(dataset.indices)]
    targets = getattr(dataset, "targets", None)
    if getattr(dataset, "target_transform", None) or not isinstance(targets, list | Tensor | np.ndarray):
        return None
    return _as_numpy(targets) if len(targets) == len(dataset) else None
