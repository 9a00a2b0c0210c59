from collections.abc import Iterable
from typing import ClassVar

from torch import Tensor, nn

from covey.core import Batch, ClientContext, ClientRule, Layout, Outcome, Role, Schedule, SGDSettings
from covey.core.part import Count, NonNegative, Positive
from covey.errors import SettingsError


class Gradient(ClientRule):
    """The gradient of the loss on one random batch, or on all of the client's data: FedSGD (McMahan et al., 2017).

    It is clipped to `max_grad_norm`, and then `weight_decay` times the weights is added. The learning rate is the
    server's.
    """

    kind: ClassVar[str] = "gradient"
    batch_size: Count | None = None
    max_grad_norm: Positive | None = None
    weight_decay: NonNegative = 0.0

    @property
    def schedule(self) -> Schedule:
        return Schedule(self.batch_size, steps=1, shuffle=self.batch_size is not None)

    @property
    def sgd_settings(self) -> SGDSettings:
        return SGDSettings(lr=1.0, max_grad_norm=self.max_grad_norm)

    def regularized(self, update: Tensor, parameters: Tensor) -> Tensor:
        return update.add(parameters, alpha=self.weight_decay) if self.weight_decay else update

    @property
    def regularizes(self) -> bool:
        return bool(self.weight_decay) or type(self).regularized is not Gradient.regularized

    def centralized(self, cohort: int, mean_size: float) -> tuple[ClientRule, int]:
        return self.replace(batch_size=None), max(1, round(cohort * min(self.batch_size or mean_size, mean_size)))

    def alone(self) -> ClientRule:
        raise SettingsError("Gradient leaves the step to the server, so a client cannot train alone. Use LocalSGD.")

    def check(self, layout: Layout) -> None:
        for slot in layout[Role.LOCAL]:
            if slot.is_parameter:
                raise SettingsError(
                    f"Gradient takes no local step, so the local parameter {slot.name!r} would never change. "
                    "Use LocalSGD, or do not make it local."
                )

    def train(self, model: nn.Module, batches: Iterable[Batch], context: ClientContext) -> Outcome:
        [(inputs, targets)] = batches
        context.loss(context.forward(model, inputs), targets).backward()
        gradients = [parameter.grad for parameter in context.parameters]
        if self.max_grad_norm:
            norm = nn.utils.get_total_norm(grad.to_dense() for grad in gradients if grad is not None)
            gradients = [None if grad is None else grad * self.sgd_settings.clip_factor(norm) for grad in gradients]
        return Outcome({"loss": context.mean_loss()}, gradients)
