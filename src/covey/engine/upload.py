"""Turns a block's updates into what its clients upload: worker momentum, clipping, merging and encoding."""

from collections.abc import Mapping

from torch import Tensor

from covey.core import ClientId, State, Update, Updates
from covey.core.stopwatch import stage
from covey.core.tree import to_device
from covey.core.update import Merger
from covey.engine.job import Job


class Upload:
    def __init__(
        self, job: Job, round: int, states: Mapping[ClientId, State | None], parameters: Tensor, public_state: State
    ) -> None:
        """`states` are what the clients kept from their last rounds, and `public_state` is the aggregator's."""
        self._job, self._round, self._states = job, round, states
        self._parameters, self._public_state = parameters, public_state
        self._merger, self._encoded = Merger(), list[Update]()
        self.new_states: dict[ClientId, State] = {}

    def add(self, updates: Updates, new_states: Mapping[ClientId, State]) -> None:
        job = self._job
        self.new_states |= {client: state for client, state in new_states.items() if state}
        with stage("encoding"):
            if job.needs != "norms":
                rows = updates.merged() if job.needs == "mean" else updates.rows()
                updates = Updates(self._with_momentum(update) if update.tensors else update for update in rows)
            contributions = job.client_half.contribute(updates, self._public_state)
            for update in contributions.merged() if job.merge else contributions.rows():
                if job.merge and len(update.clients) < len(self._states):  # so a linear codec runs once for the block
                    self._merger.add(update)
                else:
                    self._encoded.append(self._encode(update))

    def finish(self) -> list[Update]:
        """Returns the messages in the block's order, since a robust rule breaks ties by order."""
        with stage("encoding"):
            positions = {client: position for position, client in enumerate(self._states)}
            self._encoded.sort(key=lambda update: positions[update.clients[0]])
            return [*self._encoded, *map(self._encode, self._merger.finish())]

    def _with_momentum(self, update: Update) -> Update:
        delta = self._job.rule.regularized(update.delta, self._parameters)
        if beta := self._job.rule.worker_momentum:
            [client], delta = update.clients, delta * (1 - beta)
            if (momentum := (self._states[client] or {}).get("momentum")) is not None:
                delta.add_(momentum.to(delta.device), alpha=beta)
            self.new_states.setdefault(client, {})["momentum"] = delta
        return update.with_delta(delta)

    def _encode(self, update: Update) -> Update:
        if not update.tensors:
            return update
        client = update.clients[0]
        codec_state = to_device((self._states[client] or {}).get("codec", {}), update.delta.device)
        update, codec_state = self._job.channel.send(update, self._round, codec_state)
        if codec_state:
            self.new_states.setdefault(client, {})["codec"] = codec_state
        return update
