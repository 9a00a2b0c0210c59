"""A model, data and a metric of your own, for `experiment.toml` beside this file."""

import torch
from torch import nn


class Net(nn.Sequential):
    def __init__(self, width):
        super().__init__(nn.Linear(1, width), nn.Tanh(), nn.Linear(width, 1))


def load(sites):
    """Generated readings of a sine wave. Each site sees its own stretch of it."""

    def readings(start, stop):
        x = torch.empty(100, 1).uniform_(start, stop)
        return x, x.sin() + 0.05 * torch.randn_like(x)

    edges = torch.linspace(-3, 3, sites + 1).tolist()
    return {"train": {f"site {n}": readings(edges[n], edges[n + 1]) for n in range(sites)}, "test": readings(-3, 3)}


def absolute_error(output, target):
    return (output - target).abs().mean(1)
