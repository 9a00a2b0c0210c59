"""Metrics that add up across batches, clients and blocks: weighted means, and the protocol of any other."""

from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar

from torch import Tensor

from covey.core.part import Record

IGNORED = -100
"""The target that torch's classification losses leave out by default."""
FINE_TUNED = "_fine_tuned"
"""What follows a metric's name if the model was fine-tuned for each client first."""
PERSONALIZED = "personalized"
"""The metric that gives the share of examples that were scored with their client's own model."""


@dataclass(slots=True)
class MetricSums:
    totals: dict[str, tuple[Any, float]] = field(default_factory=dict)
    """Each metric's total and weight. A total may be a tensor, which stays on its device until `means` reads it."""

    @classmethod
    def of(cls, means: Mapping[str, float], weight: float) -> "MetricSums":
        return cls({name: (mean * weight, weight) for name, mean in means.items()})

    def add(self, name: str, total: float, weight: float) -> None:
        if weight:  # the mean of nothing is NaN, and must not spoil the rest
            before = self.totals.get(name, (0.0, 0.0))
            self.totals[name] = (before[0] + total, before[1] + weight)

    def merge(self, other: "MetricSums") -> None:
        for name, (total, weight) in other.totals.items():
            self.add(name, total, weight)

    def means(self) -> dict[str, float]:
        return {name: float(total) / weight for name, (total, weight) in self.totals.items()}


class PooledMetric(Record):
    """A metric computed from counts that add up across batches and clients, and so in constant memory."""

    takes_sparse: ClassVar[bool] = False
    """Whether `figures` also takes sparse counts, which for one small client are much faster than dense ones."""

    @abstractmethod
    def counts(self, output: Any, target: Any) -> Tensor:
        """Returns one batch's counts. Their shape is the same for every batch."""

    @abstractmethod
    def figures(self, counts: Tensor) -> Mapping[str, float]:
        """Returns the metric's named values, given the sum of all batches' counts."""
