"""Derives the keys of one secure sum, and expands them into masks. All keys and seeds have 256 bits."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF
from torch import Tensor

from covey.aggregate.secure import MaskGraph

_CHUNK_BYTES = 2**18
"""A chunk stays in a core's cache while all the masks are added to it."""


class Aborted(Exception):
    """A secure sum cannot go on. The message says why."""


class Mask(NamedTuple):
    key: bytes
    is_added: bool


@dataclass(frozen=True)
class SumContext:
    """Names one sum of one run. Every key and signature is bound to it, so none can be replayed in another."""

    run: str
    work: str
    graph: MaskGraph

    def message(self, *labels: object) -> bytes:
        graph = self.graph
        return json.dumps(
            ["covey secure sum", self.run, self.work, graph.circle, graph.reach, graph.threshold, *labels]
        ).encode()

    def derive(self, secret: bytes, *labels: object, length: int = 32) -> bytes:
        return HKDF(SHA256(), length, None, hashlib.sha256(self.message(*labels)).digest()).derive(secret)

    def agree(self, private_key: bytes, public_key: str, *labels: object) -> bytes:
        """Returns the key that two sites share, by X25519."""
        try:
            peer = X25519PublicKey.from_public_bytes(bytes.fromhex(public_key))
            return self.derive(X25519PrivateKey.from_private_bytes(private_key).exchange(peer), *labels)
        except ValueError:
            raise Aborted("a site's public key is not a valid one") from None

    def own_mask(self, seed: bytes) -> bytes:
        return self.derive(seed, "own mask")

    def seed_digest(self, seed: bytes) -> str:
        return self.derive(seed, "seed digest").hex()

    def pair_mask(self, site: int, private_key: bytes, peer: int, public_key: str, binding: str) -> Mask:
        """Returns the mask that `site` has with `peer`. The peer's is its negative, if their `binding` is the same."""
        return Mask(self.agree(private_key, public_key, "pair mask", sorted([site, peer]), binding), site < peer)


def public_key(private_key: bytes) -> str:
    return X25519PrivateKey.from_private_bytes(private_key).public_key().public_bytes_raw().hex()


def apply_masks(message: Mapping[str, Tensor], masks: Sequence[Mask]) -> None:
    """Adds or subtracts each mask in place, modulo the range of each tensor's integers.

    A mask is AES-256's key stream in counter mode, with a nonce for each name. It is drawn by encrypting zeros with
    GCM, which is the same stream, since OpenSSL's code for that is over twice as fast as its plain CTR.
    """
    zeros, stream = memoryview(bytes(_CHUNK_BYTES)), np.empty(_CHUNK_BYTES + 16, np.uint8)
    for name, tensor in message.items():
        nonce, values = hashlib.sha256(name.encode()).digest()[:12], tensor.view(-1).numpy()
        ciphers = [Cipher(algorithms.AES256(mask.key), modes.GCM(nonce)).encryptor() for mask in masks]
        for start in range(0, len(values), length := _CHUNK_BYTES // values.itemsize):
            piece = values[start : start + length]
            words = stream[: piece.nbytes].view(values.dtype)
            for mask, cipher in zip(masks, ciphers, strict=True):
                cipher.update_into(zeros[: piece.nbytes], stream.data)
                (np.add if mask.is_added else np.subtract)(piece, words, out=piece)
