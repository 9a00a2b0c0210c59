"""What the harness asks of a contender's process, and where that process leaves its results."""

import json
import sys
import time
from dataclasses import asdict, dataclass
from pathlib import Path

SAMPLE_SECONDS = 1.0  # reading PSS walks page tables, so a higher rate would show in the timings


@dataclass(frozen=True, kw_only=True)
class Job:
    experiment: Path
    exported: Path
    out: Path
    rounds: int
    workers: int | None = None
    threads: int = 1
    channels_last: bool = False

    def to_argument(self) -> str:
        return json.dumps(asdict(self), default=str)

    @classmethod
    def from_arguments(cls) -> "Job":
        fields = json.loads(sys.argv[1])
        return cls(**fields | {name: Path(fields[name]) for name in ("experiment", "exported", "out")})

    @property
    def initial_weights(self) -> Path:
        return self.exported / "initial.safetensors"

    @property
    def final_weights(self) -> Path:
        return self.out / "final.safetensors"

    @property
    def round_ends(self) -> Path:
        return self.out / "round-ends.json"


class Clock:
    """Notes when each round ends, on the monotonic clock that all processes of a machine share."""

    def __init__(self, job: Job) -> None:
        self.job = job
        self.ends: list[float] = []

    def end_round(self) -> None:
        self.ends.append(time.monotonic())
        if len(self.ends) == self.job.rounds:
            # Keep the workers alive for one more memory sample: a fast run could fit between two.
            time.sleep(1.2 * SAMPLE_SECONDS)

    def write(self) -> None:
        self.job.round_ends.write_text(json.dumps(self.ends))
