"""What a process in an enclave must do without, and how many threads it has."""

import ctypes.util
import mmap
import sys
from typing import Any

from covey.errors import RunError
from covey.runtime.variables import thread_variables

_FORBIDDEN = {
    **dict.fromkeys(("subprocess.Popen", "os.fork", "os.forkpty", "os.posix_spawn", "os.system"), "start a process"),
    **dict.fromkeys(("os.link", "os.symlink"), "make a link"),
    "fcntl.flock": "use flock",
}


class Forbidden(RunError, PermissionError):
    """It is an `OSError` too, as it would be in an enclave, so a library that can do without does so."""


def keep_limits() -> None:
    """From now on, and for good, this process says why it cannot do what Gramine would fail at or make very slow."""
    sys.addaudithook(_audit)
    ctypes.util.find_library = lambda name: {"c": "libc.so.6"}.get(name)  # it would ask ldconfig


def _audit(event: str, arguments: tuple[Any, ...]) -> None:
    shares = event == "mmap.__new__" and arguments[2] != mmap.ACCESS_COPY
    if what := "share a mapping" if shares else _FORBIDDEN.get(event):
        raise Forbidden(
            f"In an enclave a process cannot {what}, and some code asked to ({event}). "
            "Use no DataLoader workers, multiprocessing or memory-mapped files."
        )


def caps(threads: int) -> dict[str, str]:
    """The host's variables never reach an enclave, so its manifest must set these."""
    return thread_variables(threads) | {"ARROW_IO_THREADS": "2", "MALLOC_ARENA_MAX": "1"}


def threads_needed(threads: int) -> int:
    """The most at any moment, with so many for computing."""
    gramine, covey = 3, 5  # the main one, the event loop, two for the disk, and the watch on stalls
    pools = 6 * threads  # OpenMP, torch's other pool, the BLAS of NumPy and of SciPy, Arrow, and DuckDB for an import
    return gramine + covey + pools + 3  # Arrow's two for input, and its allocator's
