"""Checks before round 1 that a model can be trained by DP-SGD, and finds the fastest way that gives its gradients."""

from collections.abc import Set
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn.modules.batchnorm import _BatchNorm

from covey.core import Batch, ClientId, Key, Schedule, Slot, Weights
from covey.core.randomness import forked_globals, torch_draws
from covey.core.tree import checksum, cloned, map_leaves
from covey.engine.blame import suppress_unless_out_of_memory
from covey.engine.job import Job, NoiseGrant
from covey.engine.per_example.gradients import ClippedGradients
from covey.engine.per_example.training import privately
from covey.engine.replica import Replica
from covey.engine.sequential import Sequential
from covey.engine.stacked.obstacles import Unfactorable
from covey.engine.trial import first_readable, largest_clients
from covey.errors import SettingsError, listed


def probe_per_example(job: Job, replica: Replica, weights: Weights) -> Job:
    """Returns the job with `vectorized` set. The gradients that these trials compute are discarded."""
    replica.reset(weights)
    if any(isinstance(layer, _BatchNorm) and layer.training for layer in replica.module.modules()):
        raise SettingsError(
            "BatchNorm mixes a batch's examples, so no example has a gradient of its own to clip. Use GroupNorm, or "
            "list a pretrained model's statistics under frozen."
        )
    objective = job.objective()

    def first_example(client: ClientId) -> Batch:
        [task] = job.client_tasks({client: None}, 1, objective, Schedule(1, steps=1))
        return task, next(iter(task.batches()))

    with forked_globals(job.key.fold("probe")), torch.enable_grad():
        task, example = first_readable(first_example, largest_clients(job.population))
        _refuse_changes(replica, weights, job, example)
        job = replace(
            job,
            vectorized=_factorable_tensors(job, replica, weights, example) if job.conventions.has_dense_rows else None,
        )
        engine = Sequential(replica, objective, job.rule.in_round(1), broadcast=job.rule.init(weights.trained))
        one_step = replace(task, lengths=job.rule.schedule.lengths(task.size)[: job.rule.schedule.accumulation])
        privately(engine, job, one_step, NoiseGrant(Key(0), 0.0)).train(one_step, weights)
    return job


def _refuse_changes(replica: Replica, weights: Weights, job: Job, example: Batch) -> None:
    """Raises if the forward pass writes to the model, since that would bypass the clipping and the noise."""
    replica.reset(weights)
    before = {slot: checksum(replica.current(slot).detach()) for slot in replica.layout.stepped}
    job.objective().forward(replica.module, cloned(example[0]))
    renormed = (name for name, layer in replica.module.named_modules() if getattr(layer, "max_norm", None))
    changed = [f"{name}.weight" for name in renormed] or [
        slot.name for slot in before if checksum(replica.current(slot).detach()) != before[slot]
    ]
    if not changed and (attribute := replica.attributes.changed()):
        changed = [attribute]
    if changed:
        raise SettingsError(
            f"The forward pass changes the model's {listed('value', changed)}, which would carry examples past the "
            "clipping and the noise. Use a model that changes only by its gradients."
        )


def _factorable_tensors(job: Job, replica: Replica, weights: Weights, example: Batch) -> Set[str] | None:
    """Returns the tensors that stay factored under vmap, or None if vmap fails or differs from a plain backward pass.

    It compares at perturbed weights, so that no zero hides a branch, and with dropout off, whose masks would differ.
    """
    noise = 0.01 * torch.randn(weights.trained.shape, dtype=weights.trained.dtype)
    replica.reset(Weights(weights.trained + noise, weights.buffers))
    pair = map_leaves(lambda leaf: torch.cat([leaf, leaf]), example)
    names = {slot.name for slot in replica.layout.stepped if len(slot.shape) == 2}

    def totals(factored: Set[str] | None) -> Tensor:
        sums: dict[Slot, Tensor] = {
            slot: torch.zeros(slot.shape, dtype=weights.trained.dtype) for slot in replica.layout.stepped
        }
        gradients = ClippedGradients(replica, job.objective(), 1e-6, factored)
        gradients.add_one(cloned(example), sums) if factored is None else gradients.add_together(cloned(pair), 2, sums)
        return torch.cat([each.flatten() for each in sums.values()]) / (1 if factored is None else 2)

    modes, is_same = {layer: layer.training for layer in replica.module.modules()}, False
    with suppress_unless_out_of_memory():
        while True:
            try:
                draws = torch_draws()
                actual = totals(names)
                break
            except Unfactorable as error:
                names.remove(error.slot.name)
        if not torch_draws().equal(draws):
            replica.module.eval()
            actual = totals(names)
        expected = totals(None)
        is_same = bool(torch.dist(actual, expected) <= 1e-3 * expected.norm())
    for layer, mode in modes.items():
        layer.training = mode
    return names if is_same else None
