"""Thin commands. Each imports what it needs when it runs, so that `--help` does not wait for torch."""

import json
import math
from collections.abc import Mapping
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import covey
from covey.cli import data

if TYPE_CHECKING:
    from covey.config import ExperimentFile

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)
app.add_typer(data.app, name="data")

File = Annotated[Path, typer.Argument(metavar="FILE", help="An experiment file (TOML).", show_default=False)]
Out = Annotated[str | None, typer.Option(metavar="DIR", help="The run folder. Without one, nothing is saved.")]
Set = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="Change a setting, such as client.lr=0.1. Repeatable."),
]
Rounds = Annotated[int | None, typer.Option(help="The total of rounds, in place of the file's.")]
Engine = Annotated[str | None, typer.Option(metavar="NAME", help="auto, sequential or stacked.")]
Block = Annotated[int | None, typer.Option(help="The most clients in one unit of work.")]
Workers = Annotated[int | None, typer.Option(help="Worker processes. With 1, clients run in this process.")]
Threads = Annotated[int | None, typer.Option(help="The total of compute threads.")]
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Discard the run in DIR and start afresh.")]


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
    print(f"FedAvg on handwritten digits, from {path}\n\n{file.experiment.explain(**_how(file))}\n", flush=True)
    _train(file, out)


@app.command()
def run(
    file: File,
    out: Out = None,
    settings: Set = None,
    rounds: Rounds = None,
    engine: Engine = None,
    block: Block = None,
    workers: Workers = None,
    threads: Threads = None,
    overwrite: Overwrite = False,
    centralized: Annotated[
        bool, typer.Option("--centralized", help="Train on the pooled data, as a baseline.")
    ] = False,
    checkpoint_seconds: Annotated[float, typer.Option(help="The time between checkpoints.")] = 30.0,
) -> None:
    """Run an experiment, or resume or extend the one in DIR."""
    settings = [*(settings or ()), *["centralized=true"] * centralized]
    loaded = _load(file, settings, engine, block, workers, threads, rounds)
    _train(loaded, out, overwrite=overwrite, checkpoint_seconds=checkpoint_seconds)


@app.command()
def explain(
    file: File,
    settings: Set = None,
    engine: Engine = None,
    block: Block = None,
    workers: Workers = None,
    threads: Threads = None,
) -> None:
    """Show the engine, blocks, workers, memory and bytes, without training."""
    loaded = _load(file, settings, engine, block, workers, threads)
    print(loaded.experiment.explain(**_how(loaded)))


@app.command()
def evaluate(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="A run folder.", show_default=False)],
    split: Annotated[
        list[str] | None, typer.Option("--split", "--on", help="train, validation or test. Repeatable.")
    ] = None,
    settings: Set = None,
    file: Annotated[Path | None, typer.Option(help="An experiment file to use in place of the recorded one.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
) -> None:
    """Show a saved model's metrics."""
    from covey.config import load_recorded

    loaded = covey.load(file, settings or ()) if file else load_recorded(folder, settings or ())
    figures = loaded.experiment.evaluate(folder, on=split)  # type: ignore[arg-type]  # checked there
    if as_json:
        print(json.dumps({name: value if math.isfinite(value) else None for name, value in figures.items()}))
    else:
        _print_figures(figures)


def _load(
    file: Path,
    settings: list[str] | None,
    engine: str | None,
    block: int | None,
    workers: int | None,
    threads: int | None,
    rounds: int | None = None,
) -> "ExperimentFile":
    flags = {
        "engine": engine,
        "block": block,
        "resources.workers": workers,
        "resources.threads": threads,
        "rounds": rounds,
    }
    return covey.load(
        file, [*(settings or ()), *(f"{key}={value}" for key, value in flags.items() if value is not None)]
    )


def _how(file: "ExperimentFile") -> dict[str, Any]:
    return {"engine": file.engine, "block": file.block, "resources": file.resources}


def _train(file: "ExperimentFile", out: str | None, **options: Any) -> None:
    from covey.progress import evaluated_figures

    if file.rounds is None:
        raise covey.SettingsError("How many rounds? Put rounds = 100 at the top of the file, or pass --rounds.")
    done = file.experiment.run(file.rounds, out, **_how(file), **options)
    saved = (
        f"The model is {done.folder / 'model.safetensors'}"
        if done.folder
        else "Nothing was saved; --out DIR keeps a run."
    )
    print(f"Done after round {done.round}. {saved}")
    _print_figures(evaluated_figures(done.metrics))


def _print_figures(figures: Mapping[str, float | None]) -> None:
    for name, value in figures.items():
        print(f"{name:<{max(map(len, figures))}}  {math.nan if value is None else value:.6g}")
