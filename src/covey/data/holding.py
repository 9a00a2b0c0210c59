"""Holds out part of the data: of each client's examples, of the clients, or of examples that have no clients yet."""

from collections.abc import Iterable, Sequence
from functools import cached_property
from itertools import compress
from typing import Any, Literal, NamedTuple

import numpy as np

from covey.core import Batch, ClientId, Key
from covey.data.arguments import checked_key
from covey.data.examples import Examples, Rows, Selection
from covey.data.order import grouped
from covey.data.views import DataView, FederatedData, Loaded, Spans, Subset
from covey.errors import SettingsError


class Cut(NamedTuple):
    """Specifies a random split. Together with the data, it determines which rows are held out."""

    by: str
    amount: float
    key: Key


def hold_out(
    data: FederatedData, fraction: float, *, by: Literal["examples", "clients"] = "examples", seed: int | Key = 0
) -> tuple[FederatedData, FederatedData]:
    """Splits off a random `fraction` of each client's examples, or of the clients, and returns (rest, held out).

    The two never share a row. So a partition in `data` no longer follows an experiment's seed.
    """
    if not 0 < fraction < 1 or by not in ("examples", "clients"):
        raise SettingsError(
            f"hold_out takes a fraction between 0 and 1, by 'examples' or 'clients', not {fraction} by {by!r}."
        )
    cut, side = Cut(by, fraction, checked_key(1, seed)), PerClientHoldOut if by == "examples" else ClientHoldOut
    return side(data, cut, is_held=False), side(data, cut, is_held=True)


class ClientHoldOut(Subset):
    """One side of a random split of the clients. If `among` is given, only those clients can be held out."""

    def __init__(self, source: FederatedData, cut: Cut, is_held: bool, among: Sequence[ClientId] | None = None) -> None:
        self.cut, self.is_held, ids = cut, is_held, source.client_ids if among is None else among
        if len(ids) < 2:
            raise SettingsError("There is only one client, so none can be held out. Hold out examples instead.")
        count = min(max(1, round(cut.amount * len(ids))), len(ids) - 1)
        held = set(compress(ids, cut.key.fold("hold out").rng().permutation(len(ids)) < count))
        super().__init__(source, (client for client in source.client_ids if (client in held) == is_held))


class PerClientHoldOut(DataView):
    """One side of a random split of each client's examples. It is redrawn from the key on each read, not stored."""

    def __init__(self, source: FederatedData, cut: Cut, is_held: bool) -> None:
        super().__init__(source)
        self.cut, self.is_held, self._key = cut, is_held, cut.key.fold("hold out")

    @cached_property
    def sizes(self) -> Rows:
        sizes: Rows = self._share(self._source.sizes)
        return sizes

    def size(self, client: ClientId) -> int:
        return int(self._share(self._source.size(client)))

    def read(self, client: ClientId, rows: Rows, key: Key) -> Batch:
        return self._source.read(client, self._in_source(client, rows), key)

    def seeded(self, seed: int) -> FederatedData:
        return self

    def in_round(self, round: int) -> FederatedData:
        if self._source.in_round(round) is not self._source:
            raise SettingsError(
                "Dealt clients own no examples to hold out. Hold them out first, and then deal the rest."
            )
        return self

    def describe(self) -> dict[str, Any]:
        return self._source.describe() | {"held" if self.is_held else "without": self.cut.amount}

    def _facts(self) -> Iterable[Any]:
        return [self._source, self._key.value]

    def _read_ahead(self, client: ClientId) -> int:
        return self._source._read_ahead(client)

    @property
    def _fetch_ahead(self) -> int:
        return self._source._fetch_ahead

    def _fetch(self, spans: Spans) -> Loaded:
        return self._source._fetch([(client, self._in_source(client, rows)) for client, rows in spans])

    def _load(self, rows: Rows, order: Rows) -> Loaded:
        if not self._fetch_ahead:
            return super()._load(rows, order)
        rows, order = np.unique(rows[order], return_inverse=True)  # so that each client's split is drawn once
        sizes, ends = self._source.sizes, self._source._ends
        found = [
            ends[position] - sizes[position] + self._side(self.client_ids[position], sizes[position])[offsets]
            for position, offsets in grouped(rows, self._ends)
        ]
        return self._source._load(np.concatenate(found), order)

    def _in_source(self, client: ClientId, rows: Rows | range) -> Rows:
        return self._side(client, self._source.size(client))[rows]

    def _side(self, client: ClientId, size: int) -> Rows:
        """Returns those of the client's `size` rows in the source that are on this side."""
        shuffled = self._key.fold(client).rng().permutation(size)
        return np.sort((shuffled if self.is_held else shuffled[::-1])[: self._share(size)])

    def _share(self, size: Any) -> Any:
        held = np.minimum(np.floor(size * self.cut.amount + 0.5), np.maximum(size - 1, 0)).astype(np.int64)
        return held if self.is_held else size - held


class PooledHoldOut(Selection):
    """One side of a random split of examples that have no clients yet. The amount is a fraction or a count."""

    def __init__(self, source: Examples, cut: Cut, is_held: bool) -> None:
        self.cut, self.is_held = cut, is_held
        count = max(1, round(cut.amount * len(source) if cut.amount < 1 else cut.amount))
        if count >= len(source) or cut.by == "clients":
            raise SettingsError(f"Cannot hold out {count} {cut.by} of {len(source)} examples that have no clients yet.")
        order = cut.key.rng().permutation(len(source))
        super().__init__(source, np.sort(order[:count] if is_held else order[count:]))
