"""Samplers: who takes part in a round."""

import functools
from collections.abc import Sequence
from typing import ClassVar

import numpy as np
from numpy.typing import NDArray

from covey.core import Key, Sampler
from covey.core.part import Count
from covey.errors import SettingsError

__all__ = ["All", "Passes", "Uniform"]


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


class Passes(Uniform):
    """`cohort` clients who have had no turn in this pass over the population. Too few for a round sit the pass out."""

    kind: ClassVar[str] = "passes"

    def in_round(self, population: int, key: Key, round: int) -> Sequence[int]:
        done, turn = divmod(round - 1, population // self.cohort_size(population))
        return sorted(_order(population, key.fold("pass", done))[turn * self.cohort :][: self.cohort].tolist())


@functools.lru_cache(maxsize=1)
def _order(population: int, key: Key) -> NDArray[np.int64]:
    return key.rng().permutation(population)
