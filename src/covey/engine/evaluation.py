"""The settings of evaluation, and the scoring of one block of examples in a worker."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache, partial
from typing import Annotated, Any, NamedTuple

import numpy as np
import torch
from pydantic import InstanceOf, field_validator
from torch import Tensor
from torch.nn.modules.batchnorm import _BatchNorm

from covey.client import Custom, Gradient
from covey.core import Batch, ClientId, ClientRule, Key, PoisonContext, PooledMetric, Record, State, Weights
from covey.core.metrics import PERSONALIZED, MetricSums
from covey.core.part import Count, OneOrSeveral
from covey.core.references import name_of
from covey.core.tree import has_dense_rows, leaves, logits_of, map_leaves, outline
from covey.core.types import Loss, Metric
from covey.data.views import Spans
from covey.engine.blame import blamed_on, suppress_unless_out_of_memory
from covey.engine.deferred import Deferred, scoring
from covey.engine.device import loss_on_device
from covey.engine.job import Job
from covey.engine.losses import LossWatch, differ_in_unit_axes
from covey.engine.objective import Objective
from covey.engine.replica import Replica
from covey.errors import DataError, SettingsError, listed
from covey.metrics import Perplexity

EXAMPLES = "examples"
"""An entry of the sums whose weight counts the examples."""


class _ClientBatch(NamedTuple):
    client: ClientId
    batch: Batch
    examples: int


class Evaluation(Record):
    """When the model is evaluated, and on what. The last round is always evaluated."""

    every: Count = 10
    at: tuple[Count, ...] = ()
    """Further rounds."""
    examples: Count | None = None
    """A cap for each split. The examples are drawn once, uniformly from the pooled split."""
    batch_size: Count = 128
    on: Annotated[tuple[str, ...], OneOrSeveral] | None = None
    """By default, those of validation and test that the experiment has, and its `eval_sets`."""
    per_client: bool = False
    """Also keep each client's metrics, and report `<split>_<metric>_client_mean`, `_p10`, `_p50` and `_p90`."""
    personalized: bool | None = None
    """Whether a client's examples are evaluated with the local tensors that it has trained, if it has.
    By default they are, except under privacy, which does not cover those tensors."""
    fine_tune: InstanceOf[ClientRule] | None = None
    """Each client is also evaluated after this rule has tuned the model on its training data, which gives
    `<split>_<metric>_fine_tuned`. The tuned model is then discarded."""

    @field_validator("fine_tune", mode="before")
    @classmethod
    def _trains_in_place(cls, rule: Any) -> Any:
        rule = Custom(function=rule) if callable(rule) and not isinstance(rule, Record | type) else rule
        if isinstance(rule, ClientRule) and (isinstance(rule, Gradient) or rule.personal or rule.client_vectors):
            raise SettingsError(f"{name_of(rule)} needs a server, so it cannot fine-tune. Use LocalSGD or FedProx.")
        return rule

    def is_due(self, round: int) -> bool:
        return round % self.every == 0 or round in self.at

    def is_personalized(self, *, is_private: bool) -> bool:
        return not is_private if self.personalized is None else self.personalized


def accuracy(output: Any, target: Tensor, ignored: int) -> Tensor:
    """Returns whether the top-scoring class is the target, for each target that is not ignored."""
    scores, counted = logits_of(output), target.long() != ignored
    if isinstance(scores, Deferred):  # so that the ignored rows are never computed
        return torch.eq(scores.movedim(1, -1)[counted].argmax(1), target[counted])
    return torch.eq(scores.argmax(1), target)[counted]


def binary_accuracy(output: Any, target: Tensor, threshold: float) -> Tensor:
    return torch.eq(logits_of(output).flatten() > threshold, target.flatten() > 0.5)


def accuracy_in_loss(output: Any, target: Any, loss: Loss) -> Tensor:
    """Returns the accuracy of the scores that the loss passes to cross-entropy, after any shifting or reshaping."""
    with LossWatch(output, target) as watch:
        loss_on_device(loss, next(leaf for leaf in leaves(output) if isinstance(leaf, Tensor)).device)(output, target)
    return accuracy(*watch.classifications[0])


@dataclass(frozen=True, slots=True)
class EvaluationBlock:
    split: str
    batch_size: int
    spans: Spans
    by_client: bool
    """Whether no two clients may share a batch."""
    local: Mapping[ClientId, State] | None = None
    """In a personalized evaluation, the local tensors of the clients that have them."""
    fine_tunes: bool = False
    owner: ClientId | None = None
    """The client whose model scores all these examples, which are not its own."""

    def __str__(self) -> str:
        return f"evaluating {self.split} data of {listed('client', [client for client, _ in self.spans])}"


@dataclass(slots=True)
class Scores:
    sums: dict[ClientId, MetricSums] = field(default_factory=dict)
    """A batch that joins several clients' examples is counted under its first client."""
    counts: dict[ClientId, dict[str, Tensor]] = field(default_factory=dict)
    """The counts of each `PooledMetric`. Unless clients are kept apart, the shard's first has them all."""


def add_counts(total: dict[str, Tensor], more: Mapping[str, Tensor]) -> None:
    """Sparse counts stay sparse while they are few, since a shard may have a thousand clients."""
    for name, counts in more.items():
        added = counts.cpu()
        if name in total:  # torch adds sparse to dense only in that order
            added = added + total[name] if total[name].is_sparse else total[name] + added
        if added.is_sparse:
            added = added.coalesce() if 8 * added._nnz() < added.numel() else added.to_dense()
        total[name] = added


@torch.no_grad()
def evaluate(job: Job, replica: Replica, objective: Objective, weights: Weights, shard: EvaluationBlock) -> Scores:
    try:
        return _scores(job, replica, objective, weights, shard)
    finally:
        replica.invalidate_frozen()


def _scores(job: Job, replica: Replica, objective: Objective, weights: Weights, shard: EvaluationBlock) -> Scores:
    scores, local = Scores(), shard.local or {}

    @lru_cache(1)
    def load(client: ClientId | None) -> None:
        replica.reset(weights)
        replica.personalize({} if client is None else local[client])
        replica.module.eval()

    @scoring(all(map(_takes_deferred_logits, job.metrics.values())))
    def score(client: ClientId, batch: Batch, examples: int) -> None:
        """Adds one batch to `scores`, or nothing if any step raises."""
        (inputs, targets), sums, counts = batch, MetricSums(), {}
        owner = client if shard.owner is None else shard.owner
        load(owner if owner in local else None)
        sums.add(EXAMPLES, examples, examples)
        if shard.local is not None:
            sums.add(PERSONALIZED, examples * (owner in local), examples)
        with replica.generators.following(key := job.key.fold("evaluation", client)):
            for name, values in _attack_metrics(job, partial(objective.forward, replica.module), batch, key).items():
                sums.add(f"attack_{name}", values.double().sum().item(), values.numel())
            output = objective.forward(replica.module, inputs)
        with objective.generators.following(key.fold("loss")):
            sums.add("loss", *objective.loss(output, targets, examples).pooled())
        for name, metric in job.metrics.items():
            if isinstance(metric, PooledMetric):
                counts[name] = metric.counts(output, targets)
            else:
                values = metric_values(name, metric, output, targets)
                sums.add(name, values.sum().item(), values.numel())
        scores.sums.setdefault(owner, MetricSums()).merge(sums)
        add_counts(scores.counts.setdefault(owner if shard.by_client else shard.spans[0][0], {}), counts)

    mixes_rows = any(isinstance(layer, _BatchNorm) and layer.running_mean is None for layer in replica.module.modules())
    max_rows = 0 if shard.by_client or mixes_rows or not job.conventions.has_dense_rows else shard.batch_size
    for group in _joinable(_batches(job, objective, shard), max_rows):
        if len(group) > 1:
            with suppress_unless_out_of_memory():  # a model may reject a joined batch, e.g. if it needs sorted rows
                joined = map_leaves(lambda *pieces: torch.cat(pieces), *(piece.batch for piece in group))
                score(group[0].client, joined, sum(piece.examples for piece in group))
                continue
        for piece in group:
            with blamed_on(piece.client, f"Evaluating {shard.split} data of"):
                score(*piece)
    return scores


def _attack_metrics(job: Job, predict: Callable[[Any], Any], batch: Batch, key: Key) -> Mapping[str, Tensor]:
    if not job.attack:
        return {}
    context = PoisonContext(key.fold("poison").generator(), job.classes, job.conventions.ignored)
    return job.attack.metrics(predict, batch[0], batch[1], context)


def _takes_deferred_logits(metric: Any) -> bool:
    return type(metric) is Perplexity or getattr(metric, "func", None) in (accuracy, accuracy_in_loss)


def _batches(job: Job, objective: Objective, shard: EvaluationBlock) -> Iterator[_ClientBatch]:
    data, loaded, done = job.splits[shard.split], None, 0
    if sum(len(rows) for _, rows in shard.spans) <= data._fetch_ahead:  # small clients would each cost a whole read
        with suppress(DataError):  # it is raised again below, with its client
            loaded = data._fetch(shard.spans)
    for client, rows in shard.spans:
        key = job.key.fold("evaluation", shard.split, client, int(rows[0]))
        key.seed_globals()
        for start in range(0, len(rows), shard.batch_size):
            batch_rows, batch_key = np.asarray(rows[start : start + shard.batch_size]), key.fold(start)
            part = slice(done, done := done + len(batch_rows))
            with blamed_on(client, f"Evaluating {shard.split} data of"):
                batch = objective.prepare(
                    loaded(part, batch_key) if loaded else data.read(client, batch_rows, batch_key)
                )
            yield _ClientBatch(client, batch, len(batch_rows))


def _joinable(batches: Iterable[_ClientBatch], max_rows: int) -> Iterator[list[_ClientBatch]]:
    """Groups consecutive batches of one signature, so that a sample of many clients does not run row by row."""
    group: list[_ClientBatch] = []
    rows, previous = 0, None
    for piece in batches:
        signature = max_rows and has_dense_rows(piece.batch, piece.examples) and _signature(piece.batch)
        if group and (not signature or signature != previous or rows + piece.examples > max_rows):
            yield group
            group, rows = [], 0
        group.append(piece)
        rows, previous = rows + piece.examples, signature
    if group:
        yield group


def _signature(batch: Batch) -> str:
    return repr([(leaf.dtype, leaf.shape[1:]) for leaf in leaves(batch)])


def metric_values(name: str, metric: Metric, output: Any, targets: Any) -> Tensor:
    returned = metric(output, targets)
    if not isinstance(returned, Tensor | np.ndarray | list) or np.ndim(returned) == 0:
        raise SettingsError(
            f"The metric {name!r} should return one value per example, so that they can be pooled, "
            f"but returned {outline(returned)}. Leave out its mean or sum."
        )
    values = torch.as_tensor(returned).double()
    if (
        differ_in_unit_axes(logits_of(output), targets)
        and values.numel() == targets.numel() * len(targets) > targets.numel()
    ):
        raise SettingsError(
            f"The metric {name!r} compares each output with every example's target, since the output is "
            f"{outline(output)} and the targets are {outline(targets)}. Give them one shape, as with output.squeeze(1)."
        )
    return values
