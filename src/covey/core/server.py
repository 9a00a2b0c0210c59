"""The protocols of the parts that run on the server."""

from abc import abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import ClassVar, Self

from torch import Tensor, nn

from covey.core.layout import Layout
from covey.core.part import Fraction, Part
from covey.core.randomness import Key
from covey.core.types import State
from covey.core.update import Sum, Update


@dataclass(frozen=True, slots=True)
class ServerContext:
    round: int
    key: Key
    """Keyed by the seed and the round."""
    layout: Layout
    parameters: Tensor
    """The trained vector that this round's clients started from. Never change it in place."""


class Stateful(Part):
    def init(self, parameters: Tensor) -> State:
        """The state before round 1."""
        return {}


class Sampler(Part):
    """Picks each round's cohort from the key alone, so there is no state to save."""

    dropout: Fraction = 0.0
    """The chance that a sampled client fetches the model and never answers."""

    @abstractmethod
    def sample(self, population: int, key: Key) -> Sequence[int]:
        """Distinct positions in `data.client_ids`."""

    @abstractmethod
    def cohort_size(self, population: int) -> int:
        """The usual number of clients in a round. Raises `SettingsError` if the population cannot supply it."""


class Aggregator(Stateful):
    """Reduces a stream of screened updates to a sum and its weight."""

    linear: ClassVar[bool] = False
    """Whether the result depends only on the weighted sum, so that a block may add up its clients first."""

    @abstractmethod
    def aggregate(self, updates: Iterable[Update], state: State, context: ServerContext) -> tuple[Sum, State]:
        """Read all of `updates`, of which there is at least one."""


class ServerOptimizer(Stateful):
    """Applies the aggregated pseudo-gradient."""

    @abstractmethod
    def step(self, gradient: Tensor, state: State, context: ServerContext) -> tuple[Tensor, State]:
        """The new trained vector and state. No argument is changed in place."""


class Architecture(Part):
    """A standard model whose input and output sizes may come from the data."""

    @abstractmethod
    def __call__(self) -> nn.Module: ...

    @property
    @abstractmethod
    def is_sized(self) -> bool: ...

    @abstractmethod
    def sized(self, shape: tuple[int, ...], outputs: int) -> Self:
        """This architecture with the sizes that it lacks filled in, for examples of `shape`."""
