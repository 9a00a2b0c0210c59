"""The privacy of rounds whose cohorts are fixed. All of them together are one Gaussian mechanism.

Neighbouring datasets differ in that one client's updates are all replaced by zeros (Kairouz et al., Practical and
Private (Deep) Learning without Sampling or Shuffling, 2021).
"""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from covey.core import Record
from covey.core.part import Count
from covey.privacy.accounting import Spent


class FixedCohorts(Record):
    """Clients take turns, `cohort` at a time, and the server releases C x + z for the rounds' sums x."""

    population: Count
    cohort: Count
    decays: tuple[float, ...] = ()
    scales: tuple[float, ...] = ()
    """They give C, as for `BLT`. Without them it is the identity, and the noise is independent."""

    @property
    def separation(self) -> int:
        """The least distance between one client's rounds."""
        return self.population // self.cohort

    def participations(self, rounds: int) -> int:
        """Returns the most times that one client takes part in this many consecutive rounds."""
        return -(-rounds * self.cohort // self.population)

    def coefficients(self, rounds: int) -> NDArray[np.float64]:
        """Returns the first column of C."""
        powers = np.array(self.decays, np.float64) ** np.arange(rounds - 1)[:, None]
        return np.concatenate([[1.0], (powers * self.scales).sum(1)])

    def sensitivity(self, rounds: int, repeats: Sequence[int] = ()) -> float:
        """Returns the largest |C u| over the patterns u of one client's rounds.

        For coefficients that are neither negative nor increasing, the worst client comes in the first round and then
        as early as it may (Kalinin and Lampert, Banded Square Root Matrix Factorization for Differentially Private
        Model Training, 2024). Each of the `repeats` is how often one round was released. Every extra release counts
        with the largest entry that C u can have.
        """
        separation, count, padding = self.separation, self.participations(rounds), -rounds % self.separation
        turns = np.pad(self.coefficients(rounds), (0, padding)).reshape(-1, separation).cumsum(0)
        turns[count:] -= turns[:-count].copy()
        column = turns.flatten()[:rounds]
        return math.sqrt(np.square(column).sum() + (sum(repeats) - len(repeats)) * column.max() ** 2)

    def spent(self, noise_multiplier: float, rounds: int, repeats: Sequence[int] = ()) -> Spent:
        """Returns the single release that is as private as these rounds, and as the further ones with `repeats`."""
        if not (rounds := rounds + len(repeats)):
            return Spent(rate=1, noise_multiplier=noise_multiplier)
        return Spent(rate=1, noise_multiplier=noise_multiplier / self.sensitivity(rounds, repeats), rounds=1)
