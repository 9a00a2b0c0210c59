"""What an experiment is: its settings, checked together, and the model and job that follow from them."""

import functools
import math
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Annotated, Any, Self

import numpy as np
import torch.nn.functional as F
from pydantic import AfterValidator, InstanceOf, PrivateAttr, ValidationInfo, field_validator, model_validator
from torch import Tensor, nn

from covey import aggregate, optim, sample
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
from covey.data.sites import Sites, is_elsewhere
from covey.data.views import Stream
from covey.engine.blueprint import draft
from covey.engine.evaluation import Evaluation
from covey.engine.job import Job, extras
from covey.engine.preflight import first_batch, preflight
from covey.engine.trust import SERVER
from covey.errors import DataError, SettingsError
from covey.pairings import refuse_unprotected, refuse_unsound, refuse_voided_privacy, warn_of_sparsity
from covey.preparation import Prepared
from covey.rounds import Server
from covey.runtime.threads import limited_threads
from covey.tasks import Task


def _metric(given: Any) -> Metric | PooledMetric:
    found = resolve(given) if isinstance(given, str) else given
    found = found() if isinstance(found, type) and issubclass(found, PooledMetric) else found
    if not (callable(found) or isinstance(found, PooledMetric)):
        raise ValueError("should be a function or a PooledMetric")
    return found


class Definition(Record):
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

    def attackers(self) -> list[ClientId]:
        """The faulty clients of the simulated attack."""
        return (
            self.attack.choose(self._population().client_ids, Key(self.seed).fold("attackers")) if self.attack else []
        )

    def _prepare(self) -> Prepared:
        with limited_threads(1):  # some initialisers' bits depend on the thread count
            is_at_hand = not is_elsewhere(self.data)
            inputs, targets = first_batch("train", self._splits["train"]) if is_at_hand else (None, None)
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
            job, first_loss = preflight(job, weights, self._evaluated(), trusted) if is_at_hand else (job, None)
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
        if not isinstance(rule, aggregate.TrustingRule) or getattr(self.data, "site", None) is not None:
            return None
        at_hand = {split: data.held if isinstance(data, Sites) else data for split, data in self._splits.items()}
        source = rule.source({split: data for split, data in at_hand.items() if data}).seeded(self.seed)
        if examples := rule.drawn(total := int(source.sizes.sum())):
            return Drawn(
                source, SERVER, np.sort(Key(self.seed).fold("trusted").rng().choice(total, examples, replace=False))
            )
        return Drawn(source, SERVER)

    def _server(self, channel: Channel | None = None) -> Server:
        return Server(self.sampler, self.aggregator, self.server, self.client, self.privacy, channel)

    @functools.cached_property
    def _splits(self) -> dict[Split, FederatedData]:
        named: dict[Split, FederatedData | None] = {
            "train": self.data,
            "validation": self.validation,
            "test": self.test,
        }
        splits = {split: data for split, data in named.items() if data is not None}
        for split, data in splits.items() if self.task else ():
            assert self.task
            prepare = functools.partial(self.task.prepare, training=split == "train")
            splits[split] = data.changed(prepare) if isinstance(data, Sites) else prepare(data)
        return splits

    def _evaluated(self) -> tuple[Split, ...]:
        held_out = tuple(split for split in self._splits if split != "train")
        return held_out if self.evaluation.on is None else tuple(dict.fromkeys(self.evaluation.on))

    def _sizes_from_data(self) -> dict[str, Any]:
        """The settings that would spare a standard model its look at the data."""
        model = self._pieces()[0]
        if not isinstance(model, Architecture) or model.is_sized:
            return {}
        sized = dict(self._sized(model, *first_batch("train", self._splits["train"])))
        if self.model is None:
            return {"task.outputs": sized["outputs"]}
        return {f"model.{name}": own for name, own in sized.items() if own != getattr(model, name)}

    def _sized(self, model: Architecture, inputs: Any, targets: Any) -> Architecture:
        if model.is_sized:
            return model
        if isinstance(self.data, Sites):
            raise SettingsError(
                f"The aggregator has no data to take {name_of(model)}'s sizes from, so the plan must state them. "
                "`covey plan FILE` prints the file with that filled in."
            )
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
        senders = cohort if isinstance(population, Sites) else min(cohort, int((population.sizes > 0).sum()))
        if why := not self.aggregator.linear and self.aggregator.objection(senders):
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
