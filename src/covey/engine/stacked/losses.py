"""Each client's own loss from a joint forward pass. A pooled loss would be wrong with class weights or a sum."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from covey.core.tree import leaves, map_leaves
from covey.engine.objective import IGNORED, Objective


def client_losses(
    objective: Objective, output: Any, targets: Sequence[Any], widths: list[int], lengths: list[int]
) -> Tensor:
    """One loss per client. Client i has the next `widths[i]` rows of `output`; the first `lengths[i]` are real."""
    if objective.is_plain_cross_entropy and isinstance(output, Tensor) and targets[0].dtype is torch.int64:
        return _cross_entropies(output, targets, widths, lengths)
    pieces = {id(leaf): leaf.split(widths) for leaf in leaves(output)}

    def own(client: int) -> Any:
        return map_leaves(lambda leaf: pieces[id(leaf)][client][: lengths[client]], output)

    return torch.stack([objective.loss(own(client), target) for client, target in enumerate(targets)])


def _cross_entropies(output: Tensor, targets: Sequence[Tensor], widths: list[int], lengths: list[int]) -> Tensor:
    """The same for the default loss, in one call."""
    pieces = []
    for target, width, length in zip(targets, widths, lengths, strict=True):
        pieces.append(target)
        if length < width:
            pieces.append(target.new_full((width - length, *target.shape[1:]), IGNORED))
    joined = torch.cat(pieces)
    each, counted = F.cross_entropy(output, joined, reduction="none"), joined != IGNORED
    if len(set(widths)) == 1:
        return each.view(len(widths), -1).sum(1) / counted.view(len(widths), -1).sum(1)
    owners = torch.arange(len(widths)).repeat_interleave(torch.tensor(widths) * each[0].numel())
    totals, counts = (
        each.new_zeros(len(widths)).index_add(0, owners, part.flatten().to(each)) for part in (each, counted)
    )
    return totals / counts
