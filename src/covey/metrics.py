"""Metrics to pass as `metrics=`, or to name in a file, as in metrics = ["auroc", "top5"]."""

import math
from abc import abstractmethod
from collections.abc import Mapping
from statistics import fmean
from typing import Any, ClassVar

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from covey.core import PooledMetric
from covey.core.metrics import IGNORED
from covey.core.part import Count
from covey.core.tree import logits_of, outline, sparse_tensor
from covey.errors import DataError

__all__ = ["AUPRC", "AUROC", "R2", "MultiLabel", "Perplexity", "mae", "top5"]


def top5(output: Tensor, target: Tensor) -> Tensor:
    """Whether the target has one of the five highest scores."""
    scores: Tensor = logits_of(output)
    return (scores.topk(min(5, scores.shape[1]), dim=1).indices == target.unsqueeze(1)).any(1)


def mae(output: Tensor, target: Tensor) -> Tensor:
    """A regression's absolute error, whose mean is reported."""
    predictions, targets = _regressed("mae", output, target)
    return (predictions - targets).abs()


class R2(PooledMetric):
    """`r2`: 1 - sum((y - prediction)^2) / sum((y - mean(y))^2). With several targets it is the mean of theirs.

    It is undefined if a target has only one value.
    """

    def counts(self, output: Tensor, target: Tensor) -> Tensor:
        """Returns each target's count, sum, sum of squares and sum of squared errors."""
        predictions, targets = _regressed("R2", output, target)
        terms = [torch.ones_like(targets), targets, targets.square(), (predictions - targets).square()]
        return torch.stack(terms).sum(1)

    def figures(self, counts: Tensor) -> Mapping[str, float]:
        count, total, squares, errors = counts
        variation = squares - total.square() / count
        return {"r2": (1 - errors / variation).where(variation > 1e-13 * squares, math.nan).mean().item()}


def _regressed(metric: str, output: Any, target: Any) -> tuple[Tensor, Tensor]:
    """Returns the predictions and the targets in float64, each as (examples, targets)."""
    output = logits_of(output)
    if not (
        isinstance(output, Tensor) and isinstance(target, Tensor) and output.squeeze().shape == target.squeeze().shape
    ):
        raise DataError(f"{metric} takes one prediction for each target, and not {outline((output, target))}.")
    return output.double().reshape(len(target), -1), target.double().reshape(len(target), -1)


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
        return _sparse_counts(cells, shape, torch.int64)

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


class _Ranking(PooledMetric):
    """A metric of how the scores rank each class's positives above its negatives, from a histogram of those scores."""

    takes_sparse: ClassVar[bool] = True
    name: ClassVar[str]
    bins: Count | None = None
    """For each class. By default 2^21 shared among the classes, and at least 1,024."""

    def counts(self, output: Any, target: Any) -> Tensor:
        """Returns sparse counts by class, bin and truth, with the highest scores first."""
        scores, is_positive, is_counted = self._one_against_rest(logits_of(output), target)
        bins = self.bins or max(2**10, 2**21 // scores.shape[1])
        # asinh keeps small logits finely apart, and still has room for large ones.
        places = (0.5 - scores.nan_to_num(-torch.inf).asinh() / 20) * bins
        classes = torch.arange(scores.shape[1], device=scores.device).expand_as(scores)
        cells = torch.stack([classes, places.clamp(0, bins - 1).long(), is_positive.long()])[:, is_counted].cpu()
        return _sparse_counts(cells, (scores.shape[1], bins, 2), torch.int32)

    def _one_against_rest(self, scores: Any, target: Any) -> tuple[Tensor, Tensor, Tensor]:
        """Returns the log-odds, the truth, and what is not ignored, each as (examples, classes)."""
        if isinstance(scores, Tensor) and isinstance(target, Tensor) and scores.ndim:
            scores = scores.double()
            if scores.numel() == target.numel():
                scores = scores.reshape(len(scores), -1) if scores.ndim <= 2 else scores.movedim(1, -1).flatten(0, -2)
                target = (target.movedim(1, -1) if target.ndim > 2 else target).reshape(scores.shape)
                return scores, target > 0.5, target != IGNORED
            if scores.ndim > 1 and scores[:, 0].numel() == target.numel() and not target.is_floating_point():
                scores, target = scores.movedim(1, -1).flatten(0, -2), target.reshape(-1, 1)
                is_positive = target == torch.arange(scores.shape[1], device=scores.device)
                if scores.shape[1] == 2:
                    return scores[:, 1:] - scores[:, :1], is_positive[:, 1:], target != IGNORED
                logs = scores.log_softmax(1)
                return logs - (-logs.expm1()).log(), is_positive, (target != IGNORED).expand_as(scores)
        raise DataError(
            f"{type(self).__name__} takes scores (examples, classes) with a label each, or a logit for each target of "
            f"0 or 1, and not {outline((scores, target))}."
        )

    def figures(self, counts: Tensor) -> Mapping[str, float]:
        sparse = counts.to_sparse().coalesce()
        (classes, bins, truths), amounts = sparse.indices().numpy(), sparse.values().numpy()
        cells, cell_of = np.unique(classes * counts.shape[1] + bins, return_inverse=True)
        table = np.zeros((len(cells), 2))
        table[cell_of, truths] = amounts
        by_class = np.split(table, np.flatnonzero(np.diff(cells // counts.shape[1])) + 1)
        values = [self._of_class(rows[:, 1], rows[:, 0]) for rows in by_class if rows.any(0).all()]
        return {self.name: fmean(values) if values else math.nan}

    @abstractmethod
    def _of_class(self, positives: NDArray[Any], negatives: NDArray[Any]) -> float:
        """Takes the counts in the class's bins, from the highest score down."""


class AUROC(_Ranking):
    """`auroc`: the chance that a positive example scores above a negative one, with a tie as half.

    It takes one logit, two classes' logits, or more. With more classes or several labels it is the mean over those
    that have both positives and negatives, each against the rest. If none has, it is undefined.
    """

    name: ClassVar[str] = "auroc"

    def _of_class(self, positives: NDArray[Any], negatives: NDArray[Any]) -> float:
        return float(negatives @ (positives.cumsum() - positives / 2) / (positives.sum() * negatives.sum()))


class AUPRC(_Ranking):
    """`auprc`: average precision, the sum of the steps in recall times the precision. Classes count as for `AUROC`."""

    name: ClassVar[str] = "auprc"

    def _of_class(self, positives: NDArray[Any], negatives: NDArray[Any]) -> float:
        return float(positives @ (positives.cumsum() / (positives + negatives).cumsum()) / positives.sum())


class Perplexity(PooledMetric):
    """`perplexity`: exp of the mean cross-entropy over all tokens that are not `ignored`, pooled and not averaged.

    The targets are the tokens to predict. Only the labels that a causal model from transformers was given are shifted,
    as that model does.
    """

    ignored: int = IGNORED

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


def _sparse_counts(cells: Tensor, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """Returns an uncoalesced sparse tensor with a 1 at each of the indices `cells`."""
    return sparse_tensor(cells, torch.ones(cells.shape[1], dtype=dtype), shape, check=False)
