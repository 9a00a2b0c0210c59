"""Pooled evaluation, cut into shards that do not depend on the number of workers."""

from array import array
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import groupby
from operator import itemgetter
from typing import Annotated, Any

import numpy as np
import torch
from torch import Tensor

from covey.core import ClientId, Key, Record, Weights
from covey.core.part import Count, OneOrSeveral
from covey.core.tally import Tally
from covey.core.tree import outline
from covey.core.types import Metric, Split
from covey.data import FederatedData
from covey.data.examples import Rows
from covey.engine.blame import blamed_on
from covey.engine.job import Job
from covey.engine.objective import IGNORED, Objective
from covey.engine.replica import Replica
from covey.errors import SettingsError, listed

_SHARD_EXAMPLES = 1024
_PERCENTILES = (10, 50, 90)


class Evaluation(Record):
    """When the model is evaluated, and on what. The last round is always evaluated."""

    every: Count = 10
    at: tuple[Count, ...] = ()
    """Further rounds."""
    examples: Count | None = None
    """A cap for each split. The examples are drawn once, uniformly from the pooled split."""
    batch_size: Count = 128
    on: Annotated[tuple[Split, ...], OneOrSeveral] | None = None
    """By default, those of validation and test that the experiment has."""
    per_client: bool = False
    """Also report `<split>_<metric>_client_mean`, `_p10`, `_p50` and `_p90`, in which every client counts the same."""

    def is_due(self, round: int) -> bool:
        return round % self.every == 0 or round in self.at


def accuracy(output: Tensor, target: Tensor, ignored: int = IGNORED) -> Tensor:
    """Whether the highest score is the target's, for each target that is not ignored."""
    return (output.argmax(1) == target)[target != ignored]


@dataclass(frozen=True, slots=True)
class Shard:
    split: Split
    batch_size: int
    spans: list[tuple[ClientId, Rows]]

    def __str__(self) -> str:
        return f"evaluating {self.split} data of {listed('client', [client for client, _ in self.spans])}"


def shards(split: Split, data: FederatedData, evaluation: Evaluation, key: Key) -> Iterator[Shard]:
    batch_size = evaluation.batch_size
    length = batch_size * max(1, _SHARD_EXAMPLES // batch_size)
    ends = data._ends
    total = int(ends[-1])
    count = min(total, evaluation.examples or total)
    chosen = np.sort(key.fold("evaluation", split).rng().choice(total, count, replace=False)) if count < total else None
    for start in range(0, count, length):
        pooled = np.arange(start, min(start + length, count)) if chosen is None else chosen[start : start + length]
        positions, firsts = np.unique(ends.searchsorted(pooled, side="right"), return_index=True)
        groups = zip(positions.tolist(), np.split(pooled, firsts[1:]), strict=True)
        yield Shard(
            split, batch_size, [(data.client_ids[at], rows - (ends[at] - data.sizes[at])) for at, rows in groups]
        )


@torch.no_grad()
def evaluate(job: Job, replica: Replica, objective: Objective, weights: Weights, shard: Shard) -> dict[ClientId, Tally]:
    replica.reset(weights)
    replica.module.eval()
    replica.distrust()
    tallies: dict[ClientId, Tally] = defaultdict(Tally)
    for client, rows in shard.spans:
        key = job.key.fold("evaluation", shard.split, client, int(rows[0]))
        key.seed_globals()
        with blamed_on(client, f"Evaluating {shard.split} data of"):
            for start in range(0, len(rows), shard.batch_size):
                batch = job.splits[shard.split].read(client, rows[start : start + shard.batch_size], key.fold(start))
                inputs, targets = objective.prepare(batch)
                output = objective.forward(replica.module, inputs)
                tallies[client].add("loss", *objective.pooled_loss(output, targets))
                for name, metric in job.metrics.items():
                    values = metric_values(name, metric, output, targets)
                    tallies[client].add(name, values.sum().item(), values.numel())
    return dict(tallies)


def metric_values(name: str, metric: Metric, output: Any, targets: Any) -> Tensor:
    returned = metric(output, targets)
    if not isinstance(returned, Tensor | np.ndarray | list) or np.ndim(returned) == 0:
        raise SettingsError(
            f"The metric {name!r} should return one value per example, so that they can be pooled, "
            f"but returned {outline(returned)}. Leave out its mean or sum."
        )
    return torch.as_tensor(returned).double()


def summarize(split: Split, results: Iterable[Mapping[ClientId, Tally]], per_client: bool) -> dict[str, float]:
    """The split's figures from its shards' results, which come in order, so a client's parts are adjacent."""
    pooled = Tally()
    of_clients: dict[str, array[float]] = defaultdict(lambda: array("d"))
    pieces = (piece for result in results for piece in result.items())
    for _, own_pieces in groupby(pieces, itemgetter(0)):
        own = Tally()
        for _, piece in own_pieces:
            own.merge(piece)
        pooled.merge(own)
        for name, value in own.means().items() if per_client else ():
            of_clients[name].append(value)
    figures = {f"{split}_{name}": value for name, value in pooled.means().items()}
    for name, values in of_clients.items():
        spread = {f"p{percent}": np.percentile(values, percent) for percent in _PERCENTILES}
        figures |= {
            f"{split}_{name}_client_{what}": float(value) for what, value in {"mean": np.mean(values), **spread}.items()
        }
    # `train_loss` is what the round's clients saw while they trained.
    return {"train_pooled_loss" if name == "train_loss" else name: value for name, value in figures.items()}
