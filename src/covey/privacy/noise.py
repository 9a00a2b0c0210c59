"""Gaussian noise from a cryptographic stream."""

import torch
from torch import Tensor

from covey.core import Key

_PIECE = 2**16


def standard_normal(size: int, key: Key) -> Tensor:
    """In float64, by the inverse of the distribution function. Its tails end at 8.2 deviations."""
    noise = torch.empty(size, dtype=torch.float64)
    for at, piece in enumerate(noise.split(_PIECE)):
        torch.special.ndtri(torch.from_numpy(key.fold(at).uniforms(len(piece))), out=piece)
    return noise
