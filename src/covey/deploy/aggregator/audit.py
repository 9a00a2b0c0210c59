"""Who did what, and when: one line of JSON for each event, only ever appended."""

import json
import logging
import os
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from covey.runs.files import writing

logger = logging.getLogger("covey")


class Audit:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._refused: set[tuple[str, str]] = set()
        with writing(path), path.open("a+b") as file:
            if file.tell() and file.seek(-1, os.SEEK_END) >= 0 and file.read(1) != b"\n":  # cut short by a crash
                file.write(b"\n")

    def note(self, event: str, **details: Any) -> None:
        line = {"time": datetime.now(UTC).isoformat(timespec="milliseconds"), "event": event, **details}
        with writing(self._path), self._path.open("ab") as file:
            file.write(json.dumps(line).encode() + b"\n")
        if event == "closed":
            self._refused.clear()

    def refusal(self, party: str, code: str, reason: str) -> None:
        """Once in a round for each party and kind, so that none can fill the disk."""
        if (party, code) not in self._refused:
            self._refused.add((party, code))
            logger.warning("Refused %r: %s", party, reason if reason.isprintable() else repr(reason))
            self.note("refused", party=party, code=code, reason=reason)
