"""The options that several commands share, and how they print metrics."""

import json
import math
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from covey.errors import CoveyError

if TYPE_CHECKING:
    from covey.config import ExperimentFile
    from covey.config.text import Table
    from covey.runs.run import Run

File = Annotated[Path, typer.Argument(metavar="FILE", help="An experiment file (TOML).", show_default=False)]
Out = Annotated[str | None, typer.Option(metavar="DIR", help="The run folder. Without one, nothing is saved.")]
Set = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="Change a setting, such as client.lr=0.1. Repeatable."),
]
Rounds = Annotated[int | None, typer.Option(help="The total number of rounds, in place of the file's.")]
Engine = Annotated[str | None, typer.Option(metavar="NAME", help="auto, sequential, stacked or resident.")]
Block = Annotated[int | None, typer.Option(help="The most clients in one unit of work.")]
Workers = Annotated[int | None, typer.Option(help="Worker processes. With 1, clients run in this process.")]
Threads = Annotated[int | None, typer.Option(help="The total number of compute threads.")]
Memory = Annotated[str | None, typer.Option(metavar="SIZE", help="The memory for the whole run, such as 4GB.")]
Device = Annotated[str | None, typer.Option(metavar="NAME", help="auto, cpu, cuda, cuda:all or cuda:0,cuda:2.")]
Autocast = Annotated[bool, typer.Option("--autocast", help="Run the forward pass in bfloat16.")]
Ray = Annotated[str | None, typer.Option(metavar="ADDRESS", help="Run clients on Ray: local, auto or HOST:PORT.")]
ContinueFrom = Annotated[
    Path | None, typer.Option(metavar="DIR", help="Continue this run, with changed settings, code or data.")
]
CheckpointSeconds = Annotated[float, typer.Option(help="The seconds between checkpoints.")]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Discard the run in DIR and start from scratch.")]


_SETTING_FLAGS = {
    "": ("engine", "block", "rounds", "centralized", "local_only"),
    "resources.": ("workers", "threads", "threads_per_worker", "memory", "device", "autocast", "ray"),
    "faults.": ("on_error", "timeout"),
}
"""The flags that stand for a setting of the same name, by that setting's table."""


def overrides(context: typer.Context, **computed: object) -> list[str]:
    """Returns a command's `--set` values, and then its `_SETTING_FLAGS` and `computed` ones in the same form."""
    given = {name: value for name, value in (context.params | computed).items() if value is not False}
    flags = ((table + name, given.get(name)) for table, names in _SETTING_FLAGS.items() for name in names)
    assignments = (f"{key}={json.dumps(value, ensure_ascii=False)}" for key, value in flags if value is not None)
    return [*(context.params["settings"] or ()), *assignments]


def start_early(source: "Path | Table", settings: Iterable[str] = ()) -> None:
    """Starts the workers' fork server, if the file or table may need it, to import torch while this process does."""
    from covey.config.text import override, read_table
    from covey.runtime.processes import expect_pool

    with suppress(CoveyError, OSError, TypeError, AttributeError):  # loading the file reports these errors
        if isinstance(source, Path) and not source.is_file():  # a pipe can be read only once
            return
        table = override(read_table(source) if isinstance(source, Path) else source, settings)
        expect_pool(table.get("resources", {}), table.get("faults", {}).get("timeout"))


def train(file: "ExperimentFile", out: str | Path | None, *callbacks: Any, **options: Any) -> "Run":
    callbacks = (*file.callbacks, *callbacks)
    return file.experiment.run(file.required_rounds(), out, callbacks=callbacks, **file.how, **options)


def print_metrics(metrics: Mapping[str, float | None]) -> None:
    from covey.trainer.progress import shown_value

    for name, value in metrics.items():
        print(f"{name:<{max(map(len, metrics))}}  {shown_value(name, value, digits=6)}")


def print_outcome(done: "Run") -> None:
    from covey.trainer.progress import evaluation_metrics

    model = done.folder and done.folder / ("adapter" if done._saving.has_adapter else "model.safetensors")
    print(
        f"Done after round {done.round}.",
        f"The model is {model}" if model else "Nothing was saved; --out DIR keeps a run.",
    )
    metrics = evaluation_metrics(done.metrics)
    if "epsilon" in done.metrics:
        metrics = {**metrics, "epsilon": math.inf if done.metrics["epsilon"] is None else done.metrics["epsilon"]}
    print_metrics(metrics)
