"""Runs a round's training and evaluation on the sites."""

import logging
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, cast

import torch
from torch import Tensor

from covey.core import ClientId, PooledMetric, Skip, State, Update
from covey.core.types import Split
from covey.data.sites import Sites
from covey.deploy.aggregator.downloads import ModelSnapshot
from covey.deploy.aggregator.listener import Listener
from covey.deploy.aggregator.routes import Routes
from covey.deploy.aggregator.task_queue import TaskQueue
from covey.deploy.protocol import Result, SiteTask
from covey.engine.evaluation import EvaluationBlock, Scores
from covey.engine.job import Job
from covey.engine.worker import Block, BlockResult, Broadcast
from covey.errors import listed
from covey.runtime.executor import Executor, Setup

logger = logging.getLogger("covey")

_Answer = tuple[Result, dict[str, Tensor]] | str | None
"""The answer, why it was refused, or None if none came."""


class SiteExecutor(Executor):
    """Sends tasks to the sites. A client's state stays at its site, so the run stores only that state's round."""

    limit = "federation.deadline"

    def __init__(self, job: Job, sites: Mapping[str, ClientId]) -> None:
        self._job, self._sites = job, sites

    def attach(self, listener: Listener, queue: TaskQueue, routes: Routes, safe_round: Callable[[], int]) -> None:
        """Connects the server, before `start`. `safe_round` gives the earliest round that a restart could go to."""
        self._wait, self._queue, self._routes, self._safe_round = listener.wait, queue, routes, safe_round

    def start(self, setup: Setup) -> None:
        """Waits for the sites to join. `setup` is unused, since each site builds a worker from its copy of the plan."""
        if not self._queue.inbox.has_begun:
            self._wait(self._queue.gather(needs_all=bool(self._job.rule.extras(1, torch.float32))))
        self._update_sizes()

    def map(self, broadcast: Broadcast, tasks: Iterable[Any]) -> Iterator[Any]:
        tasks = list(tasks)
        if tasks:
            self._publish(broadcast)
            yield from (self._train if isinstance(tasks[0], Block) else self._evaluate)(broadcast, tasks)
        self._update_sizes()

    def dismiss(self, broadcast: Broadcast, state_of: Callable[[ClientId], State | None]) -> None:
        """Sends the final model to the sites, and tells them that the run is over."""
        self._publish(broadcast)
        rounds = {site: _state_round(state_of(self._sites[site])) for site in self._queue.inbox.sizes}
        tasks = {site: SiteTask(kind="done", round=broadcast.round, counted=round) for site, round in rounds.items()}
        self._wait(self._queue.dismiss(tasks))

    def close(self) -> None:
        """Does nothing, since the sites are independent processes."""

    def activity(self) -> list[str]:
        waiting = self._queue.status()["waiting_for"]
        return [f"it waits for {listed('site', waiting)}"] if waiting else []

    def _publish(self, broadcast: Broadcast) -> None:
        if not (earlier := self._routes.snapshot) or earlier.round != broadcast.round:
            self._routes.snapshot = ModelSnapshot(broadcast, earlier)
            self._queue.inbox.prune(self._safe_round())

    def _answers(self, tasks: Mapping[str, SiteTask]) -> Iterator[tuple[ClientId, _Answer]]:
        """Hands out the tasks, and yields the answers in their order as they arrive."""
        queue, order = self._queue, list(tasks)
        self._wait(queue.open(tasks))
        if not tasks.keys() <= queue.inbox.sizes.keys():  # the order is by size, and a site has yet to report its
            self._wait(queue.closed())
            sizes, asked = queue.inbox.sizes, [site for site in self._sites if site in tasks]
            order = sorted(asked, key=lambda site: -sizes.get(site, {}).get("train", 0))
        for site in order:
            outcome = self._wait(queue.outcome(site))
            yield self._sites[site], queue.inbox.read(tasks[site].name, site) if outcome is True else outcome or None
        self._missed_quorum = self._wait(queue.closed())

    def _train(self, broadcast: Broadcast, blocks: list[Block]) -> Iterator[BlockResult]:
        round, settled = blocks[0].round, self._safe_round()
        tasks = {
            str(client): SiteTask(kind="update", round=round, counted=_state_round(state), settled=settled)
            for block in blocks
            for client, state in block.clients.items()
        }
        for client, answer in self._answers(tasks):
            if answer is None:
                yield BlockResult(missed=[client])
            elif answer == "failed":
                error = f"The site {client!r} has the error in its own log."
                yield BlockResult([Update((client,), 0.0, {}, error=error)])
            elif isinstance(answer, str):
                yield BlockResult([Update((client,), 0.0, {}, flaw=answer)])
            else:
                result, tensors = answer
                examples = self._queue.inbox.sizes[str(client)]["train"]
                weight = {"examples": examples, "uniform": 1, "tokens": result.weight}[self._job.weighting]
                states = {client: {"local": {"round": torch.tensor(round)}}} if result.keeps_state else {}
                yield BlockResult([Update((client,), weight, tensors, result.metrics)], states)
                del answer, tensors  # before the next one is read
        if self._missed_quorum and not self._job.privacy:  # a skipped round would reveal who was sampled
            raise Skip(self._missed_quorum)

    def _evaluate(self, broadcast: Broadcast, blocks: list[EvaluationBlock]) -> Iterator[Scores]:
        [block] = blocks
        split, local = block.split, block.local or {}
        tasks = {
            str(client): SiteTask(
                kind=cast(Split, split),
                round=broadcast.round,
                counted=_state_round({"local": local[client]} if client in local else None),
                rows=None if isinstance(rows, range) else rows.tolist(),
                personalized=block.local is not None,
                fine_tunes=block.fine_tunes,
            )
            for client, rows in block.spans
        }
        forms: dict[str, object] = {}
        for client, answer in self._answers(tasks):
            if isinstance(answer, tuple) and all(
                self._are_valid_counts(*counts, forms) for counts in answer[1].items()
            ):
                yield Scores({client: answer[0].metrics}, {client: answer[1]})
            else:
                logger.warning("Round %d: the %s metrics lack the site %r.", broadcast.round, split, client)

    def _are_valid_counts(self, name: str, counts: Tensor, forms: dict[str, object]) -> bool:
        """Whether the metric accepts a site's counts, and they have the same shape and type as earlier sites'."""
        metric = self._job.metrics[name]
        assert isinstance(metric, PooledMetric)
        try:
            metric.figures(counts)
        except Exception:
            return False
        return forms.setdefault(name, (counts.shape, counts.dtype)) == (counts.shape, counts.dtype)

    def _update_sizes(self) -> None:
        for split, data in self._job.splits.items():
            assert isinstance(data, Sites)
            data.tell({self._sites[site]: sizes.get(split, 0) for site, sizes in self._queue.inbox.sizes.items()})


def _state_round(state: State | None) -> int:
    return int(state["local"]["round"]) if state else 0
