"""Pools the sites' summaries into the settings that a plan must state."""

from collections import Counter
from collections.abc import Iterable, Mapping
from functools import reduce
from itertools import accumulate, combinations
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch

from covey.config.kinds import PARTS
from covey.data.encoding import FAR, Encoder
from covey.data.spelling import folded, matching_names, usual_first
from covey.deploy.plan import Plan
from covey.deploy.statistics.summary import Column, Summary
from covey.errors import DataError
from covey.models.sized import Sized

Summaries: TypeAlias = Mapping[str, Summary]

FILLED = {
    *("data.features", "data.categories", "data.moments", "data.classes"),
    *("task.classes", "model.input_shape", "model.outputs", "federation.statistics"),
}
"""All the settings that come from statistics. A site takes no other from the aggregator."""


def with_common_names(summaries: Summaries) -> Summaries:
    """Renames each column to the first site's spelling. The other sites' files are read under that name too."""
    names, renamed = dict[str, None](), {}
    for site, summary in summaries.items():
        usual = {written: name for name, written in matching_names(names, summary.columns).items()}
        columns = {usual.get(name, name): column for name, column in summary.columns.items()}
        names |= dict.fromkeys(columns)
        renamed[site] = summary.model_copy(update={"columns": columns})
    return renamed


def column_at_each(summaries: Summaries, name: str | None) -> dict[str, Column]:
    """Returns the feature `name` at each site that has it, or the label if `name` is None."""
    columns = {site: each.label if name is None else each.columns.get(name) for site, each in summaries.items()}
    return {site: column for site, column in columns.items() if column}


def pooled_values(columns: Iterable[Column]) -> list[Any]:
    """Returns all the sites' values, sorted, each in its commonest spelling. If some are text, all are."""
    counts = Counter[Any]()
    for column in columns:
        for value, count in column.values or ():
            counts[value] += count or 1
    values = {folded(value): value for value in reversed(usual_first(counts))}
    if any(isinstance(value, str) for value in values.values()):
        return sorted(value if isinstance(value, str) else key for key, value in values.items())
    return sorted(int(value) if value.is_integer() else value for value in values.values())


class _Moments(NamedTuple):
    """The mean and the variance of some rows: numbers, or arrays with an entry for each channel."""

    rows: int = 0
    mean: Any = 0.0
    variance: Any = 0.0

    @classmethod
    def of(cls, column: Column, summary: Summary) -> "_Moments":
        means, deviations = np.array(column.moments).T
        return cls(max(1, summary.rows - (column.missing or 0)), means, deviations**2)

    def merged(self, other: "_Moments") -> "_Moments":
        """Returns the moments of both together: the variance within each, plus that between them."""
        if not (self.rows and other.rows):
            return self if self.rows else other
        rows, gap = self.rows + other.rows, other.mean - self.mean
        share = other.rows / rows
        variance = (1 - share) * self.variance + share * other.variance + share * (1 - share) * gap**2
        return _Moments(rows, self.mean + share * gap, variance)


def pooled_moments(summaries: Summaries, columns: Mapping[str, Column]) -> tuple[list[float], list[float]] | None:
    """Returns the means and deviations of all sites' rows together, or None if all sites hold them back."""
    sites = (_Moments.of(column, summaries[site]) for site, column in columns.items() if column.moments)
    pooled = reduce(_Moments.merged, sites, _Moments())
    return (pooled.mean.tolist(), np.sqrt(pooled.variance).tolist()) if pooled.rows else None


def moments_of_others(summaries: Summaries, columns: Mapping[str, Column]) -> dict[str, tuple[float, float]]:
    """Returns, for each site that shows a scalar column's moments, the other sites' pooled mean and deviation.

    It merges the sites before and after each one. Subtracting a site from the total would lose all precision just when
    it matters, which is when that site is far from the rest.
    """
    sites = [site for site, column in columns.items() if column.moments and not column.shape]
    moments = [_Moments.of(columns[site], summaries[site]) for site in sites]
    before = accumulate(moments[:-1], _Moments.merged, initial=_Moments())
    after = reversed(list(accumulate(reversed(moments[1:]), _Moments.merged, initial=_Moments())))
    others = zip(sites, map(_Moments.merged, before, after), strict=False)
    return {site: (float(rest.mean[0]), float(rest.variance[0]) ** 0.5) for site, rest in others if rest.rows}


def disjoint_sites(columns: Mapping[str, Column]) -> tuple[str, str] | None:
    """Returns two sites that each have several values and share none, as when they code a category differently."""
    values = {site: {folded(value) for value, _ in column.values or ()} for site, column in columns.items()}
    several = [site for site in values if len(values[site]) > 1]
    return next(
        ((one, other) for one, other in combinations(several, 2) if values[one].isdisjoint(values[other])), None
    )


def completed(plan: Plan, summaries: Summaries) -> dict[str, Any]:
    """Returns, by dotted name, what the draft leaves unstated."""
    source, table, first = plan.source, plan.table, next(iter(summaries.values()))
    settings: dict[str, Any] = {"federation.statistics": table["federation"].get("statistics", "private")}
    labels = column_at_each(summaries, None)
    classes, task = pooled_values(labels.values()), PARTS["task"].build(table["task"]) if "task" in table else None
    are_names = any(isinstance(value, str) for value in classes)
    if are_names and not source.classes and len(classes) <= 6 and (pair := disjoint_sites(labels)):
        one, other = (f"{site!r} has {pooled_values([labels[site]])}" for site in pair)
        raise DataError(f"In the label, {one} and {other}. Spell them alike, or list all the classes in the plan.")
    if task and "classes" in task.unstated:
        settings["task.classes"] = classes if are_names or min(classes, default=0) else int(max(classes, default=0)) + 1
    elif are_names and not source.classes and not (task and "classes" in task.inferred):
        settings["data.classes"] = classes
    shape = first.input_shape
    _require_alike("the inputs", {site: each.input_shape for site, each in summaries.items()})
    if first.columns:
        encoding, shape = _encoding(plan, summaries)
        settings |= {f"data.{name}": value for name, value in encoding.items() if value}
    if "model" in table and isinstance(model := PARTS["model"].build(table["model"]), Sized) and shape and labels:
        label = next(iter(labels.values()))
        if label.values is None:
            outputs = int(np.prod(label.shape))
        elif source.classes or are_names:
            outputs = len(source.classes or classes)
        else:
            outputs = 2 if source.label_above is not None else max(2, int(max(classes, default=0)) + 1)
        settings |= {"model.input_shape": list(model.input_shape or shape), "model.outputs": model.outputs or outputs}
    return settings


def _encoding(plan: Plan, summaries: Summaries) -> tuple[dict[str, Any], tuple[int, ...]]:
    """Returns the features that all sites have, their categories and moments, and the shape that they encode to."""
    stated, first = plan.source._supervised(), next(iter(summaries.values()))
    features = [name for name in first.columns if len(column_at_each(summaries, name)) == len(summaries)]
    if not features:
        raise DataError("The sites have no feature in common. Name the columns alike at all of them.")
    categories, moments, row = {}, dict[str, Any](), dict[str, Any]()
    for name in features:
        columns = column_at_each(summaries, name)
        _require_alike(repr(name), {site: column.shape for site, column in columns.items()})
        row[name] = torch.zeros(1, *first.columns[name].shape, dtype=getattr(torch, first.columns[name].dtype))
        if name in stated.categories:
            given = stated.categories[name] if isinstance(stated.categories, dict) else ()
            categories[name] = list(given) or pooled_values(columns.values())
            if not categories[name]:
                raise DataError(f"All sites hold back all values of {name!r}. State them, or leave the column out.")
        elif stated._uses_moments:
            if not (pair := stated.moments.get(name) or pooled_moments(summaries, columns)):
                raise DataError(
                    f"All sites hold back the mean of {name!r}. State its moments, or leave the column out."
                )
            if name not in stated.moments:
                _require_one_unit(name, summaries, columns)
            means, deviations = list(pair[0]), [deviation or 1.0 for deviation in pair[1]]
            moments[name] = [means, deviations] if means[1:] else [means[0], deviations[0]]
    encoding = {"features": features, "categories": categories, "moments": moments}
    fitted = stated.replace(**encoding)
    return encoding, tuple(Encoder(fitted, fitted, []).inputs(row).shape[1:])


def _require_one_unit(name: str, summaries: Summaries, columns: Mapping[str, Column]) -> None:
    others = moments_of_others(summaries, columns)
    for site, column in columns.items():
        if column.moments and site in others:
            (mean, _), (other_mean, deviation) = column.moments[0], others[site]
            if deviation and abs(mean - other_mean) > FAR * deviation:
                raise DataError(
                    f"The mean of {name!r} is {mean:.4g} at {site!r}, and {other_mean:.4g} ± {deviation:.3g} "
                    "elsewhere. Write it in one unit, or if the difference is real, state its moments."
                )


def _require_alike(what: str, forms: Mapping[str, Any]) -> None:
    first = next(iter(forms), "")
    if other := next((site for site in forms if forms[site] != forms[first]), None):
        raise DataError(
            f"The shape of {what} is {forms[first]} at {first!r} and {forms[other]} at {other!r}. Make them alike; "
            "for pictures, set image_size."
        )
