"""How long a simulated client takes, from fetching the model until its update has come."""

import functools
import math
from abc import abstractmethod
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import NormalDist
from typing import Annotated, ClassVar, Self

from pydantic import BeforeValidator, Field, model_validator
from torch import Tensor

from covey import data
from covey.core import ClientId, Key, Part
from covey.core.part import NonNegative, Positive
from covey.data.locating import python_values
from covey.data.spelling import folded, matching_names
from covey.errors import DataError, SettingsError, listed, suggest

_Times = Annotated[
    tuple[NonNegative, ...], Field(min_length=1), BeforeValidator(lambda x: [x] if isinstance(x, int | float) else x)
]


class Latency(Part):
    @abstractmethod
    def draw(self, client: ClientId, round: int, key: Key) -> float:
        """Returns the seconds of the client's work for that round. `key` is the experiment's."""

    def check(self, ids: Sequence[ClientId]) -> None:
        """Raises `SettingsError` if it has no latency for one of these clients."""


class LogNormal(Latency):
    """median * exp(sigma * z), for a standard normal z. At a sigma of 1.2, one trip in 20 takes 7 medians."""

    kind: ClassVar[str] = "log-normal"
    sigma: Annotated[NonNegative, Field(le=20)]
    median: Positive = 1.0
    """In seconds."""
    persistent: bool = False
    """Whether a client keeps its z, and so is always slow or always fast. By default it draws one for each trip."""

    def draw(self, client: ClientId, round: int, key: Key) -> float:
        uniform = key.fold("latency", 0 if self.persistent else round, client).uniform()
        return self.median * math.exp(self.sigma * NormalDist().inv_cdf(uniform or 0.5))


class Trace(Latency):
    """Measured latencies. Each trip takes one of the client's at random, or one of all if they name no clients."""

    kind: ClassVar[str] = "trace"
    file: Path | None = None
    """A table with the column `seconds`, and optionally `client`."""
    seconds: dict[int | str, _Times] | _Times | None = None
    """In place of a file: a list, or one for each client."""

    @model_validator(mode="after")
    def _has_one_source(self) -> Self:
        if (self.file is None) == (self.seconds is None):
            raise ValueError("give either a file or seconds.")
        return self

    def draw(self, client: ClientId, round: int, key: Key) -> float:
        times = self._times.get(None) or self._times[folded(client)]
        return times[key.fold("latency", round, client).value % len(times)]

    def check(self, ids: Sequence[ClientId]) -> None:
        if None not in self._times and (missing := [client for client in ids if folded(client) not in self._times]):
            raise SettingsError(
                f"The trace has no latency of the {listed('client', missing)}. Add them, or name no clients in it."
            )

    @functools.cached_property
    def _times(self) -> Mapping[str | None, Sequence[float]]:
        if isinstance(self.seconds, Mapping):
            return {folded(client): times for client, times in self.seconds.items()}
        return _read(self.file) if self.file else {None: self.seconds or ()}


def _read(file: Path) -> Mapping[str | None, Sequence[float]]:
    table, times = data.open(file), defaultdict[str | None, list[float]](list)
    columns = matching_names(["client", "seconds"], table.columns)
    if "seconds" not in columns:
        raise DataError(f"{file} has no column 'seconds'. {suggest('seconds', table.columns)}")
    for batch in table.pooled(2**14, shuffle=False):
        seconds = batch[columns["seconds"]]
        if not isinstance(seconds, Tensor) or not ((seconds >= 0) & seconds.isfinite()).all():
            raise DataError(f"In {file}, some seconds are missing, negative or not numbers. Fix or delete those rows.")
        clients = map(folded, python_values(batch[columns["client"]])) if "client" in columns else [None] * len(seconds)
        for client, value in zip(clients, seconds.tolist(), strict=True):
            times[client].append(value)
    return dict(times)
