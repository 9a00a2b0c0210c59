import functools
import zlib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch
from pydantic import Field
from torch import Tensor, nn

from covey.core.part import Count
from covey.core.tree import logits_of
from covey.core.types import Loss, Metric
from covey.data import FederatedData
from covey.tasks.layers import like_keras
from covey.tasks.task import Task
from covey.tasks.text import PAD, Vocabulary, as_text


class StackOverflowWord(Task):
    """The next word of a sentence, as in Reddi et al., Adaptive Federated Optimization, 2021: 4,050,748 parameters.

    After padding come the ids of the words, of the buckets for unknown ones, and of the marks for the beginning and
    the end. `accuracy` leaves out padding, as the loss does; the other two also leave out what their names say.
    """

    kind: ClassVar[str] = "stackoverflow-word"
    dataset: ClassVar[str] = "stackoverflow"
    words: Count = 10_000
    buckets: Count = 1
    length: Count = 20
    embedding: Count = 96
    hidden: Count = 670
    layers: Count = 1
    tied: bool = False
    """Whether the embedding serves as the output layer too."""
    word_counts: Path | None = Field(None, exclude=True)
    """By default `stackoverflow.word_count` beside the data, or that of the named dataset."""

    @property
    def _end(self) -> int:
        return self.words + self.buckets + 2

    def prepare(self, data: FederatedData, *, training: bool) -> FederatedData:
        chosen = data.select(self.columns(data, ["tokens"]))
        vocabulary = Vocabulary(self.word_counts, "word_count", self.words, data, warns=training)
        return chosen.map(functools.partial(self._example, vocabulary))

    def _example(self, vocabulary: Vocabulary, batch: dict[str, Any]) -> tuple[Tensor, Tensor]:
        sentences = as_text(batch, "tokens")
        words, owners, ids = vocabulary.look_up(sentences, " ")
        unknown = np.flatnonzero(ids < 0)
        hashes = [zlib.crc32(word.encode()) for word in words.take(unknown).to_pylist()] if self.buckets > 1 else 0
        ids[unknown] = self.words + np.mod(hashes, self.buckets)
        lengths = np.bincount(owners, minlength=len(sentences))
        places = np.arange(len(ids)) - (lengths.cumsum() - lengths)[owners]
        rows = np.full((len(sentences), self.length + 2), PAD)  # the last column takes all that is cut off
        rows[owners, 1 + places.clip(max=self.length)] = 1 + ids
        rows[np.arange(len(rows)), 1 + lengths.clip(max=self.length)] = self._end
        rows[:, 0] = self._end - 1
        return torch.tensor(rows[:, :-2]), torch.tensor(rows[:, 1:-1])

    @property
    def model(self) -> Callable[[], nn.Module]:
        return functools.partial(WordModel, self._end + 1, self.embedding, self.hidden, self.layers, self.tied)

    @property
    def loss(self) -> Loss:
        return nn.CrossEntropyLoss(ignore_index=PAD)

    @property
    def metrics(self) -> Mapping[str, Metric]:
        return {
            "accuracy_no_oov": functools.partial(_accuracy, self.words, self._end),
            "accuracy_no_oov_or_eos": functools.partial(_accuracy, self.words, None),
        }


def _accuracy(words: int, end: int | None, output: Any, target: Tensor) -> Tensor:
    counted = ((target != PAD) & (target <= words)) | (target == (end or -1))
    return torch.eq(logits_of(output).argmax(1), target)[counted]


class WordModel(nn.Module):
    """An embedding; LSTMs, each followed by a linear map back to the embedding's size; and a dense layer."""

    def __init__(self, ids: int, embedding: int, hidden: int, layers: int, tied: bool) -> None:
        super().__init__()
        self.embedding = nn.Embedding(ids, embedding)
        self.lstms = nn.ModuleList(nn.LSTM(embedding, hidden, batch_first=True) for _ in range(layers))
        self.projections = nn.ModuleList(nn.Linear(hidden, embedding) for _ in range(layers))
        self.output = nn.Linear(embedding, ids, bias=not tied)
        if tied:
            self.output.weight = self.embedding.weight
        like_keras(self)

    def forward(self, ids: Tensor) -> Tensor:
        """Returns logits of shape (examples, words, positions), as torch's losses expect."""
        states = self.embedding(ids)
        for lstm, projection in zip(self.lstms, self.projections, strict=True):
            states = projection(lstm(states)[0])
        scores: Tensor = self.output(states)
        return scores.mT
