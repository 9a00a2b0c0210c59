"""What every layer shares, and the protocols that a part of your own implements."""

from covey.core.client import ClientContext, ClientRule, Descent, Outcome, Schedule
from covey.core.layout import Layout, Role, Slot, Weights
from covey.core.part import Part, Record
from covey.core.randomness import Key
from covey.core.server import Aggregator, Architecture, Sampler, ServerContext, ServerOptimizer
from covey.core.types import Batch, ClientId, State
from covey.core.update import BUFFERS, DELTA, Sum, Update

__all__ = [
    "BUFFERS",
    "DELTA",
    "Aggregator",
    "Architecture",
    "Batch",
    "ClientContext",
    "ClientId",
    "ClientRule",
    "Descent",
    "Key",
    "Layout",
    "Outcome",
    "Part",
    "Record",
    "Role",
    "Sampler",
    "Schedule",
    "ServerContext",
    "ServerOptimizer",
    "Slot",
    "State",
    "Sum",
    "Update",
    "Weights",
]
