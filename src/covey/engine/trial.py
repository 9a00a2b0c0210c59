"""Two clients on which faster ways of training are tried before round 1."""

import warnings
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from covey.core import DELTA, Batch, Schedule, Weights
from covey.core.tree import leaves, map_leaves
from covey.engine.job import Job
from covey.engine.objective import Objective
from covey.engine.replica import Replica
from covey.engine.sequential import Sequential, blamed_on
from covey.engine.trainee import Trainee

_WIDTH = 8


def probe_pair(job: Job, objective: Objective) -> list[Trainee]:
    """The two largest clients, with one key and the same few small batch lengths."""
    data, schedule = job.population, job.rule.schedule
    largest = int(data.sizes.argmax())
    others = np.delete(data.sizes, largest)
    second = int(others.argmax()) if others.any() else None
    positions = [largest, largest if second is None else second + (second >= largest)]
    width = min(schedule.batch_size or _WIDTH, _WIDTH, int(data.sizes[positions[1]]))
    # A lone example takes other paths, through torch too. It is tried only if some client will have one.
    has_lone_example = schedule.batch_size and (data.sizes % schedule.batch_size == 1).any()
    lengths = [width] if schedule.steps == 1 else [width, width, *[1] * bool(has_lone_example)]

    def trainee(turn: int, position: int) -> Trainee:
        client = data.client_ids[position]
        draws = (
            job.trainee(client, 3 * turn + step, objective, schedule=Schedule(length, steps=1))
            for step, length in enumerate(lengths)
        )
        with blamed_on(client, "Reading"):
            batches = [batch for draw in draws for batch in draw.batches()]
        return Trainee(client, 0, data.size(client), job.key, lengths, lambda: _copy(batches))

    return [trainee(turn, position) for turn, position in enumerate(positions)]


def _copy(batches: list[Batch]) -> Any:
    """A model may change its inputs in place."""
    return map_leaves(lambda leaf: leaf.clone() if isinstance(leaf, Tensor) else leaf, batches)


def with_channels_last(job: Job, plain: Sequential, weights: Weights, trainee: Trainee) -> Sequential | None:
    """Convolutions are faster with channels last in memory, but code that calls `view` on the result fails."""
    if job.rule.descent is None or not any(isinstance(layer, nn.Conv2d) for layer in plain.replica.module.modules()):
        return None
    candidate = replace(plain, replica=Replica(job.blueprint, channels_last=True))

    def results(engine: Sequential) -> list[Tensor]:
        trainee.key.fold("globals").seed_globals()
        before = torch.get_rng_state()
        delta = engine.train(trainee, weights)[0].tensors[DELTA]
        is_comparable = torch.get_rng_state().equal(before)  # dropout's masks follow the layout
        engine.replica.reset(weights)
        doubled = map_leaves(lambda leaf: torch.cat([leaf, leaf]), next(iter(trainee.batches()))[0])
        with torch.no_grad():
            outputs = leaves(engine.objective.forward(engine.replica.module.eval(), doubled))
        return [*outputs, *[delta] * is_comparable]

    try:
        with warnings.catch_warnings(action="ignore"):
            pairs = zip(results(candidate), results(plain), strict=True)
            return candidate if all((one - other).norm() <= 1e-2 * other.norm() for one, other in pairs) else None
    except Exception:  # the usual layout stays, and a real fault shows in round 1
        return None
