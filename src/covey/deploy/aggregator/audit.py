"""The audit log: one line of JSON for each event, only ever appended."""

import json
import logging
import os
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from covey.errors import StorageError, printable
from covey.storage.files import open_to_write
from covey.storage.folders import writing

logger = logging.getLogger("covey")

_MOST_HANDSHAKES = 100


class Audit:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._noted: set[tuple[str, str]] = set()
        self._handshakes: set[tuple[str, str]] = set()
        with writing(path), open_to_write(path, "a+b", private=True) as file:
            if file.tell() and file.seek(-1, os.SEEK_END) >= 0 and file.read(1) != b"\n":  # cut short by a crash
                file.write(b"\n")

    def note(self, event: str, **details: Any) -> None:
        line = {"time": datetime.now(UTC).isoformat(timespec="milliseconds"), "event": event, **details}
        with writing(self._path), self._path.open("ab") as file:
            file.write(json.dumps(line).encode() + b"\n")
        if event == "closed":
            self._noted.clear()
            self._handshakes.clear()

    def is_first(self, party: str, what: str) -> bool:
        """Whether this is the first such event of the party in this round. Logging only those bounds the file."""
        known = (party, what) in self._noted
        self._noted.add((party, what))
        return not known

    def refusal(self, party: str, code: str, reason: str) -> None:
        if self.is_first(party, code):
            logger.warning("Refused %r: %s", party, printable(reason))
            self.note("refused", party=party, code=code, reason=reason)

    def failed_handshake(self, address: str, reason: str) -> None:
        """Logs a failed TLS handshake. Anyone can cause one, so only a round's first hundred are logged."""
        if len(self._handshakes) < _MOST_HANDSHAKES and (address, reason) not in self._handshakes:
            self._handshakes.add((address, reason))
            with suppress(StorageError):
                self.note("handshake failed", address=address, reason=reason)
