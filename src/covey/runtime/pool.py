"""Long-lived worker processes on this machine."""

import signal
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from multiprocessing.connection import Pipe, wait
from typing import Any

from covey.core.memory import spare_blocks
from covey.runtime.allowance import ProcessLimits
from covey.runtime.child import Context, Message
from covey.runtime.dispatch import Dispatcher, Lost, WorkerConnection
from covey.runtime.executor import Setup
from covey.runtime.mailbox import Mailbox, SharedMemoryHandle
from covey.runtime.open_files import explaining_open_files
from covey.runtime.packing import WorkerSetup, pack
from covey.runtime.processes import ForkedProcess
from covey.runtime.resources import Faults
from covey.runtime.variables import thread_variables


class _Process(WorkerConnection):
    def __init__(
        self,
        device: str,
        limits: ProcessLimits,
        common: Sequence[Mailbox],
        setup: SharedMemoryHandle,
        libraries: Sequence[str],
    ) -> None:
        self.device, self._box = device, Mailbox.create()
        self.pipe, child_end = Pipe()
        context, boxes = Context.current(), [box.descriptor for box in (*common, self._box)]
        context.variables.update(thread_variables(limits.threads))
        with child_end, ExitStack() as on_failure:
            on_failure.callback(self._box.close)
            on_failure.callback(self.pipe.close)
            self.process = ForkedProcess([child_end.fileno(), *boxes, *context.streams], libraries)
            on_failure.pop_all()
        self.pid, self.name = self.process.pid, f"worker process {self.process.pid}"
        self._send((context, limits, device))
        self._shared: SharedMemoryHandle | None = None
        self._send(Message("setup", setup))

    def submit(self, shared: SharedMemoryHandle, task: Any) -> None:
        if shared is not self._shared:
            self._shared = shared
            self._send(Message("shared", shared))
        self._send(Message("task", self._box.put(pack(task))))

    def receive(self) -> Any:
        try:
            if not self.pipe.poll():
                raise EOFError
            kind, body = self.pipe.recv()
        except (EOFError, OSError):
            raise Lost(self._exit_reason()) from None
        if kind == "error":
            raise body
        return self._box.get(body)

    def close(self) -> None:
        self.process.end()
        self.pipe.close()
        self._box.close()

    def _send(self, message: object) -> None:
        with suppress(OSError):  # if it has died, `receive` says so
            self.pipe.send(message)

    def _exit_reason(self) -> str:
        if (status := self.process.end(patience=5)) is None:
            return "ended"
        if status == -signal.SIGKILL:
            return "was ended by SIGKILL (the system does that when memory runs out: set memory, or lower workers)"
        return f"was ended by {signal.Signals(-status).name}" if status < 0 else f"exited with status {status}"


class Pool(Dispatcher[_Process]):
    """Each worker has a pipe and a mailbox of its own, so the caller needs no thread to serve them."""

    def __init__(
        self, devices: Sequence[str], limits: ProcessLimits, faults: Faults, libraries: Sequence[str] = ()
    ) -> None:
        super().__init__(devices, faults)
        self._limits, self._libraries = limits, libraries

    @property
    def pids(self) -> list[int]:
        return [*super().pids, *{worker.process.server_pid for worker in (*self._idle, *self._busy)}]

    @explaining_open_files()
    def _open(self, setup: Setup) -> Sequence[str]:
        self._cleanup.enter_context(spare_blocks.kept())
        self._setup_box, self._shared_box = Mailbox.create(), Mailbox.create()
        for box in (self._setup_box, self._shared_box):
            self._cleanup.callback(box.close)
        self._setup_handle = self._setup_box.put(WorkerSetup.packed(setup, stays_here=True))
        return self._devices

    @explaining_open_files()
    def _launch(self, device: str) -> _Process:
        return _Process(device, self._limits, (self._setup_box, self._shared_box), self._setup_handle, self._libraries)

    def _share(self, shared: Any) -> SharedMemoryHandle:
        return self._shared_box.put(pack(shared))

    def _answered(self, workers: list[_Process], timeout: float | None) -> list[_Process]:
        # A child of a dead worker may keep its pipe open, so the process is looked at as well.
        ready = wait([worker.pipe for worker in workers], 1 if timeout is None else min(timeout, 1))
        return [
            worker
            for worker in workers
            if worker.pipe in ready or (not ready and timeout != 0 and worker.process.has_ended())
        ]
