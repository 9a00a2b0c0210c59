"""Encodes batches of named columns as `(inputs, targets)`, under settings that have been fitted."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from itertools import groupby
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from covey.core import Batch, ClientId, Key
from covey.core.part import describe
from covey.data.arguments import checked_key
from covey.data.batching import split_batch
from covey.data.classes import Vocabulary, refuse_outliers
from covey.data.layers import layers, root
from covey.data.locating import CellError, locating, missing_cells, python_values
from covey.data.spelling import MISSING_WORDS, folded, is_numeral
from covey.data.views import FederatedData, Loaded, Mapped, Spans
from covey.errors import DataError

if TYPE_CHECKING:
    from covey.data.supervised import Supervised

FAR = 20
"""A number so many deviations from the training mean is likely in another unit."""


def may_be_number(cell: Any) -> bool:
    return is_numeral(cell) or folded(cell) in MISSING_WORDS or folded(cell) in ("-", ".", "none")


def not_finite(role: str, name: str) -> CellError:
    return CellError(
        f"The {role} {name!r} is infinite (inf), or too large for float32. Fix it, or add it to missing_values.",
        name,
        lambda cell: cell is not None and abs(cell) > torch.finfo(torch.float32).max,
    )


def as_numbers(column: Tensor) -> Tensor:
    """Converts a column to floats. Images get their channels first, and their bytes are scaled to [0, 1]."""
    if column.ndim < 3:
        return column.double().reshape(column.shape[0], -1)
    scaled = column.float().div_(255) if column.dtype is torch.uint8 else column.float()
    if column.ndim == 3:
        return scaled[:, None]
    is_channels_last = column.ndim == 4 and column.shape[-1] in (1, 3, 4)
    return scaled.permute(0, 3, 1, 2) if is_channels_last else scaled


def side_by_side(columns: list[Tensor]) -> Tensor:
    is_mixed = len({column.dtype for column in columns}) > 1  # which `stack` might join in float32
    return torch.stack([column.double() for column in columns] if is_mixed else columns, 1).double()


class Encoder:
    def __init__(self, settings: "Supervised", fitted: "Supervised", folders: list[str]) -> None:
        assert isinstance(fitted.categories, dict)
        self.stated, self.settings, self.features, self.folders = settings, fitted, fitted.features or (), folders
        stated = fitted.categories | ({fitted.label: fitted.classes} if fitted.classes else {})
        self.vocabularies = {name: Vocabulary(values) for name, values in stated.items()}
        scalars = [fitted.moments.get(name, ((0,), (1,))) for name in self.features]
        self._scalar_moments = torch.tensor([[mean[0], spread[0]] for mean, spread in scalars], dtype=torch.float64).T

    @cached_property
    def _moments(self) -> dict[str, list[Tensor]]:
        pairs = self.settings.moments.items()
        return {name: [torch.tensor(moment, dtype=torch.float64) for moment in pair] for name, pair in pairs}

    @property
    def columns(self) -> Sequence[str]:
        return self.features

    def __call__(self, batch: dict[str, Any]) -> tuple[Tensor, Tensor]:
        return self.inputs(batch), self.target(batch[self.settings.label])

    def inputs(self, batch: Mapping[str, Any]) -> Tensor:
        parts, start = [], 0
        # Neighbouring columns of plain numbers are encoded together, since a wide table has thousands.
        for is_scalar, group in groupby(
            self.features, lambda name: name not in self.vocabularies and getattr(batch[name], "ndim", 0) == 1
        ):
            names = list(group)
            if is_scalar:
                values = side_by_side([batch[name] for name in names])
                parts.append(self._scaled(names, values, *self._scalar_moments[:, start : start + len(names)]))
            else:
                parts += [self._feature(name, batch[name]) for name in names]
            start += len(names)
        return parts[0].contiguous() if len(parts) == 1 else torch.cat([part.flatten(1) for part in parts], 1)

    def _positions(self, name: str, column: Any) -> Tensor:
        known = self.vocabularies[name]
        return torch.tensor([known[value] for value in python_values(column)])

    def _feature(self, name: str, column: Any) -> Tensor:
        if name in self.vocabularies:
            return (self._positions(name, column)[:, None] == torch.arange(len(self.vocabularies[name]))).float()
        if not isinstance(column, Tensor):
            raise CellError(
                f"The feature {name!r} is not all numbers, as it was in the training data. Fix it.",
                name,
                lambda cell: cell is not None and not may_be_number(cell),
            )
        values = as_numbers(column)
        mean, deviation = (
            moment.view(-1, *[1] * (values.ndim - 2))
            for moment in self._moments.get(name, (torch.zeros(1), torch.ones(1)))
        )
        return self._scaled([name] if column.is_floating_point() else [], values, mean, deviation)

    def _scaled(self, names: list[str], values: Tensor, mean: Tensor, deviation: Tensor) -> Tensor:
        """Fills gaps and standardises. `names` has a name for each column or one for all, or none if all are finite."""
        if names and self._has_gaps(names, values):
            values = torch.where(values.isnan(), mean if self.settings.missing == "mean" else 0, values)
        return ((values - mean) / deviation if self.settings.standardize else values).float()

    def _has_gaps(self, names: list[str], values: Tensor) -> bool:
        """Whether there are missing values to fill. Raises for those that must not be filled, and for infinite ones."""

        def first_with(marked: Tensor) -> str:
            return names[int(marked.nonzero()[0, 1]) if len(names) > 1 else 0]

        if values.float().isfinite().all():
            return False
        if (infinite := values.float().isinf()).any():
            raise not_finite("feature", first_with(infinite))
        if self.settings.missing == "refuse":
            name = first_with(values.isnan())
            raise CellError(
                f"The feature {name!r} has missing values. Set missing to 'mean' or 'zero', or in a file to 'drop'.",
                name,
                lambda cell: cell is None,
            )
        return True

    def target(self, column: Any) -> Tensor:
        settings, label = self.settings, self.settings.label
        if label in self.vocabularies or not isinstance(column, Tensor):
            known = self.vocabularies.get(label, Vocabulary(()))
            if self.folders:
                column = np.array(self.folders, object)[column.numpy()]
            elif known and (settings.regression or settings.label_above is not None):
                raise DataError(f"The label {label!r} has classes, so regression and label_above do not apply.")
            values = python_values(column)
            if unknown := [value for value in values if value is not None and known[value] < 0]:
                odd = next((value for value in unknown if not is_numeral(value)), unknown[0])
                raise CellError(
                    f"The label {odd!r} is not among the classes of {label!r}, "
                    "which by default are those in the training data.",
                    label,
                    lambda cell: cell == odd,
                )
            column = torch.tensor([np.nan if value is None else known[value] for value in values])
        if column.is_floating_point() and not column.float().isfinite().all():
            if not column.isnan().any():
                raise not_finite("label", label)
            raise missing_cells(label)
        if settings.label_above is not None:
            return torch.gt(column, settings.label_above).long()
        target: Tensor = column
        if settings.regression:
            return target.float().reshape(len(column), -1)
        if column.ndim > 1:
            return target
        if column.is_floating_point() and len(fractions := column[column != column.round()]):
            fraction = fractions[0].item()
            raise CellError(
                f"The label {label!r} is not whole numbers (it has {fraction:g}). "
                "Set regression = true, or label_above.",
                label,
                lambda cell: cell == fraction,
            )
        return target.long()


class Encoded(Mapped):
    _function: Encoder

    def describe(self) -> dict[str, Any]:
        return {**self._source.describe(), **describe(self._function.stated)}

    @property
    def fitted(self) -> "Supervised":
        return self._function.settings

    def inheriting(self, source: FederatedData, earlier: "Supervised | None") -> "Encoded":
        """Returns this encoding over another source with the same columns, using an earlier run's statistics."""
        encoder = self._function
        fitted = encoder.stated.inheriting(self.fitted, earlier) if earlier else self.fitted
        if lacking := set(fitted.features or ()) - set(encoder.features):
            raise DataError(f"The saved model was trained on the column {min(lacking)!r}, which this data lacks.")
        return Encoded(source, Encoder(encoder.stated, fitted, encoder.folders))

    def batches(self, client: ClientId, batch_size: int, **options: Any) -> Iterator[Batch]:
        """Encodes many batches at once. A batch of a table costs a step for each column, however few its rows."""
        checked_key(batch_size, 0)
        if (together := self._rows_at_once // batch_size) < 2:
            yield from super().batches(client, batch_size, **options)
        else:
            for batch in super().batches(client, together * batch_size, **options):
                yield from split_batch(batch, len(batch[1]), batch_size)

    def _fetch(self, spans: Spans) -> Loaded:
        loaded, count = super()._fetch(spans), sum(len(rows) for _, rows in spans)
        if count > self._rows_at_once:
            return loaded
        inputs, targets = loaded(slice(0, count), Key(0))
        return lambda part, key: (inputs[part], targets[part])

    @cached_property
    def _rows_at_once(self) -> int:
        """It is 0 unless the rows come straight from files, since a user's function would see the larger batches."""
        if not self._fetch_ahead or any(isinstance(layer, Mapped) for layer in layers(self._source)):
            return 0
        one_hot_bytes = 4 * sum(map(len, self._function.vocabularies.values()))
        rows: int = root(self)._rows_to_decode(one_hot_bytes)
        return rows

    def largest_label(self) -> int:
        label, counts = self._function.settings.label, Counter[int]()
        with locating(self._source):
            for batch in self._source.select([label]).pooled(4096, shuffle=False):
                values, times = self._function.target(batch[label]).long().unique(return_counts=True)
                counts.update(dict(zip(values.tolist(), times.tolist(), strict=True)))
            if label not in self._function.vocabularies and not self.fitted.regression:
                # One site or one split may well hold a few classes that lie far apart.
                refuse_outliers(label, counts, least=100)
        return max(counts)

    def _apply(self, batch: Batch, key: Key) -> Batch:
        with locating(self._source):
            return super()._apply(batch, key)
