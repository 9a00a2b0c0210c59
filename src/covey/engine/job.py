"""All that a worker needs to know of an experiment. It is sent once."""

from collections.abc import Callable, Mapping, Set
from dataclasses import dataclass

from covey.core import Attack, Batch, ClientId, ClientRule, Key, PoisonContext, Schedule, State
from covey.core.channel import Channel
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
    channel: Channel | None = None
    attack: Attack | None = None
    attackers: Set[ClientId] = frozenset()
    classes: int | None = None
    """The model's number of outputs, if it is a classifier."""

    @property
    def merges_early(self) -> bool:
        """Whether the engine may add clients up without ever forming their updates."""
        return self.merge and not self.rule.worker_momentum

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

        def batches() -> Batches:
            return Batches(data, client, schedule, key, self._preparer(client, key, objective))

        return Trainee(client, round, size, key, schedule.lengths(size), batches, state)

    def _preparer(self, client: ClientId, key: Key, objective: Objective) -> Callable[[Batch], Batch]:
        attack = self.attack
        if attack is None or client not in self.attackers:
            return objective.prepare
        context = PoisonContext(key.fold("poison").generator(), self.classes, objective.ignored)
        return lambda batch: attack.poison(*objective.prepare(batch), context)
