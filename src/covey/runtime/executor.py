"""The executor protocol, and the executor that runs in the caller's process."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeAlias

Work: TypeAlias = Callable[[Any, Any], Any]
"""`(shared, task) -> result`. The result depends on nothing else, so it may run anywhere, and again."""


class Executor(ABC):
    @abstractmethod
    def start(self, setup: Callable[[], Work]) -> None:
        """Have each worker call `setup` once."""

    @abstractmethod
    def map(self, shared: Any, tasks: Iterable[Any]) -> Iterator[Any]:
        """The tasks' results in the tasks' order, with only a few held at any time."""

    @abstractmethod
    def close(self) -> None:
        """End the workers at once. It may be called at any point, and `start` may follow."""

    @property
    def pids(self) -> list[int]:
        """The workers on this machine, whose memory and threads count towards the run's."""
        return []


class InProcess(Executor):
    """Runs tasks in the caller's thread, where breakpoints work."""

    _work: Work | None = None

    def start(self, setup: Callable[[], Work]) -> None:
        self._work = setup()

    def map(self, shared: Any, tasks: Iterable[Any]) -> Iterator[Any]:
        assert self._work, "start comes first"
        return (self._work(shared, task) for task in tasks)

    def close(self) -> None:
        self._work = None
