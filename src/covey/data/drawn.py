"""The pooled examples of other data, or a fixed draw of them, as one client."""

from collections.abc import Sequence

import numpy as np

from covey.core import Batch, ClientId, Key
from covey.data.examples import Rows
from covey.data.federated import FederatedData


class Drawn(FederatedData):
    def __init__(self, source: FederatedData, client: ClientId, examples: int | None, key: Key) -> None:
        self._source, self._client, self._total = source, client, int(source.sizes.sum())
        self._rows = None if examples is None else np.sort(key.rng().choice(self._total, examples, replace=False))

    @property
    def client_ids(self) -> Sequence[ClientId]:
        return (self._client,)

    def size(self, client: ClientId) -> int:
        return self._total if self._rows is None else len(self._rows)

    def read(self, client: ClientId, rows: Rows, key: Key) -> Batch:
        return self._source._take(rows if self._rows is None else self._rows[rows], key)
