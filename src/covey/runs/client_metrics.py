"""Each client's metrics at one evaluation, and their file `clients.csv`."""

import csv
import math
import re
from array import array
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from itertools import chain, repeat
from pathlib import Path

from covey.core import ClientId
from covey.errors import StorageError
from covey.storage.csv_table import encode_csv, unescaped

FEW_CLIENTS = 12
"""Up to so many, a summary names each client."""


class ClientMetrics(Mapping[ClientId, dict[str, float]]):
    """`{client id: {metric: value}}`. A value that is undefined or not finite is left out.

    It is held by column, so that a client takes about 100 bytes and 8 for each metric.
    """

    def __init__(self, round: int = 0) -> None:
        self.round = round
        self._rows: dict[ClientId, int] = {}
        self._columns: dict[str, array[float]] = {}

    def add(self, client: ClientId, values: Mapping[str, float]) -> None:
        row = self._rows.setdefault(client, len(self._rows))
        for name, value in values.items():
            column = self._columns.setdefault(name, array("d"))
            column.extend(repeat(math.nan, row + 1 - len(column)))
            column[row] = value

    def __getitem__(self, client: ClientId) -> dict[str, float]:
        row = self._rows[client]
        values = ((name, column[row]) for name, column in self._columns.items() if row < len(column))
        return {n: int(value) if n.endswith("_examples") else value for n, value in values if math.isfinite(value)}

    def __iter__(self) -> Iterator[ClientId]:
        return iter(self._rows)

    def __len__(self) -> int:
        return len(self._rows)

    def __repr__(self) -> str:
        return repr(dict(self)) if len(self) <= 20 else f"<ClientMetrics of {len(self):,} clients>"

    def column(self, metric: str) -> dict[ClientId, float]:
        """Returns one metric of each client that has it."""
        pairs = zip(self._rows, self._columns.get(metric, ()), strict=False)
        return {client: value for client, value in pairs if math.isfinite(value)}

    def encoded(self) -> bytes:
        rows = ([client, self.round, *map(values.get, self._columns)] for client, values in self.items())
        return encode_csv(chain([["client", "round", *self._columns]], rows))

    @classmethod
    def read(cls, path: Path, *, numbered: bool) -> "ClientMetrics":
        """If the clients are `numbered`, an id that is a whole number is read as one."""
        metrics = cls()
        try:
            with path.open(encoding="utf-8-sig", newline="") as file:
                for row in csv.DictReader(file):
                    name, metrics.round = unescaped(row.pop("client")), int(row.pop("round"))
                    client = int(name) if numbered and re.fullmatch(r"-?\d+", name) else name
                    metrics.add(client, {metric: float(value or "nan") for metric, value in row.items()})
        except FileNotFoundError:
            return cls()
        except (OSError, KeyError, TypeError, ValueError, csv.Error) as error:
            raise StorageError(
                f"{path} is not as the run wrote it ({error}). Move it away, and run the same again to get a new one."
            ) from None
        return metrics


def values_by_client(runs: Iterable[Mapping[ClientId, float]]) -> dict[ClientId, list[float]]:
    """Collects each client's values from several runs, such as the seeds of one method."""
    values = defaultdict(list)
    for column in runs:
        for client, value in column.items():
            values[client].append(value)
    return dict(values)
