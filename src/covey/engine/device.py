"""A module on its device, in the precision asked for, with kernels that give the same bits each time."""

import copy
import functools
from collections.abc import Iterator
from contextlib import contextmanager
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn

from covey.core import Layout
from covey.core.tree import map_leaves, to_device
from covey.core.types import Loss

CPU = torch.device("cpu")


def place(module: nn.Module, layout: Layout, device: torch.device) -> None:
    module.to(device)
    for slot in layout.slots:  # `to` gives each name of a tied buffer a copy of its own
        tensor = slot.of(module)
        for owner, name in slot.owners(module)[1:]:
            setattr(owner, name, tensor)


def placed_loss(loss: Loss, device: torch.device) -> Loss:
    """A loss may hold tensors, such as class weights."""
    if device != CPU and isinstance(loss, nn.Module):
        return copy.deepcopy(loss).to(device)
    if device != CPU and isinstance(loss, functools.partial):
        return functools.partial(loss.func, *loss.args, **to_device(loss.keywords, device))
    return loss


def enable_autocast(module: nn.Module, device: torch.device) -> None:
    """The forward pass runs in bfloat16 whoever calls it, a user's training function too, and gives float32."""
    inner = module.forward

    @functools.wraps(type(module).forward if isinstance(inner, MethodType) else inner)
    def forward(own: nn.Module, *inputs: Any, **named: Any) -> Any:
        call = MethodType(inner.__func__, own) if isinstance(inner, MethodType) else inner  # `own` may be a copy
        with torch.autocast(device.type, torch.bfloat16):
            return _widened(call(*inputs, **named))

    module.forward = MethodType(forward, module)


def _widened(output: Any) -> Any:
    if type(output) in (tuple, list, dict):  # any other container would lose its type
        return map_leaves(_widened, output)
    return output.float() if isinstance(output, Tensor) and output.dtype is torch.bfloat16 else output


@contextmanager
def computing_on(device: torch.device) -> Iterator[None]:
    """CUDA's fastest kernels add up in whatever order they finish, so the deterministic ones are asked for."""
    if device.type != "cuda":
        yield
        return
    cudnn, options = torch.backends.cudnn, torch.utils.deterministic
    strict, warns = torch.are_deterministic_algorithms_enabled(), torch.is_deterministic_algorithms_warn_only_enabled()
    benchmarks, fills = cudnn.benchmark, options.fill_uninitialized_memory  # type: ignore[attr-defined]
    try:
        torch.use_deterministic_algorithms(True, warn_only=warns or not strict)
        cudnn.benchmark = options.fill_uninitialized_memory = False  # type: ignore[attr-defined]
        with torch.cuda.device(device):
            yield
    finally:
        torch.use_deterministic_algorithms(strict, warn_only=warns)
        cudnn.benchmark, options.fill_uninitialized_memory = benchmarks, fills  # type: ignore[attr-defined]
