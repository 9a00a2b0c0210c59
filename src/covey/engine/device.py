"""Devices, autocast and deterministic kernels."""

import copy
import functools
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from covey.core.tree import map_leaves, to_device
from covey.core.types import Loss

CPU = torch.device("cpu")


def sent(tensor: Tensor, device: torch.device) -> Tensor:
    """Copies a tensor to the device without waiting for the work that is queued there."""
    return (tensor.pin_memory() if device.type == "cuda" and tensor.is_cpu else tensor).to(device, non_blocking=True)


def total_memory(device: torch.device) -> int:
    """Returns a GPU's memory. Any other device is treated as a small GPU."""
    return int(torch.cuda.get_device_properties(device).total_memory) if device.type == "cuda" else 2**31


def loss_on_device(loss: Loss, device: torch.device) -> Loss:
    """Returns the loss with its tensors, such as class weights, on the device."""
    if device != CPU and isinstance(loss, nn.Module):
        return copy.deepcopy(loss).to(device)
    if device != CPU and isinstance(loss, functools.partial):
        return functools.partial(loss.func, *loss.args, **to_device(loss.keywords, device))
    return loss


def enable_autocast(module: nn.Module, device: torch.device) -> None:
    """Makes `forward` run in bfloat16 and return float32, also when a user's training function calls it."""
    inner = module.forward

    @functools.wraps(type(module).forward if isinstance(inner, MethodType) else inner)
    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        call = MethodType(inner.__func__, self) if isinstance(inner, MethodType) else inner  # `self` may be a copy
        with torch.autocast(device.type, torch.bfloat16):
            return _to_float32(call(*args, **kwargs))

    module.forward = MethodType(forward, module)


def _to_float32(output: Any) -> Any:
    if type(output) in (tuple, list, dict):  # any other container would lose its type
        return map_leaves(_to_float32, output)
    return output.float() if isinstance(output, Tensor) and output.dtype is torch.bfloat16 else output


@contextmanager
def computing_on(device: torch.device) -> Iterator[None]:
    """Selects the device and its deterministic kernels, since CUDA's fastest ones sum in an arbitrary order.

    Fused attention is deterministic only in torch's strict mode, which refuses the operations that have no such kernel.
    So unless the user has chosen that mode, attention runs unfused.
    """
    if device.type != "cuda":
        yield
        return
    cudnn, options = torch.backends.cudnn, torch.utils.deterministic
    strict, warns = torch.are_deterministic_algorithms_enabled(), torch.is_deterministic_algorithms_warn_only_enabled()
    benchmarks, fills = cudnn.benchmark, options.fill_uninitialized_memory  # type: ignore[attr-defined]
    try:
        torch.use_deterministic_algorithms(True, warn_only=warns or not strict)
        cudnn.benchmark = options.fill_uninitialized_memory = False  # type: ignore[attr-defined]
        with torch.cuda.device(device), nullcontext() if strict and not warns else sdpa_kernel(SDPBackend.MATH):
            yield
    finally:
        torch.use_deterministic_algorithms(strict, warn_only=warns)
        cudnn.benchmark, options.fill_uninitialized_memory = benchmarks, fills  # type: ignore[attr-defined]
