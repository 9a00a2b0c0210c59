"""What an executor runs: it is given the weights and one task, and keeps nothing from task to task."""

import platform
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from covey.core import DELTA, ClientId, State, Update, Weights
from covey.core.randomness import forked_globals
from covey.core.timing import Stopwatch, stage, staged
from covey.core.tree import to_device
from covey.core.types import Split
from covey.core.update import merged
from covey.engine.blame import needing_memory
from covey.engine.device import computing_on
from covey.engine.evaluation import Shard, evaluate
from covey.engine.job import Job
from covey.engine.objective import Objective
from covey.engine.plan import EnginePlan
from covey.engine.replica import Replica
from covey.engine.sequential import Sequential
from covey.engine.stacked.engine import Stacked
from covey.engine.stacked.stack import Bench
from covey.engine.trainee import Trainee
from covey.engine.witness import Witness, differing
from covey.errors import listed


@dataclass(frozen=True, slots=True)
class Block:
    round: int
    clients: Mapping[ClientId, State | None]
    """Each with the state that it kept from its last round."""

    def __str__(self) -> str:
        return f"training {listed('client', self.clients)}"


@dataclass(slots=True)
class BlockResult:
    updates: list[Update] = field(default_factory=list)
    states: dict[ClientId, State] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    """Warnings for the user."""
    seconds: Mapping[str, float] = field(default_factory=dict)
    """The worker's time, by stage."""


class Worker:
    def __init__(
        self,
        job: Job,
        plan: EnginePlan,
        *,
        device: str = "cpu",
        skips_errors: bool = False,
        expected: Mapping[Split, list[Witness]] | None = None,
    ) -> None:
        self._job, self._plan, self._device = job, plan, torch.device(device)
        self._notes = [
            f"The {split} data reads otherwise on {platform.node()} than on the server. Check its files."
            for split in differing(job.splits, expected or {})
        ]
        with needing_memory("building the model", self._device), computing_on(self._device):
            self._objective = Objective(job.loss, job.blueprint.layout, self._device)
            self._replica = Replica(
                job.blueprint, self._device, channels_last=plan.channels_last, autocast=plan.autocast
            )
        self._sequential = Sequential(self._replica, self._objective, job.rule, skips_errors)

    def __call__(self, weights: Weights, task: Block | Shard) -> Any:
        with needing_memory(task, self._device), computing_on(self._device), forked_globals(), torch.enable_grad():
            weights = to_device(weights, self._device)
            if isinstance(task, Shard):
                return evaluate(self._job, self._replica, self._objective, weights, task)
            stopwatch = Stopwatch()
            with stopwatch.running("training"):
                return self._train(weights, task, BlockResult(notes=[*self._notes], seconds=stopwatch.seconds))

    def _train(self, weights: Weights, block: Block, result: BlockResult) -> BlockResult:
        job = self._job
        with stage("data"):
            trainees = [job.trainee(client, block.round, self._objective, own) for client, own in block.clients.items()]
        if self._plan.survey and job.rule.descent:
            engine = Stacked(
                Bench(self._replica, self._objective, job.rule.descent), self._plan.survey, self._sequential
            )
            updates = engine.train(trainees, weights, job.merges_early, result.notes.append)
        else:
            updates = self._one_by_one(trainees, weights, result.states)
        with stage("encoding"):
            updates = staged("training", updates)
            if job.rule.worker_momentum:
                updates = (self._with_momentum(update, block, result.states) for update in updates)
            if job.merge and len(trainees) > 1:
                result.updates = merged(updates)
            else:  # a rule breaks ties by order, which must not depend on the engine
                places = {client: place for place, client in enumerate(block.clients)}
                result.updates = sorted(updates, key=lambda update: places[update.clients[0]])
        return result

    def _with_momentum(self, update: Update, block: Block, states: dict[ClientId, State]) -> Update:
        if not update.tensors:
            return update
        [client], beta = update.clients, self._job.rule.worker_momentum
        momentum = update.tensors[DELTA] * (1 - beta)
        if (earlier := (block.clients[client] or {}).get("momentum")) is not None:
            momentum.add_(earlier.to(self._device), alpha=beta)
        states.setdefault(client, {})["momentum"] = momentum
        return replace(update, tensors={**update.tensors, DELTA: momentum})

    def _one_by_one(self, trainees: list[Trainee], weights: Weights, states: dict[ClientId, State]) -> Iterator[Update]:
        for trainee in trainees:
            update, state = self._sequential.train(trainee, weights)
            if state:
                states[trainee.client] = state
            yield update
