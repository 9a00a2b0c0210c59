"""A site's own accounting for per-example privacy. The site holds the key, so it need not trust the aggregator."""

import logging
import math
from typing import Any

from covey.core import ClientId
from covey.deploy.site.folder import SiteFolder
from covey.deploy.site.policy import Policy
from covey.engine.job import Job, NoiseGrant
from covey.errors import DataError, SettingsError
from covey.privacy.per_example import Sampling
from covey.runs.ledger import KEY, LEDGER, Ledger

logger = logging.getLogger("covey")


class SiteLedger:
    """Grants the noise for one round, and records the update before it is sent."""

    def __init__(self, job: Job, site: ClientId, folder: SiteFolder, policy: Policy, round: int, planned: int) -> None:
        assert job.per_example
        privacy, size, self._folder, self._round = job.per_example, job.population.size(site), folder, round
        sampling, earlier = Sampling.of(job.rule.schedule, size), folder.read_privacy()
        terms = {"examples": size, "rate": sampling.rate, "steps_per_round": sampling.steps, "delta": privacy.delta}
        if earlier and (changed := [name for name in terms if earlier[name] != terms[name]]):
            raise DataError(
                f"This site's epsilon so far is for {changed[0]}={earlier[changed[0]]}, not {terms[changed[0]]}. "
                "Under per-example privacy a run keeps the rows and the plan that it began with. Restore them."
            )
        folder.adopt(KEY, LEDGER)
        self._ledger = Ledger(folder.path)
        if earlier:
            self._ledger.verify(range(0), earlier["seal"])
        self._secret = self._ledger.open()
        multiplier = earlier["noise_multiplier"] if earlier else privacy.multiplier(sampling, planned)
        rounds = len(self._ledger.rounds | {round})
        epsilon = privacy.spent(sampling, multiplier, rounds)
        limit = min(privacy.epsilon or math.inf, policy.max_epsilon or math.inf)
        if epsilon > limit:
            raise SettingsError(
                f"Round {round} would take this site's epsilon to {epsilon:.4g}, past its limit of {limit:g}. "
                "It takes no further part. Agree on more noise or fewer rounds for another run."
            )
        self.grant = NoiseGrant.of(self._secret, site, round, multiplier)
        self._summary: dict[str, Any] = {**terms, "noise_multiplier": multiplier, "rounds": rounds}
        self._epsilon = epsilon

    def release(self, digest: str) -> bool:
        """Records the update that has this digest, and returns whether it may be sent.

        A second, different update for one round has the same noise, so the two together would give the data away.
        """
        entry = f"{self._secret.fold('ledger', self._round, digest).value:032x}"
        if self._ledger.repeats_with(self._round, entry):
            return False
        self._ledger.enter(self._round, entry)
        epsilon = self._epsilon if self._epsilon < math.inf else None
        self._folder.write_privacy({"epsilon": epsilon, **self._summary, "seal": self._ledger.seal()})
        logger.info("Round %d: this site's epsilon is %.4g.", self._round, self._epsilon)
        return True
