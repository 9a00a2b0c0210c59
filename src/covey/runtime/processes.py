"""Starts worker processes through a fork server, and keeps that server current. It does not import torch."""

import atexit
import os
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import psutil

from covey.errors import RunError
from covey.runtime.child import is_alive
from covey.runtime.machine import Machine
from covey.runtime.variables import read_while_loading, thread_variables

_IDLE_SECONDS = 30.0


class _ForkServer:
    def __init__(self) -> None:
        self.inherited, self.is_used = _inherited(), False
        self.requests, server_end = _socket_pair()
        with server_end:
            program = (
                f"import sys; sys.path[:] = {list(map(str, sys.path))!a}; import covey.runtime.forkserver as server"
            )
            self.process = subprocess.Popen(
                [sys.executable, "-c", f"{program}; server.main({os.getpid()}, {_IDLE_SECONDS})"],
                env=os.environ | thread_variables(1),
                stdin=server_end.fileno(),
                stdout=subprocess.DEVNULL,  # or whoever reads the caller's output would wait for it too
                stderr=subprocess.DEVNULL,
            )

    def retire(self) -> None:
        """Ends the server: at once if it was never used, or else with its last worker."""
        with self.requests, suppress(OSError):
            self.requests.shutdown(socket.SHUT_WR)
        if not self.is_used:
            self.kill()

    def kill(self) -> None:
        self.requests.close()
        self.process.kill()
        self.process.wait()


class _ForkServers:
    """This process's fork servers. Only the last one takes requests, and the others end with their workers."""

    def __init__(self) -> None:
        self.forget()

    def forget(self) -> None:
        self.lock, self.started = threading.RLock(), list[_ForkServer]()

    def current(self) -> _ForkServer:
        with self.lock:
            for server in self.started:
                if server.process.poll() is not None or server.inherited != _inherited():
                    server.retire()
            self.started = [server for server in self.started if server.process.returncode is None]
            if not self.started or self.started[-1].requests.fileno() < 0:
                self.started.append(_ForkServer())
            return self.started[-1]

    def kill(self) -> None:
        while self.started:
            self.started.pop().kill()


_servers = _ForkServers()
atexit.register(_servers.kill)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_servers.forget)


def _socket_pair() -> tuple[socket.socket, socket.socket]:
    pair = socket.socketpair()
    for end in pair:
        end.setblocking(True)  # whatever default timeout the user's script has set
    return pair


def _inherited() -> list[object]:
    """Returns what a worker gets from the fork server, and could not change to the caller's afterwards."""
    import resource

    limits = [resource.getrlimit(getattr(resource, name)) for name in dir(resource) if name.startswith("RLIMIT_")]
    cores = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else None
    return [read_while_loading(), sys.executable, limits, cores, os.nice(0), os.geteuid(), os.getegid(), os.getpgrp()]


def expect_pool(resources: Mapping[str, Any], timeout: float | None = None) -> None:
    """Starts the fork server now if these settings may lead to a pool, so that it loads while the caller works."""
    if resources.get("ray") or (resources.get("workers") == 1 and not timeout):
        return
    machine, device = Machine.detect(), resources.get("device", "auto")
    threads = min(resources.get("threads") or machine.cores, machine.cores)
    is_one_gpu = device not in ("auto", "cpu", "cuda:all") and "," not in device
    workers = resources.get("workers") or (1 if is_one_gpu else threads // (resources.get("threads_per_worker") or 1))
    if machine.has_processes and machine.cores > 1 and (workers > 1 or timeout):
        with suppress(OSError):  # a pool reports it, if there is one
            _servers.current()


def expect_no_pool() -> None:
    """Stops a fork server that was started in vain. One that has served is kept for later runs."""
    with _servers.lock:
        for server in _servers.started:
            if not server.is_used:
                server.retire()


class ForkedProcess:
    """A process that runs `child.main` with copies of these descriptors."""

    def __init__(self, descriptors: Sequence[int], libraries: Sequence[str] = ()) -> None:
        """The fork server loads the `libraries` first, so that its workers share their memory."""
        for attempts_left in (1, 0):  # the server may end, idle or killed, just as it is asked
            self._status, server_end = _socket_pair()
            try:
                with server_end, _servers.lock:
                    server = _servers.current()
                    server.is_used = True
                    socket.send_fds(
                        server.requests, [" ".join(["", *libraries, ""]).encode()], [server_end.fileno(), *descriptors]
                    )
                self.pid: int = self._receive()
                self._process = psutil.Process(self.pid)
                break
            except (ConnectionError, psutil.NoSuchProcess):
                self._status.close()
                server.kill()
                if not attempts_left:
                    raise RunError(
                        "No worker process could be started. The system may be short of memory, or at its limit on "
                        "processes or open files. Lower workers, or run with workers=1 and no timeout."
                    ) from None
            except BaseException:
                self._status.close()
                raise
        self.server_pid = server.process.pid

    def has_ended(self) -> bool:
        return not is_alive(self._process)

    def end(self, patience: float = 0) -> int | None:
        """Kills the process unless it ends within `patience` seconds. Returns its exit status, if that is known."""
        deadline = time.monotonic() + patience
        while not self.has_ended() and time.monotonic() < deadline:
            time.sleep(0.005)
        with self._status:
            try:
                self._status.shutdown(socket.SHUT_WR)
                return self._receive()
            except OSError:  # the fork server is gone, or has been asked before
                with suppress(psutil.NoSuchProcess):
                    self._process.kill()
                return None

    def _receive(self) -> int:
        if not (number := self._status.recv(4, socket.MSG_WAITALL)):
            raise ConnectionResetError
        return int.from_bytes(number, signed=True)
