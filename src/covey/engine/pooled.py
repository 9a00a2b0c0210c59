"""Defers a convolution, so that it is computed in one step with the ReLU and the max pooling that follow it."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from covey.core.kernels import pooling
from covey.engine.convolutions import conv2d
from covey.engine.deferred import Deferred, Origin, may_defer
from covey.engine.stacked.batching import across_clients, is_per_client, stack_size

_RELUS = {F.relu, torch.relu, Tensor.relu, F.relu_, Tensor.relu_}
_POOLING_OPTIONS = "kernel_size", "stride", "padding", "dilation", "ceil_mode", "return_indices"


def can_defer(layer: nn.Module) -> bool:
    if type(layer) is not nn.Conv2d or layer.padding_mode != "zeros" or isinstance(layer.padding, str):
        return False
    return (layer.stride, layer.dilation, layer.groups) == ((1, 1), (1, 1), 1)


def defer_convolution(layer: nn.Conv2d) -> None:
    layer._conv_forward = partial(_forward, layer, layer._conv_forward)  # type: ignore[method-assign]


def _forward(layer: nn.Conv2d, convolve: Callable[..., Tensor], images: Tensor, weight: Tensor, bias: Any) -> Tensor:
    is_joint = not isinstance(weight, nn.Parameter) and not is_per_client(weight)  # the weight is then a placeholder
    if is_joint or not may_defer() or not pooling.pays(images, weight):
        return convolve(images, weight, bias)
    padding: Any = layer.padding
    sizes = [
        size + 2 * more - kernel + 1
        for size, more, kernel in zip(images.shape[2:], padding, weight.shape[2:], strict=True)
    ]
    if min(sizes) < 2:
        return convolve(images, weight, bias)
    shape, origin = (len(images), len(weight), *sizes), Origin(images, weight, bias)
    return _Convolved(shape, origin, partial(convolve, images, weight, bias), padding, False)


class _Convolved(Deferred):
    def __init__(
        self,
        shape: Sequence[int],
        origin: Origin,
        compute: Callable[[], Tensor],
        padding: tuple[int, int],
        has_relu: bool,
    ) -> None:
        super().__init__(shape, origin, compute)
        self._padding, self._has_relu = padding, has_relu

    def _deferred(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if func in _RELUS and (kwargs.get("inplace") or func.__name__ == "relu_"):
            compute = self._compute
            self._compute, self._has_relu = lambda: compute().relu_(), True
            return self
        if func in _RELUS:
            return _Convolved(self.shape, self.origin, lambda: self.computed().relu(), self._padding, True)
        if func is not F.max_pool2d:
            return None
        options = dict(zip(_POOLING_OPTIONS, args, strict=False)) | kwargs
        is_usual = (
            options.pop("kernel_size") in (2, (2, 2))
            and options.pop("stride", None) in (None, 2, (2, 2))
            and options.pop("dilation", 1) == 1
        )
        return self._pooled() if is_usual and not any(options.values()) else None

    def _pooled(self) -> Tensor:
        (height, width), origin = self._padding, self.origin
        images = F.pad(origin.input, (width, width, height, height)) if height or width else origin.input
        tensors = images, origin.weight, origin.bias

        def pooled(*stacked: Tensor | None) -> Any:
            convolve = partial(conv2d, stride=(1, 1), padding=(0, 0), dilation=(1, 1))
            with torch._C.DisableTorchFunction():  # or an engine's function mode would blame the model for this
                return pooling.PooledConvolution.apply(*stacked, convolve, self._has_relu)  # type: ignore[no-untyped-call]

        if clients := stack_size():
            return across_clients(pooled, clients, *tensors)  # type: ignore[no-any-return]
        return pooled(*(None if tensor is None else tensor[None] for tensor in tensors)).squeeze(0)  # type: ignore[no-any-return]
