"""Client rules: what a client does with the model and its data."""

from covey.client.custom import Custom
from covey.client.gradient import Gradient
from covey.client.sgd import LocalSGD

__all__ = ["Custom", "Gradient", "LocalSGD"]
