"""Runs the contenders on one workload.

Exporting and scoring get processes of their own. If this one loaded torch, it would share those pages with the
contenders of its own environment, and so lower Covey's PSS but not the peers'.
"""

import json
import sys
from argparse import Namespace
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path

from benchmarks.job import Job
from benchmarks.lineup import Contender, lineup
from benchmarks.process import RunError, supervise


@dataclass(frozen=True)
class Trial:
    first_round_seconds: float  # from the launch of the process
    round_seconds: list[float]  # from round 2: the first is the warm-up
    peak_bytes: int


@dataclass
class Entry:
    contender: Contender
    trials: list[Trial] = field(default_factory=list)
    accuracy: float | None = None
    failure: str | None = None


@dataclass(frozen=True)
class Race:
    workload: str
    rounds: int
    repeats: int
    entries: list[Entry]


def race(experiment: Path, rounds: int, cores: int, scratch: Path, options: Namespace) -> Race:
    export = [sys.executable, "-m", "benchmarks.export", str(experiment), str(scratch), str(rounds)]
    supervise(export, scratch / "export.log", options.timeout)
    workload = json.loads((scratch / "workload.json").read_text())
    contenders = lineup(cores=cores, cohort=len(workload["cohorts"][0]), convolutional=workload["kind"] == "cnn")
    entries = [Entry(contender) for contender in contenders if contender.name in options.only]

    # Interleaved, so that the machine's drift falls on all alike.
    for repeat in range(1, options.repeats + 1):
        for entry in entries:
            contender = entry.contender
            if entry.failure or (contender.runs_once and entry.trials):
                continue
            print(f"{experiment.stem}, repeat {repeat} of {options.repeats}: {contender.name}", file=sys.stderr)
            job = Job(
                experiment=experiment,
                exported=scratch,
                out=scratch / f"{contender.name}.{repeat}",
                rounds=rounds,
                workers=contender.workers,
                threads=contender.threads,
                channels_last=contender.channels_last,
            )
            try:
                entry.trials.append(_trial(contender, job, options))
                if entry.accuracy is None:  # the repeats train the same model
                    entry.accuracy = _accuracy(job, options.timeout)
            except RunError as error:
                entry.failure = str(error)
    return Race(experiment.stem, rounds, options.repeats, entries)


def _trial(contender: Contender, job: Job, options: Namespace) -> Trial:
    job.out.mkdir()
    log = job.out / "output.log"
    python = str(options.peers) if contender.is_peer else sys.executable
    finished = supervise(contender.command(python, job), log, options.timeout, contender.environment)
    ends = json.loads(job.round_ends.read_text()) if job.round_ends.exists() else []
    if len(ends) != job.rounds:
        raise RunError(f"reported {len(ends)} of {job.rounds} rounds", log)
    return Trial(
        first_round_seconds=ends[0] - finished.launched,
        round_seconds=[end - start for start, end in pairwise(ends)],
        peak_bytes=finished.peak_bytes,
    )


def _accuracy(job: Job, timeout: float) -> float:
    log = job.out / "score.log"
    supervise([sys.executable, "-m", "benchmarks.score", str(job.exported), str(job.final_weights)], log, timeout)
    return float(log.read_text().splitlines()[-1])
