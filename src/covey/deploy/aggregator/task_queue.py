"""Tracks each site's task, who has answered, and when to stop waiting. All of it runs on the event loop."""

import asyncio
import logging
import math
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from statistics import median
from typing import Any, TypeAlias

from covey.config.federation import Federation
from covey.deploy.aggregator.access import AccessControl
from covey.deploy.aggregator.audit import Audit
from covey.deploy.aggregator.inbox import Inbox, Outcomes
from covey.deploy.protocol import Refusal, SiteTask
from covey.errors import listed

logger = logging.getLogger("covey")

Keep: TypeAlias = Callable[[str], None]
"""Stores an answer under a task's name."""
LEFT = "left"
"""The outcome of a task for a site that had left."""
RETRY_SECONDS = 15
"""A site that is trying to reach the aggregator is heard within this time."""
_SHUTDOWN_SECONDS = 3600
"""The longest that a finished run waits for a site."""
_PHASE_NAMES = {"wait": "joining", "update": "training", "done": "done"}
_EARLY_ROUNDS, _RECENT_ROUNDS = 10, 5
_SLOWDOWN_FACTOR, _SLOWDOWN_SECONDS = 1.5, 0.1


@dataclass
class _RoundTimes:
    """Tracks how long a site takes to answer."""

    recent: deque[float] = field(default_factory=lambda: deque(maxlen=_RECENT_ROUNDS))
    early: list[float] = field(default_factory=list)
    missed: int = 0

    def add(self, seconds: float) -> None:
        if len(self.recent) == _RECENT_ROUNDS and len(self.early) < _EARLY_ROUNDS:
            self.early.append(self.recent[0])
        self.recent.append(round(seconds, 3))

    @property
    def is_slowing(self) -> bool:
        """Whether the median of its last five rounds is at least 1.5 times that of its first ten."""
        if len(self.early) < 3:
            return False
        return median(self.recent) >= max(_SLOWDOWN_FACTOR * median(self.early), median(self.early) + _SLOWDOWN_SECONDS)


@dataclass
class Phase:
    name: str
    tasks: Mapping[str, SiteTask]
    outcomes: Outcomes = field(default_factory=dict)
    is_closed: bool = False
    opened: float = field(default_factory=time.monotonic)
    enough: float = math.inf
    """The phase ends once it has this many accepted answers."""

    @property
    def unanswered(self) -> list[str]:
        return [site for site in self.tasks if site not in self.outcomes]

    @property
    def accepted(self) -> list[str]:
        return [site for site in self.tasks if self.outcomes.get(site, "missed") is None]

    def awaits(self, site: str) -> bool:
        is_open = not self.is_closed and (len(self.outcomes) < self.enough or len(self.accepted) < self.enough)
        return is_open and site in self.tasks and site not in self.outcomes


class TaskQueue:
    def __init__(
        self,
        sites: Sequence[str],
        federation: Federation,
        inbox: Inbox,
        audit: Audit,
        access: AccessControl,
        *,
        is_sample_secret: bool,
        has_fixed_sizes: bool,
    ) -> None:
        self._has_fixed_sizes = has_fixed_sizes
        """Whether the run depends on the sites' sizes, as SCAFFOLD's mean and per-example privacy do."""
        self._is_sample_secret = is_sample_secret
        """If so, nothing that a site is told may reveal how or whether a round has ended."""
        self.sites, self._federation, self.inbox, self.audit = sites, federation, inbox, audit
        self._access, self._phase = access, Phase("joining", {})
        self._changed = asyncio.Condition()
        self._round_times = {site: _RoundTimes() for site in sites}
        self.seen: dict[str, float] = {}
        self.versions: dict[str, str] = {}
        """For each site, the libraries of which it has other versions than the aggregator."""
        self.round = 0
        """The newest round that was asked for or finished."""

    async def keep_watch(self) -> None:
        """Checks for revocations every second, since a revoked site may send no request that would prompt it."""
        while True:
            await asyncio.sleep(1)
            self._access.refresh()
            async with self._changed:
                self._changed.notify_all()

    async def gather(self, *, needs_all: bool) -> None:
        """Waits until the sites have joined, with the same deadline and quorum as a round."""
        async with self._changed:
            known = dict[str, str | None].fromkeys(self.inbox.sizes)
            self._phase = Phase("joining", dict.fromkeys(self.sites, SiteTask(kind="wait")), known)
            await self._until_enough(self._phase, len(self.sites) if needs_all else self._quorum(self._phase))
            self._phase.is_closed = True
            await asyncio.to_thread(self.inbox.begin)

    async def enrol(self, site: str, sizes: Mapping[str, int], serial: int) -> None:
        async with self._changed:
            before = self.inbox.sizes.get(site)
            is_resized = before and before != sizes and self.inbox.has_begun
            if before and is_resized and before["train"] != sizes["train"] and self._has_fixed_sizes:
                raise Refusal(
                    409,
                    "data",
                    f"Its examples were {before} when it first joined this run, and are {sizes}. Its control "
                    "variates or its epsilon are for those. Restore the data, or begin a new run.",
                )
            if (before, self.inbox.serial(site)) != (sizes, serial) or site in self.inbox.left:
                await asyncio.to_thread(self.inbox.enrol, site, sizes, serial)
            if is_resized:
                self.audit.note("resized", site=site, round=self.round, before=before, sizes=sizes)
                logger.info("The site %r now has %s examples. Before, it had %s.", site, sizes, before)
            if self._phase.name == "joining":
                self._phase.outcomes[site] = None
            else:
                logger.info("The site %r has joined again." if before else "The site %r has joined.", site)
            self._changed.notify_all()

    async def leave(self, site: str, asked_by: str) -> None:
        """Marks the site as having left. No round waits for it until it joins again."""
        async with self._changed:
            if site not in self.inbox.left:
                await asyncio.to_thread(self.inbox.leave, site)
                self.audit.note("left", site=site, round=self.round, asked_by=asked_by)
                logger.info("The site %r has left.", site)
            self._changed.notify_all()

    async def ask(self, tasks: Mapping[str, SiteTask], enough: float = math.inf) -> tuple[Outcomes, str | None]:
        """Waits for the answers to these tasks. Also returns a message if they fell short of the quorum."""
        [(name, self.round)] = {(task.name, task.round) for task in tasks.values()}
        async with self._changed:
            self._phase = phase = Phase(name, tasks, *self.inbox.recall(name, list(tasks)), enough=enough)
            self._changed.notify_all()
            if not phase.is_closed:
                await self._close(phase)
        accepted, needed = len(phase.accepted), self._quorum(phase) if self._federation.quorum else 0
        return (
            phase.outcomes,
            f"only {accepted} of a quorum of {needed} sent a valid update" if accepted < needed else None,
        )

    async def task_for(self, site: str, patience: float) -> SiteTask | None:
        """Waits up to `patience` seconds for the site's next task, and returns None if there is none."""
        with suppress(TimeoutError):
            async with asyncio.timeout(patience), self._changed:
                return await self._changed.wait_for(lambda: self._next_task(site))
        return None

    def _next_task(self, site: str) -> SiteTask | None:
        return self._phase.tasks[site] if self._phase.name != "joining" and self._phase.awaits(site) else None

    @property
    def models_in_use(self) -> set[int]:
        """The rounds of the older models that sites may still fetch."""
        return set()

    def wanted(self, site: str, name: str) -> SiteTask:
        """Returns the task of this name, or raises `Refusal` if the site's answer to it is no longer awaited."""
        phase = self._phase
        if name == phase.name and site in phase.outcomes and not self._is_sample_secret:
            raise Refusal(409, "repeated", f"Its answer to {name} has come already, and counts once.")
        if name != phase.name or not phase.awaits(site):
            raise Refusal(409, "late", f"The aggregator no longer waits for {name[:40]}.")
        return phase.tasks[site]

    async def settle(self, site: str, name: str, refusal: str | None, keep: Keep | None = None) -> None:
        """Records the site's one answer. The round cannot close while `keep` stores it."""
        async with self._changed:
            self._record(site, self.wanted(site, name), refusal, keep)
            self._changed.notify_all()

    def _record(self, site: str, task: SiteTask, refusal: str | None, keep: Keep | None) -> None:
        if keep:
            keep(task.name)
        self._phase.outcomes[site] = refusal
        if task.kind == "update" and task.needs_model:
            self._record_time(site, self._phase.opened)

    async def dismiss(self, tasks: Mapping[str, SiteTask]) -> None:
        """Tells the sites that the run is over, and waits while they fetch its model."""
        async with self._changed:
            self._phase = phase = Phase(next((task.name for task in tasks.values()), "done"), tasks)
            self._changed.notify_all()
            # A site that missed the last deadline may still be training.
            patience = max(RETRY_SECONDS, self._federation.deadline or 0)
            while waiting := self._waiting(phase):
                heard = max(self.seen.get(site, phase.opened) for site in waiting)
                if time.monotonic() > min(heard, phase.opened + _SHUTDOWN_SECONDS) + patience:
                    logger.warning(
                        "The final model has not reached the %s. To send it, run the same `covey serve` again.",
                        listed("site", waiting),
                    )
                    return
                await self._changed.wait()

    def status(self) -> dict[str, Any]:
        phase, now = self._phase, time.monotonic()
        task = next(iter(phase.tasks.values()), SiteTask(kind="wait"))
        return {
            "round": task.round,
            "phase": _PHASE_NAMES.get(task.kind, f"evaluating {task.kind}"),
            "seconds": round(now - phase.opened, 1),
            "waiting_for": self._waiting(phase),
            "deadline": self._federation.deadline,
            "quorum": self._quorum(phase),
            "sites": {
                site: {
                    "examples": self.inbox.sizes.get(site, {}).get("train"),
                    "silent_seconds": round(now - self.seen[site], 1) if site in self.seen else None,
                    "recent_seconds": list(times.recent),
                    "missed": times.missed,
                    "slowing": times.is_slowing,
                    "left": site in self.inbox.left,
                    "other_versions": self.versions.get(site, ""),
                }
                for site, times in self._round_times.items()
            },
        }

    def site_status(self, site: str) -> dict[str, Any]:
        """Returns the status without anything that depends on who else is sampled, such as a round's duration."""
        task, full = self.task_of(site), self.status()
        return {
            "round": task.round if task else None,
            "phase": full["phase"] if task else "idle",
            "seconds": None,
            "waiting_for": [site] if task else [],
            "deadline": full["deadline"],
            "quorum": None,
            "sites": {site: full["sites"][site]},
        }

    def task_of(self, site: str) -> SiteTask | None:
        """Returns the task that the site has yet to answer, if any."""
        return self._phase.tasks.get(site) if site in self._waiting(self._phase) else None

    async def _close(self, phase: Phase) -> None:
        # If only some sites are asked, these may all be down while others could go on.
        needs_quorum = len(phase.tasks) == len(self.sites) and not self._is_sample_secret
        await self._until_enough(phase, self._quorum(phase) * needs_quorum)
        phase.outcomes |= {site: LEFT for site in phase.unanswered if site in self.inbox.left}
        missed, phase.is_closed = phase.unanswered, True
        self._changed.notify_all()
        if len(phase.accepted) < len(phase.tasks) or len(self.inbox.sizes) < len(self.sites):
            await asyncio.to_thread(self.inbox.close, phase.name, phase.outcomes)
        else:
            # The stored answers show the outcomes. No site has work now, so blocking the loop is harmless.
            self.inbox.sync()
        if phase.name.endswith("update"):
            for site in missed:
                self._round_times[site].missed += 1
                self._record_time(site, phase.opened)
        self.audit.note("closed", task=phase.name, accepted=phase.accepted, missed=missed)

    async def _until_enough(self, phase: Phase, needed: int) -> None:
        """Waits until all sites have answered, or the deadline has passed and `needed` answers are accepted."""
        with suppress(TimeoutError):
            async with asyncio.timeout(self._federation.deadline):
                await self._changed.wait_for(lambda: not self._waiting(phase))
        await self._changed.wait_for(lambda: not self._waiting(phase) or len(phase.accepted) >= needed)

    def _waiting(self, phase: Phase) -> list[str]:
        """Returns the sites still awaited. Those that are revoked or have left are not, as long as a quorum remains."""
        revoked = self._revoked()
        gone, is_over = revoked | self.inbox.left, phase.name.endswith("done")
        has_quorum = len(self.sites) - len(gone) >= (self._federation.quorum or 1)
        skipped = gone if has_quorum or is_over else revoked if len(gone) < len(self.sites) else set()
        return [site for site in self.sites if phase.awaits(site) and site not in skipped]

    def _revoked(self) -> set[str]:
        return {site for site in self.sites if self._access.revoked and self.inbox.serial(site) in self._access.revoked}

    def _quorum(self, phase: Phase) -> int:
        return min(
            len(phase.tasks),
            int(min(phase.enough, len(self.sites))),
            (self._federation.quorum or 1) if self._federation.deadline else len(self.sites),
        )

    def _record_time(self, site: str, since: float) -> None:
        times = self._round_times[site]
        was_slowing = times.is_slowing
        times.add(time.monotonic() - since)
        if times.is_slowing and not was_slowing:
            logger.warning("The site %r is slowing down: its last rounds took %s seconds.", site, list(times.recent))
