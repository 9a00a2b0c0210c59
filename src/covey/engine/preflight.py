"""Runs one small batch of each split through the model before round 1, so that a mismatch fails early."""

import logging
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from covey.core import ClientId, Key, PoisonContext, PooledMetric, Weights
from covey.core.memory import is_out_of_memory
from covey.core.metrics import IGNORED
from covey.core.randomness import forked_globals
from covey.core.references import users_traceback
from covey.core.tree import cloned, has_dense_rows, leaves, logits_of, outline
from covey.data import FederatedData
from covey.data.sites import Sites
from covey.engine.blame import blamed_on
from covey.engine.evaluation import accuracy, accuracy_in_loss, binary_accuracy, metric_values
from covey.engine.job import Job
from covey.engine.losses import LossWatch, Outputs, outputs_of
from covey.engine.objective import Conventions, as_pair, returned_loss
from covey.engine.replica import Replica
from covey.engine.trial import first_readable, largest_clients
from covey.errors import CoveyError, DataError, SettingsError, listed

logger = logging.getLogger("covey")

_KEY = Key(0).fold("preflight")


def first_batch(split: str, data: FederatedData) -> tuple[Any, Any]:
    """Returns a few examples of the largest readable client."""
    return _first_batches(split, data, lambda size: [range(min(4, size))])[0]


def _first_batches(split: str, data: FederatedData, choose: Callable[[int], list[range]]) -> list[tuple[Any, Any]]:
    if not data.sizes.any():
        raise DataError(f"The {split} data has no examples.")

    def read(client: ClientId) -> list[tuple[Any, Any]]:
        with forked_globals(_KEY), blamed_on(client, f"Reading {split} data of"):
            return [as_pair(data.read(client, np.array(rows), _KEY)) for rows in choose(data.size(client))]

    return first_readable(read, largest_clients(data))


@torch.no_grad()
def measure_conventions(job: Job, replica: Replica, weights: Weights) -> Conventions:
    """Compares a small batch with its halves, to see what grows with the examples: a list of inputs, or the loss."""
    spans: list[range] = []

    def halves(size: int) -> list[range]:
        count = min(4, size)
        spans[:] = [range(count), *([range(count // 2), range(count // 2, count)] if count > 1 else [])]
        return spans

    split = next((name for name, data in job.splits.items() if data.sizes.max() > 1), "train")
    batches = _first_batches(split, job.splits[split], halves)
    stated = getattr(job.loss, "keywords", {}).get("ignore_index", getattr(job.loss, "ignore_index", IGNORED))
    conventions = Conventions(
        ignored=stated,
        lists_inputs=len({len(inputs) for inputs, _ in batches if isinstance(inputs, list | tuple)}) > 1,
        has_dense_rows=all(map(has_dense_rows, batches, map(len, spans))),
    )
    replica.reset(weights)
    replica.module.eval()

    def watched(conventions: Conventions) -> list[tuple[Tensor, LossWatch, Outputs]]:
        objective = replace(job, conventions=conventions).objective()
        losses = []
        with forked_globals(_KEY), replica.generators.following(_KEY):
            for inputs, targets in map(objective.prepare, cloned(batches)):
                value, watch = objective.watched_loss(output := objective.forward(replica.module, inputs), targets)
                losses.append((value, watch, outputs_of(output, targets, watch)))
        return losses

    try:
        if job.loss is F.cross_entropy and isinstance(batches[0][0], Mapping) and "labels" in batches[0][0]:
            objective = job.objective()
            with forked_globals(_KEY), replica.generators.following(_KEY):
                output = objective.forward(replica.module, objective.prepare(cloned(batches[0]))[0])
            conventions = replace(conventions, returns_loss=returned_loss(output) is not None)
        losses = watched(conventions)
        if losses[0][1].divisor is None and not losses[0][1].sums:
            inside = watched(candidate := replace(conventions, loss_in_model=True))
            losses, conventions = (inside, candidate) if inside[0][1].classifications else (losses, conventions)
    except Exception as error:  # a training function may call the model differently, and any other fault shows later
        if is_out_of_memory(error):
            raise
        return conventions
    (whole, *parts), watch = [float(value) for value, *_ in losses], losses[0][1]
    adds_up = bool(parts) and abs(whole) > max(map(abs, parts)) and math.isclose(whole, sum(parts), rel_tol=0.05)
    return replace(
        conventions,
        ignored=watch.classifications[0].ignored if watch.classifications else stated,
        loss_is_sum=any(losses[0][0] is total for total in watch.sums) or (adds_up and not watch.has_mean),
        outputs=losses[0][2],
    )


@torch.no_grad()
def preflight(
    job: Job, replica: Replica, weights: Weights, evaluated: Sequence[str], trusted: FederatedData | None
) -> tuple[Job, float | None]:
    """Returns the job, with classes and accuracy added for a classifier, and the loss of one training batch."""
    objective, ignored = job.objective(), job.conventions.ignored

    def outputs(split: str, data: FederatedData) -> tuple[Any, Any, float]:
        inputs, targets = objective.prepare(first_batch(split, data))
        with _explained(f"The model cannot take the {split} inputs, {outline(inputs)}. Check their shape and type."):
            output = objective.forward(replica.module, inputs)
        with _explained(f"The loss cannot take the model's output and the {split} targets."):
            value = objective.loss(output, targets).value.item()
        if objective.is_plain_cross_entropy and _scores_its_own_tokens(inputs, output, targets):
            raise SettingsError(
                f"The {split} targets are the model's own input tokens, so plain cross-entropy would teach it to copy "
                "them. To predict the next token, shift the targets by one, or pass labels among the inputs."
            )
        return output, targets, value

    def training_loss() -> float:
        names = replica.module.state_dict().keys()
        output, targets, value = outputs("train", job.splits["train"])
        if created := [name for name in replica.module.state_dict() if name not in names]:
            logger.warning(
                "The forward pass creates the %s, so each client starts it from scratch and none of it is trained or "
                "saved. Create it in __init__.",
                listed("tensor", created),
            )
        if job.weighting == "tokens":
            objective.count_targets(targets)
        with torch.enable_grad():
            uses_outside_tensors = objective.loss(output, targets).value.requires_grad and not any(
                leaf.requires_grad for leaf in leaves(output) if isinstance(leaf, Tensor)
            )
        if uses_outside_tensors:
            raise SettingsError(
                "The loss uses trainable tensors from outside the model. Clients work on copies, so these would "
                "never be trained and a penalty on them would have no effect. For a penalty on the weights, use "
                "LocalSGD(penalty=), weight_decay or a training function. For fixed tensors, such as a teacher's, "
                "call requires_grad_(False)."
            )
        return value

    with forked_globals(_KEY), replica.generators.following(_KEY):
        replica.reset(weights)
        first_loss = training_loss() if job.rule.uses_loss else None
        replica.module.eval()
        if job.attack or isinstance(job.population, Sites):
            with suppress(DataError):  # a training function may call the model differently
                output, targets, _ = outputs("train", job.splits["train"])
                job = replace(job, classes=logits_of(output).shape[1] if _are_class_scores(output, targets) else None)
        if (attack := job.attack) and job.attackers:
            context = PoisonContext(_KEY.generator(), job.classes, ignored)
            with _explained("The attack cannot take the training data."):
                attack.poison(*objective.prepare(first_batch("train", job.splits["train"])), context)
        if trusted:
            outputs("trusted", trusted)
        for split in evaluated:
            output, targets, _ = outputs(split, job.splits[split])
            if _are_class_scores(output, targets):
                job = replace(job, metrics={"accuracy": partial(accuracy, ignored=ignored), **job.metrics})
            elif job.conventions.outputs in ("logits", "probabilities") and _is_one_each(output, targets):
                binary = partial(binary_accuracy, threshold=0.0 if job.conventions.outputs == "logits" else 0.5)
                job = replace(job, metrics={"accuracy": binary, **job.metrics})
            elif (
                not job.conventions.loss_in_model
                and len(objective.watched_loss(output, targets)[1].classifications) == 1
            ):
                job = replace(job, metrics={"accuracy": partial(accuracy_in_loss, loss=job.loss), **job.metrics})
            for name, metric in job.metrics.items():
                with _explained(f"The metric {name!r} cannot take the model's output and the {split} targets."):
                    if isinstance(metric, PooledMetric):
                        metric.figures(metric.counts(output, targets).to_dense().cpu())
                    else:
                        metric_values(name, metric, output, targets)
    return job, first_loss


def _scores_its_own_tokens(inputs: Any, output: Any, targets: Any) -> bool:
    """Whether the targets are unshifted, as `transformers` takes them."""
    tokens = inputs.get("input_ids") if isinstance(inputs, Mapping) else inputs
    if logits_of(output) is output or not (isinstance(tokens, Tensor) and isinstance(targets, Tensor)):
        return False
    if tokens.ndim != 2 or tokens.shape != targets.shape or not (counted := targets != IGNORED).any():
        return False
    return bool((tokens == targets)[counted].all())


def _is_one_each(output: Any, targets: Any) -> bool:
    return isinstance(targets, Tensor) and logits_of(output).numel() == targets.numel() == len(targets)


def _are_class_scores(output: Any, targets: Any) -> bool:
    output = logits_of(output)
    if not (isinstance(output, Tensor) and isinstance(targets, Tensor)) or targets.is_floating_point():
        return False
    return output.ndim > 1 and output.shape[1] > 1 and targets.shape == (len(output), *output.shape[2:])


@contextmanager
def _explained(message: str) -> Iterator[None]:
    try:
        yield
    except CoveyError:
        raise
    except Exception as error:
        if is_out_of_memory(error):
            raise
        raise DataError(f"{message}\n{users_traceback(error)}") from error
