"""From what a block's clients have learnt to what they send."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from itertools import chain

from torch import Tensor

from covey.core import DELTA, ClientId, State, Update, Weights
from covey.core.tree import to_device
from covey.core.update import fault, merged
from covey.engine.job import Job


@dataclass(frozen=True)
class Upload:
    job: Job
    round: int
    earlier: Mapping[ClientId, State | None]
    """What each client kept from its last round."""
    kept: dict[ClientId, State]
    """What each keeps from this one. It is added to."""
    bounds: State
    """The state of the privacy mechanism."""

    def of(self, updates: Iterable[Update], weights: Weights) -> list[Update]:
        updates = (self._finished(update, weights.trained) if update.tensors else update for update in updates)
        if self.job.merge and len(self.earlier) > 1:  # so a linear codec runs once for the block
            first = next(updates)
            is_merged = len(first.clients) == len(self.earlier)
            return list(map(self._encoded, [first] if is_merged else merged(chain([first], updates))))
        # A rule breaks ties by order, which must not depend on the engine.
        places = {client: place for place, client in enumerate(self.earlier)}
        return sorted(map(self._encoded, updates), key=lambda update: places[update.clients[0]])

    def _finished(self, update: Update, parameters: Tensor) -> Update:
        delta = self.job.rule.regularized(update.tensors[DELTA], parameters)
        if beta := self.job.rule.worker_momentum:
            [client], delta = update.clients, delta * (1 - beta)
            if (earlier := (self.earlier[client] or {}).get("momentum")) is not None:
                delta.add_(earlier.to(delta.device), alpha=beta)
            self.kept.setdefault(client, {})["momentum"] = delta
        update, privacy = update.with_delta(delta), self.job.privacy
        return (
            replace(update, tensors=privacy.bounded(update.tensors, self.bounds))
            if privacy and not fault(update)
            else update
        )

    def _encoded(self, update: Update) -> Update:
        if not (self.job.channel and update.tensors):
            return update
        client, device = update.clients[0], update.tensors[DELTA].device
        earlier = to_device((self.earlier[client] or {}).get("codec", {}), device)
        update, state = self.job.channel.send(update, self.round, earlier)
        if state:
            self.kept.setdefault(client, {})["codec"] = state
        return update
