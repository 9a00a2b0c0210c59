"""Fast CPU convolutions: channels-last, with the algorithm that suits each shape."""

import functools
import math
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from covey.core.kernels import winograd
from covey.core.kernels.products import linear

_FEW_POSITIONS = 128
_torch_kernels_only = ContextVar("torch_kernels_only", default=False)


def speed_up(module: nn.Module) -> None:
    for layer in module.modules():
        if isinstance(layer, nn.Conv2d):
            layer.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        if type(layer) is nn.Conv2d and layer.padding_mode == "zeros":
            layer._conv_forward = functools.partial(_forward, layer)  # type: ignore[method-assign]
        if type(layer) is nn.GroupNorm and layer.num_channels < 4 * layer.num_groups:
            layer.forward = functools.partial(_group_norm, layer)  # type: ignore[method-assign]


@contextmanager
def torch_kernels_only() -> Iterator[None]:
    """Disables the custom kernels, to compare batches of different sizes: their rounding could flip a ReLU."""
    token = _torch_kernels_only.set(True)
    try:
        yield
    finally:
        _torch_kernels_only.reset(token)


def _forward(layer: nn.Conv2d, images: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    is_stacked = not isinstance(weight, nn.Parameter)  # the stacked engine calls `conv2d` itself, for each client
    function: Any = F.conv2d if is_stacked else conv2d
    return function(images, weight, bias, layer.stride, layer.padding, layer.dilation, layer.groups)  # type: ignore[no-any-return]


def conv2d(
    images: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Tensor:
    """Computes `F.conv2d`, by Winograd's algorithm or by im2col where that is faster."""
    is_paired = all(isinstance(option, tuple) and len(option) == 2 for option in (stride, padding))
    is_dense = groups == 1 and dilation == (1, 1) and images.ndim == 4 and images.shape[1] == weight.shape[1]
    if is_paired and is_dense and not _torch_kernels_only.get():
        if stride == (1, 1) and winograd.pays(images, weight, padding):
            return winograd.convolve(images, weight, bias, padding)
        if images[:, 0].numel() / math.prod(stride) <= min(_FEW_POSITIONS, weight.shape[0] / 2):
            return _im2col(images, weight, bias, stride, padding)
    return F.conv2d(images, weight, bias, stride, padding, dilation, groups)


def _im2col(images: Tensor, weight: Tensor, bias: Tensor | None, stride: Any, padding: Any) -> Tensor:
    """Convolves by one matrix product. With few output positions, oneDNN spends its time reordering the weights."""
    pad_height, pad_width = padding
    pixels = F.pad(images.permute(0, 2, 3, 1), (0, 0, pad_width, pad_width, pad_height, pad_height))
    patches = torch.arange(pixels.shape[:3].numel(), device=pixels.device).view(pixels.shape[:3])
    for axis, (size, step) in enumerate(zip(weight.shape[2:], stride, strict=True), 1):
        patches = patches.unfold(axis, size, step)
    # Selecting whole pixels has a far faster backward pass than unfolding the images themselves.
    rows = pixels.flatten(0, 2).index_select(0, patches.flatten()).view(*patches.shape[:3], -1)
    return linear(rows, weight.permute(0, 2, 3, 1).flatten(1), bias).permute(0, 3, 1, 2)


def _group_norm(layer: nn.GroupNorm, input: Tensor) -> Tensor:
    """Computes GroupNorm. torch's channels-last kernel is slow for groups that are narrower than a SIMD vector."""
    is_ordinary = input.ndim == 4 and input.dtype is torch.float32 and input.shape[1] == layer.num_channels
    if not is_ordinary or layer.weight is None or layer.bias is None or _torch_kernels_only.get():
        return nn.GroupNorm.forward(layer, input)

    def group_means(values: Tensor) -> Tensor:
        groups = values.sum((1, 2)).unflatten(1, (layer.num_groups, -1)) / input.shape[2:].numel()
        return groups.mean(2, keepdim=True).expand_as(groups).flatten(1)[:, None, None]  # type: ignore[no-any-return]

    pixels = input.permute(0, 2, 3, 1)
    centered = pixels + -group_means(pixels)  # subtracting would negate a whole image's gradient
    scale = (group_means(centered.square()) + layer.eps).rsqrt() * layer.weight
    return torch.addcmul(layer.bias, centered, scale).permute(0, 3, 1, 2)
