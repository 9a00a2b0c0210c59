"""ChaCha20's key stream in torch, so that a GPU can draw cryptographic noise (Nir and Langley, RFC 8439, 2018)."""

import hashlib
import math

import numpy as np
import torch
from torch import Tensor

from covey.core import Key


def uniforms(key: Key, count: int, device: torch.device) -> Tensor:
    """Returns float64 draws from (0, 1), on the same grid as `Key.uniforms`. Each key must serve one call only."""
    secret = hashlib.sha256(str(key.value).encode()).digest()
    words = key_stream(secret, math.ceil(count / 8), device).flatten().view(torch.int64)[:count]
    return ((words & 2**52 - 1).double() + 0.5) / 2**52


def key_stream(secret: bytes, blocks: int, device: torch.device) -> Tensor:
    """Returns blocks of 16 int32 words, for a 32-byte key, a nonce of zero and a counter from zero."""
    constants_and_key = np.frombuffer(b"expand 32-byte k" + secret + bytes(16), "<i4").astype(np.int32)
    start = torch.from_numpy(constants_and_key).to(device)[:, None].repeat(1, blocks)
    start[12] = torch.arange(blocks, dtype=torch.int32, device=device)
    a, b, c, d = start.split(4)  # each is a row of the 4x4 state, so four quarter rounds run at once
    for turn in (-1, 1) * 10:
        for first, second in ((16, 12), (8, 7)):
            a = a + b
            d = _rotated(d ^ a, first)
            c = c + d
            b = _rotated(b ^ c, second)
        b, c, d = b.roll(turn, 0), c.roll(2, 0), d.roll(-turn, 0)  # the diagonals become columns, or go back
    return (torch.cat([a, b, c, d]) + start).T.contiguous()


def _rotated(words: Tensor, bits: int) -> Tensor:
    return (words << bits) | (words >> 32 - bits) & (1 << bits) - 1
