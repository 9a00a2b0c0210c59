"""Keeps account of the epsilon of a run whose server adds the noise."""

import hashlib
import logging
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor

from covey.core import CentralPrivacy, ClientId, Key, Sampler, State
from covey.core.part import describe
from covey.core.privacy import is_sample_secret
from covey.core.tree import raw_bytes
from covey.core.types import in_order
from covey.engine.job import Job
from covey.engine.worker import Training
from covey.errors import RunError, SettingsError
from covey.privacy import BLT
from covey.privacy.accounting import Accountant, Spent, noise_multiplier
from covey.privacy.cohorts import FixedCohorts
from covey.round.budget import Budget
from covey.round.server import Server
from covey.runs.ledger import Ledger

logger = logging.getLogger("covey")


class CentralBudget(Budget):
    privacy: CentralPrivacy
    when_spent = " To go on under a larger privacy.epsilon, start a new run with --continue-from (continue_from=)."

    def __init__(
        self,
        job: Job,
        sampler: Sampler,
        state: State,
        rounds: int,
        recorded: Mapping[str, Any],
        since: int = 0,
        earlier: Sequence[Spent] = (),
    ) -> None:
        """Calibrates the noise for the rounds after `since` up to `rounds`, unless a calibration is `recorded`."""
        super().__init__()
        assert job.privacy
        self._job, self._sampler, self.since, self.privacy = job, sampler, since, job.privacy
        population, rate = len(job.population.client_ids), sampler.independent_rate
        self.cohort = rate * population if rate else sampler.cohort_size(population)
        """The expected cohort size. The actual size would reveal whether a client is in the data."""
        self.is_sample_secret = is_sample_secret(job.privacy, sampler, has_secure_sum=bool(job.secure))
        self._accountant = Accountant(
            rate=rate if rate and self.is_sample_secret else 1,
            noise_multiplier=1,
            delta=self.privacy.delta,
            earlier=tuple(earlier),
        )
        horizon = max(1, (self.privacy.rounds or rounds) - since)
        self._cohorts = None
        if not rate or isinstance(self.privacy, BLT):
            self._cohorts = FixedCohorts(population=population, cohort=sampler.cohort_size(population))
        if self._cohorts and isinstance(self.privacy, BLT):
            matrix = {name: recorded["cohorts"][name] for name in ("decays", "scales") if "cohorts" in recorded}
            self._cohorts = self.privacy.replace(**matrix).fitted(self._cohorts, horizon)
            self.privacy = self.privacy.replace(decays=self._cohorts.decays, scales=self._cohorts.scales)
        multiplier = recorded.get("noise_multiplier", self.privacy.noise_multiplier)
        self.multiplier: float = self._calibrated(horizon) if multiplier is None else multiplier
        self._accountant = self._accountant.replace(noise_multiplier=self.multiplier)
        self.privacy.deviations(state, self.multiplier, self.cohort)  # raises if the settings cannot be met
        if why := self.objection(since + 1):
            raise SettingsError(
                f"Even {why}. Raise privacy.epsilon or privacy.noise_multiplier, or sample fewer clients."
            )

    def _calibrated(self, rounds: int) -> float:
        budget, accountant = self.privacy.epsilon, self._accountant
        assert budget
        if (before := accountant.epsilon(0)) >= 0.99 * budget:
            raise SettingsError(
                f"The model that this run starts from has spent epsilon {before:.4g} already, of a budget of "
                f"{budget:g}. The budget is for both together, so raise privacy.epsilon."
            )
        releases, sensitivity = (1, self._cohorts.sensitivity(rounds) * (1 + 1e-6)) if self._cohorts else (rounds, 1)
        return sensitivity * noise_multiplier(
            epsilon=budget, rate=accountant.rate, rounds=releases, delta=accountant.delta, earlier=accountant.earlier
        )

    def open(self, ledger: Ledger) -> None:
        super().open(ledger)
        if self.privacy.noise_multiplier is None:
            logger.info("The noise multiplier for epsilon %g is %g.", self.privacy.epsilon, self.multiplier)
        if self.privacy.delta * len(self._job.population.client_ids) >= 1:
            logger.warning(
                "delta=%g would allow a whole client's data to be published. "
                "Keep it well below one over the number of clients.",
                self.privacy.delta,
            )
        if self._job.secure and (self._sampler.independent_rate or 1) < 1:
            logger.warning(
                "The clients of a secure sum know their cohort, so epsilon is counted as if all came in every round. "
                "privacy.BLT with sample.Cyclic needs far less noise."
            )

    @property
    def calibration(self) -> Mapping[str, Any]:
        accounting = {"cohorts": describe(self._cohorts)} if self._cohorts else {"rate": self._accountant.rate}
        return {"noise_multiplier": self.multiplier, **accounting}

    @property
    def noise(self) -> str:
        return f"noise multiplier {self.multiplier:g}"

    def attached(self, server: Server, train: Training, *, is_resident: bool) -> tuple[Server, Training]:
        return replace(server, aggregator=server.aggregator.replace(budget=self, is_resident=is_resident)), train

    def epsilon(self, round: int, repeats: Mapping[int, int] | None = None) -> float:
        spent = self._spent(round, repeats)
        accountant = (
            self._accountant.replace(noise_multiplier=spent.noise_multiplier) if self._cohorts else self._accountant
        )
        return accountant.epsilon(spent.rounds, spent.repeats)

    def record(self, round: int) -> Mapping[str, Any]:
        return dict(describe(self._spent(round)))

    def _spent(self, round: int, repeats: Mapping[int, int] | None = None) -> Spent:
        counts = [count for _, count in sorted((repeats or self.ledger.repeats).items())]
        once = max(round, self.ledger.last_round) - self.since - len(counts)
        return (
            self._cohorts.spent(self.multiplier, once, counts)
            if self._cohorts
            else self._accountant.spent(once, counts)
        )

    def turns(self, round: int) -> set[ClientId] | None:
        """Returns the only clients that may take part in that round, if epsilon counts on such a limit."""
        ids = self._job.population.client_ids
        return {ids[at] for at in self._sampler.in_round(len(ids), self._job.key, round)} if self._cohorts else None

    def noise_key(
        self, secrets: Iterable[Tensor], clients: Iterable[ClientId], deviations: Mapping[str, float], round: int
    ) -> Key:
        """Records a release in the ledger and returns its noise key.

        The key depends on all the `secrets` that the noise hides, so a replayed round reuses noise only on equal ones.
        It depends on the clients too. Otherwise equal noise, in a replay that lacks one, would show that it sent zeros.
        """
        digest = hashlib.sha256(repr(in_order(clients)).encode())
        for tensor in secrets:
            digest.update(raw_bytes(tensor))
        key = self.secret.fold("noise", round, repr(deviations), digest.hexdigest())
        entry = f"{key.fold('ledger').value:032x}"
        if (repeats := self.ledger.repeats_with(round, entry)) != self.ledger.repeats:
            if why := self._excess(round, self.epsilon(round, repeats)):
                raise RunError(f"This round gave another sum before the run was cut off, and counting both, {why}.")
            logger.warning("Round %d gave another sum before the run was cut off. Epsilon counts both.", round)
        self.ledger.enter(round, entry)
        return key
