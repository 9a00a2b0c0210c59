"""The first so many examples of each client."""

from collections.abc import Iterator
from functools import cached_property
from typing import Any

import numpy as np

from covey.core import Batch, ClientId, Key
from covey.data.examples import Rows
from covey.data.federated import FederatedData, checked_key
from covey.data.order import even_bounds
from covey.data.views import Shifted
from covey.errors import SettingsError


class Capped(Shifted):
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
