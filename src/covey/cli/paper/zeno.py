"""`covey paper zeno`: the script of Xie, Koyejo and Gupta, 2019."""

import logging
import time
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import covey
from covey.cli.options import Out, Overwrite, Set, Threads, Workers, train
from covey.cli.paper.flags import (
    PrintConfig,
    count_examples,
    count_parameters,
    flag,
    load_table,
    print_line,
    print_table,
    value_of,
    with_overrides,
)

if TYPE_CHECKING:
    from covey.config.text import Table

logger = logging.getLogger("covey")


class Fault(StrEnum):
    bitflip = "bitflip"
    label = "label"
    labelflip = "labelflip"
    none = "none"


class Rule(StrEnum):
    mean = "mean"
    median = "median"
    krum = "krum"
    zeno = "zeno"


class Dataset(StrEnum):
    cifar10 = "cifar10"
    fashion_mnist = "fashion-mnist"
    mnist = "mnist"
    digits = "digits"


# The training examples and their shape, so that a configuration can be printed before anything is downloaded.
_SIZES = {
    Dataset.cifar10: (50_000, (3, 32, 32)),
    Dataset.fashion_mnist: (60_000, (1, 28, 28)),
    Dataset.mnist: (60_000, (1, 28, 28)),
    Dataset.digits: (1437, (1, 8, 8)),
}


def zeno(
    context: typer.Context,
    lr: Annotated[float, flag("lr", "The learning rate.")],
    nworkers: Annotated[int, flag("nworkers", "The simulated workers.", min=1)],
    nepochs: Annotated[int, flag("nepochs", "Passes over the data by all workers together.", min=1)],
    batch_size: Annotated[int, flag("batch_size", "Examples per worker and step.", min=1)] = 100,
    nbyz: Annotated[int, flag("nbyz", "The faulty workers, who are the first ones.", min=0)] = 0,
    byz_type: Annotated[Fault, flag("byz_type", "Their fault.")] = Fault.none,
    aggregation: Annotated[Rule, flag("aggregation", "The rule.")] = Rule.mean,
    zeno_size: Annotated[int, flag("zeno_size", "The examples that Zeno scores on.", min=1)] = 4,
    rho_ratio: Annotated[
        float | None, flag("rho_ratio rho", "Zeno's rho is lr * batch_size / (rho_ratio * parameters).")
    ] = None,
    b: Annotated[int | None, flag("b", "The updates that Zeno discards.", min=0)] = None,
    iid: Annotated[int, flag("iid", "1 reshuffles the shared pool in each epoch; 0 never does.", min=0, max=1)] = 1,
    gpu: Annotated[int | None, flag("gpu", "A GPU's index, or -1 for the CPU.", min=-1)] = None,
    interval: Annotated[int, flag("interval", "Epochs between evaluations.", min=1)] = 5,
    seed: Annotated[int, flag("seed", "Seeds all randomness.", min=0)] = 0,
    dataset: Annotated[Dataset, flag("dataset", "The images.")] = Dataset.cifar10,
    data: Annotated[Path | None, flag("data", "Its files, in place of a download.", metavar="PATH")] = None,
    print_config: PrintConfig = False,
    out: Out = None,
    overwrite: Overwrite = False,
    settings: Set = None,
    workers: Workers = None,
    threads: Threads = None,
) -> None:
    """Zeno: distributed SGD in which most workers may be faulty."""

    if nbyz > nworkers:
        raise covey.SettingsError(f"--nbyz {nbyz} is more than --nworkers {nworkers}. Lower it.")
    if byz_type is not Fault.none and not nbyz:
        logger.warning("--nbyz is 0, so no worker is faulty.")
    if byz_type is Fault.none and nbyz:
        logger.warning("There is no --byz_type, so no worker is faulty.")
    source, examples = _source(dataset, data)
    epoch_ends = [(epoch + 1) * (examples // batch_size) // nworkers for epoch in range(nepochs)]
    if not epoch_ends[0]:
        raise covey.SettingsError(
            f"{examples:,} examples cannot give {nworkers} workers a batch of {batch_size} each. Lower one of them."
        )
    shown = sorted({*range(0, nepochs, interval), nepochs - 1})
    model = {"kind": "zeno-cnn", "input_shape": list(_SIZES[dataset][1]), "outputs": 10}
    aggregator: Table = {"kind": aggregation.value}
    if aggregation is Rule.krum:
        aggregator |= _krum(nworkers, nbyz)
    if aggregation is Rule.zeno:
        if b is None or rho_ratio is None or not rho_ratio > 0:
            raise covey.SettingsError("--aggregation zeno needs --b and a positive --rho_ratio, such as 12 and 200.")
        if b < nbyz and byz_type is not Fault.none:
            logger.warning("--b %d is below --nbyz %d, so Zeno must keep some faulty updates.", b, nbyz)
        # The script penalises the mean square of a gradient that is summed over the batch.
        rho = lr * batch_size / (rho_ratio * count_parameters(model))
        aggregator |= {"discard": b, "rho": rho, "batch_size": zeno_size}
    elif b is not None or rho_ratio is not None:
        logger.warning("--b and --rho_ratio are for --aggregation zeno, so %s does not use them.", aggregation)
    attack = {"kind": "bit-flip" if byz_type is Fault.bitflip else "label-flip", "ids": list(range(nbyz))}
    table: Table = {
        "seed": seed,
        "rounds": epoch_ends[-1],
        "data": source
        | {"partition": {"kind": "dealt", "clients": nworkers, "batch_size": batch_size, "shuffle": bool(iid)}},
        "model": model,
        "client": {"kind": "gradient", "batch_size": batch_size},
        **({} if byz_type is Fault.none else {"attack": attack}),
        "aggregator": aggregator,
        "server": {"kind": "sgd", "lr": lr},
        "metrics": {"top5": "covey.metrics:top5"},
        "evaluation": {
            "every": epoch_ends[-1],
            "at": [epoch_ends[epoch] for epoch in shown],
            "on": ["train", "test"],
            "batch_size": batch_size,
        },
    }
    table = with_overrides(table, context, device=None if gpu is None else "cpu" if gpu < 0 else f"cuda:{gpu}")
    if print_config:
        print_table(table, nworkers)
        return
    file = load_table(table)
    report = _EpochLines({epoch_ends[epoch]: (epoch, [0, *epoch_ends][epoch]) for epoch in shown})
    report(train(file, out, report, overwrite=overwrite))


def _source(dataset: Dataset, path: Path | None) -> "tuple[Table, int]":
    """The `[data]` table, and the number of training examples."""

    source: Table = {"source": dataset.value, **({"features": ["image"]} if dataset is Dataset.cifar10 else {})}
    if path is None:
        return source, _SIZES[dataset][0]
    source["path"] = str(path.expanduser().resolve())
    return source, count_examples(source)


def _krum(workers: int, faulty: int) -> "Table":
    """Returns Krum's settings as in the script, which caps f and derives the number of neighbours from that."""
    capped = min(faulty, (workers - 2) // 2)
    if 0 <= capped < faulty:
        logger.warning(
            "Krum cannot tolerate %d faulty workers of %d. As in the script, it runs with f=%d, with no guarantee.",
            faulty,
            workers,
            capped,
        )
    if workers >= 2 * capped + 3 or workers < 3:
        return {"f": max(0, capped)}
    return {"f": capped - 1, "neighbors": workers - capped - 2}


class _EpochLines:
    def __init__(self, epochs: dict[int, tuple[int, int]]) -> None:
        """`epochs` maps the last round of each epoch to print to that epoch, and the rounds before it."""
        self._epochs, self._began = epochs, time.monotonic()

    def __call__(self, run: "covey.Run") -> None:
        """Prints the epochs that have ended, so a resumed run prints its earlier lines first."""
        for end in [end for end in self._epochs if end <= run.round]:
            epoch, earlier = self._epochs.pop(end)
            self._show(epoch, run.history[earlier:end])

    def _show(self, epoch: int, rounds: list[dict[str, Any]]) -> None:
        if "test_accuracy" not in rounds[-1]:  # it ran under another --interval
            return
        top1, top5, loss = (value_of(rounds[-1], name) for name in ("test_accuracy", "test_top5", "train_pooled_loss"))
        seconds = sum(record["seconds"] for record in rounds)
        print_line(
            f"[Epoch {epoch}] validation: acc-top1={top1:f} acc-top5={top5:f}, loss={loss:f}, "
            f"epoch_time={seconds:f}, elapsed={time.monotonic() - self._began:f}"
        )
