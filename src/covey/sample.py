"""Samplers: who takes part in a round."""

from collections.abc import Sequence
from typing import ClassVar

from covey.core import Key, Sampler
from covey.core.part import Count
from covey.errors import SettingsError

__all__ = ["All", "Uniform"]


class All(Sampler):
    """Every client, every round."""

    kind: ClassVar[str] = "all"

    def sample(self, population: int, key: Key) -> Sequence[int]:
        return range(population)

    def cohort_size(self, population: int) -> int:
        return population


class Uniform(Sampler):
    """`cohort` clients without replacement, drawn afresh each round."""

    kind: ClassVar[str] = "uniform"
    cohort: Count

    def sample(self, population: int, key: Key) -> Sequence[int]:
        return sorted(key.rng().choice(population, self.cohort_size(population), replace=False).tolist())

    def cohort_size(self, population: int) -> int:
        if self.cohort > population:
            raise SettingsError(
                f"The cohort of {self.cohort} is larger than the population of {population} clients. "
                "Lower sampler.cohort, or make more clients."
            )
        return self.cohort
