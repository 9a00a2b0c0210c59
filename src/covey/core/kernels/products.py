"""Matrix products that pick the fastest backend for their shapes.

MKL uses AVX-512 only on Intel's CPUs. On others that have it, Covey's own kernel is twice as fast.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from covey.core.kernels import extension

HAS_AVX512 = torch.backends.cpu.get_cpu_capability() == "AVX512"
_BEATS_MKL = HAS_AVX512 and "Intel" not in str(getattr(torch.cpu, "get_capabilities", dict)())
_HAS_FMA = torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
_MIN_MULTIPLICATIONS, _MIN_FOR_AUTOGRAD = 2**19, 2**23
"""From these sizes on, the kernel repays the Python of its call, and that of a custom backward pass."""
_FEW_ROWS, _VECTOR = 64, 8


def matmul(left: Tensor, right: Tensor) -> Tensor:
    """Returns `left @ right`, for shapes (..., k) and (k, n), or (clients, m, k) and (clients, k, n)."""
    if not _suits_kernel(left, right):
        return left @ right
    if _needs_gradient(left, right):
        return Product.apply(left, right)  # type: ignore[no-any-return, no-untyped-call]
    _multiply(out := left.new_empty(*left.shape[:-1], right.shape[-1]), left, right, 1.0, False)
    return out


def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Computes `F.linear`."""
    if weight.ndim != 2 or not _suits_kernel(input, weight.T):
        return F.linear(input, weight, bias)
    return matmul(input, weight.T) if bias is None else matmul(input, weight.T).add_(bias)


def add_product(out: Tensor, left: Tensor, right: Tensor, scale: float = 1.0, *, replaces: bool = False) -> Tensor:
    """Adds `scale * left @ right` to `out`, or `replaces` it. They are matrices, or stacks of them."""
    fits = out.shape == (*left.shape[:-1], right.shape[-1]) and out.is_contiguous() and extension.serves(out)
    if not (fits and _suits_kernel(left, right)) or _needs_gradient(out, left, right):
        return (out.addmm_ if out.ndim == 2 else out.baddbmm_)(left, right, beta=int(not replaces), alpha=scale)
    _multiply(out, left, right, scale, not replaces)
    return out


def _multiply(out: Tensor, left: Tensor, right: Tensor, scale: float, adds: bool) -> None:
    assert extension.compiled
    right = right if 1 in right.stride()[-2:] else right.contiguous()
    shared = (0,) if right.ndim == 2 else ()  # as the stride between clients
    left = left.flatten(0, -2) if shared else left
    operands = (left.data_ptr(), *shared, *left.stride()), (right.data_ptr(), *shared, *right.stride())
    sizes = *(1, *left.shape)[-3:], right.shape[-1]
    extension.compiled.matmul(*operands, out.data_ptr(), *sizes, scale, adds, torch.get_num_threads())


def _suits_kernel(left: Tensor, right: Tensor) -> bool:
    """Whether this is a large product of ordinary float32 tensors, whose memory may be read directly."""
    return (
        _BEATS_MKL
        and left.numel() * right.shape[-1]
        >= (_MIN_FOR_AUTOGRAD if _needs_gradient(left, right) else _MIN_MULTIPLICATIONS)
        and all(type(each) in (Tensor, nn.Parameter) and extension.serves(each) for each in (left, right))
        and not (torch._C._are_functorch_transforms_active() or left.is_nested or torch.is_autocast_enabled("cpu"))
        and left.layout is right.layout is torch.strided
        and (left.ndim >= right.ndim == 2 or (left.ndim == right.ndim == 3 and left.shape[0] == right.shape[0]))
        and left.shape[-1] == right.shape[-2]
    )


def _needs_gradient(*tensors: Tensor) -> bool:
    return torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)


class Product(torch.autograd.Function):
    """`matmul` with its gradients. That of a transposed right operand is transposed too, as a layer's weight needs."""

    @staticmethod
    def forward(ctx: Any, left: Tensor, right: Tensor) -> Tensor:
        for_left, for_right = ctx.needs_input_grad
        ctx.save_for_backward(left if for_right else None, right if for_left else None)
        ctx.is_shared, ctx.is_transposed = right.ndim == 2, right.stride(-1) != 1
        return matmul(left, right)

    @staticmethod
    def backward(ctx: Any, *incoming: Tensor) -> tuple[Tensor | None, Tensor | None]:
        (left, right), (gradients,) = ctx.saved_tensors, incoming
        for_left = None if right is None else matmul(gradients, right.mT)
        if left is None:
            return for_left, None
        if ctx.is_shared:
            left, gradients = left.flatten(0, -2), gradients.flatten(0, -2)
        return for_left, matmul(gradients.mT, left).mT if ctx.is_transposed else matmul(left.mT, gradients)


def dots(few: Tensor, many: Tensor) -> Tensor:
    """`few @ many.mT` for shapes (clients, m, k) and (clients, n, k), with no gradient."""
    if not _suits_loops(few, many):
        return matmul(few, many.mT)
    assert extension.compiled
    clients, rows, length = few.shape
    out = few.new_empty(clients, rows, many.shape[1])
    extension.compiled.dots(_rows(few), _rows(many), out.data_ptr(), clients, length, torch.get_num_threads())
    return out


def correct(out: Tensor, scale: float, few: Tensor, left: Tensor, weights: Tensor, right: Tensor) -> None:
    """`out <- scale * out - (few @ left.mT * weights) @ right`, for each client on the first axis, with no gradient."""
    clients, rows, length = few.shape
    fits = (
        out.is_contiguous()
        and out.shape == (clients, rows, right.shape[2])
        and weights.shape == left.shape[1:2]
        and weights.is_contiguous()
    )
    fits = fits and right.shape[:2] == left.shape[:2] and right.stride()[1:] == (right.shape[2], 1)
    if not (
        fits
        and right.shape[2] >= _VECTOR
        and _suits_loops(few, left)
        and all(map(extension.serves, (out, weights, right)))
    ):
        add_product(out if scale == 1 else out.mul_(scale), matmul(few, left.mT).mul_(weights), right, -1)
        return
    assert extension.compiled
    product = _rows(few), _rows(left), out.data_ptr(), clients, length, torch.get_num_threads()
    extension.compiled.correct(*product, _rows(right), right.shape[2], weights.data_ptr(), scale)


def _suits_loops(few: Tensor, many: Tensor) -> bool:
    clients, rows, length = few.shape
    is_packed = many.shape[::2] == (clients, length) and few.stride()[1:] == many.stride()[1:] == (length, 1)
    return _HAS_FMA and rows <= _FEW_ROWS and is_packed and extension.serves(few) and extension.serves(many)


def _rows(stacked: Tensor) -> tuple[int, int, int]:
    return stacked.data_ptr(), stacked.stride(0), stacked.shape[1]
