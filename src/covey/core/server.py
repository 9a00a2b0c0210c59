"""The protocols of the sampler, the timing and the server optimiser, and what they know of a round."""

from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence, Set
from dataclasses import dataclass, field
from typing import Any, ClassVar, Protocol, Self

import torch
from torch import Tensor, nn

from covey.core.layout import Layout
from covey.core.part import Fraction, Part
from covey.core.randomness import Key
from covey.core.rate import rate_in
from covey.core.rows import SpillBudget
from covey.core.types import ClientId, State
from covey.core.update import Update


class Skip(Exception):
    """Raised by an aggregator to skip the round and leave the model unchanged. The message says why."""


class Trusted(Protocol):
    """The server's own data, at the round's weights. Using it changes nothing in the model."""

    def loss(self, batch_size: int, key: Key) -> Callable[[Tensor], float]:
        """Returns the loss on one random batch, in evaluation mode, as a function of the trained vector."""

    def update(self, state: State) -> tuple[Tensor, State]:
        """Returns the update that an honest client with this data would send, and that client's next state."""


@dataclass(frozen=True, slots=True)
class ServerContext:
    round: int
    key: Key
    """Keyed by the seed and the round."""
    layout: Layout
    parameters: Tensor
    """The trained vector that this round's clients started from. Never change it in place."""
    buffers: Tensor = field(default_factory=lambda: torch.zeros(0), kw_only=True)
    """The averaged buffers that they started from."""
    rate: float = 1.0
    """The server optimiser's learning rate in this round."""
    cohort: int = 0
    """The number of clients that train in this round."""
    screened: Callable[[], int] = int
    """Returns how many updates screening has rejected so far, not counting clients without examples."""
    trusted: Trusted | None = None
    spill_budget: SpillBudget = field(default_factory=SpillBudget)
    population_weight: float = 1.0
    """The total aggregation weight of the whole population."""


class Stateful(Part):
    def init(self, parameters: Tensor) -> State:
        """Returns the state before round 1."""
        return {}


class Sampler(Part):
    """Picks each round's cohort from the key alone, so there is no state to save."""

    promises: ClassVar[Mapping[str, tuple[str, ...]]] = {"independent_rate": ("sample", "in_round")}
    dropout: Fraction = 0.0
    """The probability that a sampled client downloads the model and never answers."""

    @abstractmethod
    def sample(self, population: int, key: Key) -> Sequence[int]:
        """Returns the cohort, as distinct positions in `data.client_ids`."""

    def in_round(self, population: int, key: Key, round: int) -> Sequence[int]:
        """Returns that round's cohort, given the experiment's key. Override it if rounds depend on one another."""
        return self.sample(population, key.fold("cohort", round))

    @abstractmethod
    def cohort_size(self, population: int) -> int:
        """Returns the expected cohort size. Raises `SettingsError` if the population is too small."""

    @property
    def independent_rate(self) -> float | None:
        """Each client's sampling probability, if clients are sampled independently."""
        return None


@dataclass(frozen=True, slots=True)
class Population:
    """The clients, and how they are sampled."""

    ids: Sequence[ClientId]
    sampler: Sampler
    key: Key
    """Keyed by the seed."""
    sampling_key: Key
    """Under privacy it comes from the run's secret key, since amplification needs a secret sample."""

    def sample(self, round: int) -> Sequence[int]:
        """Returns the positions in `ids` of that round's cohort."""
        return self.sampler.in_round(len(self.ids), self.sampling_key, round)


@dataclass(frozen=True, slots=True)
class Dispatch:
    """Whose updates a round takes. The model after r rounds is version r."""

    sampled: Sequence[int]
    """The positions of all clients that have fetched a model for it."""
    clients: list[ClientId]
    """Those of them that train and answer."""
    state: State = field(default_factory=dict)
    metrics: Mapping[str, Any] = field(default_factory=dict)
    staleness: Mapping[ClientId, int] = field(default_factory=dict)
    """By how many versions a client's model is older than the newest. Without an entry it is the newest."""
    discount: float = 0.0
    """An update is multiplied by (1 + its staleness)^-discount."""
    kept: Set[int] = frozenset()
    """The versions that later rounds need."""

    def discounted(self, update: Update) -> Update:
        factor = (1 + self.staleness.get(update.clients[0], 0)) ** -self.discount
        return update if factor == 1 else update.with_delta(update.delta * factor)


class Timing(Stateful):
    """Decides when clients train, and so which updates each round takes."""

    updates_setting: ClassVar[str] = "sampler.cohort"
    """The setting that decides how many updates a round takes, for error messages."""

    @abstractmethod
    def dispatch(self, round: int, population: Population, state: State) -> Dispatch: ...

    @property
    def follows_sampler(self) -> bool:
        """Whether a round's clients are just those of the sampler, and all begin from the newest model."""
        return False

    @property
    def most_staleness(self) -> int:
        """By how many versions a client's model may be older than the newest."""
        return 0

    @property
    def most_versions(self) -> int:
        """How many older models the server may have to keep."""
        return 0

    @property
    def staleness_discount(self) -> float:
        """The exponent with which stale updates are scaled down. See `Dispatch.discount`."""
        return 0.0

    def updates(self, cohort: int) -> int:
        """Returns how many updates a round takes, given the sampler's expected cohort."""
        return cohort

    def check(self, ids: Sequence[ClientId], cohort: int, *, is_simulated: bool) -> None:
        """Raises `SettingsError` if it cannot work with these clients and this expected cohort."""


class ServerOptimizer(Stateful):
    """Applies the aggregated pseudo-gradient."""

    promises: ClassVar[Mapping[str, tuple[str, ...]]] = {"step_in_place": ("step",)}
    step_in_place: ClassVar[Callable[..., tuple[Tensor, State]] | None] = None
    """As `step`, but it may write the result over the gradient, which spares a copy of the model."""

    @abstractmethod
    def step(self, gradient: Tensor, state: State, context: ServerContext) -> tuple[Tensor, State]:
        """Returns the new trained vector and state. No argument is changed in place."""

    def rate(self, round: int) -> float:
        """Returns that round's learning rate, by default from the setting `lr`. Zeno scores updates with it."""
        return rate_in(getattr(self, "lr", 1.0), round)

    @property
    def remembers(self) -> bool:
        """Whether a step depends on earlier gradients."""
        return bool(self.init(torch.zeros(1)))


class Architecture(Part):
    """A standard model whose input and output sizes may come from the data."""

    @abstractmethod
    def __call__(self) -> nn.Module: ...

    @property
    @abstractmethod
    def is_sized(self) -> bool: ...

    @abstractmethod
    def sized(self, shape: tuple[int, ...], outputs: int) -> Self:
        """Returns this architecture with its missing sizes filled in, for examples of `shape`."""
