"""Resident memory, as the kernel counts it."""

import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import psutil

import covey.data

BARE_MB = psutil.Process().memory_info().rss / 1e6
"""After `import covey.data`, which brings torch but not Arrow."""


def peak_mb() -> float:
    [line] = (line for line in Path("/proc/self/status").read_text().splitlines() if line.startswith("VmHWM"))
    return int(line.split()[1]) * 1024 / 1e6


def all_processes_mb() -> float:
    process = psutil.Process()
    return sum(own.memory_info().rss for own in (process, *process.children(recursive=True))) / 1e6


def measured(work: Callable[[], dict[str, Any]]) -> dict[str, Any]:
    began = time.perf_counter()
    figures = work()
    seconds = round(time.perf_counter() - began, 1)
    return figures | {"seconds": seconds, "peak_mb": round(peak_mb()), "above_import_mb": round(peak_mb() - BARE_MB)}


def counts(source: covey.data.FederatedData) -> dict[str, Any]:
    return {"clients": len(source.client_ids), "examples": int(source.sizes.sum())}
