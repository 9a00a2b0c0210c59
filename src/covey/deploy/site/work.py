"""Runs the aggregator's tasks at a site, on the downloaded model and the site's saved client state."""

import functools
import hashlib
import logging
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import cast

import numpy as np
from torch import Tensor

from covey.aggregate.secure import MaskGraph
from covey.core import ClientId, State, Update, Weights
from covey.core.compressor import index_type
from covey.core.metrics import MetricSums
from covey.core.tree import raw_bytes
from covey.core.types import Split
from covey.core.update import fault
from covey.core.weights import storable
from covey.data.examples import Rows
from covey.deploy import wire
from covey.deploy.credentials import Credentials
from covey.deploy.plan import PreparedPlan, needs_sizes
from covey.deploy.protocol import Result, SiteTask, model_tensors
from covey.deploy.secure.keys import SumContext
from covey.deploy.secure.masking import Masker, Work
from covey.deploy.site.folder import SiteFolder
from covey.deploy.site.ledger import SiteLedger
from covey.deploy.site.policy import Policy, PrivacyLimit
from covey.engine.evaluation import EvaluationBlock, Scores
from covey.engine.sharding import summarize
from covey.engine.worker import Block, BlockResult, Broadcast, Worker
from covey.round.fixed_point import Integers
from covey.round.secure_sum import SecureSum, rounded_size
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
    def __init__(
        self,
        plan: PreparedPlan,
        site: ClientId,
        worker: Worker,
        folder: SiteFolder,
        policy: Policy,
        credentials: Credentials,
    ) -> None:
        self._job, self._evaluation = plan.prepared.job, plan.prepared.evaluation
        self._site, self._worker, self._folder, self._policy = site, worker, folder, policy
        self._limit = PrivacyLimit(policy, plan.prepared, plan.file.rounds)
        self._secure = SecureSum.of(self._job, plan.prepared.server.sampler)
        self._masker = Masker(credentials, list(plan.sites), folder)

    @property
    def sizes(self) -> dict[Split, int]:
        return {cast(Split, split): data.size(self._site) for split, data in self._job.splits.items()}

    @property
    def reported_sizes(self) -> dict[Split, int]:
        """The sizes as the aggregator is told them: rounded up under a secure sum, and without withheld splits."""
        is_rounded = self._secure and not needs_sizes(self._job)
        return {
            split: rounded_size(size) if is_rounded else size
            for split, size in self.sizes.items()
            if split == "train" or self._shows_metrics(split)
        }

    def run(self, task: SiteTask, broadcast: Broadcast | None) -> wire.Message:
        """Runs the task and returns the reply. Any new client state is on disk before this returns.

        The site's own plan decides what is masked. Some phases of a secure sum need no model.
        """
        is_masked = self._secure and task.kind != "done" and (task.kind == "update" or not self._evaluation.per_client)
        if bool(task.phase) != bool(is_masked):
            raise wire.MalformedMessage(f"it asks for {task.kind} {'with' if task.phase else 'without'} a secure sum")
        model = cast(Broadcast, broadcast)
        model_digest = functools.cache(lambda: _digest(model_tensors(model)))  # the masks and the ledger both need it
        tensors: Mapping[str, Tensor]
        if self._secure and is_masked:
            graph = self._secure.graph(task.round, is_training=task.kind == "update")
            context = SumContext(self._folder.run, task.work, graph)
            work = Work(model_digest, lambda: self._input(task, model, graph, model_digest))
            result, tensors = self._masker.answer(task, context, work)
        elif task.kind == "update":
            result, tensors = self._update(task, model, model_digest)
        elif task.kind == "done":
            self._save_model(task, model)
            result, tensors = Result(), {}
        else:
            result, tensors = self._metrics(task, model)
        if reason := result.objection or (result.flaw if task.phase else None):
            logger.warning("Round %d: this site takes no further part in the secure sum: %s.", task.round, reason)
        return wire.Message(result.model_dump(exclude_defaults=True), tensors)

    def _shows_metrics(self, split: str) -> bool:
        """Per-example privacy is meant to hold against the aggregator too, and metrics have no noise."""
        per_example = self._job.per_example
        return self._policy.show_metrics and (not per_example or split in per_example.public)

    def _update(
        self, task: SiteTask, broadcast: Broadcast, model_digest: Callable[[], str]
    ) -> tuple[Result, Mapping[str, Tensor]]:
        result, update = self._train(task, broadcast, model_digest)
        if not update:
            return result, {}
        totals = Result.totals_of(update.metrics)
        return result.model_copy(update={"weight": update.weight, "totals": totals}), update.tensors

    def _metrics(self, task: SiteTask, broadcast: Broadcast) -> tuple[Result, Mapping[str, Tensor]]:
        if not (scores := self._evaluate(task, broadcast)):
            return Result(), {}
        return Result(totals=Result.totals_of(scores[0])), storable(scores[1])

    def _input(
        self, task: SiteTask, broadcast: Broadcast, graph: MaskGraph, model_digest: Callable[[], str]
    ) -> tuple[Result, Integers]:
        """Trains or evaluates for a secure sum, and encodes the update or scores as integers."""
        assert self._secure
        encoding, allowance = self._secure.encoding(graph, task.relayed.capacity), self._secure.allowance(self._site)
        if task.kind != "update":
            scores = self._evaluate(task, broadcast)
            return (Result(), encoding.encode_scores(*scores)) if scores else (Result(flaw="no examples"), {})
        if not allowance == task.relayed.allowance <= task.relayed.capacity:
            return Result(flaw="its data changed within the round"), {}
        result, update = self._train(task, broadcast, model_digest)
        if not (update := update or self._secure.stand_in()):
            return result, {}
        message = encoding.encode_update(update, allowance) | encoding.encode_metrics(update.metrics)
        return Result(keeps_state=result.keeps_state), message

    def _train(
        self, task: SiteTask, broadcast: Broadcast, model_digest: Callable[[], str]
    ) -> tuple[Result, Update | None]:
        """Returns the update with the metrics that may be shown, or None if the result has a flaw."""
        self._limit.require(task.round)
        if task.rejected:
            logger.warning(
                "Round %d: the update was rejected as far larger than the others'. Check the data's units.",
                task.rejected,
            )
        site, job = self._site, self._job
        ledger = job.per_example and SiteLedger(job, site, self._folder, self._policy, task.round, task.planned)
        block = Block(task.round, {site: self._state(task.counted)}, grants={site: ledger.grant} if ledger else {})
        result: BlockResult = self._worker(broadcast, block)
        [update], state = result.updates, result.states.get(site)
        if update.error:
            logger.warning("Round %d: %s", task.round, update.error)
        flaw = "failed" if update.error else fault(update)
        if ledger and not ledger.release(f"{task.counted} {model_digest()} {_digest(update.tensors)}"):
            flaw = "it has released another update for this round"
        if flaw:
            return Result.parse({"flaw": flaw}), None
        if state:
            self._folder.write_state(task.round, state)
            self._prune(task)
        if not self._shows_metrics("train"):
            update = replace(update, metrics=MetricSums())
        return Result(keeps_state=bool(state)), update

    def _evaluate(self, task: SiteTask, broadcast: Broadcast) -> tuple[MetricSums, dict[str, Tensor]] | None:
        """Returns the site's sums and counts, or None if it shows none."""
        data = self._job.splits.get(split := cast(Split, task.kind))
        size = data.size(self._site) if data else 0
        rows = range(size) if task.rows is None else np.array([row for row in task.rows if row < size], np.int64)
        if not len(rows):
            raise wire.MalformedMessage(f"it asks for {task.kind} examples that this site does not have")
        if task.fine_tunes and not self._job.fine_tune:
            raise wire.MalformedMessage("it asks for fine-tuning, which the plan does not have")
        scores = self._scores(task, broadcast, split, rows)
        logger.info("Round %d: %s", task.round, show(self._summary(split, scores, task.fine_tunes)))
        if not self._shows_metrics(split) or (self._job.per_example and task.fine_tunes):  # fine-tuning adds no noise
            return None
        return scores.sums.get(self._site, MetricSums()), scores.counts.get(self._site, {})

    def held_out_metrics(self, task: SiteTask, broadcast: Broadcast) -> dict[str, dict[str, float]]:
        """Evaluates the site's last model on all of its held-out rows, and again after the plan's fine-tuning."""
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
        block = EvaluationBlock(
            split, self._evaluation.batch_size, [(self._site, rows)], True, personal, task.fine_tunes
        )
        return cast(Scores, self._worker(broadcast, block))

    def _summary(self, split: str, scores: Scores, fine_tuned: bool = False) -> dict[str, float]:
        return summarize(split, [scores], self._job.metrics, None, fine_tuned=fine_tuned)

    def _save_model(self, task: SiteTask, broadcast: Broadcast) -> None:
        local = (self._state(task.counted) or {}).get("local") if self._job.has_personal_models else None
        model_spec = self._job.model_spec
        self._folder.write_model(model_spec.build(broadcast.weights, local), model_spec.saving, private=True)
        if self._secure:
            self._folder.write_journal(self._folder.read_journal().closed())

    def _prune(self, task: SiteTask) -> None:
        """Deletes the states of rejected rounds, and those too old for a restarted aggregator to need."""
        rounds = self._folder.rounds()
        oldest = max((round for round in rounds if round <= min(task.settled, task.counted)), default=0)
        for round in rounds:
            if round < oldest or task.counted < round < task.round:
                self._folder.delete_state(round)

    def _state(self, round: int) -> State | None:
        return self._folder.read_state(round) if round else None


def _digest(tensors: Mapping[str, Tensor]) -> str:
    digest = hashlib.sha256()
    for name in sorted(tensors):
        digest.update(raw_bytes(tensors[name]))
    return digest.hexdigest()
