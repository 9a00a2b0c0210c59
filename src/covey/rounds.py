"""The one round. It never asks which algorithm, engine or executor it has."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any

from covey.adversary import Adversary
from covey.core import (
    BUFFERS,
    DELTA,
    Aggregator,
    ClientId,
    ClientRule,
    Key,
    Privacy,
    Sampler,
    ServerContext,
    ServerOptimizer,
    Skip,
    Sum,
    Update,
    Weights,
)
from covey.core.channel import Channel
from covey.core.rows import Room
from covey.core.timing import stage, staged
from covey.core.update import is_finite
from covey.curator import Curator
from covey.data import FederatedData
from covey.engine.job import Job
from covey.engine.plan import EnginePlan
from covey.engine.trust import Trust, TrustInRound
from covey.engine.worker import Block, Broadcast
from covey.errors import DivergedError
from covey.intake import Health, Intake
from covey.runs.checkpoints import ServerState
from covey.runs.client_states import ClientStates
from covey.runs.profile import Profile
from covey.runtime.executor import Executor
from covey.traffic import Traffic, with_changes


@dataclass(frozen=True)
class Server:
    """The parts that run on the server."""

    sampler: Sampler
    aggregator: Aggregator
    optimizer: ServerOptimizer
    rule: ClientRule
    privacy: Privacy | None = None
    channel: Channel | None = None
    curator: Curator | None = None
    """A private run has one, from when it knows its secret."""

    def init(self, weights: Weights) -> ServerState:
        trained, channel = weights.trained, self.channel
        parts = {
            "aggregator": self.aggregator.init(channel.like_decoded(trained) if channel else trained),
            "client": self.rule.init(trained),
            "compressor": channel.compressor.init(trained) if channel else {},
            "optimizer": self.optimizer.init(trained),
            "privacy": self.privacy.init(trained) if self.privacy else {},
            "traffic": {},
        }
        return ServerState(0, weights, parts)

    def broadcast(self, state: ServerState) -> Broadcast:
        return Broadcast(state.weights, {name: state.parts[name] for name in ("client", "privacy")}, state.round)

    def sampled(self, population: int, key: Key, round: int) -> Sequence[int]:
        """Whoever knew the sample of a private run would not be uncertain about any client's part in it."""
        return self.sampler.in_round(population, self.curator.secret.fold(key.value) if self.curator else key, round)

    def cohort(self, data: FederatedData, key: Key, round: int) -> list[ClientId]:
        return [data.client_ids[position] for position in self.sampled(len(data.client_ids), key, round)]

    def answering(self, cohort: list[ClientId], key: Key, round: int) -> list[ClientId]:
        """Those who do not drop out. Each client's fate depends on no other's."""
        rate = self.sampler.dropout
        return [client for client in cohort if not rate or key.fold("dropout", round, client).uniform() >= rate]

    def step(self, before: ServerState, updates: Iterator[Update], context: ServerContext) -> tuple[ServerState, Sum]:
        """The next state, and the aggregate that led to it."""
        parts = dict(before.parts)
        if self.curator:
            total, parts["privacy"] = self.curator.release(updates, parts["privacy"], context)
        elif first := next(updates, None):
            total, parts["aggregator"] = self.aggregator.aggregate(
                chain([first], updates), parts["aggregator"], context
            )
        else:
            raise Skip("no update was accepted")
        parts["client"] = self.rule.after_round(total, parts["client"], context)
        mean = total.mean()
        gradient = mean[DELTA]
        if self.channel:
            gradient, parts["compressor"] = self.channel.recover(gradient, parts["compressor"], context.round)
        trained, parts["optimizer"] = self.optimizer.step(gradient, parts["optimizer"], context)
        if not is_finite(trained):
            raise DivergedError(
                f"In round {context.round} the server's step was not finite. Check the aggregator, or lower server.lr."
            )
        if self.channel:
            parts["traffic"] = with_changes(parts["traffic"], context.parameters, trained, context.round)
        return ServerState(context.round, Weights(trained, context.layout.representable(mean[BUFFERS])), parts), total


@dataclass(frozen=True)
class Rounds:
    server: Server
    job: Job
    plan: EnginePlan
    executor: Executor
    states: ClientStates
    profile: Profile
    trust: Trust | None
    room: Room
    health: Health
    traffic: Traffic

    def play(self, before: ServerState) -> tuple[ServerState, dict[str, Any]]:
        """The state after the next round, and that round's figures. Clients' new states are staged, not committed."""
        server, job, data, round, weights = self.server, self.job, self.job.population, before.round + 1, before.weights
        shared = server.broadcast(before)
        with stage("data"):
            cohort = server.sampled(len(ids := data.client_ids), job.key, round)
            present = server.answering([ids[position] for position in cohort], job.key, round)
            data.prefetch(present)
            groups = self.plan.blocks(present, [data.size(client) for client in present])
        intake = Intake(round, self.states, weights.trained.device, job.channel)
        context = self._context(before, len(present), intake)
        adversary = Adversary(
            job.attack, job.attackers, job.channel, server.aggregator, before.parts["aggregator"], context
        )

        blocks = (Block(round, {client: self.states.get(client) for client in group}) for group in groups)
        results = staged("waiting", self.executor.map(shared, staged("data", blocks)))
        updates = intake.screened(adversary.intercept(intake.received(results)))
        try:
            after, total = server.step(before, updates, context)
        except Skip as why:
            after, total = ServerState(round, weights, before.parts), Sum(shares={})
            intake.skip(str(why))

        self.health.review(intake, moved=not after.weights.trained.equal(weights.trained))
        self.profile.add_round(intake.worker_seconds, self.executor.workers)
        figures = intake.figures(None if server.aggregator.linear else total.shares) | adversary.figures(total.shares)
        dropped = {"dropped": len(cohort) - len(present)} if server.sampler.dropout else {}
        figures |= self.traffic.figures(before.parts["traffic"], shared, round, cohort, intake.uploads)
        spent = server.curator.figures(before.parts["privacy"], round) if server.curator else {}
        return after, figures | dropped | spent

    def _context(self, before: ServerState, cohort: int, intake: Intake) -> ServerContext:
        round = before.round + 1
        return ServerContext(
            round,
            self.job.key.fold("server", round),
            self.job.blueprint.layout,
            before.weights.trained,
            rate=self.server.optimizer.rate(round),
            cohort=cohort,
            screened=intake.faulty,
            trusted=TrustInRound(self.trust, round, self.server.broadcast(before)) if self.trust else None,
            room=self.room,
            population_weight=self.job.population_weight,
        )
