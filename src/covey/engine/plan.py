"""Which engine trains, and in what blocks. The choice reads shapes and a correctness probe, never a clock."""

import dataclasses
import math
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, TypeAlias

import numpy as np
import torch
from torch import Tensor, nn

from covey.core import Batch, ClientId, Role, Schedule, Weights
from covey.core.randomness import forked_globals
from covey.core.tree import leaves, map_leaves
from covey.engine.job import Job
from covey.engine.objective import Objective
from covey.engine.replica import Replica
from covey.engine.sequential import Sequential, blamed_on
from covey.engine.stacked.engine import Survey
from covey.engine.stacked.interception import Unstackable
from covey.engine.stacked.probe import survey
from covey.engine.trainee import Trainee
from covey.errors import SettingsError

EngineName: TypeAlias = Literal["auto", "sequential", "stacked"]

_PROBE_BATCH = 8
_FREE_COPIES = 100_000
"""Past this many unfactored values per client, moving them costs more than stacking saves."""
_FREE_ACTIVATIONS = 250_000
"""Past this many activations in a client's batch, its arithmetic dwarfs the overhead that stacking shares."""


@dataclass(frozen=True, slots=True)
class EnginePlan:
    block: int
    reason: str
    survey: Survey | None = None
    channels_last: bool = False

    @property
    def name(self) -> EngineName:
        return "stacked" if self.survey else "sequential"

    def blocks(self, cohort: Sequence[ClientId], sizes: Sequence[int]) -> list[list[ClientId]]:
        """Largest clients first. A block ends at `block` clients, or once it has its share of the examples."""
        share = sum(sizes) * self.block / max(len(cohort), 1)
        blocks: list[list[ClientId]] = []
        held = 0
        for client, size in sorted(zip(cohort, sizes, strict=True), key=lambda pair: -pair[1]):
            if not blocks or len(blocks[-1]) == self.block or held + size / 2 > share:
                blocks.append([])
                held = 0
            blocks[-1].append(client)
            held += size
        return blocks


def plan_engine(job: Job, weights: Weights, cohort: int, engine: EngineName, block: int | None) -> EnginePlan:
    objective = Objective(job.loss, job.blueprint.layout)
    with forked_globals(job.key.fold("probe")):
        pair = _probe_pair(job, objective)
        reference = Sequential(Replica(job.blueprint), objective, job.rule)
        try:
            found, reason = _choose(job, reference, weights, pair, engine, block or cohort)
        except Unstackable as obstacle:
            if engine == "stacked":
                raise SettingsError(
                    f"The stacked engine cannot run this: {obstacle}. Use engine 'auto' or 'sequential'."
                ) from None
            found, reason = None, f"it cannot be stacked: {obstacle}"
        channels_last = _bears_channels_last(job, reference, weights, pair[0])
    # At least four blocks where the cohort allows, so that there is something to share out.
    usual = min(25, max(2, math.ceil(cohort / 4))) if found else min(4, max(1, cohort // 8))
    return EnginePlan(block or usual, reason, found, channels_last)


def _choose(
    job: Job, reference: Sequential, weights: Weights, pair: list[Trainee], engine: EngineName, most_clients: int
) -> tuple[Survey | None, str]:
    if engine == "sequential":
        return None, "it was asked for"
    if engine == "auto" and most_clients < 2:
        return None, "each block has a single client"
    found = survey(reference, weights, pair, job.merge)
    if found.one_pass:
        return found, "the clients' gradients come from one backward pass per block"
    trained = job.blueprint.layout[Role.TRAINED]
    factored = [slot for slot in trained if slot.name in found.factored]
    saved = sum(slot.size for slot in factored)
    copied = sum(slot.size for slot in trained) - saved
    typical = int(np.median(job.splits["train"].sizes))
    activations = found.example_bytes * max(job.rule.schedule.lengths(typical), default=0) // 4
    if engine == "auto" and copied > _FREE_COPIES + saved:
        return None, f"stacking would be slower, with {copied:,} values per client that cannot be factored"
    if engine == "auto" and activations > _FREE_ACTIVATIONS + 2 * saved:
        return None, "stacking would be slower, as one client's batch already keeps a core busy"
    return found, f"it matched sequential in the probe; {saved:,} of {saved + copied:,} values are factored"


def _probe_pair(job: Job, objective: Objective) -> list[Trainee]:
    """Two clients with up to two small, equal batches each, and the same key."""
    data, schedule = job.splits["train"], job.rule.schedule
    largest = np.argsort(-data.sizes, kind="stable")[:2].tolist()
    positions = largest if len(largest) == 2 and data.sizes[largest[1]] else largest[:1] * 2
    width = min(schedule.batch_size or _PROBE_BATCH, _PROBE_BATCH, int(data.sizes[positions[1]]))
    steps = 1 if schedule.steps == 1 else 2
    pair = []
    for turn, position in enumerate(positions):
        trainee = job.trainee(data.client_ids[position], turn, objective, schedule=Schedule(width, steps=1))
        with blamed_on(trainee.client, "Reading"):
            batches = [batch for _ in range(steps) for batch in trainee.batches]
        pair.append(dataclasses.replace(trainee, key=job.key, lengths=[width] * steps, batches=_Copies(batches)))
    return pair


@dataclass(frozen=True)
class _Copies:
    """The same batches again and again, even for a model that changes its inputs in place."""

    batches: list[Batch]

    def __iter__(self) -> Iterator[Batch]:
        yield from map_leaves(lambda leaf: leaf.clone() if isinstance(leaf, Tensor) else leaf, self.batches)


def _bears_channels_last(job: Job, reference: Sequential, weights: Weights, trainee: Trainee) -> bool:
    """Convolutions are faster with channels last in memory, but code that calls `view` on the result fails."""
    if job.rule.descent is None or not any(
        isinstance(layer, nn.Conv2d) for layer in reference.replica.module.modules()
    ):
        return False
    candidate = dataclasses.replace(reference, replica=Replica(job.blueprint, channels_last=True))

    def outputs(engine: Sequential) -> list[Tensor]:
        engine.replica.reset(weights)
        doubled = map_leaves(lambda leaf: torch.cat([leaf, leaf]), next(iter(trainee.batches))[0])
        with torch.no_grad():
            return list(leaves(engine.objective.forward(engine.replica.module.eval(), doubled)))

    try:
        with warnings.catch_warnings(action="ignore"):
            candidate.train(trainee, weights)
            return all(
                (one - other).norm() <= 1e-3 * other.norm()
                for one, other in zip(outputs(candidate), outputs(reference), strict=True)
            )
    except Exception:  # the usual layout stays, and a real fault shows in round 1
        return False
