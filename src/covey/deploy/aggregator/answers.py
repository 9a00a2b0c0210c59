"""A site's answer, stored on the aggregator's disk. An update is summed from there one chunk at a time."""

import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from io import FileIO
from pathlib import Path
from typing import TypeAlias

import torch
from torch import Tensor

from covey.core import ClientId, State, Update
from covey.core.memory import empty_vector
from covey.core.update import LARGEST_SQUARE
from covey.deploy import wire
from covey.deploy.protocol import Result
from covey.engine.worker import BlockResult
from covey.errors import StorageError

_MARK = b"\nreceipt"


@dataclass(frozen=True)
class Receipt:
    """Metadata recorded when an answer arrives. It is appended to the stored message, for replay after a restart."""

    examples: int | None = None
    """The site's training examples."""
    squares: dict[str, float] = field(default_factory=dict)
    """Each tensor's squared norm."""
    round: int | None = None
    """The round that its task was for. With buffered rounds, a later round may use the answer."""

    def encoded(self) -> bytes:
        text = json.dumps(asdict(self)).encode()
        return text + len(text).to_bytes(4, "little") + _MARK

    @classmethod
    def read(cls, file: FileIO) -> "Receipt":
        """Reads the receipt at the file's end. An answer that was stored in format 1 gets an empty one."""
        file.seek(-4 - len(_MARK), os.SEEK_END)
        length, mark = int.from_bytes(file.read(4), "little"), file.read()
        if mark != _MARK:
            return cls()
        file.seek(-length - 4 - len(_MARK), os.SEEK_END)
        return cls(**json.loads(file.read(length)))


class StoredAnswer:
    def __init__(self, path: Path) -> None:
        self._path = path
        with self._opened() as file:
            parser, _ = wire.opened(file)
            self.result, self.forms, self.receipt = Result.parse(parser.head), parser.forms, Receipt.read(file)

    def tensors(self) -> dict[str, Tensor]:
        with self._opened() as file:
            return wire.read(file)[1]

    def pieces(self) -> Iterator[tuple[str, int, Tensor]]:
        yield from ((name, 0, torch.empty(0, dtype=dtype)) for name, (shape, dtype) in self.forms.items() if 0 in shape)
        with self._opened() as file:
            for name, start, values in wire.opened(file)[1]:
                dtype = self.forms[name][1]
                yield name, start // dtype.itemsize, torch.frombuffer(values, dtype=dtype)

    @contextmanager
    def _opened(self) -> Iterator[FileIO]:
        try:
            with self._path.open("rb", buffering=0) as file:
                yield file
        except (OSError, TypeError, ValueError, wire.DamagedMessage, wire.MalformedMessage) as error:
            raise StorageError(
                f"{self._path} is damaged ({error}). Delete it and its task's .closed, and the site is asked again."
            ) from None


Answer: TypeAlias = StoredAnswer | str | None
"""The answer, why it was refused, or None if none came."""


@dataclass(frozen=True, slots=True)
class StreamedUpdate(Update):
    """An update that is added to a sum from disk, one chunk at a time. Its `tensors` are on the meta device."""

    answer: StoredAnswer = field(kw_only=True)

    @property
    def is_finite(self) -> bool:
        return all(square <= LARGEST_SQUARE for square in self.answer.receipt.squares.values())

    def add_to(self, sums: dict[str, Tensor]) -> None:
        new = {name: empty_vector(len(like), like.dtype) for name, like in self.tensors.items() if name not in sums}
        sums |= new
        for name, start, values in self.answer.pieces():
            target = sums[name][start : start + len(values)]
            if name in new:
                torch.mul(values, self.weight, out=target)
            else:
                target.add_(values, alpha=self.weight)

    def to(self, device: torch.device) -> Update:
        if device.type == "cpu":
            return self
        return Update(self.clients, self.weight, self.answer.tensors(), self.metrics).to(device)


def task_round(answer: Answer, round: int) -> int:
    """Returns the round that the answer's task was for, given the round that takes it."""
    return (isinstance(answer, StoredAnswer) and answer.receipt.round) or round


def kept_states(answers: Mapping[ClientId, StoredAnswer], round: int) -> dict[ClientId, State]:
    """Returns placeholders for the client states. A state stays at its site, so the run stores only its round."""
    rounds = {client: task_round(answer, round) for client, answer in answers.items() if answer.result.keeps_state}
    return {client: {"local": {"round": torch.tensor(number)}} for client, number in rounds.items()}


def without_update(client: ClientId, refusal: str | None) -> BlockResult:
    if refusal is None:
        return BlockResult(missed=[client])
    if refusal == "failed":
        return BlockResult([Update((client,), 0.0, {}, error=f"The site {client!r} has the error in its own log.")])
    return BlockResult([Update((client,), 0.0, {}, flaw=refusal)])
