"""The server's door: screens what comes back in a round, and keeps count."""

import logging
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from covey.core import ClientId, Update
from covey.core.tally import Tally
from covey.core.timing import stage
from covey.core.update import fault
from covey.engine.worker import BlockResult
from covey.errors import RunError, listed
from covey.runs.client_states import ClientStates

logger = logging.getLogger("covey")

_PATIENCE = 5
"""Rounds in a row without progress before the run is ended, or the user warned."""
_REPEATS = 3


class Intake:
    """One round's results."""

    def __init__(self, round: int, states: ClientStates, device: torch.device) -> None:
        self.round, self._states, self._device = round, states, device
        self.accepted = 0
        self.rejected: dict[str, list[ClientId]] = defaultdict(list)
        self.errors: list[str] = []
        self.notes: set[str] = set()
        self.worker_seconds: dict[str, float] = defaultdict(float)
        self._metrics, self._bytes = Tally(), 0

    def screened(self, results: Iterable[BlockResult]) -> Iterator[Update]:
        for result in results:
            self.notes.update(result.notes)
            for name, seconds in result.seconds.items():
                self.worker_seconds[name] += seconds
            for update in (own.to(self._device) for own in result.updates):
                self._bytes += update.nbytes
                if update.error:
                    self.errors.append(update.error)
                elif why := fault(update):
                    self.rejected[why] += update.clients
                else:
                    self._accept(update, result)
                    yield update

    def figures(self) -> dict[str, Any]:
        means, counts = self._metrics.means(), {why: len(clients) for why, clients in self.rejected.items()}
        return {
            "clients": self.accepted + sum(counts.values()),
            "rejected": sum(counts.values()),
            **({"rejections": counts} if counts else {}),
            **({"failed": len(self.errors)} if self.errors else {}),
            "train_loss": means.pop("loss", None),
            **{f"client_{name}": mean for name, mean in means.items()},
            "bytes_up": self._bytes,
        }

    def _accept(self, update: Update, result: BlockResult) -> None:
        with stage("checkpoint"):
            for client in filter(result.states.__contains__, update.clients):
                self._states.stage(client, self.round, result.states[client])
        self.accepted += len(update.clients)
        self._metrics.merge(update.metrics)


class Health:
    """Tells the user of rounds that go wrong, without saying the same thing in every round."""

    def __init__(self) -> None:
        self._said: Counter[str] = Counter()
        self._empty_rounds = self._still_rounds = 0

    def review(self, intake: Intake, gradient: Tensor | None) -> None:
        for note in sorted(intake.notes):
            self._say(intake.round, note, note, times=1)
        for error in intake.errors:
            self._say(intake.round, "skipped", f"skipped a client. {error}")
        for why, clients in intake.rejected.items():
            self._say(intake.round, why, f"rejected {listed('client', clients)} ({why}).")

        reasons = ", ".join([*intake.rejected, *["clients raised errors"] * bool(intake.errors)])
        if gradient is not None:
            self._empty_rounds, self._still_rounds = 0, 0 if gradient.any() else self._still_rounds + 1
        elif not reasons:  # a matter of chance, which a later round may not share
            self._say(intake.round, "silent", "no client answered, so the model is unchanged.")
        elif self._empty_rounds + 1 < _PATIENCE:
            self._empty_rounds += 1
            logger.warning("Round %d: no update was accepted (%s), so the model is unchanged.", intake.round, reasons)
        else:
            raise RunError(
                f"Every update was rejected in {_PATIENCE} rounds in a row, up to round {intake.round} ({reasons}). "
                "Lower the learning rates, and check the data for NaN and for empty clients."
            )
        if gradient is not None and self._still_rounds == _PATIENCE:
            logger.warning(
                "The update has been zero for %d rounds, so nothing is being learnt. "
                "Check that the client rule changes the model and that the loss depends on it.",
                _PATIENCE,
            )

    def _say(self, round: int, topic: str, message: str, times: int = _REPEATS) -> None:
        self._said[topic] += 1
        if self._said[topic] <= times:
            last = " (From now on only the metrics count these.)" if self._said[topic] == _REPEATS else ""
            logger.warning("Round %d: %s%s", round, message, last)
