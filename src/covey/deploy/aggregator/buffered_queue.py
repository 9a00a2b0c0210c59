"""The task queue of buffered rounds: a site starts from the newest model whenever a concurrency slot is free.

An answer is stored under the name of the round whose buffer it falls into. So the inbox is the log of arrivals, and a
restarted aggregator takes the same updates in the same rounds. Unfinished tasks are handed out again.
"""

import math
import time
from collections.abc import Mapping
from statistics import median
from typing import Any, NamedTuple

from covey.deploy.aggregator.inbox import Outcomes
from covey.deploy.aggregator.task_queue import RETRY_SECONDS, Keep, Phase, TaskQueue
from covey.deploy.protocol import HEARTBEAT_SECONDS, SiteTask, update_name
from covey.timing import Buffered

_STRAGGLER = 3
"""A site is a straggler if it takes this many times as long as the median site."""


class _InFlight(NamedTuple):
    task: SiteTask
    began: float


class BufferedQueue(TaskQueue):
    def __init__(self, timing: Buffered, rounds: int, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._timing, self._rounds, self._in_flight = timing, rounds, dict[str, _InFlight]()
        self._last_began, self._started = dict.fromkeys(self.sites, 0.0), time.monotonic()
        self._offers: Mapping[str, SiteTask] = {}
        self._buffers: dict[int, Outcomes] = {}
        """The answers for the rounds that the server has yet to finish. The last buffer is being filled."""

    async def arrivals(self, round: int, offers: Mapping[str, SiteTask]) -> Outcomes:
        """Waits until that round's buffer is closed. Meanwhile sites may take these tasks."""
        async with self._changed:
            pending = {later: outcomes for later, outcomes in self._buffers.items() if later >= round}
            self._buffers = pending or self._recall(round)
            self.round, self._offers, opened = round, offers, time.monotonic()
            self._changed.notify_all()
            while round == self._filling:
                self._drop_overdue()
                if self._should_close_early(opened):
                    self._close_buffer()
                else:
                    await self._changed.wait()  # for a second at most, as `keep_watch` wakes it
            self._offers = {}
            return self._buffers[round]

    @property
    def models_in_use(self) -> set[int]:
        return {work.task.model_round for work in list(self._in_flight.values())}

    def wanted(self, site: str, name: str) -> SiteTask:
        work = self._in_flight.get(site)
        return work.task if work and work.task.name == name else super().wanted(site, name)

    def status(self) -> dict[str, Any]:
        training = {"round": self.round, "phase": "training", "seconds": None, "waiting_for": list(self._in_flight)}
        return super().status() | (training if self._offers else {})

    def _waiting(self, phase: Phase) -> list[str]:
        """Returns the sites still awaited. Only the last evaluation waits for stragglers and silent sites."""
        waiting, task = super()._waiting(phase), next(iter(phase.tasks.values()), None)
        if not task or task.kind in ("wait", "done") or task.round == self._rounds:
            return waiting
        seconds = {site: median(times.recent) for site, times in self._round_times.items() if times.recent}
        limit = _STRAGGLER * median(seconds.values() or [0])

        def is_holding_up(site: str) -> bool:
            heard = self.seen.get(site, self._started)
            patience = limit if site in self._in_flight else max(limit, RETRY_SECONDS)
            is_late = seconds.get(site, 0) > limit or time.monotonic() - heard > patience
            return is_late and heard <= phase.opened

        return [site for site in waiting if not is_holding_up(site)]

    def _next_task(self, site: str) -> SiteTask | None:
        """Returns the site's task, if any. A site that asks again has lost its task, so it gets the same one."""
        if task := super()._next_task(site):
            return task
        if site not in self._in_flight and site in self._ready()[: self._timing.concurrency - len(self._in_flight)]:
            self._last_began[site] = now = time.monotonic()
            self._in_flight[site] = _InFlight(self._offers[site], now)
        return self._in_flight[site].task if site in self._in_flight else None

    def _record(self, site: str, task: SiteTask, refusal: str | None, keep: Keep | None) -> None:
        if task.kind != "update":
            super()._record(site, task, refusal, keep)
            return
        if keep:
            keep(update_name(self._filling))
        self._buffers[self._filling][site] = refusal
        self._record_time(site, self._in_flight.pop(site).began)
        if _accepted(self._buffers[self._filling]) >= self._timing.buffer:
            self._close_buffer()

    @property
    def _filling(self) -> int:
        return max(self._buffers)

    def _recall(self, round: int) -> dict[int, Outcomes]:
        """Returns the buffers that an earlier process has left from this round on."""
        buffers, is_closed = dict[int, Outcomes](), True
        while is_closed:
            outcomes, is_closed = self.inbox.recall(update_name(round + len(buffers)), self.sites)
            buffers[round + len(buffers)], is_closed = outcomes, is_closed or _accepted(outcomes) >= self._timing.buffer
        return buffers

    def _idle(self) -> list[str]:
        """Returns the sites that may begin. One whose answer waits in a buffer may not, as its state is undecided."""
        busy = self._in_flight.keys() | self._revoked() | self.inbox.left
        return [
            site
            for site in self._offers
            if site not in busy and not any(site in outcomes for outcomes in self._buffers.values())
        ]

    def _ready(self) -> list[str]:
        """Returns the idle sites that are asking for work, with the one that has waited longest first."""
        recently = time.monotonic() - 3 * HEARTBEAT_SECONDS
        return sorted(
            (site for site in self._idle() if self.seen.get(site, 0) > recently), key=self._last_began.__getitem__
        )

    def _drop_overdue(self) -> None:
        """Gives up on the sites that are too stale, past the deadline or gone."""
        gone, earliest = self._revoked() | self.inbox.left, time.monotonic() - (self._federation.deadline or math.inf)
        for site, (task, began) in list(self._in_flight.items()):
            if site in gone or began < earliest or self._filling - task.round > self._timing.most_staleness:
                del self._in_flight[site]
                self._round_times[site].missed += 1
                self.audit.note("dropped", site=site, task=task.name)
                self._changed.notify_all()

    def _should_close_early(self, opened: float) -> bool:
        """Whether the round should go on with the few updates that it has."""
        outcomes, deadline = self._buffers[self._filling], self._federation.deadline
        if deadline and time.monotonic() > opened + deadline and _accepted(outcomes) >= (self._federation.quorum or 1):
            return True
        return not (self._in_flight or self._idle()) and bool(outcomes or not self._offers)

    def _close_buffer(self) -> None:
        name, outcomes = update_name(self._filling), self._buffers[self._filling]
        if _accepted(outcomes) == len(outcomes) == self._timing.buffer:
            self.inbox.sync()  # the stored answers show the outcomes, so no .closed file is needed
        else:
            self.inbox.close(name, outcomes)
        self.audit.note("closed", task=name, accepted=[site for site in outcomes if outcomes[site] is None], missed=[])
        self._buffers[self._filling + 1], self._offers = {}, {}
        self._drop_overdue()


def _accepted(outcomes: Outcomes) -> int:
    return sum(refusal is None for refusal in outcomes.values())
