"""Tensors as a stream of bounded safetensors chunks, each behind its length and checksum.

The first chunk holds no tensor. Its metadata is the message's head, and the name, type and shape of each tensor. The
tensors follow in that order, flat and in pieces. The safetensors library would copy each piece twice, so the
chunks' JSON headers are written and parsed here.
"""

import json
import math
import struct
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple, Protocol, TypeAlias

import numpy as np
import torch
from torch import Tensor
from xxhash import xxh3_64

from covey.core.memory import empty_vector
from covey.core.tensor_files import encode_header
from covey.core.tree import raw_bytes

CHUNK_BYTES = 2**20
"""The most bytes of a tensor in one chunk."""
FRAME = struct.Struct("<IQ")
"""A chunk's length, and its XXH3-64."""

_JSON_BYTES = 2**16
_OVERHEAD = 512
"""The most that a tensor's chunk may take besides its values, if the message is to keep within `most_bytes`."""
_NAMES = {
    torch.float64: "F64",
    torch.float32: "F32",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.int64: "I64",
    torch.int32: "I32",
    torch.int16: "I16",
    torch.int8: "I8",
    torch.uint8: "U8",
    torch.bool: "BOOL",
}
_DTYPES = {name: dtype for dtype, name in _NAMES.items()}

Forms: TypeAlias = Mapping[str, tuple[tuple[int, ...], torch.dtype]]
"""Each tensor's shape and type."""
Inspect: TypeAlias = Callable[[Any, Forms], object]
"""Sees a message's head and shapes before any memory is allocated for it, and raises to refuse it."""


class MalformedMessage(Exception):
    """The message breaks the protocol, so sending it again cannot help."""


class DamagedMessage(Exception):
    """The stream was cut or changed on its way, so sending it again may help."""


class Stream(Protocol):
    def readinto(self, buffer: memoryview, /) -> int: ...


def forms_of(tensors: Mapping[str, Tensor]) -> Forms:
    return {name: (tuple(tensor.shape), tensor.dtype) for name, tensor in tensors.items()}


def byte_sizes(forms: Forms) -> dict[str, int]:
    return {name: math.prod(shape) * dtype.itemsize for name, (shape, dtype) in forms.items()}


def most_bytes(forms: Forms) -> int:
    """Returns the largest valid size of a message with these tensors."""
    sizes = byte_sizes(forms).values()
    return FRAME.size + _JSON_BYTES + sum(size + _OVERHEAD * -(-size // CHUNK_BYTES) for size in sizes)


class Message:
    """An encoded message. It refers to the tensors' memory without a copy, and can be sent repeatedly."""

    def __init__(self, head: Any, tensors: Mapping[str, Tensor]) -> None:
        forms = {name: [_NAMES[tensor.dtype], list(tensor.shape)] for name, tensor in tensors.items()}
        metadata = {"head": json.dumps(head, allow_nan=False), "tensors": json.dumps(forms)}
        self.pieces = _chunk({"__metadata__": metadata}, memoryview(b""))
        for name, tensor in tensors.items():
            values = raw_bytes(tensor)
            for start in range(0, len(values), CHUNK_BYTES):
                piece = values[start : start + CHUNK_BYTES]
                self.pieces += _chunk(_entry(name, tensor.dtype, len(piece)), piece)
        self.nbytes = sum(map(len, self.pieces))


def _entry(name: str, dtype: torch.dtype, length: int) -> dict[str, Any]:
    return {name: {"dtype": _NAMES[dtype], "shape": [length // dtype.itemsize], "data_offsets": [0, length]}}


def _chunk(header: Mapping[str, Any], values: memoryview) -> list[bytes | memoryview]:
    opening = encode_header(header, ensure_ascii=True)
    checksum = xxh3_64(opening)
    checksum.update(values)
    framed = FRAME.pack(len(opening) + len(values), checksum.intdigest()) + opening
    return [framed, values] if len(values) > 2**12 else [framed + values]


class Piece(NamedTuple):
    name: str
    start: int
    values: memoryview


class Parser:
    """Checks a stream chunk by chunk, and leaves the reading to its caller."""

    def __init__(self, inspect: Inspect) -> None:
        self._inspect, self._checksum = inspect, 0
        self.head: Any = None
        self.forms: Forms = {}
        self._left: list[tuple[str, int, int]] | None = None
        """The name, received bytes and total bytes of each outstanding tensor, with the next one last."""

    @property
    def is_done(self) -> bool:
        return self._left == []

    def length(self, frame: bytes | memoryview) -> int:
        """Returns the length of the chunk that follows this frame."""
        length, self._checksum = FRAME.unpack(frame)
        if not 8 < length <= (_JSON_BYTES if self._left is None else CHUNK_BYTES + _JSON_BYTES):
            raise MalformedMessage(f"a chunk of {length:,} bytes")
        return int(length)

    def chunk(self, content: memoryview) -> Piece | None:
        """Checks a chunk and returns its piece of a tensor, or None for the first chunk, which has the head."""
        if xxh3_64(content).intdigest() != self._checksum:
            raise DamagedMessage("a chunk's checksum does not match")
        end = 8 + int.from_bytes(content[:8], "little")
        try:
            header = json.loads(bytes(content[8 : min(end, _JSON_BYTES)]))
            if self._left is None:
                metadata = header["__metadata__"]
                self.head, self.forms = json.loads(metadata["head"]), _forms(metadata["tensors"])
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
            raise MalformedMessage("a chunk's header cannot be read") from None
        if self._left is None:
            self._inspect(self.head, self.forms)
            self._left = [(name, 0, size) for name, size in byte_sizes(self.forms).items() if size][::-1]
            return None
        (name, start, size), values = self._left.pop(), content[end:]
        dtype, stop = self.forms[name][1], start + len(values)
        if header != _entry(name, dtype, len(values)) or len(values) % dtype.itemsize or not start < stop <= size:
            raise MalformedMessage(f"a chunk is not the next piece of {name!r}")
        if stop < size:
            self._left.append((name, stop, size))
        return Piece(name, start, values)


def _forms(text: str) -> Forms:
    forms = {name: (tuple(shape), _DTYPES[dtype]) for name, (dtype, shape) in json.loads(text).items()}
    for shape, _ in forms.values():
        are_sizes = len(shape) <= 8 and all(type(size) is int and size >= 0 for size in shape)
        if not are_sizes or math.prod(filter(None, shape)) > 2**48:
            raise ValueError
    return forms


def opened(stream: Stream, inspect: Inspect = lambda *_: None) -> tuple[Parser, Iterator[Piece]]:
    """Reads a message's head. Returns the parser that has it, and the pieces, each valid until the next is read."""
    parser, buffer = Parser(inspect), np.empty(CHUNK_BYTES + _JSON_BYTES, np.uint8).data

    def filled(length: int) -> memoryview:
        done = 0
        while done < length:
            if not (count := stream.readinto(buffer[done:length])):
                raise DamagedMessage("it was cut short")
            done += count
        return buffer[:length]

    def next_piece() -> Piece | None:
        return None if parser.is_done else parser.chunk(filled(parser.length(filled(FRAME.size))))

    next_piece()
    return parser, iter(next_piece, None)


def read(stream: Stream, inspect: Inspect = lambda *_: None) -> tuple[Any, dict[str, Tensor]]:
    """Reads one message. Returns its head, and its tensors in newly allocated, aligned memory."""
    parser, pieces = opened(stream, inspect)
    tensors = {name: empty_vector(math.prod(shape), dtype).view(shape) for name, (shape, dtype) in parser.forms.items()}
    targets = {name: raw_bytes(tensor) for name, tensor in tensors.items()}
    for piece in pieces:
        targets[piece.name][piece.start : piece.start + len(piece.values)] = piece.values
    return parser.head, tensors
