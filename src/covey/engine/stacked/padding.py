"""Pads texts further, so that clients whose batches are each padded to their longest text can share a step."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from covey.core import Role, Weights
from covey.engine.blame import suppress_unless_out_of_memory
from covey.engine.sequential import Sequential


@dataclass(frozen=True)
class TextPadding:
    """Serves inputs that are a dict with `input_ids`. Whatever has their shape is padded on the right."""

    token: int
    ignored: int

    def to_longest(self, batches: Sequence[Any]) -> list[Any]:
        width = max(inputs["input_ids"].shape[1] for inputs, _ in batches)
        return [self._resized(batch, width) for batch in batches]

    def _resized(self, batch: Any, width: int) -> Any:
        (inputs, targets), shape = batch, batch[0]["input_ids"].shape

        def resized(tensor: Any, value: int) -> Any:
            is_text = isinstance(tensor, Tensor) and tensor.shape == shape
            return F.pad(tensor, (0, width - shape[1]), value=value) if is_text else tensor

        values = {"input_ids": self.token, "labels": self.ignored}
        return {name: resized(inputs[name], values.get(name, 0)) for name in inputs}, resized(targets, self.ignored)

    @classmethod
    def if_neutral(cls, reference: Sequential, weights: Weights, batch: Any) -> "TextPadding | None":
        """Returns the padding, if it changes neither this batch's loss nor its gradients."""
        replica, objective = reference.replica, reference.objective
        if not (isinstance(batch[0], Mapping) and getattr(batch[0].get("input_ids"), "ndim", 0) == 2):
            return None
        tokens = (getattr(getattr(layer, "config", None), "pad_token_id", None) for layer in replica.module.modules())
        padding = cls(next((token for token in tokens if token is not None), 0), objective.conventions.ignored)

        def results(batch: Any) -> Tensor:
            replica.reset(weights)
            loss = objective.loss(objective.forward(replica.module.eval(), batch[0]), batch[1]).value
            gradients = torch.autograd.grad(loss, replica.parameters, allow_unused=True)
            return torch.cat([replica.flatten(Role.TRAINED, gradients), loss.detach()[None]])

        is_neutral = False
        with suppress_unless_out_of_memory():
            width = batch[0]["input_ids"].shape[1]
            cut = padding._resized(batch, width - width // 4)  # the model may take no longer batch than this one
            expected, actual = results(cut), results(padding._resized(cut, max(width, 4)))
            pairs = zip(actual.tensor_split([-1]), expected.tensor_split([-1]), strict=True)
            is_neutral = all((one - other).norm() <= 1e-4 * other.norm() for one, other in pairs)
        replica.invalidate_frozen()
        return padding if is_neutral else None
