"""The worker, which trains or evaluates one block of clients at a time and keeps no state between blocks."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any, NamedTuple, TypeAlias, cast

import torch
from torch import Tensor

from covey.core import ClientId, Schedule, State, Update, Updates, Weights
from covey.core.channel import CodecChannel
from covey.core.randomness import forked_globals
from covey.core.stopwatch import Stopwatch, stage
from covey.core.tree import to_device
from covey.engine.blame import needing_memory
from covey.engine.data_fingerprint import DataFingerprint
from covey.engine.device import computing_on
from covey.engine.evaluation import EvaluationBlock, evaluate
from covey.engine.job import Job, NoiseGrant
from covey.engine.per_example.training import privately
from covey.engine.personal import PersonalResult, PersonalTraining
from covey.engine.plan import EnginePlan
from covey.engine.replica import Replica
from covey.engine.resident.engine import Resident
from covey.engine.sequential import Sequential
from covey.engine.sharding import has_examples
from covey.engine.stacked.engine import Stacked
from covey.engine.tables import Span, WithoutZeroRows, table_spans
from covey.engine.upload import Upload
from covey.errors import listed

_PERSONAL_STATES = {"local": "local", "rule": "personal_rule"}
"""The names under which a client stores what the training of its personal model keeps."""


class Broadcast(NamedTuple):
    """What the server sends to every client."""

    weights: Weights
    parts: Mapping[str, State]
    """The state of the `client` rule's server half, and the public state of the `aggregator`."""
    round: int
    """The number of rounds that the weights were trained for."""


@dataclass(frozen=True, slots=True)
class Block:
    round: int
    clients: Mapping[ClientId, State | None]
    """Each client, with the state that it kept from its last round."""
    schedule: Schedule | None = None
    """Overrides the client rule's schedule."""
    start: Broadcast | None = None
    """The older model that these clients began from, if any. `round` is then the one after that."""
    grants: Mapping[ClientId, NoiseGrant] = field(default_factory=dict)
    """Under per-example privacy, for each client that has examples."""
    planned: Mapping[ClientId, int] = field(default_factory=dict)
    """For sites, which make their own grants: the rounds that each is to take part in."""

    def __str__(self) -> str:
        return f"training {listed('client', self.clients)}"


@dataclass(slots=True)
class BlockResult:
    updates: list[Update] = field(default_factory=list)
    states: dict[ClientId, State] = field(default_factory=dict)
    unstacked: dict[ClientId, str] = field(default_factory=dict)
    """The clients that were trained one by one because their stack failed, each with the reason."""
    seconds: Mapping[str, float] = field(default_factory=dict)
    """The worker's time, by stage."""
    missed: list[ClientId] = field(default_factory=list)
    """The clients that did not respond in time."""
    tables: Sequence[Span] = ()
    """The embedding tables in the updates. Only the rows that were touched travel to another process."""
    uncaptured: dict[ClientId, str] = field(default_factory=dict)
    """The clients with a step that could not be replayed as a CUDA graph, each with the reason."""
    metrics: Mapping[str, Any] = field(default_factory=dict)
    """What a stage around the executor adds to the round's metrics."""
    aborted: str | None = None
    """Why a secure sum has given no result."""

    def __reduce__(self) -> tuple[Any, ...]:
        updates = [
            update.with_delta(cast(Tensor, WithoutZeroRows(update.delta, self.tables)))
            if self.tables and update.tensors
            else update
            for update in self.updates
        ]
        compact = replace(self, updates=updates, tables=())
        return BlockResult, tuple(getattr(compact, each.name) for each in fields(self))


Training: TypeAlias = Callable[[Broadcast, Iterable[Block]], Iterator[BlockResult]]
"""Trains a round's blocks: an executor's `map`, or a stage around that."""


class Worker:
    def __init__(
        self,
        job: Job,
        plan: EnginePlan,
        *,
        device: str = "cpu",
        skips_errors: bool = False,
        expected: Mapping[str, DataFingerprint] | None = None,
    ) -> None:
        self._job, self._plan, self._device = job, plan, torch.device(device)
        for split, fingerprint in (expected or {}).items():
            fingerprint.check(split, job.splits[split])
        with needing_memory("building the model", self._device), computing_on(self._device):
            self._objective = job.objective(self._device)
            self._replica = Replica(job.model_spec, self._device, plan.channels_last, plan.autocast)
            plan.fast_layers.apply_permanently(self._replica)
            reference = Sequential(self._replica, self._objective, job.rule.in_round(1))
            self._resident = plan.resident and Resident(job, plan.resident, plan.block, reference)
            self._personal = {
                purpose: PersonalTraining(purpose, job, plan, self._replica, self._objective)
                for purpose in job.personal_jobs
            }
        is_encoded = isinstance(job.channel, CodecChannel)
        self._tables = [] if is_encoded else table_spans(self._replica.module, job.model_spec.layout)
        self._skips_errors = skips_errors

    def __call__(self, shared: Broadcast, task: Block | EvaluationBlock) -> Any:
        with needing_memory(task, self._device), computing_on(self._device), forked_globals(), torch.enable_grad():
            shared = to_device((isinstance(task, Block) and task.start) or shared, self._device)
            if isinstance(task, EvaluationBlock):
                task = self._fine_tuned(task, shared.weights) if task.fine_tunes else task
                return evaluate(self._job, self._replica, self._objective, shared.weights, task)
            stopwatch = Stopwatch()
            with stopwatch.running("training"):
                return self._train(shared, task, BlockResult(seconds=stopwatch.seconds, tables=self._tables))

    def _train(self, broadcast: Broadcast, block: Block, result: BlockResult) -> BlockResult:
        job, plan, rule, weights = self._job, self._plan, self._job.rule.in_round(block.round), broadcast.weights
        rule_state, aggregator_state = broadcast.parts.get("client", {}), broadcast.parts.get("aggregator", {})
        sequential = Sequential(self._replica, self._objective, rule, self._skips_errors, rule_state)
        upload = Upload(job, block.round, block.clients, weights.trained, aggregator_state)
        personal = self._train_personal(block, weights)
        for failure in personal.failures.values():  # so that screening counts it, as it would a failed update
            upload.add(Updates([failure]), {})
        with stage("data"):
            clients = {client: state for client, state in block.clients.items() if client not in personal.failures}
            objective = self._resident.host_objective if self._resident else self._objective
            tasks = job.client_tasks(clients, block.round, objective, block.schedule)
        if self._resident:
            result.unstacked, result.uncaptured = self._resident.train(sequential, tasks, weights, upload.add)
        elif plan.probe_result:
            stacked = Stacked(sequential, plan.probe_result, job.needs, plan.must_stack, bool(job.privacy))
            result.unstacked = stacked.train(tasks, weights, upload.add)
        else:
            for task in tasks:
                is_private = job.per_example and task.size
                engine = privately(sequential, job, task, block.grants[task.client]) if is_private else sequential
                update, state = engine.train(task, weights)
                upload.add(Updates([update]), {task.client: state})
        result.updates, result.states = upload.finish(), upload.new_states
        result.unstacked |= personal.unstacked
        for client in filter(clients.__contains__, personal.states):
            renamed = {_PERSONAL_STATES[name]: state for name, state in personal.states[client].items()}
            result.states[client] = result.states.get(client, {}) | renamed
        return result

    def _train_personal(self, block: Block, weights: Weights) -> PersonalResult:
        if not (training := self._personal.get("personal models")):
            return PersonalResult()
        states = {
            client: {name: state[stored] for name, stored in _PERSONAL_STATES.items() if state and stored in state}
            for client, state in block.clients.items()
        }
        return training.train(states, block.round, weights, skips_errors=self._skips_errors)

    def _fine_tuned(self, block: EvaluationBlock, weights: Weights) -> EvaluationBlock:
        """Returns the block with its clients' fine-tuned models. They depend on the weights, and not on the round."""
        local, train = block.local or {}, self._job.splits["train"]
        states = {client: {"local": local.get(client, {})} for client, _ in block.spans if has_examples(train, client)}
        tuned = self._personal["fine-tuning"].train(states, 1, weights).states
        return replace(block, local={**local, **{client: state["local"] for client, state in tuned.items()}})
