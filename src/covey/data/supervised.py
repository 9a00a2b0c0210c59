"""The settings that say which columns are inputs and target, and their fitting to the training data."""

import re
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Annotated, Any, Literal, Self

import torch
from pydantic import BeforeValidator, PrivateAttr
from torch import Tensor

from covey.core import Record
from covey.data.arguments import known_column
from covey.data.classes import MOST_CATEGORIES, Vocabulary, check_numbered, settle_categories, settle_classes
from covey.data.encoding import Encoded, Encoder, as_numbers, may_be_number, not_finite, side_by_side
from covey.data.layers import is_public, layers, root, source_digest
from covey.data.locating import cells, locating, place_of, python_values
from covey.data.numbering import Renumbered, class_names, source_classes
from covey.data.reading import Names
from covey.data.spelling import is_numeral, matching_names
from covey.data.views import FederatedData, Mapped
from covey.errors import DataError, SettingsError

ROW_INDEX = re.compile(r"__index_level_\d+__|Unnamed: 0|column 1")  # what pandas leaves in a file
_PLAIN_NUMBER = re.compile(r"-?(0|[1-9]\d{0,17})([.,]\d+)?")
_Numbers = Annotated[
    tuple[float, ...], BeforeValidator(lambda value: (value,) if isinstance(value, int | float) else value)
]


class Supervised(Record):
    """Which columns are the inputs and the target, and how they become numbers."""

    label: str = "label"
    features: Names | None = None
    """By default every other column. They become one vector, or a lone image (channels, height, width)."""
    categories: Names | dict[str, tuple[str | float, ...]] = ()
    """Features to make one-hot, with their values or else the training data's. Other values are all zero."""
    missing: Literal["refuse", "mean", "zero"] = "refuse"
    standardize: bool = False
    """Scale each number that is not a category to mean 0 and deviation 1 over the training data."""
    label_above: float | None = None
    """Make the label 1 where it exceeds this, and 0 elsewhere."""
    regression: bool = False
    moments: dict[str, tuple[_Numbers, _Numbers]] = {}  # noqa: RUF012 (pydantic copies defaults)
    """Features' means and deviations, an image's by channel, in place of the training data's."""
    classes: tuple[str, ...] = ()
    """The values of a label that is text, in order. By default the training data's, sorted."""

    _learnt_from: str | None = PrivateAttr(None)
    """The digest of the source from which `fitted` took anything, unless that is a named public dataset."""

    def fit(self, train: FederatedData) -> Callable[[FederatedData], FederatedData]:
        """Returns a function that encodes any split with the means, deviations and categories of `train`."""
        return self.encoder(self.fitted(train))

    def encoder(self, fitted: Self) -> Callable[[FederatedData], FederatedData]:
        columns = [*(fitted.features or ()), self.label]
        return lambda data: Encoded(data.select(columns), Encoder(self, fitted, self._source_names(data)))

    def inheriting(self, fitted: Self, earlier: Self) -> Self:
        """Returns `fitted`, with whatever these settings leave unstated taken from an `earlier` run's settings."""
        stated = self.categories if isinstance(self.categories, dict) else {}
        assert isinstance(fitted.categories, dict)
        assert isinstance(earlier.categories, dict)
        explicit = {name: getattr(self, name) for name in self.model_fields_set if getattr(self, name) is not None}
        merged = earlier.model_copy(
            update=explicit
            | {
                "categories": fitted.categories | earlier.categories | stated,
                "moments": fitted.moments | earlier.moments | self.moments,
                "classes": self.classes or (earlier.classes if earlier.label == self.label else ()) or fitted.classes,
            }
        )
        learnt = {*merged.categories, *merged.moments} - {*stated, *self.moments}
        is_inherited = learnt <= {*earlier.categories, *earlier.moments}
        if not learnt and merged.classes == self.classes:
            merged._learnt_from = None
        elif not (is_inherited and merged.classes in (self.classes, earlier.classes)):
            merged._learnt_from = fitted._learnt_from
        return merged

    def fitted(self, train: FederatedData, *, learns: bool = True) -> Self:
        """Returns these settings with the statistics of `train` filled in. Without `learns`, they must be given."""
        with locating(train):
            return self._fitted(train, learns)

    def features_in(self, train: FederatedData) -> tuple[tuple[str, ...], dict[str, Any]]:
        """Checks these settings against the data's columns. Returns the features, and the first row."""
        first = train._first()
        if isinstance(first, dict):
            stated = matching_names([self.label, *(self.features or ()), *self.categories, *self.moments], first)
            names = {column: name for name, column in stated.items()}
            first = {names.get(column, column): values for column, values in first.items()}
        features = self.features or tuple(
            name for name in first if name != self.label and not ROW_INDEX.fullmatch(name)
        )
        self._check(train, first, features)
        return features, first

    def _fitted(self, train: FederatedData, learns: bool) -> Self:
        features, first = self.features_in(train)
        categories = dict.fromkeys(self.categories)
        given = self.categories if isinstance(self.categories, dict) else {}
        numbers = [name for name in features if name not in categories]
        lack_moments = [name for name in numbers if name not in self.moments] if self._uses_moments else []
        folders = self._source_names(train)
        lacks_classes = bool(folders or not isinstance(first[self.label], Tensor)) and not self.classes
        if learns:
            categorical = [*self.categories, self.label] if lacks_classes and not folders else [*self.categories]
            moments, counts = statistics_of(train, lack_moments, categorical)
            values = {
                name: [*seen]
                if given.get(name)
                else (settle_classes if name == self.label else settle_categories)(train, name, seen)
                for name, seen in counts.items()
            } | ({self.label: folders} if folders else {})
            is_class = not (lacks_classes or self.classes or self.regression) and self.label_above is None
            if is_class and first[self.label].ndim == 1 and getattr(root(train), "is_table", False):
                check_numbered(train, self.label)
        elif why := self.unstated():
            raise SettingsError(why)
        elif not self.features and len(features) > 1:
            raise SettingsError(_must_state("features"))
        elif lacks_classes:
            raise SettingsError(_must_state("classes"))
        elif lack_moments:
            raise SettingsError(_must_state("moments"))
        else:  # a site may well have none of a category's values, while the whole data must have some
            moments, values = {}, {}
        for name, known in ((name, Vocabulary(stated)) for name, stated in given.items()):
            if values.get(name) and all(known[value] < 0 for value in values[name]):
                raise DataError(
                    f"None of the values listed for {name!r} occurs. The data has, say, {values[name][0]!r}."
                )
        fitted = self.model_copy(
            update={
                "features": features,
                "categories": {name: tuple(given.get(name) or values[name]) for name in self.categories},
                "moments": self.moments | moments,
                "classes": self.classes or tuple(values.get(self.label, ())),
            }
        )
        if (lack_moments or lacks_classes or set(self.categories) - set(given)) and not is_public(train):
            fitted._learnt_from = source_digest(train)
        return fitted

    def unstated(self) -> str | None:
        """Returns an error message if the settings lack something that only the pooled data could supply."""
        if self.categories and not isinstance(self.categories, dict):
            return _must_state("categories")
        is_all_categories = self.features and set(self.features) <= set(self.categories)
        if self._uses_moments and not self.moments and not is_all_categories:
            return _must_state("moments")
        return None

    def _source_names(self, data: FederatedData) -> list[str]:
        """Returns the names by which the label's numbers are read: those of image folders, or where classes are stated.

        The numbers depend on which classes a site has; the names do not.
        """
        is_by_name = getattr(root(data), "format", "") == "image folders" or not all(map(is_numeral, self.classes))
        return class_names(data, self.label) if is_by_name else []

    @property
    def _uses_moments(self) -> bool:
        return self.standardize or self.missing == "mean"

    def _check(self, train: FederatedData, first: dict[str, Any], features: tuple[str, ...]) -> None:
        """Checks that the settings fit the columns of the `first` batch."""
        for name in (self.label, *features):
            known_column(name, first)
        chosen = dict.fromkeys(features)
        for name in (*self.categories, *self.moments):
            known_column(name, chosen, "The list of features")
        for name, (means, deviations) in self.moments.items():
            width = as_numbers(first[name]).shape[1] if isinstance(first[name], Tensor) else 1
            if {len(means), len(deviations)} - {1, width} or min(deviations) <= 0:
                raise SettingsError(
                    f"The moments of {name!r} should be [mean, deviation], each one number or {width}, "
                    "and the deviation positive."
                )
        if self.label in features or not features:
            raise SettingsError(f"features should name at least one column, and not the label {self.label!r}.")
        categories = set(self.categories)
        for name in features:
            if name not in categories and not isinstance(first[name], Tensor):
                raise _not_numbers(train, "feature", name, "list it under categories, or leave it out of features")
        if (self.regression or self.label_above is not None) and not isinstance(first[self.label], Tensor):
            raise _not_numbers(train, "label", self.label, "regression and label_above do not apply")


def _not_numbers(data: FederatedData, role: str, name: str, if_text: str) -> DataError:
    """Names a cell that keeps a column from being numbers: a word, or else an oddly written number."""
    odd = next((cell for cell in cells(data, name) if cell is not None and not may_be_number(cell)), None)
    if odd is None:
        odd = next((cell for cell in cells(data, name) if is_numeral(cell) and not _PLAIN_NUMBER.fullmatch(cell)), None)
    place, example = ("", "") if odd is None else (place_of(data, name, lambda cell: cell == odd), f" (it has {odd!r})")
    return DataError(
        f"{place}The {role} {name!r} is not all numbers{example}. Write it as a plain number, or add it to "
        f"missing_values if it marks a gap. If the column is text, {if_text}."
    )


def _must_state(setting: str) -> str:
    what = {
        "features": "the features and their order",
        "categories": "each category's values",
        "classes": "the label's classes",
        "moments": "the features' means and deviations",
    }[setting]
    return (
        f"No party sees all the data, so the plan must state {what}, as {setting}. "
        "`covey plan FILE` fills that in from a sample, and `covey stats` from the sites."
    )


def target_names(data: FederatedData, label: str) -> list[str]:
    """Returns the classes that the targets stand for, if they are known. A map of the user's may renumber them."""
    changing = (layer for layer in layers(data) if isinstance(layer, Mapped))
    last = next((layer for layer in changing if layer.changes_inputs or isinstance(layer, Renumbered)), None)
    if isinstance(last, Renumbered):
        return last.classes
    if not isinstance(last, Encoded):
        return [] if last else source_classes(data, label)
    fitted = last.fitted
    is_as_read = fitted.label_above is None and not fitted.regression
    return [*fitted.classes] or (target_names(last._source, fitted.label) if is_as_read else [])


def _samples(batch: dict[str, Any], numbers: list[str]) -> Iterator[tuple[tuple[str, ...], Tensor]]:
    """Yields columns' names with a row of values for each name, or for each channel of a lone column.

    Columns of plain numbers come together, since a wide table has thousands.
    """
    if scalars := tuple(name for name in numbers if batch[name].ndim == 1):
        yield scalars, side_by_side([batch[name] for name in scalars]).T.contiguous()
    for name in numbers:
        if batch[name].ndim > 1:
            yield (name,), as_numbers(batch[name]).transpose(0, 1).flatten(1).double()


def statistics_of(
    data: FederatedData, numbers: list[str], categorical: list[str], *, keeps_zero: bool = False
) -> tuple[dict[str, tuple[_Numbers, _Numbers]], dict[str, Counter[Any]]]:
    """Computes in one pass each number's mean and deviation (per channel for images), and counts each category.

    A constant's deviation is given as 1, unless it `keeps_zero`.
    """
    if not (numbers or categorical):
        return {}, {}
    sums: dict[tuple[str, ...], Tensor] = {}
    origins: dict[tuple[str, ...], Tensor] = {}  # subtracted first, against cancellation
    values: dict[str, Counter[Any]] = {name: Counter() for name in categorical}
    for batch in data.select([*numbers, *categorical]).pooled(256, shuffle=False):
        for names, samples in _samples(batch, numbers):
            if (infinite := samples.float().isinf()).any():
                raise not_finite("feature", names[int(infinite.nonzero()[0, 0]) if len(names) > 1 else 0])
            samples = samples - origins.setdefault(names, samples.nanmean(1, keepdim=True).nan_to_num())
            sums[names] = sums.get(names, 0) + torch.stack(
                [(~samples.isnan()).sum(1), samples.nansum(1), samples.square().nansum(1)]
            )
        for name in categorical:
            try:
                values[name].update(value for value in python_values(batch[name]) if value is not None)
            except TypeError:
                raise DataError(f"{name!r} holds lists, so it cannot be a category or a class.") from None
            if len(values[name]) > MOST_CATEGORIES:
                raise DataError(
                    f"{name!r} has more than {MOST_CATEGORIES:,} values, which is the limit for categories."
                )
    moments: dict[str, tuple[_Numbers, _Numbers]] = {}
    for names, (count, total, squares) in sums.items():
        mean = total / count.clamp(min=1)
        deviation = (squares / count.clamp(min=1) - mean**2).clamp(min=0).sqrt()
        pair = mean + origins[names][:, 0], torch.where(deviation > 0, deviation, 0 if keeps_zero else 1)
        means, deviations = (map(tuple, moment.view(len(names), -1).tolist()) for moment in pair)
        moments |= zip(names, zip(means, deviations, strict=True), strict=True)
    return {name: moments[name] for name in numbers}, values
