"""Writes and reads safetensors files with no second copy of the tensors, and without mapping them.

The library holds a whole file in memory beside its tensors, or maps it, which an enclave forbids. Here it sees only
empty tensors, and so still names the types and orders the entries.
"""

import json
import math
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeAlias

import safetensors.torch
import torch
from safetensors import SafetensorError
from torch import Tensor

from covey.core.memory import empty_vector
from covey.core.tree import raw_bytes

Pieces: TypeAlias = list[bytes | memoryview]
_NOTES, _LARGEST_HEADER = "__metadata__", 10**8


def encode_tensors(tensors: Mapping[str, Tensor], notes: Mapping[str, str]) -> Pieces:
    """Returns the file's pieces, which refer to the tensors' memory. The same tensors give the same bytes."""
    hollow = safetensors.torch.save({name: torch.empty(0, dtype=tensor.dtype) for name, tensor in tensors.items()})
    header: dict[str, Any] = {_NOTES: dict(sorted(notes.items()))}
    values, end = [], 0
    for name, entry in json.loads(hollow[8:]).items():
        values.append(raw_bytes(tensors[name]))
        header[name] = entry | {"shape": list(tensors[name].shape), "data_offsets": [end, end := end + len(values[-1])]}
    return [encode_header(header), *values]


def read_tensors(path: Path) -> tuple[dict[str, Tensor], dict[str, str]]:
    """Returns the tensors, aligned as torch aligns them, and the notes. A damaged file raises `ValueError`."""
    with path.open("rb") as file:
        size, length = os.fstat(file.fileno()).st_size, int.from_bytes(file.read(8), "little")
        try:
            header = json.loads(file.read(min(length, _LARGEST_HEADER, size)))
            notes = header.pop(_NOTES, None) or {}
            entries = sorted(header.items(), key=lambda item: item[1]["data_offsets"])
            empty = {"shape": [0], "data_offsets": [0, 0]}
            hollow = safetensors.torch.load(encode_header({name: entry | empty for name, entry in entries}))
            tensors, end = {}, 0
            for name, entry in entries:
                count, dtype = math.prod(entry["shape"]), hollow[name].dtype
                if entry["data_offsets"] != [end, end := end + count * dtype.itemsize] or 8 + length + end > size:
                    raise ValueError(f"{name!r} does not lie where its header says")
                tensors[name] = empty_vector(count, dtype).view(entry["shape"])
                file.readinto(raw_bytes(tensors[name]))
        except (AttributeError, KeyError, RecursionError, RuntimeError, SafetensorError, TypeError) as error:
            raise ValueError(f"its header cannot be read: {error}") from None
    if 8 + length + end != size:
        raise ValueError("it goes on after its tensors")
    return tensors, dict(notes)


def encode_header(header: Mapping[str, Any], *, ensure_ascii: bool = False) -> bytes:
    """Returns a safetensors header: its length, and its JSON padded to a multiple of 8 bytes."""
    text = json.dumps(header, separators=(",", ":"), ensure_ascii=ensure_ascii).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text
