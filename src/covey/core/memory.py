"""Allocates large vectors, and recognises out-of-memory errors."""

import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

_MAPPED_BYTES = 2**25
"""From this size on, glibc makes a new mapping for each block."""
_ALIGNMENT = 64


class _SpareBlocks:
    """The memory of freed vectors, which the next ones of that size reuse, since the system clears each fresh page."""

    def __init__(self) -> None:
        self._blocks, self._users = list[NDArray[np.uint8]](), 0

    @contextmanager
    def kept(self) -> Iterator[None]:
        self._users += 1
        try:
            yield
        finally:
            self._users -= 1
            self.clear()

    def take(self, size: int) -> NDArray[np.uint8]:
        """Frees the spare blocks before it makes a new one, so they never add to the vectors' peak."""
        with suppress(IndexError):
            while len(self._blocks[-1]) != size:
                self._blocks.pop()
            return self._blocks.pop()
        return np.empty(size, np.uint8)

    def give_back(self, block: NDArray[np.uint8]) -> None:
        if self._users:
            self._blocks.append(block)

    def clear(self) -> None:
        self._blocks.clear()


spare_blocks = _SpareBlocks()


def empty_vector(length: int, dtype: torch.dtype, device: torch.device | str = "cpu") -> Tensor:
    """Like `torch.empty`. A large vector comes from NumPy, whose huge pages avoid nearly all page faults."""
    size = length * dtype.itemsize
    if size < _MAPPED_BYTES or str(device) != "cpu":
        return torch.empty(length, dtype=dtype, device=device)
    block = spare_blocks.take(size + _ALIGNMENT)
    aligned = block[-block.ctypes.data % _ALIGNMENT :][:size]
    weakref.finalize(aligned, spare_blocks.give_back, block)  # torch holds `aligned` until its last view has gone
    return torch.from_numpy(aligned).view(dtype)


def out_buffer(tensor: Tensor) -> Tensor | None:
    """Returns a buffer for `out=` of arithmetic on this tensor, or None if it is too small to gain from one."""
    is_large = tensor.nbytes >= _MAPPED_BYTES and tensor.is_floating_point() and tensor.ndim == 1
    return empty_vector(len(tensor), tensor.dtype, tensor.device) if is_large else None


def is_out_of_memory(error: BaseException) -> bool:
    """Whether this is one of the several errors by which torch reports a lack of memory."""
    signs = ("can't allocate memory", "CUDA error: out of memory", "_STATUS_ALLOC_FAILED")
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or (
        isinstance(error, RuntimeError) and any(sign in str(error) for sign in signs)
    )
