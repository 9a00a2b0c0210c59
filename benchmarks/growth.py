"""How costs grow when an input grows tenfold; start-up; a table against arrays; and refusing too large a model."""

import json
import os
import subprocess
import sys
import tempfile
import time
from argparse import ArgumentParser
from collections.abc import Callable, Iterator
from contextlib import closing
from itertools import islice
from pathlib import Path
from statistics import median
from typing import Any
from unittest import mock

DENSE = Path(__file__).parent / "workloads/dense.toml"
REPEATS = 5
TABLE = """
data = { source = "table.csv", client = "site", standardize = true }
model = { kind = "mlp", hidden = [] }
client = { kind = "local-sgd", lr = 0.01, batch_size = 10 }
"""
TOO_LARGE = """
import time, torch, covey
from benchmarks.data.measure import peak_mb
experiment = covey.Experiment(
    model=lambda: torch.nn.Linear(10_000, 10_000),
    data={0: (torch.zeros(2, 10_000), torch.arange(2))},
    client=covey.client.LocalSGD(lr=0.1),
)
before, began = peak_mb(), time.monotonic()
try:
    experiment.run(1, resources=covey.Resources(memory="1GB"))
except covey.SettingsError:
    print(time.monotonic() - began, peak_mb() - before)
"""


def growth() -> Iterator[dict[str, Any]]:
    """The four take turns, so that the machine's drift falls on them alike."""
    from torch.utils.data import Subset

    import covey

    base = covey.load(DENSE).experiment.replace(test=None)
    images = covey.data.fashion_mnist("train")
    tenfold = Subset(images, [*range(len(images))] * 10)
    variants = {
        "dense": base,
        "cohort 1,000": base.replace(sampler=covey.sample.Uniform(cohort=1000)),
        "population 10,000": base.replace(data=covey.data.partition(tenfold, covey.data.IID(clients=10_000))),
        "model 784-1075-1075-10": base.replace(model=covey.models.MLP(hidden=[1075, 1075])),
    }
    seconds, memory = {name: list[float]() for name in variants}, {}
    for _ in range(REPEATS):
        for name, experiment in variants.items():
            with closing(experiment.iterate(100, progress=False)) as rounds:
                records = [run.metrics for run in islice(rounds, 2, 8)]
            seconds[name].append(median(own["seconds"] for own in records))
            memory[name] = records[-1]["memory_mb"]
    for name, own in seconds.items():
        ratios = (one / other for one, other in zip(own, seconds["dense"], strict=True))
        yield {"run": name, "ms": round(1000 * median(own)), "ratio": round(median(ratios), 2), "mb": memory[name]}


def start() -> Iterator[dict[str, Any]]:
    """From the launch of a process to its first line of output."""
    commands = {
        "import torch": ["-c", "import torch; print()"],
        "covey --help": ["-m", "covey", "--help"],
        "round 1 of dense": ["-m", "covey", "run", str(DENSE), "--rounds", "2"],
    }
    seconds = {name: list[float]() for name in commands}
    for _ in range(REPEATS):
        for name, arguments in commands.items():
            began, output = time.monotonic(), {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
            with subprocess.Popen([sys.executable, "-u", *arguments], text=True, **output) as process:
                line = process.stdout.readline()
                seconds[name].append(time.monotonic() - began)
                rest = process.stdout.read()
            if process.returncode or ("round" in name and not line.startswith("round 1/")):
                raise SystemExit(f"{name} went wrong:\n{line}{rest}")
    yield {name: round(median(own), 2) for name, own in seconds.items()}


def tenfold(seconds_for: Callable[[int], dict[str, float]], size: int, repeats: int) -> Iterator[dict[str, Any]]:
    """Times the steps of a size and of ten times it by turns, after one call to warm up."""
    steps = seconds_for(size)
    turns = [(seconds_for(size), seconds_for(10 * size)) for _ in range(repeats)]
    for step in steps:
        small, large = (median(turn[step] for turn in side) for side in zip(*turns, strict=True))
        seconds = [round(small, 3), round(large, 3)]
        yield {"step": step, "sizes": [size, 10 * size], "seconds": seconds, "ratio": round(large / small, 1)}


def columns() -> Iterator[dict[str, Any]]:
    """A table of 100 rows: its first load, which imports it, a later load, and a round."""
    import numpy as np

    import covey

    def seconds_for(width: int) -> dict[str, float]:
        rng, seconds = np.random.default_rng(0), {}
        cells = np.column_stack([np.arange(100) % 4, rng.integers(2, size=100), rng.normal(size=(100, width))])
        header = ",".join(["site", "label", *(f"x{column}" for column in range(width))])
        with tempfile.TemporaryDirectory() as folder:
            os.environ["COVEY_CACHE"] = f"{folder}/cache"
            np.savetxt(f"{folder}/table.csv", cells, fmt="%.5g", delimiter=",", header=header, comments="")
            (file := Path(folder, "experiment.toml")).write_text(TABLE)
            for load in ("first load", "later load"):
                began = time.monotonic()
                experiment = covey.load(file).experiment
                seconds[load] = time.monotonic() - began
            with closing(experiment.iterate(4, resources=covey.Resources(workers=1), progress=False)) as rounds:
                seconds["round"] = median(run.metrics["seconds"] for run in islice(rounds, 1, 4))
        return seconds

    with mock.patch.dict(os.environ):
        yield from tenfold(seconds_for, 500, repeats=3)


def rows() -> Iterator[dict[str, Any]]:
    """A round on 100,000 rows of 30 numbers at 8 sites, with a fifth held out: from a CSV file, and from arrays."""
    import numpy as np

    import covey

    rng, seconds = np.random.default_rng(0), {"table": list[float](), "arrays": list[float]()}
    sites, labels, values = np.arange(100_000) % 8, rng.integers(2, size=100_000), rng.normal(size=(100_000, 30))
    header = ",".join(["site", "label", *(f"x{column}" for column in range(30))])
    with tempfile.TemporaryDirectory() as folder, mock.patch.dict(os.environ, COVEY_CACHE=f"{folder}/cache"):
        cells = np.column_stack([sites, labels, values])
        np.savetxt(f"{folder}/table.csv", cells, fmt="%.5g", delimiter=",", header=header, comments="")
        (file := Path(folder, "experiment.toml")).write_text(TABLE)
        table = covey.load(file, ["data.test=0.2"]).experiment.replace(test=None)
        clients = {site: (values[sites == site].astype(np.float32), labels[sites == site]) for site in range(8)}
        arrays = table.replace(data=covey.data.hold_out(covey.data.from_clients(clients), 0.2)[0])
        for _ in range(REPEATS):
            for name, experiment in (("table", table), ("arrays", arrays)):
                with closing(experiment.iterate(4, resources=covey.Resources(workers=1), progress=False)) as rounds:
                    seconds[name].append(median(run.metrics["seconds"] for run in islice(rounds, 1, 4)))
    ratios = (one / other for one, other in zip(*seconds.values(), strict=True))
    yield {name: round(median(times), 3) for name, times in seconds.items()} | {"ratio": round(median(ratios), 2)}


def refusal() -> Iterator[dict[str, Any]]:
    """A model of 400 MB under `memory="1GB"`, in a new process: the time to its refusal, and the growth of the peak."""
    output = subprocess.run([sys.executable, "-c", TOO_LARGE], capture_output=True, text=True, check=True).stdout
    seconds, megabytes = map(float, output.split())
    yield {"seconds": round(seconds, 2), "mb": round(megabytes)}


def sweep() -> Iterator[dict[str, Any]]:
    """The cells are as small as can be, so that the sweep's own cost shows."""
    import torch

    import covey

    experiment = covey.Experiment(
        model=covey.models.MLP(hidden=[]),
        data={0: (torch.eye(2), torch.arange(2))},
        client=covey.client.LocalSGD(lr=0.1),
    )
    options = {"rounds": 1, "resources": covey.Resources(workers=1), "progress": False}

    def seconds_for(cells: int) -> dict[str, float]:
        grid = {"client": [covey.client.LocalSGD(lr=1 / (1 + cell)) for cell in range(cells)]}
        with tempfile.TemporaryDirectory() as folder:
            began = time.monotonic()
            results = covey.sweep(experiment, folder, grid=grid, **options)
            seconds = time.monotonic() - began
        if any(row["status"] != "done" for row in results):
            raise SystemExit(f"The sweep went wrong:\n{results}")
        return {"sweep": seconds}

    yield from tenfold(seconds_for, 200, repeats=1)


def bulyan() -> Iterator[dict[str, Any]]:
    """Its selection alone, with a fifth of the updates alike. It reads all distances, which grow a hundredfold."""
    import numpy as np

    from covey.aggregate.krum import _unpicked

    def seconds_for(count: int) -> dict[str, float]:
        updates = np.random.default_rng(0).normal(size=(count, 8))
        updates[: count // 5] = 0.1
        distances, began = ((updates[:, None] - updates) ** 2).sum(2), time.monotonic()
        _unpicked(distances, count // 5)
        return {"selection": time.monotonic() - began}

    yield from tenfold(seconds_for, 200, REPEATS)


CHECKS = {check.__name__: check for check in (start, growth, columns, rows, sweep, bulyan, refusal)}


def main() -> None:
    parser = ArgumentParser(prog="python -m benchmarks.growth", description=__doc__)
    parser.add_argument(
        "names", nargs="*", choices=[[], *CHECKS], metavar="NAME", help=f"{', '.join(CHECKS)} (default: all)"
    )
    for name in parser.parse_args().names or CHECKS:
        for figures in CHECKS[name]():
            print(json.dumps({"check": name, **figures}), flush=True)


if __name__ == "__main__":
    main()
