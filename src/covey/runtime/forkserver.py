"""The fork server: a fresh interpreter that imports torch once, and forks a pool's workers on request.

It computes nothing, so it has no thread and no CUDA context that a fork would break. `processes` is the caller's side.
"""

import gc
import os
import signal
import socket
import time
from collections.abc import Iterable
from contextlib import suppress
from importlib import import_module
from multiprocessing.connection import wait

from covey.runtime import child

_PRELOADED = ("covey.runtime.mailbox", "covey.runtime.threads", "covey.engine.worker", "covey.client", "covey.models")
"""What nearly every worker needs. Nothing here may load Arrow, which starts a thread."""
_MOST_BYTES, _MOST_DESCRIPTORS = 256, 16
_POLL_SECONDS = 0.25


def main(caller: int, idle_seconds: float) -> None:
    """Serves the requests that come on standard input, which is a socket."""
    # Ctrl-C and a scheduler's SIGTERM reach the whole process group. The caller decides what becomes of the run.
    for interrupt in (signal.SIGINT, signal.SIGTERM):
        signal.signal(interrupt, signal.SIG_IGN)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # if the caller ignores it, exit statuses would be lost
    requests = os.dup(0)
    os.dup2(1, 0)  # the null device
    _load(_PRELOADED)
    os.chdir("/")
    server = os.getpid()
    with socket.socket(fileno=requests) as listener:
        descriptors = _serve(caller, listener, idle_seconds)
    if os.getpid() == server:
        os._exit(0)
    for descriptor in descriptors:
        os.set_inheritable(descriptor, False)
    child.main(caller, server, *descriptors)


def _load(modules: Iterable[str]) -> None:
    gc.disable()  # until all is imported, which it would only slow
    with suppress(Exception):  # a worker then fails in the same way, and has somewhere to say so
        for module in modules:
            import_module(module)
    gc.freeze()  # or a worker's full collection would walk through all of torch, and copy its pages
    gc.enable()


def _serve(caller: int, listener: socket.socket, idle_seconds: float) -> list[int]:
    """Forks a worker for each request, and returns the request's descriptors in it. In the server it returns none.

    A request names further modules to load first. Its first descriptor is a status socket, which is sent the worker's
    pid. When the caller shuts it down, the worker is killed and reaped, and the socket is sent its exit status.
    """
    workers: dict[socket.socket, int] = {}
    is_listening, last_busy = True, time.monotonic()
    while os.getppid() == caller and (workers or (is_listening and time.monotonic() - last_busy < idle_seconds)):
        for ready in wait([*workers, *[listener] * is_listening], _POLL_SECONDS):
            if isinstance(ready, socket.socket) and ready in workers:
                with ready:
                    _send(ready, _end(workers.pop(ready)))
            elif descriptors := (request := socket.recv_fds(listener, _MOST_BYTES, _MOST_DESCRIPTORS))[1]:
                _load(request[0].decode().split())
                status = socket.socket(fileno=descriptors.pop(0))
                if not (pid := os.fork()):
                    for connection in (status, *workers):
                        connection.close()
                    return descriptors
                workers[status] = pid
                for descriptor in descriptors:
                    os.close(descriptor)
                _send(status, pid)
            else:
                is_listening = False
            last_busy = time.monotonic()
    for pid in workers.values():
        _end(pid)
    return []


def _send(status: socket.socket, number: int) -> None:
    with suppress(OSError):  # the caller was interrupted, and no longer waits
        status.sendall(number.to_bytes(4, signed=True))


def _end(pid: int) -> int:
    with suppress(ProcessLookupError):
        os.kill(pid, signal.SIGKILL)
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
