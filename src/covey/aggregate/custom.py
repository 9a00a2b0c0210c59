from typing import ClassVar

from covey.aggregate.rule import MatrixRule, Verdict
from covey.core import Matrix, ServerContext, State
from covey.core.part import Function


class Custom(MatrixRule):
    """Your own `function(matrix) -> vector`. Passing the bare function as `aggregator=` does the same."""

    kind: ClassVar[str] = "custom"
    tiled: ClassVar[bool] = False
    function: Function

    def combine(self, updates: Matrix, state: State, context: ServerContext) -> Verdict:
        return Verdict(updates.reduced(self.function, "aggregation rule"))
