"""Defines the base class of tasks."""

from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import ClassVar, Self

import torch.nn.functional as F
from torch import nn

from covey.core import Part, PooledMetric
from covey.core.types import Loss, Metric, Weighting
from covey.data import FederatedData
from covey.errors import DataError, SettingsError, abridged


class Task(Part):
    """Turns a dataset's columns into inputs and targets, and supplies what an experiment leaves out to learn them."""

    dataset: ClassVar[str] = ""
    """The named dataset that it is meant for."""
    weighting: ClassVar[Weighting | None] = None
    """What a plain mean weighs its clients by, unless the experiment says so."""
    inferred: ClassVar[tuple[str, ...]] = ()
    """The settings that `fitted` takes from the training data, if they are not given."""
    inherited: ClassVar[tuple[str, ...]] = ()
    """The settings that belong to a saved model, and are taken from it if they are not given."""

    @abstractmethod
    def prepare(self, data: FederatedData, *, training: bool) -> FederatedData:
        """Returns data whose batches are `(inputs, targets)`. Only training data is augmented."""

    @property
    def model_function(self) -> Callable[[], nn.Module]:
        """The function that builds the model. By default it is the subclass's property `model`."""
        if not callable(function := getattr(self, "model", None)):
            raise SettingsError(f"The task {type(self).__name__} has no property `model`. Add it, or give a model.")
        return function  # type: ignore[no-any-return]

    @property
    def unstated(self) -> list[str]:
        return [name for name in self.inferred if not getattr(self, name)]

    def fitted(self, train: FederatedData) -> Self:
        """Returns the task with its `unstated` settings filled in."""
        return self

    @property
    def text_columns(self) -> Sequence[str]:
        """The columns that are read from a table as they were written, with no cleaning."""
        return ()

    @property
    def evaluation_batch_size(self) -> int | None:
        """The default, where the usual one would take too much memory."""
        return None

    @property
    def loss(self) -> Loss:
        return F.cross_entropy

    @property
    def metrics(self) -> Mapping[str, Metric | PooledMetric]:
        return {}

    @property
    def frozen(self) -> Sequence[str]:
        """Name patterns of the model's tensors that are never updated."""
        return ()

    def initialize(self, model: nn.Module) -> None:
        """Changes the model's initial weights in place. Only the server calls this."""

    def columns(self, data: FederatedData, *choices: Sequence[str]) -> list[str]:
        """Returns the first of these sets of columns that the data has, or fails with advice."""
        first = data._first()
        if first is None:
            raise DataError(f"The task {self.kind or type(self).__name__} was given data with no examples.")
        present = list(first) if isinstance(first, Mapping) else []
        for names in choices:
            if set(names) <= set(present):
                return list(names)
        has = f"has {abridged(map(repr, present), 8)}" if present else "has no named ones"
        source = f"Use the source {self.dataset!r}, which `covey data download {self.dataset}` fetches. "
        raise DataError(
            f"The task {self.kind or type(self).__name__} needs the column{'s' * (len(choices[0]) > 1)} "
            f"{', '.join(map(repr, choices[0]))}, and the data {has}. "
            f"{source if self.dataset else ''}Data of your own can have its columns renamed by a map."
        )
