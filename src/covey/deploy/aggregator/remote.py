"""The executor whose workers are the sites."""

import logging
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from covey.core import ClientId, PooledMetric, Skip, State, Update
from covey.data.sites import Sites
from covey.deploy.aggregator.board import Board
from covey.deploy.aggregator.downloads import Edition
from covey.deploy.aggregator.listener import Listener
from covey.deploy.aggregator.routes import Routes
from covey.deploy.protocol import Result, Task
from covey.engine.evaluation import Scores, Shard
from covey.engine.job import Job
from covey.engine.worker import Block, BlockResult, Broadcast
from covey.errors import listed
from covey.runtime.executor import Executor, Setup

logger = logging.getLogger("covey")

_Answer = tuple[Result, dict[str, Tensor]] | str | None
"""The answer, why it was refused, or None if none came."""


class Remote(Executor):
    """A client's state stays at its site. In its place the run keeps the round in which it was made."""

    limit = "federation.deadline"

    def __init__(self, job: Job, sites: Mapping[str, ClientId]) -> None:
        self._job, self._sites = job, sites
        self._board: Board | None = None

    def attach(self, listener: Listener, board: Board, routes: Routes, safe_round: Callable[[], int]) -> None:
        """`safe_round` gives the earliest round that a restart could go back to."""
        self._wait, self._board, self._routes, self._safe_round = listener.wait, board, routes, safe_round

    def start(self, setup: Setup) -> None:
        """Each site sets up its own worker, from the plan and the code that it holds."""
        assert self._board
        if not self._board.inbox.has_begun:
            self._wait(self._board.gather(needs_all=bool(self._job.rule.extras(1, torch.float32))))
        self._learn_sizes()

    def map(self, shared: Broadcast, tasks: Iterable[Any]) -> Iterator[Any]:
        tasks = list(tasks)
        if tasks:
            self._publish(shared)
            yield from (self._train if isinstance(tasks[0], Block) else self._evaluate)(shared, tasks)
        self._learn_sizes()

    def dismiss(self, shared: Broadcast, state_of: Callable[[ClientId], State | None]) -> None:
        assert self._board
        self._publish(shared)
        counted = {site: _counted(state_of(self._sites[site])) for site in self._board.inbox.sizes}
        self._wait(
            self._board.dismiss(
                {site: Task(kind="done", round=shared.round, counted=own) for site, own in counted.items()}
            )
        )

    def close(self) -> None:
        """The sites are not this process's to end."""

    def activity(self) -> list[str]:
        waiting = self._board.status()["waiting_for"] if self._board else []
        return [f"it waits for {listed('site', waiting)}"] if waiting else []

    def _publish(self, shared: Broadcast) -> None:
        assert self._board
        if not (earlier := self._routes.edition) or earlier.round != shared.round:
            self._routes.edition = Edition(shared, earlier)
            self._board.inbox.prune(self._safe_round())

    def _answers(self, tasks: Mapping[str, Task]) -> Iterator[tuple[ClientId, _Answer]]:
        """In the tasks' order, each as soon as it is there."""
        assert self._board
        board, order = self._board, list(tasks)
        self._wait(board.open(tasks))
        if not tasks.keys() <= board.inbox.sizes.keys():  # the largest comes first, and a size is yet to be told
            self._wait(board.closed())
            order = sorted(
                filter(tasks.__contains__, self._sites),
                key=lambda site: -board.inbox.sizes.get(site, {}).get("train", 0),
            )
        for site in order:
            outcome = self._wait(board.outcome(site))
            yield self._sites[site], board.inbox.read(tasks[site].name, site) if outcome is True else outcome or None
        self._shortfall = self._wait(board.closed())

    def _train(self, shared: Broadcast, blocks: list[Block]) -> Iterator[BlockResult]:
        assert self._board
        settled = self._safe_round()
        round, clients = blocks[0].round, {client: own for block in blocks for client, own in block.clients.items()}
        tasks = {
            str(client): Task(kind="update", round=round, counted=_counted(own), settled=settled)
            for client, own in clients.items()
        }
        for client, answer in self._answers(tasks):
            if answer is None:
                yield BlockResult(missed=[client])
            elif answer == "failed":
                yield BlockResult(
                    [Update((client,), 0.0, {}, error=f"The site {client!r} has the error in its own log.")]
                )
            elif isinstance(answer, str):
                yield BlockResult([Update((client,), 0.0, {}, flaw=answer)])
            else:
                result, tensors = answer
                weights = {
                    "examples": self._board.inbox.sizes[str(client)]["train"],
                    "uniform": 1,
                    "tokens": result.weight,
                }
                states = {client: {"local": {"round": torch.tensor(round)}}} if result.keeps_state else {}
                yield BlockResult([Update((client,), weights[self._job.weighting], tensors, result.tally)], states)
                del answer, tensors  # before the next one is read
        if self._shortfall and not self._job.privacy:  # a skipped round would tell who was sampled
            raise Skip(self._shortfall)

    def _evaluate(self, shared: Broadcast, shards: list[Shard]) -> Iterator[Scores]:
        [shard] = shards
        split, local = shard.split, shard.local or {}
        tasks = {
            str(client): Task(
                kind=split,
                round=shared.round,
                counted=_counted({"local": local[client]} if client in local else None),
                rows=None if isinstance(rows, range) else rows.tolist(),
                personalized=shard.local is not None,
            )
            for client, rows in shard.spans
        }
        forms: dict[str, object] = {}
        for client, answer in self._answers(tasks):
            if isinstance(answer, tuple) and all(self._adds_up(*counts, forms) for counts in answer[1].items()):
                yield Scores({client: answer[0].tally}, answer[1])
            else:
                logger.warning("Round %d: the %s figures lack the site %r.", shared.round, split, client)

    def _adds_up(self, name: str, counts: Tensor, forms: dict[str, object]) -> bool:
        metric = self._job.metrics[name]
        assert isinstance(metric, PooledMetric)
        try:
            metric.figures(counts)
        except Exception:
            return False
        return forms.setdefault(name, (counts.shape, counts.dtype)) == (counts.shape, counts.dtype)

    def _learn_sizes(self) -> None:
        assert self._board
        for split, data in self._job.splits.items():
            assert isinstance(data, Sites)
            data.tell({self._sites[site]: own.get(split, 0) for site, own in self._board.inbox.sizes.items()})


def _counted(state: State | None) -> int:
    return int(state["local"]["round"]) if state else 0
