"""What is asked of whom, who has answered, and when to stop waiting. All of it runs on the event loop."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from covey.config.federation import Federation
from covey.deploy.aggregator.audit import Audit
from covey.deploy.aggregator.inbox import Inbox, Outcomes
from covey.deploy.aggregator.pace import Pace
from covey.deploy.protocol import Refusal, Task

logger = logging.getLogger("covey")

_FAREWELL_SECONDS = 15
"""How long the end waits for a site that is silent. It is more than one waits between two attempts."""


@dataclass
class _Phase:
    name: str
    tasks: Mapping[str, Task]
    outcomes: Outcomes = field(default_factory=dict)
    is_closed: bool = False
    opened: float = field(default_factory=time.monotonic)

    @property
    def waiting(self) -> list[str]:
        return [] if self.is_closed else [site for site in self.tasks if site not in self.outcomes]


class Board:
    def __init__(self, sites: Sequence[str], federation: Federation, inbox: Inbox, audit: Audit) -> None:
        self.sites, self._federation, self.inbox, self.audit = sites, federation, inbox, audit
        self._phase = _Phase("joining", {})
        self._changed = asyncio.Condition()
        self._paces = {site: Pace() for site in sites}
        self.seen: dict[str, float] = {}
        self._closing: asyncio.Task[None] | None = None

    async def gather(self, *, needs_all: bool) -> None:
        """Wait until the sites have joined, as a round waits for their answers."""
        async with self._changed:
            known = dict[str, str | None].fromkeys(self.inbox.sizes)
            self._phase = _Phase("joining", dict.fromkeys(self.sites, Task(kind="wait")), known)
            await self._until_enough(self._phase, len(self.sites) if needs_all else 0)
            self._phase.is_closed = True
            await asyncio.to_thread(self.inbox.begin)

    async def enrol(self, site: str, sizes: Mapping[str, int]) -> None:
        async with self._changed:
            if site not in self.inbox.sizes:
                await asyncio.to_thread(self.inbox.enrol, site, sizes)
            if (before := self.inbox.sizes[site]) != sizes:
                raise Refusal(
                    409,
                    "data",
                    f"Its examples were {before} when it first joined this run, and are {sizes}. Restore the data, or "
                    "begin a new run with this one's model as its weights.",
                )
            if self._phase.name == "joining":
                self._phase.outcomes[site] = None
            self._changed.notify_all()

    async def open(self, tasks: Mapping[str, Task]) -> None:
        [name] = {task.name for task in tasks.values()}
        async with self._changed:
            self._phase = _Phase(name, tasks, *self.inbox.recall(name, list(tasks)))
            self._closing = asyncio.create_task(self._close(self._phase))
            self._changed.notify_all()

    async def outcome(self, site: str) -> str | bool:
        """True once its answer is on disk, the reason if that was refused, and False if the round closed without."""
        phase = self._phase
        async with self._changed:
            await self._changed.wait_for(lambda: site in phase.outcomes or phase.is_closed)
        return site in phase.outcomes and (phase.outcomes[site] or True)

    async def closed(self) -> None:
        assert self._closing
        await self._closing

    async def task_for(self, site: str, patience: float) -> Task | None:
        """None if it has none within that time."""
        with suppress(TimeoutError):
            async with asyncio.timeout(patience), self._changed:
                await self._changed.wait_for(lambda: self._phase.name != "joining" and site in self._phase.waiting)
                return self._phase.tasks[site]
        return None

    def wanted(self, site: str, name: str) -> Task:
        """The task that this answer is to, if it is still awaited."""
        phase = self._phase
        if name == phase.name and site in phase.outcomes:
            raise Refusal(409, "repeated", f"Its answer to {name} has come already, and counts once.")
        if name != phase.name or site not in phase.waiting:
            raise Refusal(409, "late", f"The aggregator no longer waits for {name[:40]}.")
        return phase.tasks[site]

    async def settle(
        self, site: str, name: str, refusal: str | None, keep: Callable[[], Awaitable[None]] | None = None
    ) -> None:
        """Count the site's one answer. The round cannot close while it is being kept."""
        async with self._changed:
            task, phase = self.wanted(site, name), self._phase
            if keep:
                await keep()
            phase.outcomes[site] = refusal
            if task.kind == "update":
                self._time(site, phase)
            self._changed.notify_all()

    async def dismiss(self, tasks: Mapping[str, Task]) -> None:
        """Tell the sites that the run is over, and wait while they fetch its model."""
        async with self._changed:
            self._phase = phase = _Phase(next((own.name for own in tasks.values()), "done"), tasks)
            self._changed.notify_all()
            while phase.waiting:
                heard = max(self.seen.get(site, phase.opened) for site in phase.waiting)
                if (left := heard + _FAREWELL_SECONDS - time.monotonic()) <= 0:
                    return
                with suppress(TimeoutError):
                    await asyncio.wait_for(self._changed.wait(), left)

    def status(self) -> dict[str, Any]:
        phase, now = self._phase, time.monotonic()
        task = next(iter(phase.tasks.values()), Task(kind="wait"))
        return {
            "round": task.round,
            "phase": {"wait": "joining", "update": "training", "done": "done"}.get(
                task.kind, f"evaluating {task.kind}"
            ),
            "seconds": round(now - phase.opened, 1),
            "waiting_for": phase.waiting,
            "deadline": self._federation.deadline,
            "quorum": self._quorum(phase),
            "sites": {
                site: {
                    "examples": self.inbox.sizes.get(site, {}).get("train"),
                    "silent_seconds": round(now - self.seen[site], 1) if site in self.seen else None,
                    "recent_seconds": list(pace.recent),
                    "missed": pace.missed,
                    "slowing": pace.is_slowing,
                }
                for site, pace in self._paces.items()
            },
        }

    async def _close(self, phase: _Phase) -> None:
        async with self._changed:
            if phase.is_closed:
                return
            await self._until_enough(phase)
            missed, phase.is_closed = phase.waiting, True
            self._changed.notify_all()
            if missed or any(phase.outcomes.values()):  # otherwise the answers themselves are the record
                await asyncio.to_thread(self.inbox.close, phase.name, phase.outcomes)
            for site in missed if phase.name.endswith("update") else ():
                self._paces[site].missed += 1
                self._time(site, phase)
            accepted = [site for site in phase.tasks if phase.outcomes.get(site, "missed") is None]
            self.audit.note("closed", task=phase.name, accepted=accepted, missed=missed)

    async def _until_enough(self, phase: _Phase, least: int = 0) -> None:
        """All have answered, or the deadline has passed and a quorum has. A timer ends the first wait."""
        with suppress(TimeoutError):
            async with asyncio.timeout(self._federation.deadline):
                await self._changed.wait_for(lambda: not phase.waiting)
        needed = max(least, self._quorum(phase))
        await self._changed.wait_for(lambda: not phase.waiting or [*phase.outcomes.values()].count(None) >= needed)

    def _quorum(self, phase: _Phase) -> int:
        return min(len(phase.tasks), (self._federation.quorum or 1) if self._federation.deadline else len(self.sites))

    def _time(self, site: str, phase: _Phase) -> None:
        pace = self._paces[site]
        was_slowing = pace.is_slowing
        pace.add(time.monotonic() - phase.opened)
        if pace.is_slowing and not was_slowing:
            logger.warning("The site %r is slowing down: its last rounds took %s seconds.", site, list(pace.recent))
