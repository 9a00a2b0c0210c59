"""Convolutions with a weight per client, on a CPU.

vmap would make one grouped convolution, and then copy its activations from layout to layout. Here each client has a
convolution of its own, and activations and their gradients stay channels-last from the first layer to the last.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from covey.engine.convolutions import conv2d


def convolve(images: Tensor, weights: Tensor, biases: Tensor | None, options: tuple[Any, ...], named: Any) -> Tensor:
    """`F.conv2d` for each client. Every tensor has the clients on its first axis."""
    each = zip(_each(images), _each(weights), [None] * len(images) if biases is None else biases.unbind(), strict=True)
    outputs = [conv2d(*own, *options, **named).permute(0, 2, 3, 1) for own in each]
    return torch.stack(outputs).permute(0, 1, 4, 2, 3)


def max_pool(images: Tensor, options: tuple[Any, ...], named: Any) -> Tensor:
    """Pooling whose gradient arrives channels-last, as torch otherwise converts the far larger one that leaves."""
    pooled: Tensor = F.max_pool2d(images.flatten(0, 1), *options, **named)
    if pooled.requires_grad and pooled.is_contiguous(memory_format=torch.channels_last):
        pooled.register_hook(lambda gradient: gradient.contiguous(memory_format=torch.channels_last))
    return pooled.view(*images.shape[:2], *pooled.shape[1:])


def _each(stacked: Tensor) -> list[Tensor]:
    # Taken apart with channels last, so that the backward pass puts the gradients together that way.
    # Going through one flat axis also gives axes of length 1 their usual stride, without which torch's
    # grouped convolution computes a wrong weight gradient.
    turned = stacked.permute(0, 1, 3, 4, 2)
    return [own.view(turned.shape[1:]).permute(0, 3, 1, 2) for own in turned.flatten(1).unbind()]
