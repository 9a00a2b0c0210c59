"""What both timings share: the latencies, the clock's metrics, and the replay of a federation's log."""

import functools
import json
import math
from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from pydantic import InstanceOf
from torch import Tensor

from covey.core import ClientId, Key, State
from covey.core.part import Function, NonNegative
from covey.core.references import name_of
from covey.core.server import Dispatch, Population, Timing
from covey.errors import RunError, SettingsError, listed
from covey.timing.latency import Latency

ARRIVALS = "arrivals"
"""The metric in which a federation logs each accepted update's client, and the version that it began from."""


class Clocked(Timing):
    latency: NonNegative | InstanceOf[Latency] | Function = 1.0
    """The simulated seconds that a client takes: a number, a distribution, a trace, or `client id -> seconds`."""
    replay: Path | None = None
    """A federation's run folder. Each round then takes the very updates that it took there, and there is no clock."""

    def init(self, parameters: Tensor) -> State:
        return {"clock": torch.tensor(0.0, dtype=torch.float64), "trips": torch.tensor(0)}

    def dispatch(self, round: int, population: Population, state: State) -> Dispatch:
        if not self.replay:
            return self._simulated(round, population, state)
        if round > len(self._log):
            raise RunError(f"The log in {self.replay} ends after round {len(self._log)}. Ask for no more rounds.")
        kept = {version for later in self._log[round : round + self.most_staleness] for version in later.values()}
        return replace(self.arrived(round, population, state, self._log[round - 1]), kept=kept)

    def arrived(self, round: int, population: Population, state: State, versions: Mapping[ClientId, int]) -> Dispatch:
        """Returns the round of these real arrivals, each with the version that it began from."""
        positions = [position for position, client in enumerate(population.ids) if client in versions]
        staleness = {population.ids[at]: round - 1 - versions[population.ids[at]] for at in positions}
        return self._counted(state, positions, staleness, None)

    def check(self, ids: Sequence[ClientId], cohort: int, *, is_simulated: bool) -> None:
        if self.replay and not is_simulated:
            raise SettingsError("A federation makes a log of its own. Leave out timing.replay, or use `covey run`.")
        if self.replay:
            if unknown := {client for versions in self._log for client in versions}.difference(ids):
                raise SettingsError(
                    f"The log in {self.replay} has the {listed('client', unknown)}, and the data lacks them."
                )
            if any(
                not 0 <= at - version <= self.most_staleness
                for at, each in enumerate(self._log)
                for version in each.values()
            ):
                raise SettingsError(
                    f"The log in {self.replay} has staler updates than this timing allows. Use its plan's."
                )
        elif is_simulated and isinstance(self.latency, Latency):
            self.latency.check(ids)

    @abstractmethod
    def _simulated(self, round: int, population: Population, state: State) -> Dispatch: ...

    def _counted(
        self, state: State, finished: Sequence[int], staleness: Mapping[ClientId, int], clock: float | None
    ) -> Dispatch:
        """Returns the dispatch of the clients in `staleness`. The others whose trips have `finished` were dropped."""
        trips = int(state["trips"]) + len(finished)
        metrics: dict[str, Any] = {"client_trips": trips} | ({} if clock is None else {"simulated_seconds": clock})
        metrics |= {"dropped": len(finished) - len(staleness)} if len(finished) > len(staleness) else {}
        metrics |= {"staleness": fmean(staleness.values())} if self.most_staleness and staleness else {}
        state = {"clock": torch.tensor(clock or 0.0, dtype=torch.float64), "trips": torch.tensor(trips)}
        return Dispatch(finished, list(staleness), state, metrics, staleness, self.staleness_discount)

    def _seconds(self, client: ClientId, round: int, population: Population) -> float:
        if isinstance(latency := self.latency, Latency):
            return latency.draw(client, round, population.key)
        seconds = latency(client) if callable(latency) else latency
        if isinstance(seconds, bool | str) or not hasattr(seconds, "__float__") or not 0 <= seconds < math.inf:
            raise SettingsError(
                f"The latency {name_of(latency)} should return seconds, but gave {seconds!r} for the client {client!r}."
            )
        return float(seconds)

    @functools.cached_property
    def _log(self) -> list[dict[ClientId, int]]:
        assert self.replay
        path = self.replay / "metrics.jsonl" if self.replay.is_dir() else self.replay
        try:
            return [
                {client: int(version) for client, version in json.loads(line)[ARRIVALS]}
                for line in path.read_bytes().splitlines()
            ]
        except (OSError, ValueError, TypeError, KeyError) as error:
            raise SettingsError(
                f"{path} is no log of arrivals ({getattr(error, 'strerror', None) or repr(error)}). Name the run "
                "folder of a federation that had buffered rounds or over-selection."
            ) from None


def drops_out(client: ClientId, round: int, population: Population) -> bool:
    dropout = population.sampler.dropout
    return bool(dropout) and population.key.fold("dropout", round, client).uniform() < dropout


def shuffled(positions: Sequence[int], key: Key) -> Iterator[int]:
    """Yields them in a random order, by Fisher and Yates's shuffle, at a cost that follows how many are taken."""
    moved: dict[int, int] = {}
    for place in range(len(positions)):
        chosen = place + key.fold(place).value % (len(positions) - place)
        yield positions[moved.get(chosen, chosen)]
        moved[chosen] = moved.get(place, place)
