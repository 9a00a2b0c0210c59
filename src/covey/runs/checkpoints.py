"""Saves and loads a run's checkpoints, keeping the newest two."""

import logging
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from covey.core import State, Weights
from covey.core.tree import to_device
from covey.errors import StorageError
from covey.runs.client_states import ClientStates
from covey.runs.files import DamagedFileError, encode_state, flat, read_state
from covey.storage.files import PARTIAL
from covey.storage.folders import write_whole, writing

logger = logging.getLogger("covey")


@dataclass(frozen=True, slots=True)
class ServerState:
    """The server's complete state after `round` rounds."""

    round: int
    weights: Weights
    parts: dict[str, State]

    def to(self, device: str) -> "ServerState":
        return ServerState(self.round, to_device(self.weights, device), to_device(self.parts, device))


class Checkpoints:
    def __init__(self, folder: Path, clients: ClientStates) -> None:
        self._folder, self._clients = folder, clients
        self._previous: dict[Path, dict[str, Tensor]] = {}
        """The last checkpoint saved or loaded, with its index of client states."""
        self.seal: dict[str, int] = {}
        """The loaded checkpoint's checksums of the history and the ledger. Format 1 has none."""

    def paths(self) -> list[Path]:
        """Returns the checkpoint files, newest first."""
        files = (path for path in self._folder.glob("round-*") if re.fullmatch(r"round-\d+\.safetensors", path.name))
        return sorted(files, key=_round_of, reverse=True)

    def oldest_round(self) -> int:
        """Returns the round that a resumed run would start from if the newest checkpoint were damaged."""
        paths = self.paths()
        return _round_of(paths[1]) if len(paths) > 1 else 0

    def newest_round(self) -> int:
        return max(map(_round_of, self.paths()), default=0)

    def read_seal(self) -> dict[str, int]:
        """Returns the newest checkpoint's checksums of the history and the ledger."""
        return _seal_of(read_state(paths[0])) if (paths := self.paths()) else {}

    def save(self, state: ServerState, seal: Mapping[str, int]) -> None:
        path, index = self._folder / f"round-{state.round:06}.safetensors", self._clients.index()
        content = {
            "round": torch.tensor(state.round),
            "weights": state.weights._asdict(),
            "parts": state.parts,
            "clients": index,
            "seal": {name: torch.tensor(value) for name, value in seal.items()},
        }
        with writing(path):
            self._folder.mkdir(0o700, exist_ok=True)
            write_whole(path, encode_state(flat(content)), private=True)
            kept = self._previous | {path: index}
            for old in {*self.paths(), *self._folder.glob(f"round-*{PARTIAL}")} - kept.keys():
                old.unlink()
            self._clients.prune(kept.values())
        self._previous = {path: index}

    def load_clients(self) -> bool:
        """Loads only the newest checkpoint's client states, and returns whether there is one. It changes no file."""
        if paths := self.paths():
            self._clients.restore(read_state(paths[0])["clients"])
        return bool(paths)

    def load(self, *, repairs: bool = True) -> ServerState | None:
        """Loads the newest intact checkpoint and its client states. Returns None if the run has none yet.

        With `repairs`, damaged checkpoints are renamed to `.damaged`. Without it no file changes.
        """
        damage: dict[Path, DamagedFileError] = {}
        for path in self.paths():
            try:
                content = read_state(path)
                self._clients.restore(content["clients"])
            except DamagedFileError as error:
                damage[path] = error
                continue
            round = int(content["round"])
            for damaged, why in damage.items():
                logger.warning("%s. Resuming from the checkpoint before it, of round %d.", why, round)
                if repairs:
                    with writing(damaged):
                        damaged.replace(damaged.with_suffix(".damaged"))
            self.seal = _seal_of(content)
            self._previous = {path: content["clients"]}
            return ServerState(round, Weights(**content["weights"]), content.get("parts", {}))
        if damage:
            raise StorageError(
                f"{next(iter(damage.values()))}, and there is no intact checkpoint before it. "
                "Restore the file from a copy, or start from scratch with --overwrite (overwrite=True)."
            )
        return None


def _seal_of(content: State) -> dict[str, int]:
    return {name: int(value) for name, value in content.get("seal", {}).items()}


def _round_of(path: Path) -> int:
    return int(path.stem.removeprefix("round-"))
