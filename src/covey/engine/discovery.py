"""Trains a little before round 1, to see which of the model's tensors training really changes."""

import logging
from types import CodeType, FunctionType

import torch
from torch import Tensor

from covey.core import Role, Schedule, Slot, Weights
from covey.core.part import promised
from covey.core.randomness import forked_globals
from covey.core.references import reachable
from covey.engine.blame import suppress_unless_out_of_memory
from covey.engine.job import ClientTask, Job
from covey.engine.replica import Replica
from covey.engine.sequential import Sequential
from covey.engine.trial import largest_clients
from covey.errors import listed

logger = logging.getLogger("covey")

_ROUNDS = (1, 2, 3, 10**6)
"""The rounds in which a training function is tried. Most that unfreeze a layer do so from some round on."""


def changed_by_training(job: Job, replica: Replica, weights: Weights) -> dict[Slot, Tensor]:
    """Returns the frozen tensors that training changes and the buffers that it resizes, each with its new value.

    A quantiser's ranges start at infinity, and a moving average or a head to be thawed needs no gradient at first.
    All look like constants until they are trained.
    """
    layout, objective, changed = job.model_spec.layout, job.objective(), dict[Slot, Tensor]()
    if not (layout[Role.FROZEN] or layout[Role.AVERAGED]):
        return changed
    [client, *_] = largest_clients(job.population)
    thaws = bool(layout[Role.FROZEN]) and not promised(job.rule, "sgd_settings") and _sets_requires_grad(job.rule)
    for round in _ROUNDS if thaws else (1,):
        [task] = job.client_tasks({client: None}, round, objective, Schedule(4, steps=1))
        replica.reset(weights)
        with suppress_unless_out_of_memory(), forked_globals(task.key), torch.enable_grad():  # a fault shows later
            if thaws:
                Sequential(
                    replica, objective, job.rule.in_round(round), broadcast=job.rule.init(weights.trained)
                ).train(task, weights)
            else:
                objective.forward(replica.module, next(iter(task.batches()))[0])
        changed |= {slot: replica.current(slot).detach().clone() for slot in replica.unsent_changes(thorough=True)}
        replica.invalidate_frozen()
    return changed


def _sets_requires_grad(rule: object) -> bool:
    """Whether the rule's code may unfreeze a tensor. No other rule is tried, as it may count or log its calls."""
    pending: list[CodeType] = [
        item.__code__ for item in reachable((rule, type(rule).__dict__.get("train"))) if isinstance(item, FunctionType)
    ]
    for code in pending:
        if any("requires_grad" in name or "freeze" in name for name in code.co_names):
            return True
        pending += [inner for inner in code.co_consts if isinstance(inner, CodeType)]
    return False


def warn_of_missing_gradients(job: Job, engine: Sequential, weights: Weights, task: ClientTask) -> None:
    """Names the trained tensors that the loss does not reach, since they would never learn."""
    replica, objective, layout = engine.replica, engine.objective, job.model_spec.layout
    if not job.rule.uses_loss or getattr(job.rule, "penalty", None):
        return
    replica.reset(weights)
    idle = [slot for slot in layout.stepped if slot.requires_grad]
    with suppress_unless_out_of_memory(), replica.generators.following(task.key):  # a fault shows in round 1
        for inputs, targets in task.batches():
            objective.loss(objective.forward(replica.module, inputs), targets).value.backward()
            idle = [slot for slot in idle if replica.tensors[slot].grad is None]
            replica.module.zero_grad()
        if idle:
            logger.warning(
                "The trained %s got no gradient from a few batches. If that is meant, list it under frozen=. Otherwise "
                "look for a detach or no_grad, or a reentrant checkpoint whose inputs need no gradient.",
                listed("tensor", [slot.name for slot in idle]),
            )
