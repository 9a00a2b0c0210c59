"""The one interface to clients' data, and the lazy views of it."""

import inspect
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from covey.core import Batch, ClientId, Key
from covey.core.part import describe
from covey.core.tree import count_rows, map_leaves, take_rows
from covey.data.examples import Rows
from covey.errors import DataError, SettingsError


class FederatedData(ABC):
    """Examples grouped by client. Nothing is read until a batch is asked for.

    A source of your own implements `client_ids`, `size` and `read`.
    """

    @property
    @abstractmethod
    def client_ids(self) -> Sequence[ClientId]: ...

    @abstractmethod
    def size(self, client: ClientId) -> int:
        """The client's number of examples."""

    @abstractmethod
    def read(self, client: ClientId, rows: Rows, key: Key) -> Batch:
        """A new batch of these rows of the client. `key` is for any randomness in preparing them."""

    @cached_property
    def sizes(self) -> NDArray[np.int64]:
        """Every client's size, in the order of `client_ids`."""
        return np.fromiter(map(self.size, self.client_ids), np.int64, len(self.client_ids))

    def batches(
        self, client: ClientId, batch_size: int, *, shuffle: bool = False, seed: int | Key = 0, limit: int | None = None
    ) -> Iterator[Batch]:
        """One pass over the client's examples, or over `limit` of them. A short last batch is kept."""
        _check_batch_size(batch_size)
        key = seed if isinstance(seed, Key) else Key(seed)
        size = self.size(client)
        order = (key.rng().permutation(size) if shuffle else np.arange(size))[:limit]
        window = batch_size * max(1, self._read_ahead(client) // batch_size)
        for start in range(0, len(order), window):
            rows = order[start : start + window]
            batch = self.read(client, rows, key.fold(start))
            yield from [batch] if len(rows) <= batch_size else _split(batch, len(rows), batch_size)

    def pooled(self, batch_size: int) -> Iterator[Batch]:
        """All clients' examples in order, in batches that run across clients."""
        _check_batch_size(batch_size)
        pieces: list[Batch] = []
        held = 0
        for client in self.client_ids:
            for batch in self.batches(client, batch_size, seed=Key(0).fold(client)):
                pieces, held = [*pieces, batch], held + count_rows(batch)
                if held >= batch_size:
                    whole, held = map_leaves(_concatenate, *pieces), held - batch_size
                    yield take_rows(whole, slice(batch_size))
                    pieces = [take_rows(whole, slice(batch_size, None))] if held else []
        if pieces:
            yield map_leaves(_concatenate, *pieces)

    def subset(self, clients: Iterable[ClientId]) -> "FederatedData":
        """Only these clients, in this order."""
        return _Subset(self, clients)

    def map(self, function: Callable[..., Batch]) -> "FederatedData":
        """Pass each batch through `function`. If it has a parameter `generator`, it gets a keyed `torch.Generator`."""
        return _Mapped(self, function)

    def seeded(self, seed: int) -> "FederatedData":
        """This data under an experiment's seed, which a partition without a seed of its own follows."""
        return self

    def describe(self) -> dict[str, Any]:
        """How the data was made, as JSON for the run folder."""
        return {}

    def largest_label(self) -> int:
        """The largest integer target, from which a standard model takes its number of outputs."""
        batches = (batch for client in self.client_ids for batch in self.batches(client, 1024))
        return max(int(targets.max()) for _, targets in batches)

    def _read_ahead(self, client: ClientId) -> int:
        """How many of the client's rows are worth reading at once."""
        return 0

    def _unknown(self, client: ClientId) -> DataError:
        some = ", ".join(repr(known) for known in self.client_ids[:3])
        return DataError(f"There is no client {client!r}. The ids begin with {some}.")

    def __repr__(self) -> str:
        return f"<FederatedData: {len(self.client_ids):,} clients>"


def plain_id(client: Any) -> ClientId:
    if isinstance(client, str | int | np.integer) and not isinstance(client, bool):
        return str(client) if isinstance(client, str) else int(client)
    raise DataError(f"A client id must be a string or an integer, but {client!r} is a {type(client).__name__}.")


def _check_batch_size(batch_size: int) -> None:
    if batch_size < 1:
        raise SettingsError(f"batch_size should be at least 1, but is {batch_size}.")


def _split(batch: Batch, rows: int, batch_size: int) -> Iterable[Batch]:
    if type(batch) is tuple and all(isinstance(column, Tensor) for column in batch):
        return zip(*(column.split(batch_size) for column in batch), strict=True)
    return (take_rows(batch, slice(start, start + batch_size)) for start in range(0, rows, batch_size))


def _concatenate(*arrays: Any) -> Any:
    return torch.cat(arrays) if isinstance(arrays[0], Tensor) else np.concatenate(arrays)


class _Subset(FederatedData):
    def __init__(self, source: FederatedData, clients: Iterable[ClientId]) -> None:
        self._source, self._ids = source, tuple(map(plain_id, clients))
        self._members = Counter(self._ids)
        if not self._ids:
            raise DataError("A subset needs at least one client.")
        for client, times in self._members.items():
            source.size(client)  # an unknown id fails here, and not in some later round
            if times > 1:
                raise DataError(f"The subset names client {client!r} {times} times. Name each once.")

    @property
    def client_ids(self) -> Sequence[ClientId]:
        return self._ids

    def size(self, client: ClientId) -> int:
        if client not in self._members:
            raise self._unknown(client)
        return self._source.size(client)

    def read(self, client: ClientId, rows: Rows, key: Key) -> Batch:
        return self._source.read(client, rows, key)

    def seeded(self, seed: int) -> FederatedData:
        return _Subset(self._source.seeded(seed), self._ids)

    def describe(self) -> dict[str, Any]:
        return self._source.describe()

    def largest_label(self) -> int:
        return self._source.largest_label()

    def _read_ahead(self, client: ClientId) -> int:
        return self._source._read_ahead(client)


class _Mapped(FederatedData):
    def __init__(self, source: FederatedData, function: Callable[..., Batch]) -> None:
        self._source, self._function = source, function
        self._is_random = "generator" in inspect.signature(function).parameters

    @property
    def client_ids(self) -> Sequence[ClientId]:
        return self._source.client_ids

    def size(self, client: ClientId) -> int:
        return self._source.size(client)

    def read(self, client: ClientId, rows: Rows, key: Key) -> Batch:
        batch = self._source.read(client, rows, key.fold("source"))
        return self._function(batch, generator=key.generator()) if self._is_random else self._function(batch)

    def seeded(self, seed: int) -> FederatedData:
        return _Mapped(self._source.seeded(seed), self._function)

    def describe(self) -> dict[str, Any]:
        inner = self._source.describe()
        return inner | {"map": [*inner.get("map", []), describe(self._function)]}
