"""The main loop of a pool's worker process."""

import gc
import importlib
import io
import os
import sys
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, Literal, NamedTuple

import psutil

from covey.runtime.allowance import MemoryRelease, portable_error, release_freed


class Message(NamedTuple):
    kind: Literal["setup", "shared", "task", "result", "error"]
    body: Any


class Context(NamedTuple):
    """The first thing that a worker is sent: what it would inherit if the caller had spawned it."""

    variables: dict[str, str]
    folder: str
    umask: int
    path: list[str]
    arguments: list[str]
    streams: list[int]
    """Those of standard output and standard error that are open."""

    @classmethod
    def current(cls) -> "Context":
        os.umask(umask := os.umask(0o077))
        streams = []
        for stream in (1, 2):
            with suppress(OSError):  # if it is closed, or its number has gone to some file
                streams += [stream] * os.get_inheritable(stream)
        return cls(dict(os.environ), str(Path.cwd()), umask, sys.path, sys.argv, streams)

    def adopt(self, streams: Sequence[int]) -> None:
        for descriptor, stream in zip(streams, self.streams, strict=True):
            os.dup2(descriptor, stream)
            os.close(descriptor)
        if isinstance(sys.stdout, io.TextIOWrapper):  # a worker is ended by SIGKILL, which flushes nothing
            sys.stdout.reconfigure(line_buffering=True)
        os.environ.clear()
        os.environ.update(self.variables)
        os.chdir(self.folder)
        os.umask(self.umask)
        sys.path[:], sys.argv[:] = self.path, self.arguments
        importlib.invalidate_caches()


def main(caller: int, server: int, connection: int, *descriptors: int) -> None:
    """Runs in a process just forked. The descriptors are three mailboxes, and then the context's streams."""
    threading.Thread(target=_exit_with_caller, args=(psutil.Process(caller), server), daemon=True).start()
    pipe = Connection(connection)
    context, limits, device = pipe.recv()
    context.adopt(descriptors[3:])
    _yield_to_the_server()
    # Not at the top, since this module is imported before torch, to start the fork server.
    import numpy as np
    import torch

    from covey.core.memory import spare_blocks
    from covey.runtime.mailbox import Mailbox
    from covey.runtime.packing import pack

    np.random.seed()  # or all workers would draw the same numbers, wherever Covey does not seed them
    torch.default_generator.seed()
    setup_box, shared_box, task_box = (Mailbox(descriptor) for descriptor in descriptors[:3])
    work: Any = None
    shared, release_memory = None, MemoryRelease()
    with limits.applied(), spare_blocks.kept():
        while True:
            try:
                kind, handle = pipe.recv()
                began = time.monotonic()
                try:
                    if kind == "shared":
                        shared = None  # so that the new one can take its memory
                        shared = shared_box.get(handle)
                        continue
                    if kind == "setup":
                        setup = setup_box.view(handle)
                        gc.freeze()  # or each full collection would walk through all that the setup has imported
                        work, result = setup.build(device), None
                    else:
                        result = work(shared, task_box.get(handle))
                    reply, result = Message("result", task_box.put(pack(result))), None
                except Exception as error:
                    reply = Message("error", portable_error(error))
                pipe.send(reply)
                release_memory()
                # Faulting the pages in again costs little beside a long task, or a long wait.
                if not pipe.poll(0.05 if time.monotonic() - began > 1 else 5):
                    spare_blocks.clear()
                    release_freed()
            except (EOFError, OSError):
                return


def _yield_to_the_server() -> None:
    """Lowers this worker's wake-up priority, or it would preempt the server while that is sending out tasks."""
    with suppress(OSError, AttributeError):
        if os.sched_getscheduler(0) == os.SCHED_OTHER:
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


def _exit_with_caller(caller: psutil.Process, server: int) -> None:
    """Exits when the caller dies. While the fork server lives, that one sees to it."""
    while os.getppid() == server or is_alive(caller):
        time.sleep(0.25)
    os._exit(1)


def is_alive(process: psutil.Process) -> bool:
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False
