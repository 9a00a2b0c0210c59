"""A linear layer's weight for each client of a stack, whose gradient is never materialized.

A step's gradient is G^T A, where A holds the rows that the client feeds to the layer, and G the gradients of the output
rows. SGD is linear in its gradients, also with momentum, decay, a proximal term and a correction D. So after t steps

    the client's weight = kept[t] * W - drift[t] * D - sum over the steps s < t of response[t - s] * G_s^T A_s,

where W is shared, and the scalars depend only on the settings. The layer's output is then one large product with W for
all clients, and a small one with the factors for each. Once these outgrow the matrix, they are multiplied out.

A client that starts from a weight V of its own has the same form, with D = W - V and drift[0] = 1.
"""

import functools
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from covey.core import SGDSettings
from covey.core.kernels.products import add_product, correct, dots, matmul
from covey.engine.stacked.copies import Copies, first, repeated

_NORM_SLACK = 16
"""In units of rounding, what is added to a squared norm that comes from factors, whose terms may cancel."""


class _Scalars(NamedTuple):
    kept: NDArray[np.float64]
    response: NDArray[np.float64]
    drift: NDArray[np.float64]


@functools.lru_cache(8)
def _scalars(sgd: SGDSettings, steps: int, is_offset: bool) -> tuple[_Scalars, _Scalars]:
    """Returns the scalars of the weight and of the velocity, by running SGD on W, one gradient and D in turn."""
    start, impulse, correction = torch.diag(torch.tensor([1.0, -1.0, -1.0], dtype=torch.float64))
    weights, velocities = torch.zeros(2, steps + 1, 3, dtype=torch.float64)
    weights[0], velocity = start - correction * is_offset, None
    for step in range(1, steps + 1):
        weight = weights[step].copy_(weights[step - 1])
        if (velocity := sgd.step(weight, impulse * (step == 1), velocity, start)) is not None:
            velocities[step] = velocity
        weight.sub_(correction, alpha=0 if is_offset else sgd.lr)
    return _Scalars(*weights.numpy().T), _Scalars(*velocities.numpy().T)


class LinearWeight(Protocol):
    """A weight that `linear` can apply."""

    pending: list[tuple[Tensor, Tensor]]

    def forward(self, inputs: Tensor, clients: slice) -> Tensor: ...

    def backward(self, gradients: Tensor, clients: slice) -> Tensor: ...


class Factored:
    """Has the methods of `Copies`, and the layer's forward and backward pass."""

    def __init__(
        self,
        start: Tensor,
        clients: int,
        steps: int,
        sgd: SGDSettings,
        corrections: Tensor | None,
        *,
        is_offset: bool = False,
    ) -> None:
        """`corrections` has each client's D. If it `is_offset`, it moves the start and not each step."""
        self.start, self._sgd, self._steps, self._corrections = start, sgd, steps, corrections
        self._is_offset = is_offset
        # Beyond this many rows, reading the factors costs more than reading and writing a matrix per client.
        self._max_rows = start.numel() // sum(start.shape)
        rounded_steps = 2 ** min(steps, self._max_rows + 1).bit_length()  # few sizes, which stay cached
        self._weight, self._velocity = _scalars(sgd, rounded_steps, is_offset)
        self._inputs = start.new_empty(clients, 0, start.shape[1])
        self._gradients = start.new_empty(clients, 0, start.shape[0])
        self._step_of_row: list[int] = []
        self._rows, self._taken = [0] * clients, [0] * clients
        """How many rows each client has in the factors, and from how many steps."""
        self._responses = start.new_empty(0)
        """The scalar of each row of an active client."""
        self._dense: Copies | None = None
        """The weights of the leading clients, once their factors are multiplied out."""
        self._apart: dict[int, Tensor] = {}
        """The multiplied-out updates of the clients whose factors are too ill-conditioned to clip or to add."""
        self.pending: list[tuple[Tensor, Tensor]] = []
        """This step's inputs and output gradients, for each use of the layer that the loss has reached."""

    def forward(self, inputs: Tensor, clients: slice) -> Tensor:
        if self._dense:
            return dots(inputs, self._dense.values[clients])
        outputs = self._product(inputs, self.start.T, self._inputs, self._gradients, clients)
        if self._corrections is not None and (drift := self._weight.drift[self._taken[0]]):
            outputs.sub_(dots(inputs, self._corrections[clients]), alpha=drift)
        return outputs

    def backward(self, gradients: Tensor, clients: slice) -> Tensor:
        if self._dense:
            return matmul(gradients, self._dense.values[clients])
        outgoing = self._product(gradients, self.start, self._gradients, self._inputs, clients)
        if self._corrections is not None and (drift := self._weight.drift[self._taken[0]]):
            add_product(outgoing, gradients, self._corrections[clients], -drift)
        return outgoing

    def squared_gradient_norms(self) -> Tensor | float:
        return self._squared_norms(*self._joined_pending()) if self.pending else 0.0

    def step(self, active: int, clip_factors: Tensor | None) -> None:
        """Under any but plain SGD, the loss must have reached the layer."""
        if not self.pending:
            return
        inputs, gradients = self._joined_pending()
        self.pending = []
        if clip_factors is not None:
            gradients = gradients * clip_factors[:, None, None]
        if not self._dense:
            self._append(inputs, gradients)
        elif self._sgd.moves_without_gradient:
            self._dense.gradients = matmul(gradients.mT, inputs)
            self._dense.step(active, None)
        else:
            add_product(first(self._dense.values, active), gradients.mT, inputs, -self._sgd.lr)

    def begin_step(self, active: int) -> None:
        """Multiplies the active clients' factors out, if they have outgrown the matrix."""
        rows, taken = self._rows[0], self._taken[0]
        if rows <= self._max_rows:
            return
        inputs, gradients = self._inputs[:active, :rows], self._gradients[:active, :rows]

        def matrices(scalars: _Scalars) -> Tensor:
            scaled = gradients * self._tensor(scalars.response[taken - np.array(self._step_of_row)])[:, None]
            values = add_product(repeated(self.start * scalars.kept[taken], active), scaled.mT, inputs, -1)
            if self._corrections is not None:
                values.sub_(self._corrections[:active], alpha=scalars.drift[taken])
            return values

        corrections = None if self._is_offset else self._corrections
        self._dense = Copies(self.start, matrices(self._weight), self._sgd, corrections)
        if self._sgd.momentum:
            self._dense.velocities = matrices(self._velocity)
        self._rows[:active] = self._taken[:active] = [0] * active

    def write_delta(self, client: int, out: Tensor) -> None:
        if self._dense and client < len(self._dense.values):
            return self._dense.write_delta(client, out)
        rows, taken = self._rows[client], self._taken[client]
        responses = self._tensor(self._weight.response[taken - np.array(self._step_of_row[:rows], int)])
        gradients = self._gradients[client, :rows] * responses[:, None]
        add_product(out, gradients.T, self._inputs[client, :rows], replaces=True)
        if lost := 1 - self._weight.kept[taken]:
            out.add_(self.start, alpha=lost)
        if self._corrections is not None:
            out.add_(self._corrections[client], alpha=self._weight.drift[taken])
        return None

    def value(self, client: int) -> Tensor:
        self.write_delta(client, delta := torch.empty_like(self.start))
        return torch.sub(self.start, delta, out=delta)

    def weighted_delta(self, shares: Tensor) -> Tensor:
        """For all the factored clients together this is a single product."""
        assert self._corrections is None
        apart = [shares[client] * delta for client, delta in self._apart.items()]
        if apart:
            shares = shares.index_fill(0, torch.tensor(list(self._apart), device=shares.device), 0)
        scales, capacity = self._final_responses() * shares[:, None], self._inputs.shape[1]
        gradients, inputs, scales = (tensor.flatten(0, 1) for tensor in (self._gradients, self._inputs, scales))
        if min(self._rows) < capacity:  # unequal clients leave gaps
            used = torch.from_numpy(np.flatnonzero(np.arange(capacity) < np.array(self._rows)[:, None]))
            gradients, inputs, scales = (
                each.index_select(0, used.to(each.device)) for each in (gradients, inputs, scales)
            )
        delta = matmul((gradients * scales[:, None]).T, inputs)
        if (lost := 1 - self._weight.kept[self._taken]).any():
            delta.addcmul_(self.start, shares @ self._tensor(lost))
        if self._dense:
            delta += self._dense.weighted_delta(shares[: len(self._dense.values)])
        return sum(apart, delta)

    def squared_norms(self) -> Tensor:
        """Errs upwards, so that clipping by it keeps within the bound.

        A client whose terms cancel or underflow is multiplied out, and stays out of the product of `weighted_delta`.
        There the rounding of its large terms would erase the other clients' small ones.
        """
        assert self._corrections is None
        rows = max(self._rows)
        inputs, gradients = self._inputs[:, :rows], self._gradients[:, :rows]
        for client, used in enumerate(self._rows):
            if used < rows:  # the gap holds any bytes
                inputs[client, used:], gradients[client, used:] = 0, 0
        gradients = gradients * self._final_responses()[:, :rows, None]
        squares: Tensor = self._squared_norms(inputs, gradients).double()
        limits = torch.finfo(inputs.dtype)
        lengths = [torch.linalg.vector_norm(factor, dim=2, dtype=torch.float64) for factor in (inputs, gradients)]
        uncancelled = (lengths[0] * lengths[1]).sum(1)
        underflow = (
            limits.tiny * self.start.numel() * (1 + (lengths[0] + lengths[1]).sum(1).square()) * (uncancelled > 0)
        )
        if (lost := torch.from_numpy(1 - self._weight.kept[self._taken]).to(inputs.device)).any():
            overlaps = (matmul(inputs, self.start.T) * gradients).sum((1, 2), dtype=torch.float64)
            shrinkage = lost * torch.linalg.vector_norm(self.start, dtype=torch.float64)
            squares, uncancelled = squares + 2 * lost * overlaps + shrinkage.square(), uncancelled + shrinkage.abs()
        slack = _NORM_SLACK * limits.eps * uncancelled.square() + underflow
        is_sound, squares = (slack <= squares / 1000) & squares.isfinite(), squares + slack
        for client in (~is_sound).nonzero()[:, 0].tolist():
            self.write_delta(client, self._apart.setdefault(client, torch.empty_like(self.start)))
            squares[client] = torch.linalg.vector_norm(self._apart[client], dtype=torch.float64).square()
        if self._dense:
            squares[: len(self._dense.values)] = self._dense.squared_norms()
        return squares

    def _squared_norms(self, inputs: Tensor, gradients: Tensor) -> Tensor:
        """Returns each client's |G^T A|^2, which is the sum of (A A^T) * (G G^T)."""
        if inputs.shape[1] > self._max_rows:
            return matmul(gradients.mT, inputs).square_().sum((1, 2))
        return dots(inputs, inputs).mul_(dots(gradients, gradients)).sum((1, 2)).clamp_(min=0)

    def _product(self, vectors: Tensor, shared: Tensor, left: Tensor, right: Tensor, clients: slice) -> Tensor:
        product = matmul(vectors, shared).detach()  # not a view, which the model could not change in place
        if rows := self._rows[0]:
            left, right = _rows(left, clients, 0, rows), _rows(right, clients, 0, rows)
            correct(product, self._weight.kept[self._taken[0]], vectors, left, self._responses, right)
        return product

    def _joined_pending(self) -> tuple[Tensor, Tensor]:
        if len(self.pending) > 1:
            inputs, gradients = zip(*self.pending, strict=True)
            self.pending = [(torch.cat(inputs, 1), torch.cat(gradients, 1))]
        return self.pending[0]

    def _append(self, inputs: Tensor, gradients: Tensor) -> None:
        (active, width, _), start, taken = inputs.shape, self._rows[0], self._taken[0] + 1
        end = start + width
        if end > self._inputs.shape[1]:
            capacity = max(min(width * self._steps, self._max_rows + width), start + end)
            self._inputs, self._gradients = (_grown(old, start, capacity) for old in (self._inputs, self._gradients))
        _rows(self._inputs, slice(0, active), start, end).copy_(inputs)
        _rows(self._gradients, slice(0, active), start, end).copy_(gradients)
        self._step_of_row += [taken - 1] * width
        self._rows[:active], self._taken[:active] = [end] * active, [taken] * active
        self._responses = self._tensor(self._weight.response[taken - np.array(self._step_of_row)])

    def _final_responses(self) -> Tensor:
        """Returns the scalar of each client's each row, and zero for the rows that it does not have."""
        steps = np.full(self._inputs.shape[1], self._steps)
        steps[: len(self._step_of_row)] = self._step_of_row
        return self._tensor(self._weight.response[(np.array(self._taken)[:, None] - steps).clip(min=0)])

    def _tensor(self, array: NDArray[np.float64]) -> Tensor:
        return self.start.new_tensor(array)


def _rows(factor: Tensor, clients: slice, start: int, end: int) -> Tensor:
    """Returns `factor[clients, start:end]`, as one view."""
    strides = factor.stride()
    shape = clients.stop - clients.start, end - start, factor.shape[2]
    return factor.as_strided(shape, strides, clients.start * strides[0] + start * strides[1])


def _grown(factor: Tensor, kept: int, capacity: int) -> Tensor:
    larger = factor.new_empty(len(factor), capacity, factor.shape[2])
    if kept:
        larger[:, :kept] = factor[:, :kept]
    return larger


def linear(inputs: Tensor, biases: Tensor | None, weight: LinearWeight, clients: slice, anchor: Tensor) -> Tensor:
    """Applies the layer to (clients, ..., features). Computing the gradient of `anchor` fills `weight.pending`."""
    rows = inputs if inputs.ndim == 3 else inputs.reshape(inputs.shape[0], -1, inputs.shape[-1])
    outputs: Tensor = _Linear.apply(rows, biases, anchor, weight, clients)  # type: ignore[no-untyped-call]
    return outputs if inputs.ndim == 3 else outputs.view(*inputs.shape[:-1], -1)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, rows: Tensor, biases: Tensor | None, anchor: Tensor, weight: LinearWeight, clients: slice
    ) -> Tensor:
        ctx.save_for_backward(rows)
        ctx.weight, ctx.clients = weight, clients
        outputs = weight.forward(rows, clients)
        return outputs if biases is None else outputs.add_(biases.unsqueeze(1))

    @staticmethod
    def backward(ctx: Any, *incoming: Tensor) -> tuple[Tensor | None, Tensor | None, None, None, None]:
        (rows,), (gradients,), (for_rows, for_biases, *_) = ctx.saved_tensors, incoming, ctx.needs_input_grad
        ctx.weight.pending.append((rows, gradients))
        outgoing = ctx.weight.backward(gradients, ctx.clients) if for_rows else None
        return outgoing, gradients.sum(1) if for_biases else None, None, None, None
