"""An experiment: a model, data and one part for each stage of a round."""

import functools
import logging
import math
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Self, TypedDict, Unpack

import torch.nn.functional as F
from pydantic import AfterValidator, InstanceOf, PrivateAttr, ValidationInfo, field_validator, model_validator
from torch import Tensor, nn

from covey import aggregate, compress, optim, sample
from covey import client as client_rules
from covey.core import (
    Aggregator,
    Architecture,
    Attack,
    ClientId,
    ClientRule,
    Compressor,
    Key,
    PooledMetric,
    Privacy,
    Record,
    Sampler,
    ServerOptimizer,
)
from covey.core.channel import Channel
from covey.core.part import Count, Function, Natural, OneOrSeveral
from covey.core.references import loss_named, name_of, resolve
from covey.core.tree import outline
from covey.core.types import Loss, Metric, Split
from covey.core.weights import load_weights, read_weights
from covey.data import FederatedData
from covey.data.clients import as_federated
from covey.data.drawn import Drawn
from covey.data.views import Stream
from covey.engine.blueprint import draft
from covey.engine.evaluation import Evaluation
from covey.engine.job import Job, extras
from covey.engine.plan import EngineName, EnginePlan
from covey.engine.preflight import first_batch, preflight
from covey.engine.trust import SERVER
from covey.engine.worker import Worker
from covey.errors import DataError, SettingsError
from covey.explanation import Explanation, explain
from covey.pairings import refuse_unprotected, refuse_unsound, refuse_voided_privacy, warn_of_sparsity
from covey.preparation import Execution, Prepared
from covey.rounds import Server
from covey.runs.folder import RunFolder
from covey.runs.run import Run
from covey.runtime.executor import Executor, InProcess
from covey.runtime.machine import Machine
from covey.runtime.planner import choose_devices
from covey.runtime.resources import Faults, Resources
from covey.runtime.threads import limited_threads
from covey.tasks import Task
from covey.training import RunOptions, Training

logger = logging.getLogger("covey")

Saved = str | os.PathLike[str] | Mapping[str, Tensor]


class How(TypedDict, total=False):
    engine: EngineName
    block: int | None
    resources: Resources | None
    faults: Faults | None


class Options(How, total=False):
    executor: Executor | None
    overwrite: bool
    progress: bool
    checkpoint_seconds: float


def _metric(given: Any) -> Metric | PooledMetric:
    found = resolve(given) if isinstance(given, str) else given
    found = found() if isinstance(found, type) and issubclass(found, PooledMetric) else found
    if not (callable(found) or isinstance(found, PooledMetric)):
        raise ValueError("should be a function or a PooledMetric")
    return found


class Experiment(Record):
    """Only `data`, `client` and a `model` or a `task` are required. The rest default to FedAvg with every client."""

    seed: Natural = 0
    task: InstanceOf[Task] | None = None
    """It prepares the data's columns, adds its metrics, and gives the model and the loss unless they are given."""
    model: Function | None = None
    """`() -> torch.nn.Module`. It is called with the generators seeded, once in each process."""
    loss: Function | None = None
    """`(output, target) -> mean loss`. By default cross-entropy."""
    data: FederatedData
    validation: FederatedData | None = None
    test: FederatedData | None = None
    sampler: InstanceOf[Sampler] = sample.All()
    client: InstanceOf[ClientRule]
    aggregator: InstanceOf[Aggregator] = aggregate.Mean()
    server: InstanceOf[ServerOptimizer] = optim.SGD()
    compressor: InstanceOf[Compressor] | None = None
    attack: InstanceOf[Attack] | None = None
    privacy: InstanceOf[Privacy] | None = None
    metrics: dict[str, Annotated[Any, AfterValidator(_metric)]] = {}  # noqa: RUF012 (pydantic copies defaults)
    """`(output, target) -> one value per example`, by name. A classifier gets `accuracy` as well."""
    evaluation: Evaluation = Evaluation()
    weights: Path | dict[str, Tensor] | None = None
    """Where training starts: a safetensors file, a run folder or a state dict."""
    local: Annotated[tuple[str, ...], OneOrSeveral] = ()
    """Patterns of the tensors that stay with their client."""
    frozen: Annotated[tuple[str, ...], OneOrSeveral] = ()
    """Patterns of the tensors that never change, besides the parameters that need no gradient."""

    pooled: Count | None = None
    """Train on this many examples of the pooled data in each round, and not on clients. `centralized` sets it."""

    _source: dict[str, Any] | None = PrivateAttr(None)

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
            sampler: Sampler = ...,
            aggregator: Aggregator | Callable[[Tensor], Tensor] = ...,
            server: ServerOptimizer = ...,
            compressor: Compressor | None = ...,
            attack: Attack | None = ...,
            privacy: Privacy | None = ...,
            metrics: Mapping[str, Metric | PooledMetric] | Sequence[Metric | PooledMetric] = ...,
            evaluation: Evaluation = ...,
            weights: Saved | None = ...,
            local: Sequence[str] = ...,
            frozen: Sequence[str] = ...,
            pooled: int | None = ...,
            seed: int = ...,
        ) -> None: ...

    def run(
        self,
        rounds: int,
        out: str | os.PathLike[str] | None = None,
        *,
        callbacks: Iterable[Callable[[Run], object]] = (),
        **options: Unpack[Options],
    ) -> Run:
        """Train until `rounds` rounds are done in all. With `out`, the same call resumes and a larger number extends.

        Each callback gets the `Run` after every round, and may return True to stop.
        """
        callbacks = list(callbacks)
        with self._training(rounds, out, options) as training:
            for run in training.rounds():
                if [callback for callback in callbacks if callback(run) is True]:
                    break
            return training.finish()

    def iterate(
        self, rounds: int, out: str | os.PathLike[str] | None = None, **options: Unpack[Options]
    ) -> Iterator[Run]:
        """As `run`, but yields after each round. Leaving the loop saves the run and ends its workers."""
        with self._training(rounds, out, options) as training:
            yield from training.rounds()

    def explain(self, rounds: int | None = None, **how: Unpack[How]) -> Explanation:
        """The engine, blocks, workers, memory and bytes that a run would have, and the privacy of `rounds`."""
        return explain(self._prepare(), Execution(**_given(how)), rounds)

    def evaluate(
        self,
        weights: Saved | nn.Module,
        on: Split | Sequence[Split] | None = None,
        *,
        resources: Resources | None = None,
    ) -> dict[str, float]:
        """The metrics of a module, a state dict, a safetensors file or a run folder's model, in this process.

        Only a run folder has the clients' own local tensors.
        """
        resources, machine = (resources or Resources()).replace(ray=None), Machine.detect()
        [device, *_] = choose_devices(resources, machine)
        plan = EnginePlan(block=1, reason="it only evaluates", autocast=bool(resources.autocast))
        evaluation = self.evaluation.replace(on=on or self._evaluated() or "train")
        saved = weights.state_dict() if isinstance(weights, nn.Module) else weights
        prepared, executor = self.replace(weights=saved, evaluation=evaluation)._prepare(), InProcess()
        with limited_threads(resources.threads_per_worker or min(resources.threads or machine.cores, machine.cores)):
            executor.start(functools.partial(Worker, prepared.job, plan, device=device))
            folder = RunFolder(weights) if prepared.has_local and isinstance(weights, str | os.PathLike) else None
            local = folder.clients.local if folder and folder.checkpoints.load_clients() else None
            return prepared.evaluate(executor, prepared.weights, local)

    def centralized(self) -> Self:
        """The baseline with no federation, attack, codec or privacy: the same model, on passes over the pooled data.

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
        baseline = self.replace(
            pooled=examples,
            client=rule,
            server=server,
            sampler=sample.All(),
            aggregator=aggregate.Mean(),
            compressor=compress.Uncompressed(momentum=momentum) if momentum else None,
            attack=None,
            privacy=None,
            local=(),
        )
        baseline._source = self._source
        return baseline

    def cohort(self, round: int) -> list[ClientId]:
        """The clients that are sampled for that round. Rounds count from 1."""
        if self.privacy:
            raise SettingsError("Under privacy the cohorts follow each run's secret key, and not the seed.")
        return self._server().cohort(self._population(), Key(self.seed), round)

    def attackers(self) -> list[ClientId]:
        """The faulty clients of the simulated attack."""
        return (
            self.attack.choose(self._population().client_ids, Key(self.seed).fold("attackers")) if self.attack else []
        )

    def initial_model(self) -> nn.Module:
        """A module with the weights that round 1 starts from."""
        prepared = self._prepare()
        return prepared.job.blueprint.build(prepared.weights)

    def _training(self, rounds: int, out: str | os.PathLike[str] | None, options: Options) -> Training:
        if out == "":
            raise SettingsError("out is empty. Name a folder, or leave it out to save nothing.")
        given = _given(options)
        execution = Execution(**{name: given.pop(name) for name in Execution.model_fields if name in given})
        checked = RunOptions(rounds=rounds, out=None if out is None else Path(out), execution=execution, **given)
        return Training(self._prepare(), checked)

    def _prepare(self) -> Prepared:
        with limited_threads(1):  # some initialisers' bits depend on the thread count
            inputs, targets = first_batch("train", self._splits["train"])
            model, loss, metrics, frozen = self._pieces()
            model = self._sized(model, inputs, targets) if isinstance(model, Architecture) else model
            blueprint, weights = draft(
                model, Key(self.seed).fold("model"), inputs, self._initialize, self.local, frozen
            )
            self.client.check(blueprint.layout)
            channel = None
            if self.compressor:
                beside = extras(self.client, self.privacy, blueprint.layout)
                channel = Channel(self.compressor, blueprint.layout, Key(self.seed).fold("compressor"), beside)
                warn_of_sparsity(self.compressor, self.aggregator, channel.size)
            attackers, trusted = frozenset(self.attackers()), self._trusted()
            job = Job(
                blueprint,
                self._population(),
                self._splits,
                self.client,
                loss,
                metrics,
                Key(self.seed),
                merge=self.aggregator.linear and not attackers and (not channel or channel.compressor.linear),
                channel=channel,
                attack=self.attack,
                attackers=attackers,
                weighting="uniform" if self.privacy else self.aggregator.weighs_by,
                privacy=self.privacy,
            )
            refuse_unprotected(job, self.aggregator)
            job, first_loss = preflight(job, weights, self._evaluated(), trusted)
        settings = dict(self) | {"model": name_of(model) if isinstance(model, nn.Module) else model, "loss": loss}
        for name, data in settings.items():
            if isinstance(data, FederatedData):
                settings[name] = data.describe() | {"clients": len(data.client_ids), "examples": int(data.sizes.sum())}
        del settings["weights"]  # they are known by their fingerprint, so the file may move
        return Prepared(
            job,
            weights,
            self._server(channel),
            trusted,
            self.evaluation,
            self._evaluated(),
            first_loss,
            settings,
            self._source,
        )

    def _pieces(self) -> tuple[Callable[[], Any], Loss, dict[str, Any], tuple[str, ...]]:
        """The model, the loss, the metrics and the frozen patterns, with what the task supplies."""
        task, model, loss = self.task, self.model, self.loss
        if task is None:
            assert model is not None
            return model, F.cross_entropy if loss is None else loss, self.metrics, self.frozen
        model, frozen = (task.model, (*task.frozen, *self.frozen)) if model is None else (model, self.frozen)
        return model, task.loss if loss is None else loss, {**task.metrics, **self.metrics}, frozen

    def _initialize(self, module: nn.Module) -> None:
        if self.weights is not None:
            load_weights(module, read_weights(self.weights) if isinstance(self.weights, Path) else self.weights)
        elif self.task and self.model is None:
            self.task.initialize(module)

    def _population(self) -> FederatedData:
        data = self._splits["train"]
        return Stream(data, self.pooled, Key(self.seed).fold("pooled")) if self.pooled else data

    def _trusted(self) -> FederatedData | None:
        rule = self.aggregator
        if not isinstance(rule, aggregate.TrustingRule):
            return None
        source = rule.source(self._splits).seeded(self.seed)
        return Drawn(source, SERVER, rule.drawn(int(source.sizes.sum())), Key(self.seed).fold("trusted"))

    def _server(self, channel: Channel | None = None) -> Server:
        return Server(self.sampler, self.aggregator, self.server, self.client, self.privacy, channel)

    @functools.cached_property
    def _splits(self) -> dict[Split, FederatedData]:
        named: dict[Split, FederatedData | None] = {
            "train": self.data,
            "validation": self.validation,
            "test": self.test,
        }
        return {
            split: self.task.prepare(data, training=split == "train") if self.task else data
            for split, data in named.items()
            if data is not None
        }

    def _evaluated(self) -> tuple[Split, ...]:
        held_out = tuple(split for split in self._splits if split != "train")
        return held_out if self.evaluation.on is None else tuple(dict.fromkeys(self.evaluation.on))

    def _sized(self, model: Architecture, inputs: Any, targets: Any) -> Architecture:
        if model.is_sized:
            return model
        if not (isinstance(inputs, Tensor) and isinstance(targets, Tensor)):
            raise DataError(
                f"{name_of(model)} takes one tensor and one target, but a batch is {outline((inputs, targets))}."
            )
        if targets.is_floating_point() or targets.ndim > 1:
            return model.sized(tuple(inputs.shape[1:]), math.prod(targets.shape[1:]))
        return model.sized(tuple(inputs.shape[1:]), 1 + max(data.largest_label() for data in self._splits.values()))

    @field_validator("data", "validation", "test", mode="before")
    @classmethod
    def _federated(cls, data: Any, info: ValidationInfo) -> Any:
        if info.field_name == "data" and not isinstance(data, FederatedData | Mapping):
            raise SettingsError(
                f"data needs clients, but is a {type(data).__name__}. "
                "Cut it with data.partition(dataset, data.IID(clients=10)), or use data.from_clients."
            )
        return None if data is None else as_federated(data).seeded(info.data.get("seed", 0))

    @field_validator("client", "aggregator", mode="before")
    @classmethod
    def _from_function(cls, part: Any, info: ValidationInfo) -> Any:
        if isinstance(part, aggregate.Preaggregator):
            raise SettingsError(f"{name_of(part)} goes in front of a rule, as in aggregate.Median(before=...).")
        custom = client_rules.Custom if info.field_name == "client" else aggregate.Custom
        return custom(function=part) if callable(part) and not isinstance(part, Record | type) else part

    @field_validator("attack", mode="before")
    @classmethod
    def _says_who(cls, attack: Any) -> Any:
        if callable(attack) and not isinstance(attack, Record | type):
            raise SettingsError("An attack must say who is faulty. Use attack.Custom(function=..., count=...).")
        return attack

    @field_validator("loss", mode="before")
    @classmethod
    def _by_name(cls, loss: Any) -> Any:
        found = loss_named(loss) if isinstance(loss, str) else loss
        return found() if isinstance(found, type) and issubclass(found, nn.Module) else found

    @field_validator("metrics", mode="before")
    @classmethod
    def _named(cls, metrics: Any) -> Any:
        if not isinstance(metrics, list | tuple):
            return metrics
        named = {
            getattr(metric, "__name__", name_of(metric) * isinstance(metric, PooledMetric)): metric
            for metric in metrics
        }
        if len(named) < len(metrics) or not all(map(str.isidentifier, named)):
            raise SettingsError("Each metric needs a name of its own. Pass a dict {name: function}.")
        return named

    @model_validator(mode="after")
    def _parts_fit(self) -> Self:
        if self.model is None and self.task is None:
            raise SettingsError("Experiment needs a value for 'model', or a task that has one.")
        population = self._population()
        cohort = self.sampler.cohort_size(len(population.client_ids))
        if why := not self.aggregator.linear and self.aggregator.objection(
            min(cohort, int((population.sizes > 0).sum()))
        ):
            raise SettingsError(f"{why}, even if all of a round's clients answer. Raise the cohort, or ask less of it.")
        victims = self.attack.victims if self.attack else ()
        for client in [*((self.attack and self.attack.ids) or ()), *victims]:
            try:
                population.size(client)
            except DataError as error:
                raise SettingsError(f"The attack names a client that the data lacks. {error}") from None
        for client in set(self.attackers()).intersection(victims):
            raise SettingsError(f"The attack's victim {client!r} is itself an attacker. Choose another.")
        self._trusted()
        if self.compressor:
            refuse_unsound(self.compressor, self.aggregator, self.server)
        if self.privacy:
            refuse_voided_privacy(self.sampler, self.aggregator, self.compressor, population)
        for split in set(self._evaluated()) - self._splits.keys():
            raise SettingsError(
                f"There is no {split} data to evaluate on. Add it, or choose from: {', '.join(self._splits)}."
            )
        if "loss" in self.metrics:
            raise SettingsError("The metric name 'loss' is taken by the experiment's loss. Choose another.")
        return self


def _given(options: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not None}
