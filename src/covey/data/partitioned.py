"""One dataset cut into simulated clients."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from covey.core import Batch, ClientId, Key
from covey.core.part import describe
from covey.data.examples import Collate, Examples, Rows, as_examples
from covey.data.federated import FederatedData
from covey.data.partitioners import Partitioner
from covey.errors import DataError, SettingsError


def partition(
    dataset: Any, how: Partitioner, *, labels: ArrayLike | None = None, collate: Collate | None = None
) -> FederatedData:
    """Cut a map-style torch dataset, or a pair of arrays, into clients 0, 1, ... Each example is used once.

    Partitioners that go by class read the dataset's targets, unless `labels` gives one class per example.
    `collate` turns a list of items into a batch, as in a `DataLoader`.
    """
    if not isinstance(how, Partitioner):
        raise SettingsError(f"partition needs a partitioner such as data.IID(clients=10), but got {how!r}.")
    examples = as_examples(dataset, collate)
    how.check(len(examples))
    classes = _classes(examples.targets() if labels is None else np.asarray(labels), examples) if how.by_class else None
    return _Partitioned(examples, how, classes, how.seed or 0)


def _classes(labels: NDArray[Any], examples: Examples) -> NDArray[np.int64]:
    is_discrete = labels.dtype.kind != "f" or bool((labels == labels.round()).all())
    if labels.shape not in ((len(examples),), (len(examples), 1)) or not is_discrete:
        raise DataError(
            f"This partitioner needs one class for each of the {len(examples)} examples, but the labels are "
            f"{labels.dtype}{list(labels.shape)}. Pass classes as labels=, or use IID or LogNormal."
        )
    return np.unique(labels.ravel(), return_inverse=True)[1]


class _Partitioned(FederatedData):
    def __init__(self, examples: Examples, how: Partitioner, classes: NDArray[np.int64] | None, seed: int) -> None:
        self._examples, self._how, self._classes, self._seed = examples, how, classes, seed

    @cached_property
    def _assignment(self) -> tuple[Rows, Rows]:
        """The rows in client order, and where each client begins among them."""
        classes = np.zeros(len(self._examples), np.int64) if self._classes is None else self._classes
        owners = self._how.assign(classes, Key(self._seed).fold("partition").rng())
        sizes = np.bincount(owners, minlength=self._how.clients)
        return np.argsort(owners, kind="stable"), np.concatenate([[0], sizes.cumsum()])

    @property
    def client_ids(self) -> Sequence[ClientId]:
        return range(self._how.clients)

    def size(self, client: ClientId) -> int:
        return len(self._rows(client))

    def read(self, client: ClientId, rows: Rows, key: Key) -> Batch:
        return self._examples.take(self._rows(client)[rows])

    def seeded(self, seed: int) -> FederatedData:
        if self._how.seed is not None or seed == self._seed:
            return self
        return _Partitioned(self._examples, self._how, self._classes, seed)

    def describe(self) -> dict[str, Any]:
        return {"partition": describe(self._how)}

    def largest_label(self) -> int:
        return int(self._examples.targets().max())

    def _rows(self, client: ClientId) -> Rows:
        if isinstance(client, str) or not 0 <= client < self._how.clients:
            raise self._unknown(client)
        order, starts = self._assignment
        return order[starts[client] : starts[client + 1]]

    def _read_ahead(self, client: ClientId) -> int:
        return self._examples.read_ahead
