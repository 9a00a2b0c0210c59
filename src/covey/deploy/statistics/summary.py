"""Summarises a site's training rows. Counts below the site's threshold are held back. That is not formal privacy."""

import math
from collections import Counter
from collections.abc import Mapping
from typing import Annotated, Any

import numpy as np
import torch
from pydantic import Field
from torch import Tensor
from xxhash import xxh3_64_intdigest

from covey.config.build import with_paths_from
from covey.config.kinds import PARTS
from covey.core import ClientId, Key
from covey.core.part import Natural, NonNegative, Positive, describe
from covey.core.randomness import forked_globals
from covey.data import FederatedData
from covey.data.arguments import known_column
from covey.data.classes import MOST_CATEGORIES
from covey.data.encoding import not_finite
from covey.data.locating import cells, locating
from covey.data.numbering import source_classes
from covey.data.spelling import merge_spellings
from covey.data.supervised import statistics_of
from covey.deploy.plan import Plan
from covey.deploy.protocol import JsonMessage, Versions, library_versions
from covey.errors import DataError
from covey.runs.fingerprint import dotted

_Count = Annotated[Natural, Field(lt=2**40)]
_Number = Annotated[float, Field(gt=-1e100, lt=1e100)]
_Shape = Annotated[tuple[Annotated[Natural, Field(lt=2**24)], ...], Field(max_length=5)]
_MISSING = object()
_SOLVABLE = 3
"""With at most this many distinct values, their counts can be solved for from the mean and the deviation."""


class Column(JsonMessage):
    """One column's statistics. A field that the site holds back is None."""

    shape: _Shape = ()
    dtype: Annotated[str, Field(pattern="^(uint8|float64)$")] = "float64"
    missing: _Count | None = None
    moments: list[tuple[_Number, Annotated[NonNegative, Field(lt=1e100)]]] | None = None
    """The mean and the standard deviation. An image has a pair for each channel."""
    width: Positive | None = None
    bins: list[tuple[Annotated[int, Field(gt=-(2**62), lt=2**62)], _Count]] = Field(default_factory=list)
    """A histogram. Bin i counts the values in [i * width, (i + 1) * width)."""
    values: list[tuple[str | _Number, _Count | None]] | None = None
    """A categorical column's common values and their counts. A count is None if it would reveal a small one."""


class Summary(JsonMessage):
    terms: dict[str, Any]
    versions: Versions = Field(default_factory=dict)
    min_count: _Count
    rows: Annotated[_Count, Field(gt=0)]
    held_out: dict[str, _Count | None] = Field(default_factory=dict)
    columns: dict[str, Column] = Field(default_factory=dict)
    label: Column | None = None
    input_shape: _Shape | None = None
    """The shape of one input, for data that has no columns to encode."""


def terms_of(plan: Plan) -> dict[str, Any]:
    return dict(dotted(describe({"data": plan.shared_data, "seed": plan.table.get("seed", 0)})))


def summarize(plan: Plan, site: ClientId, data: Any, min_count: int) -> Summary:
    """Summarises `data`, a path or data in memory. It includes rows that the plan would drop for missing values."""
    source = plan.source
    task = with_paths_from(plan.folder, PARTS["task"].build(plan.table["task"])) if "task" in plan.table else None
    source = source.replace(missing="zero") if source.missing == "drop" else source
    source = source.replace(text_columns=task.text_columns) if task and task.text_columns else source
    with forked_globals(Key(0)):
        splits = source.site_splits(plan.folder, plan.table.get("seed", 0), data, site)
        train = splits.pop("train")
        if (rows := train.size(site)) < min_count:
            raise DataError(
                f"{site!r} has {rows} training rows, and its policy holds back any count below {min_count}."
            )
        label, first = getattr(task, "label", source.label), train._first()
        names, columns, shape = source_classes(train, label), dict[str, Column](), None
        with locating(train):
            if isinstance(first, Mapping) and not (source.map or task):
                settings = source._supervised()
                features, first = settings.features_in(train)
                for name in features:
                    selected = train.select([name])
                    is_category = name in settings.categories
                    columns[name] = (_category if is_category else _numbers)(selected, name, min_count)
            elif not task:
                shape = getattr(next((train.map(source.map) if source.map else train).pooled(1))[0], "shape", None)
            if not isinstance(first, Mapping) or (source.map and not names):
                train = (train.map(source.map) if source.map else train).map(lambda pair: {label: pair[1]})
            elif task and label not in first:
                label = None
            if label and source.label_above is not None:
                train = train.select([label]).map(lambda batch: {label: _above(batch[label], source.label_above)})
            target = (
                _label(train.select([label]), label, names, min_count, is_amount=source.regression) if label else None
            )
    sizes = {split: part.size(site) for split, part in splits.items()}
    return Summary(
        terms=terms_of(plan),
        versions=library_versions(),
        min_count=min_count,
        rows=rows,
        held_out={split: size if not 0 < size < min_count else None for split, size in sizes.items()},
        columns=columns,
        label=target,
        input_shape=shape and tuple(shape[1:]),
    )


def _above(labels: Tensor, threshold: float | None) -> Tensor:
    return torch.where(labels.isnan(), math.nan, (labels > (threshold or 0)).double())


def _label(data: FederatedData, name: str, names: list[str], min_count: int, *, is_amount: bool) -> Column:
    first = next(data.pooled(256, shuffle=False))
    values = first[known_column(name, first)]
    if isinstance(values, Tensor) and (is_amount or values[0].numel() > 1 or values.double().frac().nan_to_num().any()):
        return _numbers(data, name, min_count)
    return _category(data, name, min_count, names)


def _shown(counts: Counter[Any], min_count: int) -> dict[Any, int]:
    """Suppresses the small counts, and then the next smallest, until the total no longer reveals a small one."""
    shown = {key: count for key, count in counts.most_common() if count >= min_count}
    common = len(shown)  # each of which is known to have `min_count` or more
    while shown and 0 < counts.total() - sum(shown.values()) < min_count * (1 + common - len(shown)):
        shown.popitem()
    return shown


def _missing(counts: Counter[Any], shown: dict[Any, int]) -> int | None:
    return shown.pop(_MISSING, None if counts[_MISSING] else 0)


def _category(data: FederatedData, name: str, min_count: int, names: list[str] | None = None) -> Column:
    written = Counter[Any]()
    for cell in cells(data, name):
        cell = cell[0] if isinstance(cell, list) and len(cell) == 1 else cell
        if isinstance(cell, list | dict | bytes) or len(written) > MOST_CATEGORIES:
            raise DataError(
                f"{name!r} should hold one of at most {MOST_CATEGORIES:,} values in each row. Leave it out."
            )
        written[
            _MISSING if cell is None else names[int(cell)] if names else cell if isinstance(cell, str) else float(cell)
        ] += 1
    counts = merge_spellings(written)
    shown = _shown(counts, min_count)
    missing = _missing(counts, shown)
    common = (value for value, count in counts.items() if value is not _MISSING and count >= min_count)
    return Column(missing=missing, values=[(value, shown.get(value)) for value in sorted(common, key=str)])


def _numbers(data: FederatedData, name: str, min_count: int) -> Column:
    first = data._first()[name]
    if first.ndim > 1:
        dtype = "uint8" if first.dtype is torch.uint8 else "float64"
        moments = zip(*statistics_of(data, [name], [], keeps_zero=True)[0][name], strict=True)
        return Column(shape=tuple(first.shape[1:]), dtype=dtype, moments=list(moments))
    column = np.concatenate([batch[name].double().numpy() for batch in data.pooled(4096, shuffle=False)])
    if (np.abs(values := column[~np.isnan(column)]) > np.finfo(np.float32).max).any():
        raise not_finite("column", name)
    if has_few_gaps := 0 < len(column) - len(values) < min_count:
        # A mean can reveal its count, and so the few missing. Drop some more, in a number seeded by the data.
        rng = np.random.default_rng(xxh3_64_intdigest(values.tobytes()))
        values = rng.permutation(values)[rng.integers(min_count, 2 * min_count) :]
    distinct = np.unique(values, return_counts=True)[1]
    counts: Counter[Any] = Counter({_MISSING: len(column) - len(values)})
    if len(values) < min_count or (len(distinct) <= _SOLVABLE and distinct.min() < min_count):
        is_shown = not has_few_gaps and not 0 < len(values) < min_count
        return Column(missing=counts[_MISSING] if is_shown else None)
    mean, deviation = float(values.mean()), float(values.std())
    width = _round_width(deviation / 2 or abs(mean) / 100 or 1)
    counts.update(np.floor(values / width + 1e-9).astype(np.int64).tolist())
    missing = _missing(counts, shown := _shown(counts, min_count))
    return Column(
        missing=None if has_few_gaps else missing, moments=[(mean, deviation)], width=width, bins=sorted(shown.items())
    )


def _round_width(width: float) -> float:
    """Rounds down to 1, 2 or 5 times a power of ten."""
    power = 10.0 ** math.floor(math.log10(width))
    return power * max(step for step in (1, 2, 5) if step == 1 or step * power <= width)
