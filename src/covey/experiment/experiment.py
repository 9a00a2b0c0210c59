"""An experiment, and all that can be done with one."""

import functools
import logging
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, TypedDict, Unpack

from torch import Tensor, nn

from covey import aggregate, compress, optim, sample
from covey import client as client_rules
from covey.core import Attack, ClientRule, Compressor, Key, PooledMetric, Privacy
from covey.core.aggregation import Aggregator
from covey.core.privacy import is_sample_secret
from covey.core.server import Sampler, ServerOptimizer, Timing
from covey.core.types import ClientId, Loss, Metric
from covey.data import FederatedData
from covey.engine.evaluation import Evaluation
from covey.engine.plan import EngineName, EnginePlan
from covey.engine.worker import Broadcast, Worker
from covey.errors import SettingsError
from covey.experiment.explanation import Explanation, explain
from covey.experiment.preparation import prepare, with_start
from covey.experiment.settings import ExperimentSettings
from covey.runs.run import Run
from covey.runs.saved import SavedModel
from covey.runtime.executor import Executor, InProcess
from covey.runtime.machine import Machine
from covey.runtime.planner import choose_devices
from covey.runtime.processes import expect_pool
from covey.runtime.resources import Faults, Resources
from covey.runtime.threads import limited_threads
from covey.tasks import Task
from covey.trainer.prepared import RunOptions
from covey.trainer.trainer import Trainer

logger = logging.getLogger("covey")

Saved = str | os.PathLike[str] | Mapping[str, Tensor] | nn.Module | Run


class RunArguments(TypedDict, total=False):
    """The keyword arguments that become `RunOptions`. None stands for the default."""

    engine: EngineName
    block: int | None
    resources: Resources | None
    faults: Faults | None
    executor: Executor | None
    continue_from: str | os.PathLike[str] | Run | None
    overwrite: bool
    progress: bool
    checkpoint_seconds: float


class Experiment(ExperimentSettings):
    """Only `data`, `client` and a `model` or a `task` are required. The rest default to FedAvg with every client."""

    if TYPE_CHECKING:  # the arguments are wider than the fields that they become

        def __init__(
            self,
            *,
            data: FederatedData | Mapping[Any, Any],
            client: ClientRule | Callable[..., Any],
            model: Callable[..., Any] | None = ...,
            task: Task | None = ...,
            loss: Loss | str | None = ...,
            validation: Any = ...,
            test: Any = ...,
            eval_sets: Mapping[str, Any] = ...,
            sampler: Sampler = ...,
            aggregator: Aggregator | Callable[[Tensor], Tensor] = ...,
            server: ServerOptimizer = ...,
            compressor: Compressor | None = ...,
            attack: Attack | None = ...,
            privacy: Privacy | None = ...,
            timing: Timing | None = ...,
            metrics: Mapping[str, Metric | PooledMetric | str] | Sequence[Metric | PooledMetric | str] = ...,
            evaluation: Evaluation = ...,
            weights: Saved | None = ...,
            local: Sequence[str] = ...,
            frozen: Sequence[str] = ...,
            trained: Sequence[str] = ...,
            reinitialize: Sequence[str] = ...,
            pooled: int | None = ...,
            alone: bool = ...,
            seed: int = ...,
        ) -> None: ...

    def run(
        self,
        rounds: int,
        out: str | os.PathLike[str] | None = None,
        *,
        callbacks: Iterable[Callable[[Run], object]] = (),
        **options: Unpack[RunArguments],
    ) -> Run:
        """Trains up to round `rounds`. With `out`, the same call resumes the run, and a larger number extends it.

        With `continue_from` it continues another run, whose settings, code or data may have been different.
        Each callback gets the `Run` after every round, and may return True to stop.
        """
        with self._trainer(rounds, out, options, list(callbacks)) as trainer:
            return trainer.run()

    def iterate(
        self, rounds: int, out: str | os.PathLike[str] | None = None, **options: Unpack[RunArguments]
    ) -> Iterator[Run]:
        """As `run`, but yields after each round. Leaving the loop saves the run and ends its workers."""
        with self._trainer(rounds, out, options) as trainer:
            yield from trainer.rounds()

    def explain(self, rounds: int | None = None, **options: Unpack[RunArguments]) -> Explanation:
        """Returns the engine, blocks, workers, memory and bytes that a run would use, and the epsilon of `rounds`."""
        checked = RunOptions(**_given(options))
        return explain(prepare(self, checked), checked, rounds)

    def evaluate(
        self,
        weights: Saved,
        on: str | Sequence[str] | None = None,
        *,
        resources: Resources | None = None,
    ) -> dict[str, float]:
        """Evaluates a run, its folder, a module, a safetensors file or a state dict, in this process.

        A run's model is evaluated with that run's preprocessing, held-out rows and clients' local tensors.
        """
        resources, machine = (resources or Resources()).replace(ray=None), Machine.detect()
        [device, *_] = choose_devices(resources, machine)
        plan = EnginePlan(block=1, reason="it only evaluates", autocast=bool(resources.autocast))
        given = self._changed(weights=weights).weights
        assert given is not None
        saved = SavedModel.of(given)
        personalized = self.evaluation.is_personalized(is_private=bool(self.privacy))
        evaluation = self.evaluation.replace(on=on or self._evaluated() or "train", personalized=personalized)
        # Nothing is trained, so there is nothing for privacy to refuse.
        trial = self._changed(weights=saved, evaluation=evaluation, privacy=None, timing=None, reinitialize=())
        prepared, executor = prepare(trial), InProcess()
        local = saved.states.local if saved.states else None
        with limited_threads(resources.threads_per_worker or min(resources.threads or machine.cores, machine.cores)):
            executor.start(functools.partial(Worker, prepared.job, plan, device=device))
            return prepared.evaluate(executor, Broadcast(prepared.weights, {}, 0), local)[0]

    def centralized(self) -> Self:
        """Returns the baseline that trains the same model on the pooled data, with no attack, codec or privacy.

        A round takes as many examples as a federated one does on average. The client's optimiser runs on from round to
        round; for `Gradient`, which has none, the server's does, with any momentum that the compressor had.
        """
        if self.pooled:
            return self
        if self.privacy:
            logger.warning("The centralised baseline has no clients to protect, so it is trained without privacy.")
        data = self._splits["train"]
        cohort = self.sampler.cohort_size(len(data.client_ids))
        rule, examples = self.client.centralized(cohort, float(data.sizes.mean()))
        server = self.server if isinstance(rule, client_rules.Gradient) else optim.SGD()
        momentum = getattr(self.compressor, "momentum", 0) if isinstance(rule, client_rules.Gradient) else 0
        return self._changed(
            pooled=examples,
            client=rule,
            server=server,
            sampler=sample.All(),
            aggregator=aggregate.Mean(),
            compressor=compress.Uncompressed(momentum=momentum) if momentum else None,
            attack=None,
            privacy=None,
            timing=None,
            local=(),
            alone=False,
        )

    def local_only(self) -> Self:
        """Returns the baseline in which each client trains a model of its own, from the same initial weights.

        In every round every client takes its client rule's steps, and sends nothing. Each is evaluated with its own
        model: on its own held-out examples, or on all of a split that has none of the training clients.
        """
        if self.pooled:
            raise SettingsError("A run is either centralized or local_only. Leave out one of them.")
        if self.privacy:
            logger.warning("Clients that train alone release nothing, so they are trained without privacy.")
        return self._changed(
            alone=True,
            client=self.client.alone(),
            server=optim.SGD(),
            sampler=sample.All(),
            aggregator=aggregate.Mean(),
            compressor=None,
            attack=None,
            privacy=None,
            timing=None,
            evaluation=self.evaluation.replace(per_client=True, personalized=True, fine_tune=None),
        )

    def cohort(self, round: int) -> list[ClientId]:
        """Returns the clients that are sampled for that round. Rounds count from 1."""
        has_secure_sum = isinstance(self.aggregator, aggregate.SecureMean)
        if is_sample_secret(self.privacy, self.sampler, has_secure_sum=has_secure_sum):
            raise SettingsError("Under privacy the cohorts follow each run's secret key, and not the seed.")
        if self.timing and not self.timing.follows_sampler:
            raise SettingsError(
                "Under this timing the clients' speed decides each round's cohort, and not the sampler."
            )
        ids = self._population().client_ids
        return [ids[position] for position in self.sampler.in_round(len(ids), Key(self.seed), round)]

    def initial_model(self) -> nn.Module:
        """Returns a module with the weights that round 1 starts from."""
        prepared = prepare(self)
        return prepared.job.model_spec.build(prepared.weights)

    def _trainer(
        self,
        rounds: int,
        out: str | os.PathLike[str] | None,
        options: RunArguments,
        callbacks: Sequence[Callable[[Run], object]] = (),
    ) -> Trainer:
        if out == "":
            raise SettingsError("out is empty. Name a folder, or leave it out to save nothing.")
        given = _given(options)
        if isinstance(parent := given.get("continue_from"), Run):
            if not parent.folder:
                raise SettingsError("continue_from needs a run that was saved. Give that run a folder, as out.")
            given["continue_from"] = parent.folder
        checked = RunOptions(rounds=rounds, out=None if out is None else Path(out), **given)
        if not checked.executor:
            expect_pool(dict(checked.resources), checked.faults.timeout)
        return Trainer(prepare(with_start(self, checked), checked), checked, callbacks)


def _given(options: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not None}
