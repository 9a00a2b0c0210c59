"""Aggregators: how a round's updates become one."""

from covey.aggregate.matrix import Custom, MatrixRule
from covey.aggregate.mean import Mean

__all__ = ["Custom", "MatrixRule", "Mean"]
