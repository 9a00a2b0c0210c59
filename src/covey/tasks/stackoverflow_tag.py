import functools
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, ClassVar, Literal

import numpy as np
import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor, nn

from covey.core.part import Count
from covey.core.tree import logits_of
from covey.core.types import Loss, Metric
from covey.data import FederatedData
from covey.tasks.layers import MeanPerExample, like_keras
from covey.tasks.task import Task
from covey.tasks.text import Vocabulary, as_text


class StackOverflowTag(Task):
    """A post's tags from the words of a sentence and the title, as in Reddi et al., 2021: 5,000,500 parameters.

    It is logistic regression on the words' frequencies. The loss is the mean over tags of the binary cross-entropy,
    summed over the batch as the published learning rates assume.
    """

    kind: ClassVar[str] = "stackoverflow-tag"
    dataset: ClassVar[str] = "stackoverflow"
    words: Count = 10_000
    tags: Count = 500
    among: Literal["all", "known"] = "all"
    """The words among which a frequency is taken. TensorFlow Federated takes the known ones."""
    word_counts: Path | None = Field(None, exclude=True)
    tag_counts: Path | None = Field(None, exclude=True)
    """By default these two are beside the data, or are those of the named dataset."""

    def prepare(self, data: FederatedData, *, training: bool) -> FederatedData:
        chosen = data.select(self.columns(data, ["tokens", "title", "tags"]))
        words = Vocabulary(self.word_counts, "word_count", self.words, data, warns=training)
        tags = Vocabulary(self.tag_counts, "tag_count", self.tags, data, warns=training)
        return chosen.map(functools.partial(self._example, words, tags))

    def _example(self, words: Vocabulary, tags: Vocabulary, batch: dict[str, Any]) -> tuple[Tensor, Tensor]:
        count = len(batch["tags"])
        looked_up = (words.look_up(as_text(batch, name), " ")[1:] for name in ("tokens", "title"))
        owners, ranks = map(np.concatenate, zip(*looked_up, strict=True))
        totals = np.bincount(owners if self.among == "all" else owners[ranks >= 0])
        inputs, targets = np.zeros((count, self.words), np.float32), np.zeros((count, self.tags), np.float32)
        np.add.at(inputs, (owners[ranks >= 0], ranks[ranks >= 0]), 1 / totals[owners[ranks >= 0]])
        _, owners, ranks = tags.look_up(as_text(batch, "tags"), "|")
        targets[owners[ranks >= 0], ranks[ranks >= 0]] = 1
        return torch.from_numpy(inputs), torch.from_numpy(targets)

    @property
    def model(self) -> Callable[[], nn.Module]:
        return self._regression

    def _regression(self) -> nn.Module:
        return like_keras(nn.Linear(self.words, self.tags))

    @property
    def loss(self) -> Loss:
        return MeanPerExample(F.binary_cross_entropy_with_logits, "sum")

    @property
    def metrics(self) -> Mapping[str, Metric]:
        return {"precision": precision, "recall_at_5": recall_at_5}


def precision(output: Any, target: Tensor) -> Tensor:
    """Returns, for each predicted tag, whether it is a true tag."""
    return target[logits_of(output) > 0]


def recall_at_5(output: Any, target: Tensor) -> Tensor:
    """Returns, for each true tag, whether it has one of the five highest scores."""
    scores = logits_of(output)
    return torch.zeros_like(target).scatter_(1, scores.topk(min(5, scores.shape[1])).indices, 1)[target > 0]
