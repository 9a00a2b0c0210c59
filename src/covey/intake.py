"""The server's door: screens what comes back in a round, and keeps count."""

import logging
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

from torch import Tensor

from covey.core import ClientId, Update
from covey.core.tally import Tally
from covey.core.update import fault
from covey.engine.worker import BlockResult
from covey.errors import RunError
from covey.runs.client_states import ClientStates

logger = logging.getLogger("covey")

_PATIENCE = 5
"""Rounds in a row without progress before the run is ended, or the user warned."""
_REPEATS = 3


class Intake:
    """One round's results."""

    def __init__(self, round: int, states: ClientStates) -> None:
        self.round, self._states = round, states
        self.accepted = 0
        self.rejected: dict[str, list[ClientId]] = defaultdict(list)
        self.notes: set[str] = set()
        self._metrics, self._bytes = Tally(), 0

    def screened(self, results: Iterable[BlockResult]) -> Iterator[Update]:
        for result in results:
            self.notes.update(result.notes)
            for update in result.updates:
                self._bytes += update.nbytes
                if why := fault(update):
                    self.rejected[why] += update.clients
                    continue
                for client in result.states.keys() & update.clients:
                    self._states.stage(client, self.round, result.states[client])
                self.accepted += len(update.clients)
                self._metrics.merge(update.metrics)
                yield update

    def figures(self) -> dict[str, Any]:
        means, counts = self._metrics.means(), {why: len(clients) for why, clients in self.rejected.items()}
        return {
            "clients": self.accepted + sum(counts.values()),
            "rejected": sum(counts.values()),
            **({"rejections": counts} if counts else {}),
            "train_loss": means.pop("loss", None),
            **{f"client_{name}": mean for name, mean in means.items()},
            "bytes_up": self._bytes,
        }


class Health:
    """Tells the user of rounds that go wrong, without saying the same thing in every round."""

    def __init__(self) -> None:
        self._said: Counter[str] = Counter()
        self._empty_rounds = self._still_rounds = 0

    def review(self, intake: Intake, gradient: Tensor | None) -> None:
        for note in sorted(intake.notes - self._said.keys()):
            self._said[note] += 1
            logger.warning("Round %d: %s", intake.round, note)
        for why, clients in intake.rejected.items():
            self._said[why] += 1
            if self._said[why] <= _REPEATS:
                named = ", ".join(map(repr, clients[:5])) + (f" and {len(clients) - 5} more" if clients[5:] else "")
                last = " From now on only the metrics count these." if self._said[why] == _REPEATS else ""
                logger.warning(
                    "Round %d: rejected client%s %s (%s).%s", intake.round, "s" * (len(clients) > 1), named, why, last
                )

        self._empty_rounds = self._empty_rounds + 1 if gradient is None else 0
        self._still_rounds = self._still_rounds + 1 if gradient is not None and not gradient.any() else 0
        reasons = ", ".join(intake.rejected) or "no client was sampled"
        if self._empty_rounds >= _PATIENCE:
            raise RunError(
                f"Every update was rejected in {_PATIENCE} rounds in a row, up to round {intake.round} ({reasons}). "
                "Lower the learning rates, and check the data for NaN and for empty clients."
            )
        if self._empty_rounds:
            logger.warning("Round %d: no update was accepted (%s), so the model is unchanged.", intake.round, reasons)
        if self._still_rounds == _PATIENCE:
            logger.warning(
                "The update has been zero for %d rounds, so nothing is being learnt. "
                "Check that the client rule changes the model and that the loss depends on it.",
                _PATIENCE,
            )
