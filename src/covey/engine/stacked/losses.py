"""Each client's own loss from a joint forward pass. A pooled loss would be wrong with class weights or a sum."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from covey.core.tree import leaves, map_leaves
from covey.engine.objective import IGNORED, Objective


class Losses(NamedTuple):
    """Client i's loss is the sum of the terms that it owns, each times its factor."""

    terms: Tensor
    owners: NDArray[np.int64]
    factors: NDArray[np.float64]

    def values(self) -> NDArray[Any]:
        return np.bincount(self.owners, self.terms.numpy(force=True).ravel() * self.factors)

    def gradients(
        self, tensors: Sequence[Tensor], scales: NDArray[np.float64] | None = None
    ) -> Sequence[Tensor | None]:
        """The gradients of the sum of the clients' losses, each times its scale."""
        factors = self.factors if scales is None else self.factors * scales[self.owners]
        incoming = torch.from_numpy(factors.reshape(self.terms.shape)).to(self.terms)
        return torch.autograd.grad(self.terms, tensors, incoming, allow_unused=True)


def separate_losses(objective: Objective, outputs: Sequence[Any], targets: Sequence[Any]) -> Losses:
    terms = torch.stack([objective.loss(*pair) for pair in zip(outputs, targets, strict=True)])
    return Losses(terms, np.arange(len(terms)), np.ones(len(terms)))


def joined_losses(
    objective: Objective, output: Any, targets: Sequence[Any], widths: list[int], lengths: list[int]
) -> Losses:
    """Client i has the next `widths[i]` rows of `output`, of which the first `lengths[i]` are real."""
    if objective.is_plain_cross_entropy and isinstance(output, Tensor) and targets[0].dtype is torch.int64:
        return _cross_entropies(output, targets, widths, lengths)
    pieces = {id(leaf): leaf.split(widths) for leaf in leaves(output)}

    def own(client: int) -> Any:
        return map_leaves(lambda leaf: pieces[id(leaf)][client][: lengths[client]], output)

    return separate_losses(objective, [own(client) for client in range(len(widths))], targets)


def _cross_entropies(output: Tensor, targets: Sequence[Tensor], widths: list[int], lengths: list[int]) -> Losses:
    """The default loss in one call: a client's loss is the mean over its targets that are not ignored."""
    pieces = []
    for target, width, length in zip(targets, widths, lengths, strict=True):
        pieces.append(target)
        if length < width:
            pieces.append(target.new_full((width - length, *target.shape[1:]), IGNORED))
    joined = torch.cat(pieces)
    counted = joined.numpy(force=True).ravel() != IGNORED
    owners = np.arange(len(widths)).repeat(widths).repeat(len(counted) // sum(widths))
    counts = np.bincount(owners, counted)
    factors = 1 / np.where(counts, counts, np.nan)  # the mean of nothing is NaN, as in torch, and has no gradient
    return Losses(F.cross_entropy(output, joined, reduction="none"), owners, factors[owners])
