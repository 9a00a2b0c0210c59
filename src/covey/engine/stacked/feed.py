"""Concatenates several clients' batches into one batch per step."""

from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from functools import partial
from itertools import accumulate, groupby, pairwise, zip_longest
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from covey.core.stopwatch import stage
from covey.core.tree import has_dense_rows, map_leaves, take_rows, tensors_of
from covey.engine.job import ClientTask
from covey.engine.stacked.draws import Draws
from covey.engine.stacked.obstacles import Unstackable
from covey.engine.stacked.padding import TextPadding

SHAPES_DIFFER = "its batches differ in shape, which padding to a fixed length would avoid"


class Step(NamedTuple):
    """Client i has the next `widths[i]` rows. The first `lengths[i]` are real, and the rest are padding."""

    inputs: Any
    targets: Any
    widths: list[int]
    lengths: list[int]

    def real_rows(self) -> list[slice]:
        starts = accumulate(self.widths, initial=0)
        return [slice(start, start + length) for start, length in zip(starts, self.lengths, strict=False)]


def lockstep_groups(tasks: Sequence[ClientTask], *, may_differ: bool) -> Iterator[list[ClientTask]]:
    """Yields each empty client alone, and then the others by most steps first: together, or by their batch lengths."""
    yield from ([task] for task in tasks if not task.size)
    ordered = sorted((t for t in tasks if t.size), key=lambda t: (len(t.lengths), t.lengths), reverse=True)
    yield from (list(group) for _, group in groupby(ordered, lambda task: may_differ or task.lengths))


def batch_lengths(tasks: Sequence[ClientTask]) -> NDArray[Any]:
    """Returns the batch lengths by step and client, with 0 for a client that has finished."""
    return np.array(list(zip_longest(*(task.lengths for task in tasks), fillvalue=0)))


def batch_starts(lengths: NDArray[Any]) -> NDArray[Any]:
    """Returns where each of those batches begins, among the clients' rows laid end to end."""
    return np.asarray(lengths.T.cumsum().reshape(lengths.T.shape).T - lengths)


def steps(
    tasks: Sequence[ClientTask], draws: Draws | None = None, *, padded: bool, texts: TextPadding | None = None
) -> Iterator[Step]:
    """Yields each step's batch. `tasks` are sorted by most steps first, so the active clients are always a prefix."""
    lengths = batch_lengths(tasks)
    widths = (lengths > 0) * lengths.max(1, keepdims=True) if padded else lengths
    are_plain = all(task.reader and task.reader.serves(task.client, sum(task.lengths)) for task in tasks)
    read = _gathered if are_plain and not texts else partial(_joined, draws=draws, texts=texts)
    shapes = zip(widths.tolist(), lengths.tolist(), np.count_nonzero(lengths, 1).tolist(), strict=True)
    for batch, (step_widths, step_lengths, active) in zip(read(tasks, widths, lengths), shapes, strict=True):
        yield Step(batch[0], batch[1], step_widths[:active], step_lengths[:active])


def _gathered(tasks: Sequence[ClientTask], widths: NDArray[Any], lengths: NDArray[Any]) -> list[Any]:
    """Reads all steps' rows at once, since a read costs more than a small client's arithmetic."""
    assert tasks[0].reader
    with stage("data"):
        rows = np.concatenate([task.rows() for task in tasks])
        batch = tasks[0].reader.take(rows[_padded_indices(batch_starts(lengths), widths, lengths)])
    return [take_rows(batch, slice(*bounds)) for bounds in pairwise([0, *widths.sum(1).cumsum().tolist()])]


def _joined(
    tasks: Sequence[ClientTask],
    widths: NDArray[Any],
    lengths: NDArray[Any],
    draws: Draws | None,
    texts: TextPadding | None,
) -> Iterator[Any]:
    streams = [iter(task.batches()) for task in tasks]

    def next_batch(client: int) -> Any:
        with draws.of(client) if draws else nullcontext():
            return next(streams[client])

    for padded, real in zip(widths, lengths, strict=True):
        batches = list(map(next_batch, range(np.count_nonzero(real))))
        if not all(map(has_dense_rows, batches, real.tolist())):
            raise Unstackable("the data's map changes the number of examples in a batch")
        require_one_shape(batches := texts.to_longest(batches) if texts else batches)
        batch = map_leaves(lambda *leaves: torch.cat(leaves), *batches)
        if (padded != real).any():
            indices = torch.from_numpy(_padded_indices(real.cumsum() - real, padded, real))
            batch = map_leaves(lambda leaf: leaf.index_select(0, indices.to(leaf.device)), batch)  # noqa: B023 (called at once)
        yield batch


def require_one_shape(batches: Sequence[Any]) -> None:
    if len({tuple(tensor.shape[1:] for tensor in tensors_of(batch)) for batch in batches}) > 1:
        raise Unstackable(SHAPES_DIFFER)


def _padded_indices(starts: NDArray[Any], widths: NDArray[Any], lengths: NDArray[Any]) -> NDArray[Any]:
    """Returns each batch's row indices from its start on, padded to its width with its first row."""
    counts = widths.ravel()
    offsets = np.arange(counts.sum()) - (counts.cumsum() - counts).repeat(counts)
    return np.asarray(starts.ravel().repeat(counts) + offsets * (offsets < lengths.ravel().repeat(counts)))
