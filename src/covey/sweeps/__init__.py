"""A grid of runs."""

from covey.sweeps.results import Results
from covey.sweeps.running import sweep

__all__ = ["Results", "sweep"]
