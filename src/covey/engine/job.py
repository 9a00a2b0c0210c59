"""All that a worker needs to know of an experiment. It is sent once."""

from collections.abc import Callable, Mapping, Set
from dataclasses import dataclass
from functools import cached_property

from covey.core import (
    Attack,
    Batch,
    ClientId,
    ClientRule,
    Key,
    Layout,
    PoisonContext,
    PooledMetric,
    Privacy,
    Role,
    Schedule,
    Schema,
    State,
)
from covey.core.channel import Channel
from covey.core.types import Loss, Metric, Split, Weighting
from covey.data import FederatedData
from covey.data.sites import is_elsewhere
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
    metrics: Mapping[str, Metric | PooledMetric]
    key: Key
    merge: bool
    """Whether all that follows the clients is linear, so that a block may return their weighted mean."""
    channel: Channel | None = None
    attack: Attack | None = None
    attackers: Set[ClientId] = frozenset()
    classes: int | None = None
    """The model's number of outputs, if it is a classifier."""
    weighting: Weighting = "examples"
    privacy: Privacy | None = None

    @property
    def merges_early(self) -> bool:
        """Whether the engine may add clients up without ever forming their updates."""
        return self.merge and not (self.rule.worker_momentum or self.privacy)

    @property
    def is_elsewhere(self) -> bool:
        return is_elsewhere(self.population)

    @property
    def extras(self) -> Schema:
        """What a client sends beside its update and buffers."""
        return extras(self.rule, self.privacy, self.blueprint.layout)

    @cached_property
    def population_weight(self) -> float:
        """Tokens are not known until they are read, so examples stand in for them."""
        sizes = self.population.sizes
        return float((sizes > 0).sum() if self.weighting == "uniform" else sizes.sum())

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
        tokens: list[int] = []

        def batches() -> Batches:
            prepare = self._preparer(client, key, objective)

            def counted(batch: Batch) -> Batch:
                tokens.append(objective.count_targets((prepared := prepare(batch))[1]))
                return prepared

            tokens.clear()
            return Batches(data, client, schedule, key, counted if self.weighting == "tokens" else prepare)

        weigh = {"examples": lambda: size, "tokens": lambda: sum(tokens), "uniform": lambda: 1}[self.weighting]
        return Trainee(client, round, size, key, schedule.lengths(size), batches, weigh, state)

    def _preparer(self, client: ClientId, key: Key, objective: Objective) -> Callable[[Batch], Batch]:
        attack = self.attack
        if attack is None or client not in self.attackers:
            return objective.prepare
        context = PoisonContext(key.fold("poison").generator(), self.classes, objective.ignored)
        return lambda batch: attack.poison(*objective.prepare(batch), context)


def extras(rule: ClientRule, privacy: Privacy | None, layout: Layout) -> Schema:
    own = rule.extras(layout.size(Role.TRAINED), layout.dtype(Role.TRAINED))
    return {**own, **(privacy.extras if privacy else {})}
