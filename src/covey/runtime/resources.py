"""How much of the machine a run may use."""

import os
from dataclasses import dataclass

from loky import cpu_count

from covey.core import Record
from covey.core.part import Count
from covey.errors import SettingsError
from covey.runtime.executor import Executor, InProcess
from covey.runtime.pool import Pool


class Resources(Record):
    """What is left out follows from the cores that this process is granted."""

    threads: Count | None = None
    """The total of compute threads over all processes."""
    workers: Count | None = None
    """With 1, clients run in the caller's process."""
    threads_per_worker: Count | None = None
    """1 by default. It is the only one of these that can change a result's bits."""


@dataclass(frozen=True, slots=True)
class ResourcePlan:
    cores: int
    workers: int
    threads_per_worker: int

    def executor(self) -> Executor:
        return InProcess() if self.workers == 1 else Pool(self.workers, self.threads_per_worker)


def plan_resources(resources: Resources, blocks: int) -> ResourcePlan:
    """Never more workers than a round has blocks."""
    cores, each = cpu_count(), resources.threads_per_worker or 1
    if resources.threads and (resources.workers or 1) * each > resources.threads:
        raise SettingsError(
            f"{resources.workers or 1} workers of {each} threads each exceed threads={resources.threads}. "
            "Raise threads, or lower workers or threads_per_worker."
        )
    workers = resources.workers or max(1, (resources.threads or cores) // each)
    can_share_memory = hasattr(os, "preadv")
    if not can_share_memory and (resources.workers or 1) > 1:
        raise SettingsError("Worker processes need Linux or macOS. Use workers=1.")
    return ResourcePlan(cores, min(workers, blocks) if can_share_memory else 1, each)
