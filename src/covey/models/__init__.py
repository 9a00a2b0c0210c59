"""Standard models. Sizes that are left out come from the experiment's data."""

from covey.models.resnet import ResNet18
from covey.models.sequential import CNN, MLP, ResNet9, ZenoCNN

__all__ = ["CNN", "MLP", "ResNet9", "ResNet18", "ZenoCNN"]
