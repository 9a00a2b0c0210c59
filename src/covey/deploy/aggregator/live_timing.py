"""Buffered rounds and over-selection in a federation, where real arrivals replace the simulated clock."""

import logging
from collections.abc import Callable, Mapping, Sequence

from pydantic import InstanceOf
from torch import Tensor

from covey.core import ClientId, State
from covey.core.server import Dispatch, Population, Timing
from covey.errors import SettingsError
from covey.timing import Buffered, Synchronous
from covey.timing.clocked import drops_out
from covey.timing.synchronous import Untimed

logger = logging.getLogger("covey")

Collect = Callable[[int, Sequence[ClientId], int], Mapping[ClientId, int]]
"""Offers a round to the clients, and waits for that many updates. Returns each sender's starting model version."""


def live(timing: Timing, collect: Collect) -> Timing:
    if "latency" in timing.model_fields_set:
        logger.info("timing.latency is for simulations. Here the sites take their real time.")
    if timing.follows_sampler:
        return Untimed()
    if not isinstance(timing, Buffered | Synchronous):
        raise SettingsError("A federation cannot use a custom timing. Use timing.Buffered or timing.Synchronous.")
    return _Live(planned=timing, collect=collect)


class _Live(Timing):
    planned: InstanceOf[Buffered] | InstanceOf[Synchronous]
    collect: Collect

    def init(self, parameters: Tensor) -> State:
        return self.planned.init(parameters)

    @property
    def most_staleness(self) -> int:
        return self.planned.most_staleness

    @property
    def most_versions(self) -> int:
        return self.planned.most_versions

    def updates(self, cohort: int) -> int:
        return self.planned.updates(cohort)

    def dispatch(self, round: int, population: Population, state: State) -> Dispatch:
        planned = self.planned
        asked, enough = (
            (population.sample(round), planned.buffer)
            if isinstance(planned, Buffered)
            else planned.selected(round, population)
        )
        clients = [client for at in asked if not drops_out(client := population.ids[at], round, population)]
        return planned.arrived(round, population, state, self.collect(round, clients, enough))
