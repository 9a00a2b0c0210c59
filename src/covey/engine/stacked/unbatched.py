"""A way out of vmap for single operations.

The public way, an `autograd.Function` with a vmap rule, costs more than a dense layer's arithmetic. Should torch drop
these private calls, the probe fails and the run goes on with `sequential`.
"""

from collections.abc import Callable

import torch
from torch import Tensor


def across_clients(function: Callable[..., Tensor], clients: int, *tensors: Tensor | None) -> Tensor:
    """Call `function` on ordinary tensors that have the clients on their first axis, as its result has."""
    functorch = torch._C._functorch
    level = functorch.current_level()
    found = [(None, 0) if tensor is None else functorch._unwrap_batched(tensor, level) for tensor in tensors]
    vmap = functorch.pop_dynamic_layer_stack()
    try:
        result = function(*(_clients_first(tensor, axis, clients) for tensor, axis in found))
    finally:
        functorch.push_dynamic_layer_stack(vmap)
    return functorch._add_batch_dim(result, 0, level)


def _clients_first(tensor: Tensor | None, axis: int | None, clients: int) -> Tensor | None:
    if tensor is None or axis == 0:
        return tensor
    return tensor.expand(clients, *tensor.shape) if axis is None else tensor.movedim(axis, 0)


def is_per_client(tensor: Tensor) -> bool:
    return torch._C._functorch.is_batchedtensor(tensor)
