"""All that a worker needs to know of an experiment. It is sent once."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass

from covey.core import ClientId, ClientRule, Key, Schedule, State
from covey.core.types import Loss, Metric, Split
from covey.data import FederatedData
from covey.engine.blueprint import Blueprint
from covey.engine.objective import Objective
from covey.engine.trainee import Batches, Trainee


@dataclass(frozen=True)
class Job:
    blueprint: Blueprint
    population: FederatedData
    """The clients that train. They hold the training split, pooled or as it is."""
    splits: Mapping[Split, FederatedData]
    rule: ClientRule
    loss: Loss
    metrics: Mapping[str, Metric]
    key: Key
    merge: bool
    """Whether all that follows the clients is linear, so that a block may return their weighted mean."""

    def trainee(
        self,
        client: ClientId,
        round: int,
        objective: Objective,
        state: State | None = None,
        schedule: Schedule | None = None,
    ) -> Trainee:
        data, key = self.population.in_round(round), self.key.fold("client", round, client)
        size, schedule = data.size(client), schedule or self.rule.schedule
        batches = functools.partial(Batches, data, client, schedule, key, objective.prepare)
        return Trainee(client, round, size, key, schedule.lengths(size), batches, state)
