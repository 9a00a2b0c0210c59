from typing import Self

from pydantic import model_validator

from covey.core import ClientRule, Schedule
from covey.core.part import Count


class Scheduled(ClientRule):
    """A rule that makes `epochs` passes over the client's data (one by default), or takes `steps` batches of it."""

    batch_size: Count = 32
    epochs: Count | None = None
    steps: Count | None = None
    shuffle: bool = True

    @model_validator(mode="after")
    def _epochs_or_steps(self) -> Self:
        if self.epochs and self.steps:
            raise ValueError("give epochs or steps, not both.")
        return self

    def centralized(self, cohort: int, mean_size: float) -> tuple[ClientRule, int]:
        batches = self.steps or (self.epochs or 1) * mean_size / self.batch_size
        return self.replace(epochs=None, steps=None), max(1, round(cohort * batches)) * self.batch_size

    @property
    def schedule(self) -> Schedule:
        return Schedule(self.batch_size, self.epochs or 1, self.steps, self.shuffle)
