"""The operations that an enclave forbids, and the number of threads that it needs."""

import ctypes.util
import functools
import mmap
import os
import sys
from typing import Any, NoReturn

from covey.errors import RunError
from covey.runtime.variables import thread_variables

_FORBIDDEN = {
    **dict.fromkeys(("subprocess.Popen", "os.fork", "os.forkpty", "os.posix_spawn", "os.system"), "start a process"),
    **dict.fromkeys(("os.link", "os.symlink"), "make a link"),
    "fcntl.flock": "use flock",
    "os.utime": "set a file's times",
    **dict.fromkeys(("os.setxattr", "os.removexattr"), "set a file's extended attributes"),
}


class Forbidden(RunError, PermissionError):
    """It is also an `OSError`, as in a real enclave, so that libraries with a fallback use it."""


def keep_limits() -> None:
    """Makes this process raise `Forbidden`, from now on, for what Gramine would fail at or make very slow."""
    sys.addaudithook(_audit)
    ctypes.util.find_library = lambda name: {"c": "libc.so.6"}.get(name)  # it would ask ldconfig
    for name in ("memfd_create", "timerfd_create", "pidfd_open"):  # these raise no audit event
        if hasattr(os, name):
            setattr(os, name, functools.partial(_refuse, f"call {name}", f"os.{name}"))


def _audit(event: str, arguments: tuple[Any, ...]) -> None:
    if event == "mmap.__new__" and arguments[2] != mmap.ACCESS_COPY:
        _refuse("share a mapping", event)
    elif event == "os.rename" and os.path.isdir(arguments[0]):  # noqa: PTH112 (it may be bytes)
        _refuse("rename a folder", event)
    elif event in _FORBIDDEN:
        _refuse(_FORBIDDEN[event], event)


def _refuse(what: str, event: str, *_: object, **__: object) -> NoReturn:
    raise Forbidden(
        f"In an enclave a process cannot {what}, and some code asked to ({event}). Use no DataLoader workers, "
        "multiprocessing or memory-mapped files, and copy files by their contents alone."
    )


def caps(threads: int) -> dict[str, str]:
    """Returns the variables that cap threads. The manifest must set them, as the host's never reach an enclave."""
    return thread_variables(threads) | {"ARROW_IO_THREADS": "2", "MALLOC_ARENA_MAX": "1"}


def threads_needed(threads: int) -> int:
    """Returns the peak number of threads in a process that has `threads` compute threads."""
    gramine, covey = 3, 5  # Covey's: main, the event loop, two for the disk, and the stall watchdog
    pools = 6 * threads  # OpenMP, torch's other pool, the BLAS of NumPy and of SciPy, Arrow, and DuckDB for an import
    return gramine + covey + pools + 3  # Arrow's two for input, and its allocator's
