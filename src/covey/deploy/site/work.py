"""Runs the aggregator's tasks at a site, on the downloaded model and the site's saved client state."""

import logging
from collections import defaultdict
from collections.abc import Mapping
from typing import cast

import numpy as np
from torch import Tensor

from covey.core import ClientId, State, Weights
from covey.core.compressor import index_type
from covey.core.metrics import MetricSums
from covey.core.types import Split
from covey.core.update import fault
from covey.core.weights import storable
from covey.data.examples import Rows
from covey.deploy import wire
from covey.deploy.plan import PreparedPlan
from covey.deploy.protocol import Result, SiteTask, model_tensors
from covey.deploy.site.folder import SiteFolder
from covey.deploy.site.policy import Policy, PrivacyLimit
from covey.engine.evaluation import EvaluationBlock, Scores
from covey.engine.sharding import summarize
from covey.engine.worker import Block, BlockResult, Broadcast, Worker
from covey.runs.files import nested
from covey.trainer.progress import show

logger = logging.getLogger("covey")


class ModelCache:
    """Holds the last downloaded model, and applies full or sparse downloads to it."""

    def __init__(self, plan: PreparedPlan) -> None:
        server = plan.prepared.server
        self._forms = wire.forms_of(model_tensors(server.broadcast(server.init(plan.prepared.weights))))
        self.broadcast: Broadcast | None = None

    def read(self, stream: wire.Stream, round: int) -> None:
        tensors = wire.read(stream, self._check_shapes)[1]
        trained, buffers = tensors.pop("trained"), tensors.pop("buffers")
        if (indices := tensors.pop("indices", None)) is not None:
            assert self.broadcast
            if len(indices) and not 0 <= indices.min() <= indices.max() < len(self.broadcast.weights.trained):
                raise wire.MalformedMessage("the model's indices are out of range")
            trained = self.broadcast.weights.trained.index_put_((indices,), trained)
        self.broadcast = Broadcast(Weights(trained, buffers), nested(tensors).get("parts", {}), round)

    def _check_shapes(self, head: object, forms: wire.Forms) -> None:
        expected, ((size,), dtype) = self._forms, self._forms["trained"]
        if self.broadcast and (shape := forms.get("indices", ((), dtype))[0]) and shape <= (size,):
            expected = {**expected, "indices": (shape[:1], index_type(size)), "trained": (shape[:1], dtype)}
        else:
            self.broadcast = None  # frees its memory before the new one is allocated
        if forms != expected:
            raise wire.MalformedMessage("the model's tensors are not the plan's")


class TaskRunner:
    def __init__(self, plan: PreparedPlan, site: ClientId, worker: Worker, folder: SiteFolder, policy: Policy) -> None:
        self._job, self._batch_size = plan.prepared.job, plan.prepared.evaluation.batch_size
        self._site, self._worker, self._folder = site, worker, folder
        self._shows_metrics, self._limit = policy.show_metrics, PrivacyLimit(policy, plan.prepared, plan.file.rounds)

    def run(self, task: SiteTask, broadcast: Broadcast) -> wire.Message:
        """Runs the task and returns the reply. Any new client state is on disk before this returns."""
        result, tensors = {"update": self._train, "done": self._save_model}.get(task.kind, self._evaluate)(
            task, broadcast
        )
        return wire.Message(result.model_dump(), tensors)

    def _train(self, task: SiteTask, broadcast: Broadcast) -> tuple[Result, Mapping[str, Tensor]]:
        self._limit.require(task.round)
        if task.rejected:
            logger.warning(
                "Round %d: the update was rejected as far larger than the others'. Check the data's units.",
                task.rejected,
            )
        result: BlockResult = self._worker(broadcast, Block(task.round, {self._site: self._state(task.counted)}))
        [update], state = result.updates, result.states.get(self._site)
        if update.error:
            logger.warning("Round %d: %s", task.round, update.error)
        if flaw := "failed" if update.error else fault(update):
            return Result.parse({"flaw": flaw}), {}
        if state:
            self._folder.write_state(task.round, state)
            self._prune(task)
        totals = Result.totals_of(update.metrics) if self._shows_metrics else {}
        return Result(weight=update.weight, totals=totals, keeps_state=bool(state)), update.tensors

    def _evaluate(self, task: SiteTask, broadcast: Broadcast) -> tuple[Result, Mapping[str, Tensor]]:
        data = self._job.splits.get(split := cast(Split, task.kind))
        size = data.size(self._site) if data else 0
        rows = range(size) if task.rows is None else np.array([row for row in task.rows if row < size], np.int64)
        if not len(rows):
            raise wire.MalformedMessage(f"it asks for {task.kind} examples that this site does not have")
        if task.fine_tunes and not self._job.fine_tune:
            raise wire.MalformedMessage("it asks for fine-tuning, which the plan does not have")
        scores = self._scores(task, broadcast, split, rows)
        logger.info("Round %d: %s", task.round, show(self._summary(split, scores, task.fine_tunes)))
        if not self._shows_metrics:
            return Result(), {}
        totals = Result.totals_of(scores.sums.get(self._site, MetricSums()))
        return Result(totals=totals), storable(scores.counts.get(self._site, {}))

    def own_metrics(self, task: SiteTask, broadcast: Broadcast) -> dict[str, dict[str, float]]:
        """Evaluates the site's last model on all of its held-out rows, also after any fine-tuning of the plan's."""
        results: dict[str, dict[str, float]] = defaultdict(dict)
        for name in ["federated", *["fine-tuned"] * bool(self._job.fine_tune)]:
            asked = task.model_copy(
                update={"personalized": self._job.has_personal_models, "fine_tunes": name != "federated"}
            )
            for split in (split for split in self._job.splits if split != "train"):
                scores = self._scores(asked, broadcast, split, range(self._job.splits[split].size(self._site)))
                results[name] |= self._summary(split, scores)
        return results

    def _scores(self, task: SiteTask, broadcast: Broadcast, split: str, rows: Rows | range) -> Scores:
        # After a restart the aggregator may evaluate a round whose state has been pruned.
        state = self._state(task.counted) if task.personalized and task.counted in self._folder.rounds() else None
        local = {self._site: state["local"]} if state and "local" in state else {}
        personal = local if task.personalized else None
        block = EvaluationBlock(split, self._batch_size, [(self._site, rows)], True, personal, task.fine_tunes)
        return cast(Scores, self._worker(broadcast, block))

    def _summary(self, split: str, scores: Scores, fine_tuned: bool = False) -> dict[str, float]:
        return summarize(split, [scores], self._job.metrics, None, fine_tuned=fine_tuned)

    def _save_model(self, task: SiteTask, broadcast: Broadcast) -> tuple[Result, Mapping[str, Tensor]]:
        local = (self._state(task.counted) or {}).get("local") if self._job.has_personal_models else None
        model_spec = self._job.model_spec
        self._folder.write_model(model_spec.build(broadcast.weights, local), model_spec.saving, private=True)
        return Result(), {}

    def _prune(self, task: SiteTask) -> None:
        """Deletes the states of rejected rounds, and those too old for a restarted aggregator to need."""
        rounds = self._folder.rounds()
        oldest = max((round for round in rounds if round <= min(task.settled, task.counted)), default=0)
        for round in rounds:
            if round < oldest or task.counted < round < task.round:
                self._folder.delete_state(round)

    def _state(self, round: int) -> State | None:
        return self._folder.read_state(round) if round else None
