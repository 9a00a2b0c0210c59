"""Computes each client's loss from a joint forward pass. A pooled loss would be wrong with class weights or a sum."""

import functools
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor
from torch.autograd.graph import _engine_run_backward

from covey.core.metrics import IGNORED, MetricSums
from covey.core.tree import map_tensors, take_rows, tensors_of
from covey.engine.job import ClientTask
from covey.engine.objective import Objective
from covey.engine.stacked.draws import Draws
from covey.engine.stacked.feed import Step


class Losses(NamedTuple):
    """Client i's loss is the sum of the terms that it owns, each times its factor."""

    terms: Tensor
    owners: NDArray[np.int64]
    factors: NDArray[np.float64]
    sums: NDArray[np.float64]
    """Two rows, with each client's total loss and its divisor."""
    used: Sequence[set[int]] = ()
    """After `gradients`, the outputs that each client's loss has used, if the model has several."""

    def gradients(
        self, tensors: Sequence[Tensor], scales: NDArray[np.float64] | None = None, penalty: Tensor | None = None
    ) -> Sequence[Tensor | None]:
        """Returns the gradients of the sum of the clients' losses, each times its scale, plus the penalty."""
        factors = self.factors if scales is None else self.factors * scales[self.owners]
        roots, incoming = [self.terms], [self.terms.new_tensor(factors.reshape(self.terms.shape))]
        if penalty is not None:
            roots, incoming = [*roots, penalty], [*incoming, torch.ones_like(penalty)]
        # This is `torch.autograd.grad` without its checks, which import SymPy and cost as much as a small layer.
        return _engine_run_backward(tuple(roots), tuple(incoming), False, False, tuple(tensors), True, False)


def mean_loss(sums: NDArray[np.float64], tasks: Sequence[ClientTask]) -> MetricSums:
    """Returns the clients' mean losses as a metric, weighted by their sizes."""
    metrics = MetricSums()
    for task, (total, divisor) in zip(tasks, sums.T.tolist(), strict=True):
        if divisor:  # otherwise all of its targets were ignored
            metrics.add("loss", total / divisor * task.size, task.size)
    return metrics


def separate_losses(objective: Objective, outputs: Sequence[Any], step: Step, draws: Draws | None = None) -> Losses:
    losses, used = [], [_watch_uses(output) for output in outputs]
    for client, (output, rows) in enumerate(zip(outputs, step.real_rows(), strict=True)):
        with draws.of(client) if draws else nullcontext():
            losses.append(objective.loss(output, take_rows(step.targets, rows), step.lengths[client]))
    terms, sums = torch.stack([loss.value for loss in losses]), np.array([loss.pooled() for loss in losses]).T
    return Losses(terms, np.arange(len(terms)), np.ones(len(terms)), sums, used)


def joined_losses(objective: Objective, output: Any, step: Step, draws: Draws | None = None) -> Losses:
    """Returns each client's loss, from an `output` with one row for each row of the step."""
    are_labels = isinstance(step.targets, Tensor) and step.targets.dtype is torch.int64
    are_scores = are_labels and type(output) is Tensor and output.shape[:1] + output.shape[2:] == step.targets.shape
    if objective.is_plain_cross_entropy and are_scores:
        return _cross_entropies(output, step)
    pieces = {id(tensor): tensor.split(step.widths) for tensor in tensors_of(output)}

    def client_output(client: int) -> Any:
        return map_tensors(lambda tensor: pieces[id(tensor)][client][: step.lengths[client]], output)

    return separate_losses(objective, [client_output(client) for client in range(len(step.widths))], step, draws)


def _watch_uses(output: Any) -> set[int]:
    """Returns a set, to which the backward pass adds the position of each of the outputs that it goes through."""
    used, differentiable = set[int](), [tensor for tensor in tensors_of(output) if tensor.requires_grad]
    for position, tensor in enumerate(differentiable if len(differentiable) > 1 else []):
        tensor.register_hook(lambda _, position=position: used.add(position))
    return used


def _cross_entropies(output: Tensor, step: Step) -> Losses:
    """Computes the default loss in one call: for each client, the mean over its targets that are not ignored."""
    targets, clients = step.targets, len(step.widths)
    if step.widths != step.lengths:
        is_padding = np.arange(max(step.widths)) >= np.array(step.lengths)[:, None]
        mask = torch.from_numpy(is_padding.reshape(-1, *[1] * (targets.ndim - 1)))
        targets = targets.masked_fill(mask.to(targets.device), IGNORED)
    counted = targets.numpy(force=True).ravel() != IGNORED
    owners = _owners(tuple(step.widths), len(counted) // targets.shape[0])
    terms = F.cross_entropy(output, targets, reduction="none")
    sums = np.array([np.bincount(owners, each, clients) for each in (terms.numpy(force=True).ravel(), counted)], float)
    # The mean of nothing has no gradient, as in torch.
    return Losses(terms, owners, (1 / np.maximum(sums[1], 1))[owners], sums)


@functools.lru_cache(4)
def _owners(widths: tuple[int, ...], terms_per_row: int) -> NDArray[np.int64]:
    return np.arange(len(widths)).repeat(np.multiply(widths, terms_per_row))
