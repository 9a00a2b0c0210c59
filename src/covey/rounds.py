"""The one round. It never asks which algorithm, engine or executor it has."""

from dataclasses import dataclass, field
from itertools import chain
from typing import Any

from covey.core import BUFFERS, DELTA, Aggregator, ClientId, Key, Sampler, ServerContext, ServerOptimizer, Weights
from covey.core.update import is_finite
from covey.data import FederatedData
from covey.engine.job import Job
from covey.engine.plan import EnginePlan
from covey.engine.worker import Block
from covey.errors import RunError
from covey.intake import Health, Intake
from covey.runs.checkpoints import ServerState
from covey.runs.client_states import ClientStates
from covey.runtime.executor import Executor


@dataclass(frozen=True)
class Server:
    """The parts that run on the server."""

    sampler: Sampler
    aggregator: Aggregator
    optimizer: ServerOptimizer

    def init(self, weights: Weights) -> ServerState:
        parts = {"aggregator": self.aggregator.init(weights.trained), "optimizer": self.optimizer.init(weights.trained)}
        return ServerState(0, weights, parts)

    def cohort(self, data: FederatedData, key: Key, round: int) -> list[ClientId]:
        ids = data.client_ids
        return [ids[position] for position in self.sampler.sample(len(ids), key.fold("cohort", round))]


@dataclass(frozen=True)
class Rounds:
    server: Server
    job: Job
    plan: EnginePlan
    executor: Executor
    states: ClientStates
    health: Health = field(default_factory=Health)

    def play(self, before: ServerState) -> tuple[ServerState, dict[str, Any]]:
        """The state after the next round, and that round's figures. Clients' new states are staged, not committed."""
        server, data, layout = self.server, self.job.population, self.job.blueprint.layout
        round, weights, parts = before.round + 1, before.weights, dict(before.parts)
        context = ServerContext(round, self.job.key.fold("server", round), layout, weights.trained)

        cohort = server.cohort(data, self.job.key, round)
        data.prefetch(cohort)
        groups = self.plan.blocks(cohort, [data.size(client) for client in cohort])
        blocks = (Block(round, {client: self.states.get(client) for client in group}) for group in groups)
        intake = Intake(round, self.states)
        updates = intake.screened(self.executor.map(weights, blocks))

        gradient = None
        if (first := next(updates, None)) is not None:
            total, parts["aggregator"] = server.aggregator.aggregate(
                chain([first], updates), parts["aggregator"], context
            )
            mean = total.mean()
            gradient = mean[DELTA]
            trained, parts["optimizer"] = server.optimizer.step(gradient, parts["optimizer"], context)
            if not is_finite(trained):
                raise RunError(
                    f"In round {round} the server's step was not finite. Check the aggregator, or lower server.lr."
                )
            weights = Weights(trained, layout.representable(mean[BUFFERS]))

        self.health.review(intake, gradient)
        bytes_down = len(cohort) * sum(vector.nbytes for vector in weights)
        return ServerState(round, weights, parts), intake.figures() | {"bytes_down": bytes_down}
