"""Refuses, before round 1, combinations of parts that cannot work."""

import logging
import math

import torch

from covey.aggregate import MatrixRule, Mean, SecureMean, TrustingRule
from covey.core import (
    Aggregator,
    Attack,
    CentralPrivacy,
    ClientRule,
    Compressor,
    Privacy,
    Role,
    Sampler,
    ServerOptimizer,
)
from covey.core.channel import CodecChannel
from covey.core.part import promised
from covey.core.references import name_of
from covey.core.server import Timing
from covey.data import FederatedData
from covey.engine.job import Job
from covey.errors import SettingsError, listed
from covey.privacy import BLT
from covey.sample import All, Cyclic, Poisson

logger = logging.getLogger("covey")


def check_compressor(compressor: Compressor, aggregator: Aggregator, server: ServerOptimizer) -> None:
    if isinstance(aggregator, TrustingRule) and not compressor.in_model_space:
        raise SettingsError(
            f"{name_of(aggregator)} judges each update in the model's space, and {name_of(compressor)} has no update "
            "there to show it. Use a rule that needs no trusted data, or another compressor."
        )
    if compressor.server_momentum and server.remembers:
        raise SettingsError(
            f"{name_of(compressor)} has momentum of its own, and that of the server's {name_of(server)} would compound "
            "it. Set compressor.momentum=0, or use SGD without momentum."
        )


def check_timing(
    timing: Timing, rule: ClientRule, privacy: Privacy | None, aggregator: Aggregator, *, is_baseline: bool
) -> None:
    """Refuses parts that need each round's cohort in advance, if the timing takes the fastest clients instead."""
    if timing.follows_sampler:
        return
    advice = "Use timing.Synchronous without over-selection."
    if privacy:
        raise SettingsError(
            f"Epsilon is accounted for the sampler's cohorts, and here speed decides who takes part. {advice}"
        )
    if isinstance(aggregator, SecureMean):
        raise SettingsError(f"A secure sum's clients mask with one another, so they must be known beforehand. {advice}")
    if rule.sums_updates and timing.staleness_discount:
        raise SettingsError(
            f"{name_of(rule)} needs the exact sum of the updates, also of stale ones. Set timing.discount=0."
        )
    if is_baseline:
        raise SettingsError("A centralised or local-only baseline waits for no one. Leave out the timing.")


def check_secure_sum(secure: SecureMean, cohort: int, compressor: Compressor | None, attack: Attack | None) -> None:
    """Refuses parts that need individual updates, which a secure sum hides."""
    if why := secure.objection(cohort):
        raise SettingsError(f"{why[0].upper()}{why[1:]}. Change aggregator.threshold, or the cohort.")
    if not promised(secure, "linear"):
        raise SettingsError(
            f"{name_of(secure)} changes how updates are combined, but a secure sum gives only their mean. "
            "Derive it from another aggregator."
        )
    if compressor and not promised(compressor, "linear"):
        raise SettingsError(
            f"The server must decode each of {name_of(compressor)}'s payloads by itself, and a secure sum hides them. "
            "Use a compressor whose payloads add up, such as FetchSGD."
        )
    if attack:
        raise SettingsError(
            "A simulated attack works on single updates, and a secure sum hides them. It is no defence either: "
            "try the attack with the plain mean, which gives nearly the same."
        )


def check_privacy(
    privacy: Privacy, sampler: Sampler, aggregator: Aggregator, compressor: Compressor | None, population: FederatedData
) -> None:
    if population.in_round(2) is not population:
        raise SettingsError(
            "Privacy protects a client's own examples, and these clients get others in each round. "
            "Use a fixed partition."
        )
    if isinstance(privacy, CentralPrivacy):
        _check_private_sampler(privacy, sampler, len(population.client_ids))
        _check_sensitivity(aggregator, compressor)
    elif aggregator.weighs_by == "tokens":
        raise SettingsError("A count of tokens would leave the client without noise. Weigh by examples or uniformly.")
    elif (
        isinstance(aggregator, TrustingRule)
        and isinstance(aggregator.trusted, str)
        and aggregator.trusted not in privacy.public
    ):
        raise SettingsError(
            f"{name_of(aggregator)} would use the {aggregator.trusted} data without noise. Give it validation data to "
            "trust, and list that in privacy.public."
        )


def _check_private_sampler(privacy: CentralPrivacy, sampler: Sampler, clients: int) -> None:
    if _samples_as(sampler, Cyclic) or _samples_as(sampler, All):
        return
    if isinstance(privacy, BLT):
        raise SettingsError(
            f"Correlated noise needs a least distance between a client's rounds, and {name_of(sampler)} keeps none "
            f"that Covey can tell. Use sample.Cyclic, with cohort={sampler.cohort_size(clients)}."
        )
    if not sampler.independent_rate:
        raise SettingsError(
            f"Privacy is accounted for clients who take part independently, and under {name_of(sampler)} they do not. "
            f"Use the Poisson sampler, with rate={sampler.cohort_size(clients) / clients:.3g} for as large a cohort, "
            "or privacy.BLT with sample.Cyclic."
        )
    if not _samples_as(sampler, Poisson):
        raise SettingsError(
            f"Epsilon holds only if each client is sampled independently and in secret, and Covey cannot tell that of "
            f"{name_of(sampler)}'s own code. Use sample.Poisson or sample.All with privacy."
        )


def _check_sensitivity(aggregator: Aggregator, compressor: Compressor | None) -> None:
    if (
        not isinstance(aggregator, Mean)
        or type(aggregator) not in (Mean, SecureMean)
        or not promised(aggregator, "linear")
    ):
        raise SettingsError(
            f"The noise hides one client's part in a sum, and under {name_of(aggregator)} one client can move the "
            "result by more. Use the plain mean with privacy; its clipping limits a faulty client too."
        )
    if aggregator.weighting not in (None, "uniform"):
        raise SettingsError(
            f"Weighted by its {aggregator.weighting}, a client could move the sum by more than the noise hides. "
            "Leave out weighting: under privacy all weigh the same."
        )
    if compressor and not (compressor.in_model_space or promised(compressor, "linear")):
        raise SettingsError(
            f"The noise is drawn in the model's space, and {name_of(compressor)} can neither decode to there nor "
            "encode a sum. Use another compressor with privacy."
        )


def _samples_as(sampler: Sampler, proven: type[Sampler]) -> bool:
    return all(
        getattr(type(sampler), name) is getattr(proven, name)
        for name in ("sample", "in_round", "cohort_size", "independent_rate")
    )


def check_job(job: Job, aggregator: Aggregator) -> None:
    """Refuses buffers or extras that would get neither privacy's noise nor a robust rule's defence."""
    layout, rule = job.model_spec.layout, name_of(job.rule)
    if job.per_example and job.rule.personal:
        raise SettingsError(
            f"{rule} trains a personal model without noise, and whether that fails would show. For personal models "
            "under per-example privacy, use local tensors."
        )
    cells = job.channel.like_decoded(torch.empty(job.channel.size, device="meta")).numel()
    if job.privacy and job.secure and not job.channel.in_model_space and 4 * cells > job.channel.size:
        raise SettingsError(
            f"A secure sum rounds a sketch's cells, and the noise covers that only in a small sketch. This one has "
            f"{cells:,} cells. Keep it to {job.channel.size // 4:,}, a quarter of the model."
        )
    kept = (slot for slot in (*layout[Role.TRAINED], *layout[Role.AVERAGED], *layout[Role.LOCAL]))
    if job.per_example and (others := [slot.name for slot in kept if not slot.requires_grad or slot.dtype.is_complex]):
        raise SettingsError(
            "Per-example privacy covers real parameters that learn by their gradients, and not the "
            f"{listed('tensor', others)}. Use GroupNorm in place of BatchNorm, or list such tensors under frozen."
        )
    if job.privacy and (buffers := [slot.name for slot in layout[Role.AVERAGED]]):
        patterns = sorted({f"*.{name.rpartition('.')[2]}" if "." in name else name for name in buffers})
        raise SettingsError(
            f"The {listed('buffer', buffers)} would be averaged without noise. Set frozen or local to {patterns}, "
            "or use GroupNorm in place of BatchNorm."
        )
    if not job.rule.needs_exact_sum:
        return
    if job.privacy or not promised(aggregator, "linear"):
        raise SettingsError(
            f"{rule}'s server half builds on what its clients send, and needs the exact sum of that, which "
            f"{'privacy' if job.privacy else name_of(aggregator)} cannot allow. Use LocalSGD or FedProx."
        )
    if job.weighting == "tokens":
        raise SettingsError(f"{rule} needs all clients' weights beforehand. Weigh by examples or uniformly.")
    if isinstance(job.channel, CodecChannel) and job.rule.sums_updates:
        raise SettingsError(
            f"{rule} needs the exact sum of the updates, and a compressor's errors would add up in it for ever. "
            "Leave out the compressor, or use Scaffold or FedProx."
        )
    if isinstance(job.channel, CodecChannel) and any(size > 1 for size, _ in job.channel.extras.values()):
        logger.warning("What %s sends beside the update is not compressed, so uploads shrink by less.", rule)


def check_density(compressor: Compressor, aggregator: Aggregator, size: int, cohort: int) -> None:
    """Refuses a sparse codec under a coordinate-wise rule, which would discard its few values as outliers."""
    if not (isinstance(aggregator, MatrixRule) and aggregator.by_coordinate):
        return
    if compressor.density(size) < (needed := min(0.5, 2 * aggregator.discarded(cohort) / cohort)):
        raise SettingsError(
            f"Under {name_of(compressor)} most of each coordinate's values are zero, and {name_of(aggregator)} would "
            "discard the others as outliers, so little would be learnt. Use a rule that judges whole updates, such as "
            f"MultiKrum or GeometricMedian, or send at least {math.ceil(needed * size):,} of the {size:,} values."
        )
