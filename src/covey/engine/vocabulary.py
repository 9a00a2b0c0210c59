"""Savings on the layers that have a row for each word or item: the embedding tables, and the output layer."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from covey.core import Layout, Role
from covey.core.memory import empty_vector
from covey.engine.logits import defer_logits

MIN_WORDS = 1000


@dataclass(frozen=True)
class VocabularyLayers:
    """The names of the layers on which the savings apply."""

    head: str | None = None
    """Its logits are deferred."""
    tables: tuple[str, ...] = ()
    """Their gradients are sparse, so that a step touches only the rows that it has read."""

    def apply(self, module: nn.Module) -> None:
        layers: dict[str, Any] = dict(module.named_modules())
        if self.head is not None:
            defer_logits(layers[self.head])
        for name in self.tables:
            layers[name].sparse = True


def widest_head(module: nn.Module) -> str | None:
    """Returns the name of the widest linear layer, if it is wide enough to score a vocabulary."""
    layers = [(name, layer) for name, layer in module.named_modules() if type(layer) is nn.Linear]
    wide = [
        (layer.out_features, index) for index, (_, layer) in enumerate(layers) if layer.out_features > layer.in_features
    ]
    return layers[max(wide)[1]][0] if wide and max(wide)[0] >= MIN_WORDS else None


def large_tables(module: nn.Module) -> dict[str, nn.Embedding]:
    return {
        name: layer
        for name, layer in module.named_modules()
        if type(layer) is nn.Embedding and layer.num_embeddings >= MIN_WORDS and layer.weight.requires_grad
    }


class Span(NamedTuple):
    """Where a table lies in an update."""

    start: int
    rows: int
    width: int

    @property
    def end(self) -> int:
        return self.start + self.rows * self.width

    def of(self, vector: Tensor) -> Tensor:
        return vector[self.start : self.end].view(self.rows, self.width)


def table_spans(module: nn.Module, layout: Layout) -> list[Span]:
    tables, slots = {id(layer.weight) for layer in large_tables(module).values()}, layout[Role.TRAINED]
    starts = accumulate((slot.size for slot in slots), initial=0)
    return [
        Span(start, *slot.shape) for slot, start in zip(slots, starts, strict=False) if id(slot.of(module)) in tables
    ]


@dataclass(frozen=True)
class WithoutZeroRows:
    """Is pickled without the rows of its tables that are zero, and unpickled as the whole vector."""

    vector: Tensor
    spans: Sequence[Span]

    def __reduce__(self) -> tuple[Any, ...]:
        tables = [span.of(self.vector) for span in self.spans]
        touched = [table.view(torch.int32).any(1).nonzero()[:, 0] for table in tables]  # by their bits, as -0 is not 0
        saved = sum((span.rows - len(rows)) * span.width for span, rows in zip(self.spans, touched, strict=True))
        if saved < len(self.vector) / 5:  # too little to pay for copying the rest again
            return _restored, ([self.vector], [], [], [])
        ends = [0, *(span.end for span in self.spans)]
        starts = [*(span.start for span in self.spans), len(self.vector)]
        between = [self.vector[end:start] for end, start in zip(ends, starts, strict=True)]
        values = [table[rows] for table, rows in zip(tables, touched, strict=True)]
        return _restored, (between, self.spans, touched, values)


def _restored(between: list[Tensor], spans: Sequence[Span], touched: list[Tensor], values: list[Tensor]) -> Tensor:
    if not spans:
        return between[0]
    vector = empty_vector(spans[-1].end + len(between[-1]), values[0].dtype)
    ends = [0, *(span.end for span in spans)]
    for end, piece in zip(ends, between, strict=True):
        vector[end : end + len(piece)] = piece
    for span, rows, given in zip(spans, touched, values, strict=True):
        span.of(vector).zero_()[rows] = given
    return vector
