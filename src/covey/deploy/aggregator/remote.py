"""Runs a round's training and evaluation on the sites."""

import functools
import logging
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, cast

import torch

from covey.aggregate import Mean
from covey.core import ClientId, PooledMetric, Skip, State, Update
from covey.core.channel import Channel
from covey.core.metrics import MetricSums
from covey.core.part import promised
from covey.core.types import Split
from covey.core.update import norm
from covey.core.weights import restored
from covey.data.sites import Sites
from covey.deploy.aggregator.answers import (
    Answer,
    StoredAnswer,
    StreamedUpdate,
    kept_states,
    task_round,
    without_update,
)
from covey.deploy.aggregator.buffered_queue import BufferedQueue
from covey.deploy.aggregator.downloads import ModelSnapshot
from covey.deploy.aggregator.listener import Listener
from covey.deploy.aggregator.masked import MaskedRounds
from covey.deploy.aggregator.outliers import OUTLIER, outlying_metrics, outlying_shapes, outlying_updates
from covey.deploy.aggregator.routes import Routes
from covey.deploy.aggregator.task_queue import LEFT, TaskQueue
from covey.deploy.aggregator.upload_checks import COUNT_BYTES
from covey.deploy.protocol import SiteTask, update_name
from covey.engine.evaluation import EvaluationBlock, Scores
from covey.engine.worker import Block, BlockResult, Broadcast
from covey.errors import StorageError, listed
from covey.round.secure_sum import SecureSum
from covey.runtime.executor import Executor, Setup
from covey.timing.clocked import ARRIVALS
from covey.trainer.prepared import Prepared

logger = logging.getLogger("covey")

_StateOf = Callable[[ClientId], State | None]


class SiteExecutor(Executor):
    """Sends tasks to the sites, and turns their answers into what a simulation's workers would return."""

    limit = "federation.deadline"

    def __init__(self, prepared: Prepared, sites: Mapping[str, ClientId], outlier_factor: float) -> None:
        job, aggregator = prepared.job, prepared.server.aggregator
        self._job, self._sites, self._outlier_factor = job, sites, outlier_factor
        self._secure = SecureSum.of(job, prepared.server.sampler)
        self._most_staleness = prepared.server.timing.most_staleness
        self._evaluates_per_client = prepared.evaluation.per_client
        # A robust rule handles outliers itself. Under privacy, no update's fate may depend on another update.
        self._screens = bool(promised(aggregator, "linear")) and not job.privacy
        self._streams = type(aggregator) is Mean and job.merge and type(job.channel) is Channel
        self._streams &= not self._most_staleness  # a stale update is discounted before it is summed
        self._rejected: dict[str, int] = {}
        self._last_count_shapes: str | None = None
        self._collected: tuple[dict[str, Answer], str | None] | None = None

    def attach(
        self, listener: Listener, queue: TaskQueue, routes: Routes, safe_round: Callable[[], int], state_of: _StateOf
    ) -> None:
        """Connects the server, before `start`. `safe_round` gives the earliest round that a restart could go to."""
        self._wait, self._queue, self._routes = listener.wait, queue, routes
        self._safe_round, self._state_of = safe_round, state_of
        self._masked = self._secure and MaskedRounds(
            self._secure, self._sites, queue, self._answers, self._update_sizes
        )
        self._update_sizes()

    def start(self, setup: Setup) -> None:
        """Waits for the sites to join. `setup` is unused, since each site builds a worker from its copy of the plan."""
        if not self._queue.inbox.has_begun:
            self._wait(self._queue.gather(needs_all=self._job.rule.needs_exact_sum))
        self._update_sizes()

    def map(self, broadcast: Broadcast, tasks: Iterable[Any]) -> Iterator[Any]:
        if self._collected:
            (answers, missed_quorum), self._collected = self._collected, None
            yield from self._updates(broadcast, answers, missed_quorum, logs_arrivals=True)
        elif tasks := list(tasks):
            self.publish(broadcast)
            yield from (self._train if isinstance(tasks[0], Block) else self._evaluate)(broadcast, tasks)
        self._update_sizes()

    def collect(self, round: int, clients: Sequence[ClientId], enough: int) -> dict[ClientId, int]:
        """Waits for the first updates of these clients, which the next `map` yields. Returns the version of each."""
        tasks = {str(client): self._update_task(round, client, self._state_of(client)) for client in clients}
        if isinstance(queue := self._queue, BufferedQueue):
            outcomes, name = self._wait(queue.arrivals(round, tasks)), update_name(round)
            answers: dict[str, Answer] = {site: why or queue.inbox.answer(name, site) for site, why in outcomes.items()}
            self._collected = answers, None
        else:
            answers, missed_quorum = self._answers(tasks, enough) if tasks else ({}, None)
            is_full = sum(isinstance(answer, StoredAnswer) for answer in answers.values()) >= enough
            self._collected = {site: answer for site, answer in answers.items() if answer or not is_full}, missed_quorum
        self._update_sizes()
        return {self._sites[site]: task_round(answer, round) - 1 for site, answer in self._collected[0].items()}

    def dismiss(self, broadcast: Broadcast) -> None:
        """Sends the final model to the sites, and tells them that the run is over."""
        self.publish(broadcast)
        rounds = {site: _state_round(self._state_of(self._sites[site])) for site in self._queue.inbox.sizes}
        tasks = {site: SiteTask(kind="done", round=broadcast.round, counted=round) for site, round in rounds.items()}
        self._wait(self._queue.dismiss(tasks))

    def close(self) -> None:
        """Does nothing, since the sites are independent processes."""

    def activity(self) -> list[str]:
        waiting = self._queue.status()["waiting_for"]
        return [f"it waits for {listed('site', waiting)}"] if waiting else []

    def publish(self, broadcast: Broadcast) -> None:
        """Offers this model to the sites, and frees the older ones that no task uses."""
        if broadcast.round not in (snapshots := self._routes.snapshots):
            is_compressed, in_use = type(self._job.channel) is not Channel, self._queue.models_in_use
            newest = ModelSnapshot(broadcast, snapshots.get(broadcast.round - 1), is_compressed=is_compressed)
            self._routes.snapshots = {round: snapshots[round] for round in in_use} | {newest.round: newest}
            self._queue.inbox.prune(self._safe_round())

    def _answers(self, tasks: Mapping[str, SiteTask], enough: float = math.inf) -> tuple[dict[str, Answer], str | None]:
        """Hands out the tasks, and waits. Returns the remaining sites' answers, and any missed quorum's message."""
        outcomes, missed_quorum = self._wait(self._queue.ask(tasks, enough))
        answers: dict[str, Answer] = {
            site: None if site not in outcomes else outcomes[site] or self._queue.inbox.answer(task.name, site)
            for site, task in tasks.items()
            if outcomes.get(site) != LEFT
        }
        return answers, missed_quorum

    def _update_task(self, round: int, client: ClientId, state: State | None, planned: int = 0) -> SiteTask:
        # A stale update counts in a later round than its state is named after, and a restart may go back before that.
        settled = max(0, self._safe_round() - self._most_staleness)
        counted, rejected = _state_round(state), self._rejected.get(str(client), 0)
        return SiteTask(
            kind="update", round=round, counted=counted, settled=settled, planned=planned, rejected=rejected
        )

    def _train(self, broadcast: Broadcast, blocks: list[Block]) -> Iterator[BlockResult]:
        tasks = {
            str(client): self._update_task(block.round, client, state, block.planned.get(client, 0))
            for block in blocks
            for client, state in block.clients.items()
        }
        if self._masked:
            return self._masked.updates(tasks)
        return self._updates(broadcast, *self._answers(tasks))

    def _updates(
        self,
        broadcast: Broadcast,
        answers: dict[str, Answer],
        missed_quorum: str | None,
        *,
        logs_arrivals: bool = False,
    ) -> Iterator[BlockResult]:
        round, inbox = broadcast.round + 1, self._queue.inbox
        self._rejected = {site: earlier for site, earlier in self._rejected.items() if not answers.get(site)}
        stored = {site: answer for site, answer in answers.items() if isinstance(answer, StoredAnswer)}
        sizes = {site: answer.receipt.examples or inbox.sizes[site]["train"] for site, answer in stored.items()}
        model_norm = functools.cache(lambda: math.hypot(*map(norm, broadcast.weights)))
        for site in outlying_updates(stored, self._outlier_factor, model_norm) if self._screens else ():
            answers[site], self._rejected[site] = OUTLIER, round
            self._queue.audit.note("rejected", site=site, task=update_name(round), reason=OUTLIER)
            del stored[site]
        excluded = outlying_metrics(stored, sizes, self._outlier_factor)
        self._log_excluded_metrics(excluded, round, "training")
        task_rounds = {site: task_round(answers[site], round) for site in self._sites if site in answers}
        if logs_arrivals:
            arrivals = [
                [self._sites[site], task_rounds[site] - 1]
                for site in task_rounds
                if site in stored and not missed_quorum
            ]
            yield BlockResult(metrics={ARRIVALS: arrivals})
        # As in a simulation: the stalest first, then the largest. First sizes keep the order fixed if a site grows.
        for site in sorted(task_rounds, key=lambda site: (task_rounds[site], -inbox.first_size(site))):
            client, answer = self._sites[site], answers[site]
            if not isinstance(answer, StoredAnswer):
                yield without_update(client, answer)
                continue
            weight = {"examples": sizes[site], "uniform": 1, "tokens": answer.result.weight}[self._job.weighting]
            metrics = MetricSums() if site in excluded else answer.result.metrics
            yield BlockResult([self._update(client, weight, answer, metrics)], kept_states({client: answer}, round))
        if missed_quorum and not self._job.privacy:  # a skipped round would reveal who was sampled
            raise Skip(missed_quorum)

    def _update(self, client: ClientId, weight: float, answer: StoredAnswer, metrics: MetricSums) -> Update:
        if not (self._streams and answer.receipt.squares):
            return Update((client,), weight, answer.tensors(), metrics)
        shapes = {name: torch.empty(shape, dtype=dtype, device="meta") for name, (shape, dtype) in answer.forms.items()}
        return StreamedUpdate((client,), weight, shapes, metrics, answer=answer)

    def _log_excluded_metrics(self, sites: set[str], round: int, what: str) -> None:
        for site in sorted(sites):
            logger.warning(
                "Round %d: the %s metrics lack the site %r, whose values are outliers or malformed.", round, what, site
            )
            self._queue.audit.note("rejected", site=site, task=f"{round}-{what}", reason="its metrics do not fit")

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
        if self._masked and not self._evaluates_per_client:
            yield from self._masked.scores(tasks)
            return
        answers, stored = self._answers(tasks)[0], dict[str, StoredAnswer]()
        for site, answer in answers.items():
            if not isinstance(answer, StoredAnswer):
                logger.warning("Round %d: the %s metrics lack the site %r.", broadcast.round, split, site)
            elif answer.result.totals:  # a site's policy may withhold them
                stored[site] = answer
        sizes = {str(client): len(rows) for client, rows in block.spans}
        forms = {site: form for site, answer in stored.items() if (form := self._count_shapes(answer))}
        excluded = outlying_metrics(stored, sizes, self._outlier_factor) | (stored.keys() - forms.keys())
        excluded |= outlying_shapes(forms, self._last_count_shapes)
        self._log_excluded_metrics(excluded, broadcast.round, split)
        for site in (site for site in stored if site not in excluded):
            client, self._last_count_shapes = self._sites[site], forms[site]
            yield Scores({client: stored[site].result.metrics}, {client: restored(stored[site].tensors())})

    def _count_shapes(self, answer: StoredAnswer) -> str | None:
        """Describes the shapes and types of a site's counts, or returns None if their metrics do not accept them."""
        try:
            counts = restored(answer.tensors())
            for name, values in counts.items():
                metric = cast(PooledMetric, self._job.metrics[name])
                if values.numel() * values.itemsize > COUNT_BYTES:
                    return None
                metric.figures(values if metric.takes_sparse else values.to_dense())
        except StorageError:
            raise
        except Exception:
            return None
        return repr(sorted((name, tuple(values.shape), values.dtype) for name, values in counts.items()))

    def _update_sizes(self) -> None:
        for split, data in self._job.splits.items():
            assert isinstance(data, Sites)
            data.tell({self._sites[site]: sizes.get(split, 0) for site, sizes in self._queue.inbox.sizes.items()})


def _state_round(state: State | None) -> int:
    return int(state["local"]["round"]) if state else 0
