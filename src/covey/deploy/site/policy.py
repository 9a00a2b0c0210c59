"""A site's own policy. It is a file that stays with the site, so no plan and no aggregator can loosen it."""

import logging
from pathlib import Path

from covey.config.build import located
from covey.config.text import read_table
from covey.core import Record
from covey.core.part import Count, Positive
from covey.deploy.site import POLICY_FILE
from covey.errors import SettingsError
from covey.storage.files import StrPath
from covey.trainer.prepared import Prepared

logger = logging.getLogger("covey")


class Policy(Record):
    min_count: Count = 5
    """`covey stats` holds back any count below this."""
    show_metrics: bool = True
    """Whether the site sends its losses and other metrics. If not, they are in no pooled metric either."""
    max_epsilon: Positive | None = None
    """The site takes part only in a private run, and only while that keeps within this epsilon."""
    max_delta: Positive = 1e-5

    @classmethod
    def of(cls, given: "Policy | StrPath | None") -> "Policy":
        """Without a path it reads `policy.toml` in the working folder, if there is one."""
        if isinstance(given, Policy):
            return given
        if not (path := Path(given or POLICY_FILE).expanduser()).exists():
            if given is None:
                return cls()
            raise SettingsError(f"There is no policy file {path}. Check the path.")
        with located(str(path)):
            policy = cls(**read_table(path))
            if "max_delta" in policy.model_fields_set and not policy.max_epsilon:
                raise SettingsError("max_delta has no effect without max_epsilon. Add that.")
        logger.info("Using the policy in %s.", path)
        return policy


class PrivacyLimit:
    """Enforces the site's limit on epsilon. The aggregator is trusted to add any central noise as planned."""

    def __init__(self, policy: Policy, prepared: Prepared, rounds: int | None) -> None:
        self._max_epsilon, self._budget, privacy = policy.max_epsilon, None, prepared.privacy
        if not self._max_epsilon:
            return
        asks = f"This site's policy asks for epsilon {self._max_epsilon:g} and delta {policy.max_delta:g} at most"
        if not privacy:
            raise SettingsError(f"{asks}, and the plan has no [privacy]. Agree on a private plan.")
        if privacy.delta > policy.max_delta:
            raise SettingsError(f"{asks}, and the plan's delta is {privacy.delta:g}. Agree on a lower one.")
        if privacy.epsilon and privacy.epsilon <= self._max_epsilon:  # the run stops at the plan's epsilon
            return
        if privacy.noise_multiplier is None:
            raise SettingsError(f"{asks}, and the plan's epsilon is {privacy.epsilon:g}. Agree on a lower one.")
        self._budget = prepared.privacy_budget(rounds or 1)
        self.require(rounds or 1)
        if prepared.job.per_example:  # `SiteLedger` enforces the limit in each round
            self._budget = None

    def require(self, round: int) -> None:
        """Raises if that round exceeds the limit. Each is checked, since the aggregator decides how many run."""
        if self._budget and self._max_epsilon and (spent := self._budget.epsilon(round)) > self._max_epsilon:
            raise SettingsError(
                f"Round {round} takes epsilon to {spent:.4g}, and this site's policy allows {self._max_epsilon:g}. "
                "Agree on more noise or fewer rounds."
            )
