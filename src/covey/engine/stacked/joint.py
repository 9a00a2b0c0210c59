"""Runs a model that vmap refuses once on one large batch, which holds its clients' batches end to end.

Only the calls that use a trained tensor or draw random numbers are made for each client. Nothing keeps the other calls
from mixing clients, so the probe must have found that the model keeps examples apart, and each pass is watched.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from covey.core import Slot
from covey.core.tree import METADATA, leaves, tensors_of, with_leaves
from covey.engine.logits import peek
from covey.engine.stacked.batching import for_each_client
from covey.engine.stacked.calls import VALUE_READS, Axis, Call, function_name, is_vote, reads_batch
from covey.engine.stacked.interception import HOOKS, Interception
from covey.engine.stacked.obstacles import Unfactorable, Unstackable

_REQUIRES_GRAD = Tensor.requires_grad.__get__  # type: ignore[attr-defined]


class JointPass(TorchFunctionMode):
    """One forward pass. The module holds a NaN placeholder for each tensor of which the clients have their own."""

    def __init__(self, per_client: Interception, copies: Mapping[Slot, Tensor]) -> None:
        super().__init__()
        self._per_client, self._clients = per_client, len(per_client.lengths)
        self._examples = self._clients * per_client.width
        self._stacked: dict[int, tuple[Tensor, Tensor]] = {}
        """Each placeholder by its id, with the clients' tensors that it stands for."""
        self._special = set(map(id, per_client.placeholders.values()))
        self.placeholders = {slot: self._placeholder(stacked) for slot, stacked in copies.items()}
        self._suspects: set[int] = set()
        self._summed: Tensor | None = None
        """The mask that the last call has added up. `mask.sum() == mask.numel()` is a common way to say `all`."""

    @property
    def suspects(self) -> set[int]:
        """The clients that might take another branch if run alone, since the model read a value of the whole batch."""
        return self._suspects if self._summed is None else set(range(self._clients))

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in METADATA:
            return func(*args, **kwargs)
        if (mask := self._summed) is not None:
            self._summed = None
            is_all = getattr(func, "__name__", "") in ("eq", "__eq__") and isinstance(args[1], int)
            self._vote(Tensor.all if is_all and args[1] == mask.numel() else None, mask)
        try:
            if func in HOOKS:
                raise Unstackable("its forward pass inspects or hooks gradients")
            is_special = self._has_placeholder(args) or (kwargs and self._has_placeholder(kwargs.values()))
            if is_special or self._per_client.counter.may_draw(func):
                planned = self._per_client.counter.next(func)
                if is_special or planned.draws:
                    return self._for_each_client(func, args, kwargs, planned)
            result = func(*args, **kwargs)
            if not (isinstance(result, Tensor) and result.ndim) and reads_batch(func, args, [result]):
                self._note_read(func, args, kwargs)
            return result
        except (Unstackable, Unfactorable) as error:
            self._per_client.error = self._per_client.error or error
            raise

    def _has_placeholder(self, arguments: Any) -> bool:
        for argument in arguments:
            if id(argument) in self._special or (type(argument) in (list, tuple) and self._has_placeholder(argument)):
                return True
        return False

    def _placeholder(self, stacked: Tensor) -> Tensor:
        fill = math.nan if stacked.is_floating_point() else 0
        placeholder = stacked.new_full((), fill).expand(stacked.shape[1:])
        self._stacked[id(placeholder)] = placeholder, stacked
        self._special.add(id(placeholder))
        return placeholder

    def _for_each_client(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any], planned: Call) -> Any:
        if func == _REQUIRES_GRAD:
            return self._stacked[id(args[0])][1].requires_grad if id(args[0]) in self._stacked else True
        if getattr(func, "__name__", "") in VALUE_READS and id(args[0]) in self._stacked:
            answers = list(map(func, self._stacked[id(args[0])][1]))
            if answers.count(answers[0]) < len(answers):
                raise Unstackable("its forward pass branches on a random draw, or on a trained tensor")
            return answers[0]
        arguments = list(leaves((args, kwargs)))
        stacked = {}
        for index, (leaf, axis) in enumerate(zip(arguments, planned.axes(arguments, self._examples), strict=True)):
            if id(leaf) in self._stacked:
                stacked[index] = self._stacked[id(leaf)][1]
            elif axis and isinstance(leaf, Tensor):
                stacked[index] = leaf.unflatten(axis.dim, (self._clients, -1)).movedim(axis.dim, 0)
            elif axis:
                arguments[index] = leaf // self._clients

        def call(tensors: dict[int, Tensor]) -> Any:
            given, options = with_leaves(
                (args, kwargs), [tensors.get(index, leaf) for index, leaf in enumerate(arguments)]
            )
            return self._per_client.call(func, given, options, planned)

        result = for_each_client(call, self._clients, stacked)
        joined = [self._joined(leaf, axis) for leaf, axis in zip(leaves(result), planned.results, strict=True)]
        if kwargs.get("inplace") or (func is not F.linear and _is_in_place(func)):
            return args[0]
        return with_leaves(result, joined)

    def _joined(self, stacked: Any, axis: Axis | None) -> Any:
        if not isinstance(stacked, Tensor):
            return stacked
        return stacked.movedim(0, axis.dim).flatten(axis.dim, axis.dim + 1) if axis else self._placeholder(stacked)

    def _note_read(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        tensor = args[0]
        if all(length % self._examples for length in tensor.shape):  # it does not hold the examples
            return
        if not is_vote(func, tensor) or len(tensor) % self._examples:
            self._vote(None, tensor)
        elif func.__name__ == "sum":
            self._summed = tensor
        else:
            self._vote(lambda rows: func(rows, *args[1:], **kwargs), tensor)

    def _vote(self, question: Callable[[Tensor], Any] | None, tensor: Tensor) -> None:
        """Suspects the clients whose rows give another answer than the whole tensor, or all if that is unknown."""
        if not question:
            self._suspects = set(range(self._clients))
            return
        answer = question(tensor)
        self._suspects |= {
            client for client, rows in enumerate(tensor.chunk(self._clients)) if question(rows) != answer
        }


def _is_in_place(func: Any) -> bool:
    name = function_name(func)
    return name.endswith("_") and not name.endswith("__")


def same_alone(output: Any, rows: slice, alone: Any, autocast: bool) -> bool:
    """Whether these rows of a joint output are, but for rounding, what their client gets alone."""
    return are_close(
        [peek(tensor, rows) for tensor in tensors_of(output)], tensors_of(alone), 3e-2 if autocast else 1e-3
    )


def are_close(actual: Sequence[Tensor], expected: Sequence[Tensor], tolerance: float = 1e-4) -> bool:
    pairs = zip(actual, expected, strict=True)
    return all((one.double() - other.double()).norm() <= tolerance * other.double().norm() for one, other in pairs)
