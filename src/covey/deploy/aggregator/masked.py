"""Runs a round's training and evaluation as secure sums, each of which gives one result for all its sites."""

import logging
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

from covey.aggregate.secure import MaskGraph
from covey.core import ClientId, Update
from covey.deploy.aggregator.answers import kept_states, without_update
from covey.deploy.aggregator.task_queue import TaskQueue
from covey.deploy.protocol import SiteTask
from covey.deploy.secure.keys import Aborted, SumContext
from covey.deploy.secure.unmasking import Ask, Unmasker
from covey.engine.evaluation import Scores
from covey.engine.worker import BlockResult
from covey.round.fixed_point import decode_counts, decode_metrics, tally_of
from covey.round.secure_sum import SecureSum

logger = logging.getLogger("covey")

_SENT_ZEROS = "A site had no update, and sent zeros. Its log says why."


@dataclass(frozen=True)
class MaskedRounds:
    secure: SecureSum
    sites: Mapping[str, ClientId]
    queue: TaskQueue
    ask: Ask
    update_sizes: Callable[[], None]

    def updates(self, tasks: Mapping[str, SiteTask]) -> Iterator[BlockResult]:
        """Yields the dropouts, and then the survivors' mean as one update."""
        task, graph, unmasker = self._begin(tasks)

        def allowances() -> dict[int, int]:  # a site may grow before a restart, and the scale must stay
            self.update_sizes()
            return dict(self.queue.inbox.decided(task.name, list(self.secure.allowances(graph).items())))

        try:
            total = unmasker.total(allowances)
        except Aborted as reason:
            results = [BlockResult(aborted=self._audit_abort(task, reason))]
        else:
            survivors = {self.sites[site]: answer for site, answer in unmasker.survivors.items()}
            encoding = self.secure.encoding(graph, unmasker.capacity)
            results = [self.secure.result(total, encoding, list(survivors), decode_metrics(total))]
            results[0].states = kept_states(survivors, task.round)
            zeros = len(survivors) - max(0, round(tally_of(total).weight)) if self.secure.job.privacy else 0
            results += [BlockResult([Update((), 0.0, {}, error=_SENT_ZEROS)])] * zeros
            del total
        yield from (without_update(self.sites[site], why) for site, why in unmasker.dropouts.items())
        yield from results

    def scores(self, tasks: Mapping[str, SiteTask]) -> Iterator[Scores]:
        task, _, unmasker = self._begin(tasks)
        try:
            total = unmasker.total(dict)
        except Aborted as reason:
            logger.warning(
                "Round %d: there are no %s metrics, since %s.", task.round, task.kind, self._audit_abort(task, reason)
            )
            return
        for site in unmasker.dropouts:
            logger.warning("Round %d: the %s metrics lack the site %r.", task.round, task.kind, site)
        if clipped := tally_of(total).clipped:
            logger.warning("Round %d: the secure sum clipped %d of the %s counts.", task.round, clipped, task.kind)
        first = self.sites[next(iter(unmasker.survivors))]
        yield Scores({first: decode_metrics(total)}, {first: decode_counts(total)})

    def _begin(self, tasks: Mapping[str, SiteTask]) -> tuple[SiteTask, MaskGraph, Unmasker]:
        task = next(iter(tasks.values()))
        graph = self.secure.graph(task.round, is_training=task.kind == "update")
        context = SumContext(self.queue.inbox.run, task.work, graph)
        return task, graph, Unmasker(context, list(self.sites), tasks, self.ask)

    def _audit_abort(self, task: SiteTask, reason: Aborted) -> str:
        self.queue.audit.note("aborted", task=task.name, reason=str(reason))
        return str(reason)
