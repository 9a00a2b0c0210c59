"""What clients keep from round to round, as immutable (client, round) files."""

import hashlib
from collections.abc import Iterable, Mapping
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from covey.core import ClientId, State
from covey.core.files import sync
from covey.runs.files import encode_state, read_state, writing

Versions = dict[bytes, int]
"""For each client's digest, the round of its state that counts."""

_DIGEST_BYTES = 16


class ClientStates:
    """A version is staged when it arrives, and counts once its round has closed. Memory holds only the index."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._versions: Versions = {}
        self._staged: Versions = {}
        self._unsynced: set[bytes] = set()

    def get(self, client: ClientId) -> State | None:
        round = self._versions.get(digest := _digest(client)) if self._versions else None
        return None if round is None else read_state(self._path(digest, round))

    def stage(self, client: ClientId, round: int, state: State) -> None:
        path = self._path(_digest(client), round)
        with writing(path):
            self._folder.mkdir(parents=True, exist_ok=True)
            path.write_bytes(encode_state(state))
        self._staged[_digest(client)] = round

    def commit(self) -> None:
        for digest in self._staged.keys() & self._unsynced:  # no checkpoint names the version that it replaces
            self._path(digest, self._versions[digest]).unlink()
        self._unsynced |= self._staged.keys()
        self._versions |= self._staged
        self._staged = {}

    def index(self) -> dict[str, Tensor]:
        """The versions that count, for a checkpoint. Their files are on the disk when this returns."""
        with writing(self._folder):
            for digest in self._unsynced:
                sync(self._path(digest, self._versions[digest]))
            if self._unsynced:
                sync(self._folder)
        self._unsynced = set()
        digests = torch.from_numpy(np.frombuffer(bytearray().join(self._versions), np.uint8))
        return {"digests": digests, "rounds": torch.tensor(list(self._versions.values()), dtype=torch.int64)}

    def restore(self, index: Mapping[str, Tensor]) -> None:
        """Raises `DamagedFileError` now, while an older checkpoint can still be tried, and not in some later round."""
        versions = _versions(index)
        for digest, round in versions.items():
            read_state(self._path(digest, round))
        self._versions = versions

    def prune(self, kept: Iterable[Mapping[str, Tensor]]) -> None:
        """Delete the versions that none of these indexes names."""
        names = {self._path(*version).name for index in kept for version in _versions(index).items()}
        for path in self._folder.glob("*-*.safetensors"):
            if path.name not in names:
                path.unlink()

    def _path(self, digest: bytes, round: int) -> Path:
        return self._folder / f"{digest.hex()}-{round}.safetensors"


def _digest(client: ClientId) -> bytes:
    """Ids are users' text, so they never reach a file name."""
    return hashlib.blake2b(repr(client).encode(), digest_size=_DIGEST_BYTES).digest()


def _versions(index: Mapping[str, Tensor]) -> Versions:
    digests = map(bytes, index["digests"].numpy().reshape(-1, _DIGEST_BYTES))
    return dict(zip(digests, index["rounds"].tolist(), strict=True))
