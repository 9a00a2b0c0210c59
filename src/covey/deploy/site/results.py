"""Shows a site how the run's model does on its own held-out data, against a model trained on its data alone."""

import logging
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any, TypeAlias

import torch

from covey.core import ClientId, Role, State, Weights
from covey.core.metrics import PERSONALIZED
from covey.core.randomness import forked_globals
from covey.core.tree import to_device
from covey.deploy.plan import PreparedPlan
from covey.engine.device import computing_on
from covey.engine.evaluation import EvaluationBlock, evaluate
from covey.engine.replica import Replica
from covey.engine.sequential import Sequential
from covey.engine.sharding import summarize
from covey.errors import CoveyError, aligned
from covey.experiment.preparation import prepare

logger = logging.getLogger("covey")

Results: TypeAlias = Mapping[str, Mapping[str, Any]]
"""Each model's metrics."""


def trained_alone(plan: PreparedPlan, site: ClientId, rounds: int, device: str = "cpu") -> dict[str, float]:
    """Returns the held-out metrics that `local_only` gives this site, in no more memory than a round of the run."""
    try:
        job = replace(plan.prepared.job, rule=plan.prepared.job.rule.alone(), attack=None)
        logger.info("Training alone for %d rounds, to compare. Nothing of this is sent.", rounds)
        weights = to_device(prepare(plan.file.experiment).weights, device)
        with computing_on(place := torch.device(device)), forked_globals(), torch.enable_grad():
            replica, objective, state = Replica(job.model_spec, place), job.objective(place), State()
            for round in range(1, rounds + 1):
                [task] = job.client_tasks({site: state}, round, objective)
                state = Sequential(replica, objective, job.rule.in_round(round)).train(task, weights)[1]
                weights = Weights(replica.read(Role.TRAINED), replica.read(Role.AVERAGED))
            metrics: dict[str, float] = {}
            for split in (split for split in job.splits if split != "train"):
                spans, local = [(site, range(job.splits[split].size(site)))], {site: state.get("local", {})}
                block = EvaluationBlock(split, plan.prepared.evaluation.batch_size, spans, True, local)
                metrics |= summarize(split, [evaluate(job, replica, objective, weights, block)], job.metrics, None)
            return metrics
    except CoveyError as error:
        logger.warning("There is no model trained alone to compare with. %s", error)
        return {}


def rows_of(results: Results) -> Iterator[list[Any]]:
    """Yields a header, and a row for each metric."""
    yield ["metric", *results]
    for name in next(iter(results.values())):
        if not name.endswith(f"_{PERSONALIZED}"):
            yield [name, *(None if (value := metrics.get(name)) != value else value for metrics in results.values())]


def table_of(results: Results) -> str:
    rows = [[f"{cell:.4g}" if isinstance(cell, float) else cell or "-" for cell in row] for row in rows_of(results)]
    return aligned(rows)
