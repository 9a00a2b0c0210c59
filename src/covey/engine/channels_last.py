"""Convolutions in the layout that a CPU is fastest in."""

import functools
import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

_FEW_PLACES = 128


def use_channels_last(module: nn.Module) -> None:
    for layer in module.modules():
        if isinstance(layer, nn.Conv2d):
            layer.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        if type(layer) is nn.Conv2d and _is_ordinary(layer):
            layer._conv_forward = functools.partial(_convolve, layer)  # type: ignore[method-assign]


def _is_ordinary(layer: nn.Conv2d) -> bool:
    is_dense = layer.groups == 1 and layer.dilation == (1, 1)
    return is_dense and layer.padding_mode == "zeros" and not isinstance(layer.padding, str)


def _convolve(layer: nn.Conv2d, images: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """On few places, as deep in a network, oneDNN spends its time reordering the weights. One product needs none."""
    places = images.numel() / layer.in_channels / math.prod(layer.stride)
    is_stacked = not isinstance(weight, nn.Parameter)
    if is_stacked or images.ndim != 4 or places > min(_FEW_PLACES, layer.out_channels / 2):
        return nn.Conv2d._conv_forward(layer, images, weight, bias)  # type: ignore[no-any-return]
    above, beside = map(int, layer.padding)
    patches = F.pad(images.permute(0, 2, 3, 1), (0, 0, beside, beside, above, above))
    for axis, (size, stride) in enumerate(zip(layer.kernel_size, layer.stride, strict=True), 1):
        patches = patches.unfold(axis, size, stride)
    rows, matrix = patches.permute(0, 1, 2, 4, 5, 3).flatten(3), weight.permute(0, 2, 3, 1).flatten(1)
    outputs: Tensor = F.linear(rows, matrix, bias)
    return outputs.permute(0, 3, 1, 2)
