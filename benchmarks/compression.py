"""The count sketch beside torch with stored hashes; FetchSGD's accuracy; and accuracy against bytes for every codec."""

import json
import time
from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Iterator
from pathlib import Path
from statistics import median
from typing import Any

import torch

import covey
from covey import compress, optim
from covey.runtime.threads import limited_threads

WORKLOADS = Path(__file__).parent / "workloads"
SIZE, ROWS, COLUMNS, K = 6_568_640, 5, 500_000, 50_000


def _seconds(work: Callable[[], object]) -> float:
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def speed(options: Namespace) -> Iterator[dict[str, Any]]:
    """The plain versions get the better of working row by row and on all rows at once."""
    sketch, vector = compress.CountSketch(SIZE, ROWS, COLUMNS), torch.randn(SIZE)
    buckets, signs = torch.randint(COLUMNS, (ROWS, SIZE)), torch.randint(2, (ROWS, SIZE)) * 2.0 - 1
    table, signed, guesses = sketch.sketch(vector), torch.empty(SIZE), torch.empty(ROWS, SIZE)

    def by_rows() -> None:
        for cells, own_buckets, own_signs in zip(torch.zeros(ROWS, COLUMNS), buckets, signs, strict=True):
            cells.index_add_(0, own_buckets, torch.mul(own_signs, vector, out=signed))

    def at_once() -> None:
        torch.zeros(ROWS, COLUMNS).scatter_add_(1, buckets, torch.mul(signs, vector, out=guesses))

    def recover() -> None:
        torch.gather(table, 1, buckets, out=guesses).mul_(signs).median(0).values.abs_().topk(K, sorted=False)

    jobs = {
        "sketch": (lambda: sketch.sketch(vector), by_rows, at_once),
        "top_k": (lambda: sketch.top_k(table, K), recover),
    }
    for threads in (1, 2):
        for name, (ours, *theirs) in jobs.items():
            with limited_threads(threads):
                pairs = [(_seconds(ours), min(map(_seconds, theirs))) for _ in range(7)]
            yield {
                "job": name,
                "threads": threads,
                "covey_ms": round(1000 * median(own for own, _ in pairs), 1),
                "torch_ms": round(1000 * median(other for _, other in pairs), 1),
                "speed": round(median(other / own for own, other in pairs), 1),
            }


def _outcome(experiment: covey.Experiment, rounds: int) -> dict[str, Any]:
    history = experiment.run(rounds, progress=False).history
    totals = {name: sum(record[name] for record in history) for name in history[-1] if "bytes" in name}
    return {
        "accuracy": history[-1]["test_accuracy"],
        "round_ms": round(1000 * median(r["seconds"] for r in history)),
        **totals,
    }


def fetchsgd(options: Namespace) -> Iterator[dict[str, Any]]:
    file = covey.load(options.fetchsgd)
    with_momentum = file.experiment.server.replace(momentum=0.9)
    yield {"method": "fetchsgd", **_outcome(file.experiment, file.rounds)}
    plain = file.experiment.replace(compressor=compress.Uncompressed(), server=with_momentum)
    yield {"method": "uncompressed", **_outcome(plain, file.rounds)}


def codecs(options: Namespace) -> Iterator[dict[str, Any]]:
    """Each has momentum 0.9 and the same schedule, which was not tuned for any of them."""
    file, size = covey.load(WORKLOADS / "codecs.toml"), 79_510
    methods = {
        "uncompressed": [compress.Uncompressed()],
        "16-bit floats": [compress.Half()],
        "quantised": [compress.Quantize(bits=bits) for bits in (8, 4, 2, 1)],
        "sign": [compress.Sign()],
        "sign, error feedback": [compress.Sign(error_feedback=True)],
        "random-k": [compress.RandomK(k=size // factor) for factor in (10, 40)],
        "top-k": [compress.TopK(k=size // 2 // factor) for factor in (10, 40, 160)],
        "top-k, error feedback": [
            compress.TopK(k=size // 2 // factor, error_feedback=True) for factor in (10, 40, 160)
        ],
        "true top-k": [compress.TrueTopK(k=size // 100)],
        "FetchSGD": [compress.FetchSGD(columns=size // factor, k=size // factor // 10) for factor in (4, 10, 40, 160)],
    }
    found = []
    for method, parts in methods.items():
        for part in parts:
            server = optim.SGD(lr=file.experiment.server.lr, momentum=0.9 - part.server_momentum)
            outcome = _outcome(file.experiment.replace(compressor=part, server=server), file.rounds)
            found.append({"method": method, "settings": part.model_dump(exclude_defaults=True), **outcome})
            yield found[-1]
    for rounds in (file.rounds // 2, file.rounds // 4):  # FedAvg saves by taking more steps in fewer rounds
        rate = file.experiment.server.lr
        rate = rate.replace(peak_round=rate.peak_round * rounds / file.rounds, end_round=rounds)
        local = covey.client.LocalSGD(lr=rate, batch_size=64, steps=file.rounds // rounds)
        experiment = file.experiment.replace(
            client=local, compressor=compress.Uncompressed(), server=optim.SGD(momentum=0.9)
        )
        found.append({"method": "FedAvg, fewer rounds", "settings": {"rounds": rounds}, **_outcome(experiment, rounds)})
        yield found[-1]
    if options.plot:
        _plot(found, options.plot)


def _plot(found: list[dict[str, Any]], path: Path) -> None:
    from matplotlib.figure import Figure
    from matplotlib.ticker import LogLocator

    figure = Figure(figsize=(10, 4.2), layout="constrained")
    panels = {"Uploaded, MB": ["bytes_up"], "Uploaded and downloaded, MB": ["bytes_up", "bytes_down"]}
    for axes, (label, names) in zip(figure.subplots(1, 2, sharey=True), panels.items(), strict=True):
        for method, color, marker in zip(
            dict.fromkeys(own["method"] for own in found),
            ["black", *(f"C{at}" for at in range(10))],
            "*svXD^<>Pod",
            strict=True,
        ):
            points = [(sum(map(own.get, names)) / 1e6, own["accuracy"]) for own in found if own["method"] == method]
            axes.plot(*zip(*points, strict=True), marker=marker, label=method, linewidth=1, color=color)
        axes.set(xscale="log", xlabel=label)
        axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
        axes.xaxis.set(major_formatter="{x:g}", minor_formatter="")
        axes.grid(alpha=0.3, which="both")
    figure.axes[0].set_ylabel("Test accuracy")
    figure.legend(*axes.get_legend_handles_labels(), loc="outside right center", frameon=False)
    figure.savefig(path, dpi=110, metadata={"Software": None})


CHECKS = {own.__name__: own for own in (speed, fetchsgd, codecs)}


def main() -> None:
    parser = ArgumentParser(prog="python -m benchmarks.compression", description=__doc__)
    parser.add_argument("names", nargs="*", help=f"some of {', '.join(CHECKS)} (default: all)")
    parser.add_argument("--fetchsgd", type=Path, default=WORKLOADS / "fetchsgd.toml", metavar="FILE")
    parser.add_argument("--plot", type=Path, metavar="PNG", help="where to draw the codecs")
    options = parser.parse_args()
    for name in set(options.names) - CHECKS.keys():
        parser.error(f"unknown name {name!r}")
    for name in options.names or CHECKS:
        for figures in CHECKS[name](options):
            print(json.dumps({"check": name, **figures}), flush=True)


if __name__ == "__main__":
    main()
