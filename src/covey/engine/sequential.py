"""The reference engine: any module and any rule, one client after another."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch

from covey.core import BUFFERS, DELTA, ClientContext, ClientId, ClientRule, Role, State, Update, Weights
from covey.core.references import users_traceback
from covey.core.tally import Tally
from covey.engine.objective import Objective
from covey.engine.replica import Replica
from covey.engine.trainee import Trainee
from covey.errors import ClientError, CoveyError


@dataclass(frozen=True)
class Sequential:
    replica: Replica
    objective: Objective
    rule: ClientRule

    def train(self, trainee: Trainee, weights: Weights) -> tuple[Update, State]:
        """The client's update, and the state that it keeps. The global generators are reseeded."""
        if not trainee.size:
            return Update((trainee.client,), 0.0, {}), {}
        replica, layout = self.replica, self.replica.layout
        kept = trainee.state or {}
        replica.reset(weights, kept.get("local"))
        # A half-precision model starts from rounded weights, and the rounding is no part of what it learns.
        is_exact = all(slot.dtype == weights.trained.dtype for slot in layout[Role.TRAINED])
        start = weights.trained if is_exact else replica.read(Role.TRAINED)
        context = ClientContext(
            round=trainee.round,
            client=trainee.client,
            size=trainee.size,
            key=trainee.key,
            loss=self.objective.loss,
            forward=self.objective.forward,
            parameters=replica.parameters,
            state=kept.get("rule", {}),
        )
        if self.rule.descent is None:
            replica.distrust()
        trainee.key.fold("globals").seed_globals()
        with blamed_on(trainee.client):
            outcome = self.rule.train(replica.module, trainee.batches(), context)
        if outcome.gradient is None:
            end = replica.read(Role.TRAINED)
            delta = torch.sub(start, end, out=end)
        else:
            delta = layout.flatten(Role.TRAINED, outcome.gradient[: len(layout[Role.TRAINED])])
        tensors = {DELTA: delta, BUFFERS: replica.read(Role.AVERAGED)}
        update = Update((trainee.client,), trainee.size, tensors, Tally.of(outcome.metrics, trainee.size))
        state = {"local": replica.local_state(), "rule": outcome.state}
        return update, {name: own for name, own in state.items() if own}


@contextmanager
def blamed_on(client: ClientId, doing: str = "Training") -> Iterator[None]:
    """Give an error the id of the client whose code or data raised it."""
    try:
        yield
    except CoveyError as error:
        raise type(error)(f"{doing} client {client!r}: {error}") from error
    except Exception as error:
        if type(error).__name__ == "BdbQuit":  # the user leaves the debugger
            raise
        raise ClientError(f"{doing} client {client!r} failed:\n{users_traceback(error)}") from error
