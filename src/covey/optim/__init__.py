"""Server optimisers: how the aggregated pseudo-gradient moves the model."""

from covey.optim.adaptive import Adagrad, Adam, Yogi
from covey.optim.borrowed import Torch
from covey.optim.sgd import SGD

__all__ = ["SGD", "Adagrad", "Adam", "Torch", "Yogi"]
