"""Partitions one dataset into simulated clients."""

from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from covey.core import Batch, ClientId, Key
from covey.core.part import describe
from covey.data.clients import as_federated
from covey.data.examples import Collate, Rows, as_examples
from covey.data.opening import is_hugging_face, open_data
from covey.data.partitioners import Partitioner
from covey.data.views import DataView, FederatedData, Loaded
from covey.errors import DataError, SettingsError


def partition(
    dataset: Any, how: Partitioner, *, labels: ArrayLike | str | None = None, collate: Collate | None = None
) -> FederatedData:
    """Cut a dataset into clients 0, 1, ... Each example is used once.

    `dataset` is a map-style torch dataset, a pair of arrays, a Hugging Face dataset, or federated data, whose clients
    are then pooled. Partitioners that go by class read the targets, or the column `label`, unless `labels` names
    another column or gives one class per example. `collate` turns a list of items into a batch, as in a `DataLoader`.
    """
    if not isinstance(how, Partitioner):
        raise SettingsError(f"partition needs a partitioner such as data.IID(clients=10), but got {how!r}.")
    dataset = open_data(dataset) if is_hugging_face(dataset) else dataset
    examples = None if isinstance(dataset, FederatedData) else as_examples(dataset, collate)
    source = as_federated(dataset if examples is None else examples)
    how.check(int(source.sizes.sum()))
    if how.by_class and labels is None and examples is not None:
        labels = examples.targets()
    return Partitioned(source, how, labels, how.seed or 0)


def _labels(source: FederatedData, column: str | None) -> NDArray[Any]:
    if column is None and not isinstance(source._first(), dict):
        return np.concatenate([targets for _, targets in source.pooled(1024, shuffle=False)])
    name = column or "label"
    return np.concatenate([batch[name] for batch in source.select([name]).pooled(4096, shuffle=False)])


def _classes(labels: NDArray[Any], count: int) -> NDArray[np.int64]:
    is_discrete = labels.dtype.kind != "f" or bool((labels == labels.round()).all())
    if labels.shape not in ((count,), (count, 1)) or not is_discrete:
        raise DataError(
            f"This partitioner needs one class for each of the {count} examples, but the labels are "
            f"{labels.dtype}{list(labels.shape)}. Pass classes as labels=, or use IID or LogNormal."
        )
    return np.unique(labels.ravel(), return_inverse=True)[1]


class Partitioned(DataView):
    _ignores_seed = False

    def __init__(self, source: FederatedData, how: Partitioner, labels: ArrayLike | str | None, seed: int) -> None:
        super().__init__(source)
        self._how, self._labels, self._seed, self._classes = how, labels, seed, None
        if how.by_class:
            values = _labels(source, labels) if labels is None or isinstance(labels, str) else np.asarray(labels)
            self._classes = _classes(values, int(source.sizes.sum()))

    @cached_property
    def _assignment(self) -> tuple[Rows, Rows]:
        """The source's rows in client order, and where each client begins among them."""
        classes = np.zeros(self._source.sizes.sum(), np.int64) if self._classes is None else self._classes
        owners = self._how.assign(classes, Key(self._seed).fold("partition").rng())
        sizes = np.bincount(owners, minlength=self._how.clients)
        return np.argsort(owners, kind="stable"), np.concatenate([[0], sizes.cumsum()])

    @property
    def client_ids(self) -> Sequence[ClientId]:
        return range(self._how.clients)

    @cached_property
    def sizes(self) -> Rows:
        return np.diff(self._assignment[1])

    def size(self, client: ClientId) -> int:
        return len(self._span(client))

    def read(self, client: ClientId, rows: Rows, key: Key) -> Batch:
        return self._take(rows + self._span(client).start, key)

    def prefetch(self, clients: Iterable[ClientId]) -> None:
        """Does nothing, since a simulated client's rows are scattered all over the source."""

    def seeded(self, seed: int) -> FederatedData:
        if self._ignores_seed:
            return self
        source, new_seed = self._source.seeded(seed), seed if self._how.seed is None else self._how.seed
        is_same = source is self._source and new_seed == self._seed
        return self if is_same else Partitioned(source, self._how, self._labels, new_seed)

    def redrawn(self, source: FederatedData, seed: int | None) -> FederatedData:
        """Partitions other rows of the same data in the same way, under `seed` if given, and never an experiment's."""
        labels = self._labels if source is self._source or isinstance(self._labels, str) else None
        view = Partitioned(
            source, self._how, labels, self._seed if seed is None or self._how.seed is not None else seed
        )
        view._ignores_seed = True
        return view

    def in_round(self, round: int) -> FederatedData:
        hands = self._how.hands(int(self._source._ends[-1]), max(round, 1), Key(self._seed).fold("hands"))
        if hands is None:
            return self
        view = self._over(self._source)
        view._assignment = hands.ravel(), np.arange(len(hands) + 1) * hands.shape[1]
        return view

    def describe(self) -> dict[str, Any]:
        return self._source.describe() | {"partition": describe(self._how)}

    def _facts(self) -> Iterable[Any]:
        return [self._source, self._assignment[0]]

    def _span(self, client: ClientId) -> range:
        if isinstance(client, str) or not 0 <= client < self._how.clients:
            raise self._unknown(client)
        starts = self._assignment[1]
        return range(starts.item(client), starts.item(client + 1))

    def _take(self, rows: Rows, key: Key) -> Batch:
        return self._source._take(self._assignment[0][rows], key)

    @property
    def _fetch_ahead(self) -> int:
        return self._source._fetch_ahead

    def _load(self, rows: Rows, order: Rows) -> Loaded:
        return self._source._load_any(self._assignment[0][rows[order]])

    def _read_ahead(self, client: ClientId) -> int:
        return self._rows_ahead

    @cached_property
    def _rows_ahead(self) -> int:
        return self._source._read_ahead(self._source.client_ids[0])
