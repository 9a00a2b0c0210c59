"""The tensors of a stack of clients, which stay on the device from round to round, and SGD's step on them."""

from collections.abc import Callable, Iterable, Sequence, Set
from functools import cached_property, partial

import torch
from torch import Tensor

from covey.core import Role, Slot, Weights
from covey.core.assumptions import holds
from covey.core.metrics import MetricSums
from covey.engine.device import sent
from covey.engine.job import ClientTask
from covey.engine.resident.feed import FixedStep, row_types
from covey.engine.resident.program import Program
from covey.engine.resident.replay import Replays
from covey.engine.stacked.copies import Copies, along_rows, squared_row_norms
from covey.engine.stacked.feed import SHAPES_DIFFER
from covey.engine.stacked.obstacles import Unstackable
from covey.engine.stacked.stack import StackContext
from covey.engine.stacked.updates import StackedUpdates


class ResidentStack:
    """Has room for `capacity` clients. Only tensors change between steps and rounds, so a step can be replayed."""

    def __init__(
        self,
        context: StackContext,
        capacity: int,
        row: Sequence[Tensor],
        program: Callable[[int], Program],
        channels_last: Set[int],
    ) -> None:
        """`row` is a batch of one example, and `program` returns the step for a width."""
        replica, self._sgd, self._program = context.replica, context.sgd_settings, program
        layout, device, self._row = replica.layout, replica.device, row

        def for_each_client(role: Role) -> list[Tensor]:
            return [
                _zeros(capacity, slot, device, role is Role.TRAINED and position in channels_last)
                for position, slot in enumerate(layout[role])
            ]

        self._start = layout.empty(Role.TRAINED, device)
        self._starts = layout.split(Role.TRAINED, self._start)
        self._shared = [*(replica.tensors[slot].detach() for slot in layout[Role.FROZEN]), *self._starts]
        self._values, self._buffers = for_each_client(Role.TRAINED), for_each_client(Role.AVERAGED)
        self._velocities = for_each_client(Role.TRAINED) if self._sgd.momentum else []
        self._corrections = for_each_client(Role.TRAINED) if self._sgd.correction else []
        self._rate, self._batches = self._start.new_zeros(()), dict[int, list[Tensor]]()
        self._lengths_and_seeds = torch.zeros(capacity, 2, dtype=torch.int64, device=device)
        self._loss_sums = torch.zeros(capacity, 2, dtype=torch.float64, device=device)
        self._replays = Replays(device, [*self._values, *self._velocities, *self._buffers, self._loss_sums])

    @torch.no_grad()
    def train(
        self, context: StackContext, weights: Weights, tasks: Sequence[ClientTask], steps: Iterable[FixedStep]
    ) -> tuple[StackedUpdates, str | None]:
        """Returns the updates, which hold until the next call, and why some step could not be replayed, if so."""
        layout, count, uncaptured = context.replica.layout, len(tasks), None
        self._begin(context, weights, tasks)
        for step in steps:
            clients, width = step.rows.shape
            self._load(step)
            uncaptured = self._replays.run((clients, width), partial(self._step, clients, width)) or uncaptured
        tensors = zip(layout[Role.TRAINED], self._starts, self._values, strict=True)
        copies = {slot: Copies(start, values[:count], self._sgd, None) for slot, start, values in tensors}
        buffers = [stacked[:count] for stacked in self._buffers]
        return _ResidentUpdates(context.replica, tasks, copies, buffers, self._loss_sums[:count].T), uncaptured

    def _begin(self, context: StackContext, weights: Weights, tasks: Sequence[ClientTask]) -> None:
        layout, count = context.replica.layout, len(tasks)
        self._start.copy_(weights.trained)
        self._rate.fill_(context.sgd_settings.lr)
        for role, stacked, vector in zip(
            (Role.TRAINED, Role.AVERAGED), (self._values, self._buffers), weights, strict=True
        ):
            layout.assign(role, (tensor[:count] for tensor in stacked), vector)
        for tensor in (*self._velocities, self._loss_sums):
            tensor[:count].zero_()
        for tensor, corrections in zip(self._corrections, context.corrections(tasks, weights), strict=False):
            assert corrections is not None
            tensor[:count].copy_(corrections)

    def _load(self, step: FixedStep) -> None:
        (clients, width), capacity = step.rows.shape, len(self._loss_sums)
        if row_types(step.table) != row_types(self._row):
            raise Unstackable(SHAPES_DIFFER)
        if width not in self._batches:
            self._batches[width] = [column.new_empty(capacity * width, *column.shape[1:]) for column in step.table]
        rows = step.rows.flatten()
        for column, batch in zip(step.table, self._batches[width], strict=True):
            torch.index_select(column, 0, rows, out=batch[: clients * width])
        self._lengths_and_seeds[:clients].copy_(step.lengths_and_seeds)

    def _step(self, clients: int, width: int) -> None:
        """Takes one SGD step. A finished client, or an unused place in the stack, gets a learning rate of 0."""
        sgd, (lengths, seeds) = self._sgd, self._lengths_and_seeds[:clients].unbind(1)
        values, buffers = ([tensor[:clients] for tensor in group] for group in (self._values, self._buffers))
        batch = [column[: clients * width].unflatten(0, (clients, width)) for column in self._batches[width]]
        result = self._program(width)([*values, *buffers], self._shared, batch, lengths, seeds)
        is_active, gradients = lengths > 0, result.gradients
        if sgd.max_grad_norm:
            squares = [squared_row_norms(each) for each in gradients if each is not None]
            factors = sgd.clip_factor(torch.stack(squares).sum(0).sqrt())
            gradients = [None if each is None else each * along_rows(factors, each) for each in gradients]
        rates = self._rate * is_active
        for index, (stacked, gradient) in enumerate(zip(values, gradients, strict=True)):
            if gradient is not None:
                velocity = self._velocities[index][:clients] if sgd.momentum else None
                direction = sgd.direction(stacked, gradient, velocity, self._starts[index])
                stacked.addcmul_(direction, along_rows(rates, stacked), value=-1)
            if sgd.correction:
                stacked.addcmul_(self._corrections[index][:clients], along_rows(rates, stacked), value=-1)
        for old, new in zip(buffers, result.buffers, strict=True):
            old.copy_(torch.where(along_rows(is_active, old), new, old))
        self._loss_sums[:clients].add_(torch.where(is_active[:, None], result.loss_sums, 0))


def _zeros(capacity: int, slot: Slot, device: torch.device, is_channels_last: bool) -> Tensor:
    if not is_channels_last:
        return torch.zeros(capacity, *slot.shape, dtype=slot.dtype, device=device)
    outputs, channels, *window = slot.shape
    return torch.zeros(capacity, outputs, *window, channels, dtype=slot.dtype, device=device).movedim(-1, 2)


class _ResidentUpdates(StackedUpdates):
    """Avoids waiting for the device: its transfers are asynchronous, and its losses stay there."""

    def _sent(self, tensor: Tensor) -> Tensor:
        return sent(tensor, self._replica.device)

    @cached_property
    def _all_have_a_loss(self) -> bool:
        """False if all of some client's targets were ignored."""
        return holds(self._loss_sums[1].all())

    def _mean_loss(self, clients: slice) -> MetricSums:
        if not self._all_have_a_loss:
            return super()._mean_loss(clients)
        (totals, divisors), sizes = self._loss_sums[:, clients], [task.size for task in self._tasks[clients]]
        weights = self._sent(torch.tensor(sizes)) if len(sizes) > 1 else sizes[0]
        return MetricSums({"loss": ((totals / divisors * weights).sum(), sum(sizes))})
