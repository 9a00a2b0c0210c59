"""Resident memory, as the kernel counts it."""

import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import psutil

import covey.data

BARE_MB = psutil.Process().memory_info().rss / 1e6
"""After `import covey.data`, which brings torch but not Arrow."""


def _status_mb(pid: int, *names: str) -> float:
    fields = dict(line.split(":", 1) for line in Path(f"/proc/{pid}/status").read_text().splitlines())
    return sum(int(fields[name].split()[0]) for name in names) * 1024 / 1e6


def peak_mb() -> float:
    return _status_mb(psutil.Process().pid, "VmHWM")


def all_processes_mb() -> tuple[float, float]:
    """All resident memory, and the part that no file backs. The system may drop idle library code from the first."""
    pids = [own.pid for own in (psutil.Process(), *psutil.Process().children(recursive=True))]
    return sum(_status_mb(pid, "VmRSS") for pid in pids), sum(_status_mb(pid, "RssAnon", "RssShmem") for pid in pids)


def measured(work: Callable[[], dict[str, Any]]) -> dict[str, Any]:
    began = time.perf_counter()
    figures = work()
    seconds = round(time.perf_counter() - began, 1)
    return figures | {"seconds": seconds, "peak_mb": round(peak_mb()), "above_import_mb": round(peak_mb() - BARE_MB)}


def counts(source: covey.data.FederatedData) -> dict[str, Any]:
    return {"clients": len(source.client_ids), "examples": int(source.sizes.sum())}
