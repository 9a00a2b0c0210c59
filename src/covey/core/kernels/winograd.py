"""3x3 convolutions with a quarter of the multiplications.

Each 4x4 patch of outputs is A^T ((G w G^T) * (B^T x B)) A for a 6x6 patch of inputs x, so the sum over channels is 36
matrix products (Lavin and Gray, Fast Algorithms for Convolutional Neural Networks, 2016). The matrices interpolate at
0, ±5/8, ±3/2 and infinity, which rounds less than the paper's points do: by about 2e-6 of the outputs' size.
"""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from covey.core.kernels import extension
from covey.core.kernels.products import HAS_AVX512, matmul

_LANES = 8
_CACHED = 2**21
"""The most values in the tiles of the images that are taken at once."""

_POINTS = (0, 0.625, -0.625, 1.5, -1.5)
_G = torch.tensor(
    [
        *([p**power / math.prod(p - q for q in _POINTS if q != p) for power in range(3)] for p in _POINTS),
        [0, 0, 1],
    ],
    dtype=torch.float64,
)
_OF_WEIGHTS = torch.kron(_G, _G).float()


class _Tiling(NamedTuple):
    shape: tuple[int, ...]
    """The shape of the images, with channels last."""
    tiles: tuple[int, int]
    padding: tuple[int, int]
    of_inputs: bool


def pays(images: Tensor, weight: Tensor, padding: tuple[int, int]) -> bool:
    """Whether `convolve` supports these inputs, and has enough tiles and channels to repay the transforms.

    With AVX-512 the direct kernels are faster, and it takes more channels.
    """
    channels, (height, width) = weight.shape[:2], _output_size(images, padding)
    can = extension.serves(images) and extension.serves(weight) and not torch.is_autocast_enabled("cpu")
    if not can or weight.shape[2:] != (3, 3) or any(count % _LANES for count in channels) or min(height, width) < 1:
        return False
    tiles = math.ceil(height / 4) * math.ceil(width / 4)
    is_large = min(channels) >= 32 and max(channels) >= 64 * HAS_AVX512 and 3 * images.shape[0] * tiles >= max(channels)
    return is_large and 16 * tiles <= 1.4 * height * width


def convolve(images: Tensor, weight: Tensor, bias: Tensor | None, padding: tuple[int, int]) -> Tensor:
    """`F.conv2d` with a stride of 1, for float32 on a CPU. The result is channels-last."""
    height, width = _output_size(images, padding)
    tiles = math.ceil(height / 4), math.ceil(width / 4)
    filters = matmul(_OF_WEIGHTS, weight.permute(2, 3, 0, 1).reshape(9, -1)).view(36, *weight.shape[:2])

    def transformed(inputs: Tensor) -> Tensor:
        products = matmul(_tile(inputs, _Tiling(tuple(inputs.shape), tiles, padding, True), False), filters.mT)
        shape = inputs.shape[0], height, width, weight.shape[0]
        outputs = _tile(products, _Tiling(shape, tiles, (0, 0), False), True)
        return outputs if bias is None else outputs.add_(bias)

    inputs, chunk = images.permute(0, 2, 3, 1), max(1, _CACHED // (36 * math.prod(tiles) * max(weight.shape[:2])))
    outputs = transformed(inputs) if inputs.shape[0] <= chunk else torch.cat([*map(transformed, inputs.split(chunk))])
    return outputs.permute(0, 3, 1, 2)


def _output_size(images: Tensor, padding: tuple[int, int]) -> tuple[int, ...]:
    return tuple(size + 2 * extra - 2 for size, extra in zip(images.shape[2:], padding, strict=True))


def _tile(given: Tensor, tiling: _Tiling, adjoint: bool) -> Tensor:
    return Tile.apply(given, tiling, adjoint)  # type: ignore[no-any-return, no-untyped-call]


class Tile(torch.autograd.Function):
    """Transforms images to tiles, or the adjoint. It is linear, so each direction is the other's backward pass."""

    @staticmethod
    def forward(ctx: Any, given: Tensor, tiling: _Tiling, adjoint: bool) -> Tensor:
        assert extension.compiled
        ctx.tiling, ctx.adjoint, (count, *_, channels) = tiling, adjoint, tiling.shape
        with torch._C.DisableTorchFunction():  # or an engine's function mode would blame the model for `numpy`
            made = given.new_empty(tiling.shape if adjoint else (36, count * math.prod(tiling.tiles), channels))
            arrays = given.detach().contiguous().numpy(), made.numpy()
        extension.compiled.tile(*(arrays[::-1] if adjoint else arrays), *tiling, adjoint, torch.get_num_threads())
        return made

    @staticmethod
    def backward(ctx: Any, *incoming: Tensor) -> tuple[Tensor, None, None]:
        return _tile(incoming[0], ctx.tiling, not ctx.adjoint), None, None
