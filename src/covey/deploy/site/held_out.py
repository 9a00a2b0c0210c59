"""Keeps each of a site's rows on its side of the hold-out when the data changes.

The fractions are drawn anew from grown data, which would hold out rows that the model has trained on. So the site
remembers a hash of each row, and only new rows follow the new draw.
"""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

from covey.core import Key, State
from covey.core.randomness import forked_globals
from covey.core.tree import checksum, has_dense_rows, leaves
from covey.data import FederatedData
from covey.data.examples import Rows
from covey.data.layers import root
from covey.data.locating import python_values
from covey.data.spelling import folded

_BITS = {"train": 1, "validation": 2, "test": 4}


class HeldOutRows:
    def __init__(self, earlier: State | None, cut: Any) -> None:
        """`cut` is the seed and the fractions. A record made under others is of another study."""
        self._cut = torch.tensor(int(checksum(repr(cut)), 16))
        self._earlier = earlier if earlier and earlier["cut"] == self._cut else None
        self.record: State | None = None
        """Each row's hash, and as bits the splits that it has been in. Equal rows may have been in several."""
        self.is_recognized = True
        """Whether most of the earlier rows are still there, so that the rest can be taken for new ones."""

    def __call__(self, data: FederatedData, drawn: dict[str, Rows]) -> dict[str, Rows]:
        hashes, sides = np.fromiter(_hashes(data), np.uint64).view(np.int64), np.zeros(int(data.sizes.sum()), np.uint8)
        for split, rows in drawn.items():
            sides[rows] = _BITS[split]
        known, were = np.zeros(0, np.int64), np.zeros(0, np.uint8)
        final = sides
        distinct = len(np.unique(hashes))
        if self._earlier:
            known, were = self._earlier["hashes"].numpy(), self._earlier["sides"].numpy()
            places = known.searchsorted(hashes).clip(max=len(known) - 1)
            before = np.where(known[places] == hashes, were[places], sides)
            final = np.where(before & sides, sides, before & -before)  # the lowest bit, so training comes first
            self.is_recognized = 2 * len(np.intersect1d(known, hashes)) >= min(int(self._earlier["rows"]), distinct)
        merged, places = np.unique(np.concatenate([known, hashes]), return_inverse=True)
        np.bitwise_or.at(bits := np.zeros(len(merged), np.uint8), places, np.concatenate([were, final]))
        self.record = {
            "cut": self._cut,
            "rows": torch.tensor(distinct),
            "hashes": torch.from_numpy(merged),
            "sides": torch.from_numpy(bits),
        }
        return {} if np.array_equal(final, sides) else {split: np.flatnonzero(final == _BITS[split]) for split in drawn}


def _hashes(data: FederatedData) -> Iterator[int]:
    """Hashes what a row means, so that it stays the same when a new gap makes its column floats."""
    [client], kinds = data.client_ids, getattr(root(data), "columns", {})
    has_pictures = isinstance(kinds, Mapping) and any("encoded" in kind for kind in kinds.values())
    size, total = 1 if has_pictures else 256, data.size(client)
    with forked_globals(Key(0)):
        for start in range(0, total, size):
            rows = np.arange(start, min(start + size, total))
            batch = data.read(client, rows, Key(0).fold(start))
            if isinstance(batch, Mapping) or has_dense_rows(batch, len(rows)):
                columns = [batch[name] for name in sorted(batch)] if isinstance(batch, Mapping) else leaves(batch)
                yield from (xxh3_64_intdigest(b"\0".join(cells)) for cells in zip(*map(_cells, columns), strict=True))
            else:
                singles = (data.read(client, rows[at : at + 1], Key(0).fold(start + at)) for at in range(len(rows)))
                yield from (xxh3_64_intdigest(checksum(single).encode()) for single in singles)


def _cells(column: Any) -> list[bytes]:
    if isinstance(column, torch.Tensor) and column.ndim > 1:
        values: NDArray[Any] = column.float().flatten(1).numpy()
        return [row.tobytes() for row in values]
    return [folded(cell).encode(errors="replace") for cell in python_values(column)]
