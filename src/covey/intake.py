"""The server's door: screens what comes back in a round, and keeps count."""

import logging
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from itertools import chain
from typing import Any

import torch

from covey.core import ClientId, Update
from covey.core.channel import Channel
from covey.core.tally import Tally
from covey.core.timing import stage
from covey.core.types import in_order
from covey.core.update import EMPTY, NOT_FINITE, fault
from covey.engine.worker import BlockResult
from covey.errors import DivergedError, RunError, listed
from covey.runs.client_states import ClientStates

logger = logging.getLogger("covey")

_PATIENCE = 5
"""Rounds in a row without progress before the run is ended, or the user warned."""
_MOST_SKIPPED = 25
"""Dropouts may cause a few in a row by chance."""
_REPEATS = 3


class Intake:
    """One round's results."""

    def __init__(self, round: int, states: ClientStates, device: torch.device, channel: Channel | None = None) -> None:
        self.round, self._states, self._device, self._channel = round, states, device, channel
        self.uploads = 0
        self._accepted: list[ClientId] = []
        self.skipped: str | None = None
        self.rejected: dict[str, list[ClientId]] = defaultdict(list)
        self.errors: list[str] = []
        self.missed: list[ClientId] = []
        self.notes: set[str] = set()
        self.worker_seconds: dict[str, float] = defaultdict(float)
        self._metrics, self._bytes = Tally(), 0

    def received(self, results: Iterable[BlockResult]) -> Iterator[Update]:
        for result in results:
            self.notes.update(result.notes)
            self.missed += result.missed
            for name, seconds in result.seconds.items():
                self.worker_seconds[name] += seconds
            with stage("checkpoint"):
                for client, state in result.states.items():
                    self._states.stage(client, self.round, state)
            for update in (own.to(self._device) for own in result.updates):
                self._bytes += update.nbytes
                self.uploads += len(update.clients) if update.tensors else 0
                yield self._channel.receive(update, self.round) if self._channel else update

    def screened(self, updates: Iterable[Update]) -> Iterator[Update]:
        for update in updates:
            if update.error:
                self.errors.append(update.error)
            elif why := fault(update):
                self.rejected[why] += update.clients
                self._states.withdraw(update.clients)
            else:
                self._accepted += update.clients
                self._metrics.merge(update.metrics)
                yield update

    def faulty(self) -> int:
        """How many updates were rejected. An empty client sent none, and must not weaken a defence."""
        return sum(len(clients) for why, clients in self.rejected.items() if why != EMPTY)

    def skip(self, why: str) -> None:
        self.skipped = why
        self._states.withdraw(self._accepted)

    @property
    def accepted(self) -> int:
        return len(self._accepted)

    def figures(self, shares: Mapping[ClientId, float] | None = None) -> dict[str, Any]:
        """With a rule's shares, they say whom it kept."""
        means, counts = self._metrics.means(), {why: len(clients) for why, clients in self.rejected.items()}
        figures: dict[str, Any] = {"clients": self.accepted + sum(counts.values()), "rejected": sum(counts.values())}
        if counts:
            figures["rejections"] = counts
            figures["rejected_clients"] = in_order(chain.from_iterable(self.rejected.values()))
        if self.errors:
            figures["failed"] = len(self.errors)
        if self.missed:
            figures["missed"] = in_order(self.missed)
        if self.skipped:
            figures["skipped"] = self.skipped
        elif shares is not None:
            figures["kept"] = in_order(client for client in self._accepted if shares.get(client))
            figures["discarded"] = in_order(client for client in self._accepted if not shares.get(client))
        figures["train_loss"] = means.pop("loss", None)
        return figures | {f"client_{name}": mean for name, mean in means.items()} | {"bytes_up": self._bytes}


class Health:
    """Tells the user of rounds that go wrong, without saying the same thing in every round."""

    def __init__(self, under_attack: bool, is_private: bool) -> None:
        self._under_attack = under_attack
        self._without_updates = "only noise was added" if is_private else "the model is unchanged"
        self._said: Counter[str] = Counter()
        self._empty_rounds = self._skipped_rounds = self._still_rounds = 0

    def review(self, intake: Intake, moved: bool) -> None:
        for note in sorted(intake.notes):
            self._say(intake.round, note, note, times=1)
        for error in intake.errors:
            self._say(intake.round, "failed", f"skipped a client. {error}")
        if intake.missed:
            self._say(intake.round, "missed", f"{listed('site', intake.missed)} missed the deadline.")
        for why, clients in intake.rejected.items():
            self._say(intake.round, why, f"rejected {listed('client', clients)} ({why}).")

        if not intake.accepted:
            self._nothing_accepted(intake)
        elif intake.skipped:
            self._empty_rounds, self._skipped_rounds = 0, self._skipped_rounds + 1
            self._say(intake.round, "skipped", f"{intake.skipped}, so the round is skipped.")
            if self._skipped_rounds == _MOST_SKIPPED:
                raise RunError(
                    f"{_MOST_SKIPPED} rounds in a row were skipped, up to round {intake.round}: {intake.skipped}. "
                    "Raise the cohort, or ask less of the aggregator."
                )
        else:
            self._empty_rounds = self._skipped_rounds = 0
            self._still_rounds = 0 if moved else self._still_rounds + 1
            if self._still_rounds == _PATIENCE:
                logger.warning(
                    "The update has been zero for %d rounds, so nothing is being learnt. "
                    "Check that the client rule changes the model, that the loss depends on it, and that no rate is 0.",
                    _PATIENCE,
                )

    def _nothing_accepted(self, intake: Intake) -> None:
        reasons = ", ".join([*intake.rejected, "clients raised errors"] if intake.errors else intake.rejected)
        if not reasons:  # a matter of chance, which a later round may not share
            self._say(intake.round, "silent", f"no client answered, so {self._without_updates}.")
        elif self._empty_rounds + 1 < _PATIENCE:
            self._empty_rounds += 1
            logger.warning(
                "Round %d: no update was accepted (%s), so %s.", intake.round, reasons, self._without_updates
            )
        else:
            error = DivergedError if NOT_FINITE in intake.rejected else RunError
            defeat = "The attack may have made the model diverge, which is a defeat of the aggregator. "
            raise error(
                f"Every update was rejected in {_PATIENCE} rounds in a row, up to round {intake.round} ({reasons}). "
                + (defeat if self._under_attack else "")
                + "Lower the learning rates, and check the data for NaN and for empty clients."
            )

    def _say(self, round: int, topic: str, message: str, times: int = _REPEATS) -> None:
        self._said[topic] += 1
        if self._said[topic] <= times:
            last = " (From now on only the metrics count these.)" if self._said[topic] == _REPEATS else ""
            logger.warning("Round %d: %s%s", round, message, last)
