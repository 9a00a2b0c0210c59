"""Splits and concatenates batches of any structure."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from covey.core import Batch
from covey.core.tree import map_leaves, take_rows
from covey.data.examples import Rows, is_list_of_examples


def split_batch(batch: Batch, rows: int, batch_size: int) -> Iterable[Batch]:
    if type(batch) is tuple and all(isinstance(column, Tensor) for column in batch):
        return zip(*(column.split(batch_size) for column in batch), strict=True)
    return (take_rows(batch, slice(start, start + batch_size)) for start in range(0, rows, batch_size))


def concatenate_batches(batches: Sequence[Batch], order: Rows) -> Batch:
    """Joins the batches, and reorders their rows. A dict's list of texts, conversations or pictures is a column too."""
    first = batches[0]
    lists = [name for name in first if is_list_of_examples(first[name])] if type(first) is dict else []
    if not lists:
        return map_leaves(lambda *arrays: _concatenate(arrays, order), *batches)
    columns = {name: [value for batch in batches for value in batch[name]] for name in lists}
    return {
        name: [columns[name][row] for row in order]
        if name in columns
        else concatenate_batches([batch[name] for batch in batches], order)
        for name in first
    }


def _concatenate(arrays: Sequence[Any], order: Rows) -> Any:
    if isinstance(arrays[0], Tensor):
        return torch.cat(list(arrays)).index_select(0, torch.from_numpy(order))
    return np.concatenate(arrays)[order]
