"""Lets any client rule take DP-SGD's steps.

The rule never sees the data. Its batches are tokens, and the backward pass of a token's loss gives the noised gradient
of a Poisson sample. So momentum, Adam, a proximal term and control variates all work on what is already private.
"""

import logging
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, NoReturn

import numpy as np
import torch
from pydantic import InstanceOf
from torch import Tensor, nn

from covey.core import Batch, ClientContext, ClientRule, Key, Outcome, Schedule, Schema
from covey.data.examples import Rows
from covey.engine.job import ClientTask, Job, NoiseGrant
from covey.engine.per_example.gradients import ClippedGradients, tolerated
from covey.engine.sequential import Sequential, leaves_frozen
from covey.errors import SettingsError
from covey.privacy.noise import single_precision_normal
from covey.privacy.per_example import Sampling
from covey.sample import Poisson

logger = logging.getLogger("covey")

_NO_DATA = (
    "Under per-example privacy a client rule gets no data, only gradients: once for each batch of one pass, from "
    "context.loss(context.forward(model, inputs), targets).backward(). Use LocalSGD without L-BFGS, or call just that."
)


def privately(engine: Sequential, job: Job, task: ClientTask, grant: NoiseGrant) -> Sequential:
    """Returns the engine with a rule that trains this one client by DP-SGD."""
    return replace(engine, rule=_Private.model_construct(rule=engine.rule, steps=_Steps(engine, job, task, grant)))


class _Token:
    """Stands for a batch's inputs, its targets and the model's output."""

    def __getattr__(self, name: str) -> NoReturn:
        raise SettingsError(_NO_DATA)

    @classmethod
    def __torch_function__(cls, *arguments: Any, **options: Any) -> NoReturn:
        raise SettingsError(_NO_DATA)


class _WithGradients(torch.autograd.Function):
    """A loss of zero, whose gradients are given."""

    @staticmethod
    def forward(ctx: Any, gradients: list[Tensor], *parameters: Tensor) -> Tensor:
        ctx.gradients = gradients
        return parameters[0].new_zeros((), dtype=torch.float32)

    @staticmethod
    def backward(ctx: Any, *incoming: Tensor) -> tuple[Tensor | None, ...]:
        gradients, factor = vars(ctx).pop("gradients"), float(incoming[0])
        return None, *(gradients if factor == 1 else (gradient * factor for gradient in gradients))


@dataclass
class _Steps:
    """One client's steps in one round. It hands out no more gradients than are accounted for."""

    engine: Sequential
    job: Job
    task: ClientTask
    grant: NoiseGrant

    def __post_init__(self) -> None:
        assert self.job.per_example
        engine, self._clip = self.engine, self.job.per_example.clip
        self._rate, self._taken = Sampling.of(self.job.rule.schedule, self.task.size).rate, 0
        self._token: _Token | None = None
        self._sampler = Poisson(rate=self._rate)
        self.gradients = ClippedGradients(engine.replica, engine.objective, self._clip, self.job.vectorized)

    def __len__(self) -> int:
        return len(self.task.lengths)

    def __iter__(self) -> Iterator[Batch]:
        if self._taken:
            raise SettingsError(_NO_DATA)
        for step in range(len(self)):
            self._token, self._taken = _Token(), step + 1
            yield self._token, self._token

    def loss(self, output: Any, targets: Any) -> Tensor:
        if self._token is None or output is not self._token:
            raise SettingsError(_NO_DATA)
        self._token, parameters = None, self.engine.replica.parameters
        with torch.enable_grad():
            gradients = self._noised_gradient(self.grant.key.fold(self._taken), parameters)
        loss: Tensor = _WithGradients.apply(gradients, *parameters)  # type: ignore[no-untyped-call]
        return loss

    def _noised_gradient(self, key: Key, parameters: Sequence[Tensor]) -> list[Tensor]:
        rows = np.array(self._sampler.sample(self.task.size, key.fold("rows")), np.int64)
        sizes, is_double = [tensor.numel() for tensor in parameters], any(p.dtype is torch.float64 for p in parameters)
        total = single_precision_normal(sum(sizes), key.fold("noise"), self.grant.multiplier * self._clip)
        total = total.to(parameters[0].device, torch.float64 if is_double else torch.float32)
        totals = [piece.view(tensor.shape) for piece, tensor in zip(total.split(sizes), parameters, strict=True)]
        # Dropout's masks follow an example's place in the batch, which depends on the others. So they are secret too.
        key.fold("draws").seed_torch()
        self.gradients.add(self._read(rows, key.fold("read")), totals)
        if not self.job.conventions.loss_is_sum:
            total /= self._rate * self.task.size
        return [piece.to(tensor.dtype) for piece, tensor in zip(totals, parameters, strict=True)]

    def _read(self, rows: Rows, key: Key) -> list[Batch]:
        read, batches = self.task.read, list[Batch]()
        assert read

        def attempt(some: Rows, key: Key) -> Exception | None:
            return tolerated(lambda: batches.extend(read(some, key)))

        if attempt(rows, key):
            self.gradients.errors += filter(None, (attempt(row, key.fold(*row)) for row in rows[:, None]))
        return batches


class _Private(ClientRule):
    rule: InstanceOf[ClientRule]
    steps: InstanceOf[_Steps]
    promises: ClassVar[dict[str, tuple[str, ...]]] = {"sgd_settings": ("train",), "leaves_frozen": ()}

    @property
    def leaves_frozen(self) -> bool:  # type: ignore[override]
        return leaves_frozen(self.rule)

    @property
    def schedule(self) -> Schedule:
        return self.rule.schedule

    def extras(self, size: int, dtype: torch.dtype) -> Schema:
        return self.rule.extras(size, dtype)

    def train(self, model: nn.Module, batches: Iterable[Batch], context: ClientContext) -> Outcome:
        steps, key = self.steps, self.steps.grant.key.fold("globals")
        blind = replace(
            context, loss=steps.loss, forward=lambda _, token: token, mean_loss=lambda: math.nan, loss_terms=lambda: 1.0
        )
        key.seed_python()
        with (
            steps.engine.replica.generators.following(key),
            steps.engine.objective.generators.following(key.fold("loss")),
        ):
            outcome = self.rule.train(model, steps, blind)
        metrics, meter = {name: value for name, value in outcome.metrics.items() if name != "loss"}, steps.gradients
        if meter.loss_divisor:
            metrics["loss"] = meter.loss_total / meter.loss_divisor
        if meter.errors:
            metrics["failed_examples"], first = len(meter.errors), meter.errors[0]
            logger.warning(
                "Round %d: client %r left out %d examples that raised errors, such as %s: %s",
                *(context.round, context.client, len(meter.errors), type(first).__name__, first),
            )
        return replace(outcome, metrics=metrics)
