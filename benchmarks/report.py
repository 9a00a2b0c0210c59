"""A race as a Markdown table, or as JSON with every timing."""

import json
import math
from dataclasses import asdict
from itertools import zip_longest
from operator import truediv
from statistics import median

from benchmarks.machine import Machine
from benchmarks.race import Entry, Race

COLUMNS = [
    "Round, ms",
    "Range over repeats, ms",
    "Speed against pfl's best",
    "Launch to end of round 1, s",
    "Peak memory, MiB",
    "Test accuracy",
]


def as_markdown(race: Race, machine: Machine) -> str:
    pfl = [_round_ms(e) for e in race.entries if e.contender.framework == "pfl" and not e.failure]
    # A shared machine's speed drifts from minute to minute, so each run is held against pfl's best of the same repeat.
    best_pfl = [min(times) for times in zip_longest(*pfl, fillvalue=math.inf)]
    rows = [["Contender", *COLUMNS], ["---", *["---:"] * len(COLUMNS)]]
    rows += [[entry.contender.label, *_cells(entry, best_pfl)] for entry in race.entries]
    table = "\n".join(f"| {' | '.join(row)} |" for row in rows)
    failures = [f"{e.contender.label} failed:\n\n```\n{e.failure}\n```" for e in race.entries if e.failure]
    title = f"### {race.workload}: {race.rounds} rounds, median of {race.repeats}"
    return "\n\n".join([title, table, str(machine), *failures]) + "\n"


def as_json(races: list[Race], machine: Machine) -> str:
    return json.dumps({"machine": asdict(machine), "workloads": [asdict(race) for race in races]}, indent=2) + "\n"


def _round_ms(entry: Entry) -> list[float]:
    """The median round of each repeat. It passes over the few rounds in which Covey also evaluates."""
    return [1000 * median(trial.round_seconds) for trial in entry.trials]


def _cells(entry: Entry, best_pfl: list[float]) -> list[str]:
    if entry.failure:
        return ["**failed**", *[""] * (len(COLUMNS) - 1)]
    times = _round_ms(entry)
    return [
        f"{median(times):,.0f}",
        f"{min(times):,.0f} to {max(times):,.0f}" if len(times) > 1 else "one run",
        f"{median(map(truediv, best_pfl, times)):.2f}x" if best_pfl else "",
        f"{median(trial.first_round_seconds for trial in entry.trials):.1f}",
        f"{median(trial.peak_bytes for trial in entry.trials) / 2**20:,.0f}",
        f"{entry.accuracy:.4f}",
    ]
