"""What an experiment is: its settings, checked together, and the data that follows from them."""

import functools
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Self

import numpy as np
from pydantic import AfterValidator, InstanceOf, PrivateAttr, ValidationInfo, field_validator, model_validator
from torch import Tensor, nn

from covey import aggregate, optim, sample
from covey import client as client_rules
from covey import metrics as known_metrics
from covey.core import Attack, ClientRule, Compressor, Key, PooledMetric, Privacy, Record
from covey.core.aggregation import Aggregator
from covey.core.part import Count, Function, Natural, OneOrSeveral, promised
from covey.core.references import bind, loss_named, name_of, resolve
from covey.core.server import Sampler, ServerOptimizer, Timing
from covey.core.types import ClientId, Metric
from covey.data import FederatedData
from covey.data.clients import Drawn, Stream, as_federated
from covey.data.layers import is_public
from covey.data.sites import Sites
from covey.engine.evaluation import Evaluation
from covey.engine.sharding import has_training_clients
from covey.engine.trust import SERVER
from covey.errors import DataError, SettingsError, listed, suggest
from covey.experiment.compatibility import check_compressor, check_privacy, check_secure_sum, check_timing
from covey.runs.run import Run
from covey.runs.saved import SavedModel
from covey.tasks import Task

logger = logging.getLogger("covey")

_HELD_OUT: tuple[str, ...] = ("validation", "test")
_METRIC_PREFIXES = ("train", "validation", "test", "client", "data", "trusted", "attack", "bytes", "ideal")


def _hint_at_eval_sets(split: str, clients: Mapping[Any, Any], train: FederatedData | None) -> None:
    hint = f"To get metrics for each entry, pass them as eval_sets={{...}} in place of {split}."
    if any(isinstance(entry, FederatedData) for entry in clients.values()):
        raise SettingsError(
            f"A dict as {split} maps each client to its examples, but this one holds whole sets. {hint}"
        )
    if len(clients) > 1 and train and all(isinstance(name, str) and name not in train.client_ids for name in clients):
        logger.warning(
            "%s has the %s, whose examples are pooled. %s If they are clients, use data.from_clients.",
            *(split, listed("client", clients), hint),
        )


def _metric(given: Any) -> Metric | PooledMetric:
    """Takes a metric, its class or its name, or a table of its `kind` and its settings."""
    if isinstance(given, Mapping) and "kind" in given:
        named = _metric(given["kind"])
        options = {name: value for name, value in given.items() if name != "kind"}
        return named.replace(**options) if isinstance(named, PooledMetric) else bind(named, options, positional=2)
    if isinstance(given, str) and ":" not in given:
        known = {name.lower(): getattr(known_metrics, name) for name in known_metrics.__all__}
        if (spelt := given.lower().replace("-", "")) not in known:
            raise SettingsError(
                f"Covey has no metric {given!r}. {suggest(spelt, known)} Name your own as 'module:function'."
            )
        given = known[spelt]
    metric = resolve(given) if isinstance(given, str) else given
    metric = metric() if isinstance(metric, type) and issubclass(metric, PooledMetric) else metric
    if not (callable(metric) or isinstance(metric, PooledMetric)):
        raise ValueError("should be a function or a PooledMetric")
    return metric


class ExperimentSettings(Record):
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
    eval_sets: dict[str, FederatedData] = {}  # noqa: RUF012 (pydantic copies defaults)
    """Further data to evaluate on. Each gives `<name>_loss`, `<name>_accuracy` and so on."""
    sampler: InstanceOf[Sampler] = sample.All()
    client: InstanceOf[ClientRule]
    aggregator: InstanceOf[Aggregator] = aggregate.Mean()
    server: InstanceOf[ServerOptimizer] = optim.SGD()
    compressor: InstanceOf[Compressor] | None = None
    attack: InstanceOf[Attack] | None = None
    privacy: InstanceOf[Privacy] | None = None
    timing: InstanceOf[Timing] | None = None
    """By default rounds are synchronous, and there is no clock."""
    metrics: dict[str, Annotated[Any, AfterValidator(_metric)]] = {}  # noqa: RUF012 (pydantic copies defaults)
    """`(output, target) -> one value per example`, by name. A classifier gets `accuracy` as well."""
    evaluation: Evaluation = Evaluation()
    weights: Path | InstanceOf[SavedModel] | dict[str, Tensor] | None = None
    """Where training starts: a run, its folder, a module, a safetensors file or a state dict. A run's model brings its
    preprocessing, held-out rows, clients' local tensors and spent privacy with it."""
    reinitialize: Annotated[tuple[str, ...], OneOrSeveral] = ()
    """Patterns of the tensors that are not taken from `weights`, such as a head for other classes."""
    local: Annotated[tuple[str, ...], OneOrSeveral] = ()
    """Patterns of the tensors that stay with their client."""
    frozen: Annotated[tuple[str, ...], OneOrSeveral] = ()
    """Patterns of the tensors that never change, besides the parameters that need no gradient."""
    trained: Annotated[tuple[str, ...], OneOrSeveral] = ()
    """Patterns of the tensors that training changes although they need no gradient, where a trial does not show it."""

    pooled: Count | None = None
    """Train on this many examples of the pooled data in each round, and not on clients. `centralized` sets it."""
    alone: bool = False
    """Each client keeps all that it trains, and sends nothing. `local_only` sets it."""

    _source: dict[str, Any] | None = PrivateAttr(None)

    def attackers(self) -> list[ClientId]:
        """Returns the attackers of the simulated attack."""
        key = Key(self.seed).fold("attackers")
        return self.attack.choose(self._population().client_ids, key) if self.attack else []

    def _changed(self, **changes: Any) -> Self:
        """Like `replace`, but the copy remembers the experiment file that this came from."""
        changed = self.replace(**changes)
        changed._source = self._source
        return changed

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
            rows = Key(self.seed).fold("trusted").rng().choice(total, examples, replace=False)
            return Drawn(source, SERVER, np.sort(rows))
        return Drawn(source, SERVER)

    @functools.cached_property
    def _task(self) -> Task | None:
        """The task, with what it takes from the training data."""
        if not (self.task and self.task.unstated):
            return self.task
        setting = f"task.{self.task.unstated[0]}"
        if isinstance(self.data, Sites):
            raise SettingsError(
                f"No party sees all the data, so the plan must state {setting}. "
                "`covey plan FILE` fills that in from a sample, and `covey stats` from the sites."
            )
        if self.privacy and not is_public(self.data):
            raise SettingsError(f"Under privacy nothing may be read off the private data. State {setting}.")
        return self.task.fitted(self.data)

    @functools.cached_property
    def _splits(self) -> dict[str, FederatedData]:
        splits: dict[str, FederatedData] = {"train": self.data}
        splits |= {split: data for split in _HELD_OUT if (data := getattr(self, split)) is not None}
        splits |= self.eval_sets
        if not self._task:
            return splits
        for split, data in splits.items():
            prepare = functools.partial(self._task.prepare, training=split == "train")
            splits[split] = data.changed(prepare) if isinstance(data, Sites) else prepare(data)
        return splits

    def _evaluated(self) -> tuple[str, ...]:
        held_out = tuple(split for split in self._splits if split != "train")
        return held_out if self.evaluation.on is None else tuple(dict.fromkeys(self.evaluation.on))

    @field_validator("data", "validation", "test", mode="before")
    @classmethod
    def _federated(cls, data: Any, info: ValidationInfo) -> Any:
        if info.field_name == "data" and not isinstance(data, FederatedData | Mapping):
            raise SettingsError(
                f"data needs clients, but is a {type(data).__name__}. "
                "Cut it with data.partition(dataset, data.IID(clients=10)), or use data.from_clients."
            )
        if info.field_name != "data" and isinstance(data, Mapping):
            _hint_at_eval_sets(str(info.field_name), data, info.data.get("data"))
        return None if data is None else as_federated(data).seeded(info.data.get("seed", 0))

    @field_validator("eval_sets", mode="before")
    @classmethod
    def _named_sets(cls, sets: Any, info: ValidationInfo) -> Any:
        if not isinstance(sets, Mapping):
            raise SettingsError("eval_sets should be a dict {name: data}.")
        for name in sets:
            taken = (*_METRIC_PREFIXES, *(other for other in sets if other != name))
            if not str(name).isidentifier() or any(f"{name}_".startswith(f"{other}_") for other in taken):
                raise SettingsError(
                    f"An evaluation set cannot be called {name!r}, as its metrics are named after it. Choose an "
                    f"identifier that begins with no other set's name, nor with {', '.join(_METRIC_PREFIXES)}."
                )
        if sets and isinstance(info.data.get("data"), Sites):
            raise SettingsError(
                "A federation has no eval_sets. Evaluate its finished run on them, with `covey evaluate`."
            )
        return {name: as_federated(data).seeded(info.data.get("seed", 0)) for name, data in sets.items()}

    @field_validator("client", "aggregator", mode="before")
    @classmethod
    def _from_function(cls, part: Any, info: ValidationInfo) -> Any:
        if isinstance(part, aggregate.Preaggregator):
            raise SettingsError(f"{name_of(part)} goes in front of a rule, as in aggregate.Median(before=...).")
        custom = client_rules.Custom if info.field_name == "client" else aggregate.Custom
        return custom(function=part) if callable(part) and not isinstance(part, Record | type) else part

    @field_validator("weights", mode="before")
    @classmethod
    def _as_saved_model(cls, weights: Any) -> Any:
        module = weights.model if isinstance(weights, Run) else weights
        return SavedModel.of_module(module) if isinstance(module, nn.Module) else weights

    @field_validator("attack", mode="before")
    @classmethod
    def _names_attackers(cls, attack: Any) -> Any:
        if callable(attack) and not isinstance(attack, Record | type):
            raise SettingsError("An attack must say who is faulty. Use attack.Custom(function=..., count=...).")
        return attack

    @field_validator("loss", mode="before")
    @classmethod
    def _by_name(cls, loss: Any) -> Any:
        loss = loss_named(loss) if isinstance(loss, str) else loss
        return loss() if isinstance(loss, type) and issubclass(loss, nn.Module) else loss

    @field_validator("metrics", mode="before")
    @classmethod
    def _named(cls, metrics: Any) -> Any:
        if not isinstance(metrics, list | tuple):
            return metrics
        metrics = [_metric(metric) if isinstance(metric, str | type) else metric for metric in metrics]
        named = {
            name_of(metric) if isinstance(metric, PooledMetric) else getattr(metric, "__name__", ""): metric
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
        if self.timing:
            check_timing(
                self.timing, self.client, self.privacy, self.aggregator, is_baseline=bool(self.alone or self.pooled)
            )
            self.timing.check(population.client_ids, cohort, is_simulated=not isinstance(population, Sites))
            cohort = self.timing.updates(cohort)
        senders = cohort if isinstance(population, Sites) else min(cohort, int((population.sizes > 0).sum()))
        if isinstance(self.aggregator, aggregate.SecureMean):
            check_secure_sum(self.aggregator, cohort, self.compressor, self.attack)
            if self.evaluation.examples and isinstance(self.data, Sites):
                raise SettingsError(
                    "With evaluation.examples the aggregator would choose each site's rows, and could single one out "
                    "of a secure sum. Leave it out."
                )
        if not promised(self.aggregator, "linear") and (why := self.aggregator.objection(senders)):
            setting = (self.timing or Timing).updates_setting
            raise SettingsError(f"{why}, even if all of a round's clients answer. Raise {setting} or lower f.")
        if self.attack:
            self._check_named_clients(self.attack, population)
        self._trusted()  # raises if the rule has no trusted data
        if self.compressor:
            check_compressor(self.compressor, self.aggregator, self.server)
        if self.privacy:
            check_privacy(self.privacy, self.sampler, self.aggregator, self.compressor, population)
        if absent := [split for split in self._evaluated() if split not in self._splits]:
            raise SettingsError(
                f"There is no {absent[0]} data to evaluate on. Add it, or choose from: {', '.join(self._splits)}."
            )
        if self.privacy and (unknown := set(self.privacy.public) - {*_HELD_OUT, *self.eval_sets}):
            raise SettingsError(
                f"privacy.public names {min(unknown)!r}. Only validation, test and eval_sets can be public."
            )
        if taken := self.metrics.keys() & {"loss", "examples"}:
            raise SettingsError(
                f"The metric name {min(taken)!r} is taken by the experiment's {min(taken)}. Choose another."
            )
        if self.reinitialize and self.weights is None:
            raise SettingsError("reinitialize says what not to take from saved weights. Give weights, or leave it out.")
        self._check_personal_models()
        return self

    def _check_personal_models(self) -> None:
        needs_server = self.compressor or self.attack or self.privacy or self.pooled or self.client.personal
        needs_server = needs_server or isinstance(self.aggregator, aggregate.SecureMean)
        if self.alone and (needs_server or not promised(self.aggregator, "linear") or self.client.client_vectors):
            raise SettingsError(
                "Clients that train alone send nothing, so there is nothing to compress, attack, protect or aggregate. "
                "Call local_only() last, which takes such parts out."
            )
        has_clients = (has_training_clients(self._splits, split) for split in self._evaluated())
        if self.evaluation.fine_tune and not isinstance(self.data, Sites) and not any(has_clients):
            raise SettingsError(
                "fine_tune trains on a client's training data, and no evaluated client has any. Hold out examples of "
                "each client, with test = 0.2 in [data] or data.hold_out."
            )

    def _check_named_clients(self, attack: Attack, population: FederatedData) -> None:
        for client in (*(attack.ids or ()), *attack.victims):
            try:
                population.size(client)
            except DataError as error:
                raise SettingsError(f"The attack names a client that the data lacks. {error}") from None
        if both := set(self.attackers()).intersection(attack.victims):
            raise SettingsError(f"The attack's victim {both.pop()!r} is itself an attacker. Choose another.")
