"""Chooses the engine and the block size, from shapes and a correctness probe and never from timings."""

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Literal, TypeAlias

import numpy as np
import torch

from covey.core import ClientId, Role, Weights
from covey.core.randomness import forked_globals
from covey.core.tree import total_bytes
from covey.engine.blame import suppress_unless_out_of_memory
from covey.engine.device import computing_on
from covey.engine.discovery import warn_of_missing_gradients
from covey.engine.fast_layers import FastLayers, find_fast_layers, with_frozen_layers
from covey.engine.job import ClientTask, Job, Purpose
from covey.engine.replica import Replica
from covey.engine.resident.probe import ResidentPlan, plan_resident
from covey.engine.sequential import Sequential
from covey.engine.stacked.engine import STACK_BYTES, ProbeResult, as_obstacle
from covey.engine.stacked.obstacles import Unstackable
from covey.engine.stacked.probe import probe
from covey.engine.trial import activation_bytes, probe_pair, with_channels_last
from covey.errors import SettingsError

EngineName: TypeAlias = Literal["auto", "sequential", "stacked", "resident"]

_REQUESTED = "it was asked for"
_MAX_COPIED_VALUES = 100_000
"""Past this many unfactored values per client, moving them costs more than stacking saves."""
_MAX_ACTIVATIONS, _ACTIVATIONS_PER_CALL = 150_000, 8_000
"""Past this many activations in a client's batch, a stack's misses of the cache cost more than the calls it saves."""
_SMALL_STACK = 3
"""A stack's step has about the overhead of this many sequential ones."""
_MIN_ROWS = 256
"""With fewer rows in one pass, the overhead exceeds the arithmetic."""
_BLOCK_BYTES = 2**26
"""The approximate memory limit for a block's updates, when each is materialized."""


@dataclass(frozen=True, slots=True)
class EnginePlan:
    block: int
    reason: str
    probe_result: ProbeResult | None = None
    channels_last: bool = False
    example_bytes: int = 0
    """The activations that one example saves for the backward pass."""
    autocast: bool = False
    must_stack: bool = False
    """Whether the user asked for the stacked engine, so that falling back from it is an error."""
    min_blocks: int = 1
    """The blocks of a cohort of the expected size. A smaller one gets as many, so that no worker idles."""
    fast_layers: FastLayers = FastLayers()  # noqa: RUF009 (it is frozen)
    resident: ResidentPlan | None = None
    personal_probes: Mapping[Purpose, ProbeResult] = field(default_factory=dict)
    """For each of the job's `personal_jobs` that is stacked too."""

    @property
    def name(self) -> EngineName:
        return "resident" if self.resident else "stacked" if self.probe_result else "sequential"

    def blocks(self, cohort: Sequence[ClientId], sizes: Sequence[int]) -> list[list[ClientId]]:
        """Splits the cohort, largest first. A block ends at `block` clients, or at its share of the examples."""
        block = min(self.block, math.ceil(len(cohort) / self.min_blocks))
        share = sum(sizes) * block / max(len(cohort), 1)
        blocks: list[list[ClientId]] = []
        examples = 0
        for client, size in sorted(zip(cohort, sizes, strict=True), key=lambda pair: -pair[1]):
            if not blocks or len(blocks[-1]) == block or examples + size / 2 > share:
                blocks.append([])
                examples = 0
            blocks[-1].append(client)
            examples += size
        return blocks


def plan_engine(
    job: Job,
    weights: Weights,
    cohort: int,
    engine: EngineName,
    block: int | None,
    on_cpu: bool,
    gpu: torch.device | None = None,
) -> EnginePlan:
    """Chooses the engine. With a `gpu` of this machine, `auto` first tries the resident one there.

    The other engines' probe runs on the CPU, since the planning machine may have no GPU.
    """
    why_not_resident = ""
    with forked_globals(job.key.fold("probe")), torch.enable_grad():
        objective = job.objective()
        pair, broadcast = probe_pair(job, objective), job.rule.init(weights.trained)
        plain = Sequential(Replica(job.model_spec), objective, job.rule.in_round(1), broadcast=broadcast)
        warn_of_missing_gradients(job, plain, weights, pair[0])
        if gpu and engine == "auto" and (block or cohort) > 1:
            try:
                with as_obstacle():
                    return _plan_resident(job, weights, cohort, block, gpu, forced=False)
            except Unstackable as obstacle:
                why_not_resident = f"; not resident, as {obstacle}"
        planner = _Planner(job, weights, pair, plain, on_cpu)
        if engine == "sequential":
            plan = planner.sequential(_REQUESTED)
        elif engine == "auto" and (block or cohort) < 2:
            plan = planner.sequential("each block has a single client")
        else:
            plan = planner.stacked(block or math.ceil(cohort / 4), forced=engine == "stacked")
    block = block or _default_block(job, weights, cohort, plan.probe_result)
    min_blocks = math.ceil(cohort / block) if job.privacy else 1
    return replace(plan, block=block, min_blocks=min_blocks, reason=plan.reason + why_not_resident)


def plan_for_device(job: Job, weights: Weights, cohort: int, block: int | None, device: torch.device) -> EnginePlan:
    """Plans the resident engine for a user who has asked for it."""
    try:
        return _plan_resident(job, weights, cohort, block, device, forced=True)
    except Unstackable as obstacle:
        raise SettingsError(f"The resident engine cannot run this: {obstacle}. Use engine 'auto'.") from None


def _plan_resident(
    job: Job, weights: Weights, cohort: int, block: int | None, device: torch.device, forced: bool
) -> EnginePlan:
    """Plans the resident engine, with checks on the device. A block has as many clients as fit one step."""
    if job.personal_jobs and not forced:
        raise Unstackable("personal models would be trained one by one")
    with computing_on(device), forked_globals(job.key.fold("probe")), torch.enable_grad():
        resident = plan_resident(job, weights, device, forced)
    # A private cohort varies in size, and should seldom need one more block.
    largest = min(len(job.population.client_ids), cohort + 3 * math.isqrt(cohort) * bool(job.privacy))
    block = block or math.ceil(largest / math.ceil(largest / resident.capacity(device)))
    widths = f"batches {'padded to' if resident.is_masked else 'of'} {' or '.join(map(str, resident.widths))}"
    data = "the data stays on the device" if resident.table_bytes else "the host reads each batch"
    reason = _REQUESTED if forced else "its traced step matched the module on the GPU"
    return EnginePlan(block, f"{reason}; {widths}; {data}", resident=resident)


class _Planner:
    """Plans the sequential or the stacked engine, by trials on a `pair` of clients. The block size is left at 1."""

    def __init__(self, job: Job, weights: Weights, pair: list[ClientTask], plain: Sequential, on_cpu: bool) -> None:
        self._job, self._weights, self._pair, self._plain, self._on_cpu = job, weights, pair, plain, on_cpu
        self._fastest = (with_channels_last(job, plain, weights, pair[0]) if on_cpu else None) or plain
        """The sequential engine in the faster of the two memory layouts that the model can run in."""
        self._fast_layers = find_fast_layers(self._fastest, weights, pair[0], on_cpu)

    def sequential(self, reason: str) -> EnginePlan:
        task, layers, example_bytes = self._pair[0], self._fast_layers, 0
        if self._on_cpu:
            layers = with_frozen_layers(layers, self._fastest, self._weights, task)
        with suppress_unless_out_of_memory():  # a training function may call the model differently
            example_bytes = activation_bytes(self._plain, self._weights, task)
        return EnginePlan(1, reason, None, self._fastest.replica.channels_last, example_bytes, fast_layers=layers)

    def stacked(self, stack: int, *, forced: bool) -> EnginePlan:
        """Plans stacks of `stack` clients. Unless `forced`, falls back to `sequential` if they fail or are slower."""
        if not forced and (reason := self._why_not_to_probe(stack)):
            return self.sequential(reason)
        try:
            reference, result = self._probe()
        except Unstackable as obstacle:
            if not forced:
                return self.sequential(f"it cannot be stacked: {obstacle}")
            raise SettingsError(
                f"The stacked engine cannot run this: {obstacle}. Use engine 'auto' or 'sequential'."
            ) from None
        is_faster, reason = self._stacking_pays(result, stack)
        if not is_faster and not forced:
            return self.sequential(reason)
        reason = reason if is_faster else _REQUESTED
        layers = self._fast_layers if reference is self._fastest else FastLayers()  # they were tried in that layout
        plan = EnginePlan(1, reason, result, reference.replica.channels_last, result.example_bytes, fast_layers=layers)
        return self._with_personal_probes(plan, reference)

    def _why_not_to_probe(self, stack: int) -> str | None:
        """Says why stacking cannot pay even at best. The probe takes seconds for a large model."""
        job = self._job
        if self._on_cpu and job.rule.schedule.steps != 1:
            factorable = {slot.name: 0 for slot in job.model_spec.layout.stepped if len(slot.shape) <= 2}
            is_faster, reason = _is_faster(job, stack, factorable)
            if not is_faster:
                return reason
        with suppress_unless_out_of_memory():  # the probe says what is wrong
            if 2 * activation_bytes(self._plain, self._weights, self._pair[0]) * _median_batch(job) > STACK_BYTES:
                return "one client's batch already fills a stack"
        return None

    def _probe(self) -> tuple[Sequential, ProbeResult]:
        """Returns the fastest reference engine that a stack matches, and the probe's result."""
        job = self._job
        if not job.conventions.has_dense_rows:
            raise Unstackable("its batches are not dense tensors with a row for each example")
        if job.conventions.loss_in_model:
            raise Unstackable("the model computes the loss itself")
        if self._fastest is not self._plain:
            with suppress(Unstackable):
                return self._fastest, probe(self._fastest, self._weights, self._pair, job)
        return self._plain, probe(self._plain, self._weights, self._pair, job)

    def _stacking_pays(self, result: ProbeResult, stack: int) -> tuple[bool, str]:
        if not self._on_cpu:
            return True, "on a GPU it saves a launch for each client"
        if result.one_pass:
            return True, "the clients' gradients come from one backward pass per block"
        if result.is_joint and stack <= _SMALL_STACK:
            return False, f"stacking would be slower, as it would check such a model in blocks of only {stack}"
        is_faster, reason = _is_faster(self._job, stack, result.factored, result.example_bytes, result.calls.count)
        return is_faster, reason + ("; each step joins the clients' batches" if is_faster and result.is_joint else "")

    def _with_personal_probes(self, plan: EnginePlan, engine: Sequential) -> EnginePlan:
        """Probes the training of personal models too, since it has a rule of its own."""
        probes, reason = dict[Purpose, ProbeResult](), plan.reason
        for purpose, personal in self._job.personal_jobs.items():
            reference = replace(engine, rule=personal.rule.in_round(1), is_personal=True)
            try:
                probes[purpose] = probe(reference, self._weights, probe_pair(personal, engine.objective), personal)
            except Unstackable as obstacle:
                reason += f"; no stack serves the {purpose}, as {obstacle}"
        return replace(plan, personal_probes=probes, reason=reason)


def _default_block(job: Job, weights: Weights, cohort: int, probed: ProbeResult | None) -> int:
    """Returns a block size that gives at least four blocks if the cohort allows, so that workers can share them."""
    block = min(25, max(2, math.ceil(cohort / 4))) if probed else min(4, max(1, cohort // 8))
    if probed and job.privacy:  # a sample that is larger than expected should not need one more
        block += block // 4
    if probed and probed.one_pass:  # a block costs several passes over the model, however few rows it has
        block = max(block, min(math.ceil(cohort / 2), _MIN_ROWS // _median_batch(job)))
    has_rows = job.needs == "rows" or job.rule.client_vectors
    client_bytes = total_bytes(weights) * bool(has_rows) + 4 * job.model_spec.layout.size(Role.LOCAL)
    return min(block, max(1, _BLOCK_BYTES // client_bytes)) if client_bytes else block


def _median_lengths(job: Job) -> list[int]:
    """Returns the batch lengths of a client of the median size."""
    return job.rule.schedule.lengths(int(np.median(job.population.sizes)))


def _median_batch(job: Job) -> int:
    return max(_median_lengths(job), default=1)


def _is_faster(
    job: Job, stack: int, rows_per_example: Mapping[str, float], example_bytes: int = 0, calls: int = 0
) -> tuple[bool, str]:
    """Estimates whether stacks of that many clients are faster than the sequential engine on a CPU, and says why."""
    layout, sgd = job.model_spec.layout, job.rule.sgd_settings
    examples = sum(_median_lengths(job))
    # Factors that outgrow their matrix become a copy. That still pays only in a larger stack under plain SGD.
    outgrown = 1 if stack <= _SMALL_STACK else 2 if sgd and sgd.moves_without_gradient else math.inf
    factored = sum(
        slot.size
        for slot in layout.stepped
        if slot.name in rows_per_example
        and rows_per_example[slot.name] * examples * sum(slot.shape) <= outgrown * slot.size
    )
    copied = sum(slot.size for slot in layout.stepped) - factored
    if copied > _MAX_COPIED_VALUES + factored:
        return False, f"stacking would be slower, with {copied:,} values per client that cannot stay factored"
    if example_bytes * _median_batch(job) // 4 > _MAX_ACTIVATIONS + _ACTIVATIONS_PER_CALL * calls + factored // 2:
        return False, "stacking would be slower, as one client's batch already keeps a core busy"
    return True, f"it matched sequential in the probe; {factored:,} of {factored + copied:,} values are factored"
