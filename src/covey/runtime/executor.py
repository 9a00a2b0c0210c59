"""The executor protocol, and the executor that runs in the caller's process."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Protocol, TypeAlias

Work: TypeAlias = Callable[[Any, Any], Any]
"""`(shared, task) -> result`. The result depends on nothing else, so it may run anywhere, and again."""


class Setup(Protocol):
    def __call__(self, *, device: str = ...) -> Work:
        """Builds the worker's function. Without a device, it runs on the plan's first."""


class Executor(ABC):
    is_remote = False
    """Whether workers may be on other machines, which then check that they see the same data."""
    limit = "faults.timeout"
    """The name of the setting that limits a wait for the workers."""

    @abstractmethod
    def start(self, setup: Setup) -> None:
        """Have each worker call `setup` once."""

    @abstractmethod
    def map(self, shared: Any, tasks: Iterable[Any]) -> Iterator[Any]:
        """Yields the results in task order, holding only a few in memory at any time."""

    @abstractmethod
    def close(self) -> None:
        """End the workers at once. It may be called at any point, and `start` may follow."""

    @property
    def workers(self) -> int:
        return 1

    @property
    def pids(self) -> list[int]:
        """The processes on this machine whose memory and threads count towards the run's."""
        return []

    def activity(self) -> list[str]:
        """What each busy worker is doing. Another thread asks this when a round stalls."""
        return []


class InProcess(Executor):
    """Runs tasks in the caller's thread, where breakpoints work."""

    _work: Work | None = None
    _task: Any = None

    def start(self, setup: Setup) -> None:
        self._work = setup()

    def map(self, shared: Any, tasks: Iterable[Any]) -> Iterator[Any]:
        assert self._work, "start comes first"
        for self._task in tasks:
            result, self._task = self._work(shared, self._task), None
            yield result

    def close(self) -> None:
        self._work = self._task = None

    def activity(self) -> list[str]:
        return [f"this process is {task}" for task in [self._task] if task is not None]
