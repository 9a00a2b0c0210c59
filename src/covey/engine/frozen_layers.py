"""Computes large frozen linear layers faster on a CPU. Under LoRA they are nearly all of the arithmetic."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from covey.core.kernels.products import matmul

_MIN_VALUES = 2**16


def large_frozen_layers(module: nn.Module) -> tuple[str, ...]:
    """Returns the names of the large frozen float32 linear layers whose `forward` has not been replaced."""
    return tuple(
        name
        for name, layer in module.named_modules()
        if (matrix := _matrix(layer)) is not None and matrix.dtype is torch.float32 and matrix.numel() >= _MIN_VALUES
        if "forward" not in vars(layer) and not any(tensor.requires_grad for tensor in layer.parameters())
    )


def _matrix(layer: Any) -> Tensor | None:
    """Returns the weight as (inputs, outputs). GPT-2's `Conv1D` is a linear layer that stores it so."""
    kind = type(layer)
    if kind is nn.Linear or (kind.__module__, kind.__name__) == ("transformers.pytorch_utils", "Conv1D"):
        return layer.weight.T if kind is nn.Linear else layer.weight  # type: ignore[no-any-return]
    return None


def speed_up_frozen(layer: nn.Module) -> None:
    layer.forward = partial(_forward, layer)


def _forward(layer: Any, input: Tensor) -> Tensor:
    is_thawed = layer.weight.requires_grad or (layer.bias is not None and layer.bias.requires_grad)
    is_plain = type(input) is Tensor and input.layout is torch.strided and not input.is_nested and input.ndim > 1
    if is_thawed or not is_plain or input.dtype is not torch.float32 or torch.is_autocast_enabled("cpu"):
        return type(layer).forward(layer, input)  # type: ignore[no-any-return]
    return _FrozenLinear.apply(input, _matrix(layer), layer.bias)  # type: ignore[no-any-return, no-untyped-call]


class _FrozenLinear(torch.autograd.Function):
    """Its backward pass skips the rows whose gradient is zero, as that of padding is."""

    @staticmethod
    def forward(ctx: Any, input: Tensor, matrix: Tensor, bias: Tensor | None) -> Tensor:
        ctx.matrix = matrix
        output = matmul(input, matrix)
        return (output if bias is None else output.add_(bias)).detach()  # not a view, so it may be changed in place

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *incoming: Tensor) -> tuple[Tensor | None, ...]:
        shape, rows = incoming[0].shape, incoming[0].flatten(0, -2)
        used = ((rows.amax(1) != 0) | (rows.amin(1) != 0)).nonzero()[:, 0]
        if len(used) == len(rows):
            gradient = matmul(rows, ctx.matrix.T)
        else:
            products = matmul(rows.index_select(0, used), ctx.matrix.T)
            gradient = rows.new_zeros(len(rows), len(ctx.matrix)).index_copy_(0, used, products)
        return gradient.view(*shape[:-1], -1), None, None
