"""What a worker needs to know about an experiment, which is sent once, and each client's task in a round."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Set
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import count
from typing import Literal, NamedTuple

import torch

from covey.aggregate.secure import SecureMean
from covey.core import Attack, CentralPrivacy, ClientRule, Key, PoisonContext, PooledMetric, Role, Schedule
from covey.core.aggregation import ClientHalf
from covey.core.channel import Channel
from covey.core.stopwatch import staged
from covey.core.types import Batch, ClientId, Loss, Metric, State, Weighting
from covey.data import FederatedData
from covey.data.examples import Rows
from covey.data.gathering import BlockReader
from covey.data.sites import is_elsewhere
from covey.engine.device import CPU
from covey.engine.model_spec import ModelSpec
from covey.engine.objective import Conventions, Objective
from covey.privacy.per_example import PerExample

Needs = Literal["mean", "norms", "rows"]
"""What an engine must return for a block: the updates' mean, their norms and then a mean, or every update."""
Purpose = Literal["personal models", "fine-tuning"]


class NoiseGrant(NamedTuple):
    """What a client needs for a round under per-example privacy. It comes from whoever keeps the client's ledger."""

    key: Key
    multiplier: float

    @classmethod
    def of(cls, secret: Key, client: ClientId, round: int, multiplier: float) -> "NoiseGrant":
        return cls(secret.fold("examples", client, round), multiplier)


@dataclass(slots=True)
class ClientTask:
    client: ClientId
    round: int
    size: int
    key: Key
    lengths: list[int]
    """The length of each batch."""
    batches: Callable[[], Iterable[Batch]]
    """Returns the same batches at every call, so that a retry sees the same data."""
    weight: Callable[[], float]
    """Returns the update's aggregation weight. Call it after the batches are read, since it may count tokens."""
    state: State | None = None
    reader: BlockReader | None = None
    """Set if the same batches can be read together with other clients', which is faster."""
    shuffles: bool = False
    read: Callable[[Rows, Key], list[Batch]] | None = None
    """Returns these of its rows in one or more batches, in which no example's values depend on another's."""

    def rows(self) -> Rows:
        """Returns the rows of all its batches in order, as `reader` numbers them."""
        assert self.reader
        return self.reader.rows(self.client, sum(self.lengths), _epoch_keys(self.key) if self.shuffles else None)


def _epoch_keys(key: Key) -> Iterator[Key]:
    return (key.fold("pass", number) for number in count())


class Batches:
    """A client's batches for one round. Iterating again continues with new, reshuffled epochs."""

    def __init__(
        self, data: FederatedData, client: ClientId, schedule: Schedule, key: Key, prepare: Callable[[Batch], Batch]
    ) -> None:
        self._data, self._client, self._shuffle, self._prepare = data, client, schedule.shuffle, prepare
        self._size = data.size(client)
        self._lengths = schedule.lengths(self._size)
        self._epoch_keys = _epoch_keys(key)

    def __len__(self) -> int:
        return len(self._lengths)

    def __iter__(self) -> Iterator[Batch]:
        return staged("data", self._batches())

    def _batches(self) -> Iterator[Batch]:
        for left in range(sum(self._lengths), 0, -max(self._size, 1)):
            key = next(self._epoch_keys)
            batches = self._data.batches(self._client, self._lengths[0], shuffle=self._shuffle, seed=key, limit=left)
            yield from map(self._prepare, batches)


@dataclass(frozen=True)
class Job:
    model_spec: ModelSpec
    population: FederatedData
    """The clients that train. They hold the training split, pooled or as it is."""
    splits: Mapping[str, FederatedData]
    rule: ClientRule
    loss: Loss
    metrics: Mapping[str, Metric | PooledMetric]
    key: Key
    merge: bool
    """Whether everything after local training is linear, so that a block may return its clients' weighted mean."""
    channel: Channel
    client_half: ClientHalf
    """The aggregator's client-side step."""
    attack: Attack | None = None
    attackers: Set[ClientId] = frozenset()
    conventions: Conventions = Conventions()  # noqa: RUF009 (it is frozen)
    classes: int | None = None
    """The model's number of outputs, if it is a classifier."""
    weighting: Weighting = "examples"
    privacy: CentralPrivacy | None = None
    per_example: PerExample | None = None
    vectorized: Set[str] | None = None
    """If per-example gradients can come from one pass under vmap, the tensors whose gradients stay factored there."""
    fine_tune: ClientRule | None = None
    secure: SecureMean | None = None

    @property
    def has_personal_models(self) -> bool:
        """Whether clients keep tensors of the model from round to round."""
        return bool(self.model_spec.layout[Role.LOCAL] or self.rule.personal)

    @cached_property
    def personal_jobs(self) -> dict[Purpose, "Job"]:
        """The jobs that train clients' personal or fine-tuned models. They send nothing to the server."""
        jobs: dict[Purpose, Job] = {}
        if rule := self.rule.personal:
            jobs["personal models"] = replace(self, rule=rule, merge=False)
        if rule := self.fine_tune:
            data, key = self.splits["train"], self.key.fold("fine-tune")
            jobs["fine-tuning"] = replace(self, rule=rule, merge=False, population=data, key=key, attack=None)
        return jobs

    @property
    def needs(self) -> Needs:
        if self.merge and not self.rule.worker_momentum:
            if type(self.client_half) is ClientHalf:
                return "mean"
            if self.privacy and not self.rule.regularizes:
                return "norms"
        return "rows"

    @property
    def is_elsewhere(self) -> bool:
        return is_elsewhere(self.population)

    @cached_property
    def population_weight(self) -> float:
        """The total aggregation weight. Token counts are unknown until read, so examples approximate them."""
        sizes = self.population.sizes
        return float((sizes > 0).sum() if self.weighting == "uniform" else sizes.sum())

    def objective(self, device: torch.device = CPU) -> Objective:
        return Objective(self.loss, self.model_spec.layout, self.conventions, device)

    def client_tasks(
        self,
        states: Mapping[ClientId, State | None],
        round: int,
        objective: Objective,
        schedule: Schedule | None = None,
    ) -> list[ClientTask]:
        data, schedule = self.population.in_round(round), schedule or self.rule.schedule
        block_reader, counts_tokens = BlockReader(data, objective.prepare), self.weighting == "tokens"
        data_attack = self.attack if self.attack and type(self.attack).poison is not Attack.poison else None

        def client_task(client: ClientId, state: State | None) -> ClientTask:
            size, key = data.size(client), self.key.fold("client", round, client)
            lengths, tokens = schedule.lengths(size), list[int]()
            attack = data_attack if client in self.attackers else None

            def preparation(key: Key) -> Callable[[Batch], Batch]:
                context = attack and PoisonContext(
                    key.fold("poison").generator(), self.classes, self.conventions.ignored
                )

                def prepare(batch: Batch) -> Batch:
                    batch = objective.prepare(batch)
                    if attack and context:
                        batch = attack.poison(batch[0], batch[1], context)
                    if counts_tokens:
                        tokens.append(objective.count_targets(batch[1]))
                    return batch

                return prepare

            def batches() -> Batches:
                tokens.clear()
                return Batches(data, client, schedule, key, preparation(key))

            def read(rows: Rows, key: Key) -> list[Batch]:
                groups = [rows] if reader and len(rows) else rows[:, None]  # a map or an attack may mix a batch's rows
                return [
                    preparation(key.fold(at))(data.read(client, group, key.fold(at))) for at, group in enumerate(groups)
                ]

            def weight() -> float:
                return {"examples": size, "tokens": sum(tokens), "uniform": 1}[self.weighting]

            is_plain = not counts_tokens and not attack
            reader = block_reader if is_plain and block_reader.serves(client, 1) else None
            return ClientTask(client, round, size, key, lengths, batches, weight, state, reader, schedule.shuffle, read)

        return [client_task(client, state) for client, state in states.items()]
