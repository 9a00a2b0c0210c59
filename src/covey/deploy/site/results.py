"""Shows a site how the run's model does on its own held-out data, against a model trained on its data alone."""

import logging
from collections.abc import Iterator, Mapping
from typing import Any, TypeAlias

from covey.data.sites import Sites
from covey.deploy.plan import PreparedPlan
from covey.errors import CoveyError
from covey.trainer.progress import evaluation_metrics

logger = logging.getLogger("covey")

Results: TypeAlias = Mapping[str, Mapping[str, Any]]
"""Each model's metrics."""


def trained_alone(plan: PreparedPlan, rounds: int) -> dict[str, Any]:
    """Trains the plan's model on this site's data for as many rounds, and returns its held-out metrics."""
    options = {name: getattr(plan.options, name) for name in ("engine", "block", "resources")}
    try:
        experiment = plan.file.experiment.replace(privacy=None).local_only()
        splits = {name: getattr(experiment, name) for name in ("data", "validation", "test")}
        held = {name: data.held for name, data in splits.items() if isinstance(data, Sites)}
        evaluation = experiment.evaluation.replace(every=rounds, at=(), examples=None, per_client=False)
        logger.info("Training alone for %d rounds, to compare. Nothing of this is sent.", rounds)
        return evaluation_metrics(
            experiment.replace(**held, evaluation=evaluation).run(rounds, progress=False, **options).metrics
        )
    except CoveyError as error:
        logger.warning("There is no model trained alone to compare with. %s", error)
        return {}


def rows_of(results: Results) -> Iterator[list[Any]]:
    """Yields a header, and a row for each metric."""
    yield ["metric", *results]
    for name in next(iter(results.values())):
        if not name.endswith("_personalized"):
            yield [name, *(None if (value := metrics.get(name)) != value else value for metrics in results.values())]


def table_of(results: Results) -> str:
    rows = [[f"{cell:.4g}" if isinstance(cell, float) else cell or "-" for cell in row] for row in rows_of(results)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
