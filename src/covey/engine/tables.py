"""Embedding tables, of which a client touches only a few rows."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from covey.core import Layout, Role
from covey.core.memory import empty_vector

_MIN_ROWS = 1000


def large_tables(module: nn.Module) -> dict[str, nn.Embedding]:
    return {
        name: layer
        for name, layer in module.named_modules()
        if type(layer) is nn.Embedding and layer.num_embeddings >= _MIN_ROWS and layer.weight.requires_grad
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
