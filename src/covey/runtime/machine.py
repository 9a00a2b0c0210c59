"""Detects the cores, memory and GPUs granted to this process, which in a container are less than the host's."""

import math
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath

import psutil

_MEMORY_LIMITS = ("memory.max", "memory.high", "memory.limit_in_bytes")
"""Above `memory.high` a process is not killed, but throttled until it hardly moves."""


@dataclass(frozen=True)
class Machine:
    cores: int
    memory: int
    """The most bytes that this process and its workers could ever hold."""
    free_memory: int
    gpus: Mapping[str, int] = field(default_factory=dict)
    """The free bytes of each device, by torch's name for it."""
    has_processes: bool = True

    @classmethod
    def detect(cls, root: Path = Path("/")) -> "Machine":
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        host = psutil.virtual_memory()
        memory, free = host.total, host.available
        for group in _cgroups(root):
            quota = _numbers(group / "cpu.max") or [
                *_numbers(group / "cpu.cfs_quota_us"),
                *_numbers(group / "cpu.cfs_period_us"),
            ]
            if len(quota) == 2 and min(quota) > 0:
                cores = min(cores, math.ceil(quota[0] / quota[1]))
            statistics = _text(group / "memory.stat")
            held = sum(map(int, re.findall(r"(?m)^(?:anon|shmem|total_rss|total_shmem) (\d+)$", statistics)))
            # In a container this is the only trace of a limit on a v1 parent, whose folder is out of sight.
            inherited = map(int, re.findall(r"(?m)^hierarchical_memory_limit (\d+)$", statistics))
            for limit in (*inherited, *(number for name in _MEMORY_LIMITS for number in _numbers(group / name))):
                memory, free = min(memory, limit), min(free, max(0, limit - held))
        return cls(cores, memory, free, _Gpus(), has_processes=hasattr(os, "preadv"))


class _Gpus(Mapping[str, int]):
    """Maps GPUs to their free bytes, lazily, since querying a GPU takes some of its memory."""

    def __len__(self) -> int:
        import torch  # not before, since the cores are counted before torch is loaded

        return torch.cuda.device_count() if torch.cuda.is_available() else 0

    def __iter__(self) -> Iterator[str]:
        return (f"cuda:{index}" for index in range(len(self)))

    def __getitem__(self, name: str) -> int:
        import torch

        with suppress(RuntimeError):  # it is too full even for that
            return torch.cuda.mem_get_info(name)[0] + torch.cuda.memory_reserved(name)
        return 0


def _cgroups(root: Path) -> Iterator[Path]:
    """Yields the folders of this process's cgroups (v1 or v2) and their ancestors, whose limits also apply."""
    memberships = [line.split(":", 2) for line in _text(root / "proc/self/cgroup").splitlines()]
    pattern = r"(?m)^\S+ \S+ \S+ (\S+) (\S+) .* - cgroup(2?) \S+ (\S+)$"
    for top, mount, is_unified, options in re.findall(pattern, _text(root / "proc/self/mountinfo")):
        limiting = {"cpu", "memory"}.intersection(options.split(","))
        for _, controllers, path in memberships:
            if controllers == "" if is_unified else limiting.intersection(controllers.split(",")):
                group = PurePosixPath(path)
                below = (
                    group.relative_to(top) if group.is_relative_to(top) and ".." not in group.parts else PurePosixPath()
                )
                yield from (root / mount.lstrip("/") / level for level in (below, *below.parents))


def _numbers(file: Path) -> list[int]:
    """Returns the numbers in a file, skipping "max" and -1, which mean no limit."""
    return [int(word) for word in _text(file).split() if word.isdigit()]


def _text(file: Path) -> str:
    try:
        return file.read_text(errors="replace")
    except OSError:
        return ""
