"""`covey paper fedopt`: `federated_trainer` of Reddi et al., Adaptive Federated Optimization, 2021."""

import logging
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple

import typer

import covey
from covey.cli.options import Device, Overwrite, Set, Threads, Workers, print_metrics, train
from covey.cli.paper.fedopt_flags import TASK_FLAGS, WITHOUT_EFFECT, optimizer_table, parse
from covey.cli.paper.flags import PrintConfig, flag, load_table, print_table, with_overrides
from covey.errors import suggest

if TYPE_CHECKING:
    from covey.config.text import Table

logger = logging.getLogger("covey")


class _Task(NamedTuple):
    source: str
    settings: "Table"
    newer_name: str
    newer_settings: "Table"
    """What changed when the program took its tasks from TensorFlow Federated."""


_TASKS = {
    "cifar100": _Task("cifar100", {"kind": "cifar100"}, "cifar100_image", {"augment": False}),
    "emnist_cr": _Task("emnist", {"kind": "emnist"}, "emnist_character", {}),
    "emnist_ae": _Task(
        "emnist", {"kind": "emnist", "network": "autoencoder"}, "emnist_autoencoder", {"reduction": "mean"}
    ),
    "shakespeare": _Task("shakespeare", {"kind": "shakespeare"}, "shakespeare_character", {}),
    "stackoverflow_nwp": _Task("stackoverflow", {"kind": "stackoverflow-word"}, "stackoverflow_word", {}),
    "stackoverflow_lr": _Task("stackoverflow", {"kind": "stackoverflow-tag"}, "stackoverflow_tag", {"among": "known"}),
}
_MODELS: dict[str, dict[str, "Table"]] = {
    "cifar100": {"resnet18": {}},
    "emnist": {"cnn_dropout": {"network": "cnn"}, "cnn": {"network": "fedavg-cnn"}, "2nn": {"network": "2nn"}},
}
"""The task settings for each `model_id` of the later program, whose `cnn` is not the older program's."""
_OLDER_NAMES = {name: older for older, task in _TASKS.items() for name in (older, task.newer_name)}


def fedopt(
    context: typer.Context,
    task: Annotated[str, flag("task", f"One of {', '.join(_OLDER_NAMES)}.")],
    client_optimizer: Annotated[str, flag("client_optimizer", "sgd, adagrad or adam.")],
    client_learning_rate: Annotated[float, flag("client_learning_rate")],
    server_optimizer: Annotated[str, flag("server_optimizer", "sgd, adagrad, adam or yogi.")],
    server_learning_rate: Annotated[float, flag("server_learning_rate")],
    experiment_name: Annotated[
        str | None, flag("experiment_name", "The run's folder, inside --root_output_dir.")
    ] = None,
    root_output_dir: Annotated[Path, flag("root_output_dir")] = Path("runs"),
    total_rounds: Annotated[int, flag("total_rounds", min=1)] = 200,
    clients_per_round: Annotated[int, flag("clients_per_round", min=1)] = 10,
    client_epochs_per_round: Annotated[int, flag("client_epochs_per_round", min=1)] = 1,
    client_batch_size: Annotated[int, flag("client_batch_size", min=1)] = 20,
    seed: Annotated[int, flag("client_datasets_random_seed", "Seeds all randomness.", min=0)] = 1,
    rounds_per_eval: Annotated[int, flag("rounds_per_eval", min=1)] = 1,
    max_examples: Annotated[int | None, flag("max_elements_per_client", "-1 for all.", min=-1)] = None,
    examples: Annotated[int | None, flag("num_validation_examples", "-1 for all.", min=-1)] = None,
    data: Annotated[Path | None, flag("data", "The dataset's files, in place of a download.", metavar="PATH")] = None,
    centralized: Annotated[bool, flag("centralized", "Train on the pooled data, as a baseline.")] = False,
    print_config: PrintConfig = False,
    overwrite: Overwrite = False,
    settings: Set = None,
    workers: Workers = None,
    threads: Threads = None,
    device: Device = None,
) -> None:
    """Adaptive federated optimisation: FedAvg, FedAvgM, FedAdagrad, FedAdam and FedYogi on the standard tasks."""
    flags = parse(context.args, [name.lstrip("-") for option in context.command.params for name in option.opts])
    if flags.get("use_synthetic_data"):
        raise covey.SettingsError("There is no synthetic data. Name a small file of the dataset's format with --data.")
    for name in WITHOUT_EFFECT.keys() & flags.keys():
        logger.warning("--%s has no effect: %s.", name, WITHOUT_EFFECT[name][1])
    source = str(data.expanduser().resolve()) if data else None
    caps = {"max_examples": max_examples, "examples": examples}
    table: Table = {"seed": seed, "rounds": total_rounds, **_task_tables(task, source, flags, caps)} | {
        "sampler": {"kind": "uniform", "cohort": clients_per_round},
        "client": optimizer_table("client", client_optimizer, client_learning_rate, flags)
        | {"batch_size": client_batch_size, "epochs": client_epochs_per_round},
        "server": optimizer_table("server", server_optimizer, server_learning_rate, flags),
    }
    table["evaluation"]["every"] = rounds_per_eval
    table = with_overrides(table, context)
    if print_config:
        print_table(table, clients_per_round)
    elif not experiment_name:
        raise covey.SettingsError("Name the run's folder with --experiment_name.")
    else:
        _train(load_table(table), root_output_dir / experiment_name, overwrite)


def _task_tables(name: str, source: str | None, flags: dict[str, Any], caps: dict[str, int | None]) -> "Table":
    if name not in _OLDER_NAMES:
        raise covey.SettingsError(f"There is no task {name!r}. {suggest(name, _OLDER_NAMES)}")
    task, is_older = _TASKS[_OLDER_NAMES[name]], name in _TASKS
    settings = task.settings | ({} if is_older else task.newer_settings)
    if is_older and task.source == "stackoverflow":
        settings |= {"max_examples": 1000, "examples": 10_000}
    for key in (key for key in TASK_FLAGS if key in flags):
        if TASK_FLAGS[key][0] == _OLDER_NAMES[name]:
            settings[TASK_FLAGS[key][1]] = flags[key]
        else:
            logger.warning("--%s is for the task %s, so it has no effect.", key, TASK_FLAGS[key][0])
    settings |= {cap: value for cap, value in caps.items() if value is not None}
    most, examples = (settings.pop(cap, -1) for cap in ("max_examples", "examples"))
    data: Table = {"source": source or task.source} | ({} if most == -1 else {"max_examples": most})
    if settings.pop("only_digits", False):
        data["splits"] = {split: f"digits_only_{split}" for split in ("train", "test")}
        settings["classes"] = 10
    if (model := settings.pop("model_id", None)) is not None:
        if model not in (known := _MODELS[task.source]):
            raise covey.SettingsError(
                f"--{task.newer_name}_model_id is one of {', '.join(known)} here, not {model!r}. "
                "Name another model with --set model.kind=module:function."
            )
        settings |= known[model]
    height, width = flags.get("cifar100_image_crop_height", 24), settings.pop("crop_width", 24)
    if task.source == "cifar100" and height != width:
        raise covey.SettingsError(
            "Crops are square. Give --cifar100_image_crop_height and --cifar100_image_crop_width the same value."
        )
    return {
        "data": data,
        "task": settings,
        "aggregator": {
            "kind": "mean",
            "weighting": "tokens" if name in ("shakespeare", "stackoverflow_nwp") else "examples",
        },
        "evaluation": {"on": ["test"], "batch_size": 64} | ({} if examples == -1 else {"examples": examples}),
    }


def _train(file: "covey.ExperimentFile", out: Path, overwrite: bool) -> None:
    """Runs the experiment, and prints its final metrics on the whole test split."""
    experiment, done = file.experiment, train(file, out, overwrite=overwrite)
    metrics = {name: value for name, value in done.metrics.items() if name.startswith("test_")}
    tested = 0 if experiment.test is None else int(experiment.test.sizes.sum())
    if tested and (not metrics or (experiment.evaluation.examples or tested) < tested):
        logger.info("Evaluating on all %s test examples.", f"{tested:,}")
        whole = experiment.replace(evaluation=experiment.evaluation.replace(examples=None))
        metrics = whole.evaluate(out, on="test", resources=file.resources)
    print(f"Done after round {done.round}. The run is in {done.folder}")
    print_metrics(metrics)
