"""Runs the contenders on one workload.

A shared machine's speed drifts from one minute to the next. So all stay alive and take turns, a few rounds at a time,
and those that wait use no CPU.
"""

import fcntl
import json
import sys
from argparse import Namespace
from collections.abc import Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from itertools import zip_longest
from pathlib import Path

from benchmarks.job import Job
from benchmarks.lineup import Contender, lineup
from benchmarks.process import RunError, Tree, run_module


@dataclass
class Entry:
    contender: Contender
    first_round_seconds: float = 0.0  # from the launch of the process
    round_seconds: list[float] = field(default_factory=list)  # from round 2: the first is the warm-up
    peak_bytes: int = 0  # between turns
    scores: list[float] = field(default_factory=list)  # the test accuracy and loss
    failure: str | None = None


@dataclass(frozen=True)
class Race:
    workload: str
    rounds: int
    entries: list[Entry]


def race(experiment: Path, rounds: int, names: list[str], cores: int, scratch: Path, options: Namespace) -> Race:
    run_module(["benchmarks.export", experiment, scratch, rounds], scratch / "export.log", options.timeout)
    workload = json.loads((scratch / "workload.json").read_text())
    traits = {name: workload[name] for name in ("method", "engines", "convolutional", "values")}
    contenders = lineup(cores=cores, device=options.device, cohort=len(workload["cohorts"][0]), **traits)
    entries = [Entry(contender) for contender in contenders if contender.name in names]

    def turns(entry: Entry) -> Iterator[None]:
        settings = {
            name: getattr(entry.contender, name)
            for name in ("workers", "threads", "channels_last", "engine", "decoded")
        }
        out = scratch / entry.contender.name
        job = Job(experiment=experiment, exported=scratch, out=out, rounds=rounds, device=options.device, **settings)
        print(f"{experiment.stem}: {entry.contender.name}", file=sys.stderr)
        try:
            yield from _turns(entry, job, options)
        except RunError as error:
            entry.failure = str(error)

    together = [entry for entry in entries if not entry.contender.polls]
    for group in (together, *([entry] for entry in entries if entry.contender.polls)):
        with ExitStack() as held:
            for _ in zip_longest(*(held.enter_context(closing(turns(entry))) for entry in group)):
                pass
    return Race(experiment.stem, rounds, entries)


def _turns(entry: Entry, job: Job, options: Namespace) -> Iterator[None]:
    job.out.mkdir()
    contender, log = entry.contender, job.out / "output.log"
    command = contender.command(str(options.peers) if contender.is_peer else sys.executable, job)
    with ExitStack() as held:
        gates = {round: held.enter_context(job.gate(round).open("w")) for round in job.pauses}
        for gate in gates.values():
            fcntl.flock(gate, fcntl.LOCK_EX)
        tree = held.enter_context(closing(Tree(command, log, options.timeout, contender.environment)))
        for round, gate in gates.items():
            tree.wait_until(job.reached(round).exists)
            entry.peak_bytes = max(entry.peak_bytes, tree.memory())
            yield
            gate.close()
        tree.wait()
    timings = json.loads(job.timings.read_text())
    entry.first_round_seconds, entry.round_seconds = timings["first_end"] - tree.launched, timings["seconds"]
    if job.final_weights.exists():
        run_module(["benchmarks.score", job.exported, job.final_weights], log, options.timeout)
        entry.scores = [float(own) for own in log.read_text().splitlines()[-1].split()]
