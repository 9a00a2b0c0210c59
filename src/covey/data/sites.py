"""Represents a real federation's data as one of its machines sees it."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Self

import numpy as np

from covey.core import Batch, ClientId, Key
from covey.data.clients import Drawn, as_federated
from covey.data.examples import Rows
from covey.data.views import FederatedData, Loaded, Shifted, Spans


class Sites(FederatedData):
    """Lists all sites as clients. A site holds only its examples; the aggregator holds none, or some that it trusts."""

    def __init__(self, ids: Sequence[ClientId], held: FederatedData | None, site: ClientId | None = None) -> None:
        self._ids, self.held, self.site = tuple(ids), held, site
        self._reported_sizes: Mapping[ClientId, int] = {}

    @property
    def client_ids(self) -> Sequence[ClientId]:
        return self._ids

    def size(self, client: ClientId) -> int:
        """Returns the site's number of examples, or zero if it has not reported one."""
        if client not in self._positions:
            raise self._unknown(client)
        return self._site_data.size(client) if client == self.site else self._reported_sizes.get(client, 0)

    def tell(self, sizes: Mapping[ClientId, int]) -> None:
        self._reported_sizes = sizes
        for cached in ("sizes", "_ends"):
            vars(self).pop(cached, None)

    def read(self, client: ClientId, rows: Rows, key: Key) -> Batch:
        return self._site_data.read(client, rows, key)

    def batches(self, client: ClientId, batch_size: int, **options: Any) -> Iterator[Batch]:
        return self._site_data.batches(client, batch_size, **options)

    def in_round(self, round: int) -> FederatedData:
        return self.changed(lambda held: held.in_round(round))

    def seeded(self, seed: int) -> FederatedData:
        return self.changed(lambda held: held.seeded(seed))

    def changed(self, change: Callable[[FederatedData], FederatedData]) -> Self:
        if self.held is None or (held := change(self.held)) is self.held:
            return self
        return type(self)(self._ids, held, self.site)

    def _facts(self) -> Iterable[Any]:
        return [self.held]

    @property
    def _site_data(self) -> FederatedData:
        assert self.held is not None
        assert self.site is not None, "the aggregator reads no site's data"
        return self.held


def is_elsewhere(data: FederatedData) -> bool:
    """Whether this is the aggregator's view of the data, which can read no client's examples."""
    return isinstance(data, Sites) and data.site is None


class _Renamed(Shifted):
    """Shows a source that has one client under another client id."""

    def __init__(self, source: FederatedData, client: ClientId) -> None:
        super().__init__(source)
        self._client, self._source_client = client, source.client_ids[0]

    @property
    def client_ids(self) -> Sequence[ClientId]:
        return (self._client,)

    def size(self, client: ClientId) -> int:
        return self._source.size(self._source_client)

    def read(self, client: ClientId, rows: Rows, key: Key) -> Batch:
        return self._source.read(self._source_client, rows, key)

    def batches(self, client: ClientId, batch_size: int, **options: Any) -> Iterator[Batch]:
        return self._source.batches(self._source_client, batch_size, **options)

    def prefetch(self, clients: Any) -> None:
        """Does nothing, since the only client is read straight away."""

    def _fetch(self, spans: Spans) -> Loaded:
        return self._source._fetch([(self._source_client, rows) for _, rows in spans])

    def _in_source(self, rows: Rows) -> Rows:
        return rows

    _shifts = np.zeros(1, np.int64)


def as_site(dataset: Any, site: ClientId) -> FederatedData:
    """Returns a site's local files as one client. If a client in them has the site's name, only that one is used."""
    data = as_federated(dataset)
    if site in data.client_ids:
        return data.subset([site]) if len(data.client_ids) > 1 else data
    return _Renamed(data, site) if len(data.client_ids) == 1 else Drawn(data, site)


def site_share(dataset: Any, site: ClientId, sites: Sequence[ClientId]) -> FederatedData:
    """Returns a site's part of data that all sites hold. Data not split by site is divided, so none counts twice."""
    data = as_federated(dataset)
    if site in data.client_ids:
        return data.subset([site])
    total = 0 if any(name in data.client_ids for name in sites) else int(data.sizes.sum())
    return Drawn(data, site, np.array_split(np.arange(total), len(sites))[sites.index(site)])
