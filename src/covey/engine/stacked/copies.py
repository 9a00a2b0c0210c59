"""A trained tensor with a real copy for each client of a stack."""

import torch
from torch import Tensor

from covey.core import SGDSettings


class Copies:
    """Clients are on the first axis. They finish at different steps, and the active ones are always a prefix."""

    def __init__(self, start: Tensor, values: Tensor, sgd: SGDSettings, corrections: Tensor | None) -> None:
        self.start, self.values, self._sgd, self._corrections = start, values, sgd, corrections
        self.velocities: Tensor | None = None
        self.gradients: Tensor | None = None
        """The active clients' gradients in this step, if the loss has reached the tensor."""

    def squared_gradient_norms(self) -> Tensor | float:
        return 0.0 if self.gradients is None else squared_row_norms(self.gradients)

    def step(self, active: int, clip_factors: Tensor | None) -> None:
        values, gradients, self.gradients = first(self.values, active), self.gradients, None
        if gradients is not None:
            if clip_factors is not None:
                gradients = gradients * along_rows(clip_factors, gradients)
            velocities = None if self.velocities is None else first(self.velocities, active)
            self.velocities = self._sgd.step(values, gradients, velocities, self.start)
        if self._corrections is not None:
            values.sub_(first(self._corrections, active), alpha=self._sgd.lr)

    def write_delta(self, client: int, out: Tensor) -> None:
        """Writes one client's x - x_local."""
        torch.sub(self.start, self.values[client], out=out)

    def value(self, client: int) -> Tensor:
        return self.values[client].clone()

    def weighted_delta(self, shares: Tensor) -> Tensor:
        """Returns the weighted sum of all clients' x - x_local."""
        return (shares @ self._deltas()).view_as(self.start)

    def squared_norms(self) -> Tensor:
        """Returns the squared norm of each client's x - x_local, in float64."""
        return torch.linalg.vector_norm(self._deltas(), dim=1, dtype=torch.float64).square()  # type: ignore[no-any-return]

    def _deltas(self) -> Tensor:
        return (self.start - self.values).reshape(len(self.values), -1)


def squared_row_norms(stacked: Tensor) -> Tensor:
    return stacked.reshape(len(stacked), -1).square().sum(1)


def along_rows(per_row: Tensor, like: Tensor) -> Tensor:
    """Views a vector so that it broadcasts along the first axis of `like`."""
    return per_row.view(-1, *[1] * (like.ndim - 1))


def repeated(tensor: Tensor, clients: int) -> Tensor:
    return tensor.expand(clients, *tensor.shape).clone(memory_format=torch.contiguous_format)


def first(stacked: Tensor, clients: int) -> Tensor:
    """Returns `stacked[:clients]`, and skips needless indexing, which costs as much as a small layer's arithmetic."""
    return stacked if stacked.shape[0] == clients else stacked[:clients]
