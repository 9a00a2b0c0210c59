"""The server's copy of the model, which rules such as Zeno run on trusted data."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from covey.core import DELTA, Key, Schedule, State, Weights
from covey.core.channel import Channel
from covey.core.randomness import forked_globals
from covey.core.tree import cloned
from covey.data import FederatedData
from covey.engine.blame import blamed_on
from covey.engine.job import Job
from covey.engine.objective import Objective
from covey.engine.plan import EnginePlan
from covey.engine.replica import Replica
from covey.engine.worker import Block, Broadcast, Worker

SERVER = "trusted data"
"""The id under which the server trains."""


class TrustedData:
    def __init__(self, job: Job, data: FederatedData, plan: EnginePlan, device: str) -> None:
        """The server's own update is neither compressed nor attacked, and its data needs no privacy."""
        channel = Channel(job.model_spec.layout, {})
        self.job = replace(job, population=data, merge=False, channel=channel, attackers=frozenset(), per_example=None)
        self._clients = job.population
        self._plan, self._device = replace(plan, probe_result=None, resident=None), torch.device(device)

    def schedule(self) -> Schedule:
        """Returns the median client's number of steps, so that the server's update has a similar norm."""
        schedule, sizes = self.job.rule.schedule, self._clients.sizes
        return replace(schedule, epochs=1, steps=len(schedule.lengths(int(np.median(sizes[sizes > 0])))))

    @cached_property
    def worker(self) -> Worker:
        return Worker(self.job, self._plan, device=str(self._device))

    @cached_property
    def scorer(self) -> tuple[Replica, Objective]:
        """A model in full precision, since candidates' losses differ by less than bfloat16 resolves."""
        return Replica(self.job.model_spec, self._device), self.job.objective(self._device)


@dataclass(frozen=True)
class TrustedInRound:
    trusted: TrustedData
    round: int
    broadcast: Broadcast

    def loss(self, batch_size: int, key: Key) -> Callable[[Tensor], float]:
        (replica, objective), data, key = self.trusted.scorer, self.trusted.job.population, key.fold("trusted")
        rows = key.rng().choice(data.size(SERVER), min(batch_size, data.size(SERVER)), replace=False)
        with forked_globals(key), blamed_on(SERVER, "Reading"):
            batch = objective.prepare(data.read(SERVER, rows, key))

        @torch.no_grad()
        def loss_at(trained: Tensor) -> float:
            replica.reset(Weights(trained, self.broadcast.weights.buffers))
            # All candidates get the same inputs and seed: a model may change inputs in place, or be random in eval.
            inputs, targets = cloned(batch)
            with forked_globals(key), blamed_on(SERVER, "Scoring on"):
                return objective.loss(objective.forward(replica.module.eval(), inputs), targets).value.item()

        return loss_at

    def update(self, state: State) -> tuple[Tensor, State]:
        result = self.trusted.worker(self.broadcast, Block(self.round, {SERVER: state}, self.trusted.schedule()))
        return result.updates[0].tensors[DELTA], result.states.get(SERVER, {})
