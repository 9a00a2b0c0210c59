from collections.abc import Iterable
from typing import ClassVar

from torch import Tensor

from covey.core import Aggregator, ServerContext, State, Sum, Update


class Mean(Aggregator):
    """sum(w_i * u_i) / sum(w_i), where w_i is client i's number of examples (McMahan et al., 2017)."""

    kind: ClassVar[str] = "mean"
    linear: ClassVar[bool] = True

    def aggregate(self, updates: Iterable[Update], state: State, context: ServerContext) -> tuple[Sum, State]:
        total = Sum()
        for update in updates:
            total.add(update)
        return total, state

    def __call__(self, matrix: Tensor) -> Tensor:
        """The mean of the rows of an (n, d) tensor."""
        return matrix.mean(0)
