"""Metrics to pass as `metrics=`, or to name in a file as "covey.metrics:top5". Each gives one value per example."""

from torch import Tensor

__all__ = ["top5"]


def top5(output: Tensor, target: Tensor) -> Tensor:
    """Whether the target has one of the five highest scores."""
    return (output.topk(min(5, output.shape[1]), dim=1).indices == target.unsqueeze(1)).any(1)
