"""How a round's cost grows at ten times the cohort, the population and the model; and what it costs to start."""

import json
import subprocess
import sys
import time
from argparse import ArgumentParser
from collections.abc import Iterator
from contextlib import closing
from itertools import islice
from pathlib import Path
from statistics import median
from typing import Any

DENSE = Path(__file__).parent / "workloads/dense.toml"
REPEATS = 5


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


CHECKS = {own.__name__: own for own in (start, growth)}


def main() -> None:
    parser = ArgumentParser(prog="python -m benchmarks.growth", description=__doc__)
    parser.add_argument(
        "names", nargs="*", choices=[[], *CHECKS], metavar="NAME", help="start or growth (default: both)"
    )
    for name in parser.parse_args().names or CHECKS:
        for figures in CHECKS[name]():
            print(json.dumps({"check": name, **figures}), flush=True)


if __name__ == "__main__":
    main()
