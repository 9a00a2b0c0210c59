"""Metrics to pass as `metrics=`, or to name in a file as "covey.metrics:top5"."""

from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from covey.core import PooledMetric
from covey.core.part import Count
from covey.core.tree import logits_of, outline
from covey.errors import DataError

__all__ = ["MultiLabel", "Perplexity", "top5"]


def top5(output: Tensor, target: Tensor) -> Tensor:
    """Whether the target has one of the five highest scores."""
    scores: Tensor = logits_of(output)
    return (scores.topk(min(5, scores.shape[1]), dim=1).indices == target.unsqueeze(1)).any(1)


class MultiLabel(PooledMetric):
    """`macro_` and `micro_` `precision`, `recall`, `f1` and `average_precision`, of logits and multi-hot targets.

    Micro pools all labels, and macro is the mean over those that some example has. A label is predicted if its logit is
    above 0, and a ratio of nothing is 0. Average precision sums the steps in recall times the precision, over
    2 * `bins` equal steps of the logit from -16 to 16. The rest are exact.
    """

    bins: Count = 256

    def counts(self, output: Tensor, target: Tensor) -> Tensor:
        """Returns sparse counts by label, truth and bin, with the highest scores first."""
        output = logits_of(output)
        if not isinstance(output, Tensor) or output.ndim != 2 or output.shape != getattr(target, "shape", None):
            raise DataError(f"MultiLabel takes logits and targets (examples, labels), not {outline((output, target))}.")
        steps = (output.double().nan_to_num(-torch.inf) * (self.bins / 16)).ceil().clamp(1 - self.bins, self.bins)
        labels = torch.arange(output.shape[1], device=output.device).expand_as(output)
        cells = torch.stack([labels, (target > 0.5).long(), self.bins - steps.long()]).flatten(1).cpu()
        shape = output.shape[1], 2, 2 * self.bins
        return torch.sparse_coo_tensor(cells, torch.ones_like(cells[0]), shape, check_invariants=False)

    def figures(self, counts: Tensor) -> Mapping[str, float]:
        occurring, pooled = counts[counts[:, 1].any(1)], counts.sum(0, keepdim=True)
        return {
            f"{average}_{name}": values.mean().item()
            for average, table in (("macro", occurring), ("micro", pooled))
            for name, values in self._of_each_label(table.double()).items()
        }

    def _of_each_label(self, counts: Tensor) -> dict[str, Tensor]:
        predicted, right = counts.sum(1).cumsum(1), counts[:, 1].cumsum(1)
        precisions, true, zero = right / predicted.clamp(min=1), right[:, -1].clamp(min=1), self.bins - 1
        return {
            "precision": precisions[:, zero],
            "recall": right[:, zero] / true,
            "f1": 2 * right[:, zero] / (predicted[:, zero] + true),
            "average_precision": (counts[:, 1] * precisions).sum(1) / true,
        }


class Perplexity(PooledMetric):
    """`perplexity`: exp of the mean cross-entropy over all tokens that are not `ignored`, pooled and not averaged.

    The targets are the tokens to predict. Only the labels that a causal model from transformers was given are shifted,
    as that model does.
    """

    ignored: int = -100

    def counts(self, output: Any, target: Tensor) -> Tensor:
        """Returns the summed cross-entropy, and the number of tokens."""
        scores = logits_of(output)
        if "CausalLM" in type(output).__name__ and output.loss is not None:
            virtual_tokens = scores.shape[1] - target.shape[1]  # which prompt tuning puts first
            target = F.pad(target, (virtual_tokens - 1, 1), value=self.ignored)
        elif scores.shape[:-1] != target.shape:  # the classes come second
            scores = scores.movedim(1, -1)
        counted = target != self.ignored
        losses = F.cross_entropy(scores[counted].float(), target[counted], reduction="none")
        return torch.stack([losses.double().sum(), counted.sum()])

    def figures(self, counts: Tensor) -> Mapping[str, float]:
        total, tokens = counts
        return {"perplexity": (total / tokens).exp().item()}
