"""The privacy that rounds of a Gaussian mechanism on a Poisson sample spend, by privacy loss distributions (PLD).

Neighbouring datasets differ by one added or removed client. The grid errs on the safe side (Doroshenko et al., Connect
the Dots: Tighter Discrete Approximations of Privacy Loss Distributions, 2022).
"""

import math
from collections.abc import Sequence
from typing import Annotated, Any

import numpy as np
from pydantic import Field

from covey.core import Record
from covey.core.part import Count, NonNegative, Positive
from covey.errors import SettingsError

_MOST_CELLS = 20_000
_MULTIPLIERS = (0.02, 1e5)
"""Below the first, no useful guarantee is left to state."""


class Accountant(Record):
    rate: Annotated[Positive, Field(le=1)]
    noise_multiplier: NonNegative
    delta: Annotated[Positive, Field(lt=1)]

    def model_post_init(self, context: Any) -> None:
        self._composed: dict[int, Any] = {}
        _library()

    def epsilon(self, rounds: int, repeats: Sequence[int] = ()) -> float:
        """After these rounds, and one more for each of `repeats`: the sums that it released of one and the same sample.

        The next round costs one composition, and the figure does not depend on what was asked before.
        """
        if not (rounds or repeats):
            return 0.0
        if self.noise_multiplier < _MULTIPLIERS[0]:
            return math.inf
        losses = [self._after(rounds)] if rounds else []
        # m noised sums of one sample tell no more than one sum with 1 / sqrt(m) of the noise.
        total, *others = losses + [self._one(m**-0.5) for m in repeats]
        for other in others:
            total = total.compose(other)
        return float(np.ceil(total.get_epsilon_for_delta(self.delta) * 1e6)) / 1e6

    def _after(self, rounds: int) -> Any:
        """By the binary digits of `rounds`. Only the powers of two and its own leading digits are kept."""
        if rounds not in self._composed:
            last = rounds // 2 if rounds.bit_count() == 1 else rounds & -rounds
            found = self._after(rounds - last).compose(self._after(last)) if last else self._one()
            self._composed = {
                known: own
                for known, own in self._composed.items()
                if known.bit_count() == 1 or 0 < rounds - known < known & -known
            } | {rounds: found}
        return self._composed[rounds]

    def _one(self, share_of_noise: float = 1.0) -> Any:
        return _library().from_gaussian_mechanism(
            self.noise_multiplier * share_of_noise, sampling_prob=self.rate, value_discretization_interval=self._cell
        )

    @property
    def _cell(self) -> float:
        """A fiftieth of the spread of one round's loss, unless its range would then take too many."""
        mu = 1 / self.noise_multiplier
        spread = min(mu, self.rate * math.sqrt(math.expm1(min(mu**2, 100))))
        largest = 10 * mu + mu**2 / 2
        return max(
            spread / 50, (math.log1p(self.rate * math.expm1(largest)) if largest < 500 else largest) / _MOST_CELLS
        )


class _Question(Record):
    rounds: Count
    epsilon: Positive = 1.0


def epsilon(*, noise_multiplier: float, rate: float, rounds: int, delta: float) -> float:
    """What so many rounds spend, if each client takes part in each with probability `rate`. It is rounded up."""
    accountant = Accountant(rate=rate, noise_multiplier=noise_multiplier, delta=delta)
    return accountant.epsilon(_Question(rounds=rounds).rounds)


def noise_multiplier(*, epsilon: float, rate: float, rounds: int, delta: float) -> float:
    """The least noise, to a thousandth of itself, with which so many rounds spend no more than `epsilon`."""
    asked = _Question(rounds=rounds, epsilon=epsilon)

    def suffices(multiplier: float) -> bool:
        return Accountant(rate=rate, noise_multiplier=multiplier, delta=delta).epsilon(asked.rounds) <= asked.epsilon

    low, high = _MULTIPLIERS
    while high > 1.001 * low:
        middle = float(f"{math.sqrt(low * high):.5g}")
        low, high = (low, middle) if suffices(middle) else (middle, high)
    if not suffices(high):
        raise SettingsError(
            f"No noise multiplier up to {high:g} keeps {rounds} rounds within epsilon={epsilon:g} and delta={delta:g}. "
            "Raise one of the two."
        )
    return high


def _library() -> Any:
    try:
        from dp_accounting.pld import privacy_loss_distribution
    except ModuleNotFoundError:
        raise SettingsError(
            "Privacy needs the extra 'privacy'. In Covey's folder, run: pip install '.[privacy]'"
        ) from None
    return privacy_loss_distribution
