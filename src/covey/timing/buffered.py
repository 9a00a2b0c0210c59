import heapq
import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import islice
from typing import ClassVar, NamedTuple, Self

import torch
from pydantic import model_validator

from covey.core import ClientId, State
from covey.core.part import Count, Natural, NonNegative
from covey.core.server import Dispatch, Population
from covey.errors import SettingsError
from covey.timing.clocked import Clocked, drops_out, shuffled


class _InFlight(NamedTuple):
    end: float
    position: int
    version: int


class Buffered(Clocked):
    """`concurrency` clients train at all times. Once `buffer` updates have come, the server steps on their aggregate.

    A client begins from the newest model, and its update is multiplied by (1 + staleness)^-discount. This is FedBuff
    (Nguyen et al., Federated Learning with Buffered Asynchronous Aggregation, 2022). With a buffer of 1 it is FedAsync
    (Xie, Koyejo and Gupta, Asynchronous Federated Optimization, 2019), on updates and not on whole models.
    """

    kind: ClassVar[str] = "buffered"
    updates_setting: ClassVar[str] = "timing.buffer"
    concurrency: Count
    buffer: Count = 10
    discount: NonNegative = 0.5
    max_staleness: Natural | None = None
    """A client is dropped once its model is older than this. By default 5 * concurrency / buffer, and at least 50."""

    @model_validator(mode="after")
    def _fills(self) -> Self:
        if self.buffer > self.concurrency:
            raise ValueError(f"a buffer of {self.buffer} is more than the concurrency of {self.concurrency}. Lower it.")
        return self

    @property
    def most_staleness(self) -> int:
        return (
            max(50, math.ceil(5 * self.concurrency / self.buffer)) if self.max_staleness is None else self.max_staleness
        )

    @property
    def most_versions(self) -> int:
        return min(self.most_staleness, self.concurrency)

    @property
    def staleness_discount(self) -> float:
        return self.discount

    def updates(self, cohort: int) -> int:
        return self.buffer

    def check(self, ids: Sequence[ClientId], cohort: int, *, is_simulated: bool) -> None:
        super().check(ids, cohort, is_simulated=is_simulated)
        if self.concurrency > cohort:
            advice = (
                "Leave out the sampler, so that any client may begin" if self.concurrency <= len(ids) else "Lower it"
            )
            raise SettingsError(
                f"timing.concurrency is {self.concurrency:,}, and only {cohort:,} may begin in a round. {advice}."
            )

    def _simulated(self, round: int, population: Population, state: State) -> Dispatch:
        """Runs the clock until the buffer is full. An update is computed in the round that takes it.

        The sampler's cohort says who may begin from the newest model. One whose update waits in the buffer may not.
        """
        ids, newest, clock = population.ids, round - 1, float(state["clock"])
        stored = [
            _InFlight(end, int(at), int(version))
            for end, at, version in state.get("trips_under_way", torch.zeros(0)).tolist()
        ]
        under_way = sorted(trip for trip in stored if newest - trip.version <= self.most_staleness)
        finished = [trip.position for trip in stored if newest - trip.version > self.most_staleness]
        busy, staleness = {trip.position for trip in under_way}, dict[int, int]()
        idle = (at for at in shuffled(population.sample(round), population.key.fold("begin", round)) if at not in busy)
        while len(staleness) < self.buffer:
            if not under_way or under_way[0].end > clock:  # all that ends at one moment counts before anyone begins
                for at in islice(idle, self.concurrency - len(under_way)):
                    heapq.heappush(under_way, _InFlight(clock + self._seconds(ids[at], round, population), at, newest))
            if not under_way:
                break
            clock, at, version = heapq.heappop(under_way)
            finished.append(at)
            if not drops_out(ids[at], version + 1, population):
                staleness[at] = newest - version
        dispatch = self._counted(state, finished, {ids[at]: staleness[at] for at in sorted(staleness)}, clock)
        state = dispatch.state | {"trips_under_way": torch.tensor(under_way, dtype=torch.float64)}
        return replace(dispatch, state=state, kept={trip.version for trip in under_way})
