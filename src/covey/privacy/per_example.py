import functools
import math
from typing import ClassVar, NamedTuple

from covey.core import Privacy, Schedule
from covey.core.part import Positive
from covey.privacy.accounting import Accountant, noise_multiplier


class Sampling(NamedTuple):
    """How a client draws its batches."""

    rate: float
    steps: int
    """In one round."""

    @classmethod
    def of(cls, schedule: Schedule, size: int) -> "Sampling":
        """An epoch has as many steps as without privacy, and takes each example once on average, as in Opacus."""
        return cls(1 / math.ceil(size / (schedule.batch_size or size)), len(schedule.lengths(size)))


class PerExample(Privacy):
    """Each local step takes (sum(g_i * min(1, clip / |g_i|)) + N(0, (noise_multiplier * clip)^2)) / the expected batch.

    The g_i are the gradients of a Poisson sample of the client's examples. This is DP-SGD (Abadi et al., Deep Learning
    with Differential Privacy, 2016) inside each client. It protects single examples, also from the server, and each
    client has an epsilon of its own.
    """

    kind: ClassVar[str] = "per-example"
    clip: Positive

    def multiplier(self, sampling: Sampling, planned: int) -> float:
        """Returns the noise multiplier of a client that is to take part in `planned` rounds."""
        if self.noise_multiplier is not None:
            return self.noise_multiplier
        assert self.epsilon
        return _calibrated(self.epsilon, self.delta, sampling.rate, sampling.steps * max(1, planned))

    def spent(self, sampling: Sampling, multiplier: float, rounds: int) -> float:
        """Returns a client's epsilon after it has taken part in `rounds` rounds."""
        return _epsilon(self.delta, sampling.rate, multiplier, sampling.steps * rounds)


@functools.lru_cache(2**12)
def _calibrated(epsilon: float, delta: float, rate: float, steps: int) -> float:
    return noise_multiplier(epsilon=epsilon, rate=rate, rounds=steps, delta=delta)


@functools.lru_cache(2**12)
def _epsilon(delta: float, rate: float, multiplier: float, steps: int) -> float:
    return _accountant(delta, rate, multiplier).epsilon(steps)


@functools.lru_cache(32)
def _accountant(delta: float, rate: float, multiplier: float) -> Accountant:
    return Accountant(rate=rate, noise_multiplier=multiplier, delta=delta)
