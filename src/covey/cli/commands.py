"""The main commands. Each imports what it needs when it runs, so that `--help` does not wait for torch."""

import json
import math
import re
import shlex
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

import covey
from covey.cli import data, federation, paper, pki
from covey.cli.options import (
    Autocast,
    Block,
    CheckpointSeconds,
    ContinueFrom,
    Device,
    Engine,
    File,
    Json,
    Memory,
    Out,
    Overwrite,
    Ray,
    Rounds,
    Set,
    Threads,
    Workers,
    overrides,
    print_metrics,
    print_outcome,
    start_early,
    train,
)

if TYPE_CHECKING:
    from covey.runs.run import Run

SavedRun = Annotated[
    Path, typer.Argument(metavar="RUN", help="A run folder, or its best.safetensors.", show_default=False)
]
Client = Annotated[str | None, typer.Option(metavar="ID", help="Use this client's personal model.")]
Base = Annotated[Path | None, typer.Option(metavar="DIR", help="The base model's folder, if it has moved.")]
ChangedCode = Annotated[bool, typer.Option("--changed-code", help="Use your code although it was edited since.")]

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)
app.add_typer(data.app, name="data")
app.add_typer(paper.app, name="paper")
app.add_typer(federation.app)
app.add_typer(pki.app, name="pki")


def _show_version(asked: bool) -> None:
    if asked:
        print(f"covey {version('covey')}")
        raise typer.Exit


@app.callback()
def _covey(
    _: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """Federated learning for PyTorch."""


@app.command()
def demo(out: Out = None) -> None:
    """A short offline run on real handwritten digits."""
    path = Path(__file__).with_name("demo.toml")
    file = covey.load(path)
    print(f"FedAvg on handwritten digits, from {path}\n\n{file.experiment.explain(**file.how)}\n", flush=True)
    print_outcome(train(file, out))


@app.command()
def init(
    source: data.Source,
    label: Annotated[str | None, typer.Option(metavar="COLUMN", help="The column to predict.")] = None,
    client: data.Client = None,
    settings: data.Set = None,
    out: Annotated[Path, typer.Option(metavar="FILE", help="The file to write.")] = Path("experiment.toml"),
) -> None:
    """Write a commented experiment file for your own data."""
    from covey.config.starter import write_starter_file

    text = write_starter_file(out.expanduser(), source, data.reading_options(client, settings), label)
    print(f"{text}\nWrote {out}. Check it, and then: covey run {shlex.quote(str(out))} --out runs/first")


@app.command()
def run(
    context: typer.Context,
    file: File,
    out: Out = None,
    settings: Set = None,
    rounds: Rounds = None,
    engine: Engine = None,
    block: Block = None,
    workers: Workers = None,
    threads: Threads = None,
    memory: Memory = None,
    device: Device = None,
    autocast: Autocast = False,
    ray: Ray = None,
    on_error: Annotated[str | None, typer.Option(metavar="WHAT", help="When a client raises: stop or skip.")] = None,
    timeout: Annotated[float | None, typer.Option(help="End a worker that spends more seconds on one block.")] = None,
    overwrite: Overwrite = False,
    continue_from: ContinueFrom = None,
    centralized: Annotated[
        bool, typer.Option("--centralized", help="Train on the pooled data, as a baseline.")
    ] = False,
    local_only: Annotated[
        bool, typer.Option("--local-only", help="Let each client train alone, as a baseline.")
    ] = False,
    checkpoint_seconds: CheckpointSeconds = 30.0,
    profile: Annotated[bool, typer.Option("--profile", help="At the end, show where a round's time went.")] = False,
) -> None:
    """Run an experiment, or resume or extend the one in DIR."""
    start_early(file, overrides(context))
    loaded = covey.load(file, overrides(context))
    done = train(loaded, out, overwrite=overwrite, continue_from=continue_from, checkpoint_seconds=checkpoint_seconds)
    print_outcome(done)
    if profile:
        print(f"\n{done.profile}")


@app.command()
def explain(
    context: typer.Context,
    file: File,
    settings: Set = None,
    engine: Engine = None,
    block: Block = None,
    workers: Workers = None,
    threads: Threads = None,
    memory: Memory = None,
    device: Device = None,
    autocast: Autocast = False,
    ray: Ray = None,
) -> None:
    """Show the engine, blocks, workers, threads, memory and bytes, without training."""
    loaded = covey.load(file, overrides(context))
    print(loaded.experiment.explain(loaded.rounds, **loaded.how))


@app.command()
def evaluate(
    context: typer.Context,
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="A run folder.", show_default=False)],
    split: Annotated[
        list[str] | None, typer.Option("--split", "--on", help="train, validation or test. Repeatable.")
    ] = None,
    settings: Set = None,
    file: Annotated[Path | None, typer.Option(help="An experiment file to use in place of the recorded one.")] = None,
    threads: Threads = None,
    device: Device = None,
    as_json: Json = False,
) -> None:
    """Show a saved model's metrics."""
    from covey.config import load_recorded

    loaded = covey.load(file, overrides(context)) if file else load_recorded(folder, overrides(context))
    metrics = loaded.experiment.evaluate(folder, on=split, resources=loaded.resources)  # checked there
    if as_json:
        print(json.dumps({name: value if math.isfinite(value) else None for name, value in metrics.items()}))
    else:
        print_metrics(metrics)


@app.command()
def predict(
    folder: SavedRun,
    files: Annotated[
        list[Path],
        typer.Argument(metavar="FILE...", help="Tables, pictures, a folder or a pattern.", show_default=False),
    ],
    out: Annotated[Path | None, typer.Option(metavar="CSV", help="Without it, the table is printed.")] = None,
    client: Client = None,
    keep: Annotated[
        list[str] | None, typer.Option(metavar="COLUMN", help="Copy this column, such as an id. Repeatable.")
    ] = None,
    settings: Annotated[
        list[str] | None,
        typer.Option("--set", metavar="KEY=VALUE", help="How to read the files, such as sheet=2024. Repeatable."),
    ] = None,
    base: Base = None,
    changed_code: ChangedCode = False,
) -> None:
    """Predict on new rows, pictures or text, through the run's own preprocessing."""
    from covey.config.text import override
    from covey.inference.predictions_file import write_predictions

    opened, reading = covey.open_run(folder, base=base, changed_code=changed_code), override({}, settings or ())
    reading = reading.pop("data", {}) | reading
    if taken := reading.keys() & {"rows", "client", "keep"}:
        raise covey.SettingsError(f"--set {min(taken)} does not apply here. See --client and --keep.")
    kept, personal = list(dict.fromkeys(["file"] * (len(files) > 1) + (keep or []))), _client_id(opened, client)
    batches = (batch for file in files for batch in opened.predict_batches(file, client=personal, keep=kept, **reading))
    rows = write_predictions(batches, out and out.expanduser(), files)
    if out:
        print(f"Wrote {rows:,} row{'s' * (rows != 1)} to {out}")


@app.command()
def export(
    folder: SavedRun,
    out: Annotated[Path, typer.Option(metavar="DIR", help="A new folder for the model.")],
    client: Client = None,
    base: Base = None,
    changed_code: ChangedCode = False,
) -> None:
    """Save a model with its preprocessing and class names, for use without Covey."""
    opened = covey.open_run(folder, base=base, changed_code=changed_code)
    print(f"Wrote {covey.export(opened, out, client=_client_id(opened, client))}")


def _client_id(opened: "Run", written: str | None) -> str | int | None:
    """Converts a numeric id to an int, unless the run has it as text. A command line cannot tell 7 from "7"."""
    states = opened._saved.states
    is_number = written and re.fullmatch(r"-?\d+", written) and states and not states.local(written)
    return int(written) if written and is_number else written


@app.command()
def sweep(
    context: typer.Context,
    file: Annotated[Path, typer.Argument(metavar="FILE", help="A sweep file (TOML).", show_default=False)],
    out: Annotated[str, typer.Option(metavar="DIR", help="The sweep's folder.")],
    settings: Set = None,
    rounds: Rounds = None,
    workers: Annotated[
        int | None, typer.Option(help="How many runs go at once. With 1, they run in this process.")
    ] = None,
    threads: Threads = None,
    memory: Memory = None,
    device: Device = None,
    ray: Ray = None,
    overwrite: Overwrite = False,
) -> None:
    """Run or resume named variants of an experiment, or a grid of its settings."""
    start_early(file, overrides(context))
    results = covey.sweep(file, out, overrides=overrides(context), overwrite=overwrite)
    print(f"{results}\n\nEvery run is in {results.folder / 'results.csv'}. `covey report` draws them.")
    if not any(row["status"] in ("done", "diverged") for row in results):
        raise (covey.SettingsError if results[0]["status"] == "invalid" else covey.RunError)(results[0]["reason"])


@app.command()
def report(
    folders: Annotated[list[Path], typer.Argument(metavar="DIR...", help="Runs, a folder of runs, or a sweep.")],
    out: Annotated[
        Path | None, typer.Option(metavar="PAGE", help="By default report.html in the first folder.")
    ] = None,
    metric: Annotated[str | None, typer.Option(metavar="NAME", help="The metric to compare runs by.")] = None,
    figures: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Also save figures as PNG and PDF, and tables as CSV and LaTeX.")
    ] = None,
    unprotected: Annotated[
        bool, typer.Option("--unprotected", help="Also show what a private run's epsilon does not cover.")
    ] = False,
) -> None:
    """Write one HTML page of figures, also of runs that are still going."""
    page = out or folders[0] / "report.html"
    print(f"Wrote {covey.report(folders, page, metric=metric, figures=figures, unprotected=unprotected)}")
