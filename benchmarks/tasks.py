"""The standard tasks: learning curves on real FEMNIST and Shakespeare, and memory at Stack Overflow's population."""

import json
import subprocess
import sys
import time
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from statistics import fmean, median
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import psutil

import covey
from covey import data, optim

EXAMPLES = Path(__file__).parent.parent / "examples/tasks"
ADAPTIVE = {"lr": 10**-2.5, "tau": 1e-4, "beta2": 0.999, "initial_accumulator": 0, "bias_correction": True}
METHODS = {  # the client's rate and the server, as Reddi et al. tuned them on the whole of EMNIST
    "FedAvg": (0.1, optim.SGD()),
    "FedAvgM": (10**-1.5, optim.SGD(lr=10**-0.5, momentum=0.9)),
    "FedAdam": (10**-1.5, optim.Adam(**ADAPTIVE)),
    "FedYogi": (10**-1.5, optim.Yogi(**ADAPTIVE)),
}
FEDOPT = (
    "--task=stackoverflow_nwp --total_rounds=100 --client_optimizer=sgd --client_learning_rate=0.1 "
    "--client_batch_size=20 --server_optimizer=sgd --server_learning_rate=1.0 --clients_per_round=10 "
    "--client_epochs_per_round=1 --experiment_name=x"
)


def _example(name: str, source: Path, *settings: str) -> covey.Experiment:
    return covey.load(EXAMPLES / name, [f"data.source={json.dumps(str(source.resolve()))}", *settings]).experiment


def femnist(options: Namespace) -> Iterator[dict[str, Any]]:
    base, curves = _example("emnist.toml", options.femnist, "evaluation.every=5"), {}
    for method, (lr, server) in METHODS.items():
        history = base.replace(client=base.client.replace(lr=lr), server=server).run(150, progress=False).history
        curves[method] = {own["round"]: own["test_accuracy"] for own in history if "test_accuracy" in own}
        reached = {f"round_{round}": round_3(curves[method][round]) for round in (25, 50, 100)}
        yield {"method": method, **reached, "last_five": round_3(fmean([*curves[method].values()][-5:]))}
    if options.plot:
        _plot(curves, options.plot)


def round_3(value: float) -> float:
    return round(float(value), 3)


def _plot(curves: dict[str, dict[int, float]], path: Path) -> None:
    from matplotlib.figure import Figure

    axes = Figure(figsize=(7, 3.8), layout="constrained").subplots()
    for (method, curve), style in zip(curves.items(), ("-", "--", "-.", ":"), strict=True):
        axes.plot(list(curve), list(curve.values()), style, label=method)
    axes.set(xlabel="Round", ylabel="Test accuracy", xlim=(0, None), ylim=(0, None))
    axes.grid(alpha=0.3)
    axes.legend(frameon=False, loc="lower right")
    axes.figure.savefig(path, dpi=110, metadata={"Software": None})


def shakespeare(options: Namespace) -> Iterator[dict[str, Any]]:
    """The bigram model is fitted to the pooled training rows, and scored on the very same targets."""
    experiment = _example("shakespeare.toml", options.shakespeare, "data.test=0.1", "evaluation.every=25")

    def pairs(split: data.FederatedData) -> np.ndarray:
        counts = np.zeros((90, 90))
        for inputs, targets in experiment.task.prepare(split, training=False).pooled(1024, shuffle=False):
            np.add.at(counts, (inputs[targets != 0].numpy(), targets[targets != 0].numpy()), 1)
        return counts

    seen, held = pairs(experiment.data), pairs(experiment.test)
    smoothed = (seen + 0.01) / (seen + 0.01).sum(1, keepdims=True)
    yield {
        "model": "bigram",
        "accuracy": round_3(held[np.arange(90), seen.argmax(1)].sum() / held.sum()),
        "loss": round_3(-(held * np.log(smoothed)).sum() / held.sum()),
    }
    for own in experiment.run(150, progress=False).history:
        if "test_accuracy" in own:
            yield {"round": own["round"], "accuracy": round_3(own["test_accuracy"]), "loss": round_3(own["test_loss"])}


def stackoverflow(options: Namespace) -> Iterator[dict[str, Any]]:
    """The published command and its baseline, on generated sentences. The test split is ten of the users."""
    from benchmarks.data import sentences

    with TemporaryDirectory(prefix="covey-benchmark-") as scratch:
        store = Path(scratch) / "store"
        population = len(data.write(store, sentences.users(1)).client_ids)
        data.write(store, islice(sentences.users(0.2), 10), "test")
        counts = "".join(f"{word} 1\n" for word in sentences.words(np.random.default_rng(0)))
        store.with_name("stackoverflow.word_count").write_text(counts)
        for name, more in (("federated", []), ("centralised", ["--centralized"])):
            flags = [*FEDOPT.split(), "--data", str(store), "--root_output_dir", f"{scratch}/{name}", *more]
            peak = _peak_mb([sys.executable, "-m", "covey", "paper", "fedopt", *flags])
            memory = [own["memory_mb"] for own in covey.History(f"{scratch}/{name}/x/metrics.jsonl")]
            early, late = (round(median(own)) for own in (memory[10:30], memory[80:]))
            yield {
                "run": name,
                "clients": population,
                "peak_mb": peak,
                "rounds_11_30_mb": early,
                "rounds_81_100_mb": late,
            }


def _peak_mb(command: list[str]) -> int:
    """Of all its processes together, with shared pages once, read five times a second."""
    peak, process = 0, psutil.Popen(command, stdout=subprocess.DEVNULL)
    while process.poll() is None:
        try:
            peak = max(peak, sum(own.memory_full_info().pss for own in (process, *process.children(recursive=True))))
        except psutil.NoSuchProcess:
            continue
        time.sleep(0.2)
    if process.returncode:
        raise SystemExit(f"{command} failed")
    return round(peak / 1e6)


CHECKS = {own.__name__: own for own in (femnist, shakespeare, stackoverflow)}


def main() -> None:
    parser = ArgumentParser(prog="python -m benchmarks.tasks", description=__doc__)
    parser.add_argument("names", nargs="*", help=f"some of {', '.join(CHECKS)} (default: those that have their data)")
    parser.add_argument("--femnist", type=Path, metavar="PATH", help="LEAF's FEMNIST, or any file that the task reads")
    parser.add_argument("--shakespeare", type=Path, metavar="PATH", help="plays as text, such as Tiny Shakespeare")
    parser.add_argument("--plot", type=Path, metavar="PNG", help="where to draw FEMNIST's curves")
    options = parser.parse_args()
    runnable = [name for name in CHECKS if getattr(options, name, True)]
    for name in set(options.names) - set(runnable):
        parser.error(f"{name!r} is unknown, or needs the path to its data")
    for name in options.names or runnable:
        for figures in CHECKS[name](options):
            print(json.dumps({"check": name, **figures}), flush=True)


if __name__ == "__main__":
    main()
