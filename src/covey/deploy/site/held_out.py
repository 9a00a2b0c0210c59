"""Keeps each of a site's rows in the same split when its data changes.

Splitting grown data again would hold out rows that the model has trained on. So the site stores a hash of each row,
and only new rows follow the new split.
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
    def __init__(self, earlier: State | None, split_settings: Any) -> None:
        """`split_settings` are the seed and the held-out fractions. A record made with other settings is ignored."""
        self._settings_hash = torch.tensor(int(checksum(repr(split_settings)), 16))
        self._earlier = earlier if earlier and earlier["cut"] == self._settings_hash else None
        self.record: State | None = None
        """Each row's hash, and a bit mask of the splits that it has been in. Duplicate rows may have several."""
        self.is_recognized = True
        """Whether most of the earlier rows are still there, so that the others can be treated as new."""

    def __call__(self, data: FederatedData, drawn: dict[str, Rows]) -> dict[str, Rows]:
        hashes, drawn_bits = (
            np.fromiter(_hashes(data), np.uint64).view(np.int64),
            np.zeros(int(data.sizes.sum()), np.uint8),
        )
        for split, rows in drawn.items():
            drawn_bits[rows] = _BITS[split]
        known, known_bits = np.zeros(0, np.int64), np.zeros(0, np.uint8)
        final = drawn_bits
        distinct = len(np.unique(hashes))
        if self._earlier:
            known, known_bits = self._earlier["hashes"].numpy(), self._earlier["sides"].numpy()
            places = known.searchsorted(hashes).clip(max=len(known) - 1)
            before = np.where(known[places] == hashes, known_bits[places], drawn_bits)
            final = np.where(
                before & drawn_bits, drawn_bits, before & -before
            )  # the lowest bit, so training comes first
            self.is_recognized = 2 * len(np.intersect1d(known, hashes)) >= min(int(self._earlier["rows"]), distinct)
        merged, places = np.unique(np.concatenate([known, hashes]), return_inverse=True)
        np.bitwise_or.at(bits := np.zeros(len(merged), np.uint8), places, np.concatenate([known_bits, final]))
        self.record = {
            "cut": self._settings_hash,
            "rows": torch.tensor(distinct),
            "hashes": torch.from_numpy(merged),
            "sides": torch.from_numpy(bits),
        }
        return (
            {}
            if np.array_equal(final, drawn_bits)
            else {split: np.flatnonzero(final == _BITS[split]) for split in drawn}
        )


def _hashes(data: FederatedData) -> Iterator[int]:
    """Hashes each row's normalised values, which stay the same when a new missing value turns a column to floats."""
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
