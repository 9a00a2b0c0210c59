"""Wraps data that the user has already grouped by client, or pooled data as one client."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, cast

from covey.core import Batch, ClientId, Key
from covey.data.arguments import plain_id
from covey.data.examples import Collate, Examples, Items, Rows, as_examples
from covey.data.views import FederatedData, Loaded
from covey.errors import DataError


def from_clients(clients: Mapping[Any, Any], *, collate: Collate | None = None) -> FederatedData:
    """Builds federated data from `{id: (inputs, targets)}` or `{id: torch dataset}`.

    Inputs and targets are tensors or arrays with one row per example, or dicts or tuples of them. `collate` turns a
    list of items into a batch, as in a `DataLoader`.
    """
    if not isinstance(clients, Mapping) or not clients:
        raise DataError("from_clients needs a dict {id: (inputs, targets)} with at least one client.")
    examples = {}
    for client, dataset in clients.items():
        try:
            examples[plain_id(client)] = as_examples(dataset, collate)
        except DataError as error:
            raise DataError(f"Client {client!r}: {error}") from None
    return Clients(examples, collate)


def as_federated(dataset: Any) -> FederatedData:
    """Returns `dataset` as federated data. If it has no clients, one client called "all" holds all of it."""
    if isinstance(dataset, FederatedData):
        return dataset
    return from_clients(dataset) if isinstance(dataset, Mapping) else Clients({"all": as_examples(dataset)})


class Clients(FederatedData):
    def __init__(self, examples: dict[ClientId, Examples], collate: Collate | None = None) -> None:
        self._examples, self._ids, self._collate = examples, tuple(examples), collate

    @property
    def client_ids(self) -> Sequence[ClientId]:
        return self._ids

    def size(self, client: ClientId) -> int:
        if client not in self._examples:
            raise self._unknown(client)
        return len(self._examples[client])

    def read(self, client: ClientId, rows: Rows, key: Key) -> Batch:
        return self._examples[client].take(rows, key)

    def largest_label(self) -> int:
        return max(int(examples.targets().max()) for examples in self._examples.values() if len(examples))

    def _facts(self) -> Iterable[Any]:
        return [self._examples, self._collate]

    def _read_ahead(self, client: ClientId) -> int:
        return self._examples[client].read_ahead

    def _take(self, rows: Rows, key: Key) -> Batch:
        if len(self._ids) == 1:
            return self.read(self._ids[0], rows, key)
        if self._collate is None:
            return super()._take(rows, key)
        # Items of different clients are collated together, or their padding would differ.
        positions = self._ends.searchsorted(rows, "right")
        places = zip(positions.tolist(), (rows - self._ends[positions] + self.sizes[positions]).tolist(), strict=True)
        return self._collate(
            [cast(Items, self._examples[self._ids[at]]).items([row], key.fold(at, row))[0] for at, row in places]
        )


class Drawn(FederatedData):
    """Presents the pooled examples of other data, or some of them, as one client."""

    def __init__(self, source: FederatedData, client: ClientId, rows: Rows | None = None) -> None:
        self._source, self._client, self._rows = source, client, rows
        self._size = int(source.sizes.sum()) if rows is None else len(rows)

    @property
    def client_ids(self) -> Sequence[ClientId]:
        return (self._client,)

    @property
    def origin(self) -> Path | str | None:
        return self._source.origin

    def size(self, client: ClientId) -> int:
        return self._size

    def read(self, client: ClientId, rows: Rows, key: Key) -> Batch:
        return self._source._take(rows if self._rows is None else self._rows[rows], key)

    def _facts(self) -> Iterable[Any]:
        return [self._source, self._rows]

    @property
    def _fetch_ahead(self) -> int:
        return self._source._fetch_ahead

    def _load(self, rows: Rows, order: Rows) -> Loaded:
        return self._source._load_any(rows[order] if self._rows is None else self._rows[rows[order]])

    def select(self, columns: Iterable[str]) -> FederatedData:
        return Drawn(self._source.select(columns), self._client, self._rows)


class Stream(FederatedData):
    """Presents pooled data as one client, which in each round holds the next `examples` of repeated shuffled passes."""

    def __init__(self, source: FederatedData, examples: int, key: Key, round: int = 1) -> None:
        self._source, self._examples, self._key, self._round = source, examples, key, round

    @property
    def client_ids(self) -> Sequence[ClientId]:
        return ("pooled",)

    def size(self, client: ClientId) -> int:
        return self._examples

    def in_round(self, round: int) -> FederatedData:
        return Stream(self._source, self._examples, self._key, max(round, 1))

    def read(self, client: ClientId, rows: Rows, key: Key) -> Batch:
        return self._source._take(rows % self._source._bounds()[-1], key)

    def batches(self, client: ClientId, batch_size: int, *, limit: int | None = None, **_: Any) -> Iterator[Batch]:
        start = (self._round - 1) * self._examples
        stop = start + min(self._examples, limit or self._examples)
        return self._source._stream(self._source._bounds(), batch_size, True, self._key, start, stop)
