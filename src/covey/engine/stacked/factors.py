"""Per-client weights of a linear layer, without a matrix per client.

Under plain SGD a client's weight is W - lr * G^T A, where W is shared, A holds the rows that the client has fed to the
layer, and G the gradients of the rows that came out. Its output is therefore x W^T - lr * (x A^T) G: one large product
for all clients and a small correction for each.
"""

from typing import Any

import torch
from torch import Tensor


def pays(shape: tuple[int, ...], rows: float) -> bool:
    """Whether factors of `rows` rows cost less than a matrix per client, which is read and written at every step."""
    outputs, inputs = shape
    return rows * (inputs + outputs) <= 4 * inputs * outputs


class Factors:
    def __init__(self, shared: Tensor, clients: int, steps: int, lr: float) -> None:
        self.shared, self.lr = shared, lr
        self.anchor = torch.empty(0, requires_grad=True)
        """Asking for this tensor's gradient makes the backward pass visit the layer, and so take its step."""
        self._steps = steps
        self._inputs = shared.new_empty(clients, 0, shared.shape[1])
        self._gradients = shared.new_empty(clients, 0, shared.shape[0])
        self._filled = [0] * clients

    def __call__(self, inputs: Tensor) -> Tensor:
        """The layer's output without its bias, for `inputs` of shape (the first so many clients, ..., features)."""
        rows = inputs.reshape(len(inputs), -1, inputs.shape[-1])
        outputs: Tensor = _Layer.apply(rows, self.anchor, self)  # type: ignore[no-untyped-call]
        return outputs.view(*inputs.shape[:-1], -1)

    def history(self, clients: int) -> tuple[Tensor, Tensor]:
        """A and G of the first `clients` clients, who have all taken every step so far."""
        return self._inputs[:clients, : self._filled[0]], self._gradients[:clients, : self._filled[0]]

    def record(self, inputs: Tensor, gradients: Tensor) -> None:
        clients, rows = inputs.shape[:2]
        start, end = self._filled[0], self._filled[0] + rows
        if end > self._inputs.shape[1]:
            self._inputs, self._gradients = (
                _grown(store, start, max(rows * self._steps, 2 * start + rows))
                for store in (self._inputs, self._gradients)
            )
        self._inputs[:clients, start:end] = inputs
        self._gradients[:clients, start:end] = gradients
        self._filled[:clients] = [end] * clients

    def delta(self, client: int, out: Tensor) -> None:
        """Write one client's x - x_local."""
        rows = self._filled[client]
        torch.mm(self._gradients[client, :rows].T * self.lr, self._inputs[client, :rows], out=out)

    def weighted_delta(self, weights: Tensor, out: Tensor) -> None:
        """Write the weighted sum of all clients' x - x_local, which is a single product."""
        scale = (weights * self.lr).repeat_interleave(torch.tensor(self._filled))
        torch.mm((self._rows(self._gradients) * scale[:, None]).T, self._rows(self._inputs), out=out)

    def _rows(self, store: Tensor) -> Tensor:
        if self._filled[-1] == store.shape[1]:
            return store.flatten(0, 1)
        return torch.cat([own[:rows] for own, rows in zip(store, self._filled, strict=True)])


def _grown(store: Tensor, kept: int, capacity: int) -> Tensor:
    larger = store.new_empty(len(store), capacity, store.shape[2])
    larger[:, :kept] = store[:, :kept]
    return larger


class _Layer(torch.autograd.Function):
    """The factored product. Its backward pass is also its SGD step, since the step only appends to the factors."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, anchor: Tensor, factors: Factors) -> Tensor:
        ctx.save_for_backward(rows)
        ctx.factors = factors
        inputs, gradients = factors.history(len(rows))
        outputs = rows @ factors.shared.T
        return outputs.baddbmm_(rows @ inputs.mT, gradients, alpha=-factors.lr) if inputs.shape[1] else outputs

    @staticmethod
    def backward(ctx: Any, *incoming: Tensor) -> tuple[Tensor | None, None, None]:
        factors, (rows,), (gradient,) = ctx.factors, ctx.saved_tensors, incoming
        outgoing = None
        if ctx.needs_input_grad[0]:
            inputs, gradients = factors.history(len(rows))
            outgoing = gradient @ factors.shared
            if inputs.shape[1]:
                outgoing.baddbmm_(gradient @ gradients.mT, inputs, alpha=-factors.lr)
        factors.record(rows, gradient)
        return outgoing, None, None
