"""Builds an experiment's model and parts from its settings, and checks them together before round 1."""

import functools
import logging
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from covey.aggregate import Mean, SecureMean
from covey.core import Architecture, CentralPrivacy, Key, Layout, Role, Slot, Weights
from covey.core.channel import Channel, CodecChannel
from covey.core.references import name_of
from covey.core.types import Loss
from covey.core.weights import load_weights, read_weights
from covey.data import FederatedData
from covey.data.recipes import following
from covey.data.sites import Sites, is_elsewhere
from covey.engine.blame import needing_memory
from covey.engine.discovery import changed_by_training
from covey.engine.job import Job
from covey.engine.model_spec import ModelSpec, make_model_spec
from covey.engine.per_example.probe import probe_per_example
from covey.engine.preflight import first_batch, measure_conventions, preflight
from covey.engine.replica import Replica
from covey.errors import SettingsError, listed
from covey.experiment.compatibility import check_density, check_job
from covey.experiment.fitting import refuse_private_fitting, sized
from covey.experiment.settings import ExperimentSettings
from covey.privacy import PerExample
from covey.round.private_sum import PrivateSum
from covey.round.server import Server
from covey.runs.folder import MANIFEST, START_OVER, RunFolder
from covey.runs.saved import Lineage, SavedModel, lineage_within, place_of
from covey.runtime.threads import limited_threads
from covey.storage.folders import resolved
from covey.timing.synchronous import Untimed
from covey.trainer.memory import refuse_oversized
from covey.trainer.prepared import Prepared, RunOptions

logger = logging.getLogger("covey")


_Settings = TypeVar("_Settings", bound=ExperimentSettings)


def with_start(settings: _Settings, options: RunOptions) -> _Settings:
    """Returns the settings with the weights that the run starts from. A resumed run has a copy in its folder."""
    parent = options.continue_from and resolved(options.continue_from)
    folder = None if options.out is None else RunFolder(options.out)
    if folder and folder.path in (parent, place_of(settings.weights)) and (parent or options.overwrite):
        raise SettingsError(f"{folder.path} cannot start from itself. Give the new run a folder of its own.")
    if folder and not options.overwrite and MANIFEST in folder.owned() and (manifest := folder.resumable()):
        start = manifest.get("start", {})
        if parent and (str(parent), True) != (start.get("place"), start.get("is_continued")):
            raise SettingsError(f"{folder.path} holds a run that does not continue {parent}. {START_OVER}")
        if start and (start["is_continued"] or start["place"] == str(place_of(settings.weights))):
            tensors, lineage = read_weights(folder.start), Lineage.of(start["lineage"])
            return settings._changed(
                weights=SavedModel(tensors, lineage, None, Path(start["place"]), start["is_continued"])
            )
    if not parent:
        return settings
    if not (RunFolder(parent).read_manifest() and RunFolder(parent).checkpoints.paths()):
        raise SettingsError(
            f"{parent} holds no run with a checkpoint to continue from. Name the folder given to --out."
        )
    return settings._changed(weights=replace(SavedModel.of(parent), is_continued=True))


def prepare(settings: ExperimentSettings, options: RunOptions | None = None) -> Prepared:
    """Builds the model and the parts, and tries them on the data if it is on this machine.

    With `options`, a model that cannot fit their memory is refused as soon as it is built.
    """
    start = SavedModel({}) if settings.weights is None else SavedModel.of(settings.weights)
    if settings.weights is None and isinstance(settings.model, nn.Module):
        start = replace(SavedModel.of_module(settings.model), place=None)
    reinitialize = () if start.is_continued else settings.reinitialize
    start = replace(start, lineage=start.lineage.without_head()) if reinitialize else start
    settings = _with_saved_recipe(settings, start)
    refuse_private_fitting(settings)
    evaluated, has_data = settings._evaluated(), not is_elsewhere(settings.data)
    # Some initialisers' bits depend on the thread count.
    with limited_threads(1), needing_memory("building and trying the model", torch.device("cpu")):
        inputs, targets = first_batch("train", settings._splits["train"]) if has_data else (None, None)
        model, loss, metrics, frozen = _with_task(settings)
        if isinstance(model, Architecture):
            if start.lineage.sizes:
                model = model.sized(tuple(start.lineage.sizes["input_shape"]), start.lineage.sizes["outputs"])
            model = sized(settings, model, inputs, targets)
        key, lineages = Key(settings.seed).fold("model"), list[Lineage]()

        def initialize(module: nn.Module) -> None:
            lineages.append(lineage_within(module))  # the user's function may hand out a run's model
            if settings.task and settings.model is None and (settings.weights is None or reinitialize):
                settings.task.initialize(module)
            if settings.weights is not None:
                left = load_weights(module, start.tensors, reinitialize)
                if left and len(lineages) == 1:
                    logger.warning("%s All else is from the saved weights.", left)
            for slot, tensor in changed.items():
                if slot.of(module).shape != tensor.shape:
                    slot.of(module).resize_(tensor.shape).copy_(tensor)

        def layout_of(module: nn.Module) -> Layout:
            trained = (*settings.trained, *(slot.name for slot in changed))
            return Layout(module, settings.local, frozen, trained, alone=settings.alone)

        def build() -> tuple[Job, Server, Weights]:
            fits = functools.partial(refuse_oversized, options.resources) if options else lambda layout: None
            model_spec, weights = make_model_spec(model, key, inputs, initialize, layout_of, fits)
            for rule in filter(None, (settings.client, settings.evaluation.fine_tune)):
                rule.check(model_spec.layout)
            return *_job_and_server(settings, model_spec, loss, metrics), weights

        changed: dict[Slot, Tensor] = {}
        job, server, weights = build()
        if has_data:
            replica = Replica(job.model_spec)
            job = replace(job, conventions=measure_conventions(job, replica, weights))
            if changed := _tensors_to_average(changed_by_training(job, replica, weights), settings):
                conventions, (job, server, weights) = job.conventions, build()
                job, replica = replace(job, conventions=conventions), Replica(job.model_spec)
        if settings.weights is None and not isinstance(model, nn.Module):
            start = SavedModel({}, lineages[0])
        trusted = settings._trusted()
        check_job(job, settings.aggregator)
        job, first_loss = preflight(job, replica, weights, evaluated, trusted) if has_data else (job, None)
        if has_data and job.per_example:
            job = probe_per_example(job, replica, weights)
    recorded = _recorded_settings(settings, model, loss)
    evaluation, batch_size = settings.evaluation, settings._task and settings._task.evaluation_batch_size
    if batch_size and "batch_size" not in evaluation.model_fields_set:
        evaluation = evaluation.replace(batch_size=batch_size)
    given = {"train": settings.data, "test": settings.test, "validation": settings.validation}
    splits = {split: data for split, data in given.items() if data is not None}
    return Prepared(
        job, weights, server, trusted, evaluation, evaluated, first_loss, recorded, settings._source, start, splits
    )


def _tensors_to_average(changed: dict[Slot, Tensor], settings: ExperimentSettings) -> dict[Slot, Tensor]:
    """Returns the changed tensors that plain FedAvg would average, and names the others."""
    if discarded := [slot.name for slot in changed if not slot.is_checked]:
        logger.warning(
            "Training changes the %s, but each client's changes are discarded: it is frozen, sparse, or not in the "
            "state dict. To keep them, list it under trained= or local=.",
            listed("tensor", discarded),
        )
    if isinstance(settings.data, Sites):  # the aggregator has no data to find them with, so the plan must list them
        return {}
    return {slot: tensor for slot, tensor in changed.items() if slot.is_checked}


def _with_saved_recipe(settings: ExperimentSettings, start: SavedModel) -> ExperimentSettings:
    """Returns the settings with the saved model's preprocessing and held-out rows applied to the data."""
    if not (recipe := start.lineage.recipe):
        return settings
    keeps_clients = start.is_continued or bool(start.lineage.local)
    given = {name: data for name in ("data", "validation", "test") if (data := getattr(settings, name)) is not None}
    followed = {name: following(data, recipe, keeps_clients=keeps_clients) for name, data in given.items()}
    changes: dict[str, Any] = {name: data for name, data in followed.items() if data is not given[name]}
    task, earlier = settings.task, recipe.get("task", {})
    if task and (
        inherited := {name: earlier[name] for name in task.inherited if earlier.get(name) and not getattr(task, name)}
    ):
        changes["task"] = task.replace(**inherited)
    if settings.eval_sets:
        changes["eval_sets"] = {
            name: following(data, recipe, keeps_clients=keeps_clients) for name, data in settings.eval_sets.items()
        }
    return settings._changed(**changes) if changes else settings


def _job_and_server(
    settings: ExperimentSettings, model_spec: ModelSpec, loss: Loss, metrics: dict[str, Any]
) -> tuple[Job, Server]:
    """Puts the parts together. No compressor becomes the plain channel, and central privacy the aggregator."""
    key, aggregator, layout = Key(settings.seed), settings.aggregator, model_spec.layout
    privacy = settings.privacy if isinstance(settings.privacy, CentralPrivacy) else None
    extras = {
        **settings.client.extras(layout.size(Role.TRAINED), layout.dtype(Role.TRAINED)),
        **(privacy or aggregator.client_half).extras,
    }
    weighting = settings.task and settings.task.weighting
    secure = aggregator if isinstance(aggregator, SecureMean) else None
    is_default = aggregator == Mean() or (secure and not secure.weighting)
    if weighting and is_default and not settings.client.needs_exact_sum and not settings.privacy:
        aggregator = aggregator.replace(weighting=weighting)
    channel = Channel(layout, extras)
    if settings.compressor:
        channel = CodecChannel(layout, extras, settings.compressor, key.fold("compressor"))
        cohort = settings.sampler.cohort_size(len(settings._population().client_ids))
        check_density(settings.compressor, aggregator, channel.size, cohort)
    if privacy:
        aggregator = PrivateSum(privacy=privacy, channel=channel)
    server = Server(
        settings.timing or Untimed(), settings.sampler, aggregator, settings.server, settings.client, channel
    )
    attackers = frozenset(settings.attackers())
    job = Job(
        model_spec,
        settings._population(),
        settings._splits,
        settings.client,
        loss,
        metrics,
        key,
        merge=server.is_linear and channel.linear and not attackers and not secure,
        channel=channel,
        client_half=aggregator.client_half,
        attack=settings.attack,
        attackers=attackers,
        weighting=aggregator.weighs_by,
        privacy=privacy,
        per_example=settings.privacy if isinstance(settings.privacy, PerExample) else None,
        fine_tune=settings.evaluation.fine_tune,
        secure=secure,
    )
    return job, server


def _recorded_settings(settings: ExperimentSettings, model: Callable[[], Any], loss: Loss) -> dict[str, Any]:
    """Returns the settings as a run folder records them."""
    recorded = dict(settings) | {"model": name_of(model) if isinstance(model, nn.Module) else model, "loss": loss}
    recorded["task"] = settings._task
    recorded |= {name: _summary(data) for name, data in recorded.items() if isinstance(data, FederatedData)}
    recorded["eval_sets"] = {name: _summary(data) for name, data in settings.eval_sets.items()}
    for name in ("eval_sets", "trained", "reinitialize", "alone", "timing"):  # older runs were stored without these
        if not recorded[name]:
            del recorded[name]
    del recorded["weights"]  # they are known by their fingerprint, so the file may move
    return recorded


def _summary(data: FederatedData) -> dict[str, Any]:
    return data.describe() | {"clients": len(data.client_ids), "examples": int(data.sizes.sum())}


def _with_task(settings: ExperimentSettings) -> tuple[Callable[[], Any], Loss, dict[str, Any], tuple[str, ...]]:
    """Returns the model, the loss, the metrics and the frozen patterns, with what the task supplies."""
    task, model, loss = settings._task, settings.model, settings.loss
    if task is None:
        assert model is not None
        return model, F.cross_entropy if loss is None else loss, settings.metrics, settings.frozen
    model, frozen = (
        (task.model_function, (*task.frozen, *settings.frozen)) if model is None else (model, settings.frozen)
    )
    return model, task.loss if loss is None else loss, {**task.metrics, **settings.metrics}, frozen


def sizes_from_data(settings: ExperimentSettings) -> dict[str, Any]:
    """Returns the settings that state what a standard model or a task would otherwise read from the data."""
    refuse_private_fitting(settings)
    if settings.task and settings.task.unstated:
        return {f"task.{name}": getattr(settings._task, name) for name in settings.task.unstated}
    model = _with_task(settings)[0]
    if not isinstance(model, Architecture) or model.is_sized:
        return {}
    sizes = dict(sized(settings, model, *first_batch("train", settings._splits["train"])))
    if settings.model is None:
        return {"task.outputs": sizes["outputs"]}
    return {f"model.{name}": value for name, value in sizes.items() if value != getattr(model, name)}
