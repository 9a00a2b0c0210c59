"""Cuts an evaluation into blocks that do not depend on the number of workers, and pools their scores."""

import math
from array import array
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import chain, groupby, islice
from operator import itemgetter
from typing import Any, TypeAlias

import numpy as np
from torch import Tensor

from covey.core import ClientId, State
from covey.core.metrics import FINE_TUNED, PERSONALIZED, MetricSums
from covey.data import FederatedData
from covey.data.examples import Rows
from covey.data.sites import Sites, is_elsewhere
from covey.data.views import Spans
from covey.engine.evaluation import EXAMPLES, Evaluation, EvaluationBlock, Scores, add_counts
from covey.engine.job import Job
from covey.errors import DataError

Local: TypeAlias = Callable[[ClientId], State | None]
"""Returns a client's local tensors, if it has any."""

_SHARD_EXAMPLES, _LARGE_MODELS_SHARD_EXAMPLES = 1024, 64
_SHARD_VALUES, _TUNED_TOGETHER = 2**22, 16
"""The values of personal models that one block may hold, and the most clients that it fine-tunes."""
_PERCENTILES = (10, 50, 90)


def has_examples(data: FederatedData, client: ClientId) -> bool:
    try:
        return data.size(client) > 0
    except (DataError, LookupError, TypeError):
        return False


def has_training_clients(splits: Mapping[str, FederatedData], split: str) -> bool:
    """Whether any of the split's clients has training data too."""
    train = splits["train"]
    return isinstance(train, Sites) or any(has_examples(train, client) for client in splits[split].client_ids)


def shards(
    job: Job, split: str, evaluation: Evaluation, local: Local | None, *, fine_tunes: bool = False
) -> Iterator[EvaluationBlock]:
    """Yields the blocks of a split's evaluation. A federation has one block, so that each site is asked once."""
    blocks, by_client = _spans(job, split, evaluation), evaluation.per_client or bool(local) or fine_tunes
    if (local or fine_tunes) and not job.is_elsewhere:
        most = max(1, _SHARD_VALUES // max(1, sum(slot.size for slot in job.model_spec.layout.kept(personal=True))))
        if fine_tunes:
            blocks = _chunks(_whole_clients(blocks), min(most, _TUNED_TOGETHER))
        else:
            blocks = (chunk for spans in blocks for chunk in _chunks(spans, most))
    for spans in blocks:
        tensors = {client: state for client, _ in spans if (state := local(client))} if local else None
        yield EvaluationBlock(split, evaluation.batch_size, spans, by_client, tensors, fine_tunes)


def shards_for_each_model(job: Job, split: str, evaluation: Evaluation, local: Local) -> Iterator[EvaluationBlock]:
    """Has every client's own model score the whole split, for when there is no shared model to do that."""
    for client in job.population.client_ids:
        if state := local(client):
            for spans in _spans(job, split, evaluation):
                yield EvaluationBlock(split, evaluation.batch_size, spans, True, {client: state}, owner=client)


def _chunks(spans: Iterable[tuple[ClientId, Rows | range]], clients: int) -> Iterator[Spans]:
    remaining = iter(spans)
    return iter(lambda: list(islice(remaining, clients)), [])


def _whole_clients(blocks: Iterable[Spans]) -> Iterator[tuple[ClientId, Rows]]:
    for client, spans in groupby(chain.from_iterable(blocks), itemgetter(0)):
        yield client, np.concatenate([rows for _, rows in spans])


def _spans(job: Job, split: str, evaluation: Evaluation) -> Iterator[Spans]:
    """Yields each shard's clients and their rows."""
    data, key = job.splits[split], job.key.fold("evaluation", split)
    examples = _LARGE_MODELS_SHARD_EXAMPLES if job.model_spec.is_large else _SHARD_EXAMPLES
    ends, batch_size = data._ends, evaluation.batch_size
    count = min(total := int(ends[-1]), evaluation.examples or total)
    if is_elsewhere(data) and 0 < count == total:
        yield [(client, range(data.size(client))) for client in data.client_ids if data.size(client)]
        return
    length = max(count, 1) if is_elsewhere(data) else batch_size * max(1, examples // batch_size)
    chosen = np.sort(key.rng().choice(total, count, replace=False)) if count < total else None
    for start in range(0, count, length):
        pooled = np.arange(start, min(start + length, count)) if chosen is None else chosen[start : start + length]
        positions, firsts = np.unique(ends.searchsorted(pooled, side="right"), return_index=True)
        groups = zip(positions.tolist(), np.split(pooled, firsts[1:]), strict=True)
        yield [(data.client_ids[at], rows - (ends[at] - data.sizes[at])) for at, rows in groups]


def summarize(
    split: str,
    results: Iterable[Scores],
    metrics: Mapping[str, Any],
    add_client: Callable[[ClientId, dict[str, float]], None] | None,
    *,
    fine_tuned: bool = False,
) -> dict[str, float]:
    """Returns the split's metrics, and passes each client's on. Results come in order, so a client's are adjacent."""
    pooled, pooled_counts = MetricSums(), dict[str, Tensor]()
    by_client: dict[str, array[float]] = defaultdict(lambda: array("d"))

    def values(sums: MetricSums, counts: Mapping[str, Tensor]) -> dict[str, float]:
        figures = (
            metrics[name].figures(counts[name] if metrics[name].takes_sparse else counts[name].to_dense())
            for name in counts
        )
        return sums.means() | {name: value for named in figures for name, value in named.items()}

    def named(name: str) -> str:  # `train_loss` is the loss during local training
        return f"{split}_{'pooled_loss' if (split, name) == ('train', 'loss') else name}{FINE_TUNED * fine_tuned}"

    pieces = ((client, sums, shard.counts.get(client, {})) for shard in results for client, sums in shard.sums.items())
    for client, client_pieces in groupby(pieces, itemgetter(0)):
        client_sums, client_counts = MetricSums(), dict[str, Tensor]()
        for _, sums, counts in client_pieces:
            client_sums.merge(sums)
            add_counts(client_counts, counts)
        _, examples = client_sums.totals.pop(EXAMPLES, (0, math.nan))
        pooled.merge(client_sums)
        for name, added in client_counts.items():
            pooled_counts[name] = pooled_counts[name].add_(added) if name in pooled_counts else added.to_dense().clone()
        if add_client:
            defined = {  # AUROC, say, is undefined for a client of one class
                named(name): value
                for name, value in values(client_sums, client_counts).items()
                if name != PERSONALIZED and (name in client_sums.totals or not math.isnan(value))
            }
            add_client(client, {f"{split}_{EXAMPLES}": examples, **defined})
            for name, value in defined.items():
                by_client[name].append(value)
    summary: dict[str, Any] = {named(name): value for name, value in values(pooled, pooled_counts).items()}
    for name, column in by_client.items():
        summary[f"{name}_client_mean"] = np.mean(column)
        summary |= {f"{name}_client_p{percent}": np.percentile(column, percent) for percent in _PERCENTILES}
    return {name: float(value) for name, value in summary.items()}
