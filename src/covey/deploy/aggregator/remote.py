"""Runs a round's training and evaluation on the sites."""

import functools
import logging
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, cast

import torch

from covey.aggregate import Mean
from covey.core import Aggregator, ClientId, PooledMetric, Skip, State, Update
from covey.core.channel import Channel
from covey.core.metrics import MetricSums
from covey.core.part import promised
from covey.core.types import Split
from covey.core.update import norm
from covey.core.weights import restored
from covey.data.sites import Sites
from covey.deploy.aggregator.answers import StoredAnswer, StreamedUpdate
from covey.deploy.aggregator.downloads import ModelSnapshot
from covey.deploy.aggregator.listener import Listener
from covey.deploy.aggregator.outliers import OUTLIER, odd_forms, outlying_metrics, outlying_updates
from covey.deploy.aggregator.routes import Routes
from covey.deploy.aggregator.task_queue import LEFT, TaskQueue
from covey.deploy.aggregator.upload_checks import COUNT_BYTES
from covey.deploy.protocol import SiteTask
from covey.engine.evaluation import EvaluationBlock, Scores
from covey.engine.job import Job
from covey.engine.worker import Block, BlockResult, Broadcast
from covey.errors import StorageError, listed
from covey.runtime.executor import Executor, Setup

logger = logging.getLogger("covey")

_Answer = StoredAnswer | str | None
"""The answer, why it was refused, or None if none came."""


class SiteExecutor(Executor):
    """Sends tasks to the sites. A client's state stays at its site, so the run stores only that state's round."""

    limit = "federation.deadline"

    def __init__(self, job: Job, aggregator: Aggregator, sites: Mapping[str, ClientId], outlier_factor: float) -> None:
        self._job, self._sites, self._factor = job, sites, outlier_factor
        # A robust rule judges for itself. Under privacy updates are clipped, and none may depend on another.
        self._screens = bool(promised(aggregator, "linear")) and not job.privacy
        self._streams = type(aggregator) is Mean and job.merge and type(job.channel) is Channel
        self._rejected: dict[str, int] = {}
        self._usual_forms: str | None = None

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
            self.publish(broadcast)
            yield from (self._train if isinstance(tasks[0], Block) else self._evaluate)(broadcast, tasks)
        self._update_sizes()

    def dismiss(self, broadcast: Broadcast, state_of: Callable[[ClientId], State | None]) -> None:
        """Sends the final model to the sites, and tells them that the run is over."""
        self.publish(broadcast)
        rounds = {site: _state_round(state_of(self._sites[site])) for site in self._queue.inbox.sizes}
        tasks = {site: SiteTask(kind="done", round=broadcast.round, counted=round) for site, round in rounds.items()}
        self._wait(self._queue.dismiss(tasks))

    def close(self) -> None:
        """Does nothing, since the sites are independent processes."""

    def activity(self) -> list[str]:
        waiting = self._queue.status()["waiting_for"]
        return [f"it waits for {listed('site', waiting)}"] if waiting else []

    def publish(self, broadcast: Broadcast) -> None:
        """Offers this model to the sites, and lets go of the one before."""
        if not (earlier := self._routes.snapshot) or earlier.round != broadcast.round:
            self._routes.snapshot = ModelSnapshot(
                broadcast, earlier, is_compressed=type(self._job.channel) is not Channel
            )
            self._queue.inbox.prune(self._safe_round())

    def _answers(self, tasks: Mapping[str, SiteTask]) -> tuple[dict[str, _Answer], str | None]:
        """Hands out the tasks, and waits. Returns the answers of the sites that have not left, and a missed quorum."""
        outcomes, missed_quorum = self._wait(self._queue.ask(tasks))
        answers: dict[str, _Answer] = {
            site: None if site not in outcomes else outcomes[site] or self._queue.inbox.answer(task.name, site)
            for site, task in tasks.items()
            if outcomes.get(site) != LEFT
        }
        return answers, missed_quorum

    def _train(self, broadcast: Broadcast, blocks: list[Block]) -> Iterator[BlockResult]:
        round, settled, inbox = blocks[0].round, self._safe_round(), self._queue.inbox
        tasks = {
            str(client): SiteTask(kind="update", round=round, counted=_state_round(state), settled=settled)
            for block in blocks
            for client, state in block.clients.items()
        }
        for site in tasks.keys() & self._rejected.keys():
            tasks[site] = tasks[site].model_copy(update={"rejected": self._rejected.pop(site)})
        answers, missed_quorum = self._answers(tasks)
        stored = {site: answer for site, answer in answers.items() if isinstance(answer, StoredAnswer)}
        sizes = {site: answer.receipt.examples or inbox.sizes[site]["train"] for site, answer in stored.items()}
        model_norm = functools.cache(lambda: math.hypot(*map(norm, broadcast.weights)))
        for site in outlying_updates(stored, self._factor, model_norm) if self._screens else ():
            answers[site], self._rejected[site] = OUTLIER, round
            self._queue.audit.note("rejected", site=site, task=tasks[site].name, reason=OUTLIER)
            del stored[site]
        spoilt = self._without_metrics(outlying_metrics(stored, sizes, self._factor), round, "training")
        # A simulation takes the largest first. A site's growth must not change the order of a round that is replayed.
        for site in sorted(filter(answers.__contains__, self._sites), key=lambda site: -inbox.first_size(site)):
            client, answer = self._sites[site], answers[site]
            if answer is None:
                yield BlockResult(missed=[client])
            elif answer == "failed":
                error = f"The site {client!r} has the error in its own log."
                yield BlockResult([Update((client,), 0.0, {}, error=error)])
            elif isinstance(answer, str):
                yield BlockResult([Update((client,), 0.0, {}, flaw=answer)])
            else:
                result = answer.result
                weight = {"examples": sizes[site], "uniform": 1, "tokens": result.weight}[self._job.weighting]
                states = {client: {"local": {"round": torch.tensor(round)}}} if result.keeps_state else {}
                metrics = MetricSums() if site in spoilt else result.metrics
                yield BlockResult([self._update(client, weight, answer, metrics)], states)
        if missed_quorum and not self._job.privacy:  # a skipped round would reveal who was sampled
            raise Skip(missed_quorum)

    def _update(self, client: ClientId, weight: float, answer: StoredAnswer, metrics: MetricSums) -> Update:
        if not (self._streams and answer.receipt.squares):
            return Update((client,), weight, answer.tensors(), metrics)
        shapes = {name: torch.empty(shape, dtype=dtype, device="meta") for name, (shape, dtype) in answer.forms.items()}
        return StreamedUpdate((client,), weight, shapes, metrics, answer=answer)

    def _without_metrics(self, sites: set[str], round: int, what: str) -> set[str]:
        for site in sorted(sites):
            logger.warning(
                "Round %d: the %s metrics lack the site %r, whose own do not fit the others'.", round, what, site
            )
            self._queue.audit.note("rejected", site=site, task=f"{round}-{what}", reason="its metrics do not fit")
        return sites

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
        answers, stored = self._answers(tasks)[0], dict[str, StoredAnswer]()
        for site, answer in answers.items():
            if not isinstance(answer, StoredAnswer):
                logger.warning("Round %d: the %s metrics lack the site %r.", broadcast.round, split, site)
            elif answer.result.totals:  # which a site's policy may withhold
                stored[site] = answer
        sizes = {str(client): len(rows) for client, rows in block.spans}
        forms = {site: form for site, answer in stored.items() if (form := self._form_of_counts(answer))}
        spoilt = outlying_metrics(stored, sizes, self._factor) | (stored.keys() - forms.keys())
        spoilt |= odd_forms(forms, self._usual_forms)
        self._without_metrics(spoilt, broadcast.round, split)
        for site in (site for site in stored if site not in spoilt):
            client, self._usual_forms = self._sites[site], forms[site]
            yield Scores({client: stored[site].result.metrics}, {client: restored(stored[site].tensors())})

    def _form_of_counts(self, answer: StoredAnswer) -> str | None:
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
