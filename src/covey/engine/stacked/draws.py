"""Gives each client of a stack the random numbers that it would draw alone, whoever its neighbours are."""

import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from covey.core import Key
from covey.core.randomness import forked_globals
from covey.core.tree import leaves, map_leaves, with_leaves
from covey.engine.stacked.batching import across_clients, is_per_client
from covey.engine.stacked.calls import Axis, Call


class Draws:
    """The state of the global generators for each client, seeded as the sequential engine seeds them."""

    def __init__(self, keys: Sequence[Key], device: torch.device, outside_model: bool) -> None:
        """With `outside_model`, the data and the loss may draw too, also from Python's and NumPy's generators."""
        on_gpu = [torch.cuda.default_generators[torch.cuda.current_device()]] if device.type == "cuda" else []
        self._keys, self._generators = keys, [torch.default_generator, *on_gpu]
        self._outside_model, self._python_states = outside_model, dict[int, Any]()
        self.states: dict[int, list[Tensor]] = {}

    def of(self, client: int) -> AbstractContextManager[None]:
        """Returns the context in which to read this client's batch, or to compute its loss."""
        return self._all_of(client) if self._outside_model else nullcontext()

    @contextmanager
    def _all_of(self, client: int) -> Iterator[None]:
        with forked_globals(), self._torch_of(client):
            if client in self._python_states:
                random.setstate(self._python_states[client][0])
                np.random.set_state(self._python_states[client][1])
            else:
                self._keys[client].seed_python()
            yield
            self._python_states[client] = random.getstate(), np.random.get_state()

    @contextmanager
    def _torch_of(self, client: int) -> Iterator[None]:
        outside = self._read()
        try:
            if client in self.states:
                self._write(self.states[client])
            else:
                self._keys[client].seed_torch()
            yield
            self.states[client] = self._read()
        finally:
            self._write(outside)

    def call(self, function: Any, args: Any, kwargs: Any, planned: Call, lengths: dict[int, int], width: int) -> Any:
        """Inside vmap, makes a random call for each client by itself, on its first `lengths[client]` examples."""
        if function is F.dropout:  # a mask needs no node in the graph for each client
            mask = self._for_each(_mask, (args[0].detach(), *args[1:]), kwargs, planned, lengths, width)
            return args[0].mul_(mask) if kwargs.get("inplace") else args[0] * mask
        if not (kwargs.get("inplace") or getattr(function, "__name__", "").endswith("_")):
            return self._for_each(function, args, kwargs, planned, lengths, width)

        def on_a_copy(tensor: Tensor, *rest: Any, **options: Any) -> Any:
            return function(tensor.clone(), *rest, **options)

        return args[0].copy_(self._for_each(on_a_copy, args, kwargs, planned, lengths, width))

    def _for_each(
        self, function: Callable[..., Any], args: Any, kwargs: Any, planned: Call, lengths: dict[int, int], width: int
    ) -> Any:
        arguments, is_padded = list(leaves((args, kwargs))), min(lengths.values()) < width
        axes = planned.axes(arguments, width) if is_padded else []
        stacked = [index for index, leaf in enumerate(arguments) if isinstance(leaf, Tensor) and is_per_client(leaf)]

        def loop(*tensors: Tensor) -> Any:
            results, pieces = [], [tensor.unbind() for tensor in tensors]
            for position, (client, length) in enumerate(lengths.items()):
                given = list(arguments)
                for index, piece in zip(stacked, pieces, strict=True):
                    given[index] = piece[position]
                if length < width:
                    given = [_cut(leaf, axis, length) for leaf, axis in zip(given, axes, strict=True)]
                client_args, client_kwargs = with_leaves((args, kwargs), given)
                with self._torch_of(client):
                    result = function(*client_args, **client_kwargs)
                if length < width:
                    pairs = zip(leaves(result), planned.results, strict=True)
                    result = with_leaves(result, [_padded(leaf, axis, width) for leaf, axis in pairs])
                results.append(result)
            return map_leaves(lambda *each: _stack(each) if isinstance(each[0], Tensor) else each[0], *results)

        return across_clients(loop, len(lengths), *(arguments[index] for index in stacked))

    def _read(self) -> list[Tensor]:
        return [generator.get_state() for generator in self._generators]

    def _write(self, states: list[Tensor]) -> None:
        for generator, state in zip(self._generators, states, strict=True):
            generator.set_state(state)


def _mask(inputs: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    return F.dropout(torch.ones_like(inputs), *args, **kwargs)


def _stack(tensors: Sequence[Tensor]) -> Tensor:
    """Stacks the tensors and keeps their memory layout, on which a later dropout mask depends."""
    order = tensors[0].dim_order() if not tensors[0].is_contiguous() else None
    if order is None:
        return torch.stack(list(tensors))
    inverse = sorted(range(len(order)), key=order.__getitem__)
    return torch.stack([tensor.permute(order) for tensor in tensors]).permute(0, *(axis + 1 for axis in inverse))


def _cut(leaf: Any, axis: Axis | None, examples: int) -> Any:
    if not axis:
        return leaf
    length = axis.per_example * examples
    return leaf.narrow(axis.dim, 0, length) if isinstance(leaf, Tensor) else length


def _padded(leaf: Any, axis: Axis | None, examples: int) -> Any:
    """Pads with copies of the first row, since zeros could turn into NaN further on."""
    if not axis:
        return leaf
    rows = torch.arange(axis.per_example * examples, device=leaf.device)
    return leaf.index_select(axis.dim, rows * (rows < leaf.shape[axis.dim]))
