"""One line of strict JSON per round."""

import json
import math
import os
import zlib
from array import array
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, overload

import numpy as np

from covey.core.metrics import FINE_TUNED, PERSONALIZED
from covey.errors import StorageError
from covey.storage.files import open_to_write, sync
from covey.storage.folders import writing


class History(Sequence[dict[str, Any]]):
    """Each round's metrics, read from `metrics.jsonl` when asked for. A value that is not finite is None."""

    def __init__(self, path: str | os.PathLike[str] | None = None) -> None:
        """`path` is that file, or a run folder."""
        path = None if path is None else Path(path)
        self._path = path = path / "metrics.jsonl" if path and path.is_dir() else path
        self._memory = bytearray()  # stands in for the file in a run without a folder
        self._ends, self._crcs = array("q", [0]), array("I")
        if path and path.exists():
            with path.open("rb") as file:
                for line in file:
                    if not line.endswith(b"\n"):  # cut short by a crash
                        break
                    self._note(line)

    def _note(self, line: bytes) -> None:
        self._ends.append(self._ends[-1] + len(line))
        self._crcs.append(zlib.crc32(line))

    def __len__(self) -> int:
        return len(self._ends) - 1

    @overload
    def __getitem__(self, index: int) -> dict[str, Any]: ...
    @overload
    def __getitem__(self, index: slice) -> list[dict[str, Any]]: ...
    def __getitem__(self, index: int | slice) -> Any:
        chosen = range(len(self))[index]
        return list(self._read(chosen)) if isinstance(chosen, range) else next(self._read([chosen]))

    def __iter__(self) -> Iterator[dict[str, Any]]:
        return self._read(range(len(self)))

    def __repr__(self) -> str:
        return f"<History of {len(self)} rounds>"

    def seal(self, round: int) -> int:
        """Returns a checksum of the lines before that round's, which may still gain an evaluation."""
        return zlib.crc32(np.array(self._crcs[: round - 1], "<u4").tobytes())

    def verify(self, round: int, seal: int | None) -> None:
        """Raise unless each round up to this one has the line that it had when it was sealed."""
        if len(self) < round:
            raise StorageError(f"{self._path} has {len(self)} of its {round} lines.")
        for number, record in enumerate(self._read(range(round)), 1):
            if record["round"] != number:
                raise StorageError(f"{self._path} is damaged: line {number} is of round {record['round']}.")
        if seal not in (None, self.seal(round)):
            raise StorageError(f"{self._path} has changed since the run wrote it.")

    def _read(self, indices: Sequence[int]) -> Iterator[dict[str, Any]]:
        for index in indices:
            start, end = self._ends[index], self._ends[index + 1]
            if self._path is None:
                yield json.loads(self._memory[start:end])
            else:
                with self._path.open("rb") as file:
                    file.seek(start)
                    line = file.read(end - start)
                if zlib.crc32(line) != self._crcs[index]:
                    raise StorageError(
                        f"{self._path} has been overwritten since this run. Give each run its own folder."
                    )
                yield self._parsed(line, index + 1)

    def _parsed(self, line: bytes, number: int) -> dict[str, Any]:
        with suppress(ValueError):
            if isinstance(record := json.loads(line), dict) and isinstance(record.get("round"), int):
                return record
        raise StorageError(f"{self._path} is damaged: line {number} is not a round's record.")


class HistoryWriter:
    """Appends to a history and rewinds it. Only the running trainer holds one."""

    def __init__(self, path: Path | None = None, *, private: bool = False) -> None:
        self.history, self._path, self._is_private = History(path), path, private

    def append(self, record: Mapping[str, Any]) -> None:
        line = (json.dumps({name: _strict(value) for name, value in record.items()}, allow_nan=False) + "\n").encode()
        if self._path is None:
            self.history._memory += line
        else:
            with writing(self._path), open_to_write(self._path, "ab", private=self._is_private) as file:
                file.write(line)
        self.history._note(line)

    def rewind(self, round: int) -> None:
        """Forget all that came after `round`, and a line that a crash left unfinished."""
        ends = self.history._ends
        del ends[round + 1 :], self.history._crcs[round:]
        del self.history._memory[ends[-1] :]
        if self._path:
            with writing(self._path), open_to_write(self._path, "ab", private=self._is_private) as file:
                file.truncate(ends[-1])

    def sync(self) -> None:
        if self._path:
            with writing(self._path):
                sync(self._path)


def is_cost(metric: str) -> bool:
    """Whether lower values of the metric are better, judging by its name."""
    return not {"loss", "error", "mse", "rmse", "mae", "perplexity"}.isdisjoint(metric.split("_"))


def evaluated_prefixes(names: Iterable[str]) -> tuple[str, ...]:
    """Returns the beginnings of evaluation metrics' names: the splits', and then those of the sets that have a loss."""
    splits = ("test_", "validation_", "train_")
    sets = (name.removesuffix("loss") for name in names if name.endswith("_loss"))
    return *splits, *(prefix for prefix in sets if not prefix.startswith((*splits, "client_")))


def headline(names: Iterable[str]) -> str | None:
    """Picks the metric to compare runs by: test data before other splits, and a score before a loss.

    AUROC and perplexity come before accuracy, since they are there only if a user or a task asked for them.
    """
    names, best = list(names), ("auroc", "perplexity", "accuracy", "r2", "macro_average_precision")
    splits = sorted(evaluated_prefixes(names), key="train_".__eq__)
    known = [
        name for name in names if name.startswith(tuple(splits)) and "_client_" not in name and PERSONALIZED not in name
    ]

    def rank(name: str) -> tuple[object, ...]:
        split = next(filter(name.startswith, splits))
        plain = name.removeprefix(split)
        return splits.index(split), best.index(plain) if plain in best else len(best), is_cost(name), name

    return min(known, key=rank, default=None)


def after_fine_tuning(names: Iterable[str]) -> dict[str, str]:
    """Maps each of a run's metrics to the one that stands for it in a comparison: its fine-tuned form, if any."""
    return {name.replace(FINE_TUNED, ""): name for name in sorted(names, key=lambda name: FINE_TUNED in name)}


def _strict(value: Any) -> Any:
    return None if isinstance(value, float) and not math.isfinite(value) else value
