"""The updates of a stack, which stay factored until a row or their mean is asked for."""

import copy
from collections.abc import Iterable, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from covey.core import BUFFERS, DELTA, Role, Slot, State, Update, Updates
from covey.core.layout import as_real
from covey.core.metrics import MetricSums
from covey.engine.job import ClientTask
from covey.engine.replica import Replica
from covey.engine.stacked.copies import Copies
from covey.engine.stacked.factored import Factored
from covey.engine.stacked.losses import mean_loss


class StackedUpdates(Updates):
    def __init__(
        self,
        replica: Replica,
        tasks: Sequence[ClientTask],
        tensors: Mapping[Slot, Factored | Copies],
        buffers: Sequence[Tensor],
        loss_sums: Tensor,
        local: Sequence[State] = (),
    ) -> None:
        self.local = local
        """The tensors that each client keeps."""
        self._replica, self._tasks, self._tensors, self._buffers = replica, tasks, tensors, buffers
        self._loss_sums = loss_sums
        self._factors: Sequence[float] = [1.0] * len(tasks)
        self._extras: Sequence[Mapping[str, Tensor]] = [{}] * len(tasks)
        self._rows, self._merged, self._norms = [], list[Update](), list[float]()

    def rows(self) -> list[Update]:
        self._rows = self._rows or [self.row(index) for index in range(len(self._tasks))]
        return self._rows

    def merged(self) -> list[Update]:
        self._merged = self._merged or [self._weighted_mean()]
        return self._merged

    def norms(self) -> list[float]:
        if not self._norms:
            squares = torch.stack([tensor.squared_norms() for tensor in self._tensors.values()])
            self._norms = (squares.sum(0).clamp(min=0).sqrt().cpu() * torch.tensor(self._factors)).tolist()
        return self._norms

    def scaled(self, factors: Sequence[float], extras: Sequence[Mapping[str, Tensor]]) -> Updates:
        scaled = copy.copy(self)
        scaled._factors = np.multiply(self._factors, factors).tolist()
        scaled._extras = [{**old, **new} for old, new in zip(self._extras, extras, strict=True)]
        scaled._rows, scaled._merged, scaled._norms = [], [], []
        return scaled

    def row(self, index: int) -> Update:
        layout = self._replica.layout
        delta = layout.empty(Role.TRAINED, self._replica.device)
        for tensor, view in zip(self._tensors.values(), layout.split(Role.TRAINED, delta), strict=True):
            tensor.write_delta(index, view)
        if self._factors[index] != 1:
            delta *= self._factors[index]
        buffers = (stacked[index] for stacked in self._buffers)
        return self._update(slice(index, index + 1), {**self._extras[index], DELTA: delta}, buffers)

    def _weighted_mean(self) -> Update:
        replica, weights = self._replica, np.array([task.weight() for task in self._tasks], np.float64)
        shares, scaled = self._sent(torch.from_numpy(weights / weights.sum() * [[1] * len(weights), self._factors]))
        scaled = scaled.to(replica.layout.dtype(Role.TRAINED))
        tensors = {
            DELTA: replica.flatten(Role.TRAINED, (each.weighted_delta(scaled) for each in self._tensors.values()))
        }
        for name in self._extras[0]:
            stacked = torch.stack([extras[name] for extras in self._extras])
            tensors[name] = shares.to(stacked) @ stacked
        buffers = (torch.tensordot(shares, as_real(stacked).double(), dims=1) for stacked in self._buffers)
        return self._update(slice(None), tensors, buffers)

    def _update(self, clients: slice, tensors: Mapping[str, Tensor], buffers: Iterable[Tensor]) -> Update:
        tasks, tensors = self._tasks[clients], {**tensors, BUFFERS: self._replica.flatten(Role.AVERAGED, buffers)}
        weight = sum(task.weight() for task in tasks)
        return Update(tuple(task.client for task in tasks), float(weight), tensors, self._mean_loss(clients))

    def _mean_loss(self, clients: slice) -> MetricSums:
        return mean_loss(self._loss_sums.numpy(force=True)[:, clients], self._tasks[clients])

    def _sent(self, tensor: Tensor) -> Tensor:
        return tensor.to(self._replica.device)
