"""A language model's logits, which are computed only where the loss looks at them, and a chunk at a time.

The output layer returns a stand-in that holds the layer's input. It can be sliced, transposed, reshaped and given to
cross-entropy. In an evaluation its rows can also be selected, and their top classes found.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from covey.core.kernels.products import add_product, matmul
from covey.engine.deferred import Deferred, Origin, is_scoring, may_defer

_MIN_WORDS = 1000
_CHUNK_VALUES = 2**22
_MIN_CHUNK_ROWS = 128
"""With fewer, each chunk's pass over the weight would cost more than its arithmetic."""

_MOVES = {"__getitem__", "transpose", "permute", "movedim", "swapaxes", "contiguous"}
_RESHAPES = {"view", "reshape", "flatten"}
_MATRIX_TRANSPOSE, _REQUIRES_GRAD = (getattr(Tensor, name).__get__ for name in ("mT", "requires_grad"))


def widest_head(module: nn.Module) -> tuple[str, ...]:
    """Returns the name of the last of the widest linear layers, if it is wide enough to score a vocabulary."""
    widths = {name: layer.out_features for name, layer in module.named_modules() if type(layer) is nn.Linear}
    return tuple(name for name in sorted(widths, key=widths.__getitem__)[-1:] if widths[name] >= _MIN_WORDS)


def defer_logits(layer: nn.Linear) -> None:
    layer.forward = partial(_forward, layer)  # type: ignore[method-assign]


def _forward(layer: nn.Linear, input: Tensor) -> Tensor:
    compute = partial(F.linear, input, layer.weight, layer.bias)
    tensors = [tensor for tensor in (layer.weight, layer.bias) if tensor is not None]
    is_stacked = not all(type(tensor) is nn.Parameter for tensor in tensors)
    is_exact = input.dtype in (torch.float32, torch.float64) and not torch.is_autocast_enabled(input.device.type)
    if is_stacked or not (is_exact and (may_defer() or is_scoring())):
        return compute()
    shape = *input.shape[:-1], layer.out_features
    return _Logits(
        shape, Origin(input, layer.weight, layer.bias, is_scoring=is_scoring()), compute, input, input.ndim - 1
    )


class _Logits(Deferred):
    """Lazy logits. `hidden` is the layer's input, in their shape with features in place of classes on `axis`."""

    def __init__(
        self, shape: Sequence[int], origin: Origin, compute: Callable[[], Tensor], hidden: Tensor, axis: int
    ) -> None:
        super().__init__(shape, origin, compute)
        self.hidden, self.axis = hidden, axis

    def _deferred(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        name, weight = getattr(func, "__name__", ""), self.origin.weight
        if func is F.cross_entropy:
            return self._cross_entropy(*args, **kwargs)
        if func == _REQUIRES_GRAD:
            return self.hidden.requires_grad or weight.requires_grad
        if name in ("float", "to") and (args or (torch.float32,)) in [(self.dtype,), (self.device,)] and not kwargs:
            return self
        if self.origin.is_scoring and (scored := self._scored(name, args, kwargs)) is not None:
            return scored
        if name == "split" and isinstance(args[0], list) and kwargs == {"dim": 0} and self.axis:
            return None if weight.requires_grad else self._split(args[0])  # or each piece would have a gradient
        if (name in _MOVES | _RESHAPES or func == _MATRIX_TRANSPOSE) and _are_plain(args):
            return self._rearranged(lambda tensor: func(tensor, *args, **kwargs), name)
        return None

    def _rearranged(self, change: Callable[[Tensor], Tensor], name: str) -> Tensor | None:
        """Applies a view or reshape to the hidden states instead, if the class axis can be found by its length."""
        classes, features = self.origin.weight.shape
        shape = self.shape if name == "contiguous" else change(torch.empty(()).expand(self.shape)).shape
        if shape.count(classes) != 1 or self.shape.count(classes) != 1:
            return None
        axis, expected = shape.index(classes), tuple(features if length == classes else length for length in shape)
        if name in _RESHAPES and self.shape[self.axis :] != shape[axis:]:  # only the axes before it may change
            return None
        hidden = self.hidden.reshape(expected) if name in _RESHAPES else change(self.hidden)
        if hidden.shape != expected:
            return None
        return _Logits(shape, self.origin, lambda: change(self.computed()), hidden, axis)

    def _scored(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor | None:
        """Selects rows by a mask, or returns their top classes."""
        if kwargs or len(args) != 1 or self.axis != self.ndim - 1:
            return None
        if name == "__getitem__" and getattr(mask := args[0], "dtype", None) is torch.bool and mask.ndim == self.axis:
            hidden = self.hidden[mask]
            return _Logits((len(hidden), self.shape[-1]), self.origin, lambda: self.computed()[mask], hidden, 1)
        return _summary(self.origin, self.hidden)[1] if (name, args[0], self.ndim) == ("argmax", 1, 2) else None

    def _split(self, sizes: list[int]) -> list[Tensor]:
        def piece(index: int) -> Tensor:
            return self.computed().narrow(0, sum(sizes[:index]), sizes[index])

        return [
            _Logits((len(hidden), *self.shape[1:]), self.origin, partial(piece, index), hidden, self.axis)
            for index, hidden in enumerate(self.hidden.split(sizes))
        ]

    def _cross_entropy(
        self, target: Tensor, ignore_index: int, reduction: str, label_smoothing: float, **options: Any
    ) -> Tensor | None:
        is_plain = (
            (reduction != "none" or self.origin.is_scoring)
            and not label_smoothing
            and all(option is None for option in options.values())
        )
        are_labels = target.dtype is torch.int64 and target.shape == self.shape[:1] + self.shape[2:]
        if not (is_plain and are_labels and self.axis == 1):
            return None
        counted = target != ignore_index
        hidden, labels = self.hidden.movedim(1, -1)[counted], target[counted]
        if self.origin.is_scoring:
            losses = hidden.new_zeros(target.shape).masked_scatter_(counted, _losses(self.origin, hidden, labels))
            return losses if reduction == "none" else losses.sum() / (len(labels) if reduction == "mean" else 1)
        total: Tensor = ChunkedCrossEntropy.apply(hidden, self.origin.weight, self.origin.bias, labels)  # type: ignore[no-untyped-call]
        # The mean of nothing is NaN, as in torch, and has a gradient of zero.
        return total if reduction == "sum" else total / len(labels) if len(labels) else total + math.nan


def _summary(origin: Origin, hidden: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the log-sum-exp and the top class of each row's logits, which the loss and the metrics share."""
    if not (origin.memo and origin.memo[0].equal(hidden)):
        totals, tops = [], []
        for rows in hidden.split(_chunk_rows(origin.weight)):
            logits = matmul(rows, origin.weight.T)
            highest, top = (logits if origin.bias is None else logits.add_(origin.bias)).max(1)
            totals.append(logits.sub_(highest[:, None]).exp_().sum(1).log_().add_(highest))
            tops.append(top)
        origin.memo = hidden, torch.cat(totals), torch.cat(tops)
    return origin.memo[1], origin.memo[2]


def _losses(origin: Origin, hidden: Tensor, labels: Tensor) -> Tensor:
    label_logits = (hidden * origin.weight.index_select(0, labels)).sum(1)
    return _summary(origin, hidden)[0] - (label_logits if origin.bias is None else label_logits + origin.bias[labels])


def _chunk_rows(weight: Tensor) -> int:
    return max(_MIN_CHUNK_ROWS, _CHUNK_VALUES // len(weight))


def packed(tensor: Tensor) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
    """Inside vmap, returns what may leave it, and a function that turns that into the clients' stacked tensors."""
    if type(tensor) is not _Logits or tensor.origin.is_computed:
        return tensor.computed() if isinstance(tensor, Deferred) else tensor, lambda stacked: stacked
    shape, axis, weight, bias = tensor.shape, tensor.axis + 1, tensor.origin.weight, tensor.origin.bias

    def unpacked(hidden: Tensor) -> Tensor:
        compute = partial(_logits, hidden, axis, weight, bias)
        return _Logits((len(hidden), *shape), Origin(hidden, weight, bias), compute, hidden, axis)

    return tensor.hidden, unpacked


def _logits(hidden: Tensor, axis: int, weight: Tensor, bias: Tensor | None) -> Tensor:
    return F.linear(hidden.movedim(axis, -1), weight, bias).movedim(-1, axis)


def peek(tensor: Tensor, rows: slice) -> Tensor:
    """Returns the values of some rows. If they are deferred logits, the others stay so."""
    if type(tensor) is not _Logits or tensor.origin.is_computed or not tensor.axis:
        return tensor[rows]
    return _logits(tensor.hidden[rows], tensor.axis, tensor.origin.weight, tensor.origin.bias)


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
        total, rows = hidden.new_zeros(()), _chunk_rows(weight)
        for_hidden, for_weight, for_bias = [], None, None
        for inputs, targets in zip(hidden.split(rows), labels.split(rows), strict=True):
            logits = matmul(inputs, weight.T)
            scores = (logits if bias is None else logits.add_(bias)).log_softmax(1)
            del logits
            total += F.nll_loss(scores, targets, reduction="sum", ignore_index=-(2**62))
            gradients = scores.exp_().scatter_add_(1, targets[:, None], scores.new_full((len(targets), 1), -1))
            for_hidden.append(matmul(gradients, weight))
            if ctx.needs_input_grad[1]:
                for_weight = (
                    matmul(gradients.T, inputs) if for_weight is None else add_product(for_weight, gradients.T, inputs)
                )
            if ctx.needs_input_grad[2]:
                for_bias = gradients.sum(0) if for_bias is None else for_bias.add_(gradients.sum(0))
        ctx.save_for_backward(torch.cat(for_hidden), for_weight, for_bias)
        return total

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *incoming: Tensor) -> tuple[Tensor | None, ...]:
        return *(None if gradient is None else gradient * incoming[0] for gradient in ctx.saved_tensors), None
