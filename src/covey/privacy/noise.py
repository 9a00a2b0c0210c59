"""Gaussian noise from a cryptographic stream."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from covey.core import Key

_PIECE = 2**16
_TAIL = 2.0**-12


def standard_normal(size: int, key: Key) -> Tensor:
    """In float64, by the inverse of the distribution function."""
    noise = torch.empty(size, dtype=torch.float64)
    for at, piece in enumerate(noise.split(_PIECE)):
        centred = 2 * key.fold(at).uniforms(len(piece)) - 1
        torch.special.ndtri(torch.from_numpy(_refined(np.abs(centred), key.fold(at, "tail")) / 2), out=piece)
        piece.copysign_(torch.from_numpy(centred))
    return noise


def _refined(uniforms: NDArray[np.float64], key: Key) -> NDArray[np.float64]:
    """The smallest are drawn again on a finer grid. A tail that ended would make some outputs a proof of presence."""
    if count := int((small := uniforms < _TAIL).sum()):
        uniforms[small] = _TAIL * _refined(key.uniforms(count), key.fold("finer"))
    return uniforms
