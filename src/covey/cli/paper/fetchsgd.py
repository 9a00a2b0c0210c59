"""`covey paper fetchsgd`: the vision program of Rothchild et al., 2020."""

import logging
import math
import re
from enum import StrEnum
from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING, Annotated, Any

import typer

import covey
from covey.cli.options import Out, Overwrite, Set, Threads, Workers, train
from covey.cli.paper.flags import (
    PrintConfig,
    count_examples,
    flag,
    load_table,
    print_line,
    print_table,
    value_of,
    with_overrides,
)
from covey.errors import suggest

if TYPE_CHECKING:
    from covey.config.text import Table

logger = logging.getLogger("covey")


class Mode(StrEnum):
    sketch = "sketch"
    true_topk = "true_topk"
    local_topk = "local_topk"
    fedavg = "fedavg"
    uncompressed = "uncompressed"


class Error(StrEnum):
    none = "none"
    local = "local"
    virtual = "virtual"


# For each mode, the kinds of error feedback that it can have. The first is its default.
_ERRORS = {
    Mode.sketch: (Error.virtual,),
    Mode.true_topk: (Error.virtual,),
    Mode.local_topk: (Error.local, Error.none),
    Mode.fedavg: (Error.none,),
    Mode.uncompressed: (Error.none,),
}
_CLASSES = {"CIFAR10": 10, "CIFAR100": 100}
_IGNORED = {
    "share_ps_gpu": "the server always shares the workers' device",
    "port": "workers open no port",
    "num_blocks": "the sketch keeps no tables of hashes",
    "microbatch_size": "the engine sizes its own passes",
    "train_dataloader_workers": "workers read their own data",
    "val_dataloader_workers": "workers read their own data",
    "num_results_train": "metrics go by name",
    "num_results_val": "metrics go by name",
    "nan_threshold": "updates that are not finite are rejected",
    "test": "a small --num_epochs makes a quick trial",
    "checkpoint": "a run with --out or --checkpoint_path is always checkpointed",
}
_UNSUPPORTED = {
    "topk_down": "Clients always fetch the exact changes",
    "tensorboard": "With --out, the metrics are in metrics.jsonl",
    **dict.fromkeys(
        ("finetune", "finetune_path", "finetuned_from"), "To start from saved weights, use --set weights=PATH"
    ),
    **dict.fromkeys(("dp", "dp_mode", "l2_norm_clip", "noise_multiplier"), "The program's noise gives no guarantee"),
}
_FOR_MODES = {
    "k": (Mode.sketch, Mode.true_topk, Mode.local_topk),
    **dict.fromkeys(("num_rows", "num_cols"), (Mode.sketch,)),
    **dict.fromkeys(("num_fedavg_epochs", "fedavg_batch_size", "fedavg_lr_decay"), (Mode.fedavg,)),
}


def fetchsgd(
    context: typer.Context,
    mode: Annotated[Mode, flag("mode", "The method.")] = Mode.sketch,
    k: Annotated[int, flag("k", "The values in a sparse step.", min=1)] = 50_000,
    num_rows: Annotated[int, flag("num_rows", "The sketch's rows.", min=1)] = 5,
    num_cols: Annotated[int, flag("num_cols", "The sketch's columns.", min=1)] = 500_000,
    error_type: Annotated[
        Error | None, flag("error_type", "Who keeps the error. By default, as the mode needs.")
    ] = None,
    local_momentum: Annotated[float | None, flag("local_momentum", "On clients: 0.9 for local_topk, else 0.")] = None,
    virtual_momentum: Annotated[
        float | None, flag("virtual_momentum", "On the server: 0.9, but 0 for fedavg or with local momentum.")
    ] = None,
    lr_scale: Annotated[float, flag("lr_scale", "The peak learning rate.")] = 0.3,
    pivot_epoch: Annotated[float | None, flag("pivot_epoch", "The peak's epoch: 5, or 5/24 of a shorter run.")] = None,
    num_epochs: Annotated[float, flag("num_epochs", "Passes over the data.", max=1e6)] = 24,
    weight_decay: Annotated[float, flag("weight_decay", "Not divided by --num_workers, unlike the original.")] = 5e-4,
    max_grad_norm: Annotated[float | None, flag("max_grad_norm", "Clip each client's gradient.")] = None,
    num_clients: Annotated[int, flag("num_clients", "The population.", min=1)] = 10_000,
    num_workers: Annotated[int | None, flag("num_workers", "Clients per round. By default 1%.", min=1)] = None,
    local_batch_size: Annotated[
        int | None, flag("local_batch_size", "-1 for all. By default 8, or -1 under fedavg.", min=-1)
    ] = None,
    valid_batch_size: Annotated[int, flag("valid_batch_size", "For evaluation; it changes no metric.", min=1)] = 128,
    num_fedavg_epochs: Annotated[int, flag("num_fedavg_epochs", "A client's passes.", min=1)] = 1,
    fedavg_batch_size: Annotated[int, flag("fedavg_batch_size", "-1 for all of a client's data.", min=-1)] = -1,
    fedavg_lr_decay: Annotated[float, flag("fedavg_lr_decay", "The rate's factor at each local step.")] = 1.0,
    dataset_name: Annotated[str, flag("dataset_name", "CIFAR10 or CIFAR100.")] = "CIFAR10",
    dataset_dir: Annotated[Path | None, flag("dataset_dir", "Its binary batches, in place of a download.")] = None,
    iid: Annotated[bool, flag("iid", "Deal examples at random, and not one class to each client.")] = False,
    model: Annotated[str, flag("model", "ResNet9.")] = "ResNet9",
    batchnorm: Annotated[bool, flag("batchnorm", "Add BatchNorm.")] = False,
    seed: Annotated[int, flag("seed", "Seeds all randomness.", min=0)] = 21,
    device: Annotated[str | None, flag("device", "cpu or cuda. By default a GPU, if there is one.")] = None,
    num_devices: Annotated[int, flag("num_devices", "The GPUs to use.", min=1)] = 1,
    eval_before_start: Annotated[bool, flag("eval_before_start", "Evaluate the untrained model too.")] = False,
    checkpoint_path: Annotated[str | None, flag("checkpoint_path", "The same as --out.")] = None,
    print_config: PrintConfig = False,
    out: Out = None,
    overwrite: Overwrite = False,
    settings: Set = None,
    workers: Workers = None,
    threads: Threads = None,
) -> None:
    """FetchSGD and its baselines: ResNet9 on clients that hold one class each."""
    _check_flags(context, mode)
    name = dataset_name.upper().replace("-", "")
    if name not in _CLASSES or model.lower() != "resnet9":
        raise covey.SettingsError(
            f"This command has ResNet9 on CIFAR10 and CIFAR100, not {model} on {dataset_name}. "
            "For another, change the file that --print-config gives."
        )
    if not iid and num_clients % _CLASSES[name]:
        raise covey.SettingsError(
            f"--num_clients must be a multiple of {name}'s {_CLASSES[name]} classes, or add --iid."
        )
    cohort = num_workers or math.ceil(num_clients / 100)
    if cohort > num_clients:
        raise covey.SettingsError(
            f"--num_workers is clients per round, so it cannot exceed --num_clients {num_clients}."
        )
    batch = (-1 if mode is Mode.fedavg else 8) if local_batch_size is None else local_batch_size
    if mode is Mode.fedavg and batch != -1:
        raise covey.SettingsError("Under fedavg a client trains on all its data. Use --fedavg_batch_size.")
    source: Table = {"source": name.lower(), "features": ["image"]}
    source |= {"path": str(dataset_dir.expanduser().resolve())} if dataset_dir else {}
    examples = count_examples(source) if dataset_dir else 50_000
    takes_all = batch < 1 or batch * num_clients >= examples
    epoch_rounds = num_clients // cohort if takes_all else math.ceil(examples / cohort / batch)
    pivot = min(5, num_epochs * 5 / 24) if pivot_epoch is None else pivot_epoch
    if not 0 <= pivot < num_epochs:
        raise covey.SettingsError("--num_epochs must be positive, and --pivot_epoch from 0 to below it.")
    rounds = math.ceil(num_epochs * epoch_rounds)
    lr = {"kind": "triangular", "peak": lr_scale, "peak_round": pivot * epoch_rounds, "end_round": rounds + 1}

    error, local, virtual = _feedback(mode, error_type, local_momentum, virtual_momentum)
    compressors: dict[Mode, Table] = {
        Mode.sketch: {"kind": "fetchsgd", "rows": num_rows, "columns": num_cols, "k": k, "momentum": virtual},
        Mode.true_topk: {"kind": "true-top-k", "k": k, "momentum": virtual},
        Mode.local_topk: {"kind": "top-k", "k": k, "error_feedback": error is Error.local, "momentum": local},
    }
    server_momentum = 0.0 if error is Error.virtual else virtual
    client: Table = {"weight_decay": weight_decay} | ({} if max_grad_norm is None else {"max_grad_norm": max_grad_norm})
    if mode is Mode.fedavg:
        client = {"kind": "local-sgd", "lr": lr, "epochs": num_fedavg_epochs, "step_decay": fedavg_lr_decay} | client
        client |= {"batch_size": examples if fedavg_batch_size == -1 else fedavg_batch_size, "shuffle": False}
    else:
        client = {"kind": "gradient"} | ({} if batch == -1 else {"batch_size": batch}) | client
    partition = {"kind": "iid" if iid else "one-class", "clients": num_clients}
    table: Table = {
        "seed": seed,
        "rounds": rounds,
        "data": source | {"standardize": True, "augment": "covey.data:crop_and_flip", "partition": partition},
        "model": {"kind": "resnet9", "batch_norm": batchnorm, "input_shape": [3, 32, 32], "outputs": _CLASSES[name]},
        "sampler": {"kind": "passes", "cohort": cohort},
        "client": client,
        "compressor": compressors.get(mode, {"kind": "uncompressed", "momentum": local}),
        "server": {"kind": "sgd", "lr": 1.0 if mode is Mode.fedavg else lr, "momentum": server_momentum},
        "evaluation": {"every": epoch_rounds, "batch_size": valid_batch_size},
    }
    table = with_overrides(table, context, device=_devices(device, num_devices))
    if print_config:
        print_table(table, cohort)
        return
    file = load_table(table)
    if eval_before_start:
        metrics = file.experiment.evaluate(file.experiment.initial_model(), resources=file.resources)
        print_line(f"before training  test_loss={metrics['test_loss']:.4f}  test_acc={metrics['test_accuracy']:.4f}")
    report = _EpochLines(epoch_rounds)
    report(train(file, out or checkpoint_path, report, overwrite=overwrite))


def _check_flags(context: typer.Context, mode: Mode) -> None:
    """Checks the published flags that have no counterpart here. They arrive unparsed, each with at most one value."""
    given = {name for name in _FOR_MODES if getattr(context.get_parameter_source(name), "name", "") == "COMMANDLINE"}
    words = re.sub(r"(--\w+)( (?!--)|=)\S+", r"\1", " ".join(context.args)).split()
    given |= {word.removeprefix("--") for word in words}
    if unknown := sorted(given - {*_IGNORED, *_UNSUPPORTED, *_FOR_MODES}):
        raise covey.SettingsError(f"No such option: --{unknown[0]}. {suggest(unknown[0], context.params)}")
    if absent := sorted(given & _UNSUPPORTED.keys()):
        raise covey.SettingsError(f"This command has no --{absent[0]}. {_UNSUPPORTED[absent[0]]}.")
    for name in sorted(given & _IGNORED.keys()):
        logger.warning("Covey has no need for --%s: %s.", name, _IGNORED[name])
    for name in sorted(name for name in given & _FOR_MODES.keys() if mode not in _FOR_MODES[name]):
        logger.warning("--mode %s does not use --%s.", mode, name)


def _devices(device: str | None, count: int) -> str | None:
    import torch

    if count == 1:
        return device
    if device == "cpu" or not (device or torch.cuda.device_count()):
        logger.warning("On the CPU there is no need for --num_devices. --workers sets the processes.")
        return device
    return ",".join(f"cuda:{index}" for index in range(count))


def _feedback(
    mode: Mode, error: Error | None, local: float | None, virtual: float | None
) -> tuple[Error, float, float]:
    """Validates the error feedback and the local and virtual momentum, and fills in the mode's defaults."""
    if mode is Mode.uncompressed and error is Error.virtual:
        logger.warning("--mode uncompressed loses nothing, so it does not use --error_type.")
        error = None
    if error not in (None, *_ERRORS[mode]):
        raise covey.SettingsError(f"--mode {mode} needs --error_type {' or '.join(_ERRORS[mode])}, not {error}.")
    if local and mode not in (Mode.local_topk, Mode.uncompressed):
        raise covey.SettingsError(f"Under --mode {mode} clients keep no momentum. Use --virtual_momentum.")
    local = (0.9 if mode is Mode.local_topk and not virtual else 0.0) if local is None else local
    virtual = (0.0 if local or mode is Mode.fedavg else 0.9) if virtual is None else virtual
    return error or _ERRORS[mode][0], local, virtual


class _EpochLines:
    """Prints a line per evaluation, with the bytes since the last. A resumed run prints its earlier lines first."""

    def __init__(self, epoch_rounds: int) -> None:
        self._epoch_rounds, self._read, self._rounds = epoch_rounds, 0, list[dict[str, Any]]()

    def __call__(self, run: "covey.Run") -> None:
        for record in run.history[self._read :]:
            self._rounds.append(record)
            if "test_loss" in record:
                print_line(self._line(record))
                self._rounds = []
        self._read = run.round

    def _line(self, last: dict[str, Any]) -> str:
        def mib(name: str) -> str:
            return f"{sum(record.get(name, 0) for record in self._rounds) / 2**20:.1f}"

        return (
            f"epoch {last['round'] / self._epoch_rounds:g}  "
            f"train_loss={fmean(value_of(record, 'train_loss') for record in self._rounds):.4f}  "
            f"test_loss={value_of(last, 'test_loss'):.4f}  test_acc={value_of(last, 'test_accuracy'):.4f}  "
            f"up={mib('bytes_up')} down={mib('bytes_down')} MiB  "
            f"(idealised: up={mib('ideal_bytes_up')} down={mib('ideal_bytes_down')})  "
            f"seconds={sum(record['seconds'] for record in self._rounds):.1f}"
        )
