"""The protocols of differential privacy: clip each contribution to a sum, and add noise to the sum."""

from abc import abstractmethod
from collections.abc import Mapping
from typing import Annotated, Self, TypeAlias

from pydantic import Field, model_validator
from torch import Tensor

from covey.core.part import Count, NonNegative, OneOrSeveral, Positive
from covey.core.server import Sampler, Stateful
from covey.core.types import Schema, State
from covey.core.update import DELTA, norm

Tensors: TypeAlias = Mapping[str, Tensor]


class Privacy(Stateful):
    """A Gaussian mechanism, and its budget."""

    delta: Annotated[Positive, Field(lt=1)]
    noise_multiplier: NonNegative | None = None
    """The noise's standard deviation, divided by the sum's sensitivity to one client, or one example."""
    epsilon: Positive | None = None
    """The budget, at which the run stops. Without `noise_multiplier`, the noise is the least that keeps within it."""
    rounds: Count | None = None
    """The rounds for which the noise is then calibrated. By default, those that the run is first asked for."""
    public: Annotated[tuple[str, ...], OneOrSeveral] = ()
    """The splits that need no protection. Only their metrics may choose a model, or go into a report."""

    @model_validator(mode="after")
    def _noise_or_budget(self) -> Self:
        if self.noise_multiplier is None and self.epsilon is None:
            raise ValueError("give noise_multiplier, or epsilon, or both.")
        if self.rounds and self.noise_multiplier is not None:
            raise ValueError("rounds serves to find the noise for an epsilon. Leave it or noise_multiplier out.")
        return self


class CentralPrivacy(Privacy):
    """Protects whole clients. The server adds the noise to the sum of a round's updates."""

    @property
    def extras(self) -> Schema:
        """What a client sends for this mechanism, beside its update."""
        return {}

    def public_state(self, state: State) -> State:
        """Returns the part of its state that clients need for `bound` and `report`. The rest stays on the server."""
        return {}

    @abstractmethod
    def bound(self, state: State) -> float:
        """Returns the norm to which an update is clipped."""

    def clip_factor(self, norm: float, state: State) -> float:
        """Returns min(1, bound / norm), less a little so that rounding cannot cross the bound."""
        return 1.0 if norm <= (bound := self.bound(state)) else bound / norm * (1 - 2**-22)

    def report(self, norm: float, state: State) -> Tensors:
        """Returns the extras of a client whose update had this norm before it was clipped."""
        return {}

    def bounded(self, tensors: Tensors, state: State) -> Tensors:
        """Clips what has arrived from a client again, since the server trusts none."""
        factor = self.clip_factor(norm(tensors[DELTA]), state)
        return tensors if factor == 1 else {**tensors, DELTA: tensors[DELTA] * factor}

    @abstractmethod
    def deviations(self, state: State, multiplier: float, cohort: float) -> Mapping[str, float]:
        """Returns each sum's noise deviation. Together they must be as private as one Gaussian with `multiplier`."""

    def correlated(self, noise: Tensor, state: State) -> tuple[Tensor, State]:
        """Returns the noise for this round's update, given fresh noise, and the state that remembers it."""
        return noise, state

    def after_round(self, means: Tensors, state: State) -> State:
        """Returns the next state, given the noised sums divided by the expected cohort."""
        return state

    def metrics(self, state: State) -> dict[str, float]:
        """Returns the metrics of a round that starts from this state."""
        return {}


def is_sample_secret(privacy: Privacy | None, sampler: Sampler, *, has_secure_sum: bool) -> bool:
    """Whether epsilon counts on amplification by sampling clients, which holds only while no one knows the cohorts.

    The clients of a secure sum know who else is sampled, so their sample is never secret.
    """
    return isinstance(privacy, CentralPrivacy) and (sampler.independent_rate or 1) < 1 and not has_secure_sum
