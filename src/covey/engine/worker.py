"""What an executor runs: it is given the weights and one task, and keeps nothing from task to task."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from covey.core import ClientId, State, Update, Weights
from covey.core.randomness import forked_globals
from covey.core.update import merged
from covey.engine.evaluation import Shard, evaluate
from covey.engine.job import Job
from covey.engine.objective import Objective
from covey.engine.plan import EnginePlan
from covey.engine.replica import Replica
from covey.engine.sequential import Sequential
from covey.engine.stacked.engine import Stacked
from covey.engine.stacked.stack import Bench
from covey.engine.trainee import Trainee


@dataclass(frozen=True, slots=True)
class Block:
    round: int
    clients: Mapping[ClientId, State | None]
    """Each with the state that it kept from its last round."""


@dataclass(slots=True)
class BlockResult:
    updates: list[Update] = field(default_factory=list)
    states: dict[ClientId, State] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    """Warnings for the user."""


class Worker:
    def __init__(self, job: Job, plan: EnginePlan) -> None:
        self._job, self._plan = job, plan
        self._objective = Objective(job.loss, job.blueprint.layout)
        self._replica = Replica(job.blueprint, channels_last=plan.channels_last)
        self._sequential = Sequential(self._replica, self._objective, job.rule)

    def __call__(self, weights: Weights, task: Block | Shard) -> Any:
        with forked_globals(), torch.enable_grad():
            if isinstance(task, Shard):
                return evaluate(self._job, self._replica, self._objective, weights, task)
            return self._train(weights, task)

    def _train(self, weights: Weights, block: Block) -> BlockResult:
        job, result = self._job, BlockResult()
        trainees = [job.trainee(client, block.round, self._objective, state) for client, state in block.clients.items()]
        if self._plan.survey and job.rule.descent:
            engine = Stacked(
                Bench(self._replica, self._objective, job.rule.descent), self._plan.survey, self._sequential
            )
            updates = engine.train(trainees, weights, job.merge, result.notes.append)
        else:
            updates = self._one_by_one(trainees, weights, result.states)
        result.updates = merged(updates) if job.merge and len(trainees) > 1 else list(updates)
        return result

    def _one_by_one(self, trainees: list[Trainee], weights: Weights, states: dict[ClientId, State]) -> Iterator[Update]:
        for trainee in trainees:
            update, state = self._sequential.train(trainee, weights)
            if state:
                states[trainee.client] = state
            yield update
