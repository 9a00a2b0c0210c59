"""Helpers that the papers' commands share."""

import shlex
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import covey
from covey.cli.options import overrides, start_early

if TYPE_CHECKING:
    from covey.config.text import Table


def flag(names: str, help: str = "", **limits: Any) -> Any:
    """Returns an option that keeps its published spelling, underscores included."""
    return typer.Option(*(f"--{name}" for name in names.split()), help=help, **limits)


PrintConfig = Annotated[bool, flag("print-config", "Print the experiment file, and train nothing.")]


def count_examples(source: "Table") -> int:
    """The training examples in the files that a `[data]` table names."""
    from covey.config.sources import Data

    loaded = Data(**source, partition={"kind": "iid", "clients": 1}).load(Path.cwd(), 0).splits
    if "test" not in loaded:
        raise covey.DataError(f"{source['path']} has no test data. Name the folder that holds all the dataset's files.")
    return int(loaded["data"].sizes.sum())


def count_parameters(model: "Table") -> int:
    from covey.config.kinds import PARTS

    return sum(parameter.numel() for parameter in PARTS["model"].build(model)().parameters())


def with_overrides(table: "Table", context: typer.Context, **computed: object) -> "Table":
    from covey.config.text import override

    return override(table, overrides(context, **computed))


def print_table(table: "Table", cohort: int) -> None:
    """Prints the table as an experiment file, after the checks that need no data."""
    import tomli_w

    from covey.config.kinds import PARTS

    parts = {name: family.build(table[name]) for name, family in PARTS.items() if name in table}
    if why := "aggregator" in parts and parts["aggregator"].objection(cohort):
        raise covey.SettingsError(f"{why}. Use more workers, or have the rule tolerate fewer faulty ones.")
    if "compressor" in parts:
        parts["compressor"].check(count_parameters(table["model"]))
    print(tomli_w.dumps(table), end="")


def load_table(table: "Table") -> "covey.ExperimentFile":
    start_early(table)
    from covey.config.build import from_table

    print(shlex.join(["covey", *sys.argv[1:]]), flush=True)
    return from_table(table, Path.cwd(), " ".join(["covey", *sys.argv[1:3]]))


def print_line(text: str) -> None:
    """Prints a line. On a terminal it overwrites the progress bar, which is then drawn again below."""
    print(f"\r\x1b[K{text}" if sys.stdout.isatty() else text, flush=True)


def value_of(record: dict[str, Any], name: str) -> float:
    return float("nan") if record.get(name) is None else float(record[name])
