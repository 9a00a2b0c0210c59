"""Expands named variants and a grid of settings into cells, and builds each cell's experiment."""

import hashlib
import itertools
import json
import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from covey.config.build import KEYS, ExperimentFile, from_table
from covey.config.text import Table, assigned, override, read_table
from covey.core import Record
from covey.core.part import describe
from covey.errors import SettingsError, suggest
from covey.runs.labels import labels_of

MOST_CELLS, VARIANT = 10_000, "variant"
_NONE = ("none", {"kind": "none"})


@dataclass(frozen=True)
class Cell:
    values: Mapping[str, Any]
    """Its value on each axis. On the axis "variant" that is a name."""
    labels: Mapping[str, str]
    variant: Mapping[str, Any] = field(default_factory=dict)
    """The settings that its variant changes."""

    @property
    def from_grid(self) -> dict[str, Any]:
        return {key: value for key, value in self.values.items() if key != VARIANT}

    @property
    def name(self) -> str:
        """The name of the cell's folder. It depends only on the cell's values, so that a grid can grow."""
        described = describe(dict(sorted(self.values.items())), defaults=False)
        words = (value.get("kind", "") if isinstance(value, dict) else value for value in described.values())
        text = "_".join(re.sub(r"[^A-Za-z0-9.]+", "-", str(word)).strip("-.")[:20] for word in words)
        described |= {"changes": describe(self.variant, defaults=False)} if self.variant else {}
        digest = hashlib.blake2b(json.dumps(described, sort_keys=True).encode(), digest_size=4).hexdigest()
        return f"{text[:80]}_{digest}"

    def __str__(self) -> str:
        return f"running {', '.join(f'{key}={label}' for key, label in self.labels.items())}"


def cells_of(grid: Any, variants: Any = None) -> list[Cell]:
    """Returns each variant under each combination in the grid. The seed changes slowest, for an early full picture."""
    axes = dict(_axes(grid)) if isinstance(grid, Mapping) else {}
    if not axes and (grid or not variants):
        raise SettingsError(
            "A sweep needs a [grid] of settings, each with a list of values, as in seed = [0, 1, 2]; or [variants]."
        )
    for key in axes:
        if (top := key.partition(".")[0]) not in KEYS:
            raise SettingsError(f"The grid's key {key!r} is no setting. {suggest(top, KEYS)}")
    if variants:
        _check_variants(variants, axes)
        axes = {VARIANT: list(variants), **axes}
    if (count := math.prod(map(len, axes.values()))) > MOST_CELLS:
        raise SettingsError(f"The grid has {count:,} cells, and the limit is {MOST_CELLS:,}. Cut it into several.")
    labelled = {}
    for key in sorted(axes, key=lambda key: key != "seed"):
        described = [describe(value, defaults=False) for value in axes[key]]
        if len({json.dumps(value, sort_keys=True) for value in described}) < len(described):
            raise SettingsError(f"The grid's {key} has a value twice, or two functions of one name. List each once.")
        labelled[key] = list(zip(axes[key], labels_of(described), strict=True))
    cells = []
    for choice in itertools.product(*labelled.values()):
        values, labels = (dict(zip(labelled, column, strict=True)) for column in zip(*choice, strict=True))
        cells.append(Cell(values, labels, variants[values[VARIANT]] if variants else {}))
    return cells


def _check_variants(variants: Any, axes: Iterable[str]) -> None:
    if not isinstance(variants, Mapping) or not all(
        isinstance(name, str) and name.strip() and isinstance(changes, Mapping) for name, changes in variants.items()
    ):
        raise SettingsError("Each variant is a name with a table of the settings that it changes, as [variants.FedBN].")
    for name, changes in variants.items():
        for keys, _ in _changes(changes):
            if keys[0] not in KEYS:
                raise SettingsError(
                    f"The variant {name!r} has the key {keys[0]!r}, which is no setting. {suggest(keys[0], KEYS)}"
                )
            if clash := next((key for key in axes if f"{'.'.join(keys)}.".startswith(f"{key}.")), None):
                raise SettingsError(f"Both the grid and the variant {name!r} set {clash}. Set it in one of them.")


def _changes(table: Mapping[str, Any], path: Sequence[str] = ()) -> Iterator[tuple[list[str], Any]]:
    """Yields the path and value of each setting in a variant's table, so that it changes the base as `--set` would."""
    for key, value in table.items():
        keys = [*path, key] if path else str(key).split(".")
        yield from _changes(value, keys) if isinstance(value, Mapping) and value else [(keys, value)]


def _axes(grid: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Sequence[Any]]]:
    for key, values in grid.items():
        if isinstance(values, Mapping):  # TOML reads client.lr = [...] as a table
            yield from _axes(values, f"{prefix}{key}.")
        elif (
            isinstance(values, Iterable)
            and not isinstance(values, str | Record)
            and (listed := list(itertools.islice(values, MOST_CELLS + 1)))
        ):
            yield prefix + key, listed
        else:
            raise SettingsError(f"The grid's {prefix}{key} should be a list of one value or more, but is {values!r}.")


@dataclass(frozen=True)
class FromFile:
    table: Table
    folder: Path
    name: str

    @classmethod
    def read(cls, path: Path, overrides: Iterable[str]) -> tuple["FromFile", Any, Any]:
        """Returns the base experiment with the sweep file's other keys applied, the grid, and the variants."""
        sweep, folder = read_table(path), path.resolve().parent
        if not isinstance(base := sweep.pop("base", None), str | None):
            raise SettingsError(f"{path}: base should be the path of an experiment file, but is {base!r}.")
        file = folder / Path(base).expanduser() if base else path
        table = override(_merged(read_table(file) if base else {}, sweep), overrides)
        grid, variants = table.pop("grid", None), table.pop("variants", None)
        name = f"{path} or its base {base}" if base and sweep.keys() - {"grid"} else str(base or file)
        return cls(table, file.resolve().parent, name), grid, variants

    def table_of(self, cell: Cell) -> Table:
        table = self.table
        for changes in (_changes(cell.variant), ((key.split("."), value) for key, value in cell.from_grid.items())):
            table = assigned(table, ((keys, None if value in _NONE else value) for keys, value in changes))
        return table

    def recorded(self) -> Any:
        return json.loads(json.dumps(self.table, default=str), parse_constant=str)

    def build(self, cell: Cell) -> ExperimentFile:
        return from_table(self.table_of(cell), self.folder, self.name)


def _merged(base: Table, changes: Table) -> Table:
    """Applies changes as `--set` would: a new kind replaces its whole table."""
    if changes.get("kind", base.get("kind")) != base.get("kind"):
        return changes
    inner = {
        key: _merged(base[key], value)
        for key, value in changes.items()
        if isinstance(value, dict) and isinstance(base.get(key), dict)
    }
    return base | changes | inner


@dataclass(frozen=True)
class FromPython:
    file: ExperimentFile

    def recorded(self) -> Any:
        """Returns None, since only a run can tell whether code and data from Python are unchanged."""
        return None

    def build(self, cell: Cell) -> ExperimentFile:
        values = {**cell.variant, **cell.from_grid}
        how = {key: values.pop(key) for key in ("rounds", "engine", "block") if key in values}
        baselines = [name for name in ("centralized", "local_only") if values.pop(name, False)]
        experiment = _replaced(self.file.experiment, values)
        for name in baselines:
            experiment = getattr(experiment, name)()
        return replace(self.file, experiment=experiment, **how)


def _replaced(record: Any, changes: Mapping[str, Any]) -> Any:
    """Applies dotted changes to a record all at once, since a part of them may not validate."""
    if not isinstance(record, Record):
        raise SettingsError(f"Cannot set {next(iter(changes))} of {record!r}. Give the grid whole values for it.")
    whole = {key: value for key, value in changes.items() if "." not in key}
    for top in {key.partition(".")[0] for key in changes.keys() - whole.keys()}:
        inner = {key.partition(".")[2]: value for key, value in changes.items() if key.startswith(f"{top}.")}
        whole[top] = _replaced(whole.get(top, getattr(record, top, None)), inner)
    return record.replace(**whole)
