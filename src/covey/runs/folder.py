"""A run folder: `experiment.json`, `metrics.jsonl`, `model.safetensors` and `checkpoints/`."""

import json
import os
import re
from collections.abc import Iterable, Mapping
from typing import Any, ClassVar

from torch import nn

from covey.core.base_model import Saving
from covey.core.weights import BASE_MODEL
from covey.errors import SettingsError
from covey.runs.checkpoints import Checkpoints
from covey.runs.client_metrics import ClientMetrics
from covey.runs.client_states import VERSION_NAME, ClientStates
from covey.runs.files import (
    ADAPTER_FILES,
    FORMAT_VERSION,
    encode_adapter,
    encode_model,
    is_coveys_json,
    read_manifest,
    read_notes,
)
from covey.runs.history import History
from covey.runs.ledger import KEY, LEDGER, Ledger
from covey.storage.folders import OwnedFolder, write_whole, writing

START_OVER = "Choose another folder, or start from scratch with --overwrite (overwrite=True)."
CONTINUE_ADVICE = (
    "To go on from it in a new folder, use --continue-from (continue_from=). "
    "To start from scratch, choose another folder or use --overwrite (overwrite=True)."
)

MANIFEST, METRICS, CLIENTS, CHECKPOINTS = "experiment.json", "metrics.jsonl", "clients.csv", "checkpoints"
MODEL, BEST, ADAPTER, TENSORBOARD = "model.safetensors", "best.safetensors", "adapter", "tensorboard"
TRACKING = "tracking.json"
INBOX, ROLL, AUDIT, SITES = "inbox", "sites.json", "audit.jsonl", "sites"


class ModelFolder(OwnedFolder):
    """A folder that holds a trained model: a run's, or a site's."""

    def write_model(
        self,
        module: nn.Module,
        saving: Saving,
        notes: Mapping[str, str] | None = None,
        name: str = MODEL,
        *,
        private: bool = False,
    ) -> None:
        files = {name: encode_model(module, saving, notes)}
        self.claim(name)
        if name == MODEL and saving.has_adapter:
            files |= {f"{ADAPTER}/{file}": content for file, content in encode_adapter(module, notes).items()}
            self.claim(ADAPTER)
            with writing(self.path / ADAPTER):
                (self.path / ADAPTER).mkdir(exist_ok=True)
        for file, content in files.items():
            write_whole(self.path / file, content, private=private)

    def _inside(self, name: str) -> str:
        return "|".join(map(re.escape, ADAPTER_FILES)) if name == ADAPTER else super()._inside(name)


class RunFolder(ModelFolder):
    kind = "run"
    subfolders: ClassVar[Mapping[str, str]] = {
        CHECKPOINTS: rf"round-\d+\.(safetensors|damaged)|start\.safetensors|(clients|best)(/{VERSION_NAME})?",
        INBOX: r"\d+-[a-z]+(-\d+\.result|\.closed|\.decided)|[0-9a-f]{16}\.partial",
        SITES: r"\d+((-[\w-]+)?\.log)?",
        TENSORBOARD: r"events\.out\.tfevents\.[^/]+",
    }

    def __init__(self, path: str | os.PathLike[str]) -> None:
        super().__init__(path)
        self.metrics, self.model, self.best = (self.path / name for name in (METRICS, MODEL, BEST))
        self.clients = ClientStates(self.path / CHECKPOINTS / "clients")
        self.best_clients = ClientStates(self.path / CHECKPOINTS / "best")
        self.start = self.path / CHECKPOINTS / "start.safetensors"
        """A copy of the model of another run that this one started from."""
        self.checkpoints = Checkpoints(self.path / CHECKPOINTS, self.clients)
        self.ledger = Ledger(self.path)

    def read_manifest(self) -> dict[str, Any] | None:
        return read_manifest(self.path / MANIFEST, START_OVER)

    def write_manifest(self, manifest: Mapping[str, Any], *, private: bool) -> None:
        """Writes the manifest, which must come before any other name is claimed."""
        text = json.dumps({"format_version": FORMAT_VERSION, **manifest}, indent=2, allow_nan=False)
        self.claim(MANIFEST)
        write_whole(self.path / MANIFEST, f"{text}\n".encode(), private=private)

    def read_client_metrics(self) -> ClientMetrics:
        if CLIENTS not in self.owned():
            return ClientMetrics()
        numbered = (self.read_manifest() or {}).get("clients_are_numbered", False)
        return ClientMetrics.read(self.path / CLIENTS, numbered=numbered)

    def write_client_metrics(self, metrics: ClientMetrics) -> None:
        self.claim(CLIENTS)
        write_whole(self.path / CLIENTS, metrics.encoded(), private=True)

    def check_names(self, others: Iterable[str], *, is_private: bool) -> None:
        """Raises if a user's file has a name that the run will write. A valid privacy key may be the user's."""
        secrets = [LEDGER, *([] if self.ledger.has_key else [KEY])] if is_private else []
        self.check([MANIFEST, METRICS, MODEL, CHECKPOINTS, *secrets, *others])

    def resumable(self) -> dict[str, Any] | None:
        """Returns the manifest of the run to resume, or None if there is none and nothing would be overwritten."""
        manifest = self.read_manifest()
        if manifest and self.checkpoints.paths():
            return manifest
        if manifest and self.model.exists():
            raise SettingsError(f"{self.path} holds {MODEL}, but no checkpoint to resume from. {START_OVER}")
        return None

    def seal(self, history: History, round: int) -> dict[str, int]:
        """Returns checksums of the history and the ledger for a checkpoint, so that resuming detects changes."""
        return {"history": history.seal(round), **self.ledger.seal()}

    def clear(self, *, keeps_progress: bool, keeps_key: bool) -> None:
        """Delete the run's results. A crash on the way leaves nothing that resumes wrongly.

        `keeps_progress` is for the same run again, which must remember what it released and what its sites answered.
        The manifest stays until it is replaced, and the audit log for ever.
        """
        self.delete(CHECKPOINTS, MODEL, ADAPTER, BEST, METRICS, CLIENTS, TENSORBOARD, TRACKING)
        if not keeps_progress:
            # The key goes first: without its ledger it would pass for unused.
            self.delete(INBOX, ROLL, *([] if keeps_key and not self.ledger.is_used else [KEY]), LEDGER)

    def _unmarked(self) -> set[str]:
        if not is_coveys_json(self.path / MANIFEST):
            return set()
        names, manifest = {MANIFEST, METRICS, MODEL, CHECKPOINTS}, (self.path / MANIFEST).read_bytes()
        if BASE_MODEL in read_notes(self.model) and (self.path / ADAPTER / ADAPTER_FILES[1]).exists():
            names.add(ADAPTER)
        if b'\n  "clients_are_numbered"' in manifest:
            names.add(CLIENTS)
        if "round" in read_notes(self.best):
            names.add(BEST)
        if b'\n  "noise_multiplier"' in manifest:
            names |= {KEY, LEDGER}
        if is_coveys_json(self.path / TRACKING):
            names.add(TRACKING)
        if is_coveys_json(self.path / ROLL):
            names |= {ROLL, INBOX, AUDIT, SITES}
        if any((self.path / TENSORBOARD).glob("events.out.tfevents.*")):
            names.add(TENSORBOARD)
        return names
