from collections.abc import Iterable
from typing import ClassVar

from torch import Tensor, nn

from covey.client.scheduled import Scheduled
from covey.core import Batch, ClientContext, Layout, Outcome
from covey.core.part import Function
from covey.core.references import bind, name_of
from covey.errors import SettingsError


class Custom(Scheduled):
    """Your own `function(model, batches, context) -> metrics or None`, which trains the model in place.

    The client sends `x - x_local`. Of the metrics, `loss` becomes `train_loss` and any other `client_<name>`.
    """

    kind: ClassVar[str] = "custom"
    uses_loss: ClassVar[bool] = False
    function: Function

    def check(self, layout: Layout) -> None:
        bind(self.function, {}, positional=3)

    def train(self, model: nn.Module, batches: Iterable[Batch], context: ClientContext) -> Outcome:
        metrics = self.function(model, batches, context)
        if metrics is None:
            return Outcome()
        try:
            return Outcome({str(name): _number(value) for name, value in metrics.items()})
        except (AttributeError, TypeError, ValueError, RuntimeError):
            raise SettingsError(
                f"{name_of(self.function)} must return None or a dict of numbers, such as {{'loss': 0.3}}, "
                f"but returned a {type(metrics).__name__} that is neither."
            ) from None


def _number(value: Tensor | float) -> float:
    return float(value.detach() if isinstance(value, Tensor) else value)
