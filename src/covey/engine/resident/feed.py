"""Sends a stack's batches to the device without waiting for it, as mere row numbers if the data is there."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from itertools import pairwise, repeat
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from covey.core import Key
from covey.core.memory import is_out_of_memory
from covey.core.randomness import python_draws
from covey.core.stopwatch import stage
from covey.core.tree import tensors_of
from covey.data import FederatedData
from covey.engine.device import CPU, sent
from covey.engine.job import ClientTask
from covey.engine.objective import Objective
from covey.engine.stacked.draws import Draws
from covey.engine.stacked.feed import batch_lengths, batch_starts, steps
from covey.engine.stacked.obstacles import SharedDraws

_CHUNK_BYTES = 2**26
_SEED_STRIDE = 0x2545F4914F6CDD1D
"""Added to a client's seed at each step. It is odd, and unrelated to the stride between the words of one seed."""


class FixedStep(NamedTuple):
    """One step of the leading clients of a stack. Any of them that has no batch left has a length of zero."""

    table: Sequence[Tensor]
    """The tensors of a batch, whose rows are picked by `rows`."""
    rows: Tensor
    """Of shape (clients, width). Padding repeats a real row."""
    lengths_and_seeds: Tensor


def resident_table(
    data: FederatedData, objective: Objective, row: Sequence[Tensor], device: torch.device
) -> list[Tensor] | None:
    """Returns all the data's rows on the device, given the tensors of one, or None if they differ in shape."""
    total = int(data._ends[-1])
    table = [torch.empty(total, *column.shape[1:], dtype=column.dtype, device=device) for column in row]
    chunk = max(1, _CHUNK_BYTES // sum(column.nbytes for column in row))
    for start in range(0, total, chunk):
        try:
            batch = tensors_of(objective.prepare(data._take(np.arange(start, min(start + chunk, total)), Key(0))))
        except (RuntimeError, TypeError, ValueError) as error:
            if is_out_of_memory(error):
                raise
            return None
        if row_types(batch) != row_types(row):
            return None
        for column, rows in zip(table, batch, strict=True):
            column[start : start + chunk] = rows
    return table


def row_types(batch: Sequence[Tensor]) -> list[tuple[torch.Size, torch.dtype]]:
    return [(column.shape[1:], column.dtype) for column in batch]


def stack_sizes(capacity: int) -> list[int]:
    """Returns the numbers of clients that a step may have, in rising order: all, 3/4, 1/2, 3/8, down to 1/32."""
    return sorted({-(-capacity * share // 64) for share in (64, 48, 32, 24, 16, 12, 8, 6, 4, 3, 2)})


def fixed_steps(
    tasks: Sequence[ClientTask],
    capacity: int,
    width: int | None,
    table: Sequence[Tensor] | None,
    device: torch.device,
    data_draws: bool,
) -> Iterator[FixedStep]:
    """Yields each step of `tasks`, which are sorted by most steps first, with batches padded to `width`, if given.

    Without a resident `table`, the host reads a step's batches while the device is still busy with the one before.
    Unless `data_draws`, the global generators are not seeded per client, and using them raises `SharedDraws`.
    """
    with stage("data"):
        real = batch_lengths(tasks)
        sizes, longest = np.array(stack_sizes(capacity)), real.max(1)
        clients = sizes[sizes.searchsorted(np.count_nonzero(real, 1))]
        step, place = np.nonzero(np.arange(clients[0]) < clients[:, None])
        client = place * (place < len(tasks))
        lengths, offsets = real[step, client] * (client == place), np.arange(width or longest.max())
        offsets = offsets * (offsets < lengths[:, None])
        tables: Iterator[Sequence[Tensor]]
        if table and all(task.reader for task in tasks):
            starts = batch_starts(real)
            firsts = np.where(lengths, starts[step, client], starts[0, client])
            rows, tables = np.concatenate([task.rows() for task in tasks])[firsts[:, None] + offsets], repeat(table)
        else:
            rows = (place * longest[step] * (lengths > 0))[:, None] + offsets
            tables = _streamed(tasks, device, data_draws)
        seeds = np.array([task.key.value % 2**63 for task in tasks])[client] + step * _SEED_STRIDE
        numbers = sent(torch.from_numpy(np.column_stack([lengths, seeds, rows])), device)
    for (start, end), length in zip(pairwise([0, *clients.cumsum().tolist()]), longest.tolist(), strict=True):
        yield FixedStep(next(tables), numbers[start:end, 2 : 2 + (width or length)], numbers[start:end, :2])


def _streamed(tasks: Sequence[ClientTask], device: torch.device, data_draws: bool) -> Iterator[Sequence[Tensor]]:
    draws = Draws([task.key.fold("globals") for task in tasks], CPU, outside_model=data_draws)
    batches = steps(tasks, draws, padded=True)
    for _ in tasks[0].lengths:
        with nullcontext() if data_draws else _without_draws():
            step = next(batches)
        yield [sent(tensor, device) for tensor in tensors_of((step.inputs, step.targets))]


@contextmanager
def _without_draws() -> Iterator[None]:
    before = torch.get_rng_state(), python_draws()

    def check() -> None:
        if not torch.get_rng_state().equal(before[0]) or python_draws() != before[1]:
            raise SharedDraws("its data draws from the global generators")

    try:
        yield
    except Exception:
        check()  # the wrong draws may have caused the error
        raise
    check()
