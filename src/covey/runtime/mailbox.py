"""Objects passed between this machine's processes, with their tensors in shared memory."""

import io
import marshal
import mmap
import os
import pickle
import tempfile
from dataclasses import dataclass
from types import CodeType
from typing import Any

import cloudpickle
import torch
from torch import Tensor

from covey.core.tree import raw_bytes

_ALIGNMENT = 64


@dataclass(frozen=True, slots=True)
class Letter:
    """What goes down the pipe: the object without its large arrays, and where in the mailbox they lie."""

    pickled: bytes
    spans: list[tuple[int, int]]


class Mailbox:
    """A file in memory that has no name, so nothing is left behind however its processes end.

    It holds one letter's arrays at a time.
    """

    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor

    @classmethod
    def create(cls) -> "Mailbox":
        if hasattr(os, "memfd_create"):
            return cls(os.memfd_create("covey"))
        with tempfile.TemporaryFile() as file:
            return cls(os.dup(file.fileno()))

    def put(self, value: Any) -> Letter:
        spans: list[tuple[int, int]] = []

        def store(buffer: pickle.PickleBuffer) -> None:
            offset = -(-sum(spans[-1]) // _ALIGNMENT) * _ALIGNMENT if spans else 0
            view, done = buffer.raw(), 0
            while done < len(view):
                done += os.pwrite(self.descriptor, view[done:], offset + done)
            spans.append((offset, len(view)))

        stream = io.BytesIO()
        _Pickler(stream, protocol=5, buffer_callback=store).dump(value)
        return Letter(stream.getvalue(), spans)

    def get(self, letter: Letter) -> Any:
        """The object in memory of its own, aligned as torch aligns, since alignment can change a sum's bits."""
        return pickle.loads(letter.pickled, buffers=(self._read(*span) for span in letter.spans))

    def view(self, letter: Letter) -> Any:
        """The object on the mailbox's own pages, which all readers share until one writes. For a last letter only."""
        size = os.fstat(self.descriptor).st_size
        pages = memoryview(mmap.mmap(self.descriptor, size, access=mmap.ACCESS_COPY) if size else bytearray())
        return pickle.loads(
            letter.pickled, buffers=(pages[offset : offset + length] for offset, length in letter.spans)
        )

    def close(self) -> None:
        os.close(self.descriptor)

    def _read(self, offset: int, length: int) -> memoryview:
        view, done = torch.empty(length, dtype=torch.uint8).numpy().data, 0
        while done < length:
            done += os.preadv(self.descriptor, [view[done:]], offset + done)
        return view


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """cloudpickle sends by value what a worker cannot import: a script's or a notebook's classes and functions."""

    def reducer_override(self, value: Any) -> Any:
        if type(value) is Tensor and _is_plain(value):
            return _tensor, (pickle.PickleBuffer(raw_bytes(value)), value.dtype, tuple(value.shape))
        if isinstance(value, CodeType):  # cloudpickle would drop the file name that a traceback needs
            return marshal.loads, (marshal.dumps(value),)
        return super().reducer_override(value)


def _is_plain(tensor: Tensor) -> bool:
    is_dense = tensor.layout is torch.strided and not (tensor.is_quantized or tensor.is_nested)
    return is_dense and tensor.is_cpu and not tensor.requires_grad


def _tensor(raw: memoryview, dtype: torch.dtype, shape: tuple[int, ...]) -> Tensor:
    return torch.frombuffer(raw, dtype=dtype).view(shape) if len(raw) else torch.empty(shape, dtype=dtype)
