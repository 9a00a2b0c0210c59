"""Names the runs of a report that is not of one sweep."""

import json
import math
import os
import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from covey.runs.labels import labels_of

RUN = "run"


def labels_of_runs(runs: Sequence[tuple[str, Mapping[str, Any]]]) -> list[dict[str, str]]:
    """Labels each run, given its folder and settings. Those that differ only in their seed get the same labels.

    A run goes by its folder's name, unless the runs fill a grid of settings, which a heat map then needs.
    """
    compared = [_compared(settings) for _, settings in runs]
    columns = {key: [settings.get(key) for settings in compared] for each in compared for key in each}
    axes = {key: labels_of(values) for key, values in columns.items() if len(set(map(_text, values))) > 1}
    seeds = [settings.get("seed") for _, settings in runs]
    methods = defaultdict(list)
    for index, settings in enumerate(compared):
        methods[_text(settings)].append(index)
    are_distinct = all(len({seeds[index] for index in group}) == len(group) for group in methods.values())
    if are_distinct and len(methods) == 1:
        return [{} for _ in runs]
    if are_distinct and len(axes) > 1 and math.prod(len(set(labels)) for labels in axes.values()) == len(methods):
        return [{key: labels[index] for key, labels in axes.items()} for index in range(len(runs))]
    folders, names = _relative([folder for folder, _ in runs]), {}
    groups = list(methods.values()) if are_distinct else [[index] for index in range(len(runs))]
    for group in groups:
        plain = {_without_seed(folders[index], seeds[index]) for index in group}
        names[group[0]] = (len(group) > 1 and len(plain) == 1 and plain.pop()) or folders[group[0]]
    counts = Counter(names.values())
    labels = {
        index: name if counts[name] == 1 else f"{name} {number}"
        for number, (group, name) in enumerate(zip(groups, names.values(), strict=True), 1)
        for index in group
    }
    return [{RUN: labels[index]} for index in range(len(runs))]


def _compared(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the settings that make a method. How often it is evaluated does not."""
    fine_tune = (settings.get("evaluation") or {}).get("fine_tune")
    return {key: value for key, value in settings.items() if key not in ("seed", "evaluation")} | {
        "fine_tune": fine_tune
    }


def _text(value: Any) -> str:
    return json.dumps(value, sort_keys=True)


def _relative(folders: Sequence[str]) -> list[str]:
    """Returns the folders without the parents that all of them share."""
    paths = list(map(Path, folders))
    parents = [path.parent for path in paths if path.is_absolute()]
    return [str(path.relative_to(os.path.commonpath(parents)) if path.is_absolute() else path) for path in paths]


def _without_seed(name: str, seed: Any) -> str:
    """Takes the last mention of the seed out of a name, so that "ditto-seed2" and "ditto/2" become "ditto"."""
    mentions = list(re.finditer(rf"[-_/ ]*(seed[-_=]?|(?<![a-z])s)?(?<![\d.]){seed}(?!\.?\d)", name))
    return (name[: mentions[-1].start()] + name[mentions[-1].end() :]).strip("-_/ ") if mentions else name
