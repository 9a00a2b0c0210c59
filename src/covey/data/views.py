"""Defines `FederatedData`, the interface to clients' data, and the lazy views that its methods return."""

import copy
import inspect
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, Self, TypeAlias

import numpy as np

from covey.core import Batch, ClientId, Key
from covey.core.digest import Lazy
from covey.core.part import describe
from covey.core.randomness import PrivateGenerators
from covey.data.arguments import checked_key, known_column, plain_id
from covey.data.batching import concatenate_batches, split_batch
from covey.data.examples import Rows
from covey.data.order import Order, even_bounds, grouped
from covey.errors import DataError, SettingsError

Loaded: TypeAlias = Callable[[slice, Key], Batch]
"""A function that decodes a slice of already fetched rows into a batch."""
Spans: TypeAlias = Sequence[tuple[ClientId, Rows | range]]
"""Clients, each with some of its rows."""


class ReadSizes(NamedTuple):
    """The numbers of rows in which a source is read most efficiently."""

    run: int
    """How many neighbouring rows cost about as much to read as one."""
    window: int
    """How many rows may be held at once."""


class FederatedData(ABC):
    """Examples grouped by client. Nothing is read until a batch is asked for.

    A custom source implements `client_ids`, `size` and `read`. The private methods let a source read faster;
    they take global row numbers, which run through all clients in order.
    """

    @property
    @abstractmethod
    def client_ids(self) -> Sequence[ClientId]: ...

    @abstractmethod
    def size(self, client: ClientId) -> int:
        """Returns the client's number of examples."""

    @abstractmethod
    def read(self, client: ClientId, rows: Rows, key: Key) -> Batch:
        """Returns a new batch of these rows of the client. `key` seeds any randomness in preparing them."""

    @property
    def origin(self) -> Path | str | None:
        """The path or the dataset's name that it was opened by, if any."""
        return None

    @cached_property
    def sizes(self) -> Rows:
        """Every client's size, in the order of `client_ids`."""
        return np.fromiter(map(self.size, self.client_ids), np.int64, len(self.client_ids))

    def batches(
        self, client: ClientId, batch_size: int, *, shuffle: bool = False, seed: int | Key = 0, limit: int | None = None
    ) -> Iterator[Batch]:
        """Yields one pass over the client's examples, or over `limit` of them. A short last batch is kept."""
        key, size = checked_key(batch_size, seed), self.size(client)
        order = (key.rng().permutation(size) if shuffle else np.arange(size))[:limit]
        window = batch_size * max(1, (self._fetch_ahead or self._read_ahead(client)) // batch_size)
        for start in range(0, len(order), window):
            rows = order[start : start + window]
            if self._fetch_ahead:
                yield from _decoded(self._fetch([(client, rows)]), len(rows), batch_size, key, start)
            else:
                batch = self.read(client, rows, key.fold(start))
                yield from [batch] if len(rows) <= batch_size else split_batch(batch, len(rows), batch_size)

    def pooled(self, batch_size: int, *, shuffle: bool = True, seed: int | Key = 0) -> Iterator[Batch]:
        """Yields one pass over all clients' examples, in bounded memory. A batch may span several clients."""
        return self._stream(self._bounds(), batch_size, shuffle, checked_key(batch_size, seed))

    def subset(self, clients: Iterable[ClientId]) -> "FederatedData":
        """Returns a view of only these clients, in this order."""
        return Subset(self, clients)

    def head(self, examples: int) -> "FederatedData":
        """Returns a view in which each client has only its first `examples` examples."""
        return Capped(self, examples)

    def map(self, function: Callable[..., Batch]) -> "FederatedData":
        """Pass each batch through `function`. If it has a parameter `generator`, it gets a keyed `torch.Generator`."""
        return Mapped(self, function)

    def select(self, columns: Iterable[str]) -> "FederatedData":
        """Returns a view with only these columns of dict batches. A file's other columns are not decoded."""
        names = list(columns)
        view = Mapped(self, lambda batch: {name: batch[known_column(name, batch)] for name in names})
        view.changes_inputs = False
        return view

    def prefetch(self, clients: Iterable[ClientId]) -> None:  # noqa: B027 (optional)
        """Hints that these clients will be read soon."""

    def seeded(self, seed: int) -> "FederatedData":
        """Returns this data under an experiment's seed, which a partition uses unless it was given a seed."""
        return self

    def in_round(self, round: int) -> "FederatedData":
        """Returns the data that the clients hold in that round."""
        return self

    def describe(self) -> dict[str, Any]:
        """Describes how the data was made, as JSON for the run folder."""
        return {}

    def largest_label(self) -> int:
        """Returns the largest integer target, from which a standard model takes its number of outputs."""
        return max(int(targets.max()) for _, targets in self.pooled(1024, shuffle=False))

    def _facts(self) -> Iterable[Any]:
        """Returns everything that determines the data's contents, for a `Digest` to hash."""
        return [Lazy(self)]

    def _first(self) -> Batch:
        """Returns a batch of the first example, or None if there is none. A pooled pass would fetch many more."""
        bounds = self._bounds()
        return next(self._stream(bounds, 1, False, Key(0), stop=min(1, int(bounds[-1]))), None)

    def _read_ahead(self, client: ClientId) -> int:
        """Returns how many of the client's rows are worth decoding at once."""
        return 0

    @property
    def _fetch_ahead(self) -> int:
        """How many rows are worth fetching from files at once, to be decoded a batch at a time."""
        return 0

    @cached_property
    def _ends(self) -> Rows:
        return self.sizes.cumsum()

    @cached_property
    def _positions(self) -> dict[ClientId, int]:
        return {client: position for position, client in enumerate(self.client_ids)}

    def _span(self, client: ClientId) -> range:
        """Returns the range of the client's global row numbers."""
        size = self.size(client)
        end = int(self._ends[self._positions[client]])
        return range(end - size, end)

    def _grain(self) -> ReadSizes:
        return ReadSizes(run=max(1, int(self._ends[-1]) >> 20), window=self._fetch_ahead or 2**20)

    def _bounds(self) -> Rows:
        """Returns the boundaries of the runs, the stretches of rows that are cheap to read together."""
        return even_bounds(0, int(self._ends[-1]), self._grain().run)

    def _take(self, rows: Rows, key: Key) -> Batch:
        distinct, order = np.unique(rows, return_inverse=True)
        pieces = [
            self.read(self.client_ids[position], offsets, key.fold(position))
            for position, offsets in grouped(distinct, self._ends)
        ]
        return concatenate_batches(pieces, order)

    def _load(self, rows: Rows, order: Rows) -> Loaded:
        """Fetches `rows[order]` for decoding later. `rows` is grouped by run."""
        return lambda part, key: self._take(rows[order[part]], key)

    def _load_any(self, rows: Rows) -> Loaded:
        """Like `_load`, for rows in any order."""
        return self._load(*np.unique(rows, return_inverse=True))

    def _fetch(self, spans: Spans) -> Loaded:
        """Fetches these clients' rows, in this order, for decoding later."""
        return self._load_any(np.concatenate([np.asarray(rows) + self._span(client).start for client, rows in spans]))

    def _stream(
        self, bounds: Rows, batch_size: int, shuffle: bool, key: Key, start: int = 0, stop: int | None = None
    ) -> Iterator[Batch]:
        """Yields batches of positions `start` to `stop` in repeated passes over these runs; by default one pass."""
        order = Order(bounds, batch_size * max(1, self._grain().window // batch_size), key if shuffle else None)
        for rows, picks in order.loads(start, order.total if stop is None else stop):
            yield from _decoded(self._load(rows, picks), len(picks), batch_size, key, start)
            start += len(picks)

    def _unknown(self, client: ClientId) -> DataError:
        some = ", ".join(repr(known) for known in self.client_ids[:3])
        return DataError(f"There is no client {client!r}. The ids begin with {some}.")

    def __repr__(self) -> str:
        return f"<FederatedData: {len(self.client_ids):,} clients>"


def _decoded(loaded: Loaded, rows: int, batch_size: int, key: Key, start: int) -> Iterator[Batch]:
    """Yields the batches of fetched rows, which begin at position `start` of a pass."""
    for first in range(0, rows, batch_size):
        yield loaded(slice(first, first + batch_size), key.fold(start + first))


class DataView(FederatedData):
    """Base class of views, which forwards everything to its source."""

    def __init__(self, source: FederatedData) -> None:
        self._source = source

    @property
    def client_ids(self) -> Sequence[ClientId]:
        return self._source.client_ids

    @property
    def origin(self) -> Path | str | None:
        return self._source.origin

    def size(self, client: ClientId) -> int:
        return self._source.size(client)

    def read(self, client: ClientId, rows: Rows, key: Key) -> Batch:
        return self._source.read(client, rows, key)

    def select(self, columns: Iterable[str]) -> FederatedData:
        return self._over(self._source.select(columns))

    def prefetch(self, clients: Iterable[ClientId]) -> None:
        self._source.prefetch(clients)

    def seeded(self, seed: int) -> FederatedData:
        source = self._source.seeded(seed)
        return self if source is self._source else self._over(source)

    def in_round(self, round: int) -> FederatedData:
        source = self._source.in_round(round)
        return self if source is self._source else self._over(source)

    def describe(self) -> dict[str, Any]:
        return self._source.describe()

    def largest_label(self) -> int:
        return self._source.largest_label()

    def _facts(self) -> Iterable[Any]:
        return [self._source]

    def _over(self, source: FederatedData) -> Self:
        """Returns the same view of another source, without the cached properties of this one."""
        view = copy.copy(self)
        for name in vars(self):
            if isinstance(getattr(type(self), name, None), cached_property):
                delattr(view, name)
        view._source = source
        return view


class Shifted(DataView):
    """A view in which each client's rows are a contiguous range of the source's rows."""

    @cached_property
    @abstractmethod
    def _shifts(self) -> Rows:
        """For each client, the offset to add to its row numbers here to get those in the source."""

    def _in_source(self, rows: Rows) -> Rows:
        shifts: Rows = self._shifts[self._ends.searchsorted(rows, "right")]
        return rows + shifts

    @property
    def _fetch_ahead(self) -> int:
        return self._source._fetch_ahead

    def _grain(self) -> ReadSizes:
        return self._source._grain()

    def _take(self, rows: Rows, key: Key) -> Batch:
        return self._source._take(self._in_source(rows), key)

    def _load(self, rows: Rows, order: Rows) -> Loaded:
        return self._source._load(self._in_source(rows), order)

    def _fetch(self, spans: Spans) -> Loaded:
        return self._source._fetch(spans)  # `_shifts` would cost a step for every client


class Subset(Shifted):
    def __init__(self, source: FederatedData, clients: Iterable[ClientId]) -> None:
        super().__init__(source)
        self._ids = tuple(map(plain_id, clients))
        if not self._ids:
            raise DataError("A subset needs at least one client.")
        if len(self._positions) < len(self._ids):
            [(client, times)] = Counter(self._ids).most_common(1)
            raise DataError(f"The subset names client {client!r} {times} times. Name each once.")
        self.sizes  # noqa: B018 (an unknown id fails here, and not in some later round)

    @property
    def client_ids(self) -> Sequence[ClientId]:
        return self._ids

    def size(self, client: ClientId) -> int:
        return self._source.size(self._member(client))

    def batches(self, client: ClientId, batch_size: int, **options: Any) -> Iterator[Batch]:
        return self._source.batches(self._member(client), batch_size, **options)

    def _read_ahead(self, client: ClientId) -> int:
        return self._source._read_ahead(client)

    def _facts(self) -> Iterable[Any]:
        return [self._source, self._ids]

    def seeded(self, seed: int) -> FederatedData:
        """Ignores the seed, since a new partition would move rows between these clients and those left out."""
        return self

    def _member(self, client: ClientId) -> ClientId:
        if client not in self._positions:
            raise self._unknown(client)
        return client

    @cached_property
    def _shifts(self) -> Rows:
        ends: Rows = np.array([self._source._span(client).stop for client in self._ids])
        return ends - self._ends


class Capped(Shifted):
    """Keeps only the first `examples` examples of each client."""

    def __init__(self, source: FederatedData, examples: int) -> None:
        super().__init__(source)
        if isinstance(examples, bool) or not isinstance(examples, int) or examples < 1:
            raise SettingsError(f"A cap on each client's examples is a whole number from 1, not {examples!r}.")
        self._most = examples

    @cached_property
    def sizes(self) -> Rows:
        return np.minimum(self._source.sizes, self._most)

    def size(self, client: ClientId) -> int:
        return min(self._source.size(client), self._most)

    def batches(
        self, client: ClientId, batch_size: int, *, shuffle: bool = False, seed: int | Key = 0, limit: int | None = None
    ) -> Iterator[Batch]:
        if self._source.size(client) <= self._most:
            return self._source.batches(client, batch_size, shuffle=shuffle, seed=seed, limit=limit)
        span = self._span(client)
        bounds = even_bounds(span.start, span.stop, self._grain().run)
        return self._stream(bounds, batch_size, shuffle, checked_key(batch_size, seed), stop=len(span[:limit]))

    def describe(self) -> dict[str, Any]:
        return self._source.describe() | {"max_examples": self._most}

    def _span(self, client: ClientId) -> range:
        stop = self._source._span(client).stop
        end = int(self._ends[self._source._ends.searchsorted(stop)]) if stop else 0
        return range(end - self.size(client), end)

    @cached_property
    def _shifts(self) -> Rows:
        return (self._source._ends - self._source.sizes) - (self._ends - self.sizes)


def takes_generator(function: Callable[..., Batch]) -> bool:
    try:
        return "generator" in inspect.signature(function).parameters
    except ValueError:  # some built-in functions have no signature, such as an `itemgetter`
        return False


class Mapped(DataView):
    """Passes each batch through a function."""

    changes_inputs = True
    """False if it only selects columns or renumbers labels, so that prediction can skip it."""

    def __init__(self, source: FederatedData, function: Callable[..., Batch]) -> None:
        super().__init__(source)
        self._function, self._generators = function, PrivateGenerators(function)
        self._is_random = takes_generator(function)

    @cached_property
    def sizes(self) -> Rows:
        return self._source.sizes

    def read(self, client: ClientId, rows: Rows, key: Key) -> Batch:
        return self._apply(self._source.read(client, rows, key.fold("source")), key)

    def batches(self, client: ClientId, batch_size: int, *, seed: int | Key = 0, **options: Any) -> Iterator[Batch]:
        key = checked_key(batch_size, seed)
        for index, batch in enumerate(self._source.batches(client, batch_size, seed=key.fold("source"), **options)):
            yield self._apply(batch, key.fold(index))

    def select(self, columns: Iterable[str]) -> FederatedData:
        return FederatedData.select(self, columns)

    def describe(self) -> dict[str, Any]:
        inner = self._source.describe()
        return inner | {"map": [*inner.get("map", []), describe(self._function)]}

    def largest_label(self) -> int:
        return FederatedData.largest_label(self)

    def _facts(self) -> Iterable[Any]:
        return [self._source, self._function]

    def _apply(self, batch: Batch, key: Key) -> Batch:
        with self._generators.following(key):
            return self._function(batch, generator=key.generator()) if self._is_random else self._function(batch)

    def _span(self, client: ClientId) -> range:
        return self._source._span(client)

    @property
    def _fetch_ahead(self) -> int:
        return self._source._fetch_ahead

    def _grain(self) -> ReadSizes:
        return self._source._grain()

    def _bounds(self) -> Rows:
        return self._source._bounds()

    def _take(self, rows: Rows, key: Key) -> Batch:
        return self._apply(self._source._take(rows, key.fold("source")), key)

    def _load(self, rows: Rows, order: Rows) -> Loaded:
        return self._applied(self._source._load(rows, order))

    def _fetch(self, spans: Spans) -> Loaded:
        return self._applied(self._source._fetch(spans))

    def _applied(self, loaded: Loaded) -> Loaded:
        return lambda part, key: self._apply(loaded(part, key.fold("source")), key)
