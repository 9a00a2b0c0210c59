"""Matrix products that pick the fastest backend for their shapes.

MKL uses AVX-512 only on Intel's CPUs. On others that have it, large products go through oneDNN.
"""

import torch
from torch import Tensor

from covey.core.kernels import extension

HAS_AVX512 = torch.backends.cpu.get_cpu_capability() == "AVX512" and torch.backends.mkldnn.is_available()
_PREFERS_ONEDNN = HAS_AVX512 and "Intel" not in str(getattr(torch.cpu, "get_capabilities", dict)())
_HAS_FMA = torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
_LEAST_MULTIPLICATIONS = 2**22
_FEW_ROWS, _VECTOR = 64, 8


def project(rows: Tensor, matrix: Tensor) -> Tensor:
    """`rows @ matrix` for shapes (..., k) and (k, n), where the number of rows varies from call to call."""
    if not _PREFERS_ONEDNN or not _suits_onednn(rows, (count := rows.shape[:-1].numel()) * matrix.numel()):
        return rows @ matrix
    return _onednn(_padded(rows.reshape(count, -1)), matrix)[:count].view(*rows.shape[:-1], -1)


def outer_sum(left: Tensor, right: Tensor) -> Tensor:
    """`left.T @ right` for shapes (rows, m) and (rows, n), where the number of rows varies from call to call."""
    if not _suits_onednn(left, left.numel() * right.shape[1]):
        return left.T @ right
    return _onednn(_padded(left).T, _padded(right))


def dots(few: Tensor, many: Tensor) -> Tensor:
    """`few @ many.mT` for shapes (clients, m, k) and (clients, n, k), with no gradient."""
    if not _suits_loops(few, many):
        return torch.bmm(few, many.mT)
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
        out.baddbmm_(torch.bmm(few, left.mT).mul_(weights), right, beta=scale, alpha=-1)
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


def _suits_onednn(tensor: Tensor, multiplications: int) -> bool:
    return (
        multiplications >= _LEAST_MULTIPLICATIONS
        and _PREFERS_ONEDNN
        and tensor.is_cpu
        and tensor.dtype is torch.float32
        and bool(torch.backends.mkldnn.enabled)
    )


def _onednn(left: Tensor, right: Tensor) -> Tensor:
    product: Tensor = torch.ops.mkldnn._linear_pointwise.default(left, right.T, None, "none", [], "")
    return product


def rounded_up(rows: int) -> int:
    """Rounds up to one of four sizes per doubling, since oneDNN caches half a megabyte of code for each shape."""
    return rows + -rows % (1 << max(rows.bit_length() - 3, 0))


def _padded(rows: Tensor) -> Tensor:
    missing = rounded_up(rows.shape[0]) - rows.shape[0]
    return torch.cat([rows, rows.new_zeros(missing, rows.shape[1])]) if missing else rows
