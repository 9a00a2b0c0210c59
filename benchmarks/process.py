"""One command and all the processes that it starts."""

import os
import subprocess
import sys
import time
from collections.abc import Callable, Mapping
from contextlib import closing, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import psutil

ROOT = Path(__file__).resolve().parents[1]
TAIL_LINES = 80  # enough to reach the cause above torchrun's own traceback


class RunError(Exception):
    """A process failed. The message says how, and ends with the tail of its output."""

    def __init__(self, reason: str, log: Path) -> None:
        super().__init__("\n".join([reason, *log.read_text(errors="replace").splitlines()[-TAIL_LINES:]]))


class Tree:
    """Followed by descent, not by process group: torchrun and Ray give their workers groups of their own."""

    def __init__(self, command: list[str], log: Path, timeout: float, environment: Mapping[str, str]) -> None:
        # Ray and torchrun leave files behind. Ray's socket paths must be short, so this folder is not beside the log.
        self._litter, self._log, self._timeout = TemporaryDirectory(ignore_cleanup_errors=True), log, timeout
        variables, self.launched = {**os.environ, **environment, "TMPDIR": self._litter.name}, time.monotonic()
        with log.open("wb") as output:
            streams = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output}
            self._root = psutil.Popen(command, cwd=ROOT, env=variables, **streams)
        self._members: set[psutil.Process] = {self._root}

    def wait_until(self, is_done: Callable[[], bool]) -> None:
        deadline = time.monotonic() + self._timeout
        while not is_done():
            if self._root.poll() is not None and not is_done():
                raise RunError(f"exit status {self._root.returncode}", self._log)
            if time.monotonic() > deadline:
                raise RunError(f"timed out after {self._timeout:g} s", self._log)
            time.sleep(0.05)

    def wait(self) -> None:
        self.wait_until(lambda: self._root.poll() == 0)

    def peak_until_the_end(self) -> int:
        """Of all its memory, the libraries' too, read once a second."""
        peak = 0

        def has_ended() -> bool:
            nonlocal peak
            peak = max(peak, self.memory(("Pss:",)))
            time.sleep(1)
            return self._root.poll() == 0

        self.wait_until(has_ended)
        return peak

    def memory(self, kinds: tuple[str, ...] = ("Pss_Anon", "Pss_Shmem")) -> int:
        """With shared pages once. By default that which no file backs, as contenders share the libraries' pages."""
        total = 0
        for process in self._processes():
            with suppress(OSError):
                lines = Path(f"/proc/{process.pid}/smaps_rollup").read_text().splitlines()
                total += sum(1024 * int(own.split()[1]) for own in lines if own.startswith(kinds))
        return total

    def close(self) -> None:
        for process in (processes := self._processes()):
            with suppress(psutil.NoSuchProcess):
                process.kill()
        psutil.wait_procs(processes, timeout=5)
        self._litter.cleanup()

    def _processes(self) -> list[psutil.Process]:
        """With those that have lost their parent."""
        with suppress(psutil.NoSuchProcess):
            self._members |= set(self._root.children(recursive=True))
        return [process for process in self._members if process.is_running()]


def run_module(arguments: list[object], log: Path, timeout: float) -> None:
    with closing(Tree([sys.executable, "-m", *map(str, arguments)], log, timeout, {})) as tree:
        tree.wait()
