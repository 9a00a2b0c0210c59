"""Adds up the gradients of single examples, each clipped by its norm.

No example may change another's gradient. So the model either runs on one example at a time, or under vmap, which keeps
them apart by construction. There each example is a client of the stacked engine, with a batch of one.
"""

import math
import warnings
from collections.abc import Callable, Iterator, Sequence, Set
from itertools import groupby
from operator import itemgetter
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from covey.core import Batch, Slot
from covey.core.kernels.products import add_product, matmul
from covey.core.memory import is_out_of_memory
from covey.core.metrics import IGNORED
from covey.core.tree import leaves, map_leaves, map_tensors, take_rows
from covey.engine.objective import Objective
from covey.engine.replica import Replica
from covey.engine.stacked.batching import for_each_client
from covey.engine.stacked.calls import CallPlan
from covey.engine.stacked.draws import Draws
from covey.engine.stacked.interception import Interception

_COPIED_VALUES, _MAX_EXAMPLES = 2**24, 256
"""The limits of one pass under vmap: the values in its examples' gradients that are not factored, and its examples."""
_ROUNDING = 2**-20
"""The relative margin that is added to a norm, so that rounding cannot take a clipped gradient past the clip."""


class _SharedWeight:
    """A linear layer's weight. An example's gradient is G^T A, and is never formed if its norm is cheaper without."""

    def __init__(self, weight: Tensor) -> None:
        self._weight, self.pending = weight, list[tuple[Tensor, Tensor]]()

    def forward(self, inputs: Tensor, clients: slice) -> Tensor:
        return matmul(inputs, self._weight.T).detach()  # not a view, which the model could not change in place

    def backward(self, gradients: Tensor, clients: slice) -> Tensor:
        return gradients @ self._weight

    def norms(self) -> Tensor:
        """Returns each example's norm in float64. It errs upwards by as much as its terms could cancel in float32."""
        if len(self.pending) > 1:
            self.pending = [(torch.cat([a for a, _ in self.pending], 1), torch.cat([g for _, g in self.pending], 1))]
        [(inputs, gradients)] = self.pending
        if (rows := inputs.shape[1]) == 1:
            return _norms(inputs, (1, 2)).mul_(_norms(gradients, (1, 2)))
        uncancelled = (_norms(inputs, 2) * _norms(gradients, 2)).sum(1)
        if rows * sum(self._weight.shape) > self._weight.numel():
            exact = torch.stack([_norms(g.T @ a, None) for a, g in zip(inputs, gradients, strict=True)])
        else:
            inputs, gradients = inputs.double(), gradients.double()
            exact = ((inputs @ inputs.mT) * (gradients @ gradients.mT)).sum((1, 2)).clamp(min=0).sqrt()
        return exact + _ROUNDING * uncancelled

    def add_to(self, total: Tensor, factors: Tensor) -> None:
        [(inputs, gradients)] = self.pending
        scaled = (gradients * factors[:, None, None]).flatten(0, 1)
        add_product(total, scaled.T.to(total), inputs.flatten(0, 1).to(total))


class ClippedGradients:
    def __init__(self, replica: Replica, objective: Objective, clip: float, factored: Set[str] | None) -> None:
        """If `factored` is None it takes one example at a time, and otherwise a batch at a time under vmap."""
        self._replica, self._objective, self._clip = replica, objective, clip
        self._parameters = {slot: replica.tensors[slot] for slot in replica.layout.stepped}
        self._layers = {
            slot: _SharedWeight(tensor.detach())
            for slot, tensor in self._parameters.items()
            if slot.name in (factored or ())
        }
        copied = sum(slot.size for slot in self._parameters if slot not in self._layers)
        self._at_once = 1 if factored is None else max(1, min(_MAX_EXAMPLES, _COPIED_VALUES // max(1, copied)))
        self._interception = Interception(self._layers, replica, CallPlan(), Draws([], replica.device, False))
        self.loss_total = self.loss_divisor = 0.0
        """The loss of all the examples so far, without noise."""
        self.errors: list[Exception] = []

    def add(self, batches: Sequence[Batch], totals: Sequence[Tensor]) -> None:
        """Adds the clipped gradients of these batches' examples to the totals, one for each parameter."""
        by_slot = dict(zip(self._parameters, totals, strict=True))
        values = [(parameter.data, parameter.data.clone()) for parameter in self._parameters.values()]

        def attempt(work: Callable[..., None], *arguments: Any) -> Exception | None:
            error = tolerated(lambda: work(*arguments, by_slot))
            for data, value in values:  # undo any write of the forward pass, which would bypass the noise
                data.copy_(value)
            return error

        for batch, count in self._pieces(batches):
            if count == 1 or attempt(self.add_together, batch, count):
                examples = (take_rows(batch, slice(at, at + 1)) for at in range(count)) if count > 1 else [batch]
                self.errors += filter(None, (attempt(self.add_one, example) for example in examples))

    def add_one(self, example: Batch, totals: dict[Slot, Tensor]) -> None:
        """Adds one example's clipped gradient. A non-finite one is skipped, since a NaN would reveal the example."""
        loss = self._loss(self._objective.forward(self._replica.module, example[0]), example[1])
        if loss is None or not loss[0].requires_grad:
            return
        kept = [parameter.grad for parameter in self._parameters.values()]
        for parameter in self._parameters.values():
            parameter.grad = None
        try:
            loss[0].backward()  # `autograd.grad` would miss what lies behind a reentrant checkpoint
            gradients = {slot: p.grad.to_dense() for slot, p in self._parameters.items() if p.grad is not None}
        finally:
            for parameter, gradient in zip(self._parameters.values(), kept, strict=True):
                parameter.grad = gradient
        self._count(*loss[1:])
        norm = math.hypot(*(float(_norms(gradient, None)) for gradient in gradients.values())) * (1 + _ROUNDING)
        for slot, gradient in gradients.items() if 0 < norm < math.inf else ():
            totals[slot].add_(gradient, alpha=min(1.0, self._clip / norm))

    def add_together(self, batch: Batch, count: int, totals: dict[Slot, Tensor]) -> None:
        """Takes all the examples in one pass. If that raises, nothing has been added."""
        replica, interception = self._replica, self._interception
        copies = {
            slot: parameter.detach().expand(count, *slot.shape).requires_grad_()
            for slot, parameter in self._parameters.items()
            if slot not in self._layers
        }
        for layer in self._layers.values():
            layer.pending = []

        def forward(inputs: Any, tensors: dict[Slot, Tensor]) -> Any:
            with replica.substituted(tensors | interception.placeholders), interception:
                return self._objective.forward(replica.module, inputs)

        interception.begin(0, [1] * count, 1)
        inputs = map_leaves(lambda leaf: leaf.unsqueeze(1), batch[0])
        try:
            with warnings.catch_warnings(action="ignore"):  # of kernels that vmap runs in a loop
                outputs = for_each_client(forward, count, inputs, copies, randomness="different")
        finally:
            if error := interception.error:
                interception.error = None
                raise error
        loss, *sums = self._losses(outputs, batch[1], count)
        gradients = torch.autograd.grad(loss, [*copies.values(), interception.anchor], allow_unused=True)
        rows = {
            slot: gradient.reshape(count, -1)
            for slot, gradient in zip(copies, gradients, strict=False)
            if gradient is not None
        }
        layers = {slot: layer for slot, layer in self._layers.items() if layer.pending}
        with torch.no_grad():
            by_tensor = [*(layer.norms() for layer in layers.values()), *(_norms(row, 1) for row in rows.values())]
            norms = _norms(torch.stack(by_tensor), 0)
            if not float(norms.max()) < 1e30:  # so that the factors do not underflow either
                raise FloatingPointError
            factors = (self._clip / (1 + _ROUNDING) / norms).clamp_(max=1).to(next(iter(totals.values())).dtype)
            for slot, layer in layers.items():
                layer.add_to(totals[slot], factors)
            for slot, row in rows.items():
                totals[slot].view(-1).addmv_(row.T.to(factors), factors)
        self._count(*sums)

    def _losses(self, outputs: Any, targets: Any, count: int) -> tuple[Tensor, float, float]:
        """Returns the sum of the examples' own losses, and the total and divisor of their pooled loss."""
        are_labels = type(outputs) is type(targets) is Tensor and targets.ndim == 1 and targets.dtype is torch.int64
        if are_labels and outputs.ndim == 3 and self._objective.is_plain_cross_entropy:
            loss = F.cross_entropy(
                outputs[:, 0].float() if outputs.itemsize < 4 else outputs[:, 0], targets, reduction="sum"
            )
            return loss, loss.item(), float((targets != IGNORED).count_nonzero())
        examples = (
            (map_tensors(itemgetter(at), outputs), take_rows(targets, slice(at, at + 1))) for at in range(count)
        )
        losses, totals, divisors = zip(*filter(None, (self._loss(*example) for example in examples)), strict=True)
        return torch.stack(losses).sum(), sum(totals), sum(divisors)

    def _loss(self, output: Any, targets: Any) -> tuple[Tensor, float, float] | None:
        """Returns one example's loss, with its part in the pooled loss; or None if all its targets are ignored."""
        loss = self._objective.loss(output, targets)
        total, divisor = loss.pooled()
        if not divisor:
            return None
        value, is_labelled = loss.value, isinstance(targets, Tensor) and targets.dtype is torch.int64
        if is_labelled and not loss.is_sum and self._objective.has_class_weights:  # which a mean of one divides away
            value = value * (divisor / self._objective.count_targets(targets))
        return value, total, divisor

    def _count(self, total: float, divisor: float) -> None:
        self.loss_total, self.loss_divisor = self.loss_total + total, self.loss_divisor + divisor

    def _pieces(self, batches: Sequence[Batch]) -> Iterator[tuple[Batch, int]]:
        """Joins batches of one shape, and cuts them to what one pass takes. Yields each with its number of examples."""
        if not self._objective.conventions.has_dense_rows:
            yield from ((example, 1) for example in batches)
            return
        for _, alike in groupby(sorted(batches, key=_shapes) if len(batches) > 1 else batches, _shapes):
            first, *others = alike
            joined = map_leaves(lambda *pieces: torch.cat(pieces), first, *others) if others else first
            size = len(next(leaves(joined)))
            for start in range(0, size, self._at_once):
                yield take_rows(joined, slice(start, start + self._at_once)), min(self._at_once, size - start)


def tolerated(work: Callable[[], object]) -> Exception | None:
    """Calls `work` and returns its error, if any. Failing the whole round would reveal that an example was sampled."""
    try:
        work()
    except Exception as error:
        if is_out_of_memory(error) or isinstance(error, torch.AcceleratorError):
            raise
        return error.with_traceback(None)
    return None


def _shapes(batch: Batch) -> str:
    return repr([(leaf.dtype, leaf.shape[1:]) for leaf in leaves(batch)])


def _norms(tensor: Tensor, dim: int | tuple[int, ...] | None) -> Tensor:
    norms: Tensor = torch.linalg.vector_norm(tensor, dim=dim, dtype=torch.float64)
    return norms
