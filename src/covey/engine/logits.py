"""A language model's logits, which are computed only where the loss looks at them, and a chunk at a time.

The output layer returns a stand-in that holds the layer's input. It can be sliced, transposed, reshaped and given to
cross-entropy. Any other use computes the real logits, so the model and the loss need no change.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from covey.core.kernels.products import outer_sum, project
from covey.core.tree import METADATA, map_tensors

_CHUNK_VALUES = 2**22
_MIN_CHUNK_ROWS = 128
"""With fewer, each chunk's pass over the weight would cost more than its arithmetic."""

_MOVES = {"__getitem__", "transpose", "permute", "movedim", "swapaxes", "contiguous"}
_RESHAPES = {"view", "reshape", "flatten"}
_MATRIX_TRANSPOSE, _REQUIRES_GRAD = (getattr(Tensor, name).__get__ for name in ("mT", "requires_grad"))
_is_eager = ContextVar("is_eager", default=False)


def defer_logits(layer: nn.Linear) -> None:
    layer.forward = partial(_forward, layer)  # type: ignore[method-assign]


@contextmanager
def eager_logits() -> Iterator[None]:
    token = _is_eager.set(True)
    try:
        yield
    finally:
        _is_eager.reset(token)


def _forward(layer: nn.Linear, input: Tensor) -> Tensor:
    tensors = [tensor for tensor in (layer.weight, layer.bias) if tensor is not None]
    is_stacked = torch._C._functorch.is_batchedtensor(input) or not all(type(t) is nn.Parameter for t in tensors)
    is_exact = input.dtype in (torch.float32, torch.float64) and not torch.is_autocast_enabled(input.device.type)
    if is_stacked or _is_eager.get() or not (is_exact and torch.is_grad_enabled()):
        return F.linear(input, layer.weight, layer.bias)
    head = _Head(layer.weight, layer.bias)
    return Logits(input, input.ndim - 1, head, partial(F.linear, input, layer.weight, layer.bias))


@dataclass
class _Head:
    weight: Tensor
    bias: Tensor | None
    is_computed: bool = False
    """Whether the real logits exist. They may then have been changed in place, so no stand-in counts any more."""


class Logits(Tensor):
    """`hidden` has the logits' shape, but for the layer's input features on the axis of the classes."""

    def __new__(cls, hidden: Tensor, axis: int, head: _Head, compute: Callable[[], Tensor]) -> "Logits":
        shape = (*hidden.shape[:axis], len(head.weight), *hidden.shape[axis + 1 :])
        return Tensor._make_wrapper_subclass(cls, shape, dtype=hidden.dtype, device=hidden.device)

    def __init__(self, hidden: Tensor, axis: int, head: _Head, compute: Callable[[], Tensor]) -> None:
        self._hidden, self._axis, self._head, self._compute = hidden, axis, head, compute
        self._real: Tensor | None = None

    def computed(self) -> Tensor:
        if self._real is None:
            with torch.enable_grad():
                self._head.is_computed, self._real = True, self._compute()
        return self._real

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in METADATA or func is Tensor.stride:
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **kwargs)
        if args and type(args[0]) is cls and not args[0]._head.is_computed and torch.is_grad_enabled():
            result = args[0]._deferred(func, args[1:], kwargs)
            if result is not None:
                return result
        args, kwargs = map_tensors(lambda tensor: tensor.computed() if type(tensor) is cls else tensor, (args, kwargs))
        return func(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        raise RuntimeError(f"{func} bypasses __torch_function__, and cannot be given deferred logits")

    def _deferred(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Returns the call's result if that needs no real logits, and otherwise None."""
        name, head = getattr(func, "__name__", ""), self._head
        if func is F.cross_entropy:
            return self._cross_entropy(*args, **kwargs)
        if func == _REQUIRES_GRAD:
            return self._hidden.requires_grad or head.weight.requires_grad
        if name in ("float", "to") and (args or (torch.float32,)) in [(self.dtype,), (self.device,)] and not kwargs:
            return self
        if name == "split" and isinstance(args[0], list) and kwargs == {"dim": 0} and self._axis:
            return None if head.weight.requires_grad else self._split(args[0])  # or each piece would have a gradient
        if not (name in _MOVES | _RESHAPES or func == _MATRIX_TRANSPOSE) or not _are_plain(args):
            return None
        classes, features = head.weight.shape
        shape = list(
            func(torch.empty(()).expand(self.shape), *args, **kwargs).shape if name != "contiguous" else self.shape
        )
        if shape.count(classes) != 1 or self.shape.count(classes) != 1:
            return None
        shape[axis := shape.index(classes)] = features
        if name not in _RESHAPES:
            hidden = func(self._hidden, *args, **kwargs)
        elif (self._axis, axis) == (self.ndim - 1, len(shape) - 1):
            hidden = self._hidden.reshape(shape)
        else:
            return None
        return (
            Logits(hidden, axis, head, lambda: func(self.computed(), *args, **kwargs))
            if list(hidden.shape) == shape
            else None
        )

    def _split(self, sizes: list[int]) -> list["Logits"]:
        def piece(index: int) -> Tensor:
            return self.computed().narrow(0, sum(sizes[:index]), sizes[index])

        return [Logits(h, self._axis, self._head, partial(piece, i)) for i, h in enumerate(self._hidden.split(sizes))]

    def _cross_entropy(self, target: Tensor, ignore_index: int, reduction: str, **options: Any) -> Tensor | None:
        is_plain = (
            reduction != "none" and not options.pop("label_smoothing") and all(o is None for o in options.values())
        )
        if (
            not is_plain
            or self._axis != 1
            or target.dtype is not torch.int64
            or target.shape != self.shape[:1] + self.shape[2:]
        ):
            return None
        counted = target != ignore_index
        hidden, labels = self._hidden.movedim(1, -1)[counted], target[counted]
        total: Tensor = ChunkedCrossEntropy.apply(hidden, self._head.weight, self._head.bias, labels)  # type: ignore[no-untyped-call]
        # The mean of nothing is NaN, as in torch, and has a gradient of zero.
        return total if reduction == "sum" else total / len(labels) if len(labels) else total + math.nan


def peek(tensor: Tensor, rows: slice) -> Tensor:
    """Returns the values of some rows. If they are deferred logits, the others stay so."""
    if type(tensor) is not Logits or tensor._head.is_computed or not tensor._axis:
        return tensor[rows]
    hidden, head = tensor._hidden[rows].movedim(tensor._axis, -1), tensor._head
    return F.linear(hidden, head.weight, head.bias).movedim(-1, tensor._axis)


def _are_plain(arguments: Any) -> bool:
    """Whether they are sizes, axes and slices, and so hold no index that could reorder the classes."""
    return all(
        argument is None
        or isinstance(argument, int | slice | type(...))
        or (isinstance(argument, tuple) and _are_plain(argument))
        for argument in arguments
    )


class ChunkedCrossEntropy(torch.autograd.Function):
    """The summed cross-entropy of a linear layer's outputs. Each chunk's gradients are taken before it is dropped."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, labels: Tensor) -> Tensor:
        total, rows = hidden.new_zeros(()), max(_MIN_CHUNK_ROWS, _CHUNK_VALUES // len(weight))
        for_hidden, for_weight, for_bias = [], None, None
        for inputs, targets in zip(hidden.split(rows), labels.split(rows), strict=True):
            logits = project(inputs, weight.T)
            scores = (logits if bias is None else logits.add_(bias)).log_softmax(1)
            del logits
            total += F.nll_loss(scores, targets, reduction="sum", ignore_index=-(2**62))
            gradients = scores.exp_().scatter_add_(1, targets[:, None], scores.new_full((len(targets), 1), -1))
            for_hidden.append(project(gradients, weight))
            if ctx.needs_input_grad[1]:
                product = outer_sum(gradients, inputs)
                for_weight = product if for_weight is None else for_weight.add_(product)
            if ctx.needs_input_grad[2]:
                for_bias = gradients.sum(0) if for_bias is None else for_bias.add_(gradients.sum(0))
        ctx.save_for_backward(torch.cat(for_hidden), for_weight, for_bias)
        return total

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *incoming: Tensor) -> tuple[Tensor | None, ...]:
        return *(None if gradient is None else gradient * incoming[0] for gradient in ctx.saved_tensors), None
