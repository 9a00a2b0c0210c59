"""Watches every torch call of a stacked forward pass: reroutes factored layers, and stops what would go wrong."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from covey.core import Slot
from covey.core.tree import leaves
from covey.engine.stacked.factors import Factors


class Unstackable(Exception):
    """These clients cannot be trained together. The message says why."""


class Unfactorable(Exception):
    """This weight needs a real copy per client."""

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
    """A factored weight may be used once in a forward pass, as the weight of `F.linear`, and in no other way.

    The module holds a stand-in full of NaN in its place, so a use that gets past this watch cannot give a wrong number.
    """

    def __init__(self, factors: Mapping[Slot, Factors]) -> None:
        super().__init__()
        self._factors = factors
        self.stand_ins = {slot: torch.full((), math.nan, dtype=slot.dtype).expand(slot.shape) for slot in factors}
        self._slots = {id(stand_in): slot for slot, stand_in in self.stand_ins.items()}
        self.rows: dict[Slot, int] = {}
        """How many rows of each client each factored layer took in this forward pass."""
        self.objection: Exception | None = None
        """Kept as well as raised, since the model's own code may catch it."""

    def begin(self, marker: Tensor) -> "Interception":
        """`marker` is any tensor that is batched over the clients."""
        self._marker, self.rows = marker, {}
        return self

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        try:
            return self._route(func, args, kwargs or {})
        except (Unstackable, Unfactorable) as objection:
            self.objection = self.objection or objection
            raise

    def _route(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if func is F.linear:
            return self._linear(*args, **kwargs)
        if func in _METADATA:
            return func(*args, **kwargs)
        self._refuse_stand_ins(args, kwargs)
        if func in _AUTOGRAD:
            raise Unstackable("its forward pass inspects or hooks gradients")
        return (self._embedding if func is F.embedding else func)(*args, **kwargs)

    def _refuse_stand_ins(self, *arguments: Any) -> None:
        for leaf in leaves(arguments):
            if id(leaf) in self._slots:
                raise Unfactorable(self._slots[id(leaf)])

    def _across_clients(self, function: Callable[[Tensor], Tensor], tensor: Tensor) -> Tensor:
        result: Tensor = _AcrossClients.apply(function, tensor, self._marker)  # type: ignore[no-untyped-call]
        return result

    def _linear(self, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        self._refuse_stand_ins(input, bias)
        slot = self._slots.get(id(weight))
        if slot is None:
            return F.linear(input, weight, bias)
        if slot in self.rows:
            raise Unfactorable(slot)
        self.rows[slot] = input.shape[:-1].numel()
        product = self._across_clients(self._factors[slot], input)
        return product if bias is None else product + bias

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

        rows = F.embedding(self._across_clients(checked, input), weight)
        if padding_idx is None:
            return rows
        return torch.where((input == padding_idx % len(weight)).unsqueeze(-1), rows.detach(), rows)


class _AcrossClients(torch.autograd.Function):
    """Steps out of vmap: `function` gets the tensor of all clients at once, with the clients on its first axis."""

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        """Never called, as `marker` makes every call go to `vmap`. Torch asks that it exist."""

    @staticmethod
    def vmap(
        info: Any, in_dims: tuple[Any, ...], function: Callable[[Tensor], Tensor], tensor: Tensor, marker: Tensor
    ) -> tuple[Tensor, int]:
        axis = in_dims[1]
        return function(tensor.expand(info.batch_size, *tensor.shape) if axis is None else tensor.movedim(axis, 0)), 0
