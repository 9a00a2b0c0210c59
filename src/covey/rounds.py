"""The one round. It never asks which algorithm, engine or executor it has."""

from dataclasses import dataclass, field
from itertools import chain
from typing import Any

from covey.core import BUFFERS, DELTA, Aggregator, ClientId, Key, Sampler, ServerContext, ServerOptimizer, Weights
from covey.core.timing import stage, staged
from covey.core.tree import total_bytes
from covey.core.update import is_finite
from covey.data import FederatedData
from covey.engine.job import Job
from covey.engine.plan import EnginePlan
from covey.engine.worker import Block
from covey.errors import RunError
from covey.intake import Health, Intake
from covey.runs.checkpoints import ServerState
from covey.runs.client_states import ClientStates
from covey.runs.profile import Profile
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

    def answering(self, cohort: list[ClientId], key: Key, round: int) -> list[ClientId]:
        """Those who do not drop out. Each client's fate depends on no other's."""
        rate = self.sampler.dropout
        return [client for client in cohort if not rate or key.fold("dropout", round, client).uniform() >= rate]


@dataclass(frozen=True)
class Rounds:
    server: Server
    job: Job
    plan: EnginePlan
    executor: Executor
    states: ClientStates
    profile: Profile
    health: Health = field(default_factory=Health)

    def play(self, before: ServerState) -> tuple[ServerState, dict[str, Any]]:
        """The state after the next round, and that round's figures. Clients' new states are staged, not committed."""
        server, data, layout = self.server, self.job.population, self.job.blueprint.layout
        round, weights, parts = before.round + 1, before.weights, dict(before.parts)
        context = ServerContext(round, self.job.key.fold("server", round), layout, weights.trained)

        with stage("data"):
            cohort = server.cohort(data, self.job.key, round)
            present = server.answering(cohort, self.job.key, round)
            data.prefetch(present)
            groups = self.plan.blocks(present, [data.size(client) for client in present])
        blocks = (Block(round, {client: self.states.get(client) for client in group}) for group in groups)
        intake = Intake(round, self.states, weights.trained.device)
        updates = intake.screened(staged("waiting", self.executor.map(weights, staged("data", blocks))))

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
        self.profile.add_round(intake.worker_seconds, self.executor.workers)
        figures = intake.figures() | {"bytes_down": len(cohort) * total_bytes(weights)}
        dropped = {"dropped": len(cohort) - len(present)} if server.sampler.dropout else {}
        return ServerState(round, weights, parts), figures | dropped
