"""A convolution, a ReLU and 2x2 max pooling as one step.

Pooling passes a gradient to one output in four, and the ReLU stops about half of those. So the convolution's backward
pass, which is two thirds of its arithmetic, visits only the outputs that are left.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from covey.core.kernels import extension

_MOST_WEIGHTS = 2**17
"""Each output reads its filter again, so all of them must stay in the cache."""
_LOSER, _PIECE = 4, 32


def pays(images: Tensor, weight: Tensor) -> bool:
    is_exact = extension.serves(images) and extension.serves(weight) and not torch.is_autocast_enabled("cpu")
    return is_exact and images.ndim == 4 and images.shape[1] == weight.shape[1] and weight.numel() <= _MOST_WEIGHTS


class PooledConvolution(torch.autograd.Function):
    """Every tensor has clients on its first axis. `convolve` must have a stride of 1, and add no padding."""

    @staticmethod
    def forward(
        ctx: Any,
        images: Tensor,
        weights: Tensor,
        biases: Tensor | None,
        convolve: Callable[..., Tensor],
        has_relu: bool,
    ) -> Tensor:
        assert extension.compiled
        (clients, count, _, height, width), (_, channels, _, *kernel) = images.shape, weights.shape
        pooled = images.new_empty(clients, count, (height - kernel[0] + 1) // 2, (width - kernel[1] + 1) // 2, channels)
        winners = torch.empty_like(pooled, dtype=torch.int32)
        for client in range(clients):
            scores = convolve(images[client], weights[client], None if biases is None else biases[client])
            scores = scores.permute(0, 2, 3, 1).contiguous()
            addresses = (tensor.data_ptr() for tensor in (scores, pooled[client], winners[client]))
            extension.compiled.pool(*addresses, scores.shape, has_relu, torch.get_num_threads())
        ctx.save_for_backward(images, weights, winners)
        return pooled.permute(0, 1, 4, 2, 3).detach()  # not a view, which the model could not change in place

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *incoming: Tensor) -> tuple[Tensor | None, ...]:
        assert extension.compiled
        images, weights, winners = ctx.saved_tensors
        run = weights.shape[2] * weights.shape[4]
        images, weights = (_channels_last(tensor, slack=-run % _PIECE) for tensor in (images, weights))
        gradients = _channels_last(incoming[0])
        for_images = torch.empty_like(images) if ctx.needs_input_grad[0] else None
        for_weights = torch.zeros_like(weights) if ctx.needs_input_grad[1] else None
        for client in range(len(images)):
            tensors = images, weights, gradients, winners, for_images, for_weights
            addresses = (0 if tensor is None else tensor[client].data_ptr() for tensor in tensors)
            extension.compiled.pooled_backward(
                *addresses, images.shape[1:], weights.shape[1:4], torch.get_num_threads()
            )
        for_biases = (gradients * (winners != _LOSER)).flatten(1, 3).sum(1) if ctx.needs_input_grad[2] else None
        return (
            *(None if t is None else t.permute(0, 1, 4, 2, 3) for t in (for_images, for_weights)),
            for_biases,
            None,
            None,
        )


def _channels_last(stacked: Tensor, slack: int = 0) -> Tensor:
    """Returns it contiguous with the channels on its last axis, and with room to read `slack` values past its end."""
    permuted = stacked.permute(0, 1, 3, 4, 2)
    if not slack:
        return permuted.contiguous()
    return stacked.new_empty(stacked.numel() + slack)[:-slack].view(permuted.shape).copy_(permuted)
