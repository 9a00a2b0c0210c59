"""Watches every torch call of a stacked forward pass: reroutes factored layers, and stops what would go wrong."""

import math
from collections.abc import Mapping
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from covey.core import Slot
from covey.engine.replica import Replica
from covey.engine.stacked.batching import across_clients, is_per_client
from covey.engine.stacked.convolution import convolve, max_pool
from covey.engine.stacked.linear import Bias, Weight, linear


class Unstackable(Exception):
    """These clients cannot be trained together. The message says why."""


class Unfactorable(Exception):
    """This tensor needs a real copy per client."""

    def __init__(self, slot: Slot) -> None:
        self.slot = slot


_METADATA = {
    *(getattr(Tensor, name).__get__ for name in ("shape", "dtype", "device", "ndim", "layout", "is_cuda")),
    *(Tensor.size, Tensor.dim, Tensor.numel, Tensor.is_floating_point, Tensor.__len__),
}
# Under vmap a tensor claims to need no gradient, so code that asks, or hooks into the backward pass, misbehaves.
_AUTOGRAD = {
    *(getattr(Tensor, name).__get__ for name in ("requires_grad", "grad", "grad_fn")),
    *(Tensor.register_hook, Tensor.retain_grad, Tensor.requires_grad_),
}


class Interception(TorchFunctionMode):
    """A factored tensor may be used once in a forward pass, as `F.linear`'s weight or bias, and in no other way.

    The module holds a stand-in full of NaN in its place, so a use that gets past this watch cannot give a wrong number.
    """

    def __init__(self, factored: Mapping[Slot, Weight | Bias], replica: Replica) -> None:
        super().__init__()
        self.stand_ins = {slot: replica.tensors[slot].new_full((), math.nan).expand(slot.shape) for slot in factored}
        self._slots = {id(stand_in): slot for slot, stand_in in self.stand_ins.items()}
        self._parts = {id(stand_in): factored[slot] for slot, stand_in in self.stand_ins.items()}
        self.anchor = torch.empty(0, device=replica.device, requires_grad=True)
        """Every factored layer depends on it, so that the backward pass can be made to visit them."""
        self._channels_last, self._autocast = replica.channels_last, replica.autocast
        self.rows: dict[Slot, int] = {}
        """How many rows of each client each factored tensor met in this forward pass."""
        self.objection: Exception | None = None
        """Kept as well as raised, since the model's own code may catch it."""

    def begin(self, clients: int) -> None:
        self._clients, self.rows = clients, {}

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        try:
            if func is F.linear:
                return self._linear(*args, **kwargs)
            if func in _AUTOGRAD:
                raise Unstackable("its forward pass inspects or hooks gradients")
            if func not in _METADATA:
                self._refuse_stand_ins(*args, *kwargs.values())
            if self._channels_last and func in (F.conv2d, F.max_pool2d):
                return (self._conv2d if func is F.conv2d else self._max_pool2d)(*args, **kwargs)
            return (self._embedding if func is F.embedding else func)(*args, **kwargs)
        except (Unstackable, Unfactorable) as objection:
            self.objection = self.objection or objection
            raise

    def _refuse_stand_ins(self, *arguments: Any) -> None:
        for argument in arguments:
            if id(argument) in self._slots:
                raise Unfactorable(self._slots[id(argument)])
            if isinstance(argument, list | tuple):
                self._refuse_stand_ins(*argument)

    def _linear(self, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        own_weight, own_bias = (self._parts.get(id(tensor)) for tensor in (weight, bias))
        if not isinstance(own_weight, Weight):
            self._refuse_stand_ins(input, weight, bias)
            return F.linear(input, weight, bias)
        if not isinstance(own_bias, Bias) or self._slots[id(bias)].shape != weight.shape[:1]:
            own_bias = None
        self._refuse_stand_ins(input, None if own_bias else bias)
        for tensor in (weight, bias) if own_bias else (weight,):
            if self._slots[id(tensor)] in self.rows:
                raise Unfactorable(self._slots[id(tensor)])
            self.rows[self._slots[id(tensor)]] = input.shape[:-1].numel()
        # A factored layer keeps its own precision: a small correction to a rounded product would be lost.
        with torch.autocast(input.device.type, enabled=False) if self._autocast else nullcontext():
            input = input.to(weight.dtype) if self._autocast else input
            output = across_clients(lambda rows: linear(rows, own_weight, own_bias, self.anchor), self._clients, input)
        return output if own_bias or bias is None else output + bias

    def _conv2d(self, input: Tensor, weight: Tensor, bias: Tensor | None = None, *options: Any, **named: Any) -> Tensor:
        if input.ndim != 4 or not is_per_client(weight):
            return F.conv2d(input, weight, bias, *options, **named)
        return across_clients(partial(convolve, options=options, named=named), self._clients, input, weight, bias)

    def _max_pool2d(self, input: Tensor, *options: Any, **named: Any) -> Tensor:
        if input.ndim != 4:
            return F.max_pool2d(input, *options, **named)  # type: ignore[no-any-return]
        return across_clients(partial(max_pool, options=options, named=named), self._clients, input)

    def _embedding(
        self,
        input: Tensor,
        weight: Tensor,
        padding_idx: int | None = None,
        max_norm: float | None = None,
        norm_type: float = 2.0,
        scale_grad_by_freq: bool = False,
        sparse: bool = False,
    ) -> Tensor:
        """vmap joins the clients' tables, so a bad id would read a neighbour's row and padding rows would train."""
        if max_norm is not None or scale_grad_by_freq:
            raise Unstackable("an embedding has max_norm or scale_grad_by_freq")

        def checked(ids: Tensor) -> Tensor:
            if ((ids < 0) | (ids >= len(weight))).any():
                raise Unstackable("an id is outside its embedding table")
            return ids

        rows = F.embedding(across_clients(checked, self._clients, input), weight)
        if padding_idx is None:
            return rows
        return torch.where((input == padding_idx % len(weight)).unsqueeze(-1), rows.detach(), rows)
