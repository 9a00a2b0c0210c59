"""An experiment with its model built and its parts checked together, and the plan for running it."""

import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from covey.core import ClientId, Record, Role, State, Weights
from covey.core.part import Count, NonNegative
from covey.core.types import Split
from covey.curator import Curator
from covey.data import FederatedData
from covey.engine.evaluation import Evaluation, shards, summarize
from covey.engine.job import Job
from covey.engine.plan import EngineName, EnginePlan, plan_engine
from covey.engine.worker import Broadcast
from covey.errors import SettingsError
from covey.needs import estimate
from covey.rounds import Server
from covey.runs.folder import AFRESH
from covey.runtime.allowance import release_freed
from covey.runtime.executor import Executor
from covey.runtime.machine import Machine
from covey.runtime.planner import ResourcePlan, choose_devices, plan_resources
from covey.runtime.resources import Faults, Resources
from covey.runtime.threads import limited_threads

logger = logging.getLogger("covey")


class Execution(Record):
    """How an experiment is run, as opposed to what it is."""

    engine: EngineName = "auto"
    block: Count | None = None
    resources: Resources = Resources()
    faults: Faults = Faults()

    def keeping(self, recorded: Mapping[str, Any]) -> "Execution":
        """With what a run's bits depend on as that run recorded it."""
        for name, asked in (("engine", self.engine), ("block", self.block)):
            if asked not in (None, "auto", recorded[name]):
                raise SettingsError(
                    f"Cannot resume: {name} was {recorded[name]} and is {asked}. Leave it out to keep it. {AFRESH}"
                )
        kept = {"threads_per_worker": recorded["threads_per_worker"], "autocast": recorded.get("autocast", False)}
        for name, value in kept.items():
            if getattr(self.resources, name) not in (None, value):
                logger.warning("Keeping this run's %s=%s, since its exact results depend on that.", name, value)
        return self.replace(
            engine=recorded["engine"], block=recorded["block"], resources=self.resources.replace(**kept)
        )


class RunOptions(Record):
    rounds: Count
    out: Path | None = None
    execution: Execution = Execution()
    executor: Executor | None = None
    overwrite: bool = False
    progress: bool = True
    checkpoint_seconds: NonNegative = 30.0


@dataclass(frozen=True)
class Prepared:
    job: Job
    weights: Weights
    server: Server
    trusted: FederatedData | None
    evaluation: Evaluation
    evaluated: tuple[Split, ...]
    first_loss: float | None
    settings: Mapping[str, Any]
    source: Mapping[str, Any] | None
    """The experiment file that it came from, if any."""

    @property
    def cohort(self) -> int:
        return self.server.sampler.cohort_size(len(self.job.population.client_ids))

    def plan(self, execution: Execution) -> tuple[EnginePlan, ResourcePlan]:
        resources, machine, killable = execution.resources, Machine.detect(), bool(execution.faults.timeout)
        on_cpu = choose_devices(resources, machine) == ("cpu",)
        with limited_threads(resources.threads_per_worker or 1):
            engine = EnginePlan(block=1, reason="the sites train")
            if not self.job.is_elsewhere:
                engine = plan_engine(self.job, self.weights, self.cohort, execution.engine, execution.block, on_cpu)
            engine = replace(engine, autocast=bool(resources.autocast))
            release_freed()  # what the probe took
            needs = estimate(self.job, self.weights, self.server, engine, self.cohort)
        return engine, plan_resources(resources, machine, needs, killable=killable)

    def curator(self, rounds: int, recorded: float | None = None) -> Curator | None:
        privacy, rate = self.job.privacy, self.server.sampler.independent_rate
        return (
            Curator(self.job, rate, privacy.init(self.weights.trained), rounds, recorded) if privacy and rate else None
        )

    @property
    def has_local(self) -> bool:
        return bool(self.job.blueprint.layout[Role.LOCAL])

    def evaluate(
        self, executor: Executor, shared: Broadcast, local: Callable[[ClientId], State | None] | None
    ) -> dict[str, float]:
        """`local` gives a client's own tensors."""
        job, evaluation, figures = self.job, self.evaluation, dict[str, float]()
        personalized = not job.privacy if evaluation.personalized is None else evaluation.personalized
        local = local if self.has_local and personalized else None
        for split in self.evaluated:
            results = executor.map(shared, shards(split, job.splits[split], evaluation, job.key, local))
            figures |= summarize(split, results, job.metrics, evaluation.per_client)
        return figures
