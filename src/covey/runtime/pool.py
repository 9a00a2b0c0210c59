"""Long-lived worker processes on this machine."""

import os
import pickle
import signal
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection, Pipe, wait
from typing import Any

from loky.backend.process import LokyProcess

from covey.errors import RunError, SettingsError
from covey.runtime import child
from covey.runtime.child import Inherited, Message
from covey.runtime.executor import Executor, Work
from covey.runtime.mailbox import Mailbox
from covey.runtime.threads import TorchSettings, thread_variables

# glibc otherwise returns a step's activations to the system and faults them in again at the next step.
_KEEP_FREED_MEMORY = {"MALLOC_MMAP_THRESHOLD_": str(2**25), "MALLOC_TRIM_THRESHOLD_": str(2**29)}


@dataclass(eq=False)
class _Worker:
    process: Any
    pipe: Connection
    box: Mailbox

    def send(self, message: Message) -> None:
        with suppress(OSError):  # if it has died, `receive` says so
            self.pipe.send(message)

    def receive(self) -> Any:
        try:
            kind, body = self.pipe.recv()
        except (EOFError, OSError):
            raise self._death() from None
        if kind == "error":
            raise body
        return self.box.get(body)

    def _death(self) -> RunError:
        self.process.join(5)
        status = self.process.exitcode or 0
        how = f"was ended by {signal.Signals(-status).name}" if status < 0 else f"exited with status {status}"
        hint = "The system does that when memory runs out: try fewer workers." if status == -signal.SIGKILL else ""
        return RunError(f"Worker process {self.process.pid} {how}. {hint or 'Run with one worker to see why.'}")

    def close(self) -> None:
        if self.process.is_alive():
            os.kill(self.process.pid, signal.SIGKILL)
        self.process.join()
        self.pipe.close()


class Pool(Executor):
    """Each worker has a pipe and a mailbox of its own, so the caller needs no thread to serve them.

    loky starts the processes, and does so without running the user's script again.
    """

    def __init__(self, workers: int, threads_per_worker: int = 1) -> None:
        self._count, self._threads = workers, threads_per_worker
        self._workers: list[_Worker] = []
        self._running: dict[_Worker, int] = {}
        self._cleanup = ExitStack()

    @property
    def pids(self) -> list[int]:
        return [worker.process.pid for worker in self._workers]

    def start(self, setup: Callable[[], Work]) -> None:
        setup_box, self._shared_box = self._mailbox(), self._mailbox()
        self._workers = [self._spawn(setup_box) for _ in range(self._count)]
        try:
            letter = setup_box.put((TorchSettings.current(), setup))
        except (pickle.PicklingError, TypeError, AttributeError, RuntimeError) as error:
            raise SettingsError(
                f"The experiment cannot be sent to worker processes: {error}. "
                "Open files and connections where they are first used, or run with one worker."
            ) from error
        for worker in self._workers:
            worker.send(Message("setup", letter))
        for worker in self._workers:
            worker.receive()

    def map(self, shared: Any, tasks: Iterable[Any]) -> Iterator[Any]:
        while self._running:  # left by a caller who did not read an earlier map to its end
            self._running.popitem()[0].receive()
        announcement = Message("shared", self._shared_box.put(shared))
        uninformed = set(self._workers)
        waiting = enumerate(tasks)
        finished: dict[int, Any] = {}
        due = 0
        while True:
            for worker in self._workers:
                # Results that overtake a slow task wait in memory, so their number is bounded.
                if worker not in self._running and len(finished) < 2 * self._count and (job := next(waiting, None)):
                    if worker in uninformed:
                        uninformed.remove(worker)
                        worker.send(announcement)
                    worker.send(Message("task", worker.box.put(job[1])))
                    self._running[worker] = job[0]
            if due not in finished and not self._running:
                return
            ready = wait([worker.pipe for worker in self._running], timeout=0 if due in finished else None)
            for worker in [worker for worker in self._running if worker.pipe in ready]:
                index = self._running.pop(worker)
                finished[index] = worker.receive()
            if not ready:  # only once every worker is busy again
                yield finished.pop(due)
                due += 1

    def close(self) -> None:
        self._workers, self._running = [], {}
        self._cleanup.close()

    def _mailbox(self) -> Mailbox:
        box = Mailbox.create()
        self._cleanup.callback(box.close)
        return box

    def _spawn(self, setup_box: Mailbox) -> _Worker:
        (near, far), own_box = Pipe(), self._mailbox()
        descriptors = [Inherited(box.descriptor) for box in (setup_box, self._shared_box, own_box)]
        tuning = {name: value for name, value in _KEEP_FREED_MEMORY.items() if name not in os.environ}
        process = LokyProcess(
            target=child.main,
            args=(far, os.getpid(), descriptors, self._threads),
            env=thread_variables(self._threads) | tuning,
        )
        with far:
            process.start()
        worker = _Worker(process, near, own_box)
        self._cleanup.callback(worker.close)
        return worker
