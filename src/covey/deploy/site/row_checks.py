"""Checks all of a site's rows against the plan before it joins, since no other party could notice a mismatch."""

from collections import Counter
from typing import Any

import torch

from covey.core import ClientId, Key
from covey.core.randomness import forked_globals
from covey.data import FederatedData
from covey.data.classes import Vocabulary
from covey.data.encoding import FAR, Encoded
from covey.data.layers import is_public, layers
from covey.data.locating import place_of, python_values
from covey.data.numbering import Renumbered, source_classes
from covey.data.sites import Sites
from covey.deploy.plan import PreparedPlan
from covey.engine.losses import unknown_labels
from covey.engine.objective import as_pair
from covey.errors import DataError, SettingsError


def check_rows(plan: PreparedPlan, site: ClientId) -> None:
    for split, sites in plan.prepared.job.splits.items():
        assert isinstance(sites, Sites)
        assert sites.held
        _require_named_classes(plan, sites.held)
        if encoded := next((layer for layer in layers(sites.held) if isinstance(layer, Encoded)), None):
            _check_columns(encoded, is_training=split == "train")
        _check_labels(plan, split, sites.held, site)


def _require_named_classes(plan: PreparedPlan, data: FederatedData) -> None:
    """Requires the plan to list the classes. A source numbers only those it has, so the numbers differ by site."""
    task, label = plan.file.experiment.task, plan.table["data"].get("label", "label")
    is_stated = any(
        isinstance(layer, Renumbered) or (isinstance(layer, Encoded) and layer.fitted.classes) for layer in layers(data)
    )
    if is_stated or is_public(data) or (task and "classes" in task.inferred):
        return
    if names := source_classes(data, label):
        raise SettingsError(
            f"This site numbers its classes {names[:8]} by itself, and another site may have others. The plan must "
            "list all sites' as data.classes. `covey stats` fills that in."
        )


def _check_columns(data: Encoded, *, is_training: bool) -> None:
    fitted, source = data.fitted, data._source
    assert isinstance(fitted.categories, dict)
    known = {name: Vocabulary(values) for name, values in fitted.categories.items()}
    unknown, empty = {name: Counter[Any]() for name in known}, set(fitted.features or ())
    far = Counter[str]()
    for batch in source.pooled(256, shuffle=False):
        for name, (means, deviations) in fitted.moments.items():
            if isinstance(column := batch[name], torch.Tensor) and column.ndim == 1:
                far[name] += int(((column.double() - means[0]).abs() > FAR * deviations[0]).sum())
        for name, vocabulary in known.items():
            unknown[name].update(
                cell for cell in python_values(batch[name]) if cell is not None and vocabulary[cell] < 0
            )
        empty = {name for name in empty if _is_empty(batch[name])}
    for name, counts in unknown.items():
        if counts:
            shown = ", ".join(f"{value!r} ({count:,} rows)" for value, count in counts.most_common(5))
            raise DataError(
                f"{place_of(source, name, counts.__contains__)}The column {name!r} has {shown}, and the plan's "
                f"categories are {list(fitted.categories[name])[:20]}. Write them as the plan does, or agree on a plan "
                "with them. To treat them as gaps, add them to this site's missing_values."
            )
    if name := next((name for name, count in far.items() if 2 * count > source.sizes.sum()), ""):
        (mean, *_), (deviation, *_) = fitted.moments[name]
        raise DataError(
            f"Most values of {name!r} are over {FAR} deviations from the plan's mean, {mean:.4g} ± {deviation:.3g}. "
            "Write them in the plan's unit, or agree on other moments."
        )
    if empty and is_training:
        raise DataError(
            f"The feature {min(empty)!r} is empty in all of this site's training rows. Fill it in, or agree on a plan "
            "without it."
        )


def _is_empty(column: Any) -> bool:
    return (
        bool(column.isnan().all())
        if isinstance(column, torch.Tensor)
        else all(cell is None for cell in python_values(column))
    )


def _check_labels(plan: PreparedPlan, split: str, data: FederatedData, site: ClientId) -> None:
    """Checks every label against the model's outputs. Reading the rows also finds any bad cell or image."""
    job = plan.prepared.job
    with forked_globals(Key(0)):
        for batch in data.batches(site, plan.prepared.evaluation.batch_size):
            labels = as_pair(batch)[1] if job.classes else None
            if not job.classes or not isinstance(labels, torch.Tensor) or labels.is_floating_point():
                continue
            if len(outside := unknown_labels(labels.long(), job.classes, job.conventions.ignored)):
                raise DataError(
                    f"The {split} data has the label {int(outside[0])}, and the plan's model has {job.classes} "
                    "outputs. Number the classes from 0, or agree on a plan with more outputs."
                )
