import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from itertools import chain, cycle, islice
from typing import Any, ClassVar, Self

import torch
from pydantic import model_validator
from torch import Tensor, nn

from covey.client.scheduled import Scheduled
from covey.core import Batch, ClientContext, ClientRule, Outcome, Role, Schedule, SGDSettings
from covey.core.part import Count, Fraction, Function, NonNegative, Optimizer, Positive
from covey.core.rate import Rate, rate_in
from covey.core.references import bind
from covey.core.tree import outline
from covey.errors import SettingsError

Step = Callable[[Callable[[], Tensor]], None]
"""Takes one optimiser step. Its argument computes the gradients, and returns the loss."""


class LocalSGD(Scheduled):
    """x_local <- x_local - lr * gradient, batch after batch; the client sends x - x_local.

    This is the client of FedAvg (McMahan et al., Communication-Efficient Learning of Deep Networks from Decentralized
    Data, 2017). `momentum` and `weight_decay` are those of `torch.optim.SGD`, and `max_grad_norm` is
    `clip_grad_norm_`. `optimizer` puts any torch optimiser in SGD's place, by class or by name, with `options` as its
    further arguments. Momentum and an optimiser's state start from scratch for each client in each round, unless
    `keep_state` has each client carry its own from round to round.
    """

    kind: ClassVar[str] = "local-sgd"
    leaves_frozen: ClassVar[bool] = True
    lr: Rate
    momentum: Fraction = 0.0
    weight_decay: NonNegative = 0.0
    max_grad_norm: Positive | None = None
    optimizer: Optimizer | None = None
    options: dict[str, Any] = {}  # noqa: RUF012 (pydantic copies defaults)
    keep_state: bool = False
    accumulation_steps: Count = 1
    """The batches whose gradients add up to one step, as if they were one large batch. `steps` counts steps."""
    step_decay: Positive = 1.0
    """Within a round, step s has the rate lr * step_decay^s."""
    penalty: Function | None = None
    """`(parameters, start) -> scalar`, which is added to each batch's loss. Both are dicts of tensors by name, and
    `start` has their values before the client's first step. It is no part of `train_loss`."""

    @model_validator(mode="after")
    def _optimizer_takes_its_options(self) -> Self:
        if self.penalty:
            bind(self.penalty, {}, positional=2)
        if self.optimizer:
            bind(self.optimizer, self._arguments(), positional=1)
        elif self.options:
            raise ValueError("options are for a torch optimiser. Add optimizer='sgd', or another.")
        if self.accumulation_steps > 1 and self.optimizer is torch.optim.LBFGS:
            raise ValueError("L-BFGS goes through a batch several times, so it cannot accumulate. Raise batch_size.")
        return self

    @property
    def schedule(self) -> Schedule:
        return replace(super().schedule, accumulation=self.accumulation_steps)

    @property
    def sgd_settings(self) -> SGDSettings | None:
        uses_torch = self.optimizer or (self.keep_state and self.momentum) or self.step_decay != 1
        if uses_torch or self.accumulation_steps > 1:
            return None
        lr = rate_in(self.lr, 1)
        return SGDSettings(lr, self.momentum, self.weight_decay, self.max_grad_norm, self._proximal, self.penalty)

    @property
    def _proximal(self) -> float:
        return 0.0

    def centralized(self, cohort: int, mean_size: float) -> tuple[ClientRule, int]:
        rule, examples = super().centralized(cohort, mean_size)
        return rule.replace(keep_state=True, step_decay=1.0), examples * (self.accumulation_steps if self.steps else 1)

    def train(self, model: nn.Module, batches: Iterable[Batch], context: ClientContext) -> Outcome:
        parameters = list(context.parameters)
        pulled = (parameter.detach().clone() for parameter in parameters[: len(context.layout[Role.TRAINED])])
        optimizer, starts = None, dict(enumerate(context.anchor or pulled)) if self._proximal else {}
        if self.sgd_settings:
            step = _sgd_step(self.sgd_settings, parameters, starts)
        else:
            optimizer = (self.optimizer or torch.optim.SGD)(parameters, **self._arguments())
            optimizer.state.update({parameters[int(index)]: state for index, state in context.state.items()})
            step = self._optimizer_step(optimizer, parameters, starts)
        penalized = self._penalized(model)
        batch_counts = self._batches_per_step(context.size)

        def backward(inputs: Any, targets: Any) -> Tensor:
            loss = penalized(context.loss(context.forward(model, inputs), targets))
            loss.backward()  # `autograd.grad` would miss what lies behind a reentrant checkpoint
            return loss

        def accumulate(*first: Any) -> Tensor:
            loss = _accumulate(model, chain([first], islice(remaining, next(batch_counts) - 1)), context)
            if self.penalty:
                penalized(loss).backward()
            return loss

        for inputs, targets in (remaining := iter(batches)):
            step(partial(backward if self.accumulation_steps == 1 else accumulate, inputs, targets))
        kept = optimizer.state_dict()["state"] if optimizer and self.keep_state else {}
        return Outcome({"loss": context.mean_loss()}, state={str(index): state for index, state in kept.items()})

    def _batches_per_step(self, size: int) -> Iterator[int]:
        for examples in cycle(Schedule(self.batch_size * self.accumulation_steps).lengths(size)):
            yield math.ceil(examples / self.batch_size)

    def _penalized(self, model: nn.Module) -> Callable[[Tensor], Tensor]:
        """Returns a function that adds the penalty at the present weights to a loss."""
        if not (penalty := self.penalty):
            return lambda loss: loss
        parameters = dict(model.named_parameters())
        start = {
            name: tensor.detach().clone() if tensor.requires_grad else tensor for name, tensor in parameters.items()
        }

        def penalized(loss: Tensor) -> Tensor:
            term = penalty(parameters, start)
            if not isinstance(term, Tensor) or term.ndim:
                raise SettingsError(f"The penalty should return a scalar tensor, but returned {outline(term)}.")
            return loss + term

        return penalized

    def _arguments(self) -> dict[str, Any]:
        # Only what the user gave, so that AdamW keeps its own decay and Adam is not offered momentum.
        given = {name: getattr(self, name) for name in {"momentum", "weight_decay"} & self.model_fields_set}
        return {"lr": rate_in(self.lr, 1), **given, **self.options}

    def _optimizer_step(self, optimizer: Any, parameters: list[Tensor], starts: dict[int, Tensor]) -> Step:
        def step(backward: Callable[[], Tensor]) -> None:
            def closure() -> Tensor:  # L-BFGS calls it several times
                optimizer.zero_grad()
                loss = backward()
                if self.max_grad_norm:
                    nn.utils.clip_grad_norm_(parameters, self.max_grad_norm)
                if not starts:
                    return loss
                reached = (i for i in starts if parameters[i].grad is not None)
                penalty = self._proximal / 2 * sum((parameters[i] - starts[i]).abs().square().sum() for i in reached)
                torch.autograd.backward(penalty)  # type: ignore[arg-type]
                return loss + penalty

            optimizer.step(closure)
            for group in optimizer.param_groups:
                group["lr"] *= self.step_decay

        return step


def _accumulate(model: nn.Module, batches: Iterable[Batch], context: ClientContext) -> Tensor:
    """Computes the gradients of these batches' joint loss, in which a mean's every term counts the same."""
    total, divisor = torch.zeros(()), 0.0
    for inputs, targets in batches:
        loss = context.loss(context.forward(model, inputs), targets)
        if (terms := context.loss_terms()) != 0:
            (weighted := loss * (terms or 1)).backward()
            total, divisor = total + weighted.detach(), divisor + (terms or 0)
    for parameter in context.parameters:
        if divisor and parameter.grad is not None:
            parameter.grad.div_(divisor)
    return total / (divisor or 1)


def _sgd_step(sgd_settings: SGDSettings, parameters: list[Tensor], starts: dict[int, Tensor]) -> Step:
    velocities: list[Tensor | None] = [None] * len(parameters)

    def step(backward: Callable[[], Tensor]) -> None:
        backward()
        indexed = enumerate(parameter.grad for parameter in parameters)
        gradients = {i: grad if sgd_settings.is_plain else grad.to_dense() for i, grad in indexed if grad is not None}
        with torch.no_grad():
            if sgd_settings.max_grad_norm:
                factor = sgd_settings.clip_factor(nn.utils.get_total_norm(gradients.values()))
                gradients = {i: gradient * factor for i, gradient in gradients.items()}
            for i, gradient in gradients.items():
                velocities[i] = sgd_settings.step(parameters[i], gradient, velocities[i], starts.get(i))
                parameters[i].grad = None

    return step
