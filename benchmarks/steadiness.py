"""Does a run keep to its threads, stay as fast as it began, and run as well on Ray?

Each check is a process that prints a line of JSON. `make bench-steady` gives them loopback alone, for Ray's sake.
"""

import json
import os
import subprocess
import sys
import threading
import time
from argparse import ArgumentParser
from collections.abc import Callable
from pathlib import Path
from statistics import median
from typing import Any

import psutil

WORKLOADS = Path(__file__).parent / "workloads"


def _family(process: psutil.Process) -> list[psutil.Process]:
    return [process, *process.children(recursive=True)]


def budget(folder: Path) -> dict[str, Any]:
    """CPU seconds per second, from launch to exit, where the environment asks for 64 threads and the user for 1."""
    variables = dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "64")
    figures = {}
    for name, rounds in (("dense", "100"), ("conv", "10")):
        command = [sys.executable, "-m", "covey", "run", folder / f"{name}.toml", "--threads", "1", "--rounds", rounds]
        before, began = os.times(), time.monotonic()
        subprocess.run(command, env=os.environ | variables, check=True, capture_output=True)
        used = sum(os.times()[2:4]) - sum(before[2:4])
        figures[f"{name}_cpu_seconds_per_second"] = round(used / (time.monotonic() - began), 3)
    return figures


def _steady(path: Path, rounds: int, **resources: int) -> dict[str, Any]:
    """Fixed work is timed after each round too, since the machine's own speed may drift."""
    import torch

    import covey

    matrix, seconds, yardstick = torch.randn(400, 400), [], []
    seen: list[set[int]] = []
    for run in covey.load(path).experiment.iterate(rounds, resources=covey.Resources(**resources), progress=False):
        seconds.append(run.metrics["seconds"])
        seen.append({thread.id for process in _family(psutil.Process()) for thread in process.threads()})
        if run.round == 5:
            first_unused_id = _next_thread_id()
        if run.round == rounds:
            ids_taken = _next_thread_id() - first_unused_id - 1
        began = time.perf_counter()
        for _ in range(4):
            matrix @ matrix
        yardstick.append(time.perf_counter() - began)

    def late_over_early(series: list[float]) -> float:
        return round(median(series[-100:]) / median(series[9:110]), 3)

    return {
        "rounds": rounds,
        "threads": len(seen[-1]),
        "new_thread_ids_after_round_5": len(set().union(*seen[5:]) - seen[4]),
        "ids_taken_on_the_whole_machine": ids_taken,
        "round_ms": [round(1000 * median(part), 1) for part in (seconds[9:110], seconds[-100:])],
        "late_over_early": late_over_early(seconds),
        "the_same_for_fixed_work": late_over_early(yardstick),
    }


def _next_thread_id() -> int:
    """Linux hands out ids in order, so this also counts threads that came and went within a round."""
    thread = threading.Thread(target=int)
    thread.start()
    thread.join()
    return thread.native_id or 0


def dense(folder: Path) -> dict[str, Any]:
    return _steady(folder / "dense.toml", 1000)


def conv(folder: Path) -> dict[str, Any]:
    return _steady(folder / "conv.toml", 200, workers=1, threads_per_worker=2)


def ray(folder: Path) -> dict[str, Any]:
    """Two nodes of one core each, and a pool of two, take turns round by round."""
    from ray.cluster_utils import Cluster

    import covey

    cluster = Cluster(initialize_head=True, head_node_args={"num_cpus": 1, "include_dashboard": False})
    try:
        cluster.add_node(num_cpus=1)
        experiment = covey.load(folder / "dense.toml").experiment
        places = covey.Resources(workers=2), covey.Resources(workers=2, ray=cluster.address)
        seconds = []
        for runs in zip(*(experiment.iterate(100, resources=own, progress=False) for own in places), strict=True):
            seconds.append([run.metrics["seconds"] for run in runs])
    finally:
        cluster.shutdown()
    pool_ms, ray_ms = (1000 * median(own) for own in zip(*seconds, strict=True))
    first, second = (run.model.state_dict() for run in runs)
    return {
        "pool_ms": round(pool_ms, 1),
        "ray_ms": round(ray_ms, 1),
        "ray_over_pool": round(ray_ms / pool_ms, 2),
        "same_bits": all(first[name].equal(second[name]) for name in first),
    }


CHECKS: dict[str, Callable[[Path], dict[str, Any]]] = {own.__name__: own for own in (budget, dense, conv, ray)}


def main() -> None:
    parser = ArgumentParser(prog="python -m benchmarks.steadiness", description=__doc__)
    parser.add_argument("names", nargs="*", help=f"some of {', '.join(CHECKS)} (default: all)")
    parser.add_argument("--workloads", type=Path, default=WORKLOADS, metavar="DIR", help="the experiment files")
    options = parser.parse_args()
    for name in set(options.names) - CHECKS.keys():
        parser.error(f"unknown name {name!r}")
    if len(options.names) == 1:
        print(json.dumps({"check": options.names[0], **CHECKS[options.names[0]](options.workloads)}), flush=True)
        return
    for name in options.names or CHECKS:
        subprocess.run([sys.executable, "-m", __spec__.name, name, "--workloads", options.workloads], check=True)


if __name__ == "__main__":
    main()
