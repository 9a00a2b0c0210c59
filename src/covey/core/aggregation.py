"""The protocol of an aggregator. It has a half that runs on each client, and an accumulator that runs on the server."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar

from torch import Tensor

from covey.core.matrix import Matrix
from covey.core.server import ServerContext, Stateful
from covey.core.types import ClientId, Schema, State, Weighting
from covey.core.update import BUFFERS, DELTA, Sum, Update, Updates
from covey.errors import SettingsError


@dataclass(frozen=True)
class Aggregate:
    """The result of one round's aggregation. The server steps along the mean of `total`."""

    total: Sum
    state: State = field(default_factory=dict)
    """The aggregator's state for the next round."""
    metrics: Mapping[str, Any] = field(default_factory=dict)
    """These are added to the round's metrics."""


class Accumulator(ABC):
    """Receives one round's accepted updates, one at a time, in an order that does not depend on the workers."""

    @abstractmethod
    def add(self, update: Update) -> None: ...

    @abstractmethod
    def finish(self) -> Aggregate:
        """Returns the aggregate, or raises `Skip` to leave the model as it is."""

    def close(self) -> None:  # noqa: B027 (optional)
        """Releases what it holds. It is called however the round ends."""


class WeightedSum(Accumulator):
    """Adds up weight * update, in constant memory. To change each update first, override `add`."""

    def __init__(self) -> None:
        self._total, self._shares = Sum(), dict[ClientId, float]()

    def add(self, update: Update) -> None:
        self._total.add(update)
        self._shares |= dict.fromkeys(update.clients, update.weight / len(update.clients))

    def finish(self) -> Aggregate:
        return Aggregate(replace(self._total, shares=self._shares, is_disposable=type(self) is WeightedSum))


class ClientHalf:
    """What an aggregator has each client do to its update before it is encoded. This one does nothing.

    It is sent to the workers, so it holds no secret and no data.
    """

    @property
    def extras(self) -> Schema:
        """The tensors that it adds to an update."""
        return {}

    def contribute(self, updates: Updates, public_state: State) -> Updates:
        return updates


class Aggregator(Stateful):
    """Reduces a round's updates to one."""

    promises: ClassVar[Mapping[str, tuple[str, ...]]] = {"linear": ("begin", "combine")}
    min_updates: ClassVar[int] = 1
    """A round with fewer accepted updates is skipped."""
    state_name: ClassVar[str] = "aggregator"
    """The name of its state in a checkpoint."""

    def __init_subclass__(cls, **arguments: Any) -> None:
        super().__init_subclass__(**arguments)
        if hasattr(cls, "aggregate"):
            raise SettingsError(
                f"{cls.__name__} defines aggregate(updates, state, context), which Covey no longer calls. Define "
                "begin(state, context) to return a core.Accumulator: move the body of your loop over the updates to "
                "its add(update), and the rest to its finish(), which returns core.Aggregate(total, state)."
            )

    @abstractmethod
    def begin(self, state: State, context: ServerContext) -> Accumulator:
        """Returns the accumulator for one round."""

    @property
    def client_half(self) -> ClientHalf:
        return ClientHalf()

    def public_state(self, state: State) -> State:
        """Returns the part of its state that clients are sent, for `client_half`. The rest stays on the server."""
        return {}

    @property
    def linear(self) -> bool:
        """Whether the result depends only on the weighted sum, so that a block may add up its clients first."""
        return False

    @property
    def weighs_by(self) -> Weighting:
        """What a client gives as its update's weight."""
        return "examples"

    def objection(self, updates: int) -> str | None:
        """Says why it cannot work on this number of updates, or returns None if it can."""
        return None

    def preview(self, matrix: Matrix, weights: Sequence[float], state: State, context: ServerContext) -> Tensor:
        """Returns the pseudo-gradient that these rows would give. An optimised attack uses it to try the defence."""
        with closing(self.begin(state, replace(context, cohort=len(matrix)))) as accumulator:
            for row, weight in enumerate(weights):
                accumulator.add(Update((row,), weight, {DELTA: matrix.row(row), BUFFERS: context.parameters[:0]}))
            return accumulator.finish().total.mean()[DELTA]
