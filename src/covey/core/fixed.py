"""Holds a model's unchanging tensors, so that a machine needs the large ones only once."""

import mmap
import os
import weakref
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from covey.core.tree import raw_bytes

_Place = tuple[int, torch.dtype, tuple[int, ...]]
"""A tensor's offset in the file, its type and its shape."""


class _MemoryFile:
    """An anonymous file of tensors. Each reader maps it copy-on-write, so no reader sees another's writes."""

    def __init__(self, descriptor: int, places: dict[str, _Place]) -> None:
        self.descriptor, self.places = descriptor, places
        self._mappings = weakref.WeakValueDictionary[int, mmap.mmap]()
        weakref.finalize(self, os.close, descriptor)

    @classmethod
    def of(cls, tensors: Mapping[str, Tensor]) -> "_MemoryFile":
        file = cls(os.memfd_create("covey-frozen"), {})
        with os.fdopen(file.descriptor, "wb", closefd=False) as stream:
            for name, tensor in tensors.items():
                offset = stream.seek(-stream.tell() % mmap.PAGESIZE, os.SEEK_CUR)  # a page holds one tensor
                file.places[name] = offset, tensor.dtype, tuple(tensor.shape)
                stream.write(raw_bytes(tensor))
        return file

    def mapped(self) -> dict[str, Tensor]:
        pages = mmap.mmap(self.descriptor, 0, access=mmap.ACCESS_COPY)
        self._mappings[torch.frombuffer(pages, dtype=torch.uint8).data_ptr()] = pages
        return {
            name: torch.frombuffer(pages, dtype=dtype, count=torch.Size(shape).numel(), offset=offset).view(shape)
            for name, (offset, dtype, shape) in self.places.items()
        }

    def revert(self, name: str, tensor: Tensor) -> bool:
        """Drops the pages that were written to, if this is one of the mapped tensors. Returns whether it is."""
        offset, *form = self.places[name]
        pages = self._mappings.get(tensor.data_ptr() - offset)
        if pages is None or form != [tensor.dtype, tensor.shape] or not tensor.is_contiguous():
            return False
        pages.madvise(mmap.MADV_DONTNEED, offset, tensor.nbytes)
        return True


class FixedTensors(Mapping[str, Tensor]):
    """A model's frozen tensors, and the initial values of its local ones, by name.

    Every module that is built from them, in this process or a pool's worker, uses the same memory for the `large` ones.
    """

    def __init__(self, tensors: Mapping[str, Any], large: Collection[str], file: _MemoryFile | None = None) -> None:
        self._tensors: dict[str, Tensor] = {**tensors, **(file.mapped() if file else {})}
        self.large, self._file = large, file

    @classmethod
    def of(cls, tensors: Mapping[str, Tensor], large: Collection[str]) -> "FixedTensors":
        file = None
        if large and hasattr(os, "memfd_create"):
            with suppress(OSError):  # an enclave has no such files, and then each module gets a copy
                file = _MemoryFile.of({name: tensors[name] for name in large})
                # The others may be views of a mapped checkpoint, and would keep all of that in memory.
                tensors = {name: tensor if name in large else tensor.clone() for name, tensor in tensors.items()}
        return cls(tensors, large, file)

    @property
    def shared_bytes(self) -> int:
        return sum(self[name].nbytes for name in self.large) if self._file else 0

    def large_copies(self) -> dict[str, Tensor]:
        """Returns the large tensors for one module, which may change them without any effect on others."""
        return self._file.mapped() if self._file else {name: self[name].clone() for name in self.large}

    def restore(self, name: str, tensor: Tensor) -> None:
        """Gives a module's tensor its fixed value again."""
        if not (self._file and name in self.large and self._file.revert(name, tensor)):
            tensor.copy_(self[name])

    def __getitem__(self, name: str) -> Tensor:
        return self._tensors[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._tensors)

    def __len__(self) -> int:
        return len(self._tensors)

    def __reduce__(self) -> tuple[Any, ...]:
        return FixedTensors, (self._tensors, self.large)

    def reduce_for_this_machine(self) -> tuple[Any, ...]:
        """Like `__reduce__`, but only names the memory of the large tensors. It must outlive the unpickling."""
        if not self._file:
            return self.__reduce__()
        small = {name: None if name in self.large else tensor for name, tensor in self.items()}
        return _opened, (small, f"/proc/{os.getpid()}/fd/{self._file.descriptor}", self._file.places)


def _opened(small: Mapping[str, Tensor | None], path: str, places: dict[str, _Place]) -> FixedTensors:
    return FixedTensors(small, set(places), _MemoryFile(os.open(path, os.O_RDONLY), places))
