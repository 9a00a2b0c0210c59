"""Runs one command under a time limit, and watches the memory of its whole process tree."""

import os
import subprocess
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import psutil

from benchmarks.job import SAMPLE_SECONDS

ROOT = Path(__file__).resolve().parents[1]
TAIL_LINES = 80  # enough to reach the cause above torchrun's own traceback


class RunError(Exception):
    """A process failed. The message says how, and ends with the tail of its output."""

    def __init__(self, reason: str, log: Path) -> None:
        super().__init__("\n".join([reason, *log.read_text(errors="replace").splitlines()[-TAIL_LINES:]]))


@dataclass(frozen=True)
class Finished:
    launched: float
    peak_bytes: int


def supervise(command: list[str], log: Path, timeout: float, environment: Mapping[str, str] | None = None) -> Finished:
    # Ray and torchrun leave files behind. Ray's socket paths must be short, so this folder is not beside the log.
    with TemporaryDirectory(ignore_cleanup_errors=True) as litter, log.open("wb") as output:
        variables = {**os.environ, **(environment or {}), "TMPDIR": litter}
        launched = time.monotonic()
        root = psutil.Popen(command, cwd=ROOT, env=variables, stdin=subprocess.DEVNULL, stdout=output, stderr=output)
        return Finished(launched, _watch(root, log, timeout))


def _watch(root: psutil.Process, log: Path, timeout: float) -> int:
    """Wait for the process, leave none of its tree running, and return the tree's peak memory."""
    deadline = time.monotonic() + timeout
    # Followed by descent, not by process group: torchrun and Ray give their workers groups of their own.
    tree: set[psutil.Process] = {root}
    peak = 0
    try:
        while (status := _wait(root, SAMPLE_SECONDS)) is None:
            if time.monotonic() > deadline:
                raise RunError(f"timed out after {timeout:g} s", log)
            tree = _grow(tree, root)
            peak = max(peak, sum(map(_pss, tree)))
    finally:
        _kill(_grow(tree, root))
    if status != 0:
        raise RunError(f"exit status {status}", log)
    return peak


def _wait(process: psutil.Process, seconds: float) -> int | None:
    with suppress(psutil.TimeoutExpired):
        return process.wait(seconds)
    return None


def _grow(tree: set[psutil.Process], root: psutil.Process) -> set[psutil.Process]:
    """Add the new descendants, and keep those that have lost their parent."""
    with suppress(psutil.NoSuchProcess):
        return tree | set(root.children(recursive=True))
    return tree


def _pss(process: psutil.Process) -> int:
    with suppress(psutil.NoSuchProcess):
        return process.memory_full_info().pss if process.is_running() else 0
    return 0


def _kill(tree: set[psutil.Process]) -> None:
    for process in tree:
        with suppress(psutil.NoSuchProcess):
            process.kill()
    psutil.wait_procs(tree, timeout=5)
