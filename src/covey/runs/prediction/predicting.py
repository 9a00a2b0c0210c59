"""Runs a model over raw rows, and warns of missing values, outliers and unseen categories."""

import logging
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from itertools import chain
from typing import Any, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from covey.core import Key
from covey.core.randomness import forked_globals
from covey.core.references import users_traceback
from covey.core.tree import logits_of, map_tensors, outline
from covey.data.encoding import FAR, Encoder
from covey.data.locating import CellError, python_values
from covey.engine.losses import Outputs
from covey.engine.objective import call
from covey.errors import DataError, SettingsError, abridged
from covey.runs.prediction.interface import INPUTS
from covey.runs.prediction.preprocessing import Preprocessing
from covey.runs.prediction.rows import RawBatch, Request, read_rows
from covey.runs.prediction.standalone import columns_of

logger = logging.getLogger("covey")

Predictions: TypeAlias = dict[str, NDArray[Any]]
_MOST_NAMED, _MOST_WARNINGS = 1000, 10


def results_of(model: nn.Module, inputs: Any, outputs: Outputs) -> Tensor:
    """Returns a row for each example: its classes' probabilities, its labels', or the values predicted."""
    floats = {parameter.dtype for parameter in model.parameters() if parameter.is_floating_point()}
    if len(floats) == 1:
        [dtype] = floats
        inputs = map_tensors(lambda leaf: leaf.to(dtype) if leaf.is_floating_point() else leaf, inputs)
    scores = logits_of(output := call(model, inputs))
    if not isinstance(scores, Tensor) or not scores.ndim:
        raise SettingsError(
            f"Predicting needs one tensor from the model, which returns {outline(output)}. Use run.model."
        )
    if scores.ndim > 2 and outputs.startswith("class"):
        refuse_sequences("sequences")
    scores = scores.reshape(scores.shape[0], -1).to(torch.promote_types(scores.dtype, torch.float32))
    return scores.softmax(1) if outputs == "class logits" else scores.sigmoid() if outputs == "logits" else scores


def refuse_sequences(outputs: Outputs) -> None:
    if outputs == "sequences":
        raise SettingsError(
            "This model has a class for every token or pixel, which makes no table of predictions. Use run.model, or "
            "for a language model the `generate` of its export."
        )


def predict(model: nn.Module, rows: Any, request: Request) -> Iterator[Predictions]:
    preprocessing, interface = request.preprocessing, request.preprocessing.interface
    refuse_sequences(interface.outputs)
    batches, warnings = read_rows(rows, request), _RowWarnings(request)
    for batch in batches:
        is_complete = warnings.review(batch)
        try:
            results = _results(model, preprocessing, batch, is_complete)
        except CellError as error:
            raise DataError(f"{_locate(error, chain([batch], batches))}{error}") from None
        warnings.count(
            "a result that is not finite, and so no prediction", is_complete & ~np.isfinite(results).all(1), batch
        )
        columns = columns_of(results, interface.outputs, interface.classes)
        if taken := columns.keys() & batch.kept.keys():
            raise SettingsError(f"The column {min(taken)!r} cannot be kept, since the result has one of that name.")
        yield {name: np.fromiter(values, object) for name, values in batch.kept.items()} | columns
    warnings.report()


@torch.no_grad()
def _results(
    model: nn.Module, preprocessing: Preprocessing, batch: RawBatch, is_complete: NDArray[np.bool_]
) -> NDArray[Any]:
    """Runs the model on a batch. An incomplete row gets placeholder values, and NaN as its results."""
    columns = batch.columns if is_complete.all() else {name: _filled(values) for name, values in batch.columns.items()}
    with forked_globals(Key(0)):
        inputs = columns[INPUTS] if batch.is_prepared else preprocessing(columns, batch.rows)
        try:
            results = results_of(model, inputs, preprocessing.interface.outputs)
        except (IndexError, RuntimeError, TypeError, ValueError) as error:
            absent = [name for name in preprocessing.columns if name not in columns and not batch.is_prepared]
            lack = f" The rows have no {abridged(map(repr, absent), 5)}." if absent else ""
            raise DataError(f"The model cannot take {outline(inputs)}.{lack}\n{users_traceback(error)}") from error
    if len(results) != batch.rows:
        raise SettingsError(f"The model gives {len(results)} rows for {batch.rows} examples. Use run.model.")
    return np.where(is_complete[:, None], results.numpy(), np.nan).astype(results.numpy().dtype)


def _filled(values: Any) -> Any:
    if isinstance(values, Tensor):
        return values.where(~values.isnan(), 0)
    return ["" if value is None else value for value in values] if any(value is None for value in values) else values


def _locate(error: CellError, batches: Iterable[RawBatch]) -> str:
    """Names the first bad cell. It may be in a later batch, since one such cell makes its whole column text."""
    for batch in batches:
        for row, cell in enumerate(python_values(batch.columns.get(error.column, []))):
            if not isinstance(cell, list) and error.test(cell):
                return f"{batch.where(row)} has {cell!r}: "
    return ""


class _RowWarnings:
    """Counts missing values, outliers and unseen categories, to warn of each once at the end."""

    def __init__(self, request: Request) -> None:
        encoder = request.preprocessing.encoder
        self._moments: Mapping[str, Any] = {}
        self._categories: Mapping[str, Mapping[Any, int]] = {}
        self._required = {*request.reading.require, *(encoder.columns if encoder else ())}
        if isinstance(encoder, Encoder):
            self._categories = {name: encoder.vocabularies[name] for name in encoder.settings.categories}
            self._moments = encoder.settings.moments
            filled = self._categories if encoder.settings.missing == "refuse" else encoder.columns
            self._required -= set(filled) - set(request.reading.require)
        self._counts, self._unseen = Counter[str](), defaultdict[str, Counter[Any]](Counter)
        self._firsts: dict[str, str] = {}
        self._columns = set(encoder.columns if encoder else ())

    def review(self, batch: RawBatch) -> NDArray[np.bool_]:
        """Returns which rows have every value that the run's training rows had to have."""
        is_complete = np.ones(batch.rows, bool)
        for name, values in batch.columns.items():
            if name in self._required or name in self._columns:
                if isinstance(values, Tensor):
                    gaps = values.isnan().reshape(batch.rows, -1).any(1).numpy()
                else:
                    gaps = np.array([value is None for value in values])
                if name in self._required:
                    self.count(f"no {name!r}, and so no prediction", gaps & is_complete, batch)
                    is_complete &= ~gaps
                else:
                    self.count(f"no {name!r}, which is filled as in training", gaps, batch)
            if name in self._moments and isinstance(values, Tensor) and values.ndim == 1:
                (mean, *_), (deviation, *_) = self._moments[name]
                is_far = (values.double() - mean).abs() > FAR * deviation
                self.count(f"{name!r} over {FAR} deviations from the training mean, {mean:.4g}", is_far.numpy(), batch)
            if known := self._categories.get(name):
                for row, value in enumerate(python_values(values)):
                    if value is not None and known[value] < 0:
                        seen = self._unseen[name]
                        seen[value if value in seen or len(seen) < _MOST_NAMED else "..."] += 1
                        self._firsts.setdefault(name, batch.where(row))
        return is_complete

    def count(self, what: str, marked: NDArray[np.bool_], batch: RawBatch) -> None:
        if marked.any():
            self._counts[what] += int(marked.sum())
            self._firsts.setdefault(what, batch.where(int(marked.argmax())))

    def report(self) -> None:
        for name, seen in self._unseen.items():
            logger.warning(
                "The column %r has values that training never saw: %s. They count as none of its categories. "
                "First in %s.",
                name,
                abridged((f"{value!r} ({_rows(count)})" for value, count in seen.most_common()), 5),
                self._firsts[name],
            )
        for what, count in self._counts.most_common(_MOST_WARNINGS):
            logger.warning(
                "%s %s. First in %s.", f"{_rows(count)} {'have' if count > 1 else 'has'}", what, self._firsts[what]
            )
        if others := self._counts.most_common()[_MOST_WARNINGS:]:
            logger.warning("There are gaps or odd values in %d more columns.", len(others))


def _rows(count: int) -> str:
    return f"{count:,} row{'s' * (count > 1)}"
