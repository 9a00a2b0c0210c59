"""Stores the state that clients keep from round to round, as immutable (client, round) versions."""

import hashlib
import re
import shutil
import tempfile
import weakref
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from covey.core import ClientId, State
from covey.runs.files import encode_state, flat, nested_copy, read_state
from covey.storage.files import open_to_write, sync
from covey.storage.folders import writing

Versions = dict[bytes, int]
"""For each client's digest, the round of its committed state."""

VERSION_NAME = r"[0-9a-f]{32}-\d+\.safetensors"
_DIGEST_BYTES = 16
_BYTES_PER_OBJECT = 600


class ClientStates:
    """Holds every client's state. A version is staged when it arrives, and committed when its round closes.

    Versions stay in memory while they fit in `capacity` bytes, and reach the disk with a checkpoint. Nothing is evicted
    for a newcomer: under uniform sampling no client is worth more, and in a cycle an evicting cache would never hit.
    """

    discard: Callable[[], object]
    """Delete a temporary folder now."""

    def __init__(self, folder: Path) -> None:
        self.capacity = self.held_bytes = 0
        self._folder = folder
        self._versions: Versions = {}
        self._staged: Versions = {}
        self._unsynced: set[bytes] = set()
        self._held: dict[tuple[bytes, int], dict[str, Tensor]] = {}

    @classmethod
    def temporary(cls) -> "ClientStates":
        """Returns a store in a temporary folder, which is deleted with the object at the latest."""
        states = cls(Path(tempfile.mkdtemp(prefix="covey-")))
        states.discard = weakref.finalize(states, shutil.rmtree, states._folder, ignore_errors=True)
        return states

    def __len__(self) -> int:
        return len(self._versions)

    def as_of(self, round: int) -> "ClientStates":
        """Returns a store of the newest versions up to that round, found from the file names without an index."""
        states = ClientStates(self._folder)
        names = (path.stem.partition("-") for path in self._folder.glob("*") if re.fullmatch(VERSION_NAME, path.name))
        versions = sorted((int(number), bytes.fromhex(digest)) for digest, _, number in names)
        states._versions = {digest: number for number, digest in versions if number <= round}
        return states

    def take_over(self, other: "ClientStates", change: Callable[[State], State], round: int | None = None) -> None:
        """Copies the other store's committed versions through `change`, keeping their rounds unless one is given."""
        for digest, version in other._versions.items():
            if (round is not None or self._versions.get(digest) != version) and (
                state := change(other._read(digest, version))
            ):
                self._stage(digest, version if round is None else round, state)
        self.commit()

    def local(self, client: ClientId) -> State | None:
        return (self.get(client) or {}).get("local")

    def get(self, client: ClientId) -> State | None:
        """Returns the client's newest state, even if its round has yet to close."""
        if not (self._versions or self._staged):
            return None
        digest = _digest(client)
        round = self._staged.get(digest, self._versions.get(digest))
        return None if round is None else self._read(digest, round)

    def _read(self, digest: bytes, round: int) -> State:
        held = self._held.get((digest, round))
        return read_state(self._path(digest, round)) if held is None else nested_copy(held)

    def stage(self, client: ClientId, round: int, state: State) -> None:
        self._stage(_digest(client), round, state)

    def _stage(self, digest: bytes, round: int, state: State) -> None:
        tensors = flat(state)
        if self.held_bytes + _footprint(tensors) <= self.capacity:
            self._held[digest, round] = {
                name: tensor.clone(memory_format=torch.contiguous_format) for name, tensor in tensors.items()
            }
            self.held_bytes += _footprint(tensors)
        else:
            self._write(digest, round, tensors)
        self._staged[digest] = round

    def withdraw(self, clients: Iterable[ClientId]) -> None:
        """Drops what these clients staged in this round."""
        for digest in self._staged.keys() & map(_digest, clients):
            self._forget(digest, self._staged.pop(digest), is_checkpointed=False)

    def commit(self) -> None:
        for digest in self._staged.keys() & self._versions.keys():
            self._forget(digest, self._versions[digest], is_checkpointed=digest not in self._unsynced)
        self._unsynced |= self._staged.keys()
        self._versions |= self._staged
        self._staged = {}

    def index(self) -> dict[str, Tensor]:
        """Syncs the committed versions to disk, and returns their index for a checkpoint."""
        with writing(self._folder):
            for digest in self._unsynced:
                version = digest, self._versions[digest]
                if version in self._held:
                    self._write(*version, self._held[version])
                sync(self._path(*version))
            if self._unsynced:
                sync(self._folder)
        self._unsynced = set()
        digests = torch.from_numpy(np.frombuffer(bytearray().join(self._versions), np.uint8))
        return {"digests": digests, "rounds": torch.tensor(list(self._versions.values()), dtype=torch.int64)}

    def restore(self, index: Mapping[str, Tensor]) -> None:
        """Loads an index and verifies its files, so that damage shows while an older checkpoint can be tried."""
        versions = _versions(index)
        for digest, round in versions.items():
            read_state(self._path(digest, round))
        self._versions = versions

    def prune(self, kept: Iterable[Mapping[str, Tensor]]) -> None:
        """Delete the versions that none of these indexes names."""
        names = {self._path(*version).name for index in kept for version in _versions(index).items()}
        for path in self._folder.glob("*-*.safetensors"):
            if path.name not in names and re.fullmatch(VERSION_NAME, path.name):
                path.unlink()

    def _forget(self, digest: bytes, round: int, is_checkpointed: bool) -> None:
        if (digest, round) in self._held:
            self.held_bytes -= _footprint(self._held.pop((digest, round)))
        elif not is_checkpointed:
            self._path(digest, round).unlink()

    def _write(self, digest: bytes, round: int, tensors: dict[str, Tensor]) -> None:
        with writing(path := self._path(digest, round)):
            self._folder.mkdir(0o700, parents=True, exist_ok=True)
            with open_to_write(path, "wb", private=True) as file:
                file.writelines(encode_state(tensors))

    def _path(self, digest: bytes, round: int) -> Path:
        return self._folder / f"{digest.hex()}-{round}.safetensors"


def _footprint(tensors: Mapping[str, Tensor]) -> int:
    return sum(tensor.nbytes + _BYTES_PER_OBJECT for tensor in tensors.values()) + _BYTES_PER_OBJECT


def _digest(client: ClientId) -> bytes:
    """Hashes a client's id for use in a file name, since ids are arbitrary user text."""
    return hashlib.blake2b(repr(client).encode(), digest_size=_DIGEST_BYTES).digest()


def _versions(index: Mapping[str, Tensor]) -> Versions:
    digests = map(bytes, index["digests"].numpy().reshape(-1, _DIGEST_BYTES))
    return dict(zip(digests, index["rounds"].tolist(), strict=True))
