"""The exceptions by which a stack gives up."""

from covey.core import Slot


class Unstackable(Exception):
    """These clients cannot be trained together. The message says why."""


class Unfactorable(Exception):
    """This tensor needs a full copy per client."""

    def __init__(self, slot: Slot) -> None:
        self.slot = slot


class NeedsAutograd(Unstackable):
    """The forward pass asks whether a tensor needs a gradient, to which vmap gives a wrong answer."""


class SharedDraws(Unstackable):
    """Something drew from a global generator that was not seeded for one client."""
