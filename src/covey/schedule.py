"""Learning rates that depend on the round. Each can stand for the `lr` of a client rule or a server optimiser."""

from typing import ClassVar, Self

from pydantic import model_validator

from covey.core import RateSchedule
from covey.core.part import NonNegative, Positive

__all__ = ["Triangular"]


class Triangular(RateSchedule):
    """A line from 0 before round 1 up to `peak` in `peak_round`, and one from there down to 0 in `end_round`."""

    kind: ClassVar[str] = "triangular"
    peak: Positive
    peak_round: NonNegative
    end_round: Positive

    @model_validator(mode="after")
    def _peak_comes_first(self) -> Self:
        if self.end_round <= max(self.peak_round, 1):
            raise ValueError("end_round should come after peak_round, and after round 1.")
        return self

    def __call__(self, round: int) -> float:
        if round <= self.peak_round:
            return self.peak * round / self.peak_round
        return self.peak * max(0, self.end_round - round) / (self.end_round - self.peak_round)
