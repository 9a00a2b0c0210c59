"""Figures and a page from runs and sweeps. matplotlib is imported only when one is drawn."""

from covey.reports.figures import plot
from covey.reports.page import report

__all__ = ["plot", "report"]
