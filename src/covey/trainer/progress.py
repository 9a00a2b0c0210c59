"""A progress bar on a terminal, and plain lines anywhere else. Both go to standard error."""

import sys
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from datetime import timedelta
from statistics import median
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from covey.core.metrics import PERSONALIZED
from covey.runs.history import evaluated_prefixes

Reporter = Callable[[Mapping[str, Any]], None]

_SECONDS_PER_LINE = 10
_SECONDS_PER_FRAME = 0.1


def evaluation_metrics(record: Mapping[str, Any]) -> dict[str, Any]:
    """Returns a round's metrics of the splits and evaluation sets."""
    splits = evaluated_prefixes(record)
    return {name: value for name, value in record.items() if name.startswith(splits) and name != "train_loss"}


def show(metrics: Mapping[str, Any]) -> str:
    return "  ".join(f"{name} {shown_value(name, value)}" for name, value in metrics.items())


def shown_value(name: str, value: float | None, digits: int = 4) -> str:
    if value is None:
        return "nan"
    return f"for {value:.0%} of examples" if name.endswith(f"_{PERSONALIZED}") else f"{value:.{digits}g}"


@contextmanager
def reporting(done: int, total: int) -> Iterator[Reporter]:
    console = Console(stderr=True)
    if not console.is_terminal or console.is_dumb_terminal:
        yield _Lines(done, total)
        return
    columns = ("round", MofNCompleteColumn(), BarColumn(20), TimeRemainingColumn(elapsed_when_finished=True))
    # No refreshing thread, and standard output is left alone so that a debugger's prompt works.
    with Progress(
        *columns,
        TextColumn("{task.description}", markup=False),
        console=console,
        auto_refresh=False,
        redirect_stdout=False,
    ) as bar:
        task = bar.add_task("", completed=done, total=total)
        latest: dict[str, Any] = {}
        drawn = 0.0

        def update(record: Mapping[str, Any]) -> None:
            nonlocal drawn
            latest.update(evaluation_metrics(record))
            accuracies = {name: value for name, value in latest.items() if name.endswith("_accuracy")}
            bar.update(task, completed=record["round"], description=show(_loss(record) | (accuracies or latest)))
            if time.monotonic() - drawn > _SECONDS_PER_FRAME:
                bar.refresh()
                drawn = time.monotonic()

        yield update


def _loss(record: Mapping[str, Any]) -> dict[str, Any]:
    return {name: record[name] for name in ("train_loss", "epsilon") if record.get(name) is not None}


class _Lines:
    """A line for the first round, for each evaluation, and otherwise every few seconds."""

    def __init__(self, done: int, total: int) -> None:
        self._done, self._total = done, total
        self._latest = self._printed = time.monotonic()
        self._seconds: deque[float] = deque(maxlen=50)

    def __call__(self, record: Mapping[str, Any]) -> None:
        now, round, metrics = time.monotonic(), record["round"], evaluation_metrics(record)
        self._seconds.append(now - self._latest)
        self._latest = now
        if metrics or round in (self._done + 1, self._total) or now - self._printed > _SECONDS_PER_LINE:
            left = timedelta(seconds=int(median(self._seconds) * (self._total - round)))
            shown = _loss(record) | {name: value for name, value in metrics.items() if "_client_" not in name}
            print(f"round {round}/{self._total}  {show(shown)}  left {left}", file=sys.stderr, flush=True)
            self._printed = now
