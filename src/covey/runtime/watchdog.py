"""Measures a run's memory and threads, and warns of steady growth and of stalled rounds. It stops nothing."""

import logging
import math
import os
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from itertools import pairwise

import numpy as np
import psutil

logger = logging.getLogger("covey")

_WARM_UP = 5
_PARTS = 5
_MOST_READINGS = 400
_SPACING = 100


class Usage:
    """Samples usage. Counting shared pages is slow, so readings are cached to cost at most 1% of the time."""

    def __init__(self) -> None:
        self._expires = -math.inf
        self._reading: dict[str, float] = {}

    def sample(self, workers: Iterable[int]) -> dict[str, float]:
        began = time.monotonic()
        if began >= self._expires:
            memory = threads = 0
            for pid in (os.getpid(), *workers):
                with suppress(psutil.Error, OSError):
                    process = psutil.Process(pid)
                    info = process.memory_full_info()  # Gramine has only the address space, which fills an enclave
                    memory += getattr(info, "pss", getattr(info, "uss", info.rss))
                    threads += len(os.listdir(f"/proc/{pid}/task")) if psutil.LINUX else process.num_threads()  # noqa: PTH208
            self._reading = {"memory_mb": round(memory / 1e6, 1), "threads": threads}
            self._expires = began + _SPACING * (time.monotonic() - began)
        return self._reading


def resident_bytes() -> int:
    """Returns what this process holds, or 0 where the system tells only its far larger address space."""
    info = psutil.Process().memory_full_info()
    return getattr(info, "pss", getattr(info, "uss", 0))


@dataclass
class _Trend:
    """Detects a large rise to which each fifth of the run adds, so that a jump or a warming cache is ignored."""

    least_rise: float
    least_ratio: float
    message: str
    _readings: list[tuple[int, float]] = field(default_factory=list)
    _stride: int = 1

    def rise(self, round: int, value: float) -> str | None:
        if round % self._stride:
            return None
        self._readings.append((round, value))
        if len(self._readings) > _MOST_READINGS:
            self._readings, self._stride = self._readings[1::2], 2 * self._stride
        if len(self._readings) < 5 * _PARTS or len(self._readings) % _PARTS:
            return None
        rounds, levels = np.median(np.array(self._readings).reshape(_PARTS, -1, 2), axis=1).T
        rise = levels[-1] - levels[0]
        is_large = rise >= self.least_rise and levels[-1] >= self.least_ratio * levels[0]
        if is_large and all(later - earlier >= rise / 8 for earlier, later in pairwise(levels)):
            return self.message.format(levels[0], int(rounds[0]), levels[-1], int(rounds[-1]))
        return None


class Watchdog:
    """Warns once when memory, threads or round time keep rising."""

    def __init__(self) -> None:
        self._seen = 0
        self._trends = {
            "memory_mb": _Trend(
                150,
                1.1,
                "Memory keeps growing: from {:,.0f} MB around round {} to {:,.0f} MB around round {}. Look in your "
                "model, data and callbacks for something that keeps tensors or runs, such as a list or a cache.",
            ),
            "threads": _Trend(
                4,
                1,
                "Threads keep growing: from {:.0f} around round {} to {:.0f} around round {}. Look in your code for "
                "a pool, a DataLoader or a connection that is made each time and never closed.",
            ),
            "seconds": _Trend(
                0.05,
                2,
                "Rounds keep slowing: from {:.3g} s around round {} to {:.3g} s around round {}. --profile shows "
                "which stage takes the time. Look for something that grows, and for other work on this machine.",
            ),
        }

    def review(self, round: int, readings: Mapping[str, float]) -> None:
        self._seen += 1
        if self._seen <= _WARM_UP:
            return
        for name, trend in list(self._trends.items()):
            if message := trend.rise(round, readings[name]):
                logger.warning("%s", message)
                del self._trends[name]


class Stalls:
    """Watches for stalls from its own thread, since the caller's thread may be the one that is stuck."""

    def __init__(self, seconds: float, activity: Callable[[], list[str]], limit: str) -> None:
        self._seconds, self._activity, self._limit = seconds, activity, limit
        self._longest: dict[str, float] = {}
        self._watched: tuple[str, float, float] | None = None
        self._has_ended = threading.Event()

    @contextmanager
    def running(self) -> Iterator[None]:
        thread = threading.Thread(target=self._watch, name="covey-stalls", daemon=True)
        thread.start()
        try:
            yield
        finally:
            self._has_ended.set()
            thread.join()

    @contextmanager
    def watching(self, kind: str, name: str) -> Iterator[None]:
        """Reports the block if it takes longer than both `seconds` and three times the longest of its kind so far."""
        began, longest = time.monotonic(), self._longest.get(kind, 0)
        self._watched = name, began, max(self._seconds, 3 * longest)
        try:
            yield
        finally:
            self._watched = None
            self._longest[kind] = max(longest, time.monotonic() - began)

    def _watch(self) -> None:
        reported, factor = None, 1
        while not self._has_ended.wait(min(self._seconds / 4, 5)):
            if watched := self._watched:
                name, began, patience = watched
                factor = factor if watched is reported else 1
                if (seconds := time.monotonic() - began) >= factor * patience:
                    reported, factor = watched, 2 * factor
                    busy = self._activity() or ["the server is at work"]
                    what = "; ".join([*busy[:3], f"and {len(busy) - 3} more"] if busy[3:] else busy)
                    message = "%s has taken %.0f seconds so far: %s. It goes on; %s sets a limit."
                    logger.warning(message, name, seconds, what, self._limit)
