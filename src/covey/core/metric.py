"""The protocol of a metric that is not a mean over examples."""

from abc import abstractmethod
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from covey.core.part import Record


class PooledMetric(Record):
    """It is worked out from counts that add up across batches and clients, so its memory does not grow with them."""

    @abstractmethod
    def counts(self, output: Any, target: Any) -> Tensor:
        """Of one batch. Their shape is the same for every batch."""

    @abstractmethod
    def figures(self, counts: Tensor) -> Mapping[str, float]:
        """By name, from the sum of all batches' counts."""
