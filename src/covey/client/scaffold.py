from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import ClassVar

import torch
from torch import Tensor, nn

from covey.client.scheduled import Scheduled
from covey.client.sgd import LocalSGD
from covey.core import Batch, ClientContext, ClientRule, Outcome, Role, Schema, ServerContext, SGDSettings, State, Sum
from covey.core.client import Correction
from covey.core.layout import as_real
from covey.core.part import NonNegative, Positive
from covey.core.rate import Rate, rate_in


class Scaffold(Scheduled):
    """SGD along gradient - c_i + c. After K steps, c_i <- c_i - c + (x - x_local) / (K * lr).

    Karimireddy et al., SCAFFOLD: Stochastic Controlled Averaging for Federated Learning, 2020, with its option II. The
    client also sends the change in its c_i, and the server keeps c at the mean of all clients' c_i, weighted as their
    updates are. All start at zero.
    """

    kind: ClassVar[str] = "scaffold"
    client_vectors: ClassVar[int] = 1
    lr: Rate
    weight_decay: NonNegative = 0.0
    max_grad_norm: Positive | None = None

    @property
    def _uncorrected(self) -> LocalSGD:
        return LocalSGD.model_construct(**dict(self))  # a schedule may have made lr zero

    def extras(self, size: int, dtype: torch.dtype) -> Schema:
        return {"control": (size, dtype)}

    def init(self, parameters: Tensor) -> State:
        return {"control": torch.zeros_like(parameters)}

    def after_round(self, total: Sum, state: State, context: ServerContext) -> State:
        return {"control": state["control"].add(total.tensors["control"], alpha=1 / context.population_weight)}

    def centralized(self, cohort: int, mean_size: float) -> tuple[ClientRule, int]:
        return self._uncorrected.centralized(cohort, mean_size)

    def alone(self) -> ClientRule:
        return self._uncorrected

    @property
    def sgd_settings(self) -> SGDSettings:
        lr = rate_in(self.lr, 1)
        return SGDSettings(lr, 0.0, self.weight_decay, self.max_grad_norm, correction=_ControlVariates(lr))

    def train(self, model: nn.Module, batches: Iterable[Batch], context: ClientContext) -> Outcome:
        layout, variates = context.layout, _ControlVariates(rate_in(self.lr, context.round))
        trained, device = context.parameters[: len(layout[Role.TRAINED])], context.broadcast["control"].device
        start, correction = layout.flatten(Role.TRAINED, trained, device), layout.empty(Role.TRAINED, device)
        variates.write(context.state, context.broadcast, correction)
        steps, pieces = 0, layout.split(Role.TRAINED, correction)

        def corrected() -> Iterable[Batch]:
            nonlocal steps
            for batch in batches:
                yield batch
                steps += 1
                for tensor, piece in zip(trained, pieces, strict=True):
                    as_real(tensor.detach()).sub_(piece, alpha=variates.lr)

        metrics = self._uncorrected.train(model, corrected(), context).metrics
        delta = start.sub_(layout.flatten(Role.TRAINED, trained, device))
        return replace(variates.outcome(delta, steps, context.state, context.broadcast), metrics=metrics)


@dataclass(frozen=True)
class _ControlVariates(Correction):
    lr: float

    def write(self, state: State, broadcast: State, out: Tensor) -> None:
        torch.sub(broadcast["control"], state.get("control", 0), out=out)

    def outcome(self, delta: Tensor, steps: int, state: State, broadcast: State) -> Outcome:
        change = (delta / (steps * self.lr)).sub_(broadcast["control"]) if self.lr else torch.zeros_like(delta)
        return Outcome(state={"control": state["control"] + change if state else change}, extras={"control": change})
