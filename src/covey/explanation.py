"""What a run would do, without training."""

from dataclasses import dataclass

import numpy as np
from rich.filesize import decimal

from covey.core import Role
from covey.engine.stacked.engine import STACK_BYTES
from covey.preparation import Execution, Prepared
from covey.runtime.usage import Usage

_IDLE_WORKER_BYTES = 190e6
"""A worker with torch loaded, as measured on Linux with the CPU build."""


@dataclass(frozen=True)
class Explanation:
    """Print it for a summary."""

    engine: str
    reason: str
    channels_last: bool
    clients: int
    client_sizes: tuple[int, int, int]
    """The smallest, the median and the largest."""
    cohort: int
    block: int
    blocks: int
    """In round 1."""
    cores: int
    workers: int
    threads_per_worker: int
    values: dict[str, int]
    """The size of the model's tensors, by role."""
    memory_bytes: int
    """A rough estimate over all processes."""
    bytes_up: int
    bytes_down: int

    def __str__(self) -> str:
        where = "1, in this process" if self.workers == 1 else f"{self.workers} processes"
        smallest, median, largest = self.client_sizes
        rows = {
            "data": f"{self.clients:,} clients of {smallest:,} to {largest:,} examples (median {median:,})",
            "model": ", ".join(f"{size:,} {role}" for role, size in self.values.items() if size) + " values",
            "engine": f"{self.engine}{', channels last' * self.channels_last} ({self.reason})",
            "blocks": f"{self.cohort:,} clients a round, in {self.blocks:,} blocks of at most {self.block:,}",
            "workers": where,
            "threads": f"{self.threads_per_worker} per worker, on {self.cores} cores",
            "memory": f"roughly {decimal(self.memory_bytes, precision=0)}",
            "bytes": f"{decimal(self.bytes_up)} up and {decimal(self.bytes_down)} down per round",
        }
        return "\n".join(f"{name:<8} {text}" for name, text in rows.items())


def explain(prepared: Prepared, execution: Execution) -> Explanation:
    plan, resources = prepared.plan(execution)
    data, layout = prepared.job.population, prepared.job.blueprint.layout
    first = prepared.server.cohort(data, prepared.job.key, 1)
    sizes = [data.size(client) for client in first]
    model_bytes = sum(vector.nbytes for vector in prepared.weights)

    # A worker holds the weights, its module, gradients, an update and a sum; a rule that is not linear, every update.
    lengths = prepared.job.rule.schedule.lengths(max(sizes, default=0))
    stack = min(STACK_BYTES, plan.block * plan.survey.client_bytes(layout, lengths)) if plan.survey else 0
    each = 5 * model_bytes + sum(tensor.nbytes for tensor in prepared.job.blueprint.fixed.values()) + stack
    workers = resources.workers * (each + _IDLE_WORKER_BYTES * (resources.workers > 1))
    server = (3 if prepared.job.merge else 2 * prepared.cohort) * model_bytes
    return Explanation(
        engine=plan.name,
        reason=plan.reason,
        channels_last=plan.channels_last,
        clients=len(data.client_ids),
        client_sizes=(int(data.sizes.min()), int(np.median(data.sizes)), int(data.sizes.max())),
        cohort=prepared.cohort,
        block=plan.block,
        blocks=len(plan.blocks(first, sizes)),
        cores=resources.cores,
        workers=resources.workers,
        threads_per_worker=resources.threads_per_worker,
        values={str(role): layout.size(role) for role in Role},
        memory_bytes=int(Usage().sample([])["memory_mb"] * 1e6 + workers + server),
        bytes_up=prepared.cohort * model_bytes,
        bytes_down=prepared.cohort * model_bytes,
    )
