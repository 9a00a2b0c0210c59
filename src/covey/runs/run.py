"""The result that a run returns to its caller."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from torch import nn

from covey.core import ClientId, Weights
from covey.data.arguments import plain_id
from covey.engine.model_spec import ModelSpec
from covey.errors import DataError
from covey.runs.client_metrics import ClientMetrics
from covey.runs.exposure import Exposure
from covey.runs.history import History
from covey.runs.profile import Profile
from covey.runs.protection import PrivacyScope
from covey.runs.saved import SavedModel


@dataclass(frozen=True, eq=False)
class Run:
    """A run as it stood after `round` rounds."""

    round: int
    metrics: dict[str, Any]
    """That round's line of the history."""
    history: History = field(repr=False)
    client_metrics: ClientMetrics = field(repr=False)
    """Under `Evaluation(per_client=True)`, each client's metrics at the last evaluation."""
    folder: Path | None
    profile: Profile = field(repr=False)
    """Where the time of this call's rounds has gone."""
    _model_spec: ModelSpec = field(repr=False)
    _weights: Weights = field(repr=False)
    _saved: SavedModel = field(repr=False)
    """The model's lineage and client states, without its tensors."""
    _clients: Sequence[Sequence[ClientId]] = field(repr=False)
    """The ids in each split."""
    _exposure: Callable[[], Exposure] = field(repr=False)
    """Describes the data seen by the local tensors, which are trained without noise."""
    _since: int = field(repr=False)
    """The round after which the run has had its present settings."""
    _protection: PrivacyScope = field(repr=False)
    _log: Callable[[int, Mapping[str, Any]], None] = field(repr=False)

    def log(self, **values: Any) -> None:
        """Adds numbers, text or lists of them to this round's line of the history. Call it before the next round."""
        self._log(self.round, values)
        self.metrics.update(self.history[self.round - 1])

    @cached_property
    def model(self) -> nn.Module:
        """A module of your own with that round's weights, on the CPU and in evaluation mode, built when asked for."""
        return self._saved.attach(self._model_spec.build(self._weights).eval())

    def model_of(self, client: ClientId) -> nn.Module:
        """This client's newest personal model. If it has never trained, that is `model`."""
        if not any(client in ids for ids in self._clients):
            some = ", ".join(map(repr, self._clients[0][:3]))
            raise DataError(f"There is no client {client!r}. The ids begin with {some}.")
        states = self._saved.states
        local = None if states is None else states.local(plain_id(client))
        lineage = self._saved.lineage
        lineage = replace(lineage, exposed=(*lineage.exposed, self._exposure())) if local else lineage
        return SavedModel({}, replace(lineage, local=())).attach(self._model_spec.build(self._weights, local).eval())
