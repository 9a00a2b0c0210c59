"""A site's folder: the run that it belongs to, the site's states, and its model."""

import itertools
import json
import logging
import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, ClassVar

from covey.core import State
from covey.deploy.secure.masking import Journal
from covey.deploy.site.held_out import HeldOutRows
from covey.errors import DataError, SettingsError
from covey.runs.files import (
    FORMAT_VERSION,
    PLAIN,
    encode_state,
    flat,
    is_coveys_json,
    read_manifest,
    read_notes,
    read_state,
)
from covey.runs.folder import ADAPTER, MODEL, ModelFolder
from covey.runs.ledger import KEY, LEDGER, Ledger
from covey.storage.csv_table import encode_csv
from covey.storage.files import LOCK
from covey.storage.folders import is_taken, write_whole, writing

logger = logging.getLogger("covey")

_MANIFEST, _STATES, _HELD_OUT, RESULTS = "site.json", "states", "held_out.safetensors", "results.csv"
_JOURNAL, _PRIVACY = "secure_sum.json", "privacy.json"
_PRIVACY_RECORDS = (_JOURNAL, _PRIVACY, KEY, LEDGER)
"""The files that record what a site has revealed in a run, so that it never reveals more than it may."""
_RUN, _STATE = "[0-9a-f]{32}", r"round-(\d+)\.safetensors"


class SiteFolder(ModelFolder):
    kind = "site"
    subfolders: ClassVar[Mapping[str, str]] = {_STATES: f"{_RUN}(/{_STATE})?"}

    def __init__(self, path: str | os.PathLike[str]) -> None:
        super().__init__(path)
        self.model, self.run = self.path / MODEL, ""

    def check_names(self) -> None:
        self.check_kind()
        self.check([_MANIFEST, _STATES, MODEL, _HELD_OUT, RESULTS, _JOURNAL, _PRIVACY, LEDGER])
        self.check([] if Ledger(self.path).has_key else [KEY])

    def parent_at(self, path: str | os.PathLike[str]) -> "SiteFolder":
        parent = SiteFolder(path)
        if parent.path == self.path or not parent.owned():
            raise SettingsError(f"{parent.path} should be this site's folder of the earlier run, and --out a new one.")
        parent.run = next(iter(parent._runs()), "")
        return parent

    def enter(
        self, run: str, *, overwrite: bool, parent: "SiteFolder | None", held_out: HeldOutRows, about: Mapping[str, Any]
    ) -> None:
        """Assigns the folder to this run, once the aggregator has accepted the site. `about` describes the model."""
        runs = self._runs()
        if not held_out.is_recognized and (run in runs or parent):
            raise DataError(
                "Most of this site's rows are not those that it has taken part with, so rows that the model has "
                "trained on could be held out now. Restore them, or keep the held-out rows in files of their own."
            )
        if runs and run not in runs:
            # Otherwise an aggregator could keep starting over, to have the same rounds unmasked or noised again.
            has_privacy_records = any(is_taken(self.path / name) for name in (_JOURNAL, LEDGER))
            overwrite = overwrite and not (has_privacy_records and self.run)
            if not overwrite and (self.model.exists() or is_taken(self.path / _STATES) or has_privacy_records):
                raise SettingsError(
                    f"{self.path} holds this site's results of another run. Give this run its own folder with --out, "
                    "or replace them with --overwrite (overwrite=True)."
                )
            self.delete(_STATES, MODEL, ADAPTER, _HELD_OUT, RESULTS, *_PRIVACY_RECORDS)
        elif not runs and self.model.exists():
            self._set_model_aside()
        self.claim(_MANIFEST)
        manifest = {"format_version": FORMAT_VERSION, "run": run, **about}
        write_whole(self.path / _MANIFEST, json.dumps(manifest, indent=2).encode(), private=True)
        if held_out.record:
            self.claim(_HELD_OUT)
            write_whole(self.path / _HELD_OUT, encode_state(flat(held_out.record)), private=True)
        self.run = run
        for name in _PRIVACY_RECORDS:  # a continued run inherits what its parent has revealed
            if parent and (parent.path / name).exists() and not (self.path / name).exists():
                self.claim(name)
                write_whole(self.path / name, (parent.path / name).read_bytes(), private=True)
        if parent and not self.rounds():
            for round in reversed(parent.rounds()):
                self.write_state(round, parent.read_state(round))

    def read_manifest(self) -> dict[str, Any] | None:
        return read_manifest(self.path / _MANIFEST, "Restore it, or choose another folder.", "run")

    def read_held_out(self) -> State | None:
        return read_state(path) if _HELD_OUT in self.owned() and (path := self.path / _HELD_OUT).exists() else None

    def read_journal(self) -> Journal:
        return Journal.parse(self._read_json(_JOURNAL) or {})

    def write_journal(self, journal: Journal) -> None:
        self._write_json(_JOURNAL, journal.model_dump(exclude_defaults=True))

    def write_privacy(self, summary: Mapping[str, Any]) -> None:
        self._write_json(_PRIVACY, summary)

    def read_privacy(self) -> dict[str, Any] | None:
        return self._read_json(_PRIVACY)

    def _write_json(self, name: str, content: Mapping[str, Any]) -> None:
        self.claim(name)
        write_whole(self.path / name, json.dumps(content, indent=2).encode(), private=True)

    def _read_json(self, name: str) -> dict[str, Any] | None:
        try:
            return dict(json.loads((self.path / name).read_bytes()))
        except FileNotFoundError:
            return None
        except (OSError, TypeError, ValueError) as error:
            raise SettingsError(
                f"{self.path / name} is damaged ({error}), and without it this site could reveal too much. Restore it."
            ) from None

    def write_results(self, rows: Iterable[Iterable[Any]]) -> None:
        self.claim(RESULTS)
        write_whole(self.path / RESULTS, encode_csv(rows), private=True)

    def rounds(self) -> list[int]:
        """Returns the rounds that have a saved state, in order."""
        matches = (re.fullmatch(_STATE, path.name) for path in self._state_path(0).parent.glob("round-*"))
        return sorted(int(match[1]) for match in matches if match)

    def read_state(self, round: int) -> State:
        if not (path := self._state_path(round)).exists():
            raise SettingsError(
                f"This site's state of round {round} is not in {path.parent}. Join with the same --out as before, or "
                "restore that folder. If the run continues another, name that one's folder with --continue-from."
            )
        return read_state(path)

    def write_state(self, round: int, state: State) -> None:
        self.claim(_STATES)
        with writing(path := self._state_path(round)):
            path.parent.mkdir(0o700, exist_ok=True)
        write_whole(path, encode_state(flat(state)), private=True)

    def delete_state(self, round: int) -> None:
        with writing(path := self._state_path(round)):
            path.unlink()

    def _state_path(self, round: int) -> Path:
        return self.path / _STATES / self.run / f"round-{round:06}.safetensors"

    def _runs(self) -> list[str]:
        """Returns the folder's run ids. Format 1 has no manifest, but a subfolder of states for each run."""
        if manifest := self.read_manifest():
            return [manifest["run"]]
        return self._state_folders()

    def _state_folders(self) -> list[str]:
        return [child.name for child in (self.path / _STATES).glob("*/") if re.fullmatch(_RUN, child.name)]

    def _set_model_aside(self) -> None:
        """Renames the model instead of replacing it, since format 1 does not record which run it is from."""
        names = (self.path / f"model-{number}.safetensors" for number in itertools.count(1))
        aside = next(path for path in names if not is_taken(path))
        with writing(self.model):
            self.model.rename(aside)
        logger.warning("%s may be of another run, so it is now %s.", self.model, aside.name)

    def _unmarked(self) -> set[str]:
        names = {_MANIFEST} if is_coveys_json(self.path / _MANIFEST) else set()
        if self._state_folders():
            names.add(_STATES)
        if _MANIFEST in names:
            names |= {name for name in _PRIVACY_RECORDS if (self.path / name).exists()}
        if (names or (self.path / LOCK).exists()) and read_notes(self.model) == PLAIN:
            names.add(MODEL)
        return names
