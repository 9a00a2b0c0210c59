"""Finds the sites whose update or metrics are on a far larger scale than the other sites'.

It guards against a fault at one site, such as a wrong unit. It is no defence against an adversary; a robust rule is.
"""

import math
from collections import Counter
from collections.abc import Callable, Mapping

from covey.deploy.aggregator.answers import StoredAnswer

OUTLIER = "far outside the other sites' scale"
_HARMLESS = 0.1
"""An update below this share of the model's norm passes, even if the other sites have nothing left to learn."""


def outlying_updates(answers: Mapping[str, StoredAnswer], factor: float, model_norm: Callable[[], float]) -> set[str]:
    """Returns the sites with a tensor whose norm is over `factor` times the median of the others'.

    A lone update is compared with the model's norm instead, and the factor is then squared.
    """
    outliers = set[str]()
    for name in {name for answer in answers.values() for name in answer.receipt.squares}:
        norms = {site: answer.receipt.squares.get(name, 0.0) ** 0.5 for site, answer in answers.items()}
        norms = {site: norm for site, norm in norms.items() if norm < math.inf}  # screening rejects the others
        if len(norms) == 1:
            outliers |= {site for site, norm in norms.items() if norm > factor**2 and norm > factor**2 * model_norm()}
        for site, median in medians_of_others(norms).items():
            if norms[site] > factor * median and norms[site] > _HARMLESS * model_norm():
                outliers.add(site)
    return outliers


def outlying_metrics(answers: Mapping[str, StoredAnswer], sizes: Mapping[str, int], factor: float) -> set[str]:
    """Returns the sites with a metric whose mean, or whose weight per example, is far above the other sites'.

    Losses differ more than updates do, so the factor is squared. If most means are not finite, the model has
    diverged, and no site is blamed.
    """
    outliers = set[str]()
    for name in {name for answer in answers.values() for name in answer.result.totals}:
        totals = {site: answer.result.totals[name] for site, answer in answers.items() if name in answer.result.totals}
        means = {site: math.inf if total is None else abs(total) / count for site, (total, count) in totals.items()}
        weights = {site: count / max(1, sizes[site]) for site, (_, count) in totals.items()}
        for values in (means, weights):
            medians = medians_of_others(values)
            outliers |= {site for site, median in medians.items() if values[site] > factor**2 * max(1, median)}
    return outliers


def outlying_shapes(forms: Mapping[str, str], preferred: str | None) -> set[str]:
    """Returns the sites whose counts have other shapes than most sites'. A tie goes to the `preferred` shapes."""
    counts = Counter(forms.values())
    usual = max(counts, key=lambda form: (counts[form], form == preferred), default=None)
    return {site for site, form in forms.items() if form != usual}


def medians_of_others(values: Mapping[str, float]) -> dict[str, float]:
    """Returns, for each site, the high median of the other sites' values. A lone site gets none."""
    if len(values) < 2:
        return {}
    low, high = sorted(values.values())[(len(values) - 1) // 2 :][:2]
    return {site: high if value <= low else low for site, value in values.items()}
