"""Chooses the resident engine's shapes before round 1, and checks its traced step against autograd on the device."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from covey.core import Role, SGDSettings, Weights
from covey.core.tree import map_tensors, take_rows, tensors_of, to_device, total_bytes
from covey.engine.device import total_memory
from covey.engine.job import ClientTask, Job
from covey.engine.replica import Replica
from covey.engine.resident.draws import FromUniforms
from covey.engine.resident.feed import row_types
from covey.engine.resident.gradient import StepResult, client_step
from covey.engine.resident.program import Program, plain_kernels, trace
from covey.engine.resident.suitability import check_suitable
from covey.engine.sequential import Sequential
from covey.engine.stacked.engine import as_obstacle
from covey.engine.stacked.feed import require_one_shape
from covey.engine.stacked.obstacles import Unstackable
from covey.engine.stacked.probe import check_supported, perturbed
from covey.engine.trial import activation_bytes, probe_pair

_MAX_WIDTHS = 4
_STACK_SHARE, _TABLE_SHARE = 4, 8
"""The device's memory is divided by these for the stack and for the data. Together they fit a half-occupied GPU."""
_TOLERANCE = 2e-2
"""Rounding can tip a ReLU, which changes a deep network's gradient by up to a percent."""
_CONSTANT_DRAW = 0.3


@dataclass(frozen=True)
class ResidentPlan:
    row: Any
    """A batch of one example, of zeros."""
    widths: Sequence[int]
    is_masked: bool
    """Whether shorter batches are padded to the one width."""
    client_bytes: int = 0
    table_bytes: int = 0
    """What the training data takes on the device, or 0 if its batches are sent there."""
    programs: dict[int, Program] = field(default_factory=dict, compare=False)

    def __reduce__(self) -> tuple[Any, ...]:  # a worker in another process traces again
        return ResidentPlan, (self.row, self.widths, self.is_masked, self.client_bytes, self.table_bytes)

    def program(self, job: Job, width: int) -> Program:
        if width not in self.programs:
            batch = map_tensors(lambda tensor: tensor.expand(width, *tensor.shape[1:]), self.row)
            self.programs[width] = trace(Replica(job.model_spec), job.objective(), _sgd(job), batch, self.is_masked)
        return self.programs[width]

    def capacity(self, device: torch.device) -> int:
        """Returns how many clients fit a step. It reads the device's total memory, so that each run gets the same."""
        return max(1, total_memory(device) // _STACK_SHARE // self.client_bytes)


def plan_resident(job: Job, weights: Weights, device: torch.device, forced: bool) -> ResidentPlan:
    """Raises `Unstackable` with the reason if this engine cannot run the experiment, or unless `forced` should not."""
    reference = Sequential(Replica(job.model_spec, device), job.objective(device), job.rule.in_round(1))
    check_supported(reference)
    if reference.kept:
        raise Unstackable("the model has local tensors")
    if not job.conventions.has_dense_rows:
        raise Unstackable("its batches are not dense tensors with a row for each example")
    pair, data, schedule = probe_pair(job, reference.objective), job.population, job.rule.schedule
    batches = [next(iter(task.batches())) for task in pair]
    require_one_shape(batches)
    if row_types(tensors_of(batches[0])) != row_types(tensors_of(batches[1])):
        raise Unstackable("its clients' batches differ in their types")
    row = map_tensors(lambda tensor: torch.zeros(1, *tensor.shape[1:], dtype=tensor.dtype), batches[0])
    widths = sorted({length for size in np.unique(data.sizes).tolist() for length in schedule.lengths(size)})
    weights = to_device(perturbed(weights, job.model_spec.layout), device)
    with as_obstacle():
        client_bytes = _client_bytes(reference, _sgd(job), weights, pair[0], widths[-1]) + widths[-1] * total_bytes(row)
    if not forced:
        if ResidentPlan(row, widths, False, client_bytes).capacity(device) < 2:
            raise Unstackable("no two clients fit a step")
        check_suitable(job, reference, batches[0])
    comparison = _Comparison(reference, _sgd(job), weights, batches)
    plan = _checked_plan(job, comparison, row, widths)
    if job.privacy and plan.programs[widths[-1]].draws:  # draws follow the shapes, so no client may decide those
        if not forced:
            raise Unstackable("under privacy no client's data may decide the engine, and so the others' random draws")
        if not schedule.batch_size or pair[0].client == pair[1].client:
            raise Unstackable("under privacy a model that draws random numbers needs a batch_size and two clients")
        plan = ResidentPlan(row, widths := [schedule.batch_size], is_masked=True)
        with as_obstacle():
            comparison.check_padded(plan.program(job, widths[0]).to(device), widths[0], 1)
    table_bytes = total_bytes(row) * int(data.sizes.sum())
    fits = table_bytes <= total_memory(device) // _TABLE_SHARE
    stays = fits and data.in_round(1) is data and all(map(data._read_ahead, data.client_ids))
    return replace(plan, client_bytes=client_bytes, table_bytes=table_bytes * stays)


def _sgd(job: Job) -> SGDSettings:
    sgd = job.rule.in_round(1).sgd_settings
    assert sgd
    return sgd


def _client_bytes(reference: Sequential, sgd: SGDSettings, weights: Weights, task: ClientTask, width: int) -> int:
    """Estimates a client's memory: activations, weights, gradient, update, and two copies for checking a capture."""
    vectors = 3 * (1 + bool(sgd.momentum)) + 2 + 2 * bool(sgd.correction)
    with plain_kernels():
        saved = activation_bytes(reference, weights, task)
        with torch.no_grad():  # a language model's scores may outweigh all the rest
            output = reference.objective.forward(reference.replica.module, next(iter(task.batches()))[0])
    return vectors * total_bytes(weights) + 3 * width * (saved + total_bytes(output) // task.lengths[0])


def _checked_plan(job: Job, comparison: "_Comparison", row: Any, widths: Sequence[int]) -> ResidentPlan:
    """Pads unequal batches to one width where that changes nothing, and else has a program for each width."""
    device = comparison.reference.replica.device
    if len(widths) > 1:
        plan = ResidentPlan(row, widths[-1:], is_masked=True)
        with suppress(Unstackable), as_obstacle():
            comparison.check_padded(plan.program(job, widths[-1]).to(device), widths[-1], widths[0])
            return plan
    plan = ResidentPlan(row, widths, is_masked=False)
    for width in widths[::-1]:
        with as_obstacle():
            comparison.check(plan.program(job, width).to(device), width, width)
        if len(widths) > _MAX_WIDTHS:
            raise Unstackable(
                f"its batches come in {len(widths)} sizes, and padding them would change the result, as it does with "
                "BatchNorm or a loss that couples examples"
            )
    return plan


@dataclass(frozen=True)
class _Comparison:
    """Two clients with different weights and batches. Every uniform draw is a constant, so that the results compare."""

    reference: Sequential
    sgd: SGDSettings
    weights: Weights
    batches: Sequence[Any]

    def check(self, program: Program, width: int, length: int) -> None:
        layout, rows = self.reference.replica.layout, [_repeated(batch, width) for batch in self.batches]
        stacked = self._stacked(program, rows, length)
        for client, batch in enumerate(rows):
            actual = map_tensors(lambda tensor: tensor[client], stacked)  # noqa: B023 (called at once)
            expected = self._eager(client, take_rows(batch, slice(length)))
            noise = 1e-5 * float(torch.nn.utils.get_total_norm(tensors_of(expected.gradients)))
            names = [*(slot.name for slot in (*layout[Role.TRAINED], *layout[Role.AVERAGED])), "loss"]
            sides = ([*side.gradients, *side.buffers, side.loss_sums] for side in (actual, expected))
            for name, one, other in zip(names, *sides, strict=True):
                if not _is_close(one, other, _TOLERANCE, noise):
                    raise Unstackable(f"in the probe, its traced step gave another {name!r} than the module itself")

    def check_padded(self, program: Program, width: int, shortest: int) -> None:
        """Checks that padding changes nothing. NaN padding exposes a dependence that a clamp would hide."""
        for length in {shortest, max(shortest, width - 1)}:
            self.check(program, width, length)
        batch, other = (_repeated(batch, width) for batch in self.batches)

        def padded_with(padding: Any) -> StepResult:
            rows = [
                torch.cat([one[:1], two[1:]]) for one, two in zip(tensors_of(batch), tensors_of(padding), strict=True)
            ]
            return self._stacked(program, [rows, rows], 1)

        nans = map_tensors(lambda tensor: tensor * math.nan if tensor.is_floating_point() else tensor, other)
        plain, changed, poisoned = map(padded_with, (batch, other, nans))
        pairs = [*zip(tensors_of(changed), tensors_of(plain), strict=True), (poisoned.loss_sums, plain.loss_sums)]
        if not all(_is_close(one, other, 1e-5, 1e-12) for one, other in pairs):
            raise Unstackable("padding changes its result")

    def _tensors(self, client: int) -> dict[Any, Tensor]:
        replica = self.reference.replica
        replica.reset(Weights(self.weights.trained * (1 - client / 10), self.weights.buffers))
        layout = replica.layout
        return {
            slot: replica.tensors[slot].detach().clone() for slot in (*layout[Role.TRAINED], *layout[Role.AVERAGED])
        }

    def _shared(self) -> tuple[dict[Any, Tensor], dict[Any, Tensor]]:
        replica, layout = self.reference.replica, self.reference.replica.layout
        start = dict(zip(layout[Role.TRAINED], layout.split(Role.TRAINED, self.weights.trained), strict=True))
        return {slot: replica.tensors[slot].detach() for slot in layout[Role.FROZEN]}, start

    def _stacked(self, program: Program, batches: Sequence[Any], length: int) -> StepResult:
        device, (frozen, start) = self.reference.replica.device, self._shared()
        stacked = list(map(torch.stack, zip(self._tensors(0).values(), self._tensors(1).values(), strict=True)))
        rows = list(map(torch.stack, zip(*map(tensors_of, batches), strict=True)))
        lengths, shared = torch.full((2,), length, device=device), [*frozen.values(), *start.values()]
        with _without_tf32(), torch.no_grad():
            return program(stacked, shared, rows, lengths, lengths, lambda _, __, shape: self._draws(shape))

    def _eager(self, client: int, batch: Any) -> StepResult:
        reference, tensors, (frozen, start) = self.reference, self._tensors(client), self._shared()
        with _without_tf32(), FromUniforms(self._draws):
            return client_step(reference.replica, reference.objective, self.sgd, tensors | frozen, start, batch, None)

    def _draws(self, shape: Sequence[int]) -> Tensor:
        return torch.full(list(shape), _CONSTANT_DRAW, dtype=torch.float32, device=self.reference.replica.device)


@contextmanager
def _without_tf32() -> Iterator[None]:
    """Turns TF32 off, whose rounding would hide a fault or look like one."""
    matmul: Any = torch.backends.cuda.matmul
    before = matmul.fp32_precision
    try:
        matmul.fp32_precision = "ieee"
        with plain_kernels():
            yield
    finally:
        matmul.fp32_precision = before


def _repeated(batch: Any, width: int) -> Any:
    return map_tensors(lambda tensor: torch.cat([tensor] * math.ceil(width / len(tensor)))[:width], batch)


def _is_close(one: Tensor | None, other: Tensor | None, tolerance: float, noise: float) -> bool:
    if one is None or other is None:
        return one is other
    return bool((one.double() - other.double()).norm() <= tolerance * other.double().norm() + noise)
