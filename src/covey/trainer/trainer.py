"""The loop over rounds: it runs each round, evaluates, saves, and calls the callbacks."""

import atexit
import logging
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from itertools import islice
from types import TracebackType
from typing import Any, Self, cast

from covey.core import ClientId, State
from covey.core.assumptions import optimistically
from covey.core.channel import CodecChannel
from covey.core.metrics import PERSONALIZED
from covey.core.rows import SpillBudget
from covey.core.server import Population
from covey.engine.blame import needing_memory
from covey.engine.device import computing_on
from covey.engine.trust import TrustedData
from covey.engine.worker import Broadcast, Training
from covey.errors import SettingsError, StorageError
from covey.round.communication import communication_cost
from covey.round.health import HealthCheck
from covey.round.round import RoundSetup, run_round
from covey.round.secure_sum import SecureSum
from covey.runs.checkpoints import ServerState
from covey.runs.profile import Profile
from covey.runs.run import Run
from covey.runs.saved import SavedModel
from covey.runtime.allowance import MemoryRelease
from covey.runtime.interrupts import Interrupts
from covey.runtime.threads import limited_threads
from covey.runtime.watchdog import Usage, Watchdog
from covey.trainer.callback import Callback
from covey.trainer.memory import matrices
from covey.trainer.prepared import Prepared, RunOptions
from covey.trainer.progress import reporting
from covey.trainer.resuming import Start
from covey.trainer.storage import RunStorage
from covey.trainer.workers import Workers

logger = logging.getLogger("covey")


class Trainer:
    """Runs an experiment. However its `with` block ends, the workers are gone and the last finished round is saved."""

    def __init__(
        self, prepared: Prepared, options: RunOptions, callbacks: Sequence[Callable[[Run], object]] = ()
    ) -> None:
        self._callbacks, self._hooks = callbacks, [callback for callback in callbacks if isinstance(callback, Callback)]
        for hook in self._hooks:
            hook.check(prepared.evaluated, prepared.unprotected, options.out)
        writes = (*options.writes, *(name for hook in self._hooks for name in hook.writes))
        self._prepared, self._options = prepared, options.replace(writes=writes)
        self._interrupts, self._usage, self._profile = Interrupts(), Usage(), Profile()
        self._has_warned_of_untrained = False

    def __enter__(self) -> Self:
        job = self._prepared.job
        with ExitStack() as resources:
            resources.enter_context(self._interrupts.handled())
            self._storage = RunStorage(self._prepared, self._options, resources)
            start = self._storage.start
            for warning in start.resources.warnings:
                logger.warning("%s", warning)
            self._state = start.state.to(start.resources.server_device)
            resources.enter_context(limited_threads(start.resources.threads_per_worker))
            self._workers = Workers(job, start, self._options, resources)
            self._setup = self._round_setup(start)
            earlier = islice(self._storage.history, start.since, None)
            self._health = HealthCheck(earlier, under_attack=bool(job.attackers), is_private=bool(job.privacy))
            if start.parent:  # from here on it needs no parent
                self.save()
            self._prepared.release_weights()
            start.state = start.state.to("meta")
            # An iterator may still be open when Python exits, which would then wait for the workers for ever.
            atexit.register(self.__exit__, None, None, None)
            resources.callback(atexit.unregister, self.__exit__)
            self._resources, self._is_open = resources.pop_all(), True
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        if not self._is_open:
            return
        self._is_open = False
        with self._interrupts.deferred(), self._resources:
            self._workers.executor.close()
            try:
                with self._profile.server.running("checkpoint"):
                    self.save()
            except StorageError as failure:
                if error is None or isinstance(error, GeneratorExit):
                    raise
                if not isinstance(error, StorageError):  # the first error is the one to raise
                    logger.warning("%s", failure)
        folder, saved_round = self._storage.folder, self._storage.saved_round
        if isinstance(error, KeyboardInterrupt) and folder and saved_round:
            logger.warning("Stopped with round %d saved in %s. Run the same again to resume.", saved_round, folder.path)

    def run(self) -> Run:
        """Runs to the end, or until a callback returns True. Either way the last round is evaluated."""
        for hook in self._hooks:
            self._resources.callback(hook.end)
        # Every callback is called, even if one before it has asked to stop.
        stops = [hook.begin(self._snapshot(), self._prepared.evaluated) for hook in self._hooks]
        if not any(stops):
            for run in self.rounds():
                stops = [callback(run) is True for callback in self._callbacks]
                if any(stops):
                    break
        self._health.conclude()
        metrics = self._snapshot().metrics
        losses = {"train_pooled_loss" if split == "train" else f"{split}_loss" for split in self._prepared.evaluated}
        lacks_clients = self._prepared.evaluation.per_client and self._storage.client_metrics.round < self._state.round
        if metrics and losses and (losses.isdisjoint(metrics) or lacks_clients):
            metrics |= self._evaluate(self._state)
            with self._interrupts.deferred():
                self._storage.replace_last(metrics)
        return self._snapshot()

    def rounds(self) -> Iterator[Run]:
        """Yields the run after each round."""
        if self._is_last(self._state.round):
            self._health.conclude()
            return
        self._workers.start()
        executor, watchdog, release_memory, show_progress = self._workers.executor, Watchdog(), MemoryRelease(), None
        if self._options.progress:
            show_progress = self._resources.enter_context(reporting(self._state.round, self._options.rounds))
        next_round = partial(optimistically, run_round) if self._can_defer_checks else run_round
        is_last = False
        while not is_last:
            began = time.perf_counter()
            with self._monitoring_round():
                state, metrics, screening = next_round(self._setup, self._state)
            self._health.review(screening, metrics)
            self._profile.add_round(screening.worker_seconds, executor.workers)
            seconds = round(time.perf_counter() - began, 6)
            metrics = {"round": state.round, "seconds": seconds, **metrics, **self._usage.sample(executor.pids)}
            is_last = self._is_last(state.round)
            if is_last or self._prepared.evaluation.is_due(state.round):
                metrics |= self._evaluate(state)
            with self._interrupts.deferred(), self._profile.server.running("checkpoint"):
                self._storage.commit(metrics)
                self._state = state
            states_mb = self._storage.client_states.held_bytes / 1e6  # which grow on purpose
            watchdog.review(state.round, metrics | {"memory_mb": metrics["memory_mb"] - states_mb})
            release_memory()
            if show_progress:
                show_progress(metrics)
            if is_last:
                self._health.conclude()
            run = self._snapshot()
            shown = dict(run.metrics)
            try:
                yield run
            finally:  # what was written into the metrics is kept too
                if written := {name: value for name, value in run.metrics.items() if value is not shown.get(name)}:
                    self._log(run.round, written)
            if self._storage.is_checkpoint_due:  # only now, so that a crash loses nothing that a callback logs
                with self._interrupts.deferred(), self._profile.server.running("checkpoint"):
                    self.save()

    def save(self) -> None:
        self._storage.save(self._state, self._snapshot() if self._health.has_result else None)

    @property
    def broadcast(self) -> Broadcast:
        """What clients would be sent after the last finished round."""
        return self._prepared.server.broadcast(self._state)

    def state_of(self, client: ClientId) -> State | None:
        return self._storage.client_states.get(client)

    @property
    def _can_defer_checks(self) -> bool:
        """A resident round that only adds up its updates has no side effect, so its checks can wait until its end."""
        job = self._prepared.job
        has_effects = (
            job.needs != "mean" or job.attack or job.rule.client_vectors or isinstance(job.channel, CodecChannel)
        )
        return bool(self._setup.plan.resident) and not has_effects

    def _log(self, round: int, values: Mapping[str, Any]) -> None:
        if not self._is_open or round != self._state.round or not round:
            raise SettingsError("run.log adds to the round that has just ended. Call it in a callback, or in iterate.")
        with self._interrupts.deferred():
            self._storage.log(values)

    def _round_setup(self, start: Start) -> RoundSetup:
        job, server, sampling_key = self._prepared.job, self._prepared.server, self._prepared.job.key
        trusted, train = self._prepared.trusted, cast(Training, self._workers.executor.map)
        if (secure := SecureSum.of(job, server.sampler)) and not job.is_elsewhere:
            train = secure.simulated(train)
        if budget := start.budget:
            server, train = budget.attached(server, train, is_resident=bool(start.plan.resident))
            sampling_key = budget.secret.fold(job.key.value) if budget.is_sample_secret else sampling_key
        population = Population(job.population.client_ids, server.sampler, job.key, sampling_key)
        return RoundSetup(
            job,
            server,
            population,
            start.plan,
            train,
            self._storage.client_states,
            communication_cost(job.channel, population, server.timing),
            TrustedData(job, trusted, start.plan, start.resources.server_device) if trusted else None,
            SpillBudget(start.resources.matrix_bytes // max(1, matrices(job, server)), self._options.out),
        )

    def _is_last(self, round: int) -> bool:
        budget = self._storage.start.budget
        if round < self._options.rounds and budget and (reason := budget.objection(round + 1)):
            logger.warning("The run ends after round %d, since %s.%s", round, reason, budget.when_spent)
            return True
        return round == self._options.rounds

    @contextmanager
    def _monitoring_round(self) -> Iterator[None]:
        device = self._state.weights.trained.device
        with (
            self._workers.stalls.watching("round", f"Round {self._state.round + 1}"),
            self._profile.server.running("aggregation"),
            needing_memory("the server was aggregating", device),
            computing_on(device),
        ):
            yield

    def _evaluate(self, state: ServerState) -> dict[str, float]:
        prepared, name = self._prepared, f"The evaluation of round {state.round}"
        self._workers.start()
        with self._workers.stalls.watching("evaluation", name), self._profile.server.running("evaluation"):
            local = self._storage.client_states.local if prepared.job.has_personal_models else None
            metrics, clients = prepared.evaluate(self._workers.executor, prepared.server.broadcast(state), local)
        if prepared.evaluation.per_client:
            self._storage.client_metrics = clients
        untrained = [split for split in prepared.evaluated if metrics.get(f"{split}_{PERSONALIZED}") == 0]
        if untrained and not self._has_warned_of_untrained:
            self._has_warned_of_untrained = True
            logger.warning(
                "No client of the %s data has trained, so it is evaluated with the shared model, and any local "
                "tensors' initial values. For personalised metrics give it the training clients' ids, as holding out "
                "examples does.",
                untrained[0],
            )
        return metrics

    def _snapshot(self) -> Run:
        prepared, storage, start, state = self._prepared, self._storage, self._storage.start, self._state
        folder = storage.folder.path if storage.folder else None
        spent = [start.budget.record(state.round)] if start.budget else []
        lineage = replace(start.lineage, spent=(*start.lineage.spent, *spent))
        return Run(
            state.round,
            storage.history[-1] if storage.history else {},
            storage.history,
            storage.client_metrics,
            folder,
            self._profile,
            partial(prepared.job.model_spec.build, state.weights),
            prepared.job.model_spec.saving,
            prepared.preprocessing,
            SavedModel({}, lineage, storage.client_states if storage.keeps_local else None, folder),
            [data.client_ids for data in prepared.job.splits.values()],
            lambda: prepared.exposure,
            prepared.is_alone,
            start.since,
            prepared.protection,
            self._log,
        )
