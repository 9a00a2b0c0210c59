"""Client updates, the check that screens them, and their weighted sums."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from torch import Tensor

from covey.core.assumptions import holds
from covey.core.memory import out_buffer
from covey.core.metrics import MetricSums
from covey.core.tree import outline, to_device
from covey.core.types import ClientId, Schema
from covey.errors import SettingsError

DELTA = "delta"
"""The pseudo-gradient of the trained tensors. The server subtracts it."""

BUFFERS = "buffers"
"""The values of the averaged buffers. The server assigns them."""

LARGEST_SQUARE = torch.finfo(torch.float32).max

EMPTY, NOT_FINITE = "no examples", "values not finite"


@dataclass(frozen=True, slots=True)
class Update:
    """Named flat tensors and their weight, from one client.

    Before a linear aggregator several clients may travel as one update: their weighted mean, with their total weight.
    """

    clients: tuple[ClientId, ...]
    weight: float
    tensors: Mapping[str, Tensor]
    metrics: MetricSums = field(default_factory=MetricSums)
    error: str | None = None
    """The client's error, if it raised one and was skipped. The weight is then zero."""
    flaw: str | None = None
    """Why it must be rejected, if an earlier stage found that and dropped its tensors."""

    @property
    def delta(self) -> Tensor:
        return self.tensors[DELTA]

    @property
    def is_finite(self) -> bool:
        return all(map(is_finite, self.tensors.values()))

    def add_to(self, sums: dict[str, Tensor]) -> None:
        """Adds weight * tensor to the sum of the same name, or starts that sum."""
        for name, tensor in self.tensors.items():
            if name in sums:
                sums[name].add_(tensor, alpha=self.weight)
            else:
                sums[name] = torch.mul(tensor, self.weight, out=out_buffer(tensor))

    def to(self, device: torch.device) -> "Update":
        return replace(self, tensors=to_device(self.tensors, device))

    def with_delta(self, delta: Tensor) -> "Update":
        return replace(self, tensors={**self.tensors, DELTA: delta})

    @property
    def nbytes(self) -> int:
        """The bytes that its clients would upload if each sent its own update."""
        return len(self.clients) * sum(tensor.nbytes for tensor in self.tensors.values())


class Updates:
    """The updates of clients that were trained together. An engine may keep them factored, and never form the rows."""

    def __init__(self, rows: Iterable[Update]) -> None:
        self._rows = list(rows)

    def rows(self) -> list[Update]:
        """Returns each client's update."""
        return self._rows

    def merged(self) -> list[Update]:
        """Returns them as few updates with the same weighted sum, if that is cheaper than `rows`."""
        return self._rows

    def norms(self) -> list[float]:
        """Returns the norm of each client's pseudo-gradient, and NaN for an update that will be rejected."""
        return [math.nan if fault(update) else norm(update.delta) for update in self.rows()]

    def scaled(self, factors: Sequence[float], extras: Sequence[Mapping[str, Tensor]]) -> "Updates":
        """Multiplies each client's pseudo-gradient by its factor, and adds its extras. NaN leaves it as it is."""
        return Updates(
            update
            if math.isnan(factor)
            else replace(update, tensors={**update.tensors, **more, DELTA: update.delta * factor})
            for update, factor, more in zip(self.rows(), factors, extras, strict=True)
        )


def norm(vector: Tensor) -> float:
    """Computes the norm in float64, since a long float32 sum can fall short. It works in chunks to avoid a copy."""
    return float(torch.stack([piece.double().square().sum() for piece in vector.split(2**16)]).sum().sqrt())


def schema_of(tensors: Mapping[str, Tensor]) -> Schema:
    """Returns each tensor's length and type. One that is not flat gets length -1, which matches no schema."""
    return {name: (len(tensor) if tensor.ndim == 1 else -1, tensor.dtype) for name, tensor in tensors.items()}


def is_finite(vector: Tensor, scale: float = 1.0) -> bool:
    """Whether the squared norm of `scale * vector` fits float32. Larger values would overflow a second moment."""
    vector = vector.float()
    return not vector.numel() or holds(vector.dot(vector).double() * scale**2 <= LARGEST_SQUARE)


def as_update(vector: object, like: Tensor, source: str) -> Tensor:
    """Converts what a user's code returned to `like`'s type. Any other shape is an error, not broadcast."""
    vector = torch.tensor(vector) if isinstance(vector, np.ndarray) and vector.dtype.kind == "f" else vector
    if not isinstance(vector, Tensor) or vector.shape != like.shape:
        raise SettingsError(f"{source} must give one tensor of {len(like):,} values, but gave {outline(vector)}.")
    return vector.detach().to(like)


def fault(update: Update) -> str | None:
    """Returns why screening rejects this update, or None if it is accepted."""
    if update.flaw:
        return update.flaw
    if update.weight == 0:
        return EMPTY
    if not 0 < update.weight < math.inf:
        return "weight not positive and finite"
    return None if update.is_finite else NOT_FINITE


@dataclass(slots=True)
class Sum:
    """Weighted sums of updates' tensors, and their total weight."""

    tensors: dict[str, Tensor] = field(default_factory=dict)
    weight: float = 0.0
    shares: dict[ClientId, float] | None = None
    """Each client's part of the weight, if the aggregator can tell."""
    is_disposable: bool = False
    """Whether nothing else refers to its tensors, so that the server's step may overwrite them."""

    def add(self, update: Update) -> None:
        update.add_to(self.tensors)
        self.weight += update.weight

    def mean(self, *, in_place: bool = False) -> dict[str, Tensor]:
        return {
            name: torch.div(
                tensor, self.weight, out=tensor if in_place and tensor.is_floating_point() else out_buffer(tensor)
            )
            for name, tensor in self.tensors.items()
        }


class Merger:
    """Merges updates into their weighted mean, in constant memory. Faulty ones stay apart, to be rejected by name."""

    def __init__(self) -> None:
        self._total, self._metrics = Sum(), MetricSums()
        self._clients: list[ClientId] = []
        self._faulty: list[Update] = []

    def add(self, update: Update) -> None:
        if fault(update):
            self._faulty.append(update)
        else:
            self._total.add(update)
            self._metrics.merge(update.metrics)
            self._clients += update.clients

    def finish(self) -> list[Update]:
        if not self._clients:
            return self._faulty
        return [Update(tuple(self._clients), self._total.weight, self._total.mean(), self._metrics), *self._faulty]


def merged(updates: Iterable[Update]) -> list[Update]:
    merger = Merger()
    for update in updates:
        merger.add(update)
    return merger.finish()
