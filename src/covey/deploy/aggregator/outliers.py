"""Finds the site whose update or metrics are out of all proportion to the others'.

It guards against a fault at one site, such as a wrong unit. Against an adversary it takes a robust rule.
"""

import math
from collections import Counter
from collections.abc import Callable, Mapping
from statistics import median_high

from covey.deploy.aggregator.answers import StoredAnswer

OUTLIER = "far outside the other sites' scale"
_HARMLESS = 0.1
"""An update below this share of the model's norm passes, even if the other sites have nothing left to learn."""


def outlying_updates(answers: Mapping[str, StoredAnswer], factor: float, model_norm: Callable[[], float]) -> set[str]:
    """Returns the sites with a tensor whose norm is over `factor` times the median of the others'.

    A lone update is held against the model, with the square of the factor.
    """
    outliers = set()
    for name in {name for answer in answers.values() for name in answer.receipt.squares}:
        norms = {site: answer.receipt.squares.get(name, 0.0) ** 0.5 for site, answer in answers.items()}
        norms = {site: norm for site, norm in norms.items() if norm < math.inf}  # which screening rejects
        for site, norm in norms.items():
            if len(norms) == 1:
                is_outlier = norm > factor**2 and norm > factor**2 * model_norm()
            else:
                is_outlier = norm > factor * _median_without(norms, site) and norm > _HARMLESS * model_norm()
            outliers |= {site} if is_outlier else set()
    return outliers


def outlying_metrics(answers: Mapping[str, StoredAnswer], sizes: Mapping[str, int], factor: float) -> set[str]:
    """Returns the sites with a mean, or a divisor for each example, that would swamp the others'.

    Losses differ more than updates do, so the factor is squared. If most are not finite, that is the model's fault.
    """
    outliers = set()
    for name in {name for answer in answers.values() for name in answer.result.totals}:
        totals = {site: answer.result.totals[name] for site, answer in answers.items() if name in answer.result.totals}
        means = {site: math.inf if total is None else abs(total) / count for site, (total, count) in totals.items()}
        weights = {site: count / max(1, sizes[site]) for site, (_, count) in totals.items()}
        for values in (means, weights) if len(totals) > 1 else ():
            outliers |= {
                site for site, value in values.items() if value > factor**2 * max(1, _median_without(values, site))
            }
    return outliers


def odd_forms(forms: Mapping[str, str], preferred: str | None) -> set[str]:
    """Returns the sites whose counts have other shapes than most sites'. In a tie the `preferred` ones win."""
    counts = Counter(forms.values())
    usual = max(counts, key=lambda form: (counts[form], form == preferred), default=None)
    return {site for site, form in forms.items() if form != usual}


def _median_without(values: Mapping[str, float], site: str) -> float:
    return median_high(value for other, value in values.items() if other != site)
