"""Rules that see all of a round's updates at once."""

from abc import abstractmethod
from collections.abc import Iterable
from typing import ClassVar

import torch
from torch import Tensor

from covey.core import BUFFERS, DELTA, Aggregator, ServerContext, State, Sum, Update
from covey.core.part import Function
from covey.core.tree import outline
from covey.errors import SettingsError


class MatrixRule(Aggregator):
    """A function of the (n, d) matrix of updates. It ignores claimed weights; buffers take their coordinate median."""

    @abstractmethod
    def __call__(self, matrix: Tensor) -> Tensor: ...

    def aggregate(self, updates: Iterable[Update], state: State, context: ServerContext) -> tuple[Sum, State]:
        received = [update.tensors for update in updates]
        matrix = torch.stack([tensors[DELTA] for tensors in received])
        delta = self(matrix)
        if not isinstance(delta, Tensor) or delta.shape != matrix.shape[1:]:
            raise SettingsError(
                f"The aggregation rule must turn an (n, d) matrix into one tensor of d values. "
                f"It turned {outline(matrix)} into {outline(delta)}."
            )
        ranked = torch.stack([tensors[BUFFERS] for tensors in received]).sort(0).values
        median = (ranked[(len(ranked) - 1) // 2] + ranked[len(ranked) // 2]) / 2
        return Sum({DELTA: delta.to(matrix.dtype), BUFFERS: median}, weight=1.0), state


class Custom(MatrixRule):
    """Your own `function(matrix) -> vector`. Passing the bare function as `aggregator=` does the same."""

    kind: ClassVar[str] = "custom"
    function: Function

    def __call__(self, matrix: Tensor) -> Tensor:
        vector: Tensor = self.function(matrix)
        return vector
