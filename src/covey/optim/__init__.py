"""Server optimisers: how the aggregated pseudo-gradient moves the model."""

from covey.optim.sgd import SGD

__all__ = ["SGD"]
