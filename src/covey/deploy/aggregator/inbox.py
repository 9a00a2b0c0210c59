"""Keeps the sites' answers on disk until a checkpoint covers them, so that a restart can replay its rounds."""

import json
import os
import re
import secrets
from collections.abc import Iterator, Mapping, Sequence, Set
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

from covey.deploy.aggregator.answers import Receipt, StoredAnswer
from covey.errors import StorageError
from covey.runs.files import FORMAT_VERSION, check_version
from covey.runs.folder import INBOX, ROLL, RunFolder
from covey.storage.files import open_to_write, sync
from covey.storage.folders import write_whole, writing

Outcomes = dict[str, str | None]
"""For each site that has answered, why it was refused. None if it was accepted."""


class Inbox:
    def __init__(self, run_folder: RunFolder, sites: Sequence[str]) -> None:
        self._run_folder, self._folder, self._roster_path = run_folder, run_folder.path / INBOX, run_folder.path / ROLL
        self._numbers = {site: number for number, site in enumerate(sites)}  # a name may not be safe in a path
        self._pruned = 0
        roster = self._read(self._roster_path) or {
            "format_version": FORMAT_VERSION,
            "run": secrets.token_hex(16),
            "sizes": {},
        }
        check_version(self._roster_path, roster["format_version"])
        self._entries, self.run = roster, str(roster["run"])
        has_new_sites = roster.get("listed", len(sites)) != len(sites)  # which the stored answers lack
        with writing(self._folder):
            for path in self._entries_like("*" if has_new_sites else "*.partial"):
                path.unlink()
        if has_new_sites:
            self._update_roster(listed=len(sites))
        self._entries |= {"listed": len(sites)}

    @property
    def sizes(self) -> Mapping[str, Mapping[str, int]]:
        """Each site that has ever joined, and its number of examples in each split."""
        return dict(self._entries["sizes"])

    @property
    def has_begun(self) -> bool:
        return bool(self._entries.get("has_begun"))

    def serial(self, site: str) -> int:
        """Returns the serial number of the certificate with which the site last joined, or 0."""
        return int(self._entries.get("serials", {}).get(site, "0"), 16)

    @property
    def left(self) -> Set[str]:
        """The sites that have left, until they join again."""
        return set(self._entries.get("left", ()))

    def first_size(self, site: str) -> int:
        """Returns the number of training examples that a site first joined with. Updates are summed in that order."""
        return int(self._entries.get("first_sizes", {}).get(site, self._entries["sizes"].get(site, {}).get("train", 0)))

    def enrol(self, site: str, sizes: Mapping[str, int], serial: int) -> None:
        first = (self.has_begun and self.first_size(site)) or sizes["train"]
        self._update_roster(
            sizes={**self.sizes, site: sizes},
            first_sizes={**self._entries.get("first_sizes", {}), site: first},
            serials={**self._entries.get("serials", {}), site: f"{serial:x}"},
            left=sorted(self.left - {site}),
        )

    def leave(self, site: str) -> None:
        self._update_roster(left=sorted({*self.left, site}))

    def begin(self) -> None:
        self._update_roster(has_begun=True)

    def recall(self, task: str, sites: Sequence[str]) -> tuple[Outcomes, bool]:
        """Returns the outcomes that an earlier process recorded for this task, and whether it had closed the task."""
        if (closed := self._read(self._folder / f"{task}.closed")) is not None:
            return closed, True
        return {site: None for site in sites if self._path(task, site).exists()}, False

    def close(self, task: str, outcomes: Outcomes) -> None:
        write_whole(self._folder / f"{task}.closed", json.dumps(outcomes).encode(), private=True)

    def decided(self, task: str, value: Any) -> Any:
        """Returns the JSON value that an earlier process decided on for this task, or else stores this one."""
        if (earlier := self._read(path := self._folder / f"{task}.decided")) is not None:
            return earlier
        write_whole(path, json.dumps(value).encode(), private=True)
        return value

    @contextmanager
    def receiving(self) -> Iterator[IO[bytes]]:
        path = self._folder / f"{secrets.token_hex(8)}.partial"
        try:
            with open_to_write(path, "xb", private=True) as file:
                yield file
        finally:
            path.unlink(missing_ok=True)

    def flush(self, file: IO[bytes], receipt: Receipt) -> None:
        file.write(receipt.encoded())
        file.flush()
        os.fsync(file.fileno())

    def keep(self, file: IO[bytes], task: str, site: str) -> None:
        Path(file.name).replace(self._path(task, site))

    def sync(self) -> None:
        """Syncs the folder, once per round. After a power cut before that, the sites may be asked again."""
        with suppress(OSError):  # not every system can sync a folder
            sync(self._folder)

    def answer(self, task: str, site: str) -> StoredAnswer:
        return StoredAnswer(self._path(task, site))

    def prune(self, round: int) -> None:
        """Deletes the answers up to this round, which no restart will need again."""
        if round > self._pruned:
            for path in self._entries_like("*-*"):
                if int(path.name.partition("-")[0]) <= round:
                    path.unlink(missing_ok=True)
            self._pruned = round

    def discard(self) -> None:
        self._run_folder.delete(INBOX)

    def _entries_like(self, glob: str) -> list[Path]:
        return [path for path in self._folder.glob(glob) if re.fullmatch(RunFolder.subfolders[INBOX], path.name)]

    def _update_roster(self, **entries: object) -> None:
        write_whole(self._roster_path, json.dumps(self._entries | entries, indent=2).encode(), private=True)
        self._entries = self._entries | entries

    def _path(self, task: str, site: str) -> Path:
        return self._folder / f"{task}-{self._numbers[site]}.result"

    def _read(self, path: Path) -> Any:
        try:
            return json.loads(path.read_bytes())
        except FileNotFoundError:
            return None
        except (OSError, ValueError) as error:
            raise StorageError(f"{path} is damaged ({error}). Restore it, or start over with --overwrite.") from None
