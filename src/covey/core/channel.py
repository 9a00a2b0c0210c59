"""Carries a client's update to the aggregator, either unchanged or through a compressor."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from covey.core.compressor import CodecContext, Compressor, Malformed
from covey.core.layout import Layout, Role
from covey.core.part import promised
from covey.core.randomness import Key
from covey.core.references import name_of
from covey.core.types import ClientId, Schema, State
from covey.core.update import BUFFERS, DELTA, Update, as_update, fault, is_finite, schema_of
from covey.errors import SettingsError


@dataclass(frozen=True)
class Channel:
    """Carries updates as they are. An experiment without a compressor has this one, so the round needs no branch."""

    layout: Layout
    extras: Schema
    """What other parts send beside the update. Like the buffers, it is never compressed."""

    @property
    def size(self) -> int:
        return self.layout.size(Role.TRAINED)

    @property
    def dtype(self) -> torch.dtype:
        return self.layout.dtype(Role.TRAINED)

    @property
    def schema(self) -> Schema:
        """The names, lengths and types of all that a client sends."""
        buffers = self.layout.size(Role.AVERAGED), self.layout.dtype(Role.AVERAGED)
        return {**self._payload_schema, BUFFERS: buffers, **self.extras}

    @property
    def _payload_schema(self) -> Schema:
        return {DELTA: (self.size, self.dtype)}

    @property
    def linear(self) -> bool:
        """Whether a block's updates may be merged before they are sent."""
        return True

    @property
    def in_model_space(self) -> bool:
        return True

    def init(self, parameters: Tensor) -> State:
        """Returns the state of the server's half before round 1."""
        return {}

    def like_decoded(self, parameters: Tensor) -> Tensor:
        """Returns a tensor with the shape, type and device of what the aggregator sees."""
        return parameters

    def send(self, update: Update, round: int, state: State) -> tuple[Update, State]:
        """Encodes an update on its client, and returns it with the client's new state."""
        return update, {}

    def receive(self, update: Update, round: int) -> Update:
        """Decodes an update on the server."""
        return update

    def carry(self, forged: Tensor, round: int, client: ClientId) -> Tensor:
        """Returns what arrives when an attacker wants the aggregator to see `forged`."""
        return forged

    def embed(self, vector: Tensor, round: int) -> Tensor:
        """Maps a vector of the model's size to the space in which the aggregator works."""
        return vector

    def recover(self, aggregate: Tensor, state: State, round: int) -> tuple[Tensor, State]:
        """Turns the aggregate into a pseudo-gradient, and returns it with the server's new state."""
        return aggregate, state


@dataclass(frozen=True)
class CodecChannel(Channel):
    """Carries updates through a compressor, and checks each payload against the compressor's schema."""

    compressor: Compressor
    key: Key

    def __post_init__(self) -> None:
        self.compressor.check(self.size)
        if taken := {BUFFERS, *self.extras} & self._payload_schema.keys():
            raise SettingsError(f"The name {min(taken)!r} is taken. Rename it in {name_of(self.compressor)}'s payload.")

    @property
    def _payload_schema(self) -> Schema:
        return self.compressor.payload_schema(self.size, self.dtype)

    @property
    def linear(self) -> bool:
        return bool(promised(self.compressor, "linear"))

    @property
    def in_model_space(self) -> bool:
        return self.compressor.in_model_space

    def init(self, parameters: Tensor) -> State:
        return self.compressor.init(parameters)

    def like_decoded(self, parameters: Tensor) -> Tensor:
        if self.compressor.in_model_space:
            return parameters
        return parameters.new_zeros(()).expand(self.compressor.decoded_size(self.size))

    def send(self, update: Update, round: int, state: State) -> tuple[Update, State]:
        """Encodes an update. A faulty one is flagged instead, since a codec could hide a NaN or keep it as error."""
        if why := fault(update):
            return replace(update, tensors={}, flaw=why), {}
        payload, state = self.compressor.encode(update.tensors[DELTA], state, self._context(round, update.clients[0]))
        encoded = replace(update, tensors={**payload, **self._uncompressed(update)})
        if not self._fits(encoded):
            raise SettingsError(f"{name_of(self.compressor)} made a payload that its own schema does not describe.")
        return encoded, state

    def receive(self, update: Update, round: int) -> Update:
        if not update.tensors and (update.error or fault(update)):
            return update
        try:
            if not self._fits(update):
                raise Malformed
            payload = {name: tensor for name, tensor in update.tensors.items() if name not in (BUFFERS, *self.extras)}
            vector = self.compressor.decode(payload, self._context(round, update.clients[0]))
        except Malformed:
            return replace(update, tensors={}, flaw="malformed payload")
        like = self.like_decoded(update.tensors[BUFFERS].new_empty((), dtype=self.dtype).expand(self.size))
        vector = as_update(vector, like, f"{name_of(self.compressor)}.decode")
        return replace(update, tensors={DELTA: vector, **self._uncompressed(update)})

    def carry(self, forged: Tensor, round: int, client: ClientId) -> Tensor:
        """Passes `forged` through the codec, since an attacker can send only what that can express."""
        return self.compressor.nearest(forged, self._context(round, client)) if is_finite(forged) else forged

    def embed(self, vector: Tensor, round: int) -> Tensor:
        context = self._context(round)
        return self.compressor.decode(self.compressor.encode(vector, {}, context)[0], context)

    def recover(self, aggregate: Tensor, state: State, round: int) -> tuple[Tensor, State]:
        return self.compressor.recover(aggregate, state, self._context(round))

    def _uncompressed(self, update: Update) -> dict[str, Tensor]:
        return {name: update.tensors[name] for name in (BUFFERS, *self.extras)}

    def _fits(self, update: Update) -> bool:
        return schema_of(update.tensors) == self.schema

    def _context(self, round: int, *client: ClientId) -> CodecContext:
        return CodecContext(self.size, self.dtype, self.key, self.key.fold(round, *client))
