"""The newest model as sites fetch it: whole, or only the values that have changed since the one that a site has."""

from collections import deque
from collections.abc import Mapping

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from covey.core.compressor import index_type
from covey.core.tree import to_device
from covey.deploy.protocol import model_tensors
from covey.deploy.wire import Message
from covey.engine.worker import Broadcast

_SAMPLE, _PIECE = 4096, 2**20
_MOST_STEPS = 256


class ModelSnapshot:
    """The model after `round` rounds. It never changes, so any thread may read it."""

    def __init__(self, broadcast: Broadcast, earlier: "ModelSnapshot | None", *, is_compressed: bool) -> None:
        self.round = broadcast.round
        self._tensors: Mapping[str, Tensor] = to_device(model_tensors(broadcast), "cpu")
        self._steps: deque[NDArray[np.integer]] = deque(maxlen=_MOST_STEPS)
        """The positions that each of the last rounds changed."""
        trained = self._tensors["trained"]
        self._index = np.int32 if index_type(len(trained)) is torch.int32 else np.int64
        self._max_changes = trained.nbytes // (trained.itemsize + self._index().itemsize) // (1 if is_compressed else 4)
        """With more changed values than this, a sparse download would be larger than the whole model. Without a
        compressor the limit is a quarter of that, since the indices take extra memory."""
        if earlier and earlier.round == self.round - 1:
            self._note_step(earlier)
        self._messages = {0: Message({"round": self.round}, self._tensors)}

    def message(self, has: int | None) -> Message:
        """Returns the download for a site that has the model of round `has`: only the changes, where possible."""
        behind = self.round - has if has is not None and 0 < self.round - has <= len(self._steps) else 0
        if behind not in self._messages:
            trained = self._tensors["trained"]
            indices = self._steps[-1]
            if behind > 1:
                has_changed = np.zeros(len(trained), bool)
                for step in [*self._steps][-behind:]:
                    has_changed[step] = True
                indices = np.flatnonzero(has_changed).astype(self._index)
            changes = {"indices": torch.from_numpy(indices), "trained": torch.from_numpy(trained.numpy()[indices])}
            self._messages = {
                0: self._messages[0],
                behind: Message({"round": self.round}, {**self._tensors, **changes}),
            }
        return self._messages.get(behind) or self._messages[0]

    def _note_step(self, earlier: "ModelSnapshot") -> None:
        # Compared as integers, since 0.0 equals -0.0.
        before, after = (
            vector.numpy().view(f"i{vector.itemsize}")
            for vector in (earlier._tensors["trained"], self._tensors["trained"])
        )
        stride = max(1, len(after) // _SAMPLE) | 1
        if (before[::stride] != after[::stride]).mean() * len(after) > 1.25 * self._max_changes + 64 * stride:
            return  # a sample shows that the step is dense
        pieces, count = [np.zeros(0, self._index)], 0
        for start in range(0, len(after), _PIECE):
            places = np.flatnonzero(before[start : start + _PIECE] != after[start : start + _PIECE])
            if (count := count + len(places)) > self._max_changes:
                return
            pieces.append((start + places).astype(self._index))
        self._steps.extend([*earlier._steps, np.concatenate(pieces)])
        while sum(map(len, self._steps)) > self._max_changes:
            self._steps.popleft()
