"""Client-level differential privacy. The accounting needs the extra `privacy`."""

from covey.privacy.accounting import epsilon, noise_multiplier
from covey.privacy.gaussian import AdaptiveGaussian, Gaussian

__all__ = ["AdaptiveGaussian", "Gaussian", "epsilon", "noise_multiplier"]
