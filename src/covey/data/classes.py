"""Infers a label's classes and a category's values, and refuses those that look like mistakes."""

import logging
from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import combinations, islice, pairwise
from typing import Any

from covey.core import ClientId
from covey.data.locating import CellError, cells, place_of
from covey.data.spelling import MISSING_WORDS, VAGUE_WORDS, folded, is_numeral, merge_spellings
from covey.data.views import FederatedData
from covey.errors import DataError, abridged

logger = logging.getLogger("covey")

MOST_CATEGORIES = 10_000
_MOST_LABEL_SETS = 64


class Vocabulary(dict[Any, int]):
    """Maps values to their positions. Another spelling of a value gets its position, and any other value -1."""

    def __init__(self, values: Sequence[Any]) -> None:
        super().__init__((value, index) for index, value in enumerate(values))
        spellings = Counter(map(folded, self))
        self._folded = {key: index for value, index in self.items() if spellings[key := folded(value)] == 1}

    def __missing__(self, value: Any) -> int:
        return -1 if value is None else self._folded.get(folded(value), -1)


def settle_categories(data: FederatedData, name: str, counts: Counter[Any]) -> list[Any]:
    """Returns a category's values, sorted, each in its commonest spelling."""
    merged = _merge_and_warn(data, name, counts, "categories")
    for value in merged:
        if isinstance(value, str) and folded(value) in MISSING_WORDS:
            _warn_of_missing(data, name, value)
    return sorted(merged)


def settle_classes(data: FederatedData, label: str, counts: Counter[Any]) -> list[Any]:
    """Returns the classes of a label that is text, sorted, each in its commonest spelling."""
    merged = _merge_and_warn(data, label, counts, "classes")
    keep = f"If it is a class, state classes = {_shown(merged)}."
    for value, count in merged.items():
        if (word := folded(value)) in MISSING_WORDS or (word in VAGUE_WORDS and len(merged) < 20):
            is_rarest = len(merged) > 2 and all(count < other for key, other in merged.items() if key != value)
            if word in MISSING_WORDS or is_rarest:
                raise _label_error(
                    label,
                    value,
                    f"which looks like a missing value. Leave such rows out with missing_values = [{value!r}] and "
                    f"require = [{label!r}]. {keep}",
                )
            _warn_of_missing(data, label, value)
    kinds = [Counter({key: n for key, n in merged.items() if is_numeral(key) == kind}) for kind in (True, False)]
    rare, usual = sorted(kinds, key=Counter.total)
    if rare and len(kinds[1]) < 20:  # with more, it is a set of characters or words
        raise _label_error(
            label,
            next(iter(rare)),
            f"while most rows have {_shown(usual)}. Write all labels in one way, or add it to missing_values. {keep}",
        )
    _compare_clients(data, label, sorted(merged))
    return sorted(merged)


def check_numbered(data: FederatedData, label: str) -> None:
    """Checks a table's label that is a number, and so is itself the index of its class."""
    counts = Counter(cells(data, label))
    if all(value is not None and float(value).is_integer() for value in counts):  # else encoding says what is wrong
        refuse_outliers(label, counts, least=0)
        if (lowest := min(counts)) < 0:
            logger.warning(
                "%sThe label %r is %g, and classes count from 0. Unless your loss expects that, state classes = %s.",
                *(place_of(data, label, lambda cell: cell == lowest), label, lowest, _shown(counts)),
            )
        _compare_clients(data, label, sorted(counts))


def refuse_outliers(label: str, counts: Counter[Any], least: int) -> None:
    """Refuses a label from `least` up that lies far above the others, since a model needs an output for each number."""
    values, below = sorted(value for value in counts if value >= 0), 0
    for index, (previous, value) in enumerate(pairwise([-1, *values])):
        is_absurd = value >= max(10 * MOST_CATEGORIES, 100 * len(values))
        is_apart = value >= least and index >= 2 and previous < 2 * index and value > 4 * (previous + 1)
        if is_absurd or (is_apart and below >= 0.8 * counts.total()):
            others = f"the labels below it end at {int(previous)}" if index else "no label is lower"
            raise _label_error(
                label,
                value,
                f"and {others}, so a model would need {int(value) + 1:,} outputs. Fix it, or add it to missing_values. "
                f"If it is a class, state classes = {_shown(counts)}; if an amount, set regression = true.",
            )
        below += counts[value]


def _merge_and_warn(data: FederatedData, name: str, counts: Counter[Any], setting: str) -> Counter[Any]:
    """Merges the spellings of each value, and warns if there were several."""
    merged = merge_spellings(counts)
    if others := [value for value in counts if value not in merged]:
        usual = {folded(value): value for value in merged if isinstance(value, str)}
        logger.warning(
            "%sThe column %r has other spellings of its values. Read %s. If they differ, list them all under %s.",
            place_of(data, name, lambda cell: cell == others[0]),
            name,
            abridged((f"{value!r} as {usual[folded(value)]!r}" for value in others), 5),
            setting,
        )
    return merged


def _compare_clients(data: FederatedData, label: str, classes: list[Any]) -> None:
    """Looks for a site that writes its labels in another way: the clients fall into a few groups by their classes."""
    if len(data.client_ids) < 2:
        return
    known, column = Vocabulary(classes), cells(data, label)
    holders: dict[frozenset[int], ClientId] = {}
    for client, size in zip(data.client_ids, data.sizes.tolist(), strict=True):
        holders.setdefault(frozenset(known[value] for value in set(islice(column, size))) - {-1}, client)
        if len(holders) > _MOST_LABEL_SETS:
            return
    groups = [group for group in holders if len(group) > 1 and not any(group < other for other in holders)]
    are_disjoint = all(first.isdisjoint(second) for first, second in combinations(groups, 2))
    if len(groups) == 2 or (len(groups) == 3 and are_disjoint):
        one, other = (
            f"client {holders[group]!r} has {_shown(classes[index] for index in group)}" for group in groups[:2]
        )
        message = (
            f"{place_of(data, label, lambda cell: known[cell] in groups[1] - groups[0])}In the label {label!r}, "
            f"{other}, while {one}. Write the labels of all clients in one way. If all of these are classes, state "
            f"classes = {_shown(classes)}."
        )
        if are_disjoint and isinstance(classes[0], str):
            raise DataError(message)
        if len(data.client_ids) > 2 or are_disjoint:
            logger.warning("%s", message)


def _warn_of_missing(data: FederatedData, name: str, value: str) -> None:
    logger.warning(
        "%s%r in the column %r is taken as a value. If it marks a missing one, add it to missing_values.",
        *(place_of(data, name, lambda cell: cell == value), value, name),
    )


def _label_error(label: str, value: Any, rest: str) -> CellError:
    shown = repr(value) if isinstance(value, str) else folded(value)
    return CellError(f"The label {label!r} is {shown}, {rest}", label, lambda cell: cell == value)


def _shown(values: Iterable[Any]) -> str:
    names = [value if isinstance(value, str) else folded(value) for value in sorted(values)]
    return str(names) if len(names) <= 10 else f"{str(names[:10])[:-1]}, ...]"
